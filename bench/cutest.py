"""CUTEst problems from S2MPJ, the pure-Python translation that `optiprofiler` ships."""

import importlib
import importlib.util
import sys
from pathlib import Path

import numpy as np


def _load_source(name, arguments):
    # Importing `optiprofiler` itself would load pandas, matplotlib and h5py.
    package = Path(importlib.util.find_spec("optiprofiler").origin).parent
    directory = package / "problem_libs/s2mpj/src"
    paths = str(directory), str(directory / "python_problems")
    sys.path.extend(path for path in paths if path not in sys.path)
    return getattr(importlib.import_module(name), name)(*arguments)


class CutestProblem:
    """Evaluates S2MPJ's element and group functions directly.

    S2MPJ's own `fx` and `cx` slice a sparse matrix for every group, which takes milliseconds. The
    constructor checks that both ways give the same values.
    """

    def __init__(self, name, *arguments):
        source = self._source = _load_source(name, arguments)
        source.getglobs()
        self.start = source.x0.ravel().astype(float)
        self.low, self.high = source.xlower.ravel(), source.xupper.ravel()
        self._objective_groups = np.array(getattr(source, "objgrps", []), int)
        self._constraint_groups = np.array(getattr(source, "congrps", []), int)
        indices = range(len(self._objective_groups) + len(self._constraint_groups))

        self._matrix = np.zeros((len(indices), source.n))
        if hasattr(source, "A"):
            self._matrix[: source.A.shape[0], : source.A.shape[1]] = source.A.toarray()
        self._hessian = source.H.toarray() if hasattr(source, "H") else np.zeros((source.n,) * 2)
        self._constants = np.hstack([self._get_entry("gconst", i, 0) for i in indices])
        self._scales = np.hstack([self._get_entry("gscale", i, 1) or 1 for i in indices])
        self._elements = [element for i in indices for element in self._list_elements(i)]
        self._group_functions = [
            (i, getattr(source, group_type))
            for i in indices
            if (group_type := self._get_entry("grftype", i, "TRIVIAL")) != "TRIVIAL"
        ]
        self._lower = np.ravel(getattr(source, "clower", []))
        self._upper = np.ravel(getattr(source, "cupper", []))
        self._is_equality = self._lower == self._upper
        self._has_lower = ~self._is_equality & (self._lower > -1e20)
        self._has_upper = ~self._is_equality & (self._upper < 1e20)
        self._check_values()

    def _get_entry(self, attribute, index, default):
        entries = getattr(self._source, attribute, [])
        return entries[index] if index < len(entries) and entries[index] is not None else default

    def _list_elements(self, group):
        source, indices = self._source, self._get_entry("grelt", group, [])
        weights = self._get_entry("grelw", group, np.ones(len(indices)))
        return [
            (group, weights[k], getattr(source, source.elftype[i]), np.array([*source.elvar[i]]), i)
            for k, i in enumerate(indices)
        ]

    def _evaluate_groups(self, x):
        source, column = self._source, x[:, None]
        groups = self._matrix @ x - self._constants
        for group, weight, function, variables, index in self._elements:
            groups[group] += weight * function(source, 1, column[variables], index)
        for group, function in self._group_functions:
            groups[group] = function(source, 1, groups[group], group)
        groups /= self._scales
        value = groups[self._objective_groups].sum() + x @ self._hessian @ x / 2
        return value, groups[self._constraint_groups]

    def _check_values(self):
        x = np.clip(self.start, self.low, self.high)
        x += np.random.default_rng(0).uniform(0, 1e-3, len(x))
        value, constraints = self._evaluate_groups(x)
        if len(self._objective_groups):
            np.testing.assert_allclose(value, self._source.fx(x), 1e-9)
        if len(constraints):
            np.testing.assert_allclose(constraints, self._source.cx(x).ravel(), 1e-9, 1e-12)

    def __call__(self, x):
        """Returns the value, the inequalities (satisfied where at most 0) and the equalities."""
        value, constraints = self._evaluate_groups(x)
        above, below = constraints - self._upper, self._lower - constraints
        inequalities = np.concatenate([above[self._has_upper], below[self._has_lower]])
        return value, inequalities, above[self._is_equality]
