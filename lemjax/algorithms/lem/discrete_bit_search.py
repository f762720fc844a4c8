"""The search on unconstrained bit strings: descents and tabu searches, led by a `FlipModel`.

Both start near the incumbent, and they alternate so that each gets half of the evaluations. Each
evaluates the flip with the lowest optimistic change in loss, and steps to the first neighbour that
is no worse. Once no flip is promising, a descent ends, and a tabu search takes its best step
uphill. A step or a restart to a point whose loss is stored needs no evaluation.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from lemjax.algorithms.base import Batch
from lemjax.algorithms.lem.discrete_flip_model import Bits, FlipModel, Predictions
from lemjax.algorithms.lem.discrete_moves import Neighbourhood, Proposal
from lemjax.operators.fitness import Fitness
from lemjax.utils.indexing import find_first
from lemjax.utils.random import Random, mix_bits
from lemjax.utils.tree import pytree, tree_take, tree_where

MAX_BIT_COUNT = 128  # at 256 bits and more, `MoveSearch` did about as well

_LOSS_TABLE_SIZE = 8192
_MAX_FREE_MOVES = 12  # steps and restarts in one round
_FAILURES_PER_ROW = 32  # a traced batch gains a row for this many points without a step
_DEVIATIONS = 2.0  # the width of an optimistic bound
# A flip is preferred by this many mean steps, if its bit has not changed for one step per bit.
_TABU_AGE_WEIGHT, _DESCENT_AGE_WEIGHT = 0.8, 0.08
_MAX_TENURE_PER_BIT, _MAX_STALL_PER_BIT = 0.1, 0.8  # steps
_PERTURBATION_GROWTH = 0.15  # flips per restart since the incumbent improved
_STEP_WINDOW = 14  # steps that changed the loss

# A sort key is a value of smaller magnitude than half the spacing, plus one of these offsets.
_ACCEPTED, _UNOBSERVED, _TABU, _UNPROMISING, _TIER_SPACING = -400, -200, 200, 400, 200
_MAX_KEY_ARGUMENT = 9e7  # its fourth root is below half the spacing


@pytree
class _LossTable:
    """A direct-mapped table of the losses of evaluated points, by their `_hash_bits`."""

    hashes: UInt32[Array, " slots"]
    losses: Float[Array, " slots"]

    def insert_loss(self, point: Bits, loss: Float[Array, ""]) -> "_LossTable":
        point_hash = _hash_bits(point)
        slot = _locate_hash(point_hash)
        return _LossTable(self.hashes.at[slot].set(point_hash), self.losses.at[slot].set(loss))

    def get_loss(self, point: Bits) -> Float[Array, ""]:
        """Returns NaN unless the point is stored."""
        return self._get_losses(_hash_bits(point))

    def get_neighbour_losses(self, point: Bits) -> Float[Array, " bits"]:
        """Returns `get_loss` after a flip of each bit."""
        terms = _create_hash_terms(len(point))
        return self._get_losses(_hash_bits(point) + jnp.where(point, -terms, terms))

    def _get_losses(self, hashes: UInt32[Array, "*points"]) -> Float[Array, "*points"]:
        entries = tree_take(self, _locate_hash(hashes))
        return jnp.where(entries.hashes == hashes, entries.losses, jnp.nan)


@pytree
class _Trajectory:
    """The current point, and the memory that decides where to go from it.

    Attributes:
        point: The current point.
        loss: Its loss. It is NaN until it is requested, and then infinite until it is told.
        neighbour_losses: The same after a flip of each bit.
        predictions: The model's predictions at `point`.
        incumbent: The latest point with the lowest loss.
        incumbent_loss: That loss.
        ages: The steps since each bit changed.
        tenures: For how many more steps each bit is tabu, if positive.
        is_tabu_search: Whether this is a tabu search rather than a descent.
        evaluation_balance: The evaluations of the descents, minus those of the tabu searches.
        failure_count: The evaluations since `point` changed.
        stall_count: The steps since a tabu search improved `incumbent`, or a descent `point`.
        restart_count: The number of restarts, or -1 before the initial population.
        failed_restart_count: The restarts since `incumbent_loss` decreased.
        mean_step: The moving average of the steps' absolute changes in loss, apart from ties.
        step_count: The number of changes in that average, up to `_STEP_WINDOW`.
    """

    point: Bits
    loss: Float[Array, ""]
    neighbour_losses: Float[Array, " bits"]
    predictions: Predictions
    incumbent: Bits
    incumbent_loss: Float[Array, ""]
    ages: Int[Array, " bits"]
    tenures: Int[Array, " bits"]
    is_tabu_search: Bool[Array, ""]
    evaluation_balance: Int[Array, ""]
    failure_count: Int[Array, ""]
    stall_count: Int[Array, ""]
    restart_count: Int[Array, ""]
    failed_restart_count: Int[Array, ""]
    mean_step: Float[Array, ""]
    step_count: Int[Array, ""]


@pytree
class BitSearchState:
    """The state of `BitSearch`.

    Attributes:
        trajectory: The current point and its recent history.
        model: The learner.
        table: The losses of evaluated points.
        keys: The result of `_rank_flips` for `trajectory`.
        rng: The stream that the last `ask` provided for `tell`.
    """

    trajectory: _Trajectory
    model: FlipModel
    table: _LossTable
    keys: Float[Array, " bits"]
    rng: Random

    @property
    def vector(self) -> Int[Array, " bits"]:
        return self.trajectory.point.astype(jnp.int32)

    @property
    def restart_count(self) -> Int[Array, ""]:
        return self.trajectory.restart_count


class BitSearch(NamedTuple):
    """The pure steps of the search.

    Attributes:
        neighbourhood: The encoding of the space.
        row_count: The number of ranked rows in a proposal.
        is_on_host: Whether the objective runs on the host.
        has_model: Whether the model learns interactions.
    """

    neighbourhood: Neighbourhood
    row_count: int
    is_on_host: bool
    has_model: bool

    def init(self, vector: Int[Array, " bits"]) -> BitSearchState:
        size, zero, infinity = len(vector), jnp.int32(0), jnp.full((), jnp.inf, float)
        model, predictions = FlipModel.create(size, self.has_model)
        trajectory = _Trajectory(
            point=vector > 0,
            loss=infinity,
            neighbour_losses=jnp.full(size, jnp.nan, float),
            predictions=predictions,
            incumbent=vector > 0,
            incumbent_loss=infinity,
            ages=jnp.zeros(size, jnp.int32),
            tenures=jnp.zeros(size, jnp.int32),
            is_tabu_search=jnp.bool_(False),
            evaluation_balance=zero,
            failure_count=zero,
            stall_count=zero,
            restart_count=zero - 1,
            failed_restart_count=zero,
            mean_step=jnp.zeros(()),
            step_count=zero,
        )
        table = _LossTable(
            jnp.zeros(_LOSS_TABLE_SIZE, jnp.uint32), jnp.full(_LOSS_TABLE_SIZE, jnp.nan, float)
        )
        keys, rng = jnp.full(size, jnp.inf, float), Random(jnp.zeros(2, jnp.uint32))
        return BitSearchState(trajectory, model, table, keys, rng)

    def ask(
        self,
        state: BitSearchState,
        rng: Random,
        min_count: Int[Array, ""],
        round_count: Callable[[Int[Array, ""]], Int[Array, ""]],
    ) -> tuple[Proposal, BitSearchState]:
        """Proposes the current point if its loss is unknown, and then its best unknown neighbours.

        Args:
            state: The result of `init` or `tell`.
            rng: The random stream of this round.
            min_count: The number of rows to evaluate, if that many are promising.
            round_count: Converts a number of rows to the number that the batch evaluates.
        """
        trajectory, size = state.trajectory, len(state.keys)
        is_new_point, losses = jnp.isnan(trajectory.loss), trajectory.neighbour_losses
        # The index `size` flips no bit.
        keys = jnp.concatenate(
            [
                jnp.where(jnp.isnan(losses), state.keys, jnp.inf),
                jnp.where(is_new_point, -jnp.inf, jnp.inf)[None],
                jnp.full(self.row_count, jnp.inf),
            ]
        )
        negated_keys, bits = jax.lax.top_k(-keys.astype(jnp.float32), self.row_count)
        is_new = negated_keys > -jnp.inf
        flips = is_new[:, None] & (bits[:, None] == np.arange(size))

        if not self.is_on_host:
            min_count = jnp.maximum(min_count, trajectory.failure_count // _FAILURES_PER_ROW)
        promising_count = _is_promising(-negated_keys).sum(dtype=jnp.int32)
        count = round_count(jnp.minimum(min_count, promising_count).clip(1))
        # A point that the caller replaces by another must not be requested again.
        is_requested = (flips & (np.arange(self.row_count) < count)[:, None]).any(axis=0)
        trajectory = replace(
            trajectory,
            loss=jnp.where(is_new_point, jnp.inf, trajectory.loss),
            neighbour_losses=jnp.where(is_requested, jnp.inf, losses),
        )
        vectors = (trajectory.point ^ flips).astype(jnp.int32)
        proposal = Proposal(vectors, is_new.sum(dtype=jnp.int32), count)
        return proposal, replace(state, trajectory=trajectory, rng=rng.fold(0))

    def tell(
        self, state: BitSearchState, batch: Batch, fitness: Fitness
    ) -> tuple[BitSearchState, Int[Array, " move_types+1"]]:
        """Observes a batch, and moves until it needs another evaluation.

        Returns:
            The state, and the number of these points for each move type, and last of random ones.
        """
        trajectory, (age_rng, move_rng) = state.trajectory, state.rng.split(2)
        size, is_initial = len(trajectory.point), trajectory.restart_count < 0
        count = batch.mask.sum(dtype=jnp.int32)

        def get_row(row: Int[Array, ""]) -> tuple[Bits, Float[Array, ""], Bool[Array, ""]]:
            genes, loss = tree_take((batch.genes, fitness.loss), row)
            point = self.neighbourhood.encode(genes) > 0
            return point, loss, ((point != state.trajectory.point).sum() == 1) & ~is_initial

        def observe_row(row: Int[Array, ""], carry: tuple) -> tuple:
            point, loss, is_neighbour = get_row(row)
            return _observe_point(carry[0], point, loss), carry[1] + is_neighbour

        new_state, flip_count = jax.lax.fori_loop(
            jnp.int32(0), count, observe_row, (state, jnp.int32(0))
        )

        # A neighbour becomes the incumbent through a step, and any other point through a jump.
        trajectory = new_state.trajectory
        best_point, best_loss, is_neighbour = get_row(fitness.argmin())
        is_jump = is_initial | ((best_loss < trajectory.incumbent_loss) & ~is_neighbour)
        # The first descent is left out of the balance.
        sign = jnp.where(trajectory.is_tabu_search, -1, trajectory.restart_count > 0)
        trajectory = replace(
            _update_incumbent(trajectory, best_point, jnp.where(is_jump, best_loss, jnp.nan)),
            ages=jnp.where(is_initial, age_rng.randint(size, size), trajectory.ages),
            evaluation_balance=trajectory.evaluation_balance + (sign * count).astype(jnp.int32),
            failure_count=trajectory.failure_count + count,
            restart_count=trajectory.restart_count + is_initial,
        )
        trajectory, keys = self._advance(new_state, trajectory, is_jump, move_rng)
        other_counts = [jnp.int32(0)] * (len(self.neighbourhood.move_types) - 1)
        counts = jnp.stack([flip_count, *other_counts, count - flip_count])
        return replace(new_state, trajectory=trajectory, keys=keys), counts

    def _advance(
        self, state: BitSearchState, trajectory: _Trajectory, is_jump: Bool[Array, ""], rng: Random
    ) -> tuple[_Trajectory, Float[Array, " bits"]]:
        """Takes the steps and restarts that need no evaluation. Returns the final sort keys too."""
        is_free = self.neighbourhood.count_values() > 1
        stay, step, restart, jump = range(4)

        def apply_action(carry: tuple) -> tuple:
            trajectory, keys, action, index = carry
            move_rng = rng.fold(index)
            trajectory = jax.lax.switch(
                jnp.minimum(action, restart),
                [
                    lambda: trajectory,
                    lambda: _take_step(state, trajectory, jnp.argmin(keys), move_rng),
                    lambda: _restart(state, trajectory, is_free & (action == restart), move_rng),
                ],
            )
            trajectory = _update_incumbent(trajectory, trajectory.point, trajectory.loss)
            keys = jnp.where(is_free, _rank_flips(trajectory, state.model.scale), jnp.inf)
            key, loss = tree_take((keys, trajectory.neighbour_losses), jnp.argmin(keys))
            has_ended = ~_is_promising(key) | (
                trajectory.stall_count > _MAX_STALL_PER_BIT * len(keys)
            )
            action = jnp.where(has_ended, restart, jnp.where(jnp.isnan(loss), stay, step))
            is_finished = jnp.isnan(trajectory.loss) | (index >= _MAX_FREE_MOVES)
            return (
                trajectory,
                keys,
                jnp.where(is_finished, stay, action).astype(jnp.int32),
                index + 1,
            )

        action = jnp.where(is_jump, jump, stay).astype(jnp.int32)
        return jax.lax.while_loop(
            lambda carry: (carry[2] != stay) | (carry[3] == 0),
            apply_action,
            (trajectory, state.keys, action, jnp.int32(0)),
        )[:2]


def _observe_point(state: BitSearchState, point: Bits, loss: Float[Array, ""]) -> BitSearchState:
    """Stores a loss, and learns from its difference to that of one evaluated neighbour.

    That neighbour is the current point if possible, but a caller may tell any point.
    """
    trajectory, losses = state.trajectory, state.table.get_neighbour_losses(point)
    is_different = point != trajectory.point
    is_flip, is_stored = is_different & (is_different.sum() == 1), ~jnp.isnan(losses)
    bit = find_first(jnp.where(is_flip.any(), is_flip, is_stored)).clip(max=len(point) - 1)
    value, other_loss = tree_take((point, losses), bit)
    change = _subtract_losses(loss, other_loss)
    # A failure counts as a typical step uphill.
    change = jnp.where(jnp.isinf(change), jnp.sign(change) * trajectory.mean_step, change)
    model, predictions = state.model.update(
        point,
        bit,
        jnp.where(value, change, -change),
        jnp.maximum(jnp.abs(loss), jnp.abs(other_loss)),
        trajectory.point,
        trajectory.predictions,
    )
    trajectory = replace(
        trajectory,
        loss=jnp.where(is_different.any(), trajectory.loss, loss),
        neighbour_losses=jnp.where(is_flip, loss, trajectory.neighbour_losses),
        predictions=predictions,
    )
    table = state.table.insert_loss(point, loss)
    return replace(state, trajectory=trajectory, model=model, table=table)


def _rank_flips(trajectory: _Trajectory, scale: Float[Array, ""]) -> Float[Array, " bits"]:
    """Returns a sort key for each flip, lowest first. `scale` is the model's."""
    predictions, is_tabu_search = trajectory.predictions, trajectory.is_tabu_search
    changes = _subtract_losses(trajectory.neighbour_losses, trajectory.loss)
    is_known, ages = ~jnp.isnan(changes), trajectory.ages.astype(float) / len(changes)
    effects = jnp.where(trajectory.point, -predictions.effects, predictions.effects)
    means = jnp.where(is_known, changes, effects)
    deviations = jnp.where(is_known, 0, scale * jnp.sqrt(predictions.variances.clip(0)))
    unit = jnp.where(trajectory.mean_step > 0, trajectory.mean_step, 1)
    age_weight = jnp.where(is_tabu_search, _TABU_AGE_WEIGHT, _DESCENT_AGE_WEIGHT)
    bounds = (means - _DEVIATIONS * deviations) / unit - age_weight * ages

    # A tabu flip is allowed if it improves on the incumbent.
    is_tabu = (trajectory.tenures > 0) & ~(
        means < _subtract_losses(trajectory.incumbent_loss, trajectory.loss)
    )
    is_uphill = jnp.where(is_known, (changes > 0) | (is_tabu & (changes == 0)), bounds > 0)
    is_unpromising = (changes == jnp.inf) | (is_uphill & ~is_tabu_search)
    is_unobserved = jnp.isnan(bounds)
    values = jnp.where(changes == 0, 1 / (1 + ages), changes / unit)
    values = jnp.where(is_unobserved, -ages, jnp.where(changes <= 0, values, bounds))
    tiers = jnp.where(changes <= 0, _ACCEPTED, jnp.where(is_unobserved, _UNOBSERVED, 0))
    tiers = jnp.where(is_unpromising, _UNPROMISING, jnp.where(is_tabu, _TABU, tiers))
    magnitudes = jnp.sqrt(jnp.sqrt(jnp.abs(values).clip(max=_MAX_KEY_ARGUMENT)))
    return tiers + jnp.sign(values) * magnitudes


