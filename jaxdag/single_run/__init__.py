"""A single run: its solution, its trajectory and its derivatives."""
