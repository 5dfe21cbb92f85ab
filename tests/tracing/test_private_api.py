import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.tracing import compilation, private_api
from jaxdag.tracing.traced_function import TracedFunction

SCRIPT = """
import sys, jax, numpy as np
from jax.interpreters import mlir

def get_state():
    modules = [module for name, module in sys.modules.items() if name.startswith("jax.")]
    functions = {
        (module.__name__, name): value
        for module in modules for name, value in vars(module).items() if callable(value)
    }
    return functions | dict(mlir._platform_specific_lowerings["cpu"]) | jax.config.values

before = get_state()
import jaxdag as jd
from jaxdag.tracing import compilation, traced_function
jd.solve, jd.sweep, jd.homotopy
matrices = np.ones((2, 1, 1), np.float32)
inverse = traced_function.TracedFunction.trace(jax.numpy.linalg.inv, matrices)
compilation.jit(lambda function, x: function(x))(inverse, matrices)
after = get_state()
print([key for key, value in before.items() if after[key] is not value and after[key] != value])
"""


def test_importing_and_compiling_leave_jax_unchanged():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.stdout == "[]\n", process.stderr


def test_no_other_module_names_a_private_module_of_jax():
    paths = Path(jd.__file__).parent.rglob("*.py")
    pattern = re.compile(r"jax\._src|\b(jax|jaxlib|mlir)\._[a-z]")
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["private_api.py"]


@pytest.mark.parametrize("missing_name", ["jax._src.dtypes:removed", "jax._src.removed:function"])
def test_programs_run_when_the_private_names_are_removed(monkeypatch, missing_name):
    monkeypatch.setattr(private_api, "_CANONICALIZE", missing_name)
    monkeypatch.setattr(private_api, "_ENABLE_CACHE", missing_name)
    lower = jax.stages.Traced.lower
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda self: lower(self))
    monkeypatch.setattr("jaxdag.tracing.cache.get_directory", lambda: None)
    matrices = np.random.default_rng(0).normal(size=(3, 2, 2)).astype(np.float32)
    function = TracedFunction.trace(lambda shift: jnp.linalg.inv(matrices + shift), np.float32(0))
    result = compilation.jit(lambda function: function(2.0))(function)
    np.testing.assert_allclose(result, np.linalg.inv(matrices + 2), 1e-4)


def test_an_array_that_the_user_read_in_float32_is_traced_in_float64():
    values = np.array([0.1, 0.2])
    users_function = jax.jit(lambda x: x + values)
    users_function(jnp.ones(2))
    (constant,) = TracedFunction.trace(lambda x: x * values, np.ones(2)).constants
    assert constant.tolist() == [0.1, 0.2]
