"""What `tune` returns, and the file that holds it."""

import dataclasses
import json
from typing import Any

import numpy as np
import xarray as xr

import jaxdag
from jaxdag.core.schedule import ScheduleLike
from jaxdag.learners.learner import Learner
from jaxdag.methods.base import Method
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.storage import schema, tuned
from jaxdag.storage.outputs import FileName
from jaxdag.tuning.held_out_evaluation import Estimate

schema.declare_keys(Estimate, "mean low high runs failed")


@dataclasses.dataclass(frozen=True, eq=False)
class Tuned:
    """A learner, or a schedule and a method, with its held-out evaluation.

    Attributes:
        learner: The input with the tuned hyperparameters. Only it holds a tuned `l1` or `s`.
        schedule, method: Those of the learner.
        improved: False if nothing better was found; the above are then the input.
        gradient: "exact" or "smoothed", whichever training used.
        loss: The name of the loss.
        loss_before, loss_after: Its `mean`, `low` and `high` on `runs` held-out draws, excluding
            the `failed` ones. For "shd", these are of the real SHD.
        gain: The same for the paired decrease of the loss.
        history: The mean loss of each iteration's minibatch. It is empty if time allowed none.
        stages: Each hyperparameter along `when` (before, after) and `stage`.
        before, after: The sweeps of the input and of the result, which share other held-out
            draws. For a list of problems, these are lists.

    Example:
        >>> import jaxdag as jd
        >>> method = jd.GradientDescent(steps=10)
        >>> tuned = jd.tune(jd.Bivariate(0.5), [0.3, 0.1], method=method, iterations=20, runs=1000)
        >>> tuned.loss_after.mean <= tuned.loss_before.mean
        True
    """

    learner: Learner
    improved: bool
    gradient: str
    loss: str
    loss_before: Estimate
    loss_after: Estimate
    gain: Estimate
    history: np.ndarray = dataclasses.field(repr=False)
    stages: xr.Dataset = dataclasses.field(repr=False)
    before: xr.Dataset | list[xr.Dataset] = dataclasses.field(repr=False)
    after: xr.Dataset | list[xr.Dataset] = dataclasses.field(repr=False)

    @property
    def schedule(self) -> ScheduleLike | Steering:
        return self.learner.schedule

    @property
    def method(self) -> Method:
        return self.learner.method

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of the file, as JSON data."""
        sweeps = self.before if isinstance(self.before, list) else [self.before]
        specifications = [json.loads(sweep.attrs["specification"]) for sweep in sweeps]
        problems = [specification["problem"] for specification in specifications]
        record = {
            "jaxdag_version": jaxdag.__version__,
            "problem": problems if isinstance(self.before, list) else problems[0],
            "starts": specifications[0]["starts"],
            "seed": sweeps[0].attrs["seed"],
            "loss": self.loss,
            "gradient": self.gradient,
            "iterations": len(self.history),
            "improved": self.improved,
        }
        estimates = {
            "loss_before": self.loss_before,
            "loss_after": self.loss_after,
            "gain": self.gain,
        }
        for name, estimate in estimates.items():
            table = schema.to_table(estimate)  # JSON has no NaN or infinity.
            record[name] = {key: x if np.isfinite(x) else None for key, x in table.items()}
        return tuned.serialize_learner(self.learner) | {"record": record}

    def save(self, path: FileName, *, overwrite: bool = False) -> None:
        """Write the JSON file that `load_tuned`, `--tuned` and `--learner` read.

        Args:
            path: The file. If it exists, it must hold a tuned schedule.
            overwrite: Replace it whatever it holds.
        """
        tuned.save_tuned(self.to_dict(), path, overwrite)
