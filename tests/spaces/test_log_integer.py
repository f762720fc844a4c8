"""Integers on a log scale."""

import jax
import numpy as np
import pytest

import lemjax as lj
from lemjax.spaces.embedding import Embedding
from lemjax.spaces.mutation import Mutation
from lemjax.storage.fingerprint import describe_value

LOW, HIGH = np.array([1, 3, 7]), np.array([4096, 2**31 - 1, 7])


def test_sampling_mutation_distance_and_embedding(x64):
    space, count = lj.Space(lj.Integer(LOW, HIGH, log=True)), 20_000

    @jax.jit
    def apply_operators(rng):
        genes, embedding = space.sample(0, count), Embedding(space)
        mutants = space.mutate(rng, genes, Mutation(1.0, None, False, False), np.ones(count, bool))
        vectors = jax.numpy.vstack([embedding.low, embedding.high, embedding.embed(genes)])
        head = lj.tree_index(genes, slice(20))
        decoded = embedding.write_genes(vectors, genes)
        return genes[0], mutants[0], decoded[0], space.distances(head, head)

    genes, mutants, decoded, distances = jax.device_get(apply_operators(lj.Random.of(0)))
    for values in (genes, mutants):
        assert values.dtype.kind == "i" and ((values >= LOW) & (values <= HIGH)).all()
    limits = np.array([1, 2, 10, 1000])
    expected = np.log((limits + 0.5) / 0.5) / np.log(4096.5 / 0.5)
    np.testing.assert_allclose((genes[:, :1] <= limits).mean(axis=0), expected, atol=0.01)
    assert (mutants != genes)[:, :2].all()
    np.testing.assert_array_equal(decoded[:2], [LOW, HIGH])
    np.testing.assert_allclose(decoded[2:], genes, rtol=0 if x64 else 1e-5)
    units = np.log(genes[:20, :2]) / np.log(HIGH / LOW)[:2]
    np.testing.assert_allclose(distances, ((units[:, None] - units) ** 2).sum(axis=2), atol=1e-5)


def test_a_linear_integer_keeps_its_stored_description():
    assert describe_value(lj.Integer(1, 8)).keys() == {"class", "low", "high", "shape"}
    assert describe_value(lj.Integer(1, 8, log=True))["log"] is True


def test_low_must_be_positive():
    with pytest.raises(lj.InputError, match=r"space\['n'\]: low=0"):
        lj.Space({"n": lj.Integer(0, 8, log=True)})
