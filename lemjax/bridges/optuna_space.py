"""Infers a conditional search space from the trials of an Optuna study.

An Optuna objective declares its parameters as it runs, so only the trials show which of them depend
on which. A parameter's selector is an earlier parameter whose value has so far always decided
whether a trial has it.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from optuna.trial import FrozenTrial, TrialState

from lemjax.bridges.optuna_parameters import Parameter, interpolate_range, to_number
from lemjax.spaces.activity import Guard, GuardedVariable

# A range is dynamic if it changes twice within this many trials. A single change is a user's edit.
_DYNAMIC_RANGE_WINDOW = 8
# The numbers of random trials before the algorithm starts. Each new space has to be compiled, so
# they continue until they have probably shown every parameter.
_MIN_STARTUP_COUNT, _MIN_STARTUP_COUNT_WITH_SELECTORS, _MAX_STARTUP_COUNT = 4, 8, 24

type Point = tuple[Any, ...]  # a gene for each parameter


class Suggestion(NamedTuple):
    """The active parameters of a point, in a form that does not depend on the inferred space.

    Attributes:
        numbers: The values in Optuna's internal form, by name.
        fractions: The position in its range of each parameter whose range is dynamic.
    """

    numbers: dict[str, Any]
    fractions: dict[str, float]


@dataclass(frozen=True)
class StudySpace:
    """The parameters that an algorithm searches.

    Attributes:
        parameters: By name, in sorted order.
        constraint_names: The constraints that the trials have set.
        excluded_names: The parameters that a wrapping sampler has fixed.
    """

    parameters: dict[str, Parameter]
    constraint_names: tuple[str, ...]
    excluded_names: frozenset[str]

    @staticmethod
    def infer(trials: Sequence[FrozenTrial], excluded_names: Collection[str] = ()) -> "StudySpace":
        """Returns the space of the complete and pruned `trials`."""
        trials = list(filter(has_all_parameters, trials))
        names = {name for trial in trials for name in trial.params} - set(excluded_names)
        parameters = {}
        for name in sorted(names):
            history = [trial.distributions[name] for trial in trials if name in trial.params]
            parameter = Parameter(history[-1], _is_dynamic(history), len(history) < len(trials))
            if parameter.has_dynamic_range or not parameter.distribution.single():
                parameters[name] = parameter
        selectors = {name: p for name, p in parameters.items() if p.can_select}
        selector_genes = [_encode_parameters(selectors, trial) for trial in trials]
        for name, parameter in parameters.items():
            if parameter.is_optional and (
                found := _find_selector(name, selectors, selector_genes, trials)
            ):
                parameters[name] = replace(
                    parameter, is_optional=False, selector=found[0], selector_genes=found[1]
                )
        constraint_names = sorted({name for trial in trials for name in trial.constraints})
        return StudySpace(parameters, tuple(constraint_names), frozenset(excluded_names))

    def is_startup_complete(self, trials: Sequence[FrozenTrial]) -> bool:
        """Whether the `trials` that gave this space are enough to start an algorithm on it."""
        trials, parameters = list(filter(has_all_parameters, trials)), self.parameters
        has_candidates = any(parameter.can_select for parameter in parameters.values())
        min_count = _MIN_STARTUP_COUNT_WITH_SELECTORS if has_candidates else _MIN_STARTUP_COUNT
        if not parameters or len(trials) < min_count:
            return False
        selector_names = {parameter.selector for parameter in parameters.values()} - {None}
        if not selector_names or len(trials) >= _MAX_STARTUP_COUNT:
            return True
        selectors = {n: p for n, p in parameters.items() if p.is_categorical or n in selector_names}
        seen = {pair for trial in trials for pair in _encode_parameters(selectors, trial).items()}
        return all(
            (name, index) in seen
            for name, parameter in selectors.items()
            for index in range(parameter.count_indices())
        )

    def build_variables(self) -> tuple[GuardedVariable, ...]:
        indices = {name: index for index, name in enumerate(self.parameters)}
        return tuple(
            GuardedVariable(
                parameter.build_variable(),
                None
                if parameter.selector is None
                else Guard(indices[parameter.selector], parameter.selector_genes),
            )
            for parameter in self.parameters.values()
        )

    def reset_inactive(self, point: Point) -> Point:
        """Sets the genes of inactive parameters to their defaults."""
        genes = dict(zip(self.parameters, point, strict=True))
        return tuple(
            genes[name] if self._is_active(name, genes) else parameter.get_default_gene()
            for name, parameter in self.parameters.items()
        )

    def decode_point(self, point: Point) -> Suggestion:
        genes, suggestion = dict(zip(self.parameters, point, strict=True)), Suggestion({}, {})
        for name, parameter in self.parameters.items():
            if self._is_active(name, genes):
                values = suggestion.fractions if parameter.has_dynamic_range else suggestion.numbers
                values[name] = parameter.decode(genes[name])
        return suggestion

    def encode_trial(self, trial: FrozenTrial, suggestion: Suggestion) -> Point | None:
        """Returns a trial's point, or None if that is outside the space or not known.

        `suggestion` supplies the parameters that the trial has not requested.
        """
        genes = _encode_parameters(self.parameters, trial)
        for name, parameter in self.parameters.items():
            if parameter.has_dynamic_range and name in suggestion.fractions:
                fraction = suggestion.fractions[name]
                distribution = trial.distributions.get(name)
                if (
                    not distribution
                    or interpolate_range(distribution, fraction) == trial.params[name]
                ):
                    genes[name] = fraction
            elif name in suggestion.numbers and name not in genes:
                genes[name] = _encode_suggested_number(parameter, suggestion.numbers[name])
        if has_all_parameters(trial):
            genes = {name: p.get_default_gene() for name, p in self.parameters.items()} | genes
        point = self.reset_inactive(tuple(map(genes.get, self.parameters)))
        return None if None in point else point

    def describes(self, trial: FrozenTrial) -> bool:
        """Whether a complete or pruned trial has the expected parameters and constraints."""
        for name, distribution in trial.distributions.items():
            if (parameter := self.parameters.get(name)) is None:
                if not (distribution.single() or name in self.excluded_names):
                    return False
            elif not (parameter.has_dynamic_range or parameter.distribution == distribution):
                return False
        genes = _encode_parameters(self.parameters, trial)
        return trial.constraints.keys() <= set(self.constraint_names) and all(
            parameter.is_optional or self._is_active(name, genes) == (name in genes)
            for name, parameter in self.parameters.items()
        )

    def _is_active(self, name: str, genes: Mapping[str, Any]) -> bool:
        parameter = self.parameters[name]
        if (selector := parameter.selector) is None:
            return True
        return genes.get(selector) in parameter.selector_genes and self._is_active(selector, genes)


def has_all_parameters(trial: FrozenTrial) -> bool:
    """Whether a parameter that the trial lacks is one that it does not need."""
    return trial.state in (TrialState.COMPLETE, TrialState.PRUNED)


def _encode_parameters(parameters: Mapping[str, Parameter], trial: FrozenTrial) -> dict[str, Any]:
    """Returns the genes of those of `parameters` that the trial has, with None for invalid ones."""
    return {
        name: parameters[name].encode(to_number(distribution, trial.params[name]), distribution)
        for name, distribution in trial.distributions.items()
        if name in parameters
    }


def _encode_suggested_number(parameter: Parameter, number: Any) -> Any:
    """Another worker's space may differ, so its number may have no gene here."""
    is_invalid = parameter.is_categorical and number not in range(parameter.count_indices())
    return None if is_invalid else parameter.encode(number, parameter.distribution)


