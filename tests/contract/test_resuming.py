"""Resuming changes nothing, and repeats only the evaluation of the stored incumbent."""

import time
from concurrent.futures import ThreadPoolExecutor

import interfaces
import jax
import numpy as np
import pytest
from interfaces import assert_same, sphere

import lemjax as lj

BOX = lj.Real(-5, 5, 3)


@pytest.mark.parametrize("solve", [interfaces.solve_traced, interfaces.solve_external])
@pytest.mark.parametrize(
    ("rule", "limits"), [("generations", (10, 20, 30)), ("budget", (7, 20, 333, 1003))]
)
def test_a_finished_run_can_be_extended(solve, rule, limits, algorithm, x64, tmp_path):
    for limit in limits:
        resumed = solve(
            sphere, BOX, algorithm=algorithm, checkpoint=tmp_path / "run.db", **{rule: limit}
        )
        assert_same(resumed, solve(sphere, BOX, algorithm=algorithm, **{rule: limit}))


@pytest.mark.slow
def test_noisy_trials_resume_too(algorithm, tmp_path):
    objective = lj.noisy(lambda x, key: sphere(x) + jax.random.normal(key))
    options = {"algorithm": algorithm, "trials": 8, "target": 0.4}
    lj.minimize(objective, BOX, generations=4, checkpoint=tmp_path / "run.db", **options)
    resumed = lj.minimize(objective, BOX, generations=9, checkpoint=tmp_path / "run.db", **options)
    assert_same(resumed, lj.minimize(objective, BOX, generations=9, **options))


class Simulator:
    def __init__(self, fail_at=(), error=RuntimeError):
        self.fail_at, self.error, self.started, self.returned = fail_at, error, [], []

    def __call__(self, x):
        self.started.append(x)
        if len(self.started) in self.fail_at:
            self.fail_at = [n for n in self.fail_at if n > len(self.started)]
            raise self.error
        time.sleep(abs(x[0]) % 1e-3)  # so that workers finish out of order
        self.returned.append(x)
        return sphere(x, np)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize(("workers", "batch_size"), [(0, None), (5, None), (3, 8)])
def test_a_failure_loses_nothing(error, workers, batch_size, algorithm, x64, tmp_path):
    options = {"algorithm": algorithm, "budget": 250, "batch_size": batch_size}
    simulator, failures = Simulator((20, 131), error), 0
    with ThreadPoolExecutor(workers or 1) as pool:
        objective = lj.external(simulator, pool if workers else None)
        while True:
            try:
                result = lj.minimize(objective, BOX, checkpoint=tmp_path / "run.db", **options)
                break
            except error:
                failures += 1
        one_worker = lj.external(Simulator(), ThreadPoolExecutor(1) if workers else None)
    # Each resumption evaluates the stored incumbent once more, unless that is the call that fails.
    assert failures and len({x.tobytes() for x in simulator.returned}) == 250
    assert len(simulator.returned) <= 250 + failures
    if workers and not batch_size:  # an asynchronous run, which is not reproducible
        assert len(np.unique(result.evaluated.points, axis=0)) == result.evaluations == 250
    else:
        assert_same(result, lj.minimize(one_worker, BOX, **options))


@pytest.mark.parametrize("batch_size", [None, 1, 8, 120])
def test_saving_and_loading_in_ask_tell(batch_size, algorithm, x64, tmp_path):
    options = {"algorithm": algorithm, "budget": 245, "batch_size": batch_size, "seed": 2**40}
    optimizer = lj.Optimizer(BOX, "max", **options)
    while points := optimizer.ask():
        assert (
            batch_size in (None, len(points)) or optimizer.result.evaluations + len(points) == 245
        )
        optimizer.tell(points[::-1], [sphere(x, np) for x in points[::-1]])
        if optimizer.result.evaluations % 7 < 2:
            optimizer.save(tmp_path / "run.db")
            optimizer = lj.Optimizer.load(tmp_path / "run.db", BOX)
    resumed, uninterrupted = (
        optimizer.result,
        interfaces.solve_ask_tell(sphere, BOX, "max", **options),
    )
    assert sorted(resumed.evaluated.values) == sorted(uninterrupted.evaluated.values)
    np.testing.assert_equal(vars(resumed.history), vars(uninterrupted.history))
