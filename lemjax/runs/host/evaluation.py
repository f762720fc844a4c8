"""Calls an external objective on one batch: serially, vectorized or through an executor."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lemjax.runs.host.failures import Failure, annotate_error
from lemjax.runs.host.parser import ScoreParser
from lemjax.runs.host.setup import HostSetup
from lemjax.runs.host.workers import Task, WorkerPool
from lemjax.runs.objective import Outcome
from lemjax.spaces.layout import Genes
from lemjax.trials.score import Score
from lemjax.utils.tree import count_rows, tree_index
from lemjax.utils.validation import InputError


class BatchEvaluation:
    """The evaluation of one batch of points. A task's tag is its row indices.

    Attributes:
        scores: The results so far, by row index. They remain available if `run_tasks` raises.
    """

    def __init__(self, pool: WorkerPool, setup: HostSetup, genes: Genes) -> None:
        self._pool, self._parser, self._layout = pool, setup.parser, setup.spec.space.layout
        self._genes, self._is_batched = genes, pool.objective.batched
        self.scores: dict[int, Score] = {}
        point_count = count_rows(genes)
        self._row_groups: list[Sequence[int]] = [(index,) for index in range(point_count)]
        if self._is_batched:
            parts = np.array_split(np.arange(point_count), min(point_count, pool.worker_count))
            self._row_groups = [part.tolist() for part in parts]

    def run_tasks(self, deadline: float = math.inf) -> Iterator[None]:
        """Evaluates the points until `deadline`, and yields whenever `scores` may have grown."""
        pool = self._pool
        if pool.objective.executor is None:
            yield from self._run_serially(deadline)
            return
        queued, unfinished_count = self._row_groups[::-1], len(self._row_groups)
        while unfinished_count:
            if time.monotonic() >= deadline:
                unfinished_count -= len(queued) + len(pool.abandon_tasks(lambda _: True))
                queued.clear()
            while queued and pool.free_count > 0:
                indices = queued.pop()
                pool.submit_task(Task(indices, functools.partial(self._create_point, indices)))
            for task, output in pool.collect_outputs(deadline):
                unfinished_count -= 1
                self._store_output(task.tag, output)
            yield

    def drain_tasks(self, wait: bool) -> Iterator[None]:
        """Stores the results of `WorkerPool.drain_outputs`. It yields as `run_tasks` does."""
        for task, output in self._pool.drain_outputs(wait):
            with contextlib.suppress(InputError):  # only the first failure is reported
                self._store_output(task.tag, output)
            yield

    def _run_serially(self, deadline: float) -> Iterator[None]:
        decode = self._layout.decode_stacked if self._is_batched else self._layout.decode_points
        points = [decode(self._genes)] if self._is_batched else decode(self._genes)
        for indices, point in zip(self._row_groups, points, strict=True):
            if time.monotonic() >= deadline:
                return
            create_point = functools.partial(self._create_point, indices)
            self._store_output(indices, self._pool.call_directly(point, create_point))
            yield

    def _create_point(self, indices: Sequence[int]) -> Any:
        genes, layout = tree_index(self._genes, np.array(indices)), self._layout
        return layout.decode_stacked(genes) if self._is_batched else layout.decode_points(genes)[0]

    def _store_output(self, indices: Sequence[int], output: Any) -> None:
        create_point, parser = functools.partial(self._create_point, indices), self._parser
        if not self._is_batched or isinstance(output, Failure):
            self.scores |= dict.fromkeys(indices, parse_output(parser, output, create_point))
            return
        output = _stack_objectives(output) if parser.objective_count else output
        self.scores.update(zip(indices, parser.parse_scores(output, len(indices)), strict=True))


def parse_output(parser: ScoreParser, output: Any, create_point: Callable[[], Any]) -> Score:
    """Converts one point's output or `Failure`. An `InputError` names the point."""
    if isinstance(output, Failure):
        return Score.create_failed(parser.objective_count, output.message)
    try:
        return parser.parse_score(output)
    except InputError as error:
        annotate_error(error, create_point(), can_be_passed=False)
        raise


def _stack_objectives(output: Any) -> Any:
    """Converts a tuple with an array for each objective to an array with a row for each point."""
    if isinstance(output, Outcome):
        return output._replace(value=_stack_objectives(output.value))
    if isinstance(output, tuple) and len({np.shape(part) for part in output}) == 1:
        return np.column_stack(output)
    return output
