"""The `Method` interface, through which the engine minimises a stage."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Int, PyTree

from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point
from jaxdag.core.validation import Validated, to_floats, to_integers
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.methods.warm_start import WarmStart
from jaxdag.problems.base import Problem, Stage

State = Any
"""A NamedTuple that the method defines, with at least the fields `point` and `steps`."""
type Carry = PyTree[Array]
"""The part of a state that persists across stages, besides `point`."""
type BlockKernel = Callable[[Stage, State, Array], tuple[State, Array]]
"""Maps a block's stage, state and `Status` to its state and `Status` some steps later.

The leaves of the state have the lanes on their first axis. Those of the stage and of the method
do too, but a shared one is a scalar or has one row. A lane that is not RUNNING must keep its
point, steps, carry and status.
"""


class Method(Validated):
    """Its fields are hyperparameters. `init`, `step` and `done` get those of one run and stage."""

    steering: Steering | None = eqx.field(default=None, init=False, repr=False)
    """The stateful schedule without its mu. Its parameters are batched like the method's."""
    warm_start: "WarmStart[Method] | None" = eqx.field(default=None, init=False, repr=False)
    """The homotopy whose end point is this method's start, if a learner starts from another."""

    TAKES_L1: ClassVar[bool] = False
    """Whether it minimises g with its L1 penalty, which `Stage.gradient` leaves out."""
    UNROLLS: ClassVar[bool] = True
    """Whether its step on a small point is short enough to gain from unrolling into scalars."""
    FORMS_HESSIAN: ClassVar[bool] = False
    """Whether a step holds the whole Hessian, so that fewer runs fit in a cache."""
    CARRIES: ClassVar[bool] = False
    """Whether its state has a `carry`. After `init`, the engine sets it to the last stage's."""

    def first_carry(self, stage: Stage, point: Point) -> Carry:
        """Return the `carry` of a run's first stage."""
        return ()

    @abc.abstractmethod
    def init(self, stage: Stage, point: Point, previous: Point) -> State:
        """Return a stage's initial state. `previous` is `point`, unless the user passed one."""

    def init_state(self, stage: Stage, point: Point) -> State:
        """Return the state of a run's first stage, with zero velocity and `carry` set."""
        return with_carry(self.init(stage, point, point), self.first_carry(stage, point))

    @abc.abstractmethod
    def step(self, stage: Stage, state: State) -> State: ...

    @abc.abstractmethod
    def done(self, stage: Stage, state: State) -> Array:
        """Return the `Status` of the stage."""

    @property
    def finds_limit(self) -> bool:
        """Whether a stage ends on a stationary point, up to rounding, and classifies it."""
        return False

    @property
    def max_iterations(self) -> Any:
        """With a finite budget, a bound on the calls of `step` in a stage; without one, None."""
        return None

    @property
    def work(self) -> int | None:
        """About how many gradient steps cost as much as one stage, or None if that is unknown."""
        return None

    @property
    def max_restarts(self) -> int:
        """How often a run may repeat the whole schedule from its start."""
        return 0

    def needs_restart(self, stage: Stage, point: Point, carry: Carry, attempt: Array) -> Array:
        """Return whether a run restarts after `attempt`. Called only if `max_restarts` > 0."""
        raise NotImplementedError

    def scale_budget(self, attempt: Array | int) -> Self:
        """Return the method for the 0-based `attempt`. Called only if `max_restarts` > 0."""
        raise NotImplementedError

    @property
    def is_synchronous(self) -> bool:
        """Whether runs should begin together, to share the work on their state's `clock`.

        That field holds the values that depend only on the step count.
        """
        return False

    @property
    def fast_path_step(self) -> Callable[[Stage, State], State] | None:
        """An optional function that finishes the stage in cheap steps, or keeps the state."""
        return None

    def get_block_kernel(self, platform: str) -> BlockKernel | None:
        """Return a kernel that replaces `step` and `done` for a whole block on "cpu" or "gpu"."""
        return None

    def with_traced_functions(self, problem: Problem, dtype: DTypeLike) -> Self:
        """Return a copy with the user's functions traced. `problem` has one run's shapes."""
        return self

    @property
    def is_noisy(self) -> bool:
        """Whether it draws random numbers, and so needs `with_seed` and `with_run_indices`."""
        return False

    def with_seed(self, seed: int) -> Self:
        """Return a copy for a sweep with this `seed`. Other API functions use the seed 0."""
        return self

    def with_run_indices(self, index: Int[np.ndarray | Array, "*runs"], stages: int) -> Self:
        """Return a copy for the runs in `index`."""
        return self

    def check_problem(self, problem: Problem) -> None:
        """Raise if the method cannot minimise this kind of problem."""
        if self.FORMS_HESSIAN:
            problem.validate_hessian_size()

    def validate_precision(self, dtype: np.dtype) -> None:
        """Raise if a tolerance cannot be met in `dtype`."""

    def without_shortcuts(self) -> Method:
        """Return a copy that skips no part of the path, so that its steps form a trajectory."""
        return self


def get_carry(state: State) -> Carry:
    return getattr(state, "carry", ())


def with_carry(state: State, carry: Carry) -> State:
    return state._replace(carry=carry) if hasattr(state, "carry") else state


def number_field(name: str, default: float | None = None) -> Any:
    """Return a dataclass field that takes a float, an array, a grid or a distribution."""
    return eqx.field(default=default, converter=lambda value: to_floats(value, name))


def count_field(name: str, default: int | None = None) -> Any:
    """Return a dataclass field that takes an integer, an array, a grid or a distribution."""
    return eqx.field(default=default, converter=lambda value: to_integers(value, name))


def select_status(*cases: tuple[Array | bool, Array | int]) -> Array:
    """Return the status of the first (condition, status) pair that holds, or RUNNING."""
    status: Any = Status.RUNNING
    for condition, value in reversed(cases):
        status = jnp.where(condition, jnp.int32(value), status)
    return status


def no_steps() -> Array:
    """Return the step count of an initial state."""
    return jnp.zeros((), jnp.int32)
