"""Asynchronous evaluation on real pools, with run times that are log-normal (σ = 1).

    python bench/asynchronous.py [PART ...]

`threads`, `processes`, `dask` and `dask_slow` measure utilisation, and `failures` the fraction of
failures. The part of each of `SOLVERS` measures the wall time to each target, and stores it in
`RESULT_DIRECTORY` for `report`. An evaluation sleeps, so several runs share the machine. lemjax is
imported inside the functions, so that worker processes do not load JAX.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import tempfile
import threading
import time
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import print_heading, print_machine, print_row, run_parts
from targets import TARGETS, RunFinished, bootstrap_speedup, compute_mean_speedup

BOUND = 5
UTILISATION_SECONDS = {1: 20, 4: 40}  # the length of a run, by its median run time
WORKER_COUNT_GROUPS = (8, 16, 32), (64,)  # the runs of a group are concurrent
WORKER_COUNT = 16
MEDIAN_SECONDS = 2
TIME_LIMITS = 20, 40, 80  # in median run times
DIMENSIONS = 5, 10
RESULT_DIRECTORY = Path(os.environ.get("BENCH_RESULT_DIRECTORY", "results/asynchronous"))


def compute_rosenbrock(x):
    return float(np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2))


def map_concurrently(function, inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(function, inputs))


def compute_utilisation(intervals, start_time, end_time, worker_count):
    """Returns the busy fraction of the workers' time, from each evaluation's start and end."""
    starts, ends = np.clip(intervals, start_time, end_time).T
    return (ends - starts).sum() / (worker_count * (end_time - start_time))


@functools.cache
def compile_phases(dimension):
    """Runs every phase once, so that a measurement includes no compilation."""
    import lemjax as lj

    for function in (compute_rosenbrock, lambda x: np.abs(x - 1).max()):
        lj.minimize(lj.external(function), lj.Real(-BOUND, BOUND, dimension), budget=150)
    with ThreadPoolExecutor(64) as pool:
        objective = lj.external(lambda x: np.round(compute_rosenbrock(x), -2), pool)
        lj.minimize(objective, lj.Real(-BOUND, BOUND, dimension), budget=800)


def sleep_and_log(x, log_path, end_time, median_seconds=1):
    """Sleeps for a time that depends on `x`, but not beyond `end_time`."""
    start_time = time.time()
    seconds = median_seconds * np.random.default_rng(zlib.crc32(x)).lognormal()
    time.sleep(max(min(seconds, end_time - start_time), 0))
    with open(log_path, "a") as log:
        log.write(f"{start_time} {time.time()}\n")
    return compute_rosenbrock(x)


def open_process_pool(worker_count):
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"))


@contextlib.contextmanager
def open_dask_executor(worker_count):
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": None, "set_as_default": False}
    with Client(n_workers=2, threads_per_worker=worker_count // 2, **options) as client:
        yield client.get_executor()


def measure_utilisation(executor, worker_count, batch_size, median_seconds):
    import lemjax as lj

    with tempfile.TemporaryDirectory() as directory:
        log_path, start_time = Path(directory, "intervals.txt"), time.time()
        end_time = start_time + UTILISATION_SECONDS[median_seconds]
        lj.minimize(
            lj.external(sleep_and_log, executor),
            lj.Real(-BOUND, BOUND, 10),
            args=(str(log_path), end_time, median_seconds),
            max_time=UTILISATION_SECONDS[median_seconds],
            batch_size=batch_size,
        )
        time.sleep(1)  # for the abandoned evaluations to write their intervals
        return compute_utilisation(np.loadtxt(log_path), start_time, end_time, worker_count)


def print_utilisation(name, open_executor, is_synchronous=False, median_seconds=1):
    compile_phases(10)
    fractions = []
    for worker_counts in WORKER_COUNT_GROUPS:
        with contextlib.ExitStack() as stack:
            cases = []
            for count in worker_counts:
                executor = stack.enter_context(open_executor(count))
                cases.append((executor, count, count if is_synchronous else None, median_seconds))
                # Starts every worker, and makes it import NumPy's generator.
                inputs = [(np.full(2, float(i)), os.devnull, 0) for i in range(4 * count)]
                list(executor.map(time.sleep, 1 + np.arange(count) / 1e3))
                list(executor.map(sleep_and_log, *zip(*inputs, strict=True)))
            fractions += map_concurrently(lambda case: measure_utilisation(*case), cases)
    counts = [count for group in WORKER_COUNT_GROUPS for count in group]
    print_heading("Utilisation", "Executor", *(f"{count} workers" for count in counts))
    print_row(name, *(f"{fraction:.1%}" for fraction in fractions))


def print_thread_utilisation():
    print_utilisation("Threads", ThreadPoolExecutor)
    print_utilisation("Threads, synchronous", ThreadPoolExecutor, is_synchronous=True)


def print_failure_rates(seed_count=5, budget=600):
    """Runs on Rosenbrock's function in 5 variables, which fails in a part of the box."""
    import lemjax as lj

    normal = np.array([1, 1, 0, 1, 0]) / 3**0.5
    regions = {
        "Outside a slab, 0.1 from the optimum": lambda x: not -4 < normal @ (x - 1) < 0.1,
        "Cells, one at the optimum": lambda x: (
            np.sin([3, 3, 2] * x[:3] + [0.3, -1, 0]).prod() < -0.1
        ),
    }
    samples = np.random.default_rng(0).uniform(-BOUND, BOUND, (10_000, 5))
    columns = "Workers", "Fraction of the box", "Fraction of evaluations", "Median value"
    print_heading("Failures", "Region", *columns)

    def simulate(x, has_failed, median_seconds):
        time.sleep(median_seconds * np.random.default_rng(zlib.crc32(x)).lognormal())
        return np.nan if has_failed(x) else compute_rosenbrock(x)

    for name, has_failed in regions.items():
        for workers, median_seconds in ((1, 0), (WORKER_COUNT, 0.05)):
            args = has_failed, median_seconds
            with ThreadPoolExecutor(workers) as pool:
                objective, space = lj.external(simulate, pool), lj.Real(-BOUND, BOUND, 5)
                results = [
                    lj.minimize(objective, space, args=args, budget=budget, seed=seed)
                    for seed in range(seed_count)
                ]
            print_row(
                name,
                workers,
                f"{np.mean(list(map(has_failed, samples))):.0%}",
                f"{np.mean([result.failures for result in results]) / budget:.0%}",
                f"{np.median([result.value for result in results]):.1e}",
            )


