"""NSGA-II: survival by non-dominated sorting and crowding distance.

References:
    K. Deb, A. Pratap, S. Agarwal and T. Meyarivan (2002). A fast and elitist multiobjective
    genetic algorithm: NSGA-II. IEEE Transactions on Evolutionary Computation 6(2), 182-197.
"""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from lemjax.algorithms.base import Batch, ParetoAlgorithm, ScreeningAlgorithm
from lemjax.operators.crossover import recombine_parents
from lemjax.operators.deduplication import mark_unique
from lemjax.operators.dominance import sort_by_dominance
from lemjax.operators.fitness import Fitness
from lemjax.operators.screening import CandidateBuffer
from lemjax.operators.selection import select_by_tournament, select_survivors
from lemjax.spaces.layout import Genes
from lemjax.spaces.mutation import Mutation, to_log_uniform
from lemjax.spaces.space import Space
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, static, tree_index, tree_take, tree_where
from lemjax.utils.validation import check_count, check_float, check_integer, set_frozen_fields
from lemjax.utils.xla import prevent_fusion

_MIN_MUTATION_STEP, _MAX_MUTATION_STEP = 0.005, 0.3  # as fractions of a variable's range


@pytree
class NSGA2State:
    """The state of `NSGA2` and `LEMMO`.

    Attributes:
        generation: -1 after `init`, and 0 after the initial population has been told.
        population: The current points, sorted best first.
        fitness: The fitness of `population`.
        learner_state: LEMMO's models. None, the default, for `NSGA2`.
    """

    generation: Int[Array, ""]
    population: Genes
    fitness: Fitness
    learner_state: PyTree = None


@pytree
class NSGA2(ParetoAlgorithm, ScreeningAlgorithm):
    """NSGA-II: the best parents and children survive, by front and then by crowding distance.

    Children come from uniform crossover, with simulated binary crossover on a tenth of the ordered
    genes and some differential steps, followed by Gaussian mutation. A duplicate of a parent or of
    another child is not evaluated. Real genes stay inside a bound by 5e-7 of its magnitude.

    To change selection or variation, subclass it, decorate the subclass with `@lj.pytree`, and
    override `breed`.

    Attributes:
        population_size: The number of survivors, and the maximum number of children in a
            generation, from 2 to 100,000. The time per generation is quadratic in it. Default 100.
        tournament_size: The number of points, drawn with replacement, that compete to be each
            parent. Default 4.
        crossover_share: The probability that a child comes from crossover before it is mutated.
            Default 0.95.
        archive: The maximum number of points in the returned front, from 10 to 20,000. A run
            raises it to at least twice `population_size`. Default 1,000.

    Example:
        ```python
        def objectives(x):
            return jnp.sum(x**2), jnp.sum((x - 1) ** 2)


        space, algorithm = lj.Real(0, 1, shape=2), lj.NSGA2(population_size=20, archive=60)
        front = lj.pareto(objectives, space, ["min", "min"], algorithm=algorithm, budget=500)
        ```
    """

    population_size: int = static(default=100)
    _: KW_ONLY
    tournament_size: int = 4
    crossover_share: float = 0.95
    archive: int = static(default=1000)

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            population_size=check_integer("population_size", self.population_size, 2, 100_000),
            tournament_size=check_count("tournament_size", self.tournament_size),
            crossover_share=check_float("crossover_share", self.crossover_share, 0, 1),
            archive=check_integer("archive", self.archive, 10, 20_000),
        )

    def init(
        self, space: Space, population: Genes, constrained: bool = False, objectives: int = 2
    ) -> NSGA2State:
        """Returns the state from which `ask` proposes `population`."""
        import chex

        chex.assert_tree_shape_prefix(population, (self.population_size,))
        fitness = Fitness.create_worst(self.population_size, constrained, objectives)
        return NSGA2State(jnp.int32(-1), population, fitness)

    def ask_with_buffer(
        self, space: Space, state: NSGA2State, key: PRNGKeyArray, buffer: CandidateBuffer | None
    ) -> tuple[Batch, NSGA2State, CandidateBuffer | None]:
        """Proposes the initial population, and after that the children that are not duplicates."""
        children, state, buffer = self._create_children(space, state, Random.of(key), buffer)
        # Rounding at a bound can create false trade-offs. In float32 cos(π/2) is negative, so a
        # point there that is worse in one objective becomes better in another.
        children = space.move_off_bounds(children)
        is_initial = state.generation < 0
        is_unique = mark_unique(children, state.population)
        genes = tree_where(is_initial, state.population, children)
        return Batch(genes, is_initial | is_unique), state, buffer

    def tell(self, space: Space, state: NSGA2State, batch: Batch, fitness: Fitness) -> NSGA2State:
        """Selects the survivors among the evaluated children and the parents."""
        return self._select_survivors(state, batch, fitness)[0]

    def breed(self, space: Space, parents: Genes, random: Random, count: int) -> Genes:
        """Creates candidate children by selection, crossover and mutation. It may be overridden.

        Args:
            space: The search space.
            parents: The population, sorted best first.
            random: The random stream. `random.key()` gives a JAX key.
            count: The number of children, which may differ from `population_size`.

        Returns:
            The genes of `count` children.
        """
        *parent_rngs, row_rng, crossover_rng, mutation_rng = random.split(6)
        # The third parent, which only differential steps use, is drawn uniformly.
        tournament_sizes = self.tournament_size, self.tournament_size, 1
        selected = [
            tree_take(parents, select_by_tournament(rng, self.population_size, size, count))
            for rng, size in zip(parent_rngs, tournament_sizes, strict=True)
        ]
        crossover_draw, step_draw = row_rng.draw_uniform_vectors(2, count)
        is_crossed = crossover_draw < self.crossover_share
        children = recombine_parents(space, crossover_rng, selected, is_crossed)
        step = to_log_uniform(step_draw[:, None], _MIN_MUTATION_STEP, _MAX_MUTATION_STEP)
        mutation = Mutation(1 / space.size, step, one_gene=False, gaussian=True, relative=True)
        return prevent_fusion(space.mutate(mutation_rng, children, mutation, jnp.ones(count, bool)))

    def _create_children(
        self, space: Space, state: NSGA2State, rng: Random, buffer: CandidateBuffer | None
    ) -> tuple[Genes, NSGA2State, CandidateBuffer | None]:
        """Returns `population_size` children. LEMMO overrides it to repair and screen them."""
        return self.breed(space, state.population, rng, self.population_size), state, None

    def _select_survivors(
        self, state: NSGA2State, batch: Batch, fitness: Fitness
    ) -> tuple[NSGA2State, Genes]:
        """Returns the next generation's state, and all children and parents, best first."""
        parents = state.population, state.fitness
        ranked = select_survivors((batch.genes, fitness), parents, batch.mask, sort_by_dominance)
        population, fitness = tree_index(ranked, slice(self.population_size))
        return NSGA2State(state.generation + 1, population, fitness, state.learner_state), ranked[0]
