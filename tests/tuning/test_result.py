import json
from pathlib import Path

import pytest

import jaxdag as jd
from jaxdag.storage import tuned

STORED = Path(__file__).with_name("tuned_v1.json")


def test_a_version_1_file_still_opens():
    schedule, method = jd.load_tuned(STORED)
    assert schedule.tolist() == [0.25, 0.05, 0.01]
    assert isinstance(method, jd.HeavyBall) and method.steps == 100
    assert method.momentum.tolist() == [0.5, 0.7, 0.9]
    assert method.step_size.scale.tolist() == [1.0, 0.9, 0.8]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_opens(encoding, tmp_path):
    (tmp_path / "t.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert jd.load_tuned(tmp_path / "t.json").schedule.tolist() == [0.25, 0.05, 0.01]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": True}, "must be an integer"),
        ({"version": 4}, "format version 4.*upgrade"),
        ({"format": "other"}, "not a tuned schedule"),
        ({"method": 3}, "a method with a name"),
        ({"method": {"name": "hbgd", "momentum": 1.5}}, "momentum must be"),
        ({"schedule": [0.1, "x"]}, "schedule must be a number"),
        ({"schedule": None}, "needs a schedule"),
        ({"learner": {"l1": -1}}, "l1 must be"),
        ({"learner": {"l2": 1}}, "unknown setting of a learner"),
        ({"learner": [1]}, "learner must be a table"),
    ],
)
def test_the_error_names_the_file_and_the_invalid_field(change, message, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps(json.loads(STORED.read_text()) | change))
    with pytest.raises(ValueError, match=f"t.json.*{message}"):
        jd.load_tuned(tmp_path / "t.json")


def test_a_truncated_file_is_rejected(tmp_path):
    (tmp_path / "t.json").write_text(STORED.read_text()[:90])
    with pytest.raises(ValueError, match="is not JSON"):
        jd.load_tuned(tmp_path / "t.json")


def test_a_version_1_file_gives_a_learner_and_may_be_replaced(tmp_path):
    learner = jd.load_tuned(STORED).learner
    assert learner.schedule.tolist() == [0.25, 0.05, 0.01] and learner.l1 is None
    (tmp_path / "t.json").write_text(STORED.read_text())
    tuned.save_tuned(tuned.serialize_learner(learner), tmp_path / "t.json", overwrite=False)
    assert json.loads((tmp_path / "t.json").read_text())["version"] == 3
