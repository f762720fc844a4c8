"""Selects the points to evaluate next, by their expected improvement under Gaussian processes.

A point's improvement is the least by which it beats a point of the front, summed over the
objectives. For one objective that is the usual improvement. It is multiplied by the probability of
feasibility. Both treat a prediction as logistic, whose tails tolerate a misspecified model.

References:
    D. R. Jones, M. Schonlau and W. J. Welch (1998). Efficient global optimization of expensive
    black-box functions. Journal of Global Optimization 13, 455-492.

    J. Svenson and T. Santner (2016). Multiobjective optimization of expensive-to-evaluate
    deterministic computer simulator models. Computational Statistics & Data Analysis 94, 250-264.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lemjax.learners.gaussian_process import GaussianProcess, GeneMetric, Pairs
from lemjax.spaces.layout import Genes
from lemjax.utils.tree import count_rows, pytree, tree_take, tree_where

_LOGISTIC_SCALE = 0.55  # of the logistic distribution with a standard deviation of 1
_MAX_PROJECTION = 0.3  # the longest step towards feasibility, in units of the variables' ranges
_EXCLUDED_SCORE = -1e9


@pytree
class _Assessment:
    """What the models predict for rows of candidates.

    Attributes:
        genes: The candidates.
        mean: The mean of each warped objective.
        spread: The scale of its logistic distribution.
        log_improvement: The logarithm of the expected improvement.
        log_feasibility: That of the probability that an evaluation succeeds and is feasible.
        nearest_distance: The squared distance to the nearest example.
    """

    genes: Genes
    mean: Float[Array, "rows objectives"]
    spread: Float[Array, "rows objectives"]
    log_improvement: Float[Array, " rows"]
    log_feasibility: Float[Array, " rows"]
    nearest_distance: Float[Array, " rows"]

    @property
    def score(self) -> Float[Array, " rows"]:
        return self.log_improvement + self.log_feasibility


class Acquisition:
    """The expected improvement of feasible points, and its maximisation.

    Attributes:
        metric: The distance components of the space.
        processes: The first models the objectives and any constraints, and the others only
            constraints, each on its own examples.
        is_evaluated: The examples of the first process that are not padding.
        is_successful: The others among those are avoided. They have failed, or violate a
            constraint that is not modelled.
        front: The losses of the best feasible points. Rows of infinity are ignored. If all are,
            the search is for feasibility alone.
        units: The difference in each objective that counts as an improvement of 1.
        exploration: A factor on the standard deviations of the objectives.
    """

    def __init__(
        self,
        metric: GeneMetric,
        processes: tuple[GaussianProcess, ...],
        is_evaluated: Bool[Array, " examples"],
        is_successful: Bool[Array, " examples"],
        front: Float[Array, "points objectives"],
        units: Float[Array, " objectives"],
        exploration: float,
    ) -> None:
        self.metric, self.processes = metric, processes
        self.is_evaluated, self.is_successful = is_evaluated, is_successful
        self.front, self.units, self.exploration = front, units, exploration
        self._is_in_front = front[:, 0] < jnp.inf
        self._warped_front = processes[0].warp_values(
            jnp.where(self._is_in_front[:, None], front, 0)
        )

    def select_points(
        self,
        candidates: Genes,
        step_sizes: Float[Array, " rows"],
        max_step: Float[ArrayLike, ""],
        step_count: int,
        count: Int[Array, ""],
        pending: tuple[Genes, Bool[Any, " pending"]] | None = None,
    ) -> Genes:
        """Improves each candidate by gradient ascent, and selects a batch of them.

        Args:
            candidates: The starting points. Their unordered genes do not change.
            step_sizes: The first step of each, as a fraction of each variable's range.
            max_step: The limit on any step, in the same unit.
            step_count: The number of steps. With 0, the candidates are only screened.
            count: The size of the batch.
            pending: Points and their mask, which count as already selected.

        Returns:
            The improved candidates, of which the first `count` are the batch. Duplicates of
            examples and of each other are selected last.
        """
        assessment = self._ascend_gradient(candidates, step_sizes, max_step, step_count)
        genes, rows = assessment.genes, np.arange(count_rows(candidates), dtype=np.int32)
        pair_improvements, pair_penalties = self._compare_with_selected(assessment, assessment)
        improvement, penalty = assessment.log_improvement, jnp.zeros(len(rows))
        if pending is not None:
            pending_genes, is_pending = pending
            selected = self._assess_points(self.metric.embed(pending_genes), pending_genes)[1][0]
            improvements, penalties = self._compare_with_selected(assessment, selected)
            least = improvements.min(axis=1, where=is_pending, initial=jnp.inf)
            improvement = jnp.minimum(improvement, jnp.log(least))
            penalty = penalties.min(axis=0, where=is_pending[:, None], initial=0)

        def select_next(position: Array, carry: tuple) -> tuple:
            order, improvement, penalty = carry
            scores = improvement + assessment.log_feasibility + penalty
            index = jnp.argmax(scores).astype(jnp.int32)
            improvement = jnp.minimum(improvement, jnp.log(pair_improvements[:, index]))
            penalty = jnp.where(
                rows == index, -jnp.inf, jnp.minimum(penalty, pair_penalties[index])
            )
            return jnp.where(rows == position, index, order), improvement, penalty

        carry = rows, improvement, penalty
        order, *_ = jax.lax.fori_loop(0, jnp.minimum(count, len(rows)), select_next, carry)
        return tree_take(genes, order)

    def _compare_with_selected(
        self, assessment: _Assessment, selected: _Assessment
    ) -> tuple[Float[Array, "rows selected"], Float[Array, "selected rows"]]:
        """Returns each row's expected improvement on each selected point, and its log penalty.

        A selected point joins the front at its predicted value, and reduces the uncertainty of the
        points that are nearer to it than to any example.
        """
        metric, both_genes = self.metric, (selected.genes, assessment.genes)
        first, second = (metric.embed(genes) - self.processes[0].centre for genes in both_genes)
        pairs = Pairs(first, second, metric.compute_unordered_distances(*both_genes))
        ratios = pairs.compute_total_distances() / (assessment.nearest_distance + 1e-30)
        penalties = jnp.maximum(jnp.log(jnp.minimum(ratios, 1)), _EXCLUDED_SCORE)
        return self._compute_improvements(assessment, selected.mean), penalties

    def _ascend_gradient(
        self,
        candidates: Genes,
        step_sizes: Float[Array, " rows"],
        max_step: Float[ArrayLike, ""],
        step_count: int,
    ) -> _Assessment:
        """Returns the best point on each candidate's path."""
        metric, embedding = self.metric, self.metric.embedding
        start = metric.embed(candidates)
        if embedding is None or not step_count:
            return self._assess_points(start, candidates)[1][0]
        low, high = (
            jnp.where(embedding.is_free, bound / embedding.width, 0)
            for bound in (embedding.low, embedding.high)
        )

        def take_step(_: Array, carry: tuple) -> tuple:
            best, position, size, momentum, mean_square, last_score = carry
            # `position` accumulates steps that are too short to change an integer.
            genes = embedding.write_genes(position * embedding.width, candidates)
            gradient, (current, violation) = jax.grad(self._assess_points, has_aux=True)(
                metric.embed(genes), genes
            )
            is_blocked = jnp.where(gradient > 0, position >= high, position <= low)
            is_blocked |= jnp.logical_not(embedding.mark_active(genes))
            gradient = jnp.where(is_blocked | ~jnp.isfinite(gradient), 0, gradient)
            norm = jnp.sqrt(jnp.sum(gradient**2, axis=1, keepdims=True)) + 1e-15
            direction, is_feasible = gradient / norm, violation == 0

            # A feasible point takes a step of Adam. Any other takes Polyak's step to the boundary.
            momentum, mean_square = tree_where(
                is_feasible,
                (0.5 * momentum + 0.5 * direction, 0.7 * mean_square + 0.3 * direction**2),
                (momentum, mean_square),
            )
            size = jnp.minimum(size * jnp.where(current.score > last_score, 1.4, 0.5), max_step)
            ascent = size[:, None] * momentum / jnp.sqrt(mean_square + 0.01 / embedding.size)
            projection = jnp.minimum(violation[:, None] / norm, _MAX_PROJECTION) * direction
            position = jnp.clip(position + tree_where(is_feasible, ascent, projection), low, high)
            best = tree_where(current.score > best.score, current, best)
            return best, position, size, momentum, mean_square, current.score

        worst = jnp.full(len(start), 2 * _EXCLUDED_SCORE, float)
        ones = jnp.ones((len(start), self.front.shape[1]))
        best = _Assessment(candidates, ones, ones, worst, worst, ones[:, 0])
        carry = best, start, step_sizes, jnp.zeros_like(start), jnp.zeros_like(start), worst
        return jax.lax.fori_loop(0, step_count + 1, take_step, carry)[0]

    def _assess_points(
        self, coordinates: Float[Array, "rows dim"], genes: Genes
    ) -> tuple[Float[Array, ""], tuple[_Assessment, Float[Array, " rows"]]]:
        """Returns the sum to maximise, the assessment, and each point's predicted violation."""
        pairs = [
            process.pair_with_examples(self.metric, genes, coordinates)
            for process in self.processes
        ]
        predictions = map(GaussianProcess.predict, self.processes, pairs)
        mean, deviation = (jnp.concatenate(parts, 1) for parts in zip(*predictions, strict=True))
        count = self.front.shape[1]
        constraints, constraint_spread = mean[:, count:], _LOGISTIC_SCALE * deviation[:, count:]
        log_feasibility = -jax.nn.softplus(constraints / constraint_spread).sum(axis=1)
        is_violated = (constraints > constraint_spread / 2).any(axis=1)
        violation = jnp.sqrt(jnp.sum(jnp.maximum(constraints, 0) ** 2, axis=1) + 1e-30)

        # The probability of success is an inverse-distance weighted mean over the examples.
        total = jax.lax.stop_gradient(pairs[0]).compute_total_distances()
        total = jnp.where(self.is_evaluated, total, 1e30)
        nearest_distance = total.min(axis=1)
        weights = ((nearest_distance[:, None] + 1e-30) / (total + 1e-30)) ** 3
        success = jnp.sum(weights * self.is_successful, 1) / weights.sum(axis=1)
        log_feasibility += 4 * jnp.log(success + 1e-9)
        log_feasibility = jnp.where(nearest_distance > 0, log_feasibility, _EXCLUDED_SCORE)

        spread = self.exploration * _LOGISTIC_SCALE * deviation[:, :count]
        assessment = _Assessment(
            genes, mean[:, :count], spread, violation, log_feasibility, nearest_distance
        )
        improvements = self._compute_improvements(assessment, self._warped_front)
        least = improvements.min(axis=1, where=self._is_in_front, initial=1e30)
        assessment = replace(assessment, log_improvement=jnp.log(least))
        merit = jnp.where(is_violated, -violation, assessment.score)
        return merit.sum(), (assessment, jnp.where(is_violated, violation, 0))

    def _compute_improvements(
        self, assessment: _Assessment, references: Float[Array, "points objectives"]
    ) -> Float[Array, "rows points"]:
        """Returns each row's expected improvement on each of the warped `references`."""
        process = self.processes[0]
        slopes = process.compute_slopes(references) * process.scale[: len(self.units)] / self.units
        spread = assessment.spread.T[:, :, None]
        z = (references.T[:, None] - assessment.mean.T[:, :, None]) / spread
        z /= 1 - jnp.minimum(z, 0) / 40  # so that its exponential cannot underflow
        return jnp.sum(slopes.T[:, None] * spread * jax.nn.softplus(z), axis=0) + 1e-30
