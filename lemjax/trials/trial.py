"""The state of one trial, and the pure functions that advance it.

A round is `propose_batch`, an evaluation, `record_points` and `tell_algorithm`. The compiled loop
evaluates a whole batch at once, and passes it to `finish_round`. The host learns values one at a
time, so it calls the steps itself. Both take the budget, the stop rules and the reevaluation of a
noisy incumbent from `TrialSpec`.
"""

from collections.abc import Hashable
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from lemjax.algorithms.base import Algorithm, Batch, OutputSizes, ParetoAlgorithm
from lemjax.learners.rule_set import RuleLog
from lemjax.operators.fitness import Fitness
from lemjax.results.status import MAX_IDLE_ROUNDS, Status
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.trials.budget import truncate_batch
from lemjax.trials.history import HistoryBuffer
from lemjax.trials.incumbent import Incumbent, is_at_float32_limit
from lemjax.trials.outputs import mask_outputs
from lemjax.trials.pareto_archive import ParetoArchive
from lemjax.trials.stopping import StopRules
from lemjax.utils.batching import update_if
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, static, tree_broadcast, tree_index, tree_where

# A trial's independent random streams.
_STREAM_COUNT = 4
POPULATION_STREAM, ASK_STREAM, NOISE_STREAM, REEVALUATION_STREAM = range(_STREAM_COUNT)


@pytree
class InitialPopulation:
    """The points of `initial=`, padded to the population size.

    Attributes:
        genes: A row for each member.
        is_given: The rows that are the user's points. The others are sampled at random.
        is_known: The rows whose value the user gave too.
        fitness: Valid where `is_known`.
    """

    genes: Genes
    is_given: Bool[Any, " rows"]
    is_known: Bool[Any, " rows"]
    fitness: Fitness


@pytree
class Trial:
    """Everything that changes during one independent run of an algorithm.

    Attributes:
        random: The trial's generator, which is constant. `get_stream` derives each round's.
        state: The algorithm's state.
        rounds: The number of batches that the algorithm has been told.
        evaluations: The number of evaluations counted against the budget.
        failures: The number of those that gave no finite value.
        partial_batch_count: The evaluations already counted in a batch that the budget truncated.
        idle_rounds: The number of rounds since the last evaluation or improvement.
        best: The incumbent.
        history: Progress by generation.
        archive: The front, if there are several objectives.
    """

    random: Random
    state: PyTree
    rounds: Int[Array, ""]
    evaluations: Int[Array, ""]
    failures: Int[Array, ""]
    partial_batch_count: Int[Array, ""]
    idle_rounds: Int[Array, ""]
    best: Incumbent
    history: HistoryBuffer
    archive: ParetoArchive | None = None

    def get_stream(self, stream_index: int) -> Random:
        """Returns the generator of one random stream for the current round."""
        return self.random.split(_STREAM_COUNT)[stream_index].fold(self.rounds)


class TrialSummary(NamedTuple):
    """The scalars that the host reads between compiled calls, for one trial or stacked trials.

    Attributes:
        status: The `Status.code` of the stop rule that holds.
        evaluations: The evaluation count.
        generation: The last completed generation, or -1.
        loss: The incumbent's loss, which is infinite while it is infeasible.
        info: The algorithm's diagnostics.
        is_at_precision_limit: Whether float32 no longer distinguishes the best points.
    """

    status: Int[Any, "*trials"]
    evaluations: Int[Any, "*trials"]
    generation: Int[Any, "*trials"]
    loss: Float[Any, "*trials"]
    info: dict[str, Shaped[Any, "*trials"]]
    is_at_precision_limit: Bool[Any, "*trials"] = False

    def resolve_status(
        self, is_finite: Bool[Any, "*trials"], xp: ModuleType = np
    ) -> Int[Any, "*trials"]:
        """Returns the status codes to report, given whether each incumbent's value `is_finite`.

        `NO_FINITE_VALUE` and `PRECISION` override a limit that was merely reached.
        """
        codes = xp.where(self.is_at_precision_limit, Status.PRECISION.code, self.status)
        codes = xp.where(is_finite, codes, Status.NO_FINITE_VALUE.code)
        retained_statuses = Status.RUNNING, Status.TARGET, Status.STOPPED, Status.MAX_TIME
        retained = [status.code for status in retained_statuses]
        return xp.where(xp.isin(self.status, np.array(retained)), self.status, codes)


class TrialReport(NamedTuple):
    """The part of stacked `Trial`s that a result needs, which omits the algorithm's state."""

    best: Any  # an `Incumbent` of NumPy arrays
    evaluations: Int[Any, " trials"]
    failures: Int[Any, " trials"]
    history: HistoryBuffer
    learned: RuleLog | None
    archive: ParetoArchive | None


