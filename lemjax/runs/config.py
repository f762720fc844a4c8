"""The validated settings of a run."""

import math
import os
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from lemjax.algorithms.base import Algorithm, OutputSizes, ParetoAlgorithm, RunContext
from lemjax.algorithms.lem.algorithm import LEM
from lemjax.algorithms.lemmo import LEMMO
from lemjax.runs import machine
from lemjax.runs.initial import EncodedPoints
from lemjax.runs.objective import APrioriConstraints, check_callable
from lemjax.spaces.layout import count_declared_genes
from lemjax.spaces.space import Space, get_declaration
from lemjax.trials.outputs import create_unknown_outputs
from lemjax.trials.stopping import StopRules
from lemjax.trials.trial import TrialSpec, TrialSummary
from lemjax.utils.program import Program, contains_user_code
from lemjax.utils.random import Random
from lemjax.utils.tree import tree_broadcast
from lemjax.utils.validation import (
    InputError,
    check_bool,
    check_choice,
    check_float,
    check_integer,
    set_frozen_fields,
)

MAX_TRIALS = 1_000_000
_MAX_BATCH_SIZE = 10_000_000
_MAX_WORKERS = 100_000
MAX_OBJECTIVES = 5
STOP_RULES = ("budget", "generations", "target", "patience", "delta", "max_time")


@dataclass(frozen=True, eq=False)
class MonitorConfig:
    """The keywords of `minimize` that monitor and save a run, and do not affect its steps.

    `remedy` is the fix that an error suggests if `checkpoint` holds another run.
    """

    progress: bool | str | None = None
    callback: Callable | None = None
    checkpoint: str | os.PathLike | None = None
    force_resume: bool = False
    remedy: str = "pass force_resume=True (--force-resume) to resume anyway"

    def __post_init__(self) -> None:
        if not isinstance(self.progress, bool | str | None):
            raise InputError(f"progress is {self.progress!r}; use True, False, None or a label.")
        if self.callback is not None:
            check_callable("callback", self.callback)
        check_bool("force_resume", self.force_resume)


@dataclass(frozen=True, eq=False)
class RunConfig:
    """The keywords of `minimize` that define the search, and five more fields.

    Attributes:
        direction: "min" or "max", or a sequence of them for several objectives.
        variants: Algorithms that differ from `algorithm` in traced settings alone, for a sweep.
        first_trial: The index of the first trial of an external run.
        concurrent_run_count: The number of asynchronous runs that share the executor, in a sweep.
        is_least_squares: Whether the objective returns residuals.
    """

    space: PyTree
    direction: Any
    algorithm: Any = None  # an `Algorithm` after `__post_init__`
    budget: int | None = None
    generations: int | None = None
    target: float | None = None
    patience: int | None = None
    delta: float | None = None
    constraints: Callable | None = None
    initial: Any = None
    seed: Any = 0
    batch_size: int | None = None
    trials: int | None = None
    devices: Any = None
    variants: tuple[Algorithm, ...] = ()
    first_trial: int = 0
    equalities: Callable | None = None
    equality_tolerance: float = 1e-4
    is_least_squares: bool = False
    max_time: float | None = None
    concurrent_run_count: int = 1

    def __post_init__(self) -> None:
        set_frozen_fields(self, direction=_check_direction(self.direction))
        is_pareto = self.objective_count is not None
        set_frozen_fields(self, algorithm=_check_algorithm(self.algorithm, is_pareto))
        if is_pareto and (self.target is not None or self.delta is not None):
            raise InputError("A front has no target; stop it by budget, generations or patience.")
        for name, high in (("trials", MAX_TRIALS), ("batch_size", _MAX_BATCH_SIZE)):
            if getattr(self, name) is not None:
                set_frozen_fields(self, **{name: check_integer(name, getattr(self, name), 1, high)})
        for name in ("constraints", "equalities"):
            if getattr(self, name) is not None:
                check_callable(name, getattr(self, name))
        if self.max_time is not None:
            set_frozen_fields(self, max_time=check_seconds("max_time", self.max_time))
        tolerance = check_float("equality_tolerance", self.equality_tolerance, 0)
        set_frozen_fields(self, equality_tolerance=tolerance)

    @property
    def a_priori_constraints(self) -> APrioriConstraints | None:
        if self.constraints is None and self.equalities is None:
            return None
        return APrioriConstraints(self.constraints, self.equalities, self.equality_tolerance)

    @property
    def objective_count(self) -> int | None:
        """The number of objectives, or None for a scalar objective."""
        return None if isinstance(self.direction, str) else len(self.direction)

    @property
    def trial_count(self) -> int:
        return self.trials or 1

    @property
    def stop_rules(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STOP_RULES}

    def compute_deadline(self) -> float:
        """Returns the `time.monotonic` at which `max_time` expires, counted from now."""
        return time.monotonic() + (self.max_time or math.inf)

    def check_memory(self, available_bytes: int) -> None:
        """Raises `InputError` if a population cannot fit, before `Space` allocates its arrays."""
        tree = get_declaration(self.space)
        population_bytes = 4 * count_declared_genes(tree) * self.algorithm.population_size
        machine.check_memory(machine.COPIES_PER_ROUND * population_bytes, available_bytes)

    def get_stored_settings(self) -> dict[str, Any]:
        """Returns, as JSON values, what `Optimizer.load` restores besides the run's identity."""
        values = self.stop_rules | {"batch_size": self.batch_size}
        return {name: np.asarray(value).item() for name, value in values.items()}

    def build_spec(
        self,
        space: Space,
        initial_points: EncodedPoints | None,
        noisy: bool,
        constrained: bool,
        worker_count: int | None = None,
        output_sizes: OutputSizes = OutputSizes(),  # noqa: B008
        hides_violation: bool = False,
        operation_count: float = 0,
    ) -> TrialSpec:
        """Validates the stop rules and the seed, and specializes the algorithm to the problem.

        `output_sizes` and `hides_violation` reach the `TrialSpec` only if the algorithm has
        `needs_outputs`.
        """
        if noisy and self.objective_count:
            raise InputError(
                "A front of noisy values would hold the outlying samples. Average several "
                "samples inside the objective, with a fixed seed."
            )
        signs = np.where(np.equal(self.direction, "min"), 1, -1).astype(jnp.result_type(float))
        sign = signs if self.objective_count else float(signs)
        stop = StopRules.of(**self.stop_rules, sign=sign, gene_count=space.size, noisy=noisy)
        size = self.algorithm.population_size
        initial, required_count = None, 0
        if initial_points is not None:
            with jax.ensure_compile_time_eval():
                initial = initial_points.build_initial_population(size, sign, constrained)
            required_count = min(len(initial_points.is_known), size)
        if self.delta is not None:
            # δ is measured from the first population, so every algorithm must evaluate all of it.
            required_count = size
        seed = Random.of(self.seed)
        context = RunContext(noisy, worker_count, required_count, output_sizes, operation_count)
        algorithm, *variants = (
            algorithm.specialize(space, context) for algorithm in (self.algorithm, *self.variants)
        )
        spec = TrialSpec(algorithm, space, stop, sign, seed, initial, noisy, constrained)
        if algorithm.needs_outputs:
            spec = replace(spec, output_sizes=output_sizes, hides_violation=hides_violation)
        if variants:
            spec = replace(spec, variants=jax.tree.map(lambda *leaves: np.stack(leaves), *variants))
        if contains_user_code((algorithm, space.blocks)):
            return replace(spec, revision=_compute_revision(spec))
        return spec


