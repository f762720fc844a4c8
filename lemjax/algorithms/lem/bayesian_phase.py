"""LEM's opening phase on mixed spaces: Bayesian optimization by expected improvement.

It needs the fewest evaluations while one model of the whole space is accurate enough. Once its
gain falls off, CMA-ES continues from the incumbent, with these points in its training set.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.algorithms.base import Batch
from lemjax.algorithms.lem.config import BAYESIAN_TRAINING_SIZE, LEMConfig
from lemjax.algorithms.lem.training_buffer import TrainingBuffer
from lemjax.learners.acquisition import Acquisition
from lemjax.learners.gaussian_process import GeneMetric, Hyperparameters, fit_process
from lemjax.operators.deduplication import mark_unique
from lemjax.operators.fitness import Fitness
from lemjax.spaces.layout import Genes
from lemjax.spaces.mutation import Mutation, to_log_uniform
from lemjax.utils.indexing import compact_indices
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, tree_index, tree_take, tree_where

_MIN_TRAINING_SIZE = 8  # until then, points are random
_CANDIDATE_COUNT = 48
_PARENT_COUNT = 4  # the best points, whose mutants are the candidates
_BRANCH_PARENT_FRACTION = 0.4  # of the candidates in a conditional space
_MIN_MUTATION_STEP, _MAX_MUTATION_STEP = 0.003, 0.4  # as fractions of a variable's range
_ASCENT_STEP_COUNT, _MAX_ASCENT_STEP = 8, 0.2
_EXPLORATION = 0.9
# A stationary model underrates untried options, so some batches must change an unordered gene.
_FORCED_CHANGE_PROBABILITY = 0.25

_ELITE_COUNT = 8  # the best points, whose spread is the unit of a gain
_MIN_RELATIVE_GAIN = 0.05
_MAX_EVALUATIONS = 150


@pytree
class BayesianPhaseState:
    """The model is fitted in each `ask`, and is not stored.

    Attributes:
        hyperparameters: Those from which the next fit starts.
        evaluated_count: The number of points that the phase has been told.
        stall_count: How many of those came after the last significant gain.
    """

    hyperparameters: Hyperparameters
    evaluated_count: Int[Array, ""]
    stall_count: Int[Array, ""]


def start(config: LEMConfig) -> BayesianPhaseState:
    component_count = GeneMetric(config.embedding.space).component_count
    hyperparameters = Hyperparameters.create(component_count, output_count=1, max_kernel_count=1)
    return BayesianPhaseState(hyperparameters, jnp.int32(0), jnp.int32(0))


def ask(
    config: LEMConfig,
    state: BayesianPhaseState,
    buffer: TrainingBuffer,
    population: Genes,
    rng: Random,
    pending: Batch | None = None,
) -> tuple[Genes, BayesianPhaseState]:
    """Returns `batch_size` points, of which the first `worker_count` are selected as a batch."""
    candidate_rng, step_rng, sample_rng = rng.split(3)
    space = config.embedding.space
    metric, (genes, fitness, is_valid) = (
        GeneMetric(space),
        buffer.get_latest(BAYESIAN_TRAINING_SIZE),
    )
    fitness = fitness.mask_rows(is_valid)
    # Infeasible points are avoided like failures. While all points are, the violation is minimized.
    values, successful_values = fitness.loss, fitness.get_feasible_loss()
    if fitness.violation is not None:
        values, successful_values = tree_where(
            (successful_values < jnp.inf).any(),
            (values, successful_values),
            (fitness.violation, fitness.violation),
        )
    process, hyperparameters = fit_process(metric, state.hyperparameters, genes, values[:, None], 1)
    is_successful, front = successful_values < jnp.inf, successful_values.min().reshape(1, 1)
    acquisition = Acquisition(
        metric, (process,), is_valid, is_successful, front, process.scale, _EXPLORATION
    )
    steps = to_log_uniform(
        step_rng.uniform(_CANDIDATE_COUNT), _MIN_MUTATION_STEP, _MAX_MUTATION_STEP
    )
    candidates = _sample_candidates(config, population, steps, candidate_rng)
    selected = acquisition.select_points(
        candidates,
        2 * steps,
        _MAX_ASCENT_STEP,
        _ASCENT_STEP_COUNT,
        jnp.int32(config.worker_count),
        None if pending is None else (pending.genes, pending.mask),
    )
    rows = np.arange(config.batch_size)
    is_selected = (rows < _CANDIDATE_COUNT) & (buffer.point_count >= _MIN_TRAINING_SIZE)
    samples = space.sample(sample_rng.key(), len(rows))
    genes = tree_where(is_selected, tree_take(selected, rows % _CANDIDATE_COUNT), samples)
    return genes, replace(state, hyperparameters=hyperparameters)


def tell(
    config: LEMConfig,
    state: BayesianPhaseState,
    previous_fitness: Fitness,
    incumbent: Fitness,
    count: Int[Array, ""],
) -> tuple[BayesianPhaseState, Bool[Array, ""]]:
    """Records a batch of `count` points. `previous_fitness` is the population's before it.

    Returns:
        The new state, and whether the phase has ended.
    """
    elite = tree_index(previous_fitness, slice(_ELITE_COUNT))
    best, last_elite = tree_index(elite, 0), tree_index(elite, -1)
    elite_spread = jnp.nan_to_num(best.compute_gain(last_elite), posinf=0)
    is_significant = incumbent.compute_gain(best) > _MIN_RELATIVE_GAIN * elite_spread
    stall_count = jnp.where(is_significant, 0, state.stall_count + count)
    evaluated_count = state.evaluated_count + count
    has_stalled = stall_count >= 12 + 2 * config.embedding.space.size + count
    state = replace(state, evaluated_count=evaluated_count, stall_count=stall_count)
    return state, has_stalled | (evaluated_count >= _MAX_EVALUATIONS)


def _sample_candidates(
    config: LEMConfig, population: Genes, steps: Float[Array, " rows"], rng: Random
) -> Genes:
    """Returns mutants of the best points. Most have few mutations, and the incumbent as parent."""
    parent_rng, rate_rng, mutation_rng, change_rng = rng.split(4)
    embedding, count = config.embedding, len(steps)
    indices = parent_rng.uniform(count) ** 3 * min(_PARENT_COUNT, config.batch_size)
    if activity := embedding.space.layout.activity:
        # The best points tend to share a branch, so the best of each other branch is a parent too.
        masks = activity.mark_active_slots(population)
        is_branch_best = mark_unique((masks,), (masks[:0],))
        choices = parent_rng.fold(1).randint(is_branch_best.sum(), count)
        branch_indices = tree_take(compact_indices(is_branch_best, len(masks)), choices)
        indices = jnp.where(
            np.arange(count) < _BRANCH_PARENT_FRACTION * count, branch_indices, indices
        )
    parents = tree_take(population, indices.astype(jnp.int32))
    rates = rate_rng.uniform(count, 1) ** 3
    mutation = Mutation(rates, steps[:, None], one_gene=True, gaussian=True, relative=True)
    mutants = embedding.space.mutate(mutation_rng, parents, mutation, jnp.ones(count, bool))
    if embedding.size == embedding.space.size:
        return mutants
    distances = embedding.compute_unordered_distances(mutants, tree_index(population, slice(1)))
    is_changed = distances[:, 0] > 0
    is_forced = (change_rng.uniform() < _FORCED_CHANGE_PROBABILITY) & is_changed.any()
    is_allowed = is_changed | ~is_forced
    allowed_indices = compact_indices(is_allowed, count)
    return tree_take(mutants, tree_take(allowed_indices, np.arange(count) % is_allowed.sum()))
