import functools
import json

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.cli import app
from jaxdag.storage.serialization import serialize_value
from jaxdag.storage.study import build_argument
from tests import sem_oracles as oracle


@pytest.mark.parametrize(
    ("models", "draw"),
    [
        (jd.ErdosRenyi, jd.graphs.erdos_renyi),
        (jd.ScaleFree, jd.graphs.scale_free),
        [functools.partial(draw, hubs="parents") for draw in (jd.ScaleFree, jd.graphs.scale_free)],
    ],
)
def test_device_graphs_match_the_distribution_of_numpy_graphs(models, draw):
    rng, models = np.random.default_rng(0), models(6, 1)
    problems = jax.jit(lambda u: models.quantile(u))(rng.random((3000, *models.uniform_shape)))
    actual, expected = np.array(problems.optimum), np.array([draw(6, 1, rng) for _ in range(3000)])
    for statistic in (
        lambda W: (W != 0).sum((1, 2)),
        lambda W: (W != 0).sum(2).max(1),
        lambda W: (W != 0).sum(1).max(1),
        lambda W: np.triu(W != 0).sum((1, 2)),
        lambda W: W[W != 0],
    ):
        assert stats.ks_2samp(statistic(actual), statistic(expected), method="asymp").pvalue > 1e-3
    np.testing.assert_allclose(
        problems.covariance[0], oracle.compute_covariance(actual[0]), atol=1e-12
    )


@pytest.mark.parametrize(
    "problem", [jd.ScaleFree(4, 2, "expm", high=1), jd.LinearSEM.from_weights(np.eye(3, k=1))]
)
def test_a_description_rebuilds_the_problem(problem):
    repeated = build_argument("problem", json.loads(json.dumps(serialize_value(problem))))
    assert eqx.tree_equal(repeated, problem)


def run_sweep_command(*arguments):
    arguments = ["sweep", "--json", *map(str, arguments)]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)["sweeps"][
        0
    ]


def test_the_command_sweeps_random_graphs_and_repeats_from_its_result(tmp_path):
    first = run_sweep_command("--nodes", 3, "--runs", 300, "--out", tmp_path / "r.nc")
    count = first["cells"][0]["count"]
    assert count["global"] > 270 and count["global"] + count["spurious"] == 300
    assert run_sweep_command(tmp_path / "r.nc")["cells"] == first["cells"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nodes 201", "at most 200"),
        ("--nodes 3 --a 1", "--a is for two nodes"),
        ("--graph scale-free", "needs --nodes"),
        ("--nodes 3 --graph scale-free --edges-per-node 1.5", "must be an integer"),
        ("--nodes 3 --graph scale-free --hubs roots", "hubs must be 'children' or 'parents'"),
        ("--nodes 3 --hubs parents", "unknown setting of erdos_renyi 'hubs'"),
        ("--nodes 3 --schedule algorithm2", "Bivariate"),
    ],
)
def test_incompatible_flags_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        run_sweep_command(*arguments.split())
