"""The incumbent: the best point that a trial has found so far."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lemjax.algorithms.base import State
from lemjax.operators.fitness import Fitness
from lemjax.spaces.layout import Genes
from lemjax.spaces.permutation import PermutationBlock
from lemjax.spaces.space import Space
from lemjax.utils.tree import pytree, tree_take, tree_where

_FLOAT32_TOLERANCE = 4 * 2.0**-23  # relative: four times the machine epsilon
_MAX_RELATIVE_DECREASE = 1000  # in units of the loss's resolution


@pytree
class Incumbent:
    """One point with its fitness.

    Attributes:
        genes: The point.
        fitness: Its fitness: a mean once a noisy point has been reevaluated.
        stderr: The standard error of the loss. It is infinite for a single noisy sample.
        generation: The generation in which the point was found.
        min_loss_gap: The smallest nonzero difference so far between a loss and the incumbent's.
    """

    genes: Genes
    fitness: Fitness
    stderr: Float[Array, ""]
    generation: Int[Array, ""]
    min_loss_gap: Float[Array, ""]

    @property
    def feasible_loss(self) -> Float[Array, ""]:
        return self.fitness.get_feasible_loss()

    def update_incumbent(
        self,
        genes: Genes,
        fitness: Fitness,
        is_new: Bool[Array, " rows"],
        generation: Int[Array, ""],
        noisy: bool,
    ) -> tuple["Incumbent", Bool[Array, ""]]:
        """Returns the best of `self` and the rows marked `is_new`, and whether it is a new row."""
        is_first_value: Bool[Any, ""] = False
        if fitness.violation is not None:
            # A point that was screened out is the incumbent only while no point has a value.
            has_value = is_new & jnp.isfinite(fitness.loss)
            had_value = jnp.isfinite(self.fitness.loss)
            is_new = jnp.where(had_value | has_value.any(), has_value, is_new)
            is_first_value = has_value.any() & ~had_value
        fitness = fitness.mask_rows(is_new)
        best_genes, best_fitness = tree_take((genes, fitness), fitness.argmin())
        is_improved = best_fitness.is_better_than(self.fitness) | is_first_value
        stderr = jnp.asarray(jnp.inf if noisy else 0, float)
        candidate = Incumbent(best_genes, best_fitness, stderr, generation, self.min_loss_gap)
        incumbent = tree_where(is_improved, candidate, self)
        # From the previous incumbent, so that this reduction shares a kernel with the one above.
        gaps = jnp.abs(fitness.loss - self.fitness.loss)
        min_loss_gap = jnp.where(gaps > 0, gaps, jnp.inf).min(initial=self.min_loss_gap)
        return replace(incumbent, min_loss_gap=min_loss_gap), is_improved

    def average_samples(self, samples: Fitness, is_counted: Bool[Array, " rows"]) -> "Incumbent":
        """Sets `fitness` and `stderr` from the finite `samples` that are marked `is_counted`."""
        is_finite = is_counted & jnp.isfinite(samples.loss)
        count = is_finite.sum()
        mean = jax.tree.map(
            lambda leaf: tree_where(is_finite, leaf / count, jnp.zeros(())).sum(axis=0), samples
        )
        mean = mean.mask_rows(count > 0)
        squared_errors = jnp.where(is_finite, samples.loss - mean.loss, 0) ** 2
        stderr = jnp.sqrt(squared_errors.sum() / (count * (count - 1)))
        return tree_where(is_counted.any(), replace(self, fitness=mean, stderr=stderr), self)


def is_at_float32_limit(
    incumbent: Incumbent, state: State, space: Space, first_loss: Float[Array, ""]
) -> Bool[Any, ""]:
    """Whether float32 rounding has stopped the search.

    That is so if the incumbent is at least two generations old, and a tenth of the population
    differs from it only by rounding, in loss or in genes. Equivalent permutations, such as the
    rotations of a tour, also differ so. In a `space` with a permutation and no float genes, the
    rounding must therefore also be significant relative to the decrease from `first_loss`.
    """
    losses, best_loss = state.fitness.loss, incumbent.fitness.loss
    if losses.dtype != jnp.float32:
        return False
    size = len(losses)
    min_count, resolution = max(2, size // 10), _FLOAT32_TOLERANCE * jnp.abs(best_loss)
    # Equal losses alone could be a plateau, so some must have differed in the last digits.
    has_close_loss = (losses <= best_loss + resolution) & (incumbent.min_loss_gap <= resolution)
    has_close_genes, is_distinct = jnp.arange(size) < 2 * min_count, jnp.zeros(size, bool)
    for population_block, incumbent_block in zip(
        jax.tree.leaves(state.population), jax.tree.leaves(incumbent.genes), strict=True
    ):
        genes, best_genes = population_block.reshape(size, -1), incumbent_block.ravel()
        is_close = genes == best_genes
        is_distinct |= ~is_close.all(axis=1)
        if genes.dtype == jnp.float32:
            is_close = jnp.abs(genes - best_genes) <= _FLOAT32_TOLERANCE * jnp.abs(best_genes)
        has_close_genes &= is_close.all(axis=1)
    counts = (jnp.stack([has_close_loss, has_close_genes]) & is_distinct).sum(axis=1)
    is_converged = jnp.isfinite(incumbent.feasible_loss) & (counts.max() >= min_count)
    has_float_genes = any(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(incumbent.genes))
    if not has_float_genes and any(isinstance(block, PermutationBlock) for block in space.blocks):
        is_converged &= first_loss - best_loss <= _MAX_RELATIVE_DECREASE * resolution
    return is_converged & (state.generation - incumbent.generation >= 2)
