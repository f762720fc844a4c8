"""User-defined variable types, and their adapters to `VariableSpec` and `Block`."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Key, PyTree

from lemjax.spaces.base import Block, BlockGenes, DistanceMatrix, IndivisibleBlock, VariableSpec
from lemjax.spaces.integer import Integer
from lemjax.spaces.mutation import BlockMutation
from lemjax.spaces.ordered import OrderedBlock, OrderedGenes
from lemjax.spaces.real import Real
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, static, tree_where
from lemjax.utils.validation import InputError


class Variable(Protocol):
    """The interface of a user-defined variable type. Only `sample` and `mutate` are required.

    A value is an array, or a pytree of arrays, with fixed shapes and dtypes. The methods take
    single values, and JAX must be able to trace and `vmap` them. The variable counts as one gene.

    Rule learners need numeric attributes. To provide them, define `features`, a dict from names to
    `lj.Real` or `lj.Integer`, and a method `describe(value)` that returns a dict with the value of
    each feature. Values are clipped to the features' bounds.

    Example:
        ```python
        class Direction(lj.Variable):
            def sample(self, key):
                return self.mutate(key, jnp.zeros(3))

            def mutate(self, key, value):
                moved = value + 0.1 * jax.random.normal(key, (3,))
                return moved / jnp.linalg.norm(moved)


        (directions,) = lj.Space(Direction()).sample(0, 4)
        assert directions.shape == (4, 3)
        ```
    """

    @abstractmethod
    def sample(self, key: Key[Array, ""]) -> PyTree:
        """Draws a value for the initial population.

        Args:
            key: A JAX PRNG key.

        Returns:
            A value. The other methods must return the same structure, shapes and dtypes.
        """

    @abstractmethod
    def mutate(self, key: Key[Array, ""], value: PyTree) -> PyTree:
        """Draws a value in the neighbourhood of `value`.

        Args:
            key: A JAX PRNG key.
            value: The parent.

        Returns:
            The mutated value.
        """

    def crossover(self, key: Key[Array, ""], a: PyTree, b: PyTree) -> PyTree:
        """Recombines two values.

        Args:
            key: A JAX PRNG key.
            a: The first parent.
            b: The second parent.

        Returns:
            One offspring. By default it is `a` or `b`, with equal probability.
        """
        return tree_where(jax.random.bernoulli(key), a, b)

    def distance(self, a: PyTree, b: PyTree) -> Float[ArrayLike, ""]:
        """Measures the distance between two values. It is squared before it is added to others.

        Args:
            a: A value.
            b: Another value.

        Returns:
            A scalar from 0 for equal values to about 1 for unrelated ones; NaN counts as infinite.
            By default it is the fraction of entries that differ.
        """
        is_different = jax.tree.map(lambda x, y: jnp.ravel(x != y), a, b)
        return jnp.concatenate(jax.tree.leaves(is_different)).astype(float).mean()


def is_custom_variable(node: object) -> bool:
    """Returns whether `node` implements `Variable`, with or without inheriting from it."""
    methods = (getattr(node, name, None) for name in ("sample", "mutate"))
    return not isinstance(node, type) and all(map(callable, methods))


@pytree
class CustomBlock(IndivisibleBlock):
    """Maps the methods of one `Variable` over the rows of a population.

    Attributes:
        feature_blocks: The blocks of the variable's `features`.
        feature_names: The names of the features in each of those blocks.
    """

    sample_value: Callable = static()
    mutate_value: Callable = static()
    cross_values: Callable = static()
    distance: Callable = static()
    feature_blocks: tuple[OrderedBlock, ...]
    describe_value: Callable | None = static()
    feature_names: tuple[tuple[str, ...], ...] = static()

    @property
    def size(self) -> int:
        return 1

    def sample(self, rng: Random, count: int) -> BlockGenes:
        values = jax.vmap(self.sample_value)(rng.keys(count))
        return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), values)  # drops weak types

    def mutate(self, rng: Random, genes: BlockGenes, mutation: BlockMutation) -> BlockGenes:
        mutated = jax.vmap(self.mutate_value)(rng.keys(len(mutation.mask)), genes)
        return tree_where(mutation.mask[:, 0], _cast_like(genes, mutated, "mutate"), genes)

    def cross(
        self, rng: Random, first: BlockGenes, second: BlockGenes, mask: Bool[Array, " rows"]
    ) -> BlockGenes:
        offspring = jax.vmap(self.cross_values)(rng.keys(len(mask)), first, second)
        return tree_where(mask, _cast_like(first, offspring, "crossover"), first)

    def compute_distances(self, a: BlockGenes, b: BlockGenes) -> DistanceMatrix:
        return compute_pairwise_distances(self.distance, a, b) ** 2

    def compute_features(self, genes: BlockGenes) -> list[OrderedGenes]:
        """Returns the features of each row, as the genes of each of `feature_blocks`."""
        assert self.describe_value is not None
        features, tables = jax.vmap(self.describe_value)(genes), []
        for block, names in zip(self.feature_blocks, self.feature_names, strict=True):
            parts = [features[n] for n in names if isinstance(features, dict) and n in features]
            parts = [part.reshape(len(part), -1).astype(block.low.dtype) for part in parts]
            if sum(part.shape[1] for part in parts) != block.size:
                raise InputError(
                    f"describe must return a dict with the features {list(names)}, each in its "
                    "declared shape."
                )
            tables.append(jnp.clip(jnp.concatenate(parts, axis=1), block.low, block.high))
        return tables


def compute_pairwise_distances(
    distance: Callable, a: PyTree, b: PyTree
) -> Float[Array, "a_rows b_rows"]:
    """Applies a user's `distance` to every pair of rows. NaN becomes infinity."""

    def compute_distance(x: PyTree, y: PyTree) -> Float[Array, ""]:
        value = jnp.asarray(distance(x, y), float)
        if value.shape:
            raise InputError(f"distance returned shape {value.shape}; return a scalar.")
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    return jax.vmap(jax.vmap(compute_distance, (None, 0)), (0, None))(a, b)


