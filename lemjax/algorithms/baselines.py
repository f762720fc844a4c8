"""Two conventional evolutionary algorithms, against which LEM3's speed-up is measured.

References:
    R. S. Michalski, J. Wojtusiak and K. A. Kaufman. Intelligent optimization via Learnable
    Evolution Model. Its Table 1 makes such a comparison.
"""

from typing import cast

import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from lemjax.algorithms.base import Algorithm, Batch
from lemjax.operators.fitness import Fitness
from lemjax.operators.selection import select_by_tournament, select_survivors
from lemjax.spaces.layout import Genes
from lemjax.spaces.mutation import Mutation
from lemjax.spaces.ordered import OrderedBlock
from lemjax.spaces.space import Space
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, static, tree_index, tree_take, tree_where
from lemjax.utils.validation import InputError, check_count, check_integer, set_frozen_fields


@pytree
class EAState:
    """The state of `GoodEA` and `ClassicEA`, with the fields that every `State` has."""

    generation: Int[Array, ""]
    population: Genes
    fitness: Fitness


@pytree
class GoodEA(Algorithm):
    """A (μ + λ) algorithm with tournament selection, uniform crossover and Gaussian mutation.

    Each gene mutates with probability 1 / (number of genes), with a standard deviation of a tenth
    of its range.

    Attributes:
        population_size: The number of survivors, from 2 to 1,000,000. A generation has one child
            fewer. Default 49.
        tournament_size: The number of points, drawn with replacement, that compete to be each
            parent. Default 2.
    """

    population_size: int = static(default=49)
    tournament_size: int = 2

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            population_size=check_integer("population_size", self.population_size, 2, 1_000_000),
            tournament_size=check_count("tournament_size", self.tournament_size),
        )

    def init(self, space: Space, population: Genes, constrained: bool = False) -> EAState:
        """Returns the state from which `ask` proposes `population`."""
        fitness = Fitness.create_worst(self.population_size, constrained)
        return EAState(jnp.int32(-1), population, fitness)

    def ask(self, space: Space, state: EAState, key: PRNGKeyArray) -> tuple[Batch, EAState]:
        """Proposes the initial population, and after that `population_size` - 1 children."""
        size, is_initial = self.population_size, state.generation < 0
        *parent_rngs, crossover_rng, mutation_rng = Random.of(key).split(4)
        first, second = (
            tree_take(state.population, select_by_tournament(rng, size, self.tournament_size, size))
            for rng in parent_rngs
        )
        children = self._create_children(space, first, second, crossover_rng, mutation_rng)
        genes = tree_where(is_initial, state.population, children)
        return Batch(genes, is_initial | (jnp.arange(size) < size - 1)), state

    def tell(self, space: Space, state: EAState, batch: Batch, fitness: Fitness) -> EAState:
        """Selects the survivors among the evaluated children and the competing parents."""
        parents = tree_index((state.population, state.fitness), slice(self._competing_parent_count))
        ranked = select_survivors((batch.genes, fitness), parents, batch.mask)
        return EAState(state.generation + 1, *tree_index(ranked, slice(self.population_size)))

    @property
    def _competing_parent_count(self) -> int:
        """How many of the best parents compete with the children for survival."""
        return self.population_size

    def _create_children(
        self, space: Space, first: Genes, second: Genes, crossover_rng: Random, mutation_rng: Random
    ) -> Genes:
        all_rows = jnp.ones(self.population_size, bool)
        mutation = Mutation(1 / space.size, 0.1, one_gene=False, gaussian=True, relative=True)
        children = space.cross(crossover_rng, first, second, all_rows)
        return space.mutate(mutation_rng, children, mutation, all_rows)


@pytree
class ClassicEA(GoodEA):
    """A generational algorithm with tournament selection, one-point crossover and one elite.

    Mutation resamples one gene of each child uniformly. The space must be a single `lj.Real`.

    Attributes:
        population_size: The elite and the children of a generation, from 2 to 1,000,000.
            Default 49.
        tournament_size: The number of points, drawn with replacement, that compete to be each
            parent. Default 2.
    """

    def init(self, space: Space, population: Genes, constrained: bool = False) -> EAState:
        """As `GoodEA.init`, for a space whose variables are numeric and of one kind."""
        if len(space.blocks) > 1 or not isinstance(space.blocks[0], OrderedBlock):
            raise InputError("ClassicEA needs a space of lj.Real variables; use GoodEA or lj.GA.")
        return super().init(space, population, constrained)

    @property
    def _competing_parent_count(self) -> int:
        return 1

    def _create_children(
        self, space: Space, first: Genes, second: Genes, crossover_rng: Random, mutation_rng: Random
    ) -> Genes:
        block = cast(OrderedBlock, space.blocks[0])
        (genes,) = space.cross_at_one_point(crossover_rng, first, second)
        gene_rng, value_rng = mutation_rng.split(2)
        is_mutated = gene_rng.randint(space.size, len(genes), 1) == jnp.arange(space.size)
        resampled = block.reset_uniformly(genes, value_rng.uniform(len(genes), 1))
        return (jnp.where(is_mutated, resampled, genes),)
