"""LEM on spaces of permutations, choices and small integers: a local search led by a model.

This module keeps the population and sizes the batches. The points come from `discrete_bit_search`
on short bit strings without constraints, and otherwise from `discrete_move_search`.
"""

import functools
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from lemjax.algorithms.base import Algorithm, Batch, OutputSizes
from lemjax.algorithms.lem.discrete_bit_search import MAX_BIT_COUNT, BitSearch, BitSearchState
from lemjax.algorithms.lem.discrete_move_search import MoveSearch, MoveSearchState
from lemjax.algorithms.lem.discrete_moves import Neighbourhood, NeighbourhoodShape, Proposal
from lemjax.operators.fitness import Fitness
from lemjax.operators.selection import select_survivors
from lemjax.spaces.layout import Genes
from lemjax.spaces.mutation import Mutation
from lemjax.spaces.space import Space
from lemjax.utils.arithmetic import round_up_to_multiple
from lemjax.utils.batching import update_if
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, static, tree_broadcast, tree_index, tree_where

_MAX_TRACED_ROWS, _MAX_HOST_ROWS = 8, 64  # ranked rows of a batch
# A batch gains a row for this many points per gene, since a round's cost is mostly fixed.
_POINTS_PER_GENE_AND_ROW = 50


@pytree
class DiscreteState:
    """The state of `DiscreteSearch`.

    Attributes:
        generation: 0 after the initial population, plus one for each `population_size` points.
        pending_count: The points told since `generation` advanced. An empty round counts as one.
        population: The best points so far, best first.
        fitness: The fitness of `population`.
        search: The state of the local search.
        point_counts: The number of points of each move type, and last of random ones.
        move_types: The names of those types.
    """

    generation: Int[Array, ""]
    pending_count: Int[Array, ""]
    population: Genes
    fitness: Fitness
    search: BitSearchState | MoveSearchState
    point_counts: Int[Array, " move_types+1"]
    move_types: tuple[str, ...] = static()

    def get_counters(self) -> dict[str, Int[Array, ""]]:
        """Returns the entries of `result.info`."""
        counters = dict(zip((*self.move_types, "random"), self.point_counts, strict=True))
        return counters | {"restarts": jnp.maximum(self.search.restart_count, 0)}


