"""Partitioning of a scalar program into kernels that LLVM will vectorise."""

from typing import Any, NamedTuple

import numpy as np

from jaxdag.engine.cpu.unrolling import Operation, ScalarProgram

MAX_KERNEL_OPERANDS = 120
"""The maximum input or output count of a kernel. A loop over more than 250 arrays stays scalar."""
# XLA splits a kernel of over 2,000 operations into functions, which can take minutes to compile.
_MAX_OPERATIONS = 1900
_KERNEL_COST = 10  # In loads and stores.
_MAX_SPLIT_CANDIDATES = 1000


class Segment(NamedTuple):
    """A contiguous part of a program. `inputs` and `outputs` are value indices."""

    inputs: list[int]
    operations: dict[int, Operation]
    outputs: list[int]
    constants: dict[int, Any]

    def evaluate(self, inputs: list[Any]) -> list[Any]:
        values = self.constants | dict(zip(self.inputs, inputs, strict=True))
        for index, (primitive, sources, params) in self.operations.items():
            values[index] = primitive.bind(*map(values.get, sources), **dict(params))
        return [values[index] for index in self.outputs]


def split_program(program: ScalarProgram) -> list[Segment]:
    """Return the segments with the fewest loads and stores in total, found as a shortest path."""
    entries = list(program.operations.items())
    count = len(entries)
    last_use = {index: i for i, (index, _) in enumerate(entries)}  # Position of a write or read.
    reads = []
    for i, (_, operation) in enumerate(entries):
        for source in sorted(set(operation.inputs) - program.constants.keys()):
            reads.append((source, last_use.get(source, -1), i))
            last_use[source] = i
    last_use |= dict.fromkeys(program.outputs, count)
    sources, used_at, read_at = np.array(reads).T
    last_read = np.array([last_use[index] for index, _ in entries])

    def get_load_mask(first: int) -> np.ndarray:
        return (used_at < first) & (read_at >= first)

    cost, start = np.full(count + 1, np.inf), np.zeros(count + 1, int)
    cost[0] = 0
    # In each range, try the split after the operation that leaves the fewest live values.
    live_count = (1 - np.bincount(last_read, minlength=count)[:count]).cumsum()
    ranges = np.array_split(np.arange(count), min(count, _MAX_SPLIT_CANDIDATES))
    for first in [0, *(1 + span[live_count[span].argmin()] for span in ranges)]:
        loads = np.bincount(read_at[get_load_mask(first)], minlength=count)[first:].cumsum()
        stores = (1 - np.bincount(last_read[first:], minlength=count)[first:count]).cumsum()
        operands = np.maximum(loads, stores)  # A kernel stores as many arrays as it loads.
        fits = (operands <= MAX_KERNEL_OPERANDS) & (np.arange(len(operands)) < _MAX_OPERATIONS)
        total = np.where(fits, cost[first] + loads + operands + _KERNEL_COST, np.inf)
        improved = first + 1 + np.flatnonzero(total < cost[first + 1 :])
        cost[improved], start[improved] = total[improved - first - 1], first

    segments, end = [], count
    while end:
        first = start[end]
        inputs = sources[get_load_mask(first) & (read_at < end)].tolist()
        outputs = [index for index, _ in entries[first:end] if last_use[index] >= end]
        segments.append(Segment(inputs, dict(entries[first:end]), outputs, program.constants))
        end = first
    return segments[::-1]
