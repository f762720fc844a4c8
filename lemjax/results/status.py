"""The reasons for which a trial terminates."""

import collections
import enum
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

MAX_IDLE_ROUNDS = 500


class Status(enum.StrEnum):
    """Why a trial terminated. A member equals its lowercase name: `result.status == "target"`.

    Attributes:
        RUNNING: No stop rule holds yet. A callback or an `Optimizer` can see this.
        TARGET: The best value reached the target.
        BUDGET: The evaluation budget is used up.
        GENERATIONS: The trial completed `generations` generations.
        PATIENCE: The best value, or the front, did not improve for `patience` generations.
        STALLED: 500 consecutive rounds evaluated no point and did not improve the best one, since
            every proposal was already known or was screened out.
        EXHAUSTED: An external or ask/tell run has evaluated every point of a finite space.
        STOPPED: The callback returned a true value.
        NO_FINITE_VALUE: The best point has no finite value.
        PRECISION: float32 cannot distinguish the best points; enable `jax_enable_x64`.
        MAX_TIME: `max_time` seconds have passed.
    """

    RUNNING = "running"
    TARGET = "target"
    BUDGET = "budget"
    GENERATIONS = "generations"
    PATIENCE = "patience"
    STALLED = "stalled"
    EXHAUSTED = "exhausted"
    STOPPED = "stopped"
    NO_FINITE_VALUE = "no_finite_value"
    PRECISION = "precision"
    MAX_TIME = "max_time"

    @property
    def code(self) -> int:
        """The integer that represents this status in compiled code."""
        return list(Status).index(self)

    @property
    def message(self) -> str:
        """A sentence that explains the status, with the remedy if there is one."""
        return _MESSAGES[self]

    def __repr__(self) -> str:
        return repr(self.value)


_MESSAGES = {
    Status.RUNNING: "No stop rule holds yet.",
    Status.TARGET: "The target was reached.",
    Status.BUDGET: "The evaluation budget is used up.",
    Status.GENERATIONS: "The generation limit was reached.",
    Status.PATIENCE: "The best value did not improve for `patience` generations.",
    Status.STALLED: f"{MAX_IDLE_ROUNDS} consecutive rounds proposed no new point to evaluate.",
    Status.EXHAUSTED: "Every point of the space has been evaluated.",
    Status.MAX_TIME: "The time limit was reached.",
    Status.STOPPED: "The callback stopped the run.",
    Status.NO_FINITE_VALUE: "The objective returned no finite value; check it and the bounds.",
    Status.PRECISION: "float32 cannot distinguish the best points; for more precision, use "
    'jax.config.update("jax_enable_x64", True).',
}


def decode_statuses(codes: Int[np.ndarray, "*trials"]) -> Shaped[Any, "*trials"]:
    """Returns the `Status` of each code, as an array of objects."""
    return np.array(list(Status), object)[codes]


def describe_termination(result: Any) -> str:
    """Formats the counts and the status of one trial's `Result` or `Front`."""
    failures = f", {result.failures:,} not finite" if result.failures else ""
    return (
        f"  {result.evaluations:,} evaluations{failures}, {result.generations:,} generations\n"
        f"  {result.status}: {result.status.message}"
    )


def describe_terminations(results: Any) -> str:
    """Formats the mean evaluations and the status counts of a `Result` with trials, or `Fronts`."""
    status_counts = collections.Counter(results.status)
    return (
        f"  {results.evaluations.mean():,.0f} evaluations per trial\n"
        f"  status: {', '.join(f'{status} {count:,}' for status, count in status_counts.items())}"
    )


def describe_violation(violation: float) -> str:
    """Returns the suffix of a result's heading, which is empty unless `violation` is positive."""
    return f", infeasible by {violation:.3g}" if violation > 0 else ""
