"""LEM's evaluation counts on bit strings, subsets and permutations, compared with its peers'.

Parts: tune, compare, wall_time. Each run's best losses are cached in results/discrete; delete
that directory after changing a solver or a problem.
"""

import contextlib
import random
import re
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import print_heading, print_machine, print_row, run_parts
from discrete_problems import (
    BIT_COUNT,
    BITS,
    ITEM_COUNT,
    MAX_CONSTRAINT_COUNT,
    PERMUTATIONS,
    PUBLISHED,
    SUBSETS,
    TRACEABLE,
    TUNING,
)
from discrete_solvers import Recorder, run_iterated_local_search, run_simulated_annealing
from jax.experimental.buffer_callback import buffer_callback
from targets import RunFinished, bootstrap_speedup, compute_mean_speedup

import lemjax as lj

CACHE_DIRECTORY = Path("results/discrete")
BUDGETS = 10, 30, 100  # evaluations per variable
TARGETS = np.geomspace(0.5, 0.005, 21)  # fractions of the gap from the first loss to the best known
TUNING_INSTANCE_COUNT = 1
INSTANCE_COUNTS = {BITS: 3, SUBSETS: 3, PERMUTATIONS: 8}


ILS_VARIANTS = {
    f"ILS, {length} moves": partial(run_iterated_local_search, perturbation_length=length)
    for length in (2, 4, 8)
}
SA_VARIANTS = {
    f"SA, {temperature}, {steps}n": partial(
        run_simulated_annealing, temperature=temperature, steps_per_gene=steps
    )
    for temperature in (0.03, 0.1, 0.3)
    for steps in (10, 40)
}
# A traced round has at most 8 points, so this `population_size` only makes the history finer.
OWN_SOLVERS = {"LEM": lj.LEM(8), "LEM, no model": lj.LEM(8, learns=False)}
# The result of `tune`, but for SA on bit strings, where all settings are far behind ILS.
PEERS = {
    BITS: ("ILS, 2 moves", "SA, 0.1, 10n"),
    SUBSETS: ("ILS, 2 moves", "SA, 0.3, 10n"),
    PERMUTATIONS: ("ILS, 2 moves", "SA, 0.03, 40n"),
}


def create_instance(class_name, problem_name, instance):
    """Returns the problem and the first point."""
    rng = np.random.default_rng(instance)
    problem = (TUNING[class_name] | PUBLISHED[class_name])[problem_name](rng)
    if class_name == PERMUTATIONS:
        return problem, rng.permutation(ITEM_COUNT)
    return problem, rng.integers(2, size=problem.size)


_active_recorders = []  # a stack, so that one compiled program serves every problem


def record_loss(_, loss, x):
    # An exception cannot pass through XLA, and the run's own budget ends it.
    with contextlib.suppress(RunFinished):
        np.asarray(loss)[...] = np.inf
        np.asarray(loss)[...] = _active_recorders[-1].compute_score(np.asarray(x).astype(int))[1]


# A `pure_callback` or a run on the host would take milliseconds for each point.
call_recorder = buffer_callback(
    record_loss, jax.ShapeDtypeStruct((), np.float64), vmap_method="sequential"
)


@jax.enable_x64(True)  # as the peers have
def run_with_recorder(algorithm, recorder, x, seed):
    """Evaluates bit strings through the peers' `Recorder`, so that all are counted alike."""
    _active_recorders.append(recorder)
    space, budget = lj.Integer(0, 1, len(x)), recorder.budget
    lj.minimize(
        call_recorder,
        space,
        algorithm=algorithm,
        initial=x,
        budget=budget,
        seed=seed,
        progress=False,
    )
    _active_recorders.pop()


def run_lemjax(algorithm, class_name, problem_name, instance, **stop_rules):
    """Traces all `TRACEABLE` problems of a class as one objective, so that they compile once."""
    names = list(TRACEABLE[class_name])
    problems, points = zip(*(create_instance(class_name, n, instance) for n in names), strict=True)
    index = names.index(problem_name)

    def select_problem(function, x):
        # Captured arrays, unless they are scalars, are arguments of the compiled program.
        return jax.lax.switch(selected[0], [partial(function, *pair) for pair in pairs], x)

    def compute_loss(problem, data, x):
        return problem.loss(x, *data).astype(float)

    def compute_constraints(problem, data, x):
        values = jnp.atleast_1d(problem.constraints(x, *data)).astype(float)
        return jnp.pad(values, (0, MAX_CONSTRAINT_COUNT - len(values)), constant_values=-1)

    selected = jnp.asarray([index])
    pairs = [(problem, jax.device_put(problem.data)) for problem in problems]
    return lj.minimize(
        partial(select_problem, compute_loss),
        lj.Permutation(ITEM_COUNT) if class_name == PERMUTATIONS else lj.Integer(0, 1, BIT_COUNT),
        algorithm=algorithm,
        constraints=partial(select_problem, compute_constraints) if class_name == SUBSETS else None,
        initial=points[index],
        seed=instance,
        progress=False,
        **stop_rules,
    )


