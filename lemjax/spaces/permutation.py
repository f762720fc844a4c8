"""Permutation variables, for tours, schedules and assignments.

Crossover is a variant of order crossover (OX) that fills from the left instead of wrapping around:
L. Davis, "Applying adaptive algorithms to epistatic domains", IJCAI 1985, pp. 162-164.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from lemjax.spaces.base import Block, DistanceMatrix, IndivisibleBlock, VariableSpec
from lemjax.spaces.mutation import BlockMutation
from lemjax.spaces.pairwise import sum_over_genes
from lemjax.spaces.validation import encode_numbers
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, static
from lemjax.utils.validation import InputError, check_integer
from lemjax.utils.xla import prevent_fusion

_MAX_LENGTH = 1_000_000

_Permutations = Int[Array, "rows length"]


def _gather_in_rows(values: _Permutations, indices: _Permutations) -> _Permutations:
    """Returns the array whose entry `[i, j]` is `values[i, indices[i, j]]`."""
    return prevent_fusion(jnp.take_along_axis(values, indices, axis=1, mode="promise_in_bounds"))


def _scatter_in_rows(indices: _Permutations, values: Int[Array, "*rows length"]) -> _Permutations:
    """Returns the array whose entry `[i, indices[i, j]]` is the broadcast `values[i, j]`."""
    row_count, length = indices.shape
    flat_indices = (indices + length * jnp.arange(row_count, dtype=jnp.int32)[:, None]).ravel()
    values = jnp.broadcast_to(values, indices.shape).ravel()
    destination = jnp.zeros_like(values).at[flat_indices]
    result = destination.set(values, mode="promise_in_bounds", unique_indices=True)
    return result.reshape(row_count, length)


@pytree
class PermutationBlock(IndivisibleBlock):
    """The genes of one `Permutation`: gene `i` is the item at position `i`."""

    length: int = static()

    @property
    def size(self) -> int:
        return self.length

    def sample(self, rng: Random, count: int) -> _Permutations:
        return jnp.argsort(rng.bits(count, self.size), axis=1).astype(jnp.int32)

    def mutate(self, rng: Random, genes: _Permutations, mutation: BlockMutation) -> _Permutations:
        """Applies one move to a random segment of each row that has a selected gene.

        The move is an inversion (probability 1/2), an insertion of one end item at the other end
        (1/3), or a swap of the two end items (1/6).
        """
        segment_rng, move_rng = rng.split(2)
        start, end = self._sample_segments(segment_rng, len(genes))
        position, move_type = self._get_positions(), move_rng.randint(6, len(genes), 1)
        reflected = start + end - position
        source = jnp.select(
            [move_type == 0, move_type == 1, move_type == 2],
            [
                jnp.where(position == end, start, position + 1),  # forward insertion
                jnp.where(position == start, end, position - 1),  # backward insertion
                jnp.where((position == start) | (position == end), reflected, position),  # swap
            ],
            reflected,
        )
        is_moved = (
            mutation.mask.any(axis=1, keepdims=True) & (start <= position) & (position <= end)
        )
        return _gather_in_rows(genes, jnp.where(is_moved, source, position))

    def cross(
        self, rng: Random, first: _Permutations, second: _Permutations, mask: Bool[Array, " rows"]
    ) -> _Permutations:
        """Keeps a random segment of `first`, and orders the other items as in `second`."""
        start, end = self._sample_segments(rng, len(first))
        # Each array below has an entry for each item, in the order of `second`.
        position_in_first = _gather_in_rows(_scatter_in_rows(first, self._get_positions()), second)
        is_kept = ((start <= position_in_first) & (position_in_first <= end)) | ~mask[:, None]
        rank = jnp.cumsum(prevent_fusion((~is_kept).astype(jnp.int32)), axis=1, dtype=jnp.int32) - 1
        fill_position = rank + (rank >= start) * (end - start + 1)
        return _scatter_in_rows(jnp.where(is_kept, position_in_first, fill_position), second)

    def project(self, genes: _Permutations, fallback: _Permutations) -> _Permutations:
        """Replaces each entry by its rank in its row."""
        return _scatter_in_rows(jnp.argsort(genes, axis=1).astype(jnp.int32), self._get_positions())

    def compute_distances(self, a: _Permutations, b: _Permutations) -> DistanceMatrix:
        """Returns the minimum of the Hamming distance and the cyclic, undirected edge distance.

        Either may be the relevant one: positions matter in an assignment, and edges in a tour.
        """
        # The narrowest dtype that holds a count maximises the items per SIMD register.
        dtype = np.min_scalar_type(self.size)
        a, b = a.astype(dtype), b.astype(dtype)

        def count_matches(x: _Permutations, y: _Permutations) -> DistanceMatrix:
            return sum_over_genes(lambda i, j: (i == j).astype(dtype), x, y).astype(float)

        def find_neighbours(rows: _Permutations, offset: int) -> _Permutations:
            return _scatter_in_rows(rows, jnp.roll(rows, -offset, axis=1))

        b_successors = find_neighbours(b, 1)
        shared_edges = count_matches(find_neighbours(a, 1), b_successors)
        shared_edges += count_matches(find_neighbours(a, -1), b_successors)
        return jnp.maximum(self.size - jnp.maximum(count_matches(a, b), shared_edges), 0)

    def _get_positions(self) -> Int[Array, " length"]:
        return jnp.arange(self.size, dtype=jnp.int32)

    def _sample_segments(
        self, rng: Random, count: int
    ) -> tuple[Int[Array, "count 1"], Int[Array, "count 1"]]:
        """Returns the inclusive start and end positions of `count` segments, with start < end."""
        first_rng, second_rng = rng.split(2)
        first = first_rng.randint(self.size, count, 1)
        second = (first + 1 + second_rng.randint(max(self.size - 1, 1), count, 1)) % self.size
        return prevent_fusion((jnp.minimum(first, second), jnp.maximum(first, second)))


@dataclass(frozen=True, eq=False)
class Permutation(VariableSpec):
    """An ordering of the integers 0 to `n - 1`, which the objective receives as a vector.

    Mutation inverts a segment, moves one item or swaps two. Crossover is order crossover. The
    squared distance is the number of positions that differ or the number of cyclic edges that
    differ, whichever is smaller.

    Attributes:
        n: The number of items, from 1 to 1,000,000. Each counts as one gene.

    Example:
        ```python
        (tours,) = lj.Space(lj.Permutation(5)).sample(0, 3)
        assert sorted(tours[0].tolist()) == [0, 1, 2, 3, 4]
        ```
    """

    n: int
    stored_name = "Permutation"

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.n,)

    @property
    def block_key(self) -> None:
        return None

    def validate(self) -> "Permutation":
        return Permutation(check_integer("n", self.n, 1, _MAX_LENGTH))

    def build_block(self, variables: Sequence["Permutation"]) -> Block:
        return PermutationBlock(self.n)

    def count_values(self) -> float:
        return math.factorial(self.n) if self.n < 20 else math.inf

    def create_placeholder(self) -> Int[np.ndarray, " length"]:
        return np.arange(self.n)

    def encode(self, values: Sequence[Any]) -> Int[np.ndarray, "rows length"]:
        genes = encode_numbers(values, self.shape, 0, self.n - 1)
        if (np.sort(genes, axis=1) != np.arange(self.n)).any():
            raise InputError(f"a value must contain each integer from 0 to {self.n - 1} once.")
        return genes.astype(np.int32)
