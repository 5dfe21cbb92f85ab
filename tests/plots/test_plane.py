import io

import numpy as np

import jaxdag as jd
from jaxdag.single_run.trajectory import Trajectory


def test_a_map_has_its_origin_at_the_lower_left():
    box = jd.Uniform([-1, -2], [3, 1])
    axes = jd.plot_basins(jd.basins(jd.Bivariate(0.5), 0.005, box, resolution=8)).axes[0]
    (image,) = axes.images
    np.testing.assert_allclose(image.get_extent(), [-1, 3, -2, 1])
    assert image.origin == "lower"
    red, _, blue, _ = np.moveaxis(image.get_array(), -1, 0)
    assert red[-1, 0] > blue[-1, 0] and red[0, 0] < blue[0, 0]


def test_a_diverged_run_does_not_set_the_axis_limits():
    def make_path(*points):
        return Trajectory(np.array(points), np.zeros(len(points), int), np.full(len(points), 0.01))

    paths = [
        make_path([1.0, 1], [0.5, 0]),
        make_path([3.0, 3], [-1e20, 1e20]),
        make_path([np.nan, 0]),
    ]
    outcomes = [jd.Outcome.GLOBAL, jd.Outcome.DIVERGED, jd.Outcome.INVALID]
    figure = jd.plot_trajectories(jd.Bivariate(0.5), paths, outcomes)
    figure.savefig(io.BytesIO())
    assert 3 < np.abs(figure.axes[0].axis()).max() < 4


def test_a_map_hides_the_steps_of_failed_runs_but_not_of_unranked_ones():
    result = jd.basins(jd.Bivariate(0.5), 0.005, resolution=8)
    result["outcome"][0, :2] = [jd.Outcome.UNRANKED, jd.Outcome.DIVERGED]
    figure = jd.plot_basins(result)
    assert figure.axes[1].images[0].get_array().mask[0, :2].tolist() == [False, True]
    assert "unranked 1.562%" in [text.get_text() for text in figure.legends[0].texts]
