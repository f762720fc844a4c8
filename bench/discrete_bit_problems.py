"""The published half of the bit-string problems, on which nothing is tuned.

Each generator takes a size and a NumPy random generator, and returns the loss function.
"""

from functools import partial

import ioh
import numpy as np


def create_pbo(name, size, rng):
    """Instances 2 to 50 of IOHprofiler's PBO suite flip a random set of the bits."""
    function = ioh.get_problem(name, int(rng.integers(2, 51)), size, ioh.ProblemClass.PBO)
    return lambda x: -function(x.tolist())


def create_hierarchical_iff(size, rng):
    """HIFF: each uniform block of a binary tree scores its length. The bits are shuffled."""
    order, mask = rng.permutation(size), rng.integers(2, size=size)

    def compute_loss(x):
        sums, length, score = (x ^ mask)[order], 1, 0
        while len(sums) > 1:
            sums, length = sums[::2] + sums[1::2], 2 * length
            score += length * np.count_nonzero(sums % length == 0)
        return -score

    return compute_loss


def create_number_partitioning(size, rng):
    """The logarithm of the difference between the two sums."""
    numbers = rng.integers(1, 2**20, size)
    return lambda x: np.log1p(abs(numbers @ (2 * x - 1)))


def create_graph_bisection(size, rng):
    """The cut of a random graph of mean degree 5, plus 0.05 times the squared imbalance."""
    a, b = np.nonzero(np.triu(rng.random((size, size)) < 5 / size, 1))
    return lambda x: np.count_nonzero(x[a] != x[b]) + 0.05 * (2 * x.sum() - size) ** 2


def create_facility_location(size, rng):
    """Uncapacitated, with random costs. A customer without a facility costs 3."""
    opening_costs, costs = rng.uniform(0.5, 1.5, size), rng.uniform(1, 2, (size, 100))
    return lambda x: opening_costs @ x + costs[x > 0].min(axis=0, initial=3).sum()


def create_xorsat(size, rng):
    """Counts the violated parity constraints, each of which has three variables."""
    variables = np.stack([rng.choice(size, 3, replace=False) for _ in range(3 * size // 2)], axis=1)
    parities = rng.integers(2, size=variables.shape[1])
    return lambda x: np.count_nonzero((x[variables].sum(axis=0) + parities) & 1)


def create_contamination_control(size, rng):
    """Prevention at each stage of a food supply chain, over 100 fixed scenarios."""
    initial = rng.beta(1, 30, 100)
    growth, restoration = rng.beta(1, 17 / 3, (size, 100)), rng.beta(1, 3 / 7, (size, 100))
    factors, terms = 1 - np.stack([growth, restoration]), np.stack([growth, 0 * growth])
    stages = np.arange(size)

    def compute_loss(x):
        products = factors[x, stages].clip(1e-9).cumprod(axis=0)
        fractions = products * (initial + (terms[x, stages] / products).cumsum(axis=0))
        return x.sum() + np.count_nonzero(fractions > 0.1) / 100

    return compute_loss


def create_binary_perceptron(size, rng):
    """Counts the errors of weights of ±1 on examples that a teacher has labelled."""
    examples = rng.normal(size=(3 * size, size))
    examples *= np.sign(examples @ rng.choice((-1, 1), size))[:, None]
    return lambda x: np.count_nonzero(examples @ (2.0 * x - 1) <= 0)


def create_peaks(size, rng):
    """P-PEAKS with 50 peaks of unequal heights."""
    peaks, heights = rng.integers(2, size=(50, size)), rng.uniform(0.8, 1, 50)
    return lambda x: -(heights * (peaks == x).sum(axis=1)).max()


PUBLISHED_BIT_PROBLEMS = {
    "PBO LeadingOnesRuggedness1": (partial(create_pbo, "LeadingOnesRuggedness1"), 32),
    "Hierarchical if-and-only-if": (create_hierarchical_iff, 32),
    "Number partitioning": (create_number_partitioning, 32),
    "Contamination control": (create_contamination_control, 32),
    "PBO OneMaxRuggedness2": (partial(create_pbo, "OneMaxRuggedness2"), 50),
    "PBO ConcatenatedTrap": (partial(create_pbo, "ConcatenatedTrap"), 50),
    "Facility location": (create_facility_location, 50),
    "Binary perceptron": (create_binary_perceptron, 50),
    "PBO OneMaxNeutrality": (partial(create_pbo, "OneMaxNeutrality"), 100),
    "Graph bisection": (create_graph_bisection, 100),
    "MAX-3-XORSAT": (create_xorsat, 100),
    "P-PEAKS": (create_peaks, 100),
}
