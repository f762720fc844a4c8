"""LEM's opening phase on a mixed space. The runs share one compiled step."""

import numpy as np

import lemjax as lj

SPACE = [lj.Real(-5, 5, 2), lj.Integer(-8, 8, 2), lj.Categorical(list(range(5)), 1)]


def compute_loss(point):
    reals, integers, (category,) = point
    return np.sum((reals - [1, -2]) ** 2) + np.sum((integers - [3, -5]) ** 2) / 4 + (category != 2)


def test_the_phase_finds_the_discrete_values_and_cma_es_converges_from_there():
    result = lj.minimize(lj.external(compute_loss), SPACE, budget=300)
    assert result.evaluated.values[:60].min() < 0.05 and result.value < 1e-6


def test_failures_are_avoided_and_large_requests_get_distinct_points():
    optimizer = lj.Optimizer(SPACE)
    for _ in range(12):
        points = optimizer.ask(6)
        optimizer.tell(points, [np.nan if p[0][0] < 0 else compute_loss(p) for p in points])
    result = optimizer.result
    assert len({np.concatenate(point).tobytes() for point in result.evaluated.points}) == 72
    assert result.failures < 30 and result.value < 0.1  # half of all random points fail
