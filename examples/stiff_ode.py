"""Calibrates Robertson's stiff chemical kinetics on a process pool. It needs `pip install pebble`.

The unknowns are three rate constants and one reaction order. At orders below 1, some solves fail to
converge, and others stall with tiny steps. Both count as failed evaluations, and Pebble kills the
process of a solve that exceeds the timeout.
"""

import collections
import sys
from multiprocessing import get_context

import numpy as np
import pebble
from scipy.integrate import solve_ivp

TIMES = np.geomspace(1e-3, 1e4, 15)
TRUE_PARAMETERS = {"k1": 0.04, "k2": 3e7, "k3": 1e4, "order": 2.0}
# The first guess stalls and the second fails, so that every run shows both.
GUESSES = [
    {"k1": 0.005, "k2": 3e5, "k3": 6e6, "order": 0.75},
    {"k1": 4.4, "k2": 340, "k3": 8e5, "order": 0.25},
    {"k1": 0.1, "k2": 1e5, "k3": 1e3, "order": 1.5},
]
TIMEOUT_SECONDS = 2


def solve_kinetics(k1, k2, k3, order):
    """Returns the logarithms of the three concentrations at `TIMES`."""

    def compute_derivatives(_, concentrations):
        a, b, c = concentrations
        production, consumption = k1 * a - k3 * b * c, k2 * max(b, 0) ** order
        return -production, production - consumption, consumption

    options = {"t_eval": TIMES, "method": "LSODA", "rtol": 1e-8, "atol": 1e-14}
    solution = solve_ivp(compute_derivatives, (0, TIMES[-1]), [1, 0, 0], **options)
    if not solution.success:
        raise ArithmeticError(solution.message)
    return np.log(np.maximum(solution.y, 1e-14))


def compute_residuals(parameters, measurements):
    return solve_kinetics(**parameters) - measurements


def main(csv_path="evaluations.csv"):
    import lemjax as lj  # imported here, so that a replacement worker starts quickly

    measurements = solve_kinetics(**TRUE_PARAMETERS)
    measurements += np.random.default_rng(0).normal(0, 0.01, measurements.shape)
    space = {
        "k1": lj.Real(1e-4, 10, log=True),
        "k2": lj.Real(1e2, 1e10, log=True),
        "k3": lj.Real(1, 1e7, log=True),
        "order": lj.Real(0.2, 3),
    }
    with pebble.ProcessPool(4, context=get_context("spawn")) as pool:
        objective = lj.external(compute_residuals, pool, timeout=TIMEOUT_SECONDS, on_error="fail")
        result = lj.least_squares(
            objective, space, args=(measurements,), initial=GUESSES, budget=200
        )
    print(result)
    for error, count in collections.Counter(filter(None, result.evaluated.errors)).most_common(3):
        print(f"{count:3} × {error}")
    result.evaluated.to_csv(csv_path)
    return result


if __name__ == "__main__":
    main(*sys.argv[1:])
