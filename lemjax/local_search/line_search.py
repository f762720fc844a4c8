"""Line search by safeguarded successive parabolic interpolation, one evaluation at a time."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lemjax.local_search import parabola
from lemjax.utils.tree import pytree

_MAX_EXPANSION = 8  # of the best step length, in one iteration
_MIN_CONTRACTION = 0.03  # of the shortest failed step length
# The entries of (lower, best, upper, trial) that form the next bracket.
_NEXT_BRACKET = (
    (3, 1, 2),  # the trial is no better than the best, and shorter
    (0, 1, 3),  # no better, and longer
    (0, 3, 1),  # better, and shorter
    (1, 3, 2),  # better, and longer
)


@pytree
class LineSearch:
    """Minimizes the loss over step lengths along `direction`.

    Attributes:
        direction: The search direction.
        initial_slope: The directional derivative at step length 0.
        bracket: The best step length between its two evaluated neighbors. The last entry is
            `inf` until a longer step has failed.
        loss_deltas: The losses at `bracket`, relative to the loss at step length 0.
        trial_length: The step length to evaluate next.
        evaluation_count: The number of step lengths evaluated.
    """

    direction: Float[Array, " dim"]
    initial_slope: Float[Array, ""]
    bracket: Float[Array, "3"]
    loss_deltas: Float[Array, "3"]
    trial_length: Float[Array, ""]
    evaluation_count: Int[Array, ""]

    @staticmethod
    def start(
        direction: Float[Array, " dim"], slope: Float[Array, ""], trial_length: Float[Array, ""]
    ) -> "LineSearch":
        bracket = jnp.array([0, 0, jnp.inf], float)
        return LineSearch(direction, slope, bracket, bracket, trial_length, jnp.int32(0))

    def update(self, loss_delta: Float[Array, ""]) -> tuple["LineSearch", Float[Array, ""]]:
        """Records the loss at `trial_length`, relative to the loss at step length 0.

        Returns:
            The new state, and the further decrease of the loss predicted at its `trial_length`.
        """
        is_better, is_longer = loss_delta < self.loss_deltas[1], self.trial_length > self.bracket[1]
        kept = jnp.array(_NEXT_BRACKET)[2 * is_better + is_longer]
        bracket = jnp.append(self.bracket, self.trial_length)[kept]
        loss_deltas = jnp.append(self.loss_deltas, loss_delta)[kept]
        (a, b, c), (fa, fb, fc), initial_slope = bracket, loss_deltas, self.initial_slope

        # The parabola is centered on b. The initial slope replaces a missing neighbor.
        left_secant = jnp.where(b > 0, (fb - fa) / (b - a), initial_slope)
        is_unbracketed = jnp.isinf(c)
        curvature = jnp.where(
            is_unbracketed,
            parabola.compute_curvature(initial_slope, fb / b, b),
            parabola.compute_curvature(left_secant, (fc - fb) / (c - b), c - a),
        )
        slope = jnp.where(
            is_unbracketed,
            initial_slope + 2 * curvature * b,
            parabola.compute_slope(left_secant, curvature, b - a),
        )
        offset = jnp.where(curvature > 0, parabola.compute_vertex(slope, curvature), jnp.inf)
        offset = jnp.where(jnp.isnan(offset), 0.3 * (c - b), offset)  # after a failed evaluation
        offset = jnp.where(
            b > 0,
            jnp.clip(offset, 0.9 * (a - b), jnp.minimum(0.7 * (c - b), _MAX_EXPANSION * b)),
            jnp.clip(offset, _MIN_CONTRACTION * c, c / 2),
        )
        predicted_decrease = jnp.nan_to_num(-(slope + curvature * offset) * offset)
        line = LineSearch(
            self.direction,
            initial_slope,
            bracket,
            loss_deltas,
            b + offset,
            self.evaluation_count + 1,
        )
        return line, predicted_decrease
