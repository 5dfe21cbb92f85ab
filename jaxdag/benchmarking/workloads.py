"""The sweeps that `jaxdag bench` times."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import xarray as xr

from jaxdag import learners
from jaxdag.bivariate.model import Bivariate
from jaxdag.methods.base import Method
from jaxdag.methods.flow import GradientFlow
from jaxdag.methods.heavy_ball import HeavyBall
from jaxdag.problems.sem.random_models import ErdosRenyi
from jaxdag.sweeps.sweep import sweep


class BenchmarkWorkload(NamedTuple):
    name: str
    sweep: Callable[..., xr.Dataset]
    """It takes the options of `sweep`, such as `runs` and `device`."""
    sizes: tuple[int, ...]
    """The run counts to time, in ascending order."""
    means: tuple[str, ...]
    """The names in its result on which devices must agree. A run adds at most about 1 to each."""
    tolerance: float
    """The allowed absolute difference in `means`, as rounding changes a few runs' outcomes."""


def _list_powers_of_ten(first: int, last: int) -> tuple[int, ...]:
    return tuple(10**power for power in range(first, last + 1))


def build_workloads(quick: bool) -> list[BenchmarkWorkload]:
    def build_bivariate(name: str, method: Method) -> BenchmarkWorkload:
        run = functools.partial(sweep, Bivariate(0.5), 0.005, method=method)
        sizes = _list_powers_of_ten(4, 7) if quick else _list_powers_of_ten(2, 9)
        return BenchmarkWorkload(name, run, sizes, ("global", "mean_distance"), 1e-3)

    learn = functools.partial(sweep, ErdosRenyi(20, 2, samples=1000), learners.fast())
    sizes = _list_powers_of_ten(2, 4) if quick else _list_powers_of_ten(1, 5)
    return [
        build_bivariate("flow", GradientFlow()),
        *([] if quick else [build_bivariate("flow, uncertified", GradientFlow(certify=False))]),
        build_bivariate("heavy ball", HeavyBall(steps=100)),
        BenchmarkWorkload("graph learning", learn, sizes, ("mean_tpr", "mean_fdr"), 1e-2),
    ]
