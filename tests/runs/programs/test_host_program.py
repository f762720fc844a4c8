import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lemjax as lj
from lemjax.runs.programs import host_program, prefetch
from lemjax.runs.programs.host_program import call_on_host, get_host_program


@pytest.fixture
def compiled_segments(monkeypatch):
    """A list with the index of each segment that is lowered."""
    indices, compile_segment = [], host_program._compile_segment

    def record_segment(partition, index, *arguments):
        indices.append(index)
        return compile_segment(partition, index, *arguments)

    monkeypatch.setattr(host_program, "_compile_segment", record_segment)
    return indices


def run_phases(index, is_scaled, x, count):
    shared, only_in_branch = jnp.cumsum(x), jnp.sin(x)

    def run_nested():
        scale = lj.mark_phase(lambda y: y * shared)
        return jax.lax.cond(is_scaled, scale, lambda y: y, only_in_branch) + 1, count + 1, True

    branches = [
        lambda: (x, count, False),
        run_nested,
        lj.mark_phase(lambda: (-shared, count, True)),
    ]
    y, new_count, has_run = jax.lax.switch(index, branches)
    return y + shared, new_count, has_run, x, 7


def test_segments_equal_numpy_and_compile_once_when_needed(compiled_segments):
    x, count, compiled_counts = np.linspace(1, 2, 5000), np.int64(2**60 + 1), []
    for index, is_scaled in itertools.product(range(3), (False, True)):
        y, *others = call_on_host(run_phases, np.int32(index), np.bool_(is_scaled), x, count)
        shared = np.cumsum(x)
        expected = [x, np.sin(x) * (shared if is_scaled else 1) + 1, -shared][index] + shared
        np.testing.assert_allclose(y, expected, rtol=1e-12, atol=1e-9)
        np.testing.assert_equal(others, [count + (index == 1), index > 0, x, 7])
        compiled_counts.append(len(compiled_segments))
    assert len(set(compiled_segments)) == len(compiled_segments)
    assert compiled_counts[0] == compiled_counts[1] < compiled_counts[2] < compiled_counts[3]
    assert compiled_counts[3] < compiled_counts[4] == compiled_counts[5]


def test_prefetching_compiles_every_phase_while_the_host_waits(monkeypatch):
    monkeypatch.setattr(prefetch, "_IDLE_SECONDS_TO_COMPILE_ALL", 0)
    program = get_host_program(run_phases, np.int32(0), np.True_, np.ones(2), np.int64(0))
    previous_threads = set(threading.enumerate())
    prefetch.prefetch_segments(program, owner=monkeypatch)
    for thread in set(threading.enumerate()) - previous_threads:
        thread.join()
    assert program.is_complete()


def test_typed_keys_large_arrays_and_callbacks_pass_through_phases():
    def draw_numbers(is_active, key, table):
        def run_phase():
            mean = jax.pure_callback(
                np.mean, jax.ShapeDtypeStruct((), "float32"), table.astype("float32")
            )
            return jax.random.fold_in(key, 1), table + mean

        return jax.lax.cond(is_active, lj.mark_phase(run_phase), lambda: (key, table))

    key, table = jax.random.key(3), np.ones((300, 300))
    new_key, new_table = call_on_host(draw_numbers, np.True_, key, table)
    assert new_key == jax.random.fold_in(key, 1) and (new_table == 2).all()