def check_seconds(name: str, seconds: Any) -> float:
    if isinstance(seconds, jax.core.Tracer) or not check_float(name, seconds, 0) > 0:
        raise InputError(f"{name} is {seconds!r:.60}; use a positive number of seconds.")
    return float(seconds)


def check_worker_count(workers: Any) -> int:
    return check_integer("workers", workers, 1, _MAX_WORKERS)


def _check_direction(direction: Any) -> str | tuple[str, ...]:
    if not isinstance(direction, list | tuple):
        return check_choice("direction", direction, ("min", "max"))
    if not 2 <= len(direction) <= MAX_OBJECTIVES:
        raise InputError(
            f"directions is {direction!r:.60}; give 'min' or 'max' for each of 2 to "
            f"{MAX_OBJECTIVES} objectives. For one, use lj.minimize or lj.maximize."
        )
    return tuple(check_choice("A direction", entry, ("min", "max")) for entry in direction)


def _check_algorithm(algorithm: Any, is_pareto: bool) -> Algorithm:
    """Returns `algorithm`, or the default if it is None."""
    if algorithm is None:
        return LEMMO() if is_pareto else LEM()
    if not isinstance(algorithm, Algorithm) or jax.tree_util.all_leaves([algorithm]):
        raise InputError(
            f"algorithm is {algorithm!r:.60}; use an instance such as lj.LEM(), with the "
            "parentheses. A custom class needs @lj.pytree."
        )
    name = type(algorithm).__name__
    if is_pareto and not isinstance(algorithm, ParetoAlgorithm):
        raise InputError(f"{name} is for one objective; use lj.LEMMO() or lj.NSGA2().")
    if not is_pareto and isinstance(algorithm, ParetoAlgorithm):
        raise InputError(f"{name} is for several objectives; use it with lj.pareto.")
    return algorithm


def _compute_revision(spec: TrialSpec) -> Hashable:
    """Traces one round, so that the cache key covers whatever the user's code currently reads."""

    def run_round(spec: TrialSpec) -> TrialSummary:
        trial = spec.init_trial(np.int32(0))
        batch, state = spec.propose_batch(trial)
        if spec.algorithm.needs_gradient:
            batch = replace(batch, gradient=trial.best.genes)
        batch = replace(batch, outputs=create_unknown_outputs(spec.output_sizes, len(batch.mask)))
        fitness = tree_broadcast(trial.best.fitness, len(batch.mask))
        return spec.summarize_trial(spec.tell_algorithm(trial, state, batch, fitness, np.True_))

    return Program.trace(run_round, spec).compute_cache_key()
