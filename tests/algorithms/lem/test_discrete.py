"""LEM's search on permutations, choices and small integers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import lemjax as lj
from lemjax.algorithms.lem.discrete import DiscreteSearch
from lemjax.algorithms.lem.discrete_model import MoveModel
from lemjax.algorithms.lem.discrete_moves import MoveFeatures, Neighbourhood, NeighbourhoodShape

MIXED = lj.Categorical([5, 6, 7], 3), lj.Permutation(6), lj.Integer(-2, [1, -2]), lj.Permutation(3)
BIT_COUNT = 16
BITS = lj.Integer(0, 1, BIT_COUNT)
WEIGHTS, BONUSES = np.random.default_rng(0).uniform(0.1, 1, (2, BIT_COUNT))
VALUES, CAPACITY = WEIGHTS + BONUSES / 2, WEIGHTS.sum() / 2
SUBSETS = np.array(list(itertools.product((0, 1), repeat=BIT_COUNT)))
MAX_VALUE = (SUBSETS @ VALUES)[SUBSETS @ WEIGHTS <= CAPACITY].max()


def compute_excess(x):
    return WEIGHTS @ x - CAPACITY


def create_knapsack_optimizer(space=BITS, **options):
    return lj.Optimizer(space, "max", constraints=compute_excess, **options)


# A vector of `MIXED`: both permutations, and then genes with these numbers of values.
VECTOR, VALUE_COUNTS = (
    [3, 0, 5, 1, 4, 2, 7, 8, 6, 2, 0, 1, 3, 0],
    {9: 3, 10: 3, 11: 3, 12: 4, 13: 1},
)


def list_neighbours(move_type):
    """Yields the neighbours of `VECTOR`, by brute force."""
    for start, stop in (0, 6), (6, 9):
        for i, j in itertools.permutations(range(start, stop), 2):
            x = list(VECTOR)
            if move_type == "swap":
                x[i], x[j] = x[j], x[i]
            elif move_type == "insertion":
                x.insert(j, x.pop(i))
            elif move_type == "reversal" and j - i < stop - start - 1:
                x[i : j + 1] = x[i : j + 1][::-1]
            yield x
    for i, count in VALUE_COUNTS.items():
        for value in range(count):
            if move_type == "change" or (move_type == "step" and abs(value - VECTOR[i]) == 1):
                yield [*VECTOR[:i], value, *VECTOR[i + 1 :]]
    for i, j in itertools.combinations(VALUE_COUNTS, 2):
        x = list(VECTOR)
        x[i], x[j] = x[j], x[i]
        if move_type == "exchange" and x[i] < VALUE_COUNTS[i] and x[j] < VALUE_COUNTS[j]:
            yield x


@pytest.fixture(scope="module")
def neighbours():
    """By move type, the vectors that the valid moves give, and their feature indices and signs."""
    space, vector = lj.Space(MIXED), np.array(VECTOR, np.int32)
    shape = NeighbourhoodShape.of(space)

    @jax.jit
    def sample_neighbours(type_index):
        neighbourhood = Neighbourhood(space, shape)
        moves, features = neighbourhood.sample_moves(lj.Random.of(1), type_index, vector, 64)
        return moves.is_valid, jax.vmap(lambda move: move.apply_to(vector))(moves), features

    results = {}
    for type_index, name in enumerate(shape.move_types):
        is_valid, vectors, features = jax.device_get(sample_neighbours(np.int32(type_index)))
        assert (vectors[~is_valid] == VECTOR).all()
        results[name] = [a[is_valid] for a in (vectors, features.indices.T, features.signs.T)]
    return results


@pytest.mark.parametrize(
    "move_type", ["swap", "insertion", "reversal", "change", "step", "exchange"]
)
def test_moves_give_each_neighbour_once(neighbours, move_type):
    expected = set(map(tuple, list_neighbours(move_type))) - {tuple(VECTOR)}
    assert sorted(map(tuple, neighbours[move_type][0].tolist())) == sorted(expected)


def test_insertion_features_cancel_within_a_bin_and_are_distinct(neighbours):
    _, indices, signs = neighbours["insertion"]
    assert (signs[:, ::2] == -signs[:, 1::2]).all() and (signs[:, 4] == 0).any()
    assert ((indices[:, ::2] == indices[:, 1::2]) == (signs[:, ::2] == 0)).all()
    assert not set(indices[:, 2:4].flat) & {*indices[:, :2].flat, *indices[:, 4:].flat}


@pytest.mark.parametrize("move_type", ["swap", "reversal", "or_opt", "change", "exchange"])
def test_features_explain_the_change_of_a_matching_objective(neighbours, move_type):
    vectors, indices, signs = neighbours[move_type]
    costs = np.random.default_rng(0).normal(size=(14, 14))
    costs = costs + costs.T if move_type == "reversal" else costs
    is_tour = move_type in ("reversal", "or_opt")

    def compute_cost(x):
        if is_tour:
            return sum(costs[tour, np.roll(tour, -1)].sum() for tour in (x[:6], x[6:9]))
        return costs[np.arange(14), x].sum()

    changes = [compute_cost(x) - compute_cost(np.array(VECTOR)) for x in vectors]
    design = (signs[..., None] * np.eye(indices.max() + 1)[indices]).sum(axis=1)
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, changes)[0], changes, atol=1e-9)
    assert (np.sort(vectors[:, :6]) == np.arange(6)).all()


def test_model_learns_linear_changes_at_any_scale_and_skips_unknown_ones():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(10, 1)) * [1e-12, 1e25]
    pairs = np.array([rng.choice(10, 2, replace=False) for _ in range(400)], np.int32)
    features = MoveFeatures(pairs @ np.int32([10, 1]), pairs, np.tile([1.0, -1], (400, 1)), pairs)
    expected = weights[pairs[:, 0]] - weights[pairs[:, 1]]
    changes = np.where(rng.random((400, 2)) < 0.2, [np.inf, np.nan], expected)

    @jax.jit
    def fit_and_predict(features, changes):
        model, _ = jax.lax.scan(
            lambda model, row: (model.update(0, *row), None),
            MoveModel.create(10, 1, 2),
            (features, jnp.arange(400) // 10, changes),
        )
        return model.predict(0, jax.tree.map(jnp.transpose, features), 40)[0], model.is_accurate(0)

    predictions, is_accurate = fit_and_predict(features, changes)
    assert is_accurate and not fit_and_predict(features, rng.permutation(changes))[1]
    errors = np.asarray(predictions, float) - expected
    assert (errors.std(axis=0) < 0.1 * expected.std(axis=0)).all()


def test_assignment_selects_swaps_and_approaches_the_hungarian_solution():
    costs = np.random.default_rng(2).integers(1, 100, (30, 30))
    for seed in range(3):
        result = lj.minimize(
            lambda tasks: jnp.asarray(costs)[jnp.arange(30), tasks].sum(),
            lj.Permutation(30),
            budget=5000,
            seed=seed,
        )
        assert result.value <= 1.15 * costs[linear_sum_assignment(costs)].sum()
        assert result.info["swap"] > 3000 and result.info["restarts"] > 0
    assert set(result.history.info) == {"swap", "insertion", "reversal", "or_opt", "random"}


def test_generation_has_population_size_points_and_tour_rotations_are_not_a_precision_limit():
    angles = np.sort(np.random.default_rng(0).uniform(0, 2 * np.pi, 9))
    distances = abs(np.exp(1j * angles[:, None]) - np.exp(1j * angles))

    def run_tour(offset, **stop_rules):
        costs = jnp.asarray(distances + offset)
        return lj.minimize(
            lambda x: costs[x, jnp.roll(x, 1)].sum(), lj.Permutation(9), **stop_rules
        )

    with jax.enable_x64(False):
        result = run_tour(0, generations=60)
        assert (result.status, result.generations) == ("generations", 60)
        assert np.asarray(result.value, np.float32) == result.value  # no float64 rerun
        assert result.value == pytest.approx(distances[range(9), range(-1, 8)].sum())
        assert abs(np.diff(result.history.evaluations).mean() - 49) < 5
        assert run_tour(0, patience=5).evaluations > 5 * 44


def test_mixed_space_with_failures_and_a_constraint_is_solved_without_the_model():
    def objective(point):
        choices, order, integers, short_order = point
        loss = jnp.sum(order != jnp.array([2, 0, 5, 1, 4, 3])) + short_order @ jnp.arange(3)
        loss += choices.sum() + abs(integers).sum()
        return lj.Outcome(jnp.where(order[0] == 1, jnp.nan, loss), 20 - choices.sum())

    result = lj.minimize(objective, MIXED, algorithm=lj.LEM(learns=False), budget=1000)
    assert (result.value, result.feasible) == (1 + 20 + 2, True)


@pytest.mark.parametrize(("batch_size", "count"), [(None, None), (6, 6), (60, 60), (None, 10)])
def test_knapsack_is_solved_with_full_batches(batch_size, count):
    optimizer = create_knapsack_optimizer(
        batch_size=batch_size, target=MAX_VALUE - 1e-9, budget=1800
    )
    while points := optimizer.ask(count):
        assert len(points) == (count or len(points))
        optimizer.tell(points, [VALUES @ x for x in points])
    assert optimizer.result.status == "target"
    assert optimizer.result.evaluations < (1500 if count else 300)


def test_search_improves_when_the_caller_replaces_points():
    optimizer, best_value = create_knapsack_optimizer(budget=300), 0
    while points := optimizer.ask():
        points = [x * (np.arange(BIT_COUNT) > 0) for x in points]
        optimizer.tell(points, [VALUES @ x for x in points])
        best_value = max(best_value, *(VALUES @ x for x in points))
    is_reachable = (SUBSETS @ WEIGHTS <= CAPACITY) & (SUBSETS[:, 0] == 0)
    assert best_value > 0.97 * (SUBSETS @ VALUES)[is_reachable].max()


def test_tiny_space_is_exhausted_without_repeats():
    optimizer = create_knapsack_optimizer(lj.Integer(0, (np.arange(BIT_COUNT) < 4).astype(int)))
    while points := optimizer.ask():
        optimizer.tell(points, [VALUES @ x for x in points])
    assert (optimizer.result.status, optimizer.result.evaluations) == ("exhausted", 16)


@pytest.mark.parametrize("size", [1, 20, 10_000])
def test_integer_bits_get_the_same_search_as_categorical_bits(size):
    integer, categorical = (
        lj.LEM().specialize(lj.Space(variable), lj.RunContext())
        for variable in (lj.Integer(0, 1, size), lj.Categorical([0, 1], size))
    )
    assert isinstance(integer, DiscreteSearch) and integer.shape[:2] == categorical.shape[:2]


@pytest.mark.parametrize("size", [1, 24, 25, 49])
def test_equal_layouts_get_the_same_algorithm(size):
    structures = {}
    for high in range(20):
        space = lj.Space((lj.Integer(0, high), lj.Categorical([0, 1], size)))
        structure = jax.tree.structure(lj.LEM().specialize(space, lj.RunContext()))
        assert structures.setdefault(space.layout, structure) == structure
    assert len(structures) == (3 if size == 1 else 17)


def test_noisy_objectives_keep_lem3():
    space = lj.Space(lj.Permutation(9))
    assert lj.LEM().specialize(space, lj.RunContext(noisy=True)) == lj.LEM3()


@pytest.mark.parametrize(
    "variable",
    [lj.Permutation(1), lj.Permutation(10_000), lj.Categorical(list(range(1000)), 10_000)],
)
def test_pure_layer_has_a_small_state_of_fixed_types(variable):
    space, algorithm = lj.Space(variable), lj.LEM(2)

    def run_round(key):
        state = algorithm.init(space, space.sample(key, 2), constrained=True)
        batch, asked_state = algorithm.ask(space, state, key)
        return state, algorithm.tell(space, asked_state, batch, lj.Fitness.create_worst(2, True))

    state, new_state = jax.eval_shape(run_round, jax.random.key(0))
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, new_state)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 200_000
    assert algorithm.learned(state) is None
