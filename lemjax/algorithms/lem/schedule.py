"""Divides the evaluations between restarts of CMA-ES and of a local search, by measured gain."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.algorithms.lem.config import CMA_PHASE, NEWTON_ACTION, SAMPLE_ACTION, LEMConfig
from lemjax.operators.fitness import Fitness
from lemjax.utils.tree import pytree, tree_where

_PRIOR_SUCCESSES = (1, 0.5)  # of CMA-ES, and of the local search
_MIN_RELATIVE_GAIN = 1e-4  # a smaller one has only refined the same optimum
# The next two are evaluations of CMA-ES per dimension, by whether the objective is expensive.
# Beyond this many, the trust region's share declines, since its steps take the longest to compute.
_LONG_RUN_EVALUATIONS = {True: 200, False: 4}
# With measured constraints or residuals, its quota starts as if CMA-ES had had this many, since one
# run of CMA-ES costs as much as dozens of local ones.
_HEAD_START = {True: 300, False: 75}


@pytree
class Schedule:
    """The record of the restarts so far.

    Attributes:
        local_phase: The local search that converged last, or `CMA_PHASE` if none has.
        success_counts: How many restarts of CMA-ES, and of the local search, found a better point.
        fitness_to_beat: The incumbent's when the last phase ended, or the worst before that.
    """

    local_phase: Int[Array, ""]
    success_counts: Float[Array, "2"]
    fitness_to_beat: Fitness

    @staticmethod
    def create(constrained: bool) -> "Schedule":
        return Schedule(jnp.int32(CMA_PHASE), jnp.zeros(2), Fitness.create_worst((), constrained))

    def record_phase(
        self, phase: Int[Array, ""], has_converged: Bool[Array, ""], incumbent: Fitness
    ) -> "Schedule":
        """Credits the `phase` that has ended, if `incumbent` is clearly better than before it."""
        before = self.fitness_to_beat
        scale = jnp.abs(before.loss)
        if before.violation is not None:
            scale = jnp.where(before.violation > 0, before.violation, scale)
        is_success = incumbent.compute_gain(before) > _MIN_RELATIVE_GAIN * scale
        is_credited = is_success & (np.array([True, False]) == (phase == CMA_PHASE))
        return Schedule(
            tree_where(has_converged, phase, self.local_phase),
            self.success_counts + is_credited,
            incumbent,
        )

    def prefers_local_search(
        self, config: LEMConfig, point_counts: Int[Array, " actions"]
    ) -> Bool[Array, ""]:
        """Whether the local search has had fewer evaluations than its successes have earned."""
        dimension, cma_count = config.embedding.size, point_counts[SAMPLE_ACTION].astype(float)
        cma_weight, local_weight = self.success_counts + jnp.array(_PRIOR_SUCCESSES, float)
        if config.has_trust_region:
            long_run_count = _LONG_RUN_EVALUATIONS[config.is_expensive] * dimension
            cma_count = jnp.minimum(cma_count, jnp.sqrt(cma_count * long_run_count))
            if config.column_layout.measures_vectors:
                cma_count += _HEAD_START[config.is_expensive] * dimension
            if not config.is_expensive:
                local_weight = jnp.minimum(local_weight, cma_weight / 2)
        is_below_quota = point_counts[NEWTON_ACTION] * cma_weight < cma_count * local_weight
        return is_below_quota & (self.local_phase != CMA_PHASE)
