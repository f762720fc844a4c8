"""LEM's public settings, and the choice of the algorithm that implements them on a space.

`portfolio` describes the phases, and each method's module cites its paper.
"""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Shaped

from lemjax.algorithms.base import (
    MIN_EXPENSIVE_OPERATIONS,
    Algorithm,
    Batch,
    OutputSizes,
    RunContext,
)
from lemjax.algorithms.lem.config import ACTIONS, DEFAULT_FIRST_COUNT
from lemjax.algorithms.lem.discrete import DiscreteSearch, DiscreteState
from lemjax.algorithms.lem.discrete_moves import MAX_GENE_COUNT, NeighbourhoodShape
from lemjax.algorithms.lem.portfolio import Portfolio
from lemjax.algorithms.lem.state import LEMState
from lemjax.algorithms.lem3.algorithm import LEM3
from lemjax.algorithms.lem3.state import LEM3State
from lemjax.learners.rule_set import RuleLog
from lemjax.local_search.hessian import MAX_DENSE_DIMENSION
from lemjax.operators.fitness import Fitness
from lemjax.spaces.embedding import count_embedded_genes, is_all_real
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.utils.tree import pytree, static
from lemjax.utils.validation import (
    InputError,
    check_bool,
    check_choices,
    check_integer,
    set_frozen_fields,
)

_MAX_REAL_DIMENSION = 20_000
_MAX_UNORDERED_GENES = 24
# `DiscreteSearch` runs if no ordered gene has more values. The limit depends on the alternative.
_MAX_VALUES_OVER_PORTFOLIO, _MAX_VALUES_OVER_LEM3 = 2, 16

type _State = LEMState | DiscreteState | LEM3State


