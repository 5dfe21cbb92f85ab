"""Linear structural equation models on d nodes."""
