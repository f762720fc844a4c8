"""A host-driven trial whose rounds take results in the order of their completion."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from lemjax.results.status import Status
from lemjax.runs.host.driver import MAX_FAILED_DRAWS, MAX_WAIT_FACTOR, HostDriver
from lemjax.runs.host.outputs import OutputLayout
from lemjax.trials.score import Score, ScoredRow
from lemjax.trials.trial import Trial
from lemjax.utils.validation import MAX_COUNT


class AsynchronousDriver(HostDriver):
    """Proposes a new point at any time, and completes a round with whichever results arrive.

    `pending` holds only the round's own proposals. Once all are running, further points are the
    algorithm's alternatives. Their results, and those from earlier rounds, are spare results, which
    replace the proposals that are still running when the round completes.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._round_index = self._attempt_count = 0
        self._own_result_count = 0  # the proposals that have been evaluated in this round
        # The spare results of points from this round, and from earlier ones.
        self._current_results: list[ScoredRow] = []
        self._outdated_results: list[ScoredRow] = []
        self._alternatives: Iterator[bytes] = iter(())

    @property
    def running_count(self) -> int:
        return sum(map(len, self.running.values())) if self.spec.noisy else len(self.running)

    def resume_trial(
        self, trial: Trial, layout: OutputLayout, rows: list[bytes], scores: list[Score | None]
    ) -> None:
        super().resume_trial(trial, layout, rows, scores)
        size = len(self.stepper.proposals)
        self.pending.clear()
        self.pending.extend(rows[:size], scores[:size])
        spare = zip(rows[size:], scores[size:], strict=True)
        self._outdated_results = [(row, score) for row, score in spare if score is not None]

    def list_queue(self) -> tuple[list[bytes], list[Score | None]]:
        spare = self._list_spare_results()
        rows, scores = super().list_queue()
        return [*rows, *(row for row, _ in spare)], [*scores, *(score for _, score in spare)]

    def ask(self, count: int | None, min_count: int = 0) -> list[bytes]:
        """Returns up to `count` rows that are not running, or by default one, and marks them so."""
        if self.status != Status.RUNNING:
            return []
        count = count or 1
        if self._requested_reevaluations:
            row = self.find_best_row()
            started_count = len(self.reevaluations) + len(self.running.get(row, ()))
            rows = [row] * min(self._requested_reevaluations - started_count, count)
            self.add_running(rows)
            return rows
        return list(itertools.islice(self._start_rows(), min(count, self._count_remaining())))

    def count_startable(self) -> int:
        """Returns how many evaluations can start within the budget, if all running ones finish."""
        self._advance_rounds()
        if not self._requested_reevaluations:
            return self._count_remaining() - self.running_count
        has_ended = self._get_search_status() != Status.RUNNING
        if has_ended and self.running.keys() - {self.find_best_row()}:
            return 0  # since one of the running points may become the incumbent
        return int(self.spec.stop.budget) - len(self.log) - self.running_count

    def compute_final_violation(self, row: bytes) -> float:
        """Returns the a priori violation of a row from `ask`. Only a reevaluation can have one."""
        violations = self._requested_reevaluations and self.compute_unscreened_violations([row])
        return violations[0] if violations else 0.0

    def list_awaited_rows(self) -> list[bytes]:
        """Returns the running rows whose results the trial can still use, oldest first."""
        if self.status != Status.RUNNING:
            return []
        return [self.find_best_row()] if self._requested_reevaluations else list(self.running)

    def add_running(self, rows: Sequence[bytes]) -> None:
        for row in rows:
            if self.spec.noisy:
                self.running.setdefault(row, []).append(self._round_index)
            else:
                self.running.setdefault(row, [self._round_index])

    def remove_running(self, rows: Sequence[bytes]) -> None:
        for row in rows:
            self._pop_start_round(row)

    def flush_buffers(self, batch: list[ScoredRow] | None = None, outputs: Any = None) -> None:
        self._share_running_rows()
        super().flush_buffers(batch, outputs)

    def _share_running_rows(self) -> None:
        size = self.spec.algorithm.population_size
        self.stepper.running_rows = list(itertools.islice(reversed(self.running), size))

    def _pop_start_round(self, row: bytes) -> int:
        """Ends one evaluation of `row`. One that was not running belongs to the current round."""
        start_rounds = self.running.get(row, [self._round_index])
        if len(start_rounds) == 1:
            self.running.pop(row, None)
        return start_rounds.pop(0)

    def _start_rows(self) -> Iterator[bytes]:
        """Yields the round's proposals and then alternatives, after marking each as running."""
        sources = self._iterate_proposals(), self._iterate_alternatives()
        has_newer_model = self._is_model_based() and bool(self._list_spare_results())
        for row in itertools.chain(*sources[:: -1 if has_newer_model else 1]):
            self.add_running([row])
            yield row

    def _iterate_proposals(self) -> Iterator[bytes]:
        return (row for row in self.pending.list_waiting(None) if row not in self.running)

    def _iterate_alternatives(self) -> Iterator[bytes]:
        failed_draws = 0
        while len(self._score_cache) + len(self.running) < self._cardinality:
            if (alternative := next(self._alternatives, None)) is not None:
                failed_draws = 0
                yield alternative
            elif failed_draws < MAX_FAILED_DRAWS:
                self._alternatives = self._draw_alternatives()
                failed_draws += 1
            else:
                return

    def _draw_alternatives(self) -> Iterator[bytes]:
        self._share_running_rows()
        self._attempt_count += 1
        # The length of the log makes a resumed round draw other alternatives than before.
        attempt = (len(self.log) * MAX_FAILED_DRAWS + self._attempt_count) % MAX_COUNT or 1
        if not self._is_model_based():
            return self._filter_alternatives(self.stepper.propose_alternatives(attempt))
        batch = self._list_batch()
        outputs = self.output_layout.build_table(
            batch, self._list_a_priori_values(batch, self.stepper.proposals)
        )
        rows = self.stepper.propose_alternatives(attempt, batch, outputs)
        # The next point depends on this one, and on any result that arrives meanwhile.
        return itertools.islice(self._filter_alternatives(rows), 1)

    def _is_model_based(self) -> bool:
        requirement = self.stepper.requirement
        return requirement is not None and requirement.is_model_based

    def _is_new_row(self, row: bytes) -> bool:
        return super()._is_new_row(row) and (self.spec.noisy or row not in self.running)

    def _extract_reevaluations(self, evaluations: list[ScoredRow]) -> list[ScoredRow]:
        previous_count = len(self.reevaluations)
        others = super()._extract_reevaluations(evaluations)
        self.remove_running([row for row, _ in self.reevaluations[previous_count:]])
        return others

    def _assign_scores(self, evaluations: list[ScoredRow]) -> None:
        for row, score in evaluations:
            is_current = self._pop_start_round(row) == self._round_index
            if row in self.pending:
                self.pending.assign_scores([(row, score)])
                self._own_result_count += 1
            else:
                results = self._current_results if is_current else self._outdated_results
                results.append((row, score))

    def _list_spare_results(self) -> list[ScoredRow]:
        if self.stepper.requirement is None:
            return self._outdated_results + self._current_results
        return self._current_results + self._outdated_results

    def _is_round_complete(self) -> bool:
        size, requirement = len(self.stepper.proposals), self.stepper.requirement
        if len(self.pending) < size:
            return False  # its proposals have not been screened yet
        if self.pending.has_ready(size):
            return True
        spare_count = len(self._current_results) + len(self._outdated_results)
        result_count = self.pending.scored_count + spare_count
        if requirement is None:
            return result_count >= size
        if None in self.pending.scores[: requirement.exact_count]:
            return spare_count >= MAX_WAIT_FACTOR * max(size, len(self.running))
        if result_count >= self.spec.algorithm.population_size:
            return True
        own_count = self.pending.scored_count
        if requirement.is_model_based:  # a known or screened-out point does not test the model
            own_count = self._own_result_count
        current_count = own_count + len(self._current_results)
        return own_count + spare_count > 0 and current_count >= requirement.current_count

    def _list_batch(self) -> list[ScoredRow]:
        """Returns the proposals that have a score, in their own rows, and spare results."""
        size, spare = len(self.stepper.proposals), iter(self._list_spare_results())
        own = zip(self.pending.rows[:size], self.pending.scores, strict=False)
        entries = [next(spare, None) if score is None else (row, score) for row, score in own]
        if self.stepper.requirement is not None:
            entries += itertools.islice(spare, self.spec.algorithm.population_size - size)
        return [entry for entry in entries if entry is not None]

    def _remove_batch(self, batch: list[ScoredRow]) -> None:
        size = len(self.stepper.proposals)
        own_count = sum(score is not None for score in self.pending.scores[:size])
        remaining = self._list_spare_results()[len(batch) - own_count :]
        if self.stepper.requirement is not None and self.stepper.requirement.exact_count:
            # Each such round can outlast many results, so the surplus would grow without bound.
            remaining.sort(key=lambda entry: self._compute_sort_key(entry[1]))
            del remaining[self.spec.algorithm.population_size :]
        self._current_results, self._outdated_results = [], remaining
        self.pending.clear()
        self._round_index += 1
        self._attempt_count = self._own_result_count = 0
        self._alternatives = iter(())

    def _compute_sort_key(self, score: Score) -> tuple:
        return score.has_failed, score.violation, self.spec.sign * score.value
