"""The termination criteria of a trust-region search."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lemjax.utils.tree import pytree

_HIGH_MODEL_ERROR, _MAX_MODEL_ERROR = 0.85, 1.5
# The recent gain must fall tenfold within this many rounds per dimension. The wait is longer with
# measured constraints or residuals, since no other phase can use those.
_STALL_ROUNDS, _STALL_ROUNDS_WITH_VECTORS = 9, 30
_STALL_ROUNDS_WITH_HIGH_ERROR = 3  # where finite differences are likely to be faster


@pytree
class Progress:
    """Statistics of the steps so far.

    Attributes:
        round_count: The number of batches told.
        stationary_count: The number of models since the last success that predicted no gain.
        recent_gain: A decaying sum of the decreases of the merit function.
        record_gain: `recent_gain` when it had last fallen tenfold.
        stall_count: The number of rounds since then.
        model_error: The mean relative error of the recently predicted gains.
    """

    round_count: Int[Array, ""]
    stationary_count: Int[Array, ""]
    recent_gain: Float[Array, ""]
    record_gain: Float[Array, ""]
    stall_count: Int[Array, ""]
    model_error: Float[Array, ""]

    @staticmethod
    def create() -> "Progress":
        count, zero = jnp.int32(0), jnp.zeros(())
        return Progress(count, count, zero, zero, count, zero)

    def record_round(
        self,
        dimension: Int[Array, ""],
        gain: Float[Array, ""],
        ratio: Float[Array, ""],
        is_model_step: Bool[Array, ""],
        is_success: Bool[Array, ""],
        is_stationary: Bool[Array, ""],
    ) -> "Progress":
        """`ratio` is `gain` over the predicted gain. Both count only if `is_model_step`."""
        summed_gain = self.recent_gain * (1 - 1 / (dimension + 3)) + jnp.maximum(gain, 0)
        recent_gain = jnp.where(is_model_step, summed_gain, self.recent_gain / (1 + is_stationary))
        is_record = (recent_gain < self.record_gain / 10) | ~self.is_mature(dimension)
        error = jnp.fmin(jnp.abs(ratio - 1), 2)
        error_rate = is_model_step / (2 * dimension + 10)
        return Progress(
            round_count=self.round_count + 1,
            stationary_count=jnp.where(is_success, 0, self.stationary_count + is_stationary),
            recent_gain=recent_gain,
            record_gain=jnp.where(is_record, recent_gain, self.record_gain),
            stall_count=jnp.where(is_record, 0, self.stall_count + 1),
            model_error=self.model_error + error_rate * (error - self.model_error),
        )

    def is_mature(self, dimension: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether there have been enough steps for `recent_gain` to mean something."""
        return self.round_count > 2 * dimension + 5

    def has_stalled(self, dimension: Int[Array, ""], measures_vectors: bool) -> Bool[Array, ""]:
        """Whether the search converges too slowly, or its models keep failing."""
        if measures_vectors:
            return self.stall_count > _STALL_ROUNDS_WITH_VECTORS * (dimension + 2)
        is_slow = self.stall_count > _STALL_ROUNDS * (dimension + 2)
        is_slow |= (self.model_error > _HIGH_MODEL_ERROR) & (
            self.stall_count > _STALL_ROUNDS_WITH_HIGH_ERROR * (dimension + 4)
        )
        return is_slow | (self.model_error > _MAX_MODEL_ERROR)
