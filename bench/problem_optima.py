"""Writes problem_optima.json: the lowest value within the box of each problem of `problem_sets`.

Arguments name the problems to recompute, by default those that the file lacks. CEC problems, the
quadratics and STREGNE have known optima. For the others this takes the best of several local
searches with exactly satisfied constraints, on the smooth form of a non-smooth problem.
"""

import json
import sys
import warnings
from functools import lru_cache

import numpy as np
from common import print_heading, print_row
from lem_problems import BOUND
from problem_sets import HALVES, OPTIMA_PATH, PAIRS, ScaledProblem, list_problems
from problem_sources import build_cec_function
from scipy.optimize import least_squares
from set_solvers import minimize_slsqp

MAX_VIOLATION = 1e-9
REFINEMENT_COUNT = 10  # of further searches from the best point, while they improve it
MATCH_COUNT = 3  # of searches that end at the best value, after which no more start
SMOOTH_SOURCES = {"l1": "squares", "max": "squares", "penalty": "cutest"}


def search_locally(problem, start):
    """Returns a local minimum's value, or infinity if it is infeasible, and its point."""
    compute_cached = lru_cache(lambda key: problem.compute_outputs(np.frombuffer(key)))

    def evaluate(x):
        return compute_cached(x.tobytes())

    if len(evaluate(start).residuals):
        options = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15) | {"max_nfev": 300}
        x = least_squares(
            lambda x: evaluate(x).residuals, start, bounds=(-BOUND, BOUND), **options
        ).x
    else:
        x = start
        for _ in range(2):  # The second search rescales the value.
            x = minimize_slsqp(evaluate, x, 1, maxiter=100).x
    value, inequalities, equalities, _ = evaluate(x)
    violation = np.concatenate([inequalities, abs(equalities)]).max(initial=0)
    return (value if violation <= MAX_VIOLATION else np.inf), x


def find_optimum(name):
    """Returns the optimal value, and its point in the scaled box if that is known."""
    source, *arguments = name.split()
    if source == "quadratic" or name == "cutest STREGNE":  # SLSQP stops far above the latter's 0.
        return 0.0, None
    if source == "cec":
        function = build_cec_function(*arguments)
        return function.evaluate(function.x_global), BOUND * function.x_global / function.ub
    problem = ScaledProblem(" ".join([SMOOTH_SOURCES.get(source, source), *arguments]))
    start_count = max(60 // problem.dimension, 1)
    starts = problem.start, *(problem.sample_point(10**6 + i) for i in range(start_count))
    minima = []
    for start in starts:
        minima.append(search_locally(problem, start))
        value, x = min(minima, key=lambda minimum: minimum[0])
        if (
            sum(abs(other - value) < 1e-7 * max(abs(value), 1) for other, _ in minima)
            >= MATCH_COUNT
        ):
            break
    for _ in range(REFINEMENT_COUNT):
        if (refined := search_locally(problem, x))[0] >= value:
            break
        value, x = refined
    if source in ("l1", "max"):
        if value > 1e-20:
            raise ValueError(f"{name} needs zero residuals, but their sum of squares is {value}.")
        return 0.0, x
    return value, x


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    stored = json.loads(OPTIMA_PATH.read_text()) if OPTIMA_PATH.exists() else {}
    names = [name for key in PAIRS for half in HALVES for name in list_problems(key, half)]
    print_heading("Optima", "Problem", "Value", "Largest coordinate", "Active bounds")
    for name in sys.argv[1:] or [name for name in names if name not in stored]:
        stored[name], x = find_optimum(name)
        cells = ("", "") if x is None else (f"{abs(x).max():.2f}", np.sum(abs(x) > BOUND - 1e-6))
        print_row(name, f"{stored[name]:.10g}", *cells)
        values = {name: stored[name] for name in names if name in stored}
        OPTIMA_PATH.write_text(json.dumps(values, indent=2) + "\n")
