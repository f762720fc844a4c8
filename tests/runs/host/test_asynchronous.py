"""`Optimizer(asynchronous=True)`, with workers on a simulated clock."""

import heapq
import itertools

import numpy as np
import pytest
from interfaces import Optimizer, sphere
from scipy.optimize import rosen
from scipy.spatial.distance import pdist

import lemjax as lj

BOX = lj.Real(-5, 5, 3)


def simulate_workers(optimizer, objective, worker_count=8, lost_indices=()):
    """Returns the points in the order asked. Those at `lost_indices` are never told."""
    rng, running, points, now = np.random.default_rng(0), [], [], 0.0
    while not optimizer.done:
        for point in optimizer.ask(worker_count - len(running)):
            if len(points) not in lost_indices:
                heapq.heappush(running, (now + rng.lognormal(0, 1), len(points)))
            points.append(point)
        if running:
            now, index = heapq.heappop(running)
            optimizer.tell([points[index]], [objective(points[index])])
    return points


def test_every_ask_gives_new_points_and_lost_ones_do_not_block(algorithm):
    optimizer = lj.Optimizer(BOX, algorithm=algorithm, budget=600, asynchronous=True, workers=8)
    lost_indices = range(0, 600, 9)
    points = simulate_workers(optimizer, lambda x: sphere(x, np), lost_indices=lost_indices)
    assert len(np.unique(points, axis=0)) == len(points)
    result = optimizer.result
    # The best of 600 uniform samples is about 0.5.
    assert result.value < 0.05 and result.evaluations == 600 and result.generations > 5


def test_the_trust_region_keeps_its_points_apart_without_new_results():
    optimizer = lj.Optimizer(BOX, budget=600, asynchronous=True)
    while not optimizer.result.info["newton"]:
        (point,) = optimizer.ask()
        optimizer.tell([point], [rosen(point)])
    assert pdist(optimizer.ask(16)).min() > 0.01  # the region's first radius is 0.8


@pytest.mark.parametrize("workers", [1, 8])
def test_the_search_avoids_a_region_that_fails(workers):
    def objective(x):
        return rosen(x) if -2 < x[0] + x[1] < 2.1 else np.nan  # which is 63% of the box

    optimizer = lj.Optimizer(BOX, budget=400, asynchronous=True, workers=workers)
    assert np.isfinite(simulate_workers(optimizer, objective, workers)).all()
    assert optimizer.result.failures < 0.3 * 400 and optimizer.result.value < 0.1


def test_a_saved_optimizer_keeps_its_pending_points(tmp_path):
    optimizer = Optimizer(lj.Integer(0, 5), asynchronous=True)
    points = optimizer.ask(3)
    optimizer.tell(points[:1], [1])
    optimizer.save(tmp_path / "run.db")
    loaded = lj.Optimizer.load(tmp_path / "run.db", lj.Integer(0, 5))
    assert sorted(points + loaded.ask(10)) == list(range(6))


def test_a_synchronous_optimizer_goes_on_without_a_lost_point():
    optimizer = Optimizer(BOX, budget=2000)
    lost_point = optimizer.ask(1)[0]
    for _ in range(100):
        points = [x for x in optimizer.ask(8) if not np.array_equal(x, lost_point)]
        optimizer.tell(points, [sphere(x, np) for x in points])
    assert optimizer.result.generations > 10


def test_declared_points_are_not_proposed_until_they_are_cancelled():
    optimizer = Optimizer(lj.Integer(0, 5), asynchronous=True)
    optimizer.add_pending([1, 4])
    assert sorted(optimizer.ask(10)) == [0, 2, 3, 5]
    optimizer.cancel([4])
    assert optimizer.ask(10) == [4]
    optimizer.tell([0, 2, 3, 4, 5], [0, 2, 3, 4, 5])
    assert optimizer.ask() == [1] and not optimizer.done  # since no other point is left
    optimizer.tell([1], [-1])
    assert optimizer.result.x == 1 and optimizer.result.status == "exhausted"
    with pytest.raises(lj.InputError, match="asynchronous=True"):
        Optimizer(BOX).add_pending([np.zeros(3)])


def test_only_a_pending_point_is_accepted_beyond_the_budget():
    optimizer = Optimizer(BOX, budget=5, asynchronous=True)
    points = [*optimizer.ask(9), *optimizer.ask()]
    for point, value in zip(points, itertools.count(0, -1), strict=False):
        optimizer.tell([point], [value])
    assert optimizer.result.evaluations == 6 and optimizer.result.value == -5
    with pytest.raises(lj.InputError, match="budget"):
        optimizer.tell([np.zeros(3)], [0])


def test_a_noisy_incumbent_is_reevaluated_although_samples_are_lost():
    rng = np.random.default_rng(0)
    optimizer = Optimizer(BOX, budget=300, noisy=True, asynchronous=True)
    simulate_workers(
        optimizer, lambda x: sphere(x, np) + rng.normal(), lost_indices=range(0, 600, 9)
    )
    result = optimizer.result
    assert result.evaluations == 300
    assert abs(result.value - sphere(result.x, np)) < 4 * result.stderr < 1.5
