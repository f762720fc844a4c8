"""Sweeps, their files, and trials on several devices and hosts."""

import dataclasses
import json
import os
import socket
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import lemjax as lj
from lemjax.experiments.store import SweepStore
from lemjax.runs import machine

# The name starts with "=", which a CSV file must escape.
PROBLEM = lj.Problem(lambda x: jnp.sum((x - 1) ** 2), lj.Real(-5, 5, 3), name="=sphere", budget=500)
SETTINGS = {"tournament_size": [1, 8], "crossover_share": np.array([0.0, 0.9])}


def test_cells_share_one_compilation_and_equal_separate_runs(compilations, tmp_path):
    sweep = lj.sweep(PROBLEM, lj.GA(), SETTINGS, trials=20, seed=3)
    assert len(compilations) <= 3 + 2  # two inspect the precision that the values need
    frame = sweep.frame()
    for (size, fraction), rows in frame.groupby(["tournament_size", "crossover_share"]):
        algorithm = lj.GA(tournament_size=size, crossover_share=fraction)
        expected = PROBLEM.solve(algorithm, trials=20, seed=3)
        np.testing.assert_array_equal(rows.value, expected.value)
    last_cell = sweep.trials["=sphere"]["GA tournament_size=8 crossover_share=0.9"]
    np.testing.assert_array_equal(last_cell.x["x"], expected.x)
    assert len(frame) == 80 and set(frame.seed) == {3} and {"jax", "status"} <= set(frame)
    assert all((tmp_path / name).stat().st_size for name in sweep.save(tmp_path))
    csv_frame = pandas.read_csv(tmp_path / "trials.csv")
    np.testing.assert_allclose(csv_frame.value, frame.value, rtol=1e-13)
    assert set(csv_frame.problem) == {"'=sphere"}
    summary = json.loads((tmp_path / "summary.json").read_text())["=sphere"]
    best = summary["algorithms"][-1]
    assert 1 < best["interval"][0] < best["speed_up"] < best["interval"][1]
    assert best["p"] < best["corrected"] < 0.01
    reference = f"{summary['level']:.6g}, the median final value of GA tournament_size=1"
    assert reference in (tmp_path / "table.txt").read_text()


def test_a_learners_field_varies_and_its_values_can_grow(tmp_path):
    for values in ([1], [1, 3]):
        settings = {"learner.k": values}
        sweep = lj.sweep(PROBLEM, lj.GA(learner=lj.KNN()), settings, trials=2, out=tmp_path)
    assert sweep.frame()["learner.k"].tolist() == [1, 1, 3, 3]
    expected = PROBLEM.solve(lj.GA(learner=lj.KNN(3)), trials=2)
    np.testing.assert_array_equal(sweep.trials["=sphere"]["GA learner.k=3"].value, expected.value)


def test_an_interrupted_sweep_repeats_nothing_and_a_changed_one_raises(tmp_path, monkeypatch):
    expected_frame = lj.sweep(PROBLEM, lj.GA(), SETTINGS, trials=30).frame()
    write_part, written_counts, is_resumed = SweepStore.write_part, [], False

    def write_or_interrupt(self, problem_name, label, first_trial, arrays, versions):
        if sum(written_counts) >= 50 and not is_resumed:
            raise KeyboardInterrupt
        written_counts.append(len(arrays["value"]))
        write_part(self, problem_name, label, first_trial, arrays, versions)

    monkeypatch.setattr(SweepStore, "write_part", write_or_interrupt)
    monkeypatch.setattr(machine, "get_available_memory", lambda device: 4_000_000)
    with pytest.raises(lj.InputError, match="needs about"):
        PROBLEM.solve(lj.GA(), trials=300)
    with pytest.raises(KeyboardInterrupt):
        lj.sweep(PROBLEM, lj.GA(), SETTINGS, trials=25, out=tmp_path)
    stored_count = len(lj.Sweep.load(tmp_path).records())
    assert 0 < stored_count < 100 and "trials" in repr(lj.Sweep.load(tmp_path))

    is_resumed, written_counts = True, []
    resumed = lj.sweep(PROBLEM, lj.GA(), SETTINGS, trials=30, out=tmp_path)
    pandas.testing.assert_frame_equal(resumed.frame(), expected_frame)
    assert sum(written_counts) == 120 - stored_count

    original_bytes = (tmp_path / "sweep.db").read_bytes()
    for change, message in [
        ({"seed": 1}, "seed"),
        ({"budget": 9}, "budget"),
        ({"trials": 5}, "fewer trials"),
        ({"algorithms": lj.GA(elites=2)}, "GA tournament_size=1"),
        ({"problems": dataclasses.replace(PROBLEM, objective=jnp.sum)}, "objective"),
        ({"problems": "step"}, "absence"),
    ]:
        options = {"problems": PROBLEM, "algorithms": lj.GA(), "trials": 30} | change
        with pytest.raises(lj.InputError, match=message):
            lj.sweep(settings=SETTINGS, out=tmp_path, **options)
    assert (tmp_path / "sweep.db").read_bytes() == original_bytes


