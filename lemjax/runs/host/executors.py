"""The differences between the standard library's executors, Dask's and Pebble's."""

__lazy_modules__ = ["concurrent.futures"]

import contextlib
import sys
from collections.abc import Callable
from concurrent import futures
from typing import Any


def is_executor(executor: Any) -> bool:
    return isinstance(executor, futures.Executor) or _is_pebble_pool(executor)


def read_worker_count(executor: Any) -> int | None:
    """Returns how many tasks `executor` runs at once, or None if that is unknown."""
    # None of these libraries has a public attribute for it.
    if _is_dask_executor(executor):
        client = getattr(executor, "_client", None)
        count = client and sum(client.nthreads().values())
    elif _is_pebble_pool(executor):
        count = getattr(getattr(executor, "_context", None), "workers", None)
    else:
        count = getattr(executor, "_max_workers", None)
    return count if isinstance(count, int) and count > 0 else None


def reports_start(executor: Any) -> bool:
    """Whether its futures are `running` once their task has started. Dask's never are."""
    standard_types = futures.ThreadPoolExecutor, futures.ProcessPoolExecutor, IsolatedProcesses
    return isinstance(executor, standard_types) or _is_pebble_pool(executor)


def submit_call(executor: Any, function: Callable, *inputs: Any) -> "futures.Future":
    if _is_pebble_pool(executor):
        return executor.schedule(function, inputs)
    if _is_dask_executor(executor):  # which would otherwise merge the samples of a noisy point
        return executor.submit(function, *inputs, pure=False)
    return executor.submit(function, *inputs)


class IsolatedProcesses:
    """Replaces a broken `ProcessPoolExecutor`. A crash here fails no task but its own.

    Each task gets a pool of one process, with the settings of `template`.
    """

    def __init__(self, template: "futures.ProcessPoolExecutor") -> None:
        settings: Any = template
        self._settings = settings._mp_context, settings._initializer, settings._initargs
        self._pools: dict[futures.Future, futures.ProcessPoolExecutor] = {}  # by their last task

    def submit(self, function: Callable, *inputs: Any) -> "futures.Future":
        for previous in [future for future in self._pools if future.done()]:
            pool = self._pools.pop(previous)
            with contextlib.suppress(futures.BrokenExecutor):
                return self._submit_to(pool, function, inputs)
            pool.shutdown(wait=False)
        return self._submit_to(futures.ProcessPoolExecutor(1, *self._settings), function, inputs)

    def shutdown(self) -> None:
        """Does not wait for running tasks."""
        for future, pool in self._pools.items():
            pool.shutdown(wait=future.done())

    def _submit_to(
        self, pool: "futures.ProcessPoolExecutor", function: Callable, inputs: tuple
    ) -> "futures.Future":
        future = pool.submit(function, *inputs)
        self._pools[future] = pool
        return future


def _is_dask_executor(executor: Any) -> bool:
    module = sys.modules.get("distributed.cfexecutor")
    return module is not None and isinstance(executor, module.ClientExecutor)


def _is_pebble_pool(executor: Any) -> bool:
    module = sys.modules.get("pebble")
    return module is not None and isinstance(executor, (module.ProcessPool, module.ThreadPool))