def _is_dynamic(distributions: Sequence[Any]) -> bool:
    """Whether the successive distributions of one parameter differ from trial to trial."""
    if len(set(map(type, distributions))) > 1 or Parameter(distributions[-1]).is_categorical:
        return False
    changes = [i for i, (a, b) in enumerate(itertools.pairwise(distributions)) if a != b]
    return any(b - a < _DYNAMIC_RANGE_WINDOW for a, b in itertools.pairwise(changes))


def _find_selector(
    name: str,
    selectors: Mapping[str, Parameter],
    selector_genes: Sequence[Mapping[str, Any]],
    trials: Sequence[FrozenTrial],
) -> tuple[str, tuple[int, ...]] | None:
    """Returns the selector of parameter `name`, and its genes with which trials have `name`.

    Of several that fit, it takes the one with the fewest distinct genes, which is least likely to
    fit by chance, and then the one that the objective requests last.
    """
    orders = [list(trial.params) for trial in trials if name in trial.params]
    candidates = set(selectors).intersection(*(order[: order.index(name)] for order in orders))
    fits = []
    for candidate in candidates:
        present: set[int] = set()
        absent: set[int] = set()
        for trial, genes in zip(trials, selector_genes, strict=True):
            if (gene := genes.get(candidate)) is not None:
                (present if name in trial.params else absent).add(gene)
        if allowed := _separate_genes(selectors[candidate], present, absent):
            fits.append((len(present | absent), -orders[0].index(candidate), candidate, allowed))
    return min(fits)[2:] if fits else None


def _separate_genes(selector: Parameter, present: set[int], absent: set[int]) -> tuple[int, ...]:
    """Returns the genes that include `present` and exclude `absent`, or none if they overlap.

    A numeric selector must separate them by a threshold.
    """
    genes = range(selector.count_indices())
    if not present or not absent or present & absent:
        return ()
    if selector.is_categorical:
        return tuple(gene for gene in genes if gene not in absent)
    if max(absent) < min(present):
        return tuple(genes[max(absent) + 1 :])
    return tuple(genes[: min(absent)]) if max(present) < min(absent) else ()
