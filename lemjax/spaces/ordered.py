"""The geometry of genes with ordered values: displacements and Euclidean distance."""

from abc import abstractmethod
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from lemjax.spaces.base import Block, DistanceEstimate, DistanceMatrix, clip_genes
from lemjax.spaces.pairwise import sum_over_genes
from lemjax.utils.tree import pytree

OrderedGenes = Real[Array, "*rows genes"]
"""The genes of an `OrderedBlock`: floats for real variables, and integers otherwise."""

Displacement = Float[Array, "*rows genes"]
"""A difference of coordinates, which is a log ratio on a log scale."""


@pytree
class OrderedBlock(Block):
    """The genes of real, integer or ordinal variables.

    Attributes:
        low: The inclusive lower bounds, which may be infinite for real genes.
        high: The inclusive upper bounds, likewise.
        extent: The displacement that counts as distance 1. It is zero for a fixed variable.
    """

    low: Real[Array, " genes"]
    high: Real[Array, " genes"]
    extent: Float[Array, " genes"]

    # Up to this many genes, direct differences cost less than a matrix product and its error check.
    max_direct_distance_genes: ClassVar[int] = 4

    @property
    def size(self) -> int:
        return self.low.shape[-1]

    def to_coordinates(self, genes: OrderedGenes) -> OrderedGenes:
        """Maps genes to the scale on which displacements and distances are measured."""
        return genes

    @abstractmethod
    def subtract_coordinates(self, a: OrderedGenes, b: OrderedGenes) -> Displacement:
        """Returns `a - b` as floats, with a single rounding."""

    @abstractmethod
    def apply_displacement(self, genes: OrderedGenes, displacement: Displacement) -> OrderedGenes:
        """Adds `displacement` to the coordinates of `genes`, and clips to the bounds."""

    def compute_displacement(self, a: OrderedGenes, b: OrderedGenes) -> Displacement:
        """Returns the displacement from `b` to `a`."""
        return self.subtract_coordinates(self.to_coordinates(a), self.to_coordinates(b))

    def compute_spacing(self, values: OrderedGenes) -> Displacement:
        """Returns the displacement between consecutive values near `values`; 0 for real genes."""
        return jnp.zeros_like(self.extent)

    def compute_inverse_extent(self) -> Float[Array, " genes"]:
        """Returns the factor from a displacement to a fraction of the range; 1 for a fixed gene."""
        return 1 / jnp.where(self.extent > 0, self.extent, 1)

    def reset_uniformly(
        self, genes: OrderedGenes, uniform: Float[Array, "*rows #genes"]
    ) -> OrderedGenes:
        """Returns replacements for `genes` that span each range as `uniform` spans (0, 1)."""
        return self.apply_displacement(self.low, uniform * self.extent)

    def project(self, genes: OrderedGenes, fallback: OrderedGenes) -> OrderedGenes:
        return clip_genes(genes, fallback, self.low, self.high)

    def compute_distances(self, a: OrderedGenes, b: OrderedGenes) -> DistanceMatrix:
        def square_difference(x: Array, y: Array, scale: Array) -> Array:
            return (self.subtract_coordinates(x, y) * scale) ** 2

        a, b = self.to_coordinates(a), self.to_coordinates(b)
        return sum_over_genes(square_difference, a, b, self.compute_inverse_extent())

    def estimate_distances(self, a: OrderedGenes, b: OrderedGenes) -> DistanceEstimate:
        """Expands |a - b|² as |a|² + |b|² - 2 a·b. The error scale is |b|²."""
        if self.size <= self.max_direct_distance_genes:
            return super().estimate_distances(a, b)
        a, b, scale = self.to_coordinates(a), self.to_coordinates(b), self.compute_inverse_extent()
        # Centring on `a[0]` avoids catastrophic cancellation once the population has converged.
        a, b = (self.subtract_coordinates(rows, a[0]) * scale for rows in (a, b))
        b_squared_norms = jnp.sum(b * b, axis=1)
        # Below the highest precision, a GPU rounds the inputs to TF32.
        products = jnp.matmul(a, b.T, precision="highest")
        distances = jnp.sum(a * a, axis=1)[:, None] + b_squared_norms - 2 * products
        return jnp.maximum(distances, 0), b_squared_norms