@pytree
class DiscreteSearch(Algorithm):
    """The result of `LEM.specialize` on a discrete space.

    Attributes:
        population_size: The number of points in a generation, and the maximum in a round.
        shape: The move types, and the number of values of a gene.
        has_model: `LEM.learns`.
        output_sizes: The number of constraints.
        is_on_host: Whether a batch holds a multiple of `worker_count` points, and its other rows
            hold alternatives.
        initial_count: How many rows of the initial population are evaluated.
        worker_count: The number of evaluations that run in parallel on the host.
    """

    population_size: int = static()
    shape: NeighbourhoodShape = static()
    has_model: bool = static()
    output_sizes: OutputSizes = static()
    is_on_host: bool = static()
    initial_count: Int[Array, ""]
    worker_count: Int[Array, ""]

    has_prefix_mask: ClassVar[bool] = True

    @property
    def history_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self.shape.move_types, "random")

    @property
    def needs_outputs(self) -> bool:
        # Otherwise a run on the host would declare every problem as constrained.
        return self.has_model or self.shape.is_bit_string

    def init(self, space: Space, population: Genes, constrained: bool = False) -> DiscreteState:
        method = self._create_method(space, constrained)
        return DiscreteState(
            generation=jnp.int32(-1),
            pending_count=jnp.int32(0),
            population=population,
            fitness=Fitness.create_worst(self.population_size, constrained),
            search=method.init(method.neighbourhood.encode(tree_index(population, 0))),
            point_counts=jnp.zeros(len(self.shape.move_types) + 1, jnp.int32),
            move_types=self.shape.move_types,
        )

    def ask(
        self, space: Space, state: DiscreteState, key: PRNGKeyArray
    ) -> tuple[Batch, DiscreteState]:
        method = self._create_method(space, state.fitness.violation is not None)
        rng, mutation_rng, tell_rng = Random.of(key).split(3)
        min_count = state.point_counts.sum(dtype=jnp.int32) // (
            _POINTS_PER_GENE_AND_ROW * space.size
        )
        round_count = functools.partial(self._round_count, state)
        search: Any = state.search
        if isinstance(method, BitSearch):
            proposal, search = method.ask(search, rng, min_count, round_count)
        else:
            incumbent = method.neighbourhood.encode(tree_index(state.population, 0))
            proposal, search = method.ask(search, incumbent, rng, tell_rng, min_count, round_count)
        genes = self._fill_rows(space, state, mutation_rng, proposal)
        mask = np.arange(self.population_size) < proposal.row_count
        return Batch(genes, mask), replace(state, search=search)

    def tell(
        self, space: Space, state: DiscreteState, batch: Batch, fitness: Fitness
    ) -> DiscreteState:
        method = self._create_method(space, state.fitness.violation is not None)
        fitness, count = fitness.mask_rows(batch.mask), batch.mask.sum(dtype=jnp.int32)
        search: Any = state.search
        if isinstance(method, BitSearch):
            search, point_counts = method.tell(search, batch, fitness)
        else:
            search, point_counts = method.tell(search, batch, fitness, tree_index(state.fitness, 0))

        worst, size = tree_index(state.fitness, -1), self.population_size
        population, population_fitness = update_if(
            (batch.mask & ~worst.is_better_than(fitness)).any(),
            lambda parents: tree_index(
                select_survivors((batch.genes, fitness), parents), slice(size)
            ),
            (state.population, state.fitness),
        )
        pending_count = jnp.where(state.generation < 0, size, state.pending_count + count.clip(1))
        return replace(
            state,
            generation=state.generation + (pending_count >= size),
            pending_count=pending_count % size,
            population=population,
            fitness=population_fitness,
            search=search,
            point_counts=state.point_counts + point_counts,
        )

    def get_diagnostics(self, state: DiscreteState) -> dict[str, Int[Array, ""]]:
        return state.get_counters()

    def _create_method(self, space: Space, constrained: bool) -> BitSearch | MoveSearch:
        size = self.population_size
        # On the host, the other rows are mutants, which differ from key to key.
        row_count = (
            min(size * 3 // 4, _MAX_HOST_ROWS) if self.is_on_host else min(size, _MAX_TRACED_ROWS)
        )
        shared = Neighbourhood(space, self.shape), row_count, self.is_on_host, self.has_model
        if self.shape.is_bit_string and space.size <= MAX_BIT_COUNT and not constrained:
            return BitSearch(*shared)
        return MoveSearch(*shared, self.output_sizes, constrained)

    def _fill_rows(
        self, space: Space, state: DiscreteState, rng: Random, proposal: Proposal
    ) -> Genes:
        """Returns the genes of a batch that starts with the new rows of `proposal`."""
        neighbourhood, size = Neighbourhood(space, self.shape), self.population_size
        padding = tree_broadcast(state.search.vector, size - len(proposal.vectors))
        genes = neighbourhood.decode(jnp.concatenate([proposal.vectors, padding]), state.population)
        if self.is_on_host:
            mutation = Mutation(1 / space.size, None, one_gene=True, gaussian=True)
            genes = space.mutate(rng, genes, mutation, jnp.arange(size) >= proposal.new_count)
        return tree_where(state.generation < 0, state.population, genes)

    def _round_count(self, state: DiscreteState, count: Int[Array, ""]) -> Int[Array, ""]:
        """Returns how many rows a batch evaluates, if the search requests `count`."""
        size, is_initial = self.population_size, state.generation < 0
        count = jnp.where(is_initial, self.initial_count, count)
        workers = self.worker_count
        max_count = jnp.where(is_initial | (workers > size), size, size - size % workers)
        return jnp.minimum(round_up_to_multiple(count, workers), max_count).astype(jnp.int32)
