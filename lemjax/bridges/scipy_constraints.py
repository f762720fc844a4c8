"""SciPy's constraints, as inequalities g(x) ≤ 0 and equalities h(x) = 0."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from lemjax.utils.validation import InputError

type _Entries = Float[np.ndarray, " entries"]


@dataclass(frozen=True, eq=False)
class ScipyConstraint:
    """The condition `low <= function(x) <= high`, of which only the entries in `mask` apply."""

    function: Callable
    low: Float[np.ndarray, " #entries"]
    high: Float[np.ndarray, " #entries"]
    mask: Bool[np.ndarray, " #entries"]

    @property
    def has_equalities(self) -> bool:
        return bool((self.mask & (self.low == self.high)).any())

    def compute_values(self, x: Float[np.ndarray, " dimensions"]) -> tuple[_Entries, _Entries]:
        """Returns the inequalities and the equalities."""
        value = np.ravel(self.function(x.copy()))  # the function may modify its argument
        if len(self.low) not in (1, len(value)) and len(value) != 1:
            raise InputError(
                f"A constraint returned {len(value)} values, but its lb and ub have "
                f"{len(self.low)}; give one bound for each value."
            )
        value, low, high, mask = np.broadcast_arrays(value, self.low, self.high, self.mask)
        is_equality, is_inequality = mask & (low == high), mask & (low != high)
        # Each side is an inequality of its own, since their maximum would not be smooth.
        has_low, has_high = is_inequality & (low > -np.inf), is_inequality & (high < np.inf)
        sides = low[has_low] - value[has_low], value[has_high] - high[has_high]
        return np.concatenate(sides), value[is_equality] - low[is_equality]


def parse_constraints(constraints: Any) -> tuple[list[ScipyConstraint], list[ScipyConstraint]]:
    """Returns the entries of SciPy's `constraints` that have `keep_feasible`, and the others."""
    a_priori, ordinary = [], []
    for constraint in constraints if isinstance(constraints, list | tuple) else [constraints]:
        if constraint is None:
            continue
        function, *fields = _read_constraint(constraint)
        low, high, keep_feasible = np.broadcast_arrays(*map(np.ravel, fields))
        low, high, is_a_priori = low.astype(float), high.astype(float), keep_feasible.astype(bool)
        if np.isnan(low).any() or np.isnan(high).any():
            raise InputError("A constraint's lb or ub is NaN or None; use ±np.inf for no bound.")
        if is_a_priori.any():
            a_priori.append(ScipyConstraint(function, low, high, is_a_priori))
        if not is_a_priori.all():
            ordinary.append(ScipyConstraint(function, low, high, ~is_a_priori))
    return a_priori, ordinary


def compute_constraint_values(
    constraints: list[ScipyConstraint], x: Float[np.ndarray, " dimensions"]
) -> tuple[_Entries, _Entries]:
    """Returns the inequalities and the equalities of all `constraints`."""
    pairs = [(np.zeros(0), np.zeros(0))] + [c.compute_values(x) for c in constraints]
    inequalities, equalities = map(np.concatenate, zip(*pairs, strict=True))
    return inequalities, equalities


def _read_constraint(constraint: Any) -> tuple[Callable, Any, Any, Any]:
    """Returns the function, `lb`, `ub` and `keep_feasible` of any of SciPy's constraints."""
    if not isinstance(constraint, dict):
        function = (lambda x: constraint.A @ x) if hasattr(constraint, "A") else constraint.fun
        return function, constraint.lb, constraint.ub, constraint.keep_feasible
    constraint_type = str(constraint.get("type")).lower()
    if constraint_type not in ("eq", "ineq"):
        raise InputError(f"A constraint's type is {constraint_type!r}; use 'eq' or 'ineq'.")
    high = 0 if constraint_type == "eq" else np.inf
    return lambda x: constraint["fun"](x, *constraint.get("args", ())), 0, high, False
