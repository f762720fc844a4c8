"""A run inside a user's `jax.jit` or `jax.vmap`: one compiled loop, with no host in between."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float, Int, PyTree

from lemjax.results.status import Status
from lemjax.runs.config import MonitorConfig, RunConfig
from lemjax.runs.traced.aux_program import AuxProgram
from lemjax.runs.traced.chunking import choose_chunk_length
from lemjax.runs.traced.loop import Loop
from lemjax.runs.traced.objective import TracedObjective
from lemjax.runs.traced.result import TracedResult, collect_traced_result
from lemjax.spaces.space import Space
from lemjax.utils.program import Program
from lemjax.utils.random import Random
from lemjax.utils.tree import tree_index
from lemjax.utils.validation import InputError, needs_float64
from lemjax.utils.xla import select_by_platform

_SAMPLE_COUNT = 8  # points at which the objective's values are inspected
_UNLIMITED_ROUNDS = np.int32(np.iinfo(np.int32).max)


def is_transformed(inputs: PyTree) -> bool:
    """Whether a trace such as that of `jax.jit` is active, or `inputs` hold a tracer."""
    constant = jax.device_put(np.int32(0))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((constant, inputs)))


def run_transformed(
    loop: Loop, aux_program: AuxProgram | None, config: RunConfig, monitor_config: MonitorConfig
) -> TracedResult:
    """Runs every trial to its end, with the loop that a plain call uses on this platform."""
    _check_options(config, monitor_config)
    trial_indices = np.arange(config.trial_count, dtype=np.int32)

    def run_trial(loop: Loop, trial_index: Int[Array, ""]) -> TracedResult:
        trial, summary = loop.run_rounds(
            loop.init_trial(trial_index), jnp.asarray(_UNLIMITED_ROUNDS)
        )
        if loop.objective.noisy or loop.objective.has_a_priori_constraints:
            trial = loop.finalize_trial(trial)
        if trial.best.fitness.loss.dtype == np.float32:
            is_rounded = _has_rounded_values(loop) & jnp.isfinite(trial.best.feasible_loss)
            # A rounded value may equal a target that the true value misses.
            status = jnp.where(is_rounded, Status.PRECISION.code, summary.status)
            summary = summary._replace(status=status)
        return collect_traced_result(loop.spec, trial, summary, config.direction)

    def run_trials(loop: Loop, aux_program: AuxProgram | None) -> TracedResult:
        def run_in_sequence() -> TracedResult:
            # As a program, since `sequential_vmap` takes no tracer from a closure.
            program = Program.trace(
                lambda trial_index: run_trial(loop, trial_index), trial_indices[0]
            )
            return jax.vmap(sequential_vmap(Program.__call__), (None, 0))(program, trial_indices)

        def run_in_parallel() -> TracedResult:
            chunked = replace(loop, chunk_length=choose_chunk_length(loop, len(trial_indices)))
            return jax.vmap(lambda trial_index: run_trial(chunked, trial_index))(trial_indices)

        result = select_by_platform(run_in_sequence, run_in_parallel)
        if aux_program is not None:
            result = replace(result, _aux=jax.lax.map(aux_program.evaluate_point, result._genes))
        return result if config.trials else tree_index(result, 0)

    return jax.jit(run_trials)(loop, aux_program)


@jax.jit
def sample_losses(objective: TracedObjective, space: Space) -> Float[Array, "objectives samples"]:
    """Returns a row for each objective, with its values at a few fixed random points."""
    rng = Random.of(0)
    genes = space.sample(rng.key(), _SAMPLE_COUNT)
    fitness = objective.evaluate_batch(space, genes, rng, 1.0).fitness
    return fitness.loss[None] if fitness.objectives is None else fitness.objectives.T


def _has_rounded_values(loop: Loop) -> Bool[Array, ""]:
    """Whether a plain call would switch to float64, as far as float32 values can show."""
    losses = sample_losses(loop.objective, loop.spec.space)
    # Equal values are a plateau, unless float32 cannot represent every integer near them.
    is_tied = (losses == losses[0, 0]).all() & (abs(losses[0, 0]) >= 2**24)
    return needs_float64(losses, jnp) | is_tied


def _check_options(config: RunConfig, monitor_config: MonitorConfig) -> None:
    if config.objective_count:
        raise InputError(
            "lj.pareto cannot run under jax.jit or jax.vmap, since the size of a front is not "
            "fixed. Call it outside, or use the algorithm's init, ask and tell."
        )
    options = {
        "progress": monitor_config.progress or None,
        "callback": monitor_config.callback,
        "checkpoint": monitor_config.checkpoint,
        "devices": config.devices,
        "max_time": config.max_time,
    }
    for name, value in options.items():
        if value is not None:
            raise InputError(
                f"{name} is {value!r:.60}, which needs the host, but this call is under jax.jit "
                f"or jax.vmap; omit {name}, or make the call outside the transformation."
            )
