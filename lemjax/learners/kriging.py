"""Local kriging: one Matérn 7/2 kernel model of several outputs, accurate near the origin.

All outputs share the kernel and its Cholesky factors. Each is fitted with or without a separable
polynomial trend, and on a linear or a logarithmic scale, whichever makes its values most likely.

References:
    C. E. Rasmussen and C. K. I. Williams (2006). Gaussian Processes for Machine Learning.
    MIT Press.
"""

__lazy_modules__ = ["jax.scipy.linalg"]

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from lemjax.learners.separable_polynomial import SeparableBasis
from lemjax.utils.tree import pytree, tree_where

_INITIAL_LENGTH, _MIN_LENGTH, _MAX_LENGTH = 4, 1.2, 30  # relative to the examples' typical norm
_INITIAL_NOISE, _MAX_NOISE = 1e-10, 1e-4
# How far a warp's pole lies below the least target, in nearby changes. The first is no warp.
_WARP_OFFSETS = (np.inf, 2, 0.3)
_WARP_COST = 0.2  # in log-likelihood per example, so that a tie leaves an output unwarped
_MAX_EXPONENT = 30
_HAS_TREND = np.array([False, True])
# Changes of the logarithms of the length scale and of the noise variance, tried in turn.
_KERNEL_MOVES = np.log([[2.5, 1], [1, 300], [0.4, 1], [1, 1 / 300]])


@pytree
class KrigingModel:
    """A fitted model of how each output differs from its value at the origin.

    Attributes:
        points: The training examples.
        weights: The coefficient of each example's kernel function, for each output.
        basis: The features of the trend.
        coefficients: Their coefficients, which are 0 for an output without a trend.
        warps: For each output `y`, the `c` for which the kernel fits `log(1 + c y) / c`, or 0.
        length_scale: That of the kernel.
        kernel: The logarithms of the relative length scale and of the noise variance.
    """

    points: Float[Array, "examples dim"]
    weights: Float[Array, "examples outputs"]
    basis: SeparableBasis
    coefficients: Float[Array, "features outputs"]
    warps: Float[Array, " outputs"]
    length_scale: Float[Array, ""]
    kernel: Float[Array, "2"]

    def predict(self, points: Float[Array, "rows dim"]) -> Float[Array, "rows outputs"]:
        distances = jnp.linalg.norm(points[:, None] - self.points, axis=2) / self.length_scale
        warped = _compute_kernel(distances) @ self.weights
        warped += self.basis.compute_features(points) @ self.coefficients
        exponents = jnp.minimum(self.warps * warped, _MAX_EXPONENT)
        return jnp.where(self.warps > 0, jnp.expm1(exponents) / self.warps, warped)

    def compute_jacobian(self, point: Float[Array, " dim"]) -> Float[Array, "outputs dim"]:
        jacobian, factors = self._differentiate_warped(point)
        return factors[:, None] * jacobian

    def compute_hessian(
        self, point: Float[Array, " dim"], multipliers: Float[Array, " outputs"]
    ) -> Float[Array, "dim dim"]:
        """Returns the Hessian of the sum of the outputs, weighted by `multipliers`."""
        offsets, _, slopes, curvatures = self._differentiate_kernel(point)
        jacobian, factors = self._differentiate_warped(point)
        weights = self.weights @ (multipliers * factors)
        hessian = offsets.T * (weights * curvatures) @ offsets + weights @ slopes * jnp.eye(
            len(point)
        )
        hessian += self.basis.compute_hessian(point, self.coefficients @ (multipliers * factors))
        return hessian + jacobian.T * (multipliers * factors * self.warps) @ jacobian

    def _differentiate_warped(self, point: Float[Array, " dim"]) -> tuple[Array, Array]:
        """Returns the Jacobian of the warped outputs, and the derivative of their inverse warp."""
        offsets, values, slopes, _ = self._differentiate_kernel(point)
        warped = values @ self.weights + self.basis.compute_features(point) @ self.coefficients
        jacobian = self.weights.T @ (slopes[:, None] * offsets)
        jacobian += self.coefficients.T @ self.basis.compute_jacobian(point)
        return jacobian, jnp.exp(jnp.minimum(self.warps * warped, _MAX_EXPONENT))

    def scale_outputs(self, factors: Float[Array, " outputs"]) -> "KrigingModel":
        """Returns the model of the outputs multiplied by `factors`."""
        return replace(
            self,
            weights=self.weights * factors,
            coefficients=self.coefficients * factors,
            warps=self.warps / factors,
        )

    def _differentiate_kernel(self, point: Float[Array, " dim"]) -> tuple[Array, ...]:
        """Returns `d, k, a, b`, for the value `k`, gradient `a d` and Hessian `a I + b d dᵀ`."""
        offsets = point - self.points
        r = jnp.linalg.norm(offsets, axis=1) / self.length_scale
        decay = jnp.exp(-r) / (15 * self.length_scale**2)
        curvatures = (1 + r) * decay / self.length_scale**2
        return offsets, _compute_kernel(r), -(3 + r * (3 + r)) * decay, curvatures


