"""The queue of proposed points that the algorithm has not been told yet."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from lemjax.trials.score import Score, ScoredRow


class PendingEvaluations:
    """Scores may arrive in any order. They leave in the order in which the rows were proposed.

    Attributes:
        rows: The queued points.
        scores: Each one's score, or None while it is waiting for an evaluation.
        scored_count: The number of entries that have a score.
    """

    def __init__(self, noisy: bool) -> None:
        self._noisy = noisy
        self.rows: list[bytes] = []
        self.scores: list[Score | None] = []
        # The positions of each waiting row, counted from the start of the run. They are tuples of
        # ints, which the garbage collector need not track.
        self._positions: dict[bytes, tuple[int, ...]] = {}
        self._popped_count = self.scored_count = 0
        self._ready_count = 0  # all entries before this index have scores

    def __contains__(self, row: bytes) -> bool:
        """Whether `row` is waiting for an evaluation."""
        return row in self._positions

    def __len__(self) -> int:
        return len(self.rows)

    def extend(self, rows: Sequence[bytes], scores: Sequence[Score | None]) -> None:
        positions, start = self._positions, self._popped_count + len(self)
        for position, (row, score) in enumerate(zip(rows, scores, strict=True), start):
            if score is None:
                positions[row] = (*positions[row], position) if row in positions else (position,)
        self.rows += rows
        self.scores += scores
        self.scored_count += sum(score is not None for score in scores)

    def list_waiting(self, max_count: int | None) -> list[bytes]:
        """Returns the rows to evaluate. Without noise, a row that is queued twice appears once."""
        rows: Iterable[bytes] = self._positions
        if self._noisy:
            rows = (row for row, positions in self._positions.items() for _ in positions)
        return list(itertools.islice(rows, max_count))

    def assign_scores(self, evaluations: Sequence[ScoredRow]) -> None:
        """A row that was not requested replaces the first that is still waiting, or is appended."""
        unrequested = [
            (row, score) for row, score in evaluations if not self._resolve_row(row, row, score)
        ]
        for row, score in unrequested:
            if not self._resolve_row(next(iter(self._positions), b""), row, score):
                self.extend([row], [score])

    def has_ready(self, count: int) -> bool:
        """Whether the first `count` entries all have scores."""
        if not self._positions:
            self._ready_count = len(self)
        while self._ready_count < len(self) and self.scores[self._ready_count] is not None:
            self._ready_count += 1
        return self._ready_count >= count

    def list_ready(self, count: int) -> list[ScoredRow]:
        """Returns the first `count` entries. `has_ready(count)` must be true."""
        entries: list[Any] = list(zip(self.rows[:count], self.scores[:count], strict=True))
        return entries

    def remove_ready(self, count: int) -> None:
        del self.rows[:count], self.scores[:count]
        self._popped_count += count
        self._ready_count -= count
        self.scored_count -= count

    def remove_waiting(self, count: int) -> None:
        """Replaces each waiting entry among the first `count` by a later one with a score."""
        entries = list(zip(self.rows, self.scores, strict=True))
        later = [entry for entry in entries[count:] if entry[1] is not None]
        waiting = [entry for entry in entries[count:] if entry[1] is None]
        first = [later.pop(0) if entry[1] is None else entry for entry in entries[:count]]
        self.clear()
        self.extend(*zip(*first, *later, *waiting, strict=True))

    def clear(self) -> None:
        self.rows, self.scores, self._positions = [], [], {}
        self._popped_count = self._ready_count = self.scored_count = 0

    def _resolve_row(self, waiting_row: bytes, row: bytes, score: Score) -> bool:
        """Stores `row` and `score` in place of `waiting_row`, and returns whether that exists."""
        positions = self._positions.get(waiting_row, ())
        if self._noisy and len(positions) > 1:
            positions, self._positions[waiting_row] = positions[:1], positions[1:]
        elif positions:
            del self._positions[waiting_row]
        for position in positions:
            index = position - self._popped_count
            self.rows[index], self.scores[index] = row, score
        self.scored_count += len(positions)
        return bool(positions)
