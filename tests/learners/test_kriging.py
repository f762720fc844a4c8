"""The local kriging model against closed forms and finite differences."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from lemjax.learners.kriging import create_kernel, fit_kriging
from lemjax.learners.separable_polynomial import SeparableBasis

SLOPES = np.array([1.0, -2.0, 0.5])


def compute_outputs(points):
    """A linear, a quadratic and an exponential output, which are all 0 at the origin."""
    linear = points @ SLOPES
    return np.column_stack([linear, (points**2).sum(axis=1) - linear, np.expm1(2 * linear) / 100])


@pytest.fixture(scope="module")
def model():
    points = np.random.default_rng(0).normal(size=(30, 3)) / 2
    points = points[np.argsort(-np.linalg.norm(points, axis=1))]
    targets, is_valid = compute_outputs(points), np.arange(30) >= 4
    targets[~is_valid] = 1e9
    with jax.enable_x64():
        fit, kernel = jax.jit(fit_kriging), create_kernel()
        for move_index in range(12):
            model = fit(points, targets, is_valid, kernel, move_index, 3, np.eye(3))
            kernel = model.kernel
        yield model


def test_predictions_are_accurate_near_the_origin(model):
    points = np.random.default_rng(1).normal(size=(20, 3)) / 5
    errors = np.abs(model.predict(points) - compute_outputs(points)).max(axis=0)
    assert (errors < [1e-4, 1e-3, 1e-2]).all()


def test_separable_output_needs_fewer_examples_than_a_full_quadratic():
    """The variables are rotated coordinates. A full quadratic in 10 would need 66 examples."""
    rng = np.random.default_rng(0)
    axes, scales = np.linalg.qr(rng.normal(size=(10, 10)))[0], rng.uniform(1, 5, 10)

    def compute_output(points):
        variables = points @ axes.T
        return (scales * variables**2 + variables**3 - variables).sum(axis=1, keepdims=True)

    points, queries = rng.normal(size=(2, 50, 10)) / 3
    points = points[np.argsort(-np.linalg.norm(points, axis=1))]
    with jax.enable_x64():
        examples = points, compute_output(points), np.ones(50, bool)
        model = jax.jit(fit_kriging)(*examples, create_kernel(), 0, 10, axes)
        errors = model.predict(queries) - compute_output(queries)
    assert np.abs(errors).max() < 0.05 * compute_output(queries).std()


def test_only_the_exponential_output_is_warped(model):
    assert (model.warps > 0).tolist() == [False, False, True]


def test_derivatives_match_finite_differences(model):
    # Fitted weights are so large that their rounding errors would swamp the differences.
    model = replace(model, weights=np.random.default_rng(2).normal(size=(30, 3)) / 30)
    model = replace(
        model,
        basis=SeparableBasis.create(np.random.default_rng(3).normal(size=(3, 3)), 30.0),
        coefficients=np.random.default_rng(4).normal(size=(12, 3)) / 30,
    )
    model = replace(model, length_scale=np.float64(0.7), warps=np.array([0, 0, 2.0]))
    point, multipliers = np.array([0.1, -0.2, 0.3]), np.array([1.0, -0.5, 3.0])
    steps = 1e-3 * np.eye(3)
    jacobian = (model.predict(point + steps) - model.predict(point - steps)).T / 2e-3
    np.testing.assert_allclose(model.compute_jacobian(point), jacobian, atol=1e-6)
    differences = [
        model.compute_jacobian(point + s) - model.compute_jacobian(point - s) for s in steps
    ]
    hessian = multipliers @ np.array(differences) / 2e-3
    np.testing.assert_allclose(model.compute_hessian(point, multipliers), hessian, atol=1e-6)
