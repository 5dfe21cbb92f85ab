import numpy as np
import pytest
import xarray as xr

from jaxdag import Outcome
from jaxdag.tuning import held_out_evaluation
from jaxdag.tuning.held_out_evaluation import has_regression
from jaxdag.tuning.training import train_hyperparameters


@pytest.mark.parametrize("loss_after_jump", [5.0, np.nan], ids=["other basin", "divergence"])
def test_training_rolls_back_after_a_jump_in_the_loss(loss_after_jump):
    def compute_gradients(raw, iteration, elapsed):
        x = raw["mu"][0]
        loss, gradient = (np.exp(-x), -np.exp(-x)) if x < 2.5 else (loss_after_jump, 0.0)
        return np.full(20, loss), {"mu": np.full((20, 1), gradient)}

    path = [
        raw["mu"][0]
        for _, raw in train_hyperparameters(
            compute_gradients, {"mu": np.zeros(1)}, np.arange(200) / 200, 0.1
        )
    ]
    assert max(path) > 2.5 and 1.5 < path[-1] < 2.5


def test_an_outlier_gradient_is_clipped():
    def compute_gradients(raw, iteration, elapsed):
        gradients = np.append(np.full(98, raw["mu"][0] - 1), [1e9, np.nan])
        return np.ones(100), {"mu": gradients[:, None]}

    *_, (_, raw) = train_hyperparameters(
        compute_gradients, {"mu": np.zeros(1)}, np.arange(200) / 200, 0.1
    )
    assert raw["mu"][0] == pytest.approx(1, abs=0.01)


def test_only_a_significant_gain_with_no_more_failures_is_better():
    before, noise = np.random.default_rng(0).uniform(1, 2, (2, 1000))
    assert held_out_evaluation.is_better(before - 0.01 * noise, before, 0.95)
    assert not held_out_evaluation.is_better(before + noise - noise.mean() - 1e-4, before, 0.95)
    assert not held_out_evaluation.is_better(np.append(np.nan, before[1:] - 0.5), before, 0.95)


def test_the_first_stage_is_restored_if_it_makes_runs_diverge():
    def compute_losses(raw):
        first, second = raw["mu"]
        return np.append(np.nan if first > 0 else 1.0, np.linspace(1, 2, 50) - second)

    start = {"mu": np.zeros(2)}
    raw, _ = held_out_evaluation.select_iterate(
        [{"mu": np.array([1, 0.5])}], start, compute_losses, compute_losses(start), 0.95
    )
    assert raw["mu"].tolist() == [0, 0.5]


def test_unranked_runs_are_no_failures():
    def build_sweeps(outcome):
        fraction = np.arange(len(Outcome)) == outcome
        return [xr.Dataset({"fraction": ("outcome", fraction), "mean_distance": 1.0})]

    before = build_sweeps(Outcome.SPURIOUS)
    assert not has_regression(build_sweeps(Outcome.UNRANKED), before, "distance")
    assert has_regression(build_sweeps(Outcome.DIVERGED), before, "distance")
