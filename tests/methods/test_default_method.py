import numpy as np
import pytest

import jaxdag as jd
from jaxdag.cli.flag_conversion import build_graph_run
from jaxdag.cli.flags import SweepFlags
from jaxdag.methods.default_method import choose_default_method


class CustomLoss(jd.LinearSEM):
    def f(self, point):
        return super().f(point) + (point**4).sum()


@pytest.mark.parametrize(
    ("loss", "l1", "nodes"), [("least-squares", 0, 33), ("likelihood-ev", 0.01, 4)]
)
def test_without_a_method_the_truth_is_found_where_the_flow_is_rejected(loss, l1, nodes):
    truth = jd.graphs.erdos_renyi(nodes, 1, seed=0)
    problem = jd.LinearSEM.from_weights(truth, loss=loss, l1=l1)
    solution = jd.solve(problem, [1, 0.1, 0.01, 0.001], np.zeros_like(truth))
    np.testing.assert_allclose(solution.point[0], truth, atol=0.1)


@pytest.mark.parametrize(
    ("problem", "kind"),
    [
        (jd.Bivariate(0.5), jd.GradientFlow),
        (jd.ErdosRenyi(5), jd.GradientFlow),
        (jd.ErdosRenyi(6), jd.ADMM),
        (CustomLoss(np.eye(6)), jd.OrthantLBFGS),
        (jd.ErdosRenyi(jd.Grid([5, 40])), jd.ADMM),
        (jd.ErdosRenyi(5, l1=jd.Grid([0, 0.1])), jd.ADMM),
        (jd.ErdosRenyi(40, loss=jd.Grid(["least-squares", "likelihood-ev"])), jd.OrthantLBFGS),
        (jd.ErdosRenyi(40, acyclicity=lambda weights: weights.trace()), jd.OrthantLBFGS),
    ],
)
def test_one_method_supports_every_cell_of_a_sweep(problem, kind):
    assert type(choose_default_method(problem)) is kind


def test_a_contender_without_a_method_gets_one_that_takes_its_l1(tmp_path):
    contender = '[[contenders]]\nname = "{}"\nschedule = [1, 0.01]\nl1 = {}\n'
    text = (
        "runs = 2\n[problem]\nnodes = 3\n" + contender.format("a", 0) + contender.format("b", 0.1)
    )
    (tmp_path / "study.toml").write_text(text)
    smooth, sparse = jd.read_study(tmp_path / "study.toml")["contenders"].values()
    assert isinstance(smooth.method, jd.GradientFlow) and sparse.method.TAKES_L1


def test_a_schedule_that_changes_the_function_gets_a_method_that_can_follow_it():
    truth = jd.graphs.erdos_renyi(4, 1, seed=0)
    problem = jd.LinearSEM.from_weights(truth, "expm", l1=0.01)
    solution = jd.solve(problem, jd.schedules.AugmentedLagrangian(), np.zeros_like(truth))
    np.testing.assert_allclose(solution.point[0], truth, atol=0.1)


@pytest.mark.parametrize("nodes", [3, 12, 40])
@pytest.mark.parametrize(
    "settings", [{}, {"l1": 0.02}, {"loss": "likelihood-ev"}, {"acyclicity": "expm"}], ids=str
)
def test_flags_and_study_files_share_the_default_of_python(tmp_path, nodes, settings):
    expected = choose_default_method(jd.ErdosRenyi(nodes, **settings))
    flags = SweepFlags(nodes=str(nodes), **{key: str(value) for key, value in settings.items()})
    assert repr(build_graph_run(flags)["method"]) == repr(expected)
    lines = [f"{key} = {value!r}" for key, value in settings.items()]
    text = "\n".join(["schedule = 0.1", "[method]", "[problem]", f"nodes = {nodes}", *lines])
    (tmp_path / "study.toml").write_text(text)
    assert repr(jd.read_study(tmp_path / "study.toml")["method"]) == repr(expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"nodes": "4", "steps": "30"}, jd.ADMM(steps=30)),
        ({"nodes": "12", "tol": "1e-4"}, jd.ADMM(tol=1e-4)),
        ({"nodes": "12", "horizon": "3"}, jd.GradientFlow(horizon=3)),
        ({"nodes": "4", "steps": "30", "loss": "likelihood-nv"}, jd.OrthantLBFGS(steps=30)),
    ],
)
def test_method_flags_without_a_name_configure_a_method_that_has_them(flags, expected):
    assert repr(build_graph_run(SweepFlags(**flags))["method"]) == repr(expected)


def test_step_size_flag_without_a_name_selects_adam():
    assert isinstance(build_graph_run(SweepFlags(nodes="9", step_size="0.01"))["method"], jd.Optax)


@pytest.mark.parametrize(("version", "kind"), [(2, jd.GradientFlow), (3, jd.ADMM)])
def test_study_keeps_the_default_method_of_its_format_version(tmp_path, version, kind):
    path, header = tmp_path / "study.toml", f"format_version = {version}\nproblem.nodes = 12\n"
    path.write_text(header + "schedule = 0.1")
    study = jd.read_study(path)
    assert type(study.get("method", choose_default_method(study["problem"]))) is kind
    path.write_text(header + '[[contenders]]\nname = "a"\nschedule = 0.1')
    assert type(jd.read_study(path)["contenders"]["a"][1]) is kind
