"""Runs lemjax and its peers on the suites of `lem_problems`. Every solver gets the bounds.

Each function runs until its solver stops or the problem raises `RunFinished`.
"""

import numpy as np
from lem_problems import BOUND, CATEGORY_COUNT, INTEGER_BOUND

import lemjax as lj

INITIAL_STEP_SIZE = 2


def _get_lemjax_options(problem, algorithm):
    return {"algorithm": algorithm, "budget": 10**9, "seed": problem.seed}


def _minimize(objective, space, problem, algorithm):
    options = _get_lemjax_options(problem, algorithm)
    lj.minimize(lj.external(objective), space, progress=False, **options)


def _build_box(problem):
    return lj.Real(-BOUND, BOUND, problem.dimension)


def run_lemjax(problem, algorithm=None):
    _minimize(problem, _build_box(problem), problem, algorithm)


def run_lemjax_mixed(problem, algorithm=None):
    space = (
        lj.Real(-BOUND, BOUND, problem.block_size),
        lj.Integer(-INTEGER_BOUND, INTEGER_BOUND, problem.block_size),
        lj.Categorical(list(range(CATEGORY_COUNT)), problem.block_size),
    )
    _minimize(problem, space, problem, algorithm)


def run_lemjax_noisy(problem, algorithm=None):
    options = _get_lemjax_options(problem, algorithm)
    optimizer = lj.Optimizer(_build_box(problem), noisy=True, **options)
    while points := optimizer.ask():
        optimizer.tell(points, list(map(problem, points)))
        problem.report_incumbent(lambda: optimizer.result.x)


def run_pycma(function_name, problem, start=None, **arguments):
    import cma

    options = {"bounds": [-BOUND, BOUND], "seed": problem.seed, "tolfun": 1e-12}
    options |= {"verbose": -9, "verb_log": 0}
    start = np.zeros(problem.dimension) if start is None else start
    getattr(cma, function_name)(problem, start, INITIAL_STEP_SIZE, options=options, **arguments)


def run_cma_es(problem):
    run_pycma("fmin2", problem, restarts=9)


def run_lq_cma_es(problem):
    run_pycma("fmin_lq_surr2", problem, restarts=9)


def run_cma_es_noisy(problem, **arguments):
    """Reports the distribution's mean as the incumbent."""

    def report_mean(strategy):
        problem.report_incumbent(lambda: strategy.result.xfavorite)

    run_pycma("fmin2", problem, callback=report_mean, **arguments)


def run_cma_es_noise_handler(problem):
    import cma

    handler = cma.NoiseHandler(problem.dimension, maxevals=[1, 1, 30])
    run_cma_es_noisy(problem, noise_handler=handler)


def run_slsqp(problem):
    """Starts at the centre, and restarts at random points. Finite differences are counted."""
    from scipy.optimize import minimize

    start = np.random.default_rng(problem.seed).uniform(-4, 4, problem.dimension)
    minimize(
        problem,
        start * (problem.evaluation_count > 0),
        method="SLSQP",
        bounds=[(-BOUND, BOUND)] * problem.dimension,
        options={"ftol": 1e-15, "maxiter": 10**6},
    )


def run_differential_evolution(problem):
    from scipy.optimize import differential_evolution

    bounds, start = [(-BOUND, BOUND)] * problem.dimension, np.zeros(problem.dimension)
    differential_evolution(problem, bounds, x0=start, rng=problem.seed, tol=0)


def run_pymoo_ga(problem):
    from pymoo.algorithms.soo.nonconvex.ga import GA
    from pymoo.core.problem import Problem
    from pymoo.optimize import minimize

    class BatchProblem(Problem):
        def _evaluate(self, points, out):
            out["F"] = np.array(list(map(problem, points)))

    task = BatchProblem(problem.dimension, xl=-BOUND, xu=BOUND)
    minimize(task, GA(), ("n_eval", 10**9), seed=problem.seed)


def run_catcmawm(problem):
    from cmaes import CatCMAwM

    n, integers = problem.block_size, list(range(-INTEGER_BOUND, INTEGER_BOUND + 1))
    spaces = [[-BOUND, BOUND]] * n, [integers] * n, [CATEGORY_COUNT] * n
    strategy = CatCMAwM(*spaces, seed=problem.seed)
    while not strategy.should_stop():
        points = [strategy.ask() for _ in range(strategy.population_size)]
        strategy.tell([(p, problem((p.x, p.z, p.c.argmax(axis=1)))) for p in points])


def run_tpe(problem):
    import optuna

    def evaluate_trial(trial):
        indices = range(problem.block_size)
        reals = [trial.suggest_float(f"x{i}", -BOUND, BOUND) for i in indices]
        integers = [trial.suggest_int(f"z{i}", -INTEGER_BOUND, INTEGER_BOUND) for i in indices]
        categories = [trial.suggest_categorical(f"c{i}", range(CATEGORY_COUNT)) for i in indices]
        return problem(tuple(map(np.array, (reals, integers, categories))))

    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    sampler = optuna.samplers.TPESampler(seed=problem.seed, multivariate=True)
    optuna.create_study(sampler=sampler).optimize(evaluate_trial)
