"""The repair of points that violate a priori constraints, compared with SciPy's projection."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interfaces import assert_same
from output_search import OutputSearch
from scipy import optimize

import lemjax as lj
from lemjax.runs.objective import APrioriConstraints
from lemjax.runs.traced.repair import TracedRepair
from lemjax.trials.repair import RealGenes

BOX = lj.Real(-1, 1, shape=3)
POINTS = np.random.default_rng(0).uniform(-1, 1, (6, 3))
NORMALS = np.random.default_rng(1).normal(size=(6, 3))
TIMES = np.linspace(0, 1, 6)


def pad_constraints(*values):
    """All cases have six constraints, so that they share one compiled step."""
    return [*values, *[-1.0] * (6 - len(values))]


CASES = {
    "polytope": lambda x: NORMALS @ x - 0.2,
    "bounds": lambda x: pad_constraints(1.5 - x.sum()),
    "ball": lambda x: pad_constraints((x - 0.3) @ (x - 0.3) - 0.1),
    "outside a ball": lambda x: pad_constraints(0.9 - x @ x),
    "two abs": lambda x: pad_constraints(*(abs(NORMALS[:2] @ x - 0.1) - 1e-8)),
    "band": lambda x: abs(np.vander(TIMES, 3) @ x - 0.5 * TIMES) - 0.05,
    "float32": lambda x: pad_constraints(abs((x.astype(np.float32) + 9).sum() - 28) - 1e-4),
}


def repair_on_host(constraints, points=POINTS):
    optimizer = lj.Optimizer(BOX, algorithm=OutputSearch(), constraints=constraints, initial=points)
    return np.array(optimizer.ask())


def project_with_scipy(constraints, point, start):
    return optimize.minimize(
        lambda x: (x - point) @ (x - point),
        start,
        bounds=[(-1, 1)] * 3,
        constraints={"type": "ineq", "fun": lambda x: -np.array(constraints(x))},
        options={"eps": 1e-6},
    ).x


@pytest.mark.parametrize("name", CASES)
def test_a_repaired_point_is_feasible_and_near_the_projection(name):
    constraints = CASES[name]
    references = {
        "two abs": lambda x: np.outer([1, -1], NORMALS[:2] @ x - 0.1).ravel() - 1e-8,
        "float32": lambda x: np.array([1, -1]) * (x.sum() - 1) - 1e-4,
    }
    for point, repaired in zip(POINTS, repair_on_host(constraints), strict=True):
        assert max(constraints(repaired)) <= 0 and abs(repaired).max() <= 1
        if max(constraints(point)) <= 0:
            np.testing.assert_array_equal(repaired, point)
        else:
            expected = project_with_scipy(references.get(name, constraints), point, repaired)
            assert np.linalg.norm(repaired - point) <= 1.02 * np.linalg.norm(expected - point)


def test_the_scales_of_the_constraints_do_not_matter():
    scales = 10.0 ** np.array([-30, -8, 0, 3, 9, 200])
    scaled = repair_on_host(lambda x: scales * CASES["polytope"](x))
    np.testing.assert_allclose(scaled, repair_on_host(CASES["polytope"]), atol=1e-8)


def test_a_point_that_cannot_be_repaired_is_not_evaluated():
    def constraints(x):
        return pad_constraints(1.0 if x[0] < 0 else x[1])

    repaired = repair_on_host(constraints)
    np.testing.assert_array_equal(repaired[:, 0], POINTS[POINTS[:, 0] >= 0, 0])


def test_merging_many_constraints_keeps_their_feasibility_and_norm():
    values = np.random.default_rng(0).normal(-3.5, 1, (20, 5000))
    merged = RealGenes.of(lj.Space(BOX)).merge_constraints(values, np)
    assert merged.shape[1] <= 256
    np.testing.assert_allclose(*(np.linalg.norm(a.clip(0), axis=1) for a in (merged, values)))


def compute_sum_in_a_loop(x):
    """Reverse-mode autodiff does not support its `while_loop`."""
    return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x[c[0]]), (0, 0.0))[1]


@pytest.mark.parametrize(
    "compute_sum",
    [compute_sum_in_a_loop, lambda x: x.sum() + jnp.sqrt(x[0] - x[0])],
    ids=["missing", "nan"],
)
def test_finite_differences_replace_an_unusable_derivative(compute_sum, accelerator_primitives):
    constraints = APrioriConstraints(lambda x: compute_sum(x) - 0.1, None, 0.0)
    repair, points = TracedRepair.of(constraints, lj.Space(BOX)), POINTS.astype(np.float32) / 2
    mask = np.arange(6) > 0
    with accelerator_primitives():
        (repaired,), values = jax.jit(TracedRepair.repair_rows)(repair, (points,), mask, None)
    excess = points.sum(axis=1, keepdims=True) - 0.1
    np.testing.assert_allclose(values, excess, atol=1e-6)
    np.testing.assert_allclose(repaired, points - mask[:, None] * excess.clip(0) / 3, atol=5e-3)


@lj.pytree
class EstimatingSearch(OutputSearch):
    has_estimate = True

    def estimate_optimum(self, space, state):
        count, rate, x = state.population
        return (count[0], rate.mean(axis=0), x.mean(axis=0)), jnp.bool_(True)


MIXED = {"count": lj.Integer(1, 3), "rate": lj.Real(1e-2, 1e2, log=True), "x": lj.Real(-2, 2, 2)}


def compute_mixed_errors(point):
    return [point["x"] @ point["x"] - point["count"], point["rate"] * point["count"] - 6]


def compute_mixed_value(point, key=None):
    """Fails unless the point is feasible."""
    errors = jnp.array(compute_mixed_errors(point))
    return jnp.where((abs(errors) <= 1e-4).all(), point["count"], jnp.nan)


@pytest.mark.parametrize("wrap", [lj.noisy, functools.partial(lj.external, noisy=True)])
def test_no_infeasible_point_is_evaluated_not_even_an_estimate(wrap):
    options = {"algorithm": EstimatingSearch(), "equalities": compute_mixed_errors, "budget": 40}
    result = lj.minimize(wrap(compute_mixed_value), MIXED, **options)
    assert result.feasible and result.failures == 0 and result.evaluations == 40
    assert np.abs(compute_mixed_errors(result.x)).max() <= 1e-4
    assert result.info["repaired_rows"] >= 24


@pytest.mark.parametrize("wrap", [lambda f: f, lj.external], ids=["traced", "external"])
def test_known_points_are_not_repaired_and_a_run_resumes_exactly(wrap, tmp_path):
    def solve(budget, **options):
        options |= {"algorithm": OutputSearch(), "constraints": CASES["ball"], "initial": initial}
        return lj.minimize(wrap(lambda x: x.sum()), BOX, budget=budget, **options)

    initial = lj.Evaluated([-np.ones(3), np.ones(3)], [-3.0, None])
    expected = solve(40)
    assert expected.feasible and expected.value >= 0.9 - 0.3**0.5 - 1e-6
    assert expected.info["repaired_rows"] > 10
    for budget in (3, 20, 40):
        resumed = solve(budget, checkpoint=tmp_path / "run.db")
    assert_same(resumed, expected)
