"""What objectives and constraints may return, and its conversion to floats."""

import decimal
import math
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from lemjax.results.tables import list_children
from lemjax.utils.validation import InputError

_OUTCOME_HINT = (
    "An objective returns other data as lj.Outcome(value, aux=data), and constraints as "
    "lj.Outcome(value, constraints=g)."
)


class _OutcomeFields(NamedTuple):
    value: Any
    constraints: PyTree = None
    equalities: PyTree = None
    aux: PyTree = None


class Outcome(_OutcomeFields):
    """What an objective returns when one simulation gives constraints or other data too.

    Feasible points rank before infeasible ones, which rank by the sum of their violations. Unlike
    with `constraints=` and `equalities=`, an infeasible point counts against the budget.

    Attributes:
        value: The objective value, one for each direction of `lj.pareto`, or the residuals of
            `lj.least_squares`.
        constraints: A number, an array or any pytree of them, but not bools. The point is feasible
            if all entries are ≤ 0, and NaN is the worst violation. For a batch of points, it is an
            array with a row for each point, or a dict of such arrays. A dict needs the keyword,
            since it could be meant as `aux`. None by default.
        equalities: In the same forms. The point is feasible if all entries are within the run's
            `equality_tolerance` of zero. None by default.
        aux: Any pytree of numbers, arrays and strings, which the search ignores. `result.aux` is
            that of the best point, and `result.evaluated.aux` has every external evaluation's. For
            a batch of points, it is a list with an entry for each, or a dict of such lists or of
            arrays. None by default.

    Example:
        ```python
        def simulate(x):
            return lj.Outcome(value=jnp.sum(x**2), constraints=1 - x[0], aux={"mass": 3 * x[0]})


        result = lj.minimize(simulate, lj.Real(-5, 5, shape=3), algorithm=lj.GA(), budget=2000)
        assert result.feasible and result.x[0] >= 1 and result.aux["mass"] >= 3
        ```
    """

    __slots__ = ()

    def __new__(cls, *fields: Any, **keywords: Any) -> "Outcome":
        if len(fields) == 2 and isinstance(fields[1], Mapping) and not keywords:
            raise InputError(f"lj.Outcome(value, dict) is ambiguous. {_OUTCOME_HINT}")
        return super().__new__(cls, *fields, **keywords)

    __new__.__wrapped__ = _OutcomeFields.__new__  # type: ignore[attr-defined]  # for `help`


@dataclass(frozen=True)
class Noisy:
    """A traced objective that takes a random key. `lj.noisy` creates it."""

    function: Callable

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def noisy(function: Callable) -> Noisy:
    """Marks a traced objective as stochastic. It can be used as a decorator.

    The result's `value` is then the mean of new evaluations of the best point, and `stderr` is its
    standard error. They take a tenth of the budget, from 2 to 32 evaluations. A `target` is met
    only if such a mean is better than it by two standard errors.

    For an objective in plain Python, use `lj.external(f, noisy=True)`.

    Args:
        function: `f(x, key, *args)`. Each evaluation gets a new JAX key, from which `f` must draw
            all its random numbers.

    Returns:
        An objective for `lj.minimize` or `lj.maximize`. Calling it calls `function`.

    Raises:
        InputError: If `function` is not callable.

    Example:
        ```python
        @lj.noisy
        def measure(x, key):
            return jnp.sum(x**2) + jax.random.normal(key)


        result = lj.minimize(measure, lj.Real(-5, 5, shape=3), algorithm=lj.GA(), budget=2000)
        print(result.value, result.stderr)
        ```
    """
    return Noisy(check_callable("lj.noisy's argument", function))


def check_callable(name: str, function: Any) -> Callable:
    if not callable(function):
        raise InputError(f"{name} is {function!r:.60}; use a function.")
    return function


def check_aux(aux: PyTree) -> PyTree:
    """Returns `aux`, or raises `InputError` if it has a leaf that a checkpoint cannot store."""
    if aux is None or isinstance(aux, str | int | float | complex | jax.Array):
        return aux
    if (children := list_children(aux)) is not None:
        for _, child in children:
            check_aux(child)
        return aux
    is_array = isinstance(aux, np.ndarray | np.generic) and not aux.dtype.names
    if is_array and (not aux.dtype.hasobject or all(isinstance(entry, str) for entry in aux.flat)):
        return aux
    raise InputError(
        f"aux holds {aux!r:.60}; use numbers, arrays and strings, in dicts, lists or tuples."
    )


