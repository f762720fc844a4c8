"""Default LEMMO compared with Optuna's TPE, pymoo and NSGA2. Parts: evaluations and speed.

Every solver is scored on the hypervolume of all the feasible points that it has evaluated. The
peers' runs are cached in results/peers; delete them after changing a peer or a problem.
"""

import bisect
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import moocore
import numpy as np
from common import print_heading, print_machine, print_row, run_parts, time_call
from functions import compute_zdt1
from pareto import load_problem, run_pymoo

import lemjax as lj

CACHE_DIRECTORY, SEEDS = Path("results/peers"), range(2)
PEER_BUDGETS, NSGA2_BUDGETS, LONG_BUDGET = (100, 200, 500), (250, 500, 1000, 2000), 10_000
SMALL_POPULATION_SIZE = 20  # with their default of 100, pymoo's algorithms have barely started
# Tuning used ZDT1, ZDT3, DTLZ1, DTLZ2, WFG2, WFG4, MW1, MW3, MW7 and CTP2.
PROBLEMS = {
    **{name: {"n_var": 10} for name in ("zdt2", "zdt4", "zdt6")},
    "osy": {},
    "mw2": {"n_var": 6},
}
PEER_PROBLEM_NAMES = "zdt2", "osy", "mw2"  # one run of TPE takes half a minute


def run_tpe(problem, budget, seed):
    import optuna

    def evaluate_trial(trial):
        bounds = enumerate(zip(problem.xl, problem.xu, strict=True))
        x = np.array([trial.suggest_float(f"x{i}", low, high) for i, (low, high) in bounds])
        values, constraints = problem.evaluate(x, return_values_of=["F", "G"])
        for index, constraint in enumerate(constraints):
            trial.set_constraint(f"g{index}", constraint)
        return list(values)

    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(sampler=sampler, directions=["minimize"] * problem.n_obj)
    study.optimize(evaluate_trial, budget)


def run_lemjax(algorithm, problem, budget, seed):
    def evaluate_batch(x):
        values, constraints = problem.evaluate(np.asarray(x), return_values_of=["F", "G"])
        return lj.Outcome(values, constraints) if problem.n_ieq_constr else values

    objective, space = lj.external(evaluate_batch, batched=True), lj.Real(problem.xl, problem.xu)
    options = {"algorithm": algorithm, "budget": budget, "seed": seed, "progress": False}
    lj.pareto(objective, space, ["min"] * problem.n_obj, **options)


PEERS = {
    "TPE": run_tpe,
    "NSGA-II": partial(run_pymoo, "NSGA-II", population_size=SMALL_POPULATION_SIZE),
    "SMS-EMOA": partial(run_pymoo, "SMS-EMOA", population_size=SMALL_POPULATION_SIZE),
}


def record_losses(solver, problem_name, budget):
    """Returns losses of shape `[seed, evaluation, objective]`, which are infinite if infeasible."""

    def run_seed(seed):
        def record_batch(_, outputs):
            is_feasible = np.all(np.atleast_2d(outputs.get("G", 0)) <= 0, axis=1, keepdims=True)
            batches.append(np.where(is_feasible, np.atleast_2d(outputs["F"]), np.inf))

        problem, batches = load_problem(problem_name, **PROBLEMS[problem_name]), []
        problem.callback = record_batch
        with warnings.catch_warnings(action="ignore"):
            solver(problem, budget, seed)
        return np.concatenate(batches)[:budget]

    return np.array(list(map(run_seed, SEEDS)))


def load_peer_losses(peer_name, problem_name):
    path = CACHE_DIRECTORY / f"front-{peer_name}-{problem_name}.npy"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.save(path, record_losses(PEERS[peer_name], problem_name, PEER_BUDGETS[-1]))
    return np.load(path)


def compute_mean_volume(runs, count, reference):
    fronts = (run[:count][np.isfinite(run[:count, 0])] for run in runs)
    return np.mean([moocore.hypervolume(f, ref=reference) if len(f) else 0 for f in fronts])


def choose_reference(best_front, peer_runs, budget):
    """Returns 1.1 times the front's range from its ideal, doubled until a peer has a volume."""
    ideal, extent = best_front.min(axis=0), 1.1 * np.ptp(best_front, axis=0)
    references = [ideal + 2**exponent * extent for exponent in range(20)]
    for reference in references:
        if any(compute_mean_volume(runs, budget, reference) > 0 for runs in peer_runs):
            return reference
    return references[0]


