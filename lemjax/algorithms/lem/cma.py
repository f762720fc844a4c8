"""The search distribution of active CMA-ES, with a full or a diagonal covariance.

Hansen, "The CMA Evolution Strategy: A Tutorial", arXiv:1604.00772, whose symbols the local
variables use. The diagonal form is the separable CMA-ES of Ros and Hansen (2008).

The covariance is never formed. Its factor is updated multiplicatively, which needs half the
precision.

An update computes μ_eff and the standard deviations twice. Sharing them changes the rounding of the
compiled program, and with it seeded results.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lemjax.local_search.hessian import DenseHessian, LimitedMemoryHessian
from lemjax.spaces.embedding import Embedding
from lemjax.utils.arithmetic import refine_inverse
from lemjax.utils.tree import pytree, tree_where

type _Factor = Float[Array, "dim dim"] | Float[Array, " dim"]


@pytree
class Gaussian:
    """The distribution of `mean + factor @ z`, for a standard normal `z`.

    Attributes:
        mean: The mean, within the bounds.
        factor: A square root of the covariance σ²C, or only its diagonal.
        inverse_factor: Stored because LAPACK wakes its thread pool for even the smallest solve.
        step_size_path: The evolution path p_σ.
        covariance_path: The evolution path p_c. Like p_σ, it is in whitened coordinates.
    """

    mean: Float[Array, " dim"]
    factor: _Factor
    inverse_factor: _Factor
    step_size_path: Float[Array, " dim"]
    covariance_path: Float[Array, " dim"]

    @staticmethod
    def create(mean: Float[Array, " dim"], factor: _Factor, inverse_factor: _Factor) -> "Gaussian":
        return Gaussian(mean, factor, inverse_factor, jnp.zeros_like(mean), jnp.zeros_like(mean))

    @staticmethod
    def from_hessian(
        mean: Float[Array, " dim"],
        hessian: DenseHessian | LimitedMemoryHessian,
        step: Float[Array, " dim"],
    ) -> "Gaussian":
        """Creates a distribution whose typical sample is as far from `mean` as `step` is long.

        A dense `hessian` defines the norm, and its inverse the shape of the covariance. With a
        limited-memory one, the distribution is isotropic.
        """
        if isinstance(hessian, LimitedMemoryHessian):
            deviations = jnp.full_like(step, jnp.sqrt(jnp.mean(step**2)))
            return Gaussian.create(mean, deviations, 1 / deviations)
        root, inverse_root = _compute_square_roots(hessian.matrix)
        scale = jnp.sqrt(jnp.mean((root @ step) ** 2))
        return Gaussian.create(mean, inverse_root * scale, root / scale)

    @property
    def is_dense(self) -> bool:
        return self.factor.ndim == 2

    @property
    def is_finite(self) -> Bool[Array, ""]:
        return jnp.isfinite(self.factor + self.inverse_factor).all()

    @property
    def standard_deviations(self) -> Float[Array, " dim"]:
        return jnp.linalg.norm(self.factor, axis=1) if self.is_dense else self.factor

    def unwhiten(self, normals: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
        """Maps standard normal vectors to samples of this distribution."""
        return self.mean + (normals @ self.factor.T if self.is_dense else normals * self.factor)

    def whiten(self, points: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
        """The inverse of `unwhiten`."""
        steps = points - self.mean
        return steps @ self.inverse_factor.T if self.is_dense else steps * self.inverse_factor

    def update(
        self,
        embedding: Embedding,
        points: Float[Array, "rows dim"],
        ranks: Int[Array, " rows"],
        count: Int[ArrayLike, ""],
        correction: Float[Array, "dim dim"] | None,
    ) -> "Gaussian":
        """Performs one CMA-ES iteration. An update that is not finite is discarded.

        Args:
            embedding: The bounds, and the resolution of integer axes.
            points: The samples, which may lie outside the bounds.
            ranks: The rank of each sample, with 0 for the best.
            count: The offspring count λ. Samples of rank `count` or more are ignored.
            correction: A symmetric matrix that multiplies the new whitened covariance on both
                sides. Only for a dense covariance.
        """
        n = embedding.size
        raw_weights = jnp.where(ranks < count, jnp.log((count + 1) / 2) - jnp.log(ranks + 1), 0)
        positive_weights, negative_weights = (
            weights / weights.sum()
            for weights in (jnp.maximum(raw_weights, 0), jnp.maximum(-raw_weights, 0))
        )
        mu_eff = _compute_mu_eff(positive_weights)
        steps = self._compute_steps(embedding, points, raw_weights > 0)
        mean_step = positive_weights @ steps

        def cumulate_path(
            path: Float[Array, " dim"], rate: Float[Array, ""], gate: Bool[Array, ""] | int = 1
        ) -> Float[Array, " dim"]:
            return (1 - rate) * path + gate * jnp.sqrt(rate * (2 - rate) * mu_eff) * mean_step

        # Cumulative step-size adaptation.
        c_sigma = (mu_eff + 2) / (n + mu_eff + 3)
        step_size_path = cumulate_path(self.step_size_path, c_sigma)
        expected_norm = np.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))
        norm_ratio = jnp.linalg.norm(step_size_path) / expected_norm
        d_sigma = 1 + 2 * jnp.maximum(jnp.sqrt((mu_eff - 1) / (n + 1)) - 1, 0) + c_sigma
        sigma_ratio = jnp.exp(jnp.minimum(c_sigma / d_sigma * (norm_ratio - 1), 1))

        c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
        h_sigma = norm_ratio < 1.4 + 2 / (n + 1)
        covariance_path = cumulate_path(self.covariance_path, c_c, h_sigma)
        factor, inverse_factor, covariance_path = self._adapt_covariance(
            steps, positive_weights, negative_weights, covariance_path, correction
        )
        updated = Gaussian(
            mean=embedding.clip(self.unwhiten(mean_step)),
            factor=sigma_ratio * factor,
            inverse_factor=inverse_factor / sigma_ratio,
            step_size_path=step_size_path,
            covariance_path=covariance_path,
        )._clip_deviations(embedding)
        return tree_where(updated.is_finite, updated, self)

    def _compute_steps(
        self,
        embedding: Embedding,
        points: Float[Array, "rows dim"],
        is_selected: Bool[Array, " rows"],
    ) -> Float[Array, "rows dim"]:
        """Returns whitened steps: as evaluated (clipped) if selected, and otherwise as sampled."""
        n = embedding.size
        is_clipped = embedding.is_free & is_selected[:, None]
        steps = self.whiten(jnp.where(is_clipped, embedding.clip(points), points))
        norms = jnp.maximum(jnp.linalg.norm(steps, axis=1), 1e-10)
        # An injected point must not have more influence than a sampled one.
        max_norm = np.sqrt(n) + 2 * n / (n + 2)
        target_norms = jnp.where(is_selected, jnp.minimum(norms, max_norm), np.sqrt(n))
        return steps * (target_norms / norms)[:, None]

    def _adapt_covariance(
        self,
        steps: Float[Array, "rows dim"],
        positive_weights: Float[Array, " rows"],
        negative_weights: Float[Array, " rows"],
        path: Float[Array, " dim"],
        correction: Float[Array, "dim dim"] | None,
    ) -> tuple[_Factor, _Factor, Float[Array, " dim"]]:
        """Applies the rank-one, rank-μ and active updates.

        Returns:
            The new factor, its inverse, and `path` in the new whitened coordinates.
        """
        n, mu_eff = len(path), _compute_mu_eff(positive_weights)
        rate_factor = 1 if self.is_dense else (n + 2) / 3  # a diagonal has fewer entries to learn
        c_1 = rate_factor * 2 / ((n + 1.3) ** 2 + mu_eff)
        c_mu = rate_factor * 2 * (mu_eff - 1.75 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff)
        c_mu = jnp.minimum(c_mu, 0.9 - c_1)
        c_negative = jnp.minimum(c_mu + c_1, rate_factor * (1 - c_1 - c_mu) / n)
        decay = 1 - c_1 - c_mu + c_negative
        weights = c_mu * positive_weights - c_negative * negative_weights
        if not self.is_dense:
            root = jnp.sqrt(jnp.maximum(decay + c_1 * path**2 + weights @ steps**2, 0.25))
            return self.factor * root, 1 / (self.factor * root), path / root

        covariance = decay * jnp.eye(n) + c_1 * jnp.outer(path, path) + steps.T * weights @ steps
        if correction is not None:
            covariance = correction @ covariance @ correction
        root, inverse_root = _compute_square_roots(covariance)
        factor, inverse = self.factor @ root, inverse_root @ self.inverse_factor
        return factor, refine_inverse(factor, inverse), inverse_root @ path

    def _clip_deviations(self, embedding: Embedding) -> "Gaussian":
        """Keeps each axis no wider than the box, and wide enough for an integer to change."""
        max_deviations = jnp.where(embedding.has_finite_range, embedding.width / 3, 1e15)
        min_deviations = embedding.compute_local_resolution(self.mean) / 4
        clipped = jnp.clip(self.standard_deviations, min_deviations, max_deviations)
        scale = clipped / self.standard_deviations
        return replace(
            self, factor=(self.factor.T * scale).T, inverse_factor=self.inverse_factor / scale
        )


def compose_symmetric(
    eigenvalues: Float[Array, " dim"], eigenvectors: Float[Array, "dim dim"]
) -> Float[Array, "dim dim"]:
    """Returns the symmetric matrix with this spectrum. The eigenvectors are columns."""
    # Written as a matrix product in LAPACK's layout, XLA would dispatch it to other threads.
    return (eigenvectors.T[:, :, None] * (eigenvalues * eigenvectors).T[:, None]).sum(axis=0)


def _compute_mu_eff(positive_weights: Float[Array, " rows"]) -> Float[Array, ""]:
    """Returns the variance effective selection mass."""
    return 1 / jnp.sum(positive_weights**2)


def _compute_square_roots(
    matrix: Float[Array, "dim dim"],
) -> tuple[Float[Array, "dim dim"], Float[Array, "dim dim"]]:
    """Returns the symmetric square root of a positive definite matrix, and that root's inverse."""
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix)
    roots = jnp.sqrt(jnp.maximum(eigenvalues, jnp.finfo(eigenvalues.dtype).eps * eigenvalues[-1]))
    return compose_symmetric(roots, eigenvectors), compose_symmetric(1 / roots, eigenvectors)
