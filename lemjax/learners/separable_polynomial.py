"""A linear function plus a quartic polynomial of each variable, as the trend of a kernel model.

In the variables of a problem's own description, many outputs are linear or nearly separable. Such
a trend is determined by a number of examples that grows only linearly with the dimension.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lemjax.utils.tree import pytree

# The prior variance of a coefficient of each degree, relative to that of the kernel.
_VARIANCES = np.array([3e4, 1e4, 3e3, 1e3])
_DEGREES = range(1, len(_VARIANCES) + 1)
_MAX_PROJECTION = 1e3  # keeps the square of a distant example's feature finite in float32


@pytree
class SeparableBasis:
    """The features `(direction @ point) ** degree`.

    Attributes:
        directions: Those of each degree, scaled so that every coefficient has unit variance.
    """

    directions: Float[Array, "degrees dim dim"]

    @staticmethod
    def create(axes: Float[Array, "dim dim"], length_scale: Float[Array, ""]) -> "SeparableBasis":
        """Each row of `axes` is the unit vector that measures one of the problem's variables."""
        # The axes may be nearly parallel, so the linear features use the coordinates instead.
        directions = jnp.where(np.equal(_DEGREES, 1)[:, None, None], jnp.eye(len(axes)), axes)
        scales = jnp.asarray(_VARIANCES ** (0.5 / np.array(_DEGREES)), float) / length_scale
        return SeparableBasis(scales[:, None, None] * directions)

    def compute_features(
        self, points: Float[Array, "*rows dim"], order: int = 0
    ) -> Float[Array, "*rows features"]:
        """Returns each feature, or its derivative of `order` along its direction."""
        projections = jnp.clip(points @ self._get_rows().T, -_MAX_PROJECTION, _MAX_PROJECTION)
        degrees = np.repeat(_DEGREES, points.shape[-1])
        features = jnp.ones_like(projections)
        for exponent in _DEGREES:
            features *= jnp.where(degrees - order >= exponent, projections, 1)
        return features * jnp.array([math.perm(degree, order) for degree in degrees], float)

    def compute_jacobian(self, point: Float[Array, " dim"]) -> Float[Array, "features dim"]:
        return self.compute_features(point, 1)[:, None] * self._get_rows()

    def compute_hessian(
        self, point: Float[Array, " dim"], coefficients: Float[Array, " features"]
    ) -> Float[Array, "dim dim"]:
        """Returns that of the sum of the features, weighted by `coefficients`."""
        rows = self._get_rows()
        return rows.T * (coefficients * self.compute_features(point, 2)) @ rows

    def _get_rows(self) -> Float[Array, "features dim"]:
        return self.directions.reshape(-1, self.directions.shape[-1])