def count_evaluations(runs, volume, reference, budget):
    """Returns the fewest evaluations, up to `budget`, with a positive mean volume of `volume`."""

    def has_reached(count):
        return compute_mean_volume(runs, count, reference) >= max(volume * (1 - 1e-12), 1e-300)

    return bisect.bisect_left(range(budget), True, key=has_reached)


def compute_speedup(runs, peer_runs, best_front, budget):
    """Returns the ratio of evaluations to the lower of two volumes: ours, and the best peer's."""
    reference = choose_reference(best_front, peer_runs, budget)
    strongest = max(peer_runs, key=lambda peer: compute_mean_volume(peer, budget, reference))
    volume = min(compute_mean_volume(r, budget, reference) for r in (runs, strongest))
    own, peer = (count_evaluations(r, volume, reference, budget) for r in (runs, strongest))
    return peer / own


def compare_solvers(problem_name):
    """Returns a row for each table of `report_evaluations`."""
    lemmo, nsga2, small_nsga2 = (
        record_losses(partial(run_lemjax, algorithm), problem_name, budget)
        for algorithm, budget in (
            (lj.LEMMO(), LONG_BUDGET),
            (lj.NSGA2(), LONG_BUDGET),
            (lj.NSGA2(SMALL_POPULATION_SIZE), NSGA2_BUDGETS[-1]),
        )
    )
    losses = np.concatenate([*lemmo, *nsga2])
    best_front = moocore.filter_dominated(losses[np.isfinite(losses[:, 0])])
    reference = choose_reference(best_front, [nsga2], LONG_BUDGET)
    final, nsga2_final = (compute_mean_volume(r, LONG_BUDGET, reference) for r in (lemmo, nsga2))
    peer_row = []
    if problem_name in PEER_PROBLEM_NAMES:
        peers = [load_peer_losses(peer_name, problem_name) for peer_name in PEERS]
        peer_row = [compute_speedup(lemmo, peers, best_front, b) for b in PEER_BUDGETS]
    return peer_row, [
        *(
            geometric_mean(compute_speedup(lemmo, [runs], best_front, b) for b in NSGA2_BUDGETS)
            for runs in (nsga2, small_nsga2)
        ),
        final / nsga2_final,
    ]


def print_table(title, columns, rows_by_name):
    """Adds each column's geometric mean, and its interval from resampling the problems."""
    print_heading(title, "Problem", *columns)
    for name, row in rows_by_name.items():
        print_row(name.upper(), *(f"{ratio:.3g}" for ratio in row))
    logs = np.log(list(rows_by_name.values()))
    print_row("Geometric mean", *(f"{ratio:.3g}" for ratio in np.exp(logs.mean(axis=0))))
    samples = np.random.default_rng(0).choice(logs, (1000, len(logs))).mean(axis=1)
    intervals = np.exp(np.percentile(samples, [2.5, 97.5], axis=0)).T
    print_row("95% interval", *(f"{low:.3g} to {high:.3g}" for low, high in intervals))


def report_evaluations():
    rows = {name: compare_solvers(name) for name in PROBLEMS}
    peer_rows = {name: rows[name][0] for name in PEER_PROBLEM_NAMES}
    print_table("LEMMO's speed-up over the strongest peer, by budget", PEER_BUDGETS, peer_rows)
    columns = "NSGA2()", f"NSGA2({SMALL_POPULATION_SIZE})", f"Hypervolume at {LONG_BUDGET:,}"
    print_table("LEMMO over NSGA2", columns, {name: row for name, (_, row) in rows.items()})


def report_speed():
    budgets, space = (100, 600, 25_000), lj.Real(0, 1, 20)
    print_heading("Seconds for traced ZDT1 in 20 variables", "Algorithm", "First call", *budgets)
    for surrogate_budget in (lj.LEMMO.surrogate_budget, 0):
        options = {"algorithm": lj.LEMMO(surrogate_budget=surrogate_budget), "progress": False}
        solve = partial(lj.pareto, compute_zdt1, space, ["min", "min"], **options)
        times = [time_call(partial(solve, budget=budget), 2) for budget in budgets]
        cells = (f"{seconds:.3g}" for seconds in (times[0][0], *(t[1] for t in times)))
        print_row(f"surrogate_budget={surrogate_budget}", *cells)


if __name__ == "__main__":
    print_machine("optuna", "pymoo", "moocore")
    run_parts(evaluations=report_evaluations, speed=report_speed)
