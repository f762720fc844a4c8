"""Selects and starts LEM's next phase when one has ended.

A run tries the local searches that suit the problem (Brent-STEP, the trust region, BFGS, and then
implicit filtering in high dimensions), and continues with restarts of CMA-ES and of the local
search that converged. A mixed space may open with Bayesian optimization instead.
`_TRANSITION_RULES` lists the exact conditions.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lemjax.algorithms.lem import cma_phase, local_phase, trust_region_phase
from lemjax.algorithms.lem.cma import Gaussian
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
from lemjax.algorithms.lem.schedule import Schedule
from lemjax.algorithms.lem.state import LEMState
from lemjax.algorithms.lem.trust_region_phase import TrustRegionPhaseState
from lemjax.local_search.bfgs import BFGS
from lemjax.spaces.layout import Genes
from lemjax.utils.random import Random
from lemjax.utils.tree import tree_index, tree_take, tree_where

_FAILURE_ITERATIONS = 4  # a local search that ends within about this many iterations has failed
_LONG_DESCENT_ITERATIONS = 12  # plus one per dimension


class _PhaseEnd(NamedTuple):
    """The input of the transition rules.

    Attributes:
        config: The resolved settings.
        state: The state whose `phase` has just ended.
        best_point: The coordinates of the incumbent.
        best_loss: Its loss, or `inf` if it is infeasible.
        needs_first_search: Whether no local search has had a proper run yet.
        schedule: `state.schedule`, updated with this phase.
    """

    config: LEMConfig
    state: LEMState
    best_point: Float[Array, " dim"]
    best_loss: Float[Array, ""]
    needs_first_search: Bool[Array, ""]
    schedule: Schedule


class _Transition(NamedTuple):
    """The output of the transition rules.

    Attributes:
        phase: The next phase.
        gaussian: The initial distribution of CMA-ES.
        is_continuation: Whether the phase goes on from the incumbent, and is no restart.
    """

    phase: Int[Array, ""]
    gaussian: Gaussian
    is_continuation: Bool[Array, ""]

    def select_phase(self, condition: Bool[Array, ""], phase: Int[ArrayLike, ""]) -> "_Transition":
        return self._replace(phase=jnp.where(condition, phase, self.phase))

    def select_gaussian(self, condition: Bool[Array, ""], gaussian: Gaussian) -> "_Transition":
        return self._replace(gaussian=tree_where(condition, gaussian, self.gaussian))


def start_next_phase(config: LEMConfig, state: LEMState) -> LEMState:
    """Applies the transition rules after `state.phase` has ended, and starts the selected phase."""
    embedding = config.embedding
    best_point = embedding.embed(tree_index(state.population, 0))
    best_loss = state.fitness.get_feasible_loss()[0]
    incumbent = tree_index(state.fitness, 0)
    schedule = state.schedule.record_phase(state.phase, _has_converged(config, state), incumbent)
    end = _PhaseEnd(config, state, best_point, best_loss, _needs_first_search(state), schedule)
    restart_rng = state.rng.split(3)[2]
    random_genes = tree_index(embedding.space.sample(restart_rng.get_raw_key(), 2), 1)
    random_point = embedding.embed(random_genes)

    transition = _restart_cma(end, random_point)
    for apply_rule in _TRANSITION_RULES:
        transition = apply_rule(end, transition)

    is_restart = (transition.phase == CMA_PHASE) & ~transition.is_continuation
    restart_count = state.restart_count + is_restart
    # A restart discards the training points, unless they are the run's initial ones.
    buffer = state.training_buffer.clear_if(is_restart & (state.phase != SEPARABILITY_TEST_PHASE))
    cma = cma_phase.start(
        config,
        transition.gaussian,
        restart_count * is_restart,
        state.population,
        state.cma.offspring,
    )
    point, loss = tree_where(
        end.needs_first_search | transition.is_continuation,
        (best_point, best_loss),
        (random_point, best_loss + jnp.inf),
    )
    return replace(
        state,
        phase=transition.phase,
        schedule=schedule,
        restart_count=restart_count,
        training_buffer=buffer,
        cma=cma,
        local=local_phase.restart_searches(state.local, point, loss),
        trust_region=state.trust_region and _start_trust_region(end, random_genes, restart_rng),
    )


def _start_trust_region(end: _PhaseEnd, random_genes: Genes, rng: Random) -> TrustRegionPhaseState:
    """Starts at the best point if that has not been refined, and otherwise at `random_genes`.

    With discrete variables, it restarts at a neighbor of the incumbent instead.
    """
    config, state, buffer = end.config, end.state, end.state.training_buffer
    embedding, genes = config.embedding, tree_index(state.population, 0)
    if not embedding.is_all_real:
        step_rng, offspring_rng = rng.split(2)
        cma = replace(state.cma, parents=state.population)
        offspring, _ = cma_phase.sample_offspring(config, cma, offspring_rng, 1)
        point = end.best_point + embedding.resolution * step_rng.normal(embedding.size)
        random_genes = embedding.write_genes(point, tree_index(offspring, 0))
    # The population ranks infeasible points by violations whose scales are arbitrary.
    best_index = buffer.examples.fitness.mask_rows(buffer.is_stored).argmin()
    genes = tree_where(end.needs_first_search, tree_take(buffer.examples.genes, best_index), genes)
    has_cma_improved = (state.phase == CMA_PHASE) & (
        end.schedule.success_counts[0] > state.schedule.success_counts[0]
    )
    is_from_incumbent = end.needs_first_search | (has_cma_improved & config.has_outputs)
    genes = tree_where(is_from_incumbent, genes, random_genes)
    rival_loss = jnp.where(is_from_incumbent, jnp.inf, end.best_loss)
    return trust_region_phase.start(config, buffer, genes, end.best_point, rival_loss)


def _has_converged(config: LEMConfig, state: LEMState) -> Bool[Array, ""]:
    """Whether the phase that ended is a local search that is worth restarting."""
    has_converged = jnp.bool_(False)
    if (bfgs := state.local.bfgs) is not None:
        has_converged |= _has_descended(state, bfgs) & bfgs.has_converged
    if state.trust_region is not None:
        search = state.trust_region.search
        # With outputs, another start is worth trying even after a failure, unless time matters.
        may_fail = config.column_layout.measures_vectors & (
            config.is_expensive | ~search.has_outputs
        )
        has_succeeded = search.has_converged | may_fail
        has_converged |= (state.phase == TRUST_REGION_PHASE) & has_succeeded
    return has_converged


def _has_given_up(state: LEMState) -> Bool[Array, ""]:
    """Whether the phase that ended is a trust region that did not converge, from a valid start."""
    if state.trust_region is None:
        return jnp.bool_(False)
    search = state.trust_region.search
    return (state.phase == TRUST_REGION_PHASE) & search.has_outputs & ~search.has_converged


def _needs_first_search(state: LEMState) -> Bool[Array, ""]:
    """True after the separability test, and after Brent-STEP has refuted it by ending early."""
    needs_search = state.phase == SEPARABILITY_TEST_PHASE
    if (brent_step := state.local.brent_step) is not None:
        has_failed = brent_step.iteration_count <= _FAILURE_ITERATIONS
        needs_search |= (state.phase == BRENT_STEP_PHASE) & has_failed
    return needs_search


def _has_descended(state: LEMState, bfgs: BFGS) -> Bool[Array, ""]:
    """Whether the phase that ended is BFGS, and ran long enough to count."""
    return (state.phase == BFGS_PHASE) & (bfgs.iteration_count >= _FAILURE_ITERATIONS)


def _restart_cma(end: _PhaseEnd, random_point: Float[Array, " dim"]) -> _Transition:
    """The default: a wide CMA-ES, first at the incumbent, and later in the box's inner half."""
    inner_point = (random_point + end.config.embedding.centre) / 2
    mean = jnp.where(end.state.restart_count < 0, end.best_point, inner_point)
    return _Transition(
        phase=jnp.int32(CMA_PHASE),
        gaussian=cma_phase.create_wide_gaussian(end.config, mean),
        is_continuation=jnp.bool_(False),
    )


