import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxdag.tracing import cache, compilation

VECTOR = np.array([1.0, 2.0, 3.0], np.float32)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX permissions")


@pytest.fixture
def set_option():
    original = dict(jax.config.values)
    names = []
    yield lambda name, value: names.append(name) or jax.config.update(name, value)
    for name in names:
        jax.config.update(name, original[name])


@pytest.fixture
def cache_directory(tmp_path, set_option):
    set_option("jax_compilation_cache_dir", None)
    with mock.patch("platformdirs.user_cache_dir", return_value=str(tmp_path)):
        yield tmp_path / "jaxdag-programs"


def call_uncompiled(function=lambda x: 2 * x, *arguments):
    """Call a new `jit` of `function`, as a new process would. Return the result and `is_hit`."""
    compile_original = jax.stages.Lowered.compile
    with mock.patch.object(jax.stages.Lowered, "compile", autospec=True) as compile_lowered:
        compile_lowered.side_effect = compile_original
        result = compilation.jit(lambda *x: function(*x))(*arguments or [VECTOR])
    return result, not compile_lowered.called


def assert_miss():
    result, is_hit = call_uncompiled()
    assert result.tolist() == [2, 4, 6] and not is_hit


def assert_hit():
    result, is_hit = call_uncompiled()
    assert result.tolist() == [2, 4, 6] and is_hit


