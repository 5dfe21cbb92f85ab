"""The fast paths, checked in the program that XLA compiles, so that a new jax cannot lose them."""

import re
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest

import jaxdag as jd
from jaxdag.engine import chunks
from jaxdag.engine.cancellation import NEVER_CANCELLED
from jaxdag.engine.cpu.backend import CpuBackend
from jaxdag.engine.job import make_job
from jaxdag.engine.plan import Workload

pytestmark = pytest.mark.x64
NO_KERNEL_OPCODES = {"parameter", "tuple", "get-tuple-element", "constant", "bitcast"}


class Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: str
    attributes: str

    def get_callee(self, attribute):
        return re.search(rf"{attribute}=(%[\w.\-]+)", self.attributes)[1]


class Program:
    """The optimised HLO of a chunk's stages."""

    def __init__(self, problem, method):
        job = make_job(problem, 0.1, np.zeros(problem.shape), method, None, np.dtype(float))
        self.plan = CpuBackend().create_plan(job, np.dtype(float), Workload())
        job = job._replace(starts=np.zeros((self.plan.capacity, *problem.shape)))
        program = jax.jit(chunks.run_chunk_stages, static_argnums=0)
        lowered = program.lower(self.plan, job, 5, 1, NEVER_CANCELLED)
        text = lowered.compile(CpuBackend().get_compiler_options()).as_text()
        line = re.compile(r"(%\S+) = (.*?) ([a-z\-]+)\((.*?)\)(.*)")
        self.computations = {
            name: [Instruction(*parts) for parts in line.findall(body)]
            for name, body in re.findall(r"(%\S+) \(.*\{\n((?:  .*\n)+)\}", text)
        }

    def list_kernels(self, lanes):
        """Return the longest list of kernels that write `lanes` lanes in one innermost loop."""
        all_instructions = [i for instructions in self.computations.values() for i in instructions]
        bodies = [
            self.computations[i.get_callee("body")] for i in all_instructions if i.opcode == "while"
        ]
        innermost = [body for body in bodies if not any(map(self._contains_loop, body))]
        return max((self._list_writers(body, lanes) for body in innermost), key=len)

    def _contains_loop(self, instruction):
        if instruction.opcode == "call":
            return any(
                map(self._contains_loop, self.computations[instruction.get_callee("to_apply")])
            )
        return instruction.opcode == "while"

    def _list_writers(self, body, lanes):
        writers = [i for i in body if re.search(rf"[\[,]{lanes}[\],]", i.type)]
        roots = [
            self.computations[i.get_callee("calls")][-1] if i.opcode == "fusion" else i
            for i in writers
        ]
        return [root for root in roots if root.opcode not in NO_KERNEL_OPCODES]

    def partition_opcodes(self, kernel):
        """Return the opcodes in `kernel` that read per-lane values, and those that do not."""
        body = self.computations[kernel.get_callee("to_apply")]
        parameters = [i for i in body if i.opcode == "parameter"]
        varying = {i.name for i in parameters if int(i.operands) >= len(parameters) / 2}
        for instruction in body:
            if varying & set(re.findall(r"%[\w.\-]+", instruction.operands)):
                varying.add(instruction.name)
        return [
            {i.opcode for i in body if (i.name in varying) == is_varying}
            for is_varying in (True, False)
        ]


def list_fused_kernels(program, lanes):
    """Return an iteration's fused kernels. One further kernel may count the active lanes."""
    kernels = program.list_kernels(lanes)
    fused = [kernel for kernel in kernels if kernel.opcode == "reduce-window"]
    assert len(kernels) - len(fused) <= 1, [kernel.opcode for kernel in kernels]
    return fused


@pytest.mark.parametrize(
    "method", [jd.GradientDescent(0.1, steps=10), jd.HeavyBall(), jd.ProximalHeavyBall(0.1, 0.4)]
)
def test_a_step_on_two_nodes_is_one_kernel(method):
    program = Program(jd.Bivariate(0.5), method)
    assert len(list_fused_kernels(program, program.plan.width)) == 2
    assert len(list_fused_kernels(program, program.plan.narrow_width)) == 2


def test_the_flow_step_and_its_fast_path_are_one_kernel_each():
    program = Program(jd.Bivariate(0.5), jd.GradientFlow())
    assert len(list_fused_kernels(program, program.plan.width)) == 2
    opcodes = [kernel.opcode for kernel in program.list_kernels(program.plan.fast_path_width)]
    assert opcodes.count("reduce-window") == 1


def test_adams_bias_correction_is_computed_once_for_all_lanes():
    program = Program(jd.Bivariate(0.5), jd.Optax(optax.adam(0.01), steps=10))
    first, second = list_fused_kernels(program, program.plan.width)
    for kernel in (first, second):
        per_lane, shared = program.partition_opcodes(kernel)
        assert "sqrt" in per_lane and "exponential" in shared
        assert not {"exponential", "power"} & per_lane


@pytest.mark.parametrize(
    ("nodes", "acyclicity", "max_count"), [(3, "logdet", 1), (5, "polynomial", 2)]
)
def test_a_step_on_a_few_nodes_is_unrolled_into_a_few_kernels(nodes, acyclicity, max_count):
    program = Program(jd.LinearSEM(np.eye(nodes), acyclicity), jd.GradientDescent(0.1, steps=10))
    assert 2 <= len(list_fused_kernels(program, program.plan.width)) <= 2 * max_count