@pytree
class LEM(Algorithm):
    """The default algorithm: a derivative-free portfolio that adapts to the objective.

    It tests the objective for separability, and then runs one action at a time:

    - "axes": Brent-STEP along each variable, if the objective is separable. Above 48 variables,
      it also includes implicit filtering.
    - "newton": a trust region on kernel models of the objective, of each constraint and of each
      residual. Then, or on a cheap objective, BFGS or L-BFGS with finite differences.
    - "sample": CMA-ES with restarts, whose offspring a kernel surrogate model ranks.

    With noise, only "sample" runs. With variables that are not real, it opens with Bayesian
    optimization if the objective is expensive, and the trust region runs only for constraints or
    residuals. These actions do not apply to a space with no ordered genes, more than 24 unordered
    ones, or more than 48 ordered ones (20,000 if all are real).

    A local search with a learned model of its moves runs instead on a deterministic objective of up
    to 10,000 genes, if all are permutations, categorical variables or integers. An integer may have
    two values, or 16 where the actions do not apply. `LEM3` runs on any remaining space.

    In the pure layer, `init`, `ask` and `tell` assume a deterministic objective. For a noisy one,
    call them on the result of `specialize`.

    Attributes:
        population_size: The maximum number of points in a generation, which is one round of
            evaluation. The local search's generations have this many points, in several rounds.
            The default is 49.
        first: How many points of the initial population are evaluated; 4 by default. It grows
            to cover a run's `initial` points. At the default, the trust region starts from those
            alone, apart from the separability test.
        actions: "sample", and optionally "newton" and "axes". The default is all three.
        learns: Whether models propose and rank points, so that fewer are evaluated. True by
            default; False takes less time on a cheap objective.
        expensive: Whether an evaluation is worth a millisecond of modelling, so that the trust
            region also runs without constraints or residuals. With None, the default, that holds
            for an objective on the host, and for a traced one of 100,000 operations or more.

    Raises:
        InputError: If a setting is out of range, or `actions` lacks "sample".
    """

    population_size: int = static(default=49)
    _: KW_ONLY
    first: int = DEFAULT_FIRST_COUNT
    actions: tuple[str, ...] = static(default=ACTIONS)
    learns: bool = static(default=True)
    expensive: bool | None = static(default=None)

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            population_size=check_integer("population_size", self.population_size, 2, 10_000),
            first=check_integer("first", self.first, 2, 10_000),
            actions=check_choices("actions", self.actions, ACTIONS),
            learns=check_bool("learns", self.learns),
        )
        if self.expensive is not None:
            set_frozen_fields(self, expensive=check_bool("expensive", self.expensive))
        if "sample" not in self.actions:
            raise InputError(
                f'actions is {self.actions!r}; include "sample", the only action that can run '
                "indefinitely."
            )

    def specialize(self, space: Space, context: RunContext) -> Algorithm:
        """Resolves the settings that depend on the problem. Called once per run.

        This is also the way to the noisy mode in the pure layer. That mode runs CMA-ES without
        restarts, and its `estimate_optimum` returns the search distribution's mean.

        Args:
            space: The search space.
            context: Whether the objective is noisy, and the worker count.

        Returns:
            The algorithm whose `init`, `ask` and `tell` to call: the portfolio, the discrete
            search or an `LEM3`. Only the portfolio has `estimate_optimum`.

        Example:
            ```python
            space = lj.Space(lj.Real(-5, 5, shape=3))
            algorithm = lj.LEM().specialize(space, lj.RunContext(noisy=True))
            assert algorithm.has_estimate
            ```
        """
        ordered_count = count_embedded_genes(space)
        max_ordered_count = _MAX_REAL_DIMENSION if is_all_real(space) else MAX_DENSE_DIMENSION
        unordered_count = space.size - ordered_count
        fits_portfolio = (
            0 < ordered_count <= max_ordered_count and unordered_count <= _MAX_UNORDERED_GENES
        )
        max_value_count = _MAX_VALUES_OVER_PORTFOLIO if fits_portfolio else _MAX_VALUES_OVER_LEM3
        shape = (
            None if context.noisy or space.size > MAX_GENE_COUNT else NeighbourhoodShape.of(space)
        )
        is_on_host = context.worker_count is not None
        worker_count = jnp.int32(context.worker_count or 1)
        if shape is not None and shape.max_ordered_value_count <= max_value_count:
            return DiscreteSearch(
                population_size=self.population_size,
                shape=shape,
                has_model=self.learns,
                output_sizes=context.output_sizes if self.learns else OutputSizes(),
                is_on_host=is_on_host,
                initial_count=jnp.maximum(self.first, context.min_initial_count).astype(jnp.int32),
                worker_count=worker_count,
            )
        if not fits_portfolio:
            return self._create_fallback()
        is_expensive = is_on_host or context.operation_count >= MIN_EXPENSIVE_OPERATIONS
        return Portfolio(
            population_size=self.population_size,
            actions=self.actions,
            has_surrogate=self.learns,
            is_noisy=context.noisy,
            is_expensive=is_expensive if self.expensive is None else self.expensive,
            output_sizes=context.output_sizes,
            pads_batches=is_on_host,
            first_count=jnp.int32(self.first),
            given_count=jnp.int32(context.min_initial_count),
            worker_count=worker_count,
        )

    def init(self, space: Space, population: Genes, constrained: bool = False) -> _State:
        """Creates the initial state for a deterministic objective. See `Algorithm.init`."""
        return self.specialize(space, RunContext()).init(space, population, constrained)

    def ask(self, space: Space, state: _State, key: PRNGKeyArray) -> tuple[Batch, _State]:
        """Proposes the next batch, whose mask often marks few rows. See `Algorithm.ask`."""
        return self.specialize(space, RunContext()).ask(space, state, key)

    def tell(self, space: Space, state: _State, batch: Batch, fitness: Fitness) -> _State:
        """Updates the state with the fitness of a batch. See `Algorithm.tell`."""
        return self.specialize(space, RunContext()).tell(space, state, batch, fitness)

    def get_diagnostics(self, state: _State) -> dict[str, Shaped[Array, ""]]:
        """Returns the counters that a run reports in `result.info`.

        Args:
            state: The result of `init` or `tell`.

        Returns:
            The number of points that each action has asked for, under its name, and "restarts".
            On a discrete space, the actions are the move types and "random". Where `LEM3` runs
            instead, its counters.
        """
        if isinstance(state, LEM3State):
            return self._create_fallback().get_diagnostics(state)
        return state.get_counters()

    def learned(self, state: _State) -> RuleLog | None:
        """Returns the learned rules.

        Args:
            state: The result of `init` or `tell`.

        Returns:
            The rule log where `LEM3` runs with a learner, and otherwise None.
        """
        return self._create_fallback().learned(state) if isinstance(state, LEM3State) else None

    def _create_fallback(self) -> LEM3:
        return LEM3(self.population_size, learner=LEM3.learner if self.learns else None)
