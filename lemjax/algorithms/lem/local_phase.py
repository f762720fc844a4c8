"""The phases that need exactly the points they ask for: the separability test and local searches.

A query may have more points than a batch, so this module collects its losses over several rounds.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.algorithms.lem.config import (
    BAYESIAN_PHASE,
    BFGS_PHASE,
    BRENT_STEP_PHASE,
    CMA_PHASE,
    IMPLICIT_FILTERING_PHASE,
    SEPARABILITY_TEST_PHASE,
    TRUST_REGION_PHASE,
    LEMConfig,
)
from lemjax.local_search.base import DerivativeFreeSearch
from lemjax.local_search.bfgs import BFGS
from lemjax.local_search.brent_step import BrentSTEP, is_additive
from lemjax.local_search.implicit_filtering import ImplicitFiltering
from lemjax.local_search.query import QueryPoints
from lemjax.utils.phases import mark_phase
from lemjax.utils.tree import pytree

_MAX_MISMATCHES = 3  # one more consecutive mismatch ends the phase
# The field of `LocalPhaseState` that holds each phase's search.
_SEARCH_FIELDS = {
    BFGS_PHASE: "bfgs",
    BRENT_STEP_PHASE: "brent_step",
    IMPLICIT_FILTERING_PHASE: "implicit_filtering",
}


@pytree
class LocalPhaseState:
    """The current query, and the state of each search.

    Attributes:
        query: The points being evaluated.
        losses: Their losses, of which the first `evaluated_count` are known.
        evaluated_count: The number of points of `query` that have been told.
        mismatch_count: The number of consecutive batches told with other points than were asked.
        pair_losses: The losses of the two points that the separability test recombines.
        bfgs: None if the search does not apply to the space.
        brent_step: Likewise.
        implicit_filtering: Likewise.
    """

    query: QueryPoints
    losses: Float[Array, " capacity"]
    evaluated_count: Int[Array, ""]
    mismatch_count: Int[Array, ""]
    pair_losses: Float[Array, "2"]
    bfgs: BFGS | None
    brent_step: BrentSTEP | None
    implicit_filtering: ImplicitFiltering | None

    @property
    def pending_count(self) -> Int[Array, ""]:
        return self.query.point_count - self.evaluated_count

    def get_searches(self) -> dict[int, DerivativeFreeSearch]:
        """Returns the searches that apply to the space, by phase."""
        searches = {phase: getattr(self, field) for phase, field in _SEARCH_FIELDS.items()}
        return {phase: search for phase, search in searches.items() if search is not None}

    def replace_search(self, phase: int, search: DerivativeFreeSearch) -> "LocalPhaseState":
        changes: dict = {_SEARCH_FIELDS[phase]: search}
        return replace(self, **changes)


def find_first_search(config: LEMConfig) -> int:
    """Returns the phase that usually follows the separability test, and so compiles first."""
    can_run = {
        TRUST_REGION_PHASE: config.has_trust_region,
        BAYESIAN_PHASE: config.has_bayesian_phase,
        BFGS_PHASE: config.has_bfgs,
    }
    return next((phase for phase in can_run if can_run[phase]), CMA_PHASE)


def start_separability_test(
    config: LEMConfig, pair: Float[Array, "2 dim"], pair_losses: Float[Array, "2"]
) -> LocalPhaseState:
    """Queries `pair` with every second coordinate swapped, and the center of the box.

    For a separable objective, the swap preserves the sum of the two losses. Without Brent-STEP the
    result is not needed, and only the center is queried. The center is omitted if
    `config.trusts_initial_points`.
    """
    center = config.embedding.centre
    swapped = jnp.where(np.arange(len(center)) % 2 == 0, pair, pair[::-1])
    points = jnp.concatenate([swapped, center[None]]) if config.has_brent_step else center
    count = jnp.where(config.trusts_initial_points, 0, 1) + 2 * config.has_brent_step
    query = QueryPoints.create(points, count)
    start = center, pair_losses[0], _estimate_precision(pair_losses)
    return LocalPhaseState(
        query=query,
        losses=jnp.zeros(query.capacity),
        evaluated_count=jnp.int32(0),
        mismatch_count=jnp.int32(0),
        pair_losses=pair_losses,
        bfgs=BFGS.start(*start) if config.has_bfgs else None,
        brent_step=BrentSTEP.start(*start) if config.has_brent_step else None,
        implicit_filtering=(
            ImplicitFiltering.start(*start) if config.has_implicit_filtering else None
        ),
    )


def is_separable(state: LocalPhaseState) -> Bool[Array, ""]:
    """Returns the result of the separability test, once its query has been evaluated."""
    assert state.brent_step is not None
    original, swapped = state.pair_losses, state.losses[:2]
    min_change = jnp.abs(swapped[:, None] - original).min()
    rounding_error = state.brent_step.eps * (jnp.abs(swapped) + jnp.abs(original)).sum()
    preserves_sum = is_additive(swapped.sum(), original.sum(), min_change, rounding_error)
    return preserves_sum & (min_change > 0)


def restart_searches(
    state: LocalPhaseState, point: Float[Array, " dim"], loss: Float[Array, ""]
) -> LocalPhaseState:
    """Restarts BFGS and Brent-STEP at `point`. Implicit filtering keeps its start at the center."""
    return replace(
        state,
        bfgs=state.bfgs and BFGS.start(point, loss, state.bfgs.eps),
        brent_step=state.brent_step and BrentSTEP.start(point, loss, state.brent_step.eps),
        mismatch_count=jnp.int32(0),
        evaluated_count=jnp.int32(0),
    )


def prepare_query(
    config: LEMConfig, state: LocalPhaseState, phase: Int[Array, ""]
) -> LocalPhaseState:
    """Gets the active search's next query, unless the current one is partly evaluated."""
    query = state.query
    for search_phase, search in state.get_searches().items():
        is_due = (phase == search_phase) & (state.evaluated_count == 0)
        ask: Callable = functools.partial(search.ask, config.embedding)
        ask = mark_phase(ask, is_early=search_phase == find_first_search(config))
        query = jax.lax.cond(is_due, ask, lambda unchanged=query: unchanged)
    return replace(state, query=query)


