"""Feasibility rules and initial points, for every algorithm through every interface."""

import numpy as np
import pytest
from interfaces import get_initial_count

import lemjax as lj

INTERVAL = lj.Real(-5, 5)


def compute_square(x, xp):
    return x**2


def build_quadratic(slope, curvature, offset):
    p = np.array([slope, curvature, offset], float)
    return lambda x, xp: xp.stack([x, x**2, 1.0]) @ p


def solve_with_a_priori_constraint(solve, g, **options):
    return solve(compute_square, INTERVAL, constraints=g, **options)


def solve_with_outcome(solve, g, **options):
    return solve(lambda x, xp: lj.Outcome(x**2, g(x, xp)), INTERVAL, **options)


@pytest.fixture(params=[solve_with_a_priori_constraint, solve_with_outcome])
def solve_constrained(request, solve):
    return lambda g, **options: request.param(solve, g, **options)


@pytest.mark.slow
def test_feasible_beats_infeasible(solve_constrained):
    result = solve_constrained(build_quadratic(-1, 0, 1), budget=1000)
    assert result.feasible and 1 <= result.x < 1.01 and result.violation == 0
    assert result.evaluations == 1000 and np.nanmin(result.history.best) >= 1


@pytest.mark.slow
def test_an_impossible_constraint_gives_the_least_violation(solve_constrained):
    result = solve_constrained(build_quadratic(-4, 1, 5), budget=1000)
    assert not result.feasible and result.x == pytest.approx(2, abs=0.02)
    assert (result.violation, result.value) == pytest.approx((1, result.x**2), rel=1e-3)
    assert np.isnan(result.history.best).all()


@pytest.mark.slow
def test_a_nan_constraint_is_violated(solve_constrained):
    result = solve_constrained(build_quadratic(0, 0, np.nan), budget=200)
    assert not result.feasible and result.violation > 1e30


@pytest.mark.slow
def test_points_that_violate_an_a_priori_constraint_are_never_evaluated(solve_on_host):
    def compute_narrow_interval(x, xp):
        return [4.3 - x, {"top": x - 4.301}]

    result = solve_with_a_priori_constraint(solve_on_host, compute_narrow_interval, budget=200)
    assert result.evaluations == 200
    assert 4.3 <= min(result.evaluated.points) <= max(result.evaluated.points) <= 4.301


@pytest.mark.slow
def test_initial_points_with_and_without_values(solve, algorithm):
    result = solve(compute_square, INTERVAL, initial=[4.0, 0.0], generations=0)
    # LEM's trust region, which runs on the host, starts from the given points alone.
    adds_points = not (isinstance(algorithm, lj.LEM) and isinstance(result.evaluated, lj.Evaluated))
    initial_count = get_initial_count(algorithm)
    assert (result.x, result.evaluations) == (0, initial_count if adds_points else 2)
    known = lj.Evaluated([4.0, 3.0, 0.0], [-1.0, np.nan, None])
    result = solve(compute_square, INTERVAL, initial=known, generations=0)
    assert (result.x, result.value, result.failures) == (4, -1, 0)
    assert result.evaluations == (initial_count if adds_points else 3) - 2


@pytest.mark.slow
def test_the_best_of_many_known_points_are_used(solve):
    points = np.linspace(4, -4, 161)
    result = solve(compute_square, INTERVAL, initial=lj.Evaluated(points, points**2), budget=10)
    assert (result.value, result.evaluations) == (0, 10)


@pytest.mark.parametrize(
    ("initial", "message"),
    [
        ([6.0], "outside"),
        ([[1.0, 2.0]], "shape"),
        (np.zeros(51), "population_size"),
        (lj.Evaluated([1.0], [1, 2]), "one value"),
    ],
)
def test_invalid_initial_points_raise_input_error(solve, initial, message):
    with pytest.raises(lj.InputError, match=f"initial.*{message}"):
        solve(compute_square, INTERVAL, initial=initial)
