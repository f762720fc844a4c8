"""The search space as algorithms see it: operators on populations, for any mix of variables."""

import functools
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from lemjax.spaces.activity import GeneMasks, select_genes
from lemjax.spaces.base import Block, DistanceEstimate
from lemjax.spaces.centring import centre_layout
from lemjax.spaces.layout import Genes, Layout
from lemjax.spaces.mutation import (
    BlockMutation,
    Mutation,
    sample_default_steps,
)
from lemjax.utils.random import Random
from lemjax.utils.tree import count_rows, pytree, static, tree_index
from lemjax.utils.validation import InputError, set_frozen_fields


@pytree
class Space:
    """A validated search space, with the operators that algorithms apply to populations.

    `minimize` builds one itself; it is needed only to call or implement an algorithm directly.
    Construct it outside `jit`. It is a pytree with the bounds as leaves, so spaces that differ only
    in their bounds share compiled code. Its methods take and return populations as `Genes`.

    Attributes:
        blocks: The bounds and operators for each entry of `Genes`.
        layout: The static mapping between points and genes.
        placeholders: One individual, which holds the genes of inactive variables. It is None
            unless the space has conditional variables.

    Example:
        ```python
        space = lj.Space({"x": lj.Real(-5, 5, shape=3), "y": lj.Real(0, 1)})
        population = space.sample(jax.random.key(0), 4)
        points = jax.vmap(space.decode)(population)
        assert points["x"].shape == (4, 3) and points["y"].shape == (4,)
        ```
    """

    blocks: tuple[Block, ...]
    layout: Layout = static()
    placeholders: Genes | None = None

    def __init__(self, variables: PyTree, initial: PyTree = None) -> None:
        """Validates `variables` and groups them into blocks.

        Args:
            variables: A variable, any pytree or dataclass of variables, or another `Space`.
            initial: A point, or a list of points of which the first counts. It gives each `Real`
                with an infinite bound its centre and scale, unless `variables` is a `Space`.

        Raises:
            InputError: If a variable is invalid, needs 64 bits while `jax_enable_x64` is off, or
                has an infinite bound while `initial` is None.
        """
        layout = variables.layout if isinstance(variables, Space) else Layout(variables)
        if layout.float_type != jnp.result_type(float):
            layout = Layout(layout.declaration)
        layout = centre_layout(layout, initial)
        placeholders = layout.activity and jax.device_put(layout.placeholders)
        set_frozen_fields(
            self, blocks=layout.build_blocks(), layout=layout, placeholders=placeholders
        )

    @property
    def size(self) -> int:
        """The number of genes: one per entry of a variable, and one per custom `Variable`."""
        return sum(block.size for block in self.blocks)

    def decode(self, genes: Genes) -> PyTree:
        """Converts one individual to a point. Use `jax.vmap` for a population.

        Args:
            genes: One individual, without the row axis.

        Returns:
            The point as a traced objective receives it, with the structure of the variables.
        """
        return self.layout.decode(genes)

    def sample(self, key: Key[Array, ""] | int, count: int) -> Genes:
        """Draws a population from the initial distribution of each variable.

        Args:
            key: A JAX key or an integer seed.
            count: The number of individuals.

        Returns:
            A population with `count` rows.
        """
        return self.reset_inactive(self._sample_all_genes(Random.of(key), count))

    def cross(self, rng: Random, first: Genes, second: Genes, mask: Bool[Array, " rows"]) -> Genes:
        """Recombines pairs of parents.

        Permutations use order crossover, a custom `Variable` its `crossover`, and all other genes
        uniform crossover. A gene that is active in only one parent comes from that parent.

        Args:
            rng: The random stream.
            first: The first parent of each pair.
            second: The second parent of each pair.
            mask: The rows to recombine. The others copy `first`.

        Returns:
            One offspring per pair.
        """
        first, second = self._fill_inactive(first, second), self._fill_inactive(second, first)
        parts = zip(self.blocks, self._split_by_block(rng), first, second, strict=True)
        offspring = tuple(block.cross(block_rng, a, b, mask) for block, block_rng, a, b in parts)
        return self.reset_inactive(offspring)

    def cross_at_one_point(self, rng: Random, first: Genes, second: Genes) -> Genes:
        """Applies one-point crossover, with the genes in the order of `blocks`.

        A cut inside a permutation or at a custom `Variable` applies that type's own crossover.

        Args:
            rng: The random stream.
            first: The parents that supply the genes before each random cut.
            second: The parents that supply the genes after it.

        Returns:
            One offspring per pair.
        """
        cut_rng, blocks_rng = rng.split(2)
        cut = 1 + cut_rng.randint(max(self.size - 1, 1), count_rows(first))
        first, second = self._fill_inactive(first, second), self._fill_inactive(second, first)
        offspring, offset = [], 0
        parts = zip(self.blocks, self._split_by_block(blocks_rng), first, second, strict=True)
        for block, block_rng, a, b in parts:
            offspring.append(block.cross_at_cut(block_rng, a, b, cut - offset))
            offset += block.size
        return self.reset_inactive(tuple(offspring))

    def mutate(
        self, rng: Random, genes: Genes, mutation: Mutation, mask: Bool[Array, " rows"]
    ) -> Genes:
        """Mutates a population, within the bounds of its variables.

        If a mutation selects another branch of a `Conditional`, that branch's genes are sampled.

        Args:
            rng: The random stream.
            genes: The population.
            mutation: The mutation rate and step size.
            mask: The rows to mutate. The others are unchanged.

        Returns:
            A population with the shapes of `genes`.
        """
        row_count = count_rows(genes)
        step_rng, forced_gene_rng, blocks_rng = rng.split(3)
        is_relative = mutation.relative or mutation.step is None
        step = sample_default_steps(step_rng, row_count) if mutation.step is None else mutation.step
        forced_gene = self._draw_active_gene(forced_gene_rng, genes)
        mutated, offset = [], 0
        parts = zip(self.blocks, self._split_by_block(blocks_rng), genes, strict=True)
        for block, block_rng, block_genes in parts:
            mask_rng, value_rng = block_rng.split(2)
            gene_mask = mask_rng.draw_mask(mutation.rate, row_count, block.size)
            if mutation.one_gene:
                gene_mask |= forced_gene == offset + jnp.arange(block.size)
            gene_mask &= mask[:, None]
            block_mutation = BlockMutation(gene_mask, step, is_relative, mutation.gaussian)
            mutated.append(block.mutate(value_rng, block_genes, block_mutation))
            offset += block.size
        if self.placeholders is None:
            return tuple(mutated)
        samples = self._sample_all_genes(forced_gene_rng.fold(1), row_count)
        return self.reset_inactive(select_genes(self.mark_active(genes), tuple(mutated), samples))

    def mark_active(self, genes: Genes) -> GeneMasks:
        """Finds the genes that are not in an inactive branch of a `Conditional`.

        Args:
            genes: A population, or one individual.

        Returns:
            For each block, a mask with the shape of its genes. That of a permutation or a custom
            `Variable` has one entry per individual. It requires a space with `placeholders`.
        """
        assert self.layout.activity is not None
        return self.layout.activity.mark_active_genes(genes)

    def reset_inactive(self, genes: Genes) -> Genes:
        """Sets the genes of inactive branches to `placeholders`, so that equal points are equal.

        The other methods, and every run, already apply it to the populations that they create.

        Args:
            genes: A population, or one individual.

        Returns:
            The same points.
        """
        return self._fill_inactive(genes, self.placeholders)

    def project(self, genes: Genes, fallback: Genes) -> Genes:
        """Repairs a population that a user's operator may have moved outside the space.

        Numbers are clipped to their bounds and rounded if discrete, and permutations are replaced
        by their ranks. Values of a custom `Variable` are only cast.

        Args:
            genes: The population to repair. Valid genes are unchanged.
            fallback: A valid population of the same shapes. It sets the dtypes, and replaces genes
                that are not finite after clipping.

        Returns:
            A valid population.

        Raises:
            InputError: If the shapes of `genes` and `fallback` differ.
        """
        actual, expected = (jax.tree.map(jnp.shape, tuple(tree)) for tree in (genes, fallback))
        if actual != expected:
            raise InputError(
                f"The algorithm returned genes of shapes {actual}; they must have shapes "
                f"{expected}, with an entry for each block and a row for each point."
            )
        parts = zip(self.blocks, genes, fallback, strict=True)
        return self.reset_inactive(tuple(block.project(new, old) for block, new, old in parts))

    def move_off_bounds(self, genes: Genes) -> Genes:
        """Moves real genes just inside any bound that rounding in the objective could cross.

        Args:
            genes: A population.

        Returns:
            The population, with each real gene moved by at most 1e-5 of its range.
        """
        pairs = zip(self.blocks, genes, strict=True)
        return self.reset_inactive(tuple(block.move_off_bounds(part) for block, part in pairs))

    def distances(self, a: Genes, b: Genes) -> Float[Array, "a_rows b_rows"]:
        """Computes squared distances, with the range of each gene normalised to 1.

        Args:
            a: A population.
            b: Another population.

        Returns:
            The sum of the squared distances from each row of `a` to each row of `b`, over the genes
            that are active in both.
        """
        if self.placeholders is None:
            return self._sum_block_distances(a, b)
        a_masks = self.mark_active(a)

        def compute_column(individual: Genes) -> Float[Array, " a_rows"]:
            masks = tuple(map(operator.and_, a_masks, self.mark_active(individual)))
            rows = select_genes(masks, a, individual)
            return self._sum_block_distances(rows, tree_index(individual, None))[:, 0]

        return jax.vmap(compute_column, out_axes=1)(b)

    def estimate_distances(self, a: Genes, b: Genes) -> DistanceEstimate:
        """Approximates `distances`, with a matrix product for blocks of many ordered genes.

        Args:
            a: A population.
            b: Another population.

        Returns:
            The estimates `d`, and an error scale `r` for each row of `b`, or None if they are
            exact. The error is at most `(size + 8) * eps * (3 * r + 2 * d)`.
        """
        if self.placeholders is not None:
            return self.distances(a, b), None
        parts = zip(self.blocks, a, b, strict=True)
        estimates = [block.estimate_distances(x, y) for block, x, y in parts]
        error_scales = [scale for _, scale in estimates if scale is not None]
        distances = _sum_arrays([block_distances for block_distances, _ in estimates])
        return distances, _sum_arrays(error_scales) if error_scales else None

    def _sum_block_distances(self, a: Genes, b: Genes) -> Float[Array, "a_rows b_rows"]:
        parts = zip(self.blocks, a, b, strict=True)
        return _sum_arrays([block.compute_distances(x, y) for block, x, y in parts])

    def _sample_all_genes(self, rng: Random, count: int) -> Genes:
        pairs = zip(self.blocks, self._split_by_block(rng), strict=True)
        return tuple(block.sample(block_rng, count) for block, block_rng in pairs)

    def _fill_inactive(self, genes: Genes, source: Genes | None) -> Genes:
        if self.placeholders is None or source is None:
            return genes
        return select_genes(self.mark_active(genes), genes, source)

    def _draw_active_gene(self, rng: Random, genes: Genes) -> Int[Array, "rows 1"]:
        """Returns the index of a uniformly drawn active gene for each row."""
        row_count = count_rows(genes)
        if self.placeholders is None:
            return rng.randint(self.size, row_count, 1)
        masks = [
            jnp.broadcast_to(mask.reshape(row_count, -1), (row_count, block.size))
            for block, mask in zip(self.blocks, self.mark_active(genes), strict=True)
        ]
        priorities = jnp.where(jnp.hstack(masks), rng.uniform(row_count, self.size), -1)
        return priorities.argmax(axis=1, keepdims=True)

    def _split_by_block(self, rng: Random) -> list[Random]:
        return [rng, *(rng.fold(i) for i in range(1, len(self.blocks)))]


def get_declaration(space: PyTree) -> PyTree:
    """Returns the pytree of variables of a `Space`, and any other argument unchanged."""
    return space.layout.declaration if isinstance(space, Space) else space


def _sum_arrays(arrays: list[Array]) -> Array:
    # Unlike `sum`, this does not trace an addition of zero.
    return functools.reduce(operator.add, arrays)
