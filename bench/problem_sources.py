"""Builds problems in their own coordinates from CUTEst, CEC, the G-suite and formulas.

A problem's name is a key of `SOURCES` and its arguments, such as "cutest TRIDIA 50".
"""

import importlib
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from cutest import CutestProblem

EMPTY = np.zeros(0)
PENALTY_WEIGHT = 100
# Replaces the box of `_close_box` where that would exclude the problem's known solution.
CUTEST_BOXES = {
    "BOXBOD": ((0, 0), (600, 5)),
    "GROWTH": ((0, -2, -2), (300, 3, 3)),
    "ROSENMMX": ((-4, -6, -3, -7, -60), (6, 4, 7, 3, 10)),
    "DEVGLA1NE": ((1, 1, 0.5, 0), (100, 2.5, 5, 5)),
    "CANTILVR": (0.1, 10),  # Its constraint has a pole at 0.
    "CSFI1": (0, 100),
    "PALMER2BNE": (-40, 60),
    "PALMER3BNE": (-40, 60),
    "PALMER4ANE": (-100, 200),
    "QINGNE": (-3, 7),
    "VARDIMNE": (-2, 3),
}


class Outputs(NamedTuple):
    value: float
    inequalities: np.ndarray = EMPTY  # satisfied where at most 0
    equalities: np.ndarray = EMPTY
    residuals: np.ndarray = EMPTY  # whose sum of squares is `value`


class Definition(NamedTuple):
    compute_outputs: Callable[[np.ndarray], Outputs]
    low: np.ndarray
    high: np.ndarray
    start: np.ndarray | None = None  # the problem's standard first point, if it has one


def hash_name(name):
    return zlib.crc32(name.encode())


def _square_residuals(residuals):
    return Outputs(residuals @ residuals, residuals=residuals)


def _close_box(name, start, low, high):
    """Puts each infinite bound 3 to 7 times its variable's magnitude from `start`, at random."""
    magnitudes = np.where((start != 0) & (abs(start) < 0.1), abs(start), np.maximum(abs(start), 1))
    radii = magnitudes * np.random.default_rng(hash_name(name)).uniform(3, 7, (2, len(start)))
    return np.where(low > -1e20, low, start - radii[0]), np.where(
        high < 1e20, high, start + radii[1]
    )


def _build_cutest(name, *sizes):
    problem = CutestProblem(name, *map(int, sizes))
    start = np.clip(problem.start, problem.low, problem.high)
    low, high = CUTEST_BOXES.get(name) or _close_box(name, start, problem.low, problem.high)
    low, high = np.maximum(low, problem.low), np.minimum(high, problem.high)
    return Definition(lambda x: Outputs(*problem(x)), low, high, start)


def _derive_from_cutest(transform):
    """Returns a source whose outputs are `transform(value, inequalities, equalities)`."""

    def build(*arguments):
        base = _build_cutest(*arguments)
        return base._replace(compute_outputs=lambda x: transform(*base.compute_outputs(x)[:3]))

    return build


def _add_exact_penalty(value, inequalities, equalities):
    violation = np.maximum(inequalities, 0).sum() + abs(equalities).sum()
    return Outputs(value + PENALTY_WEIGHT * violation)


def build_cec_function(year, function, dimension):
    module = importlib.import_module(f"opfunu.cec_based.cec{year}")
    return getattr(module, f"{function}{year}")(int(dimension))


def _build_cec(*arguments):
    problem = build_cec_function(*arguments)
    return Definition(lambda x: Outputs(problem.evaluate(x)), problem.lb, problem.ub)


def _build_g_suite(name):
    from pymoo.problems import get_problem

    problem = get_problem(name)

    def compute_outputs(x):
        out = {}
        problem._evaluate(x[None], out)  # `evaluate` takes several times as long.
        return Outputs(np.ravel(out["F"])[0], *(np.ravel(out.get(key, EMPTY)) for key in "GH"))

    return Definition(compute_outputs, *problem.bounds())


def _build_quadratic(*arguments):
    """Returns a convex quadratic of minimum 0, with as many inactive constraints as active ones."""
    from functions import sample_rotation

    dimension, active_count = map(int, arguments[:2])
    condition_number, curvature = map(float, arguments[2:])
    rng = np.random.default_rng(hash_name(" ".join(arguments)))
    optimum = rng.uniform(-3, 3, dimension)
    normals = rng.normal(size=(2 * active_count, dimension))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    # The normals lie in one half-space, so that the feasible region has an interior.
    normals *= np.sign(normals @ rng.normal(size=dimension))[:, None]
    slack = np.repeat([0, 2], active_count)
    gradient = -rng.uniform(1, 5, active_count) @ normals[:active_count]
    scales = np.geomspace(1, condition_number, dimension) ** 0.5
    transform = scales[:, None] * sample_rotation(rng, dimension)

    def compute_outputs(x):
        z = x - optimum
        value = np.sum((transform @ z) ** 2) + gradient @ z
        return Outputs(value, normals @ z + curvature * (z @ z) / dimension - slack)

    return Definition(compute_outputs, np.full(dimension, -5), np.full(dimension, 5))


