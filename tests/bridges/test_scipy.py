"""`lj.scipy_method` as a method of `scipy.optimize.minimize`."""

import sys

import numpy as np
import pytest
from scipy import optimize

import lemjax as lj
from lemjax.bridges import scipy as bridge

GA_OPTIONS = {"algorithm": lj.GA(), "maxfev": 3000}


def compute_sphere(x, centre=2.0):
    return np.sum((x - centre) ** 2)


@pytest.mark.parametrize(
    "restrictions",
    [
        {},
        {"bounds": [(0, 1), (None, 1.5), (None, None)]},
        {
            "bounds": optimize.Bounds(-1, 1),
            "constraints": optimize.LinearConstraint([1, 0, 0], 0, 0.5),
        },
        {
            "bounds": [(-3, 3)] * 3,
            "constraints": {"type": "ineq", "fun": lambda x, a: a - x[1], "args": (1,)},
        },
        {
            "bounds": [(-3, 3)] * 3,
            "constraints": [optimize.NonlinearConstraint(lambda x: x[:2] ** 2, 0, 1)],
        },
    ],
)
def test_result_matches_slsqp(restrictions):
    calls, x0 = [], np.zeros(3)
    actual = optimize.minimize(
        lambda x, centre: calls.append(x) or compute_sphere(x, centre),
        x0,
        2.5,
        lj.scipy_method,
        options=GA_OPTIONS,
        **restrictions,
    )
    expected = optimize.minimize(compute_sphere, x0, 2.5, "SLSQP", **restrictions)
    assert isinstance(actual, optimize.OptimizeResult) and actual.success and actual.maxcv == 0
    np.testing.assert_allclose(actual.x, expected.x, atol=0.02)
    assert (actual.nfev, actual.fun) == (len(calls), compute_sphere(actual.x, 2.5)) and (
        calls[0] == x0
    ).all()


@pytest.mark.parametrize("bound", [1e10, 1e20, 1e308])
def test_huge_bounds_are_treated_as_unbounded(bound):
    arguments = {"bounds": [(-bound, bound)] * 2, "options": {"maxfev": 1000}}
    result = optimize.minimize(optimize.rosen, np.zeros(2), method=lj.scipy_method, **arguments)
    np.testing.assert_allclose(result.x, 1, atol=1e-3)


@pytest.mark.parametrize("high", [None, 1e20])
def test_optimum_on_a_single_bound_is_reached_exactly(high):
    calls, bounds = [], [(0, high), (3, high), (None, -1)]
    result = optimize.minimize(
        lambda x: calls.append(x) or compute_sphere(x, -0.5),
        [1, 4, -2],
        method=lj.scipy_method,
        bounds=bounds,
        options=GA_OPTIONS,
    )
    assert result.x.tolist() == [0, 3, -1] and (np.min(calls, axis=0)[:2] == [0, 3]).all()


@pytest.mark.parametrize(
    ("x0", "scale", "expected"),
    [
        ([0.01, 5, 0], None, [1, 1, 1]),
        ([1e-6, 1e6, 0], None, [1e-6, 1e6, 1]),
        ([1e-6, 1e6, 0], [0.1, 0, 20], [0.1, 0, 20]),
    ],
)
def test_scale_is_the_initial_standard_deviation(x0, scale, expected):
    calls, options = [], {"algorithm": lj.GA(), "maxiter": 0, "scale": scale}
    optimize.minimize(lambda x: calls.append(x) or 0, x0, method=lj.scipy_method, options=options)
    np.testing.assert_allclose(np.std(calls, axis=0), expected, rtol=0.3)


@pytest.mark.parametrize("scale", [-1, np.nan, [1, 2], "wide"])
def test_invalid_scale_raises_input_error(scale):
    with pytest.raises(lj.InputError, match="scale"):
        optimize.minimize(sum, np.zeros(3), method=lj.scipy_method, options={"scale": scale})


