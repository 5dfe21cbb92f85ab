"""The measurements of `jaxdag bench`, their comparison, and the report file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jaxdag.storage import schema
from jaxdag.storage.migration import read_version
from jaxdag.storage.outputs import FileKind

FORMAT, VERSION = "jaxdag-bench", 1
REPORT_FILE = FileKind("a benchmark's report", rb'\A\{\s*"format": "jaxdag-bench",', (".json",))
REFERENCE = "cpu"
"""The device with which the others are compared."""
DEFAULT_CHOICE = "default"


class Measurement(NamedTuple):
    """One sweep on one device."""

    workload: str
    dtype: str
    device: str
    runs: int
    runs_per_second: float
    first_call_seconds: float
    means: dict[str, float]
    choice: str = DEFAULT_CHOICE


class Curve(NamedTuple):
    """The key of a series of measurements that differ only in the run count."""

    workload: str
    dtype: str
    device: str


class Report(NamedTuple):
    hardware: dict[str, Any]
    devices: dict[str, str]
    """The kind of each device, by its name."""
    measurements: list[Measurement]
    choices: list[Measurement]
    """A GPU's sweeps with other settings of the engine."""
    disagreements: list[str]

    @property
    def hardware_summary(self) -> str:
        """The hardware in one line."""
        cpu, cores, jax = (self.hardware.get(key) for key in ("cpu", "cores", "jax"))
        others = [f"{name}: {kind}" for name, kind in self.devices.items() if name != REFERENCE]
        return "; ".join([f"{cpu}, {cores} cores", *others, f"jax {jax}"])

    def build_curves(self) -> dict[Curve, dict[int, float]]:
        """Return the runs per second of each curve, by run count."""
        curves: dict[Curve, dict[int, float]] = {}
        for row in self.measurements:
            curve = Curve(row.workload, row.dtype, row.device)
            curves.setdefault(curve, {})[row.runs] = row.runs_per_second
        return curves

    def find_crossovers(self) -> dict[Curve, int | None]:
        """Return the run count from which each device stays faster than the CPU, or None."""
        curves = self.build_curves()
        return {
            curve: _find_crossover(rates, curves[curve._replace(device=REFERENCE)])
            for curve, rates in curves.items()
            if curve.device != REFERENCE
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            **schema.to_table(self),
            "measurements": list(map(schema.to_table, self.measurements)),
            "choices": list(map(schema.to_table, self.choices)),
            "crossovers": [
                schema.to_table(curve) | {"runs": runs}
                for curve, runs in self.find_crossovers().items()
            ],
        }


schema.declare_keys(Curve, "workload dtype device")
schema.declare_keys(
    Measurement, "workload dtype device runs runs_per_second first_call_seconds means choice"
)
schema.declare_keys(Report, "hardware devices measurements choices disagreements")


def _find_crossover(rates: dict[int, float], cpu_rates: dict[int, float]) -> int | None:
    """Return the crossover run count. Sizes with no CPU measurement use its maximum rate."""
    crossover = None
    for runs in sorted(rates, reverse=True):
        if rates[runs] <= cpu_rates.get(runs, max(cpu_rates.values())):
            break
        crossover = runs
    return crossover


def find_fastest(measurements: Iterable[Measurement]) -> Measurement:
    return max(measurements, key=lambda row: row.runs_per_second)


def match_measurements(current: Report, earlier: Report) -> list[tuple[Measurement, Measurement]]:
    """Pair the reports' fastest devices, per workload and dtype, at the largest common size."""

    def get_key(row: Measurement) -> tuple[str, str, int]:
        return row.workload, row.dtype, row.runs

    def find_fastest_at(report: Report, key: tuple[str, str, int]) -> Measurement:
        return find_fastest(row for row in report.measurements if get_key(row) == key)

    shared = set(map(get_key, current.measurements)) & set(map(get_key, earlier.measurements))
    largest = {key[:2]: key for key in sorted(shared)}.values()
    return [(find_fastest_at(current, key), find_fastest_at(earlier, key)) for key in largest]


def read_report(path: Path) -> Report:
    """Read a file from `jaxdag bench --out`."""
    content = path.read_bytes()
    try:
        data = json.loads(content)
        if data["format"] != FORMAT:
            raise ValueError(data["format"])
        if data["version"] == VERSION and not (unknown := _list_unknown_keys(data)):
            return _build_report(data)
    except ValueError, TypeError, LookupError, RecursionError:
        raise ValueError(
            f"{path} is not {REPORT_FILE.name}. Make one with: jaxdag bench --out bench.json"
        ) from None
    read_version(data, path, "version", VERSION)
    raise ValueError(f"{path} has the unknown key {unknown[0]!r}; remove or correct it")


def _list_unknown_keys(data: dict[str, Any]) -> list[str]:
    unknown = data.keys() - {"format", "version", "crossovers", *schema.get_keys(Report).values()}
    for row in (*data.get("measurements", ()), *data.get("choices", ())):
        unknown |= set(row) - set(schema.get_keys(Measurement).values())
    for row in data.get("crossovers", ()):
        unknown |= set(row) - {"runs", *schema.get_keys(Curve).values()}
    return sorted(unknown)


def _build_report(data: dict[str, Any]) -> Report:
    measurements, choices = (
        [Measurement(**schema.to_fields(Measurement, row)) for row in data[key]]
        for key in ("measurements", "choices")
    )
    if not all(row.runs > 0 and row.runs_per_second > 0 for row in measurements):
        raise ValueError("sizes and rates are positive")
    hardware, devices = dict(data["hardware"]), dict(data["devices"])
    return Report(hardware, devices, measurements, choices, data["disagreements"])
