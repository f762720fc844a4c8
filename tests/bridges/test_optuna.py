"""The Optuna sampler. Most tests share one small algorithm and space, and so one compilation."""

import copy
import datetime

import numpy as np
import optuna
import pytest
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.samplers import PartialFixedSampler, RandomSampler

import lemjax as lj
from lemjax.bridges.optuna import Sampler
from lemjax.bridges.optuna_parameters import compute_fraction, interpolate_range
from lemjax.bridges.optuna_search import estimate_worker_count, read_suggestion
from lemjax.bridges.optuna_space import StudySpace

optuna.logging.set_verbosity(optuna.logging.ERROR)
ALGORITHM = lj.GA(12)


def create_study(seed=0, **options):
    return optuna.create_study(sampler=Sampler(ALGORITHM, seed), **options)


def compute_sphere(trial, optimum=1):
    return sum((trial.suggest_float(name, -5, 5) - optimum) ** 2 for name in "xy")


def list_points(study):
    return [tuple(trial.params.values()) for trial in study.trials]


def score_hyperparameters(trial):
    rate = trial.suggest_float("rate", 1e-5, 1, log=True)
    width = trial.suggest_int("width", 1, 512, log=True)
    depth = trial.suggest_int("depth", 2, 12, step=2)
    dropout = trial.suggest_float("dropout", 0, 0.9, step=0.1)
    kind = trial.suggest_categorical("kind", ["a", None, "c"])
    if kind == "c":
        trial.suggest_float("only_for_c", 0, 1)
    if depth == 12:
        raise optuna.TrialPruned
    return -(
        (np.log10(rate) + 3) ** 2
        + abs(np.log2(width) - 5)
        + abs(depth - 6)
        + abs(dropout - 0.3)
        + (kind is not None)
    )


@pytest.mark.parametrize(
    "sampler_algorithm", [ALGORITHM, pytest.param(None, marks=pytest.mark.slow)]
)
def test_study_resumes_and_runs_in_threads(sampler_algorithm):
    storage = optuna.storages.InMemoryStorage()
    for job_count in (1, 3):
        study = optuna.create_study(
            study_name="a",
            storage=storage,
            direction="maximize",
            sampler=Sampler(sampler_algorithm, 0),
            load_if_exists=True,
        )
        study.enqueue_trial({"rate": 0.5, "depth": 2})
        study.optimize(score_hyperparameters, n_trials=250, n_jobs=job_count)
    random_study = optuna.create_study(direction="maximize", sampler=RandomSampler(0))
    random_study.optimize(score_hyperparameters, n_trials=500)
    assert study.best_value > max(-0.25, random_study.best_value) and len(study.trials) == 500


def test_two_objectives_in_a_space_that_is_exhausted():
    def compute_objectives(trial):
        n = trial.suggest_int("n", 0, 9)
        return n, min(n, 4)

    study = optuna.create_study(
        directions=["minimize", "maximize"], sampler=Sampler(lj.NSGA2(4), 1)
    )
    study.optimize(compute_objectives, n_trials=25)
    assert {trial.params["n"] for trial in study.best_trials} == {0, 1, 2, 3, 4}


def test_nested_shared_and_numeric_conditions_are_inferred():
    def request_parameters(trial):
        trial.suggest_categorical("unrelated", [False, True])
        optimizer = trial.suggest_categorical("optimizer", ["sgd", "adam", "rmsprop"])
        if optimizer != "adam":
            trial.suggest_float("momentum", 0, 1)
        if optimizer == "sgd" and trial.suggest_categorical("decays", [False, True]):
            trial.suggest_float("decay", 0, 1)
        for index in range(trial.suggest_int("depth", 1, 3)):
            trial.suggest_int(f"width{index}", 8, 512, log=True)
        if trial.suggest_float("mix", 0, 1) > 0.5:
            trial.suggest_float("extra", 0, 1)
        return trial.suggest_int("constant", 1, 1)

    study = optuna.create_study(sampler=RandomSampler(0))
    study.optimize(request_parameters, 30)
    parameters = StudySpace.infer(study.trials).parameters
    assert {n: (p.selector, p.selector_genes) for n, p in parameters.items() if p.selector} == {
        "momentum": ("optimizer", (0, 2)),
        "decays": ("optimizer", (0,)),
        "decay": ("decays", (1,)),
        "width1": ("depth", (1, 2)),
        "width2": ("depth", (2,)),
    }
    assert parameters["extra"].is_optional and "constant" not in parameters


def test_workers_with_one_seed_cover_a_conditional_space_without_repeats():
    def request_parameters(trial):
        if trial.suggest_categorical("kind", ["a", "b"]) == "a":
            return trial.suggest_int("n", 1, 20, log=True)
        return trial.suggest_float("step", 0, 1.9, step=0.1)

    storage = optuna.storages.InMemoryStorage()
    workers = [create_study(storage=storage, study_name="s", load_if_exists=True) for _ in range(3)]
    workers[0].optimize(request_parameters, 8)
    startup_points = set(list_points(workers[0]))
    for _ in range(7):
        trials = [worker.ask() for worker in workers]
        for trial in trials:  # the others see only the stored suggestion
            trial.suggest_categorical("kind", ["a", "b"])
        for worker, trial in zip(workers, trials, strict=True):
            worker.tell(trial, request_parameters(trial))
    assert len(set(list_points(workers[0])) - startup_points) == 21


