"""Files that earlier releases wrote open without loss, and their runs resume."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored_runs
from stored_runs import BOX, BUDGET, run_with_checkpoint, summarize_result

import lemjax as lj
from lemjax.experiments.store import SweepStore
from lemjax.storage import schema
from lemjax.storage.checkpoint import Checkpoint

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


@pytest.fixture
def expected(tmp_path):
    shutil.unpack_archive(DATA_DIRECTORY / "release-0.1.0.zip", tmp_path)
    return json.loads((tmp_path / "expected.json").read_text(encoding="utf-8"))


def read_generation_count(path):
    with contextlib.closing(Checkpoint(path)) as checkpoint:
        return int(checkpoint.read_snapshot(0)["generation"].item())


def truncate_history(summary, generation_count):
    history = summary["history"][:generation_count]
    return summary | {"generations": generation_count, "history": history}


@pytest.mark.parametrize("is_state_outdated", [False, True])
@pytest.mark.parametrize("interface", ["traced", "external", "optimizer"])
@pytest.mark.parametrize("name", stored_runs.ALGORITHMS)
def test_checkpoint_opens_without_loss_and_resumes(
    name, interface, is_state_outdated, expected, tmp_path, monkeypatch, capsys
):
    if is_state_outdated:
        monkeypatch.setattr(schema, "STATE_VERSION", schema.STATE_VERSION + 1)
    path = tmp_path / f"{name}-{interface}.db"
    stored, completed_count = expected[path.name], read_generation_count(path)
    if interface == "traced":
        assert summarize_result(run_with_checkpoint(name, interface, path, budget=BUDGET)) == stored
    else:
        loaded = summarize_result(lj.Optimizer.load(path, BOX).result)
        if (is_state_outdated or name == "LEM") and "history" in stored:
            # Values that were told after the last completed generation fill the rounds of the
            # rebuilt state, which may be of other sizes. LEM's has changed since that release.
            assert loaded["generations"] >= completed_count
            stored, loaded = (truncate_history(run, completed_count) for run in (stored, loaded))
        if name == "LEMMO":  # likewise: its state has changed since that release
            assert loaded["generations"] >= completed_count
            loaded["generations"] = stored["generations"]
        assert loaded == stored
    assert not is_state_outdated or "from the stored population" in capsys.readouterr().err
    resumed = summarize_result(run_with_checkpoint(name, interface, path, budget=600))
    assert resumed["evaluations"] == 600 and resumed["generations"] > stored["generations"]
    assert np.min(resumed["values"]) <= np.min(stored["values"])
    if "history" in stored:
        stored_count = stored["generations"]
        assert resumed["history"][:stored_count] == stored["history"][:stored_count]
    if "evaluated" in stored:
        assert resumed["evaluated"][:BUDGET] == stored["evaluated"]
        points = lj.Optimizer.load(path, BOX).result.evaluated.points
        assert len(np.unique(points, axis=0)) == 600


def test_sweep_opens_without_loss_and_adds_trials(expected, tmp_path):
    assert lj.Sweep.load(tmp_path / "sweep").records() == expected["sweep"]
    records = stored_runs.run_sweep(tmp_path / "sweep", trials=3).records()
    assert [record for record in records if record["trial"] < 2] == expected["sweep"]
    assert len(records) == 12


def test_new_trials_of_a_sweep_have_the_layout_of_stored_ones(expected, tmp_path):
    """If this fails, increase the sweep's format version, and add a migration."""
    stored_runs.run_sweep(tmp_path / "sweep", trials=3)
    with contextlib.closing(SweepStore(tmp_path / "sweep" / "sweep.db")) as store:
        for problem, cell in store.count_trials():
            stored, *_, added = (
                {name: (array.dtype.kind, array.ndim) for name, array in arrays.items()}
                for _, arrays in store.read_parts(problem, cell)
            )
            assert added == stored


def test_reading_or_rejecting_an_old_file_leaves_it_unchanged(expected, tmp_path):
    path = tmp_path / "GA-external.db"
    saved_bytes = path.read_bytes()
    assert lj.Optimizer.load(path, BOX).result.evaluations == BUDGET
    with pytest.raises(lj.InputError, match="seed"):
        run_with_checkpoint("GA", "external", path, seed=1)
    assert path.read_bytes() == saved_bytes


VERSION_1_SPACE = {
    "x": lj.Real(-5, 5, 2),
    "rate": lj.Real(1e-4, 1, log=True),
    "n": lj.Integer(0, 9),
    "kind": lj.Categorical(["a", "bb"]),
    "order": lj.Permutation(4),
}


def compute_version_1_cost(point):
    x = point["x"]
    return float(x @ x + point["rate"] + point["n"] + len(point["kind"]) + point["order"][0])


def test_unfinished_run_of_format_version_1_opens_and_resumes(tmp_path):
    path = shutil.copy(DATA_DIRECTORY / "version-1.db", tmp_path)
    optimizer = lj.Optimizer.load(path, VERSION_1_SPACE)
    saved = optimizer.result
    assert (saved.evaluations, saved.generations, saved.status) == (45, 3, "running")
    np.testing.assert_allclose(
        saved.evaluated.values, list(map(compute_version_1_cost, saved.evaluated.points))
    )
    assert saved.value == saved.evaluated.values.min()
    options = {"algorithm": lj.KNNGA(12), "seed": 7, "budget": 200, "checkpoint": path}
    result = lj.minimize(lj.external(compute_version_1_cost), VERSION_1_SPACE, **options)
    np.testing.assert_array_equal(result.evaluated.values[:45], saved.evaluated.values)
    assert result.evaluations == 200 and result.value < saved.value