def _cast_like(parents: BlockGenes, offspring: BlockGenes, method_name: str) -> BlockGenes:
    """Casts `offspring` to the dtypes of `parents`, after checking that they are compatible."""

    def describe_leaves(tree: BlockGenes) -> PyTree:
        return jax.tree.map(
            lambda leaf: (leaf.shape[1:], jnp.issubdtype(leaf.dtype, jnp.floating)), tree
        )

    if describe_leaves(parents) != describe_leaves(offspring):
        raise InputError(
            f"A variable's {method_name} must return the same shapes and dtypes as its sample."
        )
    return jax.tree.map(lambda old, new: new.astype(old.dtype), parents, offspring)


@dataclass(frozen=True, eq=False)
class CustomVariable(VariableSpec):
    """Adapts a user's `Variable` to `VariableSpec`. Its genes are the values themselves."""

    variable: Any
    shape: tuple[int, ...] = ()

    @property
    def block_key(self) -> None:
        return None

    def validate(self) -> "CustomVariable":
        _ = self.feature_groups  # raises now, while `Layout` can name the variable
        return self

    @functools.cached_property
    def feature_groups(self) -> list[dict[str, VariableSpec]]:
        """The validated features by name, in one dict for each block that they share."""
        features = getattr(self.variable, "features", {})
        has_describe = callable(getattr(self.variable, "describe", None))
        if features and not (
            has_describe
            and isinstance(features, Mapping)
            and all(isinstance(feature, Real | Integer) for feature in features.values())
        ):
            raise InputError(
                "features must be a dict of lj.Real and lj.Integer, and requires a describe method."
            )
        groups: dict[Hashable, dict[str, VariableSpec]] = {}
        for name, feature in features.items():
            validated = feature.validate()
            if isinstance(validated, Real) and validated.needs_centre:
                raise InputError(f"features[{name!r}] has an infinite bound; use finite bounds.")
            groups.setdefault(feature.block_key, {})[name] = validated
        return list(groups.values())

    def get_decoding_key(self) -> Hashable:
        return "CustomVariable"

    def describe_encoding(self) -> tuple:
        leaves = jax.tree.leaves(self.infer_value_shapes())
        return "Variable", [(leaf.shape, leaf.dtype.name) for leaf in leaves]

    def build_block(self, variables: Sequence["CustomVariable"]) -> Block:
        def get_method(name: str) -> Callable:
            # A variable that does not inherit from `Variable` still gets its default methods.
            method = getattr(self.variable, name, None)
            return method or getattr(Variable, name).__get__(self.variable)

        groups: list[list[Any]] = [list(group.values()) for group in self.feature_groups]
        return CustomBlock(
            get_method("sample"),
            get_method("mutate"),
            get_method("crossover"),
            get_method("distance"),
            feature_blocks=tuple(group[0].build_block(group) for group in groups),
            describe_value=self.variable.describe if groups else None,
            feature_names=tuple(map(tuple, self.feature_groups)),
        )

    def create_placeholder(self) -> PyTree:
        with jax.ensure_compile_time_eval():
            return jax.device_get(self.variable.sample(Random.of(0).key()))

    def decode(self, genes: BlockGenes) -> PyTree:
        return genes

    def decode_on_host(self, genes: BlockGenes) -> PyTree:
        return jax.tree.map(np.array, genes)

    def matches_shape(self, value: Any) -> bool:
        expected = self.infer_value_shapes()
        treedef: Any = jax.tree.structure(expected)
        shapes = list(map(np.shape, treedef.flatten_up_to(value)))
        return shapes == [leaf.shape for leaf in jax.tree.leaves(expected)]

    def encode(self, values: Sequence[Any]) -> BlockGenes:
        def stack_leaves(spec: jax.ShapeDtypeStruct, *leaves: Any) -> np.ndarray:
            return np.array(leaves, spec.dtype).reshape(len(values), *spec.shape)

        expected = self.infer_value_shapes()
        try:
            return jax.tree.map(stack_leaves, expected, *values)
        except (ValueError, TypeError):
            raise InputError(f"a value must match the result of sample, {expected}.") from None

    def infer_value_shapes(self) -> PyTree:
        """Returns one value's structure, with a `jax.ShapeDtypeStruct` for each leaf."""
        return jax.eval_shape(lambda: self.variable.sample(Random.of(0).key()))