def create_kernel() -> Float[Array, "2"]:
    """Returns the `kernel` for a first fit."""
    return jnp.log(jnp.array([_INITIAL_LENGTH, _INITIAL_NOISE], float))


def fit_kriging(
    points: Float[Array, "examples dim"],
    targets: Float[Array, "examples outputs"],
    is_valid: Bool[Array, " examples"],
    kernel: Float[Array, "2"],
    move_index: Int[Array, ""],
    dimension: Int[Array, ""],
    axes: Float[Array, "dim dim"],
) -> KrigingModel:
    """Fits a model with `kernel` and with one neighbor of it, and returns the more likely.

    Args:
        points: The examples, in order of decreasing norm.
        targets: Their outputs minus those at the origin, scaled to a moderate size.
        is_valid: Which rows hold an example. The others are padding.
        kernel: The previous model's `kernel`.
        move_index: Selects the neighbor. Increment it for each fit.
        dimension: The number of coordinates that vary.
        axes: As in `SeparableBasis.create`.
    """
    example_count, eps = len(points), np.finfo(points.dtype).eps
    points = jnp.where(is_valid[:, None], points, 0)
    squares = (points**2).sum(axis=1)
    # The geometric mean of the norms, which neither a cluster nor an outlier dominates.
    is_spread = squares > 0
    reference = jnp.exp(jnp.log(squares + 0.01).mean(where=is_spread) / 2)
    reference = jnp.where(is_spread.any(), reference, 1)
    distances = jnp.linalg.norm(points[:, None] - points, axis=2)
    columns = jnp.where(is_valid[:, None], targets, 0)
    # The likelihood is that of the nearest examples, given the others.
    is_scored = is_valid & (np.arange(example_count)[::-1] < 1.3 * (dimension + 3))
    is_scored &= jnp.cumsum(is_valid) > 2
    is_varying = (columns != 0).any(axis=0)
    warps, columns, warp_costs = _warp_targets(columns, is_scored, is_valid.sum() > dimension + 2)
    is_diagonal = jnp.eye(example_count, dtype=bool)
    limits = jnp.log(jnp.array([[_MIN_LENGTH, 10 * eps], [_MAX_LENGTH, _MAX_NOISE]]))
    move = jnp.asarray(_KERNEL_MOVES, float)[move_index % len(_KERNEL_MOVES)]

    def try_kernel(index: Array, best: tuple) -> tuple:
        candidate = jnp.clip(kernel + index * move, *limits)
        length, noise = jnp.exp(candidate)
        # Distant examples get more noise variance, which keeps the model local.
        noise *= (1 + jnp.minimum(squares / reference**2, 1e6) ** 4) / (1 + length**2)
        features = SeparableBasis.create(axes, length * reference).compute_features(points)
        # The first axis of these arrays is that of `_HAS_TREND`.
        grams = _compute_kernel(distances / (length * reference))
        grams += jnp.where(_HAS_TREND[:, None, None], features @ features.T, 0)
        grams = jnp.where(is_valid & is_valid[:, None], grams, is_diagonal)
        grams += is_diagonal * (noise + example_count * eps * grams / 2)
        choleskys = jax.lax.linalg.cholesky(grams.mT, symmetrize_input=False)
        # Each entry is the standardized error of predicting an example from the farther ones.
        innovations = solve_triangular(choleskys, columns, lower=True)
        variances = is_scored @ innovations**2 + np.finfo(points.dtype).tiny
        log_scales = jnp.log(jnp.diagonal(choleskys, axis1=1, axis2=2)).mean(1, where=is_scored)
        costs = jnp.log(variances) / 2 + warp_costs.ravel() + log_scales[:, None]
        costs = jnp.where(jnp.isnan(costs), jnp.inf, costs).reshape(-1, targets.shape[1])
        cost = costs.min(axis=0).mean(where=is_varying)
        fit = jnp.where(jnp.isnan(cost), jnp.inf, cost), candidate, choleskys, innovations, costs
        return tree_where((cost < best[0]) | (index == 0), fit, best)

    columns = jnp.broadcast_to(columns, (len(_HAS_TREND), *columns.shape))
    grams = jnp.zeros((len(_HAS_TREND), *distances.shape))
    costs = jnp.tile(warp_costs, (len(_HAS_TREND), 1))
    placeholder = jnp.full((), jnp.inf, float), kernel, grams, columns, costs
    _, kernel, choleskys, innovations, costs = jax.lax.fori_loop(0, 2, try_kernel, placeholder)
    is_selected = np.arange(len(costs))[:, None] == jnp.argmin(costs, axis=0)
    is_selected = is_selected.reshape(len(_HAS_TREND), 1, *warps.shape)
    innovations = innovations.reshape(len(_HAS_TREND), example_count, *warps.shape)
    innovations = jnp.where(is_selected, innovations, 0).sum(axis=2)
    weights = solve_triangular(choleskys, innovations, lower=True, trans="T")
    weights = jnp.where(jnp.isfinite(weights), weights, 0)
    length_scale = jnp.exp(kernel[0]) * reference
    basis = SeparableBasis.create(axes, length_scale)
    return KrigingModel(
        points=points,
        weights=weights.sum(axis=0),
        basis=basis,
        coefficients=basis.compute_features(points).T @ weights[1],
        warps=(is_selected * warps).sum(axis=(0, 1, 2)),
        length_scale=length_scale,
        kernel=kernel,
    )


