"""A sweep's stored trials, as records, tables and a report."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from lemjax.analysis.files import save_csv
from lemjax.analysis.report import write_report
from lemjax.analysis.study import Study, list_plots, set_corrected_p_values
from lemjax.experiments.store import FILE_NAME, SweepStore
from lemjax.experiments.trial_arrays import SCALAR_FIELDS, CellTrials, decode_trials
from lemjax.results.result import Result
from lemjax.results.tables import build_frame

if TYPE_CHECKING:
    import pandas

_MAX_SLUG_LENGTH = 60  # of a problem's name in a file name


class Sweep:
    """All finished trials of a sweep, from `lj.sweep` or `Sweep.load`.

    It prints as a table for each problem. `lj.analysis.plot_convergence` and `plot_runtimes` take
    it directly.

    Attributes:
        trials: Each cell's arrays, by problem name and then by cell label, such as
            `"GA tournament_size=2"`. They have the fields of a `Result` with trials, except that
            `x` is a dict by variable name and `history` has only `evaluations` and `best`.
    """

    def __init__(self, store: SweepStore) -> None:
        self.trials: dict[str, dict[str, CellTrials]] = {}
        self._descriptions = store.get_descriptions()
        self._trial_versions: dict[tuple[str, str], list[dict[str, str]]] = {}
        for name, description in self._descriptions.items():
            direction = description["identity"]["direction"]
            for label in description["cells"]:
                if parts := list(store.read_parts(name, label)):
                    trials = decode_trials([arrays for _, arrays in parts], direction)
                    self.trials.setdefault(name, {})[label] = trials
                    self._trial_versions[name, label] = [
                        versions for versions, arrays in parts for _ in arrays["value"]
                    ]

    def __repr__(self) -> str:
        return self.table()

    @staticmethod
    def load(folder: str | os.PathLike) -> "Sweep":
        """Reads a stored sweep, whether or not it finished.

        Args:
            folder: The directory that was passed to `lj.sweep` as `out`.

        Returns:
            The trials that have been stored.

        Raises:
            InputError: If `folder` has no `sweep.db`, or the file is damaged or in use.
        """
        with contextlib.closing(SweepStore(Path(folder, FILE_NAME), must_exist=True)) as store:
            store.check_integrity()
            return Sweep(store)

    @functools.cached_property
    def studies(self) -> dict[str, Study]:
        """A `Study` of each problem's cells, with p-values corrected over the whole sweep."""
        studies = {name: self._build_study(name) for name in self.trials}
        set_corrected_p_values([row for study in studies.values() for row in study.rows])
        return studies

    def records(self) -> list[dict[str, Any]]:
        """Lists every trial.

        Returns:
            A dict for each trial, with its problem, algorithm, swept settings, seed, trial index,
                scalar results, the algorithm's metrics and the software versions.
        """
        return [
            record
            for name, cells in self.trials.items()
            for label in cells
            for record in self._list_cell_records(name, label)
        ]

    def frame(self) -> "pandas.DataFrame":
        """Converts `records` to a pandas table.

        Returns:
            A data frame with a row for each trial.

        Raises:
            InputError: If pandas is not installed.
        """
        return build_frame(*self._build_table())

    def to_csv(self, path: str | os.PathLike) -> None:
        """Writes `records` as CSV, with a row for each trial. It does not need pandas.

        Args:
            path: The file, which is replaced if it exists.
        """
        save_csv(path, *self._build_table())

    def table(self) -> str:
        """Formats the comparisons as text.

        Returns:
            The `Study.table` of each problem.
        """
        tables = [study.table() for study in self.studies.values()]
        return "\n\n\n".join(tables) or "No trial has finished."

    def save(self, folder: str | os.PathLike, *, format: str = "png") -> list[str]:
        """Writes the report: `summary.json`, `table.txt`, `trials.csv` and each problem's plots.

        An earlier report in `folder` is replaced or archived, as in `Study.save`.

        Args:
            folder: The output directory, which is created if necessary. It may be the sweep's
                `out`.
            format: The file format of the plots: "png", "pdf" or "svg".

        Returns:
            The names of the files written.

        Raises:
            InputError: If `folder` is not writable, or `format` is unknown.
        """
        summary, plots = {}, {}
        for number, (name, study) in enumerate(self.studies.items(), 1):
            statistics = {"level": study.level, "algorithms": study.rows}
            summary[name] = self._descriptions[name] | statistics
            slug = re.sub(r"[^0-9A-Za-z]+", "-", name)[-_MAX_SLUG_LENGTH:]
            for plot_name, draw in list_plots(study, ["evaluations"]).items():
                plots[f"{number}-{slug}-{plot_name}"] = draw
        extra_files = {"trials.csv": self.to_csv}
        return write_report(folder, summary, self.table(), plots, format, extra_files)

    def _build_study(self, name: str) -> Study:
        description, cells = self._descriptions[name], self.trials[name]
        population_sizes = {description["cells"][label]["population_size"] for label in cells}
        target_rules = {key: description["identity"].get(key) for key in ("target", "delta")}
        return Study(
            cast(Mapping[str, Result], cells),
            controls=description["controls"],
            noise_free={
                label: trials.noise_free
                for label, trials in cells.items()
                if trials.noise_free is not None
            },
            paired=len(population_sizes) == 1,
            settings={"problem": name, **target_rules},
        )

    def _list_cell_records(self, name: str, label: str) -> list[dict[str, Any]]:
        description, trials = self._descriptions[name], self.trials[name][label]
        cell = description["cells"][label]
        high_word, low_word = description["identity"]["seed"]
        constants = {"problem": name, "algorithm": cell["name"], **cell["settings"]}
        constants["seed"] = high_word << 32 | low_word
        arrays = {key: getattr(trials, key) for key in (*SCALAR_FIELDS, "status", "noise_free")}
        columns = {k: a.tolist() for k, a in (arrays | trials.info).items() if a is not None}
        return [
            {**constants, "trial": index, **{k: v[index] for k, v in columns.items()}, **versions}
            for index, versions in enumerate(self._trial_versions[name, label])
        ]

    def _build_table(self) -> tuple[list[str], list[list]]:
        records = self.records()
        columns = self._list_columns(records)
        return columns, [[record.get(key, math.nan) for key in columns] for record in records]

    def _list_columns(self, records: list[dict[str, Any]]) -> list[str]:
        """Returns all keys of `records`, with the swept settings of every cell near the start."""
        cells = (cell for entry in self._descriptions.values() for cell in entry["cells"].values())
        leading = ["problem", "algorithm", *(key for cell in cells for key in cell["settings"])]
        return list(dict.fromkeys([*leading, *(key for record in records for key in record)]))
