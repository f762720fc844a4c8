"""A small algorithm with `needs_outputs`, whose diagnostics report what it was told."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import lemjax as lj

COUNTERS = ("known_rows", "unknown_rows", "wrong_rows", "repaired_rows")


@lj.pytree
class OutputSearchState:
    generation: Any
    population: Any
    fitness: lj.Fitness
    counts: Any
    checksum: Any


@lj.pytree
class OutputSearch(lj.Algorithm):
    """Mutates its best points, with random numbers that depend on every output so far."""

    population_size: int = lj.static(default=6)
    sizes: lj.OutputSizes = lj.static(default=lj.OutputSizes())

    needs_outputs = True

    def specialize(self, space, context):
        return replace(self, sizes=context.output_sizes)

    def init(self, space, population, constrained=False):
        fitness = lj.Fitness.create_worst(self.population_size, constrained)
        counts = jnp.zeros(len(COUNTERS), jnp.int32)
        return OutputSearchState(jnp.int32(-1), population, fitness, counts, jnp.uint32(0))

    def ask(self, space, state, key):
        mask = jnp.ones(self.population_size, bool)
        rng = lj.Random.of(jax.random.fold_in(key, state.checksum))
        children = space.mutate(rng, state.population, lj.Mutation(1.0, None, False, True), mask)
        return lj.Batch(
            lj.tree_where(state.generation < 0, state.population, children), mask
        ), state

    def tell(self, space, state, batch, fitness):
        assert (batch.outputs is None) == (not any(self.sizes))
        if batch.outputs is not None:
            state = self._check_outputs(state, batch, fitness)
        rows = lj.tree_concatenate(
            (batch.genes, fitness.mask_rows(batch.mask)), (state.population, state.fitness)
        )
        genes, fitness = lj.tree_index(rows, rows[1].argsort()[: self.population_size])
        return replace(state, generation=state.generation + 1, population=genes, fitness=fitness)

    def get_diagnostics(self, state):
        sizes = {name: jnp.int32(size) for name, size in self.sizes._asdict().items()}
        has_violation = jnp.bool_(state.fitness.violation is not None)
        counts = dict(zip(COUNTERS, state.counts, strict=True))
        return counts | sizes | {"has_violation": has_violation, "checksum": state.checksum}

    def _check_outputs(self, state, batch, fitness):
        constraints, residuals, a_priori = fields = jax.tree.leaves(batch.outputs)
        assert tuple(field.shape[1] for field in fields) == self.sizes
        is_unknown = jnp.isnan(jnp.hstack([constraints, residuals])).any(axis=1)
        has_value = jnp.isfinite(fitness.loss)
        is_right = has_value | (not constraints.size + residuals.size)
        if residuals.size:
            is_right &= jnp.isclose((residuals**2).sum(axis=1), fitness.loss, rtol=1e-4)
        if constraints.size:
            is_right &= (constraints > 0).any(axis=1) == (fitness.violation > 0)
        is_repaired = (a_priori > 0).any(axis=1) & has_value
        flags = jnp.stack([~is_unknown, is_unknown, ~is_unknown & ~is_right, is_repaired])
        signs = (jnp.hstack(fields) > 0) & batch.mask[:, None]
        return replace(
            state,
            counts=state.counts + (flags & batch.mask).sum(axis=1, dtype=jnp.int32),
            checksum=31 * state.checksum + signs.sum(dtype=jnp.uint32),
        )
