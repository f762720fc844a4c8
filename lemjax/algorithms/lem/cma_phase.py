"""The CMA-ES phase: samples offspring, and evaluates only those that the surrogate ranks best.

Each restart doubles the offspring count, as in IPOP-CMA-ES. The use of a surrogate's rank
correlation to save evaluations resembles Hansen, "A Global Surrogate Assisted CMA-ES", GECCO 2019.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.algorithms.lem.cma import Gaussian
from lemjax.algorithms.lem.config import LEMConfig
from lemjax.algorithms.lem.surrogate import HIGH_CORRELATION, MIN_USEFUL_CORRELATION, Surrogate
from lemjax.algorithms.lem.training_buffer import TrainingBuffer
from lemjax.operators.fitness import Fitness
from lemjax.spaces.layout import Genes
from lemjax.spaces.mutation import Mutation
from lemjax.utils.random import Random
from lemjax.utils.tree import count_rows, pytree, tree_broadcast, tree_index, tree_take, tree_where

_UNORDERED_MUTATION_COUNT = 0.3  # expected mutations of unordered genes, per offspring
_TERMINATION_WINDOW = 12  # the latest points, whose losses the termination criteria use
_MIN_DENOISING_CORRELATION = 0.3  # above it, the surrogate's ranking replaces a noisy one


@pytree
class Offspring:
    """Rows of candidate points.

    Attributes:
        genes: The points as evaluated.
        coordinates: The points as sampled, which may lie outside the bounds or between integers.
        fitness: Valid only for evaluated rows.
    """

    genes: Genes
    coordinates: Float[Array, "rows dim"]
    fitness: Fitness


@pytree
class CMAPhaseState:
    """One run of CMA-ES, from its start to the next restart.

    Attributes:
        gaussian: The search distribution of the ordered genes.
        parents: The source of the unordered genes, best first.
        surrogate: None if the surrogate model is disabled.
        offspring_count: The offspring count λ without an accurate surrogate. It is a float, since
            noise increases it gradually.
        evaluation_factor: The fraction of the offspring to evaluate is this factor times one
            minus the surrogate's rank correlation.
        offspring: The current iteration's offspring, most promising first.
        requested_count: How many of `offspring` are to be evaluated.
        evaluated_count: How many of those have been told.
        best_fitness: The best fitness of this run.
        iteration_count: The number of updates of `gaussian`.
        stall_count: The number of consecutive iterations that did not improve `best_fitness`.
    """

    gaussian: Gaussian
    parents: Genes
    surrogate: Surrogate | None
    offspring_count: Float[Array, ""]
    evaluation_factor: Float[Array, ""]
    offspring: Offspring
    requested_count: Int[Array, ""]
    evaluated_count: Int[Array, ""]
    best_fitness: Fitness
    iteration_count: Int[Array, ""]
    stall_count: Int[Array, ""]


def create_wide_gaussian(
    config: LEMConfig, mean: Float[Array, " dim"], scale: Float[Array, ""] | int = 1
) -> Gaussian:
    """Returns an axis-aligned distribution with standard deviations of `scale * range / 5`."""
    width = config.embedding.width
    factors = scale * width / 5, 5 / (scale * width)
    return Gaussian.create(mean, *(map(jnp.diag, factors) if config.is_dense else factors))


def start(
    config: LEMConfig,
    gaussian: Gaussian,
    restart_count: Int[Array, ""] | int,
    parents: Genes,
    template: Offspring,
) -> CMAPhaseState:
    """Starts a run. Each restart doubles λ, and evaluates a larger fraction of the offspring.

    `template` only supplies the shapes of the offspring arrays.
    """
    zero = jnp.int32(0)
    offspring_count = config.initial_offspring_count * 2.0 ** jnp.minimum(restart_count, 8)
    return CMAPhaseState(
        gaussian=gaussian,
        parents=parents,
        surrogate=Surrogate.create(config, gaussian, parents) if config.has_surrogate else None,
        offspring_count=jnp.maximum(offspring_count, config.worker_count).astype(float),
        evaluation_factor=jnp.asarray(1.1 * (1 + restart_count), float),
        offspring=template,
        requested_count=zero,
        evaluated_count=zero,
        best_fitness=Fitness.create_worst((), template.fitness.violation is not None),
        iteration_count=zero,
        stall_count=zero,
    )


def sample_offspring(
    config: LEMConfig, state: CMAPhaseState, rng: Random, count: int
) -> tuple[Genes, Float[Array, "count dim"]]:
    """Returns genes and coordinates. Unordered genes come from crossover and mutation."""
    normal_rng, parent_rng, crossover_rng, mutation_rng = rng.split(4)
    embedding, space = config.embedding, config.embedding.space
    coordinates = state.gaussian.unwhiten(normal_rng.normal(count, embedding.size))
    parent_count = jnp.minimum(state.offspring_count / 2, count_rows(state.parents))
    # Squaring a uniform number favors the better parents.
    first_parents, second_parents = (
        tree_take(state.parents, (uniform**2 * parent_count).astype(jnp.int32))
        for uniform in parent_rng.uniform(2, count)
    )
    all_rows = jnp.ones(count, bool)
    rate = _UNORDERED_MUTATION_COUNT / max(space.size - embedding.size, 1)
    mutation = Mutation(rate, None, one_gene=False, gaussian=True)
    genes = space.cross(crossover_rng, first_parents, second_parents, all_rows)
    genes = space.mutate(mutation_rng, genes, mutation, all_rows)
    return embedding.write_genes(coordinates, genes), coordinates


def prepare_offspring(config: LEMConfig, state: CMAPhaseState, rng: Random) -> CMAPhaseState:
    """Samples the next iteration's offspring, unless the current ones are partly evaluated."""

    def start_iteration() -> CMAPhaseState:
        genes, coordinates = sample_offspring(config, state, rng, config.max_offspring_count)
        requested_count = count = _count_offspring(config, state)
        if (surrogate := state.surrogate) is not None:
            genes, coordinates = _inject_optimum(config, state, surrogate, genes, coordinates)
            order = surrogate.predict_order(config, genes, count)
            genes, coordinates = tree_take((genes, coordinates), order)
            if not config.is_noisy:
                fraction = state.evaluation_factor * (1 - surrogate.correlation)
                requested_count = jnp.clip(jnp.ceil(fraction * count).astype(jnp.int32), 1, count)
        requested_count = config.round_up_to_workers(requested_count)
        return replace(
            state,
            offspring=Offspring(genes, coordinates, state.offspring.fitness),
            requested_count=jnp.minimum(requested_count, config.max_offspring_count),
        )

    return jax.lax.cond(state.evaluated_count == 0, start_iteration, lambda: state)


