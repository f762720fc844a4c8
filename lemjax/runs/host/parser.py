"""Converts what an objective returns on the host to a `Score`."""

import copy
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from lemjax.runs.objective import (
    Outcome,
    check_aux,
    compute_violation,
    flatten_outcome,
    flatten_residuals,
    parse_value,
    to_float_array,
)
from lemjax.trials.outputs import reduce_constraints, reduce_residuals
from lemjax.trials.score import Score, encode_vector
from lemjax.utils.tree import tree_index
from lemjax.utils.validation import InputError


@dataclass(frozen=True)
class ScoreParser:
    """The settings that give an objective's output its meaning.

    Attributes:
        objective_count: The number of objectives, or None for a scalar objective.
        equality_tolerance: As in `minimize`.
        is_least_squares: Whether a value consists of residuals.
        keeps_vectors: Whether a successful evaluation's score holds its constraints and residuals.
    """

    objective_count: int | None
    equality_tolerance: float
    is_least_squares: bool
    keeps_vectors: bool

    def parse_score(self, output: Any) -> Score:
        """Converts one point's value or `Outcome`."""
        if not isinstance(output, Outcome):
            return self._parse_value(output)
        score = self._parse_value(output.value)
        if output.aux is not None:  # a copy, since the simulator may reuse its buffers
            score = score._replace(aux=copy.deepcopy(check_aux(output.aux)))
        if (constraints := flatten_outcome(output, self.equality_tolerance, np)) is None:
            return score
        if self.keeps_vectors and np.isfinite(score.value).all():
            score = score._replace(constraints=encode_vector(reduce_constraints(constraints, np)))
        return score.add_violation(compute_violation(constraints))

    def parse_scores(self, output: Any, point_count: int) -> list[Score]:
        """Converts a value or an `Outcome` for each point, or one `Outcome` of arrays."""
        count = self.objective_count
        values = output.value if isinstance(output, Outcome) else output
        values = np.asarray(values) if isinstance(values, jax.Array) else values
        if self.is_least_squares and not isinstance(values, list | np.ndarray):
            values = _split_points("residuals", jax.tree.leaves(values), point_count)
        has_length = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
        if not has_length or len(values) != point_count:
            actual = f"{len(values):,}" if has_length else f"{values!r:.60}"
            raise InputError(
                f"There are {point_count:,} points, so give {point_count:,} values, not {actual}."
            )
        if isinstance(output, Outcome):
            constraints = _split_field("constraints", output.constraints, point_count)
            equalities = _split_field("equalities", output.equalities, point_count)
            values = list(
                map(Outcome, values, constraints, equalities, _split_aux(output.aux, point_count))
            )
        elif count and getattr(values, "shape", ()) == (point_count, count):
            rows = to_float_array("The objective", values, np).tolist()
            return [Score(tuple(row)) for row in rows]
        elif isinstance(values, np.ndarray) and not self.is_least_squares:
            values = values.tolist()
        return list(map(self.parse_score, values))

    def _parse_value(self, value: Any) -> Score:
        count = self.objective_count
        if self.is_least_squares:
            return self._parse_residuals(value)
        # Python floats are the common case, and need no array.
        if isinstance(value, float) and not count:
            return Score(value)
        is_row = type(value) in (tuple, list) and len(value) == count
        if not (is_row and all(isinstance(entry, float) for entry in value)):
            value = parse_value(value, count, np).tolist()
        return Score(tuple(value) if count else value)

    def _parse_residuals(self, output: PyTree) -> Score:
        residuals = flatten_residuals(output, np)
        with np.errstate(over="ignore"):
            value = float(np.square(residuals).sum())
        if not (self.keeps_vectors and np.isfinite(value)):
            return Score(value)
        return Score(value, residuals=encode_vector(reduce_residuals(residuals, np)))


def _split_field(name: str, field: Any, point_count: int) -> list:
    """Splits a field of a batch's `Outcome`, which is an array, a dict of arrays or None."""
    if field is None:
        return [None] * point_count
    return _split_points(
        name, [*field.values()] if isinstance(field, dict) else [field], point_count
    )


def _split_aux(aux: Any, point_count: int) -> list:
    """Splits a batch's `aux`, which has an entry for each point, or is a dict of such values."""
    if aux is None:
        return [None] * point_count
    if isinstance(aux, dict):
        columns = {key: _split_aux(value, point_count) for key, value in aux.items()}
        return [{key: column[i] for key, column in columns.items()} for i in range(point_count)]
    if not (isinstance(aux, list) or getattr(aux, "ndim", 0) > 0) or len(aux) != point_count:
        raise InputError(
            f"A batch's aux holds {aux!r:.60}; use a list or an array with an entry for each of "
            f"its {point_count:,} points, or a dict of those."
        )
    return list(aux if isinstance(aux, list) else np.asarray(aux))


def _split_points(name: str, parts: list, point_count: int) -> list[list[np.ndarray]]:
    """Returns each point's row of every part."""
    arrays = [np.asarray(part) for part in parts]
    if any(array.shape[:1] != (point_count,) for array in arrays):
        raise InputError(f"A batch's {name} need one row for each of its {point_count:,} points.")
    return [tree_index(arrays, index) for index in range(point_count)]
