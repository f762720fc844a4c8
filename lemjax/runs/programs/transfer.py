"""Calls an executable with NumPy arrays, at a low cost for each array.

A transfer to the device takes 100 µs, and each array that a call returns takes 10 µs. So inputs are
copied into buffers that the CPU device shares with NumPy, and small outputs are concatenated.
"""

import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lemjax.runs import machine
from lemjax.runs.programs.executable import Executable
from lemjax.storage.typed_keys import is_typed_key

_MAX_CONCATENATED_SIZE = 4096  # entries; a larger output costs more to copy than to return
_MAX_SHARED_SIZE = 2**16  # entries; a larger input is transferred, which needs no copy
_ALIGNMENT = 64  # bytes, which XLA requires to use a buffer in place

type Vector = np.ndarray
"""An array's entries in one dimension, or its key data. It may have a wider dtype."""


class VectorCall:
    """An executable of `pack_outputs(f(*unpack_inputs(...)))`, as a function of `Vector`s."""

    def __init__(
        self,
        executable: Executable,
        inputs: Sequence[jax.ShapeDtypeStruct],
        outputs: Sequence[jax.ShapeDtypeStruct],
    ) -> None:
        self._run, self._lock = executable.run, threading.Lock()
        self._input_shapes = [get_physical_shape(shape) for shape in inputs]
        self._buffers, self._arrays = _create_shared_buffers(self._input_shapes)
        self._slices: list[Any] = [None] * len(outputs)
        for group_index, (_, positions) in enumerate(_group_outputs(outputs)):
            stop = 0
            for position in positions:
                start, stop = stop, stop + get_physical_shape(outputs[position]).size
                self._slices[position] = group_index, slice(start, stop)

    def __call__(self, vectors: Sequence[Vector]) -> list[Vector]:
        with self._lock:
            arrays = self._arrays.copy()
            for index, buffer in enumerate(self._buffers):
                if buffer is None:
                    array = to_array(vectors[index], self._input_shapes[index])
                    arrays[index] = jax.device_put(array, machine.get_cpu_device())
                else:
                    buffer[...] = vectors[index]
            # This waits for the results, after which the buffers are free for the next call.
            groups = [np.asarray(group) for group in self._run(arrays)]
        return [groups[group_index][entries] for group_index, entries in self._slices]


def unpack_inputs(arrays: Sequence[Array], shapes: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
    """Converts arrays of `get_physical_shape` to `shapes`, inside the compiled function."""
    return [_restore_key(array, shape) for array, shape in zip(arrays, shapes, strict=True)]


def pack_outputs(arrays: Sequence[Array]) -> list[Array]:
    """Returns the vectors that `VectorCall` divides again, inside the compiled function."""
    vectors = [jnp.ravel(jax.random.key_data(x) if is_typed_key(x) else x) for x in arrays]
    return [
        jax.lax.concatenate([vectors[position].astype(dtype) for position in positions], 0)
        for dtype, positions in _group_outputs(list(map(jax.typeof, arrays)))
    ]


def to_vector(leaf: Any) -> Vector:
    return np.asarray(jax.random.key_data(leaf) if is_typed_key(leaf) else leaf).reshape(-1)


def to_array(vector: Vector, shape: jax.ShapeDtypeStruct) -> Any:
    """Inverts `to_vector`. Returns a NumPy array, unless `shape` is that of a typed key."""
    physical = get_physical_shape(shape)
    return _restore_key(vector.astype(physical.dtype, copy=False).reshape(physical.shape), shape)


def get_physical_shape(shape: Any) -> Any:
    return jax.eval_shape(jax.random.key_data, shape) if is_typed_key(shape) else shape


def _restore_key(array: Any, shape: jax.ShapeDtypeStruct) -> Any:
    return jax.random.wrap_key_data(array, dtype=shape.dtype) if is_typed_key(shape) else array


def _group_outputs(shapes: Sequence[Any]) -> list[tuple[np.dtype, list[int]]]:
    """Returns the dtype and the positions of each concatenation. float64 holds a small integer."""
    groups: dict[Any, tuple[np.dtype, list[int]]] = {}
    for position, shape in enumerate(map(get_physical_shape, shapes)):
        dtype, is_small = shape.dtype, math.prod(shape.shape) <= _MAX_CONCATENATED_SIZE
        if is_small and dtype.kind in "biu" and dtype.itemsize < 8:
            dtype = np.dtype(np.float64)
        groups.setdefault(dtype.name if is_small else position, (dtype, []))[1].append(position)
    return list(groups.values())


def _create_shared_buffers(shapes: Sequence[Any]) -> tuple[list[Vector | None], list[Any]]:
    """Returns writable vectors, and JAX arrays of the same memory. Both are None without one."""
    buffers = {}
    for index, shape in enumerate(shapes):
        if shape.size <= _MAX_SHARED_SIZE:
            byte_count = shape.size * shape.dtype.itemsize
            memory = np.zeros(byte_count + _ALIGNMENT, np.uint8)
            start = -memory.ctypes.data % _ALIGNMENT
            buffers[index] = memory[start : start + byte_count].view(shape.dtype)
    views = {index: buffer.reshape(shapes[index].shape) for index, buffer in buffers.items()}
    arrays = jax.device_put(views, machine.get_cpu_device(), may_alias=True)
    shared = {
        index
        for index, buffer in buffers.items()
        if not buffer.size or arrays[index].unsafe_buffer_pointer() == buffer.ctypes.data
    }
    indices = range(len(shapes))
    return (
        [buffers[index] if index in shared else None for index in indices],
        [arrays[index] if index in shared else None for index in indices],
    )
