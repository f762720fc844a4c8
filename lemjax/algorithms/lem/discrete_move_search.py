"""The search on any discrete space: an iterated local search that is led by a `MoveModel`.

Each round samples moves of one type from the current point, and evaluates those that the model
gives the highest probability of a typical gain. `discrete_moves` defines the moves,
`discrete_selection` chooses their type, `discrete_model` predicts their effect, and `discrete_walk`
decides which point follows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from lemjax.algorithms.base import Batch, OutputSizes
from lemjax.algorithms.lem.discrete_model import MoveModel
from lemjax.algorithms.lem.discrete_moves import (
    MOVE_ID_COUNT,
    PERMUTATION_MOVE_TYPES,
    MoveFeatures,
    Moves,
    Neighbourhood,
    Proposal,
)
from lemjax.algorithms.lem.discrete_selection import MoveSelector
from lemjax.algorithms.lem.discrete_walk import Point, Walk
from lemjax.operators.deduplication import hash_rows
from lemjax.operators.fitness import Fitness
from lemjax.utils.indexing import compact_indices, find_first
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree, tree_index, tree_take, tree_where
from lemjax.utils.xla import prevent_fusion

_MAX_CANDIDATE_COUNT = 256  # moves that are scored in a round
_HOST_PROPOSAL_ROUNDS = 12  # for how long a point that was drawn ahead is recognised
_VISITED_TABLE_SIZE = 8192
_MAX_CONSTRAINT_COLUMNS = 16  # of each kind
_FAILURES_PER_ROW = 8  # a batch grows with the failures, so it wastes about this inverse fraction
_GAIN_MARGIN = 3.0  # moves are ranked by their probability of this multiple of the mean gain
_LOSS_DEVIATIONS, _CONSTRAINT_DEVIATIONS = 3.0, 1.0  # widths of the optimistic bounds
_TIE_BREAK_NOISE = 1e-3

_MoveValues = Float[Array, " moves"]


@pytree
class _Proposals:
    """The moves behind proposed points, newest first. The last axis of each array is the points.

    Attributes:
        point_hash: The hash of the point, or 0 for padding.
        features: The features of its move.
        type_index: The type of its move.
        visit_index: The `Walk.visit_index` of the point from which it moved.
        origin_outputs: That point's `Point.outputs`.
    """

    point_hash: UInt32[Array, "*points"]
    features: MoveFeatures
    type_index: Int[Array, "*points"]
    visit_index: Int[Array, "*points"]
    origin_outputs: Float[Array, " columns *points"]


@pytree
class MoveSearchState:
    """The state of `MoveSearch`.

    Attributes:
        walk: The current point and its recent history.
        selector: The success of each move type.
        type_index: The move type of this round.
        model: The learner, or None.
        visited_hashes: A direct-mapped table of the hashes of evaluated points.
        last_visits: By move identifier, the `Walk.visit_index` at which it was last tried, or -1.
        proposals: The latest proposals.
        skipped_move_ids: The moves that the last `ask` skipped because their points were visited.
            Padding is `MOVE_ID_COUNT`.
        next_loss_bound: An optimistic loss for the best move that the last `ask` left out. It is
            infinite if there is none, or if that move is expected to change the violation.
        rng: The stream of this round's candidates, which all its alternative batches share.
        next_rng: The stream that the last `ask` provided for `tell`.
        rejection_count: The consecutive points that violated the a priori constraints.
    """

    walk: Walk
    selector: MoveSelector
    type_index: Int[Array, ""]
    model: MoveModel | None
    visited_hashes: UInt32[Array, " table_size"]
    last_visits: Int[Array, " move_ids"]
    proposals: _Proposals
    skipped_move_ids: Int[Array, " rows"]
    next_loss_bound: Float[Array, ""]
    rng: Random
    next_rng: Random
    rejection_count: Int[Array, ""]

    @property
    def vector(self) -> Int[Array, " genes"]:
        return self.walk.current.vector

    @property
    def restart_count(self) -> Int[Array, ""]:
        return self.walk.restart_count


class MoveSearch(NamedTuple):
    """The pure steps of the search.

    Attributes:
        neighbourhood: The encoding of the space, and its moves.
        row_count: The number of ranked rows in a proposal.
        is_on_host: Whether the objective runs on the host.
        has_model: Whether a `MoveModel` ranks the moves.
        output_sizes: The number of constraints.
        is_constrained: Whether a `Fitness` has a violation.
    """

    neighbourhood: Neighbourhood
    row_count: int
    is_on_host: bool
    has_model: bool
    output_sizes: OutputSizes
    is_constrained: bool

    def init(self, vector: Int[Array, " genes"]) -> MoveSearchState:
        neighbourhood, zero, constrained = self.neighbourhood, jnp.int32(0), self.is_constrained
        type_count, column_count = len(neighbourhood.move_types), self._count_columns(constrained)
        worst = Fitness.create_worst((), constrained)
        walk = Walk.create(Point(vector, worst, jnp.full(column_count, jnp.nan, float)))
        count = self.row_count * (_HOST_PROPOSAL_ROUNDS if self.is_on_host else 1)
        _, features = jax.eval_shape(
            lambda: neighbourhood.sample_moves(Random.of(0), zero, vector, count)
        )
        rng = Random(jnp.zeros(2, jnp.uint32))
        return MoveSearchState(
            walk=walk,
            selector=MoveSelector.create(neighbourhood.move_types, constrained),
            type_index=zero,
            model=(
                MoveModel.create(neighbourhood.feature_count, type_count, column_count)
                if self.has_model
                else None
            ),
            visited_hashes=jnp.zeros(_VISITED_TABLE_SIZE, jnp.uint32),
            last_visits=jnp.full(MOVE_ID_COUNT, -1, jnp.int32),
            proposals=_create_proposals(
                walk, zero, jnp.zeros(count, jnp.uint32), jax.tree.map(jnp.zeros_like, features)
            ),
            skipped_move_ids=jnp.zeros(self.row_count, jnp.int32),
            next_loss_bound=jnp.zeros(()),
            rng=rng,
            next_rng=rng,
            rejection_count=zero,
        )

    def ask(
        self,
        state: MoveSearchState,
        incumbent: Int[Array, " genes"],
        restart_rng: Random,
        tell_rng: Random,
        min_count: Int[Array, ""],
        round_count: Callable[[Int[Array, ""]], Int[Array, ""]],
    ) -> tuple[Proposal, MoveSearchState]:
        """Proposes the best untried moves, or in a restart perturbations of `incumbent`.

        `min_count` and `round_count` are as in `BitSearch.ask`.
        """
        neighbourhood, walk, size = self.neighbourhood, state.walk, self.row_count
        moves, features, is_open, loss_bounds = self._rank_moves(state)
        vectors = jax.vmap(Moves.apply_to, (0, None))(
            tree_index(moves, slice(size)), walk.current.vector
        )
        vectors = _perturb_incumbent(neighbourhood, state, restart_rng, incumbent, vectors)

        hashes, index = hash_rows((vectors,)), np.arange(size, dtype=np.int32)
        is_visited = tree_take(state.visited_hashes, _locate_hash(hashes)) == hashes
        is_repeat = ((hashes == hashes[:, None]) & (index < index[:, None])).any(axis=1)
        is_new = (is_open[:size] | walk.needs_restart) & ~is_visited & ~is_repeat
        order = compact_indices(is_new, size)
        new_count, source = is_new.sum(dtype=jnp.int32), jnp.maximum(order, 0)
        count = round_count(self._count_rows(state, min_count, new_count))

        has_move = (order >= 0) & ~walk.needs_restart
        proposals = _create_proposals(
            walk,
            state.type_index,
            jnp.where(has_move, tree_take(hashes, source), 0),
            _take_last_axis(features, source),
        )
        # The entry after the ranked rows stands for all the remaining moves.
        next_index = jnp.where(count < new_count, tree_take(source, count.clip(max=size - 1)), size)
        state = replace(
            state,
            proposals=jax.tree.map(
                lambda new, old: jnp.concatenate([new, old[..., :-size]], axis=-1),
                proposals,
                state.proposals,
            ),
            skipped_move_ids=jnp.where(
                is_open[:size] & is_visited, features.move_id[:size], MOVE_ID_COUNT
            ),
            next_loss_bound=tree_take(loss_bounds, next_index),
            next_rng=tell_rng.fold(0),
        )
        return Proposal(tree_take(vectors, source), new_count, count), state

    def tell(
        self, state: MoveSearchState, batch: Batch, fitness: Fitness, incumbent: Fitness
    ) -> tuple[MoveSearchState, Int[Array, " move_types+1"]]:
        """Observes a batch, given the best fitness before it as `incumbent`.

        Returns:
            The state, and the number of these points for each move type, and last of random ones.
        """
        neighbourhood, selector = self.neighbourhood, state.selector
        count = batch.mask.sum(dtype=jnp.int32)
        outputs = self._join_columns(batch, fitness)
        visit_index, was_restart = state.walk.visit_index, state.walk.needs_restart

        def observe_row(row: Int[Array, ""], carry: tuple) -> tuple:
            genes, row_fitness, row_outputs = tree_take((batch.genes, fitness, outputs), row)
            point = Point(neighbourhood.encode(genes), row_fitness, row_outputs)
            state, is_stale = _observe_point(carry[0], point, row.clip(max=self.row_count - 1))
            return state, carry[1] | is_stale

        last_visits = state.last_visits.at[state.skipped_move_ids].set(visit_index, mode="drop")
        state, has_stale_row = jax.lax.fori_loop(
            jnp.int32(0), count, observe_row, (replace(state, last_visits=last_visits), False)
        )

        end_uniform, type_uniform = state.next_rng.uniform(2)
        is_type = np.arange(len(selector.move_types)) == state.type_index
        is_exhausted = state.walk.outperforms(state.next_loss_bound) & ~has_stale_row
        selector = replace(
            state.selector, is_exhausted=selector.is_exhausted | (is_type & is_exhausted)
        )
        walk = state.walk.advance(selector.is_local_optimum(end_uniform), incumbent)
        is_same_point = (walk.visit_index == visit_index) & ~walk.needs_restart
        selector = replace(selector, is_exhausted=selector.is_exhausted & is_same_point)

        state = replace(
            state,
            walk=walk,
            selector=selector,
            type_index=selector.sample_type(type_uniform),
            rng=state.next_rng,
        )
        return state, count * jnp.append(is_type & ~was_restart, was_restart)

    def _rank_moves(
        self, state: MoveSearchState
    ) -> tuple[Moves, MoveFeatures, Bool[Array, " rows+1"], Float[Array, " rows+1"]]:
        """Returns the best moves in order, which of them may be tried, and their loss bounds."""
        neighbourhood, walk, (move_rng, noise_rng) = (
            self.neighbourhood,
            state.walk,
            state.rng.split(2),
        )
        count = neighbourhood.size * max(neighbourhood.size, neighbourhood.max_value_count)
        count = max(min(count, _MAX_CANDIDATE_COUNT), self.row_count + 1)
        moves, features = neighbourhood.sample_moves(
            move_rng, state.type_index, walk.current.vector, count
        )
        last_visits, noise = (
            tree_take(state.last_visits, features.move_id),
            noise_rng.uniform(count),
        )
        # Without an accurate model, the least recently tried move is first.
        keys = jnp.arcsinh(last_visits - walk.visit_index + noise)
        loss_bounds = jnp.full(count, -jnp.inf)
        if state.model is not None:
            mean, deviation = prevent_fusion(
                state.model.predict(state.type_index, features, walk.step)
            )
            # For value genes, even an inaccurate model ranks better than that order does.
            is_value_move = state.type_index >= len(PERMUTATION_MOVE_TYPES) * (
                neighbourhood.item_count > 0
            )
            keys, loss_bounds = tree_where(
                is_value_move | state.model.is_accurate(state.type_index),
                _score_losses(walk, mean[:, 0], deviation[:, 0], noise),
                (keys, loss_bounds),
            )
            if mean.shape[1] > 1:
                keys, loss_bounds = _penalize_violations(walk, mean, deviation, keys, loss_bounds)
        is_open = moves.is_valid & (last_visits != walk.visit_index)
        keys = jnp.where(is_open, -keys, -jnp.inf).astype(jnp.float32)
        negated_keys, order = jax.lax.top_k(keys, self.row_count + 1)
        is_open = negated_keys > -jnp.inf
        loss_bounds = jnp.where(is_open, tree_take(loss_bounds, order), jnp.inf)
        return tree_take(moves, order), _take_last_axis(features, order), is_open, loss_bounds

    def _count_rows(
        self, state: MoveSearchState, min_count: Int[Array, ""], new_count: Int[Array, ""]
    ) -> Int[Array, ""]:
        # Rejected points cost no evaluations, but a run ends after too many rounds without one.
        count = 1 + state.rejection_count // _FAILURES_PER_ROW
        count = jnp.maximum(count, jnp.minimum(min_count, new_count))
        if self.is_on_host:
            return count
        count = jnp.maximum(count, state.walk.failure_count // _FAILURES_PER_ROW)
        return jnp.minimum(count, jnp.maximum(new_count, state.walk.needs_restart))

    def _count_columns(self, constrained: bool) -> int:
        sizes = self.output_sizes.constraints, self.output_sizes.a_priori_constraints
        return 1 + (sum(min(size, _MAX_CONSTRAINT_COLUMNS) for size in sizes) or constrained)

    def _join_columns(self, batch: Batch, fitness: Fitness) -> Float[Array, "rows columns"]:
        """Returns the loss and the constraints, or without `Batch.outputs` the violation."""
        parts = [fitness.loss[:, None]]
        if self._count_columns(constrained=False) > 1:
            assert batch.outputs is not None
            outputs = batch.outputs.constraints, batch.outputs.a_priori_constraints
            parts += map(_merge_constraints, outputs)
        elif fitness.violation is not None:
            parts.append(fitness.violation[:, None])
        return jnp.concatenate(parts, axis=1)


def _score_losses(
    walk: Walk, mean: _MoveValues, deviation: _MoveValues, noise: _MoveValues
) -> tuple[_MoveValues, _MoveValues]:
    """Returns each move's sort key, lowest first, and its value of `next_loss_bound`."""
    z_scores = (mean + _GAIN_MARGIN * walk.mean_gain) / deviation
    keys = jnp.arcsinh(jnp.where(jnp.isfinite(z_scores), z_scores, 0) + _TIE_BREAK_NOISE * noise)
    loss_bounds = walk.current.outputs[0] + mean - _LOSS_DEVIATIONS * deviation
    return keys, jnp.where(jnp.isfinite(loss_bounds), loss_bounds, -jnp.inf)


