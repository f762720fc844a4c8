"""Keeps an asynchronous `Optimizer` in step with the trials of an Optuna study."""

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from lemjax.algorithms.base import Algorithm
from lemjax.algorithms.lem.algorithm import LEM
from lemjax.algorithms.lemmo import LEMMO
from lemjax.bridges.optuna_space import Point, StudySpace, Suggestion, has_all_parameters
from lemjax.results.evaluated import Evaluated
from lemjax.runs.config import MAX_OBJECTIVES
from lemjax.runs.host.optimizer import Optimizer
from lemjax.runs.objective import Outcome
from lemjax.utils.validation import MAX_COUNT

_ATTRIBUTE_PREFIX = "lemjax:suggestion:"
_MAX_ATTRIBUTE_LENGTH = 1000  # a database holds 2,048 characters, after escaping the text again
_CONCURRENCY_WINDOW = 128  # the latest trials, whose overlap shows the number of workers
_SATISFIED = -1.0  # the value of a constraint that a trial has not set


class StudySearch:
    """An `Optimizer` over one space, which is told each trial of a study as it finishes.

    A pickled search holds the optimizer as the bytes of its checkpoint, until it is next used.

    Attributes:
        space: The parameters that it searches.
        mismatch_count: The number of trials since its start that `space` does not describe.
    """

    def __init__(
        self,
        space: StudySpace,
        trials: Sequence[FrozenTrial],
        directions: Sequence[StudyDirection],
        algorithm: Algorithm | None,
        seed: int,
    ) -> None:
        self.space, self.mismatch_count = space, 0
        self._checkpoint: bytes | None = None
        self._algorithm = algorithm or (LEM() if len(directions) == 1 else LEMMO())
        self._weights = _compute_weights(trials, directions)
        self._worker_count = estimate_worker_count(trials)
        self._told_numbers: set[int] = set()
        self._pending_points: list[Point] = []
        outcomes = self._collect_finished_trials(trials)
        self.mismatch_count = 0
        # `Evaluated` holds no single constraints, so the latest points get theirs through `tell`.
        untold_count = self._algorithm.population_size // 2 if space.constraint_names else 0
        untold = dict(list(outcomes.items())[::-1][:untold_count])
        values = [None if point in untold else outcome.value for point, outcome in outcomes.items()]
        violations = [
            0 if point in untold else sum(max(value, 0) for value in outcome.constraints or ())
            for point, outcome in outcomes.items()
        ]
        objective_count = min(len(directions), MAX_OBJECTIVES)
        self._optimizer = Optimizer(
            space.build_variables(),
            ["min"] * objective_count if objective_count > 1 else "min",
            algorithm=self._algorithm,
            budget=MAX_COUNT,
            initial=Evaluated(list(outcomes), values, violations),
            seed=seed,
            asynchronous=True,
            workers=self._worker_count,
        )
        self._tell_outcomes(untold)

    def __getstate__(self) -> dict[str, Any]:
        if self._checkpoint is not None:
            return vars(self)
        with tempfile.TemporaryDirectory() as directory:
            self._optimizer.save(path := Path(directory, "search.db"))
            return vars(self) | {"_optimizer": None, "_checkpoint": path.read_bytes()}

    def update(self, trials: Sequence[FrozenTrial]) -> None:
        """Tells the optimizer the trials that have finished, and those that are running."""
        if self._checkpoint is not None:
            self._optimizer, self._checkpoint = self._load_optimizer(self._checkpoint), None
        self._tell_outcomes(self._collect_finished_trials(trials))
        running = (trial for trial in trials if trial.state == TrialState.RUNNING)
        points = [point for trial in running if (point := self._encode_trial(trial))]
        self._optimizer.cancel(list(set(self._pending_points).difference(points)))
        self._optimizer.add_pending(points)
        self._pending_points = points

    def suggest(self) -> Suggestion:
        """Returns the parameters for a new trial, or none if a finite space is exhausted."""
        if not (points := self._optimizer.ask(1)):
            return Suggestion({}, {})
        self._pending_points.append(self.space.reset_inactive(points[0]))
        return self.space.decode_point(points[0])

    def _load_optimizer(self, checkpoint: bytes) -> Optimizer:
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, "search.db")).write_bytes(checkpoint)
            variables = self.space.build_variables()
            return Optimizer.load(
                path,
                variables,
                algorithm=self._algorithm,
                asynchronous=True,
                workers=self._worker_count,
            )

    def _encode_trial(self, trial: FrozenTrial) -> Point | None:
        return self.space.encode_trial(trial, read_suggestion(trial))

    def _tell_outcomes(self, outcomes: dict[Point, Outcome]) -> None:
        self._optimizer.tell(list(outcomes), list(outcomes.values()))

    def _collect_finished_trials(self, trials: Sequence[FrozenTrial]) -> dict[Point, Outcome]:
        """Returns the outcomes of the trials that have finished since the last call."""
        outcomes: dict[Point, Outcome] = {}
        for trial in trials:
            if trial.number not in self._told_numbers and trial.state.is_finished():
                self._told_numbers.add(trial.number)
                self.mismatch_count += has_all_parameters(trial) and not self.space.describes(trial)
                point = self._encode_trial(trial)
                if point and (point not in outcomes or trial.state == TrialState.COMPLETE):
                    outcomes[point] = self._build_outcome(trial)
        return outcomes

    def _build_outcome(self, trial: FrozenTrial) -> Outcome:
        is_complete = trial.state == TrialState.COMPLETE
        values = trial.values if is_complete else [math.nan] * len(self._weights)
        weighted = [weight * value for weight, value in zip(self._weights, values, strict=True)]
        losses = [sum(weighted[i::MAX_OBJECTIVES]) for i in range(len(weighted))[:MAX_OBJECTIVES]]
        loss: Any = losses if len(losses) > 1 else losses[0]
        constraints = trial.constraints
        if not (is_complete and (constraints or self.space.constraint_names)):
            return Outcome(loss)
        named = [constraints.pop(name, _SATISFIED) for name in self.space.constraint_names]
        # The last entry covers any new constraint, until the space is inferred again.
        return Outcome(loss, [*named, max(constraints.values(), default=_SATISFIED)])


