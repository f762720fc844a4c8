"""One trial whose points the host evaluates: the core of `Optimizer` and of external runs."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from lemjax.results.evaluated import Evaluated
from lemjax.results.status import Status
from lemjax.runs.host.log import EvaluationLog
from lemjax.runs.host.outputs import OutputLayout
from lemjax.runs.host.pending import PendingEvaluations
from lemjax.runs.host.screening import RowScreener
from lemjax.runs.host.stepper import Stepper, init_trial
from lemjax.runs.initial import EncodedPoints
from lemjax.runs.objective import APrioriConstraints
from lemjax.storage.typed_keys import fetch_leaf
from lemjax.trials.score import Score, ScoredRow
from lemjax.trials.stopping import MAX_REEVALUATIONS, count_reevaluations
from lemjax.trials.trial import Trial, TrialSpec, TrialSummary

VECTOR_CACHE_LENGTH = 2048  # the latest evaluations, whose scores keep their vectors
MAX_FAILED_DRAWS = 10  # consecutive alternative batches with no new feasible point
# While repairs give no new point, only the first generations and every so many later ones are
# repaired. That happens with impossible constraints, and around an optimum at a vertex.
_FAILED_REPAIR_PERIOD = 16
# A round goes on without a point once later ones have filled this many requests or rounds.
MAX_WAIT_FACTOR = 4
_STATUS_BY_CODE = list(Status)


class HostDriver:
    """Adapts an algorithm's fixed-shape batches to requests and results of any size and order.

    Points are rows of `RowCodec`. Results are buffered, and reach the compiled step only when they
    may complete a round or meet a stop rule. Call `start_trial` or `resume_trial` first.

    Attributes:
        build_spec: Returns the `TrialSpec` for a problem with the given outputs.
        output_layout: The outputs so far, if the algorithm has `needs_outputs`.
        spec: The `TrialSpec` for `output_layout`.
        stepper: The trial's compiled steps.
        log: Every evaluation, in the order told.
        initial_evaluations: The values that came with `initial`.
        aux_by_row: The latest `aux` of each point that has had one.
        pending: The current round's points, and any drawn ahead to fill a request.
        running: For each point that is being evaluated asynchronously, oldest first, the index of
            the round in which each of its evaluations started.
        reevaluations: The samples so far of a reevaluation of the incumbent.
        finalized_at: The length of `log` when the incumbent last got its final value, or -1.
        stop_status: The argument of the first `stop_trial`, or None.
    """

    def __init__(
        self,
        build_spec: Callable[[OutputLayout], TrialSpec],
        trial_index: int,
        constraints: APrioriConstraints | None,
    ) -> None:
        self.build_spec, self.output_layout = build_spec, OutputLayout()
        self.spec = spec = build_spec(self.output_layout)
        self.stepper = Stepper(spec, init_trial(spec, trial_index), spec.algorithm.needs_outputs)
        self._screener = RowScreener(constraints, spec, self.stepper.codec) if constraints else None
        self.log: list[ScoredRow] = []
        self.initial_evaluations: list[ScoredRow] = []
        self.aux_by_row: dict[bytes, Any] = {}
        self.pending = PendingEvaluations(spec.noisy)
        self.running: dict[bytes, list[int]] = {}
        self.reevaluations: list[ScoredRow] = []
        self.finalized_at = -1
        self.stop_status: Status | None = None
        self._max_reevaluations = MAX_REEVALUATIONS
        self._score_cache: dict[bytes, Score] = {}  # empty under noise
        # Two buffers for `Stepper.run_step`.
        self._evaluated_buffer: list[ScoredRow] = []
        self._uncounted_buffer: list[ScoredRow] = []
        self._requested_reevaluations = 0
        self._max_request_size = 0
        self._needs_advance = True
        self._cardinality = math.inf if spec.noisy else spec.space.layout.count_values()

    def start_trial(
        self,
        initial_points: EncodedPoints | None,
        initial_aux: Sequence[Any] | None = None,
        previous_log: Sequence[ScoredRow] = (),
    ) -> None:
        """`previous_log` holds an earlier run's evaluations, which count against the budget."""
        self.log = list(previous_log)
        failure_count = sum(score.has_failed for _, score in previous_log)
        self._set_counts(evaluations=len(previous_log), failures=failure_count)
        if initial_points is not None:
            known = np.flatnonzero(initial_points.is_known)
            rows = self.stepper.codec.encode_genes(initial_points.genes, known)
            table = np.column_stack([initial_points.values, initial_points.violations])[known]
            scores = [Score.from_row([*entries, 0.0]) for entries in table.tolist()]
            if initial_aux is not None:
                pairs = zip(scores, known.tolist(), strict=True)
                scores = [score._replace(aux=initial_aux[index]) for score, index in pairs]
            self.initial_evaluations = list(zip(rows, scores, strict=True))
            self._uncounted_buffer += self.initial_evaluations
        self._cache_scores(self.initial_evaluations + self.log)
        self.stepper.run_step()
        self._enqueue_proposals(dict(self.initial_evaluations))

    def resume_trial(
        self, trial: Trial, layout: OutputLayout, rows: list[bytes], scores: list[Score | None]
    ) -> None:
        """Restores `trial` and `pending`. Set `log` and `initial_evaluations` first."""
        self.output_layout, self.spec = layout, self.build_spec(layout)
        is_provisional = self.spec.algorithm.needs_outputs and not trial.rounds
        self.stepper = Stepper(self.spec, trial, is_provisional)
        self._cache_scores(self.initial_evaluations + self.log)
        self.pending.extend(rows, scores)
        self.stepper.run_step()

    @property
    def status(self) -> Status:
        """`RUNNING` for as long as there is a point to evaluate, including reevaluations."""
        self._advance_rounds()
        return Status.RUNNING if self._requested_reevaluations else self._get_search_status()

    def ask(self, count: int | None, min_count: int = 0) -> list[bytes]:
        """Returns `count` waiting rows, or if that is None, all and at least `min_count`.

        There are fewer if the budget or the new points run out, or during a reevaluation.
        """
        if self.status != Status.RUNNING:
            return []
        if self._requested_reevaluations:
            missing_count = self._requested_reevaluations - len(self.reevaluations)
            return ([self.find_best_row()] * missing_count)[:count]
        self._max_request_size = max(self._max_request_size, count or min_count)
        self._fill_queue(count or min_count)
        remaining = self._count_remaining()
        return self.pending.list_waiting(min(count or remaining, remaining))

    def tell(self, rows: Sequence[bytes], scores: Sequence[Score]) -> None:
        self._advance_rounds()
        evaluations = list(zip(rows, scores, strict=True))
        self.log += evaluations
        self._cache_scores(evaluations)
        if self.spec.algorithm.needs_outputs:
            self._drop_old_vectors(len(evaluations))
        if self._requested_reevaluations:
            evaluations = self._extract_reevaluations(evaluations)
        self._evaluated_buffer += evaluations
        self._assign_scores(evaluations)
        sign, target = self.spec.sign, float(self.spec.stop.target)
        self._needs_advance = (
            bool(self._requested_reevaluations)
            or self._is_round_complete()
            or self._count_remaining() <= 0
            or self._is_exhausted()
            or (target > -math.inf and any(sign * score.value <= target for score in scores))
        )

    def compute_unscreened_violations(self, rows: Sequence[bytes]) -> dict[int, float]:
        """Returns, by index, the a priori violations of the rows that are not in `pending`."""
        if self._screener is None:
            return {}
        indices = [index for index, row in enumerate(rows) if row not in self.pending]
        screened = self._screener.screen_rows([rows[index] for index in indices])
        return {index: entry.violation for index, entry in zip(indices, screened, strict=True)}

    def list_queue(self) -> tuple[list[bytes], list[Score | None]]:
        """Returns the rows and scores that `resume_trial` takes."""
        return self.pending.rows, self.pending.scores

    def find_best_row(self) -> bytes:
        """Returns the incumbent to reevaluate. An estimated one may need a repair."""
        row, spec = self.stepper.get_best_row(), self.spec
        if self._screener is None or not (spec.may_estimate and self._screener.can_repair):
            return row
        (entry,) = self._screener.screen_proposals([row])
        return self.stepper.list_population()[0][0] if entry.violation else entry.row

    def stop_trial(self, status: Status) -> None:
        """Ends the search, unless a stop rule has. A noisy incumbent is still reevaluated."""
        if self.stop_status is None:
            self.stop_status, self._needs_advance = status, True
            if status == Status.MAX_TIME:  # to bound the delay at about a tenth of the run
                self._max_reevaluations = int(count_reevaluations(len(self.log)))

    def decode_points(self, rows: Sequence[bytes]) -> list[Any]:
        return (
            self.spec.space.layout.decode_points(self.stepper.codec.decode_rows(rows))
            if rows
            else []
        )

    def fetch_state(self) -> tuple[Trial, TrialSummary, Evaluated]:
        """Returns the trial and its summary as NumPy arrays, and its evaluations so far."""
        status = self.status
        self.flush_buffers()
        summary = self.stepper.summary._replace(status=status.code)
        trial = replace(self.stepper.trial, evaluations=np.int32(len(self.log)))  # type: ignore[arg-type]
        trial, summary = jax.tree.map(fetch_leaf, (trial, summary))
        return trial, summary, EvaluationLog(self.log, self.stepper.codec, self.spec)

    def flush_buffers(
        self, batch: list[ScoredRow] | None = None, outputs: np.ndarray | None = None
    ) -> None:
        """Passes the buffered results to the trial, and tells the algorithm `batch`, if any."""
        if self._evaluated_buffer or self._uncounted_buffer or batch is not None:
            self.stepper.run_step(self._evaluated_buffer, self._uncounted_buffer, batch, outputs)
            self._evaluated_buffer, self._uncounted_buffer = [], []

    def _set_counts(self, **counts: int) -> None:
        arrays: dict[str, Any] = {name: np.int32(count) for name, count in counts.items()}
        self.stepper.trial = replace(self.stepper.trial, **arrays)

    def _count_remaining(self) -> int:
        return int(self.spec.stop.count_remaining(len(self.log)))

    def _cache_scores(self, evaluations: Sequence[ScoredRow]) -> None:
        self.aux_by_row.update((row, s.aux) for row, s in evaluations if s.aux is not None)
        if not self.spec.noisy:
            self._score_cache.update(evaluations)

    def _drop_old_vectors(self, new_count: int) -> None:
        """Keeps only those of the last `VECTOR_CACHE_LENGTH` evaluations, to bound memory."""
        stop = len(self.log) - VECTOR_CACHE_LENGTH
        for index in range(max(stop - new_count, 0), stop):
            row, score = self.log[index]
            self.log[index] = row, score.drop_vectors()
            if self._score_cache.get(row) is score:
                self._score_cache[row] = self.log[index][1]

    def _assign_scores(self, evaluations: list[ScoredRow]) -> None:
        self.pending.assign_scores(evaluations)

    def _is_round_complete(self) -> bool:
        size = len(self.stepper.proposals)
        # Without this limit, one point that is never told would block all later rounds.
        max_count = size + MAX_WAIT_FACTOR * max(size, self._max_request_size)
        if not self.pending.has_ready(size) and self.pending.scored_count > max_count:
            self.pending.remove_waiting(size)
        return self.pending.has_ready(size)

    def _list_batch(self) -> list[ScoredRow]:
        """Returns the results of a complete round."""
        return self.pending.list_ready(len(self.stepper.proposals))

    def _remove_batch(self, batch: list[ScoredRow]) -> None:
        self.pending.remove_ready(len(batch))

    def _is_exhausted(self) -> bool:
        return len(self._score_cache) >= self._cardinality

    def _get_search_status(self) -> Status:
        """Returns the status of the last step, or one that only the host detects."""
        status = _STATUS_BY_CODE[self.stepper.summary.status]
        if status in (Status.RUNNING, Status.STALLED) and self._is_exhausted():
            return Status.EXHAUSTED
        return self.stop_status if self.stop_status and status == Status.RUNNING else status

    def _advance_rounds(self) -> None:
        """Runs rounds until one needs an evaluation or a stop rule holds."""
        while self._needs_advance:
            was_running = _STATUS_BY_CODE[self.stepper.summary.status] == Status.RUNNING
            if was_running and self._is_round_complete():
                self._finish_round()
            self.flush_buffers()
            if self.reevaluations and self.reevaluations[0][0] != self.find_best_row():
                # A better point was told meanwhile, so these become ordinary evaluations.
                self._evaluated_buffer, self.reevaluations = self.reevaluations, []
                continue
            has_ended = self._get_search_status() != Status.RUNNING
            required_count = self._count_required_reevaluations(has_ended)
            self._requested_reevaluations = min(required_count, self._max_reevaluations)
            if self.reevaluations and len(self.reevaluations) >= self._requested_reevaluations:
                self._finish_reevaluation(has_ended)
            elif has_ended or self._requested_reevaluations:
                self._needs_advance = False
            else:
                self._enqueue_proposals(self._score_cache)
                self._needs_advance = self._is_round_complete()

    def _finish_round(self) -> None:
        """Tells the algorithm the round's batch, after adapting it to any new kind of output."""
        batch, outputs = self._list_batch(), None
        if self.spec.algorithm.needs_outputs:
            a_priori = self._list_a_priori_values(batch, self.stepper.proposals)
            layout = self.output_layout.include_batch(batch, a_priori)
            if self.stepper.is_provisional or layout != self.output_layout:
                self._specialize_algorithm(layout)
                if self._is_round_complete():  # the new state may request more rows
                    self._finish_round()
                return
            outputs = layout.build_table(batch, a_priori)
        self._remove_batch(batch)
        self.flush_buffers(batch, outputs)
        if self._screener is not None:
            self._screener.clear_proposals()

    def _specialize_algorithm(self, layout: OutputLayout) -> None:
        is_unchanged = layout == self.output_layout
        self.output_layout, self.spec = layout, self.build_spec(layout)
        if is_unchanged:
            self.stepper = Stepper(self.spec, self.stepper.trial)
            self.stepper.run_step()
            return
        population = [
            (row, self._score_cache.get(row, score))
            for row, score in self.stepper.list_population()
        ]
        outputs = layout.build_table(population, self._list_a_priori_values(population, []))
        self.stepper = self.stepper.rebuild_state(self.spec, population, outputs)

    def _list_a_priori_values(
        self, batch: Sequence[ScoredRow], proposals: Sequence[bytes]
    ) -> list[bytes]:
        """Returns the constraints at the proposal that each row came from, or else at the row."""
        if self._screener is None:
            return []
        screened = self._screener.screen_proposals(proposals[: len(batch)])
        return [
            (entry if entry and entry.row == row else self._screener.screen_rows([row])[0]).values
            for (row, _), entry in itertools.zip_longest(batch, screened)
        ]

    def _count_required_reevaluations(self, has_ended: bool) -> int:
        if has_ended and self.finalized_at == len(self.log):
            return 0
        if self.stepper.needs_confirmation:
            return int(self.spec.stop.reserve)
        return self.stepper.final_reevaluation_count if has_ended else 0

    def _finish_reevaluation(self, has_ended: bool) -> None:
        if has_ended and not self.stepper.needs_confirmation:
            self.finalized_at = len(self.log)
        rows, scores = zip(*self.reevaluations, strict=True)
        self.stepper.record_reevaluations(rows[0], scores)
        self.reevaluations = []
        self.stepper.run_step()

    def _extract_reevaluations(self, evaluations: list[ScoredRow]) -> list[ScoredRow]:
        """Moves the requested samples of the incumbent to `reevaluations`, and returns the rest."""
        best_row = self.find_best_row()
        others: list[ScoredRow] = []
        for row, score in evaluations:
            is_sample = row == best_row and len(self.reevaluations) < self._requested_reevaluations
            (self.reevaluations if is_sample else others).append((row, score))
        return others

    def _enqueue_proposals(self, known_scores: Mapping[bytes, Score]) -> None:
        """Completes the round in `pending`. Known and screened-out rows need no evaluation."""
        rows = self.stepper.proposals[len(self.pending) :]
        scores = list(map(known_scores.get, rows))
        if self._screener is not None:
            period_count, offset = divmod(self.stepper.summary.generation, _FAILED_REPAIR_PERIOD)
            is_productive = bool(self.log) and self.stepper.idle_rounds < 2
            repair = is_productive or period_count <= 0 or offset == 0
            screened = self._screener.screen_proposals(rows, repair)
            for index, (row, violation, _) in enumerate(screened):
                if scores[index] is None and violation > 0:
                    scores[index] = score = Score.create_unevaluated(
                        self.spec.objective_count, violation
                    )
                    self._uncounted_buffer.append((row, score))
                elif scores[index] is None:
                    rows[index], scores[index] = row, known_scores.get(row)
        self.pending.extend(rows, scores)

    def _fill_queue(self, count: int) -> None:
        """Draws further new and feasible points, until `count` are waiting."""
        failed_draws = 0
        while failed_draws < MAX_FAILED_DRAWS:
            missing_count = count - len(self.pending.list_waiting(count))
            if not missing_count:
                return
            attempt = len(self.pending) * MAX_FAILED_DRAWS + failed_draws + 1
            rows = self.stepper.propose_alternatives(attempt)
            previous_length = len(self.pending)
            for row in itertools.islice(self._filter_alternatives(rows), missing_count):
                self.pending.extend([row], [None])
            failed_draws = 0 if len(self.pending) > previous_length else failed_draws + 1

    def _is_new_row(self, row: bytes) -> bool:
        return self.spec.noisy or not (row in self._score_cache or row in self.pending)

    def _filter_alternatives(self, rows: list[bytes]) -> Iterator[bytes]:
        """Yields the new and feasible rows. It is lazy, since a repair takes time."""
        is_new = self._is_new_row
        if self._screener is None:
            return filter(is_new, rows)
        screened = self._screener.screen_rows(list(filter(is_new, rows)))
        repaired = map(self._screener.repair_row, screened)
        return (entry.row for entry in repaired if not entry.violation and is_new(entry.row))
