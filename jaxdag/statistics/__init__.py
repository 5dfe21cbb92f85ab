"""Random streams, accumulators over runs, and confidence intervals."""
