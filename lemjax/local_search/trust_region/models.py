"""Selects the training points of a trust region's models, and fits them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.learners.kriging import KrigingModel, create_kernel, fit_kriging
from lemjax.local_search.trust_region.columns import ColumnLayout
from lemjax.utils.tree import pytree

_OUTLIER_FACTOR = 30  # times the expected rate of change


class Samples(NamedTuple):
    """Points with their outputs, as one set, or as two if there are a priori constraints.

    The first set has the evaluated points. The second has the points before their repair, which
    also lie on the infeasible side, and trains the model of the a priori constraints.
    """

    points: Float[Array, "sets rows dim"]
    outputs: Float[Array, "rows outputs"]
    is_valid: Bool[Array, "sets rows"]


@pytree
class ModelMemory:
    """What one fit passes to the next.

    Attributes:
        kernels: The kernel of each set's model.
        slopes: Each output's largest recent change per whitened distance, or `inf` if unknown.
        fit_count: The number of fits so far.
    """

    kernels: Float[Array, "sets 2"]
    slopes: Float[Array, " outputs"]
    fit_count: Int[Array, ""]

    @staticmethod
    def create(layout: ColumnLayout) -> "ModelMemory":
        kernels = jnp.tile(create_kernel(), (len(layout.set_masks), 1))
        return ModelMemory(kernels, jnp.full(layout.size, jnp.inf, float), jnp.int32(0))


def count_model_points[T: (int, Array)](dimension: T) -> T:
    """Returns a few more than determine a quadratic."""
    return (dimension + 1) * (dimension + 2) // 2 + 2 * dimension + 4


def fit_models(
    layout: ColumnLayout,
    memory: ModelMemory,
    samples: Samples,
    norms: Float[Array, "sets rows"],
    center_outputs: Float[Array, " outputs"],
    dimension: Int[Array, ""],
    axes: Float[Array, "dim dim"],
    capacity: int,
) -> tuple[KrigingModel, ModelMemory]:
    """Fits a model to the points of each set that are nearest to the origin.

    Args:
        layout: The meaning of the outputs.
        memory: The result of the previous fit.
        samples: The points, in whitened coordinates.
        norms: Their norms, which are `inf` for the rows to ignore.
        center_outputs: The outputs at the origin.
        dimension: The number of coordinates that vary.
        axes: For each variable, the unit vector that measures it in whitened coordinates.
        capacity: The maximum number of training points.

    Returns:
        The stacked models, and the next memory. An output's model predicts the difference from
        `center_outputs`, but that of an a priori constraint predicts its value.
    """
    negated_norms, nearest = (part[:, ::-1] for part in jax.lax.top_k(-norms, capacity))
    ranks = np.arange(capacity, dtype=np.int32)[::-1]
    is_valid = jnp.isfinite(negated_norms) & (ranks < count_model_points(dimension))
    points = jnp.take_along_axis(samples.points, nearest[..., None], axis=1)
    base = center_outputs * layout.set_masks[0]
    is_used = is_valid[..., None] & layout.set_masks[:, None]
    changes = jnp.where(is_used, samples.outputs[nearest] - base, 0)

    # One huge value, as near a pole, would swamp the interpolation of all the others.
    distances = jnp.where(is_valid, -negated_norms, 0)[..., None]
    rates = jnp.abs(changes) / (distances * (1 + distances) + 1e-3)
    expected_rates = memory.slopes + 0.1 * layout.get_magnitudes(base)
    is_outlier = ((rates > _OUTLIER_FACTOR * expected_rates) & layout.set_masks[0]).any(axis=2)
    rates = jnp.where(is_outlier[..., None], jnp.minimum(rates, 2 * expected_rates), rates)
    slopes = jnp.where((ranks < 2 * dimension + 2)[:, None], rates, 0).max(axis=(0, 1))
    is_valid &= ~is_outlier
    changes = jnp.where(is_valid[..., None], changes, 0)

    scales = jnp.abs(changes).max(axis=(0, 1)) + np.finfo(changes.dtype).tiny
    models = jax.vmap(fit_kriging, (0, 0, 0, 0, None, None, None))(
        points, changes / scales, is_valid, memory.kernels, memory.fit_count, dimension, axes
    )
    slopes = jnp.where(slopes > 0, slopes, jnp.inf)
    memory = ModelMemory(models.kernel, slopes, memory.fit_count + 1)
    return models.scale_outputs(scales), memory
