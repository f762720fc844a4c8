"""A space's ordered genes as real vectors, for methods that need a Euclidean geometry."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lemjax.spaces.integer import IntegerBlock, LogIntegerBlock
from lemjax.spaces.layout import Genes
from lemjax.spaces.ordered import OrderedBlock, OrderedGenes
from lemjax.spaces.real import LogBlock, RealBlock, UnboundedBlock
from lemjax.spaces.space import Space

_Vectors = Float[Array, "*rows size"]


def count_embedded_genes(space: Space) -> int:
    return sum(block.size for block in space.blocks if isinstance(block, OrderedBlock))


def is_all_real(space: Space) -> bool:
    return all(isinstance(block, RealBlock) for block in space.blocks)


class Embedding:
    """Maps the real, integer and ordinal genes of a space to and from real vectors.

    Each axis is divided by a power of two near its range, so that scaling adds no rounding error.
    The other genes are called unordered. Array attributes have one entry per axis, in scaled units.

    Attributes:
        space: The search space.
        size: The number of axes.
        is_all_real: Whether every gene of the space is real.
        is_bounded: Whether the space has neither an infinite bound nor a variable from `around`.
        has_finite_range: Whether both bounds of an axis are finite.
        is_free: False for a fixed variable, whose coordinate is always zero.
        resolution: The least distance between two integers; zero for real and fixed variables.
        width: The length of the range, or four times the scale if that is infinite; 1 if fixed.
        low: The lower bounds, which may be infinite.
        high: The upper bounds, which may be infinite whether or not `low` is.
        centre: The midpoint of a finite range. Otherwise it is the initial value, which may lie on
            the one finite bound.
    """

    def __init__(self, space: Space) -> None:
        self.space, self.size = space, count_embedded_genes(space)
        blocks = dict(enumerate(space.blocks))
        self._ordered_blocks = {i: b for i, b in blocks.items() if isinstance(b, OrderedBlock)}
        self._unordered_blocks = {i: b for i, b in blocks.items() if i not in self._ordered_blocks}
        self.is_all_real = is_all_real(space)
        self.is_bounded = not any(isinstance(block, UnboundedBlock) for block in space.blocks)
        extent = self._concatenate_blocks(lambda _, block: block.extent)
        self.is_free = extent > 0
        self._scale = jnp.ldexp(jnp.ones_like(extent), jnp.frexp(extent)[1])
        self.resolution = self._compute_spacing(lambda block: block.high)
        low_spacing = self._compute_spacing(lambda block: block.low)
        mean_spacing = (low_spacing + self.resolution) / 2
        self.width = jnp.where(self.is_free, extent / self._scale + mean_spacing, 1)
        # The margin gives an integer's two end values as wide an interval as its other values.
        self.low = self._embed_blocks(lambda _, block: block.low) - 0.499 * low_spacing
        self.high = self._embed_blocks(lambda _, block: block.high) + 0.499 * self.resolution
        declared_centre = self._embed_blocks(lambda _, block: getattr(block, "centre", block.low))
        self.has_finite_range = jnp.isfinite(self.low) & jnp.isfinite(self.high)
        self.centre = jnp.where(
            self.has_finite_range, self.low / 2 + self.high / 2, declared_centre
        )

    def clip(self, vectors: _Vectors) -> _Vectors:
        return jnp.clip(vectors, self.low, self.high)

    def compute_local_resolution(self, vector: Float[Array, " size"]) -> Float[Array, " size"]:
        """Returns the distance between consecutive integers at `vector`, on any scale."""
        if not any(isinstance(block, LogIntegerBlock) for block in self.space.blocks):
            return self.resolution
        is_log = self._concatenate_blocks(
            lambda _, block: jnp.full(block.size, isinstance(block, LogIntegerBlock))
        )
        log_ratio = jnp.where(is_log, (self.high - self.clip(vector)) * self._scale, 0)
        return jnp.minimum(self.resolution * jnp.exp(log_ratio), self.width)

    def mark_active(self, genes: Genes) -> Bool[Array, "*rows size"] | bool:
        """Returns False for the axes of the branches that `genes` does not select."""
        if self.space.placeholders is None:
            return True
        masks = self.space.mark_active(genes)
        return self._concatenate_blocks(lambda i, _: masks[i])

    def embed(self, genes: Genes) -> _Vectors:
        """Returns the vector of one individual, or of each row of a population."""
        genes = self.space.reset_inactive(genes)
        return self._embed_blocks(lambda i, _: genes[i])

    def write_genes(self, vectors: _Vectors, template: Genes) -> Genes:
        """Returns `template` with its ordered genes set to the valid ones nearest to `vectors`."""
        genes = list(template)
        ends = np.cumsum([block.size for block in self._ordered_blocks.values()])
        if any(isinstance(block, LogBlock | LogIntegerBlock) for block in self.space.blocks):
            # exp(log(bound)) may round to the inside of the bound, so these move beyond it.
            is_high, is_low = vectors >= self.high, vectors <= self.low
            vectors = vectors + jnp.where(is_high, self.width, jnp.where(is_low, -self.width, 0))
        displacements = jnp.split(vectors * self._scale, ends[:-1], axis=-1)
        for (i, block), part in zip(self._ordered_blocks.items(), displacements, strict=True):
            genes[i] = block.apply_displacement(_get_origin(block), part)
        return self.space.reset_inactive(tuple(genes))

    def compare_rows(self, a: Genes, b: Genes) -> Bool[Array, " rows"]:
        """Returns, for each row, whether `a` and `b` differ in any ordered gene."""
        return self._concatenate_blocks(lambda i, _: a[i] != b[i]).any(axis=1)

    def get_unordered_genes(self, genes: Genes) -> Genes:
        """Returns `genes` with None for each ordered block."""
        return tuple(part if i in self._unordered_blocks else None for i, part in enumerate(genes))

    def compute_unordered_distances(self, a: Genes, b: Genes) -> Any:
        """Returns the mean squared distance per unordered gene, with shape `(a_rows, b_rows)`.

        The result is the Python scalar 0.0 if the space has no unordered genes.
        """
        blocks = self._unordered_blocks.items()
        total = sum(block.compute_distances(a[i], b[i]) for i, block in blocks)
        return total / max(self.space.size - self.size, 1)

    def _compute_spacing(
        self, get_genes: Callable[[OrderedBlock], OrderedGenes]
    ) -> Float[Array, " size"]:
        spacing = self._concatenate_blocks(lambda _, block: block.compute_spacing(get_genes(block)))
        return spacing * self.is_free / self._scale

    def _embed_blocks(self, get_genes: Callable[[int, OrderedBlock], OrderedGenes]) -> _Vectors:
        displacements = self._concatenate_blocks(
            lambda i, block: block.compute_displacement(get_genes(i, block), _get_origin(block))
        )
        return jnp.where(self.is_free, displacements / self._scale, 0)

    def _concatenate_blocks(self, function: Callable[[int, OrderedBlock], Array]) -> Array:
        """Concatenates `function(block_index, block)` over the ordered blocks."""
        parts = [function(i, block) for i, block in self._ordered_blocks.items()]
        return jnp.concatenate(parts, axis=-1)


def _get_origin(block: OrderedBlock) -> OrderedGenes:
    """Returns the genes that map to zero: `low` for integers, 1 on a log scale, and otherwise 0."""
    if isinstance(block, IntegerBlock):
        return block.low
    return jnp.full_like(block.low, isinstance(block, LogBlock))