def _take_step(
    state: BitSearchState, trajectory: _Trajectory, bit: Int[Array, ""], rng: Random
) -> _Trajectory:
    """Moves to the neighbour that differs in `bit`, whose loss is known."""
    is_bit = np.arange(len(trajectory.point)) == bit
    point, loss = trajectory.point ^ is_bit, tree_take(trajectory.neighbour_losses, bit)
    magnitude = jnp.abs(loss - trajectory.loss)
    is_counted = (magnitude > 0) & (magnitude < jnp.inf)
    step_count = jnp.minimum(trajectory.step_count + is_counted, _STEP_WINDOW)
    increment = jnp.where(is_counted, (magnitude - trajectory.mean_step) / step_count, 0)
    has_descended = ~trajectory.is_tabu_search & (loss < trajectory.loss)
    tenure = _sample_tenures(trajectory.is_tabu_search, rng.uniform(1), len(point))
    return replace(
        trajectory,
        point=point,
        loss=loss,
        neighbour_losses=jnp.where(
            is_bit, trajectory.loss, state.table.get_neighbour_losses(point)
        ),
        predictions=state.model.predict_after_flip(trajectory.point, bit, trajectory.predictions),
        ages=jnp.where(is_bit, 0, trajectory.ages + 1),
        tenures=jnp.where(is_bit, tenure, trajectory.tenures - 1),
        failure_count=jnp.int32(0),
        stall_count=jnp.where(has_descended, 0, trajectory.stall_count + 1),
        mean_step=trajectory.mean_step + increment,
        step_count=step_count,
    )