@pytree
class TrialSpec:
    """What all trials of a run share. Its methods are pure functions of one `Trial`.

    Attributes:
        algorithm: The algorithm, after `Algorithm.specialize`.
        space: The search space.
        stop: The stop rules.
        sign: The factor from values to losses: -1 to maximise. A vector for several objectives.
        seed: The generator from which each trial's is derived.
        initial: The user's points, if any.
        noisy: Whether a point's value varies between evaluations.
        constrained: Whether a `Fitness` has a violation.
        revision: A cache key for any user code in the algorithm or the space, since that code may
            read a global that has changed. None if there is no user code.
        variants: Algorithms whose settings differ by trial, stacked on a first axis.
        output_sizes: The sizes of `Batch.outputs`, which are 0 unless the algorithm needs them.
        hides_violation: Whether the algorithm gets no violation although `constrained`, since no
            point on the host has had one yet.
    """

    algorithm: Algorithm
    space: Space
    stop: StopRules
    sign: Float[Any, "*objectives"]
    seed: Random
    initial: InitialPopulation | None
    noisy: bool = static()
    constrained: bool = static()
    revision: Hashable = static(default=None)
    variants: Algorithm | None = None
    output_sizes: OutputSizes = static(default=OutputSizes())
    hides_violation: bool = static(default=False)

    @property
    def objective_count(self) -> int | None:
        """The number of objectives, or None for a scalar objective."""
        return len(self.sign) if np.ndim(self.sign) else None

    @property
    def may_estimate(self) -> bool:
        """Whether the incumbent may be the algorithm's estimate, which was never proposed."""
        return self.noisy and self.algorithm.has_estimate

    def mark_known_rows(self, trial: Trial) -> Bool[Any, "*rows"]:
        """Returns the rows of this round whose values came with `initial`."""
        return np.False_ if self.initial is None else self.initial.is_known & (trial.rounds == 0)

    def select_variant(self, variant_index: Int[Array, ""]) -> "TrialSpec":
        if self.variants is None:
            return self
        return replace(self, algorithm=tree_index(self.variants, variant_index), variants=None)

    def init_trial(self, trial_index: Int[Any, ""]) -> Trial:
        """Returns a trial before its first round. It depends on `seed` and `trial_index` alone."""
        random = self.seed.fold(trial_index)
        size = self.algorithm.population_size
        key = random.split(_STREAM_COUNT)[POPULATION_STREAM].get_raw_key()
        population = self.space.sample(key, size)
        if self.initial is not None:
            population = tree_where(self.initial.is_given, self.initial.genes, population)
        zero, infinity = jnp.int32(0), jnp.asarray(jnp.inf, float)
        point, state, archive = tree_index(population, 0), self.init_state(population), None
        worst = Fitness.create_worst((), self.constrained, self.objective_count)
        if isinstance(self.algorithm, ParetoAlgorithm) and self.objective_count:
            capacity = max(self.algorithm.archive, 2 * size)
            archive = ParetoArchive.create_empty(point, capacity, self.objective_count)
        return Trial(
            random=random,
            state=state,
            rounds=zero,
            evaluations=zero,
            failures=zero,
            partial_batch_count=zero,
            idle_rounds=zero,
            best=Incumbent(point, worst, stderr=infinity, generation=zero, min_loss_gap=infinity),
            history=HistoryBuffer.create_empty(self._get_history_metrics(state)),
            archive=archive,
        )

    def init_state(self, population: Genes) -> PyTree:
        constrained = self.constrained and not self.hides_violation
        if isinstance(self.algorithm, ParetoAlgorithm) and self.objective_count:
            return self.algorithm.init(self.space, population, constrained, self.objective_count)
        return self.algorithm.init(self.space, population, constrained)

    def propose_batch(
        self, trial: Trial, attempt: Int[Array, ""] | None = None, pending: Batch | None = None
    ) -> tuple[Batch, PyTree]:
        """Returns this round's batch, and the state to pass to `tell_algorithm`.

        Each positive `attempt` gives an independent alternative to that batch.
        """
        rng = trial.get_stream(ASK_STREAM)
        if attempt is not None:
            rng = tree_where(attempt > 0, rng.fold(attempt), rng)
        inputs = self.space, trial.state, rng.key()
        if pending is None:
            batch, state = self.algorithm.ask(*inputs)
        else:
            batch, state = self.algorithm.ask_with_pending(*inputs, pending)
        return self.project_batch(trial, batch), state

    def mark_initial_rows(self, trial: Trial) -> Bool[Array, " rows"]:
        """Returns the mask of the first round's batch."""
        key = trial.get_stream(ASK_STREAM).key()
        return self.algorithm.mark_initial_rows(self.space, trial.state, key)

    def project_batch(self, trial: Trial, batch: Batch) -> Batch:
        """Projects the points of a batch into the space, if user code may have generated them."""
        fallback = tree_broadcast(trial.best.genes, len(batch.mask))
        return replace(batch, genes=self._project_genes(batch.genes, fallback))

    def finish_round(
        self,
        trial: Trial,
        state: PyTree,
        batch: Batch,
        fitness: Fitness,
        a_priori_violation: Float[Array, " rows"] | None,
        is_active: Bool[Array, ""],
    ) -> Trial:
        """Records a batch in which every row has been computed, and tells the algorithm.

        Rows with a known initial value, and rows that violate the a priori constraints, do not
        count against the budget. If the budget truncates the other rows, the algorithm is not told,
        and a resumed run repeats the round. Unless `is_active`, the trial does not change.
        """
        needs_evaluation = batch.mask
        if self.initial is not None:
            is_known = self.mark_known_rows(trial)
            fitness = tree_where(is_known, self.initial.fitness, fitness)
            needs_evaluation = needs_evaluation & ~is_known
        if a_priori_violation is not None:
            fitness = fitness.apply_a_priori_violation(a_priori_violation)
            needs_evaluation = needs_evaluation & (a_priori_violation == 0)
        if batch.outputs is not None:
            is_evaluated = needs_evaluation & jnp.isfinite(fitness.loss)
            batch = replace(batch, outputs=mask_outputs(batch.outputs, batch.mask, is_evaluated))
        previous_count = trial.partial_batch_count
        max_count = previous_count + self.stop.count_remaining(trial.evaluations)
        is_new, is_counted, is_complete = truncate_batch(
            batch.mask, needs_evaluation, previous_count, max_count
        )
        trial = self.record_points(
            trial, batch.genes, fitness, is_new & is_active, is_counted & is_active
        )
        trial = self.tell_algorithm(trial, state, batch, fitness, is_complete & is_active)
        partial_batch_count = jnp.where(is_active, max_count * ~is_complete, previous_count)
        return replace(trial, partial_batch_count=partial_batch_count)

    def record_points(
        self,
        trial: Trial,
        genes: Genes,
        fitness: Fitness,
        is_new: Bool[Array, " rows"],
        is_counted: Bool[Array, " rows"],
    ) -> Trial:
        """Updates the incumbent and archive from the `is_new` rows, and counts the evaluations."""
        generation = trial.state.generation + 1
        best, is_improved = trial.best.update_incumbent(
            genes, fitness, is_new, generation, self.noisy
        )
        if trial.archive is not None:
            archive, has_entered = trial.archive.insert_points(genes, fitness, is_new)
            best = replace(best, generation=jnp.where(has_entered, generation, best.generation))
            trial, is_improved = replace(trial, archive=archive), is_improved | has_entered
        # -1, because `tell_algorithm` then adds this round.
        idle = jnp.where(is_improved | is_counted.any(), -1, trial.idle_rounds)
        return replace(_count_evaluations(trial, fitness, is_counted), best=best, idle_rounds=idle)

    def tell_algorithm(
        self,
        trial: Trial,
        state: PyTree,
        batch: Batch,
        fitness: Fitness,
        is_complete: Bool[Any, ""],
    ) -> Trial:
        """Ends the round if the batch `is_complete`. Otherwise the same round can be run again."""
        state = update_if(
            is_complete,
            lambda _: self.update_state(state, batch, fitness),
            trial.state,
            is_cheap=True,
        )
        return self.record_round(trial, state, is_complete)

    def update_state(self, state: PyTree, batch: Batch, fitness: Fitness) -> PyTree:
        if self.hides_violation:
            fitness = replace(fitness, violation=None)
        return self.algorithm.tell(self.space, state, batch, fitness)

    def record_round(self, trial: Trial, state: PyTree, is_complete: Bool[Any, ""]) -> Trial:
        """Takes the result of `update_state` if the batch `is_complete`, and else `trial.state`."""
        is_new_generation = state.generation > trial.state.generation
        entry = HistoryBuffer(
            trial.best.feasible_loss, trial.evaluations, self._get_history_metrics(state)
        )
        history = trial.history
        if not self.objective_count:  # a front has no history
            history = history.write_entry(is_new_generation, state.generation, entry)
        rounds, idle = trial.rounds + is_complete, trial.idle_rounds + is_complete
        best = self._apply_estimate(trial.best, state) if self.may_estimate else trial.best
        return replace(
            trial, state=state, history=history, rounds=rounds, idle_rounds=idle, best=best
        )

    def needs_confirmation(self, trial: Trial) -> Bool[Array, ""]:
        """Whether a single noisy sample meets the target, and the budget allows a reevaluation."""
        is_unconfirmed = jnp.isinf(trial.best.stderr) & (
            trial.best.feasible_loss <= self._compute_loss_threshold(trial)
        )
        return is_unconfirmed & (self.stop.count_remaining(trial.evaluations) >= self.stop.reserve)

    def count_final_reevaluations(self, trial: Trial) -> Int[Array, ""]:
        """Returns how many evaluations an ended trial's incumbent still needs.

        A noisy incumbent's sample is biased by selection, and a screened-out one has no value.
        """
        if self.noisy:
            required = jnp.where(self._meets_target(trial), 0, self.stop.reserve)
        else:
            required = trial.best.fitness.violates_a_priori_constraint().astype(jnp.int32)
        return jnp.clip(self.stop.budget - trial.evaluations, 0, required)

    def record_reevaluations(self, trial: Trial, samples: Fitness, count: Int[Any, ""]) -> Trial:
        """Counts the first `count` of these `samples` of the incumbent, and averages them."""
        is_counted = jnp.arange(len(samples.loss)) < count
        trial = _count_evaluations(trial, samples, is_counted)
        return replace(trial, best=trial.best.average_samples(samples, is_counted))

    def compute_status(self, trial: Trial) -> Int[Array, ""]:
        """Returns the `Status.code` of the first stop rule that holds, or that of `RUNNING`."""
        generation = trial.state.generation
        rules = {
            Status.TARGET: self._meets_target(trial),
            Status.BUDGET: self.stop.count_remaining(trial.evaluations) <= 0,
            Status.GENERATIONS: generation >= self.stop.generations,
            Status.PATIENCE: generation - trial.best.generation >= self.stop.patience,
            Status.STALLED: trial.idle_rounds >= MAX_IDLE_ROUNDS,
        }
        code = jnp.int32(Status.RUNNING.code)
        for status, is_met in reversed(rules.items()):
            code = jnp.where(is_met, status.code, code)
        return code

    def summarize_trial(self, trial: Trial) -> TrialSummary:
        checks_precision = not (self.noisy or self.objective_count)
        return TrialSummary(
            status=self.compute_status(trial),
            evaluations=trial.evaluations,
            generation=trial.state.generation,
            loss=trial.best.feasible_loss,
            info=self.algorithm.get_diagnostics(trial.state),
            is_at_precision_limit=checks_precision
            and is_at_float32_limit(trial.best, trial.state, self.space, trial.history.first_loss),
        )

    def build_report(self, trials: Trial, max_generation: int) -> TrialReport:
        """Takes trials stacked on a first axis, none of which is past `max_generation`."""
        return TrialReport(
            best=trials.best,
            evaluations=trials.evaluations,
            failures=trials.failures,
            history=trials.history.trim_slots(max_generation),
            learned=self.algorithm.learned(trials.state),
            archive=trials.archive,
        )

    def _project_genes(self, genes: Genes, fallback: Genes) -> Genes:
        if self.revision is None:
            return self.space.reset_inactive(genes)
        return self.space.project(genes, fallback)

    def _apply_estimate(self, best: Incumbent, state: PyTree) -> Incumbent:
        """Replaces an incumbent that has only one sample by the algorithm's estimated optimum."""
        estimate, is_reliable = self.algorithm.estimate_optimum(self.space, state)
        is_replaced = is_reliable & jnp.isinf(best.stderr)
        genes = self._project_genes(tree_broadcast(estimate, 1), tree_broadcast(best.genes, 1))
        return replace(best, genes=tree_where(is_replaced, tree_index(genes, 0), best.genes))

    def _get_history_metrics(self, state: PyTree) -> dict[str, Shaped[Array, ""]]:
        info = self.algorithm.get_diagnostics(state)
        return {name: info[name] for name in self.algorithm.history_metrics}

    def _compute_loss_threshold(self, trial: Trial) -> Float[Array, ""]:
        first_loss = jnp.where(trial.state.generation < 0, jnp.inf, trial.history.first_loss)
        return self.stop.compute_loss_threshold(first_loss)

    def _meets_target(self, trial: Trial) -> Bool[Array, ""]:
        margin = 2 * trial.best.stderr if self.noisy else 0
        return trial.best.feasible_loss + margin <= self._compute_loss_threshold(trial)


def _count_evaluations(trial: Trial, fitness: Fitness, is_counted: Bool[Array, " rows"]) -> Trial:
    has_failed = is_counted & jnp.isinf(fitness.loss)
    return replace(
        trial,
        evaluations=trial.evaluations + is_counted.sum(dtype=jnp.int32),
        failures=trial.failures + has_failed.sum(dtype=jnp.int32),
    )
