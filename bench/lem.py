"""LEM's evaluation counts compared with its peers'.

Parts: bbob, long, ablation, mixed, noisy, continuous, constrained, least_squares. The last three
run their published half, or with `--half tuning` the other. A peer's hitting times depend only on
its seeds, so they are cached in results/peers; delete that directory after changing a peer or a
problem. `BENCH_WORKER_COUNT` sets the number of processes.
"""

import argparse
import sys
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import lem_problems
import lem_solvers
import numpy as np
import problem_sets
import set_solvers
from common import create_process_pool, print_heading, print_machine, print_row, run_parts
from lem_problems import BBOBProblem
from problem_sets import SetProblem, list_problems
from targets import bootstrap_speedup, compute_mean_speedup, run_with_restarts

import lemjax as lj

CACHE_DIRECTORY, PLOT_PATH = Path("results/peers"), Path("results/bbob.png")
PEERS = {
    "lq-CMA-ES": lem_solvers.run_lq_cma_es,
    "CMA-ES": lem_solvers.run_cma_es,
    "SLSQP": lem_solvers.run_slsqp,
    "Differential evolution": lem_solvers.run_differential_evolution,
    "CatCMAwM": lem_solvers.run_catcmawm,
    "TPE": lem_solvers.run_tpe,
    "CMA-ES, noise handler": lem_solvers.run_cma_es_noise_handler,
    "CMA-ES, mean": lem_solvers.run_cma_es_noisy,
}
SET_PEERS = {
    "continuous": ("SLSQP", "BOBYQA", "COBYQA", "lq-CMA-ES"),
    "constrained": ("SLSQP", "COBYQA", "COBYQA, scaled constraints"),
    "least_squares": ("DFO-LS", "least_squares"),
}
# Constraint tolerances allow gaps slightly below 0. A lower one means a wrong optimal value.
MIN_GAP = -1e-3
RANDOM_STARTS = 2, 3, 4  # instances of `SetProblem`
VARIANTS = {
    "LEM": lj.LEM(),
    "LEM, no model": lj.LEM(learns=False),
    "No `newton`": lj.LEM(actions=["sample", "axes"]),
    "No `axes`": lj.LEM(actions=["sample", "newton"]),
    "None of the three": lj.LEM(actions=["sample"], learns=False),
}


class Suite(NamedTuple):
    problem_class: type
    run_lemjax: object
    instance_counts: tuple  # pairs of a dimension and its number of instances, counted from 1
    budgets: tuple = (50, 100, 200)  # evaluations per dimension


# Tuning used BBOB instances 11 to 26, and other dimensions throughout.
BBOB = Suite(BBOBProblem, lem_solvers.run_lemjax, ((5, 3), (10, 2)))
LONG = BBOB._replace(instance_counts=((5, 1), (10, 1)), budgets=(500, 1000, 2000))
ABLATION = BBOB._replace(instance_counts=((10, 3),))
MIXED = Suite(lem_problems.MixedProblem, lem_solvers.run_lemjax_mixed, ((6, 2), (12, 2)))
NOISY = Suite(
    lem_problems.NoisyProblem, lem_solvers.run_lemjax_noisy, ((5, 2), (10, 2)), (100, 200, 400)
)

get_pool = cache(create_process_pool)


def load_or_compute(key, compute_hitting_times):
    path = CACHE_DIRECTORY / f"{'-'.join(map(str, key))}.npy"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.save(path, compute_hitting_times())
    return np.load(path)


def run_solver(name, suite, dimension, instance, function_index):
    """Returns the hitting times of one run, in evaluations per dimension."""
    problem_class, budget = suite.problem_class, suite.budgets[-1]
    problem = problem_class(problem_class.FUNCTIONS[function_index], dimension, instance, budget)
    if name in VARIANTS:
        solver = partial(suite.run_lemjax, algorithm=VARIANTS[name])
        return run_with_restarts(solver, problem) / problem.dimension
    key = name, problem_class.__name__, budget, dimension, instance, function_index
    return load_or_compute(key, lambda: run_with_restarts(PEERS[name], problem) / problem.dimension)


def run_set_solver(solver, instance, problem_name):
    problem = SetProblem(problem_name, instance)
    hitting_times = run_with_restarts(solver, problem)
    if problem.best_gap < MIN_GAP:
        print(f"{problem_name}: gap {problem.best_gap:.3g} is below MIN_GAP.", file=sys.stderr)
    return hitting_times / problem.dimension


def load_hitting_times(name, instance, problem_name):
    """Returns a solver's hitting times on a problem of `problem_sets`, per dimension.

    A peer runs only if its result is not cached. A variant of LEM always runs.
    """
    if name in VARIANTS:
        solver = partial(set_solvers.run_lemjax, algorithm=VARIANTS[name])
        return run_set_solver(solver, instance, problem_name)
    run_peer = partial(run_set_solver, set_solvers.PEERS[name], instance, problem_name)
    return load_or_compute((name, problem_name, instance), run_peer)


def collect_runs(name, suite):
    """Returns, for each dimension, hitting times of shape `[instance, function, target]`."""
    indices = range(len(suite.problem_class.FUNCTIONS))

    def run_instance(dimension, instance):
        return list(get_pool().map(partial(run_solver, name, suite, dimension, instance), indices))

    return [
        np.array([run_instance(dimension, instance) for instance in range(1, count + 1)])
        for dimension, count in suite.instance_counts
    ]


def format_reached(runs, budget, functions=slice(None)):
    return f"{np.mean([np.mean(times[:, functions] <= budget) for times in runs]):.1%}"


def format_speedup(*arguments):
    return f"{compute_mean_speedup(*arguments):.3g}×"


