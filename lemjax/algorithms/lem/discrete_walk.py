"""The trajectory of the discrete search: which evaluated point becomes the current one.

It is an iterated local search, whose descents take the first improvement and accept ties.
"""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lemjax.operators.fitness import Fitness
from lemjax.utils.tree import pytree, tree_where

_GAIN_WINDOW = 10  # improvements
_MAX_FAILURES_PER_GENE = 10  # evaluations from one point
_MIN_PERTURBATION_LENGTH = 4  # moves


@pytree
class Point:
    """An evaluated point.

    Attributes:
        vector: Its genes, as `Neighbourhood` encodes them.
        fitness: Its fitness.
        outputs: Its loss and then its constraints, which are not finite if unknown.
    """

    vector: Int[Array, " genes"]
    fitness: Fitness
    outputs: Float[Array, " columns"]


def _get_violation(fitness: Fitness) -> Float[Array, "*points"]:
    return jnp.zeros_like(fitness.loss) if fitness.violation is None else fitness.violation


@pytree
class Walk:
    """The current point, and the memory that decides where to go from it.

    Attributes:
        current: The point whose neighbours are proposed.
        successor: The best eligible point of this round, if `has_successor`.
        has_successor: Whether any point can follow `current`.
        needs_restart: Whether the next points are perturbations of the incumbent.
        visit_index: The number of times that `current` has changed.
        step: The number of those changes that were not ties, with a restart counting as several.
        failure_count: The evaluations since `current` changed.
        tie_count: The consecutive steps to a point of equal fitness.
        restart_count: The number of restarts, or -1 before the initial population.
        failed_restart_count: The restarts since the incumbent improved.
        mean_gain: The moving average of the improving steps' gains in loss.
        gain_count: The number of gains in that average, up to `_GAIN_WINDOW`.
    """

    current: Point
    successor: Point
    has_successor: Bool[Array, ""]
    needs_restart: Bool[Array, ""]
    visit_index: Int[Array, ""]
    step: Int[Array, ""]
    failure_count: Int[Array, ""]
    tie_count: Int[Array, ""]
    restart_count: Int[Array, ""]
    failed_restart_count: Int[Array, ""]
    mean_gain: Float[Array, ""]
    gain_count: Int[Array, ""]

    @staticmethod
    def create(point: Point) -> "Walk":
        zero = jnp.int32(0)
        return Walk(
            current=point,
            successor=point,
            has_successor=jnp.bool_(False),
            needs_restart=jnp.bool_(True),
            visit_index=zero,
            step=zero,
            failure_count=zero,
            tie_count=zero,
            restart_count=zero - 1,
            failed_restart_count=zero,
            mean_gain=jnp.zeros(()),
            gain_count=zero,
        )

    def sample_perturbation_length(self, uniform: Float[Array, ""]) -> Int[Array, ""]:
        """Returns a restart's number of random moves, whose range grows while restarts fail."""
        extra_length = jnp.minimum(self.failed_restart_count + 1, len(self.current.vector)) // 2
        return _MIN_PERTURBATION_LENGTH + (uniform * (extra_length + 1)).astype(jnp.int32)

    def compute_reward(self, fitness: Fitness) -> Float[Array, ""]:
        """Returns 1 for an improvement on `current`, 0 for a tie, and between for a small loss."""
        increase = fitness.loss - self.current.fitness.loss
        has_equal_violation = _get_violation(fitness) == _get_violation(self.current.fitness)
        partial = jnp.where(
            has_equal_violation & (increase > 0), jnp.exp(-increase / self.mean_gain), 0
        )
        return jnp.where(fitness.is_better_than(self.current.fitness), 1, partial)

    def outperforms(self, loss_bound: Float[Array, ""]) -> Bool[Array, ""]:
        """Whether a neighbour with a loss of at least `loss_bound` cannot become the successor."""
        return (loss_bound > self.current.fitness.loss) | (loss_bound == jnp.inf)

    def record_point(self, point: Point, must_improve: Bool[Array, ""]) -> "Walk":
        """Considers an evaluated point as the successor.

        Args:
            point: The point.
            must_improve: Whether it is eligible only if it is better than `current`, as for a
                neighbour of an earlier point.
        """
        current = self.current.fitness
        is_accepted = ~current.is_better_than(point.fitness) & (self.tie_count < len(point.vector))
        is_eligible = point.fitness.is_better_than(current) | (
            ~must_improve & (is_accepted | self.needs_restart)
        )
        is_successor = is_eligible & (
            ~self.has_successor | point.fitness.is_better_than(self.successor.fitness)
        )
        return replace(
            self,
            successor=tree_where(is_successor, point, self.successor),
            has_successor=self.has_successor | is_successor,
            failure_count=self.failure_count + 1,
        )

    def advance(self, is_local_optimum: Bool[Array, ""], incumbent: Fitness) -> "Walk":
        """Steps to the successor. Without one, a local optimum leads to a restart.

        Args:
            is_local_optimum: Whether no promising move from `current` is left.
            incumbent: The best fitness before this round.
        """
        old, new, has_moved = self.current.fitness, self.successor.fitness, self.has_successor
        is_restart, is_step = has_moved & self.needs_restart, has_moved & ~self.needs_restart
        is_tie = is_step & ~new.is_better_than(old)
        max_failure_count = _MAX_FAILURES_PER_GENE * len(self.current.vector)
        is_stuck = is_local_optimum | (self.failure_count >= max_failure_count)

        gain = old.loss - new.loss
        has_gain = is_step & (gain > 0) & (gain < jnp.inf) & (_get_violation(old) == 0)
        gain_count = jnp.minimum(self.gain_count + has_gain, _GAIN_WINDOW)
        has_improved = has_moved & new.is_better_than(incumbent)
        return Walk(
            current=tree_where(has_moved, self.successor, self.current),
            successor=self.successor,
            has_successor=jnp.bool_(False),
            needs_restart=~has_moved & (self.needs_restart | is_stuck),
            visit_index=self.visit_index + has_moved,
            step=self.step + (is_step & ~is_tie) + is_restart * _MIN_PERTURBATION_LENGTH,
            failure_count=jnp.where(has_moved, 0, self.failure_count),
            tie_count=jnp.where(has_moved, is_tie * (self.tie_count + 1), self.tie_count),
            restart_count=self.restart_count + is_restart,
            failed_restart_count=jnp.where(has_improved, 0, self.failed_restart_count + is_restart),
            mean_gain=self.mean_gain + jnp.where(has_gain, (gain - self.mean_gain) / gain_count, 0),
            gain_count=gain_count,
        )
