import io
import json

import numpy as np
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag.plots.style import format_percent

TAU = {0.5: 0.0214152, 1: 0.0166327, 2: 0.00365894}
MUS = np.geomspace(1e-4, 0.1, 4)


def make_result(a=0.5, relative=False, **grids):
    shape = tuple(map(len, grids.values()))
    p = np.linspace(0.2, 0.8, np.prod(shape, dtype=int)).reshape(shape)
    fraction = xr.DataArray(
        np.stack([p, 1 - p, 0 * p], axis=-1), {**grids, "outcome": ["global", "spurious", "saddle"]}
    )
    specification = {"problem": {"name": "bivariate", "a": a}, "schedule": {"relative": relative}}
    return xr.Dataset(
        {"fraction": fraction, "ci_low": 0.9 * fraction, "ci_high": 1.1 * fraction},
        attrs={"specification": json.dumps(specification)},
    )


def get_line(axes, label):
    return next((x.get_xydata() for x in axes.lines if x.get_label() == label), None)


def test_bars_show_each_fraction_and_keep_labels_as_text():
    figure = jd.plot_sweep({r"$\nonsense$": make_result(), "other": make_result()})
    figure.savefig(io.BytesIO())
    assert [bar.get_width() for bar in figure.axes[0].patches] == [0.2, 0.2, 0.8, 0.8]


def test_curves_are_sorted_on_a_log_axis_with_tau():
    (axes,) = jd.plot_sweep(make_result(mu=MUS[::-1])).axes
    assert axes.get_xscale() == "log" and get_line(axes, "saddle") is None
    np.testing.assert_allclose(get_line(axes, "global").T, [MUS, [0.8, 0.6, 0.4, 0.2]])
    np.testing.assert_allclose(get_line(axes, "τ")[:, 0], TAU[0.5], 1e-5)


def test_a_real_phase_diagram_changes_at_tau():
    result = jd.sweep(jd.Bivariate(jd.Grid([0.5, 1, 1.5, 2])), jd.Grid(MUS), runs=50)
    axes = jd.plot_sweep(result).axes[0]
    assert (axes.get_xscale(), axes.get_yscale()) == ("linear", "log")
    np.testing.assert_allclose(np.interp([1, 2], *get_line(axes, "τ").T), [TAU[1], TAU[2]], 1e-3)
    assert (axes.collections[0].get_array() == 1)[2:].tolist() == [[0, 0, 1, 1], [1, 1, 1, 1]]


def test_tau_is_one_if_relative_and_absent_if_a_is_drawn():
    drawn = {"name": "uniform", "low": 1, "high": 2}
    assert get_line(jd.plot_sweep(make_result(drawn, mu0=MUS)).axes[0], "τ") is None
    axes = jd.plot_sweep(make_result(drawn, True, mu0=[0.5, 2], decay=[0.1, 0.5])).axes[0]
    assert (get_line(axes, "τ")[:, 0] == 1).all() and axes.get_xlabel() == "μ₀ / τ"


def test_the_shortest_grids_become_panels():
    result = make_result(mu=MUS, decay=[0.1, 0.2, 0.3], other=[1, 2]).rename(other="a")
    *panels, _colour_bar = jd.plot_sweep(result).axes
    assert [axes.get_title() for axes in panels] == ["a = 1", "a = 2"]
    np.testing.assert_allclose(
        [get_line(axes, "τ")[0, 0] for axes in panels], [TAU[1], TAU[2]], 1e-5
    )


@pytest.mark.parametrize("grids", [{}, {"mu": MUS}, {"mu": MUS, "decay": [0.1, 0.5]}])
def test_unranked_runs_appear_in_every_type_of_figure(grids):
    result = make_result(**grids).assign_coords(outcome=["global", "unranked", "saddle"])
    figure = jd.plot_sweep(result)
    figure.savefig(io.BytesIO())
    assert any("unranked" in label for label in figure.axes[0].get_legend_handles_labels()[1])


def test_a_fraction_below_one_never_prints_as_100_percent():
    assert list(map(format_percent, [1, 1 - 1e-8, 0.50149])) == ["100%", "99.999999%", "50.15%"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (make_result(p=range(30), q=range(30), r=range(25)), "needs 25 panels"),
        ({"one": make_result(), "two": make_result(mu=MUS)}, "same grids"),
        (xr.Dataset(), "result of sweep"),
    ],
)
def test_what_cannot_be_drawn_is_explained(result, message):
    with pytest.raises(ValueError, match=message):
        jd.plot_sweep(result)
