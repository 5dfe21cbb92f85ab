"""No command replaces an input, or writes two outputs to one file."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxdag.cli import app

SETTING = {"schedule": [0.1], "method": {"name": "gd", "steps": 2}}
FILES = {
    "tuned.json": json.dumps({"format": "jaxdag-tuned", "version": 2, **SETTING}),
    "data.csv": "x,y\n0,1\n1,3\n2,2\n",
    "study.toml": 'learner = "tuned.json"\n[problem]\nnodes = 3\n',
    "compare.toml": '[[contenders]]\nname = "a"\nlearner = { name = "tuned.json" }\n',
}
SYMLINKS = {
    "link.json": "tuned.json",
    "data.png": "data.csv",
    "study.svg": "study.toml",
    "study.md": "compare.toml",
    "result.png": "result.csv.nc",
}


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("sub").mkdir()
    shutil.copy(Path(__file__).parents[1] / "storage/fixtures/two_nodes_1.nc", "result.csv.nc")
    for name, content in FILES.items():
        Path(name).write_text(content)
    for name, target in SYMLINKS.items():
        Path(name).symlink_to(target)


def run_command(command):
    CliRunner().invoke(app, [*shlex.split(command), "--overwrite"], catch_exceptions=False)


@pytest.mark.parametrize(
    "command",
    [
        "tune --tuned tuned.json --out sub/../tuned.json",
        "tune --nodes 3 --learner link.json --out ~/tuned.json",
        "tune --data data.csv --plot data.png",
        "sweep --tuned tuned.json --out link.json",
        "sweep --data ~/data.csv --records data.csv",
        "sweep study.toml --out tuned.json",
        "sweep study.toml --plot study.svg",
        "sweep result.csv.nc --seed 1 --out result.csv.nc",
        "sweep result.csv.nc --seed 1 --out result.csv",
        "compare --learner fast,tuned.json --out tuned.json",
        "compare --contender 'a: --tuned tuned.json' --contender 'b: --mu 1' --out link.json",
        "compare --contender 'a: --learner tuned.json' --learner fast --out tuned.json",
        "compare compare.toml --out tuned.json",
        "compare compare.toml --table study.md",
        "compare --data data.csv --table data.csv",
        "solve --starts data.csv --out ./data.csv",
        "solve --start 0,1 --tuned tuned.json --out link.json",
        "basins --data data.csv --out data.csv",
        "landscape --data data.csv --plot data.png",
        "replay result.csv 0 --plot result.png",
        "bench --against tuned.json --out link.json",
    ],
)
def test_an_input_is_never_replaced(command):
    with pytest.raises(ValueError, match="is an input"):
        run_command(command)


@pytest.mark.parametrize(
    "command",
    [
        "solve --start 0,1 --out both.png --plot sub/../both.png",
        "compare --out both.csv --table ~/both.csv",
        "compare --records both.csv --table both.csv",
    ],
)
def test_two_outputs_cannot_share_a_file(command):
    with pytest.raises(ValueError, match="cannot hold both"):
        run_command(command)