def parse_value(
    value: Any, objective_count: int | None, xp: ModuleType = jnp
) -> Float[Any, "*objectives"]:
    """Converts one point's value to a scalar of the array library `xp`, or a vector of several."""
    if objective_count and isinstance(value, list | tuple) and value:
        parts = [to_float_array("The objective", part, xp).ravel() for part in value]
        array = xp.concatenate(parts)
    else:
        array = to_float_array("The objective", value, xp)
    if objective_count is None and array.size != 1:
        raise InputError(
            f"The objective returned shape {array.shape}; return one number. Sum or average "
            f"several values, or find their trade-offs with lj.pareto. {_OUTCOME_HINT}"
        )
    if objective_count and xp is np and array.size == 1 and np.isnan(array).all():
        return np.full(objective_count, np.nan)  # on the host, one NaN marks a failure
    if objective_count and array.size != objective_count:
        raise InputError(
            f"The objective returned shape {array.shape}; return {objective_count} numbers, one "
            "for each direction."
        )
    return array.reshape(objective_count or ())


def flatten_constraints(constraints: PyTree, xp: ModuleType = jnp) -> Float[Any, " entries"]:
    """Converts one point's constraint values to a vector of the array library `xp`."""
    return _flatten_numbers("A constraint", constraints, xp, "≤ 0 where feasible")


def flatten_residuals(residuals: PyTree, xp: ModuleType = jnp) -> Float[Any, " entries"]:
    """Converts one point's residuals to a vector of the array library `xp`."""
    vector = _flatten_numbers("A residual", residuals, xp)
    if not len(vector):
        raise InputError(f"residuals returned {residuals!r:.60}; return at least one number.")
    return vector


def flatten_outcome(
    outcome: Outcome, tolerance: float, xp: ModuleType = jnp
) -> Float[Any, " entries"] | None:
    """Returns an outcome's constraints and equalities as inequalities; None if it has neither."""
    values = None if outcome.constraints is None else flatten_constraints(outcome.constraints, xp)
    if outcome.equalities is None:
        return values
    return _append_equalities(values, outcome.equalities, tolerance, xp)


def compute_violation(values: Float[np.ndarray, " entries"]) -> float:
    """Computes `sum_violations` for one point in NumPy, which avoids a JAX dispatch for each."""
    with np.errstate(over="ignore"):
        total = float(np.maximum(values, 0).sum())
    return total if math.isfinite(total) else sys.float_info.max


@dataclass(frozen=True)
class APrioriConstraints:
    """The functions of `constraints=` and `equalities=`, of which one may be None."""

    constraints: Callable | None
    equalities: Callable | None
    equality_tolerance: float

    def compute_values(self, point: Any, xp: ModuleType = jnp) -> Float[Any, " entries"]:
        """Returns both as one vector of inequalities."""
        values: Any = None
        if self.constraints is not None:
            values = flatten_constraints(self.constraints(point), xp)
        if self.equalities is None:
            return values
        return _append_equalities(values, self.equalities(point), self.equality_tolerance, xp)

    def compute_violations(self, points: Sequence[Any]) -> list[float]:
        """Calls the functions on the host, for each point."""
        return [compute_violation(self.compute_values(point, np)) for point in points]


def _append_equalities(
    values: Float[Any, " inequalities"] | None, equalities: PyTree, tolerance: float, xp: ModuleType
) -> Float[Any, " entries"]:
    errors = _flatten_numbers("An equality", equalities, xp, "0 where feasible")
    parts = [errors - tolerance, -errors - tolerance]
    return xp.concatenate(parts if values is None else [values, *parts])


def _flatten_numbers(
    source: str, tree: PyTree, xp: ModuleType, bool_error: str | None = None
) -> Float[Any, " entries"]:
    if xp is np and _is_plain_float64(tree):  # the common case, and a repair makes many calls
        return np.array(tree, float).ravel()
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: node is None)
    parts = [to_float_array(source, leaf, xp, bool_error).ravel() for leaf in leaves]
    return xp.concatenate([xp.zeros(0), *parts])


def _is_plain_float64(tree: PyTree) -> bool:
    if type(tree) in (list, tuple):
        return all(isinstance(entry, float) for entry in tree)
    return isinstance(tree, float) or (type(tree) is np.ndarray and tree.dtype == float)


def to_float_array(
    source: str, value: Any, xp: ModuleType, bool_error: str | None = None
) -> Float[Any, "..."]:
    """`source` is the subject of the error message if `value` is not real.

    With `bool_error`, which says what a feasible value is, bools are an error too.
    """
    if isinstance(value, numbers.Rational | decimal.Decimal) and not isinstance(value, bool):
        value = float(value)  # no dtype holds fractions, decimals or very large integers
    try:
        array = xp.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype == bool and bool_error:
        raise InputError(f"{source} is True or False; return a number that is {bool_error}.")
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (bool, jnp.integer, jnp.floating)):
        raise InputError(f"{source} returned {value!r:.60}; return a real number. {_OUTCOME_HINT}")
    return array.astype(float)
