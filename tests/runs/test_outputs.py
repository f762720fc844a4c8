"""Equalities, least squares, and the vectors that an algorithm gets in `Batch.outputs`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interfaces import assert_same
from output_search import OutputSearch

import lemjax as lj
from lemjax.runs.host import checkpointing, driver, step
from lemjax.trials.outputs import reduce_constraints, reduce_residuals

BOX = lj.Real(-2, 2, shape=2)
least_squares = functools.partial(
    lj.least_squares, algorithm=OutputSearch(), equality_tolerance=0.5
)


def simulate(x, xp=np):
    """Takes one point, or points on a first axis. It fails where x[0] > 1.5."""
    residuals = {"a": x - 1, "b": xp.where(x[..., 0] > 1.5, xp.nan, x[..., 0] * x[..., 1])}
    return lj.Outcome(residuals, x[..., 0] - 0.5, equalities={"sum": x.sum(axis=-1) - 1})


def assert_solves_simulation(result):
    x = np.asarray(result.x, float)
    assert result.value == pytest.approx(((x - 1) ** 2).sum() + x.prod() ** 2, rel=1e-5)
    assert result.feasible and x[0] <= 0.5 and abs(x.sum() - 1) <= 0.5 + 1e-6
    assert result.info["wrong_rows"] == 0 and result.info["known_rows"] > 0


def get_sizes(result):
    return tuple(int(result.info[name]) for name in lj.OutputSizes._fields)


@pytest.fixture
def step_traces(monkeypatch):
    """A list with the `output_sizes` of each trace of the host's full step."""
    traces, run_step = [], step.run_step

    def record_trace(spec, *inputs):
        traces.append(spec.output_sizes)
        return run_step(spec, *inputs)

    monkeypatch.setattr(step, "run_step", record_trace)
    return traces


def test_a_traced_run_delivers_outputs_also_under_jit_and_vmap():
    def solve(seed):
        return least_squares(lambda x: simulate(x, jnp), BOX, budget=120, seed=seed)

    result = solve(jax.random.key(0))
    assert_solves_simulation(result)
    assert get_sizes(result) == (3, 3, 0)
    assert result.info["unknown_rows"] == result.failures > 0
    mapped = jax.jit(jax.vmap(solve))(jax.random.key(0)[None])
    assert mapped.value[0] == pytest.approx(result.value, rel=1e-5)


def test_an_external_run_traces_its_step_once_and_resumes_exactly(step_traces, tmp_path):
    expected = least_squares(lj.external(simulate), BOX, budget=120)
    assert_solves_simulation(expected)
    assert expected.info["unknown_rows"] >= expected.failures > 0
    assert_same(least_squares(lj.external(simulate, batched=True), BOX, budget=120), expected)
    calls = itertools.count()

    def simulate_with_errors(x):
        if next(calls) in (3, 40):
            raise OSError
        return simulate(x)

    options = {"checkpoint": tmp_path / "run.db"}
    for budget in (2, 20, 63, 63, 63):
        try:
            least_squares(lj.external(simulate_with_errors), BOX, budget=budget, **options)
        except OSError:
            continue
    assert_same(least_squares(lj.external(simulate), BOX, budget=120, **options), expected)
    assert step_traces == [(8, 8, 0)]
    with pytest.raises(lj.InputError, match="equality_tolerance"):
        least_squares(lj.external(simulate), BOX, equality_tolerance=0.1, **options)


def test_sizes_that_appear_after_the_first_round_are_delivered():
    initial = lj.Evaluated(np.linspace([-2, 0], [0, -2], 6), np.full(6, 50.0), np.ones(6))
    result = least_squares(lj.external(simulate), BOX, budget=120, initial=initial)
    assert_solves_simulation(result)
    assert get_sizes(result) == (8, 8, 0) and result.generations >= 20


