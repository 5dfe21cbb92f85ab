import numpy as np
import pytest

import jaxdag as jd
from tests.oracles import build_model_covariance, compute_gradient, compute_hessian, compute_value

SETTINGS = {"step_sizes": [0.5, 1.3], "momenta": [0.3, 0.7], "distances": [1e-3, 1e-8]}


@pytest.fixture(scope="module")
def result():
    return jd.saddle_escape(jd.Bivariate(0.5), 0.005, runs=25, seed=3, **SETTINGS)


def test_every_start_escapes_and_the_theory_marks_its_range(result):
    assert (result["escaped"] == 1).all() and (result["diverged"] == 0).all()
    marked = result["admissible"].isel(distance=0).values.astype(int).tolist()
    assert marked == [[[1, 1], [0, 0]], [[1, 1], [1, 0]], [[1, 0], [0, 0]]]


@pytest.mark.parametrize(("algorithm", "momentum"), [("gd", 0), ("hbgd", 0.3)])
def test_the_step_counts_match_a_numpy_loop(result, algorithm, momentum):
    saddle, radius, size = result.attrs["saddle"], result.attrs["radius"], 1.3 / (0.00625 + 0.75)
    assert np.linalg.eigvalsh(compute_hessian(saddle, 0.5, 0.005))[0] < 0
    step_counts = []
    for direction in np.random.default_rng(3).normal(size=(25, 2)):
        point = before = saddle + 1e-3 * radius * direction / np.linalg.norm(direction)
        step_counts.append(0)
        while np.linalg.norm(point - saddle) < radius:
            gradient = compute_gradient(point, build_model_covariance(0.5), 0.005)
            before, point = point, point - size * gradient + momentum * (point - before)
            step_counts[-1] += 1
        assert compute_value(point, 0.5, 0.005) < compute_value(saddle, 0.5, 0.005)
    cell = result.sel(algorithm=algorithm, step_size=1.3, momentum=0.3, distance=1e-3)
    assert (cell["median_steps"], cell["longest_steps"]) == (
        np.median(step_counts),
        max(step_counts),
    )


def test_the_spectrum_predicts_the_steps_per_decade_of_distance(result):
    predicted = np.log(1e5) / np.log(result["growth"].isel(distance=1))
    np.testing.assert_allclose(result["median_steps"].diff("distance")[..., 0], predicted, 0.01)


def test_a_run_that_reaches_max_steps_has_not_escaped():
    result = jd.saddle_escape(jd.Bivariate(0.5), 0.005, runs=25, max_steps=5, **SETTINGS)
    assert (result["escaped"] == 0).all() and result["median_steps"].isnull().all()


@pytest.mark.slow
def test_divergence_is_no_escape_and_the_users_saddle_is_refined():
    def compute_quadratic(z):
        return (z[0] - 1) ** 2 - z[1] ** 2 / 100 + z[2] ** 2

    settings = {"step_sizes": [1, 4], "momenta": [0.1], "distances": [1e-4], "runs": 25}
    result = jd.saddle_escape(jd.Objective(compute_quadratic), saddle=[1.1, 0.1, 0], **settings)
    np.testing.assert_allclose(result.attrs["saddle"], [1, 0, 0], atol=1e-14)
    assert result["escaped"].squeeze().values.tolist() == [[1, 0], [1, 0], [1, 1]]
    assert result["diverged"].squeeze().values.tolist() == [[0, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problem": jd.Bivariate(0.5), "mu": 0.03}, "only for mu < 0.0214152"),
        ({"problem": jd.Objective(lambda z: z @ z)}, "an Objective and saddle"),
        ({"problem": jd.Objective(lambda z: z @ z), "saddle": [1, 1]}, "no strict saddle"),
        ({"problem": jd.Bivariate(0.5), "mu": 0.005, "distances": [1e-18]}, "rounding"),
        ({"momenta": [1.0]}, "momenta"),
        ({"step_sizes": []}, "step_sizes"),
        ({"runs": 10**9}, "runs"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.saddle_escape(**arguments)


def test_the_result_is_drawn_with_a_line_for_each_algorithm(result):
    lines = jd.plot_figure(result).axes[0].lines
    assert [line.get_label() for line in lines] == ["GD", "HBGD", "HBPPA"]
