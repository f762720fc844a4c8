"""Integer variables. Their genes are integer arrays, since floats cannot represent every value."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Int64, UInt

from lemjax.spaces.base import Block, VariableSpec, concatenate_flat
from lemjax.spaces.mutation import BlockMutation
from lemjax.spaces.ordered import Displacement, OrderedBlock, OrderedGenes
from lemjax.spaces.validation import check_bounds, check_integer_array, encode_numbers
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree
from lemjax.utils.validation import InputError, check_bool


def _subtract_unsigned(larger: Int[Array, "..."], smaller: Int[Array, "..."]) -> UInt[Array, "..."]:
    """Returns `larger - smaller` in the unsigned dtype, where it cannot overflow."""
    return jax.lax.bitcast_convert_type(larger - smaller, f"u{larger.dtype.name}")


@pytree
class IntegerBlock(OrderedBlock):
    """The genes of `Integer` variables, or the option indices of `Ordinal` variables."""

    # Tied distances are common on a grid, and each tie fails the matrix product's error check.
    max_direct_distance_genes: ClassVar[int] = 64

    def subtract_coordinates(self, a: OrderedGenes, b: OrderedGenes) -> Displacement:
        magnitude = _subtract_unsigned(jnp.maximum(a, b), jnp.minimum(a, b)).astype(float)
        return jnp.where(a < b, -magnitude, magnitude)

    def compute_spacing(self, values: OrderedGenes) -> Displacement:
        return jnp.ones_like(self.extent)

    def sample(self, rng: Random, count: int) -> OrderedGenes:
        max_offset = _subtract_unsigned(self.high, self.low)
        unused_bit_count = jax.lax.clz(max_offset)

        def draw_offsets(attempt: Int[ArrayLike, ""]) -> UInt[Array, "rows genes"]:
            words = rng.fold(attempt).bits(max_offset.dtype.itemsize // 4, count, self.size)
            bits = jax.lax.bitcast_convert_type(jnp.moveaxis(words, 0, -1), max_offset.dtype)
            return bits.reshape(count, -1) >> unused_bit_count

        def redraw_rejected(carry: tuple[int, Array]) -> tuple[int, Array]:
            attempt, offsets = carry
            return attempt + 1, jnp.where(offsets > max_offset, draw_offsets(attempt), offsets)

        # Rejection sampling, since a remainder is biased towards the low end of a wide range.
        _, offsets = jax.lax.while_loop(
            lambda carry: (carry[1] > max_offset).any(), redraw_rejected, (1, draw_offsets(0))
        )
        return self.low + jax.lax.bitcast_convert_type(offsets, self.low.dtype)

    def mutate(self, rng: Random, genes: OrderedGenes, mutation: BlockMutation) -> OrderedGenes:
        """Moves each selected gene by at least 1, and inwards if it is on a bound."""
        spacing = self.compute_spacing(genes)
        mutation = mutation.extend_step_range(spacing / jnp.maximum(self.extent, spacing))
        displacement = mutation.sample_displacement(rng, self.extent)
        is_upward = (genes == self.low) | ((displacement > 0) & (genes < self.high))
        sign = jnp.where(is_upward, 1, -1)
        difference = self._to_difference(genes, sign * jnp.abs(displacement))
        return self._add_rounded(genes, sign * jnp.maximum(jnp.abs(difference), displacement != 0))

    def apply_displacement(self, genes: OrderedGenes, displacement: Displacement) -> OrderedGenes:
        return self._add_rounded(genes, self._to_difference(genes, displacement))

    def _to_difference(self, genes: OrderedGenes, displacement: Displacement) -> Displacement:
        """Converts a change of coordinates to the change of `genes`, before rounding."""
        return displacement

    def _add_rounded(self, genes: OrderedGenes, difference: Displacement) -> OrderedGenes:
        is_upward = difference > 0
        distance_to_bound = jnp.where(
            is_upward, _subtract_unsigned(self.high, genes), _subtract_unsigned(genes, self.low)
        )
        unsigned_dtype = distance_to_bound.dtype
        # The largest float that converts to `unsigned_dtype` without overflow.
        max_length = np.nextafter(*np.array([jnp.iinfo(unsigned_dtype).max, 0], difference.dtype))
        length = jnp.minimum(jnp.round(jnp.abs(difference)), max_length)
        step = jax.lax.bitcast_convert_type(
            jnp.minimum(length.astype(unsigned_dtype), distance_to_bound), genes.dtype
        )
        return jnp.where(is_upward, genes + step, genes - step)


@pytree
class LogIntegerBlock(IntegerBlock):
    """Positive integer genes whose coordinates are their natural logarithms."""

    def to_coordinates(self, genes: OrderedGenes) -> OrderedGenes:
        return jnp.log(genes.astype(float))

    def subtract_coordinates(self, a: OrderedGenes, b: OrderedGenes) -> Displacement:
        return a - b

    def compute_spacing(self, values: OrderedGenes) -> Displacement:
        return 1 / values.astype(float)

    def sample(self, rng: Random, count: int) -> OrderedGenes:
        """Rounds a log-uniform number between `low - 0.5` and `high + 0.5`."""
        below, above = jnp.log1p(-0.5 / self.low), jnp.log1p(0.5 / self.high)
        uniform = rng.uniform(count, self.size)
        return self.apply_displacement(self.low, below + uniform * (self.extent + above - below))

    def _to_difference(self, genes: OrderedGenes, displacement: Displacement) -> Displacement:
        return genes * jnp.expm1(displacement)


def build_integer_block(
    low: Int64[np.ndarray, " genes"], high: Int64[np.ndarray, " genes"], log: bool = False
) -> IntegerBlock:
    difference = (high - low).view(np.uint64)
    extent = (np.log1p(difference / low) if log else difference).astype(jnp.result_type(float))
    dtype = jnp.result_type(int)
    arrays = jax.device_put((low.astype(dtype), high.astype(dtype), extent))
    return LogIntegerBlock(*arrays) if log else IntegerBlock(*arrays)


@dataclass(frozen=True, eq=False)
class Integer(VariableSpec):
    """An integer scalar or array in the closed interval `[low, high]`.

    Sampling is uniform, mutation adds a step of at least 1, and distance is the difference divided
    by the range. Each entry is one gene. Invalid fields raise `InputError` when the variable is
    first used.

    Attributes:
        low: The lower bound: an integer of up to 64 bits, or an array with one bound per entry.
        high: The upper bound. An entry with `low == high` is fixed.
        shape: An integer or a tuple to which the bounds broadcast. With None, it is the broadcast
            shape of the bounds.
        log: Whether sampling, mutation and distance use the logarithm of the value, which requires
            `low >= 1`. The objective still receives the integer itself.

    Example:
        ```python
        space = lj.Space({"layers": lj.Integer(1, 8), "stock": lj.Integer(0, [10, 20, 50])})
        assert space.size == 4
        batch_size = lj.Integer(1, 4096, log=True)
        ```
    """

    low: Any
    high: Any
    shape: Any = None
    log: bool = field(default=False, metadata={"omits_default": True})
    stored_name = "Integer"

    def validate(self) -> "Integer":
        bounds = check_bounds(self.low, self.high, self.shape)
        low, high = (check_integer_array("bounds", bound) for bound in bounds)
        if check_bool("log", self.log) and (low < 1).any():
            raise InputError(f"low={low.min()}: with log=True, low must be at least 1.")
        return Integer(low, high, low.shape, bool(self.log))

    @property
    def block_key(self) -> Hashable:
        return Integer, self.log

    def build_block(self, variables: Sequence["Integer"]) -> Block:
        low = concatenate_flat([variable.low for variable in variables])
        high = concatenate_flat([variable.high for variable in variables])
        return build_integer_block(low, high, self.log)

    def describe_encoding(self) -> tuple:
        return super().describe_encoding() + ("log",) * self.log

    def create_placeholder(self) -> Int64[np.ndarray, "*shape"]:
        if not self.log:
            return self.low + ((self.high - self.low).view(np.uint64) // 2).astype(np.int64)
        offset = self.low * np.expm1(np.log1p((self.high - self.low) / self.low) / 2)
        return self.low + np.round(offset).astype(np.int64)

    def count_values(self) -> float:
        counts = (self.high - self.low).view(np.uint64).astype(float) + 1
        return math.prod(counts.ravel().tolist())

    def count_max_gene_values(self) -> int:
        """Returns the number of values of the entry with the widest range."""
        return int(np.ravel(self.high - self.low).view(np.uint64).max()) + 1

    def encode(self, values: Sequence[Any]) -> Int[np.ndarray, "rows genes"]:
        genes = encode_numbers(values, self.shape, self.low, self.high)
        return check_integer_array("values", genes).astype(jnp.result_type(int))