def test_each_side_and_each_equality_is_passed_separately(monkeypatch):
    received = {}

    def record_arguments(objective, space, **options):
        received.update(options, objective=objective.function)
        raise InterruptedError

    constraints = [
        {"type": "eq", "fun": lambda x, total: x.sum() - total, "args": (1,)},
        {"type": "ineq", "fun": lambda x: np.inf},
        optimize.NonlinearConstraint(lambda x: x, [-1, -np.inf, 6], [0.5, np.inf, 6]),
        optimize.LinearConstraint(np.eye(3), [0.5, -np.inf, 2], [0.5, 9, 2], [True, True, False]),
    ]
    monkeypatch.setattr(bridge, "minimize", record_arguments)
    x = np.array([1.0, 2, 3])
    with pytest.raises(InterruptedError):
        lj.scipy_method(compute_sphere, x, constraints=constraints, equality_tolerance=0.01)
    outcome = received["objective"](x)
    assert outcome.constraints.tolist() == [-np.inf, -2, 0.5]
    assert outcome.equalities.tolist() == [5, -3, 1]
    assert received["constraints"](x).tolist() == [-7]
    assert received["equalities"](x).tolist() == [0.5]
    assert received["equality_tolerance"] == 0.01


def test_equality_holds_within_the_tolerance_from_an_infeasible_start():
    calls = []
    result = optimize.minimize(
        lambda x: calls.append(x) or compute_sphere(x),
        np.zeros(3),
        method=lj.scipy_method,
        constraints=optimize.LinearConstraint([1, 0, 0], 1, 1),
        options=GA_OPTIONS | {"equality_tolerance": 0.1},
    )
    assert result.success and result.maxcv == 0 and not calls[0].any()
    np.testing.assert_allclose(result.x, [1.1, 2, 2], atol=0.02)


def test_keep_feasible_constraint_is_never_violated():
    def evaluate_if_feasible(x):
        assert x[:2].sum() <= 1
        return compute_sphere(x)

    constraint = optimize.LinearConstraint([[1, 1, 0], [0, 0, 1]], -np.inf, 1, [True, False])
    arguments = {"bounds": [(-5, 5)] * 3, "constraints": constraint, "options": GA_OPTIONS}
    result = optimize.minimize(
        evaluate_if_feasible, np.zeros(3), method=lj.scipy_method, **arguments
    )
    assert result.success and result.fun == pytest.approx(5.5, abs=0.1)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs deferred annotations")
def test_callback_may_have_an_undefined_annotation():
    values = []

    def record_value(intermediate_result: NotImported):  # noqa: F821
        values.append(intermediate_result.fun)

    result = optimize.minimize(
        compute_sphere,
        np.zeros(3),
        method=lj.scipy_method,
        options=GA_OPTIONS,
        callback=record_value,
    )
    assert values[-1] == result.fun


def test_callback_stops_the_run_as_in_scipy():
    def stop_below_one(intermediate_result):
        if intermediate_result.fun < 1:
            raise StopIteration

    x0 = np.zeros(3)
    stopped = optimize.minimize(
        compute_sphere, x0, method=lj.scipy_method, options=GA_OPTIONS, callback=stop_below_one
    )
    assert (
        stopped.status
        == optimize.minimize(compute_sphere, x0, method="SLSQP", callback=stop_below_one).status
    )
    assert not stopped.success and stopped.fun < 1 and stopped.nfev < 3000


def test_infeasible_problem_fails_and_unknown_option_warns():
    x0, callback_points = np.zeros(3), []
    unsatisfiable = {"type": "eq", "fun": lambda x: x @ x + 1}
    with pytest.warns(optimize.OptimizeWarning, match="tol"):
        failed = optimize.minimize(
            compute_sphere,
            x0,
            (),
            lj.scipy_method,
            constraints=unsatisfiable,
            tol=1,
            callback=callback_points.append,
            options=GA_OPTIONS,
        )
    assert (
        not failed.success
        and failed.maxcv == pytest.approx(1, abs=1e-3)
        and callback_points[-1].shape == (3,)
    )
