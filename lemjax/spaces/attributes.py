"""A space's genes as a table of integer attributes, on which rule learners work.

Each entry is a code: an integer with the same order as the gene, whatever the variable's type. A
learner therefore only compares integers, and loses no precision for 64-bit integers or floats.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lemjax.spaces.base import Block
from lemjax.spaces.categorical import CategoricalBlock
from lemjax.spaces.custom import CustomBlock
from lemjax.spaces.integer import IntegerBlock
from lemjax.spaces.layout import Genes
from lemjax.spaces.ordered import OrderedBlock
from lemjax.spaces.real import RealBlock
from lemjax.spaces.space import Space
from lemjax.utils.tree import count_rows, tree_take
from lemjax.utils.xla import decode_ordinal, encode_ordinal


class AttributeGroup(NamedTuple):
    """Consecutive attributes: the genes of one block, or one block of a variable's features.

    Attributes:
        block: The block with their bounds.
        block_index: The index in `space.blocks` of that block, or of the features' variable.
        feature_index: The index in the variable's `feature_blocks`, or None for genes.
    """

    block: OrderedBlock | CategoricalBlock
    block_index: int
    feature_index: int | None


def list_attribute_groups(space: Space, features: bool) -> list[AttributeGroup]:
    """Returns the groups in column order: ordered attributes first, then categorical ones."""
    candidates: list[tuple[Block, int, int | None]]
    candidates = [(block, i, None) for i, block in enumerate(space.blocks)]
    for i, block in _find_blocks_with_features(space).items() if features else ():
        candidates += [(inner, i, j) for j, inner in enumerate(block.feature_blocks)]
    return [
        AttributeGroup(block, block_index, feature_index)
        for block_type in (OrderedBlock, CategoricalBlock)
        for block, block_index, feature_index in candidates
        if isinstance(block, block_type)
    ]


def has_features(space: Space) -> bool:
    return bool(_find_blocks_with_features(space))


def decode_attributes(block: Block, codes: Any, xp: ModuleType = jnp) -> Any:
    """Converts codes to genes of `block`. Both are arrays of the module `xp`."""
    return decode_ordinal(codes, xp) if isinstance(block, RealBlock) else codes


def _encode_attributes(block: Block, genes: Array) -> Int[Array, "..."]:
    return encode_ordinal(genes) if isinstance(block, RealBlock) else genes


class Attributes:
    """The attribute table of a space, with one column per real, integer or categorical gene.

    Permutations have no attributes. With `features=True`, the table includes the features of custom
    variables, which are read-only.

    Methods with an `attribute` argument, an array of column indices, work elementwise with
    broadcasting. Their displacements are fractions of the attribute's range.

    Attributes:
        count: The number of attributes.
        ordered_count: The number of ordered attributes, which are the first columns.
    """

    def __init__(self, space: Space, features: bool = False) -> None:
        self._space = space
        self._groups = list_attribute_groups(space, features)
        self._blocks_with_features = _find_blocks_with_features(space) if features else {}
        blocks = [group.block for group in self._groups]
        self._ordered_blocks = [_to_ordered_block(block) for block in blocks]
        self._offsets = np.cumsum([0, *(block.size for block in blocks)]).tolist()
        self.count: int = self._offsets[-1]
        self.ordered_count = sum(block.size for block in blocks if isinstance(block, OrderedBlock))

    def encode(self, genes: Genes) -> Int[Array, "rows attributes"]:
        features = {i: b.compute_features(genes[i]) for i, b in self._blocks_with_features.items()}
        columns = (
            _encode_attributes(block, genes[i] if j is None else features[i][j])
            for block, i, j in self._groups
        )
        return jnp.concatenate([jnp.zeros((count_rows(genes), 0), int), *columns], axis=1)

    def write_genes(self, codes: Int[Array, "rows attributes"], template: Genes) -> Genes:
        """Returns `template` with its attributes set to `codes`. Requires `features=False`."""
        genes = list(template)
        for (block, i, feature_index), offset in zip(self._groups, self._offsets, strict=False):
            assert feature_index is None
            genes[i] = decode_attributes(block, codes[:, offset : offset + block.size])
        return self._space.reset_inactive(tuple(genes))

    def apply_displacement(
        self, attribute: Int[Array, "..."], codes: Int[Array, "..."], fraction: Float[Array, "..."]
    ) -> Int[Array, "..."]:
        """Moves `codes` by `fraction` of the range, then clips, and rounds discrete attributes."""

        def apply_to_block(block: OrderedBlock) -> Int[Array, "..."]:
            genes = decode_attributes(block, codes)
            moved = block.apply_displacement(genes, fraction * block.extent)
            return _encode_attributes(block, moved)

        return self._dispatch_by_block(attribute, apply_to_block)

    def compute_displacement(
        self, attribute: Int[Array, "..."], a: Int[Array, "..."], b: Int[Array, "..."]
    ) -> Float[Array, "..."]:
        """Returns the displacement from the codes `b` to the codes `a`."""

        def compute_for_block(block: OrderedBlock) -> Float[Array, "..."]:
            end, start = decode_attributes(block, a), decode_attributes(block, b)
            return block.compute_displacement(end, start) * block.compute_inverse_extent()

        return self._dispatch_by_block(attribute, compute_for_block)

    def get_resolution(self, attribute: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Returns the least displacement between two values, or zero for a real attribute."""
        return self._dispatch_by_block(
            attribute,
            lambda block: block.compute_inverse_extent() * block.compute_spacing(block.high),
        )

    def get_bounds(
        self, attribute: Int[Array, "*shape"]
    ) -> tuple[Int[Array, "*shape"], Int[Array, "*shape"]]:
        """Returns the codes of the inclusive lower and upper bounds."""
        return self._dispatch_by_block(
            attribute,
            lambda b: (_encode_attributes(b, b.low), _encode_attributes(b, b.high)),
        )

    def _dispatch_by_block(
        self, attribute: Int[Array, "..."], function: Callable[[OrderedBlock], Any]
    ) -> Any:
        """Calls `function` on each block, gathered at `attribute`, and selects the valid result."""
        result = None
        for block, offset in zip(self._ordered_blocks, self._offsets, strict=False):
            value = function(tree_take(block, jnp.clip(attribute - offset, 0, block.size - 1)))
            select = functools.partial(jnp.where, attribute >= offset)
            result = value if result is None else jax.tree.map(select, value, result)
        return result


def _find_blocks_with_features(space: Space) -> dict[int, CustomBlock]:
    blocks = enumerate(space.blocks)
    return {i: b for i, b in blocks if isinstance(b, CustomBlock) and b.feature_blocks}


def _to_ordered_block(block: OrderedBlock | CategoricalBlock) -> OrderedBlock:
    """Represents categorical genes by the integer range of their option indices."""
    if isinstance(block, OrderedBlock):
        return block
    max_index = jnp.asarray(block.option_counts, int) - 1
    return IntegerBlock(jnp.zeros_like(max_index), max_index, max_index.astype(float))
