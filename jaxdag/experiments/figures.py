"""The data of every figure, by name."""

from collections.abc import Callable
from typing import NamedTuple

import xarray as xr

from jaxdag.bivariate.model import Bivariate
from jaxdag.core import validation
from jaxdag.experiments import landscapes, runs
from jaxdag.experiments.escape import saddle_escape
from jaxdag.experiments.landscapes import Equation, Field, PartsOfB, StoppingRegion
from jaxdag.storage.serialization import match_name


class Escapes(NamedTuple):
    """Results of `saddle_escape`."""

    two_wells: xr.Dataset
    g: xr.Dataset


FigureData = Field | Equation | StoppingRegion | PartsOfB | runs.Runs | Escapes
FIGURES: dict[str, Callable[[int], FigureData]] = {
    "1": lambda seed: landscapes.compute_field(),
    "2": lambda seed: landscapes.compute_equation("r", "y", 0.55),
    "3": lambda seed: landscapes.compute_equation("t", "x", 1.1),
    "4": lambda seed: runs.compare_flow_decays(),
    "5": runs.trace_random_flows,
    "6": lambda seed: landscapes.compute_stopping_region((-0.02, 0.72), (-0.02, 0.52)),
    "7": lambda seed: landscapes.compute_stopping_region((0.45, 0.7), (0.005, 0.03)),
    "8": lambda seed: landscapes.compute_parts_of_b(),
    "9": lambda seed: runs.trace_random_descents(2.0, 0.4, seed),
    "10": lambda seed: runs.trace_random_descents(0.5, 0.1, seed),
    "11": lambda seed: runs.compare_conditions(0.5, (0.01, 0.4), (0.01, 0.1)),
    "12": lambda seed: runs.compare_conditions(2.0, (0.6, 0.4), (0.01, 0.4)),
    "13": lambda seed: runs.compare_descent_decays(),
    "escape": lambda seed: Escapes(
        saddle_escape(seed=seed), saddle_escape(Bivariate(0.5), 0.005, seed=seed)
    ),
}


def figure_data(name: int | str, seed: int = 0) -> FigureData:
    """Return the data of a figure of Deng et al. 2023.

    Args:
        name: 1 to 13, or "escape" for the experiment of `saddle_escape`.
        seed: The seed of the starts of Figures 5, 9 and 10 and of the escapes.

    Returns:
        A named tuple of arrays, which `plot_figure` draws.

    Example:
        >>> import jaxdag as jd
        >>> jd.figure_data(2).mu_over_tau
        array([1.5, 1. , 0.6])
    """
    return FIGURES[match_name(name, FIGURES, "figure")](validation.validate_seed(seed))
