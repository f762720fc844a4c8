"""The value and the constraint violation of one point on the host."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

VECTOR_DTYPE = np.dtype("<f8")


class Score(NamedTuple):
    """One point's result, in the user's sign.

    Attributes:
        value: A float, or a tuple with one for each objective.
        violation: The sum of the positive constraint values of an evaluated point.
        a_priori_violation: That of the a priori constraints (`constraints=`) alone. It is positive
            only for a point that they screened out, whose `value` is a placeholder.
        constraints: Its row of `Outputs.constraints`, from `encode_vector`. Empty if unknown.
        residuals: Its row of `Outputs.residuals`, likewise.
        aux: The `aux` of its `Outcome`.
        error: Why the evaluation failed, if it raised an exception or timed out.
    """

    value: Any
    violation: float = 0.0
    a_priori_violation: float = 0.0
    constraints: bytes = b""
    residuals: bytes = b""
    aux: Any = None
    error: str | None = None

    @property
    def has_failed(self) -> bool:
        return not np.isfinite(self.value).all()

    def drop_vectors(self) -> "Score":
        return self._replace(constraints=b"", residuals=b"")

    def add_violation(self, violation: float) -> "Score":
        return self._replace(violation=self.violation + violation)

    @staticmethod
    def create_unevaluated(objective_count: int | None, a_priori_violation: float = 0.0) -> "Score":
        return Score((0.0,) * objective_count if objective_count else 0.0, 0.0, a_priori_violation)

    @staticmethod
    def create_failed(objective_count: int | None, error: str) -> "Score":
        return Score((math.nan,) * objective_count if objective_count else math.nan, error=error)

    @staticmethod
    def from_row(row: Sequence[float]) -> "Score":
        """Reads a row of `build_score_table`."""
        *values, violation, a_priori_violation = row
        return Score(tuple(values) if len(values) > 1 else values[0], violation, a_priori_violation)


# A point, as the bytes of `RowCodec`, with its score.
type ScoredRow = tuple[bytes, Score]


def encode_vector(vector: Float[np.ndarray, " entries"]) -> bytes:
    return vector.astype(VECTOR_DTYPE, copy=False).tobytes()


def build_score_table(
    scores: Sequence[Score], objective_count: int | None
) -> Float[np.ndarray, "rows columns"]:
    """Returns a row for each score: its values, its violation and its a priori violation."""
    rows = ((*score.value, *score[1:3]) if objective_count else score[:3] for score in scores)
    entries = np.fromiter(itertools.chain.from_iterable(rows), float)
    return entries.reshape(-1, (objective_count or 1) + 2)


def split_score_table(
    table: Float[Any, "rows columns"],
) -> tuple[Float[Any, " rows *objectives"], Float[Any, " rows"], Float[Any, " rows"]]:
    """Returns the values, the violations and the a priori violations of a NumPy or JAX table."""
    values = table[:, 0] if table.shape[1] == 3 else table[:, :-2]
    return values, table[:, -2], table[:, -1]