def tell(
    config: LEMConfig,
    state: CMAPhaseState,
    buffer: TrainingBuffer,
    batch: Offspring,
    count: Int[Array, ""],
    is_replaced: Bool[Array, " rows"],
    incumbent: Fitness,
) -> tuple[CMAPhaseState, Bool[Array, ""]]:
    """Records the first `count` rows of `batch`, and updates CMA-ES if no offspring is pending.

    In rows marked `is_replaced`, the caller evaluated another point, which replaces the sample.

    Returns:
        The new state, and whether the phase has ended.
    """
    rows = jnp.arange(config.max_offspring_count) - state.evaluated_count
    batch, is_replaced = tree_take((batch, is_replaced), jnp.clip(rows, 0, config.batch_size - 1))
    coordinates = tree_where(is_replaced, batch.coordinates, state.offspring.coordinates)
    batch = replace(batch, coordinates=coordinates)
    offspring = tree_where((rows >= 0) & (rows < count), batch, state.offspring)
    state = replace(state, offspring=offspring, evaluated_count=state.evaluated_count + count)

    def finish_iteration() -> tuple[CMAPhaseState, Bool[Array, ""]]:
        updated = _update_distribution(config, state, buffer)
        return updated, _should_restart(config, updated, buffer, incumbent)

    is_complete = state.evaluated_count >= state.requested_count
    return jax.lax.cond(is_complete, finish_iteration, lambda: (state, jnp.bool_(False)))


def _count_offspring(config: LEMConfig, state: CMAPhaseState) -> Int[Array, ""]:
    """Returns λ. An accurate surrogate doubles it, since it ranks offspring without evaluations."""
    count = state.offspring_count
    if state.surrogate is not None and not config.is_noisy:
        count *= jnp.where(state.surrogate.correlation > HIGH_CORRELATION, 2, 1)
    return jnp.minimum(count, config.max_offspring_count).astype(jnp.int32)


def _inject_optimum(
    config: LEMConfig,
    state: CMAPhaseState,
    surrogate: Surrogate,
    genes: Genes,
    coordinates: Float[Array, "rows dim"],
) -> tuple[Genes, Float[Array, "rows dim"]]:
    """Puts the surrogate's optimum in row 0, if the model is useful and has just been fitted."""
    size = config.max_offspring_count
    is_injected = (np.arange(size) == 0) & (surrogate.correlation > MIN_USEFUL_CORRELATION)
    is_injected &= surrogate.new_point_count == 0
    coordinates = tree_where(is_injected, tree_broadcast(surrogate.optimum, size), coordinates)
    genes = tree_where(is_injected, tree_broadcast(tree_index(state.parents, 0), size), genes)
    return config.embedding.write_genes(coordinates, genes), coordinates


