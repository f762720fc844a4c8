"""lemjax's Optuna sampler compared with TPESampler, on conditional and constrained problems.

Parts: conditional and constrained; conditional_tuning and constrained_tuning, whose problems were
used in development. The peers' runs are cached in results/peers; delete them after changing a peer
or a problem.
"""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from common import print_heading, print_machine, print_row, run_parts
from optuna.samplers import RandomSampler, TPESampler
from optuna_problems import PROBLEM_SETS
from targets import bootstrap_speedup, compute_mean_speedup

from lemjax.bridges.optuna import Sampler

CACHE_DIRECTORY = Path("results/peers")
BUDGETS, SEED_COUNT = (30, 50, 100), 6
TARGETS = np.logspace(0, -3, 16)  # gaps, as fractions of a random point's median gap
PEERS = {"TPE": TPESampler, "Grouped TPE": partial(TPESampler, multivariate=True, group=True)}


def run_study(problem, sampler):
    """Returns the best feasible value after each trial."""
    study = optuna.create_study(sampler=sampler)
    study.optimize(problem.objective, BUDGETS[-1])
    values = [
        trial.value if max(trial.constraints.values(), default=0) <= 0 else np.inf
        for trial in study.trials
    ]
    return np.minimum.accumulate(values)


def run_lemjax(problem):
    return np.array([run_study(problem, Sampler(seed=seed)) for seed in range(SEED_COUNT)])


def run_peer(problem, name):
    path = CACHE_DIRECTORY / f"{name}-{problem.name}.npy"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.save(path, [run_study(problem, PEERS[name](seed=seed)) for seed in range(SEED_COUNT)])
    return np.load(path)


def compute_gaps(problem):
    """Returns gaps of shape `[sampler, seed, trial]`, as fractions of a random point's median."""
    values = np.array([run_lemjax(problem), *(run_peer(problem, name) for name in PEERS)])
    minimum = values.min() if problem.minimum is None else problem.minimum
    study = optuna.create_study(sampler=RandomSampler(0))
    study.optimize(problem.objective, 100)
    return (values - minimum) / np.median([abs(trial.value - minimum) for trial in study.trials])


def report_set(set_name):
    print_heading(f"Median gap after {BUDGETS[-1]} trials: {set_name}", "Problem", "lemjax", *PEERS)
    hitting_times = []
    for problem in PROBLEM_SETS[set_name]:
        gaps = compute_gaps(problem)
        print_row(problem.name, *(f"{gap:.2g}" for gap in np.median(gaps[..., -1], axis=1)))
        is_reached = gaps[..., None] <= TARGETS
        hitting_times.append(
            np.where(is_reached.any(axis=2), is_reached.argmax(axis=2) + 1, np.inf)
        )
    own, *peers = np.stack(hitting_times, axis=2)
    print_heading("lemjax's speed-up", "Peer", *BUDGETS, "All", "95% interval")
    for name, peer in zip(PEERS, peers, strict=True):
        speedups = [compute_mean_speedup([own], [peer], b) for b in (*zip(BUDGETS), BUDGETS)]
        interval = "{:.2f} to {:.2f}".format(*bootstrap_speedup([own], [peer], BUDGETS))
        print_row(name, *(f"{speedup:.2f}×" for speedup in speedups), interval)


if __name__ == "__main__":
    print_machine("optuna", "scikit-learn")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    run_parts(**{name: partial(report_set, name) for name in PROBLEM_SETS})
