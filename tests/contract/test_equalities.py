"""The default algorithm finds the optimum on an equality, however that is stated."""

import numpy as np
import pytest
from interfaces import solve_external, solve_traced

import lemjax as lj

TOLERANCE = 1e-4
OPTIMUM = -5.0  # of `compute_value` on the unit circle


def compute_value(x, xp):
    return 3 * x[0] - 4 * x[1]


def compute_error(x, xp):
    return x @ x - 1


def compute_excess(x, xp):
    return abs(compute_error(x, xp)) - TOLERANCE


ROUTES = {
    "equalities": (compute_value, {"equalities": compute_error}),
    "constraints": (compute_value, {"constraints": compute_excess}),
    "outcome equalities": (
        lambda x, xp: lj.Outcome(compute_value(x, xp), equalities=compute_error(x, xp)),
        {},
    ),
    "outcome constraints": (
        lambda x, xp: lj.Outcome(compute_value(x, xp), compute_excess(x, xp)),
        {},
    ),
}


# On the host, the four routes need only two programs.
@pytest.mark.parametrize(
    ("interface", "route"),
    [(solve_traced, "equalities"), *((solve_external, route) for route in ROUTES)],
)
def test_every_route_reaches_the_constrained_optimum(interface, route):
    objective, options = ROUTES[route]
    result = interface(objective, lj.Real(-2, 3, shape=2), target=OPTIMUM, budget=3000, **options)
    assert result.feasible and result.status == "target"
    assert abs(compute_error(np.asarray(result.x, float), np)) <= TOLERANCE
    if options and result.evaluated is not None:
        assert max(compute_excess(x, np) for x in result.evaluated.points) <= 0
