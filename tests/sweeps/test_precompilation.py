import jax.numpy as jnp
import pytest
from jax._src import compiler

import jaxdag as jd
from jaxdag.sweeps import execution


def test_precompilation_leaves_only_the_reductions_to_compile(monkeypatch):
    compiled, compile_or_load = [], compiler.compile_or_get_cached
    precompile = execution.precompile_programs

    def record_compilation(backend, module, *arguments, **keywords):
        if "call @" in str(module) or "while" in str(module):  # Not a single operation.
            compiled.append(module)
        return compile_or_load(backend, module, *arguments, **keywords)

    monkeypatch.setattr(compiler, "compile_or_get_cached", record_compilation)
    monkeypatch.setattr(
        execution, "precompile_programs", lambda *x: (precompile(*x), compiled.clear())
    )
    convex = jd.Objective(lambda z: jnp.sum((z - 0.5) ** 2) + jnp.sum((z - 0.5) ** 6) / 1e3, size=2)
    metrics = {"x": lambda solution, problem: solution.point[0]}
    descent = jd.GradientDescent(0.25, steps=60)
    result = jd.sweep(
        convex, 1.0, method=descent, metrics=metrics, runs=50, threads=3, device="cpu"
    )
    assert len(compiled) <= 2  # the sums and the moments
    assert result["mean_x"] == pytest.approx(0.5)
