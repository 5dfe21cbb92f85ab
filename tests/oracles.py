"""Reference values and formulas that are independent of jaxdag."""

import json
from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp

LABELS = {"global": 0, "spurious": 1, "saddle": 2}


def load_reference(name, key="cases"):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())[key]


def get_column(cases, *keys):
    values = np.array([[case[key] for key in keys] for case in cases])
    return values[:, 0] if len(keys) == 1 else np.moveaxis(values, 1, -1)


def get_labels(cases, key="label"):
    return np.array([LABELS[case[key]] for case in cases])


def pad_rows(cases, key):
    """Return the lists under `key` as rows, each padded with its last value."""
    length = max(len(case[key]) for case in cases)
    return np.array([np.pad(case[key], (0, length - len(case[key])), "edge") for case in cases])


def build_model_covariance(a):
    return np.array([[1, a], [a, a * a + 1]])


def compute_gradient(z, covariance, mu):
    (x, y), ((s11, s12), (_, s22)) = z, covariance
    return np.array([mu * (s11 * x - s12) + x * y * y, mu * (s22 * y - s12) + y * x * x])


def solve_scipy_flow(covariance, mu, start, time=None):
    """Return the flow's point at `time`, or its limit if `time` is None."""
    end = time or 1e4 / (mu * min(np.diag(covariance)))
    return solve_ivp(
        lambda t, z: -compute_gradient(z, covariance, mu),
        (0, end),
        start,
        "LSODA",
        rtol=1e-11,
        atol=1e-15,
    ).y[:, -1]


def compute_value(z, a, mu):
    x, y = z
    return mu * ((1 - a * y) ** 2 + y * y + (a - x) ** 2 + 1) / 2 + x * x * y * y / 2


def compute_hessian(z, a, mu):
    x, y = z
    return np.array([[mu + y * y, 2 * x * y], [2 * x * y, mu * (a * a + 1) + x * x]])
