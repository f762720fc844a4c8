"""Runs lemjax and its peers on a `problem_sets.SetProblem`.

Each function runs until its solver stops or the problem raises `RunFinished`. The first call starts
at the problem's first point, and each restart at a random one. The settings of SLSQP and
`least_squares` are the best of several on the tuning half.
"""

from functools import partial

import numpy as np
from lem_problems import BOUND
from lem_solvers import run_pycma
from scipy.optimize import NonlinearConstraint, approx_fprime, least_squares, minimize
from targets import RunFinished

INITIAL_RADIUS, FINAL_RADIUS = 1.0, 1e-10
DIFFERENCE_STEP, JITTER_DIFFERENCE_STEP = 1.5e-8, 1e-3
MAX_COUNT = 10**6  # of iterations or evaluations, so that only the problem's budget applies


def _get_start(problem):
    return problem.sample_point(problem.seed) if problem.evaluation_count else problem.start.copy()


def _get_bounds(problem):
    return np.full(problem.dimension, -float(BOUND)), np.full(problem.dimension, float(BOUND))


def _compute_residuals(x, problem):
    return problem.evaluate(x).residuals.copy()


def run_lemjax(problem, algorithm=None):
    import lemjax as lj

    def compute_outcome(x):
        value, inequalities, equalities, _ = problem.evaluate(x)
        vectors = {"constraints": inequalities, "equalities": equalities}
        return lj.Outcome(value, **{name: v for name, v in vectors.items() if len(v)})

    space = lj.Real(-BOUND, BOUND, problem.dimension)
    options = {"algorithm": algorithm, "budget": 10**9, "seed": problem.seed, "progress": False}
    options["initial"] = _get_start(problem)
    if problem.residual_count:
        lj.least_squares(lj.external(lambda x: _compute_residuals(x, problem)), space, **options)
    else:
        objective = compute_outcome if problem.is_constrained else problem
        lj.minimize(lj.external(objective), space, **options)


def minimize_slsqp(evaluate, start, gradient_norm, **options):
    """Runs SLSQP within the box on `evaluate`, which returns `Outputs`.

    SLSQP's first Hessian is the identity, so the value is scaled to give its first gradient the
    norm `gradient_norm`. That gradient uses the points of SLSQP's own first finite differences.
    """
    options = {"ftol": 1e-15, "maxiter": MAX_COUNT, "eps": DIFFERENCE_STEP} | options
    step = options["eps"]
    outputs, steps = evaluate(start), np.where(start + step > BOUND, -step, step)
    scale = np.linalg.norm(approx_fprime(start, lambda x: evaluate(x).value, steps)) or 1
    constraints = []
    if len(outputs.inequalities):
        constraints.append({"type": "ineq", "fun": lambda x: -evaluate(x).inequalities})
    if len(outputs.equalities):
        constraints.append({"type": "eq", "fun": lambda x: evaluate(x).equalities})
    return minimize(
        lambda x: evaluate(x).value * gradient_norm / scale,
        start,
        method="SLSQP",
        bounds=[(-BOUND, BOUND)] * len(start),
        constraints=constraints,
        options=options,
    )


def run_slsqp(problem):
    if problem.is_constrained:
        minimize_slsqp(problem.evaluate, _get_start(problem), 1, ftol=1e-10)
    else:
        step = JITTER_DIFFERENCE_STEP if problem.has_jitter else DIFFERENCE_STEP
        minimize_slsqp(problem.evaluate, _get_start(problem), 10, eps=step)


def run_bobyqa(problem):
    import nlopt

    solver, (low, high) = nlopt.opt(nlopt.LN_BOBYQA, problem.dimension), _get_bounds(problem)
    solver.set_lower_bounds(low)
    solver.set_upper_bounds(high)
    solver.set_initial_step(INITIAL_RADIUS)
    solver.set_xtol_abs(FINAL_RADIUS)
    is_finished = False

    def compute_value(x, _gradient):  # NLopt does not propagate an exception's type.
        nonlocal is_finished
        try:
            return 0.0 if is_finished else problem(x)
        except RunFinished:
            is_finished = True
            solver.force_stop()
            return 0.0

    solver.set_min_objective(compute_value)
    solver.set_exceptions_enabled(False)  # Otherwise round-off raises instead of ending the run.
    solver.optimize(_get_start(problem))
    if is_finished:
        raise RunFinished


def _estimate_constraint_scales(problem, start):
    """Returns the norms of the inequalities' and equalities' differences at COBYQA's first points.

    COBYQA moves a coordinate that is within its radius of a bound. It then steps along each axis.
    """
    distances = BOUND - abs(start)
    moved = np.sign(start) * np.where(
        distances <= INITIAL_RADIUS / 2, BOUND, BOUND - INITIAL_RADIUS
    )
    base = np.where(distances <= INITIAL_RADIUS, moved, start)
    steps = np.diag(np.where(base == BOUND, -INITIAL_RADIUS, INITIAL_RADIUS))
    rows = np.array([np.concatenate(problem.evaluate(x)[1:3]) for x in (base, *(base + steps))])
    norms = np.linalg.norm(rows[1:] - rows[0], axis=0)
    return np.where(norms > 0, norms, 1)


def run_cobyqa(problem, scales_constraints=False):
    """COBYQA's merit function has one weight, so scaling helps some problems and harms others."""
    start, constraints = _get_start(problem), []
    if problem.is_constrained:
        scales = _estimate_constraint_scales(problem, start) if scales_constraints else 1
        lower = np.repeat([-np.inf, 0], [problem.inequality_count, problem.equality_count])
        constraints = NonlinearConstraint(
            lambda x: np.concatenate(problem.evaluate(x)[1:3]) / scales, lower, 0
        )
    options = {"initial_tr_radius": INITIAL_RADIUS, "final_tr_radius": FINAL_RADIUS}
    options |= {"maxfev": MAX_COUNT, "maxiter": MAX_COUNT}
    bounds = [(-BOUND, BOUND)] * problem.dimension
    minimize(
        problem, start, method="COBYQA", bounds=bounds, constraints=constraints, options=options
    )


def run_lq_cma_es(problem):
    run_pycma("fmin_lq_surr2", problem, lambda: _get_start(problem), restarts=9)


def run_dfols(problem):
    import dfols

    np.random.seed(problem.seed)  # noqa: NPY002, since DFO-LS uses the global generator
    dfols.solve(
        _compute_residuals,
        _get_start(problem),
        argsf=(problem,),
        bounds=_get_bounds(problem),
        rhobeg=INITIAL_RADIUS,
        rhoend=FINAL_RADIUS,
        maxfun=MAX_COUNT,
        user_params={"model.abs_tol": 0.0, "model.rel_tol": 0.0},
        do_logging=False,
    )


def run_least_squares(problem):
    least_squares(
        _compute_residuals,
        _get_start(problem),
        bounds=_get_bounds(problem),
        max_nfev=MAX_COUNT,
        args=(problem,),
        x_scale="jac",
        ftol=1e-10,
        xtol=1e-14,
        gtol=1e-14,
    )


PEERS = {
    "SLSQP": run_slsqp,
    "BOBYQA": run_bobyqa,
    "COBYQA": run_cobyqa,
    "COBYQA, scaled constraints": partial(run_cobyqa, scales_constraints=True),
    "lq-CMA-ES": run_lq_cma_es,
    "DFO-LS": run_dfols,
    "least_squares": run_least_squares,
}
