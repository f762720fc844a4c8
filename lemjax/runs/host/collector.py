"""Combines the trials of a host-driven run into one result."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from lemjax.results.result import Result
from lemjax.runs.collect import attach_aux, collect_result
from lemjax.runs.host.driver import HostDriver
from lemjax.spaces.layout import Genes
from lemjax.utils.tree import tree_index


class ResultCollector:
    """Caches each trial's report, so that a callback's result reads only the running trial."""

    def __init__(self, drivers: Sequence[HostDriver]) -> None:
        self._drivers, self._spec = drivers, drivers[0].spec
        self._stacked: PyTree = None  # a report and a summary, with a row for each trial
        # The large parts of a report are not stacked, since a result reads them trial by trial.
        self._rule_logs, self._archives, self._logs = np.empty((3, len(drivers)), object)
        for trial_index in range(len(drivers)):
            self.refresh_trial(trial_index)

    def refresh_trial(self, trial_index: int) -> None:
        driver = self._drivers[trial_index]
        trial, summary, self._logs[trial_index] = driver.fetch_state()
        report = tree_index(
            driver.spec.build_report(tree_index(trial, None), summary.generation), 0
        )
        self._rule_logs[trial_index], self._archives[trial_index] = report.learned, report.archive
        entry = report._replace(learned=None, archive=None), summary
        if self._stacked is None:
            self._stacked = jax.tree.map(
                lambda leaf: np.empty((len(self._drivers), *leaf.shape), leaf.dtype), entry
            )
        jax.tree.map(lambda table, row: table.__setitem__(trial_index, row), self._stacked, entry)

    def build_result(self) -> Result:
        """Returns a result with a trial axis, which later refreshes do not change."""
        report, summary = self._stacked
        # The history is not copied here, because `collect_result` reads it into new arrays.
        copied, summary = jax.tree.map(np.copy, (report._replace(history=None), summary))
        rule_logs = None if self._rule_logs[0] is None else self._rule_logs.copy()
        report = copied._replace(
            history=report.history, learned=rule_logs, archive=self._archives.copy()
        )
        result = collect_result(self._spec, report, summary, list(self._logs))
        has_aux = any(driver.aux_by_row for driver in self._drivers)
        return attach_aux(result, self._list_aux) if has_aux else result

    def _list_aux(self, genes: Genes, trial_indices: Sequence[int]) -> list[PyTree]:
        rows = self._drivers[0].stepper.codec.encode_genes(genes)
        pairs = zip(rows, trial_indices, strict=True)
        return [self._drivers[index].aux_by_row.get(row) for row, index in pairs]
