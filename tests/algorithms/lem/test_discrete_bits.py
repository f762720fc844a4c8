"""LEM's search on bit strings without constraints."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lemjax as lj
from lemjax.algorithms.lem.discrete_bit_search import BitSearchState
from lemjax.algorithms.lem.discrete_flip_model import FlipModel

BIT_COUNT = 16
BITS = lj.Integer(0, 1, BIT_COUNT)
POINTS = np.array(list(itertools.product((0, 1), repeat=BIT_COUNT)))
COUPLINGS = np.random.default_rng(0).normal(size=(BIT_COUNT, BIT_COUNT))


def compute_loss(x, couplings=COUPLINGS):
    return ((2 * x - 1) @ couplings * (2 * x - 1)).sum(axis=-1)


LOSSES = compute_loss(POINTS)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_model_learns_a_sparse_quadratic_and_tracks_its_predictions(scale):
    rng, size, step_count = np.random.default_rng(0), 10, 1500
    upper = np.eye(size, k=1) * rng.uniform(1, 2, size)
    interactions, weights = upper + upper.T, rng.normal(size=size)
    flipped_bits, observed_bits = rng.integers(size, size=(2, step_count), dtype=np.int32)
    points = np.cumsum(np.eye(size)[flipped_bits], axis=0) % 2 > 0
    # Some observations are of the previous point, and some are unknown.
    observed = np.where(rng.random((step_count, 1)) < 0.2, np.roll(points, 1, axis=0), points)
    effects = (weights + observed @ interactions)[np.arange(step_count), observed_bits]
    effects[rng.random(step_count) < 0.1] = np.nan

    def run_step(carry, row):
        (model, predictions, previous), (flipped_bit, point, *observation) = carry, row
        predictions = model.predict_after_flip(previous, flipped_bit, predictions)
        return (*model.update(*observation, 10 * scale, point, predictions), point), None

    rows = flipped_bits, points, observed, observed_bits, scale * effects
    initial = *FlipModel.create(size, True), jnp.zeros(size, bool)
    model, predictions, _ = jax.device_get(jax.lax.scan(run_step, initial, rows)[0])
    np.testing.assert_allclose(model.pairs.interactions / scale, interactions, atol=0.01)
    expected_effects = weights + points[-1] @ interactions
    np.testing.assert_allclose(predictions.effects / scale, expected_effects, atol=0.01)
    variances = model.pairs.variances
    expected_variances = (variances * (model.pairs.anchors != points[-1])).sum(axis=1)
    np.testing.assert_allclose(predictions.variances, expected_variances, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_traced_search_finds_the_optimum_among_failures_and_keeps_a_fixed_bit(scale):
    def compute_partial_loss(x, couplings):
        return jnp.where(x[1] + x[2] == 2, jnp.nan, compute_loss(x, couplings))

    space = lj.Integer(0, (np.arange(BIT_COUNT) > 0).astype(int))
    result = lj.minimize(
        compute_partial_loss, space, args=(scale * COUPLINGS,), budget=600, trials=6
    )
    is_valid = (POINTS[:, 0] == 0) & (POINTS[:, 1] + POINTS[:, 2] < 2)
    np.testing.assert_allclose(compute_loss(result.x), LOSSES[is_valid].min())
    assert (result.x[:, 0] == 0).all() and (result.info["change"] > 450).all()


@pytest.mark.parametrize(("batch_size", "budget"), [(None, 400), (6, 600), (60, 3000)])
def test_host_search_finds_the_optimum_with_full_batches(batch_size, budget):
    optimizer = lj.Optimizer(BITS, batch_size=batch_size, target=LOSSES.min() + 1e-9, budget=budget)
    while points := optimizer.ask():
        optimizer.tell(points, [compute_loss(x) for x in points])
    assert optimizer.result.status == "target"


def test_search_finds_the_optimum_with_pending_points():
    optimizer = lj.Optimizer(BITS, asynchronous=True, target=LOSSES.min() + 1e-9, budget=800)
    pending = optimizer.ask(4)
    while points := optimizer.ask(1):
        x, *pending = *pending, *points
        optimizer.tell([x], [compute_loss(x)])
    assert optimizer.result.status == "target"


def test_search_continues_when_the_caller_replaces_points():
    optimizer, best_loss = lj.Optimizer(BITS, budget=400), np.inf
    while points := optimizer.ask():
        points = [x * (np.arange(BIT_COUNT) > 0) for x in points]
        optimizer.tell(points, [compute_loss(x) for x in points])
        best_loss = min(best_loss, *map(compute_loss, points))
    assert best_loss == pytest.approx(LOSSES[POINTS[:, 0] == 0].min())


def test_tiny_space_is_exhausted_without_repeats():
    optimizer = lj.Optimizer(lj.Integer(0, (np.arange(BIT_COUNT) < 4).astype(int)))
    while points := optimizer.ask():
        optimizer.tell(points, [compute_loss(x) for x in points])
    assert (optimizer.result.status, optimizer.result.evaluations) == ("exhausted", 16)


@pytest.mark.parametrize("has_x64", [False, True])
@pytest.mark.parametrize(("size", "learns"), [(1, True), (128, False), (129, True)])
def test_pure_layer_keeps_the_types_of_its_state(size, learns, has_x64):
    space, algorithm = lj.Space(lj.Categorical([0, 1], size)), lj.LEM(2, learns=learns)

    def run_round(key):
        state = algorithm.init(space, space.sample(key, 2))
        batch, asked_state = algorithm.ask(space, state, key)
        return state, algorithm.tell(space, asked_state, batch, lj.Fitness.create_worst(2, False))

    with jax.enable_x64(has_x64):
        state, new_state = jax.eval_shape(run_round, jax.random.key(0))
    for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True):
        assert (old.shape, old.dtype) == (new.shape, new.dtype)
    assert isinstance(state.search, BitSearchState) == (size <= 128)