def test_the_worker_count_is_the_overlap_of_trials():
    study, origin = optuna.create_study(), datetime.datetime(2020, 1, 1)
    study.optimize(compute_sphere, 5)
    trials = study.trials
    for duration, expected in (0, 1), (1, 1), (2.5, 3), (9, 5):
        for trial in trials:
            trial.datetime_start = origin + datetime.timedelta(trial.number)
            trial.datetime_complete = trial.datetime_start + datetime.timedelta(duration)
        assert estimate_worker_count(trials) == expected


def test_constraints_are_honoured_although_some_trials_lack_one():
    def evaluate_trial(trial):
        value, total = compute_sphere(trial), trial.params["x"] + trial.params["y"]
        if total > -3:
            trial.set_constraint("sum", total + 2)
        return value

    study = create_study()
    study.optimize(evaluate_trial, 300)
    assert 8 <= study.best_value < 9  # 8 at (-1, -1)


def test_a_copy_continues_as_the_original():
    """`deepcopy` uses the same protocol as pickle."""
    original, copied = create_study(), create_study()
    original.optimize(compute_sphere, 40)
    for count in (1, 2, 14, 0, 23):
        copied.optimize(compute_sphere, count)
        copied.sampler = copy.deepcopy(copied.sampler)
    assert list_points(copied) == list_points(original)


def test_one_sampler_alternates_between_studies_of_the_same_name():
    sampler, reference = Sampler(ALGORITHM, 0), create_study()
    first, second = (optuna.create_study(sampler=sampler, study_name="s") for _ in range(2))
    for _ in range(3):
        first.optimize(lambda trial: compute_sphere(trial, -3), 20)
        second.optimize(compute_sphere, 20)
    reference.optimize(compute_sphere, 60)
    assert list_points(second) == list_points(reference)


def test_a_dynamic_range_is_searched_as_a_fraction():
    def evaluate_trial(trial):
        x = trial.suggest_float("x", -5, 5)
        return (x - 1) ** 2 + (trial.suggest_float("y", x, 5) - 2) ** 2

    study = create_study()
    study.optimize(evaluate_trial, 200)
    last = study.trials[-1]
    fraction = (last.params["y"] - last.params["x"]) / (5 - last.params["x"])
    assert read_suggestion(last).fractions == {"y": pytest.approx(fraction)}
    assert study.best_value < 0.1


@pytest.mark.parametrize(
    "distribution",
    [
        IntDistribution(2, 11, step=3),
        IntDistribution(1, 9, log=True),
        FloatDistribution(0, 1, step=0.5),
    ],
)
def test_fractions_cover_each_value(distribution):
    values = {
        interpolate_range(distribution, fraction) for fraction in np.linspace(0, 1, 99).tolist()
    }
    assert values == set(np.arange(distribution.low, distribution.high + 0.1, distribution.step))
    assert all(
        interpolate_range(distribution, compute_fraction(distribution, v)) == v for v in values
    )


def test_an_edited_range_replaces_the_stored_one():
    study = create_study()
    study.optimize(compute_sphere, 30)
    study.optimize(lambda t: t.suggest_float("x", 6, 9) + t.suggest_float("y", -5, 5) ** 2, 150)
    assert min(trial.value for trial in study.trials[30:]) < 6.1
    assert read_suggestion(study.trials[-1]).numbers == study.trials[-1].params


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_wrapper_fixes_a_parameter_and_a_database_stores_suggestions(tmp_path):
    sampler = PartialFixedSampler({"z": 0.5}, Sampler(ALGORITHM, 0))
    study = optuna.create_study(sampler=sampler, storage=f"sqlite:///{tmp_path}/study.db")
    study.optimize(lambda trial: compute_sphere(trial) + trial.suggest_float("z", 0, 1), 8)
    last = study.trials[-1]
    assert read_suggestion(last).numbers | {"z": 0.5} == last.params
    assert "z" not in read_suggestion(last).numbers


def test_a_growing_space_is_rebuilt_ever_less_often(monkeypatch):
    trial_counts = []

    class StubOptimizer:
        def __init__(self, space, directions, initial, **_):
            trial_counts.append(len(initial))
            assert directions == ["min"] * 5 and np.shape(initial.values)[1] == 5

        def ask(self, count):
            return []

        tell = cancel = add_pending = lambda *_: None

    def evaluate_trial(trial):
        trial.suggest_float(f"new{trial.number}", 0, 1)
        return [compute_sphere(trial, optimum) for optimum in range(7)]

    monkeypatch.setattr("lemjax.bridges.optuna_search.Optimizer", StubOptimizer)
    create_study(directions=["minimize"] * 7).optimize(evaluate_trial, 70)
    assert trial_counts == [4, 8, 16, 32, 64]
