"""Conversion between the user's points, which are pytrees, and blocks of genes."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from lemjax.spaces.activity import Activity, Guard, select_genes
from lemjax.spaces.base import Block, BlockGenes, VariableSpec
from lemjax.spaces.categorical import Categorical, Ordinal
from lemjax.spaces.integer import Integer
from lemjax.spaces.permutation import Permutation
from lemjax.spaces.structure import (
    INACTIVE,
    DeclaredVariable,
    Structure,
    is_variable,
    prefix_errors,
)
from lemjax.spaces.validation import MAX_GENES
from lemjax.utils.tree import count_rows, tree_index
from lemjax.utils.validation import InputError

# `LEM.specialize` distinguishes integer ranges of up to 16 values, or 2 in a space of few genes.
_MAX_VALUE_COUNT, _MAX_SMALL_VALUE_COUNT, _MAX_SMALL_GENE_COUNT = 16, 2, 24

Genes = tuple[BlockGenes, ...]
"""An encoded population: a tuple with one entry for each block of a `Space`.

A block holds all variables of one type, in the order in which the types first occur in the space.
Its entry is an array of shape `(rows, genes)`, with one row per individual:

| Variables | Entry |
|---|---|
| `Real` | The values, as floats. Those with `log=True` form a separate block. |
| `around` | The values, as floats |
| `Integer` | The values, as integers. Those with `log=True` form a separate block. |
| `Ordinal`, `Categorical` | Indices into the options, in one block for each of the two types |
| `Permutation` | The item at each position, in one block per variable |
| `Variable` | The value's pytree, with rows on axis 0 of each leaf, in one block per variable |

A `Conditional` is a `Categorical`, followed by the variables of all its branches. Inactive genes
hold placeholders, which `Space.reset_inactive` restores.

Use the `tree_*` functions to select and combine rows. `tree_index(genes, i)` is one individual
without the row axis, which `Space.decode` converts to a point.
"""


class Slot(NamedTuple):
    """The location of one variable's genes.

    Attributes:
        name: The variable's path, such as `space['rate']`.
        variable: The validated variable.
        block_index: The index of its block.
        columns: Its columns in that block, or None if it has its own block.
        guard: The condition under which it is active, or None if it always is.
    """

    name: str
    variable: VariableSpec
    block_index: int
    columns: slice | None
    guard: Guard | None

    def get_genes(self, genes: Genes) -> BlockGenes:
        block_genes = genes[self.block_index]
        return block_genes if self.columns is None else block_genes[..., self.columns]


class Layout:
    """Validates a pytree of variables and assigns each to a block.

    Layouts are equal if they decode genes identically, so that spaces which differ only in their
    bounds share compiled code. The exception is a discrete space with a narrow `Integer` range.

    Attributes:
        declaration: The pytree of variables that the user passed.
        float_type: JAX's default float type when the variables were validated.
        structure: The structure of a point.
        slots: The location of each variable, in the order of `structure.flatten`.
        activity: The evaluation of the guards, or None if every variable is always active.
    """

    def __init__(self, tree: PyTree) -> None:
        self.declaration, self.float_type = tree, jnp.result_type(float)
        variables: list[DeclaredVariable] = []
        self.structure = Structure.of(tree, "space", variables)
        if not variables:
            raise InputError("space has no variables; use one such as lj.Real(-5, 5, shape=3).")
        self.slots: list[Slot] = []
        block_ends: dict[Hashable, tuple[int, int]] = {}  # by key: block index, next free column
        for name, unvalidated, guard in variables:
            with prefix_errors(name):
                variable = unvalidated.validate()
            key = variable.block_key or len(self.slots)
            block_index, start = block_ends.get(key, (len(block_ends), 0))
            end = start + math.prod(variable.shape)
            block_ends[key] = block_index, end
            columns = slice(start, end) if variable.block_key else None
            self.slots.append(Slot(name, variable, block_index, columns, guard))
        guards = tuple(slot.guard for slot in self.slots)
        self.activity = Activity(self.slots) if any(guards) else None
        self._is_single_variable = is_variable(tree)
        self._equality_key = (
            self.structure,
            guards,
            tuple((slot.block_index, slot.variable.get_decoding_key()) for slot in self.slots),
            _classify_integer_range([slot.variable for slot in self.slots]),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._equality_key == other._equality_key

    def __hash__(self) -> int:
        return hash(self._equality_key)

    def build_blocks(self) -> tuple[Block, ...]:
        groups = self._map_by_block(lambda _, slot: slot.variable)
        return tuple(variables[0].build_block(variables) for variables in groups)

    @functools.cached_property
    def placeholders(self) -> Genes:
        """One individual in NumPy, which holds the genes of each variable while it is inactive."""
        return tree_index(self._encode_columns([[INACTIVE]] * len(self.slots)), 0)

    def check_resolution(self) -> None:
        """Raises `PrecisionError` if float32 is too coarse for any variable."""
        for slot in self.slots:
            with prefix_errors(slot.name):
                slot.variable.check_resolution()

    def count_values(self) -> float:
        """Returns the number of distinct points, which may be infinite."""
        if self.activity:
            return self.activity.count_values()
        return math.prod(slot.variable.count_values() for slot in self.slots)

    def decode_variables(self, genes: Genes) -> list[PyTree]:
        """Converts one row of genes to the traced value of each variable, in `slots` order."""
        return [slot.variable.decode(slot.get_genes(genes)) for slot in self.slots]

    def decode(self, genes: Genes) -> PyTree:
        """Converts one row of genes to the point that a traced objective receives."""
        return self.structure.unflatten(iter(self.decode_variables(genes)))

    def decode_stacked(self, genes: Genes) -> PyTree:
        """Converts rows of genes to one pytree of NumPy arrays, with the rows on axis 0."""
        return self.structure.unflatten(self._decode_on_host(genes))

    def decode_points(self, genes: Genes) -> list[PyTree]:
        """Converts rows of genes to a list of points with NumPy arrays and Python scalars."""
        columns = [_unstack_rows(values) for values in self._decode_on_host(genes)]
        if self._is_single_variable:
            return columns[0]
        return [
            self.structure.unflatten(iter(row), is_host_point=True)
            for row in zip(*columns, strict=True)
        ]

    def matches_shape(self, point: Any) -> bool:
        """Returns whether `point` has the structure and shapes of one point."""
        try:
            pairs = zip(self.slots, self.structure.flatten(point), strict=True)
            return all(v is INACTIVE or slot.variable.matches_shape(v) for slot, v in pairs)
        except (ValueError, TypeError, AttributeError):
            return False

    def contains(self, point: Any) -> bool:
        """Returns whether every value of `point` is in its variable's domain."""
        try:
            self.encode([point])
        except InputError:
            return False
        return True

    def encode(self, points: Sequence[PyTree]) -> Genes:
        """Converts the user's points to rows of genes in NumPy, or raises `InputError`."""
        try:
            columns = (
                [points]
                if self._is_single_variable
                else list(zip(*map(self.structure.flatten, points), strict=True))
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"A point does not have the space's structure: {error}") from None
        genes = self._encode_columns(columns)
        if not self.activity:
            return genes
        return select_genes(
            self.activity.mark_active_genes(genes, np), genes, self.placeholders, np
        )

    def _encode_columns(self, columns: Sequence[Sequence[Any]]) -> Genes:
        """Converts the values of each slot, which may be `INACTIVE`, to rows of genes."""

        def encode_slot(slot_index: int, slot: Slot) -> BlockGenes:
            values = columns[slot_index]
            if self.activity and any(value is INACTIVE for value in values):
                placeholder = slot.variable.create_placeholder()
                values = [placeholder if value is INACTIVE else value for value in values]
            with prefix_errors(slot.name):
                return slot.variable.encode(values)

        return tuple(
            np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
            for parts in self._map_by_block(encode_slot)
        )

    def _decode_on_host(self, genes: Genes) -> Iterator[PyTree]:
        return (slot.variable.decode_on_host(slot.get_genes(genes)) for slot in self.slots)

    def _map_by_block[T](self, function: Callable[[int, Slot], T]) -> list[list[T]]:
        """Returns `function(slot_index, slot)` for every slot, in one list per block."""
        groups: dict[int, list[T]] = {}
        for slot_index, slot in enumerate(self.slots):
            groups.setdefault(slot.block_index, []).append(function(slot_index, slot))
        return list(groups.values())


