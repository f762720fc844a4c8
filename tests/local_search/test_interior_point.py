"""The elastic quadratic program against SciPy's SLSQP."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize

from lemjax.local_search.trust_region.interior_point import solve_elastic_program

DIMENSION, ROW_COUNT = 4, 6
solve = jax.jit(solve_elastic_program)


def solve_with_slsqp(hessian, gradient, normals, offsets, penalties):
    """Returns the optimal value. The last variables are the violations."""

    def compute_objective(variables):
        point, violations = np.split(variables, [DIMENSION])
        return point @ hessian @ point / 2 + gradient @ point + penalties @ violations

    def compute_slack(variables):
        point, violations = np.split(variables, [DIMENSION])
        return np.r_[violations - normals @ point - offsets, violations, 1 - point @ point]

    start = np.r_[np.zeros(DIMENSION), np.maximum(offsets, 0)]
    constraints = {"type": "ineq", "fun": compute_slack}
    return minimize(compute_objective, start, constraints=constraints, tol=1e-12).fun


def test_solution_is_optimal_whether_or_not_the_rows_are_feasible(x64):
    rng = np.random.default_rng(0)
    for rank in (0, 2, DIMENSION) * 8:
        root = rng.normal(size=(DIMENSION, rank))
        hessian, gradient = root @ root.T, rng.normal(size=DIMENSION) / 2
        normals = rng.normal(size=(ROW_COUNT, DIMENSION))
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        offsets, penalties = rng.uniform(-1, 0.5, ROW_COUNT), np.full(ROW_COUNT, 10.0)
        problem = hessian, gradient, normals, offsets, penalties
        point, multipliers = (np.asarray(part, float) for part in solve(*problem))
        value = point @ hessian @ point / 2 + gradient @ point
        value += penalties @ np.maximum(normals @ point + offsets, 0)
        assert value == pytest.approx(solve_with_slsqp(*problem), abs=1e-5 if x64 else 3e-3)
        assert point @ point <= 1 + 1e-6 and ((multipliers >= 0) & (multipliers <= 10.001)).all()
