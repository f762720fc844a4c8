"""The neighbourhoods of a discrete space, and the features that each move adds and removes."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lemjax.spaces.categorical import Categorical, Ordinal
from lemjax.spaces.integer import Integer
from lemjax.spaces.layout import Genes
from lemjax.spaces.ordered import OrderedBlock
from lemjax.spaces.permutation import Permutation, PermutationBlock
from lemjax.spaces.space import Space
from lemjax.utils.indexing import compact_indices
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, tree_take

PERMUTATION_MOVE_TYPES = ("swap", "insertion", "reversal", "or_opt")
MAX_GENE_COUNT = 10_000
MOVE_ID_COUNT = 4093  # a prime, since identifiers are reduced modulo it

# A prime above `MAX_GENE_COUNT`, so that its multiples visit each pair of genes once.
_PAIR_STRIDE = 1_000_003
_MAX_OR_OPT_LENGTH = 3
# A permutation's positions form fine bins, and every few of those a coarse bin.
_FINE_BIN_COUNT, _FINE_BINS_PER_COARSE_BIN, _BIN_COUNT = 10, 3, 14
_MOVE_ID_TYPE_OFFSET = 811  # separates the identifiers of different types in a small space

_Indices = Int[Array, " moves"]
_Vector = Int[Array, " genes"]


class NeighbourhoodShape(NamedTuple):
    """The static properties of a discrete space.

    Attributes:
        move_types: The names of the move types that apply to it.
        max_value_count: The largest number of values of any gene outside a permutation, or 0.
        max_ordered_value_count: The same for the genes of `Integer` and `Ordinal` variables.
    """

    move_types: tuple[str, ...]
    max_value_count: int
    max_ordered_value_count: int

    @property
    def is_bit_string(self) -> bool:
        return self.move_types[0] == "change" and self.max_value_count <= 2

    @staticmethod
    def of(space: Space) -> "NeighbourhoodShape | None":
        """Returns None unless every variable is an integer, a choice or a permutation."""
        if space.layout.activity:  # most moves would change inactive genes
            return None
        ordered_counts, categorical_counts, item_count = [0], [0], 0
        for slot in space.layout.slots:
            match slot.variable:
                case Integer():
                    ordered_counts.append(slot.variable.count_max_gene_values())
                case Ordinal(options):
                    ordered_counts.append(len(options.values))
                case Categorical(options):
                    categorical_counts.append(len(options.values))
                case Permutation(length):
                    item_count += length
                case _:
                    return None
        value_gene_count = space.size - item_count
        move_types = (
            PERMUTATION_MOVE_TYPES * (item_count > 0)
            + ("change",) * (value_gene_count > 0)
            + ("step",) * (max(ordered_counts) > 2)
            + ("exchange",) * (value_gene_count > 1)
        )
        max_value_count = max(ordered_counts + categorical_counts)
        return NeighbourhoodShape(move_types, max_value_count, max(ordered_counts))


@pytree
class Moves:
    """Modifications of a vector, each of which lies between two indices.

    Attributes:
        start: The first index.
        end: The last index.
        shift: If positive, the segment is rotated left by this many entries.
        is_reversal: Without a `shift`, whether the segment is reversed. Otherwise its ends swap.
        increment: What is added to the entry at `start`.
        is_valid: False for padding, which leaves the vector unchanged.
    """

    start: Int[Array, "*moves"]
    end: Int[Array, "*moves"]
    shift: Int[Array, "*moves"]
    is_reversal: Bool[Array, "*moves"]
    increment: Int[Array, "*moves"]
    is_valid: Bool[Array, "*moves"]

    def apply_to(self, vector: _Vector) -> _Vector:
        """Returns `vector` after one move. Use `jax.vmap` for several."""
        index, start, end = jnp.arange(len(vector), dtype=jnp.int32), self.start, self.end
        shifted = index + self.shift
        rotated = jnp.where(shifted > end, shifted - (end - start + 1), shifted)
        is_reflected = self.is_reversal | (index == start) | (index == end)
        reflected = jnp.where(is_reflected, start + end - index, index)
        is_moved = self.is_valid & (start <= index) & (index <= end)
        source = jnp.where(is_moved, jnp.where(self.shift > 0, rotated, reflected), index)
        return tree_take(vector, source) + (is_moved & (index == start)) * self.increment


@pytree
class MoveFeatures:
    """What the search remembers of moves, independently of the point to which they apply.

    Attributes:
        move_id: An identifier below `MOVE_ID_COUNT`.
        indices: The features that the move adds or removes.
        signs: 1 for an added feature, -1 for a removed one, and 0 for padding.
        items: The two genes, or items of a permutation, at the ends of the move.
    """

    move_id: Int[Array, "*moves"]
    indices: Int[Array, " features *moves"]
    signs: Float[Array, " features *moves"]
    items: Int[Array, " 2 *moves"]


class Proposal(NamedTuple):
    """The points that a search proposes in one round.

    Attributes:
        vectors: The points, best first.
        new_count: How many of the first rows are distinct and have not been evaluated.
        row_count: How many rows the batch evaluates.
    """

    vectors: Int[Array, "rows genes"]
    new_count: Int[Array, ""]
    row_count: Int[Array, ""]


class Neighbourhood:
    """Encodes a point as one int32 vector, and enumerates the moves from it.

    Permutations come first, with each item numbered from its permutation's first index. Each other
    gene, called a value gene, holds its offset from its lower bound.

    Attributes:
        size: The length of a vector.
        item_count: The number of its entries that belong to permutations.
        feature_count: The number of distinct features.
        move_types: As in `NeighbourhoodShape`.
        max_value_count: As in `NeighbourhoodShape`.
    """

    def __init__(self, space: Space, shape: NeighbourhoodShape) -> None:
        blocks: dict[int, Any] = dict(enumerate(space.blocks))
        permutations = {i: b for i, b in blocks.items() if isinstance(b, PermutationBlock)}
        self._blocks: dict[int, Any] = {**permutations, **blocks}
        self._lengths = np.array([block.size for block in permutations.values()], np.int32)
        self.size, self.item_count = space.size, int(self._lengths.sum())
        self._max_length = int(self._lengths.max(initial=0))
        self._value_gene_count = self.size - self.item_count
        self.move_types, self.max_value_count = shape.move_types, shape.max_value_count
        self._bin_feature_start = len(PERMUTATION_MOVE_TYPES) * self.item_count * self._max_length
        self._value_feature_start = self._bin_feature_start + _BIN_COUNT * self.item_count
        self.feature_count = (
            self._value_feature_start + self._value_gene_count * shape.max_value_count
        )

    def encode(self, genes: Genes) -> _Vector:
        """Returns the vector of one individual."""
        parts = [(genes[i] - origin).astype(jnp.int32) for i, _, origin in self._list_blocks()]
        return jnp.concatenate(parts)

    def decode(self, vectors: Int[Array, "rows genes"], template: Genes) -> Genes:
        """Returns the genes of `vectors`, with the dtypes of `template`."""
        parts = {
            i: vectors[:, columns].astype(template[i].dtype) + origin
            for i, columns, origin in self._list_blocks()
        }
        return tuple(parts[i] for i in range(len(parts)))

    def count_values(self) -> _Vector:
        """Returns each gene's number of values, or 0 in a permutation."""

        def count_block_values(block: Any) -> Array:
            if isinstance(block, OrderedBlock):
                return block.high - block.low + 1
            return getattr(block, "option_counts", jnp.zeros(block.size, jnp.int32))

        return jnp.concatenate(list(map(count_block_values, self._blocks.values())), dtype="int32")

    def sample_moves(
        self, rng: Random, type_index: Int[Array, ""], vector: _Vector, count: int
    ) -> tuple[Moves, MoveFeatures]:
        """Draws `count` distinct moves of one type, or all of them and padding if there are fewer.

        Args:
            rng: The random stream.
            type_index: An index into `NeighbourhoodShape.move_types`.
            vector: The point from which the moves start.
            count: The number of moves, at most 1,024.
        """
        samplers = {
            "swap": self._sample_swaps,
            "insertion": self._sample_insertions,
            "reversal": self._sample_reversals,
            "or_opt": self._sample_or_opt_moves,
            "change": self._sample_changes,
            "step": self._sample_steps,
            "exchange": self._sample_exchanges,
        }
        offset = (rng.bits(1)[0] >> 2).astype(jnp.int32)
        branches = [functools.partial(samplers[name], count=count) for name in self.move_types]
        return jax.lax.switch(type_index, branches, vector, offset)

    def _list_blocks(self) -> list[tuple[int, slice, Any]]:
        """Returns each block's index, its columns in a vector, and the gene that encodes as 0."""
        entries, start = [], 0
        for i, block in self._blocks.items():
            origin: Any = (
                -start if isinstance(block, PermutationBlock) else getattr(block, "low", 0)
            )
            entries.append((i, slice(start, start + block.size), origin))
            start += block.size
        return entries

    def _sample_swaps(self, vector: _Vector, offset: Array, count: int) -> tuple:
        """Features are pairs of a position and its item."""
        i, j, first, _, is_valid = self._sample_position_pairs(offset, count, is_ordered=False)
        a, b = tree_take(vector, i), tree_take(vector, j)
        pairs = (i, b), (j, a), (i, a), (j, b)
        return self._build_permutation_moves("swap", vector, i, j, first, is_valid, pairs, (a, b))

    def _sample_insertions(self, vector: _Vector, offset: Array, count: int) -> tuple:
        """Moves the item at `i` to `j`. Features pair that item with a position or its bin."""
        i, j, first, last, is_valid = self._sample_position_pairs(offset, count, is_ordered=True)
        item, shift = tree_take(vector, i), jnp.where(i < j, 1, i - j)
        is_valid &= i != j + 1  # the same as moving the item at `j` to `i`
        moves, features = self._build_permutation_moves(
            "insertion", vector, i, j, first, is_valid, ((j, item), (i, item)), (item, j), shift
        )
        fine_bins = (jnp.stack([j, i]) - first) * _FINE_BIN_COUNT // (last + 1 - first)
        bins = jnp.stack([fine_bins, _FINE_BIN_COUNT + fine_bins // _FINE_BINS_PER_COARSE_BIN])
        indices = self._bin_feature_start + item * _BIN_COUNT + bins
        signs = (bins[:, :1] != bins[:, 1:]) * jnp.array([[1], [-1]], float)
        return moves, replace(
            features,
            indices=jnp.concatenate([features.indices[:2], *indices], dtype="int32"),
            signs=jnp.concatenate([features.signs[:2], *signs]),
        )

    def _sample_reversals(self, vector: _Vector, offset: Array, count: int) -> tuple:
        """Features are unordered pairs of cyclically adjacent items."""
        i, j, first, last, is_valid = self._sample_position_pairs(offset, count, is_ordered=False)
        a, b = tree_take(vector, i), tree_take(vector, j)
        before, after = _get_adjacent_items(vector, i, j, first, last)
        is_valid &= (i > first) | (j < last)  # reversing a whole cycle changes no pair
        links = (before, b), (a, after), (before, a), (b, after)
        pairs = tuple((jnp.minimum(*link), jnp.maximum(*link)) for link in links)
        return self._build_permutation_moves(
            "reversal", vector, i, j, first, is_valid, pairs, (a, b)
        )

    def _sample_or_opt_moves(self, vector: _Vector, offset: Array, count: int) -> tuple:
        """Moves a short segment from `i` to `j`. Features are ordered pairs of adjacent items."""
        i, j, first, last, is_valid = self._sample_position_pairs(offset, count, is_ordered=True)
        start, end = jnp.minimum(i, j), jnp.maximum(i, j)
        length = 1 + (offset + jnp.arange(count, dtype=jnp.int32)) % _MAX_OR_OPT_LENGTH
        length = jnp.maximum(jnp.minimum(length, end - start), 1)
        shift = jnp.where(i < j, length, end - start + 1 - length)
        cut = jnp.minimum(start + shift, end)
        a, b, c, d = (tree_take(vector, k) for k in (start, jnp.maximum(cut - 1, 0), cut, end))
        before, after = _get_adjacent_items(vector, start, end, first, last)
        is_valid &= (start > first) | (end < last)  # rotating a whole cycle changes no pair
        pairs = (before, c), (d, a), (b, after), (before, a), (b, c), (d, after)
        return self._build_permutation_moves(
            "or_opt", vector, i, j, first, is_valid, pairs, (a + 7 * c, d), shift
        )

    def _sample_position_pairs(self, offset: Array, count: int, is_ordered: bool) -> tuple:
        """Returns `i`, `j`, their permutation's first and last index, and which pairs are valid.

        Unless `is_ordered`, each pair occurs once, with `i < j`.
        """
        distance_count = max(self._max_length - 1 if is_ordered else self._max_length // 2, 1)
        i, distance, is_valid = _enumerate_pairs(offset, count, self.item_count, distance_count)
        starts = np.cumsum(self._lengths, dtype=np.int32) - self._lengths
        first: Any = starts[0]
        length: Any = self._lengths[0]
        if len(starts) > 1:
            first, length = (tree_take(a.repeat(self._lengths), i) for a in (starts, self._lengths))
        distance, last = distance + 1, first + length - 1
        is_wrapped = i + distance > last
        j = jnp.minimum(i + distance - is_wrapped * length, last)
        if is_ordered:
            return i, j, first, last, is_valid & (distance < length)
        is_valid &= 2 * distance + is_wrapped <= length
        return jnp.minimum(i, j), jnp.maximum(i, j), first, last, is_valid

    def _build_permutation_moves(
        self,
        move_type: str,
        vector: _Vector,
        i: _Indices,
        j: _Indices,
        first: Int[Any, "#moves"],
        is_valid: Bool[Array, " moves"],
        pairs: tuple[tuple[_Indices, _Indices], ...],
        identity: tuple[_Indices, _Indices],
        shift: Int[ArrayLike, "#moves"] = 0,
    ) -> tuple[Moves, MoveFeatures]:
        """The first half of `pairs` are the added features, and the second half the removed."""
        type_index = PERMUTATION_MOVE_TYPES.index(move_type)
        indices = [
            (type_index * self.item_count + a) * self._max_length + b - first for a, b in pairs
        ]
        signs = [1] * (len(pairs) // 2) + [-1] * (len(pairs) // 2)
        moves = _create_moves(i, j, is_valid, shift, is_reversal=move_type == "reversal")
        items = tree_take(vector, i), tree_take(vector, j)
        return moves, self._create_features(move_type, identity, indices, signs, items)

    def _sample_changes(self, vector: _Vector, offset: Array, count: int) -> tuple:
        """Sets one gene to any other value. Features are pairs of a gene and its value."""
        gene, pass_index = self._enumerate_value_genes(offset, count)
        value, value_count = tree_take((vector, self.count_values()), gene)
        increment = 1 + ((offset >> 8) + gene + pass_index) % jnp.maximum(value_count - 1, 1)
        new_value = value + increment - (value + increment >= value_count) * value_count
        return self._build_changes(gene, value, new_value, pass_index < value_count - 1)

    def _sample_steps(self, vector: _Vector, offset: Array, count: int) -> tuple:
        """Adds 1 or -1 to one gene."""
        gene, pass_index = self._enumerate_value_genes(offset, count)
        value, value_count = tree_take((vector, self.count_values()), gene)
        new_value = value + 1 - 2 * (((offset >> 8) + gene + pass_index) & 1)
        is_valid = (pass_index < 2) & (new_value >= 0) & (new_value < value_count)
        return self._build_changes(gene, value, jnp.where(is_valid, new_value, value), is_valid)

    def _enumerate_value_genes(self, offset: Array, count: int) -> tuple[_Indices, _Indices]:
        """Cycles through the value genes. Returns each gene, and how often it occurred before."""
        index, gene_count = jnp.arange(count, dtype=jnp.int32), self._value_gene_count
        return self.item_count + (offset + index) % gene_count, index // gene_count

    def _build_changes(
        self, gene: _Indices, value: _Indices, new_value: _Indices, is_valid: Bool[Array, " moves"]
    ) -> tuple[Moves, MoveFeatures]:
        indices, signs = self._list_value_features(gene, value, new_value)
        features = self._create_features("change", (new_value, gene), indices, signs, (gene, gene))
        return _create_moves(gene, gene, is_valid, increment=new_value - value), features

    def _sample_exchanges(self, vector: _Vector, offset: Array, count: int) -> tuple:
        """Swaps the values of two genes: in a subset, it replaces one member by another."""
        value_counts = self.count_values()
        # Restricting the pairs to those that can differ matters if a subset is small.
        can_decrease, can_increase = (value_counts > 0) & (vector > 0), vector < value_counts - 1
        i_count, j_count = (mask.sum(dtype=jnp.int32) for mask in (can_decrease, can_increase))
        i_rank, j_rank, is_valid = _enumerate_pairs(offset, count, i_count, j_count)
        i, j = (
            jnp.maximum(tree_take(compact_indices(mask, self.size), rank), self.item_count)
            for mask, rank in ((can_decrease, i_rank), (can_increase, j_rank))
        )
        a, b = tree_take(vector, i), tree_take(vector, j)
        is_valid &= (a > b) & (a < tree_take(value_counts, j))
        i_indices, i_signs = self._list_value_features(i, a, b)
        j_indices, j_signs = self._list_value_features(j, b, a)
        return _create_moves(i, j, is_valid), self._create_features(
            "exchange", (i, j), i_indices + j_indices, i_signs + j_signs, (i, j)
        )

    def _list_value_features(
        self, gene: _Indices, value: _Indices, new_value: _Indices
    ) -> tuple[list, list]:
        """Returns the indices and signs of the features that change with `gene`."""
        stride = self.max_value_count
        first_index = self._value_feature_start + (gene - self.item_count) * stride
        if stride <= 2:  # with one feature per bit, one flip determines its weight
            return [first_index], [new_value - value]
        return [first_index + new_value, first_index + value], [1, -1]

    def _create_features(
        self,
        move_type: str,
        identity: tuple[_Indices, _Indices],
        indices: list,
        signs: list,
        items: tuple[_Indices, _Indices],
    ) -> MoveFeatures:
        """Pads `indices` and `signs` to the length that all move types share."""
        width = 6 if self.item_count else 2 * (1 + (self.max_value_count > 2))

        def stack_rows(rows: list, dtype: Any) -> Array:
            padded = rows + [0] * (width - len(rows))
            return jnp.stack([jnp.full(items[0].shape, row, dtype) for row in padded])

        a, b = (part.astype(jnp.uint32) for part in identity)
        move_id = (
            a * self.size + b + _MOVE_ID_TYPE_OFFSET * self.move_types.index(move_type)
        ) % MOVE_ID_COUNT
        return MoveFeatures(
            move_id.astype(jnp.int32),
            stack_rows(indices, jnp.int32),
            stack_rows(signs, float),
            jnp.stack(items),
        )


def _enumerate_pairs(
    offset: Array, count: int, a_count: Int[Any, ""], b_count: Int[Any, ""]
) -> tuple[_Indices, _Indices, Bool[Array, " moves"]]:
    """Returns `count` scattered pairs below `(a_count, b_count)`, and which are not repeats."""
    index = jnp.arange(count, dtype=jnp.int32)
    pair_index = offset + index * _PAIR_STRIDE
    a_limit, b_limit = (jnp.maximum(limit, 1).astype(jnp.int32) for limit in (a_count, b_count))
    b = jax.lax.rem(jax.lax.div(pair_index, a_limit), b_limit)
    return jax.lax.rem(pair_index, a_limit), b, index < a_count * b_count


def _get_adjacent_items(
    vector: _Vector, start: _Indices, end: _Indices, first: Any, last: Any
) -> tuple[_Indices, _Indices]:
    """Returns the items before `start` and after `end`, in the cycle from `first` to `last`."""
    before = jnp.where(start == first, last, start - 1)
    after = jnp.where(end == last, first, end + 1)
    return tree_take(vector, before), tree_take(vector, after)


def _create_moves(
    i: _Indices,
    j: _Indices,
    is_valid: Bool[Array, " moves"],
    shift: Int[ArrayLike, "#moves"] = 0,
    is_reversal: bool = False,
    increment: Int[ArrayLike, "#moves"] = 0,
) -> Moves:
    return Moves(
        start=jnp.minimum(i, j),
        end=jnp.maximum(i, j),
        shift=jnp.full(i.shape, shift, jnp.int32),
        is_reversal=jnp.full(i.shape, is_reversal),
        increment=jnp.full(i.shape, increment, jnp.int32),
        is_valid=is_valid,
    )
