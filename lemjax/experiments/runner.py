"""Describes, verifies and runs the cells of one problem of a sweep."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from lemjax.algorithms.base import Algorithm
from lemjax.experiments.grid import Cell
from lemjax.experiments.store import FORCE_RESUME_REMEDY, SweepStore
from lemjax.experiments.trial_arrays import decode_best_points
from lemjax.problems.problem import Problem, build_checkpoint_path, merge_options
from lemjax.results.result import Result
from lemjax.runs import compilation
from lemjax.runs.api import enter_objective_mode, is_asynchronous, prepare_run, to_argument_tuple
from lemjax.runs.config import MonitorConfig, RunConfig
from lemjax.runs.host.asynchronous_run import share_pool
from lemjax.runs.host.external import External
from lemjax.runs.host.workers import WorkerPool, count_workers
from lemjax.runs.jax_modes import use_host_mode
from lemjax.storage.fingerprint import FUNCTION_KEYS, compute_fingerprint, describe_value
from lemjax.storage.verification import (
    StoredValues,
    describe_value_mismatch,
    has_current_tracing_versions,
)
from lemjax.utils.tree import tree_index

# Taken from a problem's first stored part, which is one trial if the objective is external.
_MAX_VERIFIED_TRIALS = 8
_MAX_OPEN_TRIALS = 64  # each holds three file descriptors, and macOS allows 256 by default

type _Case = tuple[int, int]  # the index of a cell, and of a trial

# A row of (cell index, trial index) for each trial of the result.
type Shard = tuple[Int[np.ndarray, "trials 2"], Result]


@dataclasses.dataclass(frozen=True)
class ProblemRunner:
    """One problem's part of a sweep.

    Attributes:
        name: The problem's key in the sweep.
        problem: The problem.
        cells: Its cells.
        trial_count: The requested number of trials of each cell.
        overrides: Keywords of `lj.minimize` that replace the problem's own.
        stored_kind: The "kind of run" of its stored trials, or None if there are none.
        force_resume: Whether to skip the verification of an external objective.
    """

    name: str
    problem: Problem
    cells: list[Cell]
    trial_count: int
    overrides: dict[str, Any]
    stored_kind: str | None
    force_resume: bool

    def build_description(self, use_controls: bool) -> dict[str, Any]:
        """Returns the problem's entry in the sweep's file, as JSON values."""
        # Building every configuration validates all cells before any of them runs.
        configs = [self._build_config(cell.algorithm) for cell in self.cells]
        with self.enter_mode():
            identity = self._prepare_run(configs[0]).build_identity()
        del identity["algorithm"], identity["trials"]
        identity |= configs[0].get_stored_settings()
        identity["noise_free"] = compute_fingerprint(self.problem.noise_free)
        return {
            "identity": identity,
            "cells": {
                cell.label: {
                    "name": cell.algorithm_name,
                    "settings": cell.settings,
                    "algorithm": describe_value(cell.algorithm),
                    "population_size": cell.algorithm.population_size,
                }
                for cell in self.cells
            },
            "trials": self.trial_count,
            "controls": self.problem.controls if use_controls else None,
        }

    def verify_stored_values(self, store: SweepStore, changes: list[str]) -> str | None:
        """Evaluates some stored best points again.

        Args:
            store: The sweep's file, with at least one trial of this problem.
            changes: The names of the problem's digests that differ from the stored ones.

        Returns:
            Why the stored values are no longer valid, or None if they are.
        """
        if self._is_external and self.force_resume:
            return None
        if not self._is_external and not changes:
            return None  # the digest of a trace covers everything that the objective computes
        versions, arrays = next(
            part for cell in self.cells for part in store.read_parts(self.name, cell.label)
        )
        with self.enter_mode():
            run = self._prepare_run(self._build_config(self.cells[0].algorithm))
            is_trace_comparable = not self._is_external and has_current_tracing_versions(versions)
            has_new_data = bool(set(changes) - {*FUNCTION_KEYS, "noise_free"})
            if (is_trace_comparable and "objective" in changes) or (
                has_new_data and (run.spec.noisy or not self._is_external)
            ):
                return "it is not the same computation"
            finite_indices = np.flatnonzero(np.isfinite(arrays["value"]))
            arrays = tree_index(arrays, finite_indices[:_MAX_VERIFIED_TRIALS])
            if not len(arrays["value"]):
                return "no stored value shows that it is the same" if changes else None
            points = decode_best_points(arrays, run.spec.space.layout)
            with use_host_mode() if self._is_external else contextlib.nullcontext():
                genes = run.spec.space.layout.encode(points)
            stderr = arrays["stderr"] if run.spec.noisy else None
            sample_count = max(int(run.spec.stop.reserve), 1)
            stored = StoredValues(genes, arrays["value"], arrays["violation"], stderr, sample_count)
            evidence = describe_value_mismatch(stored, run.evaluate_genes, bool(changes))
        if evidence or "noise_free" not in changes:
            return evidence
        if self.problem.noise_free is None or "noise_free" not in arrays:
            return "only one of them has noise_free"
        values = np.array([float(self.problem.noise_free(point)) for point in points])
        violations = np.zeros(len(points))
        stored = StoredValues(genes, arrays["noise_free"], violations)
        return describe_value_mismatch(stored, lambda _: (values, violations), True)

    def run_shards(
        self, finished_counts: Int[np.ndarray, " cells"], output_directory: Path
    ) -> Iterator[Shard]:
        """Runs the missing trials. The caller must store each shard before requesting the next."""
        is_missing = np.arange(self.trial_count) >= finished_counts[:, None]
        if self._is_external:
            yield from self._run_external_trials(np.argwhere(is_missing), output_directory)
            return
        # Algorithms with the same pytree structure share one compiled program.
        groups: dict[Any, list[int]] = {}
        for index in np.flatnonzero(is_missing.any(axis=1)).tolist():
            groups.setdefault(jax.tree.structure(self.cells[index].algorithm), []).append(index)
        for group in groups.values():
            algorithms = tuple(self.cells[index].algorithm for index in group)
            variants = algorithms if len(group) > 1 else ()
            config = self._build_config(algorithms[0], trials=self.trial_count, variants=variants)
            run = self._prepare_run(config)
            for indices, result in run.run_shards(np.argwhere(is_missing[group])):
                yield np.column_stack([np.take(group, indices[:, 0]), indices[:, 1]]), result

    @contextlib.contextmanager
    def enter_mode(self) -> Iterator[None]:
        """Applies the JAX settings under which this problem's runs are built and used."""
        is_x64 = self._traced_kind == "traced float64"
        precision = jax.enable_x64(True) if is_x64 else contextlib.nullcontext()
        with enter_objective_mode(self.problem.objective), precision:
            yield
        if is_x64 and jnp.result_type(float) != np.float64:
            compilation.release_programs()  # for the reason in `PreciseRun`

    def _run_external_trials(
        self, indices: Int[np.ndarray, "trials 2"], output_directory: Path
    ) -> Iterator[Shard]:
        """Gives each trial a checkpoint, which is deleted once the caller has stored it."""

        def build_path(cell_index: int, trial_index: int) -> Path:
            digest = compute_fingerprint([self.name, self.cells[cell_index].label, trial_index])
            return build_checkpoint_path(output_directory, f"unfinished-{digest[:16]}")

        cases = [(cell_index, trial_index) for cell_index, trial_index in indices.tolist()]
        unstored, results = set(cases), {}
        with contextlib.closing(self._finish_external_trials(cases, build_path)) as finished:
            for (cell_index, trial_index), result in finished:
                results[cell_index, trial_index] = result
                # The file holds each cell's trials in order, without gaps.
                while (case := (cell_index, trial_index)) in results and (
                    (cell_index, trial_index - 1) not in unstored
                ):
                    yield np.array([case]), results.pop(case)
                    build_path(*case).unlink()
                    unstored.remove(case)
                    trial_index += 1

    def _finish_external_trials(
        self, cases: list[_Case], build_path: Callable[[int, int], Path]
    ) -> Generator[tuple[_Case, Result]]:
        """Yields the trials as they finish. Asynchronous ones run at once, and share the pool."""
        objective: Any = self.problem.objective
        open_count = min(len(cases), count_workers(objective, None), _MAX_OPEN_TRIALS)
        cases_by_run: dict[Any, _Case] = {}

        def prepare_trial(case: _Case) -> Any:
            fields = {"trials": 1, "first_trial": case[1], "concurrent_run_count": open_count}
            config = self._build_config(self.cells[case[0]].algorithm, **fields)
            run = self._prepare_run(config, build_path(*case))
            cases_by_run[run] = case
            return run

        runs = map(prepare_trial, cases)
        if not is_asynchronous(objective, self._build_config(self.cells[0].algorithm)):
            yield from ((cases_by_run.pop(run), run.run()) for run in runs)
            return
        with (
            contextlib.closing(
                WorkerPool(objective, to_argument_tuple(self._options["args"]))
            ) as pool,
            contextlib.closing(share_pool(pool, runs, open_count)) as finished,
        ):
            yield from ((cases_by_run.pop(run), run.build_result()) for run in finished)

    @property
    def _is_external(self) -> bool:
        return isinstance(self.problem.objective, External)

    @functools.cached_property
    def _options(self) -> dict[str, Any]:
        return merge_options(self.problem, self.overrides)

    @functools.cached_property
    def _traced_kind(self) -> str | None:
        """The "kind of run" of a traced problem, which fixes the float type of all its cells."""
        if self._is_external:
            return None
        objective, args = self.problem.objective, self._options["args"]
        config = self._build_config(self.cells[0].algorithm)
        with enter_objective_mode(objective):
            run = prepare_run(objective, args, config, MonitorConfig(False), self.stored_kind)
            run.settle_precision()
        return "traced float64" if run.is_x64 else "traced float32"

    def _build_config(self, algorithm: Algorithm, **fields: Any) -> RunConfig:
        options = {key: value for key, value in self._options.items() if key != "args"}
        return RunConfig(self.problem.space, self.problem.direction, algorithm, **options, **fields)

    def _prepare_run(self, config: RunConfig, checkpoint: Path | None = None) -> Any:
        remedy = f"{FORCE_RESUME_REMEDY}, or delete it to repeat that trial"
        monitor_config = MonitorConfig(False, None, checkpoint, self.force_resume, remedy)
        objective, args = self.problem.objective, self._options["args"]
        run = prepare_run(objective, args, config, monitor_config, self._traced_kind)
        return run if self._is_external else run.settle_precision()
