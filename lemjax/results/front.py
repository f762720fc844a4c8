"""The results of a multi-objective run."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from lemjax.learners.rule_set import RuleLog
from lemjax.results.evaluated import Evaluated
from lemjax.results.rules import Rules
from lemjax.results.status import (
    Status,
    describe_termination,
    describe_terminations,
    describe_violation,
)
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.utils.tree import tree_index

type FrontArrays = tuple[Genes, Float[np.ndarray, "points objectives"]]  # genes and values


@dataclass(frozen=True, eq=False, repr=False)
class Front:
    """What `pareto` returns: points that no other point of the trial dominates.

    They are sorted from best to worst in the first objective. `len(front)` is their number.

    Attributes:
        values: The objective values in the user's signs, with a row for each point.
        directions: "min" or "max" for each objective.
        feasible: Whether the points satisfy every constraint. If no point of the trial did, the
            front consists of those with the least violation.
        violation: The total constraint violation, which is the same for all the points.
        evaluations: The number of evaluations that count against the budget.
        failures: The number of those evaluations that returned NaN or infinity.
        generations: The number of generations completed after the initial population.
        status: Why the trial terminated.
        info: The algorithm's own metrics, by name.
        evaluated: Every point of an external or ask/tell run. None for a traced run.
        aux: The `aux` of the objective's `Outcome` at each point. None if it returns none.

    Example:
        ```python
        front = lj.pareto(
            lambda x: (x**2, (x - 1) ** 2),
            lj.Real(-5, 5),
            ["min", "min"],
            algorithm=lj.NSGA2(20),
            budget=200,
        )
        assert front.values.shape == (len(front), 2)
        print(front.points[0], front.values[0])  # the best point in the first objective
        ```
    """

    values: Float[np.ndarray, "points objectives"]
    directions: tuple[str, ...]
    feasible: bool
    violation: float
    evaluations: int
    failures: int
    generations: int
    status: Status
    info: dict[str, Any]
    evaluated: Evaluated | None
    _genes: Genes
    _space: Space
    _rule_log: RuleLog | None
    aux: list[Any] | None = None

    @functools.cached_property
    def x(self) -> Any:
        """The points, shaped like the space and stacked on the first axis of each array."""
        return self._space.layout.decode_stacked(self._genes)

    @functools.cached_property
    def points(self) -> list[Any]:
        """The points as a list, each shaped like the space."""
        return self._space.layout.decode_points(self._genes)

    @functools.cached_property
    def rules(self) -> Rules | None:
        """The learned rules, or None if the algorithm learns none."""
        return None if self._rule_log is None else Rules.from_log(self._rule_log, self._space)

    def __len__(self) -> int:
        """Returns the number of points."""
        return len(self.values)

    def __repr__(self) -> str:
        heading = f"Front of {len(self):,} points{describe_violation(self.violation)}"
        ranges = [
            f"  {direction} from {column.min():.7g} to {column.max():.7g}"
            for direction, column in zip(self.directions, self.values.T, strict=True)
            if len(column)
        ]
        return "\n".join([heading, *ranges, describe_termination(self)])


@dataclass(frozen=True, eq=False, repr=False)
class Fronts:
    """What `pareto` returns with `trials`: a sequence in which `fronts[i]` is trial i's `Front`.

    The counts and statuses are arrays. `x`, `values` and `rules` are lists, since fronts differ in
    size.

    Attributes:
        directions: "min" or "max" for each objective.
        feasible: Whether each front satisfies every constraint.
        violation: The total constraint violation of each front's points.
        evaluations: Each trial's number of evaluations that count against the budget.
        failures: Each trial's number of evaluations that returned NaN or infinity.
        generations: Each trial's number of generations after the initial population.
        status: Each trial's `Status`.
        info: The algorithm's own metrics by name, with the trials on the first axis.
        evaluated: Every point of each trial of an external run. None for a traced run.
        aux: Each trial's `Front.aux`. None if the objective returns none.
    """

    directions: tuple[str, ...]
    feasible: Bool[np.ndarray, " trials"]
    violation: Float[np.ndarray, " trials"]
    evaluations: Int[np.ndarray, " trials"]
    failures: Int[np.ndarray, " trials"]
    generations: Int[np.ndarray, " trials"]
    status: Shaped[np.ndarray, " trials"]
    info: dict[str, Any]
    evaluated: list[Evaluated] | None
    _front_arrays: Sequence[FrontArrays]
    _space: Space
    _rule_log: RuleLog | None
    aux: list[list[Any]] | None = None

    @functools.cached_property
    def x(self) -> list[Any]:
        """Each trial's `Front.x`."""
        return [front.x for front in self]

    @functools.cached_property
    def values(self) -> list[Float[np.ndarray, "_ objectives"]]:
        """Each trial's `Front.values`."""
        return [front.values for front in self]

    @functools.cached_property
    def rules(self) -> list[Rules | None]:
        """Each trial's `Front.rules`."""
        return [front.rules for front in self]

    def __len__(self) -> int:
        """Returns the number of trials."""
        return len(self.status)

    def __iter__(self) -> Iterator[Front]:
        """Yields the front of each trial."""
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Front:
        """Returns the front of trial `index`. A negative index counts from the end."""
        index = range(len(self))[operator.index(index)]
        genes, values = self._front_arrays[index]
        return Front(
            values=values,
            directions=self.directions,
            feasible=bool(self.feasible[index]),
            violation=float(self.violation[index]),
            evaluations=int(self.evaluations[index]),
            failures=int(self.failures[index]),
            generations=int(self.generations[index]),
            status=self.status[index],
            info={name: metric[index].tolist() for name, metric in self.info.items()},
            evaluated=self.evaluated[index] if self.evaluated else None,
            aux=self.aux[index] if self.aux else None,
            _genes=genes,
            _space=self._space,
            _rule_log=tree_index(self._rule_log, index),
        )

    def __repr__(self) -> str:
        sizes = [len(values) for values in self.values]
        heading = f"Fronts of {len(self):,} trials: {min(sizes):,} to {max(sizes):,} points"
        return f"{heading}\n{describe_terminations(self)}"
