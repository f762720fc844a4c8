"""An external run that evaluates one batch at a time, so that its result is reproducible."""

import contextlib
import math
import time
from collections.abc import Iterator

from lemjax.results.result import Result
from lemjax.results.status import Status
from lemjax.runs.host.evaluation import BatchEvaluation
from lemjax.runs.host.run import ExternalRun
from lemjax.runs.host.workers import WorkerPool
from lemjax.trials.score import ScoredRow


class SynchronousRun(ExternalRun):
    """Runs its trials in sequence, each with the whole executor."""

    def run(self) -> Result:
        trial_count = self._config.trial_count
        with contextlib.closing(self.create_pool()) as pool, self.open_trials():
            for trial_index in range(trial_count):
                # Each trial has an equal fraction of the time that the earlier ones have left.
                now = time.monotonic()
                deadline = now + (self.deadline - now) / (trial_count - trial_index)
                self._run_trial(pool, trial_index, deadline)
        return self.build_result()

    def _run_trial(self, pool: WorkerPool, trial_index: int, deadline: float) -> None:
        driver, untold = self._trials[trial_index]
        batch_size = self._config.batch_size
        while driver.status == Status.RUNNING or untold:
            told_count = len(driver.log)
            # Aligning batches to multiples of batch_size makes a resumed run take the same steps.
            count = batch_size and batch_size - told_count % batch_size
            rows = driver.ask(count, self._setup.worker_count)
            if any(
                rows[index - told_count : index - told_count + 1] != [row]
                for index, (row, _) in untold.items()
            ):
                self._tell_unordered(trial_index)
                continue
            self._save_snapshot(trial_index)
            # The reevaluations of a stopped trial's incumbent have no deadline.
            self._evaluate_rows(pool, trial_index, rows, None if driver.stop_status else deadline)
            if len(untold) < len(rows):
                self._tell_unordered(trial_index)
                driver.stop_trial(Status.MAX_TIME)
            else:
                driver.tell(rows, [untold.pop(told_count + i)[1] for i in range(len(rows))])
            self._invoke_callback([trial_index])
        self._finish_trial(trial_index)

    def _evaluate_rows(
        self, pool: WorkerPool, trial_index: int, rows: list[bytes], deadline: float | None
    ) -> None:
        """Adds each row's score to `untold`, and to the journal as soon as it is known."""
        (driver, untold), checkpoint = self._trials[trial_index], self._checkpoint
        start = len(driver.log)
        journal_indices = [i for i in range(start, start + len(rows)) if i not in untold]
        if not journal_indices:
            return
        rows = [rows[index - start] for index in journal_indices]
        violations = driver.compute_unscreened_violations(rows)
        batch = BatchEvaluation(pool, self._setup, driver.stepper.codec.decode_rows(rows))

        def store_scores() -> None:
            finished: dict[int, ScoredRow] = {
                journal_indices[i]: (
                    rows[i],
                    score.add_violation(violations[i]) if i in violations else score,
                )
                for i, score in batch.scores.items()
            }
            self._write_journal(trial_index, finished)
            untold.update(finished)
            batch.scores.clear()
            self._update_bar()

        def store_on_arrival(arrivals: Iterator[None]) -> None:
            for _ in arrivals:
                if (checkpoint is not None or self._monitor.needs_refresh()) and batch.scores:
                    store_scores()

        try:
            store_on_arrival(batch.run_tasks(deadline or math.inf))
        except BaseException as error:
            store_on_arrival(batch.drain_tasks(self.should_wait_after(error)))
            raise
        finally:
            store_scores()