def _restart(
    state: BitSearchState, trajectory: _Trajectory, is_free: Bits, rng: Random
) -> _Trajectory:
    """Moves to the incumbent, and flips a random subset of the bits that are `is_free`."""
    size, is_restart = len(is_free), is_free.any()
    length_rng, flip_rng, tenure_rng = rng.split(3)
    failed_count = trajectory.failed_restart_count + is_restart
    free_count = is_free.sum(dtype=jnp.int32)
    max_extra_length = jnp.minimum(_PERTURBATION_GROWTH * failed_count, free_count / 2)
    extra_length = jnp.floor(length_rng.uniform(1)[0] * (1 + max_extra_length))
    uniforms = jnp.where(is_free, flip_rng.uniform(size), jnp.inf)
    # One bit is flipped, and on average `extra_length` others.
    threshold = uniforms.min() + extra_length / jnp.maximum(free_count, 1)
    is_flipped = is_free & (uniforms <= threshold)

    point = trajectory.incumbent ^ is_flipped
    # A restart counts as an evaluation, so that one kind of search cannot repeat without any.
    balance = trajectory.evaluation_balance + is_restart * jnp.where(
        trajectory.is_tabu_search, -1, trajectory.restart_count > 0
    ).astype(jnp.int32)
    is_tabu_search = jnp.where(is_restart, balance > 0, trajectory.is_tabu_search)
    tenures = _sample_tenures(is_tabu_search, tenure_rng.uniform(size), size)
    return replace(
        trajectory,
        point=point,
        loss=jnp.where(is_restart, state.table.get_loss(point), trajectory.incumbent_loss),
        neighbour_losses=state.table.get_neighbour_losses(point),
        predictions=state.model.predict(point, trajectory.predictions),
        ages=jnp.where(is_flipped, 0, trajectory.ages),
        tenures=jnp.where(is_flipped, tenures, 0),
        is_tabu_search=is_tabu_search,
        evaluation_balance=balance,
        failure_count=jnp.int32(0),
        stall_count=jnp.int32(0),
        restart_count=trajectory.restart_count + is_restart,
        failed_restart_count=failed_count,
    )


