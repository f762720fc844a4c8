"""A sampler for Optuna. Importing this module needs the `optuna` extra."""

import collections
import hashlib
import random
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.study import Study
from optuna.trial import FrozenTrial

from lemjax.algorithms.base import Algorithm
from lemjax.bridges.optuna_parameters import Parameter, interpolate_range, to_number
from lemjax.bridges.optuna_search import StudySearch, read_suggestion, write_suggestion
from lemjax.bridges.optuna_space import StudySpace
from lemjax.utils.validation import check_integer

_MAX_STUDY_COUNT = 8  # whose searches a sampler keeps; that of another restarts from its trials
_FIRST_INFERENCE_DELAY = 4  # in trials

type _Distributions = dict[str, BaseDistribution]


class Sampler(optuna.samplers.BaseSampler):
    """An Optuna sampler that runs a lemjax algorithm.

    It infers the search space from the first trials, which are random, including which parameters
    are conditional on which. It honours `trial.set_constraint`, and avoids the points of running
    trials in any thread or process. A failed or pruned trial ranks last. In a stored study it
    starts from the finished trials. It can be pickled, and used for several studies.

    Args:
        algorithm: By default `lj.LEM()`, or `lj.LEMMO()` if the study has several objectives.
        seed: An integer in `[0, 2**32)`, or None for a random one. Workers may share a seed.

    Example:
        ```python
        import optuna

        from lemjax.bridges.optuna import Sampler

        study = optuna.create_study(sampler=Sampler(lj.GA(), seed=0))
        study.optimize(lambda trial: trial.suggest_float("x", -5, 5) ** 2, n_trials=20)
        print(study.best_params)
        ```
    """

    def __init__(self, algorithm: Algorithm | None = None, seed: int | None = None) -> None:
        self._algorithm = algorithm
        self._seed = (
            secrets.randbits(32) if seed is None else check_integer("seed", seed, 0, 2**32 - 1)
        )
        self._studies: list[_StudyState] = []  # the most recently used is last
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> _Distributions:
        """Selects the parameters that the algorithm searches. Optuna calls it for each trial.

        Args:
            study: The study that is being optimized.
            trial: The trial that is starting.

        Returns:
            The distributions of all branches, or none while the first trials are random.
        """
        with self._lock:
            trials = _list_trials(study)
            return self._get_state(study, trials).offer_distributions(trials, trial.number)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: _Distributions
    ) -> dict[str, Any]:
        """Asks the algorithm for a point. Optuna calls it for each trial.

        Args:
            study: The study that is being optimized.
            trial: The trial that is starting.
            search_space: The result of `infer_relative_search_space`, or a part of it.

        Returns:
            The values of the active parameters, except those whose range depends on the trial.
        """
        with self._lock:
            trials = _list_trials(study)
            state = self._get_state(study, trials)
            space = state.restrict_space(trials, trial.number, search_space)
            if not (search_space and space and space.parameters):
                return {}
            if state.search is None or state.search.space is not space:
                seed = self._derive_seed(trial.number)
                state.search = StudySearch(space, trials, study.directions, self._algorithm, seed)
            state.search.update(trials)
            suggestion = state.search.suggest()
            write_suggestion(study, trial, suggestion)
        return {
            name: _to_value(space.parameters[name], number)
            for name, number in suggestion.numbers.items()
            if name in search_space
        }

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """Supplies a parameter that `sample_relative` did not return.

        Args:
            study: The study that is being optimized.
            trial: The running trial.
            param_name: The name of the parameter.
            param_distribution: Its distribution.

        Returns:
            The algorithm's value if the range depends on the trial. Otherwise it is random, and
            among few values it is one that has been tried least, so that each branch is found soon.
        """
        parameter = Parameter(param_distribution)
        fraction = read_suggestion(trial).fractions.get(param_name)
        if fraction is not None and not parameter.is_categorical:
            return interpolate_range(param_distribution, fraction)
        rng = random.Random(self._derive_seed(trial.number, param_name))
        if not parameter.can_select:
            return interpolate_range(param_distribution, rng.random())
        counts = collections.Counter(
            parameter.encode(to_number(distribution, other.params[param_name]), distribution)
            for other in _list_trials(study)
            if (distribution := other.distributions.get(param_name))
        )
        gene = min(range(parameter.count_indices()), key=lambda gene: (counts[gene], rng.random()))
        return _to_value(parameter, parameter.decode(gene))

    def _derive_seed(self, *labels: int | str) -> int:
        """The labels include a trial number, so no copy of the sampler repeats another's draws."""
        digest = hashlib.sha256(repr((self._seed, *labels)).encode()).digest()
        return int.from_bytes(digest[:7])

    def _get_state(self, study: Study, trials: Sequence[FrozenTrial]) -> "_StudyState":
        matches = (state for state in self._studies if state.belongs_to(study, trials))
        state = next(matches, None) or _StudyState(study.study_name)
        others = [other for other in self._studies if other is not state]
        self._studies = [*others, state][-_MAX_STUDY_COUNT:]
        state.record_latest_trial(trials)
        return state


