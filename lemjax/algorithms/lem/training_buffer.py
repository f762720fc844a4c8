"""The latest evaluated points, which all phases share and on which the models are trained."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.algorithms.base import Outputs
from lemjax.operators.fitness import Fitness
from lemjax.spaces.layout import Genes
from lemjax.utils.tree import count_rows, pytree, tree_take, tree_where

_PENALTY_WINDOW = 24  # the latest points, from which the penalty weight is estimated
_PENALTY_FACTOR = 1.5  # above 1, so that the penalty outweighs the gain from violating


@pytree
class Examples:
    """Rows of evaluated points.

    Attributes:
        genes: The points.
        fitness: Their fitness, with each constraint's violation divided by its typical size.
        outputs: Their constraints and residuals, if the problem has any and a phase models them.
        proposed_points: With a priori constraints, their coordinates before any repair.
    """

    genes: Genes
    fitness: Fitness
    outputs: Outputs | None = None
    proposed_points: Float[Array, "rows dim"] | None = None


@pytree
class TrainingBuffer:
    """A ring buffer, so that appending a point moves no other.

    Attributes:
        examples: The points, in storage order.
        write_index: The row that the next point overwrites.
        point_count: The number of rows since the last restart, which end just before `write_index`.
        stored_count: The number of rows that have been written, up to the capacity.
    """

    examples: Examples
    write_index: Int[Array, ""]
    point_count: Int[Array, ""]
    stored_count: Int[Array, ""]

    @property
    def is_stored(self) -> Bool[Array, " capacity"]:
        """Which rows of `examples` hold a point, from before the last restart too."""
        return self.stored_count > np.arange(count_rows(self.examples), dtype=np.int32)

    def get_latest(self, count: int) -> tuple[Genes, Fitness, Bool[Array, " count"]]:
        """Returns the last `count` rows, oldest first, and which follow the last restart."""
        examples, ages = self.examples, np.arange(count, dtype=np.int32)[::-1]
        indices = self.write_index - 1 - ages
        indices += count_rows(examples) * (indices < 0)
        return *tree_take((examples.genes, examples.fitness), indices), self.point_count > ages

    def append_rows(
        self, batch: Examples, start: Int[Array, ""], stop: Int[Array, ""]
    ) -> "TrainingBuffer":
        """Overwrites the oldest points with rows `start:stop` of `batch`."""
        capacity = count_rows(self.examples)
        start = jnp.maximum(start, stop - capacity)
        offsets, count = np.arange(count_rows(batch), dtype=np.int32) - start, stop - start
        is_appended = (offsets >= 0) & (offsets < count)
        indices = jnp.where(is_appended, (self.write_index + offsets) % capacity, capacity)
        examples = jax.tree.map(
            lambda stored, new: jnp.asarray(stored).at[indices].set(new, mode="drop"),
            self.examples,
            batch,
        )
        return TrainingBuffer(
            examples,
            write_index=(self.write_index + count) % capacity,
            point_count=jnp.minimum(self.point_count + count, capacity),
            stored_count=jnp.minimum(self.stored_count + count, capacity),
        )

    def clear_if(self, condition: Bool[Array, ""]) -> "TrainingBuffer":
        return replace(self, point_count=jnp.where(condition, 0, self.point_count))

    def penalize_violations(self, fitness: Fitness) -> Fitness:
        """Converts violations to a linear penalty, weighted to hold the search at the boundary.

        The penalized loss is continuous there, so a model can fit it, unlike the feasibility
        rules. Rows without a finite penalized loss keep their fitness.
        """
        _, recent, is_valid = self.get_latest(_PENALTY_WINDOW)
        if fitness.violation is None or recent.violation is None:
            return fitness
        is_valid &= jnp.isfinite(recent.loss)
        spread = recent.violation.std(where=is_valid)
        weight = _PENALTY_FACTOR * recent.loss.std(where=is_valid) / spread
        # A search that contracts onto an infeasible point raises the weight, until it moves on.
        weight *= jnp.maximum(recent.violation.min(where=is_valid, initial=jnp.inf) / spread, 1)
        penalized = fitness.loss + weight * fitness.violation
        is_usable = jnp.isfinite(penalized) & (weight > 0)
        return tree_where(is_usable, Fitness(penalized, jnp.zeros_like(penalized)), fitness)
