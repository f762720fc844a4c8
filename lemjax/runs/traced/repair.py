"""Repairs a batch inside the compiled loop, with derivatives from autodiff."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.runs.objective import APrioriConstraints
from lemjax.runs.traced.objective import map_prefix
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.trials.outputs import reduce_constraints
from lemjax.trials.repair import (
    MAX_DIFFERENCE_GENES,
    RealGenes,
    RepairState,
    advance_repair,
    estimate_jacobian,
)
from lemjax.utils.batching import update_if
from lemjax.utils.program import Program
from lemjax.utils.tree import pytree, tree_index, tree_where
from lemjax.utils.xla import select_by_platform


@pytree
class TracedRepair:
    """The a priori constraints alone, as programs that take one row of genes.

    Attributes:
        real_genes: The genes that a repair may change.
        constraints: Returns the vector of constraints.
        jacobian: Returns the derivatives of the merged constraints by the real genes. None if JAX
            cannot differentiate them.
    """

    real_genes: RealGenes
    constraints: Program
    jacobian: Program | None

    @staticmethod
    def of(constraints: APrioriConstraints, space: Space) -> "TracedRepair | None":
        """Returns None if there is nothing to move or to satisfy, or no way to get a Jacobian."""
        real_genes, row = RealGenes.of(space), _sample_row.eval_shape(space)
        if not real_genes.size:
            return None
        program = Program.trace(lambda row: constraints.compute_values(space.decode(row)), row)
        (column_count,) = jax.eval_shape(program, row).shape
        if not column_count:
            return None
        repair = TracedRepair(real_genes, program, None)
        is_tall = len(real_genes.merge_constraints(np.zeros(column_count), np)) > real_genes.size
        differentiate: Any = jax.jacfwd if is_tall else jax.jacrev

        def compute_jacobian(row: Genes) -> Float[Array, "columns size"]:
            return differentiate(repair._compute_merged)(real_genes.read_point(row), row)

        try:
            return TracedRepair(real_genes, program, Program.trace(compute_jacobian, row))
        except (TypeError, ValueError, NotImplementedError):  # as for a callback or a `while_loop`
            return repair if real_genes.size <= MAX_DIFFERENCE_GENES else None

    def repair_rows(
        self, genes: Genes, mask: Bool[Array, " rows"], prefix_length: Int[Array, ""] | None
    ) -> tuple[Genes, Float[Array, "rows columns"]]:
        """Repairs the `mask` rows, of which none may be at or after `prefix_length`.

        Returns:
            The genes, and `Outputs.a_priori_constraints` for the rows before `prefix_length`.
        """

        def repair_row(inputs: tuple[Genes, Bool[Array, ""]]) -> tuple:
            return _repair_row(self, *inputs)

        length = len(mask) if prefix_length is None else prefix_length
        repaired, is_moved, values = select_by_platform(
            lambda: map_prefix(repair_row, (genes, mask), length),
            lambda: jax.vmap(repair_row)((genes, mask)),
        )
        return tree_where(is_moved, repaired, genes), values

    def repair_point(self, row: Genes, fallback: Genes) -> Genes:
        """Returns `row` if it is feasible, or else its repaired form, or else `fallback`."""
        repaired, is_moved, values = _repair_row(self, row, np.True_)
        return tree_where(is_moved | (values <= 0).all(), repaired, fallback)

    def _compute_merged(self, point: Float[Array, " size"], row: Genes) -> Float[Array, " columns"]:
        values = self.constraints(self.real_genes.write_point(point, row))
        return self.real_genes.merge_constraints(values)

    def _compute_jacobian(
        self, row: Genes, values: Float[Array, " columns"], is_active: Bool[Array, ""]
    ) -> Float[Array, "columns size"]:
        """Falls back to finite differences if a violated constraint has no usable derivative."""
        point, size = self.real_genes.read_point(row), self.real_genes.size

        def estimate_by_differences(_: Any) -> Float[Array, "columns size"]:
            neighbors = self.real_genes.compute_neighbors(point)

            def evaluate_neighbor(index: Int[Array, ""]) -> Float[Array, " columns"]:
                is_moved = jnp.arange(size) == index % size
                return self._compute_merged(
                    jnp.where(is_moved, neighbors[index // size], point), row
                )

            neighbor_values = jax.lax.map(evaluate_neighbor, jnp.arange(2 * size))
            return estimate_jacobian(
                values, neighbor_values.reshape(2, size, -1), neighbors - point
            )

        if self.jacobian is None:
            return estimate_by_differences(None)
        jacobian = self.jacobian(row)
        if size > MAX_DIFFERENCE_GENES:
            return jacobian
        is_usable = jnp.isfinite(jacobian).all(axis=1) & (jacobian != 0).any(axis=1)
        needs_estimate = is_active & ((values > 0) & ~is_usable).any()
        return update_if(needs_estimate, estimate_by_differences, jacobian)


@jax.jit  # so that both platforms share one trace
def _repair_row(
    repair: TracedRepair, row: Genes, is_requested: Bool[Any, ""]
) -> tuple[Genes, Bool[Array, ""], Float[Array, " columns"]]:
    """Returns the row, whether it was repaired, and the reduced constraints of the original."""
    real_genes, initial_values = repair.real_genes, repair.constraints(row)

    def run_iteration(state: RepairState) -> RepairState:
        current = real_genes.write_point(state.point, row)
        values = repair._compute_merged(state.point, row)
        jacobian = repair._compute_jacobian(current, values, ~state.is_done)
        return advance_repair(real_genes, state, values, jacobian)

    column_count = len(real_genes.merge_constraints(initial_values))
    state = RepairState.create(real_genes.read_point(row), column_count)
    state = state._replace(is_done=~(is_requested & (initial_values > 0).any()))
    state = jax.lax.while_loop(lambda state: ~state.is_done, run_iteration, state)
    repaired = real_genes.write_point(state.result, row)
    return repaired, state.is_repaired, reduce_constraints(initial_values)


@jax.jit
def _sample_row(space: Space) -> Genes:
    """Only its shapes are used, which `jit` caches."""
    return tree_index(space.sample(0, 1), 0)
