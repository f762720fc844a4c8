"""Upgrades of checkpoints that earlier releases wrote, one function for each format version."""

import collections
import re
import sqlite3

import numpy as np

from lemjax.storage.database import NamedArrays, pack_arrays, unpack_arrays
from lemjax.storage.schema import get_array

# Version 1 named each array by its pytree path in release 0.1.0's classes, in the order of the
# leaves. Each pattern maps to a template of the new name, in which `{index}` counts its matches.
_VERSION_1_NAMES = {
    r"trial\.random\.words": "key",
    r"trial\.(rounds|evaluations|failures)": "{}",
    r"trial\.prepaid": "partial_batch_count",
    r"trial\.idle": "idle_rounds",
    r"trial\.state\b.*": "state.{index}",
    r"trial\.state\.generation": "generation",
    r"trial\.state\.population\[.*": "population.genes.{index}",
    r"trial\.state\.fitness\.(loss|violation|objectives)": "population.{}",
    r"trial\.best\.genes\[.*": "answer.genes.{index}",
    r"trial\.best\.(?:fitness\.)?(loss|violation|objectives|stderr|generation)": "answer.{}",
    r"trial\.best\.grain": "answer.min_loss_gap",
    r"trial\.ring\.(loss|evaluations)": "history.{}",
    r"trial\.ring\.info\['(.*)'\]": "history.info.{}",
    r"trial\.archive\.genes\[.*": "archive.genes.{index}",
    r"trial\.archive\.slots\.(losses|guards)\[(\d+)\]": "archive.{}.{}",
    r"trial\.archive\.violation": "archive.violation",
    r"agenda\.(rows|scores)": "pending.{}",
    r"repeats": "reevaluations",
    r"counts": "counts",
}


def migrate_from_version_1(connection: sqlite3.Connection) -> None:
    """Renames the arrays of every snapshot."""
    for (trial_index,) in connection.execute("SELECT trial FROM snapshot").fetchall():
        query = "SELECT npz FROM snapshot WHERE trial = ?"
        (npz,) = connection.execute(query, (trial_index,)).fetchone()
        migrated = pack_arrays(_rename_version_1_arrays(unpack_arrays(npz)))
        connection.execute("UPDATE snapshot SET npz = ? WHERE trial = ?", (migrated, trial_index))


def migrate_from_version_2(connection: sqlite3.Connection) -> None:
    """Adds the journal's columns for each evaluation's vectors."""
    for column in ("constraints", "residuals"):
        connection.execute(f"ALTER TABLE journal ADD COLUMN {column} BLOB")


def migrate_from_version_3(connection: sqlite3.Connection) -> None:
    """Adds the journal's columns for each evaluation's auxiliary data and error."""
    for column in ("aux", "error"):
        connection.execute(f"ALTER TABLE journal ADD COLUMN {column} TEXT")


def _rename_version_1_arrays(arrays: NamedArrays) -> NamedArrays:
    renamed, match_counts = {}, collections.Counter[str]()
    for old_name, array in arrays.items():
        for pattern, template in _VERSION_1_NAMES.items():
            if match := re.fullmatch(pattern, old_name):
                renamed[template.format(*match.groups(), index=match_counts[template])] = array
                match_counts[template] += 1
    return renamed | {"state_version": np.ones_like(get_array(renamed, "evaluations"))}
