"""The papers' experiments: the data of their figures, and escape from saddles."""
