"""Packing of a pytree's small arrays into one buffer per item size.

A compiled call has a fixed overhead for each array that it passes, and a loop on a GPU launches
kernels to initialise, update and copy each array of its carry.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from lemjax.utils.tree import static
from lemjax.utils.xla import select_by_platform

_MAX_PACKED_SIZE = 512  # entries; a larger array costs more to copy than to pass separately


@jax.tree_util.register_dataclass  # unlike `pytree`, this flattens without running Python code
@dataclass(frozen=True)
class PackedTree:
    """A pytree whose small leaves are concatenated into a few integer buffers.

    If its arrays gain a leading axis, as under `vmap`, so do the leaves that `unpack` returns.

    Attributes:
        buffers: One array per storage dtype, with the flattened leaves along the last axis.
        separate_leaves: The leaves that are not packed.
        treedef: The structure of the pytree.
        shapes: The shape of each leaf.
        dtypes: The dtype of each leaf.
        buffer_indices: For each leaf, its index in `buffers`, or None if it is not packed.
    """

    buffers: list[Array]
    separate_leaves: list[Array]
    treedef: Any = static()
    shapes: tuple[tuple[int, ...], ...] = static()
    dtypes: tuple[np.dtype, ...] = static()
    buffer_indices: tuple[int | None, ...] = static()

    @staticmethod
    def of(tree: PyTree) -> "PackedTree":
        """Packs `tree`, except for PRNG keys and leaves above `_MAX_PACKED_SIZE` entries."""
        leaves, treedef = jax.tree.flatten(tree)
        index_by_dtype: dict[np.dtype, int] = {}
        buffer_indices = tuple(
            index_by_dtype.setdefault(_get_storage_dtype(leaf.dtype), len(index_by_dtype))
            if leaf.size <= _MAX_PACKED_SIZE and isinstance(leaf.dtype, np.dtype)
            else None
            for leaf in map(jax.typeof, leaves)
        )
        shapes = tuple(map(np.shape, leaves))
        dtypes = tuple(jax.typeof(leaf).dtype for leaf in leaves)
        return PackedTree([], [], treedef, shapes, dtypes, buffer_indices).pack(tree)

    def pack(self, tree: PyTree, xp: ModuleType = jnp) -> "PackedTree":
        """Packs another pytree with the same structure, shapes and dtypes."""
        groups: dict[int | None, list] = {}
        for leaf, shape, dtype, index in zip(
            jax.tree.leaves(tree), self.shapes, self.dtypes, self.buffer_indices, strict=True
        ):
            if index is not None:
                flat_shape = *np.shape(leaf)[: np.ndim(leaf) - len(shape)], math.prod(shape)
                leaf = xp.asarray(leaf, dtype).reshape(flat_shape)
                leaf = _convert_storage(leaf, _get_storage_dtype(dtype))
            groups.setdefault(index, []).append(leaf)
        separate_leaves = groups.pop(None, [])
        buffers = [xp.concatenate(group, -1) for group in groups.values()]
        return replace(self, buffers=buffers, separate_leaves=separate_leaves)

    def unpack(self, fetch: Callable = list) -> PyTree:
        """Returns the pytree. `fetch` may first copy the buffers to the host, to slice there."""
        buffers, separate_leaves = fetch(self.buffers), iter(self.separate_leaves)
        leaves, offsets = [], [0] * len(buffers)
        for shape, dtype, index in zip(self.shapes, self.dtypes, self.buffer_indices, strict=True):
            if index is None:
                leaves.append(next(separate_leaves))
            else:
                start, offsets[index] = offsets[index], offsets[index] + math.prod(shape)
                flat_leaf = _convert_storage(buffers[index][..., start : offsets[index]], dtype)
                leaves.append(flat_leaf.reshape(flat_leaf.shape[:-1] + shape))
        return self.treedef.unflatten(leaves)


def run_packed_while[T](
    condition: Callable[[T], Bool[Array, ""]], body: Callable[[T], T], initial: T
) -> T:
    """Runs `lax.while_loop`, with the carry as a `PackedTree` on an accelerator."""
    condition, body = jax.jit(condition), jax.jit(body)  # traced once for both platforms

    def run_packed() -> T:
        return jax.lax.while_loop(
            lambda packed: condition(packed.unpack()),
            lambda packed: packed.pack(body(packed.unpack())),
            PackedTree.of(initial),
        ).unpack()

    return select_by_platform(lambda: jax.lax.while_loop(condition, body, initial), run_packed)


def _get_storage_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the signed integer dtype that stores a bool, or the bits of a number."""
    if dtype.kind == "b":
        return np.dtype(np.int32)
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind in "fu" else dtype


def _convert_storage(array: Array, dtype: np.dtype) -> Array:
    """Converts to or from a storage dtype: by value for bools, and by bitcast for numbers."""
    if array.dtype == dtype:
        return array
    return array.astype(dtype) if "b" in (array.dtype.kind, dtype.kind) else array.view(dtype)
