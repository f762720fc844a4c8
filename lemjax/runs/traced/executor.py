"""Compiles a `Loop` for groups of trials, and chooses the size of a group.

A group is the trials of one compiled call. An accelerator runs them as a `vmap`. A CPU runs them in
sequence, with a group on each worker thread.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from lemjax.runs import compilation, machine
from lemjax.runs.devices import Devices
from lemjax.runs.jax_modes import bind_current_mode
from lemjax.runs.programs.cached_function import CachedFunction, to_shapes
from lemjax.runs.programs.keys import compute_trace_key
from lemjax.runs.traced.chunking import choose_chunk_length
from lemjax.runs.traced.loop import Loop
from lemjax.trials.trial import Trial, TrialSummary
from lemjax.utils.packing import PackedTree

_CPU_GROUP_SIZES = (1, 4, 16)  # few, so that a new trial count seldom causes a compilation
_MAX_SHARD_TRIALS = 16_384  # for each device
_MAX_CPU_SHARD_BYTES = 2**28


def map_over_group(method: Callable, is_vectorized: bool) -> Callable:
    """Maps a method of `Loop` over a group of trials, with `vmap` if `is_vectorized`.

    Returns:
        `f(loop, (variant_indices, *inputs))`, in which each array has a row for each trial. `Trial`
        and `TrialSummary` arguments and results are `PackedTree`s.
    """

    def run_group(loop: Loop, group: tuple) -> PyTree:
        if is_vectorized:
            loop = replace(loop, chunk_length=choose_chunk_length(loop, len(group[0])))

        def run_trial(row: tuple) -> PyTree:
            variant_index, *packed_inputs = row
            inputs = (x.unpack() if isinstance(x, PackedTree) else x for x in packed_inputs)
            outputs = method(replace(loop, spec=loop.spec.select_variant(variant_index)), *inputs)
            return jax.tree.map(
                PackedTree.of, outputs, is_leaf=lambda node: isinstance(node, Trial | TrialSummary)
            )

        return jax.vmap(run_trial)(group) if is_vectorized else jax.lax.map(run_trial, group)

    run_group.__name__ = method.__name__
    return run_group


class CompiledLoop:
    """The methods of one `Loop`, compiled for one group size.

    Attributes:
        group_size: The number of trials in a group, over all devices.
        group_shapes: The shapes of a group's packed trials.
        trial_bytes: The size of one trial's state.
        init_group: The compiled `Loop.init_trial`, after `compile_methods`.
        run_rounds: The compiled `Loop.run_rounds`, after `compile_methods`.
        working_bytes: The memory that a call of `run_rounds` needs besides its inputs, likewise.
        rounds_per_second: The throughput that an earlier run measured, summed over its trials.
    """

    def __init__(
        self, loop_shapes: Loop, group_size: int, is_vectorized: bool, devices: Devices
    ) -> None:
        self._loop_shapes, self._is_vectorized, self._devices = loop_shapes, is_vectorized, devices
        self.group_size = group_size
        split = devices.get_sharding(is_split=True)
        self._int_column = jax.ShapeDtypeStruct((group_size,), np.int32, sharding=split)
        self._init_method = self._prepare_method(Loop.init_trial, True, self._int_column)
        self.group_shapes = jax.tree.map(
            lambda leaf: _to_shape(leaf, split), self._init_method.output_shapes
        )
        self.trial_bytes = machine.count_bytes(self.group_shapes) // group_size
        self.init_group: Any = None
        self.run_rounds: Any = None
        self.working_bytes, self.rounds_per_second = 0, 1

    def compile_methods(self, thread_pool: Executor) -> None:
        if self.run_rounds is not None:
            return
        compilation.release_programs_if_needed()
        # XLA compiles the first method while Python traces the second.
        future = thread_pool.submit(bind_current_mode(self._init_method.compile))
        method = self._prepare_method(
            Loop.run_rounds, self._is_vectorized, self.group_shapes, self._int_column
        )
        self.run_rounds, self.init_group = method.compile(), future.result()
        temporary_bytes = len(self._devices) * method.temporary_bytes
        self.working_bytes = machine.count_bytes(self.group_shapes) + temporary_bytes

    @functools.cached_property
    def finalize_group(self) -> Callable:
        """The compiled `Loop.finalize_trial`, which few runs need."""
        method = self._prepare_method(Loop.finalize_trial, self._is_vectorized, self.group_shapes)
        return method.compile()

    def _prepare_method(
        self, method: Callable, is_vectorized: bool, *inputs: PyTree
    ) -> "CachedFunction | _ShardedFunction":
        function = map_over_group(method, is_vectorized)
        arguments = self._loop_shapes, (self._int_column, *inputs)
        if self._devices.members == (machine.get_cpu_device(),):
            shapes = to_shapes(arguments)
            if (key := compute_trace_key(function, shapes)) is not None:
                return CachedFunction(function, shapes, key)
        return _ShardedFunction(function, arguments, self._devices)


class _ShardedFunction:
    """Like `CachedFunction` on any devices, but only JAX's own cache applies to it."""

    def __init__(self, function: Callable, shapes: tuple, devices: Devices) -> None:
        sharded = devices.shard_function(function)
        traced = jax.jit(sharded, out_shardings=devices.get_sharding(is_split=True)).trace(*shapes)
        self.output_shapes, self.temporary_bytes = traced.out_info, 0
        self._lowered, self._platform = traced.lower(), devices.local_device.platform

    def compile(self) -> Callable:
        options = compilation.get_compiler_options(self._platform)
        compiled = self._lowered.compile(compiler_options=options)
        self.temporary_bytes = compilation.count_temporary_bytes(compiled)
        return compiled