def get_best_losses(solver_name, class_name, problem_name, instance):
    """Returns the best loss after each evaluation of one run."""
    path = CACHE_DIRECTORY / re.sub(r"[ ,]+", "-", f"{solver_name}/{problem_name} {instance}.npy")
    if path.exists():
        return np.load(path)
    problem, x = create_instance(class_name, problem_name, instance)
    budget = BUDGETS[-1] * len(x)
    if solver_name in OWN_SOLVERS and class_name != BITS:
        algorithm = OWN_SOLVERS[solver_name]
        history = run_lemjax(algorithm, class_name, problem_name, instance, budget=budget).history
        # A loss counts from the end of the next generation that the history has kept.
        losses = np.full(budget, np.inf)
        np.fmin.at(losses, np.maximum(history.evaluations - 1, 0), history.best)
    else:
        recorder = Recorder(problem, budget)
        with contextlib.suppress(RunFinished):
            if solver_name in OWN_SOLVERS:
                run_with_recorder(OWN_SOLVERS[solver_name], recorder, x, instance)
            else:
                (ILS_VARIANTS | SA_VARIANTS)[solver_name](recorder, x, random.Random(instance))
        losses = recorder.losses
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.minimum.accumulate(losses))
    return np.load(path)


def compute_hitting_times(solver_names, class_name, problem_names, instance_count):
    """Returns evaluations per variable, with shape `[solver, instance, problem, target]`."""
    times = np.full((len(solver_names), instance_count, len(problem_names), len(TARGETS)), np.inf)
    for instance in range(instance_count):
        for problem_index, problem_name in enumerate(problem_names):
            runs = [get_best_losses(s, class_name, problem_name, instance) for s in solver_names]
            size = len(create_instance(class_name, problem_name, instance)[1])
            first = np.median([run[0] for run in runs if np.isfinite(run[0])])
            best = min(run[-1] for run in runs)
            for solver_index, run in enumerate(runs):
                counts = np.searchsorted(-run, -(best + TARGETS * (first - best))) + 1
                hitting_times = np.where(counts > len(run), np.inf, counts / size)
                times[solver_index, instance, problem_index] = hitting_times
    return times


def tune_peers():
    names = [*ILS_VARIANTS, *SA_VARIANTS]
    print_heading(f"Speed-up over {names[0]} on the tuning half", "Class", *names)
    for class_name, problems in TUNING.items():
        times = compute_hitting_times(names, class_name, problems, TUNING_INSTANCE_COUNT)
        speedups = (compute_mean_speedup([own], [times[0]], BUDGETS) for own in times)
        print_row(class_name, *(f"{speedup:.2f}" for speedup in speedups))


def format_speedup(times, peer_times):
    low, high = bootstrap_speedup([times], [peer_times], BUDGETS)
    return f"{compute_mean_speedup([times], [peer_times], BUDGETS):.2f}× ({low:.2f} to {high:.2f})"


def compare_solvers():
    print_machine("ioh")
    by_class, stronger_peers = {}, {}
    print_heading("LEM's speed-up by problem", "Problem", "ILS", "SA", *list(OWN_SOLVERS)[1:])
    for class_name, problems in PUBLISHED.items():
        names = [*PEERS[class_name], *OWN_SOLVERS]
        by_class[class_name] = compute_hitting_times(
            names, class_name, problems, INSTANCE_COUNTS[class_name]
        )
        ils, sa, lem, *controls = by_class[class_name]
        stronger_peers[class_name] = int(compute_mean_speedup([sa], [ils], BUDGETS) > 1)
        for index, name in enumerate(problems):
            speedups = (
                compute_mean_speedup([lem], [o], BUDGETS, [index]) for o in (ils, sa, *controls)
            )
            print_row(name, *(f"{speedup:.2f}" for speedup in speedups))

    print_heading("Speed-up over the stronger peer", "Class", "Peer", *OWN_SOLVERS)
    for name, times in by_class.items():
        peer = stronger_peers[name]
        print_row(name, PEERS[name][peer], *(format_speedup(own, times[peer]) for own in times[2:]))


def measure_wall_time():
    """Times LEM until it matches the loss that LEM3 reaches, without compilation."""

    def time_run(*arguments, **stop_rules):
        start_time = time.process_time()
        value = run_lemjax(*arguments, 0, **stop_rules).value
        return time.process_time() - start_time, value

    budgets = 10_000, 100_000
    print_heading(
        "CPU seconds of LEM3; of LEM", "Problem", *(f"{b:,} evaluations" for b in budgets)
    )
    for class_name in BITS, PERMUTATIONS:
        for name in TRACEABLE[class_name]:
            lem3, lem = ((algorithm, class_name, name) for algorithm in (lj.LEM3(), lj.LEM()))
            for _ in range(2):  # the first runs may compile
                lem3_setup, lem_setup = (time_run(*case, budget=1)[0] for case in (lem3, lem))
            cells = []
            for budget in budgets:
                lem3_seconds, loss = time_run(*lem3, budget=budget)
                target = loss + 1e-6 * abs(loss)
                seconds, own_loss = time_run(*lem, target=target, budget=30_000)
                prefix = "" if own_loss <= target else "over "
                cells.append(f"{lem3_seconds - lem3_setup:.2f}; {prefix}{seconds - lem_setup:.2f}")
            print_row(name, *cells)


if __name__ == "__main__":
    run_parts(tune=tune_peers, compare=compare_solvers, wall_time=measure_wall_time)
