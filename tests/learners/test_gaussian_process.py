"""The Gaussian process, compared with a direct NumPy implementation."""

import jax
import numpy as np
import pytest

import lemjax as lj
from lemjax.learners import gaussian_process
from lemjax.learners.gaussian_process import GeneMetric, Hyperparameters, fit_process

SPACE = lj.Real(0, 1, 3), lj.Categorical([0, 1, 2], 1)


def sample_genes(seed, count):
    rng = np.random.default_rng(seed)
    return rng.random((count, 3)), rng.integers(3, size=(count, 1))


def compute_outputs(genes):
    """An objective, a constraint that ignores most genes, and a constant."""
    x, category = genes
    objective = np.sin(4 * x[:, 0]) + x[:, 1] ** 2 + 0.3 * (category[:, 0] == 1)
    return np.column_stack([objective, x[:, 2] - 0.4, -np.ones(len(x))])


@jax.jit
def fit_and_predict(space, genes, values, queries):
    metric = GeneMetric(space)

    def refit(hyperparameters, _):
        return fit_process(metric, hyperparameters, genes, values, 1)[::-1]

    _, processes = jax.lax.scan(refit, Hyperparameters.create(4, 3, 2), length=6)
    process = lj.tree_index(processes, -1)
    pairs = process.pair_with_examples(metric, queries, metric.embed(queries))
    return process, process.warp_values(values), *process.predict(pairs)


def compute_kernel(log_weights, a, b):
    mismatches = gaussian_process._MISMATCH_DISTANCE * (a[1][:, None] != b[1])
    distances = np.concatenate([(a[0][:, None] - b[0]) ** 2, mismatches], axis=2)
    r = np.sqrt(distances @ np.exp(log_weights))
    return (1 + r + r**2 / 3) * np.exp(-r)


def test_predictions_equal_those_of_ordinary_kriging():
    genes, queries = sample_genes(0, 40), sample_genes(1, 30)
    values = compute_outputs(genes) + np.random.default_rng(2).normal(0, 0.1, (40, 1)) * [1, 0, 0]
    values[::7, 0] = np.nan
    process, warped, mean, deviation = jax.device_get(
        fit_and_predict(lj.Space(SPACE), genes, values, queries)
    )
    is_known, hyperparameters = np.isfinite(values[:, 0]), process.hyperparameters
    genes, targets = lj.tree_index(genes, is_known), warped[is_known, 0]
    matrix = compute_kernel(hyperparameters.log_weights[0], genes, genes)
    precision = np.linalg.inv(matrix + np.exp(hyperparameters.log_noise[0]) * np.eye(len(targets)))
    prior_mean = precision.sum(axis=0) @ targets / precision.sum()
    weights = precision @ (targets - prior_mean)
    covariance = compute_kernel(hyperparameters.log_weights[0], queries, genes)
    np.testing.assert_allclose(mean[:, 0], prior_mean + covariance @ weights, atol=0.01)
    fractions = 1 - np.sum(covariance @ precision * covariance, axis=1)
    variance = np.mean(weights * (targets - prior_mean))
    np.testing.assert_allclose(deviation[:, 0], np.sqrt(fractions * variance), rtol=0.03)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_each_kernel_finds_its_genes_on_any_scale(scale):
    genes, queries = sample_genes(0, 40), sample_genes(1, 30)
    values, expected = scale * compute_outputs(genes), compute_outputs(queries)
    process, _, mean, deviation = fit_and_predict(lj.Space(SPACE), genes, values, queries)
    assert process.hyperparameters.log_weights[:, :3].argmax(axis=1).tolist() == [0, 2]
    assert np.corrcoef(mean[:, 0], expected[:, 0])[0, 1] > 0.99
    np.testing.assert_array_equal(mean[:, 1:] > 0, expected[:, 1:] > 0)
    assert np.isfinite(deviation).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0, 3e38])
def test_degenerate_examples_give_finite_predictions(value):
    genes = lj.tree_index(sample_genes(0, 2), np.arange(40) % 2)
    values = np.full((40, 3), value)
    *_, mean, deviation = fit_and_predict(lj.Space(SPACE), genes, values, sample_genes(1, 30))
    assert np.isfinite(mean).all() and (deviation > 0).all()
