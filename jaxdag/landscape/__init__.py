"""Basin maps, continuation of minima, and critical parameter values."""