class TimedProblem:
    """A problem of `problem_sets` whose evaluations sleep. It raises `RunFinished` at the end."""

    def __init__(self, name):
        from problem_sets import SetProblem

        self._problem, self._rng = (
            SetProblem(name),
            np.random.default_rng(zlib.crc32(name.encode())),
        )
        self._problem.budget = np.inf
        self.dimension, self.hitting_times = self._problem.dimension, np.full(len(TARGETS), np.inf)
        self._lock, self._has_ended, self._intervals = threading.Lock(), threading.Event(), []

    def run_solver(self, solve):
        """Returns the hitting times in median run times, and the workers' utilisation."""
        self._start_time = time.time()
        self._end_time = self._start_time + TIME_LIMITS[-1] * MEDIAN_SECONDS
        with contextlib.suppress(RunFinished), ThreadPoolExecutor(WORKER_COUNT) as pool:
            solve(self, pool)
        window = self._start_time, min(self._end_time, time.time())
        utilisation = compute_utilisation(self._intervals, *window, WORKER_COUNT)
        return {"hitting_times": self.hitting_times.tolist(), "utilisation": utilisation}

    def __call__(self, x):
        start_time = time.time()
        with self._lock:
            seconds = MEDIAN_SECONDS * self._rng.lognormal()
        self._has_ended.wait(min(seconds, self._end_time - start_time))
        self._intervals.append((start_time, time.time()))
        if self._has_ended.is_set() or time.time() >= self._end_time:
            raise RunFinished
        with self._lock:
            try:
                return self._problem(x)
            except RunFinished:
                self._has_ended.set()
                raise
            finally:
                is_new = np.isfinite(self._problem.hitting_times) & np.isinf(self.hitting_times)
                self.hitting_times[is_new] = (time.time() - self._start_time) / MEDIAN_SECONDS


