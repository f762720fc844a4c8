"""Opens the checkpoint of an external run: verifies it, and resumes or restarts its trials."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from lemjax.runs.config import MonitorConfig
from lemjax.runs.host import checkpointing
from lemjax.runs.host.codec import RowCodec
from lemjax.runs.host.driver import HostDriver
from lemjax.runs.host.setup import HostSetup
from lemjax.runs.host.verification import (
    describe_violated_constraint,
    read_unverified_entries,
    select_best_values,
)
from lemjax.runs.jax_modes import use_host_mode
from lemjax.runs.notices import log_resumption
from lemjax.storage.checkpoint import Checkpoint
from lemjax.storage.fingerprint import FUNCTION_KEYS, exclude_code_keys
from lemjax.storage.verification import describe_value_mismatch
from lemjax.trials.score import ScoredRow
from lemjax.trials.trial import TrialSpec


class ExternalTrial(NamedTuple):
    """One trial of an external run.

    Attributes:
        driver: Its state.
        untold: Finished evaluations that `driver` has not been told, by their journal index.
    """

    driver: HostDriver
    untold: dict[int, ScoredRow]

    @property
    def evaluation_count(self) -> int:
        return len(self.driver.log) + len(self.untold)


def create_trial(setup: HostSetup, trial_index: int) -> ExternalTrial:
    return ExternalTrial(setup.start_driver(trial_index), {})


def open_trials(
    checkpoint: Checkpoint,
    setup: HostSetup,
    monitor_config: MonitorConfig,
    identity: dict[str, Any],
    evaluate_genes: Callable,
) -> list[ExternalTrial]:
    """Returns the run's trials, which are new if `checkpoint` is empty, and writes them to it.

    Raises:
        InputError: If the file is damaged, or holds another run and `force_resume` is not set.
    """
    checkpoint.check_integrity()
    changes, is_forced = checkpoint.find_changes(identity), monitor_config.force_resume
    must_restart = bool(exclude_code_keys(changes))
    if must_restart and not is_forced:
        raise checkpoint.build_mismatch_error(changes, monitor_config.remedy)
    if checkpoint.metadata and not is_forced:
        _verify_values(checkpoint, setup, changes, monitor_config.remedy, evaluate_genes)
    open_trial = _restart_trial if must_restart else _resume_trial
    trial_indices = range(setup.config.trial_count)
    trials = [open_trial(checkpoint, setup, index) for index in trial_indices]
    if checkpoint.metadata:
        evaluation_count = sum(trial.evaluation_count for trial in trials)
        log_resumption(checkpoint.path, evaluation_count, changes if is_forced else [])
    with checkpoint.transaction():
        checkpoint.write_metadata(identity=identity, settings=setup.build_stored_settings())
        if is_forced:
            counts = {i: max(checkpoint.read_journal(i), default=-1) + 1 for i in trial_indices}
            checkpoint.write_metadata(trusted_counts=counts)
        for index, (driver, _) in enumerate(trials):
            checkpointing.write_initial_values(checkpoint, index, driver)
            if must_restart:
                checkpointing.rewrite_journal(checkpoint, index, driver, 0)
            else:
                checkpointing.write_snapshot(checkpoint, index, driver)
    return trials


def _verify_values(
    checkpoint: Checkpoint,
    setup: HostSetup,
    changes: list[str],
    remedy: str,
    evaluate_genes: Callable,
) -> None:
    """Raises `InputError` unless the problem reproduces each trial's stored best value."""
    spec, constraints = setup.spec, setup.config.a_priori_constraints
    codec = _build_codec(spec)
    # A noisy value cannot reveal a small change, so any change in the data is an error.
    if spec.noisy and set(changes) - set(FUNCTION_KEYS):
        raise checkpoint.build_mismatch_error(changes, remedy)
    for trial_index in range(setup.config.trial_count):
        evaluations = read_unverified_entries(checkpoint, trial_index)
        evidence = describe_violated_constraint(evaluations, codec, spec, constraints)
        if not evidence and (incumbents := select_best_values(evaluations, codec, spec)):
            evidence = describe_value_mismatch(incumbents, evaluate_genes, bool(changes))
        if evidence:
            raise checkpoint.build_mismatch_error(changes, remedy, evidence)


def _resume_trial(checkpoint: Checkpoint, setup: HostSetup, trial_index: int) -> ExternalTrial:
    driver = setup.create_driver(trial_index)
    untold = checkpointing.restore_driver(checkpoint, trial_index, driver)
    return create_trial(setup, trial_index) if untold is None else ExternalTrial(driver, untold)


def _restart_trial(checkpoint: Checkpoint, setup: HostSetup, trial_index: int) -> ExternalTrial:
    """Starts a new search whose initial points are all the evaluations in the journal."""
    journal = checkpoint.read_journal(trial_index)
    codec = _build_codec(setup.spec)
    with use_host_mode():
        initial_points = checkpointing.build_initial_points(
            list(journal.values()), codec, setup.spec
        )
    setup = HostSetup.of(
        setup.config, setup.spec.noisy, setup.worker_count, setup.is_asynchronous, initial_points
    )
    driver = setup.create_driver(trial_index)
    previous_log = [entry for index, entry in journal.items() if index >= 0]
    driver.start_trial(setup.initial_points, previous_log=previous_log)
    return ExternalTrial(driver, {})


def _build_codec(spec: TrialSpec) -> RowCodec:
    with use_host_mode():
        return RowCodec(jax.eval_shape(TrialSpec.init_trial, spec, np.int32(0)).state.population)
