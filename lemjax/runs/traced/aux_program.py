"""The `aux` of a traced objective, which is computed only at the points of a result."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from lemjax.runs.objective import check_aux
from lemjax.runs.traced.objective import bind_objective, trace_objective
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.utils.program import Program
from lemjax.utils.random import Random
from lemjax.utils.tree import count_rows, pytree, static, tree_index


@pytree
class AuxArrays:
    """An `aux` pytree as a JAX value. Its strings, which JAX cannot hold, are static.

    Attributes:
        arrays: The other leaves.
        strings: For each leaf, its string, or None if it is the next of `arrays`.
        structure: The structure of the pytree.
    """

    arrays: list[Array]
    strings: tuple[str | None, ...] = static()
    structure: Any = static()

    @staticmethod
    def of(aux: PyTree) -> "AuxArrays":
        leaves, structure = jax.tree.flatten(check_aux(aux))
        strings = tuple(leaf if isinstance(leaf, str) else None for leaf in leaves)
        return AuxArrays([leaf for leaf in leaves if not isinstance(leaf, str)], strings, structure)

    def build_tree(self) -> PyTree:
        arrays = iter(self.arrays)
        return self.structure.unflatten(next(arrays) if s is None else s for s in self.strings)


@pytree
class AuxProgram:
    """Maps a point's variables, a key and `args` to `AuxArrays`."""

    program: Program
    args: list[Array | None]
    space: Space

    @staticmethod
    def of(objective: Callable, args: tuple, space: Space) -> "AuxProgram":
        call_objective, inputs = bind_objective(objective, args, space)

        def compute_aux(variables: list, key: PRNGKeyArray, tracers: list) -> AuxArrays:
            point = space.layout.structure.unflatten(iter(variables))
            return AuxArrays.of(call_objective(point, key, tracers).aux)

        return AuxProgram(trace_objective(compute_aux, inputs), inputs[-1], space)

    def evaluate_point(self, genes: Genes) -> AuxArrays:
        """A noisy objective gives one sample, with a fixed key."""
        return self.program(
            self.space.layout.decode_variables(genes), Random.of(0).key(), self.args
        )

    def list_aux(self, genes: Genes) -> list[PyTree]:
        """Returns the `aux` of each row, with NumPy arrays."""
        count = count_rows(genes)
        # Fronts differ in size, so padding to a power of two bounds the number of compilations.
        padded = tree_index(genes, np.arange(1 << (count - 1).bit_length()) % count)
        rows = jax.device_get(_evaluate_rows(self, padded))
        return [
            replace(rows, arrays=[array[index] for array in rows.arrays]).build_tree()
            for index in range(count)
        ]


@jax.jit
def _evaluate_rows(program: AuxProgram, genes: Genes) -> AuxArrays:
    return jax.lax.map(program.evaluate_point, genes)
