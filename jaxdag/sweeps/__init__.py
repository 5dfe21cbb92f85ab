"""Monte Carlo sweeps and comparisons, and the replay of their runs."""
