"""Optuna objectives with conditional parameters or constraints. All are minimised."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from functions import compute_rosenbrock
from small_budgets import (
    compute_griewank,
    compute_levy,
    compute_log_ellipsoid,
    compute_styblinski_tang,
    compute_zakharov,
)

BOUND, MAX_COUNT = 5, 512


class Problem(NamedTuple):
    """`minimum` is None if it is unknown."""

    name: str
    objective: Callable
    minimum: float | None


def compute_sphere(z):
    return z @ z


def compute_cone(z):
    return np.abs(z).sum()


class BranchObjective:
    """Each branch is a shifted copy of one function, with its own offset and scale.

    A branch has reals and log-scale integers, and all share one more real. Each is divided by its
    median, so a branch that is worse at its optimum is often better at a random point.
    """

    def __init__(self, function, shapes, is_constrained=False):
        rng = np.random.default_rng(list(f"{function.__name__}{shapes}".encode()))
        self._function, self._shapes, self._is_constrained = function, shapes, is_constrained
        self._offsets = 0.15 * rng.permutation(len(shapes))
        self._optima, self._scales, self._normals = [], [], []
        shared_optimum = rng.uniform(-4, 4)
        for real_count, integer_count in shapes:
            counts = np.round(MAX_COUNT ** rng.uniform(0.1, 0.9, integer_count))
            reals = rng.uniform(-4, 4, real_count)
            optimum = np.r_[shared_optimum, reals, self._to_coordinates(counts)]
            samples = rng.uniform(-BOUND, BOUND, (200, len(optimum)))
            median = np.median([function(x - optimum) for x in samples])
            self._optima.append(optimum)
            self._scales.append(rng.uniform(0.5, 2) / median)
            self._normals.append(rng.normal(size=len(optimum)))

    def __call__(self, trial):
        shared = trial.suggest_float("shared", -BOUND, BOUND)
        index = trial.suggest_categorical("branch", range(len(self._shapes)))
        reals, integers = map(range, self._shapes[index])
        x = [trial.suggest_float(f"x{index}_{i}", -BOUND, BOUND) for i in reals]
        counts = [trial.suggest_int(f"n{index}_{i}", 1, MAX_COUNT, log=True) for i in integers]
        z = np.r_[shared, x, self._to_coordinates(counts)] - self._optima[index]
        if self._is_constrained:  # the optimum lies on the boundary
            trial.set_constraint("latency", self._normals[index] @ z + z @ z / 20)
        return float(self._offsets[index] + self._scales[index] * self._function(z))

    @staticmethod
    def _to_coordinates(counts):
        return BOUND * (2 * np.log(counts) / np.log(MAX_COUNT) - 1)


def evaluate_tree(trial):
    """The tree of Jenatton, Archambeau, González and Seeger (ICML 2017), with shifted optima."""
    side = trial.suggest_categorical("side", [0, 1])
    leaf = 2 * side + trial.suggest_categorical(f"leaf{side}", [0, 1])
    x = trial.suggest_float(f"x{leaf}", -1, 1) - (0.3, -0.6, 0.7, -0.2)[leaf]
    return x**2 + 0.1 * (leaf + 1) + trial.suggest_float(f"r{side}", 0, 1)


def evaluate_layers(trial):
    """A stand-in for a network, whose depth decides which widths exist."""
    depth = trial.suggest_int("depth", 1, 4)
    widths = np.array([trial.suggest_int(f"width{i}", 4, 512, log=True) for i in range(depth)])
    rate = trial.suggest_float("rate", 1e-5, 1, log=True)
    width_error = np.mean(np.log(widths / np.array([200, 90, 12, 30])[:depth]) ** 2)
    rate_error = (np.log10(rate * depth) + 1.5) ** 2
    return float(0.1 * abs(depth - 3) + np.log1p(width_error + rate_error))


def evaluate_regressor(trial):
    """The cross-validated error of a scikit-learn model on the diabetes data."""
    from sklearn import linear_model, neighbors, svm, tree

    match trial.suggest_categorical("model", ["svr", "neighbors", "tree", "elastic_net"]):
        case "svr":
            kernel = trial.suggest_categorical("kernel", ["rbf", "linear"])
            model = svm.SVR(kernel=kernel, C=trial.suggest_float("C", 1e-3, 3, log=True))
            model.epsilon = trial.suggest_float("epsilon", 1e-2, 2, log=True)
            if kernel == "rbf":
                model.gamma = trial.suggest_float("gamma", 1e-4, 10, log=True)
        case "neighbors":
            model = neighbors.KNeighborsRegressor(trial.suggest_int("k", 1, 200, log=True))
        case "tree":
            leaf_size = trial.suggest_int("leaf_size", 1, 100, log=True)
            model = tree.DecisionTreeRegressor(min_samples_leaf=leaf_size, random_state=0)
        case _:
            alpha = trial.suggest_float("alpha", 1e-3, 10, log=True)
            model = linear_model.ElasticNet(alpha, l1_ratio=trial.suggest_float("ratio", 0.01, 1))
    x, y = load_diabetes()
    folds = (np.arange(len(y)) % 2 == fold for fold in range(2))
    errors = [model.fit(x[~fold], y[~fold]).predict(x[fold]) - y[fold] for fold in folds]
    return float(np.mean(np.square(errors)))


@functools.cache
def load_diabetes():
    from sklearn import datasets, preprocessing

    return tuple(map(preprocessing.scale, datasets.load_diabetes(return_X_y=True)))


def set_constraints(trial, *values):
    for index, value in enumerate(values):
        trial.set_constraint(f"g{index}", value)


def evaluate_gramacy(trial):
    """The toy problem of Gramacy et al. (Technometrics 2016), which has three local minima."""
    x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
    wave = 1.5 - x - 2 * y - np.sin(2 * np.pi * (x**2 - 2 * y)) / 2
    set_constraints(trial, wave, x**2 + y**2 - 1.5)
    return x + y


def evaluate_spring(trial):
    """The weight of a tension spring."""
    wire, coil = trial.suggest_float("wire", 0.05, 2), trial.suggest_float("coil", 0.25, 1.3)
    turns = trial.suggest_float("turns", 2, 15)
    shear = (4 * coil**2 - wire * coil) / (12566 * (coil * wire**3 - wire**4) or 1e-12)
    set_constraints(
        trial,
        1 - coil**3 * turns / (71785 * wire**4),
        shear + 1 / (5108 * wire**2) - 1,
        1 - 140.45 * wire / (coil**2 * turns),
        (wire + coil) / 1.5 - 1,
    )
    return (turns + 2) * coil * wire**2


def evaluate_vessel(trial):
    """The cost of a pressure vessel, whose two thicknesses are multiples of 1/16 inch."""
    shell, head = (trial.suggest_int(name, 1, 99) / 16 for name in ("shell", "head"))
    radius, length = (trial.suggest_float(name, 10, 200) for name in ("radius", "length"))
    volume = np.pi * radius**2 * (length + 4 / 3 * radius)
    set_constraints(trial, 0.0193 * radius - shell, 0.00954 * radius - head, 1 - volume / 1296000)
    material = 0.6224 * shell * radius * length + 1.7781 * head * radius**2
    return material + 3.1661 * shell**2 * length + 19.84 * shell**2 * radius


def list_branch_problems(functions, shapes, is_constrained=False):
    return [
        Problem(
            f"Branches, {function.__name__.removeprefix('compute_')}"
            + ", constrained" * is_constrained,
            BranchObjective(function, shapes, is_constrained),
            0,
        )
        for function in functions
    ]


_TUNING_FUNCTIONS = compute_cone, compute_levy, compute_griewank, compute_zakharov
_TUNING_SHAPES = (2, 0), (2, 1), (3, 0)
_FUNCTIONS = compute_sphere, compute_styblinski_tang, compute_log_ellipsoid, compute_rosenbrock
_SHAPES = (1, 0), (3, 0), (1, 1), (2, 2)

PROBLEM_SETS = {
    "conditional": [
        *list_branch_problems(_FUNCTIONS, _SHAPES),
        Problem("Jenatton's tree", evaluate_tree, 0.1),
        Problem("Layers", evaluate_layers, 0),
        Problem("Regressors", evaluate_regressor, None),
    ],
    "constrained": [
        Problem("Gramacy's problem", evaluate_gramacy, 0.599788),
        Problem("Spring", evaluate_spring, 0.0126652),
        Problem("Pressure vessel", evaluate_vessel, 6059.714),
        *list_branch_problems(_FUNCTIONS, _SHAPES, is_constrained=True),
    ],
    "conditional_tuning": list_branch_problems(_TUNING_FUNCTIONS, _TUNING_SHAPES),
    "constrained_tuning": list_branch_problems(_TUNING_FUNCTIONS, _TUNING_SHAPES, True),
}
