import pytest

from jaxdag import Outcome
from jaxdag.cli.sweep_tables import print_sweeps
from jaxdag.statistics.accumulator import SweepAccumulator
from jaxdag.sweeps.groups import Groups
from jaxdag.sweeps.summary import Design, summarise_sweep


def test_unranked_runs_count_in_the_mean_distance_and_have_a_column(capsys):
    accumulator, design = SweepAccumulator.empty(1, 1), Design.create(10, "random", None, 0.95)
    # Each row is the number of runs, how many converged, and their summed distance and steps.
    accumulator.sums[0, 0, Outcome.GLOBAL] = 5, 5, 1, 50, 0
    accumulator.sums[0, 0, Outcome.UNRANKED] = 3, 0, 7, 30, 0
    accumulator.sums[0, 0, Outcome.DIVERGED] = 2, 0, 1e12, 20, 0
    result = summarise_sweep(accumulator, {}, Groups((), (), (), 1), design)
    assert result.mean_distance == pytest.approx((1 + 7) / (5 + 3))
    print_sweeps({"": result.assign_attrs(design._asdict())}, 0, "best DAG")
    printed = capsys.readouterr().out
    assert "unranked" in printed and "30.000%" in printed and "2 diverged" in printed
