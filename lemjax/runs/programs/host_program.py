"""Functions that a host-driven run calls, compiled one segment at a time in float64 on the CPU."""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from lemjax.runs import compilation
from lemjax.runs.jax_modes import use_host_mode
from lemjax.runs.programs import transfer
from lemjax.runs.programs.cached_function import read_value, to_shapes, write_value
from lemjax.runs.programs.executable import Executable, compile_executable, load_executable
from lemjax.runs.programs.keys import compute_trace_key
from lemjax.runs.programs.partition import Block, Partition, Plan
from lemjax.runs.programs.transfer import Vector, VectorCall
from lemjax.utils.program import compute_digest

running_threads: set[int] = set()
"""The identifiers of the threads that are inside `HostProgram.run`."""


class _ChangedTraceError(Exception):
    """A function now traces to other segments than those of the plan in use."""


class _Version:
    """One plan of a function, and those of its segments that have been compiled."""

    output_structure: Any

    def __init__(self, key: str | None, plan: Plan, output_shapes: PyTree) -> None:
        self.key, self.plan = key, plan
        self.output_shapes, self.output_structure = jax.tree.flatten(output_shapes)
        self.partition: Partition | None = None  # None while all comes from the cache
        self.calls: dict[int, VectorCall] = {}
        self.locks: dict[int, threading.Lock] = collections.defaultdict(threading.Lock)


class HostProgram:
    """A function of NumPy arrays, in which each phase compiles when it first runs.

    It is traced only if the cache lacks its plan, or a segment that is needed. It is thread-safe.

    Args:
        function: The function.
        shapes: Its arguments, with a `jax.ShapeDtypeStruct` for each array.
    """

    def __init__(self, function: Callable, shapes: tuple) -> None:
        self._function, self._shapes = function, shapes
        self._lock = threading.RLock()
        self._version: _Version | None = None

    @property
    def plan(self) -> Plan:
        return self._get_version().plan

    @property
    def output_shapes(self) -> PyTree:
        version = self._get_version()
        return version.output_structure.unflatten(version.output_shapes)

    def __call__(self, *inputs: PyTree) -> PyTree:
        """Returns the function's result as NumPy arrays."""
        vectors = self.run(list(map(transfer.to_vector, jax.tree.leaves(inputs))))
        version = self._get_version()
        arrays = map(transfer.to_array, vectors, version.output_shapes)
        return version.output_structure.unflatten(arrays)

    def run(self, inputs: Sequence[Vector]) -> list[Vector]:
        """Maps the leaves of the arguments to those of the result."""
        running_threads.add(threading.get_ident())
        try:
            version = self._get_version()
            with use_host_mode():
                return self._run_block(version, version.plan.root, dict(enumerate(inputs)))
        except _ChangedTraceError:
            return self.run(inputs)
        finally:
            running_threads.discard(threading.get_ident())

    def load_plan(self) -> bool:
        """Returns whether `plan` is available without a trace."""
        return self._load_version(may_trace=False) is not None

    def prepare_segment(self, index: int, may_trace: bool) -> None:
        """Loads or compiles a segment of `plan`, unless another thread is doing so."""
        version = self._get_version()
        if not version.locks[index].locked():
            self._prepare_call(version, index, may_trace)

    def is_complete(self) -> bool:
        """Returns whether every segment has been loaded or compiled."""
        version = self._version
        return version is not None and len(version.calls) == len(version.plan.segments)

    def _run_block(
        self, version: _Version, block: Block, values: dict[int, Vector]
    ) -> list[Vector]:
        for step in block.steps:
            if isinstance(step, int):
                segment = version.plan.segments[step]
                call: Any = version.calls.get(step) or self._prepare_call(version, step, True)
                results = call([values[value] for value in segment.inputs])
                values.update(zip(segment.outputs, results, strict=True))
            else:
                selected = step.blocks[int(values[step.selector][0])]
                results = self._run_block(version, selected, values)
                values.update(zip(step.outputs, results, strict=True))
        return [values[value] for value in block.outputs]

    def _get_version(self) -> _Version:
        version = self._version or self._load_version(may_trace=True)
        assert version is not None
        return version

    def _load_version(self, may_trace: bool) -> _Version | None:
        with self._lock, use_host_mode():
            if self._version is None:
                key = compute_trace_key(self._function, self._shapes)
                if stored := read_value(key):
                    self._version = _Version(key, *stored)
                elif may_trace:
                    self._version = self._trace_function(key)
            return self._version

    def _trace_function(self, key: str | None) -> _Version:
        # A new lambda bypasses JAX's trace cache, which would keep the jaxpr alive.
        trace = jax.make_jaxpr(lambda *inputs: self._function(*inputs), return_shape=True)
        jaxpr, outputs = trace(*self._shapes)
        partition, output_shapes = Partition(jaxpr), to_shapes(outputs)
        if key is not None and key == compute_trace_key(self._function, self._shapes):
            write_value(key, (partition.plan, output_shapes))
        else:
            key = None  # code or settings have changed since the key was computed
        version = _Version(key, partition.plan, output_shapes)
        version.partition = partition
        return version

    def _get_partition(self, version: _Version) -> Partition:
        with self._lock:
            if version.partition is None and version is self._version:
                traced = self._trace_function(version.key)
                if (traced.key, traced.plan.digest) == (version.key, version.plan.digest):
                    version.partition = traced.partition
                else:
                    self._version = traced
        if version.partition is None:
            raise _ChangedTraceError
        return version.partition

    def _prepare_call(self, version: _Version, index: int, may_trace: bool) -> VectorCall | None:
        plan, segment = version.plan, version.plan.segments[index]
        inputs, outputs = ([plan.shapes[value] for value in ids] for ids in segment[:2])
        key = version.key and compute_digest([version.key, plan.digest, str(index)])
        with version.locks[index], use_host_mode():
            if index not in version.calls:
                executable = load_executable(key)
                if executable is None and (may_trace or version.partition):
                    executable = _compile_segment(self._get_partition(version), index, inputs, key)
                if executable is not None:
                    version.calls[index] = VectorCall(executable, inputs, outputs)
        return version.calls.get(index)


def get_host_program(function: Callable, *inputs: PyTree) -> HostProgram:
    """Returns the program of `function` for arguments with the structure and shapes of `inputs`."""
    leaves, structure = jax.tree.flatten(inputs)
    with use_host_mode():
        return _create_host_program(function, structure, tuple(map(jax.typeof, leaves)))


def call_on_host(function: Callable, *inputs: PyTree) -> PyTree:
    """Returns `function(*inputs)` as NumPy arrays, from compiled code."""
    return get_host_program(function, *inputs)(*inputs)


@compilation.cache_programs
def _create_host_program(function: Callable, structure: Any, types: tuple) -> HostProgram:
    compilation.release_programs_if_needed()
    return HostProgram(function, to_shapes(structure.unflatten(types)))


def _compile_segment(partition: Partition, index: int, shapes: list, key: str | None) -> Executable:
    @functools.partial(jax.jit, keep_unused=True)
    def run_segment(*arrays: jax.Array) -> list[jax.Array]:
        inputs = transfer.unpack_inputs(arrays, shapes)
        return transfer.pack_outputs(partition.evaluate_segment(index, inputs))

    options = compilation.get_host_options(partition.count_operations(index))
    arguments = list(map(transfer.get_physical_shape, shapes))
    return compile_executable(run_segment, arguments, options, key)
