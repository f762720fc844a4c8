"""The surrogate model of the CMA-ES phase: kernel regression on the training buffer.

It ranks the offspring, proposes its own optimum, and corrects the covariance towards the inverse
of its Hessian.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.algorithms.lem.cma import Gaussian, compose_symmetric
from lemjax.algorithms.lem.config import LEMConfig
from lemjax.algorithms.lem.training_buffer import TrainingBuffer
from lemjax.learners import kernel_regression
from lemjax.operators.fitness import Fitness
from lemjax.spaces.layout import Genes
from lemjax.utils.tree import count_rows, pytree, tree_broadcast, tree_index, tree_take

# Thresholds on the model's rank correlation.
MIN_USEFUL_CORRELATION = 0.5
HIGH_CORRELATION = 0.8

_NEWTON_DAMPINGS = (0.03, 0.1, 0.3, 1)  # each limits the step to its inverse, in deviations
_MAX_CORRECTION_POWER = 0.2  # of the inverse Hessian that a perfect model applies per fit
_REFIT_FRACTION = 0.025
_KERNEL_SELECTION_PERIOD = 4  # in fits; without noise, the others reuse the last selected kernel


@pytree
class Surrogate:
    """A fitted model, with what is needed to apply it to new genes.

    Attributes:
        model: The kernel model, in whitened coordinates.
        unordered_genes: The unordered genes of its training points.
        whitening: The search distribution at the time of the fit, which defines those coordinates.
        optimum: The model's estimate of the minimizer, in the embedding's coordinates.
        new_point_count: The number of points evaluated since the fit.
        fit_index: The number of earlier fits in this CMA-ES run, or -1 before the first fit.
    """

    model: kernel_regression.KernelModel
    unordered_genes: Genes
    whitening: Gaussian
    optimum: Float[Array, " dim"]
    new_point_count: Int[Array, ""]
    fit_index: Int[Array, ""]

    @staticmethod
    def create(config: LEMConfig, gaussian: Gaussian, template: Genes) -> "Surrogate":
        """Returns an unfitted surrogate. `template` only supplies the shapes of the genes."""
        embedding, size, zero = config.embedding, config.training_size, jnp.int32(0)
        points, float_zero = jnp.zeros((size, embedding.size)), jnp.zeros(())
        unordered = tree_broadcast(tree_index(embedding.get_unordered_genes(template), 0), size)
        model = kernel_regression.KernelModel(points, points[:, 0], float_zero, float_zero, zero)
        return Surrogate(model, unordered, gaussian, gaussian.mean, zero, zero - 1)

    @property
    def correlation(self) -> Float[Array, ""]:
        """Spearman's correlation of the newest losses with their out-of-sample predictions."""
        return self.model.rank_correlation

    def needs_refit(self, config: LEMConfig, buffer: TrainingBuffer) -> Bool[Array, ""]:
        """True before the first fit, and once `_REFIT_FRACTION` of `buffer` is new."""
        # Fitting is O(n³) in the buffer size, and one point changes little, so points are batched.
        point_count = jnp.minimum(buffer.point_count, config.training_size)
        is_stale = self.new_point_count >= _REFIT_FRACTION * point_count
        return is_stale | (self.fit_index < 0)

    def predict_order(
        self, config: LEMConfig, genes: Genes, count: Int[Array, ""]
    ) -> Int[Array, " rows"]:
        """Returns the indices of the first `count` rows by predicted loss, and then the others."""
        embedding, chunk_size = config.embedding, config.prediction_chunk_size

        def predict_chunk(index: Int[Array, ""], losses: Float[Array, " rows"]) -> Array:
            start = index * chunk_size
            chunk = jax.tree.map(
                lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, chunk_size), genes
            )
            distances = embedding.compute_unordered_distances(chunk, self.unordered_genes)
            points = self.whitening.whiten(embedding.embed(chunk))
            predicted = self.model.predict(points, distances)
            return jax.lax.dynamic_update_slice_in_dim(losses, predicted, start, 0)

        chunk_count = -(-count // chunk_size)
        losses = jax.lax.fori_loop(0, chunk_count, predict_chunk, jnp.zeros(count_rows(genes)))
        return Fitness(jnp.nan_to_num(losses)).argsort(count)

    def refit(
        self, config: LEMConfig, buffer: TrainingBuffer, gaussian: Gaussian, parent: Genes
    ) -> tuple["Surrogate", Float[Array, "dim dim"]]:
        """Fits the model to `buffer`, in the whitened coordinates of `gaussian`.

        The optimum and the Hessian hold the unordered genes at the single row of `parent`.

        Returns:
            The new surrogate, and the `correction` for `Gaussian.update`.
        """
        embedding, fit_index = config.embedding, self.fit_index + 1
        # The examples hold placeholders on inactive axes, so the model is centered on those.
        mean, is_active = gaussian.mean, jnp.ravel(embedding.mark_active(parent))
        gaussian = replace(gaussian, mean=jnp.where(is_active, mean, embedding.embed(parent)[0]))
        genes, fitness, is_valid = buffer.get_latest(config.training_size)
        model = kernel_regression.fit_model(
            gaussian.whiten(embedding.embed(genes)),
            embedding.compute_unordered_distances(genes, genes),
            buffer.penalize_violations(fitness),
            is_valid,
            config.is_noisy,
            self.model.kernel_index,
            config.is_noisy or fit_index % _KERNEL_SELECTION_PERIOD == 0,
        )
        has_enough_points = buffer.point_count > embedding.size + 4
        correlation = jnp.where(has_enough_points, model.rank_correlation, 0)
        model = replace(model, rank_correlation=correlation)

        parent_distances = jnp.ravel(embedding.compute_unordered_distances(parent, genes))
        gradient, hessian = model.compute_derivatives(parent_distances)
        eigenvalues, eigenvectors = jnp.linalg.eigh(jnp.nan_to_num(hessian))
        eigenvalues = jnp.abs(eigenvalues)

        # The optimum is the best of several damped Newton steps from the mean.
        gradient_rms = jnp.linalg.norm(gradient) / np.sqrt(embedding.size)
        dampings = gradient_rms * jnp.array(_NEWTON_DAMPINGS, float)[:, None]
        steps = -gradient @ eigenvectors / (eigenvalues + dampings) @ eigenvectors.T
        candidates = embedding.clip(gaussian.unwhiten(steps))
        predicted = model.predict(gaussian.whiten(candidates), parent_distances)
        optimum = tree_take(candidates, jnp.argmin(predicted))
        optimum = jnp.where(jnp.isfinite(optimum) & is_active, optimum, mean)

        unordered_genes = embedding.get_unordered_genes(genes)
        fitted = Surrogate(model, unordered_genes, gaussian, optimum, jnp.int32(0), fit_index)
        return fitted, _compute_correction(eigenvalues, eigenvectors, correlation)


def _compute_correction(
    eigenvalues: Float[Array, " dim"],
    eigenvectors: Float[Array, "dim dim"],
    correlation: Float[Array, ""],
) -> Float[Array, "dim dim"]:
    """Returns `Hessian ** (-power / 2)` with determinant 1. `power` grows with `correlation`."""
    log_eigenvalues = jnp.log(eigenvalues + 0.01 * eigenvalues.mean())
    excess = jnp.maximum(correlation - MIN_USEFUL_CORRELATION, 0)
    power = _MAX_CORRECTION_POWER * excess / (1 - MIN_USEFUL_CORRELATION)
    centered = jnp.nan_to_num(log_eigenvalues - log_eigenvalues.mean())
    return compose_symmetric(jnp.exp(-power / 2 * centered), eigenvectors)
