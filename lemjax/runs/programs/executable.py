"""Compiles functions for the CPU, and stores the executables under a hash of their StableHLO.

This drives the XLA client directly, since `jax.experimental.serialize_executable` pickles, and
an executable that has come from JAX's persistent cache cannot be serialized again.
"""

__lazy_modules__ = ["jax.extend.backend", "jax.extend.mlir"]

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jax.extend.mlir import ir
from jaxtyping import Array, PyTree

from lemjax.runs import compilation, machine
from lemjax.runs.programs import store
from lemjax.runs.programs.keys import describe_environment
from lemjax.utils.program import compute_digest


class Executable(NamedTuple):
    """A compiled function.

    Attributes:
        run: Maps the leaves of the arguments, which are on the CPU device, to those of the result.
        temporary_bytes: The memory that a call needs besides those.
    """

    run: Callable[[Sequence[Array]], list[Array]]
    temporary_bytes: int


def load_executable(key: str | None) -> Executable | None:
    """Returns the result of a `compile_executable` with this `key`, in any process, or None."""
    content_key = key and store.read_entry(key)
    return _load_content(content_key.decode()) if content_key else None


def compile_executable(
    jitted: Any, shapes: Sequence[PyTree], options: dict[str, Any], key: str | None
) -> Executable:
    """Compiles a `jax.jit(..., keep_unused=True)`, unless the cache has the same computation.

    Args:
        jitted: The function.
        shapes: Its arguments, with a `jax.ShapeDtypeStruct` for each array.
        options: The XLA options.
        key: The key under which `load_executable` will find it, if any.
    """
    try:
        return _compile_with_client(jitted, shapes, options, key)
    except Exception:
        # A host callback cannot be exported, and a later JAX may change the client's interface.
        compiled = jitted.lower(*shapes).compile(compiler_options=options)
    structure: Any = jax.tree.structure(tuple(shapes))
    return Executable(
        lambda leaves: jax.tree.leaves(compiled(*structure.unflatten(leaves))),
        compilation.count_temporary_bytes(compiled),
    )


def _compile_with_client(
    jitted: Any, shapes: Sequence[PyTree], overrides: dict[str, Any], key: str | None
) -> Executable:
    # Unlike `lower`, an export embeds every constant.
    exported = jax.export.export(jitted, platforms=["cpu"])(*shapes)
    has_effects = exported.ordered_effects or exported.unordered_effects
    if has_effects or len(exported.module_kept_var_idx) != len(exported.in_avals):
        raise NotImplementedError("The executable's parameters differ from the function's.")
    with ir.Context():
        module = exported.mlir_module(serialized=False)
        text = module.operation.get_asm(enable_debug_info=False)
    device = machine.get_cpu_device()
    options = get_compile_options(
        1, 1, np.array([[device.id]]), env_options_overrides=overrides, backend=device.client
    )
    serialized_options = np.frombuffer(options.SerializeAsString(), np.uint8)
    content_key = compute_digest([describe_environment(), serialized_options, text])
    if (executable := _load_content(content_key)) is None:
        loaded = device.client.compile_and_load(text, [device], options)
        store.write_entry(content_key, loaded.serialize())
        executable = _wrap_loaded(loaded)
    if key is not None:
        store.write_entry(key, content_key.encode())
    return executable


def _load_content(content_key: str) -> Executable | None:
    if (payload := store.read_entry(content_key)) is None:
        return None
    if b"lapack_" in payload:
        _initialize_lapack()
    device = machine.get_cpu_device()
    try:
        return _wrap_loaded(device.client.deserialize_executable(payload, [device]))
    except jax.errors.JaxRuntimeError:
        return None


def _wrap_loaded(loaded: Any) -> Executable:
    execute = loaded.execute_sharded

    def run(leaves: Sequence[Array]) -> list[Array]:
        return [shards[0] for shards in execute(leaves).disassemble_into_single_device_arrays()]

    return Executable(run, loaded.get_compiled_memory_stats().temp_size_in_bytes)


@functools.cache
def _initialize_lapack() -> None:
    """JAX resolves LAPACK's routines when it lowers a call to one, which a cache hit skips."""
    matrix = jax.ShapeDtypeStruct((2, 2), np.float32)
    jax.jit(jax.lax.linalg.cholesky).trace(matrix).lower(lowering_platforms=("cpu",))
