"""A primal-dual interior-point solver for small, convex trust-region subproblems.

Nocedal and Wright, "Numerical Optimization", 2nd edition, 2006, sections 16.6 and 18.5.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_MAX_ITERATIONS = 30
_BOUNDARY_FRACTION = 0.99


def solve_elastic_program(
    hessian: Float[Array, "dim dim"],
    gradient: Float[Array, " dim"],
    normals: Float[Array, "rows dim"],
    offsets: Float[Array, " rows"],
    penalties: Float[Array, " rows"],
) -> tuple[Float[Array, " dim"], Float[Array, " rows"]]:
    """Minimizes a quadratic plus weighted constraint violations over the unit ball.

    The objective is `z @ hessian @ z / 2 + gradient @ z + penalties @ max(normals @ z + offsets,
    0)`, so the problem is never infeasible.

    Args:
        hessian: Positive semidefinite.
        gradient: Its norm should be about 1 or less.
        normals: Rows of about unit length, or zero.
        offsets: The constraint values at the origin.
        penalties: The weights, which bound the multipliers. Each must exceed 1.

    Returns:
        The minimizer, and the multiplier of each row.
    """
    eps = np.finfo(gradient.dtype).eps
    tolerance, identity = 0.3 * eps ** (2 / 3), jnp.eye(len(gradient))
    # The last row is the ball. Beyond ±2, a row is violated or satisfied in all of it.
    offsets = jnp.append(jnp.clip(offsets, -2, 2), -0.5)
    penalties = jnp.append(penalties, 1 / eps)
    is_ball = np.arange(len(offsets)) == len(normals)

    def take_step(carry: tuple) -> tuple:
        point, variables, barrier, _, iteration = carry
        slack, excess, dual, excess_dual = variables
        jacobian = jnp.where(is_ball[:, None], point, padded_normals)
        values = offsets + (jacobian * point).sum(axis=1) * np.where(is_ball, 0.5, 1)
        scaling = 1 / (slack / dual + excess / excess_dual)
        shifted = values + barrier / dual - barrier / excess_dual
        curvature = hessian + dual[-1] * identity
        step = solve_positive_definite(
            curvature + jacobian.T * scaling @ jacobian,
            -gradient - hessian @ point - (dual + scaling * shifted) @ jacobian,
        )
        dual_step = scaling * (jacobian @ step + shifted)
        steps = jnp.stack(
            [
                (barrier - slack * dual_step) / dual - slack,
                (barrier + excess * dual_step) / excess_dual - excess,
                dual_step,
                -dual_step,
            ]
        )
        length = 1 / jnp.maximum((-steps / variables).max() / _BOUNDARY_FRACTION, 1)
        updated = variables + length * steps
        gap = (updated[:2] * updated[2:]).mean()
        is_finite = jnp.isfinite(gap)
        return (
            jnp.where(is_finite, point + length * step, point),
            jnp.where(is_finite, updated, variables),
            gap * jnp.clip((1 - length) ** 2, 0.05, 0.8),
            gap,
            iteration + 1,
        )

    padded_normals = jnp.pad(normals, ((0, 1), (0, 0)))
    # A violated row starts near its bound, since its multiplier usually ends there.
    dual = jnp.where(offsets > 1, penalties - 0.5, 0.5).astype(gradient.dtype)
    slack = jnp.maximum(-offsets, 0) + 0.25 / dual
    excess = jnp.maximum(offsets, 0) + 0.25 / (penalties - dual)
    variables = jnp.stack([slack, excess, dual, penalties - dual])
    start = jnp.zeros_like(gradient), variables, jnp.full((), 0.1, float), jnp.ones(()), 0
    point, variables, *_ = jax.lax.while_loop(
        lambda carry: (carry[3] > tolerance) & (carry[4] < _MAX_ITERATIONS), take_step, start
    )
    return point / jnp.maximum(jnp.linalg.norm(point), 1), variables[2, :-1]


def solve_positive_definite(
    matrix: Float[Array, "dim dim"], vector: Float[Array, " dim"]
) -> Float[Array, " dim"]:
    """Solves by Gauss-Jordan elimination, since LAPACK wakes its threads for the smallest solve."""
    rows = np.arange(len(vector), dtype=np.int32)
    # Rounding may cancel a pivot, which then gets the size of that rounding error.
    min_pivots = np.finfo(vector.dtype).eps * jnp.diag(matrix)

    def eliminate_column(index: Array, system: Array) -> Array:
        row, column = system[index], system[:, index]
        row = row / jnp.maximum(row[index], min_pivots[index])
        return jnp.where((rows == index)[:, None], row, system - column[:, None] * row)

    system = jnp.column_stack([matrix, vector])
    return jax.lax.fori_loop(0, len(vector), eliminate_column, system)[:, -1]
