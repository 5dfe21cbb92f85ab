"""Memory estimates from a jaxpr."""

import math
import weakref
from collections.abc import Iterable

import jax
from jax.extend import core

_PEAK_CACHE: weakref.WeakKeyDictionary[core.Jaxpr, int] = weakref.WeakKeyDictionary()


def estimate_peak_bytes(jaxpr: core.Jaxpr) -> int:
    """Return the peak size of the live values, excluding arguments, in the jaxpr's own order.

    XLA usually needs less, as it never stores the values inside a kernel.
    """
    if jaxpr not in _PEAK_CACHE:
        _PEAK_CACHE[jaxpr] = _compute_peak_bytes(jaxpr)
    return _PEAK_CACHE[jaxpr]


def _compute_peak_bytes(jaxpr: core.Jaxpr) -> int:
    arguments = {*jaxpr.invars, *jaxpr.constvars}
    live = _filter_variables(jaxpr.outvars) - arguments
    size = peak = _count_bytes(live)
    for equation in reversed(jaxpr.eqns):  # In reverse, a value first occurs at its last use.
        results = live.intersection(equation.outvars)
        if not results:
            continue
        last_used = _filter_variables(equation.invars) - arguments - live
        size += _count_bytes(last_used)
        inner_peak = max(
            map(estimate_peak_bytes, core.jaxprs_in_params(equation.params)), default=0
        )
        # A call's results are those of its inner jaxpr, but a loop also keeps the previous carry.
        if equation.primitive.name not in ("while", "scan"):
            inner_peak = max(0, inner_peak - _count_bytes(results))
        peak = max(peak, size + inner_peak)
        size -= _count_bytes(results)
        live -= results
        live |= last_used
    return peak


def sum_array_bytes(jaxpr: core.Jaxpr) -> int:
    """Return the size of all computed arrays, which approximates reverse mode's residuals.

    Scalars are excluded, as they stay in registers, except in the carry of a scan.
    """
    total = 0
    for equation in jaxpr.eqns:
        inner_jaxprs = list(core.jaxprs_in_params(equation.params))
        inner_bytes = sum(map(sum_array_bytes, inner_jaxprs))
        if equation.primitive.name == "scan":
            carry_bytes = _count_bytes(_filter_variables(inner_jaxprs[0].outvars))
            inner_bytes = equation.params["length"] * (inner_bytes + carry_bytes)
        arrays = (x for x in equation.outvars if getattr(x.aval, "size", 0) > 1)
        total += max(inner_bytes, _count_bytes(arrays))
    return total


def _filter_variables(atoms: Iterable[core.Var | core.Literal]) -> set[core.Var]:
    return {atom for atom in atoms if isinstance(atom, core.Var)}


def _count_bytes(variables: Iterable[core.Var]) -> int:
    types = (variable.aval for variable in variables)
    arrays = (aval for aval in types if isinstance(aval, jax.core.ShapedArray))
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
