"""Functions whose cache entries spare a later process both tracing and compilation."""

import json
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from lemjax.runs import compilation, machine
from lemjax.runs.programs import store
from lemjax.runs.programs.encoding import EncodingError, decode_value, encode_value
from lemjax.runs.programs.executable import compile_executable, load_executable
from lemjax.utils.program import compute_digest


class CachedFunction:
    """A function that is compiled ahead of time for the CPU. Its arguments stay on the device.

    Args:
        function: The function.
        shapes: Its arguments, with a `jax.ShapeDtypeStruct` for each array.
        key: Their `compute_trace_key`.

    Attributes:
        output_shapes: The result, with a `jax.ShapeDtypeStruct` for each array.
        temporary_bytes: The memory that a call needs, which `compile` sets.
    """

    def __init__(self, function: Callable, shapes: tuple, key: str) -> None:
        self._jitted, self._shapes = jax.jit(function, keep_unused=True), shapes
        self._executable_key = compute_digest([key, "executable"])
        self.output_shapes = read_value(key)
        if self.output_shapes is None:
            self.output_shapes = to_shapes(self._jitted.trace(*shapes).out_info)
            write_value(key, self.output_shapes)
        self.temporary_bytes = 0

    def compile(self) -> Callable:
        """Returns the compiled function, which does not check its arguments' shapes."""
        key, device = self._executable_key, machine.get_cpu_device()
        executable = load_executable(key) or compile_executable(
            self._jitted, self._shapes, compilation.get_compiler_options("cpu"), key
        )
        self.temporary_bytes = executable.temporary_bytes
        structure: Any = jax.tree.structure(self.output_shapes)

        def call(*inputs: PyTree) -> PyTree:
            leaves = [
                leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf, device)
                for leaf in jax.tree.leaves(inputs)
            ]
            return structure.unflatten(executable.run(leaves))

        return call


def to_shapes(tree: PyTree) -> PyTree:
    """Replaces each abstract array by a `jax.ShapeDtypeStruct` without a sharding."""

    def to_shape(leaf: Any) -> jax.ShapeDtypeStruct:
        weak_type = getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=weak_type)

    return jax.tree.map(to_shape, tree)


def read_value(key: str | None) -> Any:
    """Returns what `write_value` stored under `key`, or None."""
    payload = key and store.read_entry(key)
    return decode_value(json.loads(payload)) if payload else None


def write_value(key: str, value: PyTree) -> None:
    """Stores a pytree of shapes and scalars, unless it would not be read back equal."""
    try:
        payload = json.dumps(encode_value(value))
        decoded = decode_value(json.loads(payload))
    except (EncodingError, TypeError, AttributeError):
        return
    if jax.tree.flatten(decoded) == jax.tree.flatten(value):
        store.write_entry(key, payload.encode())
