"""A host-driven trial's evaluations, decoded only when they are read."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Float

from lemjax.results.evaluated import Evaluated
from lemjax.runs.host.codec import RowCodec
from lemjax.trials.score import ScoredRow
from lemjax.trials.trial import TrialSpec
from lemjax.utils.validation import set_frozen_fields


class EvaluationLog(Evaluated):
    """A lazy view of the current entries of an append-only list.

    Creating one takes constant time, so a result can be read after every round of a long run.
    """

    _entries: list[ScoredRow]
    _length: int
    _codec: RowCodec
    _spec: TrialSpec

    def __init__(self, entries: list[ScoredRow], codec: RowCodec, spec: TrialSpec) -> None:
        set_frozen_fields(self, _entries=entries, _length=len(entries), _codec=codec, _spec=spec)

    def __len__(self) -> int:
        return self._length

    @functools.cached_property
    def points(self) -> list[Any]:  # type: ignore[override]
        rows = [row for row, _ in self._entries[: self._length]]
        return self._spec.space.layout.decode_points(self._codec.decode_rows(rows)) if rows else []

    @functools.cached_property
    def values(self) -> Float[np.ndarray, " points *objectives"]:
        values = np.array([score.value for _, score in self._entries[: self._length]])
        return values.reshape(self._length, *np.shape(self._spec.sign))

    @functools.cached_property
    def violations(self) -> Float[np.ndarray, " points"]:
        return np.array([score.violation for _, score in self._entries[: self._length]])

    @functools.cached_property
    def aux(self) -> list[Any]:  # type: ignore[override]
        return [score.aux for _, score in self._entries[: self._length]]

    @functools.cached_property
    def errors(self) -> list[str | None]:  # type: ignore[override]
        return [score.error for _, score in self._entries[: self._length]]
