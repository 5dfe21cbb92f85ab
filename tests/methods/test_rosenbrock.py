import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import jaxdag as jd

pytestmark = pytest.mark.x64  # these tests call diffrax themselves


def compute_field(t, y, args=None):
    return jnp.stack([-y[0] * y[1] + jnp.cos(3 * t), y[0] ** 2 - t * y[1], -y[2] * y[0]])


@pytest.mark.parametrize(("solver", "order"), [(jd.Rodas3(), 3), (jd.Rodas4(), 4)])
def test_order_of_convergence_forwards_and_backwards(solver, order):
    start = np.array([1.0, 0.5, 2.0])

    @jax.jit
    def integrate_to(end, dt):
        return diffrax.diffeqsolve(diffrax.ODETerm(compute_field), solver, 0.0, end, dt, start).ys[
            0
        ]

    for end in (1.0, -0.5):
        exact = solve_ivp(
            jax.jit(compute_field), (0, end), start, "DOP853", rtol=1e-13, atol=1e-13
        ).y
        coarse, fine = (np.linalg.norm(integrate_to(end, end / n) - exact[:, -1]) for n in (32, 64))
        assert np.log2(coarse / fine) == pytest.approx(order, abs=0.25)


def test_a_stiff_problem_takes_few_steps_and_interpolates():
    times = np.linspace(0.5, 3, 6)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, _: -1e6 * (y - jnp.sin(t)) + jnp.cos(t)),
        jd.Rodas3(), 0.0, 3.0, None, 0.0,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(1e-6, 1e-6, dtmax=0.05),
    )  # fmt: skip
    np.testing.assert_allclose(solution.ys, np.sin(times), atol=1e-4)
    assert solution.stats["num_steps"] < 200
