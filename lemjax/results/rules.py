"""Learned rules, in the user's own names, units and labels."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np
from jaxtyping import Int

from lemjax.learners.rule_set import RuleLog, RuleSet
from lemjax.spaces.attributes import decode_attributes, list_attribute_groups
from lemjax.spaces.base import Block, VariableSpec
from lemjax.spaces.categorical import Categorical, Ordinal
from lemjax.spaces.layout import Slot
from lemjax.spaces.space import Space
from lemjax.utils.tree import tree_index

_MAX_PRINTED_OPTIONS = 6  # beyond it a condition prints the excluded options, if they are fewer
_MAX_PRINTED_EARLIER_RULES = 6  # for each earlier generation


@dataclass(frozen=True, repr=False)
class Condition:
    """A restriction of one variable, or one element of it, to an interval or a set of options.

    It prints as `[x = 2.41..3.49]` or `[material = steel or brass]`.

    Attributes:
        name: The variable, element or feature, such as `length`, `pipe.width` or `x[2]`.
        low: The inclusive lower bound, or an `Ordinal`'s first allowed option. None for a
            `Categorical`.
        high: The inclusive upper bound, or an `Ordinal`'s last allowed option. None for a
            `Categorical`.
        options: The allowed options of an `Ordinal` or a `Categorical`. None for a number.
    """

    name: str
    low: Any
    high: Any
    options: tuple | None
    _excluded_options: tuple = ()  # of a Categorical

    def __repr__(self) -> str:
        allowed, excluded = self.options or (), self._excluded_options
        if excluded and len(allowed) > max(len(excluded), _MAX_PRINTED_OPTIONS):
            return f"[{self.name} is not {' or '.join(map(str, excluded))}]"
        if excluded:
            return f"[{self.name} = {' or '.join(map(str, allowed))}]"
        bounds = [str(self.low), str(self.high)]
        if self.options is None and isinstance(self.low, float):
            bounds = _format_bounds(self.low, self.high)
        return f"[{self.name} = {'..'.join(dict.fromkeys(bounds))}]"


@dataclass(frozen=True, repr=False)
class Rule:
    """A conjunction of conditions that separates the good examples, H, from the bad ones, L.

    Attributes:
        conditions: The conditions, all of which hold for a point that the rule covers.
        high: The number of H examples that it covers.
        low: The number of L examples that it covers.
    """

    conditions: tuple[Condition, ...]
    high: int
    low: int

    def __repr__(self) -> str:
        premise = " & ".join(map(repr, self.conditions)) or "[anything]"
        return f"{premise}  ({self.high} H, {self.low} L)"


@dataclass(frozen=True, eq=False, repr=False)
class Rules(Sequence[Rule]):
    """The rules of one generation: a sequence of `Rule`, by descending coverage of H examples.

    It prints one rule per line, after the leading rules of `earlier`, which show how the search
    narrowed. `lj.analysis.plot_rules` draws it.

    Attributes:
        generation: The generation in which the rules were learned, or None if there are none.
        space: The space whose variables the rules refer to.
        earlier: The rules of generations 0, 1, 2, 4, 8 and so on before `generation`, keyed by
            generation. It is empty by default, and in those earlier rules themselves.

    Example:
        ```python
        algorithm = lj.GA(learner=lj.Tree())
        result = lj.minimize(lambda x: x @ x, lj.Real(-5, 5, 2), algorithm=algorithm, budget=500)
        for rule in result.rules:
            print(rule.high, [(c.name, c.low, c.high) for c in rule.conditions])
        ```
    """

    _rules: tuple[Rule, ...]
    generation: int | None
    space: Space
    earlier: Mapping[int, "Rules"] = field(default_factory=dict)

    @staticmethod
    def from_log(log: RuleLog, space: Space) -> "Rules":
        """Decodes the rules that an algorithm has logged.

        Args:
            log: One trial's log, as `Algorithm.learned` returns it, converted to NumPy arrays.
            space: The space that the algorithm searched.

        Returns:
            The log's latest rules, with the others in `earlier`.
        """
        decoder = _RuleDecoder(space)
        entries = [
            (decoder.decode_rules(tree_index(log.rules, index)), generation)
            for index, generation in enumerate(log.generations.tolist())
        ]
        latest_rules, latest_generation = entries[-1]  # an unused entry has a negative generation
        earlier = {
            generation: Rules(rules, generation, space)
            for rules, generation in entries
            if 0 <= generation < latest_generation
        }
        generation = latest_generation if latest_generation >= 0 else None
        return Rules(latest_rules, generation, space, earlier)

    def __len__(self) -> int:
        """Returns the number of rules."""
        return len(self._rules)

    @overload
    def __getitem__(self, index: int) -> Rule: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Rule]: ...

    def __getitem__(self, index: int | slice) -> Rule | Sequence[Rule]:
        """Returns the rule at `index`, or a tuple of rules for a slice."""
        return self._rules[index]

    def __repr__(self) -> str:
        if not self:
            return "No rules were learned."
        earlier = [rules._format(_MAX_PRINTED_EARLIER_RULES) for rules in self.earlier.values()]
        return "\n".join([*earlier, self._format(len(self))])

    def _format(self, max_rule_count: int) -> str:
        lines = [f"Generation {self.generation}", *(f"  {rule}" for rule in self[:max_rule_count])]
        if len(self) > max_rule_count:
            lines.append(f"  and {len(self) - max_rule_count} more")
        return "\n".join(lines)


def format_variable_name(slot: Slot) -> str:
    """Returns a variable's path in the space, such as `length`, `pipe.width` or `x`."""
    name = re.sub(r"\[(['\"])(.*?)\1\]", r".\2", slot.name.removeprefix("space"))
    return name[1:] if name.startswith(".") else "x" + name


