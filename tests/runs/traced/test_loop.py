"""The accelerators' chunked loop gives the CPU's results, with no control flow in a chunk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interfaces import assert_same, sphere

import lemjax as lj
from lemjax.runs.config import MonitorConfig, RunConfig
from lemjax.runs.traced import chunking
from lemjax.runs.traced.executor import map_over_group
from lemjax.runs.traced.loop import Loop
from lemjax.runs.traced.run import TracedRun
from lemjax.utils.program import iterate_inner_jaxprs

GRID = lj.Integer(-30, 30, 12)


def compute_distance(x):
    return abs(x - 7).sum()  # exact on every platform


def build_loop(objective, algorithm, **options):
    config = RunConfig(lj.Real(0, 1, 30), "min", algorithm, **options)
    return TracedRun(objective, (), config, MonitorConfig()).loop


@lj.pytree
class SparseFilter(lj.Learner):
    """Accepts one child in seven, so that a batch takes several passes and sometimes `cap`."""

    holds_key: bool = lj.static(default=False)  # a JAX key in the algorithm's state

    def fit(self, space, high, low):
        return jax.random.key(0) if self.holds_key else ()

    def accepts(self, space, model, candidates):
        return candidates[0].sum(axis=1) % 7 == 0


CASES = {
    "sparse filter": (lj.GA(20, learner=SparseFilter(), cap=4), {"budget": 777, "target": 20}),
    "several groups": (lj.KNNGA(200, k=4), {"generations": 5}),
    "verified": (lj.KNNGA(20, verify=True, learning_gap=2), {"target": 0, "delta": 0.2}),
    "rules by progress": (lj.LEM3(40), {"budget": 999, "patience": 4}),
    "LEM3 with a filter": (lj.LEM3(20, learner=SparseFilter(holds_key=True)), {"generations": 20}),
}


@pytest.mark.parametrize("name", CASES)
def test_chunked_loop_gives_the_same_trials_as_plain_loop(name, accelerator_primitives):
    algorithm, options = CASES[name]
    expected = lj.minimize(compute_distance, GRID, algorithm=algorithm, trials=5, **options)
    with accelerator_primitives():
        actual = lj.minimize(compute_distance, GRID, algorithm=algorithm, trials=5, **options)
    assert_same(actual, expected)
    assert str(actual[4].rules) == str(expected[4].rules)


def test_chunked_loop_confirms_noisy_targets_and_resumes_exactly(accelerator_primitives, tmp_path):
    objective = lj.noisy(lambda x, key: compute_distance(x) + jax.random.randint(key, (), -9, 10))
    options = {"algorithm": CASES["sparse filter"][0], "trials": 5, "target": 30}
    options["constraints"] = lambda x: x[0] - 5
    expected = lj.minimize(objective, GRID, budget=900, **options)
    with accelerator_primitives():
        for limit in ({"generations": 3, "budget": 900}, {"budget": 900}):
            actual = lj.minimize(objective, GRID, checkpoint=tmp_path / "a.db", **limit, **options)
    assert_same(actual, expected)
    assert "target" in expected.status


def test_chunked_loop_gives_the_same_fronts_as_plain_loop(accelerator_primitives):
    def find_fronts():
        # The surrogate phase computes in floats, whose rounding differs between the loops.
        algorithm = lj.LEMMO(10, archive=20, learner=[lj.Tree(), lj.KNN(1)], surrogate_budget=0)
        options = {"algorithm": algorithm, "trials": 3, "budget": 555}
        return lj.pareto(lambda x: (x.sum(), -x[0] - x[1]), GRID, ["min", "min"], **options)

    expected = find_fronts()
    with accelerator_primitives():
        actual = find_fronts()
    np.testing.assert_equal((actual.x, actual.info), (expected.x, expected.info))


def test_an_overridden_ask_is_still_called(accelerator_primitives):
    @lj.pytree
    class FixedFirstGene(lj.KNNGA):
        def ask(self, space, state, key):
            batch, state = super().ask(space, state, key)
            return lj.Batch((batch.genes[0].at[:, 0].set(-3),), batch.mask), state

    with accelerator_primitives():
        result = lj.minimize(compute_distance, GRID, algorithm=FixedFirstGene(10), generations=9)
    assert result.x[0] == -3


@pytest.mark.parametrize("algorithm", [lj.GA(100), lj.KNNGA(100), lj.KNNGA(100, verify=True)])
def test_the_only_data_dependent_control_flow_is_the_outer_loop(algorithm):
    objective = lj.noisy(lambda x, key: sphere(x) + jax.random.uniform(key))
    loop, indices = build_loop(objective, algorithm, target=0), np.arange(100, dtype=np.int32)
    group = jax.eval_shape(
        map_over_group(Loop.init_trial, is_vectorized=True), loop, (indices, indices)
    )
    traced = jax.jit(map_over_group(Loop.run_rounds, is_vectorized=True)).trace(
        loop, (indices, group, indices)
    )
    assert list(iterate_control_flow(traced.jaxpr.jaxpr)) == ["while"]


def iterate_control_flow(jaxpr):
    """Yields each `while`, and each `cond` on a computed index, that an accelerator would run."""
    constants = set()
    for equation in jaxpr.eqns:
        name, inner_jaxprs = equation.primitive.name, list(iterate_inner_jaxprs(equation))
        is_constant = all(hasattr(v, "val") or v in constants for v in equation.invars[:1])
        if name == "convert_element_type" and is_constant:
            constants.update(equation.outvars)
        if equation.params.get("branches_platforms"):
            inner_jaxprs = inner_jaxprs[-1:]
        elif name == "while" or (name == "cond" and not is_constant):
            yield name
        for inner in inner_jaxprs:
            yield from iterate_control_flow(getattr(inner, "jaxpr", inner))


def test_an_expensive_objective_is_not_evaluated_on_unfilled_batches():
    def simulate(x):
        return jax.lax.fori_loop(0, 500, lambda _, y: jnp.sin(y), x).sum()

    def multiply(x):
        return (np.ones((2000, 30), np.float32) @ x).sum()

    def choose_length(objective, trial_count):
        return chunking.choose_chunk_length(build_loop(objective, lj.KNNGA(100)), trial_count)

    assert choose_length(sphere, 100) == choose_length(multiply, 1) == chunking.CHUNK_LENGTH
    assert choose_length(sphere, 100_000) == 1
    assert choose_length(simulate, 1) is choose_length(multiply, 100) is None
