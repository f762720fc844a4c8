"""LEMMO's surrogate phase. The runs share one compiled step."""

import numpy as np
import pytest

import lemjax as lj

BOX, MIN_MIN = lj.Real(0, 1, 5), ["min", "min"]
LEMMO = lj.LEMMO(20, surrogate_budget=100, learner=None)


def compute_zdt1(x):
    """Its front is `1 - sqrt(x[0])`, where the other variables are 0.3."""
    g = 1 + 9 * np.mean((x[1:] - 0.3) ** 2)
    return np.array([x[0], g * (1 - np.sqrt(x[0] / g))])


def solve(objective, **options):
    return lj.pareto(lj.external(objective), BOX, MIN_MIN, algorithm=LEMMO, **options)


@pytest.mark.parametrize("scale", [1, 1e9])
def test_80_evaluations_approach_a_constrained_front_on_any_scale(scale):
    def objective(x):
        return lj.Outcome(compute_zdt1(x) * [1, scale], [(0.5 - x[0]) * scale, x[0] - 0.8])

    front = solve(objective, budget=80)
    expected = 2 / 3 * (0.8**1.5 - 0.5**1.5) + 0.2 * 0.8**0.5
    assert lj.analysis.hypervolume(front, [1, scale]) > 0.97 * expected * scale


def test_an_equality_is_met_along_the_front():
    front = solve(lambda x: lj.Outcome(compute_zdt1(x), equalities=x[1] + x[2] - 0.6), budget=100)
    assert front.feasible and len(front) > 10
    assert lj.analysis.hypervolume(front, [1, 1]) > 0.8 * 2 / 3


def test_a_region_of_failures_is_avoided():
    def objective(x):
        return lj.Outcome(compute_zdt1(x) * (np.nan if x[0] < 0.4 else 1), x[1] - 0.9)

    front = solve(objective, budget=100)
    assert 0 < front.failures < 40
    assert lj.analysis.hypervolume(front, [1, 1]) > 0.9 * 2 / 3 * (1 - 0.4**1.5)


def test_a_generation_has_population_size_points_in_and_after_the_phase():
    for generation_count in (3, 8):
        front = solve(lambda x: lj.Outcome(compute_zdt1(x), -x[0]), generations=generation_count)
        assert front.generations == generation_count
        assert 20 * generation_count - 10 < front.evaluations <= 20 * generation_count + 16


def test_requests_beyond_a_batch_get_distinct_points_and_other_points_may_be_told():
    optimizer, rng = lj.Optimizer(BOX, MIN_MIN, algorithm=LEMMO), np.random.default_rng(0)
    for _ in range(6):
        points = [*optimizer.ask(15), rng.random(5)]
        optimizer.tell(points, [lj.Outcome(compute_zdt1(x), -x[0]) for x in points])
    assert len(np.unique(optimizer.result.evaluated.points, axis=0)) == 96
    assert lj.analysis.hypervolume(optimizer.result, [1, 1]) > 0.9 * 2 / 3


@pytest.mark.parametrize("worker_count", [1, 3, 16])
def test_batches_are_multiples_of_the_worker_count(worker_count):
    space = lj.Space(BOX)
    settings = LEMMO.specialize(space, lj.RunContext(worker_count=worker_count))._surrogate_settings
    counts = settings.count_batch_rows(space, np.arange(-1, 600))
    assert (counts % worker_count == 0).all() and (counts > 0).all()