def solve_with_lemjax(problem, pool):
    import lemjax as lj

    objective = lj.external(lambda x: problem(x), pool)
    lj.minimize(objective, lj.Real(-BOUND, BOUND, problem.dimension))


def solve_with_optuna(problem, _):
    import optuna

    def objective(trial):
        names = map(str, range(problem.dimension))
        return problem([trial.suggest_float(name, -BOUND, BOUND) for name in names])

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True))
    study.enqueue_trial({str(index): 0.0 for index in range(problem.dimension)})
    study.optimize(objective, n_jobs=WORKER_COUNT)


def solve_with_nevergrad(problem, pool):
    import nevergrad

    # Its meta-model calls `float` on arrays of one entry, which NumPy no longer allows.
    nevergrad.optimization.metamodel.float = lambda value: float(np.asarray(value).item())
    budget = int(WORKER_COUNT * TIME_LIMITS[-1] / np.exp(0.5))  # the expected evaluation count
    while True:
        space = nevergrad.p.Array(shape=(problem.dimension,), lower=-BOUND, upper=BOUND)
        space.random_state.seed(budget)
        optimizer = nevergrad.optimizers.NGOpt(space, budget, num_workers=WORKER_COUNT)
        optimizer.minimize(problem, executor=pool, batch_mode=False)
        budget += 1


def solve_with_pycma(problem, pool):
    import cma

    options = {"bounds": [-BOUND, BOUND], "popsize": WORKER_COUNT, "verbose": -9}
    while True:
        strategy = cma.CMAEvolutionStrategy(np.zeros(problem.dimension), 2, options)
        while not strategy.stop():
            points = strategy.ask()
            strategy.tell(points, list(pool.map(problem, points)))
        options["popsize"] *= 2


SOLVERS = {
    "lemjax": solve_with_lemjax,
    "optuna": solve_with_optuna,
    "nevergrad": solve_with_nevergrad,
    "pycma": solve_with_pycma,
}


def measure_solver(name):
    from problem_sets import list_problems

    problems = map(TimedProblem, list_problems("continuous", "published"))
    problems = [problem for problem in problems if problem.dimension in DIMENSIONS]
    if name == "lemjax":
        list(map(compile_phases, DIMENSIONS))
    else:
        __import__({"pycma": "cma"}.get(name, name))
    with warnings.catch_warnings(action="ignore"):
        runs = map_concurrently(lambda problem: problem.run_solver(SOLVERS[name]), problems)
    RESULT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (RESULT_DIRECTORY / f"{name}.json").write_text(json.dumps(runs))


def print_report():
    print_machine("optuna", "nevergrad", "cma", "distributed")
    runs = {name: json.loads((RESULT_DIRECTORY / f"{name}.json").read_text()) for name in SOLVERS}
    times = {name: np.array([[run["hitting_times"] for run in runs[name]]]) for name in runs}
    peer_times = [times[name] for name in SOLVERS if name != "lemjax"]
    times["best peer for each target"] = np.minimum.reduce(peer_times)
    columns = "Utilisation", "Targets reached", "lemjax's time over this one's (95% interval)"
    print_heading(f"Wall time on {WORKER_COUNT} workers", "Solver", *columns)
    for name, hitting_times in times.items():
        pair = [hitting_times], [times["lemjax"]], TIME_LIMITS
        low, high = bootstrap_speedup(*pair)
        print_row(
            name,
            f"{np.mean([run['utilisation'] for run in runs[name]]):.0%}" if name in runs else "",
            f"{np.isfinite(hitting_times).mean():.0%}",
            f"{compute_mean_speedup(*pair):.2f} ({low:.2f} to {high:.2f})",
        )


if __name__ == "__main__":
    run_parts(
        threads=print_thread_utilisation,
        processes=lambda: print_utilisation("Processes", open_process_pool),
        dask=lambda: print_utilisation("Dask", open_dask_executor),
        dask_slow=lambda: print_utilisation("Dask, 4 s", open_dask_executor, median_seconds=4),
        failures=print_failure_rates,
        **{name: functools.partial(measure_solver, name) for name in SOLVERS},
        report=print_report,
    )
