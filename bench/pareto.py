"""LEMMO and NSGA2 compared with pymoo in long runs. Parts: zdt, dtlz, wfg, and speed.

Every solver is scored on the hypervolume of all the points that it has evaluated, so the size of
the front that it returns plays no part. LEMMO runs without its surrogate phase, which
pareto_small_budgets.py measures.
"""

from functools import partial
from statistics import geometric_mean

import jax.numpy as jnp
import moocore
import numpy as np
from common import (
    create_process_pool,
    print_heading,
    print_machine,
    print_row,
    run_in_new_process,
    run_parts,
    time_call,
)
from functions import compute_zdt1

import lemjax as lj

POPULATION_SIZE, BUDGET, SEEDS = 100, 10_000, range(3)
EVALUATION_COUNTS = np.geomspace(POPULATION_SIZE, BUDGET, 25).round().astype(int)
# Tuning used 20 variables for ZDT, and 16 for the others.
SUITES = {
    "zdt": {f"zdt{i}": {} for i in (1, 2, 3, 4, 6)},
    "dtlz": {f"dtlz{i}": {} for i in range(1, 8)},
    "wfg": {f"wfg{i}": {"n_var": 24, "n_obj": 3} for i in range(1, 10)},
}
ALGORITHMS = {"LEMMO": lj.LEMMO(surrogate_budget=0), "NSGA2": lj.NSGA2()}
PEER_NAMES = ("NSGA-II", "SMS-EMOA")
TIMED_GENERATION_COUNT = 250


def load_problem(name, **options):
    from pymoo.problems import get_problem

    return get_problem(name, **options)


def run_pymoo(name, problem, budget, seed=0, population_size=POPULATION_SIZE):
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.algorithms.moo.sms import SMSEMOA
    from pymoo.optimize import minimize

    algorithm = {"NSGA-II": NSGA2, "SMS-EMOA": SMSEMOA}[name](population_size)
    minimize(problem, algorithm, ("n_eval", budget), seed=seed)


def run_lemjax(name, problem, budget, seed=0, objective=None):
    """Runs on `objective` if it is given, and otherwise on `problem` as an external objective."""
    return lj.pareto(
        objective or lj.external(lambda x: problem.evaluate(np.asarray(x)), batched=True),
        lj.Real(problem.xl, problem.xu),
        ["min"] * problem.n_obj,
        algorithm=ALGORITHMS[name],
        budget=budget,
        seed=seed,
        progress=False,
    )


def collect_fronts(solver_name, problem, seed):
    """Returns the non-dominated values among the first n evaluated, for `EVALUATION_COUNTS`."""
    batches = []
    problem.callback = lambda _, out: batches.append(np.array(out["F"]))
    (run_lemjax if solver_name in ALGORITHMS else run_pymoo)(solver_name, problem, BUDGET, seed)
    values = np.concatenate(batches)
    return [moocore.filter_dominated(values[:count]) for count in EVALUATION_COUNTS]


def compute_median_curve(runs, reference):
    volumes = [[moocore.hypervolume(front, ref=reference) for front in run] for run in runs]
    return np.median(volumes, axis=0)


def choose_reference(name, objective_count, baseline_runs):
    """Returns 1.1 times the nadir point, doubled until the baseline's hypervolume is positive."""
    nadir = {"dtlz1": 0.5, "dtlz7": [1, 1, 6]}.get(name, 1)
    nadir = 2 * np.arange(1, objective_count + 1) if "wfg" in name else nadir
    reference = 1.1 * np.ones(objective_count) * nadir
    while compute_median_curve(baseline_runs, reference)[-1] == 0:
        reference *= 2
    return reference


def compute_speedup(curve, peer_curve):
    """Returns the ratio of evaluations to the lower final hypervolume, interpolated linearly."""
    volume = min(curve[-1], peer_curve[-1])
    own, peer = (np.interp(volume, c, EVALUATION_COUNTS) for c in (curve, peer_curve))
    return peer / own


def compare_solvers(name, options):
    """Returns the speed-up of each algorithm over each peer, then LEMMO's hypervolume ratio."""
    problem = load_problem(name, **options)
    runs = {
        solver_name: [collect_fronts(solver_name, problem, seed) for seed in SEEDS]
        for solver_name in (*ALGORITHMS, *PEER_NAMES)
    }
    reference = choose_reference(name, problem.n_obj, runs["NSGA-II"])
    curves = {key: compute_median_curve(value, reference) for key, value in runs.items()}
    speedups = [compute_speedup(curves[a], curves[p]) for p in PEER_NAMES for a in ALGORITHMS]
    return [*speedups, curves["LEMMO"][-1] / curves["NSGA-II"][-1]]


def report_evaluations(suite_name):
    print_heading(
        "Speed-up in evaluations, and the ratio of final hypervolumes",
        "Problem",
        *(f"{name} over {peer}" for peer in PEER_NAMES for name in ALGORITHMS),
        "LEMMO's hypervolume over NSGA-II's",
    )
    suite, rows = SUITES[suite_name], []
    with create_process_pool() as pool:
        for name, row in zip(suite, pool.map(compare_solvers, suite, suite.values()), strict=True):
            rows.append(row)
            print_row(name.upper(), *(f"{ratio:.3f}" for ratio in row))
    print_row("Geometric mean", *(f"{geometric_mean(c):.3f}" for c in zip(*rows, strict=True)))


def compute_dtlz2(x):
    radius, (a, b) = 1 + jnp.sum((x[2:] - 0.5) ** 2), x[:2] * jnp.pi / 2
    return radius * jnp.array([jnp.cos(a) * jnp.cos(b), jnp.cos(a) * jnp.sin(b), jnp.sin(a)])


def measure_rate(run, problem_name, dimension):
    """Returns the generations per second, and the first call's seconds."""
    problem = load_problem(problem_name, n_var=dimension)
    budget = TIMED_GENERATION_COUNT * POPULATION_SIZE
    first_seconds, seconds, _ = time_call(partial(run, problem, budget), 2)
    return TIMED_GENERATION_COUNT / seconds, first_seconds


def report_speed():
    print_heading(
        "Generations per second, over pymoo's NSGA-II (and the first call's seconds)",
        "Problem", "Variables", "pymoo",
        *(f"{name}, {interface}" for interface in ("external", "traced") for name in ALGORITHMS),
    )  # fmt: skip
    for objective, *case in [(compute_zdt1, "zdt1", 30), (compute_dtlz2, "dtlz2", 10)]:
        runs = [partial(run_pymoo, "NSGA-II")]
        runs += [partial(run_lemjax, a, objective=f) for f in (None, objective) for a in ALGORITHMS]
        (peer_rate, peer_first), *others = (
            run_in_new_process(measure_rate, r, *case) for r in runs
        )
        cells = (f"{rate / peer_rate:.1f}× ({first:.1f})" for rate, first in others)
        print_row(case[0].upper(), case[1], f"{peer_rate:.0f} ({peer_first:.1f})", *cells)


if __name__ == "__main__":
    print_machine("pymoo", "moocore")
    run_parts(**{name: partial(report_evaluations, name) for name in SUITES}, speed=report_speed)