def _warp_targets(
    targets: Float[Array, "examples outputs"],
    is_scored: Bool[Array, " examples"],
    allows_warps: Bool[Array, ""],
) -> tuple[Float[Array, "warps outputs"], Float[Array, "examples columns"], Array]:
    """Returns the candidate warps, the warped targets side by side, and each warp's cost.

    The cost is the change of variables' term in the negative log-likelihood of a scored example.
    """
    spreads = jnp.abs(targets).mean(axis=0, where=is_scored[:, None])
    offsets = jnp.array(_WARP_OFFSETS, float)[:, None]
    warps = 1 / (offsets * spreads - 1.2 * targets.min(axis=0, initial=0))
    warps = jnp.where(jnp.isfinite(warps) & allows_warps, warps, 0)
    logs = jnp.log1p(warps * targets[:, None])
    warped = jnp.where(warps > 0, logs / warps, targets[:, None]).reshape(len(targets), -1)
    costs = logs.mean(axis=0, where=is_scored[:, None, None]) + _WARP_COST * (warps > 0)
    return warps, warped, costs


def _compute_kernel(r: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The Matérn 7/2 kernel, plus 1 for an unknown constant."""
    return 1 + (1 + r * (1 + r * (0.4 + r / 15))) * jnp.exp(-r)
