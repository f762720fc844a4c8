"""A Gaussian process over a whole space, with several outputs and a length scale for each gene.

The kernel is Matérn 5/2. Each output is warped by an inverse hyperbolic sine, which ranges from
linear to logarithmic. The hyperparameters follow the gradient of the marginal likelihood for a few
steps in each fit, so a caller passes them from one fit to the next.

References:
    C. E. Rasmussen and C. K. I. Williams (2006). Gaussian Processes for Machine Learning.
    MIT Press.

    E. Snelson, C. E. Rasmussen and Z. Ghahramani (2003). Warped Gaussian processes. NIPS 16.
"""

__lazy_modules__ = ["jax.scipy.linalg"]

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from lemjax.spaces.categorical import CategoricalBlock
from lemjax.spaces.embedding import Embedding, count_embedded_genes
from lemjax.spaces.layout import Genes
from lemjax.spaces.ordered import OrderedBlock
from lemjax.spaces.space import Space
from lemjax.utils.tree import count_rows, pytree

_MAX_DISTANCE = 1e6  # a user's distance, or one along an unbounded variable, may be infinite
_MISMATCH_DISTANCE = 0.05  # between two options of a categorical gene
_ACTIVITY_DISTANCE = 0.1  # for each variable that is active in only one of two points
_FIT_STEP_COUNT = 4
_INITIAL_FIT_STEP = 0.4  # in the logarithm of each hyperparameter

# Normal priors on the logarithms of the hyperparameters.
_PRIOR_WEIGHT_SUM = 10.0  # over a kernel's components
_WEIGHT_MEAN_VARIANCE = 2.0
_WEIGHT_DEVIATION_VARIANCE = 2.0  # of one weight about the mean of a kernel's weights
_PRIOR_LOG_NOISE, _NOISE_VARIANCE = -6.0, 16.0
_PRIOR_LOG_WARP, _WARP_VARIANCE = -2.0, 4.0


