"""LEMMO's surrogate phase, in which Gaussian processes select the few children to evaluate."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from lemjax.algorithms.base import Batch, OutputSizes, RunContext
from lemjax.learners.acquisition import Acquisition
from lemjax.learners.gaussian_process import GeneMetric, Hyperparameters, fit_process
from lemjax.operators.deduplication import mark_unique
from lemjax.operators.dominance import mark_nondominated, split_losses
from lemjax.operators.fitness import Fitness
from lemjax.spaces.layout import Genes
from lemjax.spaces.mutation import to_log_uniform
from lemjax.spaces.space import Space
from lemjax.utils.arithmetic import round_up_to_multiple
from lemjax.utils.random import Random
from lemjax.utils.tree import (
    count_rows,
    pytree,
    static,
    tree_concatenate,
    tree_index,
    tree_take,
    tree_where,
)

MAX_GENES = 100

_TRAINING_SIZE = 112
_ELITE_COUNT = 56  # the best points, which stay in the training set. The rest are the latest.
_MAX_CONSTRAINT_KERNELS = 2
_CANDIDATE_COUNT = 48
_ASCENT_STEP_COUNT = 8
# Each batch draws a limit on its steps from this range, as fractions of a variable's range.
_MIN_STEP_LIMIT, _MAX_STEP_LIMIT = 0.04, 0.3
_EXPLORATION = 0.3
_UNIT_DEVIATION = 0.3  # of the logarithm of an objective's random weight

_MIN_INITIAL_COUNT, _MAX_INITIAL_COUNT = 8, 20
# Batches grow with the evaluations so far, which bounds the number of fits.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _BATCH_DIVISOR = 4, 24, 12


@pytree
class SurrogateSettings:
    """The fields of `RunContext` that the phase uses."""

    worker_count: Int[ArrayLike, ""] = 1
    min_initial_count: Int[ArrayLike, ""] = 0
    output_sizes: OutputSizes = static(default=OutputSizes())

    @staticmethod
    def of(context: RunContext) -> "SurrogateSettings":
        counts = np.int32(context.worker_count or 1), np.int32(context.min_initial_count)
        return SurrogateSettings(*counts, context.output_sizes)

    def count_batch_rows(self, space: Space, previous_count: Int[Array, ""]) -> Int[Array, ""]:
        """Returns a multiple of `worker_count`. A negative `previous_count` means no batch yet."""
        initial_count = min(max(space.size + 2, _MIN_INITIAL_COUNT), _MAX_INITIAL_COUNT)
        count = jnp.where(
            previous_count < 0,
            jnp.maximum(initial_count, self.min_initial_count),
            jnp.clip(previous_count // _BATCH_DIVISOR, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE),
        )
        return round_up_to_multiple(count, self.worker_count).astype(jnp.int32)


@pytree
class Examples:
    """Rows of evaluated points.

    Attributes:
        genes: The points as evaluated.
        fitness: Their fitness.
        constraints: The constraints that the objective returned, or NaN where they are unknown.
        proposed_genes: The points before any repair, or None without a priori constraints.
        a_priori_constraints: Their values at `proposed_genes`.
    """

    genes: Genes
    fitness: Fitness
    constraints: Float[Array, "rows constraints"]
    proposed_genes: Genes | None
    a_priori_constraints: Float[Array, "rows a_priori_constraints"]


@pytree
class Surrogate:
    """The state of the phase. The models are fitted in each `ask`, and are not stored.

    Attributes:
        examples: The training set, newest first.
        example_count: The number of its rows that are not padding.
        hyperparameters: Those of the model of the objectives and constraints, and then those of
            the model of the a priori constraints, if there are any.
        proposed_genes: The last batch, or None without a priori constraints.
        row_count: The number of points requested in the current generation.
    """

    examples: Examples
    example_count: Int[Array, ""]
    hyperparameters: tuple[Hyperparameters, ...]
    proposed_genes: Genes | None
    row_count: Int[Array, ""]

    @staticmethod
    def create(
        settings: SurrogateSettings, space: Space, population: Genes, fitness: Fitness
    ) -> "Surrogate":
        """Returns a state without examples. `population` and `fitness` only supply shapes."""
        constraint_count, _, a_priori_count = settings.output_sizes
        component_count = GeneMetric(space).component_count
        objective_count = len(split_losses(fitness))
        shapes = [(objective_count + constraint_count, objective_count + _MAX_CONSTRAINT_KERNELS)]
        shapes += [(a_priori_count, 1)] * bool(a_priori_count)
        genes, fitness = tree_take((population, fitness), np.zeros(_TRAINING_SIZE, np.int32))
        examples = Examples(
            genes,
            fitness,
            jnp.zeros((_TRAINING_SIZE, constraint_count)),
            genes if a_priori_count else None,
            jnp.zeros((_TRAINING_SIZE, a_priori_count)),
        )
        return Surrogate(
            examples=examples,
            example_count=jnp.int32(0),
            hyperparameters=tuple(Hyperparameters.create(component_count, *s) for s in shapes),
            proposed_genes=population if a_priori_count else None,
            row_count=jnp.int32(0),
        )

    def record_proposals(self, genes: Genes) -> "Surrogate":
        return self if self.proposed_genes is None else replace(self, proposed_genes=genes)

    def add_examples(self, batch: Batch, fitness: Fitness, population: Genes) -> "Surrogate":
        """Adds a batch, in place of the oldest examples that are not the best of `population`."""

        def get_columns(name: str) -> Float[Array, "rows columns"]:
            count = getattr(self.examples, name).shape[1]
            if batch.outputs is None or not count:
                return jnp.full((len(batch.mask), count), jnp.nan, float)
            return jnp.asarray(getattr(batch.outputs, name), float)

        constraints, a_priori = get_columns("constraints"), get_columns("a_priori_constraints")
        proposed = self.proposed_genes
        if proposed is not None and batch.outputs is not None:
            proposed = batch.outputs.select_proposed(proposed, batch.genes)
        new = Examples(batch.genes, fitness, constraints, proposed, a_priori)
        examples = tree_concatenate(new, self.examples)
        is_valid = jnp.append(batch.mask, np.arange(_TRAINING_SIZE) < self.example_count)
        elite = tree_index(population, slice(_ELITE_COUNT))
        is_elite = is_valid & ~mark_unique(examples.genes, elite)
        is_recent = jnp.cumsum(is_valid & ~is_elite) <= _TRAINING_SIZE - is_elite.sum()
        is_kept = is_valid & (is_elite | is_recent)
        (indices,) = jnp.nonzero(is_kept, size=_TRAINING_SIZE)
        count = jnp.minimum(is_kept.sum(dtype=jnp.int32), _TRAINING_SIZE)
        return replace(self, examples=tree_take(examples, indices), example_count=count)

    @jax.default_matmul_precision("highest")  # otherwise a GPU rounds to TF32
    def screen_children(
        self,
        space: Space,
        rng: Random,
        children: Genes,
        population_fitness: Fitness,
        count: Int[Array, ""],
        may_move: bool,
    ) -> tuple[Genes, "Surrogate"]:
        """Fits the models, and puts the `count` most promising points in the first rows.

        With `may_move`, each child first ascends the gradient of its expected improvement.
        """
        limit_rng, step_rng, unit_rng = rng.split(3)
        metric, examples = GeneMetric(space), self.examples
        is_evaluated = self.example_count > np.arange(_TRAINING_SIZE)
        assert examples.fitness.objectives is not None
        objective_count = len(split_losses(examples.fitness))
        values = jnp.column_stack([examples.fitness.objectives, examples.constraints])
        training_sets: list[tuple] = [
            (examples.genes, values, objective_count),
            (examples.proposed_genes, examples.a_priori_constraints, 0),
        ]
        fits = [
            fit_process(
                metric, start, genes, jnp.where(is_evaluated[:, None], outputs, jnp.nan), columns
            )
            for start, (genes, outputs, columns) in zip(
                self.hyperparameters, training_sets, strict=False
            )
        ]
        processes, hyperparameters = zip(*fits, strict=True)

        best = tree_index(population_fitness, slice(_TRAINING_SIZE))
        best = best.mask_rows(best.get_feasible_loss() < jnp.inf)
        assert best.objectives is not None
        units = _measure_front(best) + 0.1 * processes[0].scale[:objective_count]
        # Random weights let another key select other parts of the front.
        units *= jnp.exp(_UNIT_DEVIATION * unit_rng.normal(objective_count))
        # A violation counts as a failure, unless it is that of a modelled constraint.
        is_modelled = (examples.constraints > 0).any(axis=1) & (examples.fitness.loss < jnp.inf)
        is_successful = is_modelled | (examples.fitness.get_feasible_loss() < jnp.inf)
        acquisition = Acquisition(
            metric, processes, is_evaluated, is_successful, best.objectives, units, _EXPLORATION
        )
        rows = np.arange(count_rows(children))
        max_step = to_log_uniform(limit_rng.uniform(), _MIN_STEP_LIMIT, _MAX_STEP_LIMIT)
        selected = acquisition.select_points(
            tree_take(children, np.arange(_CANDIDATE_COUNT) % len(rows)),
            max_step * to_log_uniform(step_rng.uniform(_CANDIDATE_COUNT), 0.05, 1),
            max_step,
            _ASCENT_STEP_COUNT * may_move,
            count,
        )
        selected = tree_take(selected, rows % _CANDIDATE_COUNT)
        children = tree_where(rows < _CANDIDATE_COUNT, selected, children)
        return children, replace(self, hyperparameters=hyperparameters)


def _measure_front(fitness: Fitness) -> Float[Array, " objectives"]:
    """Returns the range of each objective over the non-dominated points, or 0 if none is finite."""
    is_member = mark_nondominated(split_losses(fitness)) & (fitness.loss < jnp.inf)
    assert fitness.objectives is not None
    high = fitness.objectives.max(axis=0, where=is_member[:, None], initial=-jnp.inf)
    return jnp.maximum(high - fitness.objectives.min(axis=0), 0)
