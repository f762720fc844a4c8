"""Iterated local search and simulated annealing, with the moves that each problem names.

Both compare points by their violation and then by their loss. Neither a repeated point nor one that
violates the constraints counts as an evaluation.
"""

import functools
import itertools
import math

import numpy as np
from targets import RunFinished

_MAX_FREE_CALLS = 20_000  # consecutive calls without an evaluation


class Recorder:
    """A memoized problem, which raises `RunFinished` after `budget` evaluations."""

    def __init__(self, problem, budget):
        self.problem, self.budget, self.losses = problem, budget, []
        self.scores, self._free_call_count = {}, 0

    def compute_score(self, x):
        """Returns the violation and the loss."""
        if len(self.losses) >= self.budget or self._free_call_count > _MAX_FREE_CALLS:
            raise RunFinished
        self._free_call_count += 1
        if (key := x.tobytes()) not in self.scores:
            loss, data, _, constraints, _ = self.problem
            violation = np.maximum(constraints(x, *data), 0).sum() if constraints else 0
            if not violation:
                self.losses.append(float(loss(x, *data)))
                self._free_call_count = 0
            self.scores[key] = (violation, math.inf) if violation else (0, self.losses[-1])
        return self.scores[key]


@functools.cache
def list_moves(move_type, size):
    """Returns a tuple `(start, end, shift)` for each move."""
    if move_type == "flip":
        return [(i, i, 0) for i in range(size)]
    pairs = itertools.combinations(range(size), 2)
    if move_type not in ("insertion", "or_opt"):
        return [(i, j, 0) for i, j in pairs]
    lengths = (1,) if move_type == "insertion" else (1, 2, 3)
    return sorted(
        {
            (i, j, shift)
            for i, j in pairs
            for n in lengths
            if n <= j - i
            for shift in (n, j - i + 1 - n)
        }
    )


def apply_move(x, move_type, move):
    (i, j, shift), y = move, x.copy()
    if move_type == "flip":
        y[i] ^= 1
    elif move_type == "reversal":
        y[i : j + 1] = x[i : j + 1][::-1]
    elif shift:
        y[i : j + 1 - shift], y[j + 1 - shift : j + 1] = x[i + shift : j + 1], x[i : i + shift]
    else:
        y[i], y[j] = x[j], x[i]
    return y


def apply_random_move(x, move_types, rng):
    while True:
        move_type = rng.choice(move_types)
        i, j, _ = move = rng.choice(list_moves(move_type, len(x)))
        if i == j or x[i] != x[j]:
            return apply_move(x, move_type, move)


def find_local_optimum(recorder, x, rng):
    """Variable neighbourhood descent: cyclic first improvement, in which ties are accepted."""
    move_types, score, type_index = recorder.problem.move_types, recorder.compute_score(x), 0
    while type_index < len(move_types):
        move_type, initial_score, failure_count = move_types[type_index], score, 0
        moves = list_moves(move_type, len(x))
        for move in itertools.cycle(rng.sample(moves, len(moves))):
            failure_count += 1
            if move[0] == move[1] or x[move[0]] != x[move[1]]:
                y = apply_move(x, move_type, move)
                if (new_score := recorder.compute_score(y)) <= score:
                    failure_count *= new_score == score
                    x, score = y, new_score
            if failure_count >= len(moves):
                break
        type_index = 0 if type_index and score < initial_score else type_index + 1
    return x, score


def run_iterated_local_search(recorder, x, rng, perturbation_length):
    """Restarts from the best point. A tour is perturbed by moving segments, not by reversals."""
    move_types = ["or_opt" if name == "reversal" else name for name in recorder.problem.move_types]
    best, best_score = find_local_optimum(recorder, x, rng)
    while True:
        x = best
        for _ in range(perturbation_length):
            x = apply_random_move(x, move_types, rng)
        x, score = find_local_optimum(recorder, x, rng)
        if score <= best_score:
            best, best_score = x, score


def run_simulated_annealing(recorder, x, rng, temperature, steps_per_gene):
    """Cools geometrically to a tenth, then reheats and cools for twice as long.

    `temperature` is relative to the mean of the first 50 changes in loss. It doubles whenever the
    chain freezes, and so proposes only points that it has seen.
    """
    score, step_count = recorder.compute_score(x), steps_per_gene * len(x)
    mean_change, change_count = 0.0, 0
    while True:
        repeat_count = 0
        for step in range(step_count):
            y, seen_count = (
                apply_random_move(x, recorder.problem.move_types, rng),
                len(recorder.scores),
            )
            new_score = recorder.compute_score(y)
            change = new_score[1] - score[1] if new_score[0] == score[0] == 0 else math.inf
            if change_count < 50 and 0 < abs(change) < math.inf:
                change_count += 1
                mean_change += (abs(change) - mean_change) / change_count
            threshold = temperature * mean_change * 0.1 ** (step / step_count) * rng.expovariate()
            if new_score <= score or change < threshold:
                x, score = y, new_score
            repeat_count = (repeat_count + 1) * (len(recorder.scores) == seen_count)
            if repeat_count > 2 * len(x):
                temperature *= 2
                break
        else:
            step_count *= 2
