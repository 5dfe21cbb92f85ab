"""Rosenbrock methods as diffrax solvers: stiff, with one Jacobian and no iteration per step."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp

from jaxdag.core import tree_linalg
from jaxdag.core.tree_linalg import Point


class _Tableau(NamedTuple):
    """Stage i solves (I / (gamma h) - J) k_i = f(t + times_i h, y + sum a_ij k_j)
    + sum c_ij k_j / h + gammas_i h df/dt (Hairer and Wanner, Solving ODEs II, IV.7).
    """

    order: int
    gamma: float
    a: tuple[tuple[float, ...], ...]
    c: tuple[tuple[float, ...], ...]
    times: tuple[float, ...]
    gammas: tuple[float, ...]


def _add_weighted(start: Point, weights: tuple[float, ...], increments: list[Point]) -> Point:
    for weight, increment in zip(weights, increments, strict=True):
        if weight:
            start = tree_linalg.add(start, weight, increment)
    return start


class _Rosenbrock(diffrax.AbstractAdaptiveSolver):
    """A stiffly accurate pair: the last increment completes the step and estimates its error."""

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., Any]] = (
        diffrax.ThirdOrderHermitePolynomialInterpolation
    )
    tableau: ClassVar[_Tableau]

    def order(self, terms: Any) -> int:
        return self.tableau.order

    def error_order(self, terms: Any) -> int:
        return self.tableau.order

    def init(self, terms: Any, t0: Any, t1: Any, y0: Point, args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: Point, args: Any) -> Point:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Point, args: Any, solver_state: None, made_jump: Any
    ) -> tuple[Point, Point, dict[str, Point], None, Any]:
        tableau, dtype = self.tableau, tree_linalg.get_dtype(y0)
        t0 = jnp.asarray(t0, jnp.result_type(t1, 0.0))
        span = jnp.asarray(t1 - t0, t0.dtype)
        h = jnp.asarray(terms.contr(t0, t1), dtype)  # negative when integrating backwards
        inverse_h = 1 / h
        zero = jax.tree.map(jnp.zeros_like, y0)

        f0, dfdt = jax.jvp(lambda t: terms.vf(t, y0, args), (t0,), (span,))
        minus_jacobian = tree_linalg.compute_jacobian(
            lambda y: jax.tree.map(jnp.negative, terms.vf(t0, y, args)), y0
        )
        solve = minus_jacobian.shift_diagonal(inverse_h / tableau.gamma).make_solver()

        increments = [solve(tree_linalg.add(f0, tableau.gammas[0], dfdt))]
        for a, c, time, weight in zip(
            tableau.a, tableau.c, tableau.times[1:], tableau.gammas[1:], strict=True
        ):
            y = _add_weighted(y0, a, increments)
            rhs = terms.vf(t0 + time * span, y, args) if any(a) else f0
            rhs = tree_linalg.add(rhs, inverse_h, _add_weighted(zero, c, increments))
            increments.append(solve(_add_weighted(rhs, (weight,), [dfdt])))
        y1 = tree_linalg.add(y, 1, increments[-1])

        k0, k1 = jax.tree.map(lambda value: h * value, (f0, terms.vf(t0 + span, y1, args)))
        dense = {"y0": y0, "y1": y1, "k0": k0, "k1": k1}
        return y1, increments[-1], dense, None, diffrax.RESULTS.successful


class Rodas3(_Rosenbrock):
    """Order 3(2), L-stable: 3 evaluations and 4 solves a step (Sandu et al. 1997).

    Example:
        >>> import jaxdag as jd
        >>> jd.GradientFlow(solver=jd.Rodas3()).solver
        Rodas3()
    """

    tableau: ClassVar[_Tableau] = _Tableau(
        order=3,
        gamma=0.5,
        a=((0,), (2, 0), (2, 0, 1)),
        c=((4,), (1, -1), (1, -1, -8 / 3)),
        times=(0, 0, 1, 1),
        gammas=(0.5, 1.5, 0, 0),
    )


_RODAS4_WEIGHTS = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895)


class Rodas4(_Rosenbrock):
    """Order 4(3), L-stable: 6 evaluations and 6 solves a step (Hairer and Wanner's RODAS).

    Example:
        >>> import jaxdag as jd
        >>> jd.GradientFlow(solver=jd.Rodas4()).solver
        Rodas4()
    """

    tableau: ClassVar[_Tableau] = _Tableau(
        order=4,
        gamma=0.25,
        a=(
            (1.544,),
            (0.9466785280815826, 0.2557011698983284),
            (3.314825187068521, 2.896124015972201, 0.9986419139977817),
            _RODAS4_WEIGHTS,
            (*_RODAS4_WEIGHTS, 1),
        ),
        c=(
            (-5.6688,),
            (-2.430093356833875, -0.2063599157091915),
            (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
            (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616),
            (
                8.083246795921522,
                -7.981132988064893,
                -31.52159432874371,
                16.31930543123136,
                -6.058818238834054,
            ),
        ),
        times=(0, 0.386, 0.21, 0.63, 1, 1),
        gammas=(0.25, -0.1043, 0.1035, -0.0362, 0, 0),
    )
