"""Selects the journal entries to verify against the problem before a run resumes."""

from collections.abc import Sequence

import numpy as np

from lemjax.runs.host.codec import RowCodec
from lemjax.runs.objective import APrioriConstraints
from lemjax.storage.checkpoint import Checkpoint
from lemjax.storage.verification import StoredValues
from lemjax.trials.score import ScoredRow
from lemjax.trials.trial import TrialSpec


def read_unverified_entries(checkpoint: Checkpoint, trial_index: int) -> list[ScoredRow]:
    """Returns a trial's evaluations, except those that `force_resume` has marked as trusted."""
    trusted_count = checkpoint.metadata.get("trusted_counts", {}).get(str(trial_index), 0)
    return list(checkpoint.read_journal(trial_index, trusted_count).values())


def describe_violated_constraint(
    entries: Sequence[ScoredRow],
    codec: RowCodec,
    spec: TrialSpec,
    constraints: APrioriConstraints | None,
) -> str | None:
    """Describes the first point that violates `constraints` by more than was stored, if any."""
    if constraints is None or not entries:
        return None
    points = spec.space.layout.decode_points(codec.decode_rows([row for row, _ in entries]))
    for violation, (_, score) in zip(constraints.compute_violations(points), entries, strict=True):
        if violation > score.violation and not np.isclose(violation, score.violation, atol=0):
            return f"a stored point now violates the constraints by {violation:.6g}"
    return None


def select_best_values(
    entries: Sequence[ScoredRow], codec: RowCodec, spec: TrialSpec
) -> StoredValues | None:
    """Returns the best point in each objective, or None if there is no point to verify.

    Under noise it is the last point, if it has several samples: that is the reevaluated incumbent.
    """
    if not entries:
        return None
    rows = [row for row, _ in entries]
    values = np.array([score.value for _, score in entries])
    violations = np.array([score.violation for _, score in entries])
    if spec.noisy:
        samples = values[[row == rows[-1] for row in rows] & np.isfinite(values)]
        if len(samples) < 2:
            return None
        stderr = samples.std(ddof=1, keepdims=True) / len(samples) ** 0.5
        mean = samples.mean(keepdims=True)
        return StoredValues(
            codec.decode_rows(rows[-1:]), mean, violations[-1:], stderr, len(samples)
        )
    losses = (spec.sign * values).reshape(len(rows), -1)
    is_failed = ~np.isfinite(losses).all(axis=1)
    indices = np.unique([np.lexsort((column, violations, is_failed))[0] for column in losses.T])
    genes = codec.decode_rows([rows[index] for index in indices])
    return StoredValues(genes, values[indices], violations[indices])