def test_a_host_run_without_constraints_has_no_violation_and_no_outputs():
    result = lj.minimize(lj.external(np.sum), BOX, algorithm=OutputSearch(), budget=30)
    assert get_sizes(result) == (0, 0, 0) and not result.info["has_violation"] and result.feasible


def test_constraints_of_varying_length_still_count_as_a_violation():
    def list_violations(x):
        return lj.Outcome(x.sum(), [-entry for entry in x if entry < 0])

    result = lj.minimize(lj.external(list_violations), BOX, algorithm=OutputSearch(), budget=200)
    assert result.feasible and (result.x >= 0).all() and result.value < 0.5
    assert get_sizes(result) == (0, 0, 0) and result.info["has_violation"]


@pytest.mark.slow
def test_a_repeated_point_has_outputs_while_it_is_cached(monkeypatch, tmp_path):
    def solve(budget, **options):
        objective, space = lj.external(lambda x: x - 3.5), lj.Integer(0, 7, shape=2)
        return least_squares(objective, space, budget=budget, **options)

    assert solve(40).info["unknown_rows"] == 0
    for module in (driver, checkpointing):
        monkeypatch.setattr(module, "VECTOR_CACHE_LENGTH", 5)
    expected = solve(40)
    assert expected.info["unknown_rows"] > 0
    solve(25, checkpoint=tmp_path / "run.db")
    assert_same(solve(40, checkpoint=tmp_path / "run.db"), expected)


def test_an_optimizer_saves_pending_outputs_and_requires_its_equalities(tmp_path):
    def tell_points(optimizer, count):
        for _ in range(count):
            (x,) = optimizer.ask(1)
            optimizer.tell(x, lj.Outcome(x @ x, equalities=x[0] - 1))

    settings = {"algorithm": OutputSearch(), "equalities": lambda x: x[1] / 2}
    optimizer = lj.Optimizer(BOX, equality_tolerance=0.5, **settings)
    tell_points(optimizer, 16)
    optimizer.save(tmp_path / "run.db")
    loaded = lj.Optimizer.load(tmp_path / "run.db", BOX, **settings)
    for each in (optimizer, loaded):
        tell_points(each, 30)
    assert_same(loaded.result, optimizer.result)
    assert get_sizes(loaded.result) == (8, 0, 8) and loaded.result.info["wrong_rows"] == 0
    points = np.array(loaded.result.evaluated.points)
    assert (abs(points[:, 1]) <= 1).all()
    expected = np.maximum(abs(points[:, 0] - 1) - 0.5, 0)
    np.testing.assert_allclose(loaded.result.evaluated.violations, expected)
    with pytest.raises(lj.InputError, match="equalities"):
        lj.Optimizer.load(tmp_path / "run.db", BOX, algorithm=OutputSearch())


@pytest.mark.parametrize("length", [256, 257, 2049, 10_000])
def test_long_vectors_are_reduced_without_changing_feasibility_or_the_loss(length):
    values = np.random.default_rng(0).normal(-3, 1, (20, length))
    constraints, residuals = reduce_constraints(values, np), reduce_residuals(values, np)
    assert constraints.shape[1] <= 256 and residuals.shape[1] <= 2048
    np.testing.assert_array_equal(constraints.max(axis=1), values.max(axis=1))
    np.testing.assert_allclose((residuals**2).sum(axis=1), (values**2).sum(axis=1))


@pytest.mark.parametrize(
    ("residuals", "options", "message"),
    [
        (lambda x: [], {}, "at least one number"),
        (lambda x: "text", {}, "A residual returned"),
        (lambda x: x, {"equalities": lambda x: x[0] == 1}, "An equality is True or False"),
        (lambda x: x, {"equalities": 0.0}, "equalities is 0.0; use a function"),
        (lambda x: x, {"equality_tolerance": -1}, "equality_tolerance is -1"),
    ],
)
def test_invalid_input_raises_input_error(residuals, options, message):
    with pytest.raises(lj.InputError, match=message):
        least_squares(residuals, BOX, **options)
