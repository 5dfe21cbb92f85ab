"""Adam on the raw values, with a rollback after jumps in the loss that the gradient misses."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from jaxdag.tracing import compilation
from jaxdag.tuning.hyperparameters import Raw

GradientFn = Callable[[Raw, int, float], tuple[np.ndarray, Raw]]
"""Maps the raw values, the iteration and the elapsed fraction of the budget to each run's loss
(NaN if it failed) and gradient."""

_ADAM = optax.scale_by_adam(b1=0.8, b2=0.99)
_RUN_CLIP, _BATCH_CLIP = 10.0, 3.0
_WINDOW_LENGTH = 10


class _Window(NamedTuple):
    """The losses of a few consecutive iterations, and the raw values before the first."""

    losses: np.ndarray
    raw: Raw

    @property
    def finite(self) -> np.ndarray:
        return self.losses[np.isfinite(self.losses)]

    def is_worse_than(self, best: _Window) -> bool:
        """Return whether the failure rate or the loss is significantly above that of `best`."""
        failures = np.isnan(self.losses), np.isnan(best.losses)
        return not self.finite.size or _exceeds(*failures) or _exceeds(self.finite, best.finite)


def _exceeds(new: np.ndarray, old: np.ndarray) -> bool:
    """Return whether the mean rose by more than three standard errors and by more than half."""
    standard_error = np.sqrt(new.var() / len(new) + old.var() / len(old))
    return bool(new.mean() - old.mean() > max(3 * standard_error, abs(old.mean()) / 2))


class Budget(NamedTuple):
    """The iteration and time limits of training. Times are values of `time.monotonic`."""

    iterations: int
    deadline: float
    clock_start: float = -np.inf
    """Time before this does not count as elapsed."""

    def iterate_fractions(self) -> Iterator[float]:
        """Yield the elapsed fraction of the iterations or of the time, whichever is larger."""
        yield 0.0
        start = max(time.monotonic(), self.clock_start)  # Compilation is over by now.
        for iteration in range(1, self.iterations):
            now = time.monotonic()
            if now >= self.deadline:
                return
            time_fraction = (now - start) / (self.deadline - start) if now > start else 0.0
            yield max(iteration / self.iterations, time_fraction)


def concatenate_gradients(parts: Sequence[GradientFn]) -> GradientFn:
    """Return a gradient function that concatenates the runs of all `parts`."""

    def compute_gradients(raw: Raw, iteration: int, elapsed: float) -> tuple[np.ndarray, Raw]:
        results = [part(raw, iteration, elapsed) for part in parts]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)

    return compute_gradients


def train_hyperparameters(
    compute_gradients: GradientFn, raw: Raw, fractions: Iterable[float], learning_rate: float
) -> Iterator[tuple[float, Raw]]:
    """Yield each batch's mean finite loss, and the raw values after its update.

    `fractions` has the elapsed fraction of the budget at the start of each iteration.

    The gradient does not predict that a run changes basin or diverges. When many runs do, training
    rolls back to its best window of iterations and halves `learning_rate`.
    """
    state, running_norm, recent, best, window_start = _ADAM.init(raw), 0.0, [], None, raw
    for iteration, fraction in enumerate(fractions):
        losses, gradients = compute_gradients(raw, iteration, fraction)
        if iteration == 0:
            _validate_first_batch(losses, gradients)
            best = _Window(losses, raw)
        assert best is not None
        gradient = _average_gradients(losses, gradients)
        # Gradients shrink a hundredfold in training, so they are divided by their running norm.
        norm = float(np.linalg.norm(list(gradient.values())))
        if norm > 0:
            clipped = min(norm, _BATCH_CLIP * running_norm) if running_norm else norm
            running_norm = 0.9 * running_norm + 0.1 * clipped if running_norm else norm
            rate = learning_rate * (1 + np.cos(np.pi * fraction)) / 2
            raw, state = _apply_update(raw, state, gradient, clipped / norm / running_norm, rate)
            raw = jax.device_get(raw)

        recent.append(losses)
        if len(recent) == _WINDOW_LENGTH:
            window = _Window(np.concatenate(recent), window_start)
            if window.is_worse_than(best):
                raw, state, running_norm = best.raw, _ADAM.init(raw), 0.0
                learning_rate /= 2
            elif window.finite.mean() < best.finite.mean():
                best = window
            recent, window_start = [], raw
        yield float(np.nanmean(losses)) if np.isfinite(losses).any() else np.nan, raw


def is_finite_run(losses: np.ndarray, gradients: Raw) -> np.ndarray:
    """Return the mask of the runs with a finite loss and gradient."""
    return np.isfinite(losses) & np.isfinite(list(gradients.values())).all(axis=(0, 2))


def _average_gradients(losses: np.ndarray, gradients: Raw) -> Raw:
    """Return the mean of the clipped gradients. A run near the saddle would otherwise dominate."""
    rows = np.stack(list(gradients.values()), axis=1)[is_finite_run(losses, gradients)]
    norms = np.abs(rows).max(axis=(1, 2))
    max_norm = _RUN_CLIP * np.quantile(norms[norms > 0], 0.95) if norms.any() else 1.0
    weights = max_norm / np.maximum(norms, max_norm) / len(losses)
    return dict(zip(gradients, np.tensordot(weights, rows, 1), strict=True))


def _validate_first_batch(losses: np.ndarray, gradients: Raw) -> None:
    if np.isnan(losses).all():
        raise ValueError(
            "every run fails, or has no finite loss, with the given schedule and method, so there "
            "is no gradient to follow. Start from a smaller step size, or leave it at its default"
        )
    if not is_finite_run(losses, gradients).any():
        raise ValueError(
            'no run has a finite derivative. Make the loss smooth, or use gradient="smoothed"'
        )


@compilation.jit
def _apply_update(
    raw: Raw, state: optax.OptState, gradient: Raw, factor: Array, rate: Array
) -> tuple[Raw, optax.OptState]:
    direction, state = _ADAM.update(optax.tree.scale(factor, gradient), state)
    return optax.tree.add_scale(raw, -rate, direction), state