def format_element_name(name: str, shape: tuple[int, ...], flat_index: int) -> str:
    """Returns the name of one element of a variable, such as `x[1, 2]`."""
    return name + (str([int(i) for i in np.unravel_index(flat_index, shape)]) if shape else "")


class _NamedVariable(NamedTuple):
    """A variable that rules can refer to, or a feature of a user's `lj.Variable`."""

    name: str
    variable: VariableSpec
    block: Block
    slot_index: int


def _list_named_variables(space: Space) -> Iterator[_NamedVariable]:
    """Yields them in the order of the attributes."""
    slot: Any
    for block, block_index, feature_index in list_attribute_groups(space, features=True):
        for slot_index, slot in enumerate(space.layout.slots):
            if slot.block_index != block_index:
                continue
            if feature_index is None:
                yield _NamedVariable(format_variable_name(slot), slot.variable, block, slot_index)
            else:
                prefix = "" if slot.name == "space" else format_variable_name(slot) + "."
                for name, feature in slot.variable.feature_groups[feature_index].items():
                    yield _NamedVariable(f"{prefix}{name}", feature, block, slot_index)


class _RuleDecoder:
    """Converts a `RuleSet`, which holds attribute indices and integer codes, to `Rule`s."""

    def __init__(self, space: Space) -> None:
        self._slots = space.layout.slots
        self._variables = list(_list_named_variables(space))
        sizes = (math.prod(named.variable.shape) for named in self._variables)
        self._offsets = np.cumsum([0, *sizes])  # the first attribute of each variable

    def decode_rules(self, rule_set: RuleSet) -> tuple[Rule, ...]:
        order = np.argsort(-rule_set.high, kind="stable")[: np.count_nonzero(rule_set.high)]
        return tuple(self._decode_rule(tree_index(rule_set, index)) for index in order)

    def _decode_rule(self, rule: RuleSet) -> Rule:
        bounds = np.stack([rule.lower, rule.upper], axis=1)
        slot_indices = {
            attribute: self._variables[self._find_variable(attribute)].slot_index
            for attribute in np.unique(rule.attribute[rule.attribute >= 0]).tolist()
        }
        # By slot. For a `Categorical`, each of these codes is an option that the rule excludes.
        codes = {i: rule.lower[rule.attribute == a].tolist() for a, i in slot_indices.items()}
        conditions = (
            self._decode_condition(attribute, bounds[rule.attribute == attribute])
            for attribute in sorted(slot_indices, key=slot_indices.__getitem__)
            if not self._is_in_excluded_branch(slot_indices[attribute], codes)
        )
        return Rule(tuple(conditions), int(rule.high), int(rule.low))

    def _is_in_excluded_branch(self, slot_index: int, codes: Mapping[int, list[int]]) -> bool:
        """Whether a variable is inactive wherever the rule holds, so that its condition is void."""
        if (guard := self._slots[slot_index].guard) is None:
            return False
        is_excluded = set(guard.genes) <= set(codes.get(guard.selector_index, ()))
        return is_excluded or self._is_in_excluded_branch(guard.selector_index, codes)

    def _find_variable(self, attribute: int) -> int:
        return int(np.searchsorted(self._offsets, attribute, side="right")) - 1

    def _decode_condition(self, attribute: int, bounds: Int[np.ndarray, "rows 2"]) -> Condition:
        """`bounds` has one row, or for a `Categorical` a row for each excluded option."""
        index = self._find_variable(attribute)
        name, variable, block, _ = self._variables[index]
        name = format_element_name(name, variable.shape, attribute - self._offsets[index])
        if isinstance(variable, Categorical):
            excluded, options = set(bounds[:, 0].tolist()), variable.options.values
            allowed = tuple(option for i, option in enumerate(options) if i not in excluded)
            return Condition(name, None, None, allowed, tuple(options[i] for i in sorted(excluded)))
        low, high = decode_attributes(block, bounds[0], np).tolist()
        if isinstance(variable, Ordinal):
            allowed = variable.options.values[low : high + 1]
            return Condition(name, allowed[0], allowed[-1], allowed)
        return Condition(name, low, high, None)


def _format_bounds(low: float, high: float) -> list[str]:
    """Formats both bounds with enough digits to resolve a tenth of the interval's width."""
    magnitude, width = max(abs(low), abs(high)), high - low
    digits = max(3, 2 + math.ceil(math.log10(magnitude / width))) if 0 < width < math.inf else 7
    return [f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}" for value in (low, high)]