def _penalize_violations(
    walk: Walk,
    mean: Float[Array, "moves columns"],
    deviation: Float[Array, "moves columns"],
    keys: _MoveValues,
    loss_bounds: _MoveValues,
) -> tuple[_MoveValues, _MoveValues]:
    """Adjusts the results of `_score_losses` for each move's predicted violation."""
    outputs = walk.current.outputs
    constraints = jnp.where(jnp.isfinite(outputs[1:]), outputs[1:], -jnp.inf)
    predicted = jnp.maximum(constraints + (mean - _CONSTRAINT_DEVIATIONS * deviation)[:, 1:], 0)
    violation = predicted.sum(axis=1)
    increase = (predicted - jnp.maximum(constraints, 0)).sum(axis=1)
    # The violation takes precedence over the other keys, whose magnitude is below 1,000.
    keys += jnp.where(violation > 0, 2e3 + 1e4 * (violation / violation.max()), 0)
    return keys, jnp.where(increase == 0, loss_bounds, jnp.where(increase > 0, jnp.inf, -jnp.inf))


def _perturb_incumbent(
    neighbourhood: Neighbourhood,
    state: MoveSearchState,
    rng: Random,
    incumbent: Int[Array, " genes"],
    vectors: Int[Array, "rows genes"],
) -> Int[Array, "rows genes"]:
    """Returns independent perturbations of `incumbent` if a restart is due, or else `vectors`."""
    walk, (length_rng, move_rng) = state.walk, rng.split(2)

    def apply_random_move(rng: Random, vector: Int[Array, " genes"]) -> Int[Array, " genes"]:
        moves, _ = neighbourhood.sample_moves(rng, state.type_index, vector, 1)
        return tree_index(moves, 0).apply_to(vector)

    def perturb_rows(index: Int[Array, ""], rows: Array) -> Array:
        rngs = jax.vmap(move_rng.fold)(index * len(rows) + np.arange(len(rows), dtype=np.int32))
        return jax.vmap(apply_random_move)(rngs, rows)

    length = walk.needs_restart * walk.sample_perturbation_length(length_rng.uniform(1)[0])
    start = jnp.where(walk.needs_restart, incumbent, vectors)
    return jax.lax.fori_loop(jnp.int32(0), length, perturb_rows, start)


