import numpy as np
import pytest

import jaxdag as jd
from jaxdag.engine.devices import choose_workers
from jaxdag.sweeps.specification import build_specification
from jaxdag.tuning import hyperparameters, minibatches
from jaxdag.tuning.exact import ExactEstimator
from jaxdag.tuning.losses import build_named_loss


@pytest.mark.x64
@pytest.mark.parametrize(
    ("problem", "start", "method", "over", "loss"),
    [
        (
            jd.Bivariate(0.8),
            [0.3, 0.9],
            jd.GradientFlow([5.0, 20.0], solver=jd.Rodas3(), rtol=1e-9),
            ["mu", "horizon"],
            "failure",
        ),
        (
            jd.LinearSEM.from_weights(np.eye(4, k=1), "polynomial"),
            np.full((4, 4), 0.1),
            jd.GradientDescent(0.05, steps=20),
            ["mu", "step_size"],
            "distance",
        ),
    ],
    ids=["flow", "four nodes"],
)
def test_a_minibatch_gradient_agrees_with_differences(problem, start, method, over, loss):
    specification = build_specification(problem, [0.2, 0.05], start, method, 0, minibatches.FLOAT64)
    (source,) = minibatches.build_sources([specification])
    sample = source.draw_batch(0, 2)
    evaluate = ExactEstimator(
        source, sample, build_named_loss(loss, problem), 2, choose_workers()
    ).compute_gradients
    raw = hyperparameters.compute_initial_raw([sample], over)
    _, gradients = evaluate(raw, 0, 0)
    for name in over:
        for offset, derivative in zip(1e-5 * np.eye(2), gradients[name][0], strict=True):
            up, down = (
                evaluate(raw | {name: raw[name] + d}, 0, 0)[0][0] for d in (offset, -offset)
            )
            assert derivative == pytest.approx((up - down) / 2e-5, rel=1e-4) and derivative != 0
