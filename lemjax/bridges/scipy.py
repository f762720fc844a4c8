"""A custom `method` for `scipy.optimize.minimize`."""

__lazy_modules__ = ["lemjax.runs.api", "lemjax.runs.host.external"]

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from lemjax.algorithms.base import Algorithm
from lemjax.bridges.scipy_constraints import compute_constraint_values, parse_constraints
from lemjax.results.result import Result
from lemjax.results.status import Status
from lemjax.runs.api import minimize
from lemjax.runs.host.external import external
from lemjax.runs.objective import Outcome
from lemjax.spaces.scaling import infer_scales
from lemjax.spaces.unbounded import CentredReal
from lemjax.spaces.validation import check_real_array
from lemjax.utils.validation import InputError

_MAX_HALF_WIDTH = 1e6  # of a bounded variable, in multiples of `scale` or of |x0|
_CALLBACK_STOP_STATUS = 99  # as in SciPy's own methods

type _Vector = Float[np.ndarray, " dimensions"]


def scipy_method(
    fun: Callable,
    x0: Any,
    args: tuple = (),
    *,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable | None = None,
    maxfev: int | None = None,
    maxiter: int | None = None,
    target: float | None = None,
    algorithm: Algorithm | None = None,
    seed: Any = 0,
    scale: ArrayLike | None = None,
    equality_tolerance: float = 1e-4,
    disp: bool = False,
    **other_options: Any,
) -> Any:
    """Runs lemjax when it is passed as the `method` of `scipy.optimize.minimize`.

    Pass the arguments from `maxfev` on in SciPy's `options`. `fun` is called as plain Python, and
    no derivatives are used.

    Args:
        fun: The objective, called as `fun(x, *args)` with a float64 vector.
        x0: The initial point. It is clipped to the bounds and evaluated first.
        args: Extra arguments of `fun`.
        bounds: A `scipy.optimize.Bounds`, or a `(low, high)` pair for each variable, in which None
            is no bound. `fun` is never called outside them.
        constraints: A constraint or a list of them: a `LinearConstraint`, a `NonlinearConstraint`
            or SciPy's dict. An entry with `lb == ub` is an equality. `fun` is never called where a
            `keep_feasible` constraint is violated.
        callback: Called with the best point after each round, as `callback(x)` or
            `callback(intermediate_result)`. It raises `StopIteration` to stop the run.
        maxfev: The `budget` of `lj.minimize`: the maximum number of evaluations.
        maxiter: The maximum number of generations.
        target: The objective value at which to stop.
        algorithm: By default `lj.LEM()`.
        seed: An integer or a JAX key.
        scale: The initial standard deviation of variables that lack a bound, as a number or a
            vector. With None it is that of `lj.around(x0)`, which is 1 unless `x0` is large or
            badly scaled. A variable also counts as lacking a bound if half its range exceeds a
            million times both `abs(x0)` and `scale`, or 1 without `scale`.
        equality_tolerance: The largest absolute residual that satisfies an equality constraint.
        disp: Whether to show a progress bar.
        **other_options: Ignored. Any but `jac`, `hess` and `hessp` gives an `OptimizeWarning`.

    Returns:
        A `scipy.optimize.OptimizeResult` with `x`, `fun`, `success`, `status`, `message`, `maxcv`,
        `nfev` and `nit`. `success` means that `x` is feasible and that no callback stopped the run.

    Raises:
        InputError: If `bounds` or `scale` does not match `x0`, or a constraint's type is unknown.

    Example:
        ```python
        from scipy.optimize import minimize, rosen

        options = {"algorithm": lj.GA(), "maxfev": 500}
        result = minimize(rosen, np.zeros(2), method=lj.scipy_method, options=options)
        print(result.x, result.fun)
        ```
    """
    from scipy import optimize  # slow to import

    for name in sorted(other_options.keys() - {"jac", "hess", "hessp"}):
        warnings.warn(f"lemjax ignores the option {name}.", optimize.OptimizeWarning, stacklevel=3)
    problem = _ScipyProblem(x0, bounds, scale, constraints, equality_tolerance)

    def evaluate_point(point: _Vector) -> Outcome:
        value = fun(problem.to_vector(point), *args)
        return Outcome(
            value, *compute_constraint_values(problem.ordinary, problem.to_vector(point))
        )

    def compute_inequalities(point: _Vector) -> Float[np.ndarray, " entries"]:
        return compute_constraint_values(problem.a_priori, problem.to_vector(point))[0]

    def compute_equalities(point: _Vector) -> Float[np.ndarray, " entries"]:
        return compute_constraint_values(problem.a_priori, problem.to_vector(point))[1]

    def run_callback(result: Result) -> bool:
        assert callback is not None
        try:
            if _get_parameter_names(callback) == ["intermediate_result"]:
                callback(intermediate_result=problem.to_scipy_result(result))
            else:
                callback(problem.to_vector(result.x))
        except StopIteration:
            return True
        return False

    result = minimize(
        external(evaluate_point),
        problem.space,
        algorithm=algorithm,
        budget=maxfev,
        generations=maxiter,
        target=target,
        constraints=compute_inequalities if problem.a_priori else None,
        equalities=compute_equalities if any(c.has_equalities for c in problem.a_priori) else None,
        equality_tolerance=equality_tolerance,
        initial=[problem.initial_point],
        seed=seed,
        progress=bool(disp),
        callback=callback and run_callback,
    )
    return problem.to_scipy_result(result)