def write_suggestion(study: Study, trial: FrozenTrial, suggestion: Suggestion) -> None:
    """Stores a suggestion with its trial, so that other workers see it before the trial uses it.

    Optuna has no public method for this, so it calls the storage as Optuna's own samplers do.
    """
    text = json.dumps(suggestion)
    for index, start in enumerate(range(0, len(text), _MAX_ATTRIBUTE_LENGTH)):
        chunk = text[start : start + _MAX_ATTRIBUTE_LENGTH]
        study._storage.set_trial_system_attr(trial._trial_id, f"{_ATTRIBUTE_PREFIX}{index}", chunk)


def read_suggestion(trial: FrozenTrial) -> Suggestion:
    """Returns what `write_suggestion` stored, which is empty if that is absent or incomplete."""
    chunks: list[str] = []
    while chunk := trial.system_attrs.get(f"{_ATTRIBUTE_PREFIX}{len(chunks)}"):
        chunks.append(chunk)
    try:
        return Suggestion(*json.loads("".join(chunks)))
    except json.JSONDecodeError:
        return Suggestion({}, {})


def estimate_worker_count(trials: Sequence[FrozenTrial]) -> int:
    """Returns the largest number of recent trials that were running when one of them finished."""
    intervals = [
        (trial.datetime_start, trial.datetime_complete)
        for trial in trials[-_CONCURRENCY_WINDOW:]
        if trial.datetime_start
    ]
    counts = (
        sum(start < time <= (end or time) for start, end in intervals)
        for _, time in intervals
        if time
    )
    return max([1, *counts])


def _compute_weights(
    trials: Sequence[FrozenTrial], directions: Sequence[StudyDirection]
) -> list[float]:
    """Returns the factors from values to losses.

    Objectives beyond `MAX_OBJECTIVES` are added to earlier ones, so all are then divided by their
    spread. A point that is Pareto-optimal for those sums is Pareto-optimal for the study.
    """
    signs = np.array([-1.0 if d == StudyDirection.MAXIMIZE else 1.0 for d in directions])
    rows = [trial.values for trial in trials if trial.state == TrialState.COMPLETE]
    rows = [row for row in rows if np.isfinite(row).all()]
    spreads = np.std(rows, axis=0) if rows and len(signs) > MAX_OBJECTIVES else 1
    return (signs / np.where(np.greater(spreads, 0), spreads, 1)).tolist()
