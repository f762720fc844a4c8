"""The shape of a trust region, and points that keep the models in it well determined."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lemjax.utils.arithmetic import refine_inverse
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, tree_where

_MAX_RADIUS = 0.5  # as a fraction of the box's width
_METRIC_RATE = 0.18
_MIN_CURVATURE = 0.03  # relative to the mean, which limits the change of shape in one step
_MIN_COVERING_NORM = 0.3  # a nearer point covers its direction only in part


class Box(NamedTuple):
    """The domain. Coordinates that are not `is_free` keep their starting value."""

    low: Float[Array, " dim"]
    high: Float[Array, " dim"]
    width: Float[Array, " dim"]
    is_free: Bool[Array, " dim"]

    @property
    def dimension(self) -> Int[Array, ""]:
        return jnp.maximum(self.is_free.sum(dtype=jnp.int32), 1)

    def clip(self, points: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
        return jnp.clip(points, self.low, self.high)


@pytree
class Region:
    """The ellipsoid `center + factor @ z` for `|z| ≤ 1`. `z` is in whitened coordinates."""

    center: Float[Array, " dim"]
    factor: Float[Array, "dim dim"]
    inverse_factor: Float[Array, "dim dim"]

    @staticmethod
    def create(center: Float[Array, " dim"], radii: Float[Array, " dim"]) -> "Region":
        return Region(center, jnp.diag(radii), jnp.diag(1 / radii))

    @property
    def radii(self) -> Float[Array, " dim"]:
        """Its extent along each coordinate."""
        return jnp.linalg.norm(self.factor, axis=1)

    def whiten(self, points: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
        return (points - self.center) @ self.inverse_factor.T

    def unwhiten(self, step: Float[Array, " dim"]) -> Float[Array, " dim"]:
        return self.center + self.factor @ step

    def reshape(
        self,
        box: Box,
        scale: Float[Array, ""],
        curvatures: Float[Array, " dim"],
        axes: Float[Array, "dim dim"],
        follows_curvature: Bool[Array, ""],
        max_condition: float,
    ) -> "Region":
        """Multiplies the radius by `scale`, and moves the shape towards the inverse of a Hessian.

        Args:
            box: The domain, which limits the length of each axis.
            scale: The factor of the radius.
            curvatures: The eigenvalues of the Hessian, in whitened coordinates.
            axes: Its eigenvectors, as columns.
            follows_curvature: Whether the shape changes.
            max_condition: About the largest squared ratio of two axes that the shape reaches.
        """
        dimension, is_free = box.dimension, box.is_free
        axis_weights = is_free @ axes**2 / dimension  # zero for the axes of fixed coordinates
        squares = ((self.factor * (is_free / box.width)[:, None] @ axes) ** 2).sum(axis=0)
        log_squares = jnp.log(squares + np.finfo(squares.dtype).tiny)
        elongations = jnp.exp(log_squares - axis_weights @ log_squares)
        curvatures = jnp.abs(curvatures) * dimension / jnp.abs(curvatures).sum()
        logs = jnp.log(curvatures + _MIN_CURVATURE + elongations / max_condition)
        logs = _METRIC_RATE / jnp.sqrt(dimension) * (axis_weights @ logs - logs) / 2
        stretches = scale * jnp.exp(jnp.where(follows_curvature & jnp.isfinite(logs), logs, 0))
        stretches = jnp.minimum(stretches, jnp.maximum(_MAX_RADIUS / jnp.sqrt(squares), 0.5))
        transform, inverse = (
            jnp.where(is_free & is_free[:, None], axes * entries @ axes.T, jnp.eye(len(axes)))
            for entries in (stretches, 1 / stretches)
        )
        factor, inverse = self.factor @ transform, inverse @ self.inverse_factor
        return Region(self.center, factor, refine_inverse(factor, inverse))

    def place_geometry_points(
        self,
        box: Box,
        origin: Float[Array, " dim"],
        directions: Float[Array, "rows dim"],
        length: Float[ArrayLike, ""],
    ) -> Float[Array, "rows dim"]:
        """Moves from `origin` along each whitened unit direction, or against it near a bound."""
        moves = np.array([1, -1])[:, None, None] * (length * directions @ self.factor.T)
        moves = box.clip(origin + moves) - origin
        whitened = moves @ self.inverse_factor.T
        # In an elongated region, clipping can lengthen a move.
        shrinkage = jnp.fmin(length / jnp.linalg.norm(whitened, axis=2), 1)
        progress = jnp.abs((whitened * directions).sum(axis=2)) * shrinkage
        forward, backward = moves * shrinkage[..., None]
        return origin + tree_where(progress[0] > 0.99 * progress[1], forward, backward)


def measure_coverage(
    box: Box, points: Float[Array, "rows dim"], norms: Float[Array, " rows"]
) -> tuple[Float[Array, " dim"], Float[Array, "dim dim"]]:
    """Returns how well nearby whitened points cover orthogonal directions, and those as rows.

    The least covered direction is first. One point along a direction covers it with 1.
    """
    is_near = norms < 3 + box.dimension
    units = jnp.where(is_near[:, None], points / jnp.maximum(norms, _MIN_COVERING_NORM)[:, None], 0)
    scatter = units.T @ units + jnp.diag(2.0 * len(points) * ~box.is_free)
    coverage, directions = jnp.linalg.eigh(scatter, symmetrize_input=False)
    return coverage, directions.T


def sample_directions(
    box: Box, directions: Float[Array, "dim dim"], ranks: Int[Array, " rows"], rng: Random
) -> Float[Array, "rows dim"]:
    """Returns the rows `ranks` of `directions` with random signs, or beyond those random ones."""
    noise = rng.normal(len(ranks), len(directions)) * box.is_free
    # The small noise makes the batches of different keys distinct.
    noise_scales = jnp.where(ranks < box.dimension, 1e-3 * (ranks > 0), 1)
    signs = jnp.where(noise.sum(axis=1) < 0, -1, 1)
    moves = signs[:, None] * directions[ranks % box.dimension] + noise_scales[:, None] * noise
    return moves / jnp.linalg.norm(moves, axis=1, keepdims=True)
