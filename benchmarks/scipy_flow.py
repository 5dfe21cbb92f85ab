"""The SciPy peer: LSODA with an analytic Jacobian, one process per core."""

import numpy as np
from scipy.integrate import odeint


def evaluate_field(z, t, a, mu):
    x, y = z.tolist()
    return mu * (a - x) - x * y * y, mu * (a - (a * a + 1) * y) - y * x * x


def compute_jacobian(z, t, a, mu):
    x, y = z.tolist()
    return (-mu - y * y, -2 * x * y), (-2 * x * y, -mu * (a * a + 1) - x * x)


def solve_homotopy(a, schedule, z, tolerance=1e-4):
    for mu in schedule.tolist():
        options = {"rtol": tolerance, "atol": tolerance * mu, "mxstep": 10**5}
        z = odeint(evaluate_field, z, [0, 1e4 / mu], (float(a), mu), compute_jacobian, **options)[
            -1
        ]
    for _ in range(3):
        z = z - np.linalg.solve(compute_jacobian(z, 0, a, mu), evaluate_field(z, 0, a, mu))
    return z
