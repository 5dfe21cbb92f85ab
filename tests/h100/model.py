"""A rough model of the time that an H100 takes for a compiled program. It measures nothing.

A launch costs a fixed time, its arithmetic and its memory traffic, none of which overlap. A loop of
unknown length, and a branch, wait for the host.
"""

import math
import re
from typing import NamedTuple

INSTRUCTIONS_PER_SECOND = {"f64": 1.7e13, "f32": 3.4e13}
BYTES_PER_SECOND = 3e12
LAUNCH_SECONDS, WAIT_SECONDS = 3e-6, 20e-6
_INSTRUCTIONS = {
    **dict.fromkeys(("add", "sub", "mul", "fma", "min", "max", "setp"), 1),
    **dict.fromkeys(("div", "rcp", "sqrt"), 8),  # The assembler expands these into iterations.
}
_SECTOR_BYTES = 32  # The bytes that one scattered load or store transfers.
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_INDEXING = {"gather", "scatter", "dynamic-slice", "dynamic-update-slice"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: str
    details: str

    def get_callee(self, key):
        return re.search(rf"{key}=%([\w.-]+)", self.details)[1]

    @property
    def scope(self):
        """The source scope in jaxdag, such as jit(run_chunk_stages)/while/body."""
        match = re.search(r'op_name="(.*?)"', self.details)
        return match[1] if match else ""

    @property
    def is_product(self):
        return self.opcode == "dot" or bool(re.search(r"__cublas\$(gemm|lt)", self.details))


class Launch(NamedTuple):
    """A kernel, a copy or a library's call. The times are in seconds."""

    name: str
    kernel: str | None
    arithmetic: float
    memory: float
    is_product: bool

    @property
    def seconds(self):
        return LAUNCH_SECONDS + self.arithmetic + self.memory


class Cost(NamedTuple):
    launches: list[Launch]
    waits: int

    @property
    def seconds(self):
        return sum(launch.seconds for launch in self.launches) + self.waits * WAIT_SECONDS

    @property
    def arithmetic_fraction(self):
        return sum(launch.arithmetic for launch in self.launches) / self.seconds

    @property
    def product_fraction(self):
        return sum(launch.seconds for launch in self.launches if launch.is_product) / self.seconds


def _parse_names(text):
    return re.findall(r"%([\w.-]+)", text)


def _parse_arrays(shape):
    """Return the dtype and dimensions of each array in a shape such as (f64[8,2]{1,0}, pred[])."""
    matches = re.findall(r"(\w+)\[([\d,]*)\]", shape)
    return [(dtype, [int(size) for size in sizes.split(",") if size]) for dtype, sizes in matches]


def _count_bytes(shape):
    def get_itemsize(dtype):
        return 1 if dtype == "pred" else int(re.search(r"\d+", dtype)[0]) // 8

    return sum(get_itemsize(dtype) * math.prod(sizes) for dtype, sizes in _parse_arrays(shape))


def _parse_loops(ptx):
    """Yield the start, end and iteration count of each loop in `ptx` that has constant bounds."""
    for branch in re.finditer(r"@!?(%p\d+) bra(?:\.uni)?\s+(\S+);", ptx):
        start = ptx.index(f"{branch[2]}:")
        comparison = re.search(
            rf"setp\S+\s+{branch[1]}, (%\w+), (\d+);", ptx[start : branch.start()]
        )
        stride = comparison and re.search(rf"add\S+\s+{comparison[1]}, %\w+, -?(\d+);", ptx)
        if stride:
            initial_values = re.findall(rf"mov\S+\s+{comparison[1]}, -?(\d+);", ptx)
            yield (
                start,
                branch.start(),
                max(map(int, [comparison[2], *initial_values])) / int(stride[1]),
            )


def _estimate_thread_seconds(ptx):
    """Return the device time that the floating-point instructions of one thread take."""
    loops, seconds = list(_parse_loops(ptx)), 0
    for match in re.finditer(r"^\s+([a-z]+)\.(?:\w+\.)*(f64|f32)\s", ptx, re.MULTILINE):
        count = math.prod(
            iterations for start, end, iterations in loops if start < match.start() < end
        )
        seconds += count * _INSTRUCTIONS.get(match[1], 0) / INSTRUCTIONS_PER_SECOND[match[2]]
    return seconds


class Model:
    def __init__(self, program):
        self.program, self.computations = program, {}
        for head, body in re.findall(r"^(\S.*) \{\n((?:  .*\n)+)\}", program.hlo, re.MULTILINE):
            name = "ENTRY" if head.startswith("ENTRY") else head.split()[0].lstrip("%")
            self.computations[name] = [Instruction(*row) for row in _INSTRUCTION.findall(body)]
        self.instructions = [
            instruction for rows in self.computations.values() for instruction in rows
        ]
        self.shapes = {instruction.name: instruction.shape for instruction in self.instructions}
        pattern = r"kernel=(\w+), profile_annotation=(\S+),.*?\{(.*?)\}.*?\{(.*?)\}"
        self.kernels = {
            name: (kernel, math.prod(map(int, f"{blocks},{threads}".split(","))))
            for kernel, name, blocks, threads in re.findall(pattern, program.thunks)
        }

    def compute_iteration_costs(self):
        """Return the cost of one iteration of each stepping loop, the widest block's first."""
        loops = [
            instruction
            for instruction in self.instructions
            if instruction.opcode == "while" and instruction.scope.endswith("stepping/while")
        ]
        costs = [self._compute_iteration_cost(loop, lambda loop: 1) for loop in loops]
        return sorted(costs, key=lambda cost: -cost.seconds)

    def compute_total_cost(self, count_iterations):
        """Return the program's cost. `count_iterations(loop)` is the count per entry of `loop`."""
        return self._compute_cost("ENTRY", count_iterations)

    def _compute_iteration_cost(self, loop, count_iterations):
        body, condition = (
            self._compute_cost(loop.get_callee(key), count_iterations)
            for key in ("body", "condition")
        )
        return Cost(body.launches + condition.launches, body.waits + 1)

    def _compute_cost(self, computation, count_iterations):
        launches, waits = [], 0
        for instruction in self.computations[computation]:
            if instruction.opcode == "while":
                trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.details)
                if trip_count:  # XLA counts these iterations on the host, and skips the condition.
                    cost, count = (
                        self._compute_cost(instruction.get_callee("body"), count_iterations),
                        int(trip_count[1]),
                    )
                else:
                    cost, count = (
                        self._compute_iteration_cost(instruction, count_iterations),
                        count_iterations(instruction),
                    )
                launches += cost.launches * count
                waits += cost.waits * count + (not trip_count)
            elif instruction.opcode == "conditional":
                branch_names = " ".join(
                    re.findall(r"_computations?=(\{.*?\}|\S+)", instruction.details)
                )
                branches = [
                    self._compute_cost(name, count_iterations)
                    for name in _parse_names(branch_names)
                ]
                slowest = max(branches, key=lambda cost: cost.seconds)
                launches, waits = launches + slowest.launches, waits + slowest.waits + 1
            elif instruction.opcode not in _NO_LAUNCH:
                launches.append(self._estimate_launch(instruction))
        return Cost(launches, waits)

    def _get_operand_shapes(self, instruction):
        return [self.shapes[name] for name in _parse_names(instruction.operands)]

    def _estimate_launch(self, instruction):
        inner = (
            self.computations[instruction.get_callee("calls")]
            if instruction.opcode == "fusion"
            else [instruction]
        )
        size = _count_bytes(instruction.shape) + sum(
            map(_count_bytes, self._get_operand_shapes(instruction))
        )
        products = [part for part in inner if part.is_product]
        kernel, threads = self.kernels.get(instruction.name, (None, 0))
        ptx = self.program.ptx.get(kernel, "")
        if products:
            arithmetic = sum(map(self._estimate_product_seconds, products))
        else:
            arithmetic = threads * _estimate_thread_seconds(ptx)
        if ptx and not any(_parse_loops(ptx)) and any(part.opcode in _INDEXING for part in inner):
            # It touches only some of its arrays' rows.
            accesses = len(re.findall(r"\b(ld|st|atom|red)\.(\w+\.)*global", ptx))
            size = min(size, threads * accesses * _SECTOR_BYTES)
        return Launch(instruction.name, kernel, arithmetic, size / BYTES_PER_SECOND, bool(products))

    def _estimate_product_seconds(self, product):
        dtype, result = _parse_arrays(product.shape)[0]
        _, left = _parse_arrays(self._get_operand_shapes(product)[0])[0]
        contracted = re.search(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', product.details)[1]
        terms = math.prod(left[int(axis)] for axis in re.findall(r"\d+", contracted))
        return math.prod(result) * terms / INSTRUCTIONS_PER_SECOND.get(dtype, math.inf)
