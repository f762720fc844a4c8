"""Problems on bit strings, subsets and permutations, as a tuning half and a published half.

Each generator takes a NumPy random generator and returns a `Problem`, whose loss is minimised.
The functions of those in `TRACEABLE` accept NumPy and JAX arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from discrete_bit_problems import PUBLISHED_BIT_PROBLEMS, create_pbo

BIT_COUNT, ITEM_COUNT = 64, 30
MAX_CONSTRAINT_COUNT = 5
_MAX_SUBSET_SIZE = 10
BITS, SUBSETS, PERMUTATIONS = "Bit strings", "Subsets", "Permutations"


class Problem(NamedTuple):
    """One instance.

    Attributes:
        loss: A function of a point and of each array in `data`.
        data: The arrays of this instance.
        move_types: The moves that the peers use.
        constraints: The a priori constraints, as a function of the same arguments.
        size: The number of bits, unless the point is a permutation.
    """

    loss: Callable
    data: tuple = ()
    move_types: tuple[str, ...] = ("flip",)
    constraints: Callable | None = None
    size: int = BIT_COUNT


def create_subset_problem(loss, constraints, data=()):
    return Problem(loss, data, ("flip", "exchange"), constraints)


def sample_distances(rng, count):
    points = rng.random((count, 2))
    return np.linalg.norm(points[:, None] - points, axis=-1)


def sample_edges(rng, vertex_count, edge_count):
    pairs = np.column_stack(np.triu_indices(vertex_count, 1))
    return rng.choice(pairs, edge_count, replace=False).T


def create_bit_problem(create_loss, size, rng):
    return Problem(create_loss(size, rng), size=size)


def define_pbo(name):
    return partial(create_bit_problem, partial(create_pbo, name), BIT_COUNT)


def create_spin_glass(rng):
    sites = np.arange(BIT_COUNT).reshape(8, 8)
    neighbours = np.stack([np.roll(sites, 1, axis).ravel() for axis in (0, 1)])
    couplings = rng.normal(size=neighbours.size)
    return Problem(lambda x: couplings @ (x ^ x[neighbours]).ravel())


def create_epistasis(rng):
    """OneMax after a bijection of each four bits, under which one flip changes at least three."""
    mixing = np.ones((4, 4), int) - np.eye(4, k=1, dtype=int)
    return Problem(
        lambda x, optimum: ((x ^ optimum).reshape(-1, 4) @ mixing.T & 1).sum(),
        (rng.integers(2, size=BIT_COUNT),),
    )


def create_ising(rng):
    """A ferromagnet on a triangular lattice, with a random gauge."""
    sites = np.arange(BIT_COUNT).reshape(8, 8)
    neighbours = np.stack([np.roll(sites, s, (0, 1)).ravel() for s in ((0, 1), (1, 0), (1, 1))])
    gauge = rng.integers(2, size=BIT_COUNT)
    return Problem(lambda x, signs: (x ^ x[neighbours] ^ signs).sum(), (gauge ^ gauge[neighbours],))


def create_independent_set(rng):
    """Each edge within the set has a penalty of 2."""
    edges = tuple(sample_edges(rng, BIT_COUNT, 200))
    return Problem(lambda x, a, b: 2 * x[a] @ x[b] - x.sum(), edges)


def create_queens(rng):
    """One bit for each square, with a penalty of 2 for each further queen on a line."""
    row, column = np.divmod(rng.permutation(BIT_COUNT), 8)
    keys = row, column, row + column, row - column
    lines = np.concatenate([key == np.unique(key)[:, None] for key in keys]).astype(int)

    def compute_loss(x, lines):
        counts = lines @ x
        return 2 * (counts - (counts > 0)).sum() - x.sum()

    return Problem(compute_loss, (lines,))


def create_max_cut(rng):
    data = *sample_edges(rng, BIT_COUNT, 400), rng.uniform(-1, 1, 400)
    return Problem(lambda x, a, b, weights: -weights @ (x[a] ^ x[b]), data)


def create_max_sat(rng):
    variables = np.stack([rng.choice(BIT_COUNT, 3, replace=False) for _ in range(384)], axis=1)
    data = variables, rng.integers(2, size=variables.shape)
    return Problem(lambda x, variables, signs: (x[variables] == signs).all(axis=0).sum(), data)


def sample_groups(rng, count, group_count, group_size):
    return np.stack([rng.choice(count, group_size, replace=False) for _ in range(group_count)])


def create_set_splitting(rng):
    groups = sample_groups(rng, BIT_COUNT, 200, 3)
    return Problem(lambda x: np.count_nonzero(x[groups].sum(axis=1) % 3 == 0))


def create_dominating_set(rng):
    """Each vertex that the set does not dominate has a penalty of 2."""
    neighbours = sample_groups(rng, BIT_COUNT, BIT_COUNT, 4)
    return Problem(lambda x: x.sum() + 2 * np.count_nonzero(x + x[neighbours].sum(axis=1) == 0))


def create_exact_cover(rng):
    covers = sample_groups(rng, BIT_COUNT, 96, 4)
    return Problem(lambda x: abs(x[covers].sum(axis=1) - 1).sum())


def create_knapsack(rng):
    weights = rng.uniform(0.05, 1, BIT_COUNT)
    values, capacity = weights + rng.uniform(0, 0.5, BIT_COUNT), 0.4 * weights.sum()
    return create_subset_problem(lambda x: -values @ x, lambda x: weights @ x - capacity)


def create_set_cover(rng):
    covers, costs = rng.integers(BIT_COUNT, size=(6, 100)), rng.uniform(0.5, 1.5, BIT_COUNT)
    return create_subset_problem(
        lambda x: costs @ x, lambda x: 100.0 - np.count_nonzero(x[covers].any(axis=0))
    )


def create_max_coverage(rng):
    covers, weights = rng.integers(BIT_COUNT, size=(4, 128)), rng.random(128)
    return create_subset_problem(lambda x: -weights @ x[covers].any(axis=0), lambda x: x.sum() - 12)


def compute_excess_weight(x, _, weights, capacity):
    return weights @ x - capacity


def compute_excess_count(x, *_):
    return x.sum() - _MAX_SUBSET_SIZE


def create_multiple_knapsack(rng):
    weights = rng.random((MAX_CONSTRAINT_COUNT, BIT_COUNT))
    data = weights.mean(axis=0) + rng.uniform(0, 0.5, BIT_COUNT), weights, weights.sum(axis=1) / 4
    return create_subset_problem(lambda x, values, *_: -values @ x, compute_excess_weight, data)


def create_quadratic_knapsack(rng):
    profits = np.triu(rng.random((BIT_COUNT,) * 2) * (rng.random((BIT_COUNT,) * 2) < 0.25))
    weights = rng.uniform(0.02, 1, BIT_COUNT)
    data = profits, weights, weights.sum(keepdims=True) / 3
    return create_subset_problem(
        lambda x, profits, *_: -x @ profits @ x, compute_excess_weight, data
    )


def create_p_median(rng):
    """Proximities are 2 minus the distances from the candidate sites to 100 customers."""
    proximities = 2 - sample_distances(rng, BIT_COUNT + 100)[:BIT_COUNT, BIT_COUNT:]
    return create_subset_problem(
        lambda x, proximities: -(x[:, None] * proximities).max(axis=0).sum(),
        compute_excess_count,
        (proximities,),
    )


def create_feature_selection(rng):
    """Ridge regression on a subset of correlated features."""
    factors = rng.normal(size=(100, 8)) @ rng.normal(scale=0.5, size=(8, BIT_COUNT))
    features = factors + rng.normal(size=factors.shape)
    targets = features[:, rng.choice(BIT_COUNT, 20, replace=False)] @ rng.normal(size=20)

    def compute_loss(x, gram, moments):
        xp, selected = x.__array_namespace__(), (-x).argsort()[:_MAX_SUBSET_SIZE]
        mask = x[selected]
        matrix = mask[:, None] * gram[selected][:, selected] * mask + np.eye(_MAX_SUBSET_SIZE)
        return -moments[selected] @ xp.linalg.solve(matrix, mask * moments[selected])

    data = features.T @ features, features.T @ targets
    return create_subset_problem(compute_loss, compute_excess_count, data)


def compute_tour_length(x, distances):
    return distances[x[np.arange(ITEM_COUNT) - 1], x].sum()


def create_tsp(rng):
    return Problem(compute_tour_length, (sample_distances(rng, ITEM_COUNT),), ("reversal",))


def create_asymmetric_tsp(rng):
    return Problem(compute_tour_length, (rng.random((ITEM_COUNT, ITEM_COUNT)),), ("or_opt",))


def create_minimum_latency(rng):
    weights = np.arange(ITEM_COUNT - 1, 0, -1)
    return Problem(
        lambda x, distances: ITEM_COUNT * distances[-1, x[0]] + distances[x[:-1], x[1:]] @ weights,
        (sample_distances(rng, ITEM_COUNT + 1),),
        ("reversal", "or_opt"),
    )


def create_assignment(rng):
    costs, agents = rng.random((ITEM_COUNT, ITEM_COUNT)), np.arange(ITEM_COUNT)
    return Problem(lambda x: costs[agents, x].sum(), (), ("swap",))


def create_quadratic_assignment(rng):
    flows, distances = rng.random((2, ITEM_COUNT, ITEM_COUNT))
    return Problem(lambda x: np.vdot(flows, distances[x][:, x]), (), ("swap",))


def create_linear_arrangement(rng):
    def compute_loss(x, a, b):
        positions = x.argsort()
        return abs(positions[a] - positions[b]).sum()

    return Problem(compute_loss, tuple(sample_edges(rng, ITEM_COUNT, 75)), ("insertion", "swap"))


def create_weighted_tardiness(rng):
    durations, weights = rng.random(ITEM_COUNT), rng.uniform(0.1, 1.1, ITEM_COUNT)
    due_dates = durations.sum() * rng.uniform(0.1, 0.7, ITEM_COUNT)
    return Problem(
        lambda x: weights[x] @ np.maximum(durations[x].cumsum() - due_dates[x], 0),
        move_types=("insertion", "swap"),
    )


def create_talent_scheduling(rng):
    """Each actor is paid from their first scene to their last."""
    scenes, wages = sample_groups(rng, ITEM_COUNT, 15, 5), rng.uniform(0.2, 1.2, 15)
    return Problem(lambda x: wages @ np.ptp(x.argsort()[scenes], axis=1), (), ("insertion",))


def create_release_date_scheduling(rng):
    """The weighted completion time on one machine."""
    durations, weights = rng.random(ITEM_COUNT), rng.uniform(0.1, 1.1, ITEM_COUNT)
    release_dates = rng.uniform(0, 0.4 * ITEM_COUNT, ITEM_COUNT)

    def compute_loss(x):
        totals = durations[x].cumsum()
        idle_times = np.maximum.accumulate(release_dates[x] + durations[x] - totals)
        return weights[x] @ (totals + idle_times)

    return Problem(compute_loss, (), ("insertion",))


def create_betweenness(rng):
    """Counts the triples whose second item is not between the other two."""
    triples = sample_groups(rng, ITEM_COUNT, 120, 3)
    return Problem(
        lambda x: np.count_nonzero(np.diff(x.argsort()[triples]).prod(axis=1) < 0),
        move_types=("insertion",),
    )


def create_flow_shop(rng):
    """The makespan on five machines."""

    def compute_loss(x, durations):
        xp, ordered, finish_times = x.__array_namespace__(), durations[:, x], 0
        totals = ordered.cumsum(axis=1)
        for total, previous_total in zip(totals, totals - ordered, strict=True):
            delays = finish_times - previous_total
            # JAX's `maximum.accumulate` is a slow loop.
            running_maximum = np.maximum.accumulate if xp is np else jax.lax.cummax
            finish_times = total + running_maximum(delays)
        return finish_times[-1]

    return Problem(compute_loss, (rng.integers(1, 100, (5, ITEM_COUNT)),), ("insertion",))


def create_linear_ordering(rng):
    is_earlier = np.tri(ITEM_COUNT, k=-1).T
    return Problem(
        lambda x, weights: -(weights[x][:, x] * is_earlier).sum(),
        (rng.random((ITEM_COUNT, ITEM_COUNT)),),
        ("insertion",),
    )


_TRACEABLE_BITS = {
    "OneMax with epistasis": create_epistasis,
    "Triangular Ising lattice": create_ising,
    "Independent set": create_independent_set,
    "Eight queens": create_queens,
    "Maximum cut": create_max_cut,
    "MAX-3SAT": create_max_sat,
}
TUNING = {
    BITS: {
        "PBO Linear": define_pbo("Linear"),
        "PBO LeadingOnes": define_pbo("LeadingOnes"),
        "PBO LABS": define_pbo("LABS"),
        "PBO NKLandscapes": define_pbo("NKLandscapes"),
        "Spin glass": create_spin_glass,
        "Set splitting": create_set_splitting,
        "Dominating set": create_dominating_set,
        "Exact cover": create_exact_cover,
        **_TRACEABLE_BITS,
    },
    SUBSETS: {
        "Knapsack": create_knapsack,
        "Set cover": create_set_cover,
        "Maximum coverage": create_max_coverage,
    },
    PERMUTATIONS: {
        "Euclidean TSP": create_tsp,
        "Assignment": create_assignment,
        "Quadratic assignment": create_quadratic_assignment,
        "Weighted tardiness": create_weighted_tardiness,
        "Talent scheduling": create_talent_scheduling,
        "Release dates": create_release_date_scheduling,
        "Betweenness": create_betweenness,
    },
}
PUBLISHED = {
    BITS: {
        name: partial(create_bit_problem, *entry) for name, entry in PUBLISHED_BIT_PROBLEMS.items()
    },
    SUBSETS: {
        "Knapsack, five capacities": create_multiple_knapsack,
        "Quadratic knapsack": create_quadratic_knapsack,
        "p-median": create_p_median,
        "Feature selection": create_feature_selection,
    },
    PERMUTATIONS: {
        "Asymmetric TSP": create_asymmetric_tsp,
        "Minimum latency": create_minimum_latency,
        "Linear arrangement": create_linear_arrangement,
        "Flow shop": create_flow_shop,
        "Linear ordering": create_linear_ordering,
    },
}
TRACEABLE = PUBLISHED | {BITS: _TRACEABLE_BITS}
