"""The points of `initial=`, with or without their values."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from lemjax.operators.dominance import sort_by_dominance
from lemjax.operators.fitness import Fitness
from lemjax.results.evaluated import Evaluated
from lemjax.runs.objective import parse_value
from lemjax.spaces.layout import Genes, Layout, to_point_list
from lemjax.trials.trial import InitialPopulation
from lemjax.utils.tree import count_rows, tree_index
from lemjax.utils.validation import InputError

_SORT_CHUNK_SIZE = 2000  # points, since non-dominated sorting takes quadratic time


@dataclass(frozen=True, eq=False)
class EncodedPoints:
    """An `Evaluated` as genes and NumPy arrays. A run's identity hashes the fields in this order.

    Attributes:
        genes: A row for each point.
        is_known: The points that have a value.
        values: In the user's sign, and zero where unknown.
        violations: Each point's total constraint violation.
    """

    genes: Genes
    is_known: Bool[np.ndarray, " points"]
    values: Float[np.ndarray, " points *objectives"]
    violations: Float[np.ndarray, " points"]

    @staticmethod
    def of(initial: Any, layout: Layout, objective_count: int | None) -> "EncodedPoints | None":
        """Validates the `initial` keyword. Returns None if it has no points."""
        if (points := get_initial_points(initial)) is None:
            return None
        try:
            genes = layout.encode(to_point_list(points, layout))
        except InputError as error:
            raise InputError(
                f"initial takes a list of points, or lj.Evaluated(points, values). {error}"
            ) from None
        count = count_rows(genes)
        values = np.zeros((count, objective_count) if objective_count else count)
        if not isinstance(initial, Evaluated):
            return EncodedPoints(genes, np.zeros(count, bool), values, np.zeros(count))
        raw_values = list(initial.values)
        violations = np.zeros(count) if initial.violations is None else initial.violations
        if not len(raw_values) == len(violations) == count:
            raise InputError(f"initial has {count} points; give one value and violation for each.")
        is_known = np.array([value is not None for value in raw_values])
        for index in np.flatnonzero(is_known):
            values[index] = parse_value(raw_values[index], objective_count, np)
        return EncodedPoints(genes, is_known, values, np.asarray(violations, float))

    @staticmethod
    def from_previous_run(
        genes: Genes,
        layout: Layout,
        objective_count: int | None,
        values: Float[Any, " points *objectives"] = None,
        violations: Float[Any, " points"] = None,
    ) -> "EncodedPoints | None":
        """Returns the points of an earlier run that are within the current bounds."""
        points = layout.decode_points(genes)
        indices = [index for index, point in enumerate(points) if layout.contains(point)]
        initial: Any = [points[index] for index in indices]
        if values is not None:
            initial = Evaluated(initial, values[indices], violations[indices])
        return EncodedPoints.of(initial, layout, objective_count)

    def include_violations(self, a_priori_violations: Float[Any, " points"]) -> "EncodedPoints":
        """Takes the maximum, since `violations` may already include the a priori constraints."""
        return replace(self, violations=np.maximum(self.violations, a_priori_violations))

    def build_initial_population(
        self, size: int, sign: Float[Any, "*objectives"], constrained: bool
    ) -> InitialPopulation:
        """Selects every point without a value, and as many of the best others as fit in `size`."""
        unknown, known = np.flatnonzero(~self.is_known), np.flatnonzero(self.is_known)
        capacity = size - min(len(known), 1)
        if len(unknown) > capacity:
            raise InputError(
                f"initial has {len(unknown):,} points without values, and the population has room "
                f"for {capacity:,}; raise population_size or give fewer."
            )
        fitness = Fitness.of(self.values, self.violations[:, None] if constrained else None, sign)
        by_priority = np.append(unknown, _select_best(jax.device_get(fitness), known, size))
        selected = np.resize(np.sort(by_priority[:size]), size)
        is_given = np.arange(size) < len(self.is_known)
        return InitialPopulation(
            genes=jax.tree.map(jnp.asarray, tree_index(self.genes, selected)),
            is_given=is_given,
            is_known=is_given & self.is_known[selected],
            fitness=tree_index(fitness, selected),
        )


def get_initial_points(initial: Any) -> Any:
    """Returns the point or the points of the `initial` keyword, or None if it has none."""
    points = initial.points if isinstance(initial, Evaluated) else initial
    fields = points, getattr(initial, "values", None), getattr(initial, "violations", None)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(fields)):
        raise InputError("initial is traced; use points that are known outside jit and vmap.")
    return None if isinstance(points, list | tuple) and not points else points


def _select_best(
    fitness: Fitness, indices: Int[np.ndarray, " candidates"], count: int
) -> Int[np.ndarray, " selected"]:
    """Returns the best `count` or more of `indices`, best first, or all if there are fewer."""
    if fitness.objectives is None:
        return indices[np.lexsort(jax.tree.leaves(tree_index(fitness, indices)))]
    selected = indices[:0]
    for start in range(0, len(indices), _SORT_CHUNK_SIZE):
        candidates = np.append(selected, indices[start : start + _SORT_CHUNK_SIZE])
        order = np.asarray(jax.jit(sort_by_dominance)(tree_index(fitness, candidates)))
        selected = candidates[order[:count]]
    return selected
