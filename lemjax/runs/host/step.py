"""The pure functions that a `Stepper` compiles."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from lemjax.algorithms.base import Batch, Outputs
from lemjax.operators.fitness import Fitness
from lemjax.spaces.layout import Genes
from lemjax.trials.score import split_score_table
from lemjax.trials.trial import POPULATION_STREAM, Trial, TrialSpec


class Carry(NamedTuple):
    """What one step passes to the next: the trial, and the state and the mask of its proposal."""

    trial: Trial
    asked_state: PyTree
    mask: Bool[Any, " size"]


class StepControl(NamedTuple):
    """The scalar inputs of a step.

    Attributes:
        new_count: The number of rows to record.
        evaluated_count: How many of those, from the first, count against the budget.
        has_batch: Whether to tell the algorithm the completed batch.
        attempt: Zero for the round's batch, or the index of an alternative batch.
        prefix_length: If positive, the completed batch's mask is a prefix of this length.
        running_count: The number of rows after the new ones that are being evaluated.
    """

    new_count: Int[Any, ""] = 0
    evaluated_count: Int[Any, ""] = 0
    has_batch: Bool[Any, ""] = False
    attempt: Int[Any, ""] = 0
    prefix_length: Int[Any, ""] = 0
    running_count: Int[Any, ""] = 0


class StepInput(NamedTuple):
    """The rows to record, and the completed batch. Each is padded to the population size."""

    control: StepControl
    new_genes: Genes
    new_scores: Float[Any, "size columns"]
    batch_genes: Genes
    batch_scores: Float[Any, "size columns"]
    output_table: Float[Any, "size outputs"] | None


class StepMetrics(NamedTuple):
    """The scalar outputs of a step."""

    status: Any
    evaluations: Any
    generation: Any
    loss: Any
    needs_confirmation: Any
    final_reevaluation_count: Any
    idle_rounds: Any
    exact_count: Any = -1  # negative if the algorithm has no `RoundRequirement`
    current_count: Any = 0
    is_model_based: Any = 0


class StepOutput(NamedTuple):
    """The new carry, the metrics as one vector, the proposed genes, and the diagnostics."""

    carry: Carry
    metrics: Float[Array, " metrics"]
    genes: Genes
    info: dict[str, Array]


def run_step(spec: TrialSpec, carry: Carry, inputs: StepInput) -> StepOutput:
    """Records, tells and proposes in one program, since a call may cost more than the work."""
    control, index = inputs.control, np.arange(len(carry.mask))
    trial = _record_rows(spec, carry.trial, inputs)

    def tell_batch() -> PyTree:
        mask = jnp.where(control.prefix_length > 0, index < control.prefix_length, carry.mask)
        batch = Batch(inputs.batch_genes, mask)
        if inputs.output_table is not None:
            fields = jnp.split(inputs.output_table, np.cumsum(spec.output_sizes)[:-1], axis=1)
            batch = replace(batch, outputs=Outputs(*fields))
        return spec.update_state(carry.asked_state, batch, _to_fitness(spec, inputs.batch_scores))

    state = jax.lax.cond(control.has_batch, tell_batch, lambda: trial.state)
    trial = spec.record_round(trial, state, control.has_batch)
    offsets = index - control.new_count
    running = Batch(inputs.new_genes, (offsets >= 0) & (offsets < control.running_count))
    return _build_output(spec, carry, trial, *spec.propose_batch(trial, control.attempt, running))


def run_provisional_step(spec: TrialSpec, carry: Carry, inputs: StepInput) -> StepOutput:
    """Only records, and proposes the initial population. It compiles quickly."""
    trial = _record_rows(spec, carry.trial, inputs)
    batch = Batch(trial.state.population, spec.mark_initial_rows(trial))
    return _build_output(spec, carry, trial, batch, carry.asked_state)


def record_reevaluations(
    spec: TrialSpec, trial: Trial, score_table: Float[Array, "rows columns"], count: Int[Array, ""]
) -> Trial:
    return spec.record_reevaluations(trial, _to_fitness(spec, score_table), count)


def sample_population(spec: TrialSpec, trial: Trial, attempt: Int[Array, ""]) -> Genes:
    key = trial.get_stream(POPULATION_STREAM).fold(attempt).key()
    return spec.space.sample(key, spec.algorithm.population_size)


def _record_rows(spec: TrialSpec, trial: Trial, inputs: StepInput) -> Trial:
    control, index = inputs.control, np.arange(len(inputs.new_scores))
    is_new, is_counted = index < control.new_count, index < control.evaluated_count
    fitness = _to_fitness(spec, inputs.new_scores)
    return spec.record_points(trial, inputs.new_genes, fitness, is_new, is_counted)


def _build_output(
    spec: TrialSpec, previous: Carry, trial: Trial, batch: Batch, asked_state: PyTree
) -> StepOutput:
    summary = spec.summarize_trial(trial)
    requirement = spec.algorithm.get_round_requirement(asked_state, batch)
    metrics = StepMetrics(
        status=summary.status,
        evaluations=summary.evaluations,
        generation=summary.generation,
        loss=summary.loss,
        needs_confirmation=spec.needs_confirmation(trial),
        final_reevaluation_count=spec.count_final_reevaluations(trial),
        idle_rounds=trial.idle_rounds,
        **(requirement._asdict() if requirement else {}),
    )
    carry = jax.tree.map(_cast_like, Carry(trial, asked_state, batch.mask), previous)
    return StepOutput(carry, jnp.array(list(metrics), float), batch.genes, summary.info)


def _cast_like(leaf: Any, template: Array) -> Array:
    is_cast = getattr(leaf, "dtype", None) == template.dtype
    return leaf if is_cast else jnp.asarray(leaf, template.dtype)


def _to_fitness(spec: TrialSpec, score_table: Float[Array, "rows columns"]) -> Fitness:
    values, violations, a_priori_violations = split_score_table(score_table)
    return Fitness.of(values, violations[:, None], spec.sign).apply_a_priori_violation(
        a_priori_violations
    )
