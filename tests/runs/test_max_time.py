"""`max_time`, on a clock that only the test advances."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from interfaces import Optimizer, minimize, sphere

import lemjax as lj

BOX = lj.Real(-5, 5, 3)


@pytest.fixture
def ticks(monkeypatch):
    """A list whose length is `time.monotonic`."""
    entries = [None]
    monkeypatch.setattr(time, "monotonic", lambda: float(len(entries)))
    return entries


def create_objective(ticks, **options):
    """Each evaluation takes one second."""
    return lj.external(lambda x: ticks.append(None) or sphere(x, np), **options)


def test_a_serial_run_stops_within_a_batch_and_resumes(ticks, tmp_path):
    objective, options = create_objective(ticks), {"checkpoint": tmp_path / "run.db"}
    result = minimize(objective, BOX, max_time=60, **options)
    assert (result.status, result.evaluations) == ("max_time", 60)
    assert result.value == result.evaluated.values.min()
    resumed = minimize(objective, BOX, budget=150, max_time=1000, **options)
    assert (
        resumed.status == "budget" and resumed.value == minimize(objective, BOX, budget=150).value
    )


def test_trials_share_the_time(ticks):
    result = minimize(create_objective(ticks), BOX, max_time=60, trials=3)
    assert result.evaluations.tolist() == [20, 20, 20]


def test_each_trial_of_a_sweep_has_the_whole_time(ticks):
    problem = lj.Problem(create_objective(ticks), BOX, budget=500)
    records = lj.sweep(problem, lj.KNNGA(), trials=2, max_time=7).records()
    assert [(r["evaluations"], r["status"]) for r in records] == [(7, "max_time")] * 2


@pytest.mark.parametrize("batch_size", [None, 80])
def test_a_pool_does_not_wait_for_a_hung_evaluation(batch_size, ticks):
    release = threading.Event()

    def objective(x):
        ticks.append(None)
        return sphere(x, np) if x.any() else release.wait(120) and np.nan

    options = {"max_time": 60, "batch_size": batch_size, "initial": [np.zeros(3)]}
    with ThreadPoolExecutor(2) as pool:
        result = minimize(lj.external(objective, pool), BOX, **options)
        release.set()
    assert result.status == "max_time" and 58 <= result.evaluations <= 60 and not result.failures


def test_a_noisy_incumbent_gets_a_tenth_more_evaluations(ticks):
    result = minimize(create_objective(ticks, noisy=True), BOX, max_time=60)
    assert result.evaluations == 66 and result.stderr < 1e-12


def test_an_optimizer_is_done_after_max_time(ticks):
    optimizer = Optimizer(BOX, max_time=2)
    points = optimizer.ask(3)
    ticks += [None] * 2
    assert optimizer.done and not optimizer.ask()
    optimizer.tell(points, [3, 1, 2])
    assert (optimizer.result.status, optimizer.result.value) == ("max_time", 1)


def test_a_traced_run_stops_and_has_no_default_budget(ticks):
    result = minimize(sphere, BOX, max_time=300, callback=lambda _: ticks.append(None))
    assert result.status == "max_time" and result.evaluations > 10_000


def test_a_traced_sweep_stops():
    problem = lj.Problem(sphere, BOX, max_time=0.01)
    assert {r["status"] for r in lj.sweep(problem, lj.KNNGA(), trials=3).records()} == {"max_time"}


def test_invalid_uses_raise():
    with pytest.raises(lj.InputError, match="max_time"):
        minimize(sphere, BOX, max_time=0)
    with pytest.raises(lj.InputError, match="max_time"):
        jax.jit(lambda: minimize(sphere, BOX, max_time=1).x)()
