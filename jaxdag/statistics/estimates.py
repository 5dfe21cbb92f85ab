"""A result's means, each with its interval and the counts of the runs that it excludes.

Tables and plots read a mean only through this module, so that none omits those counts.
"""

import xarray as xr

from jaxdag.core.outcome import FAILURES, OUTCOME_NAMES

UNDEFINED = "undefined"
"""The text for a mean over no runs."""


def stack_estimates(
    mean: xr.DataArray,
    low: xr.DataArray,
    high: xr.DataArray,
    failed: xr.DataArray | int = 0,
    undefined: xr.DataArray | int = 0,
) -> xr.DataArray:
    """Broadcast the arguments, and stack them along a last dimension `statistic`."""
    # These keys cannot collide with the name of a grid, such as `low`.
    arrays = {"_mean": mean, "_low": low, "_high": high, "_failed": failed, "_undefined": undefined}
    return xr.Dataset(arrays).to_dataarray("statistic").transpose(*mean.dims, ..., "statistic")


def count_failed_runs(result: xr.Dataset) -> xr.DataArray:
    """Return the number of diverged, unfinished and invalid runs in each cell."""
    if "failed" in result:
        return result["failed"]
    is_failure = result["outcome"].isin([OUTCOME_NAMES[outcome] for outcome in FAILURES])
    return (result["count"] * is_failure).sum("outcome")


def count_failed_pairs(result: xr.Dataset) -> xr.DataArray:
    """Count the runs in which a contender or the first one failed. NaN without metrics."""
    # The ratio is the cell's number of runs, even if only some outcomes were selected.
    run_count = (result["count"] / result["fraction"]).max("outcome").round()
    return run_count - result.get("pairs", float("nan"))


def get_mean_estimates(result: xr.Dataset, metric: str) -> xr.DataArray:
    """Return `stack_estimates` for the mean of `metric`."""
    mean, low, high = (result[f"mean_{metric}{suffix}"] for suffix in ("", "_low", "_high"))
    undefined = result.get(f"undefined_{metric}", 0)  # Format 2 does not have this variable.
    return stack_estimates(mean, low, high, result["failed"], undefined)


def get_difference_estimates(result: xr.Dataset, metric: str) -> xr.DataArray:
    """Return `stack_estimates` for the paired difference of `metric`, with counts of pairs."""
    mean, low, high = (result[f"diff_{metric}{suffix}"] for suffix in ("", "_low", "_high"))
    undefined = result["pairs"] - result.get(f"pairs_{metric}", result["pairs"])
    return stack_estimates(mean, low, high, count_failed_pairs(result), undefined)
