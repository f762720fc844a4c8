"""The trust-region phase: runs a `TrustRegion` on the real genes, with the others held fixed.

A search from the incumbent also moves integers with many values, by rounding, until the region is
too small for their steps. Its models are fitted to the training buffer, which holds the points of
every phase.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lemjax.algorithms.base import Batch
from lemjax.algorithms.lem.config import LEMConfig
from lemjax.algorithms.lem.training_buffer import Examples, TrainingBuffer
from lemjax.local_search.trust_region.models import Samples
from lemjax.local_search.trust_region.region import Box, Region
from lemjax.local_search.trust_region.search import TrustRegion
from lemjax.spaces.layout import Genes
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, tree_broadcast, tree_index, tree_where

_NEIGHBOR_STEP = 1e-5  # as a fraction of the range
# These three are in steps of an integer. A shorter range is widened to the second, so that the
# first region spans several steps.
_MIN_RELAXED_RANGE, _MIN_RELAXED_WIDTH, _MIN_RELAXED_RADIUS = 8, 32, 1
# Of the step, and of any other point, as fractions of its own distance from the center.
_MIN_PENDING_DISTANCES = 0.1, 0.2


@pytree
class TrustRegionPhaseState:
    """One search, with the context in which it started.

    Attributes:
        search: The search's own state.
        start: The starting point, which supplies the genes that are not real.
        is_relaxed: The integer axes that the search moves, or None if the space is all real.
        rival_point: The coordinates of the incumbent at the start.
        rival_loss: Its loss, or `inf` if it is infeasible or is itself the starting point.
    """

    search: TrustRegion
    start: Genes
    is_relaxed: Bool[Array, " dim"] | None
    rival_point: Float[Array, " dim"]
    rival_loss: Float[Array, ""]


def start(
    config: LEMConfig,
    buffer: TrainingBuffer,
    genes: Genes,
    rival_point: Float[Array, " dim"],
    rival_loss: Float[Array, ""],
) -> TrustRegionPhaseState:
    """Starts at `genes`. Unless `buffer` holds that point, it is the first to be evaluated."""
    embedding, is_relaxed = config.embedding, None
    center = embedding.embed(genes)
    if not embedding.is_all_real:
        resolution = embedding.compute_local_resolution(center)
        is_relaxed = (resolution > 0) & (embedding.width >= _MIN_RELAXED_RANGE * resolution)
        is_relaxed &= rival_loss == jnp.inf
    samples = _select_samples(config, genes, is_relaxed, buffer.examples, buffer.is_stored)
    is_stored = buffer.is_stored & (samples.points[0] == center).all(axis=1)
    is_match = is_stored & samples.is_valid[0]
    # A point whose value came without its outputs would not be evaluated again, but a neighbor is.
    lacks_outputs = (is_stored & jnp.isfinite(buffer.examples.fitness.loss)).any() & ~is_match.any()
    box = _get_box(config, genes, is_relaxed, center)
    steps = jnp.where(center < embedding.centre, _NEIGHBOR_STEP, -_NEIGHBOR_STEP) * box.width
    is_real = box.is_free & (embedding.resolution == 0)
    center = jnp.where(lacks_outputs & is_real, box.clip(center + steps), center)
    outputs = jnp.where(is_match.any(), samples.outputs[jnp.argmax(is_match)], jnp.nan)
    search = TrustRegion.start(config.column_layout, box, center, outputs)
    return TrustRegionPhaseState(search, genes, is_relaxed, rival_point, rival_loss)


def ask(
    config: LEMConfig,
    state: TrustRegionPhaseState,
    buffer: TrainingBuffer,
    rng: Random,
    pending: Batch | None = None,
) -> tuple[Genes, TrustRegionPhaseState]:
    """Returns a full batch, of which only the first row needs an evaluation."""
    samples = _select_samples(
        config, state.start, state.is_relaxed, buffer.examples, buffer.is_stored
    )
    points, search = state.search.ask(
        _get_box(config, state.start, state.is_relaxed, state.search.region.center),
        samples,
        config.local_model_size,
        config.batch_size,
        rng,
    )
    if pending is not None:
        points = _skip_pending(
            search.region, points, config.embedding.embed(pending.genes), pending.mask
        )
    genes = config.embedding.write_genes(points, tree_broadcast(state.start, config.batch_size))
    return genes, replace(state, search=search)


def tell(
    config: LEMConfig, state: TrustRegionPhaseState, batch: Examples, mask: Bool[Array, " rows"]
) -> TrustRegionPhaseState:
    samples = _select_samples(config, state.start, state.is_relaxed, batch, mask)
    box = _get_box(config, state.start, state.is_relaxed, state.search.region.center)
    search = state.search.tell(box, samples, state.rival_point, state.rival_loss)
    return _fix_integers(config, replace(state, search=search), box)


def _fix_integers(
    config: LEMConfig, state: TrustRegionPhaseState, box: Box
) -> TrustRegionPhaseState:
    """Fixes the relaxed integers whose steps exceed the region, and restarts at its center.

    If the search has ended, it fixes them all, since rounding has kept the reals from converging.
    """
    if state.is_relaxed is None:
        return state
    search, region = state.search, state.search.region
    resolution = config.embedding.compute_local_resolution(region.center)
    is_relaxed = state.is_relaxed & (region.radii >= _MIN_RELAXED_RADIUS * resolution)
    is_relaxed &= ~search.has_ended
    restarted = TrustRegion.start(search.layout, box, region.center, search.outputs)
    radii = jnp.fmax(region.radii, 0.1 * restarted.region.radii)
    fixed = replace(
        state,
        search=replace(restarted, region=Region.create(region.center, radii)),
        start=config.embedding.write_genes(region.center, state.start),
        is_relaxed=is_relaxed,
    )
    return tree_where((is_relaxed != state.is_relaxed).any() & search.has_outputs, fixed, state)


def _skip_pending(
    region: Region,
    points: Float[Array, "rows dim"],
    pending_points: Float[Array, "pending dim"],
    is_pending: Bool[Array, " pending"],
) -> Float[Array, "rows dim"]:
    """Rotates `points` to start with the first that is not close to a pending point, if any."""
    steps, pending_steps = region.whiten(points), region.whiten(pending_points)
    distances = jnp.linalg.norm(steps[:, None] - pending_steps, axis=2)
    nearest = distances.min(axis=1, where=is_pending, initial=jnp.inf)
    fractions = np.where(np.arange(len(points)) == 0, *_MIN_PENDING_DISTANCES)
    is_distant = nearest >= fractions * jnp.linalg.norm(steps, axis=1)
    return jnp.roll(points, -jnp.argmax(is_distant), axis=0)


def _get_box(
    config: LEMConfig,
    start: Genes,
    is_relaxed: Bool[Array, " dim"] | None,
    center: Float[Array, " dim"],
) -> Box:
    embedding = config.embedding
    is_free = embedding.is_free & (embedding.resolution == 0)
    # An infinite range widens as the search travels, so that a distant optimum takes few steps.
    travel = jnp.where(embedding.has_finite_range, 0, jnp.abs(center - embedding.centre))
    width = embedding.width + 4 * travel
    if is_relaxed is not None:
        is_free |= is_relaxed
        resolution = is_relaxed * embedding.compute_local_resolution(center)
        width = jnp.maximum(width, _MIN_RELAXED_WIDTH * resolution)
    return Box(embedding.low, embedding.high, width, is_free & embedding.mark_active(start))


def _select_samples(
    config: LEMConfig,
    start: Genes,
    is_relaxed: Bool[Array, " dim"] | None,
    examples: Examples,
    mask: Bool[Array, " rows"],
) -> Samples:
    """Keeps the rows of `mask` that have finite outputs, and equal `start` in the fixed genes."""
    embedding, outputs = config.embedding, examples.outputs
    points = embedding.embed(examples.genes)
    measured = [examples.fitness.get_feasible_loss()[:, None]]
    if outputs is not None:
        objectives = outputs.residuals if outputs.residuals.size else examples.fitness.loss[:, None]
        measured = [objectives, _replace_infinite_slack(outputs.constraints)]
    columns = [jnp.concatenate(measured, axis=1)]
    point_sets = points[None]
    if examples.proposed_points is not None and outputs is not None:
        columns.append(_replace_infinite_slack(outputs.a_priori_constraints))
        point_sets = jnp.stack([points, examples.proposed_points])
    is_valid = mask & jnp.stack([jnp.isfinite(part).all(axis=1) for part in columns])
    is_valid = is_valid.at[0].set(is_valid[0] & jnp.isfinite(examples.fitness.loss))
    if is_relaxed is not None:
        distances = embedding.compute_unordered_distances(tree_index(start, None), examples.genes)
        is_equal = (point_sets == embedding.embed(start)) | (embedding.resolution == 0) | is_relaxed
        is_valid &= is_equal.all(axis=2) & (distances == 0)
    return Samples(point_sets, jnp.concatenate(columns, axis=1), is_valid)


def _replace_infinite_slack(constraints: Float[Array, "rows m"]) -> Float[Array, "rows m"]:
    return jnp.where(constraints == -jnp.inf, -1, constraints)
