"""Bounds the size of `Outputs`, and marks their unknown rows."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lemjax.algorithms.base import Outputs, OutputSizes
from lemjax.utils.tree import tree_where

MAX_CONSTRAINT_COLUMNS = 256
MAX_RESIDUAL_COLUMNS = 2048


def reduce_constraints(
    constraints: Float[Any, "*rows entries"], xp: ModuleType = jnp
) -> Float[Any, "*rows columns"]:
    """Above `MAX_CONSTRAINT_COLUMNS`, returns the maximum of each group of consecutive entries."""
    if constraints.shape[-1] <= MAX_CONSTRAINT_COLUMNS:
        return constraints
    return split_groups(constraints, MAX_CONSTRAINT_COLUMNS, -xp.inf, xp).max(axis=-1)


def reduce_residuals(
    residuals: Float[Any, "*rows entries"], xp: ModuleType = jnp
) -> Float[Any, "*rows columns"]:
    """Above `MAX_RESIDUAL_COLUMNS`, returns the norm of each group of consecutive entries."""
    if residuals.shape[-1] <= MAX_RESIDUAL_COLUMNS:
        return residuals
    return xp.linalg.norm(split_groups(residuals, MAX_RESIDUAL_COLUMNS, 0, xp), axis=-1)


def split_groups(
    values: Float[Any, "*rows entries"], max_group_count: int, padding: float, xp: ModuleType
) -> Float[Any, "*rows groups group_size"]:
    """Splits the last axis into groups of equal size, and fills the last group with `padding`."""
    *row_shape, length = values.shape
    group_size = -(-length // max_group_count)
    filler = xp.full((*row_shape, -length % group_size), padding, values.dtype)
    return xp.concatenate([values, filler], axis=-1).reshape(*row_shape, -1, group_size)


def create_unknown_outputs(sizes: OutputSizes, row_count: int) -> Outputs | None:
    """Returns rows of NaN, or None if all `sizes` are 0."""
    if not any(sizes):
        return None
    return Outputs(*(jnp.full((row_count, size), jnp.nan, float) for size in sizes))


def mask_outputs(
    outputs: Outputs, is_proposed: Bool[Array, " rows"], is_evaluated: Bool[Array, " rows"]
) -> Outputs:
    """Sets the entries that a run on the host would not know to NaN."""
    return Outputs(
        tree_where(is_evaluated, outputs.constraints, jnp.nan),
        tree_where(is_evaluated, outputs.residuals, jnp.nan),
        tree_where(is_proposed, outputs.a_priori_constraints, jnp.nan),
    )
