"""Runs calls of an external objective on its executor, and applies `timeout` and `on_error`."""

__lazy_modules__ = ["concurrent.futures"]

import contextlib
import math
import queue
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from lemjax.runs import machine
from lemjax.runs.host import executors
from lemjax.runs.host.external import External
from lemjax.runs.host.failures import Failure, annotate_crash, annotate_error, format_point
from lemjax.runs.notices import log_first_failure

_START_POLL_SECONDS = 0.02
_RESIZE_SECONDS = 5  # between two readings of the executor's size, since a cluster may scale
_MAX_WAIT_SECONDS = 1  # a longer wait would delay Ctrl-C on Windows
_BLOCKED_TIMEOUT_FACTOR = 10  # how many timeouts to wait, once timed-out calls hold every worker


@dataclass(eq=False)
class Task:
    """One call of the objective.

    Attributes:
        tag: The caller's own data.
        create_point: Returns a new copy of the first argument, since the objective may modify it.
        executor: The executor to which it was submitted.
        deadline: The `time.monotonic` at which it times out, or infinity until it has started.
    """

    tag: Any
    create_point: Callable[[], Any]
    executor: Any = None
    deadline: float = math.inf


def count_workers(objective: External, batch_size: int | None) -> int:
    """Returns `workers`, or its default."""
    if objective.executor is None:
        return 1
    size = objective.workers or executors.read_worker_count(objective.executor)
    return size or batch_size or machine.count_cores()


