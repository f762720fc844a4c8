"""Compiles the segments of a `HostProgram` in background threads, before a run needs them.

A compilation cannot be interrupted, and the interpreter would crash if it exited during one. So it
waits for these threads, which start no further segment once the main thread has ended.
"""

import contextlib
import threading
import time
import weakref

from lemjax.runs import machine
from lemjax.runs.programs.host_program import HostProgram, running_threads

_MAX_THREADS = 4  # XLA itself uses several cores for each compilation
_POLL_SECONDS = 0.02
# Once the host has spent this long on evaluations, work that may prove unnecessary starts too: the
# trace of a program that the first results may replace, and then phases that may never run.
_IDLE_SECONDS_TO_TRACE, _IDLE_SECONDS_TO_COMPILE_ALL = 0.1, 1.0

_lock = threading.Lock()
_owners: weakref.WeakKeyDictionary[HostProgram, weakref.WeakSet] = weakref.WeakKeyDictionary()


def prefetch_segments(program: HostProgram, owner: object) -> None:
    """Prepares the segments of `program`, for as long as `owner` or another owner exists."""
    with _lock:
        if program.is_complete():
            return
        if owners := _owners.get(program):
            owners.add(owner)
            return
        owners = _owners[program] = weakref.WeakSet([owner])
    with contextlib.suppress(RuntimeError):  # the process has reached its limit, or is exiting
        for _ in range(min(machine.count_cores(), _MAX_THREADS)):
            threading.Thread(target=_run_worker, args=(program, owners), name="lemjax").start()


def cancel_prefetch(owner: object) -> None:
    """Has the same effect as the deletion of `owner`."""
    with _lock:
        for owners in _owners.values():
            owners.discard(owner)


def _run_worker(program: HostProgram, owners: weakref.WeakSet) -> None:
    def is_needed() -> bool:
        return bool(owners) and threading.main_thread().is_alive() and not program.is_complete()

    def prepare_segments(is_early: bool, may_trace: bool) -> None:
        for index, segment in enumerate(program.plan.segments if is_needed() else ()):
            if segment.is_early == is_early and is_needed():
                program.prepare_segment(index, may_trace)

    def wait_while_needed(idle_seconds: float) -> None:
        while is_needed() and idle_seconds > 0:
            time.sleep(_POLL_SECONDS)
            idle_seconds -= 0 if running_threads else _POLL_SECONDS

    # The run raises any error itself, if it needs the segment.
    with contextlib.suppress(Exception):
        if not program.load_plan():
            wait_while_needed(_IDLE_SECONDS_TO_TRACE)
        # If the cache lacks an early segment, the run that wrote the plan did not need it.
        prepare_segments(is_early=True, may_trace=False)
        wait_while_needed(_IDLE_SECONDS_TO_COMPILE_ALL)
        prepare_segments(is_early=True, may_trace=True)
        prepare_segments(is_early=False, may_trace=True)