class TrialExecutor:
    """A loop on its devices, compiled for up to `max_trials` trials at once.

    Attributes:
        loop: The loop, replicated on the devices.
        spec: Its `TrialSpec`, on the host.
        devices: The devices.
        worker_count: The number of groups that run concurrently.
        compiled: The loop's compiled methods.
    """

    def __init__(
        self, loop: Loop, max_trials: int, devices: Devices, thread_pool: Executor
    ) -> None:
        self.loop, self.spec = devices.put_tree(loop, is_split=False), loop.spec
        self.devices, self._thread_pool = devices, thread_pool
        is_vectorized = machine.is_vectorized_device(devices.local_device)
        has_one_worker = is_vectorized or len(devices) > 1
        self.worker_count = 1 if has_one_worker else min(machine.count_cores(), max_trials)
        self.compiled = self._compile_largest_group(max_trials, is_vectorized)

    def map_groups[T](self, function: Callable[[int], T], group_count: int) -> list[T]:
        """Calls `function` with each group's index, on the worker threads."""
        if self.worker_count == 1:
            return [function(index) for index in range(group_count)]
        blocking = bind_current_mode(lambda index: jax.block_until_ready(function(index)))
        return list(self._thread_pool.map(blocking, range(group_count)))

    def _compile_largest_group(self, trial_count: int, is_vectorized: bool) -> CompiledLoop:
        """Starts from the group size that suits `trial_count`, and reduces it to fit in memory."""
        devices = self.devices
        per_device = -(-trial_count // (self.worker_count * len(devices)))
        if not is_vectorized:
            per_device = next(
                (size for size in _CPU_GROUP_SIZES if size >= per_device), _CPU_GROUP_SIZES[-1]
            )
        leaves, structure = jax.tree.flatten(self.loop)
        replicated = devices.get_sharding(is_split=False)
        shapes = tuple(_to_shape(leaf, replicated) for leaf in leaves)
        is_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        while True:
            compiled = _get_compiled_loop(
                structure, shapes, per_device * len(devices), is_vectorized, devices, is_x64
            )
            # The states are held twice when they are gathered for the result.
            resident_bytes = 2 * compiled.trial_bytes * trial_count + machine.count_bytes(self.loop)
            estimated_bytes = resident_bytes + machine.COPIES_PER_ROUND * compiled.trial_bytes
            machine.check_memory(estimated_bytes, devices.memory_bytes)
            compiled.compile_methods(self._thread_pool)
            required_bytes = resident_bytes + self.worker_count * compiled.working_bytes
            if per_device == 1:
                machine.check_memory(required_bytes, devices.memory_bytes)
            if required_bytes <= devices.memory_bytes:
                return compiled
            per_device = -(-per_device // 4)


def compute_max_shard_size(loop: Loop, devices: Devices) -> int:
    """Returns how many trials of a sweep to hold in memory at once."""
    trial_bytes = machine.count_bytes(jax.eval_shape(Loop.init_trial, loop, np.int32(0)))
    max_bytes = devices.memory_bytes // (2 * machine.COPIES_PER_ROUND)
    if not machine.is_vectorized_device(devices.local_device):
        max_bytes = min(max_bytes, _MAX_CPU_SHARD_BYTES)
    size = np.clip(max_bytes // trial_bytes, 1, _MAX_SHARD_TRIALS * len(devices))
    return int(devices.broadcast_from_first_host(size))


def _to_shape(leaf: Any, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    weak_type = getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak_type)


@compilation.cache_programs
def _get_compiled_loop(
    structure: Any,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
    group_size: int,
    is_vectorized: bool,
    devices: Devices,
    is_x64: bool,  # only a part of the cache key
) -> CompiledLoop:
    return CompiledLoop(structure.unflatten(shapes), group_size, is_vectorized, devices)