def print_comparison(title, runs, budgets):
    """Prints each solver's targets and LEM's speed-up over it."""
    columns = (f"Within {budget:,}" for budget in budgets)
    print_heading(title, "Solver", *columns, "LEM's speed-up", "95% interval")
    for name in runs:
        comparison = runs["LEM"], runs[name], budgets
        interval = "{:.3g} to {:.3g}".format(*bootstrap_speedup(*comparison))
        cells = ("", "") if name == "LEM" else (format_speedup(*comparison), interval)
        print_row(name, *(format_reached(runs[name], budget) for budget in budgets), *cells)


def report_suite(title, suite, peer_names, variant_names=("LEM", "LEM, no model")):
    """Prints the comparison on `suite`. Returns the runs by solver."""
    runs = {name: collect_runs(name, suite) for name in (*variant_names, *peer_names)}
    print_comparison(title, runs, suite.budgets)
    return runs


def report_set(set_name, half, variant_names):
    """Prints the comparison on one half of a problem set, pooled over its dimensions."""
    problem_names = list_problems(set_name, half)

    def run_instance(name, instance):
        return list(get_pool().map(partial(load_hitting_times, name, instance), problem_names))

    runs = {
        name: [np.array([run_instance(name, 1)])] for name in (*variant_names, *SET_PEERS[set_name])
    }
    print_comparison(f"Set {set_name}, {half} half", runs, problem_sets.BUDGETS)
    if set_name == "constrained":
        report_feasibility(runs, SET_PEERS[set_name])
        runs = {
            name: [np.array([run_instance(name, instance) for instance in RANDOM_STARTS])]
            for name in ("LEM", "SLSQP")
        }
        print_comparison("From random points", runs, problem_sets.BUDGETS)
        report_feasibility(runs, ["SLSQP"])


def report_feasibility(runs, peer_names):
    # A run reaches the first target at its first feasible point.
    is_feasible = {name: np.isfinite(times[..., 0]) for name, (times,) in runs.items()}
    is_any_peer_feasible = np.any([is_feasible[name] for name in peer_names], axis=0)
    print_heading("Feasibility", "Solver", "Feasible runs", "Infeasible where a peer is feasible")
    for name, mask in is_feasible.items():
        print_row(name, f"{mask.sum()} of {mask.size}", np.sum(is_any_peer_feasible & ~mask))


def report_groups(suite, runs, peer_names):
    columns = (f"Speed-up over {name}" for name in peer_names)
    print_heading("By group", "Functions", "LEM", *peer_names, *columns)
    for group, functions in BBOBProblem.GROUPS.items():
        print_row(
            group,
            *(format_reached(runs[n], suite.budgets[-1], functions) for n in ("LEM", *peer_names)),
            *(format_speedup(runs["LEM"], runs[n], suite.budgets, functions) for n in peer_names),
        )


def report_bbob():
    peer_names = "lq-CMA-ES", "SLSQP", "CMA-ES", "Differential evolution"
    runs = report_suite("BBOB", BBOB, peer_names)
    print_heading("LEM's speed-up by dimension", "Variables", *peer_names)
    for i, (dimension, _) in enumerate(BBOB.instance_counts):
        cells = (format_speedup([runs["LEM"][i]], [runs[n][i]], BBOB.budgets) for n in peer_names)
        print_row(dimension, *cells)
    report_groups(BBOB, runs, peer_names[:2])
    plot_bbob({name: runs[name] for name in ("LEM", *peer_names)})


def plot_bbob(runs):
    from matplotlib.figure import Figure

    figure, budgets = Figure((10, 3.4), layout="constrained"), np.geomspace(1, 200, 200)
    axes = figure.subplots(1, len(BBOB.instance_counts), sharey=True)
    for i, (ax, (dimension, _)) in enumerate(zip(axes, BBOB.instance_counts, strict=True)):
        for name, times in runs.items():
            ax.semilogx(budgets, [np.mean(times[i] <= budget) for budget in budgets], label=name)
        ax.set(title=f"{dimension} variables", xlabel="Evaluations per dimension", xlim=(1, 200))
    axes[0].set(ylabel="Fraction of targets reached", ylim=(0, None))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(runs))
    figure.savefig(PLOT_PATH, dpi=90)


def report_long():
    report_groups(LONG, report_suite("BBOB, long runs", LONG, ["CMA-ES"], ["LEM"]), ["CMA-ES"])


def report_mixed():
    report_suite("Mixed", MIXED, ["CatCMAwM"])
    short_suite = MIXED._replace(instance_counts=((6, 1), (12, 1)), budgets=(25, 50))
    report_suite("Mixed, short runs", short_suite, ["CatCMAwM", "TPE"], ["LEM"])


def parse_arguments():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--half", choices=problem_sets.HALVES, default="published")
    parser.add_argument(
        "--no-ablation", action="store_true", help='omit "LEM, no model" from the last three parts'
    )
    return parser.parse_intermixed_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    variant_names = ["LEM"] if arguments.no_ablation else ["LEM", "LEM, no model"]
    print_machine("cma", "cmaes", "optuna", "scipy", "ioh", "pymoo", "DFO-LS", "nlopt")
    run_parts(
        arguments.parts,
        bbob=report_bbob,
        long=report_long,
        ablation=partial(report_suite, "Ablation", ABLATION, [], VARIANTS),
        mixed=report_mixed,
        noisy=partial(report_suite, "Noisy", NOISY, ["CMA-ES, noise handler", "CMA-ES, mean"]),
        **{name: partial(report_set, name, arguments.half, variant_names) for name in SET_PEERS},
    )
