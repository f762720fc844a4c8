"""External runs that start a new evaluation whenever a worker is free."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, cast

from lemjax.results.result import Result
from lemjax.results.status import Status
from lemjax.runs.host.asynchronous import AsynchronousDriver
from lemjax.runs.host.evaluation import parse_output
from lemjax.runs.host.run import ExternalRun
from lemjax.runs.host.workers import Task, WorkerPool
from lemjax.utils.validation import InputError

_SNAPSHOT_SECONDS = 1  # the journal has every evaluation, so a snapshot only saves replaying it
_URGENT_STATUSES = Status.TARGET, Status.MAX_TIME  # which do not wait for running evaluations


class _Tag(NamedTuple):
    """Identifies a task. `violation` is that of the a priori constraints."""

    run: "AsynchronousRun"
    trial_index: int
    row: bytes
    violation: float


class AsynchronousRun(ExternalRun):
    """Advances all its trials together. `share_pool` calls its other methods.

    Attributes:
        unfinished_indices: The trials that need further evaluations, once they are open.
    """

    is_asynchronous = True

    def run(self) -> Result:
        with contextlib.closing(self.create_pool()) as pool:
            (_,) = share_pool(pool, [self], 1)
        return self.build_result()

    @contextlib.contextmanager
    def open_trials(self) -> Iterator[None]:
        with super().open_trials():
            self.unfinished_indices = set(range(len(self._trials)))
            self._changed_indices = set(self.unfinished_indices)
            self._snapshot_times = [time.monotonic()] * len(self._trials)
            for trial_index, (driver, _) in enumerate(self._trials):
                driver.running.clear()  # those of a saved `Optimizer`
                self._tell_unordered(trial_index)
            yield

    def get_driver(self, trial_index: int) -> AsynchronousDriver:
        return cast(AsynchronousDriver, self._trials[trial_index].driver)

    def start_evaluation(self, pool: WorkerPool, trial_index: int) -> bool:
        """Submits a new point, and returns True. Returns False if the trial has none for now."""
        driver = self.get_driver(trial_index)
        if driver.count_startable() <= 0 or not (rows := driver.ask(1)):
            return False
        violation = driver.compute_final_violation(rows[0])
        create_point = functools.partial(_decode_point, driver, rows[0])
        pool.submit_task(Task(_Tag(self, trial_index, rows[0], violation), create_point))
        return True

    def store_output(self, task: Task, output: Any) -> None:
        """Adds a finished task to the journal. `advance_trials` then tells it."""
        _, trial_index, row, violation = task.tag
        score = parse_output(self._setup.parser, output, task.create_point).add_violation(violation)
        trial = self._trials[trial_index]
        entries = {trial.evaluation_count: (row, score)}
        trial.untold.update(entries)
        self._write_journal(trial_index, entries)
        self._changed_indices.add(trial_index)

    def advance_trials(self, pool: WorkerPool) -> None:
        """Tells the stored outputs, and applies `max_time`, the callback and the stop rules."""
        told_indices = [index for index in self._changed_indices if self._trials[index].untold]
        for driver, untold in map(self._trials.__getitem__, told_indices):
            driver.tell(*zip(*untold.values(), strict=True))
            untold.clear()
        if time.monotonic() >= self.deadline:
            self.deadline = math.inf  # the reevaluations of a noisy incumbent have none
            for trial_index in self.unfinished_indices:
                self._abandon_evaluations(pool, trial_index)
                self.get_driver(trial_index).stop_trial(Status.MAX_TIME)
            self._changed_indices |= self.unfinished_indices
        if told_indices and self._invoke_callback(told_indices):
            self._changed_indices |= self.unfinished_indices
        for trial_index in self._changed_indices & self.unfinished_indices:
            driver = self.get_driver(trial_index)
            if driver.status in _URGENT_STATUSES:
                self._abandon_evaluations(pool, trial_index)
            if driver.status != Status.RUNNING and not driver.running:
                self.unfinished_indices.remove(trial_index)
                self._finish_trial(trial_index)

    def report_progress(self) -> None:
        """Saves the snapshots that are due. Call it after the free workers have new points."""
        for trial_index in self._changed_indices & self.unfinished_indices:
            if time.monotonic() > self._snapshot_times[trial_index] + _SNAPSHOT_SECONDS:
                self._save_snapshot(trial_index)
                self._snapshot_times[trial_index] = time.monotonic()
        self._changed_indices.clear()
        if self._monitor.needs_refresh():
            self._update_bar()

    def _abandon_evaluations(self, pool: WorkerPool, trial_index: int) -> None:
        if (driver := self.get_driver(trial_index)).running:
            tasks = pool.abandon_tasks(lambda task: task.tag[:2] == (self, trial_index))
            driver.remove_running([task.tag.row for task in tasks])


def share_pool(
    pool: WorkerPool, runs: Iterable[AsynchronousRun], max_open_count: int
) -> Generator[AsynchronousRun]:
    """Runs up to `max_open_count` of `runs` at once, and yields each after it has been closed."""
    queued = iter(runs)
    open_runs: dict[AsynchronousRun, contextlib.ExitStack] = {}

    def close_runs(*exception_info: Any) -> None:
        with contextlib.ExitStack() as stack:
            for run_stack in open_runs.values():
                stack.callback(run_stack.__exit__, *exception_info)

    with contextlib.ExitStack() as stack:
        stack.push(close_runs)
        try:
            while True:
                for run in itertools.islice(queued, max_open_count - len(open_runs)):
                    open_runs[run] = run_stack = contextlib.ExitStack()
                    run_stack.enter_context(run.open_trials())
                if not open_runs:
                    return
                for run in open_runs:
                    run.advance_trials(pool)
                finished = [run for run in open_runs if not run.unfinished_indices]
                for run in finished:
                    open_runs.pop(run).close()
                    yield run
                if not finished:  # or else the next runs get the free workers
                    _start_evaluations(pool, open_runs)
                    for run in open_runs:
                        run.report_progress()
                    _store_outputs(pool, min(run.deadline for run in open_runs))
        except BaseException as error:
            wait = any(run.should_wait_after(error) for run in open_runs)
            for task, output in pool.drain_outputs(wait):
                with contextlib.suppress(InputError):  # only the first failure is reported
                    task.tag.run.store_output(task, output)
            raise


def _store_outputs(pool: WorkerPool, deadline: float) -> None:
    assert pool.free_count < pool.worker_count, "A running trial has no point to evaluate."
    for task, output in pool.collect_outputs(deadline):
        task.tag.run.store_output(task, output)


def _start_evaluations(pool: WorkerPool, runs: Iterable[AsynchronousRun]) -> None:
    """Gives each free worker to the trial with the fewest running, and then finished, points."""

    def get_priority(trial: tuple[AsynchronousRun, int]) -> tuple[int, int]:
        driver = trial[0].get_driver(trial[1])
        return driver.running_count, len(driver.log)

    trials = [(run, index) for run in runs for index in run.unfinished_indices]
    while trials and pool.free_count > 0:
        run, trial_index = trial = min(trials, key=get_priority)
        if not run.start_evaluation(pool, trial_index):
            trials.remove(trial)


def _decode_point(driver: AsynchronousDriver, row: bytes) -> Any:
    return driver.decode_points([row])[0]
