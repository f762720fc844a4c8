"""The sizes of `Batch.outputs` on the host, where only the results reveal them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lemjax.algorithms.base import OutputSizes
from lemjax.trials.score import VECTOR_DTYPE, Score, ScoredRow

VARYING_LENGTH = -1
_COLUMN_MULTIPLE = 8  # so that problems of similar sizes share compiled code
_PADDING = OutputSizes(constraints=-1, residuals=0, a_priori_constraints=-1)


class OutputLayout(NamedTuple):
    """What the batches so far have shown about a problem.

    Attributes:
        is_constrained: Whether any point has had a constraint or a violation.
        lengths: The length of each vector. It is 0 until a point has had that vector, and
            `VARYING_LENGTH` once two have disagreed. Then the algorithm gets no columns for it.
    """

    is_constrained: bool = False
    lengths: OutputSizes = OutputSizes()

    @property
    def sizes(self) -> OutputSizes:
        """The padded number of columns for each vector."""
        lengths = (max(length, 0) for length in self.lengths)
        return OutputSizes(*(length + -length % _COLUMN_MULTIPLE for length in lengths))

    def include_batch(
        self, batch: Sequence[ScoredRow], a_priori: Sequence[bytes]
    ) -> "OutputLayout":
        """Returns the layout that also covers these scores and their a priori constraints."""
        scores = [score for _, score in batch]
        lengths = OutputSizes(*map(_merge_lengths, self.lengths, _list_vectors(scores, a_priori)))
        is_constrained = (
            self.is_constrained
            or bool(lengths.constraints or lengths.a_priori_constraints)
            or any(score.violation != 0 for score in scores)
        )
        return OutputLayout(is_constrained, lengths)

    def build_table(
        self, batch: Sequence[ScoredRow], a_priori: Sequence[bytes]
    ) -> Float[np.ndarray, "rows columns"] | None:
        """Returns the fields of `Outputs` side by side, or None if they have no columns."""
        if not any(sizes := self.sizes):
            return None
        table, start = np.full((len(batch), sum(sizes)), np.nan), 0
        fields = _list_vectors([score for _, score in batch], a_priori)
        for vectors, length, size, padding in zip(
            fields, self.lengths, sizes, _PADDING, strict=True
        ):
            for index, vector in enumerate(vectors):
                if size and len(vector) == length * VECTOR_DTYPE.itemsize:
                    table[index, start : start + length] = np.frombuffer(vector, VECTOR_DTYPE)
                    table[index, start + length : start + size] = padding
            start += size
        return table


def _list_vectors(scores: Sequence[Score], a_priori: Sequence[bytes]) -> list[Sequence[bytes]]:
    return [[s.constraints for s in scores], [s.residuals for s in scores], a_priori]


def _merge_lengths(length: int, vectors: Sequence[bytes]) -> int:
    lengths = {length, *(len(vector) // VECTOR_DTYPE.itemsize for vector in vectors)} - {0}
    return VARYING_LENGTH if len(lengths) > 1 else max(lengths, default=0)
