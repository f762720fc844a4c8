"""The interface of algorithms: pure functions that work inside `jit`, `vmap` and `scan`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from lemjax.learners.rule_set import RuleLog
from lemjax.operators.fitness import Fitness
from lemjax.operators.screening import CandidateBuffer
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.utils.tree import pytree, tree_where

# A traced objective of this many scalar operations takes about as long as a small model's fit.
MIN_EXPENSIVE_OPERATIONS = 100_000


class OutputSizes(NamedTuple):
    """The number of columns of each field of `Outputs`.

    Attributes:
        constraints: That of `Outputs.constraints`. Default 0.
        residuals: That of `Outputs.residuals`. Default 0.
        a_priori_constraints: That of `Outputs.a_priori_constraints`. Default 0.
    """

    constraints: int = 0
    residuals: int = 0
    a_priori_constraints: int = 0


@pytree
class Outputs:
    """The vectors from which a batch's `Fitness` was computed, for algorithms that model them.

    A constraint is satisfied where it is ≤ 0. An equality `h` takes two columns, `h - tolerance`
    and `-h - tolerance`. A row of NaN is unknown, as for a failed evaluation or a value that came
    with `initial`. Single entries may also be infinite or NaN, if the user's functions are.

    Above 256 constraint columns of either kind, each column is the maximum of a group, and above
    2,048 residuals, the norm of a group. On the host, each field is padded to a multiple of 8
    columns: constraints with -1, and residuals with 0.

    Attributes:
        constraints: The constraints that the objective returned in an `Outcome`.
        residuals: The residuals of `least_squares`, whose squares sum to the loss.
        a_priori_constraints: The values of `constraints=` and `equalities=` at the points as they
            were proposed. If a point violated them, `Batch.genes` holds its repaired form.
    """

    constraints: Float[Any, "*rows constraints"]
    residuals: Float[Any, "*rows residuals"]
    a_priori_constraints: Float[Any, "*rows a_priori_constraints"]

    def select_proposed(self, asked: Genes, told: Genes) -> Genes:
        """Returns the points to which `a_priori_constraints` belongs.

        Args:
            asked: The genes that `ask` returned.
            told: The genes that `tell` received.

        Returns:
            `asked` in the rows that needed a repair. The caller may have replaced any other.
        """
        return tree_where((self.a_priori_constraints > 0).any(axis=1), asked, told)


@pytree
class Batch:
    """The points that an algorithm proposes in one round, padded to a fixed shape.

    Attributes:
        genes: `population_size` points.
        mask: The rows to evaluate. The others are padding, and do not count against the budget.
        gradient: The gradient of the first row's loss. The caller sets it before `tell` if the
            algorithm has `needs_gradient`. Otherwise it is None, the default.
        outputs: Each row's constraints and residuals. The caller sets it before `tell` if the
            algorithm has `needs_outputs` and the problem has any. Otherwise it is None, the
            default.
    """

    genes: Genes
    mask: Bool[Any, " population_size"]  # a JAX or a NumPy array
    gradient: Genes | None = None
    outputs: Outputs | None = None


class RunContext(NamedTuple):
    """The properties of a run to which `Algorithm.specialize` may adapt.

    Attributes:
        noisy: Whether the objective is noisy. Default False.
        worker_count: For an objective that is evaluated on the host, the number of parallel
            workers. A batch of a multiple of this size leaves none idle. None, the default, for a
            traced objective.
        min_initial_count: The number of leading rows of the initial population that the first
            batch must include, such as the points given as `initial`. Default 0.
        output_sizes: The sizes of `Batch.outputs`, which are all 0 by default. On the host, the
            first results reveal them, and the run then calls `specialize` and `init` again. That
            must not change `population_size`, `needs_outputs` or the names of the diagnostics.
        operation_count: A rough number of scalar operations in one evaluation of a traced
            objective. Default 0.
    """

    noisy: bool = False
    worker_count: int | None = None
    min_initial_count: int = 0
    output_sizes: OutputSizes = OutputSizes()
    operation_count: float = 0


class RoundRequirement(NamedTuple):
    """The results that complete a round of an asynchronous run.

    Attributes:
        exact_count: The number of leading rows of the batch that need their own results.
        current_count: The minimum number of results of points that were proposed in this round.
        is_model_based: Whether `ask` gains from each result, so that a further point should come
            from a copy of the state that has been told the round's results so far.
    """

    exact_count: Int[Any, ""]
    current_count: Int[Any, ""]
    is_model_based: Bool[Any, ""]


class State(Protocol):
    """What a run reads from an algorithm's state, which may have any other fields.

    A state is a pytree of arrays whose shapes do not depend on the length of the run.
    """

    @property
    def generation(self) -> Int[Array, ""]:
        """-1 after `init`, 0 after the initial population has been told, and so on."""

    @property
    def population(self) -> Genes:
        """The current points, sorted best first."""

    @property
    def fitness(self) -> Fitness:
        """The fitness of `population`."""


class Algorithm(ABC):
    """An optimiser with a pure ask/tell interface. It never calls the objective.

    A generation consists of one or more rounds of `ask` and `tell`.

    To write your own, subclass it, decorate the subclass with `@lj.pytree`, declare
    `population_size` with `lj.static()`, and define `init`, `ask` and `tell`, which JAX traces.
    The state is a pytree of fixed-shape arrays with at least these attributes: `generation`, which
    is -1 after `init`; `population`, sorted best first; and its `fitness`. A run projects every
    proposed point into the space. Wrap branches that are slow to compile in `lj.mark_phase`.

    Attributes:
        population_size: The number of rows of a batch and of the state's population.
        history_metrics: Class attribute: the keys of `get_diagnostics` that `result.history.info`
            records in each generation. By default, none.
        has_estimate: Class attribute: whether a noisy run takes its result from `estimate_optimum`.
            Default False.
        has_prefix_mask: Class attribute: whether `Batch.mask` always marks a prefix of the rows,
            and often a short one, so that a run should skip the padding. Default False.

    Example:
        ```python
        @lj.pytree
        class SearchState:
            generation: jax.Array
            population: tuple
            fitness: lj.Fitness


        @lj.pytree
        class RandomSearch(lj.Algorithm):
            population_size: int = lj.static(default=20)

            def init(self, space, population, constrained=False):
                fitness = lj.Fitness.create_worst(self.population_size, constrained)
                return SearchState(jnp.int32(-1), population, fitness)

            def ask(self, space, state, key):
                samples = space.sample(key, self.population_size)
                genes = jax.lax.cond(
                    state.generation < 0, lambda: state.population, lambda: samples
                )
                return lj.Batch(genes, jnp.ones(self.population_size, bool)), state

            def tell(self, space, state, batch, fitness):
                order = fitness.argsort()
                genes, fitness = jax.tree.map(lambda a: a[order], (batch.genes, fitness))
                return SearchState(state.generation + 1, genes, fitness)


        result = lj.minimize(jnp.sum, lj.Real(0, 1, shape=2), algorithm=RandomSearch(), budget=200)
        ```
    """

    population_size: int
    history_metrics: ClassVar[tuple[str, ...]] = ()
    has_estimate: ClassVar[bool] = False
    has_prefix_mask: ClassVar[bool] = False

    def specialize(self, space: Space, context: RunContext) -> "Algorithm":
        """Resolves the settings that depend on the problem.

        A run calls it before `init`, and on the host again when `context.output_sizes` changes.

        Args:
            space: The search space.
            context: Whether the objective is noisy, the worker count and the output sizes.

        Returns:
            The algorithm whose `init`, `ask` and `tell` the run calls; `self` by default.
        """
        return self

    @property
    def needs_gradient(self) -> bool:
        """Whether `tell` requires `Batch.gradient`. Default False."""
        return False

    @property
    def has_short_batches(self) -> bool:
        """Whether some masks end early, so that an expensive objective should skip the rest."""
        return False

    @property
    def needs_outputs(self) -> bool:
        """Whether `tell` reads `Batch.outputs`, and a run repairs its proposals. Default False.

        A run on the host then evaluates the masked rows of the initial state's `population` first.
        It passes `constrained=False` to `init` until a result has a constraint or a violation.
        """
        return False

    @abstractmethod
    def init(self, space: Space, population: Genes, constrained: bool = False) -> PyTree:
        """Creates the initial state.

        Args:
            space: The search space.
            population: The `population_size` initial points, which have not been evaluated.
            constrained: Whether the fitness passed to `tell` will have a `violation`.

        Returns:
            A state from which `ask` proposes `population`.
        """

    @abstractmethod
    def ask(self, space: Space, state: PyTree, key: PRNGKeyArray) -> tuple[Batch, PyTree]:
        """Proposes points to evaluate.

        A run may discard the result and call it again with the same state and another key.

        Args:
            space: The search space.
            state: The state from `init` or `tell`.
            key: A JAX random key.

        Returns:
            The batch, and the state to pass to `tell`.
        """

    @abstractmethod
    def tell(self, space: Space, state: PyTree, batch: Batch, fitness: Fitness) -> PyTree:
        """Updates the state with an evaluated batch.

        Args:
            space: The search space.
            state: The state that `ask` returned.
            batch: The evaluated points. A row may hold another point than `ask` proposed.
            fitness: The fitness of each row. Entries outside `batch.mask` must be ignored.

        Returns:
            The state to pass to the next `ask`.
        """

    def ask_with_pending(
        self, space: Space, state: PyTree, key: PRNGKeyArray, pending: Batch
    ) -> tuple[Batch, PyTree]:
        """Like `ask`, which it calls by default. A run on the host calls this method.

        Args:
            space: The search space.
            state: The state from `init` or `tell`.
            key: A JAX random key.
            pending: Its mask marks points that are being evaluated asynchronously.

        Returns:
            The batch, and the state to pass to `tell`.
        """
        return self.ask(space, state, key)

    def mark_initial_rows(
        self, space: Space, state: PyTree, key: PRNGKeyArray
    ) -> Bool[Array, " population_size"]:
        """Returns the mask of the first `ask`, which it calls by default.

        With `needs_outputs`, a run on the host evaluates these rows while the rest compiles. An
        override spares it the wait for the trace of `ask`.

        Args:
            space: The search space.
            state: The state from `init`.
            key: A JAX random key.

        Returns:
            The rows of `state.population` to evaluate.
        """
        return self.ask(space, state, key)[0].mask

    def get_round_requirement(self, state: PyTree, batch: Batch) -> RoundRequirement | None:
        """States which results `tell` needs in an asynchronous run.

        Args:
            state: The state that `ask` returned.
            batch: The batch that it returned.

        Returns:
            None, the default, if any results may fill the rows of `batch.mask`. Otherwise `tell`
            must accept a mask that is a prefix of any length.
        """
        return None

    def get_diagnostics(self, state: PyTree) -> dict[str, Shaped[Array, ""]]:
        """Reports metrics of the search.

        Args:
            state: The current state.

        Returns:
            The scalars for `result.info`, by name; none by default.
        """
        return {}

    def estimate_optimum(self, space: Space, state: PyTree) -> tuple[Genes, Bool[Array, ""]]:
        """Estimates the optimum of a noisy objective, whose best sample is biased by its noise.

        Define it if `has_estimate` is True.

        Args:
            space: The search space.
            state: The current state.

        Returns:
            The genes of one point, and whether this estimate is reliable.
        """
        raise NotImplementedError(
            f"{type(self).__name__} sets has_estimate, so it must define `estimate_optimum`."
        )

    def learned(self, state: PyTree) -> RuleLog | None:
        """Returns the learned rules for `result.rules`.

        Args:
            state: The final states of the trials, stacked on a first axis.

        Returns:
            A log with the same first axis, or None, the default, if there are no rules.
        """
        return None


class ScreeningAlgorithm(Algorithm):
    """An algorithm whose `ask` may breed candidates until a learner has accepted enough of them.

    A compiled run calls `ask_with_buffer` with a buffer instead, so that a round has no inner loop.
    """

    def has_filter(self, space: Space) -> bool:
        """Returns whether a learner screens the children in `space`."""
        return False

    @abstractmethod
    def ask_with_buffer(
        self, space: Space, state: PyTree, key: PRNGKeyArray, buffer: CandidateBuffer | None
    ) -> tuple[Batch, PyTree, CandidateBuffer | None]:
        """Like `ask`, but lets the caller run the loop of `screen_candidates`.

        Args:
            space: The search space.
            state: The state from `init` or `tell`.
            key: A JAX random key.
            buffer: The children accepted so far, or None to fill the batch in this call.

        Returns:
            The batch, the state, and the updated buffer, which is None without a filter. The batch
            and the state are valid only if that buffer is None or full. Otherwise, call it again
            with that buffer and the same `state` and `key`.
        """

    def ask(self, space: Space, state: PyTree, key: PRNGKeyArray) -> tuple[Batch, PyTree]:
        """Returns the next batch, already screened, and the state to pass to `tell`."""
        return self.ask_with_buffer(space, state, key, None)[:2]


class ParetoAlgorithm(Algorithm):
    """An algorithm for several objectives, as `lj.pareto` requires.

    Subclass it as you would `lj.Algorithm`. `init` also takes the number of objectives, and `tell`
    reads their losses from `fitness.objectives`. The run maintains the archive of non-dominated
    points that it returns.

    Attributes:
        archive: The capacity of that archive, which a run raises to at least twice
            `population_size`. Default 1,000.
    """

    archive: int = 1000

    @abstractmethod
    def init(
        self, space: Space, population: Genes, constrained: bool = False, objectives: int = 2
    ) -> PyTree:
        """Creates the initial state.

        Args:
            space: The search space.
            population: The `population_size` initial points, which have not been evaluated.
            constrained: Whether the fitness passed to `tell` will have a `violation`.
            objectives: The number of objectives.

        Returns:
            A state from which `ask` proposes `population`.
        """