class GeneMetric:
    """Splits the squared distance between two points into components, which a kernel weights.

    Each ordered or categorical gene is a component, and so is each other block as a whole. A
    conditional space has one more, which separates its branches.

    Attributes:
        space: The search space.
        embedding: The ordered genes as a float vector, or None if there are none.
        component_count: The number of components.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.embedding = Embedding(space) if count_embedded_genes(space) else None
        self.component_count = bool(space.layout.activity) + sum(
            block.size if isinstance(block, OrderedBlock | CategoricalBlock) else 1
            for block in space.blocks
        )

    def embed(self, genes: Genes) -> Float[Array, "rows dim"]:
        """Returns the ordered genes in units of their ranges."""
        if self.embedding is None:
            return jnp.zeros((count_rows(genes), 0))
        return self.embedding.embed(genes) / self.embedding.width

    def compute_unordered_distances(
        self, a: Genes, b: Genes
    ) -> Float[Array, "unordered a_rows b_rows"]:
        """Returns the components that follow those of the ordered genes."""
        components = [jnp.zeros((0, count_rows(a), count_rows(b)))]
        for block, x, y in zip(self.space.blocks, a, b, strict=True):
            if isinstance(block, CategoricalBlock):
                components.append((x.T[:, :, None] != y.T[:, None]) * _MISMATCH_DISTANCE)
            elif not isinstance(block, OrderedBlock):
                distances = block.compute_distances(x, y) / block.size
                components.append(jnp.minimum(distances, _MAX_DISTANCE)[None])
        if activity := self.space.layout.activity:
            a_masks, b_masks = map(activity.mark_active_slots, (a, b))
            components.append((a_masks[:, None] != b_masks).sum(axis=2)[None] * _ACTIVITY_DISTANCE)
        return jnp.concatenate(components, dtype=float)


@pytree
class Pairs:
    """All pairs of two sets of points, whose distances are summed by matrix products.

    Attributes:
        a: The coordinates of the first set. The rounding error is least near their origin.
        b: Those of the second set.
        unordered_distances: The other components.
    """

    a: Float[Array, "a_rows dim"]
    b: Float[Array, "b_rows dim"]
    unordered_distances: Float[Array, "unordered a_rows b_rows"]

    def sum_distances(
        self, weights: Float[Array, "kernels components"]
    ) -> Float[Array, "kernels a_rows b_rows"]:
        """Returns weighted sums of the components, and 0 for those within rounding error of it."""
        ordered_weights, unordered_weights = jnp.split(weights, [self.a.shape[1]], axis=1)
        squares = (ordered_weights @ self.a.T**2)[:, :, None] + (ordered_weights @ self.b.T**2)[
            :, None
        ]
        total = squares - 2 * (ordered_weights[:, None] * self.a) @ self.b.T
        total = jnp.where(total > 2 * jnp.finfo(total.dtype).eps * squares, total, 0)
        if not len(self.unordered_distances):
            return total
        return total + jnp.einsum("kc,cab->kab", unordered_weights, self.unordered_distances)

    def compute_total_distances(self) -> Float[Array, "a_rows b_rows"]:
        return self.sum_distances(jnp.ones((1, self.a.shape[1] + len(self.unordered_distances))))[0]


@pytree
class Hyperparameters:
    """Output `i` has kernel `i`, and any outputs beyond the last kernel share that one.

    Attributes:
        log_weights: The logarithm of each distance component's inverse squared length scale.
        log_noise: That of the noise variance, relative to the signal variance.
        log_warp: That of the factor inside each output's inverse hyperbolic sine.
    """

    log_weights: Float[Array, "kernels components"]
    log_noise: Float[Array, " kernels"]
    log_warp: Float[Array, " outputs"]

    @staticmethod
    def create(component_count: int, output_count: int, max_kernel_count: int) -> "Hyperparameters":
        """Returns the mode of the prior."""
        kernel_count = min(output_count, max_kernel_count)
        log_weight = jnp.log(_PRIOR_WEIGHT_SUM / component_count)
        return Hyperparameters(
            jnp.full((kernel_count, component_count), log_weight, float),
            jnp.full(kernel_count, _PRIOR_LOG_NOISE, float),
            jnp.full(output_count, _PRIOR_LOG_WARP, float),
        )

    @property
    def kernel_indices(self) -> np.ndarray:
        """The index of each output's kernel."""
        return np.minimum(np.arange(len(self.log_warp)), len(self.log_noise) - 1)

    def compute_prior_gradient(self) -> "Hyperparameters":
        mean = self.log_weights.mean(axis=1, keepdims=True)
        count = self.log_weights.shape[1]
        mean_gradient = (jnp.log(_PRIOR_WEIGHT_SUM / count) - mean) / _WEIGHT_MEAN_VARIANCE
        return Hyperparameters(
            (mean - self.log_weights) / _WEIGHT_DEVIATION_VARIANCE + mean_gradient / count,
            (_PRIOR_LOG_NOISE - self.log_noise) / _NOISE_VARIANCE,
            (_PRIOR_LOG_WARP - self.log_warp) / _WARP_VARIANCE,
        )

    def clip(self) -> "Hyperparameters":
        return Hyperparameters(
            jnp.clip(self.log_weights, -14, 14),
            jnp.clip(self.log_noise, -25, 2),
            jnp.clip(self.log_warp, -9, 5),
        )