def _continue_bfgs_with_cma(end: _PhaseEnd, transition: _Transition) -> _Transition:
    """If BFGS stopped at the incumbent without converging, CMA-ES starts from its Hessian."""
    if (bfgs := end.state.local.bfgs) is None:
        return transition
    gaussian = Gaussian.from_hessian(end.best_point, bfgs.hessian, 3 * bfgs.last_step)
    is_incumbent = bfgs.loss <= end.best_loss + 1e-6 * jnp.abs(end.best_loss)
    continues = _has_descended(end.state, bfgs) & ~bfgs.has_converged & is_incumbent
    continues &= gaussian.is_finite
    return transition.select_gaussian(continues, gaussian)._replace(is_continuation=continues)


def _continue_trust_region(end: _PhaseEnd, transition: _Transition) -> _Transition:
    """If the models failed at the incumbent, BFGS goes on, or CMA-ES with the region's shape.

    Finite differences are exact where the objective is smooth only on a small scale.
    """
    if end.state.trust_region is None:
        return transition
    search = end.state.trust_region.search
    region = search.region
    is_incumbent = search.loss <= end.best_loss + 1e-6 * jnp.abs(end.best_loss)
    continues = _has_given_up(end.state) & is_incumbent
    if end.state.local.bfgs is not None:
        transition = transition.select_phase(continues, BFGS_PHASE)
    elif end.config.is_dense and end.config.embedding.is_all_real:
        gaussian = Gaussian.create(region.center, region.factor, region.inverse_factor)
        continues &= gaussian.is_finite & end.config.embedding.is_free.all()
        transition = transition.select_gaussian(continues, gaussian)
    else:
        return transition
    return transition._replace(is_continuation=transition.is_continuation | continues)


