"""Which variables of a conditional space are active in a point.

Every variable has genes in every point. Those of an inactive variable hold a fixed placeholder, so
that equal points have equal genes.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from lemjax.spaces.base import VariableSpec

if TYPE_CHECKING:
    from lemjax.spaces.layout import Genes, Slot

type GeneMasks = tuple[Bool[Any, "*rows genes"] | Bool[Any, "*rows"], ...]
"""A mask for each block. That of a block with a single variable has one entry per row."""


class Guard(NamedTuple):
    """A variable is active if its selector is active and has one of these genes.

    Attributes:
        selector_index: The slot of the selector, a scalar variable with integer genes.
        genes: Distinct values of the selector's gene.
    """

    selector_index: int
    genes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class GuardedVariable:
    """Declares a variable with any guard, such as one that several branches share.

    Unlike a variable in a `Conditional`, it is in every point: while inactive, as its placeholder.
    """

    variable: VariableSpec
    guard: Guard | None


class Activity:
    """Evaluates the guards of a layout, with a number of operations that depends on their depth."""

    def __init__(self, slots: Sequence["Slot"]) -> None:
        self._slots = slots
        guards = list(dict.fromkeys(slot.guard for slot in slots if slot.guard))
        # Index -1 is an extra last entry, which is always true.
        indices: dict[Guard | None, int] = {None: -1} | {g: i for i, g in enumerate(guards)}
        self._guard_indices = np.array([indices[slot.guard] for slot in slots], np.int32)
        selector_indices = [guard.selector_index for guard in guards]
        self._parent_indices = np.append(self._guard_indices[selector_indices], np.int32(-1))
        distinct_indices, self._selector_columns = np.unique(selector_indices, return_inverse=True)
        self._selectors = [slots[index] for index in distinct_indices]
        width = max(len(guard.genes) for guard in guards)
        self._allowed_genes = np.array([np.resize(g.genes, width) for g in guards], np.int32)
        self._depth, ancestors = 0, self._parent_indices
        while (ancestors >= 0).any():
            self._depth, ancestors = self._depth + 1, self._parent_indices[ancestors]
        parts = defaultdict(list)
        for slot, index in zip(slots, self._guard_indices, strict=True):
            shape = () if slot.columns is None else slot.columns.stop - slot.columns.start
            parts[slot.block_index].append(np.full(shape, index))
        self._gene_guard_indices = [np.hstack(p) if p[0].ndim else p[0] for p in parts.values()]

    def mark_active_slots(self, genes: "Genes", xp: ModuleType = jnp) -> Bool[Any, "*rows slots"]:
        return self._evaluate_guards(genes, xp)[..., self._guard_indices]

    def mark_active_genes(self, genes: "Genes", xp: ModuleType = jnp) -> GeneMasks:
        is_satisfied = self._evaluate_guards(genes, xp)
        return tuple(is_satisfied[..., indices] for indices in self._gene_guard_indices)

    def count_values(self) -> float:
        """Returns the number of distinct points, which may be infinite."""
        children = defaultdict(list)  # by selector, or None for those that are always active
        for index, slot in enumerate(self._slots):
            children[slot.guard and slot.guard.selector_index].append((index, slot.guard))

        def count_subtree(index: int) -> float:
            counts_by_gene: dict[int, float] = defaultdict(lambda: 1.0)
            for child_index, guard in children.get(index, ()):
                child_count = count_subtree(child_index)
                for gene in guard.genes if guard else ():
                    counts_by_gene[gene] *= child_count
            childless_count = self._slots[index].variable.count_values() - len(counts_by_gene)
            return childless_count + sum(counts_by_gene.values())

        return math.prod(count_subtree(index) for index, _ in children[None])

    def _evaluate_guards(self, genes: "Genes", xp: ModuleType) -> Bool[Any, "*rows guards+1"]:
        values = xp.concatenate([slot.get_genes(genes) for slot in self._selectors], axis=-1)
        values = values[..., self._selector_columns.astype(np.int32), None]
        is_satisfied = (values == self._allowed_genes).any(axis=-1)
        is_satisfied = xp.concatenate([is_satisfied, xp.ones_like(is_satisfied[..., :1])], axis=-1)
        for _ in range(self._depth):
            is_satisfied = is_satisfied & is_satisfied[..., self._parent_indices]
        return is_satisfied


def select_genes(
    masks: GeneMasks, if_true: "Genes", if_false: "Genes", xp: ModuleType = jnp
) -> "Genes":
    """Applies `where` to each block. `if_false` may be one individual, without the row axis."""

    def select_block(mask: Any, true_block: Any, false_block: Any) -> Any:
        def select_leaf(true_leaf: Any, false_leaf: Any) -> Any:
            aligned = mask.reshape(mask.shape + (1,) * (true_leaf.ndim - mask.ndim))
            return xp.where(aligned, true_leaf, false_leaf.astype(true_leaf.dtype))

        return jax.tree.map(select_leaf, true_block, false_block)

    return tuple(map(select_block, masks, if_true, if_false))