class _ScipyProblem:
    """SciPy's variables and constraints in lemjax's terms.

    Attributes:
        initial_point: `x0` within the bounds.
        space: One variable for the whole vector.
        a_priori: The constraints with `keep_feasible`, which are checked before `fun` is called.
        ordinary: The others. They go in the `Outcome`, so that `x0` may violate them.
    """

    def __init__(
        self,
        x0: Any,
        bounds: Any,
        scale: ArrayLike | None,
        constraints: Any,
        equality_tolerance: float,
    ) -> None:
        self._low, self._high = _parse_bounds(bounds, len(x0))
        self.initial_point = self.to_vector(np.asarray(x0, float))
        self.space = _build_variable(self._low, self._high, self.initial_point, scale)
        self.a_priori, self.ordinary = parse_constraints(constraints)
        self._equality_tolerance = equality_tolerance

    def to_vector(self, point: _Vector) -> _Vector:
        """Returns a copy within all bounds, including the distant ones that `space` omits."""
        return np.clip(point, self._low, self._high)

    def to_scipy_result(self, result: Result) -> Any:
        from scipy import optimize  # slow to import

        x, is_stopped = self.to_vector(result.x), result.status == Status.STOPPED
        is_success = result.feasible and not is_stopped
        suffix = " No point satisfied the constraints." if result.violation > 0 else ""
        inequalities, equalities = compute_constraint_values(self.a_priori + self.ordinary, x)
        excess = np.append(inequalities, abs(equalities) - self._equality_tolerance)
        return optimize.OptimizeResult(
            x=x,
            fun=float(result.value),
            success=is_success,
            status=_CALLBACK_STOP_STATUS if is_stopped else int(not is_success),
            maxcv=float(excess.max(initial=0)),
            message=result.status.message + suffix,
            nfev=result.evaluations,
            nit=result.generations,
        )


def _get_parameter_names(function: Callable) -> list[str]:
    # Annotations are not evaluated, since they may name what only a type checker imports.
    if sys.version_info < (3, 14):
        return list(inspect.signature(function).parameters)
    import annotationlib

    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return list(signature.parameters)


def _parse_bounds(bounds: Any, dimension_count: int) -> tuple[_Vector, _Vector]:
    """Returns the lower and the upper bounds, which are infinite where there are none."""
    if bounds is None or hasattr(bounds, "lb"):
        sides: tuple = getattr(bounds, "lb", -np.inf), getattr(bounds, "ub", np.inf)
    else:
        sides = tuple(np.array(bounds, float).reshape(-1, 2).T)  # None becomes NaN
    if any(np.size(side) not in (1, dimension_count) for side in sides):
        raise InputError(f"bounds must have a pair for each of x0's {dimension_count} entries.")
    low, high = (np.broadcast_to(np.asarray(side, float), dimension_count) for side in sides)
    return np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)


def _build_variable(
    low: _Vector, high: _Vector, x0: _Vector, scale: ArrayLike | None
) -> CentredReal:
    """Returns the search space, in which distant bounds are infinite."""
    if not np.isfinite(x0).all():
        raise InputError(f"x0 has the entry {x0[~np.isfinite(x0)][0]}; use finite numbers.")
    scales = check_real_array("scale", 1.0 if scale is None else scale)
    if scales.shape not in ((), (1,), x0.shape) or not (np.isfinite(scales) & (scales >= 0)).all():
        raise InputError(
            f"scale is {scale!r:.60}; use a finite non-negative number, or one for each of x0's "
            f"{len(x0)} entries."
        )
    # Bounds such as ±1e10 stand for none, and say nothing about the scale of the search.
    max_distance = _MAX_HALF_WIDTH * np.maximum(scales, abs(x0))
    is_unbounded = high / 2 - low / 2 > max_distance
    low = np.where(is_unbounded & (low < x0 - max_distance), -np.inf, low)
    high = np.where(is_unbounded & (high > x0 + max_distance), np.inf, high)
    if scale is None:
        (scales,) = infer_scales([x0 * is_unbounded])
    is_fixed = is_unbounded & (scales == 0)
    low, high = np.where(is_fixed, x0, (low, high))
    return CentredReal(low, high, centre=x0, scale=scales)
