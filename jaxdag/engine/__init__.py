"""Batched execution of runs: blocks of lanes, refilling, threads and devices."""
