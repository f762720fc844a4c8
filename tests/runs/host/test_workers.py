"""Asynchronous runs on real pools: hung evaluations, timeouts, errors and crashes."""

import itertools
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pebble
import pytest
import simulators
from interfaces import assert_same, minimize, sphere

import lemjax as lj

BOX = lj.Real(-5, 5, 3)
MAX_WAIT_SECONDS = 120  # reached only if a test fails
SPAWN = multiprocessing.get_context("spawn")
CRASHING_POINT, HANGING_POINT = np.array([4.5, 0, 0]), np.array([-4.5, 0, 0])


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as executor:
        yield executor


@pytest.fixture
def release(pool):
    """An event on which objectives block. It is set before `pool` shuts down."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture(autouse=True)
def export_simulators(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(simulators.__file__), prepend=os.pathsep)


@pytest.mark.parametrize("is_pareto", [False, True])
def test_a_hung_evaluation_stops_no_other_worker(is_pareto, pool, release):
    call_counter = itertools.count(1)

    def objective(x):
        call_number = next(call_counter)
        if call_number == 300:
            release.set()
        assert call_number != 20 or release.wait(MAX_WAIT_SECONDS)
        return (x @ x, sphere(x, np)) if is_pareto else sphere(x, np)

    objective = lj.external(objective, pool)
    if is_pareto:
        result = lj.pareto(objective, BOX, ["min", "min"], algorithm=lj.NSGA2(20), budget=300)
    else:
        result = minimize(objective, BOX, budget=300)
    assert len(np.unique(result.evaluated.points, axis=0)) == next(call_counter) - 1 == 300
    assert result.evaluations == 300 and result.generations >= 5


def test_one_worker_gives_the_serial_result(algorithm, pool):
    options = {"algorithm": algorithm, "budget": 150}
    assert_same(
        lj.minimize(lj.external(lambda x: sphere(x, np), pool, workers=1), BOX, **options),
        lj.minimize(lj.external(lambda x: sphere(x, np)), BOX, **options),
    )


def create_barrier_objective(party_count):
    """Returns an objective whose first calls succeed only if `party_count` of them overlap."""
    barrier, call_counter = threading.Barrier(party_count), itertools.count()

    def objective(x):
        if next(call_counter) < party_count:
            barrier.wait(MAX_WAIT_SECONDS)
        return sphere(x, np)

    return objective


def test_trials_share_the_pool(pool):
    objective = lj.external(create_barrier_objective(4), pool)
    result = minimize(objective, BOX, budget=1, trials=4)
    assert_same(
        result[3], minimize(lj.external(lambda x: sphere(x, np)), BOX, budget=1, trials=4)[3]
    )


def test_the_cells_of_a_sweep_share_the_pool(pool, tmp_path):
    problem = lj.Problem(lj.external(create_barrier_objective(4), pool), BOX, budget=1, name="p")
    options = {"settings": {"tournament_size": [2, 3]}, "trials": 3}
    sweep = lj.sweep(problem, lj.KNNGA(), out=tmp_path, **options)
    serial = lj.Problem(lj.external(lambda x: sphere(x, np)), BOX, budget=1, name="p")
    np.testing.assert_equal(sweep.records(), lj.sweep(serial, lj.KNNGA(), **options).records())
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.db"]


def test_the_target_does_not_wait_for_a_hung_evaluation(pool, release):
    def objective(x):
        return sphere(x, np) if x[0] > -4.5 or release.wait(MAX_WAIT_SECONDS) else np.nan

    result = minimize(lj.external(objective, pool), BOX, target=30, initial=[-5 * np.ones(3)])
    assert result.status == "target" and result.failures == 0


@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_timeout_counts_as_a_failure(batch_size, pool, release):
    def objective(x):
        if np.array_equal(x, HANGING_POINT):
            release.wait(MAX_WAIT_SECONDS)
        return sphere(x, np)

    options = {"budget": 60, "initial": [HANGING_POINT], "batch_size": batch_size}
    result = minimize(lj.external(objective, pool, timeout=1), BOX, **options)
    index = np.isnan(result.evaluated.values).argmax()
    assert (result.evaluations, result.failures) == (60, 1)
    assert np.array_equal(result.evaluated.points[index], HANGING_POINT)
    assert result.evaluated.errors[index] == "TimeoutError: no result after 1 seconds"


def test_a_pool_whose_workers_all_hang_raises(pool, release):
    objective = lj.external(lambda x: release.wait(MAX_WAIT_SECONDS), pool, timeout=0.02)
    with pytest.raises(TimeoutError, match="pebble.ProcessPool") as caught:
        minimize(objective, BOX, budget=60)
    assert len(caught.value.evaluated) == 4


def fail_in_half_space(x):
    is_failure, value = x[0] > 0, sphere(x, np)
    x[:] = np.nan  # must not affect the reported point
    if is_failure:
        raise ArithmeticError("no convergence")
    return value


@pytest.mark.parametrize("has_executor", [False, True])
def test_an_error_names_its_point_or_counts_as_a_failure(has_executor, pool, tmp_path, capsys):
    executor = pool if has_executor else None
    with pytest.raises(ArithmeticError) as caught:
        minimize(lj.external(fail_in_half_space, executor), BOX, budget=100)
    assert caught.value.point[0] > 0 and str(caught.value.point[0]) in caught.value.__notes__[0]
    objective = lj.external(fail_in_half_space, executor, on_error="fail")
    result = minimize(objective, BOX, budget=100, checkpoint=tmp_path / "run.db")
    expected = [
        "ArithmeticError: no convergence" if x[0] > 0 else None for x in result.evaluated.points
    ]
    assert result.evaluated.errors == expected and result.failures == 100 - expected.count(None)
    assert lj.Optimizer.load(tmp_path / "run.db", BOX).result.evaluated.errors == expected
    assert capsys.readouterr().err.count("no convergence") == 1


def test_an_invalid_output_raises_even_if_errors_count_as_failures(pool):
    with pytest.raises(lj.InputError, match="real number"):
        minimize(lj.external(lambda x: None, pool, on_error="fail"), BOX)


def test_a_crash_in_a_process_pool_is_named_and_can_be_passed(tmp_path):
    options = {"args": 0, "budget": 12, "checkpoint": tmp_path / "run.db"}
    options["initial"] = [CRASHING_POINT, np.zeros(3)]
    with ProcessPoolExecutor(2, SPAWN) as executor, pytest.raises(BrokenExecutor) as caught:
        minimize(lj.external(simulators.crash_or_hang, executor), BOX, **options)
    assert "[4.5, 0. , 0. ]" in caught.value.__notes__[0]
    with ProcessPoolExecutor(2, SPAWN) as executor:
        objective = lj.external(simulators.crash_or_hang, executor, on_error="fail")
        evaluated = minimize(objective, BOX, **options).evaluated
    assert len(evaluated) == 12 and np.isnan(evaluated.values).any()
    assert [error is not None for error in evaluated.errors] == [x[0] > 4 for x in evaluated.points]


def test_pebble_stops_a_hung_process_and_replaces_a_dead_one():
    options = {"args": 3600, "budget": 6, "initial": [HANGING_POINT, CRASHING_POINT]}
    with pebble.ProcessPool(1, context=SPAWN) as executor:
        objective = lj.external(simulators.crash_or_hang, executor, timeout=2, on_error="fail")
        evaluated = minimize(objective, BOX, **options).evaluated
    assert "TimeoutError" in evaluated.errors[0] and "ProcessExpired" in evaluated.errors[1]
    assert np.isfinite(evaluated.values).tolist() == [abs(x[0]) <= 4 for x in evaluated.points]


def test_a_killed_run_repeats_no_finished_evaluation(tmp_path):
    path = tmp_path / "run.db"
    command = [sys.executable, simulators.__file__, "asynchronous", path, "3"]
    environment = os.environ | {"SIGNAL": str(signal.SIGKILL.value), "SIGNAL_AT": "120"}
    assert subprocess.run(command, env=environment).returncode == -signal.SIGKILL
    with closing(sqlite3.connect(path)) as connection:
        stored = [np.frombuffer(row) for (row,) in connection.execute("SELECT genes FROM journal")]
    result = simulators.run_with_checkpoint("asynchronous", path, 3)
    lines = (tmp_path / "run.db.log").read_text().splitlines()
    assert len(stored) >= 115 and result.generations >= 3
    # Resuming verifies the best point by one evaluation.
    assert sum(lines.count(str(x.tolist())) for x in stored) == len(stored) + 1
    np.testing.assert_equal(result.evaluated.points[: len(stored)], stored)


def test_invalid_settings_raise(pool):
    for options in ({"workers": 0}, {"timeout": 0}, {"timeout": "1"}, {"on_error": "ignore"}):
        with pytest.raises(lj.InputError, match=next(iter(options))):
            lj.external(sphere, pool, **options)
    with pytest.raises(lj.InputError, match="needs an executor"):
        lj.external(sphere, timeout=1)
