"""Builds a `Result` or `Fronts` from the state of trials."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from lemjax.results.evaluated import Evaluated
from lemjax.results.front import FrontArrays, Fronts
from lemjax.results.result import Result
from lemjax.results.status import decode_statuses
from lemjax.spaces.layout import Genes
from lemjax.trials.history import HistoryBuffer
from lemjax.trials.incumbent import Incumbent
from lemjax.trials.trial import TrialReport, TrialSpec, TrialSummary
from lemjax.utils.tree import tree_index


def collect_result(
    spec: TrialSpec,
    report: TrialReport,
    summary: TrialSummary,
    evaluated: list[Evaluated] | None = None,
) -> Any:
    """Returns a `Result` with a trial axis, or `Fronts` if there are several objectives.

    Args:
        spec: The settings that the trials share.
        report: NumPy arrays with the trials on a leading axis.
        summary: The trials' summary from before the final reevaluations of their incumbents.
        evaluated: Each trial's evaluations, if they were made on the host.
    """
    metrics = compute_metrics(report.best, summary, np)
    shared_fields: dict[str, Any] = metrics | {
        "status": decode_statuses(metrics["status"]),
        "evaluations": np.asarray(report.evaluations, np.int64),
        "failures": np.asarray(report.failures, np.int64),
        "info": summary.info,
        "evaluated": evaluated,
        "_space": spec.space,
        "_rule_log": report.learned,
    }
    sign = np.asarray(spec.sign, float)
    direction = np.where(sign > 0, "min", "max").tolist()
    if spec.objective_count:
        front_arrays = _LazyFrontArrays(report, sign)
        return Fronts(**shared_fields, directions=tuple(direction), _front_arrays=front_arrays)
    final_entry = build_final_entry(spec, np.asarray(report.evaluations), summary)
    return Result(
        **shared_fields,
        **compute_value_and_stderr(spec, report.best, summary, np),
        x=spec.space.layout.decode_stacked(report.best.genes),
        history=report.history.build_history(metrics["generations"], final_entry, float(sign)),
        direction=direction,
        _trial_genes=report.best.genes,
    )


def attach_aux(result: Any, list_aux: Callable[[Genes, Sequence[int]], list]) -> Any:
    """Sets the `aux` of a result of `collect_result`.

    `list_aux` takes rows of genes and the trial index of each, and returns the `aux` of each.
    """
    if isinstance(result, Result):
        assert result._trial_genes is not None
        return replace(result, aux=list_aux(result._trial_genes, range(len(result))))
    fronts = enumerate(result._front_arrays[index] for index in range(len(result)))
    aux = [
        list_aux(genes, [i] * len(values)) if len(values) else [] for i, (genes, values) in fronts
    ]
    return replace(result, aux=aux)


def compute_metrics(incumbent: Incumbent, summary: TrialSummary, xp: ModuleType) -> dict[str, Any]:
    """Returns fields that results and fronts share, as arrays of `xp`. The status is a code."""
    fitness = incumbent.fitness
    loss = xp.asarray(fitness.loss, float)
    is_finite, zeros = xp.isfinite(loss), xp.zeros_like(loss)
    violation = zeros if fitness.violation is None else zeros + fitness.violation
    return {
        "generations": xp.maximum(summary.generation, 0).astype(int),
        "status": summary.resolve_status(is_finite, xp),
        "feasible": is_finite & (violation == 0),
        "violation": xp.where(xp.isfinite(violation), violation, np.nan),
    }


def compute_value_and_stderr(
    spec: TrialSpec, incumbent: Incumbent, summary: TrialSummary, xp: ModuleType
) -> dict[str, Any]:
    """Returns the fields `value` and `stderr` of a single-objective result, as arrays of `xp`."""
    loss = xp.asarray(incumbent.fitness.loss, float)
    stderr = xp.where(xp.isfinite(incumbent.stderr), incumbent.stderr, np.nan) if spec.noisy else 0
    has_value = xp.isfinite(loss)
    if spec.may_estimate:
        # Until the estimate is evaluated, the loss is a sample of another point.
        has_value &= ~xp.isinf(incumbent.stderr) | (summary.generation < 0)
    return {
        "value": xp.where(has_value, spec.sign * loss, np.nan),
        "stderr": xp.zeros_like(loss) + stderr,
    }


def build_final_entry(
    spec: TrialSpec, evaluations: Int[ArrayLike, "*trials"], summary: TrialSummary
) -> HistoryBuffer:
    """Returns the last entry of the history."""
    metrics = {name: summary.info[name] for name in spec.algorithm.history_metrics}
    return HistoryBuffer(summary.loss, evaluations, metrics)


class _LazyFrontArrays(Sequence[FrontArrays]):
    """Each trial's nondominated points, sorted by the first objective.

    They are extracted on access, since a callback gets every trial's front after each round.
    """

    def __init__(self, report: TrialReport, sign: np.ndarray) -> None:
        self._report, self._sign = report, sign

    def __len__(self) -> int:
        return len(self._report.evaluations)

    def __getitem__(self, trial_index: Any) -> Any:
        archive, incumbent = tree_index((self._report.archive, self._report.best), trial_index)
        assert archive is not None
        genes, losses = archive.genes, np.stack(archive.slots.losses, axis=1)
        if not archive.slots.is_used.any():
            # No point satisfied the a priori constraints, so at most the least infeasible one,
            # the incumbent, has been evaluated.
            genes = tree_index(incumbent.genes, None)
            losses = np.asarray(incumbent.fitness.objectives)[None]
        order = np.lexsort(losses.T[::-1])[: np.isfinite(losses[:, 0]).sum()]
        return tree_index(genes, order), self._sign * losses[order]