def _observe_point(
    state: MoveSearchState, point: Point, asked_index: Int[Array, ""]
) -> tuple[MoveSearchState, Bool[Array, ""]]:
    """Records one evaluated point, and returns whether it came from an outdated proposal.

    The point is identified by its hash, since a caller may evaluate others than it was asked for.
    If it is a repeat or no proposal matches, it is taken to replace the one at `asked_index`.
    """
    walk, (point_hash,) = state.walk, hash_rows((point.vector[None],))
    index = find_first(state.proposals.point_hash == point_hash)
    is_repeat = tree_take(state.visited_hashes, _locate_hash(point_hash)) == point_hash
    is_known = (index < len(state.proposals.point_hash)) & ~is_repeat
    proposal = _take_last_axis(state.proposals, jnp.where(is_known, index, asked_index))
    is_stale = is_known & ((proposal.visit_index != walk.visit_index) | walk.needs_restart)
    model, features = state.model, proposal.features
    if model is not None:
        change = jnp.where(is_known, point.outputs - proposal.origin_outputs, jnp.nan)
        model = model.update(proposal.type_index, features, walk.step, change)
    is_rejected = point.fitness.violates_a_priori_constraint()
    is_free = is_rejected & ~walk.current.fitness.violates_a_priori_constraint()
    must_improve = is_stale | (is_repeat & ~walk.needs_restart)
    tried_id = jnp.where(is_stale, MOVE_ID_COUNT, features.move_id)
    state = replace(
        state,
        walk=walk.record_point(point, must_improve),
        selector=state.selector.record_reward(
            proposal.type_index, walk.compute_reward(point.fitness), is_known & ~is_stale & ~is_free
        ),
        model=model,
        visited_hashes=state.visited_hashes.at[_locate_hash(point_hash)].set(point_hash),
        last_visits=state.last_visits.at[tried_id].set(walk.visit_index, mode="drop"),
        rejection_count=is_rejected * (state.rejection_count + 1),
    )
    return state, is_stale


