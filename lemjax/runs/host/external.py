"""`lj.external`, which marks an objective as plain Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from lemjax.runs.config import check_seconds, check_worker_count
from lemjax.runs.host.executors import is_executor
from lemjax.runs.objective import Noisy, check_callable
from lemjax.utils.validation import InputError, check_bool, check_choice


@dataclass(frozen=True)
class External:
    """An objective that JAX does not trace. Its fields are the arguments of `lj.external`."""

    function: Callable
    executor: Any
    batched: bool
    noisy: bool
    workers: int | None
    timeout: float | None
    on_error: str

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def external(
    function: Callable,
    executor: Any = None,
    batched: bool = False,
    noisy: bool = False,
    *,
    workers: int | None = None,
    timeout: float | None = None,
    on_error: Literal["raise", "fail"] = "raise",
) -> External:
    """Marks an objective as plain Python, such as a simulator, so that JAX does not trace it.

    The search then runs on the CPU in float64, and `constraints=` is plain Python too. With an
    `executor`, a new point starts whenever a worker is free, so the result depends on the order in
    which evaluations finish. A run with `batch_size` is synchronous and reproducible instead.

    Args:
        function: `f(x, *args)`, where `x` holds float64 reals, integers and the labels themselves.
            It returns a value or an `lj.Outcome`, and NaN for a failed evaluation.
        executor: A `concurrent.futures.Executor` or a `pebble.ProcessPool`, or None to call
            `function` in this thread.
        batched: Whether `function` takes many points, stacked on a first axis, and returns a value
            for each. With an `executor`, batches are synchronous, and have a part for each worker.
        noisy: Whether a point's value varies between evaluations. If not, a trial evaluates no
            point twice. `function` takes no key; otherwise it is treated as by `lj.noisy`.
        workers: The number of calls in flight. By default it is the size of `executor` if that can
            be read, or else `batch_size` or the number of CPUs.
        timeout: The seconds after which a call counts as a failed evaluation. It needs an
            `executor`. Only `pebble.ProcessPool` stops the call; in any other, the call holds its
            worker until it returns.
        on_error: With "raise", an exception from `function` or the death of a worker ends the run.
            The exception's `point` is then the cause, and its `evaluated` holds the evaluations so
            far, which `initial=` accepts. With "fail", it counts as a failed evaluation, and its
            text is in `result.evaluated.errors`.

    Returns:
        An objective for `lj.minimize`, `lj.maximize` or `lj.pareto`. Calling it calls `function`.

    Raises:
        InputError: If `function` is not callable or is already wrapped, or if another argument
            is invalid.

    Example:
        ```python
        def simulate(point):
            return abs(point["length"] - 1) + (2 if point["metal"] == "cu" else 1)


        space = {"length": lj.Real(0.1, 2), "metal": lj.Categorical(["al", "cu"])}
        result = lj.minimize(lj.external(simulate), space, algorithm=lj.GA(), budget=200)
        print(result.x, len(result.evaluated))
        ```
    """
    if isinstance(function, Noisy | External):
        raise InputError("lj.external takes the plain function; for noise, pass noisy=True.")
    if executor is not None and not is_executor(executor):
        raise InputError(
            f"executor is {executor!r:.60}; use a concurrent.futures.Executor or a "
            "pebble.ProcessPool. With Dask, that is client.get_executor()."
        )
    check_callable("lj.external's argument", function)
    for name, value in (("workers", workers), ("timeout", timeout)):
        if value is not None and executor is None:
            raise InputError(
                f"{name} is {value!r:.60}, which needs an executor; pass one, such as "
                "concurrent.futures.ThreadPoolExecutor(4) or pebble.ProcessPool(4)."
            )
    return External(
        function,
        executor,
        check_bool("batched", batched),
        check_bool("noisy", noisy),
        None if workers is None else check_worker_count(workers),
        None if timeout is None else check_seconds("timeout", timeout),
        check_choice("on_error", on_error, ("raise", "fail")),
    )
