"""Variables that take one of a list of options. Their genes are indices into the list."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Int64, Shaped

from lemjax.spaces.base import (
    Block,
    BlockGenes,
    DistanceMatrix,
    VariableSpec,
    clip_genes,
    concatenate_flat,
)
from lemjax.spaces.custom import is_custom_variable
from lemjax.spaces.integer import build_integer_block
from lemjax.spaces.mutation import BlockMutation
from lemjax.spaces.options import Label, Options
from lemjax.spaces.pairwise import sum_over_genes
from lemjax.spaces.validation import check_shape
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree
from lemjax.utils.validation import InputError

_MAX_OPTION_DEPTH = 8  # limits the search for variables inside an option, which may be cyclic

_OptionIndices = Int[Array, "rows genes"]


@pytree
class CategoricalBlock(Block):
    """Unordered genes, with the Hamming distance as their squared distance."""

    option_counts: Int[Array, " genes"]

    @property
    def size(self) -> int:
        return self.option_counts.shape[-1]

    def sample(self, rng: Random, count: int) -> _OptionIndices:
        return rng.randint(self.option_counts, count, self.size).astype(int)

    def mutate(self, rng: Random, genes: _OptionIndices, mutation: BlockMutation) -> _OptionIndices:
        """Replaces each selected gene by one of its other options, drawn uniformly."""
        replacement = rng.randint(jnp.maximum(self.option_counts - 1, 1), *genes.shape)
        replacement += replacement >= genes
        return jnp.where(mutation.mask & (self.option_counts > 1), replacement, genes)

    def project(self, genes: _OptionIndices, fallback: _OptionIndices) -> _OptionIndices:
        return clip_genes(genes, fallback, 0, self.option_counts - 1)

    def compute_distances(self, a: _OptionIndices, b: _OptionIndices) -> DistanceMatrix:
        return sum_over_genes(lambda x, y: (x != y).astype(jnp.int32), a, b).astype(float)


@dataclass(frozen=True, eq=False)
class _ChoiceVariable(VariableSpec):
    """The encoding that `Ordinal` and `Categorical` share. `validate` converts to `Options`."""

    options: Any
    shape: Any = None

    def validate(self) -> "_ChoiceVariable":
        options = Options(self.options)
        if not options.is_numeric and _contains_variable(options.values):
            raise InputError(
                "options holds a variable, which would not be searched; use lj.Conditional, with a "
                "branch for each option."
            )
        return type(self)(options, check_shape(self.shape))

    def get_decoding_key(self) -> Hashable:
        return super().get_decoding_key(), self.options

    def describe_encoding(self) -> tuple:
        return super().describe_encoding(), self.options.values

    def count_values(self) -> float:
        return math.prod(self._get_option_counts().astype(float).ravel().tolist())

    def create_placeholder(self) -> Any:
        return self.options.array[np.full(self.shape, len(self.options.values) // 2)]

    def decode(self, genes: BlockGenes) -> Array | Label:
        return self.options.decode(super().decode(genes))

    def decode_on_host(self, genes: BlockGenes) -> Shaped[np.ndarray, " rows *shape"]:
        return self.options.array[super().decode_on_host(genes)]

    def matches_shape(self, value: Any) -> bool:
        return len(self._flatten_value(value)) == math.prod(self.shape) and (
            bool(self.shape)
            or self.options.find_index(value) >= 0
            or not isinstance(value, list | tuple | np.ndarray)
        )

    def encode(self, values: Sequence[Any]) -> Int[np.ndarray, "rows genes"]:
        genes = np.empty((len(values), math.prod(self.shape)), jnp.result_type(int))
        for row, value in zip(genes, values, strict=True):
            indices = [self.options.find_index(entry) for entry in self._flatten_value(value)]
            if len(indices) != len(row) or -1 in indices:
                expected = f"an array of shape {self.shape} from" if self.shape else "one of"
                raise InputError(
                    f"the value {value!r:.60} is not {expected} {self.options!r:.200}."
                )
            row[:] = indices
        return genes

    def _flatten_value(self, value: Any) -> list:
        """Returns the entries of one value, or an empty list if its shape is wrong."""
        entries = [value]
        for length in self.shape:
            if not all(_has_length(entry, length) for entry in entries):
                return []
            entries = [inner for entry in entries for inner in entry]
        return entries

    def _get_option_counts(self) -> Int64[np.ndarray, "*shape"]:
        return np.full(self.shape, len(self.options.values), np.int64)


class Ordinal(_ChoiceVariable):
    """A choice among options whose order is meaningful, such as standard pipe diameters.

    It is searched as an `Integer` index into `options`, so mutation favours neighbouring options.
    The objective receives the option as it does for a `Categorical`.

    Attributes:
        options: From 1 to 1,000,000 distinct objects, in their meaningful order. They are not
            sorted, and must not contain variables.
        shape: An integer or a tuple, for an array of independent choices. With None, the variable
            is a single choice.

    Example:
        ```python
        space = lj.Space(lj.Ordinal([32, 64, 128], shape=2))
        assert space.size == 2
        ```
    """

    stored_name = "Ordinal"

    def build_block(self, variables: Sequence["Ordinal"]) -> Block:
        counts = concatenate_flat([variable._get_option_counts() for variable in variables])
        return build_integer_block(np.zeros_like(counts), counts - 1)


class Categorical(_ChoiceVariable):
    """A choice among unordered options.

    Mutation selects another option uniformly, and any two different options are at distance 1.

    Results and external objectives receive the option itself. A traced objective receives its value
    if all options are numbers, and otherwise a label: compare it with `==` or `!=`, or use its
    `index` into `options` with an array or `jax.lax.switch`.

    Attributes:
        options: From 1 to 1,000,000 distinct objects in a sequence; a set or a string is rejected.
            They must not contain variables.
        shape: An integer or a tuple, for an array of independent choices. With None, the variable
            is a single choice.

    Example:
        ```python
        space = lj.Space(lj.Categorical(["relu", "tanh"]))
        label = space.decode(lj.tree_index(space.sample(0, 1), 0))
        assert (label == "tanh") == (label.index == 1)
        ```
    """

    stored_name = "Categorical"

    def build_block(self, variables: Sequence["Categorical"]) -> Block:
        counts = concatenate_flat([variable._get_option_counts() for variable in variables])
        return CategoricalBlock(jax.device_put(counts.astype(np.int32)))


def _contains_variable(value: Any, depth: int = 0) -> bool:
    """Returns whether `value` is a variable, or nests one in containers or dataclasses."""
    if isinstance(value, VariableSpec) or is_custom_variable(value):
        return True
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    is_container = isinstance(value, list | tuple | set | frozenset) and depth < _MAX_OPTION_DEPTH
    return is_container and any(_contains_variable(entry, depth + 1) for entry in value)


def _has_length(value: Any, length: int) -> bool:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return is_sequence and len(value) == length
