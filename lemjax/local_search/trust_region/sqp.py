"""The step of a trust-region search: sequential quadratic programming on kriging models.

The trust region is the unit ball. Constraints enter through an exact ℓ₁ penalty, as in Fletcher's
Sℓ₁QP: Nocedal and Wright, "Numerical Optimization", 2nd edition, 2006, section 18.5.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lemjax.learners.kriging import KrigingModel
from lemjax.local_search.trust_region.columns import ColumnLayout
from lemjax.local_search.trust_region.interior_point import solve_elastic_program
from lemjax.utils.tree import tree_index

_MAX_ITERATIONS = 4
_MIN_MOVEMENT = 0.1  # of an iterate, relative to its norm
_STEP_FRACTIONS = (1, 0.6, 0.3, 0.1, 0.02, 0.003)  # the line search
_MAX_MARGIN = 0.1  # as a fraction of the step's length
_BOUND_PENALTY_FACTOR = 100
_WEIGHT_FACTOR, _MIN_WEIGHT = (
    1.5,
    0.05,
)  # from a scaled multiplier to a weight in the merit function


class Subproblem(NamedTuple):
    """What a step is computed from. Constraints are those of `layout`.

    Attributes:
        layout: The meaning of the outputs.
        models: Stacked models, whose sum predicts the change of `outputs`.
        outputs: The outputs at the origin.
        bound_normals: With `bound_offsets`, linear constraints that must hold.
        bound_offsets: Their values at the origin.
        multipliers: The constraints' Lagrange multipliers at the previous step.
        weights: The constraints' weights in the previous merit function.
        penalty: The limit of a multiplier, if the gradients have unit length.
        error_slopes: The expected error of each constraint's model, per unit of distance.
        rounding_factors: Their product with a gradient's magnitudes is a rounding error.
    """

    layout: ColumnLayout
    models: KrigingModel
    outputs: Float[Array, " outputs"]
    bound_normals: Float[Array, "bounds dim"]
    bound_offsets: Float[Array, " bounds"]
    multipliers: Float[Array, " m"]
    weights: Float[Array, " m"]
    penalty: Float[Array, ""]
    error_slopes: Float[Array, " m"]
    rounding_factors: Float[Array, " dim"]


class Step(NamedTuple):
    """An approximate solution of a `Subproblem`.

    Attributes:
        point: The step, in the unit ball.
        changes: The predicted change of each output.
        gain: The predicted decrease of the merit function.
        multipliers: The constraints' Lagrange multipliers.
        weights: The constraints' weights in the merit function.
        margins: How far inside each constraint the step aims, so that it is truly feasible.
        is_penalty_low: Whether the step stops short of both feasibility and the ball's surface.
        slope: The norm of the loss's gradient.
        curvatures: The eigenvalues of the Lagrangian's Hessian.
        axes: Its eigenvectors, as columns.
    """

    point: Float[Array, " dim"]
    changes: Float[Array, " outputs"]
    gain: Float[Array, ""]
    multipliers: Float[Array, " m"]
    weights: Float[Array, " m"]
    margins: Float[Array, " m"]
    is_penalty_low: Bool[Array, ""]
    slope: Float[Array, ""]
    curvatures: Float[Array, " dim"]
    axes: Float[Array, "dim dim"]


def create_step(layout: ColumnLayout, dimension: int) -> Step:
    """Returns a step of length zero, before any multiplier is known."""
    point, changes, zero = jnp.zeros(dimension), jnp.zeros(layout.size), jnp.zeros(())
    by_constraint, axes = layout.get_constraints(changes), jnp.eye(dimension)
    return Step(
        point=point,
        changes=changes,
        gain=zero,
        multipliers=by_constraint,
        weights=by_constraint,
        margins=by_constraint,
        is_penalty_low=jnp.bool_(False),
        slope=zero,
        curvatures=point,
        axes=axes,
    )


def solve_subproblem(problem: Subproblem) -> Step:
    """Runs a few SQP iterations from the origin, and returns the best point that they visit."""
    fractions = jnp.array(_STEP_FRACTIONS, float)[:, None]
    step = create_step(problem.layout, len(problem.rounding_factors))

    def iterate(carry: tuple) -> tuple:
        best, point, changes, index, _ = carry
        step = _solve_quadratic_program(problem, point, changes, best.multipliers)
        candidates = point + fractions * (step.point - point)
        candidates = jnp.concatenate([candidates, best.point[None]])
        changes = _predict_changes(problem, candidates)
        gains = problem.layout.compute_gain(problem.outputs, changes, step.weights, step.margins)
        row = jnp.argmax(jnp.where(jnp.isnan(gains), -jnp.inf, gains))
        best = step._replace(point=candidates[row], changes=changes[row], gain=gains[row])
        # With constraints it takes the full step, whose second-order error the next one corrects.
        next_point, changes = tree_index((candidates, changes), 0 if len(step.weights) else row)
        movement = jnp.linalg.norm(next_point - point) / jnp.linalg.norm(next_point)
        return best, next_point, changes, index + 1, movement > _MIN_MOVEMENT

    start = step._replace(multipliers=problem.multipliers), step.point, step.changes, 0, True
    return jax.lax.while_loop(
        lambda carry: carry[4] & (carry[3] < _MAX_ITERATIONS), iterate, start
    )[0]


def _predict_changes(
    problem: Subproblem, points: Float[Array, "rows dim"]
) -> Float[Array, "rows outputs"]:
    points = jnp.pad(points, ((1, 0), (0, 0)))
    predictions = jax.vmap(lambda model: model.predict(points))(problem.models).sum(axis=0)
    return predictions[1:] - predictions[0]


def _solve_quadratic_program(
    problem: Subproblem,
    point: Float[Array, " dim"],
    changes: Float[Array, " outputs"],
    multipliers: Float[Array, " m"],
) -> Step:
    """Expands the models at `point`, and minimizes a convex form of that expansion.

    `changes` is their prediction at `point`. The caller fills in the result's `changes` and `gain`.
    """
    layout, tiny = problem.layout, np.finfo(point.dtype).tiny ** 0.5
    outputs = problem.outputs + changes
    jacobian = jax.vmap(lambda model: model.compute_jacobian(point))(problem.models).sum(axis=0)
    loss_jacobian, normals = jnp.split(jacobian, [layout.objective_count])
    coefficients = 2 * outputs[: layout.residual_count] if layout.residual_count else jnp.ones(1)
    all_multipliers = jnp.concatenate([coefficients, multipliers])
    hessians = jax.vmap(lambda model: model.compute_hessian(point, all_multipliers))(problem.models)
    gradient, hessian = coefficients @ loss_jacobian, hessians.sum(axis=0)
    if layout.residual_count:
        hessian += 2 * loss_jacobian.T @ loss_jacobian
    curvatures, axes = jnp.linalg.eigh(jnp.nan_to_num(hessian), symmetrize_input=False)
    slope = jnp.linalg.norm(gradient)
    scale = slope + 0.1 * jnp.abs(curvatures).max() + tiny
    # The small shift keeps an iterate from moving along directions that gain nothing.
    hessian = axes * (jnp.maximum(curvatures, 0) / scale + 1e-9) @ axes.T

    # Each constraint is scaled to a unit gradient, so that its own scale has no effect.
    norms = jnp.linalg.norm(normals, axis=1) + tiny
    normals, values = normals / norms[:, None], layout.get_constraints(outputs) / norms
    margins = jnp.minimum(problem.error_slopes / norms, _MAX_MARGIN) * jnp.linalg.norm(point)
    margins += jnp.abs(normals) @ problem.rounding_factors
    # Opposite constraints, such as the two sides of an equality, share the gap between them.
    is_opposite = normals @ normals.T < -1 + 1e-5
    gaps = jnp.where(is_opposite, -values - values[:, None], jnp.inf).min(axis=1, initial=jnp.inf)
    margins = jnp.minimum(margins, 0.45 * jnp.maximum(gaps, 0))

    count, penalty = len(values), problem.penalty
    is_bound = np.arange(count + len(problem.bound_offsets)) >= count
    solution, duals = solve_elastic_program(
        hessian,
        gradient / scale - hessian @ point,
        jnp.concatenate([normals, problem.bound_normals]),
        jnp.concatenate([values + margins - normals @ point, problem.bound_offsets]),
        penalty * np.where(is_bound, _BOUND_PENALTY_FACTOR, 1),
    )
    duals = jnp.maximum(duals[:count] - is_opposite @ duals[:count], 0)
    weights = jnp.maximum(_WEIGHT_FACTOR * (duals + is_opposite @ duals), _MIN_WEIGHT)
    weights *= scale / norms
    previous_weights = jnp.minimum(problem.weights, _WEIGHT_FACTOR * penalty * scale / norms)
    return Step(
        point=solution,
        changes=changes,
        gain=jnp.zeros(()),
        # A multiplier at the penalty marks an infeasible row, and says nothing about curvature.
        multipliers=jnp.where(duals < 0.9 * penalty, duals, 0) * scale / norms,
        # Powell's update: a weight exceeds its multiplier, and forgets a larger one gradually.
        weights=jnp.maximum(weights, (previous_weights + weights) / 2),
        margins=margins * norms,
        is_penalty_low=(duals > 0.9 * penalty).any() & (solution @ solution < 0.8),
        slope=slope,
        curvatures=curvatures,
        axes=axes,
    )
