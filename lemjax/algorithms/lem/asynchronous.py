"""The results that each of LEM's phases needs in a round of an asynchronous run."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from lemjax.algorithms.base import RoundRequirement
from lemjax.algorithms.lem.config import (
    BAYESIAN_PHASE,
    CMA_PHASE,
    INITIAL_PHASE,
    SEPARABILITY_TEST_PHASE,
    TRUST_REGION_PHASE,
)
from lemjax.algorithms.lem.state import LEMState

if TYPE_CHECKING:
    from lemjax.algorithms.lem.portfolio import Portfolio

_MIN_USEFUL_WORKERS = 4


def is_query_optional(settings: "Portfolio", state: LEMState) -> Bool[Array, ""]:
    """Whether the local phase accepts the results of other points than it asked for.

    The separability test then fails. With more workers than Brent-STEP can use, that costs less
    time than a wait for its slowest point.
    """
    max_worker_count = max(len(state.local.query.axial_coordinates), _MIN_USEFUL_WORKERS)
    return (state.phase == SEPARABILITY_TEST_PHASE) & (settings.worker_count > max_worker_count)


def get_round_requirement(
    settings: "Portfolio", state: LEMState, row_count: Int[Array, ""]
) -> RoundRequirement:
    """`row_count` is the size of the round's batch."""
    phase, worker_count = state.phase, jnp.minimum(settings.worker_count, row_count)
    is_initial, is_cma = phase == INITIAL_PHASE, phase == CMA_PHASE
    is_trust_region, is_bayesian = phase == TRUST_REGION_PHASE, phase == BAYESIAN_PHASE
    is_model_based = is_trust_region | is_bayesian
    exact_count = jnp.select(
        [is_initial, is_cma | is_model_based | is_query_optional(settings, state)],
        [settings.given_count, 0],
        state.local.pending_count,
    )
    # Earlier results say nothing about the present step size, so they complete no iteration.
    current_count = jnp.select(
        [is_initial, is_cma, is_bayesian],
        [jnp.minimum(settings.first_count, row_count), row_count - worker_count // 2, 0],
        1,
    )
    return RoundRequirement(exact_count, current_count, is_model_based)