def _create_proposals(
    walk: Walk, type_index: Int[Array, ""], hashes: UInt32[Array, " points"], features: MoveFeatures
) -> _Proposals:
    shared = type_index, walk.visit_index, walk.current.outputs
    return _Proposals(
        hashes, features, *(jnp.repeat(a[..., None], len(hashes), -1) for a in shared)
    )


def _merge_constraints(constraints: Float[Any, "rows entries"]) -> Float[Array, "rows columns"]:
    """Above the limit, a column is a group's total violation, or if feasible its largest entry."""
    row_count, entry_count = constraints.shape
    if entry_count <= _MAX_CONSTRAINT_COLUMNS:
        return constraints
    padding = (0, 0), (0, -entry_count % _MAX_CONSTRAINT_COLUMNS)
    groups = jnp.pad(constraints, padding, constant_values=-jnp.inf)
    groups = groups.reshape(row_count, -1, _MAX_CONSTRAINT_COLUMNS)
    return jnp.maximum(groups, 0).sum(axis=1) + jnp.minimum(groups.max(axis=1), 0)


def _locate_hash(hashes: UInt32[Array, "*points"]) -> Int[Array, "*points"]:
    return (hashes % _VISITED_TABLE_SIZE).astype(jnp.int32)


def _take_last_axis[T](tree: T, index: Int[Array, "*points"]) -> T:
    return jax.tree.map(lambda leaf: jnp.take(leaf, index, axis=-1, mode="clip"), tree)
