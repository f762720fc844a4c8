"""The wall time of a short script in a new process, with an empty and a full cache."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import print_heading, print_machine, print_row, time_once

import lemjax

LEMJAX_SCRIPT = """
import {module} as xp, lemjax as lj
def compute_loss(x):
    return xp.sum((x - 1) ** 2 + xp.cos(x)) + x[0] * x[1]
lj.minimize({objective}, lj.Real(-5, 5, 10), budget=60)
"""
OPTUNA_SCRIPT = """
import numpy as np, optuna
def compute_loss(trial):
    x = np.array([trial.suggest_float(f"x{i}", -5, 5) for i in range(10)])
    return np.sum((x - 1) ** 2 + np.cos(x)) + x[0] * x[1]
optuna.logging.set_verbosity(optuna.logging.ERROR)
optuna.create_study().optimize(compute_loss, n_trials=60)
"""
SCRIPTS = {
    "External objective": LEMJAX_SCRIPT.format(
        module="numpy", objective="lj.external(compute_loss)"
    ),
    "Traced objective": LEMJAX_SCRIPT.format(module="jax.numpy", objective="compute_loss"),
}
REPEAT_COUNT = 3


def time_script(script, cache_directory):
    environment = os.environ | {
        "LEMJAX_CACHE_DIR": cache_directory,
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    run = partial(subprocess.run, [sys.executable, "-c", script], check=True, env=environment)
    return time_once(run)[0]


def report_startup():
    compileall.compile_dir(Path(lemjax.__file__).parent, quiet=1)  # as an installer does
    print_heading("Seconds (and the ratio to Optuna)", "Script", "First run", "Later", "Optuna")
    for name, script in SCRIPTS.items():
        with tempfile.TemporaryDirectory() as directory:
            first = time_script(script, directory)
            pairs = [
                (time_script(script, directory), time_script(OPTUNA_SCRIPT, directory))
                for _ in range(REPEAT_COUNT)
            ]
        later, optuna = map(statistics.median, zip(*pairs, strict=True))
        cells = (f"{seconds:.1f} ({seconds / optuna:.1f}×)" for seconds in (first, later))
        print_row(name, *cells, f"{optuna:.2f}")


if __name__ == "__main__":
    print_machine("optuna")
    report_startup()
