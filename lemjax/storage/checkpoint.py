"""The SQLite file in which a run is saved. docs/guide/checkpoints.md gives the format."""

import contextlib
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lemjax.storage.aux_codec import decode_aux, encode_aux
from lemjax.storage.database import Database, NamedArrays, pack_arrays, unpack_arrays
from lemjax.storage.fingerprint import IMMUTABLE_KEYS, describe_changes, find_changes
from lemjax.storage.migrations import (
    migrate_from_version_1,
    migrate_from_version_2,
    migrate_from_version_3,
)
from lemjax.trials.score import Score, ScoredRow
from lemjax.utils.validation import InputError


class Checkpoint(Database):
    """A snapshot of each trial's state, and a journal of the evaluations made on the host.

    A trial's evaluations are indexed from 0. Negative indices are the values from `initial`.
    """

    file_type = "checkpoint"
    application_id = 0x4C454D4A  # "LEMJ"
    version = 4
    tables = (
        "snapshot (trial INTEGER PRIMARY KEY, npz BLOB NOT NULL)",
        "journal (trial INTEGER, number INTEGER, genes BLOB NOT NULL, value REAL, violation REAL,"
        " constraints BLOB, residuals BLOB, aux TEXT, error TEXT, PRIMARY KEY (trial, number))",
    )
    migrations = {1: migrate_from_version_1, 2: migrate_from_version_2, 3: migrate_from_version_3}

    def find_changes(self, identity: Mapping[str, Any]) -> list[str]:
        """Returns the keys of `identity` whose entries differ from the stored run's.

        Raises:
            InputError: If one of `IMMUTABLE_KEYS` differs.
        """
        changed_keys = find_changes(self.metadata.get("identity", {}), identity)
        if any(key in IMMUTABLE_KEYS for key in changed_keys):
            raise self.build_mismatch_error(changed_keys, None)
        return changed_keys

    def build_mismatch_error(
        self, changed_keys: list[str], remedy: str | None, evidence: str | None = None
    ) -> InputError:
        """Returns the error for a file that holds a different run.

        Args:
            changed_keys: The keys of the identity whose entries differ.
            remedy: What the user can do other than choose another path.
            evidence: A description of a stored value that the problem no longer reproduces.
        """
        alternative = f", or {remedy}" if remedy else ""
        return InputError(
            f"{self.path} holds a run that differs in: {describe_changes(changed_keys, evidence)}. "
            f"Use another path{alternative}. The file is unchanged."
        )

    def read_snapshot(self, trial_index: int) -> NamedArrays | None:
        """Returns the trial's arrays, or None if it has no snapshot."""
        query = "SELECT npz FROM snapshot WHERE trial = ?"
        with self._translate_errors():
            npz = self._has_tables and self._query_scalar(query, trial_index)
            return unpack_arrays(npz) if npz else None

    def write_snapshot(self, trial_index: int, arrays: NamedArrays) -> None:
        query = "INSERT OR REPLACE INTO snapshot VALUES (?, ?)"
        self._connection.execute(query, (trial_index, pack_arrays(arrays)))

    def read_journal(
        self, trial_index: int, start: float = -math.inf, with_vectors: bool = False
    ) -> dict[int, ScoredRow]:
        """Returns the trial's entries from index `start` on, keyed and sorted by index."""
        columns = "constraints, residuals" if with_vectors else "NULL, NULL"
        query = (
            f"SELECT number, genes, value, violation, {columns}, aux, error FROM journal"
            " WHERE trial = ? AND number >= ? ORDER BY number"
        )
        with self._translate_errors():
            rows = self._connection.execute(query, (trial_index, start)) if self._has_tables else ()
            return {index: (genes, _decode_score(*fields)) for index, genes, *fields in rows}

    def write_journal(self, trial_index: int, entries: Iterable[tuple[int, ScoredRow]]) -> None:
        """Inserts or replaces `entries`, which are pairs of an index and its entry."""
        rows = [
            (trial_index, index, genes, *_encode_score(score)) for index, (genes, score) in entries
        ]
        query = "INSERT OR REPLACE INTO journal VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._connection.executemany(query, rows)

    def delete_journal_entries(
        self, trial_index: int, start: float = -math.inf, stop: float = math.inf
    ) -> None:
        """Deletes the trial's entries whose index is in `[start, stop)`."""
        query = "DELETE FROM journal WHERE trial = ? AND number >= ? AND number < ?"
        self._connection.execute(query, (trial_index, start, stop))

    def clear(self) -> None:
        """Deletes every row of every table."""
        for table in ("run", "snapshot", "journal"):
            self._connection.execute(f"DELETE FROM {table}")


def read_run_kind(path: Any) -> str | None:
    """Returns the "kind of run" of the checkpoint at `path`, or None if there is none."""
    if not isinstance(path, str | os.PathLike) or not Path(path).expanduser().is_file():
        return None
    with contextlib.closing(Checkpoint(path)) as checkpoint:
        return checkpoint.metadata.get("identity", {}).get("kind of run")


def _encode_score(score: Score) -> tuple:
    is_tuple = isinstance(score.value, tuple)
    value = np.array(score.value, "<f8").tobytes() if is_tuple else score.value
    aux = None if score.aux is None else encode_aux(score.aux)
    error = score.error and score.error.encode(errors="backslashreplace").decode()
    return value, score.violation, score.constraints or None, score.residuals or None, aux, error


def _decode_score(
    value: Any, violation: Any, constraints: Any, residuals: Any, aux: Any, error: Any
) -> Score:
    numbers = _decode_value(value), _decode_value(violation), 0.0
    return Score(*numbers, constraints or b"", residuals or b"", aux and decode_aux(aux), error)


def _decode_value(stored: float | bytes | None) -> Any:
    if isinstance(stored, bytes):
        return tuple(np.frombuffer(stored, "<f8").tolist())
    return math.nan if stored is None else stored  # SQLite stores NaN as NULL
