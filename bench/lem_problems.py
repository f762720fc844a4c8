"""Problem suites with known optima. Every real variable lies in `[-BOUND, BOUND]`.

Each class lists its `FUNCTIONS`, and takes one of them with a dimension, an instance number and a
budget in evaluations per dimension.
"""

import ioh
import numpy as np
from functions import compute_rosenbrock, sample_rotation
from targets import TargetRecorder

BOUND, INTEGER_BOUND, CATEGORY_COUNT = 5, 10, 5


class BBOBProblem(TargetRecorder):
    FUNCTIONS = range(1, 25)
    GROUPS = {
        "Separable": slice(0, 5),
        "Moderate": slice(5, 9),
        "Ill-conditioned": slice(9, 14),
        "Multimodal, structured": slice(14, 19),
        "Multimodal, unstructured": slice(19, 24),
    }

    def __init__(self, function, dimension, instance, budget):
        super().__init__(dimension, budget * dimension, 1000 * instance + function)
        self._problem = ioh.get_problem(function, instance, dimension)
        self._optimal_value = self._problem.optimum.y

    def __call__(self, x):
        value = self._problem(x)
        self.record_gap(value - self._optimal_value)
        return value


class MixedProblem(TargetRecorder):
    """Has `block_size` each of real, integer and categorical variables."""

    FUNCTIONS = ("sphere", "ellipsoid", "rotated ellipsoid", "coupled", "rosenbrock")

    def __init__(self, function, dimension, instance, budget):
        super().__init__(dimension, budget * dimension, instance)
        rng, self._function = np.random.default_rng(instance), function
        n = self.block_size = dimension // 3
        self._optimum = (
            rng.uniform(-4, 4, n),
            rng.integers(-8, 9, n),
            rng.integers(CATEGORY_COUNT, size=n),
        )
        self._rotation = sample_rotation(rng, 2 * n)
        self._category_shifts = rng.uniform(-2, 2, (n, CATEGORY_COUNT))

    def __call__(self, point):
        (reals, integers, categories), n = point, self.block_size
        is_mismatch = np.asarray(categories) != self._optimum[2]
        z = np.concatenate([reals - self._optimum[0], (integers - self._optimum[1]) / 2])
        if self._function == "coupled":  # Each mismatched category shifts one real's optimum.
            z[:n] += is_mismatch * self._category_shifts[np.arange(n), categories]
        if self._function == "rotated ellipsoid":
            z = self._rotation @ z
        if "ellipsoid" in self._function:  # A category counts only if all before it match.
            value = np.logspace(0, 4, 2 * n) @ z**2 + np.maximum.accumulate(is_mismatch).sum()
        elif self._function == "rosenbrock":
            value = compute_rosenbrock(z) + is_mismatch.sum()
        else:
            value = z @ z + is_mismatch.sum()
        self.record_gap(value)
        return value


class NoisyProblem(TargetRecorder):
    """BBOB with normal noise. Targets apply to the noise-free value of the solver's incumbent."""

    FUNCTIONS = tuple((f, noise) for f in (1, 6, 8, 10, 14, 17) for noise in ("added", "relative"))

    def __init__(self, function, dimension, instance, budget):
        super().__init__(dimension, budget * dimension, instance)
        self._problem, self._noise = ioh.get_problem(function[0], instance, dimension), function[1]
        self._rng = np.random.default_rng(instance)
        self._next_report_count, self._incumbent_gap = 10, np.inf

    def _compute_gap(self, x):
        return self._problem(x) - self._problem.optimum.y

    def report_incumbent(self, get_incumbent):
        """Calls `get_incumbent` if the evaluation count has grown by 10% since its last call."""
        if self.evaluation_count >= self._next_report_count:
            self._next_report_count = 1.1 * self.evaluation_count
            self._incumbent_gap = self._compute_gap(get_incumbent())

    def __call__(self, x):
        self.record_gap(self._incumbent_gap)
        gap, noise = self._compute_gap(x), self._rng.normal()
        return gap + noise if self._noise == "added" else gap * np.exp(noise / 2)
