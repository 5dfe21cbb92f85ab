"""Lowering that gives LAPACK one matrix per call, for the programs that jaxdag compiles.

Each of jaxdag's threads uses a core. jaxlib may distribute a batch of matrices over XLA's thread
pool and block until it is done, which in jaxlib 0.11 deadlocks when such calls overlap. A call with
one matrix never uses the pool, so a batch is lowered as a loop.
"""

import dataclasses
import functools
import math

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxdag.tracing import blas
from jaxdag.tracing.private_api import lower_with_rules

_PRIMITIVE_NAMES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"),
}


def calls_lapack(primitive: Primitive) -> bool:
    return primitive.name in _PRIMITIVE_NAMES


def lower_for_cpu(traced: jax.stages.Traced, primitives: set[Primitive]) -> jax.stages.Lowered:
    """Lower `traced`, which contains `primitives`, with each batched LAPACK call as a loop."""
    rules = {p: functools.partial(_lower_as_loop, p) for p in primitives if calls_lapack(p)}
    if rules:
        blas.ONE_THREAD.find_libraries()
    return lower_with_rules(traced, rules)


def _lower_as_loop(
    primitive: Primitive, context: mlir.LoweringRuleContext, *operands: object, **params: object
) -> object:
    shapes = [aval.shape for aval in context.avals_in if isinstance(aval, jax.core.ShapedArray)]
    batch_shape = max(shapes, key=len)[:-2]

    def map_over_batch(*arrays: Array) -> Array | list[Array]:
        if not batch_shape:
            return primitive.bind(*arrays, **params)
        rows = [x.reshape(math.prod(batch_shape), *x.shape[len(batch_shape) :]) for x in arrays]
        results = jax.lax.map(lambda row: primitive.bind(*row, **params), rows)
        return jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), results)

    # The loop body uses JAX's default lowering rule.
    module = context.module_context
    parameters = dataclasses.replace(module.lowering_parameters, override_lowering_rules=None)
    context = context.replace(module_context=module.replace(lowering_parameters=parameters))
    return mlir.lower_fun(map_over_batch, primitive.multiple_results)(context, *operands)