def _restart_local_search(end: _PhaseEnd, transition: _Transition) -> _Transition:
    """Once a local search has converged, it restarts as often as the schedule allows."""
    state, schedule = end.state, end.schedule
    restarts = schedule.prefers_local_search(end.config, state.point_counts)
    if (bfgs := state.local.bfgs) is not None:
        # A long first descent indicates a smooth valley, where a second BFGS run costs less than
        # CMA-ES.
        is_long = bfgs.iteration_count > _LONG_DESCENT_ITERATIONS + end.config.embedding.size
        is_first = (state.schedule.local_phase == CMA_PHASE) & (schedule.local_phase == BFGS_PHASE)
        restarts |= is_first & is_long
    restarts &= ~transition.is_continuation & ~_has_given_up(state)
    return transition.select_phase(restarts, schedule.local_phase)


def _start_first_search(end: _PhaseEnd, transition: _Transition) -> _Transition:
    """The first local search is the trust region, or else BFGS if the incumbent is feasible."""
    if end.state.trust_region is not None:
        return transition.select_phase(end.needs_first_search, TRUST_REGION_PHASE)
    if end.state.local.bfgs is None:
        return transition
    return transition.select_phase(end.needs_first_search & (end.best_loss < jnp.inf), BFGS_PHASE)


def _start_bayesian_phase(end: _PhaseEnd, transition: _Transition) -> _Transition:
    """Bayesian optimization runs once, at the start, and CMA-ES continues from its incumbent.

    The Gaussian stays wide, since a narrow one fixes the integers before it has learned their
    correlations.
    """
    if end.state.bayesian is None:
        return transition
    transition = transition._replace(is_continuation=end.state.phase == BAYESIAN_PHASE)
    return transition.select_phase(end.needs_first_search, BAYESIAN_PHASE)


def _start_brent_step(end: _PhaseEnd, transition: _Transition) -> _Transition:
    """If the separability test passed, Brent-STEP is the first local search."""
    if end.state.local.brent_step is None:
        return transition
    has_tested = end.state.phase == SEPARABILITY_TEST_PHASE
    starts = has_tested & local_phase.is_separable(end.state.local)
    return transition.select_phase(starts, BRENT_STEP_PHASE)


def _start_implicit_filtering(end: _PhaseEnd, transition: _Transition) -> _Transition:
    """Implicit filtering runs once, from the center of the box, before the first wide CMA-ES."""
    if end.state.local.implicit_filtering is None:
        return transition
    starts_wide_cma = (transition.phase == CMA_PHASE) & ~transition.is_continuation
    starts = starts_wide_cma & (end.state.restart_count < 0)
    starts &= end.state.phase != IMPLICIT_FILTERING_PHASE
    return transition.select_phase(starts, IMPLICIT_FILTERING_PHASE)


def _continue_implicit_filtering_with_cma(end: _PhaseEnd, transition: _Transition) -> _Transition:
    """If implicit filtering ended near the incumbent, CMA-ES starts at its stencil's scale."""
    if (search := end.state.local.implicit_filtering) is None:
        return transition
    max_distance = search.scale * end.config.embedding.width / 2
    is_near = (jnp.abs(end.best_point - search.point) < max_distance).all()
    continues = (end.state.phase == IMPLICIT_FILTERING_PHASE) & is_near
    gaussian = cma_phase.create_wide_gaussian(end.config, end.best_point, search.scale)
    return transition.select_gaussian(continues, gaussian)


# Each rule amends the result of those before it, starting from `_restart_cma`, so a later rule has
# priority. A rule whose search does not apply to the space adds nothing to the compiled program.
_TRANSITION_RULES = (
    _continue_bfgs_with_cma,
    _continue_trust_region,
    _restart_local_search,
    _start_first_search,
    _start_bayesian_phase,
    _start_brent_step,
    _start_implicit_filtering,
    _continue_implicit_filtering_with_cma,
)