@pytree
class GaussianProcess:
    """A fitted model. Its predictions are of the warped outputs, which have the same order.

    Attributes:
        genes: The training examples.
        centre: The coordinates of the example with the lowest first output.
        coordinates: Those of each example, relative to `centre`.
        hyperparameters: Those with which it was fitted.
        origin: The value of each output that is warped to 0.
        scale: The distance from `origin` that is warped to 1.
        is_known: The examples that each kernel uses.
        inverse_factor: The inverse of the Cholesky factor of each kernel's matrix.
        weights: The coefficient of each example. It is 0 unless the output has that kernel.
        prior_mean: The constant mean of each output.
        prior_variance: The signal variance of each output.
    """

    genes: Genes
    centre: Float[Array, " dim"]
    coordinates: Float[Array, "examples dim"]
    hyperparameters: Hyperparameters
    origin: Float[Array, " outputs"]
    scale: Float[Array, " outputs"]
    is_known: Bool[Array, "kernels examples"]
    inverse_factor: Float[Array, "kernels examples examples"]
    weights: Float[Array, "kernels examples outputs"]
    prior_mean: Float[Array, " outputs"]
    prior_variance: Float[Array, " outputs"]

    def pair_with_examples(
        self, metric: GeneMetric, genes: Genes, coordinates: Float[Array, "rows dim"]
    ) -> Pairs:
        """`coordinates` is `metric.embed(genes)`, passed separately to be differentiated."""
        unordered_distances = metric.compute_unordered_distances(genes, self.genes)
        return Pairs(coordinates - self.centre, self.coordinates, unordered_distances)

    def predict(
        self, pairs: Pairs
    ) -> tuple[Float[Array, "rows outputs"], Float[Array, "rows outputs"]]:
        """Returns the mean and the standard deviation, given the result of `pair_with_examples`."""
        covariance, _ = _compute_matern(self.hyperparameters.log_weights, pairs)
        covariance = jnp.where(self.is_known[:, None], covariance, 0)
        mean = self.prior_mean + jnp.einsum("kre,keo->kro", covariance, self.weights).sum(axis=0)
        explained = jnp.sum(jnp.einsum("kre,kfe->krf", covariance, self.inverse_factor) ** 2, 2)
        fraction = jnp.maximum(1 - explained, 4 * jnp.finfo(mean.dtype).eps)
        return mean, jnp.sqrt(fraction[self.hyperparameters.kernel_indices].T * self.prior_variance)

    def warp_values(self, values: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        """Maps finite values of the first outputs to the scale of the predictions."""
        count = values.shape[1]
        factor = jnp.exp(self.hyperparameters.log_warp[:count])
        offsets = _compute_offsets(values, self.origin[:count], self.scale[:count])
        return _compute_asinh(factor * offsets) / _compute_asinh(factor)

    def compute_slopes(self, warped: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        """Returns the derivative of the inverse of `warp_values`, in units of `scale`."""
        factor = jnp.exp(self.hyperparameters.log_warp[: warped.shape[1]])
        unit = _compute_asinh(factor)
        return jnp.cosh(jnp.clip(warped * unit, -20, 20)) * unit / factor


def fit_process(
    metric: GeneMetric,
    hyperparameters: Hyperparameters,
    genes: Genes,
    values: Float[Array, "examples outputs"],
    objective_count: int,
) -> tuple[GaussianProcess, Hyperparameters]:
    """Fits a model, in a time that is cubic in the number of examples.

    Args:
        metric: The distance components of the space.
        hyperparameters: The starting point of their optimisation.
        genes: The examples.
        values: Their outputs, on any scale. A kernel ignores an example if any of its outputs is
            not finite there.
        objective_count: The first outputs are objectives, which are warped about their minimum.
            The others are constraints, which are warped about 0 and so keep their sign.

    Returns:
        The model, and the hyperparameters from which the next fit should start.
    """
    (example_count, output_count), kernel_indices = values.shape, hyperparameters.kernel_indices
    has_output = kernel_indices == np.arange(kernel_indices[-1] + 1)[:, None]
    is_known = (jnp.isfinite(values) | ~has_output[:, None]).all(axis=2)
    is_used = is_known[kernel_indices].T
    minimum = values.min(axis=0, where=is_used, initial=jnp.inf)
    origin = jnp.where(
        (np.arange(output_count) < objective_count) & (minimum < jnp.inf), minimum, 0
    )
    values = jnp.where(is_used, values, origin)
    # The geometric mean of the offsets, which an outlier changes little.
    magnitudes = jnp.abs(values / 2 - origin / 2)
    log_sum = jnp.log(jnp.where(magnitudes > 0, 2 * magnitudes, 1)).sum(axis=0)
    scale = jnp.exp(log_sum / jnp.maximum((magnitudes > 0).sum(axis=0), 1))
    offsets = _compute_offsets(values, origin, scale)
    coordinates = metric.embed(genes)
    centre = coordinates[jnp.argmin(jnp.where(is_used[:, 0], values[:, 0], jnp.inf))]
    coordinates = jnp.clip(coordinates - centre, -_MAX_DISTANCE, _MAX_DISTANCE)
    pairs = Pairs(coordinates, coordinates, metric.compute_unordered_distances(genes, genes))

    def take_step(index: Array, carry: tuple) -> tuple:
        """Applies Rprop, which uses only the signs of the gradient."""
        process, current, steps = carry

        def adapt_step(step: Array, slope: Array) -> Array:
            size = jnp.abs(step) * jnp.where(step * slope < 0, 0.5, 1.2)
            size = jnp.where(index == 0, _INITIAL_FIT_STEP, size)
            return jnp.where(slope > 0, size, -size)

        process, gradient = _condition_process(
            replace(process, hyperparameters=current), pairs, offsets, has_output
        )
        steps = jax.tree.map(adapt_step, steps, gradient)
        # A matrix may be indefinite, through rounding or a distance that is not Euclidean.
        has_failed = jnp.isnan(gradient.log_noise)
        log_noise = jnp.maximum(current.log_noise, -12) + 3
        updated = jax.tree.map(jnp.add, current, steps)
        updated = replace(updated, log_noise=jnp.where(has_failed, log_noise, updated.log_noise))
        return process, updated.clip(), steps

    weights = jnp.zeros((*is_known.shape, output_count))
    factor = jnp.zeros((*is_known.shape, example_count))
    unfitted = GaussianProcess(
        genes,
        centre,
        coordinates,
        hyperparameters,
        origin,
        scale,
        is_known,
        factor,
        weights,
        origin,
        scale,
    )
    carry = unfitted, hyperparameters, hyperparameters
    return jax.lax.fori_loop(0, _FIT_STEP_COUNT, take_step, carry)[:2]


def _condition_process(
    process: GaussianProcess,
    pairs: Pairs,
    offsets: Float[Array, "examples outputs"],
    has_output: Bool[np.ndarray, "kernels outputs"],
) -> tuple[GaussianProcess, Hyperparameters]:
    """Conditions on the examples. Also returns the gradient of the hyperparameters' log posterior.

    The prior mean and variance take their maximum-likelihood values. A kernel whose matrix is
    indefinite treats the examples as independent, and has a NaN gradient of `log_noise`.
    """
    current, is_known = process.hyperparameters, process.is_known
    eye = jnp.eye(len(offsets))
    is_pair_known = is_known[:, None] & is_known[:, :, None]
    covariance, derivative = _compute_matern(current.log_weights, pairs)
    noise = jnp.exp(current.log_noise)
    jitter = len(offsets) / 2 * jnp.finfo(noise.dtype).eps + 1e-11
    matrix = (
        jnp.where(is_pair_known & (eye == 0), covariance, eye)
        + (noise + jitter)[:, None, None] * eye
    )
    # The transpose already has LAPACK's memory layout.
    factor = jax.lax.linalg.cholesky(matrix.mT, symmetrize_input=False)
    has_failed = ~jnp.isfinite(factor[:, -1, -1])
    factor = jnp.where(has_failed[:, None, None], eye, factor)
    inverse_factor = solve_triangular(factor, jnp.broadcast_to(eye, factor.shape), lower=True)

    warp_factor = jnp.exp(current.log_warp)
    unit = _compute_asinh(warp_factor)
    arguments = warp_factor * offsets
    whitened = inverse_factor @ (_compute_asinh(arguments) / unit)
    whitened_ones = inverse_factor @ is_known.astype(float)[:, :, None]
    means = jnp.sum(whitened * whitened_ones, 1) / (jnp.sum(whitened_ones**2, 1) + 1e-9)
    is_used = is_known[current.kernel_indices].T
    # The likelihood of a constant output, such as padding, would grow without bound.
    is_varying = (is_used & (offsets > offsets.min(0, where=is_used, initial=jnp.inf))).any(axis=0)
    is_fitted = has_output & is_varying
    residuals = jnp.where(is_fitted[:, None], whitened - means[:, None] * whitened_ones, 0)
    variance = jnp.sum(residuals**2, (0, 1)) / jnp.maximum(is_used.sum(axis=0), 1) + 1e-12
    weights = inverse_factor.mT @ residuals

    # The derivative of the log likelihood with respect to each entry of the matrix.
    precision = inverse_factor.mT @ inverse_factor
    sensitivity = weights / variance @ weights.mT - is_fitted.sum(1)[:, None, None] * precision
    sensitivity = jnp.where(is_pair_known, sensitivity / 2, 0)
    slopes, points = sensitivity * derivative * (1 - eye), pairs.a
    ordered_gradient = 2 * (slopes.sum(axis=2) @ points**2 - jnp.sum(slopes @ points * points, 1))
    unordered_gradient = jnp.einsum("kij,cij->kc", slopes, pairs.unordered_distances)
    weight_gradient = jnp.concatenate([ordered_gradient, unordered_gradient], axis=1)
    # The warp's Jacobian is unbounded at an offset of 0, so those count as the smallest other one.
    smallest = jnp.min(arguments**2, axis=0, where=offsets != 0, initial=jnp.inf)
    jacobian_terms = is_used / (1 + jnp.maximum(arguments**2, smallest))
    fit_terms = weights.sum(axis=0) * arguments / jnp.sqrt(1 + arguments**2) / (unit * variance)
    gradient = Hyperparameters(
        log_weights=weight_gradient * jnp.exp(current.log_weights),
        log_noise=jnp.where(has_failed, jnp.nan, jnp.sum(sensitivity * eye, (1, 2)) * noise),
        log_warp=jnp.sum(jacobian_terms - fit_terms, axis=0),
    )
    conditioned = replace(
        process,
        inverse_factor=inverse_factor,
        weights=weights,
        prior_mean=jnp.where(has_output, means, 0).sum(axis=0),
        prior_variance=variance,
    )
    return conditioned, jax.tree.map(jnp.add, gradient, current.compute_prior_gradient())


def _compute_matern(
    log_weights: Float[Array, "kernels components"],
    pairs: Pairs,
) -> tuple[Float[Array, "kernels rows examples"], Float[Array, "kernels rows examples"]]:
    """Returns each kernel's values, and their derivatives in the weighted squared distance."""
    squared = pairs.sum_distances(jnp.exp(log_weights))
    r = jnp.sqrt(jnp.clip(squared, 1e-20, 900))  # so that neither it nor its gradient is NaN
    decay = jnp.exp(-r)
    return (1 + r + r * r / 3) * decay, -(1 + r) * decay / 6


def _compute_offsets(values: Array, origin: Array, scale: Array) -> Array:
    return jnp.clip((values - origin) / scale, -1e12, 1e12)


def _compute_asinh(x: Array) -> Array:
    """Compiles to less code than `jnp.arcsinh`, and is as accurate where `x * x` is finite."""
    return jnp.sign(x) * jnp.log1p(jnp.abs(x) + x * x / (1 + jnp.sqrt(1 + x * x)))
