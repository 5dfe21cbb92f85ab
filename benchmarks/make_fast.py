"""Tune `learners.fast` from an untuned learner, and write its hyperparameters into the package.

    python -m benchmarks.make_fast

It takes about five minutes of one core.
"""

import json

import numpy as np

import jaxdag as jd
from jaxdag.learners.tuned import PARAMETERS_PATH

DENSITIES = jd.Grid([2, 4])
GRAPHS = [
    jd.ErdosRenyi(50, 4, samples=1000),
    jd.ScaleFree(50, 4, samples=1000, hubs="parents"),
    # These limit overfitting to large samples and to equal noise variances.
    jd.ErdosRenyi(20, DENSITIES, samples=jd.Grid([100, 1000])),
    jd.ErdosRenyi(20, DENSITIES, samples=1000, noise_ratio=jd.Grid([2, 4])),
]
START = jd.Learner(
    np.geomspace(0.05, 1e-3, 8),
    jd.ADMM(steps=15, sweeps=4, concavity=10, balance=10, balance_rate=0.03, relative=True),
    l1=0.03,
)


def tune_parameters():
    tuned = jd.tune(
        GRAPHS, START, gradient="smoothed", iterations=500, batch=32, runs=128, learning_rate=0.1
    )
    print(f"Mean SHD: {tuned.loss_before.mean:.2f} before, {tuned.loss_after.mean:.2f} after")
    variables = tuned.stages.sel(when="after").items()
    parameters = {name: [float(f"{x:.5g}") for x in row.values] for name, row in variables}
    return {"steps": START.method.steps, "sweeps": START.method.sweeps} | parameters


def decay_balance(parameters):
    """Decay the balancing terms in the last three stages, which then fit the order reached.

    If noise variances differ widely, no order balances them and these terms never converge.
    A faster decay loses accuracy on large scale-free graphs.
    """
    last = {"balance": [0.0] * 3, "balance_rate": [0.02] * 3}
    return parameters | {name: parameters[name][:-3] + values for name, values in last.items()}


def adapt_to_large_variances(parameters):
    """Apply values chosen by hand on 100 nodes with parent hubs, with variances over ten decades.

    There the multiplier converges too slowly in the first stages, and `balance` then fixes a wrong
    order. More sweeps and a larger early `scaling` and `relaxation` speed it up at the same cost.
    """
    steps = [13, 13, 10, 9, 9, 8, 9, 9]
    rates = 1 - (1 - np.array(parameters["balance_rate"])) ** (
        parameters["steps"] / np.array(steps)
    )
    first = {"scaling": [0.32, 0.5, 0.75, 1.0], "relaxation": [1.9, 1.95, 1.9]}
    return (
        parameters
        | {name: values + parameters[name][len(values) :] for name, values in first.items()}
        | {"steps": steps, "sweeps": 7, "restarts": 2}
        | {"balance_rate": [float(f"{rate:.5g}") for rate in rates]}
    )


def save_parameters(parameters):
    lines = ",\n".join(f' "{name}": {json.dumps(value)}' for name, value in parameters.items())
    PARAMETERS_PATH.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    save_parameters(adapt_to_large_variances(decay_balance(tune_parameters())))