def _update_incumbent(trajectory: _Trajectory, point: Bits, loss: Float[Array, ""]) -> _Trajectory:
    """Makes `point` the incumbent if it is no worse. A NaN `loss` changes nothing."""
    is_improved = loss < trajectory.incumbent_loss
    incumbent, incumbent_loss = tree_where(
        loss <= trajectory.incumbent_loss,
        (point, loss),
        (trajectory.incumbent, trajectory.incumbent_loss),
    )
    return replace(
        trajectory,
        incumbent=incumbent,
        incumbent_loss=incumbent_loss,
        stall_count=jnp.where(is_improved, 0, trajectory.stall_count),
        failed_restart_count=jnp.where(is_improved, 0, trajectory.failed_restart_count),
    )


def _sample_tenures(
    is_tabu_search: Bool[Array, ""], uniforms: Float[Array, " count"], size: int
) -> Int[Array, " count"]:
    """In a descent, a flip is tabu only for the next step."""
    max_extra_tenure = jnp.where(is_tabu_search, _MAX_TENURE_PER_BIT * size, 0)
    return 1 + jnp.ceil(uniforms * max_extra_tenure).astype(jnp.int32)


def _is_promising(keys: Float[Array, "*flips"]) -> Bool[Array, "*flips"]:
    return keys < _UNPROMISING - _TIER_SPACING / 2


def _subtract_losses(left: Float[Array, "..."], right: Float[Array, "..."]) -> Float[Array, "..."]:
    """Two failures are a tie."""
    return jnp.where(left == right, 0, left - right)


def _create_hash_terms(size: int) -> UInt32[np.ndarray, " bits"]:
    return np.random.default_rng(0).integers(2**32, size=size, dtype=np.uint32)


def _hash_bits(point: Bits) -> UInt32[Array, ""]:
    """A sum, so that all neighbours' hashes take linear time. A collision only misleads a step."""
    return (point * _create_hash_terms(len(point))).sum(dtype=jnp.uint32)


def _locate_hash(hashes: UInt32[Array, "*points"]) -> Int[Array, "*points"]:
    return (mix_bits(hashes) % _LOSS_TABLE_SIZE).astype(jnp.int32)
