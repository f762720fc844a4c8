"""Saves a host-driven trial to a checkpoint, and restores it."""

from collections.abc import Sequence

import jax
import numpy as np

from lemjax.algorithms.base import OutputSizes
from lemjax.runs.host.asynchronous import AsynchronousDriver
from lemjax.runs.host.codec import RowCodec
from lemjax.runs.host.driver import VECTOR_CACHE_LENGTH, HostDriver
from lemjax.runs.host.outputs import OutputLayout
from lemjax.runs.initial import EncodedPoints
from lemjax.runs.jax_modes import use_host_mode
from lemjax.runs.notices import log_rebuilt_state
from lemjax.storage.checkpoint import Checkpoint
from lemjax.storage.database import NamedArrays
from lemjax.storage.schema import decode_trial, encode_trial, has_current_state
from lemjax.trials.score import Score, ScoredRow, build_score_table
from lemjax.trials.trial import TrialSpec
from lemjax.utils.validation import InputError

# In the last column of "pending.scores", which is otherwise a violation and so not negative.
_UNEVALUATED_MARKER = -1


def write_snapshot(checkpoint: Checkpoint, trial_index: int, driver: HostDriver) -> None:
    """Writes the trial's state, its pending points and the reevaluations of its incumbent."""
    driver.flush_buffers()
    objective_count = driver.spec.objective_count
    placeholder = Score.create_unevaluated(objective_count, _UNEVALUATED_MARKER)
    pending_rows, scores = driver.list_queue()
    pending_scores = [score or placeholder for score in scores]
    reevaluation_scores = [score for _, score in driver.reevaluations]
    arrays = encode_trial(driver.stepper.trial) | {
        "pending.rows": np.frombuffer(b"".join(pending_rows), np.uint8),
        "pending.scores": build_score_table(pending_scores, objective_count),
        "counts": np.array([len(driver.log), driver.finalized_at], np.int64),
        "reevaluations": build_score_table(reevaluation_scores, objective_count),
    }
    if driver.running:
        running_rows = (row * len(start_rounds) for row, start_rounds in driver.running.items())
        arrays["running.rows"] = np.frombuffer(b"".join(running_rows), np.uint8)
    if driver.spec.algorithm.needs_outputs:
        layout = driver.output_layout
        vectors = [v for score in pending_scores for v in (score.constraints, score.residuals)]
        arrays |= {
            "output_layout": np.array([layout.is_constrained, *layout.lengths], np.int64),
            "pending.vectors": np.frombuffer(b"".join(vectors), np.uint8),
            "pending.vector_bytes": np.array(list(map(len, vectors)), np.int64),
        }
    checkpoint.write_snapshot(trial_index, arrays)


def rewrite_journal(
    checkpoint: Checkpoint, trial_index: int, driver: HostDriver, start: int
) -> None:
    """Replaces the journal's entries from index `start` on, and the snapshot."""
    checkpoint.delete_journal_entries(trial_index, start=start)
    checkpoint.write_journal(trial_index, enumerate(driver.log[start:], start))
    write_snapshot(checkpoint, trial_index, driver)


def write_initial_values(checkpoint: Checkpoint, trial_index: int, driver: HostDriver) -> None:
    """Replaces the journal's values from `initial`, which have negative indices."""
    checkpoint.delete_journal_entries(trial_index, stop=0)
    checkpoint.write_journal(
        trial_index, enumerate(driver.initial_evaluations, -len(driver.initial_evaluations))
    )


def restore_driver(
    checkpoint: Checkpoint, trial_index: int, driver: HostDriver
) -> dict[int, ScoredRow] | None:
    """Restores a new `driver` to the trial's snapshot.

    Returns:
        The journal's entries that are newer than the snapshot, by index, which the caller must
        tell to `driver`. None if the trial has no snapshot.
    """
    arrays = checkpoint.read_snapshot(trial_index)
    if arrays is None:
        return None
    told_count, driver.finalized_at = arrays["counts"].tolist()
    journal = checkpoint.read_journal(trial_index)
    layout = driver.output_layout
    if driver.spec.algorithm.needs_outputs:
        journal |= checkpoint.read_journal(trial_index, told_count - VECTOR_CACHE_LENGTH, True)
        layout = _read_output_layout(arrays)
    driver.initial_evaluations = [entry for index, entry in journal.items() if index < 0]
    driver.log = [entry for index, entry in journal.items() if 0 <= index < told_count]
    if len(driver.log) != told_count:
        raise InputError(
            f"Cannot use {checkpoint.path}: its journal is incomplete, with {len(driver.log):,} "
            f"of the {told_count:,} evaluations that its snapshot counts."
        )
    spec, template = driver.build_spec(layout), driver.stepper.trial
    with use_host_mode():
        if spec is not driver.spec:
            template = jax.eval_shape(TrialSpec.init_trial, spec, np.int32(0))
        trial = decode_trial(arrays, template, spec)
    if trial_index == 0 and not has_current_state(arrays, template):
        log_rebuilt_state(checkpoint.path)
    driver.resume_trial(trial, layout, *_read_pending(arrays, driver.stepper.codec))
    if isinstance(driver, AsynchronousDriver) and "running.rows" in arrays:
        driver.add_running(_split_rows(arrays["running.rows"], driver.stepper.codec))
    driver.reevaluations = [
        (driver.find_best_row(), Score.from_row(row)) for row in arrays["reevaluations"].tolist()
    ]
    return {index: entry for index, entry in journal.items() if index >= told_count}


def _read_output_layout(arrays: NamedArrays) -> OutputLayout:
    if "output_layout" not in arrays:  # then the stored algorithm had violations, and no outputs
        return OutputLayout(is_constrained=True)
    is_constrained, *lengths = arrays["output_layout"].tolist()
    return OutputLayout(bool(is_constrained), OutputSizes(*lengths))


def _read_pending(arrays: NamedArrays, codec: RowCodec) -> tuple[list[bytes], list[Score | None]]:
    """Returns the pending points and their scores, with None for those not yet evaluated."""
    scores = [
        None if row[-1] == _UNEVALUATED_MARKER else Score.from_row(row)
        for row in arrays["pending.scores"].tolist()
    ]
    if "pending.vectors" in arrays:
        vectors = np.split(arrays["pending.vectors"], np.cumsum(arrays["pending.vector_bytes"]))
        for index, score in enumerate(scores):
            constraints, residuals = map(np.ndarray.tobytes, vectors[2 * index : 2 * index + 2])
            scores[index] = score and score._replace(constraints=constraints, residuals=residuals)
    return _split_rows(arrays["pending.rows"], codec), scores


def _split_rows(joined: np.ndarray, codec: RowCodec) -> list[bytes]:
    return [row.tobytes() for row in joined.reshape(-1, codec.row_bytes)]


def build_initial_points(
    entries: Sequence[ScoredRow], codec: RowCodec, spec: TrialSpec
) -> EncodedPoints | None:
    """Returns the entries within `spec`'s bounds, as the initial points of a restarted search."""
    if not entries:
        return None
    rows, scores = zip(*entries, strict=True)
    values = np.array([score.value for score in scores])
    violations = np.array([score.violation for score in scores])
    return EncodedPoints.from_previous_run(
        codec.decode_rows(rows), spec.space.layout, spec.objective_count, values, violations
    )
