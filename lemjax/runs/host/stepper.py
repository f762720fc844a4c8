"""One trial's compiled steps, for runs in which the host supplies the values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from lemjax.algorithms.base import RoundRequirement
from lemjax.runs import machine
from lemjax.runs.host import step
from lemjax.runs.host.codec import RowCodec
from lemjax.runs.host.step import Carry, StepControl, StepInput, StepMetrics, StepOutput
from lemjax.runs.programs.host_program import call_on_host, get_host_program
from lemjax.runs.programs.prefetch import cancel_prefetch, prefetch_segments
from lemjax.runs.programs.transfer import Vector, to_array, to_vector
from lemjax.spaces.layout import Genes
from lemjax.storage.schema import replace_generation
from lemjax.storage.typed_keys import fetch_leaf
from lemjax.trials.score import Score, ScoredRow, build_score_table
from lemjax.trials.stopping import MAX_REEVALUATIONS
from lemjax.trials.trial import Trial, TrialSpec, TrialSummary
from lemjax.utils.tree import tree_index


class _StepResult(NamedTuple):
    """A `StepOutput` whose carry is a list of its leaves, the last of which is the mask."""

    carry: list[Vector]
    metrics: Vector
    genes: Genes
    info: dict[str, np.ndarray]


def init_trial(spec: TrialSpec, trial_index: int) -> Trial:
    """Returns a new trial as NumPy arrays, or raises `InputError` if it does not fit in memory."""
    inputs = spec, np.int32(trial_index)
    program = get_host_program(TrialSpec.init_trial, *inputs)
    machine.check_memory(
        machine.COPIES_PER_ROUND * machine.count_bytes(program.output_shapes),
        machine.get_available_memory(machine.get_cpu_device()),
    )
    return program(*inputs)


class Stepper:
    """Holds one `Trial` on the CPU, and advances it with rows and scores.

    Attributes:
        is_provisional: Whether it cannot be told a batch. Its step then compiles quickly, and
            serves until the first results have shown which outputs the algorithm will get.
        codec: The format of the rows.
        running_rows: The points for `Algorithm.ask_with_pending`, which the caller may set.
        summary: The trial's summary. It and the following are set by `run_step`.
        proposals: The rows that the algorithm requests in this round.
        needs_confirmation: The value of `TrialSpec.needs_confirmation`.
        final_reevaluation_count: The value of `TrialSpec.count_final_reevaluations`.
        idle_rounds: The value of `Trial.idle_rounds`.
        requirement: The value of `Algorithm.get_round_requirement`.
    """

    _trial_structure: Any
    _proposal_structure: Any

    def __init__(self, spec: TrialSpec, trial: Trial, is_provisional: bool = False) -> None:
        self.is_provisional = is_provisional
        self.running_rows: Sequence[bytes] = ()
        self._size, self._objective_count = spec.algorithm.population_size, spec.objective_count
        self._has_prefix_mask = spec.algorithm.has_prefix_mask
        self._output_count = sum(spec.output_sizes)
        self._spec = spec
        self.codec = RowCodec(trial.state.population)
        self._proposal_indices = np.arange(0)  # in their batch
        spec, trial = jax.tree.map(fetch_leaf, (spec, trial))
        carry = Carry(trial, trial.state, np.zeros(self._size, bool))
        self._spec_vectors, self._carry = _to_vectors(spec), _to_vectors(carry)
        arguments = spec, carry, self._build_input(StepControl(), (), ())
        full_program = get_host_program(step.run_step, *arguments)
        self._program = full_program
        if is_provisional:
            self._program = get_host_program(step.run_provisional_step, *arguments)
        shapes: StepOutput = self._program.output_shapes
        self._trial_shapes, self._trial_structure = jax.tree.flatten(shapes.carry.trial)
        self._proposal_shapes, self._proposal_structure = jax.tree.flatten(shapes[2:])
        # A user's code is traced only in the user's thread.
        if not is_provisional or spec.revision is None:
            prefetch_segments(full_program, owner=self)

    @property
    def trial(self) -> Trial:
        """The trial as NumPy arrays. After setting it, call `run_step` to update the attributes."""
        return self._trial_structure.unflatten(map(to_array, self._carry, self._trial_shapes))

    @trial.setter
    def trial(self, trial: Trial) -> None:
        vectors = _to_vectors(trial)
        self._carry = [*vectors, *self._carry[len(vectors) :]]

    def run_step(
        self,
        evaluated: Sequence[ScoredRow] = (),
        uncounted: Sequence[ScoredRow] = (),
        batch: Sequence[ScoredRow] | None = None,
        outputs: Float[np.ndarray, "batch columns"] | None = None,
    ) -> None:
        """Records new rows, tells the algorithm a completed batch, and proposes the next.

        Args:
            evaluated: New rows that count against the budget.
            uncounted: New rows that do not: known initial values and screened-out points.
            batch: An entry for each of `proposals`, or None if the round is not complete. With a
                `requirement`, it may have any length up to the population size.
            outputs: The result of `OutputLayout.build_table` for `batch`.
        """
        new_rows = [*evaluated, *uncounted]
        for start in range(0, max(len(new_rows), 1), self._size):
            chunk = new_rows[start : start + self._size]
            chunk_batch = batch if start + self._size >= len(new_rows) else None
            evaluated_count = min(len(evaluated) - start, len(chunk))
            control = StepControl(len(chunk), evaluated_count, chunk_batch is not None)
            output = self._call_step(self._build_input(control, chunk, chunk_batch or (), outputs))
            self._carry = output.carry
        metrics = StepMetrics(*output.metrics.tolist())
        self.summary = TrialSummary(
            int(metrics.status),
            int(metrics.evaluations),
            int(metrics.generation),
            metrics.loss,
            output.info,
        )
        self.needs_confirmation = bool(metrics.needs_confirmation)
        self.final_reevaluation_count = int(metrics.final_reevaluation_count)
        self.idle_rounds = int(metrics.idle_rounds)
        exact_count, current_count = int(metrics.exact_count), int(metrics.current_count)
        requirement = RoundRequirement(exact_count, current_count, bool(metrics.is_model_based))
        self.requirement = requirement if exact_count >= 0 else None
        self._proposal_indices = np.flatnonzero(self._carry[-1])
        self.proposals = self.codec.encode_genes(output.genes, self._proposal_indices)

    def list_population(self) -> list[ScoredRow]:
        """Returns the algorithm's population, without the rows at its end that hold no result."""
        state, sign = self.trial.state, np.asarray(self._spec.sign)
        loss, objectives = state.fitness.loss, state.fitness.objectives
        has_value = np.isfinite(loss)
        violation = state.fitness.violation
        violation = np.where(has_value, 0, np.inf) if violation is None else violation
        is_screened = ~has_value & np.isfinite(violation)
        values = sign * (loss if objectives is None else objectives)
        table = np.column_stack(
            [values, np.where(has_value, violation, 0), np.where(is_screened, violation, 0)]
        )
        count = max(int(np.flatnonzero(has_value | is_screened).max(initial=0)) + 1, 2)
        rows = self.codec.encode_genes(state.population)
        return list(zip(rows, map(Score.from_row, table.tolist()), strict=True))[:count]

    def rebuild_state(
        self,
        spec: TrialSpec,
        population: Sequence[ScoredRow],
        outputs: Float[np.ndarray, "population columns"] | None,
    ) -> "Stepper":
        """Returns a stepper for `spec`, whose algorithm starts anew from `list_population`."""
        cancel_prefetch(owner=self)
        trial = self.trial
        state = call_on_host(TrialSpec.init_state, spec, trial.state.population)
        stepper = Stepper(spec, replace(trial, state=state))
        stepper.run_step()
        if trial.state.generation >= 0:
            # The step itself tells the population, since another program would take as long to
            # compile. Only the state that results is kept.
            mask = np.arange(self._size) < len(population)
            stepper._carry[-1] = mask
            stepper._proposal_indices = np.flatnonzero(mask)
            stepper.run_step(batch=population, outputs=outputs)
            state = replace_generation(stepper.trial.state, trial.state.generation)
            stepper.trial = replace(trial, state=state)
            stepper.run_step()
        return stepper

    def propose_alternatives(
        self,
        attempt: int,
        batch: Sequence[ScoredRow] = (),
        outputs: Float[np.ndarray, "batch columns"] | None = None,
    ) -> list[bytes]:
        """Returns other points that this round could have requested. The trial does not change.

        With a `batch`, they are those of the next round, had `run_step` been given that batch.
        """
        if self.summary.generation < 0:
            genes = call_on_host(step.sample_population, self._spec, self.trial, np.int32(attempt))
            return self.codec.encode_genes(genes)
        control = StepControl(has_batch=bool(batch), attempt=attempt)
        output = self._call_step(self._build_input(control, (), batch, outputs))
        if self._has_prefix_mask:  # then the rows after the prefix are candidates too
            return self.codec.encode_genes(output.genes)
        return self.codec.encode_genes(output.genes, np.flatnonzero(output.carry[-1]))

    def record_reevaluations(self, row: bytes, scores: Sequence[Score]) -> None:
        """Sets the incumbent to `row`, and its value to the mean of `scores`."""
        trial, genes = self.trial, tree_index(self.codec.decode_rows([row]), 0)
        trial = replace(trial, best=replace(trial.best, genes=genes))
        table = build_score_table(scores, self._objective_count)
        padded = table[np.arange(MAX_REEVALUATIONS) % len(scores)]
        count = np.int32(len(scores))
        self.trial = call_on_host(step.record_reevaluations, self._spec, trial, padded, count)

    def get_best_row(self) -> bytes:
        genes = jax.tree.map(lambda leaf: np.asarray(leaf)[None], self.trial.best.genes)
        return self.codec.encode_genes(genes)[0]

    def _call_step(self, inputs: StepInput) -> _StepResult:
        vectors = self._program.run([*self._spec_vectors, *self._carry, *_to_vectors(inputs)])
        length = len(self._carry)
        arrays = map(to_array, vectors[length + 1 :], self._proposal_shapes)
        genes, info = self._proposal_structure.unflatten(arrays)
        return _StepResult(vectors[:length], vectors[length], genes, info)

    def _build_input(
        self,
        control: StepControl,
        new_rows: Sequence[ScoredRow],
        batch: Sequence[ScoredRow],
        outputs: Float[np.ndarray, "batch columns"] | None = None,
    ) -> StepInput:
        unevaluated = Score.create_unevaluated(self._objective_count)
        running = [(row, unevaluated) for row in self.running_rows[: self._size - len(new_rows)]]
        new_rows, batch_indices = [*new_rows, *running], self._proposal_indices
        control = control._replace(running_count=len(running))
        if batch and len(batch) != len(batch_indices):
            control, batch_indices = (
                control._replace(prefix_length=len(batch)),
                np.arange(len(batch)),
            )
        entries = [*new_rows, *batch] or [(bytes(self.codec.row_bytes), unevaluated)]
        # For each row of the program's input, its entry. Padding repeats the first.
        source = np.zeros(2 * self._size, int)
        source[: len(new_rows)] = np.arange(len(new_rows))
        if batch:
            source[self._size + batch_indices] = np.arange(len(new_rows), len(entries))
        genes = self.codec.decode_rows([row for row, _ in entries], source)
        table = build_score_table([score for _, score in entries], self._objective_count)[source]
        output_table = None
        if self._output_count:
            output_table = np.full((self._size, self._output_count), np.nan)
            if batch:
                output_table[batch_indices] = outputs
        new_half, batch_half = np.s_[: self._size], np.s_[self._size :]
        return StepInput(
            StepControl(*np.array(control, np.int32))._replace(
                has_batch=np.bool_(control.has_batch)
            ),
            *tree_index((genes, table), new_half),
            *tree_index((genes, table), batch_half),
            output_table,
        )


def _to_vectors(tree: PyTree) -> list[Vector]:
    return list(map(to_vector, jax.tree.leaves(tree)))
