"""Optimisation methods, which minimise one stage through `init`, `step` and `done`."""
