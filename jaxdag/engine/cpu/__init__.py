"""The CPU back end, which compiles one run's step to vectorised loops over lanes."""
