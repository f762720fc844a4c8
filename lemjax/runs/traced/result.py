"""The result of a run under `jax.jit` or `jax.vmap`, which is a pytree of arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Num, Shaped

from lemjax.results.history import History
from lemjax.results.status import Status, decode_statuses
from lemjax.runs.collect import build_final_entry, compute_metrics, compute_value_and_stderr
from lemjax.runs.traced.aux_program import AuxArrays
from lemjax.spaces.layout import Genes, Layout
from lemjax.trials.trial import Trial, TrialSpec, TrialSummary
from lemjax.utils.tree import pytree, static, tree_index
from lemjax.utils.validation import check_choice


@pytree
class StatusArray:
    """Statuses as integer codes. Compare it with `==`, as in `result.status == "target"`.

    Outside the transformation, `np.asarray` gives the `lj.Status` of each entry.

    Attributes:
        code: The `Status.code` of each entry.
    """

    code: Int[Array, "*batch"]

    def __eq__(self, other: object) -> Any:
        if isinstance(other, StatusArray):
            return self.code == other.code
        return self.code == Status(check_choice("status", other, tuple(map(str, Status)))).code

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __getitem__(self, index: Any) -> "StatusArray":
        return tree_index(self, index)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Shaped[np.ndarray, "*batch"]:
        return np.asarray(decode_statuses(np.asarray(self.code)), dtype or object)

    def __repr__(self) -> str:
        if isinstance(self.code, jax.core.Tracer) or not hasattr(self.code, "dtype"):
            return f"StatusArray({self.code!r})"
        return str(np.asarray(self))


@pytree
class TracedResult:
    """What `minimize` and `maximize` return under a JAX transformation.

    It has the fields of `lj.Result` except `rules` and `evaluated`, as JAX arrays. `trials` and
    each `vmap` add a leading axis.

    Attributes:
        value: The objective value at `x`, or NaN if no evaluation was finite.
        stderr: The standard error of a noisy `value`. Zero without noise.
        evaluations: The number of evaluations that count against the budget.
        failures: The number of those evaluations that returned NaN or infinity.
        generations: The number of generations completed after the initial population.
        status: Why the trial terminated.
        feasible: Whether `x` has a finite value and satisfies every constraint.
        violation: The total constraint violation at `x`.
        history: The progress by generation, padded to a fixed length with its last entry.
        info: The algorithm's own metrics, by name.
        direction: "min" or "max".
    """

    value: Float[Array, "*batch"]
    stderr: Float[Array, "*batch"]
    evaluations: Int[Array, "*batch"]
    failures: Int[Array, "*batch"]
    generations: Int[Array, "*batch"]
    status: StatusArray
    feasible: Bool[Array, "*batch"]
    violation: Float[Array, "*batch"]
    history: History
    info: dict[str, Num[Array, "..."]]
    _genes: Genes
    direction: str = static()
    _layout: Layout = static()
    _aux: AuxArrays | None = None

    @property
    def aux(self) -> Any:
        """The `aux` of the objective's `Outcome` at `x`, whose arrays have the leading axes."""
        return None if self._aux is None else self._aux.build_tree()

    @property
    def x(self) -> Any:
        """The best point, as the objective receives it."""
        decode = self._layout.decode_variables
        for _ in range(jnp.ndim(self.value)):
            decode = jax.vmap(decode)
        return self._layout.structure.unflatten(iter(decode(self._genes)))


def collect_traced_result(
    spec: TrialSpec, trial: Trial, summary: TrialSummary, direction: str
) -> TracedResult:
    """Builds the result of a terminated trial. `summary` precedes its final reevaluations."""
    metrics = compute_metrics(trial.best, summary, jnp)
    metrics["status"] = StatusArray(metrics["status"])
    final_entry = build_final_entry(spec, trial.evaluations, summary)
    return TracedResult(
        **metrics,
        **compute_value_and_stderr(spec, trial.best, summary, jnp),
        evaluations=trial.evaluations,
        failures=trial.failures,
        history=trial.history.build_padded_history(metrics["generations"], final_entry, spec.sign),
        info=summary.info,
        _genes=trial.best.genes,
        direction=direction,
        _layout=spec.space.layout,
    )
