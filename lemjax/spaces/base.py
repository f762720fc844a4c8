"""The two interfaces of a variable type: its declaration, and the block with its operators."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, Real

from lemjax.spaces.mutation import BlockMutation
from lemjax.utils.random import Random
from lemjax.utils.tree import tree_where

type BlockGenes = PyTree
"""One block's genes: a `(rows, genes)` array, or a `Variable`'s pytree with rows on axis 0."""

DistanceMatrix = Float[Array, "a_rows b_rows"]
"""Squared distances from each row of a population `a` to each row of a population `b`."""

DistanceEstimate = tuple[DistanceMatrix, Float[Array, " b_rows"] | None]
"""Approximate squared distances, and the error scale of each column or None if they are exact."""


class Block(ABC):
    """The operators for the genes of one variable type. Methods work on one row per individual."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of genes."""

    @abstractmethod
    def sample(self, rng: Random, count: int) -> BlockGenes:
        """Returns `count` rows from the initial distribution."""

    @abstractmethod
    def mutate(self, rng: Random, genes: BlockGenes, mutation: BlockMutation) -> BlockGenes:
        """Returns `genes` with those in `mutation.mask` mutated."""

    def cross(
        self, rng: Random, first: BlockGenes, second: BlockGenes, mask: Bool[Array, " rows"]
    ) -> BlockGenes:
        """Applies uniform crossover to the rows in `mask`. The other rows copy `first`."""
        return jnp.where(rng.draw_mask(0.5, *first.shape) & mask[:, None], second, first)

    def cross_at_cut(
        self, rng: Random, first: BlockGenes, second: BlockGenes, cut: Int[Array, " rows"]
    ) -> BlockGenes:
        """Takes genes before index `cut` from `first`, and the others from `second`."""
        return jnp.where(jnp.arange(self.size) < cut[:, None], first, second)

    def project(self, genes: BlockGenes, fallback: BlockGenes) -> BlockGenes:
        """Returns valid genes near `genes`, which may be arbitrary output of a user's operator.

        Valid genes are unchanged. `fallback` holds valid genes with the required shapes and dtypes.
        """
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), genes, fallback)

    def move_off_bounds(self, genes: BlockGenes) -> BlockGenes:
        """Moves genes just inside any bound that rounding in the objective could cross."""
        return genes

    @abstractmethod
    def compute_distances(self, a: BlockGenes, b: BlockGenes) -> DistanceMatrix:
        """Returns squared distances, with the range of each gene normalised to 1."""

    def estimate_distances(self, a: BlockGenes, b: BlockGenes) -> DistanceEstimate:
        """Approximates `compute_distances` at a lower cost.

        The error of an estimate `d` with error scale `r` is at most
        `bound_rounding_error(size) * (3 * r + 2 * d)`.
        """
        return self.compute_distances(a, b), None


class IndivisibleBlock(Block):
    """Genes that are valid only together, so that a cut inside the block applies its `cross`."""

    def cross_at_cut(
        self, rng: Random, first: BlockGenes, second: BlockGenes, cut: Int[Array, " rows"]
    ) -> BlockGenes:
        return tree_where(cut <= 0, second, self.cross(rng, first, second, cut < max(self.size, 2)))


class VariableSpec(ABC):
    """A variable as the user declares it.

    Constructors do not validate. `Space` does, so that errors can name the variable's path.
    """

    shape: tuple[int, ...]
    stored_name: ClassVar[str]  # identifies the type in checkpoints and sweeps

    @abstractmethod
    def validate(self) -> "VariableSpec":
        """Returns a copy with normalised fields, which the other methods require.

        Raises:
            InputError: If a field is invalid.
        """

    @property
    def block_key(self) -> Hashable:
        """Variables with equal keys share a block. With None, the variable has its own block."""
        return type(self)

    @abstractmethod
    def build_block(self, variables: Sequence[Self]) -> Block:
        """Returns the block for `variables`, which all have this variable's `block_key`."""

    def get_decoding_key(self) -> Hashable:
        """Returns everything that `decode` depends on, as a key for compiled code."""
        return type(self).__name__, self.shape

    def describe_encoding(self) -> tuple:
        """Returns what gives stored genes their meaning, which excludes the bounds."""
        return self.stored_name, self.shape

    def check_resolution(self) -> None:  # noqa: B027
        """Raises `PrecisionError` if float32 is too coarse for the variable's range."""

    def count_values(self) -> float:
        """Returns the number of distinct values, which may be infinite."""
        return np.inf

    @abstractmethod
    def create_placeholder(self) -> Any:
        """Returns the value that the variable has while inactive: its centre, if it has one."""

    def decode(self, genes: BlockGenes) -> PyTree:
        """Converts one row of genes to the value that a traced objective receives."""
        return genes.reshape(self.shape)

    def decode_on_host(self, genes: BlockGenes) -> PyTree:
        """Converts rows of genes to NumPy values of shape `(rows, *shape)`."""
        return np.array(genes).reshape(len(genes), *self.shape)

    def matches_shape(self, value: Any) -> bool:
        """Returns whether `value` has the shape of one value of this variable."""
        return np.shape(value) == self.shape

    @abstractmethod
    def encode(self, values: Sequence[Any]) -> BlockGenes:
        """Converts the user's values to rows of genes.

        Raises:
            InputError: If a value is not in the variable's domain.
        """


def clip_genes(
    genes: Real[ArrayLike, "rows genes"],
    fallback: Real[Array, "rows genes"],
    low: Real[ArrayLike, "#genes"],
    high: Real[ArrayLike, "#genes"],
) -> Real[Array, "rows genes"]:
    """Clips `genes` in the dtype of `fallback`, which replaces those that are still not finite."""
    genes = jnp.asarray(genes)
    is_number = ~jnp.isnan(genes)
    if jnp.issubdtype(fallback.dtype, jnp.integer) and jnp.issubdtype(genes.dtype, jnp.floating):
        genes = jnp.round(genes)
    clipped = jnp.clip(genes.astype(fallback.dtype), low, high).astype(fallback.dtype)
    return jnp.where(is_number & jnp.isfinite(clipped), clipped, fallback)


def bound_rounding_error(term_count: int) -> float:
    """Returns a bound on the relative error of a sum of `term_count` scaled products."""
    return (term_count + 8) * float(jnp.finfo(jnp.result_type(float)).eps)


def concatenate_flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Joins the per-entry parameters of several variables into one vector for their block."""
    return np.concatenate([array.ravel() for array in arrays])
