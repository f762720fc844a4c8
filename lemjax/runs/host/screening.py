"""Applies the a priori constraints to the rows of a host-driven trial, and repairs them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lemjax.runs.host.codec import RowCodec
from lemjax.runs.objective import APrioriConstraints, compute_violation
from lemjax.runs.programs.host_program import call_on_host
from lemjax.spaces.layout import Genes
from lemjax.trials.outputs import reduce_constraints
from lemjax.trials.repair import (
    MAX_DIFFERENCE_GENES,
    RealGenes,
    RepairState,
    advance_repair,
    estimate_jacobian,
)
from lemjax.trials.score import encode_vector
from lemjax.trials.trial import TrialSpec


class ScreenedRow(NamedTuple):
    """The result of screening one point.

    Attributes:
        row: The point, which may have been repaired.
        violation: Its total violation of the a priori constraints.
        values: Those constraints at the original point, as an encoded row of `Outputs`.
    """

    row: bytes
    violation: float
    values: bytes


class RowScreener:
    """Calls the user's a priori constraints. A row's result depends on no other row.

    Attributes:
        can_repair: Whether the algorithm accepts repairs, and the space allows them.
    """

    def __init__(self, constraints: APrioriConstraints, spec: TrialSpec, codec: RowCodec) -> None:
        self._constraints, self._layout, self._codec = constraints, spec.space.layout, codec
        self._real_genes = RealGenes.of(spec.space)
        self.can_repair = (
            spec.algorithm.needs_outputs and 0 < self._real_genes.size <= MAX_DIFFERENCE_GENES
        )
        self._proposals: dict[bytes, ScreenedRow] = {}

    def screen_rows(self, rows: Sequence[bytes]) -> list[ScreenedRow]:
        """Repairs nothing."""
        vectors = self._compute_values(self._codec.decode_rows(rows)) if rows else []
        return [
            ScreenedRow(
                row, compute_violation(values), encode_vector(reduce_constraints(values, np))
            )
            for row, values in zip(rows, vectors, strict=True)
        ]

    def screen_proposals(self, rows: Sequence[bytes], repair: bool = True) -> list[ScreenedRow]:
        """Screens and repairs the rows, and caches the results until `clear_proposals`."""
        new_rows = [row for row in dict.fromkeys(rows) if row not in self._proposals]
        for entry in self.screen_rows(new_rows):
            self._proposals[entry.row] = self.repair_row(entry) if repair else entry
        return [self._proposals[row] for row in rows]

    def clear_proposals(self) -> None:
        self._proposals.clear()

    def repair_row(self, entry: ScreenedRow) -> ScreenedRow:
        """Returns `entry` itself if it is feasible or cannot be repaired."""
        if not (entry.violation and self.can_repair):
            return entry
        genes, real_genes = self._codec.decode_rows([entry.row]), self._real_genes
        (values,) = self._compute_values(genes)
        length, values = len(values), self._merge_constraints(values)
        state = RepairState.create(real_genes.read_point(genes, np)[0], len(values))
        jacobian = None
        while not state.is_done:
            if jacobian is not None:
                (values,) = self._evaluate_points(entry.row, state.point[None], length)
                # The previous Jacobian suffices to accept a feasible point.
                if (values <= 0).all() and (
                    final := self._advance(state, values, jacobian)
                ).is_done:
                    state = final
                    break
            jacobian = self._estimate_jacobian(entry.row, state.point, values, length)
            state = self._advance(state, values, jacobian)
        if not state.is_repaired:
            return entry
        (row,) = self._codec.encode_genes(real_genes.write_point(state.result[None], genes))
        return ScreenedRow(row, 0.0, entry.values)

    def _compute_values(self, genes: Genes) -> list[Float[np.ndarray, " entries"]]:
        points = self._layout.decode_points(genes)
        return [self._constraints.compute_values(point, np) for point in points]

    @np.errstate(all="ignore")
    def _merge_constraints(self, values: np.ndarray) -> Float[np.ndarray, "*rows columns"]:
        return self._real_genes.merge_constraints(values, np)

    def _evaluate_points(
        self, row: bytes, points: Float[np.ndarray, "points size"], length: int
    ) -> Float[np.ndarray, "points columns"]:
        """Replaces `row`'s real genes by each of `points`. A vector of another `length` is NaN."""
        template = self._codec.decode_rows([row], np.zeros(len(points), int))
        vectors = self._compute_values(self._real_genes.write_point(points, template))
        table = [vector if len(vector) == length else np.full(length, np.nan) for vector in vectors]
        return self._merge_constraints(np.array(table))

    def _estimate_jacobian(
        self, row: bytes, point: np.ndarray, values: Float[np.ndarray, " columns"], length: int
    ) -> Float[np.ndarray, "columns size"]:
        neighbors = call_on_host(RealGenes.compute_neighbors, self._real_genes, point)
        size = len(point)
        points = np.where(np.eye(size, dtype=bool), neighbors[:, None], point).reshape(-1, size)
        neighbor_values = self._evaluate_points(row, points, length).reshape(2, size, -1)
        with np.errstate(all="ignore"):
            return estimate_jacobian(values, neighbor_values, neighbors - point, np)

    def _advance(self, state: RepairState, values: np.ndarray, jacobian: np.ndarray) -> RepairState:
        return call_on_host(advance_repair, self._real_genes, state, values, jacobian)
