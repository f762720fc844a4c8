"""A model of how flipping each bit changes the loss, learned from pairs of adjacent points.

A bit's effect is the loss with that bit at 1, minus the loss with it at 0. The prediction is its
last observed effect, plus an interaction for each other bit that has changed since. Each pair of
bits also has a variance, which falls when the effect of one stays equal after a flip of the other.
As in empirical linkage learning, a step then leaves the effects of unrelated bits nearly certain.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.utils.tree import pytree, tree_take

_LEARNING_RATE = 0.7  # the fraction of an error that the interactions absorb
# A bit's variances grow or shrink by this fraction of its squared standard error minus 1.
_VARIANCE_RATE, _MAX_VARIANCE_RATIO = 0.15, 3.0
_INDEPENDENCE_FACTOR = 0.4  # multiplies the variances of pairs that had no effect on each other
_MIN_VARIANCE, _MAX_VARIANCE = 1e-3, 1e3
_SCALE_WINDOW = 25  # observations
_MAX_STANDARD_ERROR = 3.2  # limits an outlier's effect on the scale, after the first observations
_UNCLIPPED_COUNT = 10
_ROUNDING_TOLERANCE = 4  # multiples of the losses' relative precision

type Bits = Bool[Array, " bits"]


@pytree
class Predictions:
    """The effects of all bits at one point.

    Attributes:
        effects: Their means, which are NaN for the bits that have never been observed.
        variances: Their variances, in units of the squared `FlipModel.scale`.
    """

    effects: Float[Array, " bits"]
    variances: Float[Array, " bits"]


@pytree
class _Pairs:
    """The parameters of each pair of bits.

    Attributes:
        anchors: Row `i` is the point at which the effect of bit `i` was last observed.
        interactions: The symmetric change in one bit's effect when the other goes from 0 to 1.
        variances: The symmetric variance of that change, which is 0 on the diagonal.
    """

    anchors: Bool[Array, "bits bits"]
    interactions: Float[Array, "bits bits"]
    variances: Float[Array, "bits bits"]


@pytree
class FlipModel:
    """The learned parameters. Its methods also keep the `Predictions` of a point up to date.

    Attributes:
        effects: Each bit's last observed effect, or NaN.
        pairs: The interactions, or None. Without them, an effect is predicted to stay the same,
            with a variance that grows by 1 with each step.
        scale: The moving root mean square of the errors, each divided by its predicted deviation.
        observation_count: The number of errors in `scale`, up to `_SCALE_WINDOW`.
    """

    effects: Float[Array, " bits"]
    pairs: _Pairs | None
    scale: Float[Array, ""]
    observation_count: Int[Array, ""]

    @staticmethod
    def create(size: int, has_interactions: bool) -> tuple["FlipModel", Predictions]:
        effects, pairs = jnp.full(size, jnp.nan, float), None
        if has_interactions:
            shape = size, size
            pairs = _Pairs(jnp.zeros(shape, bool), jnp.zeros(shape), 1 - jnp.eye(size))
        model = FlipModel(effects, pairs, jnp.zeros(()), jnp.int32(0))
        return model, Predictions(effects, jnp.zeros(size))

    def predict(self, point: Bits, previous: Predictions) -> Predictions:
        """Returns the predictions at any `point`, given those at the previous one."""
        if self.pairs is None:
            return previous
        return Predictions(*_predict_effects(self.effects, self.pairs, point))

    def predict_after_flip(
        self, point: Bits, bit: Int[Array, ""], predictions: Predictions
    ) -> Predictions:
        """Returns `predict` at a neighbour of `point` in linear time, given its `predictions`."""
        if self.pairs is None:
            variances = jnp.minimum(predictions.variances + 1, len(point) / 2)
            return Predictions(predictions.effects, variances)
        value, row = tree_take((point, self.pairs), bit)
        is_departure = tree_take(self.pairs.anchors.T, bit) == value
        return Predictions(
            predictions.effects + jnp.where(value, -row.interactions, row.interactions),
            predictions.variances + jnp.where(is_departure, row.variances, -row.variances),
        )

    def update(
        self,
        point: Bits,
        bit: Int[Array, ""],
        effect: Float[Array, ""],
        loss: Float[Array, ""],
        current: Bits,
        predictions: Predictions,
    ) -> tuple["FlipModel", Predictions]:
        """Observes the `effect` of `bit` at `point`.

        Args:
            point: The point, in which the value of `bit` does not matter.
            bit: The index of the bit.
            effect: Its effect. If that is not finite, nothing changes.
            loss: The magnitude of the two losses. If it is infinite, `effect` is a placeholder,
                which is stored but changes no other parameter.
            current: The point to which `predictions` belongs.
            predictions: The predictions before this observation.

        Returns:
            The new model, and its predictions at `current`.
        """
        previous_effect, is_observed = tree_take(self.effects, bit), jnp.isfinite(effect)
        is_bit = (np.arange(len(point)) == bit) & is_observed
        if self.pairs is None:
            mean, variance = previous_effect, tree_take(predictions.variances, bit)
        else:
            row = tree_take(self.pairs, bit)
            mean, variance = _predict_effects(previous_effect, row, point)
        error = effect - mean
        is_informative = jnp.isfinite(error / jnp.sqrt(variance)) & jnp.isfinite(loss)
        magnitude = jnp.abs(error) / jnp.sqrt(variance)
        model = replace(
            self._update_scale(magnitude, is_informative),
            effects=jnp.where(is_bit, effect, self.effects),
        )
        if self.pairs is None:
            return model, Predictions(model.effects, jnp.where(is_bit, 0, predictions.variances))

        offsets = _subtract_bits(point, row.anchors)
        shares = row.variances * offsets / variance
        interactions = row.interactions + jnp.where(
            is_informative, _LEARNING_RATE * error * shares, 0
        )
        ratio = jnp.where(model.scale > 0, (magnitude / model.scale) ** 2, 1)
        factor = 1 + _VARIANCE_RATE * (ratio.clip(max=_MAX_VARIANCE_RATIO) - 1)
        tolerance = _ROUNDING_TOLERANCE * jnp.finfo(effect.dtype).eps * loss
        is_independent = (offsets != 0) & (jnp.abs(effect - previous_effect) <= tolerance)
        variances = row.variances * factor * jnp.where(is_independent, _INDEPENDENCE_FACTOR, 1)
        variances = jnp.where(
            is_informative & ~is_bit, variances.clip(_MIN_VARIANCE, _MAX_VARIANCE), row.variances
        )
        new_row = _Pairs(jnp.where(is_observed, point, row.anchors), interactions, variances)
        pairs = _Pairs(
            self.pairs.anchors.at[bit].set(new_row.anchors),
            _set_row_and_column(self.pairs.interactions, bit, interactions),
            _set_row_and_column(self.pairs.variances, bit, variances),
        )

        # By symmetry, the other bits' predictions change too.
        offsets = _subtract_bits(tree_take(current, bit), tree_take(pairs.anchors.T, bit))
        new_mean, new_variance = _predict_effects(effect, new_row, current)
        effects = predictions.effects + (interactions - row.interactions) * offsets
        variances = predictions.variances + (variances - row.variances) * jnp.abs(offsets)
        return replace(model, pairs=pairs), Predictions(
            jnp.where(is_bit, new_mean, effects), jnp.where(is_bit, new_variance, variances)
        )

    def _update_scale(
        self, magnitude: Float[Array, ""], is_counted: Bool[Array, ""]
    ) -> "FlipModel":
        count = jnp.minimum(self.observation_count + is_counted, _SCALE_WINDOW)
        is_clipped = (count > _UNCLIPPED_COUNT) & (self.scale > 0)
        limit = jnp.where(is_clipped, _MAX_STANDARD_ERROR * self.scale, jnp.inf)
        rate = 1 / count.astype(float)
        # Squares would overflow or underflow for losses of extreme magnitude.
        scale = jnp.hypot(
            self.scale * jnp.sqrt(1 - rate), jnp.minimum(magnitude, limit) * jnp.sqrt(rate)
        )
        return replace(
            self, scale=jnp.where(is_counted, scale, self.scale), observation_count=count
        )


def _predict_effects(
    effects: Float[Array, "*rows"], pairs: _Pairs, point: Bits
) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """Returns the means and the variances at `point`, for one row of `pairs` or for all."""
    offsets = _subtract_bits(point, pairs.anchors)
    means = effects + (pairs.interactions * offsets).sum(axis=-1)
    return means, (pairs.variances * jnp.abs(offsets)).sum(axis=-1)


def _subtract_bits(left: Bool[Array, "..."], right: Bool[Array, "..."]) -> Float[Array, "..."]:
    return left.astype(float) - right.astype(float)


def _set_row_and_column(
    matrix: Float[Array, "bits bits"], index: Int[Array, ""], values: Float[Array, " bits"]
) -> Float[Array, "bits bits"]:
    return matrix.at[index].set(values).at[:, index].set(values)
