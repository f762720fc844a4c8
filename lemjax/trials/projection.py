"""Euclidean projection onto the intersection of slabs and a box.

It is an active-set method on the dual problem. For multipliers `λ`, the nearest point is the
start moved by `-normals.T @ λ` and clipped to the box, so the bounds need no multipliers. Each
iteration takes a Newton step on `λ`, as far as no multiplier changes its sign and no clipped
coordinate enters the box. Every such step increases the dual function.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lemjax.utils.tree import tree_take

_MAX_ITERATIONS = 200
# Adding all violated constraints at once is fastest, unless many are nearly parallel. So after this
# many iterations, only the most violated one is added.
_BLOCK_ITERATIONS = 16
_MAX_EXACT_SOLVES = 2  # consecutive; the second corrects the rounding and the ridge of the first
_MIN_RIDGE = 1e-10


class Slabs(NamedTuple):
    """The constraints `-widths ≤ offsets + normals @ x ≤ 0`.

    Attributes:
        normals: Rows of length 1 or 0.
        offsets: The signed distance from the origin to each upper boundary.
        widths: Infinite for a half-space.
        tolerances: The error that is acceptable in each.
    """

    normals: Float[Array, "constraints dim"]
    offsets: Float[Array, " constraints"]
    widths: Float[Array, " constraints"]
    tolerances: Float[Array, " constraints"]


class Projection(NamedTuple):
    """An iterate of the dual method.

    Attributes:
        point: The point before it is clipped to the box.
        multipliers: How far it has moved against each normal. Negative at a lower boundary.
    """

    point: Float[Array, " dim"]
    multipliers: Float[Array, " constraints"]


class _Carry(NamedTuple):
    projection: Projection
    errors: Float[Array, " constraints"]  # zero for a satisfied constraint with no multiplier
    is_excluded: Bool[Array, " constraints"]  # not to be added before the next full step
    exact_solve_count: Int[Array, ""]
    iteration_count: Int[Array, ""]


def project_point(
    slabs: Slabs,
    low: Float[Array, " dim"],
    high: Float[Array, " dim"],
    start: Projection,
    is_active: Bool[Array, ""],
) -> tuple[Projection, Float[Array, ""]]:
    """Continues a projection from `start`, unless `is_active` is false.

    Returns:
        The projection, and its largest error, which stays large if the intersection is empty.
    """
    normals, offsets, widths, tolerances = slabs
    epsilon = jnp.finfo(offsets.dtype).eps

    def is_unfinished(carry: _Carry) -> Bool[Array, ""]:
        has_error = (jnp.abs(carry.errors) > tolerances).any() | (carry.iteration_count == 0)
        has_budget = carry.iteration_count < _MAX_ITERATIONS
        return is_active & has_error & has_budget & (carry.exact_solve_count < _MAX_EXACT_SOLVES)

    def take_step(carry: _Carry) -> _Carry:
        point, multipliers = carry.projection
        is_held, overshoot = multipliers != 0, point - jnp.clip(point, low, high)
        priorities = jnp.where(is_held | carry.is_excluded, 0, jnp.abs(carry.errors))
        is_added = jnp.arange(len(offsets)) == priorities.argmax()
        is_added |= carry.iteration_count < _BLOCK_ITERATIONS
        priorities = jnp.where(is_held, jnp.inf, priorities * is_added)
        free_normals = jnp.where(overshoot == 0, normals, 0)
        direction = _compute_direction(free_normals, carry.errors, priorities)
        velocity = -(normals * direction[:, None]).sum(axis=0)
        signs = jnp.sign(jnp.where(is_held, multipliers, carry.errors))
        is_falling = direction * signs < 0
        limits = [
            jnp.where(is_falling, -multipliers / direction, jnp.inf),
            jnp.where(overshoot * jnp.sign(velocity) < 0, -overshoot / velocity, jnp.inf),
        ]
        # Slightly longer, so that the limit is reached despite rounding.
        length = (jnp.concatenate(limits) * (1 + 8 * epsilon)).min(initial=1)
        point, multipliers = point + length * velocity, multipliers + length * direction
        multipliers = jnp.where(multipliers * signs < 0, 0, multipliers)
        clipped = jnp.clip(point, low, high)
        heights = offsets + (normals * clipped).sum(axis=1)
        is_above = (multipliers > 0) | ((multipliers == 0) & (heights > tolerances))
        is_below = (multipliers < 0) | (heights + widths < -tolerances)
        errors = jnp.where(is_above, heights, jnp.where(is_below, heights + widths, 0))
        has_changed = [(point == clipped) != (overshoot == 0), (direction == 0) & (errors != 0)]
        is_exact = (length == 1) & ~jnp.concatenate(has_changed).any()
        return _Carry(
            Projection(point, multipliers),
            errors,
            (length < 1) & (carry.is_excluded | (is_falling & ~is_held) | (length > 0)),
            jnp.where(is_exact, carry.exact_solve_count + 1, 0),
            carry.iteration_count + 1,
        )

    # The first step is zero, and only computes the errors.
    errors, zero = jnp.zeros_like(offsets), jnp.int32(0)
    carry = jax.lax.while_loop(
        is_unfinished, take_step, _Carry(start, errors, errors > 0, zero, zero)
    )
    return carry.projection, jnp.abs(carry.errors).max()


def _compute_direction(
    normals: Float[Array, "constraints dim"],
    errors: Float[Array, " constraints"],
    priorities: Float[Array, " constraints"],
) -> Float[Array, " constraints"]:
    """Returns the Newton step for the multipliers of the highest positive `priorities`."""
    count, dimension = normals.shape
    if count > dimension + 1:  # with one dependent normal, the step exchanges it for another
        priorities, indices = jax.lax.top_k(priorities, dimension + 1)
        direction = _compute_direction(*tree_take((normals, errors), indices), priorities)
        return jnp.zeros_like(errors).at[indices].set(direction, unique_indices=True)
    epsilon = float(jnp.finfo(errors.dtype).eps)
    gram = jnp.matmul(normals, normals.T, precision="highest")
    # The ridge is relative, since few of a constraint's coordinates may still be free.
    ridge = max(4 * max(count, 8) * epsilon, _MIN_RIDGE) * jnp.maximum(jnp.diagonal(gram), epsilon)
    return _solve_subsystem(gram + jnp.diag(ridge), errors, priorities > 0)


def _solve_subsystem(
    matrix: Float[Array, "n n"], vector: Float[Array, " n"], mask: Bool[Array, " n"]
) -> Float[Array, " n"]:
    """Solves the positive definite system of the `mask` rows and columns; other entries are 0.

    Gauss-Jordan elimination costs nothing for the other rows, and starts no LAPACK threads.
    """

    def eliminate_column(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        table, is_remaining = carry
        index = jnp.argmax(is_remaining)
        is_pivot, pivot_row = jnp.arange(len(mask)) == index, table[index] / table[index, index]
        table = jnp.where(is_pivot[:, None], pivot_row, table - table[:, index, None] * pivot_row)
        return table, is_remaining & ~is_pivot

    initial = jnp.column_stack([matrix, vector]), mask
    table, _ = jax.lax.while_loop(lambda carry: carry[1].any(), eliminate_column, initial)
    return jnp.where(mask, table[:, -1], 0)
