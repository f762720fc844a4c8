"""The stop rules of a trial.

`delta` is the δ-close criterion used in Michalski, Wojtusiak and Kaufman, "Intelligent Optimization
via Learnable Evolution Model".
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lemjax.utils.tree import pytree
from lemjax.utils.validation import (
    MAX_COUNT,
    InputError,
    check_float,
    check_integer,
    check_scalar_tracer,
)

MAX_REEVALUATIONS = 32  # samples whose mean is a noisy incumbent's value


@pytree
class StopRules:
    """Limits, as NumPy scalars or tracers. A rule that was not given has one that is never met.

    Attributes:
        budget: The maximum number of evaluations.
        reserve: The part of `budget` that is reserved for reevaluating a noisy incumbent, and the
            sample count of each reevaluation. It is zero without noise.
        generations: The maximum number of generations after the first population.
        patience: The maximum number of consecutive generations without an improvement.
        target: The target, as a loss.
        delta: The fraction of the first population's gap to `target` that may remain.
    """

    budget: Int[Any, ""]
    reserve: Int[Any, ""]
    generations: Int[Any, ""]
    patience: Int[Any, ""]
    target: Float[Any, ""]
    delta: Float[Any, ""]

    @staticmethod
    def of(
        *,
        budget: int | None,
        generations: int | None,
        target: float | None,
        patience: int | None,
        delta: float | None,
        max_time: float | None = None,
        sign: Float[Any, "*objectives"],
        gene_count: int,
        noisy: bool,
    ) -> "StopRules":
        """Validates the keywords of `minimize`, which may be tracers, and applies the defaults.

        The host enforces `max_time`, which here only removes the default budget.
        """
        if delta is not None and target is None:
            raise InputError("delta needs the best possible value; give it as target=.")
        if budget is None and generations is None and patience is None and max_time is None:
            # A target may never be met, so it too needs a budget.
            budget = min(1000 * max(gene_count, 10), 10**7) * (1 if target is None else 100)
        max_evaluations = _parse_limit("budget", budget, 1)
        xp: ModuleType = jnp if isinstance(max_evaluations, jax.core.Tracer) else np
        reserve = xp.minimum(count_reevaluations(max_evaluations, xp), max_evaluations - 1)
        return StopRules(
            budget=max_evaluations,
            reserve=reserve if noisy else np.int32(0),
            generations=_parse_limit("generations", generations, 0),
            patience=_parse_limit("patience", patience, 1),
            target=_round_down(-np.inf if target is None else sign * check_float("target", target)),
            delta=_round_down(0.0 if delta is None else check_float("delta", delta, 0, 1)),
        )

    def compute_loss_threshold(self, first_loss: Float[Array, ""]) -> Float[Array, ""]:
        """Returns the loss that meets `target` and `delta`, given the first population's best."""
        slack = self.delta * jnp.abs(first_loss - self.target)
        return self.target + jnp.where(jnp.isfinite(slack), slack, 0)

    def count_remaining(self, evaluations: Int[Any, ""]) -> Int[Any, ""]:
        """Returns how many more evaluations the search may use, which excludes `reserve`."""
        return self.budget - self.reserve - evaluations


def count_reevaluations(evaluation_count: Int[Any, ""], xp: ModuleType = np) -> Int[Any, ""]:
    """Returns the sample count of a noisy incumbent, in a run of `evaluation_count` evaluations."""
    return xp.clip(evaluation_count // 10, 2, MAX_REEVALUATIONS)


def _parse_limit(name: str, value: int | None, low: int) -> Int[Any, ""]:
    """Returns an int32. A tracer cannot be validated, so it is clipped to the valid range."""
    if isinstance(value, jax.core.Tracer):
        tracer = check_scalar_tracer(name, value)
        promoted = tracer.astype(jnp.promote_types(tracer.dtype, np.int32))
        return jnp.clip(promoted, low, MAX_COUNT).astype(np.int32)
    return np.int32(MAX_COUNT if value is None else check_integer(name, value, low))


def _round_down(value: Float[Any, ""]) -> Float[Any, ""]:
    """Converts to JAX's float type, so that a loss below the result is also below `value`."""
    if isinstance(value, jax.core.Tracer):
        return value.astype(float)
    with np.errstate(over="ignore"):
        rounded = jnp.result_type(float).type(value)
    return np.nextafter(rounded, rounded.dtype.type(-np.inf)) if float(rounded) > value else rounded
