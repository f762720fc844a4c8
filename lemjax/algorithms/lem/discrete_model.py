"""A model of how a move changes the loss and each constraint, learned from the evaluated moves.

A change is the sum of the weights of the features that the move adds, minus those that it removes,
plus a residual for that move. A Kalman filter with a diagonal covariance estimates both. They decay
towards their prior as the search takes steps, at a rate that is fitted by maximum likelihood: it
falls to zero on a linear objective, and is high if every step changes all the other moves' effects.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.algorithms.lem.discrete_moves import MOVE_ID_COUNT, MoveFeatures
from lemjax.utils.tree import pytree, tree_take

# Further features share weights. The second limit applies with constraints. Both are primes.
_MAX_WEIGHT_COUNT, _MAX_CONSTRAINED_WEIGHT_COUNT = 32_749, 8191
_CLOCK_PERIOD = 2**23  # float32 holds such step counts exactly

# The logarithms of the decay per step, and of the residual's variance relative to a weight's.
_INITIAL_HYPERPARAMETERS = (math.log(0.003), math.log(0.02))
_MIN_HYPERPARAMETERS, _MAX_HYPERPARAMETERS = (-9.0, -7.0), (1.0, 2.0)
_LEARNING_RATE = 0.1
_MAX_GRADIENT = 3.0
_PERSISTENT_FRACTION = 0.9  # of the residual's variance; the rest is independent noise
_SCALE_WINDOW = 100  # observations
_MAX_STANDARD_ERROR = 3.0  # limits an outlier's effect on the scale, after the first observations
_UNCLIPPED_COUNT = 5
_ACCURACY_WINDOW = 50  # observations
_MIN_EXPLAINED_VARIANCE = 0.3
_MIN_RELATIVE_ERROR = 1e-3  # keeps the scale above the rounding error of an exact model


class _Belief(NamedTuple):
    """The distribution of a move's terms: its features' weights, and last its residual.

    Variances are in units of the squared scale.
    """

    weights: Float[Array, "terms *moves columns"]
    uncertainty: Float[Array, "terms *moves columns"]  # a fraction of the prior variance
    variances: Float[Array, "terms *moves columns"]
    mean: Float[Array, "*moves columns"]
    total_variance: Float[Array, "*moves columns"]


@pytree
class MoveModel:
    """Independent models for the columns: the loss first, and then the constraints.

    Attributes:
        table: For each move identifier and then each feature: its weight, the fraction of its
            prior variance that observations have removed, and the step at which they did.
        hyperparameters: By move type, the logarithms of the decay rate and the residual variance.
        scale: By move type, the prior standard deviation of a weight; 0 while it is unknown.
        observation_count: By move type, the number of changes observed, up to `_SCALE_WINDOW`.
        accuracy: By move type, moving estimates of the mean change, of the changes' standard
            deviation, and of the predictions' root-mean-square error.
    """

    table: Float[Array, "entries 3 columns"]
    hyperparameters: Float[Array, "move_types 2 columns"]
    scale: Float[Array, "move_types columns"]
    observation_count: Float[Array, "move_types columns"]
    accuracy: Float[Array, "move_types 3 columns"]

    @staticmethod
    def create(feature_count: int, type_count: int, column_count: int) -> "MoveModel":
        limit = _MAX_WEIGHT_COUNT if column_count == 1 else _MAX_CONSTRAINED_WEIGHT_COUNT
        initial = jnp.array(_INITIAL_HYPERPARAMETERS, float)[:, None]
        return MoveModel(
            jnp.zeros((MOVE_ID_COUNT + min(feature_count, limit), 3, column_count)),
            jnp.broadcast_to(initial, (type_count, 2, column_count)),
            jnp.zeros((type_count, column_count)),
            jnp.zeros((type_count, column_count)),
            jnp.zeros((type_count, 3, column_count)),
        )

    def is_accurate(self, type_index: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether recent predictions explained enough of the variance of the changes in loss."""
        _, deviation, error = tree_take(self.accuracy, type_index)[:, 0]
        return error <= math.sqrt(1 - _MIN_EXPLAINED_VARIANCE) * deviation

    def predict(
        self, type_index: Int[Array, ""], features: MoveFeatures, step: Int[Array, ""]
    ) -> tuple[Float[Array, "moves columns"], Float[Array, "moves columns"]]:
        """Returns the mean and the standard deviation of each move's change in each column."""
        rows, signs = self._locate_terms(features)
        hyperparameters, scale = tree_take((self.hyperparameters, self.scale), type_index)
        belief = _compute_belief(hyperparameters, tree_take(self.table, rows), signs, step)
        return belief.mean, scale * jnp.sqrt(belief.total_variance)

    def update(
        self,
        type_index: Int[Array, ""],
        features: MoveFeatures,
        step: Int[Array, ""],
        change: Float[Array, " columns"],
    ) -> "MoveModel":
        """Observes one move's `change`. A column in which that is not finite is left as it is."""
        rows, signs = self._locate_terms(features)
        entries = tree_take(self.table, rows)
        by_type = self.hyperparameters, self.scale, self.observation_count, self.accuracy
        hyperparameters, scale, count, accuracy = old = tree_take(by_type, type_index)
        belief = _compute_belief(hyperparameters, entries, signs, step)
        error = change - belief.mean

        rate, errors = 1 / _ACCURACY_WINDOW, jnp.stack([change - accuracy[0], error])
        deviations = jnp.hypot(math.sqrt(1 - rate) * accuracy[1:], math.sqrt(rate) * errors)
        accuracy = jnp.concatenate([accuracy[:1] + rate * errors[:1], deviations])

        count = jnp.minimum(count + 1, _SCALE_WINDOW)
        magnitude = jnp.maximum(jnp.abs(error), _MIN_RELATIVE_ERROR * jnp.abs(change))
        magnitude /= jnp.sqrt(belief.total_variance)
        is_clipped = (count > _UNCLIPPED_COUNT) & (scale > 0)
        magnitude = jnp.where(
            is_clipped, magnitude.clip(max=_MAX_STANDARD_ERROR * scale), magnitude
        )
        scale = jnp.hypot(scale * jnp.sqrt(1 - 1 / count), magnitude / jnp.sqrt(count))

        def compute_log_likelihood(hyperparameters: Array) -> Float[Array, ""]:
            *_, mean, variance = _compute_belief(hyperparameters, entries, signs, step)
            return -(jnp.log(variance) + ((change - mean) / scale) ** 2 / variance).sum() / 2

        gradient = jnp.nan_to_num(jax.grad(compute_log_likelihood)(hyperparameters))
        hyperparameters = jnp.clip(
            hyperparameters + _LEARNING_RATE * gradient.clip(-_MAX_GRADIENT, _MAX_GRADIENT),
            *(jnp.array(b, float)[:, None] for b in (_MIN_HYPERPARAMETERS, _MAX_HYPERPARAMETERS)),
        )

        gain = belief.variances / belief.total_variance
        weights = belief.weights + signs[:, None] * gain * error
        is_residual = (np.arange(len(rows)) == len(rows) - 1)[:, None]
        confidence = jnp.where(is_residual, 1, 1 - belief.uncertainty * (1 - gain))
        clock = jnp.full_like(weights, step % _CLOCK_PERIOD)
        is_observed = jnp.isfinite(error) & jnp.isfinite(scale) & jnp.isfinite(weights).all(axis=0)
        entries = jnp.where(is_observed, jnp.stack([weights, confidence, clock], axis=1), entries)
        rows = jnp.where(signs == 0, len(self.table), rows)
        return MoveModel(
            self.table.at[rows].set(entries, mode="drop"),
            *(
                array.at[type_index].set(jnp.where(is_observed, new, previous))
                for array, new, previous in zip(
                    by_type, (hyperparameters, scale, count, accuracy), old, strict=True
                )
            ),
        )

    def _locate_terms(
        self, features: MoveFeatures
    ) -> tuple[Int[Array, " terms *moves"], Float[Array, " terms *moves"]]:
        """Returns the row of `table` and the sign of each feature, and last of the residual."""
        weight_index = features.indices.astype(jnp.uint32) % (len(self.table) - MOVE_ID_COUNT)
        rows = MOVE_ID_COUNT + weight_index.astype(jnp.int32), features.move_id[None]
        # The change of a single gene has no effect beyond its features.
        has_residual = features.items[:1] != features.items[1:]
        return jnp.concatenate(rows), jnp.concatenate([features.signs, has_residual])


def _compute_belief(
    hyperparameters: Float[Array, "2 columns"],
    entries: Float[Array, "terms *moves 3 columns"],
    signs: Float[Array, " terms *moves"],
    step: Int[Array, ""],
) -> _Belief:
    decay_rate, residual_variance = jnp.exp(hyperparameters)
    weights, confidence, clock = (entries[..., i, :] for i in range(3))
    retention = 1 / (1 + decay_rate * jnp.abs(step % _CLOCK_PERIOD - clock))
    weights, uncertainty, signs = (
        retention * weights,
        1 - retention**2 * confidence,
        signs[..., None],
    )
    is_residual = (np.arange(len(signs)) == len(signs) - 1).reshape(-1, *[1] * (signs.ndim - 1))
    prior = jnp.abs(signs) * jnp.where(is_residual, _PERSISTENT_FRACTION * residual_variance, 1)
    variances = prior * uncertainty
    total_variance = variances.sum(axis=0) + residual_variance - prior[-1]
    return _Belief(weights, uncertainty, variances, (signs * weights).sum(axis=0), total_variance)