def test_external_evaluations_are_not_repeated_and_failures_are_counted(tmp_path):
    calls = []

    def simulate(point):
        calls.append(point)
        if len(calls) == 8:
            raise OSError
        return point["x"] if point["kind"] == "a" else np.nan

    space = {"x": lj.Real(0, 1), "kind": lj.Categorical(["a", "bb", ("c", 1)])}
    problem = lj.Problem(lj.external(simulate), space, budget=2)
    options = {"settings": {"elites": [1], "tournament_size": [2, 3]}, "trials": 9, "out": tmp_path}
    with pytest.raises(OSError):
        lj.sweep(problem, lj.GA(), **options)
    sweep = lj.sweep(problem, lj.GA(), **options)
    assert len(calls) == 37 + 2 and [path.name for path in tmp_path.iterdir()] == ["sweep.db"]
    expected = problem.solve(lj.GA(), trials=9)
    np.testing.assert_array_equal(sweep.frame().value[:9], expected.value)
    row = sweep.studies["problem"].rows[1]
    assert 0 < row["failed"] == np.isnan(expected.value).sum() and row["p"] == 1
    assert "failed" in repr(sweep) and len(sweep.save(tmp_path)) >= 4


# Arguments: the output directory and, for two hosts, the coordinator's address and a host index.
MULTI_DEVICE_SCRIPT = """
import sys, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2 if sys.argv[2:] else 4)
if sys.argv[2:]:
    jax.distributed.initialize(sys.argv[2], 2, int(sys.argv[3]))
import lemjax as lj
objective = lj.noisy(lambda x, key: x @ x + jax.random.normal(key))
problem = lj.Problem(objective, lj.Integer(-9, 9, 3), target=0.5, budget=900)
expected, sharded = (problem.solve(lj.GA(), trials=10, devices=d) for d in (None, "all"))
assert len(jax.devices()) == 4 and len(set(expected.evaluations)) > 1
np.testing.assert_equal(*((r.x, r.value, vars(r.history)) for r in (expected, sharded)))
for trials in (3, 10):
    sweep = lj.sweep(problem, lj.GA(), trials=trials, devices="all", out=sys.argv[1])
if jax.process_index() == 0:
    np.testing.assert_array_equal(sweep.trials["problem"]["GA"].value, expected.value)
print("passed", jax.process_index())
"""


@pytest.mark.parametrize("host_count", [1, 2])
def test_sharded_trials_equal_those_of_one_device(host_count, tmp_path):
    with socket.socket() as port_finder:
        port_finder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port_finder.getsockname()[1]}"
    commands = [[sys.executable, "-c", MULTI_DEVICE_SCRIPT, tmp_path]]
    if host_count > 1:
        commands = [[*commands[0], address, str(index)] for index in range(host_count)]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    # Without LLVM's passes, the sharded and the single program differ by a rounding error.
    environment.pop("JAX_DISABLE_MOST_OPTIMIZATIONS", None)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen(command, env=environment, **pipes) for command in commands]
    try:
        for index, process in enumerate(processes):
            output = process.communicate(timeout=200)[0]
            assert f"passed {index}" in output, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"colour": [1]}}, "colour"),
        ({"settings": {"elites": [1, 1]}}, "once"),
        ({"settings": {"elites": [99]}}, "elites is 99"),
        ({"settings": {"cap": range(1, 999), "verify_cap": range(1, 999)}}, "limit"),
        ({"algorithms": [lj.GA(), lj.GA(5)]}, "distinct names"),
        ({"algorithms": lj.GA}, "parentheses"),
        ({"devices": "gpu"}, "devices is"),
        ({"checkpoint": "a"}, "no option"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(lj.InputError, match=message):
        lj.sweep(PROBLEM, **options)
