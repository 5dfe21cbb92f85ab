"""The model's estimate for a whole sweep of flows: `python -m tests.h100.basin`.

A GPU plan is run on the CPU, at full size, to count its loop iterations and to check its result.
"""

import collections
import re
from unittest import mock

import jax
import pytest

import jaxdag as jd
from tests.h100.compiler import compile_sweep, use_gpu_plans
from tests.h100.model import WAIT_SECONDS, Model
from tests.oracles import load_reference

_while_loop = jax.lax.while_loop


def patch_while_loop(events=None):
    """Give each loop a named scope, and count its entries and iterations in any `events`."""

    keys = []

    def record_event(index):
        events[keys[int(index)]] += 1

    def while_loop(condition, body, initial):
        max_size = max(map(jax.numpy.size, jax.tree.leaves(initial)))
        name = f"loop_{body.__name__}_{max_size}"

        def emit_event(event):
            if events is not None:
                keys.append((name, event))
                jax.debug.callback(record_event, len(keys) - 1, ordered=True)

        emit_event("entries")
        with jax.named_scope(name):
            return _while_loop(
                condition, lambda carry: (emit_event("iterations"), body(carry))[1], initial
            )

    jax.clear_caches()
    return mock.patch.object(jax.lax, "while_loop", while_loop)


def print_estimate(certify):
    arguments = jd.Bivariate(0.5), 0.005, None, jd.GradientFlow(certify=certify)
    with patch_while_loop():
        programs = compile_sweep(*arguments)
    runs, events = programs["run_chunk_stages"].plan.capacity, collections.Counter()
    with patch_while_loop(events), use_gpu_plans():
        fraction = jd.sweep(*arguments, runs=runs, threads=1).fraction.sel(outcome="global")
    assert float(fraction) == pytest.approx(
        load_reference("basin")[0]["p_global"], abs=2 / runs**0.5
    )

    def count_iterations(loop):
        name = re.search(r"(loop_\w+)/while$", loop.scope)
        if name is None:  # the loop over stages
            return 1
        return -(-events[name[1], "iterations"] // events[name[1], "entries"])

    seconds = {
        name: Model(program).compute_total_cost(count_iterations).seconds
        for name, program in programs.items()
    }
    total = sum(seconds.values()) + WAIT_SECONDS
    parts = ", ".join(f"{name} {part / total:.0%}" for name, part in seconds.items())
    print(f"certify={certify}: an estimated {runs / total:.2g} flows a second ({parts})")
    counts = {name: count for (name, event), count in events.items() if event == "iterations"}
    print(f"Iterations: {counts}")


if __name__ == "__main__":
    print_estimate(certify=True)
    print_estimate(certify=False)
