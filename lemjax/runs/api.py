"""The entry points `minimize`, `maximize`, `least_squares` and `pareto`."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PyTree

from lemjax.algorithms.base import Algorithm
from lemjax.results.result import Result
from lemjax.runs.config import MonitorConfig, RunConfig
from lemjax.runs.host.asynchronous_run import AsynchronousRun
from lemjax.runs.host.external import External
from lemjax.runs.host.synchronous_run import SynchronousRun
from lemjax.runs.jax_modes import use_standard_promotion
from lemjax.runs.objective import Noisy, check_callable
from lemjax.runs.precision import PreciseRun
from lemjax.runs.traced.transformed import is_transformed
from lemjax.storage.checkpoint import read_run_kind
from lemjax.utils.validation import InputError


def minimize(
    objective: Callable,
    space: PyTree,
    *,
    algorithm: Algorithm | None = None,
    budget: int | None = None,
    generations: int | None = None,
    target: float | None = None,
    patience: int | None = None,
    delta: float | None = None,
    max_time: float | None = None,
    constraints: Callable | None = None,
    equalities: Callable | None = None,
    equality_tolerance: float = 1e-4,
    initial: Any = None,
    args: Any = (),
    trials: int | None = None,
    devices: Literal["all"] | Sequence[jax.Device] | None = None,
    seed: int | jax.Array = 0,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    force_resume: bool = False,
    progress: bool | str | None = None,
    callback: Callable[[Result], bool | None] | None = None,
) -> Result:
    """Searches `space` for the lowest value of `objective`, until the first stop rule holds.

    The stop rules are `budget`, `generations`, `target` (with `delta`), `patience` and `max_time`.

    With a traced objective, the call works under `jax.jit` and `jax.vmap`. There `args`, `seed`
    and the stop rules other than `max_time` may be tracers, and the result is a pytree of arrays.

    Args:
        objective: `f(x, *args)`, where `x` has the structure of `space`. It returns one number or
            an `lj.Outcome`. A value that is not finite is a failed evaluation, and ranks last. JAX
            traces it, unless it is wrapped in `lj.external`; see also `lj.noisy`.
        space: A variable such as `lj.Real(-5, 5, shape=30)`, or any pytree of variables.
        algorithm: The algorithm, or None for `lj.LEM()`.
        budget: The maximum number of evaluations in each trial. With no stop rule, it is 1,000 per
            dimension, from 10,000 to 10 million. With `target` alone, it is 100 times that.
        generations: The maximum number of generations after the first population.
        target: Stop at a feasible value that is at least this good.
        patience: Stop after this many consecutive generations without an improvement.
        delta: Stop when δ-close: when the gap to `target` is at most this fraction of the gap of
            the first population's best value. It requires `target`.
        max_time: Stop after this many seconds of wall time, which the trials share. It includes
            compilation, and does not interrupt that or an evaluation in this thread.
        constraints: A priori constraints `g(x)`, which should be cheap to compute. A point is
            feasible if all entries are ≤ 0. Other points are never evaluated: the default algorithm
            moves them to the boundary if it can, and otherwise they are ranked by their violation.
            Return `lj.Outcome` for constraints that need a simulation.
        equalities: A priori equalities `h(x)`, which are otherwise treated as `constraints` are.
        equality_tolerance: A point is feasible if all entries of `equalities`, and of an
            `Outcome`'s, are within this distance of zero.
        initial: A point, or a list or array of points, for the first population. With
            `lj.Evaluated(points, values)`, the known values do not count against the budget.
        args: A tuple of further arguments for `objective`, or a single one. Arrays and numbers are
            traced, so new values of the same shapes cause no recompilation.
        trials: The number of independent trials, which adds a leading axis to the result's fields.
            None runs one trial and adds no axis.
        devices: `"all"` or a list of JAX devices, among which the trials of a traced objective are
            divided. None uses JAX's default device.
        seed: An integer of up to 64 bits, or a JAX key. Trial i depends on it and on i alone.
        batch_size: The number of points that are evaluated at once. It limits the memory of a
            traced objective. For an external one, it makes evaluation synchronous, in batches of
            this size, so that a run with an executor is reproducible.
        checkpoint: The path of a file to which the run is saved periodically, and from which the
            same call resumes.
        force_resume: Resume from `checkpoint` even if the problem or the settings have changed.
        progress: Whether to show a progress bar, or a label for it. By default, a run that takes
            over a second shows one in terminals and notebooks.
        callback: Called with the result so far after each round. It returns True to stop the run.

    Returns:
        The best point `x`, its `value`, the `status` that ended the run, its counts and history.

    Raises:
        InputError: If an argument is invalid, JAX cannot trace `objective`, the run does not fit in
            memory, or `checkpoint` holds another run.

    Example:
        ```python
        def sphere(x):
            return jnp.sum((x - 1) ** 2)


        result = lj.minimize(sphere, lj.Real(-5, 5, shape=3), algorithm=lj.GA(), budget=2000)
        print(result.x, result.value, result.status)
        ```
    """
    return _optimize(
        objective,
        space=space,
        direction="min",
        algorithm=algorithm,
        budget=budget,
        generations=generations,
        target=target,
        patience=patience,
        delta=delta,
        max_time=max_time,
        constraints=constraints,
        equalities=equalities,
        equality_tolerance=equality_tolerance,
        initial=initial,
        args=args,
        trials=trials,
        devices=devices,
        seed=seed,
        batch_size=batch_size,
        monitor_config=MonitorConfig(progress, callback, checkpoint, force_resume),
    )


def maximize(
    objective: Callable,
    space: PyTree,
    *,
    algorithm: Algorithm | None = None,
    budget: int | None = None,
    generations: int | None = None,
    target: float | None = None,
    patience: int | None = None,
    delta: float | None = None,
    max_time: float | None = None,
    constraints: Callable | None = None,
    equalities: Callable | None = None,
    equality_tolerance: float = 1e-4,
    initial: Any = None,
    args: Any = (),
    trials: int | None = None,
    devices: Literal["all"] | Sequence[jax.Device] | None = None,
    seed: int | jax.Array = 0,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    force_resume: bool = False,
    progress: bool | str | None = None,
    callback: Callable[[Result], bool | None] | None = None,
) -> Result:
    """Searches `space` for the highest value of `objective`, until the first stop rule holds.

    The arguments and the errors are those of `lj.minimize`. Values keep the objective's sign, in
    `target`, in `initial` and in the result. Constraints are still satisfied where they are ≤ 0.

    Returns:
        The best point `x`, its `value`, the `status` that ended the run, its counts and history.
    """
    return _optimize(
        objective,
        space=space,
        direction="max",
        algorithm=algorithm,
        budget=budget,
        generations=generations,
        target=target,
        patience=patience,
        delta=delta,
        max_time=max_time,
        constraints=constraints,
        equalities=equalities,
        equality_tolerance=equality_tolerance,
        initial=initial,
        args=args,
        trials=trials,
        devices=devices,
        seed=seed,
        batch_size=batch_size,
        monitor_config=MonitorConfig(progress, callback, checkpoint, force_resume),
    )


def least_squares(
    residuals: Callable,
    space: PyTree,
    *,
    algorithm: Algorithm | None = None,
    budget: int | None = None,
    generations: int | None = None,
    target: float | None = None,
    patience: int | None = None,
    delta: float | None = None,
    max_time: float | None = None,
    constraints: Callable | None = None,
    equalities: Callable | None = None,
    equality_tolerance: float = 1e-4,
    initial: Any = None,
    args: Any = (),
    trials: int | None = None,
    devices: Literal["all"] | Sequence[jax.Device] | None = None,
    seed: int | jax.Array = 0,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    force_resume: bool = False,
    progress: bool | str | None = None,
    callback: Callable[[Result], bool | None] | None = None,
) -> Result:
    """Searches `space` for the lowest sum of squared `residuals`, until the first stop rule holds.

    The default algorithm models each residual, which takes fewer evaluations than passing their
    sum of squares to `lj.minimize`. The other arguments and the errors are those of `lj.minimize`.
    `target`, the values in `initial` and the result's `value` are sums of squares.

    Args:
        residuals: `f(x, *args)`, which returns an array or any pytree of arrays and numbers, or an
            `lj.Outcome` whose value is one. An evaluation fails if the sum of squares is not
            finite. JAX traces it, unless it is wrapped in `lj.external`.

    Returns:
        The best point `x`, its `value`, the `status` that ended the run, its counts and history.

    Example:
        ```python
        def compute_residuals(x, times, data):
            return x[0] * jnp.exp(-x[1] * times) - data


        times = jnp.linspace(0, 2, 20)
        options = {"args": (times, 3 * jnp.exp(-times)), "algorithm": lj.GA(), "budget": 2000}
        result = lj.least_squares(compute_residuals, lj.Real(0, 5, shape=2), **options)
        print(result.x, result.value)
        ```
    """
    return _optimize(
        residuals,
        space=space,
        direction="min",
        is_least_squares=True,
        algorithm=algorithm,
        budget=budget,
        generations=generations,
        target=target,
        patience=patience,
        delta=delta,
        max_time=max_time,
        constraints=constraints,
        equalities=equalities,
        equality_tolerance=equality_tolerance,
        initial=initial,
        args=args,
        trials=trials,
        devices=devices,
        seed=seed,
        batch_size=batch_size,
        monitor_config=MonitorConfig(progress, callback, checkpoint, force_resume),
    )


def pareto(
    objective: Callable,
    space: PyTree,
    directions: Sequence[str],
    *,
    algorithm: Algorithm | None = None,
    budget: int | None = None,
    generations: int | None = None,
    patience: int | None = None,
    max_time: float | None = None,
    constraints: Callable | None = None,
    equalities: Callable | None = None,
    equality_tolerance: float = 1e-4,
    initial: Any = None,
    args: Any = (),
    trials: int | None = None,
    devices: Literal["all"] | Sequence[jax.Device] | None = None,
    seed: int | jax.Array = 0,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    force_resume: bool = False,
    progress: bool | str | None = None,
    callback: Callable[[Any], bool | None] | None = None,
) -> Any:
    """Approximates the Pareto front of two to five objectives, until the first stop rule holds.

    It does not take noisy objectives, and does not work under `jax.jit` or `jax.vmap`.

    Args:
        objective: `f(x, *args)`, which returns a number for each direction, or an `lj.Outcome` of
            them. An evaluation fails if any of them is not finite. JAX traces it, unless it is
            wrapped in `lj.external`.
        space: A variable such as `lj.Real(0, 1, shape=30)`, or any pytree of variables.
        directions: `"min"` or `"max"` for each objective.
        algorithm: A multi-objective algorithm such as `lj.NSGA2()`, or None for `lj.LEMMO()`.
        budget: The maximum number of evaluations in each trial. With no stop rule, it is 1,000 per
            dimension, from 10,000 to 10 million.
        generations: The maximum number of generations after the first population.
        patience: Stop after this many consecutive generations in which the front did not change.
        max_time: Stop after this many seconds of wall time, as in `lj.minimize`.
        constraints: A priori constraints `g(x)`, which are satisfied where all entries are ≤ 0.
        equalities: A priori equalities `h(x)`.
        equality_tolerance: The distance from zero within which an equality is satisfied.
        initial: Points for the first population, or `lj.Evaluated` with a row of values for each.
        args: Further arguments for `objective`, as in `lj.minimize`.
        trials: The number of independent trials, or None for one.
        devices: `"all"` or a list of JAX devices, among which the trials are divided.
        seed: An integer of up to 64 bits, or a JAX key.
        batch_size: The number of points that are evaluated at once, as in `lj.minimize`.
        checkpoint: The path of a file to which the run is saved, and from which it resumes.
        force_resume: Resume from `checkpoint` even if the problem or the settings have changed.
        progress: Whether to show a progress bar, or a label for it.
        callback: Called with the front so far after each round. It returns True to stop the run.

    Returns:
        A `Front` of points that no other point of the run dominates, at most `algorithm.archive`
            or twice the population size. With `trials`, a `Fronts`, which holds one for each trial.

    Raises:
        InputError: If an argument is invalid, `objective` is noisy or JAX cannot trace it, the run
            does not fit in memory, or `checkpoint` holds another run.

    Example:
        ```python
        def cost_and_strength(x):
            return jnp.sum(x**2), jnp.prod(x)


        space = lj.Real(0, 1, shape=3)
        front = lj.pareto(cost_and_strength, space, ["min", "max"], algorithm=lj.NSGA2(20))
        print(front.x[0], front.values[0])
        ```
    """
    return _optimize(
        objective,
        space=space,
        direction=list(directions) if np.ndim(directions) == 1 else [directions],
        algorithm=algorithm,
        budget=budget,
        generations=generations,
        patience=patience,
        max_time=max_time,
        constraints=constraints,
        equalities=equalities,
        equality_tolerance=equality_tolerance,
        initial=initial,
        args=args,
        trials=trials,
        devices=devices,
        seed=seed,
        batch_size=batch_size,
        monitor_config=MonitorConfig(progress, callback, checkpoint, force_resume),
    )


def _optimize(
    objective: Callable, *, args: Any, monitor_config: MonitorConfig, **settings: Any
) -> Any:
    config = RunConfig(**settings)
    with enter_objective_mode(objective):
        return prepare_run(objective, args, config, monitor_config).run()


def prepare_run(
    objective: Callable,
    args: Any,
    config: RunConfig,
    monitor_config: MonitorConfig,
    stored_kind: str | None = None,
) -> Any:
    """Returns an `ExternalRun` or a `PreciseRun`. Call and use it under `enter_objective_mode`.

    `stored_kind` is the "kind of run" of stored results to extend, unless there is a checkpoint.
    """
    check_callable("residuals" if config.is_least_squares else "objective", objective)
    args = to_argument_tuple(args)
    if isinstance(objective, External):
        if is_transformed((args, config.seed, config.stop_rules)):
            raise InputError(
                "An lj.external objective cannot run under jax.jit or jax.vmap; make the call "
                "outside the transformation, or write the objective with jax.numpy."
            )
        if config.devices is not None:
            raise InputError("devices is for traced objectives; give lj.external an executor.")
        run_class = AsynchronousRun if is_asynchronous(objective, config) else SynchronousRun
        return run_class(objective, args, config, monitor_config)
    if isinstance(objective, Noisy) and isinstance(objective.function, External):
        raise InputError("lj.noisy is for traced objectives; use lj.external(f, noisy=True).")
    if isinstance(config.constraints, External) or isinstance(config.equalities, External):
        raise InputError("Plain-Python constraints need an objective wrapped in lj.external.")
    if monitor_config.checkpoint is not None and not is_transformed(args):
        stored_kind = read_run_kind(monitor_config.checkpoint)
    return PreciseRun(objective, args, config, monitor_config, stored_kind)


def to_argument_tuple(args: Any) -> tuple:
    return args if type(args) is tuple else (args,)


def is_asynchronous(objective: External, config: RunConfig) -> bool:
    return objective.executor is not None and config.batch_size is None and not objective.batched


def enter_objective_mode(objective: Callable) -> contextlib.AbstractContextManager:
    """Returns the JAX settings for a run. An external objective keeps the user's own."""
    return contextlib.nullcontext() if isinstance(objective, External) else use_standard_promotion()
