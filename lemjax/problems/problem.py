"""An objective with its space, its stop rules and the algorithms to compare on it."""

__lazy_modules__ = ["lemjax.runs.api", "lemjax.runs.config"]

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from jaxtyping import Float, PyTree

from lemjax.algorithms.base import Algorithm
from lemjax.algorithms.ga import GA
from lemjax.algorithms.knnga import KNNGA
from lemjax.analysis.study import Study
from lemjax.results.result import Result
from lemjax.runs.api import maximize, minimize
from lemjax.runs.config import STOP_RULES
from lemjax.utils.validation import InputError


@dataclass(frozen=True, eq=False)
class Problem:
    """A single-objective problem, with its stop rules and the algorithms to compare on it.

    `lj.sweep` and `lemjax run` take one. Fields that are also parameters of `lj.minimize` have the
    same meaning there. All but the first three are keyword-only.

    Attributes:
        objective: `f(x, *args)`, which returns one number. It may be wrapped in `lj.noisy` or
            `lj.external`.
        space: A variable such as `lj.Real(-5, 5, shape=30)`, or any pytree of variables.
        direction: "min" (the default) or "max".
        name: The title of its tables and plots, and its key in a sweep. Empty by default.
        budget: The maximum evaluations of a trial. If all stop rules are None, as by default, the
            default budget of `lj.minimize` applies.
        generations: The maximum generations after the initial population. No limit by default.
        target: The objective value at which a trial stops. None by default.
        patience: The generations without improvement after which a trial stops. No limit by
            default.
        delta: Stops a trial when its gap to `target` is this fraction of the initial
            population's. By default the trial must reach `target` itself.
        max_time: The seconds after which a run stops. No limit by default.
        constraints: `g(x)`, whose entries are all ≤ 0 where `x` is feasible. None by default.
        equalities: `h(x)`, whose entries are all near 0 where `x` is feasible. None by default.
        equality_tolerance: How near; 1e-4 by default.
        initial: Points to start from, or `lj.Evaluated` points and values. None by default.
        args: Extra arguments of `objective`. Empty by default.
        algorithms: The algorithms that `compare` runs, by name. By default `GA` and `KNNGA`.
        controls: The name of the algorithm that each is tested against. By default, the first.
        noise_free: `f(x)`, a noisy objective's value without noise. If given, studies report and
            test it.
        published: Each algorithm's result in the literature, by name, under the problem's own
            stop rules. Empty by default.

    Raises:
        InputError: If `direction` is neither "min" nor "max".

    Example:
        ```python
        algorithms = {"weak": lj.GA(tournament_size=2), "strong": lj.GA(tournament_size=8)}
        space = lj.Real(-5, 5, shape=3)
        problem = lj.Problem(lambda x: x @ x, space, budget=500, algorithms=algorithms)
        print(problem.compare(trials=10))
        ```
    """

    objective: Callable
    space: PyTree
    direction: str = "min"
    _: KW_ONLY
    name: str = ""
    budget: int | None = None
    generations: int | None = None
    target: float | None = None
    patience: int | None = None
    delta: float | None = None
    max_time: float | None = None
    constraints: Callable | None = None
    equalities: Callable | None = None
    equality_tolerance: float = 1e-4
    initial: Any = None
    args: Any = ()
    algorithms: Mapping[str, Algorithm] = field(
        default_factory=lambda: {"GA": GA(), "KNNGA": KNNGA()}
    )
    controls: Mapping[str, str] | None = None
    noise_free: Callable | None = None
    published: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.direction not in ("min", "max"):
            raise InputError(f"direction is {self.direction!r}; use 'min' or 'max'.")

    def solve(self, algorithm: Algorithm | None = None, **options: Any) -> Result:
        """Runs one algorithm on the problem, with `lj.minimize` or `lj.maximize`.

        Args:
            algorithm: `lj.LEM()` by default.
            **options: Keywords of `lj.minimize`, which override the problem's fields. Any of
                `budget`, `generations`, `target` and `patience` replaces all the problem's stop
                rules. `delta` and `max_time` alone replace only themselves.

        Returns:
            The result of the run.
        """
        optimize = minimize if self.direction == "min" else maximize
        options = merge_options(self, options)
        return optimize(self.objective, self.space, algorithm=algorithm, **options)

    def compare(
        self,
        trials: int = 100,
        seed: int = 0,
        progress: bool | None = None,
        checkpoints: str | os.PathLike | None = None,
        **options: Any,
    ) -> Study:
        """Runs trials of each of `algorithms`, and compares them.

        Args:
            trials: The number of trials of each algorithm.
            seed: The seed of every algorithm, so that their trials use common random numbers.
            progress: Whether to show a progress bar for each algorithm. By default, only in
                terminals and notebooks.
            checkpoints: A directory that gets a checkpoint for each algorithm, from which the
                same call resumes. By default nothing is saved.
            **options: As in `solve`.

        Returns:
            The study, which prints as a table. It shows `published` only if the stop rules are
                the problem's own.
        """
        results = {
            name: self.solve(
                algorithm,
                trials=trials,
                seed=seed,
                progress=progress and name,
                checkpoint=checkpoints and build_checkpoint_path(checkpoints, name),
                **options,
            )
            for name, algorithm in self.algorithms.items()
        }
        noise_free = {
            name: values
            for name, result in results.items()
            if (values := evaluate_noise_free(self, result)) is not None
        }
        stop_rules = merge_stop_rules(vars(self), options)
        return Study(
            results,
            controls=self.controls,
            noise_free=noise_free,
            published=self.published if stop_rules == merge_stop_rules(vars(self), {}) else {},
            paired=len({algorithm.population_size for algorithm in self.algorithms.values()}) == 1,
            settings={
                "problem": self.name,
                "direction": self.direction,
                "trials": trials,
                "seed": seed,
                **stop_rules,
                "settings": {name: repr(algorithm) for name, algorithm in self.algorithms.items()},
            },
        )


