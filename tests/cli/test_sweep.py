"""`lemjax run` on a TOML file."""

import os
import subprocess
import sys

import pytest

import lemjax as lj
from lemjax.cli.main import main

SWEEP_TOML = """
Problems = ["sphere.py:problem"]
algorithms = ["GA", "GA(elites=2)"]
trials = 4
budget = 200
[settings]
mutation_step = [0.1, 0.5]
"""
LEARNER_SWEEP_TOML = """
problems = "sphere.py:problem"
algorithms = "GA(learner=KNN())"
trials = 1
budget = 60
[settings]
learner.k = [1, 3]
"""
SPHERE_SOURCE = "import lemjax as lj\nproblem = lj.Problem(lambda x: x @ x, lj.Real(-1, 1, 2))"


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])


def test_the_command_runs_a_toml_file_and_caches_compiled_code(tmp_path, capsys):
    toml_path, output_directory = tmp_path / "study.toml", tmp_path / "out"
    toml_path.write_text(SWEEP_TOML, encoding="utf-8-sig")
    (tmp_path / "sphere.py").write_text(SPHERE_SOURCE)
    environment = {k: v for k, v in os.environ.items() if "CACHE" not in k}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    command = [sys.executable, "-m", "lemjax", "run", toml_path, "--out", output_directory]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "GA(elites=2) mutation_step=0.5" in process.stdout
    assert set(lj.Sweep.load(output_directory).frame().evaluations) == {200}
    assert sys.platform != "linux" or any((tmp_path / "cache/lemjax/programs").iterdir())
    toml_path.write_text(SWEEP_TOML.replace("trials", "trails"))
    assert main(["run", str(toml_path)]) == 2
    assert "trails is not a key; use 'trials'" in capsys.readouterr().err


def test_dotted_keys_and_command_line_overrides(tmp_path):
    (tmp_path / "study.toml").write_text(LEARNER_SWEEP_TOML)
    (tmp_path / "sphere.py").write_text(SPHERE_SOURCE)
    options = ["--generations", "2", "--format", "svg", "--out", str(tmp_path)]
    assert main(["run", str(tmp_path / "study.toml"), *options]) == 0
    frame = lj.Sweep.load(tmp_path).frame()
    assert frame["learner.k"].tolist() == [1, 3] and set(frame.generations) == {2}
    assert len(list(tmp_path.glob("*.svg"))) == 2 and not list(tmp_path.glob("*.png"))


def test_problem_files_with_the_same_name_are_distinct(tmp_path, capsys):
    for directory, offset in (("first", 0), ("second", 1000)):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "offset_data.py").write_text(f"OFFSET = {offset}")
        for module_name, definition in (
            ("offset_model", f"OFFSET = {offset}"),
            (f"{directory}_importer", "from offset_data import OFFSET"),
        ):
            (tmp_path / directory / f"{module_name}.py").write_text(
                f"import lemjax as lj\n{definition}\n"
                "problem = lj.Problem(lj.external(lambda x: x + OFFSET), lj.Real(0, 1), budget=9)"
            )

    def run_sweep(*module_paths):
        problems = [f"{path}.py:problem" for path in module_paths]
        (tmp_path / "study.toml").write_text(
            f"problems = {problems}\nalgorithms = ['GA']\ntrials = 1"
        )
        return main(["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")])

    assert run_sweep("first/offset_model", "second/offset_model") == 0
    records = lj.Sweep.load(tmp_path / "out").records()
    assert [int(record["value"]) for record in records] == [0, 1000]
    assert run_sweep("first/first_importer", "second/second_importer") == 2
    assert "imports offset_data" in capsys.readouterr().err