class WorkerPool:
    """Submit a task only while `free_count` is positive, so that each starts at once.

    Attributes:
        objective: The objective, with its executor.
        worker_count: The maximum number of calls in flight.
    """

    def __init__(self, objective: External, args: tuple, batch_size: int | None = None) -> None:
        self.objective, self._args = objective, args
        self._executor: Any = objective.executor
        self.worker_count = count_workers(objective, batch_size)
        self._next_resize_time = time.monotonic() + _RESIZE_SECONDS
        self._tasks: dict[futures.Future, Task] = {}
        self._abandoned: set[futures.Future] = set()  # calls that hold a worker until they return
        self._completed: queue.SimpleQueue[futures.Future] = queue.SimpleQueue()
        self._has_failed = False

    @property
    def free_count(self) -> int:
        return self.worker_count - len(self._tasks) - len(self._abandoned)

    def submit_task(self, task: Task) -> None:
        function, inputs = self.objective.function, (task.create_point(), *self._args)
        try:
            future = executors.submit_call(self._executor, function, *inputs)
        except futures.BrokenExecutor as error:
            if not self._replace_executor(self._executor):
                annotate_crash(error, self._list_crash_points())
                raise
            future = executors.submit_call(self._executor, function, *inputs)
        task.executor, task.deadline, self._tasks[future] = self._executor, math.inf, task
        future.add_done_callback(self._completed.put)

    def call_directly(self, point: Any, create_point: Callable[[], Any]) -> Any:
        """Returns the objective's output or a `Failure`, from a call in this thread."""
        try:
            return self.objective.function(point, *self._args)
        except Exception as error:
            if self.objective.on_error == "raise":
                annotate_error(error, create_point())
                raise
            return self._log_failure(Failure.of(error), create_point)

    def collect_outputs(self, deadline: float = math.inf) -> Iterator[tuple[Task, Any]]:
        """Waits until a worker is free or until `deadline`, and yields each finished task.

        Its output is a `Failure` if it counts as failed.

        Raises:
            Exception: That of the objective, if `on_error` is "raise".
            TimeoutError: If calls that timed out hold every worker, and none returns.
        """
        for future in self._wait_for_futures(deadline):
            self._abandoned.discard(future)
            if future in self._tasks:
                yield from self._finish_task(future)
        for future in self._list_overdue_futures():
            task, message = self._abandon_future(future), f"{self.objective.timeout:g}"
            failure = Failure(f"TimeoutError: no result after {message} seconds")
            yield task, self._log_failure(failure, task.create_point)
        if self.objective.workers is None and time.monotonic() > self._next_resize_time:
            self.worker_count = executors.read_worker_count(self._executor) or self.worker_count
            self._next_resize_time = time.monotonic() + _RESIZE_SECONDS

    def drain_outputs(self, wait: bool) -> Iterator[tuple[Task, Any]]:
        """After an exception, cancels the queued tasks, and yields those that return a value.

        With `wait`, it also waits for the running tasks, until they time out.
        """
        for future, task in list(self._tasks.items()):
            is_queued = executors.reports_start(task.executor) and not future.running()
            if is_queued and future.cancel():
                del self._tasks[future]
        while True:
            for future in [future for future in self._tasks if future.done()]:
                task = self._tasks.pop(future)
                if not future.cancelled() and future.exception() is None:
                    yield task, future.result()
            for future in self._list_overdue_futures():
                self._abandon_future(future)
            if not (wait and self._tasks):
                return
            self._wait_for_futures(math.inf)

    def abandon_tasks(self, is_selected: Callable[[Task], bool]) -> list[Task]:
        """Removes and returns the selected unfinished tasks, and stops them if the executor can."""
        selected = [f for f, task in self._tasks.items() if is_selected(task) and not f.done()]
        return list(map(self._abandon_future, selected))

    def close(self) -> None:
        self.abandon_tasks(lambda _: True)
        if isinstance(self._executor, executors.IsolatedProcesses):
            self._executor.shutdown()

    def _wait_for_futures(self, deadline: float) -> "list[futures.Future]":
        """Returns the futures that have completed. There are none if a deadline has passed."""
        start_time, timeout = time.monotonic(), self.objective.timeout
        while True:
            now = time.monotonic()
            end_time = min(deadline, now + _MAX_WAIT_SECONDS)
            if timeout is not None:
                deadlines = self._start_timers(now + timeout)
                if math.inf in deadlines:
                    end_time = min(end_time, now + _START_POLL_SECONDS)
                if first_deadline := min(deadlines - {math.inf}, default=None):
                    deadline = min(deadline, first_deadline)
                elif self._abandoned and now > start_time + _BLOCKED_TIMEOUT_FACTOR * timeout:
                    raise TimeoutError(
                        f"Every worker is held by a call that exceeded timeout={timeout:g}, and "
                        f"{type(self._executor).__name__} cannot stop it. Use pebble.ProcessPool, "
                        "or a timeout inside the objective."
                    )
            with contextlib.suppress(queue.Empty):
                first = self._completed.get(timeout=max(min(end_time, deadline) - now, 0))
                return [first, *(self._completed.get() for _ in range(self._completed.qsize()))]
            if time.monotonic() >= deadline:
                return []

    def _start_timers(self, deadline: float) -> set[float]:
        """Sets the `deadline` of each task that has just started, and returns those of all."""
        for future, task in self._tasks.items():
            if task.deadline == math.inf and (
                future.running() or not executors.reports_start(task.executor)
            ):
                task.deadline = deadline
        return {task.deadline for task in self._tasks.values()}

    def _list_overdue_futures(self) -> "list[futures.Future]":
        now = time.monotonic()
        return [f for f, task in self._tasks.items() if task.deadline <= now and not f.done()]

    def _abandon_future(self, future: "futures.Future") -> Task:
        task = self._tasks.pop(future)
        # Pebble's `cancel` kills the process. Dask's would succeed, but leave the worker busy.
        if not (future.done() or (executors.reports_start(task.executor) and future.cancel())):
            self._abandoned.add(future)
        return task

    def _finish_task(self, future: "futures.Future") -> Iterator[tuple[Task, Any]]:
        error = futures.CancelledError() if future.cancelled() else future.exception()
        is_crash = isinstance(error, futures.BrokenExecutor)
        if error is not None and is_crash and self._replace_executor(self._tasks[future].executor):
            self.submit_task(self._tasks.pop(future))  # another task may have caused the crash
            return
        crash_points = self._list_crash_points() if is_crash else []
        task = self._tasks.pop(future)
        if error is None:
            yield task, future.result()
        elif is_crash and not isinstance(task.executor, executors.IsolatedProcesses):
            annotate_crash(error, crash_points)
            raise error
        elif self.objective.on_error == "raise" or isinstance(error, KeyboardInterrupt):
            annotate_error(error, task.create_point())
            raise error
        else:
            yield task, self._log_failure(Failure.of(error), task.create_point)

    def _replace_executor(self, broken: Any) -> bool:
        """Returns whether the run can go on without the `broken` executor."""
        is_replaceable = isinstance(broken, futures.ProcessPoolExecutor)
        if self.objective.on_error == "raise" or not is_replaceable:
            return False
        if self._executor is broken:
            self._executor = executors.IsolatedProcesses(broken)
        return True

    def _list_crash_points(self) -> list[Any]:
        return [
            task.create_point()
            for future, task in self._tasks.items()
            if not future.done() or (not future.cancelled() and future.exception() is not None)
        ]

    def _log_failure(self, failure: Failure, create_point: Callable[[], Any]) -> Failure:
        if not self._has_failed:
            self._has_failed = True
            log_first_failure(format_point(create_point()), failure.message)
        return failure
