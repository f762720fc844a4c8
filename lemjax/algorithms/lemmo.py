"""NSGA-II with learners: a design based on the published outline of LEMMO, not a reproduction.

References:
    L. Jourdan, D. Corne, D. Savic and G. Walters (2005). Preliminary investigation of the
    'Learnable Evolution Model' for faster/better multiobjective water systems design. Third
    International Conference on Evolutionary Multi-Criterion Optimization (EMO 2005).
"""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, Shaped

from lemjax.algorithms.base import Batch, RunContext
from lemjax.algorithms.lemmo_surrogate import MAX_GENES, Surrogate, SurrogateSettings
from lemjax.algorithms.nsga2 import NSGA2, NSGA2State
from lemjax.learners.base import Learner, check_learner, combine_filters, to_learner_tuple
from lemjax.learners.covering import RuleLearner, select_usable_learners
from lemjax.learners.rule_set import RuleLog, RuleSet
from lemjax.learners.tree import Tree
from lemjax.operators.fitness import Fitness
from lemjax.operators.groups import compute_group_sizes, select_best_and_worst
from lemjax.operators.screening import AcceptanceCounts, CandidateBuffer, screen_candidates
from lemjax.spaces.attributes import Attributes, has_features
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.utils.batching import update_if
from lemjax.utils.phases import mark_phase
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, static, tree_concatenate, tree_take, tree_where
from lemjax.utils.validation import check_count, check_float, check_integer, set_frozen_fields

# Further rules and conditions cover few examples, but each costs as much time in a repair.
_MAX_REPAIR_RULES, _MAX_REPAIR_CONDITIONS = 8, 6
_SURROGATE_STREAM = 2**30  # above the index of any chunk of a filter


@pytree
class LearnerState:
    """What LEMMO adds to the state of NSGA-II.

    Attributes:
        models: One for each learner that is usable in the space.
        acceptance_counts: The filters' predictions over the whole run.
        rule_log: The rules of the first rule learner, or None if there is none.
        surrogate: The state of the surrogate phase, or None if the run has no such phase.
    """

    models: tuple[PyTree, ...]
    acceptance_counts: AcceptanceCounts
    rule_log: RuleLog | None
    surrogate: Surrogate | None


