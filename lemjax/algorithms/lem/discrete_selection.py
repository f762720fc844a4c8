"""Adaptive selection of the move type, by probability matching on measured success."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.algorithms.lem.discrete_moves import PERMUTATION_MOVE_TYPES
from lemjax.utils.tree import pytree, static

_PRIOR_REWARD = 3.0
_BASELINE_WINDOW = 20  # evaluations
_DISCOUNT = 0.02  # per unit of expected reward
_EXPONENT = 6
_MIN_WEIGHT = 0.01
# Without constraints, an exchange is rarely better than the two changes of which it consists.
_EXCHANGE_FACTOR = 0.2
# Once the remaining types have less than the first probability, each round ends the search of the
# neighbourhood with a probability in which the second is the weight of ending it.
_MIN_REMAINING_PROBABILITY, _END_WEIGHT = 0.3, 0.02


@pytree
class MoveSelector:
    """Compares each type's rewards with those that all types earned at the same time.

    Success becomes rarer as a search converges, so raw rates would favour a type that was last
    used long ago.

    Attributes:
        move_types: The names of the types.
        is_constrained: Whether the problem has constraints.
        rewards: Each type's discounted sum of rewards.
        expected_rewards: The same sum of `baseline`.
        baseline: The moving average of all rewards.
        is_exhausted: Whether a type has no promising move left at the current point.
    """

    move_types: tuple[str, ...] = static()
    is_constrained: bool = static()
    rewards: Float[Array, " move_types"]
    expected_rewards: Float[Array, " move_types"]
    baseline: Float[Array, ""]
    is_exhausted: Bool[Array, " move_types"]

    @staticmethod
    def create(move_types: tuple[str, ...], is_constrained: bool) -> "MoveSelector":
        zeros = jnp.zeros(len(move_types))
        return MoveSelector(
            move_types, is_constrained, zeros, zeros, jnp.full((), 0.5, float), zeros > 0
        )

    def record_reward(
        self, type_index: Int[Array, ""], reward: Float[Array, ""], is_counted: Bool[Array, ""]
    ) -> "MoveSelector":
        """Records a `reward` between 0 and 1, if it `is_counted`."""
        is_updated = is_counted & (np.arange(len(self.move_types)) == type_index)
        retention = 1 - _DISCOUNT * self.baseline
        expected_rewards = retention * self.expected_rewards + self.baseline
        return replace(
            self,
            rewards=jnp.where(is_updated, retention * self.rewards + reward, self.rewards),
            expected_rewards=jnp.where(is_updated, expected_rewards, self.expected_rewards),
            baseline=self.baseline + is_counted * (reward - self.baseline) / _BASELINE_WINDOW,
        )

    def sample_type(self, uniform: Float[Array, ""]) -> Int[Array, ""]:
        """Returns the index of a type that is not exhausted, given a uniform random number."""
        cumulative = jnp.cumsum(self._compute_probabilities() * ~self.is_exhausted)
        return (cumulative[:-1] < uniform * cumulative[-1]).sum(dtype=jnp.int32)

    def is_local_optimum(self, uniform: Float[Array, ""]) -> Bool[Array, ""]:
        """Decides whether to skip the types that are not exhausted, given a random number."""
        remaining = (self._compute_probabilities() * ~self.is_exhausted).sum()
        has_essential_type = (self._mark_essential_types() & ~self.is_exhausted).any()
        is_skipped = uniform * (remaining + _END_WEIGHT) < _END_WEIGHT
        return is_skipped & (remaining < _MIN_REMAINING_PROBABILITY) & ~has_essential_type

    def _mark_essential_types(self) -> Bool[np.ndarray, " move_types"]:
        """Under a capacity, changes and exchanges complement each other rather than compete."""
        return self.is_constrained & ~np.isin(self.move_types, PERMUTATION_MOVE_TYPES)

    def _compute_probabilities(self) -> Float[Array, " move_types"]:
        is_essential = self._mark_essential_types()
        rates = (self.rewards + _PRIOR_REWARD) / (self.expected_rewards + _PRIOR_REWARD)
        is_penalized = np.isin(self.move_types, "exchange") & ~is_essential
        rates = jnp.where(is_penalized, _EXCHANGE_FACTOR * rates, rates)
        # Permutations and the other genes need separate moves, so each group gets an equal total.
        is_permutation = np.isin(self.move_types, PERMUTATION_MOVE_TYPES)
        is_same_group = is_permutation == is_permutation[:, None]
        ratios = rates / jnp.where(is_same_group, rates, 0).max(axis=1)
        weights = jnp.where(is_essential, ratios, ratios**_EXPONENT) + _MIN_WEIGHT
        return weights / (is_same_group * weights).sum(axis=1) / len(set(is_permutation))