def tell(
    config: LEMConfig,
    state: LocalPhaseState,
    phase: Int[Array, ""],
    batch_losses: Float[Array, " rows"],
    has_mismatch: Bool[Array, ""],
    incumbent_loss: Float[Array, ""],
) -> tuple[LocalPhaseState, Bool[Array, ""]]:
    """Records a batch, and advances the active search if that completes its query.

    If `has_mismatch`, the caller evaluated other points, and the same batch is asked again.

    Returns:
        The new state, and whether the phase has ended.
    """
    rows = np.arange(len(state.losses)) - state.evaluated_count
    losses = batch_losses[jnp.clip(rows, 0, config.batch_size - 1)]
    told_count = ~has_mismatch * config.count_batch_rows(state.pending_count)
    state = replace(
        state,
        losses=jnp.where(rows >= 0, losses, state.losses),
        evaluated_count=state.evaluated_count + told_count,
        mismatch_count=(state.mismatch_count + 1) * has_mismatch,
    )
    return jax.lax.cond(
        state.evaluated_count >= state.query.point_count,
        lambda: _finish_query(config, state, phase, incumbent_loss),
        lambda: (state, state.mismatch_count > _MAX_MISMATCHES),
    )


def _finish_query(
    config: LEMConfig,
    state: LocalPhaseState,
    phase: Int[Array, ""],
    incumbent_loss: Float[Array, ""],
) -> tuple[LocalPhaseState, Bool[Array, ""]]:
    def tell_search(search: DerivativeFreeSearch) -> DerivativeFreeSearch:
        return search.tell(config.embedding, state.query, state.losses, incumbent_loss)

    updated = replace(state, evaluated_count=jnp.int32(0))
    has_ended = phase == SEPARABILITY_TEST_PHASE  # which has a single query
    for search_phase, search in state.get_searches().items():
        is_active = phase == search_phase
        update = mark_phase(tell_search, is_early=search_phase == find_first_search(config))
        search = jax.lax.cond(is_active, update, lambda unchanged: unchanged, search)
        updated = updated.replace_search(search_phase, search)
        has_ended |= is_active & search.has_ended
    return updated, has_ended


def _estimate_precision(losses: Float[Array, " n"]) -> Float[Array, ""]:
    """Returns the objective's machine epsilon. A simulator may return float32 values as float64."""
    is_float32 = (jax.lax.reduce_precision(losses, 8, 23) == losses).all()
    return jnp.where(is_float32, np.finfo(np.float32).eps, np.finfo(losses.dtype).eps)
