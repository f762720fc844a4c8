"""LEM's trust region on problems with closed-form optima."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lemjax as lj
from lemjax.algorithms.lem.config import LEMConfig
from lemjax.utils.program import Program

BOX = lj.Real(-5, 5, 3)  # as in the contract tests, whose compiled programs this shares
SLOPES = np.array([1.0, 2.0, -2.0])


def solve_on_circle(scales=(1, 1), **options):
    """The optimum is -2√2, at (0, -1, 1) / √2."""

    def simulate(x):
        return lj.Outcome(SLOPES @ x, np.multiply(scales, [x @ x - 1, -x[0]]))

    return lj.minimize(lj.external(simulate), BOX, target=-np.sqrt(8) + 1e-8, budget=500, **options)


@pytest.mark.parametrize("scales", [(1, 1), (1e-9, 1e9), (1e9, 1e-9)])
def test_constraint_scales_do_not_matter(scales):
    result = solve_on_circle(scales, trials=3)
    assert (result.status == "target").all() and result.evaluations.max() < 60


def test_batches_need_fewer_rounds_than_single_points():
    batched, serial = solve_on_circle(batch_size=6), solve_on_circle()
    assert batched.status == "target" and batched.evaluations / 6 < serial.evaluations


def test_a_pole_in_a_constraint_does_not_spoil_the_models():
    def simulate(x):
        return lj.Outcome(np.sum(x + 5), np.sum((x + 5 + 1e-6) ** -3.0) - 3)

    result = lj.minimize(lj.external(simulate), BOX, target=3 + 1e-5, budget=250, trials=3)
    assert (result.status == "target").all()


def test_failed_evaluations_beside_the_optimum_are_avoided():
    def simulate(x):
        return lj.Outcome(np.nan if x[0] < -0.3 else np.sum(x**2), 1 - x[1])

    result = lj.minimize(lj.external(simulate), BOX, target=1 + 1e-8, budget=300, trials=3)
    assert (result.status == "target").all()


def test_a_given_point_is_the_only_initial_one():
    assert solve_on_circle(initial=np.ones(3)).info["sample"] == 1


def test_it_starts_beside_a_known_point_that_lacks_its_constraints():
    known = lj.Evaluated([np.array([0.1, -0.6, 0.6])], [-2.3])
    result = solve_on_circle(initial=known)
    assert result.status == "target"
    assert np.abs(np.array(result.evaluated.points) - known.points[0]).max(axis=1).min() < 1e-3


@pytest.mark.parametrize(
    ("algorithm", "context", "expected"),
    [
        (lj.LEM(), lj.RunContext(), False),
        (lj.LEM(), lj.RunContext(operation_count=10**6), True),
        (lj.LEM(), lj.RunContext(worker_count=1), True),
        (lj.LEM(), lj.RunContext(output_sizes=lj.OutputSizes(residuals=5)), True),
        (lj.LEM(), lj.RunContext(noisy=True, worker_count=1), False),
        (lj.LEM(expensive=True), lj.RunContext(), True),
        (lj.LEM(expensive=False), lj.RunContext(worker_count=1), False),
        (lj.LEM(learns=False), lj.RunContext(worker_count=1), False),
    ],
)
def test_it_runs_with_outputs_or_an_expensive_objective(algorithm, context, expected):
    space = lj.Space(BOX)
    assert LEMConfig(algorithm.specialize(space, context), space).has_trust_region == expected


def test_operation_count_multiplies_a_loop_body_by_its_length():
    def compute_power(matrix):
        return jax.lax.scan(lambda power, _: (power @ matrix, None), matrix, length=7)[0]

    assert Program.trace(compute_power, jnp.eye(10)).estimate_operation_count() == 7 * 10**3


def test_wide_integers_move_with_the_reals():
    def simulate(point):
        count, x = point["count"], point["x"]
        return lj.Outcome((count - 700) ** 2 / 1e4 + (x - 4) ** 2, x + count / 100 - 8)

    counts = np.arange(1001)
    expected = ((counts - 700) ** 2 / 1e4 + (np.minimum(8 - counts / 100, 4) - 4) ** 2).min()
    space = {"count": lj.Integer(0, 1000), "x": lj.Real(-5, 5)}
    result = lj.minimize(lj.external(simulate), space, budget=60, trials=3)
    np.testing.assert_allclose(result.value, expected, rtol=1e-3)
