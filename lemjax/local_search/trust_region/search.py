"""The iteration of a trust-region search, in which each step costs one evaluation.

Conn, Scheinberg and Vicente, "Introduction to Derivative-Free Optimization", SIAM, 2009.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lemjax.local_search.trust_region.columns import ColumnLayout
from lemjax.local_search.trust_region.models import ModelMemory, Samples, fit_models
from lemjax.local_search.trust_region.progress import Progress
from lemjax.local_search.trust_region.region import Box, Region, measure_coverage, sample_directions
from lemjax.local_search.trust_region.sqp import Step, Subproblem, create_step, solve_subproblem
from lemjax.utils.phases import mark_phase
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, static, tree_index, tree_where

_INITIAL_RADIUS = 0.08  # as a fraction of the box's width
_MIN_COVERAGE = 0.06  # of any direction, after a failed step
_GEOMETRY_STEP_LENGTH = 0.4
_STATIONARY_SHRINKAGE = 0.3
_MIN_PENALTY = 10
_MARGIN_FACTOR = 0.7  # times a constraint's expected error
_MAX_CONDITION, _MAX_CONSTRAINED_CONDITION = 1e10, 1e4
_MAX_WAITING_ROUNDS = 4
_MAX_STEP_DEVIATION = 0.1  # of an evaluated point from the step, as a fraction of the step's length
_RIVAL_DISTANCE = 0.01  # as a fraction of the box's width


@pytree
class TrustRegion:
    """The state of one search. The caller repeats `ask` and `tell` until `has_ended`.

    Attributes:
        layout: The meaning of the outputs.
        region: The trust region, centered on the best point by the merit function.
        outputs: Those of the center, or NaN until it has been evaluated.
        memory: What the last fit of the models passes to the next.
        step: The last solution of the subproblem.
        penalty: The limit of a scaled multiplier. It rises while the steps stay infeasible.
        error_slopes: The last error of each constraint's model, per whitened distance.
        is_model_step: Whether the last batch starts with `step`, and not with a geometry point.
        is_stationary: Whether the models of the last `ask` predicted no gain.
        has_failed: Whether the last round lowered the radius for lack of gain.
        progress: The statistics of the termination criteria.
        has_converged: Whether it has found a local optimum, or cannot catch up with its rival.
        has_ended: Whether it has converged or given up.
    """

    layout: ColumnLayout = static()
    region: Region
    outputs: Float[Array, " outputs"]
    memory: ModelMemory
    step: Step
    penalty: Float[Array, ""]
    error_slopes: Float[Array, " m"]
    is_model_step: Bool[Array, ""]
    is_stationary: Bool[Array, ""]
    has_failed: Bool[Array, ""]
    progress: Progress
    has_converged: Bool[Array, ""]
    has_ended: Bool[Array, ""]

    @staticmethod
    def start(
        layout: ColumnLayout,
        box: Box,
        center: Float[Array, " dim"],
        outputs: Float[Array, " outputs"],
    ) -> "TrustRegion":
        step, false = create_step(layout, len(center)), jnp.bool_(False)
        return TrustRegion(
            layout=layout,
            region=Region.create(center, _INITIAL_RADIUS * box.width),
            outputs=_mask_a_priori_columns(layout, outputs),
            memory=ModelMemory.create(layout),
            step=step,
            penalty=jnp.full((), _MIN_PENALTY, float),
            error_slopes=step.margins,
            is_model_step=false,
            is_stationary=false,
            has_failed=false,
            progress=Progress.create(),
            has_converged=false,
            has_ended=false,
        )

    @property
    def loss(self) -> Float[Array, ""]:
        return self.layout.compute_loss(self.outputs)

    @property
    def has_outputs(self) -> Bool[Array, ""]:
        return jnp.isfinite(self.outputs).all()

    def ask(
        self, box: Box, samples: Samples, model_size: int, row_count: int, rng: Random
    ) -> tuple[Float[Array, "rows dim"], "TrustRegion"]:
        """Returns the next point, followed by points around it that would improve the models."""
        region, dimension = self.region, box.dimension
        samples = samples._replace(points=region.whiten(samples.points))
        norms = jnp.linalg.norm(samples.points, axis=2)
        norms = jnp.where(samples.is_valid & (norms < 1e8), norms, jnp.inf)
        coverage, directions = measure_coverage(box, samples.points[-1], norms[-1])
        needs_geometry = jnp.where(
            self.memory.fit_count > 0,
            self.has_failed & (coverage[0] < _MIN_COVERAGE),
            (coverage[0] < 1e-3) & (self.progress.round_count < 2 * dimension),
        )
        state = jax.lax.cond(
            needs_geometry | ~self.has_outputs,
            lambda: replace(self, is_model_step=jnp.bool_(False), is_stationary=jnp.bool_(False)),
            mark_phase(lambda: self._compute_step(box, samples, norms, model_size), is_early=True),
        )
        proposal = box.clip(region.unwhiten(jnp.where(state.is_model_step, state.step.point, 0)))
        ranks = np.arange(row_count, dtype=np.int32) - (state.is_model_step | ~self.has_outputs)
        length = _GEOMETRY_STEP_LENGTH * jnp.where(state.is_stationary, _STATIONARY_SHRINKAGE, 1)
        directions = sample_directions(box, directions, ranks, rng)
        points = region.place_geometry_points(box, proposal, directions, length)
        points = jnp.where((ranks < 0)[:, None], proposal, points)
        return jnp.where(box.is_free & jnp.isfinite(points), points, region.center), state

    def tell(
        self,
        box: Box,
        batch: Samples,
        rival_point: Float[Array, " dim"],
        rival_loss: Float[Array, ""],
    ) -> "TrustRegion":
        """Moves to the best point of `batch`, and adapts the region to the models' accuracy.

        The search ends early if it approaches `rival_point`, the result of an earlier search, or
        is unlikely to reach `rival_loss`.
        """
        layout, step, is_valid = self.layout, self.step, batch.is_valid[0]
        outputs = _mask_a_priori_columns(layout, batch.outputs)
        changes = outputs - self.outputs
        gains = layout.compute_gain(self.outputs, changes, step.weights, step.margins)
        # Before the first step, the constraints have no weights.
        is_comparable = (self.memory.fit_count > 0) | layout.is_feasible(outputs)
        # Until the center has been evaluated, the caller may still tell points of an earlier phase.
        offsets = self.region.whiten(batch.points[-1])
        is_inside = jnp.linalg.norm(offsets, axis=1) <= 1
        is_waiting = ~is_inside[0] & (self.progress.round_count < _MAX_WAITING_ROUNDS)
        gains = jnp.where(self.has_outputs, jnp.where(is_comparable, gains, 0), is_inside)
        gains = jnp.where(is_valid, gains, -jnp.inf)
        gain, center, outputs = tree_index((gains, batch.points[0], outputs), jnp.argmax(gains))
        center, outputs = tree_where(
            gain > 0, (center, outputs), (self.region.center, self.outputs)
        )

        ratio, length = gain / step.gain, jnp.linalg.norm(step.point)
        is_success = self.is_model_step & (ratio > 0.1)
        scale = self._compute_radius_factor(ratio, length, is_success, is_valid.any())
        max_condition = _MAX_CONSTRAINED_CONDITION if layout.has_constraints else _MAX_CONDITION
        region = replace(self.region, center=center).reshape(
            box, scale, step.curvatures, step.axes, self.is_model_step, max_condition
        )
        errors = layout.get_constraints(jnp.abs(changes[0] - step.changes) * layout.set_masks[0])
        # The predicted changes apply only if the first row is the step that was asked for.
        is_step = jnp.linalg.norm(offsets[0] - step.point) <= _MAX_STEP_DEVIATION * length
        is_step &= self.is_model_step & is_valid[0]
        errors = jnp.where(is_step, errors / length, self.error_slopes)
        state = replace(
            self,
            region=region,
            outputs=outputs,
            memory=replace(self.memory, slopes=self.memory.slopes * scale),
            error_slopes=errors * scale,
            has_failed=self.is_stationary | (self.is_model_step & ~is_success),
            progress=self.progress.record_round(
                box.dimension, gain, ratio, self.is_model_step, is_success, self.is_stationary
            ),
        )
        state = state._check_termination(box, rival_point, rival_loss)
        return replace(state, has_ended=jnp.where(state.has_outputs, state.has_ended, ~is_waiting))

    def _compute_step(
        self, box: Box, samples: Samples, norms: Float[Array, "sets rows"], model_size: int
    ) -> "TrustRegion":
        """Fits the models to the whitened `samples`, and solves the subproblem."""
        layout, region, outputs = self.layout, self.region, self.outputs
        eps = np.finfo(outputs.dtype).eps
        axes = region.factor / region.radii[:, None]
        models, memory = fit_models(
            layout, self.memory, samples, norms, outputs, box.dimension, axes, model_size
        )
        if layout.a_priori_count:
            predicted = tree_index(models, 1).predict(jnp.zeros_like(region.center)[None])[0]
            outputs = jnp.where(layout.set_masks[1], predicted, outputs)
        radii = jnp.tile(region.radii, 2)
        offsets = jnp.concatenate([region.center - box.high, box.low - region.center]) / radii
        rounding_factors = 2 * eps * jnp.abs(region.inverse_factor) @ jnp.abs(region.center)
        problem = Subproblem(
            layout=layout,
            models=models,
            outputs=outputs,
            bound_normals=jnp.concatenate([region.factor, -region.factor]) / radii[:, None],
            # An interior point of slightly wider bounds is clipped exactly onto an active one.
            bound_offsets=jnp.where(jnp.tile(box.is_free, 2), offsets - 3 * eps**0.5, -2),
            multipliers=self.step.multipliers,
            weights=self.step.weights,
            penalty=self.penalty,
            error_slopes=_MARGIN_FACTOR * self.error_slopes,
            rounding_factors=rounding_factors,
        )
        step = solve_subproblem(problem)
        rounding_error = eps * jnp.abs(self.loss) + step.slope * rounding_factors.max() / 2
        is_useful = step.gain > _get_min_gain(eps) * rounding_error * layout.is_feasible(outputs)
        is_useful &= (box.is_free & (box.clip(region.unwhiten(step.point)) != region.center)).any()
        penalty = self.penalty * jnp.where(step.is_penalty_low, 10, 0.8)
        return replace(
            self,
            memory=memory,
            step=step,
            penalty=jnp.clip(penalty, _MIN_PENALTY, eps**-0.5),
            is_model_step=is_useful,
            is_stationary=~is_useful,
        )

    def _compute_radius_factor(
        self,
        ratio: Float[Array, ""],
        length: Float[Array, ""],
        is_success: Bool[Array, ""],
        has_valid_row: Bool[Array, ""],
    ) -> Float[Array, ""]:
        """`ratio` is the actual gain over the predicted one, and `length` that of the step."""
        growth = jnp.maximum(length * jnp.where(ratio > 0.5, 2.2, 1), 0.4)
        # A first failure may be due to poor geometry, so it shrinks the region less.
        shrinkage = jnp.where(self.has_failed, 0.55, 0.74) * jnp.maximum(length, 0.1) ** 0.4
        return jnp.select(
            [is_success, self.is_model_step, self.is_stationary, has_valid_row],
            [growth, shrinkage, _STATIONARY_SHRINKAGE, 1],
            0.8,
        )

    def _check_termination(
        self, box: Box, rival_point: Float[Array, " dim"], rival_loss: Float[Array, ""]
    ) -> "TrustRegion":
        region, progress, loss = self.region, self.progress, self.loss
        eps, is_mature = np.finfo(loss.dtype).eps, progress.is_mature(box.dimension)
        is_flat = is_mature & (progress.recent_gain < _get_min_gain(eps) ** 2 * eps * jnp.abs(loss))
        is_optimal = (progress.stationary_count > 1) | is_flat & self.layout.is_feasible(
            self.outputs
        )
        is_futile = is_mature & (progress.recent_gain < 0.01 * (loss - rival_loss))
        is_near_rival = jnp.linalg.norm((region.center - rival_point) / box.width) < _RIVAL_DISTANCE
        has_converged = is_optimal | is_futile | (is_near_rival & (loss > rival_loss))
        # Such a small gain indicates a local minimum of the violation.
        violations = jnp.maximum(self.layout.get_constraints(self.outputs), 0)
        has_converged |= is_mature & (progress.recent_gain < 1e-3 * self.step.weights @ violations)
        is_below_precision = region.radii < 4 * eps * (jnp.abs(region.center) + 1e-3)
        has_given_up = (is_below_precision | ~box.is_free).all()
        has_given_up |= progress.has_stalled(box.dimension, self.layout.measures_vectors)
        has_given_up |= ~jnp.isfinite(region.factor + region.inverse_factor).all()
        return replace(self, has_converged=has_converged, has_ended=has_converged | has_given_up)


def _get_min_gain(eps: float) -> int:
    """Returns the smallest gain to pursue, in rounding errors. float32 has no digits to spare."""
    return 30 if eps < 1e-10 else 1


def _mask_a_priori_columns(
    layout: ColumnLayout, outputs: Float[Array, "*rows outputs"]
) -> Float[Array, "*rows outputs"]:
    """Marks those columns as satisfied. Their values belong to the point before its repair."""
    return jnp.where(layout.set_masks[0], outputs, -1)
