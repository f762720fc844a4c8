"""LEM's portfolio: runs one phase at a time. `transitions` selects the next one when it ends.

To add a local search: implement `DerivativeFreeSearch`, give it a phase in `config` and a field in
`LocalPhaseState`, and write a transition rule that starts it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from lemjax.algorithms.base import Algorithm, Batch, Outputs, OutputSizes, RoundRequirement
from lemjax.algorithms.lem import bayesian_phase, cma_phase, local_phase, trust_region_phase
from lemjax.algorithms.lem.asynchronous import get_round_requirement, is_query_optional
from lemjax.algorithms.lem.bayesian_phase import BayesianPhaseState
from lemjax.algorithms.lem.cma_phase import CMAPhaseState, Offspring
from lemjax.algorithms.lem.config import (
    ACTIONS,
    BAYESIAN_PHASE,
    CMA_PHASE,
    INITIAL_PHASE,
    PHASE_ACTIONS,
    SEPARABILITY_TEST_PHASE,
    TRUST_REGION_PHASE,
    LEMConfig,
)
from lemjax.algorithms.lem.local_phase import LocalPhaseState
from lemjax.algorithms.lem.schedule import Schedule
from lemjax.algorithms.lem.state import LEMState
from lemjax.algorithms.lem.training_buffer import Examples, TrainingBuffer
from lemjax.algorithms.lem.transitions import start_next_phase
from lemjax.algorithms.lem.trust_region_phase import TrustRegionPhaseState
from lemjax.operators.fitness import Fitness, sum_violations
from lemjax.operators.selection import select_survivors
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.utils.phases import mark_phase
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, static, tree_broadcast, tree_index, tree_take, tree_where


class _PhaseStates(NamedTuple):
    """The fields of `LEMState` that only the active phase changes."""

    cma: CMAPhaseState
    local: LocalPhaseState
    trust_region: TrustRegionPhaseState | None
    bayesian: BayesianPhaseState | None


@pytree
class Portfolio(Algorithm):
    """The result of `LEM.specialize`. A generation is one round, and belongs to one phase.

    Attributes:
        population_size: As in `LEM`.
        actions: As in `LEM`.
        has_surrogate: `LEM.learns`.
        is_noisy: Whether the objective is noisy.
        is_expensive: Whether an evaluation takes about as long as a model's fit, or longer.
        output_sizes: The number of constraints and residuals.
        pads_batches: Whether spare rows hold CMA-ES samples, so that a batch can be rounded up to
            a multiple of `worker_count`.
        first_count: `LEM.first`.
        given_count: `RunContext.min_initial_count`.
        worker_count: The number of evaluations that run in parallel on the host.
    """

    population_size: int = static()
    actions: tuple[str, ...] = static()
    has_surrogate: bool = static()
    is_noisy: bool = static()
    is_expensive: bool = static()
    output_sizes: OutputSizes = static()
    pads_batches: bool = static()
    first_count: Int[Array, ""]
    given_count: Int[Array, ""]
    worker_count: Int[Array, ""]

    history_metrics: ClassVar[tuple[str, ...]] = ACTIONS
    has_estimate: ClassVar[bool] = True
    has_prefix_mask: ClassVar[bool] = True

    @property
    def needs_outputs(self) -> bool:
        return True

    def init(self, space: Space, population: Genes, constrained: bool = False) -> LEMState:
        config, zero = LEMConfig(self, space), jnp.int32(0)
        embedding, size = config.embedding, config.batch_size
        fitness = Fitness.create_worst(size, constrained)
        # Until a phase starts, its state only needs arrays of the right shapes.
        points = Offspring(population, embedding.embed(population), fitness)
        offspring = tree_take(points, np.arange(config.max_offspring_count) % size)
        examples = _create_examples(config, Batch(population, None), fitness, population)
        examples = tree_take(examples, np.arange(config.buffer_size) % size)
        buffer, trust_region = TrainingBuffer(examples, zero, zero, zero), None
        if config.has_trust_region:
            start = tree_index(population, 0), embedding.centre, fitness.loss[0]
            trust_region = trust_region_phase.start(config, buffer, *start)
        constraint_count = config.output_sizes.constraints
        gaussian = cma_phase.create_wide_gaussian(config, embedding.centre)
        return LEMState(
            generation=zero - 1,
            population=population,
            fitness=fitness,
            phase=zero + INITIAL_PHASE,
            asked_genes=population,
            rng=Random.of(0),
            training_buffer=buffer,
            cma=cma_phase.start(config, gaussian, 0, population, offspring),
            local=local_phase.start_separability_test(config, points.coordinates[:2], jnp.zeros(2)),
            trust_region=trust_region,
            bayesian=bayesian_phase.start(config) if config.has_bayesian_phase else None,
            constraint_scales=jnp.zeros(constraint_count) if constraint_count else None,
            schedule=Schedule.create(constrained),
            point_counts=jnp.zeros(len(ACTIONS), jnp.int32),
            restart_count=zero - 1,
        )

    def ask(self, space: Space, state: LEMState, key: PRNGKeyArray) -> tuple[Batch, LEMState]:
        return self.ask_with_pending(space, state, key, None)

    @jax.default_matmul_precision("highest")  # otherwise a GPU rounds to TF32
    def ask_with_pending(
        self, space: Space, state: LEMState, key: PRNGKeyArray, pending: Batch | None
    ) -> tuple[Batch, LEMState]:
        config, rng = LEMConfig(self, space), Random.of(key)
        rows = np.arange(config.batch_size, dtype=np.int32)
        offspring_rng, padding_rng = rng.split(2)
        phases = _PhaseStates(state.cma, state.local, state.trust_region, state.bayesian)

        def ask_cma() -> tuple:
            cma = cma_phase.prepare_offspring(config, state.cma, offspring_rng)
            indices = (cma.evaluated_count + rows) % config.max_offspring_count
            genes = tree_take(cma.offspring.genes, indices)
            return genes, cma.requested_count - cma.evaluated_count, phases._replace(cma=cma)

        def ask_local() -> tuple:
            local = local_phase.prepare_query(config, state.local, state.phase)
            best = tree_broadcast(tree_index(state.population, 0), config.batch_size)
            points = local.query.get_points(local.evaluated_count + rows)
            genes = config.embedding.write_genes(points, best)
            return genes, local.pending_count, phases._replace(local=local)

        def ask_trust_region() -> tuple:
            assert state.trust_region is not None
            genes, search = trust_region_phase.ask(
                config, state.trust_region, state.training_buffer, offspring_rng, pending
            )
            return genes, jnp.int32(1), phases._replace(trust_region=search)

        def ask_bayesian() -> tuple:
            assert state.bayesian is not None
            genes, bayesian = bayesian_phase.ask(
                config,
                state.bayesian,
                state.training_buffer,
                state.population,
                offspring_rng,
                pending,
            )
            return genes, jnp.int32(1), phases._replace(bayesian=bayesian)

        def ask_initial() -> tuple:
            return state.population, jnp.int32(0), phases

        branches = {
            CMA_PHASE: ask_cma,
            INITIAL_PHASE: ask_initial,
            TRUST_REGION_PHASE: ask_trust_region,
            BAYESIAN_PHASE: ask_bayesian,
        }
        genes, pending_count, asked = _run_phase(config, state.phase, branches, ask_local)
        if self.pads_batches:
            padding, _ = cma_phase.sample_offspring(config, asked.cma, padding_rng, len(rows))
            is_filled = (rows < pending_count) | (state.phase == TRUST_REGION_PHASE)
            is_filled |= state.phase == BAYESIAN_PHASE
            genes = tree_where(is_filled, genes, padding)
        is_initial = state.phase == INITIAL_PHASE
        genes = tree_where(is_initial, state.population, genes)
        count = jnp.where(
            is_initial,
            config.round_up_to_workers(config.initial_count),
            config.count_batch_rows(pending_count),
        )
        state = replace(state, asked_genes=genes, rng=rng, **asked._asdict())
        return Batch(genes, rows < count), state

    @jax.default_matmul_precision("highest")
    def tell(self, space: Space, state: LEMState, batch: Batch, fitness: Fitness) -> LEMState:
        config, phase = LEMConfig(self, space), state.phase
        embedding = config.embedding
        fitness, count = fitness.mask_rows(batch.mask), batch.mask.sum(dtype=jnp.int32)
        is_replaced = batch.mask & embedding.compare_rows(batch.genes, state.asked_genes)
        query_row_count = jnp.minimum(state.local.pending_count, count)
        # Axial points differ in one coordinate, often by a tiny step, and would degrade the model.
        is_axial = (phase != CMA_PHASE) & (phase != TRUST_REGION_PHASE) & (phase != BAYESIAN_PHASE)
        is_axial &= state.local.query.has_axial_points
        scaled, constraint_scales = _scale_violations(state.constraint_scales, batch, fitness)
        examples = _create_examples(config, batch, scaled, state.asked_genes)
        buffer = state.training_buffer.append_rows(examples, is_axial * query_row_count, count)
        ranked = select_survivors((batch.genes, fitness), (state.population, state.fitness))
        population, population_fitness = tree_index(ranked, slice(config.batch_size))
        incumbent = tree_index(population_fitness, 0)
        phases = _PhaseStates(state.cma, state.local, state.trust_region, state.bayesian)

        def tell_cma() -> tuple:
            evaluated = Offspring(batch.genes, embedding.embed(batch.genes), scaled)
            cma, has_ended = cma_phase.tell(
                config, state.cma, buffer, evaluated, count, is_replaced, incumbent
            )
            return phases._replace(cma=cma), has_ended

        def tell_local() -> tuple:
            has_mismatch = (is_replaced & (np.arange(config.batch_size) < query_row_count)).any()
            # Without a search, the only query is the center, which may have been repaired.
            has_mismatch &= bool(state.local.get_searches())
            has_mismatch &= ~is_query_optional(self, state)
            losses, incumbent_loss = fitness.get_feasible_loss(), incumbent.get_feasible_loss()
            local, has_ended = local_phase.tell(
                config, state.local, phase, losses, has_mismatch, incumbent_loss
            )
            return phases._replace(local=local), has_ended

        def tell_trust_region() -> tuple:
            assert state.trust_region is not None
            told = trust_region_phase.tell(config, state.trust_region, examples, batch.mask)
            return phases._replace(trust_region=told), told.search.has_ended

        def tell_bayesian() -> tuple:
            assert state.bayesian is not None
            told, has_ended = bayesian_phase.tell(
                config, state.bayesian, state.fitness, incumbent, count
            )
            return phases._replace(bayesian=told), has_ended

        def tell_initial() -> tuple:
            pair, losses = tree_index((batch.genes, fitness.get_feasible_loss()), slice(2))
            local = local_phase.start_separability_test(config, embedding.embed(pair), losses)
            return phases._replace(local=local), jnp.bool_(False)

        branches = {
            CMA_PHASE: tell_cma,
            INITIAL_PHASE: tell_initial,
            TRUST_REGION_PHASE: tell_trust_region,
            BAYESIAN_PHASE: tell_bayesian,
        }
        phases, has_ended = _run_phase(config, phase, branches, tell_local)
        is_active_action = np.arange(len(ACTIONS)) == jnp.array(PHASE_ACTIONS)[phase]
        state = replace(
            state,
            generation=state.generation + 1,
            population=population,
            fitness=population_fitness,
            phase=jnp.where(phase == INITIAL_PHASE, SEPARABILITY_TEST_PHASE, phase),
            training_buffer=buffer,
            constraint_scales=constraint_scales,
            point_counts=state.point_counts + count * is_active_action,
            **phases._asdict(),
        )
        transition = mark_phase(lambda: start_next_phase(config, state), is_early=True)
        return jax.lax.cond(has_ended, transition, lambda: state)

    def mark_initial_rows(
        self, space: Space, state: LEMState, key: PRNGKeyArray
    ) -> Bool[Array, " population_size"]:
        config = LEMConfig(self, space)
        return config.round_up_to_workers(config.initial_count) > np.arange(config.batch_size)

    def get_round_requirement(self, state: LEMState, batch: Batch) -> RoundRequirement:
        return get_round_requirement(self, state, batch.mask.sum(dtype=jnp.int32))

    def get_diagnostics(self, state: LEMState) -> dict[str, Int[Array, ""]]:
        return state.get_counters()

    def estimate_optimum(self, space: Space, state: LEMState) -> tuple[Genes, Bool[Array, ""]]:
        """Returns the mean of the search distribution, and whether it is reliable."""
        config = LEMConfig(self, space)
        cma, (_, fitness, is_valid) = (
            state.cma,
            state.training_buffer.get_latest(config.training_size),
        )
        genes = config.embedding.write_genes(cma.gaussian.mean, tree_index(cma.parents, 0))
        # Near infeasible or failed points, a mean of good points may itself be bad.
        is_safe = jnp.isfinite(fitness.get_feasible_loss()) | ~is_valid
        return genes, is_safe.all() & (cma.iteration_count > 2)


def _run_phase[T](
    config: LEMConfig,
    phase: Int[Array, ""],
    branches: dict[int, Callable[[], T]],
    default: Callable[[], T],
) -> T:
    """Calls the branch of `phase`. That of a phase which cannot run is not compiled."""
    can_run = {
        TRUST_REGION_PHASE: config.has_trust_region,
        BAYESIAN_PHASE: config.has_bayesian_phase,
    }
    phases = [key for key in branches if can_run.get(key, True)]
    index = sum((phase == key) * np.int32(i + 1) for i, key in enumerate(phases))
    early_phases = INITIAL_PHASE, local_phase.find_first_search(config)
    marked = (mark_phase(branches[key], is_early=key in early_phases) for key in phases)
    return jax.lax.switch(index, [mark_phase(default, is_early=True), *marked])


def _create_examples(
    config: LEMConfig, batch: Batch, fitness: Fitness, asked_genes: Genes
) -> Examples:
    """Returns the rows for the training buffer. Outputs that `batch` lacks are NaN."""
    if not (config.has_trust_region and config.has_outputs):
        return Examples(batch.genes, fitness)
    sizes = config.output_sizes
    unknown = Outputs(*(jnp.full((config.batch_size, size), jnp.nan, float) for size in sizes))
    outputs, proposed_points = batch.outputs or unknown, None
    if sizes.a_priori_constraints:
        proposed_points = config.embedding.embed(outputs.select_proposed(asked_genes, batch.genes))
    return Examples(batch.genes, fitness, outputs, proposed_points)


def _scale_violations(
    scales: Float[Array, " constraints"] | None, batch: Batch, fitness: Fitness
) -> tuple[Fitness, Float[Array, " constraints"] | None]:
    """Divides each constraint by its mean magnitude in the first batch where that is positive.

    Returns:
        `fitness` with the sum of the scaled violations, and the new `scales`.
    """
    if scales is None or batch.outputs is None or fitness.violation is None:
        return fitness, scales
    constraints = batch.outputs.constraints
    is_known = jnp.isfinite(constraints) & jnp.isfinite(fitness.loss)[:, None]
    magnitudes = jnp.nan_to_num(jnp.abs(constraints).mean(axis=0, where=is_known))
    scales = jnp.where(scales > 0, scales, magnitudes)
    violation = sum_violations(constraints / jnp.where(scales > 0, scales, 1))
    is_scaled = is_known.all(axis=1) & (violation > 0)
    return replace(fitness, violation=jnp.where(is_scaled, violation, fitness.violation)), scales