@pytree
class LEMMO(NSGA2):
    """NSGA-II whose children are repaired or screened by learners. The default of `lj.pareto`.

    A run opens with a surrogate phase, for small budgets. It evaluates a few initial points, and
    then small batches of the children that have the highest expected improvement under Gaussian
    processes of the objectives and constraints. A generation there consists of as many batches as
    add up to `population_size` points. After that phase, every child is evaluated.

    The learners are trained on H, the best of a generation's parents and children, and L, the
    worst. LEMMO takes every setting of `lj.NSGA2`, and is subclassed in the same way. `result.info`
    reports `acceptance_rate`, the fraction of classified candidates that were accepted.

    Attributes:
        learner: An `lj.Learner`, or a list of them. `lj.Tree` and `lj.AQ` repair each child to
            satisfy the nearest of their eight rules that cover the most H examples. Any other
            learner screens children, and so do these two if a variable has `features`.
            Default `lj.Tree()`.
        high: The size of H, as a fraction of `population_size`. Default 0.3.
        low: The size of L, as a fraction of `population_size`. Default 0.3.
        learning_gap: The number of generations between fits of the learners, after the surrogate
            phase. Default 4.
        cap: The number of candidates classified per row of a batch, after which unclassified ones
            fill the rest. Default 10.
        surrogate_budget: The length of the surrogate phase in evaluations, up to 10,000. It is
            rounded down to whole generations, so 0 omits the phase, as does a space of more than
            100 genes. Default 600.

    Example:
        ```python
        algorithm = lj.LEMMO(population_size=50, learner=[lj.Tree(), lj.KNN()])
        ```
    """

    _: KW_ONLY
    learner: Learner | Sequence[Learner] | None = Tree()
    high: float = static(default=0.3)
    low: float = static(default=0.3)
    learning_gap: int = 4
    cap: int = 10
    surrogate_budget: int = static(default=600)
    _surrogate_settings: SurrogateSettings = field(
        default=SurrogateSettings(), init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        set_frozen_fields(
            self,
            learner=tuple(self.learner) if isinstance(self.learner, list) else self.learner,
            high=check_float("high", self.high, 0, 1),
            low=check_float("low", self.low, 0, 1),
            learning_gap=check_count("learning_gap", self.learning_gap),
            cap=check_count("cap", self.cap),
            surrogate_budget=check_integer("surrogate_budget", self.surrogate_budget, 0, 10_000),
        )
        for learner in to_learner_tuple(self.learner):
            check_learner(learner, *self._group_sizes)

    def specialize(self, space: Space, context: RunContext) -> "LEMMO":
        """Adapts the surrogate phase to the workers, the initial points and the constraints."""
        specialized = copy.copy(self)
        set_frozen_fields(specialized, _surrogate_settings=SurrogateSettings.of(context))
        return specialized

    @property
    def has_short_batches(self) -> bool:
        """Whether there is a surrogate phase."""
        return self.surrogate_budget >= self.population_size

    @property
    def needs_outputs(self) -> bool:
        """True: the surrogate phase models each constraint."""
        return True

    def init(
        self, space: Space, population: Genes, constrained: bool = False, objectives: int = 2
    ) -> NSGA2State:
        """Returns the state from which `ask` proposes `population`, with empty models."""
        # Only the shapes matter, and a second copy of the learners would be slow to compile.
        shapes = jax.eval_shape(self._fit_models, space, tree_concatenate(population, population))
        models = jax.tree.map(jnp.zeros_like, shapes)
        rules = _find_first_rule_set(models)
        state, surrogate = super().init(space, population, constrained, objectives), None
        if self._surrogate_generation_count and space.size <= MAX_GENES:
            surrogate = Surrogate.create(self._surrogate_settings, space, population, state.fitness)
        learner_state = LearnerState(
            models=self._truncate_repair_rules(space, models),
            acceptance_counts=AcceptanceCounts.create_zero(),
            rule_log=None if rules is None else RuleLog.create_empty(rules),
            surrogate=surrogate,
        )
        return replace(state, learner_state=learner_state)

    def ask_with_buffer(
        self, space: Space, state: NSGA2State, key: PRNGKeyArray, buffer: CandidateBuffer | None
    ) -> tuple[Batch, NSGA2State, CandidateBuffer | None]:
        """Proposes a generation's children, or in the surrogate phase only a few."""
        if state.learner_state.surrogate is None:
            return super().ask_with_buffer(space, state, key, buffer)
        filled = replace(state, population=_fill_population(state))
        batch, asked, buffer = super().ask_with_buffer(space, filled, key, buffer)
        is_requested = jnp.arange(self.population_size) < self._count_requested_rows(space, state)
        batch = replace(batch, mask=batch.mask & is_requested)
        learner_state = asked.learner_state
        surrogate = learner_state.surrogate.record_proposals(batch.genes)
        state = replace(state, learner_state=replace(learner_state, surrogate=surrogate))
        return batch, state, buffer

    def mark_initial_rows(
        self, space: Space, state: NSGA2State, key: PRNGKeyArray
    ) -> Bool[Array, " population_size"]:
        """Marks the few initial points of the surrogate phase, or else all."""
        size = self.population_size
        if state.learner_state.surrogate is None:
            return jnp.ones(size, bool)
        return jnp.arange(size) < self._count_requested_rows(space, state)

    def tell(self, space: Space, state: NSGA2State, batch: Batch, fitness: Fitness) -> NSGA2State:
        """Selects the survivors, and trains the surrogate and the learners."""
        told, ranked = self._select_survivors(state, batch, fitness)
        needs_refit = told.generation % self.learning_gap == 0
        # Until a whole batch of children has joined whole parents, `ranked` ends with padding.
        has_padding, population = state.generation < 0, told.population
        if (surrogate := state.learner_state.surrogate) is not None:
            has_padding = in_phase = self._is_in_surrogate_phase(state)
            surrogate = update_if(
                in_phase, lambda old: old.add_examples(batch, fitness, told.population), surrogate
            )
            count = surrogate.row_count + self._count_requested_rows(space, state)
            is_complete = (count >= self.population_size) | (state.generation < 0)
            row_count = jnp.where(state.generation < 0, 0, count % self.population_size)
            surrogate = replace(surrogate, row_count=row_count)
            told = replace(
                told,
                generation=state.generation + is_complete,
                learner_state=replace(told.learner_state, surrogate=surrogate),
            )
            needs_refit = jnp.where(in_phase, is_complete, needs_refit)
            population = _fill_population(told)
        ranked = tree_where(has_padding, tree_concatenate(population, population), ranked)
        return replace(told, learner_state=self._update_learners(space, told, ranked, needs_refit))

    def has_filter(self, space: Space) -> bool:
        """Returns whether any learner screens children instead of repairing them."""
        learners = select_usable_learners(self.learner, space)
        return not all(_can_repair(learner, space) for learner in learners)

    def get_diagnostics(self, state: NSGA2State) -> dict[str, Shaped[Array, ""]]:
        """Returns `acceptance_rate`, which is 1 without a filter."""
        return {"acceptance_rate": state.learner_state.acceptance_counts.acceptance_rate}

    def learned(self, state: NSGA2State) -> RuleLog | None:
        """Returns the rules of the first rule learner, or None if there is none."""
        return state.learner_state.rule_log

    @property
    def _surrogate_generation_count(self) -> int:
        return self.surrogate_budget // self.population_size

    def _is_in_surrogate_phase(self, state: NSGA2State) -> Bool[Array, ""]:
        return state.generation < self._surrogate_generation_count

    def _count_requested_rows(self, space: Space, state: NSGA2State) -> Int[Array, ""]:
        """Returns the size of the next batch, including any duplicates."""
        size, surrogate = self.population_size, state.learner_state.surrogate
        generation = jnp.minimum(state.generation, self._surrogate_generation_count)
        previous_count = generation * size + surrogate.row_count
        count = self._surrogate_settings.count_batch_rows(space, previous_count)
        return jnp.where(self._is_in_surrogate_phase(state), jnp.minimum(count, size), size)

    def _create_children(
        self, space: Space, state: NSGA2State, rng: Random, buffer: CandidateBuffer | None
    ) -> tuple[Genes, NSGA2State, CandidateBuffer | None]:
        children, state, buffer = self._apply_learners(space, state, rng, buffer)
        if state.learner_state.surrogate is None:
            return children, state, buffer

        def screen_children(inputs: tuple[Genes, Surrogate]) -> tuple[Genes, Surrogate]:
            return inputs[1].screen_children(
                space,
                rng.fold(_SURROGATE_STREAM),
                inputs[0],
                state.fitness,
                self._count_requested_rows(space, state),
                # A gradient step could break what the user's own variation preserves.
                may_move=type(self).breed is NSGA2.breed,
            )

        is_screened = self._is_in_surrogate_phase(state) & (state.generation >= 0)
        inputs = children, state.learner_state.surrogate
        children, surrogate = update_if(is_screened, mark_phase(screen_children, True), inputs)
        learner_state = replace(state.learner_state, surrogate=surrogate)
        return children, replace(state, learner_state=learner_state), buffer

    def _apply_learners(
        self, space: Space, state: NSGA2State, rng: Random, buffer: CandidateBuffer | None
    ) -> tuple[Genes, NSGA2State, CandidateBuffer | None]:
        """Breeds `population_size` children, which the learners repair and filter."""
        learner_state, attributes = state.learner_state, Attributes(space)
        # The few initial points of the surrogate phase are too few to learn from.
        is_trained = state.generation >= (learner_state.surrogate is not None)
        rule_sets, filters = [], []
        for learner, model in self._pair_with_learners(space, learner_state.models):
            if _can_repair(learner, space):
                rule_sets.append(model)
            else:
                filters.append((learner, model))

        def breed_and_repair(rng: Random, count: int) -> Genes:
            breed_rng, *repair_rngs = rng.split(1 + len(rule_sets))
            genes = self.breed(space, state.population, breed_rng, count)
            for rules, repair_rng in zip(rule_sets, repair_rngs, strict=True):
                codes = rules.repair(attributes, repair_rng, attributes.encode(genes))
                genes = tree_where(is_trained, attributes.write_genes(codes, genes), genes)
            return genes

        if not filters:
            return breed_and_repair(rng, self.population_size), state, None
        required_count = jnp.where(state.generation < 0, 0, self.population_size)
        accepts = combine_filters(space, filters)
        cap = self.cap * is_trained
        buffer = screen_candidates(
            rng, breed_and_repair, accepts, state.population, required_count, cap, buffer
        )
        counts = learner_state.acceptance_counts.add_counts(buffer.acceptance_counts)
        state = replace(state, learner_state=replace(learner_state, acceptance_counts=counts))
        return buffer.genes, state, buffer

    def _update_learners(
        self, space: Space, state: NSGA2State, ranked: Genes, needs_refit: Bool[Array, ""]
    ) -> LearnerState:
        def refit_models(previous: LearnerState) -> LearnerState:
            models = self._fit_models(space, ranked)
            rules, log = _find_first_rule_set(models), previous.rule_log
            if rules is not None and log is not None:
                log = log.record_rules(rules, state.generation, show=jnp.bool_(True))
            models = self._truncate_repair_rules(space, models)
            return replace(previous, models=models, rule_log=log)

        is_cheap = state.learner_state.rule_log is None
        refit = refit_models if is_cheap else mark_phase(refit_models, is_early=True)
        return update_if(needs_refit, refit, state.learner_state, is_cheap=is_cheap)

    @property
    def _group_sizes(self) -> tuple[int, int]:
        return compute_group_sizes(self.population_size, self.high, self.low)

    def _fit_models(self, space: Space, ranked: Genes) -> tuple[PyTree, ...]:
        high, low = select_best_and_worst(ranked, *self._group_sizes)
        learners = select_usable_learners(self.learner, space)
        return tuple(learner.fit(space, high, low) for learner in learners)

    def _pair_with_learners(
        self, space: Space, models: tuple[PyTree, ...]
    ) -> list[tuple[Learner, PyTree]]:
        return list(zip(select_usable_learners(self.learner, space), models, strict=True))

    def _truncate_repair_rules(
        self, space: Space, models: tuple[PyTree, ...]
    ) -> tuple[PyTree, ...]:
        return tuple(
            model.truncate_rules(_MAX_REPAIR_RULES, _MAX_REPAIR_CONDITIONS)
            if _can_repair(learner, space)
            else model
            for learner, model in self._pair_with_learners(space, models)
        )


def _fill_population(state: NSGA2State) -> Genes:
    """Repeats the evaluated points of the population, in order, so that they fill all its rows."""
    fitness, size = state.fitness, len(state.fitness.loss)
    count = jnp.sum((fitness.loss < jnp.inf) | fitness.violates_a_priori_constraint())
    return tree_take(state.population, jnp.arange(size) * jnp.where(count, count, size) // size)


def _can_repair(learner: Learner, space: Space) -> bool:
    """Features are computed from genes and cannot be written, so rules on them can only screen."""
    return isinstance(learner, RuleLearner) and not has_features(space)


def _find_first_rule_set(models: tuple[PyTree, ...]) -> RuleSet | None:
    return next((model for model in models if isinstance(model, RuleSet)), None)