def _update_distribution(
    config: LEMConfig, state: CMAPhaseState, buffer: TrainingBuffer
) -> CMAPhaseState:
    """Ranks all offspring, evaluated or not, and performs one CMA-ES iteration."""
    offspring, surrogate, correction = state.offspring, None, None
    rows = np.arange(config.max_offspring_count, dtype=np.int32)
    count = jnp.maximum(_count_offspring(config, state), state.requested_count)
    fitness = offspring.fitness.mask_rows(rows < state.requested_count)
    order = buffer.penalize_violations(fitness).argsort(state.requested_count)
    if state.surrogate is not None:
        surrogate, correction, predicted_order = _update_surrogate(config, state, buffer, count)
        order = _merge_orders(predicted_order, order, state.requested_count)
        is_denoising = config.is_noisy & (surrogate.correlation > _MIN_DENOISING_CORRELATION)
        order = jnp.where(is_denoising, predicted_order, order)
    ranks = jnp.zeros_like(rows).at[order].set(rows)
    gaussian = state.gaussian.update(
        config.embedding, offspring.coordinates, ranks, count, correction
    )

    offspring_count = state.offspring_count
    if config.is_noisy:
        # Where noise dominates the selection, more offspring average it out.
        is_noise_dominant = (
            jnp.mean(gaussian.step_size_path**2) < 1
            if surrogate is None
            else surrogate.correlation < MIN_USEFUL_CORRELATION
        )
        growth = jnp.where(is_noise_dominant, 1.1, 1)
        offspring_count = jnp.minimum(offspring_count * growth, config.max_offspring_count)
    iteration_best = tree_take(fitness, fitness.argmin())
    has_improved = iteration_best.is_better_than(state.best_fitness)
    return replace(
        state,
        gaussian=gaussian,
        parents=tree_take(offspring.genes, order[: config.batch_size]),
        surrogate=surrogate,
        offspring_count=offspring_count,
        evaluated_count=jnp.int32(0),
        best_fitness=tree_where(has_improved, iteration_best, state.best_fitness),
        iteration_count=state.iteration_count + 1,
        stall_count=jnp.where(has_improved, 0, state.stall_count + 1),
    )


def _update_surrogate(
    config: LEMConfig, state: CMAPhaseState, buffer: TrainingBuffer, count: Int[Array, ""]
) -> tuple[Surrogate, Float[Array, "dim dim"], Int[Array, " rows"]]:
    """Refits the surrogate if it is stale.

    Returns:
        The surrogate, the covariance correction, and the predicted order of the offspring.
    """
    assert state.surrogate is not None
    new_point_count = state.surrogate.new_point_count + state.requested_count
    surrogate = replace(state.surrogate, new_point_count=new_point_count)

    def refit() -> tuple:
        best_parent = tree_index(state.parents, slice(1))
        fitted, correction = surrogate.refit(config, buffer, state.gaussian, best_parent)
        return fitted, correction, fitted.predict_order(config, state.offspring.genes, count)

    # The offspring are already in the order that the current model predicts.
    rows = np.arange(config.max_offspring_count, dtype=np.int32)
    unchanged = surrogate, jnp.eye(config.embedding.size), rows
    return jax.lax.cond(surrogate.needs_refit(config, buffer), refit, lambda: unchanged)


def _merge_orders(
    predicted_order: Int[Array, " rows"],
    true_order: Int[Array, " rows"],
    evaluated_count: Int[Array, ""],
) -> Int[Array, " rows"]:
    """Reorders the evaluated offspring by their true fitness, within their predicted positions."""
    is_evaluated = predicted_order < evaluated_count
    true_ranks = jnp.maximum(jnp.cumsum(is_evaluated) - 1, 0)
    return jnp.where(is_evaluated, tree_take(true_order, true_ranks), predicted_order)


def _should_restart(
    config: LEMConfig, state: CMAPhaseState, buffer: TrainingBuffer, incumbent: Fitness
) -> Bool[Array, ""]:
    if config.is_noisy:  # a restart would discard the mean, which is the run's result
        return jnp.bool_(False)
    embedding, best, gaussian = config.embedding, state.best_fitness, state.gaussian
    _, recent, _ = buffer.get_latest(_TERMINATION_WINDOW)
    eps = jnp.finfo(recent.loss.dtype).eps
    loss_spread = jnp.sort(best.compute_gain(recent))[_TERMINATION_WINDOW // 3]

    is_real = embedding.is_free & (embedding.resolution == 0)
    is_below_precision = gaussian.standard_deviations <= 2 * eps * (jnp.abs(gaussian.mean) + 1e-3)
    has_collapsed = (is_below_precision | ~is_real).all() & is_real.any()
    is_flat = loss_spread <= 8 * eps * jnp.abs(jnp.nan_to_num(best.loss, posinf=0))
    # The remaining improvement is far smaller than the gap to an earlier run's result.
    is_futile = loss_spread < 1e-3 * incumbent.compute_gain(best)
    has_stalled = state.stall_count > 60 + 3 * embedding.size + state.iteration_count // 4
    has_ended = has_collapsed | is_flat | is_futile | has_stalled
    return has_ended & (state.iteration_count > 3) & (buffer.point_count >= _TERMINATION_WINDOW)
