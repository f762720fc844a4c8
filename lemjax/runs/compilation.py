"""Compiler options, and the lifetime of compiled programs."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_DISABLED_PASSES = (
    "cpu-parallel-task-assigner",  # each core already runs its own trials
    "cse_barrier_expander",  # in older JAX it removes barriers before fusion
    "small-while-loop-hoisting",  # it makes the loop of a small problem one scalar kernel
)
_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": ",".join(_DISABLED_PASSES),
}
# Up to this many, a call's overhead exceeds its work, and LLVM's passes double the compile time.
_MAX_UNOPTIMIZED_OPERATIONS = 100_000
_program_caches: list[Any] = []


@functools.cache
def get_compiler_options(platform: str) -> dict[str, Any]:
    """Returns the tuned XLA options for `platform`, or none if this XLA version rejects them."""
    if platform != "cpu":
        return {}
    try:
        with jax.default_device(jax.local_devices(backend=platform)[0]):
            jax.jit(lambda: None).lower().compile(compiler_options=_CPU_OPTIONS)
    except jax.errors.JaxRuntimeError:
        return {}
    return _CPU_OPTIONS


def get_host_options(operation_count: float) -> dict[str, Any]:
    """Returns the options for a segment of a host-driven run, given its scalar operations."""
    options = get_compiler_options("cpu")
    if options and operation_count <= _MAX_UNOPTIMIZED_OPERATIONS:
        return options | {"xla_backend_optimization_level": 0}
    return options


def count_temporary_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the memory that a call needs on each device besides its arguments and results."""
    analysis = compiled.memory_analysis()
    return analysis.temp_size_in_bytes if analysis else 0


def cache_programs[F: Callable](function: F) -> F:
    """Memoizes a function whose results hold compiled code, until `release_programs`."""
    cached: Any = functools.lru_cache(maxsize=64)(function)
    _program_caches.append(cached)
    return cached


def release_programs_if_needed() -> None:
    """Frees compiled code once half of Linux's limit on a process's memory mappings is used.

    Each compiled kernel takes several mappings, and XLA aborts the process at the limit.
    """
    if measure_mapping_fraction() > 0.5:
        release_programs()


def release_programs() -> None:
    """Frees the traces and the compiled code that lemjax and JAX have cached."""
    for cache in _program_caches:
        cache.cache_clear()
    jax.clear_caches()
    gc.collect()


def measure_mapping_fraction() -> float:
    """Returns the fraction of its memory mappings that the process uses, or 0 with no limit."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_bytes())
        return Path("/proc/self/maps").read_bytes().count(b"\n") / limit
    except OSError:
        return 0.0
