"""`Optax` against the loop that an optax user would write."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdag as jd
from tests.oracles import compute_value


def run_reference_loop(optimizer, start, steps):
    def g(z):
        return compute_value(z, 0.5, 0.01)

    def step(_, carry):
        z, state = carry
        value, grad = jax.value_and_grad(g)(z)
        updates, state = optimizer.update(grad, state, z, value=value, grad=grad, value_fn=g)
        return z + updates, state

    return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]


def create_counting_optimizer():
    """Return an optimiser whose `count` differs between runs, so lanes must not share it."""

    def update(grads, state, params=None, **extras):
        count = jax.tree.map(lambda n, g: n + (g > 0), state["count"], grads)
        return jax.tree.map(lambda g, n: -0.05 * g / (1 + n), grads, count), {"count": count}

    def init(params):
        return {"count": jax.tree.map(lambda p: jnp.zeros_like(p, jnp.int32), params)}

    return optax.GradientTransformation(init, update)


@pytest.mark.x64
@pytest.mark.parametrize(
    "optimizer",
    [optax.adam(0.02), optax.lamb(0.02), optax.lbfgs(), optax.MultiSteps(optax.adam(0.02), 3)],
)
def test_one_run_takes_the_steps_of_a_plain_loop(optimizer):
    solution = jd.solve(jd.Bivariate(0.5), 0.01, [1.5, -0.7], jd.Optax(optimizer, steps=12))
    expected = run_reference_loop(optimizer, jnp.array([1.5, -0.7]), 12)
    np.testing.assert_allclose(solution.point[0], expected, 1e-8)


@pytest.mark.x64
@pytest.mark.parametrize(
    "optimizer", [optax.adam(optax.linear_schedule(0.05, 0.01, 30)), create_counting_optimizer()]
)
def test_runs_keep_their_own_count_beside_failed_and_shorter_runs(optimizer):
    rng = np.random.default_rng(0)
    starts, steps = rng.uniform(-2, 2, (7000, 2)), rng.integers(0, 20, 7000)
    steps[rng.integers(0, 7000, 30)] = 60
    starts[::520] = np.nan  # the first lane of each block is among these
    method = jd.Optax(optimizer, steps=steps[:, None])
    solution = jd.solve(jd.Bivariate(0.5), 0.01, starts, method, threads=1)
    expected = jax.vmap(lambda z, n: run_reference_loop(optimizer, z, n))(starts, steps)
    np.testing.assert_allclose(solution.point, expected, atol=1e-9)
    np.testing.assert_array_equal(solution.steps, np.where(np.isnan(starts[:, 0]), 0, steps))


@pytest.mark.parametrize("optimizer", [optax.adam(0.02), optax.noisy_sgd(0.02, key=0)])
def test_narrow_and_wide_blocks_round_alike(optimizer):
    starts = np.random.default_rng(0).uniform(-2, 2, (130, 2))
    job = jd.Bivariate(1.0), [0.3, 0.05], starts, jd.Optax(optimizer, steps=30)
    expected, chunked = (jd.solve(*job, dtype="float32", chunk_size=size) for size in (None, 7))
    np.testing.assert_array_equal(expected.point, chunked.point)


def test_another_learning_rate_compiles_nothing(compilations):
    def get_end_point(rate):
        method = jd.Optax(optax.adam(rate), steps=1)
        return jd.solve(jd.Bivariate(0.5), 0.01, [1.5, -0.7], method).point[0]

    get_end_point(0.02)
    compilations.clear()
    np.testing.assert_allclose(
        get_end_point(0.25), [1.25, -0.45], 1e-7
    )  # Adam's first step is the sign.
    assert not compilations


def create_random_walk(key):
    """Return an optimiser whose updates are standard normal, whatever the gradient."""

    def update(grads, key, params=None):
        key, subkey = jax.random.split(key)
        return jax.random.normal(subkey, grads.shape, grads.dtype), key

    return optax.GradientTransformation(lambda params: key, update)


def test_each_run_and_stage_has_its_own_noise_for_any_chunk_size():
    method = jd.Optax(create_random_walk(jax.random.PRNGKey(3)), steps=1)
    job = jd.Bivariate(0.5), [1.0, 1.0], np.zeros((2000, 2)), method
    end_points = jd.solve(*job, keep_stages=True).stages
    updates = np.diff(end_points, axis=1, prepend=0).reshape(2000, 4)
    np.testing.assert_allclose(np.cov(updates.T), np.eye(4), atol=0.12)
    chunked = jd.solve(*job, keep_stages=True, chunk_size=333, threads=1).stages
    np.testing.assert_array_equal(chunked, end_points)
    path = jd.trajectory(jd.Bivariate(0.5), [1.0, 1.0], [0, 0], method)
    np.testing.assert_allclose(path.point[1:], end_points[0], 1e-12)


def test_a_sweeps_noise_follows_its_seed_and_is_kept_on_resume(tmp_path):
    method = jd.Optax(optax.noisy_sgd(0.1, key=jax.random.key(1)), steps=3)

    def get_distance(runs=60, **options):
        result = jd.sweep(jd.Bivariate(0.5), 0.1, [0, 0], method, runs=runs, **options)
        return result.mean_distance.item()

    get_distance(25, out=tmp_path / "noisy.nc")
    expected = get_distance()
    assert get_distance(out=tmp_path / "noisy.nc", chunk_size=7) == pytest.approx(
        expected, rel=1e-12
    )
    assert len({expected, get_distance(seed=1), get_distance(seed=2**32), get_distance(1)}) == 4


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "lookahead"),
        (optax.chain(optax.clip(1), optax.lookahead(optax.sgd(0.1), 2, 0.5)), "chain"),
        (optax.contrib.dpsgd(0.1, 1.0, 0.1, 0), "chain"),
    ],
)
def test_optimisers_that_cannot_work_are_rejected_by_name(optimizer, name):
    with pytest.raises(ValueError, match=f"{name}.* cannot work"):
        jd.solve(jd.Bivariate(0.5), 0.1, [0, 0], jd.Optax(optimizer, steps=3))


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_a_rate_for_each_run_gives_the_steps_of_that_plain_rate(name):
    rates, arguments = [0.003, 0.05], (jd.Bivariate(0.5), 0.1, [1.0, -1.0])
    varying = jd.solve(*arguments, jd.Optax.named(name, np.array(rates)[:, None], steps=20))
    for rate, point in zip(rates, varying.point, strict=True):
        plain = jd.solve(*arguments, jd.Optax(getattr(optax, name)(rate), steps=20))
        np.testing.assert_allclose(point, plain.point[0], rtol=1e-9)
