"""Every reader names a key that it does not know, at any level of the file."""

import json
from pathlib import Path

import pytest

import jaxdag as jd
from jaxdag.benchmarking.report import read_report
from jaxdag.storage import tuned

FIXTURES = Path(__file__).parent / "fixtures" / "format_2"
TUNED = tuned.serialize_learner(jd.learners.golem(equal_variances=False)) | {"record": {"seed": 0}}
REPORT = json.loads((FIXTURES / "bench.json").read_text())
SPECIFICATION = {
    "problem": {"nodes": 3},
    "schedule": {"name": "geometric", "mu0": 1, "decay": 0.5, "stages": 2},
    "starts": {"name": "uniform", "low": 0, "high": 1},
    "method": {"name": "gd", "warm_start": {"schedule": 1, "method": {"name": "gd"}}},
}
STUDY = {"format_version": 3, "specification": SPECIFICATION}


@pytest.mark.parametrize("value", [1, None])
@pytest.mark.parametrize(
    ("read_file", "contents", "keys"),
    [
        *(
            (jd.load_tuned, TUNED, keys)
            for keys in [(), ("method",), ("record",), ("learner",), ("learner", "start")]
        ),
        (jd.load_tuned, TUNED, ("learner", "start", "learner")),
        (jd.read_study, STUDY, ()),
        (jd.read_study, STUDY, ("specification",)),
        *((jd.read_study, STUDY, ("specification", key)) for key in SPECIFICATION),
        (jd.read_study, STUDY, ("specification", "method", "warm_start")),
        (read_report, REPORT, ()),
        (read_report, REPORT, ("measurements", 0)),
    ],
)
def test_an_unknown_key_is_named(read_file, contents, keys, value, tmp_path):
    path = tmp_path / "file.json"
    path.write_text(json.dumps(contents))
    read_file(path)
    table = modified = json.loads(json.dumps(contents))
    for key in keys:
        table = table[key]
    table["misspelt"] = value
    path.write_text(json.dumps(modified))
    with pytest.raises(ValueError, match=r"unknown .*'misspelt'"):
        read_file(path)
