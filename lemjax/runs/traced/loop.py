"""The compiled loop over rounds, for objectives that JAX traces."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from lemjax.algorithms.base import MIN_EXPENSIVE_OPERATIONS, Batch, ScreeningAlgorithm
from lemjax.operators.screening import CandidateBuffer
from lemjax.results.status import Status
from lemjax.runs.traced.objective import TracedObjective
from lemjax.runs.traced.repair import TracedRepair
from lemjax.trials.history import HistoryBuffer
from lemjax.trials.stopping import MAX_REEVALUATIONS
from lemjax.trials.trial import (
    ASK_STREAM,
    NOISE_STREAM,
    REEVALUATION_STREAM,
    Trial,
    TrialSpec,
    TrialSummary,
)
from lemjax.utils.batching import get_trial_mask, reduce_any_trial, update_if
from lemjax.utils.packing import PackedTree
from lemjax.utils.tree import pytree, static, tree_broadcast, tree_index

# The two uses of `REEVALUATION_STREAM`, which must not share their noise.
_FINAL_SUBSTREAM, _CONFIRMATION_SUBSTREAM = range(2)


@pytree
class _Carry:
    trial: Trial
    remaining_rounds: Int[Array, ""]
    buffer: CandidateBuffer | None = None  # a batch that the next round continues to fill


@pytree
class Loop:
    """The program of one trial. Its callers map each public method over trials.

    Attributes:
        spec: What the trials share.
        objective: The traced objective and constraints.
        confirms_target: Whether the objective is noisy and has a target.
        chunk_length: Rounds between two tests of the loop's predicate. In a chunk, a filter makes
            one pass in each round, and the methods must run under `vmap`, which turns branches
            into selects. With None, a filter loops inside the round until its batch is full.
        repair: The a priori constraints, if the algorithm's proposals are repaired.
    """

    spec: TrialSpec
    objective: TracedObjective
    confirms_target: bool = static()
    chunk_length: int | None = static(default=None)
    repair: TracedRepair | None = None

    def init_trial(self, trial_index: Int[Array, ""]) -> Trial:
        return self.spec.init_trial(trial_index)

    def run_rounds(self, trial: Trial, max_rounds: Int[Array, ""]) -> tuple[Trial, TrialSummary]:
        """Runs until a stop rule holds, or until `max_rounds` batches have been filled."""
        if self.chunk_length:
            trial = self._run_chunks(trial, max_rounds)
        else:
            trial = jax.lax.while_loop(
                lambda carry: reduce_any_trial(self._is_active(carry)),
                lambda carry: self._run_round(carry, get_trial_mask(self._is_active(carry))),
                _Carry(trial, max_rounds),
            ).trial
        return trial, self.spec.summarize_trial(trial)

    def finalize_trial(self, trial: Trial) -> Trial:
        """Reevaluates an ended trial's incumbent, if it is noisy or was never evaluated."""
        count = self.spec.count_final_reevaluations(trial)
        return self._reevaluate_incumbent(trial, count, _FINAL_SUBSTREAM)

    def _is_active(self, carry: _Carry) -> Bool[Array, ""]:
        is_running = self.spec.compute_status(carry.trial) == Status.RUNNING.code
        return is_running & (carry.remaining_rounds > 0)

    def _create_buffer(self, trial: Trial) -> CandidateBuffer | None:
        """Returns None unless the algorithm screens candidates, and has not overridden `ask`."""
        algorithm: Any = self.spec.algorithm
        if type(algorithm).ask is ScreeningAlgorithm.ask and algorithm.has_filter(self.spec.space):
            return CandidateBuffer.create(trial.state.population)
        return None

    def _run_chunks(self, trial: Trial, max_rounds: Int[Array, ""]) -> Trial:
        def run_round(packed: PackedTree, _: None) -> tuple[PackedTree, PackedTree]:
            carry = packed.unpack()
            carry = self._run_round(carry, self._is_active(carry))
            write: Any = carry.trial.history  # a `DeferredWrite`
            return packed.pack(carry), PackedTree.of((write.slot, write.entry))

        def run_chunk(outer: tuple[PackedTree, HistoryBuffer]) -> tuple[PackedTree, HistoryBuffer]:
            packed, history = outer
            packed, writes = jax.lax.scan(run_round, packed, length=self.chunk_length)
            return packed, history.apply_writes(*writes.unpack())

        deferred: Any = trial.history.defer_writes()
        carry = _Carry(replace(trial, history=deferred), max_rounds, self._create_buffer(trial))
        # Packed, the counters of a trial are one array, which one kernel updates.
        packed, history = jax.lax.while_loop(
            lambda outer: reduce_any_trial(self._is_active(outer[0].unpack())),
            run_chunk,
            (PackedTree.of(carry), trial.history),
        )
        return replace(packed.unpack().trial, history=history)

    def _run_round(self, carry: _Carry, is_active: Bool[Array, ""]) -> _Carry:
        """Changes nothing in the trial unless it `is_active` and its batch is full."""
        spec, trial, buffer = self.spec, carry.trial, carry.buffer
        if buffer is None:
            batch, state = spec.propose_batch(trial)
        else:
            algorithm: Any = spec.algorithm
            key = trial.get_stream(ASK_STREAM).key()
            batch, state, buffer = algorithm.ask_with_buffer(spec.space, trial.state, key, buffer)
            batch = spec.project_batch(trial, batch)
            is_active, buffer = is_active & buffer.is_full, buffer.reset_if_full()
        trial = self._evaluate_batch(trial, batch, state, is_active)
        if self.confirms_target:
            trial = update_if(
                spec.needs_confirmation(trial) & is_active,
                lambda unconfirmed: self._reevaluate_incumbent(
                    unconfirmed, spec.stop.reserve, _CONFIRMATION_SUBSTREAM
                ),
                trial,
                is_cheap=self.chunk_length is not None,
            )
        return _Carry(trial, carry.remaining_rounds - is_active, buffer)

    def _evaluate_batch(
        self, trial: Trial, batch: Batch, state: PyTree, is_active: Bool[Array, ""]
    ) -> Trial:
        spec = self.spec
        prefix_length = self._count_rows_to_compute(batch.mask)
        if self.repair is not None:
            mask = batch.mask & ~spec.mark_known_rows(trial) & is_active
            genes, proposed_values = self.repair.repair_rows(batch.genes, mask, prefix_length)
            batch = replace(batch, genes=genes)
        fitness, a_priori_violation, outputs = self.objective.evaluate_batch(
            spec.space, batch.genes, trial.get_stream(NOISE_STREAM), spec.sign, prefix_length
        )
        if self.repair is not None:
            outputs = replace(outputs, a_priori_constraints=proposed_values)
        if any(spec.output_sizes):
            batch = replace(batch, outputs=outputs)
        if spec.algorithm.needs_gradient:
            gradient = self.objective.compute_gradient(
                spec.space, batch.genes, trial.get_stream(NOISE_STREAM), spec.sign
            )
            batch = replace(batch, gradient=gradient)
        return spec.finish_round(trial, state, batch, fitness, a_priori_violation, is_active)

    def _count_rows_to_compute(self, mask: Bool[Array, " rows"]) -> Int[Array, ""] | None:
        """Returns the length of the prefix to compute row by row, or None to vectorize all rows."""
        algorithm, program = self.spec.algorithm, self.objective.program
        if algorithm.has_prefix_mask:
            return mask.sum(dtype=jnp.int32)
        is_expensive = program.estimate_operation_count() >= MIN_EXPENSIVE_OPERATIONS
        if algorithm.has_short_batches and is_expensive:
            return (mask * jnp.arange(1, len(mask) + 1, dtype=jnp.int32)).max()
        return None

    def _reevaluate_incumbent(self, trial: Trial, count: Int[Array, ""], substream: int) -> Trial:
        spec = self.spec
        if self.repair is not None and spec.may_estimate:
            # A mean of feasible points need not be feasible.
            row = self.repair.repair_point(trial.best.genes, tree_index(trial.state.population, 0))
            trial = replace(trial, best=replace(trial.best, genes=row))
        genes = tree_broadcast(trial.best.genes, MAX_REEVALUATIONS if spec.noisy else 1)
        rng = trial.get_stream(REEVALUATION_STREAM).split(2)[substream].fold(trial.evaluations)
        samples = self.objective.evaluate_batch(spec.space, genes, rng, spec.sign).fitness
        return spec.record_reevaluations(trial, samples, count)
