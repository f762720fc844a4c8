"""The scripts in `examples/` reach their known optima."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse.csgraph import connected_components

ROOT = Path(__file__).parents[1]


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.slow
def test_the_pressure_vessel_nears_its_published_optimum():
    best = load_example("pressure_vessel")["main"]()
    assert best.feasible and 6059.71 <= best.value < 6059.72 * 1.01


def compute_shortest_tour_length(distances):
    """Exactly, by integer programming with subtours cut off as they appear."""
    a, b = np.triu_indices(len(distances), 1)
    constraints = [LinearConstraint([(a == i) | (b == i) for i in range(len(distances))], 2, 2)]
    while True:
        solution = milp(
            distances[a, b], constraints=constraints, integrality=1, bounds=Bounds(0, 1)
        )
        used = np.zeros_like(distances)
        used[a, b] = solution.x > 0.5
        count, component = connected_components(used, directed=False)
        if count == 1:
            return solution.fun
        constraints += [
            LinearConstraint((component[a] == p) != (component[b] == p), 2) for p in range(count)
        ]


@pytest.mark.slow
def test_the_tour_nears_the_shortest():
    script = load_example("tour")
    shortest = compute_shortest_tour_length(script["compute_distances"]())
    assert script["main"]().value == pytest.approx(shortest, rel=0.01)


@pytest.mark.slow
def test_the_external_program_survives_a_timeout():
    result = load_example("external_program")["main"]()
    assert result.failures >= 1 and result.value < 3


@pytest.mark.slow
def test_the_stiff_ode_is_calibrated_although_solves_fail(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "stiff_ode.py"], cwd=tmp_path, check=True)
    evaluations = pandas.read_csv(tmp_path / "evaluations.csv")
    best = evaluations.loc[evaluations["value"].idxmin()]
    assert best["k1"] == pytest.approx(0.04, rel=0.05)
    kinds = {error.split(":")[0] for error in evaluations["error"].dropna()}
    assert kinds == {"ArithmeticError", "TimeoutError"}


@pytest.mark.slow
def test_the_hyperparameter_search_finds_a_good_model(tmp_path):
    command = [sys.executable, ROOT / "examples" / "hyperparameters.py", "33"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(re.search(r" tuned: (\S+)", process.stdout)[1]) > 0.95
