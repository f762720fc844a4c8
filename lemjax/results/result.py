"""The result of a single-objective run."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from lemjax.learners.rule_set import RuleLog
from lemjax.results.history import History, select_trial_history
from lemjax.results.rules import Rules
from lemjax.results.status import describe_termination, describe_terminations, describe_violation
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.utils.tree import tree_index

_MAX_POINT_CHARACTERS = 300  # in the repr


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """What `minimize` and `maximize` return: the best point, its value and the run's metrics.

    Without `trials`, the value, the counts and the status are scalars. With `trials`, they are
    NumPy arrays with one entry for each trial, and so is the first axis of each array in `x` and
    `info`. The result is then also a sequence: `result[i]` is the `Result` of trial i.

    Attributes:
        x: The best point, shaped like the space.
        value: The objective value at `x`, or NaN if no evaluation was finite.
        stderr: The standard error of a noisy `value`, or NaN if unknown. Zero without noise.
        evaluations: The number of evaluations that count against the budget.
        failures: The number of those evaluations that returned NaN or infinity.
        generations: The number of generations completed after the initial population.
        status: The `Status` that says why the trial terminated.
        feasible: Whether `x` has a finite value and satisfies every constraint.
        violation: The total constraint violation at `x`.
        history: The best value and the evaluation count, by generation.
        info: The algorithm's own metrics by name, such as `acceptance_rate` and `capped`.
        evaluated: An `Evaluated` with every point of an external or ask/tell run, or a list of
            them with `trials`. None for a traced run.
        direction: "min" or "max".
        aux: The `aux` of the objective's `Outcome` at `x`, or a list of them with `trials`. With
            noise it is that of one sample. None if the objective returns none.

    Example:
        ```python
        result = lj.minimize(
            lambda x: x @ x, lj.Real(-5, 5, 2), algorithm=lj.GA(), budget=100, trials=3
        )
        assert result.x.shape == (3, 2) and result.value.shape == (3,)
        best_trial = result[result.value.argmin()]
        print(best_trial.x, best_trial.value, best_trial.status.message)
        ```
    """

    # `Any` stands for a scalar, or a NumPy array if there are trials.
    x: Any
    value: Float[Any, "*trials"]
    stderr: Float[Any, "*trials"]
    evaluations: Int[Any, "*trials"]
    failures: Int[Any, "*trials"]
    generations: Int[Any, "*trials"]
    status: Shaped[Any, "*trials"]
    feasible: Bool[Any, "*trials"]
    violation: Float[Any, "*trials"]
    history: History
    info: dict[str, Any]
    evaluated: Any
    direction: str
    _space: Space
    _rule_log: RuleLog | None
    aux: Any = None
    _trial_genes: Genes | None = None  # each trial's best point; None in the result of one trial

    @functools.cached_property
    def rules(self) -> Any:
        """The `Rules` of the last generation that improved the best point.

        With `trials` it is a list of them. It is None if the algorithm learns no rules.
        """
        if self._rule_log is None:
            return None
        if self._trial_genes is not None:
            return [trial.rules for trial in self]
        return Rules.from_log(self._rule_log, self._space)

    def __len__(self) -> int:
        """Returns the number of trials.

        Raises:
            TypeError: If the run had no `trials`.
        """
        if self._trial_genes is None:
            raise TypeError("This is the result of a single trial; pass trials= to get several.")
        return len(self.value)

    def __bool__(self) -> bool:
        return True  # Python would otherwise call `__len__`, which may raise

    def __iter__(self) -> Iterator["Result"]:
        """Yields the result of each trial."""
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> "Result":
        """Returns the result of trial `index`. A negative index counts from the end."""
        index = range(len(self))[operator.index(index)]
        assert self._trial_genes is not None
        return Result(
            x=self._space.layout.decode_points(
                tree_index(self._trial_genes, slice(index, index + 1))
            )[0],
            value=self.value[index],
            stderr=self.stderr[index],
            evaluations=int(self.evaluations[index]),
            failures=int(self.failures[index]),
            generations=int(self.generations[index]),
            status=self.status[index],
            feasible=bool(self.feasible[index]),
            violation=self.violation[index],
            history=select_trial_history(self.history, index, self.generations[index]),
            info={name: values[index].tolist() for name, values in self.info.items()},
            evaluated=self.evaluated and self.evaluated[index],
            direction=self.direction,
            aux=self.aux and self.aux[index],
            _space=self._space,
            _rule_log=tree_index(self._rule_log, index),
        )

    def __repr__(self) -> str:
        return self._describe_trial() if self._trial_genes is None else self._describe_trials()

    def _describe_trial(self) -> str:
        stderr = f" ± {self.stderr:.2g}" if self.stderr > 0 else ""
        with np.printoptions(threshold=8, precision=5, linewidth=200):
            point = " ".join(str(self.x).split())
        if len(point) > _MAX_POINT_CHARACTERS:
            point = point[:_MAX_POINT_CHARACTERS] + "..."
        heading = f"{self.direction} {self.value:.7g}{stderr}{describe_violation(self.violation)}"
        return f"Result: {heading}\n  x: {point}\n{describe_termination(self)}"

    def _describe_trials(self) -> str:
        values = self.value[self.feasible]
        summary = "no feasible value"
        if len(values):
            summary = f"mean {values.mean():.7g}, from {values.min():.7g} to {values.max():.7g}"
            summary += f" ({len(values):,} feasible)" if len(values) < len(self) else ""
        heading = f"Result of {len(self):,} trials: {self.direction}, {summary}"
        return f"{heading}\n{describe_terminations(self)}"
