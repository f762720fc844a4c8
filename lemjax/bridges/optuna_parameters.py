"""One parameter of an Optuna study as a lemjax variable."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optuna.distributions import CategoricalDistribution, IntDistribution

from lemjax.spaces.base import VariableSpec
from lemjax.spaces.categorical import Categorical
from lemjax.spaces.integer import Integer
from lemjax.spaces.real import Real

_MAX_NUMERIC_SELECTOR_VALUES = 32


@dataclass(frozen=True)
class Parameter:
    """A parameter, whose gene is an index if it has choices or a step, and otherwise its value.

    Attributes:
        distribution: Its latest distribution.
        has_dynamic_range: Whether its bounds depend on the trial. Its gene is then a fraction of
            the trial's own range.
        is_optional: Whether a trial may lack it for a reason other than its selector.
        selector: The name of the parameter that decides whether a trial has this one, if any.
        selector_genes: The genes of `selector` with which a trial has it.
    """

    distribution: Any
    has_dynamic_range: bool = False
    is_optional: bool = False
    selector: str | None = None
    selector_genes: tuple[int, ...] = ()

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.distribution, CategoricalDistribution)

    @property
    def can_select(self) -> bool:
        """Whether it has few enough values to be the selector of another parameter."""
        is_small = 0 < self.count_indices() <= _MAX_NUMERIC_SELECTOR_VALUES
        return self.is_categorical or is_small

    def count_indices(self) -> int:
        """Returns the number of its genes if those are indices, and otherwise 0."""
        distribution = self.distribution
        if self.is_categorical:
            return len(distribution.choices)
        if self.has_dynamic_range or distribution.step is None or distribution.log:
            return 0
        return round((distribution.high - distribution.low) / distribution.step) + 1

    def build_variable(self) -> VariableSpec:
        distribution, index_count = self.distribution, self.count_indices()
        if self.has_dynamic_range:
            return Real(0, 1)
        if index_count:
            is_ordered = not self.is_categorical
            return Integer(0, index_count - 1) if is_ordered else Categorical(range(index_count))
        variable_type = Integer if isinstance(distribution, IntDistribution) else Real
        return variable_type(distribution.low, distribution.high, log=distribution.log)

    def encode(self, number: Any, trial_distribution: Any) -> Any:
        """Returns the gene of a value in Optuna's internal form, or None if it has none.

        That form is the index of a choice, or else the value itself.
        """
        distribution = trial_distribution if self.has_dynamic_range else self.distribution
        if type(trial_distribution) is not type(self.distribution):
            return None
        if self.is_categorical:
            return int(number) if trial_distribution == distribution else None
        if not distribution.low <= number <= distribution.high:
            return None
        if self.has_dynamic_range:
            return compute_fraction(distribution, number)
        if self.count_indices():
            return round((number - distribution.low) / distribution.step)
        return round(number) if isinstance(distribution, IntDistribution) else float(number)

    def decode(self, gene: Any) -> Any:
        """Inverts `encode`. With a dynamic range, it returns the fraction."""
        if self.is_categorical or not self.count_indices():
            return gene
        return min(self.distribution.low + gene * self.distribution.step, self.distribution.high)

    def get_default_gene(self) -> Any:
        """Returns the gene for a trial that lacks the parameter: the middle of its range."""
        if self.has_dynamic_range:
            return 0.5
        if index_count := self.count_indices():
            return index_count // 2
        return interpolate_range(self.distribution, 0.5)


def to_number(distribution: Any, value: Any) -> Any:
    """Converts a value to Optuna's internal form, but keeps an integer exact."""
    if isinstance(distribution, CategoricalDistribution):
        return int(distribution.to_internal_repr(value))
    return value


def compute_fraction(distribution: Any, value: float) -> float:
    """Returns the position of `value` in a numeric distribution's range, from 0 to 1."""
    transform, low, high = _get_scale(distribution)
    return (transform(value) - low) / (high - low) if high > low else 0.5


def interpolate_range(distribution: Any, fraction: float) -> Any:
    """Returns the value of a numeric distribution at `fraction` of its range."""
    _, low, high = _get_scale(distribution)
    value = low * (1 - fraction) + high * fraction
    value = math.exp(value) if distribution.log else value
    if step := distribution.step:
        value = distribution.low + round((value - distribution.low) / step) * step
    return min(max(value, distribution.low), distribution.high)


def _get_scale(distribution: Any) -> tuple[Callable[[float], float], float, float]:
    """Returns a transform to the scale on which values are uniform, and the range on that scale."""
    transform: Callable[[float], float] = math.log if distribution.log else float
    margin = (distribution.step or 0) / 2
    return transform, transform(distribution.low - margin), transform(distribution.high + margin)