def merge_options(problem: Problem, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords of `lj.minimize` for `problem`, as `Problem.solve` describes them."""
    names = "constraints", "equalities", "equality_tolerance", "initial", "args"
    defaults = {name: getattr(problem, name) for name in names}
    return {**defaults, **overrides, **merge_stop_rules(vars(problem), overrides)}


def merge_stop_rules(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every stop rule by name, with None for those that are not set.

    Any rule in `overrides` replaces all those in `defaults`, except that `delta`, which only
    qualifies a target, and `max_time` replace only themselves. Other keys are ignored.
    """
    rules = {name: overrides[name] for name in STOP_RULES if overrides.get(name) is not None}
    inherited = {} if rules.keys() - {"delta", "max_time"} else defaults
    return {name: rules.get(name, inherited.get(name)) for name in STOP_RULES}


def evaluate_noise_free(problem: Problem, result: Result) -> Float[np.ndarray, " trials"] | None:
    """Returns `problem.noise_free` at each trial's best point, or None if it is not defined."""
    if problem.noise_free is None:
        return None
    return np.array([float(problem.noise_free(trial.x)) for trial in result])


def build_checkpoint_path(directory: str | os.PathLike, run_name: str) -> Path:
    return Path(directory, quote(run_name, safe="(),=") + ".db")


@contextlib.contextmanager
def use_temporary_checkpoints(directory: Path, run_names: Iterable[str]) -> Iterator[list[Path]]:
    """Yields the checkpoint paths of runs whose results the `with` block computes and saves.

    The checkpoints are deleted only if the block succeeds. After an error they remain, so that
    the same call resumes without repeating an external evaluation.
    """
    paths = [build_checkpoint_path(directory, name) for name in run_names]
    yield paths
    for path in paths:
        path.unlink()
