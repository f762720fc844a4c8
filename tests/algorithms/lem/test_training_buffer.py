"""The ring buffer against a Python list."""

import jax
import numpy as np

import lemjax as lj
from lemjax.algorithms.lem.training_buffer import Examples, TrainingBuffer


def test_buffer_holds_the_latest_points():
    rng, append_rows, expected = np.random.default_rng(0), jax.jit(TrainingBuffer.append_rows), []
    buffer = TrainingBuffer(
        Examples((np.zeros((7, 1)),), lj.Fitness(np.zeros(7))), *np.zeros(3, np.int32)
    )
    for _ in range(40):
        values, (start, stop) = rng.integers(99, size=10) * 1.0, np.sort(rng.integers(11, size=2))
        buffer = append_rows(buffer, Examples((values[:, None],), lj.Fitness(-values)), start, stop)
        expected.extend(values[start:stop])
        (genes,), fitness, is_valid = jax.device_get(buffer.get_latest(5))
        assert genes[is_valid, 0].tolist() == (-fitness.loss[is_valid]).tolist() == expected[-5:]
        assert sorted(buffer.examples.genes[0][buffer.is_stored, 0]) == sorted(expected[-7:])
