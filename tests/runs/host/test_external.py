"""`lj.external`: executors, batches and failures."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np
import pytest
import simulators
from interfaces import assert_same, minimize, sphere

import lemjax as lj
from lemjax.runs.host.driver import HostDriver

BOX = lj.Real(-5, 5, 3)
MIXED = {"x": lj.Real(-5, 5), "n": lj.Integer(0, 9), "kind": lj.Categorical(["a", "bb"])}


@contextmanager
def open_dask_executor():
    from distributed import Client

    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        yield client.get_executor()


def create_process_pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


@pytest.mark.parametrize(
    "create_executor", [lambda: ThreadPoolExecutor(7), create_process_pool, open_dask_executor]
)
def test_with_a_batch_size_executors_give_the_serial_result(create_executor, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(simulators.__file__), prepend=os.pathsep)
    options = {"args": 2.0, "budget": 150, "batch_size": 10}
    with create_executor() as executor:
        parallel = minimize(lj.external(simulators.mixed, executor), MIXED, **options)
        noisy = minimize(lj.external(simulators.pure_noise, executor, noisy=True), BOX, budget=60)
    assert_same(parallel, minimize(lj.external(simulators.mixed), MIXED, **options))
    assert len(set(noisy.evaluated.values)) == 60


def test_the_objective_gets_plain_values_and_the_users_own_jax_settings():
    observed = set()

    def objective(point):
        observed.add((*map(type, point.values()), jax.config.jax_enable_x64))
        return 0

    minimize(lj.external(objective), MIXED, budget=100)
    assert observed == {(str, int, float, False)}


def test_mutating_a_point_does_not_affect_the_run():
    def objective(x):
        x -= 1
        return x @ x

    assert_same(
        *(
            minimize(lj.external(function), BOX, budget=200)
            for function in (objective, lambda x: (x - 1) @ (x - 1))
        )
    )


@pytest.mark.parametrize("executor", [None, ThreadPoolExecutor(2)])
def test_batched_outcomes_equal_those_of_single_points(executor):
    sizes = []

    def evaluate_batch(p):
        sizes.append(len(p["kind"]))
        return lj.Outcome(p["x"] + p["n"], np.stack([1 - p["x"], (p["kind"] == "a") * 1.0], axis=1))

    def evaluate_point(p):
        return lj.Outcome(p["x"] + p["n"], [1 - p["x"], float(p["kind"] == "a")])

    options = {"budget": 320, "batch_size": 16}
    result = minimize(lj.external(evaluate_batch, executor, batched=True), MIXED, **options)
    assert_same(result, minimize(lj.external(evaluate_point), MIXED, **options))
    assert sum(sizes) == 320 and (executor or set(sizes) == {16})


def test_a_batch_of_the_wrong_length_raises():
    with pytest.raises(lj.InputError, match="49 values"):
        minimize(lj.external(np.sum, batched=True), BOX)


def test_a_batched_objective_gets_a_point_for_every_worker():
    evaluation_counts = []
    objective = lj.external(lambda x: x.sum(axis=1), ThreadPoolExecutor(16), batched=True)
    minimize(
        objective,
        BOX,
        algorithm=lj.GA(5),
        budget=64,
        callback=lambda r: evaluation_counts.append(r.evaluations),
    )
    assert evaluation_counts == [16, 32, 48, 64]


@pytest.mark.parametrize("executor", [None, ThreadPoolExecutor(3)])
def test_without_a_checkpoint_the_exception_keeps_the_evaluations(executor):
    points = []

    def objective(x):
        if len(points) >= 70 and not is_repaired:
            raise OSError("licence server")
        points.append(x)
        return sphere(x, np)

    is_repaired = False
    with pytest.raises(OSError, match="licence") as caught:
        minimize(lj.external(objective, executor), BOX, budget=500)
    evaluated, is_repaired = caught.value.evaluated, True
    assert len(evaluated) == len(points) >= 70
    result = minimize(lj.external(objective), BOX, budget=100, initial=evaluated)
    assert (
        len(np.unique(points, axis=0)) == len(evaluated) + 100
        and result.value <= evaluated.values.min()
    )


def test_invalid_wrappers_raise_with_the_fix():
    with pytest.raises(lj.InputError, match="get_executor"):
        lj.external(sphere, executor=4)
    with pytest.raises(lj.InputError, match="noisy=True"):
        lj.external(lj.noisy(sphere))
    with pytest.raises(lj.InputError, match="noisy=True"):
        minimize(lj.noisy(lj.external(sphere)), BOX)


def test_with_trials_the_exception_keeps_the_evaluations_of_every_trial():
    values = []

    def fail_in_third_trial(x):
        if len(values) == 130:
            raise OSError
        values.append(sphere(x, np))
        return values[-1]

    with pytest.raises(OSError) as caught:
        minimize(lj.external(fail_in_third_trial), BOX, budget=60, trials=4)
    assert caught.value.evaluated.values.tolist() == values


@pytest.mark.parametrize("batch_size", [4, None])
def test_dask_keeps_evaluations_that_were_running_at_an_error(batch_size, tmp_path):
    from distributed import Client

    def fail_first(x, directory):
        try:
            (directory / "failed").mkdir()
        except FileExistsError:
            time.sleep(1)
            (directory / f"finished {x[0]}").touch()
            return x[0]
        raise OSError("solver failure")

    cluster = {"processes": False, "n_workers": 1, "threads_per_worker": 4, "host": "127.0.0.1"}
    with Client(**cluster, protocol="tcp://", dashboard_address=None) as client:
        objective = lj.external(fail_first, client.get_executor())
        with pytest.raises(OSError, match="solver failure") as caught:
            minimize(objective, BOX, args=tmp_path, batch_size=batch_size)
    assert len(caught.value.evaluated) == len(list(tmp_path.glob("finished*"))) == 3


def test_a_callback_reads_only_the_running_trial_and_its_results_do_not_change(monkeypatch):
    results, reads, fetch_state = [], [], HostDriver.fetch_state
    monkeypatch.setattr(
        HostDriver, "fetch_state", lambda driver: reads.append(1) or fetch_state(driver)
    )
    objective = lj.external(lambda x: sphere(x, np))
    final = minimize(objective, BOX, budget=97, trials=20, callback=results.append)
    assert len(reads) <= 3 * len(results) == 120
    assert [result.evaluations.sum() for result in results[:3]] == [49, 97, 146]
    assert_same(results[-1][7], final[7])