class _StudyState:
    """What a sampler keeps about one study, and when it infers the space again.

    Attributes:
        search: The running search, if any.
    """

    def __init__(self, study_name: str) -> None:
        self.search: StudySearch | None = None
        self._study_name = study_name
        self._latest_start: tuple[int, Any] | None = None  # a trial's number and start time
        self._space: StudySpace | None = None
        self._excluded: _Distributions = {}
        self._offers: dict[int, _Distributions] = {}  # by trial number
        self._inference_count = self._next_inference_number = 0

    def belongs_to(self, study: Study, trials: Sequence[FrozenTrial]) -> bool:
        """Names do not identify a study, since those in different storages may share one."""
        if self._latest_start is None or study.study_name != self._study_name:
            return False
        number, start_time = self._latest_start
        return number < len(trials) and trials[number].datetime_start == start_time

    def record_latest_trial(self, trials: Sequence[FrozenTrial]) -> None:
        starts = ((trial.number, trial.datetime_start) for trial in reversed(trials))
        self._latest_start = next((start for start in starts if start[1] is not None), None)

    def offer_distributions(self, trials: Sequence[FrozenTrial], number: int) -> _Distributions:
        """Returns the distributions for trial `number`, after inferring the space if it is due."""
        if self._space is None:
            if not (space := StudySpace.infer(trials)).is_startup_complete(trials):
                return {}
            self._set_space(space, number)
        elif self.search and self.search.mismatch_count and number >= self._next_inference_number:
            self.search.mismatch_count = 0
            self._set_space(StudySpace.infer(trials, self._excluded), number)
        assert self._space is not None
        distributions = {name: p.distribution for name, p in self._space.parameters.items()}
        self._offers[number] = distributions | self._excluded
        return dict(self._offers[number])

    def restrict_space(
        self, trials: Sequence[FrozenTrial], number: int, accepted: _Distributions
    ) -> StudySpace | None:
        """Returns the space, without what a wrapper such as `PartialFixedSampler` has removed."""
        if (offer := self._offers.pop(number, None)) is None:
            return None
        excluded = {name: value for name, value in offer.items() if name not in accepted}
        if excluded.keys() != self._excluded.keys():
            self._excluded, self._space = excluded, StudySpace.infer(trials, excluded)
        return self._space

    def _set_space(self, space: StudySpace, number: int) -> None:
        # The delay doubles, so that n trials cause O(log n) compilations however the space grows.
        self._next_inference_number = number + (_FIRST_INFERENCE_DELAY << self._inference_count)
        self._inference_count += 1
        if space != self._space:
            self._space = space


def _list_trials(study: Study) -> list[FrozenTrial]:
    # With `HyperbandPruner`, `study.get_trials` is overridden to return only one bracket.
    return Study.get_trials(study, deepcopy=False)


def _to_value(parameter: Parameter, number: Any) -> Any:
    return parameter.distribution.choices[number] if parameter.is_categorical else number