SCRIPT = """
import jax, jax.numpy as jnp, numpy as np, jaxdag as jd
from jaxdag.tracing import compilation
compiled, compile_lowered = [], jax.stages.Lowered.compile
jax.stages.Lowered.compile = lambda self: compiled.append(self) or compile_lowered(self)
end = jd.solve(jd.Bivariate(0.5), 0.05, [0, 1], jd.GradientDescent(0.1, 5)).point.tolist()
inverses = compilation.jit(jnp.linalg.inv)(np.eye(3) * np.array([2.0, 4])[:, None, None])
print(len(compiled), jax.config.jax_compilation_cache_dir, end, inverses[:, 0, 0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets XDG_CACHE_HOME")
def test_a_second_process_compiles_nothing(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "JAX" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
        )
        for _ in range(2)
    )
    count, setting, results = first.stdout.split(maxsplit=2)
    assert int(count) > 0 and setting == "None" and results.endswith("[0.5  0.25]\n")
    assert (second.stdout, second.stderr) == (f"0 None {results}", "")


def test_a_hit_needs_no_lowering_and_its_results_can_be_differentiated(cache_directory):
    assert_miss()
    with mock.patch.object(jax.stages.Traced, "lower", side_effect=AssertionError):
        result, _ = call_uncompiled()
    assert jax.typeof(result) == jax.typeof(VECTOR)
    assert jax.grad(lambda x: (x * x).sum())(result).tolist() == [4, 8, 12]


def create_table(value):
    table = np.zeros(5000, np.float32)
    table[2500] = value
    return table


def scale_with_primitive(factor):
    primitive = Primitive("scale")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: factor * x, multiple_results=False))
    return primitive.bind


@pytest.mark.parametrize(
    "create_function",
    [
        lambda k: lambda x: x * (1 + k * 2.0**-23),
        lambda k: lambda x: x**k,
        lambda k: lambda x: (x, 2 * x, 3 * x)[k],
        lambda k: lambda x: x + jnp.dot(create_table(k), jnp.ones(5000)),
        lambda k: lambda x: jax.lax.scan(lambda y, z: (y + z, None), x, create_table(k))[0],
        lambda k: lambda x: jax.lax.cond(x[0] > 0, lambda: k * x, lambda: x),
        lambda k: lambda x: x + jax.random.normal(jax.random.key(k)),
        lambda k: lambda x: jnp.linalg.inv(jnp.diag(x) + k),
        scale_with_primitive,
    ],
)
def test_programs_that_differ_never_share_an_entry(cache_directory, create_function):
    for k, expected_hit in [(1, False), (2, False), (1, True)]:
        result, is_hit = call_uncompiled(create_function(k))
        np.testing.assert_array_equal(result, jax.jit(create_function(k))(VECTOR))
        assert is_hit == expected_hit


def test_unused_arguments_are_part_of_the_key(cache_directory):
    assert call_uncompiled(lambda x, y: -x, 1, 2)[0] == -1
    assert call_uncompiled(lambda x, y: -y, 1, 2)[0] == -2


def test_a_program_with_a_callback_is_not_stored(cache_directory):
    for callback in (np.sin, np.cos):
        result, _ = call_uncompiled(lambda x, f=callback: jax.pure_callback(f, x, x))
        np.testing.assert_allclose(result, callback(VECTOR))
    assert not list(cache_directory.iterdir())


@pytest.mark.parametrize(
    "change",
    [
        mock.patch.dict(os.environ, XLA_FLAGS="--xla_cpu_enable_fast_math=false"),
        mock.patch("jaxlib.__version__", "0.0.0"),
        mock.patch.object(cache.topologies.TopologyDescription, "serialize", lambda _: b"-avx2"),
    ],
)
def test_another_compiler_or_processor_is_a_miss(cache_directory, change):
    assert_miss()
    with change:
        assert_miss()
    assert_hit()


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
    ],
)
def test_a_corrupt_entry_is_replaced(cache_directory, corrupt):
    assert_miss()
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert_miss()
    assert_hit()


def test_an_entry_of_another_program_or_format_is_replaced(cache_directory):
    assert_miss()
    (entry,) = cache_directory.iterdir()
    call_uncompiled(lambda x: 3 * x)
    (other_entry,) = set(cache_directory.iterdir()) - {entry}
    other_entry.replace(entry)
    assert_miss()
    cache.write_entry(entry, b"not an executable")
    assert_miss()
    assert_hit()


@posix_only
@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_nothing_that_others_can_write_is_loaded(cache_directory, mode):
    assert_miss()
    next(cache_directory.iterdir()).chmod(mode)
    assert_miss()
    assert_hit()
    cache_directory.chmod(mode)
    with pytest.warns(UserWarning, match="other users can write"):
        assert_miss()


@posix_only
def test_a_directory_of_another_user_is_not_trusted():
    status = mock.Mock(st_mode=0o40700, st_uid=os.geteuid() + 1)
    assert cache._is_writable_by_others(status)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_no_file(cache_directory, code):
    with mock.patch("os.replace", side_effect=OSError(code, os.strerror(code))):
        assert_miss()
    assert not list(cache_directory.iterdir())


def test_a_directory_that_cannot_be_created_is_harmless(cache_directory):
    cache_directory.write_text("a file has this name")
    assert_miss()


@posix_only
def test_without_a_home_directory_nothing_is_written(set_option, monkeypatch, tmp_path):
    set_option("jax_compilation_cache_dir", None)
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with mock.patch("pwd.getpwuid", side_effect=KeyError("uid not found")):
        assert_miss()
    assert not list(tmp_path.iterdir())


def test_concurrent_writers_never_expose_a_partial_entry(tmp_path):
    entry, contents = tmp_path / "key.program", [os.urandom(10**5) for _ in range(4)]

    def write_and_read(content):
        cache.write_entry(entry, content)
        return cache.read_entry(entry)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 5)) <= set(contents)


@pytest.mark.parametrize(
    "option", [("jax_enable_compilation_cache", False), ("jax_compilation_cache_max_size", 0)]
)
def test_jaxs_options_disable_the_cache(cache_directory, set_option, option):
    set_option(*option)
    assert_miss()
    assert not cache_directory.exists()


def test_the_users_own_programs_are_not_stored(cache_directory):
    assert jax.jit(lambda x: compilation.jit(lambda y: y + 1)(x))(1) == 2
    assert not cache_directory.exists()


def test_eviction_keeps_the_recently_used_entries_within_the_limit(tmp_path, set_option):
    set_option("jax_compilation_cache_max_size", 3500)
    (tmp_path / "notes.txt").write_text("not an entry")
    for timestamp, name in enumerate("abc"):
        cache.write_entry(tmp_path / f"{name}.program", os.urandom(1000))
        os.utime(tmp_path / f"{name}.program", (timestamp, timestamp))
    cache.read_entry(tmp_path / "a.program")
    cache.write_entry(tmp_path / "d.program", os.urandom(1000))
    cache.write_entry(tmp_path / "oversized.program", os.urandom(4000))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "notes"]
