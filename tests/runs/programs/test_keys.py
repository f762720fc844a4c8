import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lemjax as lj
from lemjax.algorithms.lem import config
from lemjax.runs.programs.cached_function import to_shapes
from lemjax.runs.programs.keys import compute_trace_key
from lemjax.trials.trial import TrialSpec
from lemjax.utils.program import Program


def compute_key(*inputs):
    return compute_trace_key(TrialSpec.init_trial, to_shapes(jax.tree.map(jax.typeof, inputs)))


def compute_objective_key(function):
    return compute_key(Program.trace(function, np.zeros(3, np.float32)))


def test_keys_depend_on_static_fields_and_shapes_but_not_on_leaves():
    variables = [lj.Real(0, 1, 2), lj.Real(0, 1, 3), lj.Real(1, 2, 2, log=True)]
    variables += [lj.Categorical(options) for options in ([1, 2], [1, 3], [len, abs])]
    inputs = [*map(lj.Space, variables), lj.LEM(), lj.LEM(learns=False), lj.GA(), lj.GA(20)]
    keys = set(map(compute_key, inputs))
    assert len(keys) == len(inputs) and None not in keys
    assert {compute_key(lj.Space(lj.Real(-4, 9, 2))), compute_key(lj.LEM(first=9))} <= keys


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(config, "_MAX_OFFSPRING", 64),
        lambda patch: patch.setattr(lj.Space, "sample", lj.Space.cross),
        lambda patch: patch.setattr(jax, "__version__", "99"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
    ],
)
def test_keys_depend_on_loaded_code_and_on_the_environment(change):
    original = compute_key()
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        assert compute_key() not in (original, None)
    assert compute_key() == original


def test_keys_depend_on_thread_local_settings():
    with jax.enable_x64(True):
        wide_key = compute_key()
    with jax.enable_x64(False):
        assert compute_key() != wide_key


def test_user_code_has_no_key(monkeypatch):
    @lj.pytree
    class CustomGA(lj.GA):
        pass

    assert compute_key(CustomGA()) is None
    assert compute_key(lj.KNN(distance=lambda a, b: 0)) is None
    monkeypatch.setattr(lj.GA, "tell", functools.wraps(lj.GA.tell)(lambda *inputs: None))
    assert compute_key() is None


def test_an_objective_is_keyed_on_its_trace_unless_that_omits_user_code():
    keys = [
        compute_objective_key(lambda x, shift=shift: jax.nn.softplus(x - shift) @ jnp.sort(x))
        for shift in (1.0, 1.0, 1.000001)
    ]
    assert None not in keys and keys[0] == keys[1] != keys[2]
    assert compute_objective_key(lambda x: jax.pure_callback(np.sin, x, x)) is None
    assert compute_objective_key(jax.custom_batching.sequential_vmap(lambda x: x.sum())) is None