def count_declared_genes(tree: PyTree) -> int:
    """Returns a lower bound on the number of genes in a space, without allocating its arrays."""
    variables: list[DeclaredVariable] = []
    Structure.of(tree, "space", variables)

    def count_entries(shape: Any) -> int:
        lengths = shape if isinstance(shape, tuple | list) else (shape,)
        is_valid = all(isinstance(n, int | np.integer) and 0 < n <= MAX_GENES for n in lengths)
        return math.prod(map(int, lengths)) if is_valid else 1

    return sum(count_entries(getattr(variable, "shape", None)) for _, variable, _ in variables)


def to_point_list(points: Any, layout: Layout) -> Sequence[Any]:
    """Returns a list or an array of points unchanged, and wraps a single point in a list."""
    if isinstance(points, jax.Array):
        points = np.asarray(points)
    is_sequence = isinstance(points, list | tuple) or getattr(points, "ndim", 0) > 0
    return [points] if not is_sequence or layout.matches_shape(points) else points


def _classify_integer_range(variables: list[VariableSpec]) -> int:
    """Returns the widest `Integer`'s value count, capped where `LEM.specialize` ignores it."""
    if not all(isinstance(v, Integer | Ordinal | Categorical | Permutation) for v in variables):
        return 0
    value_counts = [v.count_max_gene_values() for v in variables if isinstance(v, Integer)]
    is_small = sum(math.prod(variable.shape) for variable in variables) <= _MAX_SMALL_GENE_COUNT
    limit = _MAX_SMALL_VALUE_COUNT if is_small else _MAX_VALUE_COUNT
    return min(max(value_counts, default=0), limit + 1)


def _unstack_rows(values: PyTree) -> list[PyTree]:
    if isinstance(values, np.ndarray):
        return values.tolist() if values.ndim == 1 else list(values)
    return [tree_index(values, i) for i in range(count_rows(values))]
