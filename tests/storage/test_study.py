import json
from pathlib import Path

import numpy as np
import pytest

import jaxdag as jd
from jaxdag.storage.identity import find_differences
from jaxdag.storage.serialization import serialize_arguments
from jaxdag.sweeps.specification import build_specification, draw_job

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.toml"))
EXAMPLES = [path for path in EXAMPLES if path.stem != "standard_table"]  # It has its own test.
STUDY = "runs = 1e3\n[problem]\na = 0.5\n[schedule]\nmu = 'grid:0.005,0.05'\n"
STARTS = jd.Uniform(-2, 2)


@pytest.fixture
def read_from_text(tmp_path):
    def read_from_text(text, name="study.toml"):
        (tmp_path / name).write_bytes(text.encode())
        return jd.read_study(tmp_path / name)

    return read_from_text


def get_parts(study):
    study = {"starts": STARTS, "method": jd.GradientFlow()} | study
    return [study[key] for key in ("problem", "schedule", "starts", "method")]


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_run(path):
    result = jd.sweep(**jd.read_study(path, runs=64))
    assert result["count"].sel(outcome=["global", "spurious"]).sum() == result["count"].sum() > 0


@pytest.mark.parametrize(
    "text",
    [STUDY, "\ufeff" + STUDY.replace("\n", "\r\n"), STUDY.upper(), STUDY.replace("0.5", "'0.5'")],
)
def test_a_study_is_the_same_sweep_as_its_python(read_from_text, text):
    expected = serialize_arguments(
        jd.Bivariate(0.5), jd.Grid([0.005, 0.05]), STARTS, jd.GradientFlow()
    )
    assert (
        serialize_arguments(*get_parts(read_from_text(text))) == expected
        and read_from_text(text)["runs"] == 1000
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STUDY.replace("runs", "run"), "Did you mean 'runs'"),
        (STUDY + "[method]\nname = 'hbgd'\nmomentun = 0.5", "Did you mean 'momentum'"),
        (STUDY + "seed = 3", r"seed is inside \[schedule\]"),
        (STUDY.replace("0.5", "0,5"), "not TOML.*line 3"),
        (STUDY.replace("0.5", "true"), "a must be a number"),
        (STUDY + "[method]\ncertify = 'no'", "true or false"),
        ("RUNS = 5\n" + STUDY, "sets runs twice"),
        ("format_version = true\n" + STUDY, "must be an integer"),
        ("format_version = 4\n" + STUDY, "upgrade jaxdag"),
        ("[problem]\na = 1", r"needs a \[schedule\]"),
        (STUDY.replace("mu", "mu0"), "schedule needs a name"),
    ],
)
def test_an_invalid_study_is_rejected(read_from_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_from_text(text)


@pytest.mark.parametrize(
    "arguments",
    [
        *(get_parts(jd.read_study(path)) for path in EXAMPLES),
        (
            jd.Bivariate.from_covariance([[3, 1], [1, 2]]),
            [0.1, 0.01],
            [0, 1],
            jd.Optax.named("sgd"),
        ),
        (
            jd.Bivariate(1),
            jd.schedules.algorithm2(),
            jd.Normal(),
            jd.GradientFlow(solver=jd.Rodas4()),
        ),
        (jd.Bivariate(1), 0.1, STARTS, jd.HeavyBall(jd.Curvature(jd.Grid([0.5, 1])), steps=9)),
    ],
)
def test_a_specification_round_trips(read_from_text, arguments):
    serialized = serialize_arguments(*arguments)
    rebuilt = read_from_text(json.dumps({"specification": serialized}), "result.json")
    assert not list(find_differences(serialized, serialize_arguments(*get_parts(rebuilt))))


@pytest.mark.x64
def test_sharing_survives_a_file_and_counts_as_a_difference(read_from_text):
    a = jd.Uniform(0.2, 3)
    shared, independent = (
        serialize_arguments(
            jd.Bivariate(a), jd.schedules.algorithm2(other), STARTS, jd.GradientFlow()
        )
        for other in (a, jd.Uniform(0.2, 3))
    )
    assert list(find_differences(shared, independent)) == [
        'schedule.a is "same:a" in the file and uniform now'
    ]
    for serialized, is_shared in ((shared, True), (independent, False)):
        study = read_from_text(json.dumps({"specification": serialized}), "result.json")
        index = np.arange(8)
        job = draw_job(
            build_specification(*get_parts(study), 0, "float64").template,
            index,
            index,
            index,
            "float64",
        )
        square = np.asarray(job.problem.a) ** 2
        assert np.allclose(job.schedule[:, 0], square / 4 / (square + 1) ** 1.5) == is_shared


def test_two_grids_of_one_name_are_two_dimensions():
    problem, schedule = jd.Bivariate(jd.Grid([1, 2])), jd.schedules.algorithm2(jd.Grid([0.5]))
    assert list(build_specification(problem, schedule, STARTS, None, 0, "float64").grids) == [
        "a",
        "schedule_a",
    ]
