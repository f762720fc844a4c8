"""The host's side of a traced run, which shows progress and saves between compiled calls."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from lemjax.results.result import Result
from lemjax.results.status import Status
from lemjax.runs import machine
from lemjax.runs.collect import attach_aux, collect_result
from lemjax.runs.config import MonitorConfig, RunConfig
from lemjax.runs.devices import Devices
from lemjax.runs.initial import EncodedPoints, get_initial_points
from lemjax.runs.progress import ProgressMonitor
from lemjax.runs.traced.aux_program import AuxProgram
from lemjax.runs.traced.checkpointing import PoolCheckpointer
from lemjax.runs.traced.executor import TrialExecutor, compute_max_shard_size
from lemjax.runs.traced.loop import Loop
from lemjax.runs.traced.objective import TracedObjective
from lemjax.runs.traced.repair import TracedRepair
from lemjax.runs.traced.transformed import is_transformed, run_transformed
from lemjax.runs.traced.trial_pool import TrialPool
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.storage.fingerprint import build_identity
from lemjax.trials.trial import TrialReport, TrialSummary
from lemjax.utils.program import compute_digest
from lemjax.utils.validation import InputError

# The number of rounds in each `TrialPool.run_rounds` adapts, to take about this long.
_POLL_SECONDS = 0.25  # short enough for a responsive progress bar and Ctrl-C
_MIN_CALL_SECONDS = 0.04  # for each group, since each compiled call copies its state
_MAX_GROWTH_FACTOR = 64
_MAX_ROUNDS_PER_CALL = 10**7
# Short shards waste time between them, and a killed process loses a long one.
_SHARD_SECONDS = 10


class TracedRun:
    """A run in JAX's current float type. Construction traces the objective, and validates it."""

    def __init__(
        self, objective: Callable, args: tuple, config: RunConfig, monitor_config: MonitorConfig
    ) -> None:
        # Under a user's jit, bounds and initial points must stay concrete for the host to read.
        with jax.ensure_compile_time_eval():
            config.check_memory(machine.get_available_memory(machine.get_default_device()))
            space = Space(config.space, get_initial_points(config.initial))
            initial = EncodedPoints.of(config.initial, space.layout, config.objective_count)
        traced = TracedObjective.of(objective, args, space, config)
        if initial is not None and traced.has_a_priori_constraints and initial.is_known.any():
            with jax.ensure_compile_time_eval():
                compute_violations = jax.jit(TracedObjective.compute_a_priori_violations)
                violations = compute_violations(traced, space, initial.genes)
            # The loop screens these points in any case; this only decides which of them fit.
            if not isinstance(violations, jax.core.Tracer):
                initial = initial.include_violations(violations)
        self.spec = config.build_spec(
            space,
            initial,
            traced.noisy,
            traced.constrained,
            output_sizes=traced.output_sizes,
            operation_count=traced.program.estimate_operation_count(),
        )
        confirms_target = traced.noisy and config.target is not None
        repair, constraints = None, config.a_priori_constraints
        if constraints is not None and self.spec.algorithm.needs_outputs:
            repair = TracedRepair.of(constraints, space)
        self.loop = Loop(self.spec, traced, confirms_target, repair=repair)
        self._aux_program = AuxProgram.of(objective, args, space) if traced.has_aux else None
        self._config, self._monitor_config, self._initial_points = config, monitor_config, initial

    @functools.cached_property
    def _devices(self) -> Devices:
        return Devices.of(self._config.devices)

    def build_identity(self) -> dict[str, Any]:
        """Returns the digests that a stored run must match."""
        config, program = self._config, self.loop.objective.program
        kind = f"traced {jnp.result_type(float)}"
        return build_identity(
            self.spec, config.algorithm, kind, config.trial_count, self._initial_points
        ) | {
            "objective": compute_digest([program.code.digest, *program.constants]),
            "args": compute_digest(jax.tree.leaves(self.loop.objective.args)),
        }

    def evaluate_genes(
        self, genes: Genes
    ) -> tuple[Float[np.ndarray, " rows *objectives"], Float[np.ndarray, " rows"]]:
        """Returns the values and violations of these rows, outside any trial's counts."""
        return self.loop.objective.evaluate_on_host(self.spec.space, genes)

    def run(self) -> Any:
        """Runs all trials, and returns a `Result`, a `Front`, `Fronts` or a `TracedResult`."""
        if is_transformed(self.loop):
            return run_transformed(self.loop, self._aux_program, self._config, self._monitor_config)
        trial_count, monitor_config = self._config.trial_count, self._monitor_config
        deadline = self._config.compute_deadline()
        with contextlib.ExitStack() as stack:
            monitor = ProgressMonitor(self.spec, trial_count, monitor_config)
            stack.callback(monitor.close)
            loop, restored, checkpointer = self.loop, None, None
            if monitor_config.checkpoint is not None:
                if self._devices.is_multi_host:
                    raise InputError(
                        "checkpoint needs devices on a single host; with several, use lj.sweep."
                    )
                checkpointer = PoolCheckpointer(
                    monitor_config, loop, trial_count, self.build_identity()
                )
                stack.callback(checkpointer.close)
                restored = checkpointer.restore_trials()
                if checkpointer.is_restarted:
                    loop = replace(loop, spec=replace(loop.spec, initial=None))
            cases = np.column_stack([np.zeros(trial_count, int), np.arange(trial_count)])
            executor = stack.enter_context(self._open_executor(loop, trial_count))
            pool = TrialPool(executor, cases, restored)
            try:
                summary = self._run_to_completion(pool, monitor, checkpointer, deadline)
            finally:
                if checkpointer is not None:
                    checkpointer.save_trials(pool)
            return self._build_final_result(pool, summary)

    def run_shards(
        self, cases: Int[np.ndarray, "trials 2"]
    ) -> Iterator[tuple[Int[np.ndarray, "shard 2"], Result]]:
        """Runs rows of variant index and trial index, and yields each shard with its result."""
        monitor = ProgressMonitor(self.spec, 1, self._monitor_config)
        max_size = min(len(cases), compute_max_shard_size(self.loop, self._devices))
        with self._open_executor(self.loop, max_size) as executor:
            if self._config.max_time is not None:  # so that each trial has a worker for that long
                max_size = min(max_size, executor.worker_count)
            size = step = min(executor.compiled.group_size * executor.worker_count, max_size)
            while len(cases):
                start_time, pool = time.monotonic(), TrialPool(executor, cases[:size])
                if self._config.max_time is not None:
                    pool.run_rounds(0)  # compiles, which would take the first trials' time
                deadline = self._config.compute_deadline()
                summary = self._run_to_completion(pool, monitor, None, deadline)
                yield cases[:size], self._build_final_result(pool, summary)
                growth = _SHARD_SECONDS / self._measure_seconds_since(start_time)
                cases, size = cases[size:], min(max(int(size * growth / step), 1) * step, max_size)

    @contextlib.contextmanager
    def _open_executor(self, loop: Loop, max_trials: int) -> Iterator[TrialExecutor]:
        thread_pool = ThreadPoolExecutor(machine.count_cores())
        try:
            yield TrialExecutor(loop, max_trials, self._devices, thread_pool)
        finally:
            thread_pool.shutdown(cancel_futures=True)

    def _run_to_completion(
        self,
        pool: TrialPool,
        monitor: ProgressMonitor,
        checkpointer: PoolCheckpointer | None,
        deadline: float,
    ) -> TrialSummary:
        target_seconds = max(_POLL_SECONDS, _MIN_CALL_SECONDS * pool.groups_per_worker)
        rounds = 1  # a callback sees every round
        if not monitor.has_callback and deadline == math.inf:
            total_rounds = int(pool.compiled.rounds_per_second * target_seconds)
            rounds = max(total_rounds // pool.trial_count, 1)
        while True:
            start_time = time.monotonic()
            summary = pool.run_rounds(rounds)
            seconds = self._measure_seconds_since(start_time)
            monitor.update_bar(summary.evaluations, summary.generation, summary.loss)
            is_running = summary.status == Status.RUNNING.code
            if monitor.invoke_callback(lambda: self._build_result(pool.fetch_report(), summary)):  # noqa: B023
                status = np.where(is_running, Status.STOPPED.code, summary.status)
                return summary._replace(status=status)
            if not is_running.any():
                return summary
            remaining_seconds = math.inf
            if deadline < math.inf:
                remaining_seconds = -self._measure_seconds_since(deadline)
                if remaining_seconds <= 0:
                    status = np.where(is_running, Status.MAX_TIME.code, summary.status)
                    return summary._replace(status=status)
            if checkpointer is not None and checkpointer.is_save_due():
                checkpointer.save_trials(pool)
            if not monitor.has_callback:
                growth = min(_MAX_GROWTH_FACTOR, min(target_seconds, remaining_seconds) / seconds)
                rounds = int(np.clip(rounds * growth, 1, _MAX_ROUNDS_PER_CALL))
                # Ended trials would inflate the throughput.
                if is_running.mean() > 0.5 and remaining_seconds >= target_seconds:
                    total_rounds = rounds * pool.trial_count
                    pool.compiled.rounds_per_second = int(total_rounds / target_seconds)

    def _measure_seconds_since(self, start_time: float) -> float:
        return self._devices.broadcast_from_first_host(time.monotonic() - start_time)

    def _build_final_result(self, pool: TrialPool, summary: TrialSummary) -> Result:
        objective = self.loop.objective
        may_lack_value = objective.has_a_priori_constraints and bool(np.isinf(summary.loss).any())
        report = pool.fetch_report(finalize=objective.noisy or may_lack_value)
        return self._build_result(report, summary)

    def _build_result(self, report: TrialReport, summary: TrialSummary) -> Result:
        result = collect_result(self.spec, report, summary)
        if (aux_program := self._aux_program) is not None:
            result = attach_aux(result, lambda genes, _: aux_program.list_aux(genes))
        return result if self._config.trials else result[0]
