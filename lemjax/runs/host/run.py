"""What the synchronous and the asynchronous run of a plain Python objective share."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from lemjax.results.result import Result
from lemjax.results.status import Status
from lemjax.runs.config import MonitorConfig, RunConfig
from lemjax.runs.host import checkpointing
from lemjax.runs.host.collector import ResultCollector
from lemjax.runs.host.evaluation import BatchEvaluation
from lemjax.runs.host.external import External
from lemjax.runs.host.log import EvaluationLog
from lemjax.runs.host.resuming import ExternalTrial, create_trial, open_trials
from lemjax.runs.host.setup import HostSetup
from lemjax.runs.host.workers import WorkerPool, count_workers
from lemjax.runs.progress import ProgressMonitor
from lemjax.spaces.layout import Genes
from lemjax.storage.checkpoint import Checkpoint
from lemjax.storage.fingerprint import (
    compute_code_digest,
    compute_fingerprint,
    fingerprint_captured_numbers,
)
from lemjax.trials.score import ScoredRow, build_score_table, split_score_table


class ExternalRun(ABC):
    """The trials of one call, with their checkpoint, progress bar and callback.

    Attributes:
        spec: The settings that the trials share.
        deadline: The `time.monotonic` at which `max_time` expires, once the trials are open.
    """

    is_asynchronous: ClassVar[bool] = False

    def __init__(
        self, objective: External, args: tuple, config: RunConfig, monitor_config: MonitorConfig
    ) -> None:
        self._objective, self._args = objective, args
        self._config, self._monitor_config = config, monitor_config
        worker_count = config.batch_size or count_workers(objective, None)
        if self.is_asynchronous:  # each trial's share, rounded up
            worker_count = -(-worker_count // (config.trial_count * config.concurrent_run_count))
        self._setup = HostSetup.of(config, objective.noisy, worker_count, self.is_asynchronous)
        self.spec = self._setup.spec
        self._trials: list[ExternalTrial] = []
        self._checkpoint: Checkpoint | None = None

    @abstractmethod
    def run(self) -> Result:
        """Runs all trials to their end."""

    def create_pool(self) -> WorkerPool:
        return WorkerPool(self._objective, self._args, self._config.batch_size)

    def build_identity(self) -> dict[str, Any]:
        """Returns the digests that a stored run must match."""
        function = self._objective.function
        return (
            self._setup.build_identity()
            | fingerprint_captured_numbers(function)
            | {"objective": compute_code_digest(function), "args": compute_fingerprint(self._args)}
        )

    def evaluate_genes(
        self, genes: Genes
    ) -> tuple[Float[np.ndarray, " rows *objectives"], Float[np.ndarray, " rows"]]:
        """Returns the values and violations of these rows, outside any trial's counts."""
        with contextlib.closing(self.create_pool()) as pool:
            batch = BatchEvaluation(pool, self._setup, genes)
            for _ in batch.run_tasks():
                pass
        scores = [score for _, score in sorted(batch.scores.items())]
        values, violations, _ = split_score_table(
            build_score_table(scores, self.spec.objective_count)
        )
        if (constraints := self._config.a_priori_constraints) is not None:
            violations += constraints.compute_violations(
                self.spec.space.layout.decode_points(genes)
            )
        return values, violations

    @contextlib.contextmanager
    def open_trials(self) -> Iterator[None]:
        """Creates or resumes the trials. An exception in the block gets their evaluations."""
        trial_count, monitor_config = self._config.trial_count, self._monitor_config
        self.deadline = self._config.compute_deadline()
        with contextlib.ExitStack() as stack:
            self._monitor = ProgressMonitor(self.spec, trial_count, monitor_config)
            stack.callback(self._monitor.close)
            if monitor_config.checkpoint is None:
                self._trials = [create_trial(self._setup, index) for index in range(trial_count)]
            else:
                self._checkpoint = checkpoint = Checkpoint(monitor_config.checkpoint)
                stack.callback(checkpoint.close)
                self._trials = open_trials(
                    checkpoint,
                    self._setup,
                    monitor_config,
                    self.build_identity(),
                    self.evaluate_genes,
                )
            try:
                yield
            except BaseException as error:
                self._attach_evaluations(error)
                raise

    def should_wait_after(self, error: BaseException) -> bool:
        """Ctrl-C waits for running evaluations only if there is a checkpoint to store them in."""
        return isinstance(error, Exception) or self._checkpoint is not None

    def build_result(self) -> Result:
        return self._select_trials(self._create_collector().build_result())

    def _tell_unordered(self, trial_index: int) -> None:
        """Tells stored evaluations that are not the driver's next batch, and renumbers them."""
        driver, untold = self._trials[trial_index]
        if not untold:
            return
        told_count = len(driver.log)
        driver.tell(*zip(*(entry for _, entry in sorted(untold.items())), strict=True))
        untold.clear()
        if self._checkpoint is not None:
            with self._checkpoint.transaction():
                checkpointing.rewrite_journal(self._checkpoint, trial_index, driver, told_count)

    def _write_journal(self, trial_index: int, entries: Mapping[int, ScoredRow]) -> None:
        if self._checkpoint is not None and entries:
            with self._checkpoint.transaction():
                self._checkpoint.write_journal(trial_index, entries.items())

    def _save_snapshot(self, trial_index: int) -> None:
        if self._checkpoint is not None:
            driver = self._trials[trial_index].driver
            with self._checkpoint.transaction():
                checkpointing.write_snapshot(self._checkpoint, trial_index, driver)

    def _finish_trial(self, trial_index: int) -> None:
        self._save_snapshot(trial_index)
        self._update_bar()
        if self._monitor.has_callback:
            self._callback_collector.refresh_trial(trial_index)

    def _invoke_callback(self, changed_indices: Sequence[int]) -> bool:
        """Stops every trial if the callback asks for that, and returns whether it did."""

        def build_partial_result() -> Result:
            for trial_index in changed_indices:
                self._callback_collector.refresh_trial(trial_index)
            return self._select_trials(self._callback_collector.build_result())

        is_stopped = self._trials[changed_indices[0]].driver.stop_status == Status.STOPPED
        if is_stopped or not self._monitor.invoke_callback(build_partial_result):
            return False
        for trial in self._trials:
            trial.driver.stop_trial(Status.STOPPED)
        return True

    def _update_bar(self) -> None:
        if self._monitor.has_bar:
            summaries = [trial.driver.stepper.summary for trial in self._trials]
            self._monitor.update_bar(
                [trial.evaluation_count for trial in self._trials],
                [summary.generation for summary in summaries],
                [summary.loss for summary in summaries],
            )

    def _create_collector(self) -> ResultCollector:
        return ResultCollector([trial.driver for trial in self._trials])

    @functools.cached_property
    def _callback_collector(self) -> ResultCollector:
        return self._create_collector()

    def _select_trials(self, result: Result) -> Result:
        return result if self._config.trials else result[0]

    def _attach_evaluations(self, error: BaseException) -> None:
        """Sets `error.evaluated`, so that no evaluation is lost even without a checkpoint."""
        if "evaluated" in vars(error):  # from another trial of a sweep, or from a nested run
            return
        first_driver = self._trials[0].driver
        entries = list(first_driver.initial_evaluations)
        for driver, untold in self._trials:
            entries += [*driver.log, *(entry for _, entry in sorted(untold.items()))]
        if self._checkpoint is not None:
            error.add_note(
                f"lemjax: the run is saved in {self._checkpoint.path}; repeat the call to resume."
            )
        elif entries:
            error.add_note(
                f"lemjax: this exception's .evaluated holds {len(entries):,} points with their "
                "values. Pass it as initial= to continue from them."
            )
        evaluated = EvaluationLog(entries, first_driver.stepper.codec, self.spec)
        vars(error)["evaluated"] = evaluated
