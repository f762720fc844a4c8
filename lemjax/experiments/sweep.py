"""`sweep`, which runs the trials that its file does not have yet."""

__lazy_modules__ = ["tqdm"]

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from lemjax.algorithms.base import Algorithm
from lemjax.analysis.files import writable_folder
from lemjax.experiments.grid import build_cells, resolve_problems
from lemjax.experiments.runner import ProblemRunner
from lemjax.experiments.store import FILE_NAME, SweepStore, collect_versions
from lemjax.experiments.sweep_result import Sweep
from lemjax.experiments.trial_arrays import encode_trials
from lemjax.problems.problem import Problem, evaluate_noise_free
from lemjax.results.result import Result
from lemjax.runs.config import MAX_TRIALS, STOP_RULES
from lemjax.runs.devices import Devices
from lemjax.runs.progress import is_interactive
from lemjax.utils.tree import tree_index
from lemjax.utils.validation import InputError, check_bool, check_integer


def sweep(
    problems: Problem | str | Sequence[Problem | str] | Mapping[str, Problem | str],
    algorithms: Algorithm | Sequence[Algorithm] | Mapping[str, Algorithm] | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    trials: int = 100,
    seed: int = 0,
    out: str | os.PathLike | None = None,
    devices: str | Sequence[jax.Device] | None = None,
    progress: bool | None = None,
    force_resume: bool = False,
    **options: Any,
) -> Sweep | None:
    """Runs trials of every algorithm, at every combination of settings, on every problem.

    Each combination is a cell. Trial i of a cell equals trial i of `lj.minimize` with the same
    seed. Cells that differ only in settings that determine no array shape share one compilation.

    Args:
        problems: An `lj.Problem` or a name for `lj.problems.get`, a list of those, or a dict of
            them by name.
        algorithms: An algorithm, a list, or a dict by name. The first is the control. By default,
            each problem's own `algorithms`.
        settings: The values to try, as a list for each field. A field varies in every algorithm
            that has it. A dotted key such as "learner.k" names a field of a component; "k" alone
            means the same if no algorithm of the sweep has a field `k` itself.
        trials: The number of trials of each cell.
        seed: The seed of every cell.
        out: A directory in which trials are stored as they finish. The same call resumes from it,
            and may add trials, algorithms, values or problems. By default nothing is kept.
        devices: "all" or a list of JAX devices, over which the trials are sharded. By default,
            one device.
        progress: Whether to show a progress bar. By default, only in terminals and notebooks.
        force_resume: Whether to trust the stored values of an external problem without verifying
            them by evaluation.
        **options: `batch_size`, or stop rules that replace each problem's, as in `Problem.solve`.
            `max_time` applies to each trial.

    Returns:
        The `Sweep`. In a run on several hosts, only the first stores and returns it, and the
            others return None.

    Raises:
        InputError: If an argument is invalid, there are more than 100,000 cells, or `out` holds a
            different sweep.

    Example:
        ```python
        problem = lj.Problem(lambda x: x @ x, lj.Real(-5, 5, shape=3), budget=500)
        sweep = lj.sweep(problem, lj.GA(), {"tournament_size": [2, 8]}, trials=10)
        print(sweep)
        ```
    """
    for name in options.keys() - {*STOP_RULES, "batch_size"}:
        raise InputError(f"A sweep has no option {name}; it takes stop rules and batch_size.")
    problems_by_name = resolve_problems(problems)
    trial_count = check_integer("trials", trials, 1, MAX_TRIALS)
    cells = build_cells(problems_by_name, algorithms, settings or {})
    hosts = Devices.of(devices)
    options |= {"seed": seed, "devices": devices}
    check_bool("force_resume", force_resume)
    is_first_host = not hosts.is_multi_host or jax.process_index() == 0
    with contextlib.ExitStack() as stack:
        if out is None or not is_first_host:
            out = stack.enter_context(tempfile.TemporaryDirectory())
        output_directory = writable_folder(out)
        store = stack.enter_context(contextlib.closing(SweepStore(output_directory / FILE_NAME)))
        runners = {
            name: ProblemRunner(
                name,
                problem,
                cells[name],
                trial_count,
                options,
                store.read_run_kind(name),
                force_resume,
            )
            for name, problem in problems_by_name.items()
        }
        # A problem's controls name its own algorithms, so they apply only to unmodified ones.
        use_controls = algorithms is None and not settings
        store.update_descriptions(
            {name: runner.build_description(use_controls) for name, runner in runners.items()},
            lambda name, changes: runners[name].verify_stored_values(store, changes),
        )
        stored_counts = store.count_trials()
        finished_counts = {
            name: hosts.broadcast_from_first_host(
                np.array([stored_counts.get((name, cell.label), 0) for cell in cells[name]])
            )
            for name in runners
        }
        show_progress = is_first_host and (is_interactive() if progress is None else progress)
        progress_bar = stack.enter_context(
            tqdm(
                total=trial_count * sum(map(len, cells.values())),
                initial=int(sum(map(np.sum, finished_counts.values()))),
                unit=" trials",
                disable=not show_progress,
            )
        )
        versions = collect_versions(hosts.local_device)
        for name, runner in runners.items():
            with runner.enter_mode():
                for indices, result in runner.run_shards(finished_counts[name], output_directory):
                    _store_shard(store, runner, indices, result, versions)
                    progress_bar.update(len(indices))
        return Sweep(store) if is_first_host else None


def _store_shard(
    store: SweepStore,
    runner: ProblemRunner,
    indices: Int[np.ndarray, "trials 2"],
    result: Result,
    versions: dict[str, str],
) -> None:
    """Writes a part for each cell of the shard, all in one transaction."""
    arrays = encode_trials(result, evaluate_noise_free(runner.problem, result))
    cell_indices, trial_indices = indices.T
    with store.transaction():
        for cell_index in np.unique(cell_indices):
            is_in_cell = cell_indices == cell_index
            label, first_trial = runner.cells[cell_index].label, int(trial_indices[is_in_cell][0])
            cell_arrays = tree_index(arrays, is_in_cell)
            store.write_part(runner.name, label, first_trial, cell_arrays, versions)
