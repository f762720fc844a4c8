"""Marks the branches of an algorithm that a run on the host compiles separately."""

from collections.abc import Callable

import jax

PHASE_SCOPE, EARLY_PHASE_SCOPE = "lemjax_phase", "lemjax_early_phase"


def mark_phase[F: Callable](function: F, is_early: bool = False) -> F:
    """Marks a branch of `jax.lax.cond` or `jax.lax.switch` in `ask` or `tell` as a phase.

    A run on the host compiles a phase when it first takes that branch, or earlier in the background
    while it waits for evaluations. A traced run compiles every branch at once. The results are the
    same up to rounding.

    Mark only code that is slow to compile, since the host makes further calls of about 0.1 ms each
    around a phase. The mark has no effect inside a loop or a nested `jax.jit`.

    Args:
        function: The branch.
        is_early: Whether nearly every run takes it within its first rounds, so that its compilation
            should start at once. Default False.

    Returns:
        A function with the same results.

    Example:
        ```python
        def refit_model(weights):
            return jnp.linalg.solve(jnp.eye(3) + 1, weights)


        weights = jax.lax.cond(True, lj.mark_phase(refit_model), lambda old: old, jnp.ones(3))
        ```
    """

    def run_phase(*inputs: object) -> object:
        with jax.named_scope(EARLY_PHASE_SCOPE if is_early else PHASE_SCOPE):
            return function(*inputs)

    return run_phase  # type: ignore[return-value]