def _compute_welded_beam(x):
    """The cost of a welded cantilever, in inches and pounds. The minimum is 1.724852."""
    weld, length, height, width = x
    load, span, young_modulus, shear_modulus = 6000, 14, 30e6, 12e6
    radius = np.hypot(length, weld + height) / 2
    polar_moment = 8**0.5 * weld * length * (length**2 / 12 + (weld + height) ** 2 / 4)
    direct = load / (2**0.5 * weld * length)
    torsional = load * (span + length / 2) * radius / polar_moment
    shear = np.sqrt(direct**2 + direct * torsional * length / radius + torsional**2)
    buckling_load = 4.013 * young_modulus * height * width**3 / (6 * span**2)
    buckling_load *= 1 - height / (4 * span) * (young_modulus / shear_modulus) ** 0.5
    bar_cost = 0.04811 * height * width * (span + length)
    inequalities = [
        shear / 13600 - 1,
        6 * load * span / (width * height**2) / 30000 - 1,
        4 * load * span**3 / (young_modulus * height**3 * width) / 0.25 - 1,
        1 - buckling_load / load,
        weld - width,
        0.125 - weld,
        0.10471 * weld**2 + bar_cost - 5,
    ]
    return Outputs(1.10471 * weld**2 * length + bar_cost, np.array(inequalities))


def _compute_pressure_vessel(x):
    """The cost of a vessel with continuous thicknesses, in inches. The minimum is 5885.333."""
    shell, head, radius, length = x
    cost = 0.6224 * shell * radius * length + 1.7781 * head * radius**2
    cost += shell**2 * (3.1661 * length + 19.84 * radius)
    volume = np.pi * radius**2 * (length + 4 * radius / 3)
    inequalities = [0.0193 * radius - shell, 0.00954 * radius - head, 1 - volume / 1296000]
    return Outputs(cost, np.array(inequalities))


DESIGNS = {
    "welded_beam": Definition(_compute_welded_beam, np.full(4, 0.1), np.array([2, 10, 10, 2])),
    "pressure_vessel": Definition(
        _compute_pressure_vessel, np.array([0.0625, 0.0625, 10, 10]), np.array([6.2, 6.2, 200, 200])
    ),
}
# For each curve: its formula, the true parameters, and their lower and upper bounds.
CURVES = {
    "two_peaks": (
        lambda t, a, b, c, d, e, f: (
            a * np.exp(-(((t - b) / c) ** 2)) + d / (1 + ((t - e) / f) ** 2)
        ),
        (3, 3.4, 1.1, 1.7, 6.2, 0.8),
        (0, 0, 0.2, 0, 4, 0.2),
        (10, 5, 4, 10, 10, 4),
    ),
    "damped_oscillation": (
        lambda t, a, b, c, d, e, f: a * np.exp(-b * t) * np.cos(c * t + d) + e + f * t,
        (2.5, 0.22, 1.3, 0.7, -1.2, 0.15),
        (0, 0, 0.3, -3.2, -5, -1),
        (10, 2, 3, 3.2, 5, 1),
    ),
}


def _build_curve_fit(name):
    """Returns the fit of a curve to 24 of its own values, with normal noise."""
    curve, parameters, *box = CURVES[name]
    times = np.linspace(0, 10, 24)
    data = np.random.default_rng(hash_name(name)).normal(curve(times, *parameters), 0.05)
    return Definition(lambda x: _square_residuals(curve(times, *x) - data), *np.array(box))


SOURCES = {
    "cutest": _build_cutest,
    "squares": _derive_from_cutest(lambda _value, _inequalities, r: _square_residuals(r)),
    "l1": _derive_from_cutest(lambda _value, _inequalities, r: Outputs(abs(r).sum())),
    "max": _derive_from_cutest(lambda _value, _inequalities, r: Outputs(abs(r).max())),
    "penalty": _derive_from_cutest(_add_exact_penalty),
    "jitter": _build_cutest,  # `problem_sets.SetProblem` adds the jitter, which needs the optimum.
    "cec": _build_cec,
    "gsuite": _build_g_suite,
    "quadratic": _build_quadratic,
    "design": DESIGNS.get,
    "fit": _build_curve_fit,
}


def build_definition(name):
    source, *arguments = name.split()
    return SOURCES[source](*arguments)
