"""The ask/tell interface."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from lemjax.algorithms.base import Algorithm
from lemjax.algorithms.registry import rebuild_algorithm
from lemjax.results.status import Status
from lemjax.runs.config import STOP_RULES, RunConfig, check_worker_count
from lemjax.runs.host import checkpointing
from lemjax.runs.host.asynchronous import AsynchronousDriver
from lemjax.runs.host.collector import ResultCollector
from lemjax.runs.host.setup import HostSetup
from lemjax.runs.host.verification import describe_violated_constraint, read_unverified_entries
from lemjax.runs.jax_modes import use_host_mode
from lemjax.runs.objective import Outcome
from lemjax.spaces.centring import apply_centres
from lemjax.spaces.layout import to_point_list
from lemjax.spaces.space import get_declaration
from lemjax.storage.checkpoint import Checkpoint
from lemjax.storage.fingerprint import exclude_code_keys
from lemjax.trials.score import ScoredRow
from lemjax.utils.validation import InputError, check_bool, check_integer


class Optimizer:
    """One trial whose points the caller evaluates: `ask` for points, then `tell` their values.

    It runs on the CPU in float64. A point has the structure of `space`, and holds floats, integers
    and labels.

    Args:
        space: A variable such as `lj.Real(-5, 5, shape=30)`, or any pytree of variables.
        direction: `"min"` or `"max"`.
        directions: `"min"` or `"max"` for each of two to five objectives. It replaces `direction`,
            and the result is then a `Front`, as from `lj.pareto`.
        algorithm: The algorithm, or None for `lj.LEM()`, or with `directions` for `lj.LEMMO()`.
        budget: The maximum number of evaluations. Its default is that of `lj.minimize`.
        generations: The maximum number of generations after the first population.
        target: Stop at a feasible value that is at least this good.
        patience: Stop after this many consecutive generations without an improvement.
        delta: Stop when the gap to `target` is at most this fraction of the first population's.
        max_time: Stop this many seconds after the optimizer is created or loaded.
        constraints: A priori constraints `g(x)` in plain Python, which are satisfied where all
            entries are ≤ 0. `ask` returns only points that satisfy them; if it finds none in the
            whole run, it returns the least violating one at the end.
        equalities: A priori equalities `h(x)` in plain Python, which are treated likewise.
        equality_tolerance: The distance from zero within which an equality is satisfied, also
            that of an `lj.Outcome`.
        initial: Points for the first population, or `lj.Evaluated(points, values)`.
        seed: An integer of up to 64 bits, or a JAX key.
        batch_size: The number of points that `ask` returns, or None for the rest of the round.
        noisy: Whether a point's value varies between evaluations. If so, the best point is
            requested repeatedly to estimate its mean. If not, no point with a value is requested.
        asynchronous: Whether each `ask` returns new points, however many are pending. The algorithm
            then gets the values in the order in which they are told. False by default.
        workers: The number of concurrent evaluations, to which the algorithm adapts its rounds. By
            default it is `batch_size`, or else 1.

    Raises:
        InputError: If an argument is invalid, or `algorithm` needs gradients.

    Example:
        ```python
        optimizer = lj.Optimizer(lj.Real(-5, 5, shape=3), algorithm=lj.GA(), budget=200)
        while not optimizer.done:
            points = optimizer.ask()
            optimizer.tell(points, [np.sum(x**2) for x in points])
        print(optimizer.result.x, optimizer.result.value)
        ```
    """

    def __init__(
        self,
        space: PyTree,
        direction: str | Sequence[str] = "min",
        *,
        directions: Sequence[str] | None = None,
        algorithm: Algorithm | None = None,
        budget: int | None = None,
        generations: int | None = None,
        target: float | None = None,
        patience: int | None = None,
        delta: float | None = None,
        max_time: float | None = None,
        constraints: Callable | None = None,
        equalities: Callable | None = None,
        equality_tolerance: float = 1e-4,
        initial: Any = None,
        seed: int | jax.Array = 0,
        batch_size: int | None = None,
        noisy: bool = False,
        asynchronous: bool = False,
        workers: int | None = None,
    ) -> None:
        config = RunConfig(
            space=space,
            direction=direction if directions is None else directions,
            algorithm=algorithm,
            budget=budget,
            generations=generations,
            target=target,
            patience=patience,
            delta=delta,
            max_time=max_time,
            constraints=constraints,
            equalities=equalities,
            equality_tolerance=equality_tolerance,
            initial=initial,
            seed=seed,
            batch_size=batch_size,
        )
        self._deadline = config.compute_deadline()
        self._setup = HostSetup.of(
            config,
            check_bool("noisy", noisy),
            (config.batch_size or 1) if workers is None else check_worker_count(workers),
            check_bool("asynchronous", asynchronous),
        )
        self._parallel_settings = {
            "asynchronous": self._setup.is_asynchronous,
            "workers": workers and self._setup.worker_count,
        }
        self._identity = self._setup.build_identity()
        self._driver = self._setup.start_driver(0)
        self._last_told_rows: list[bytes] | None = None

    @property
    def done(self) -> bool:
        """Whether a stop rule holds and no point is left to evaluate."""
        self._apply_deadline()
        return self._driver.status != Status.RUNNING

    @property
    def result(self) -> Any:
        """The `Result` so far, or with `directions` the `Front`. Reading it evaluates nothing."""
        self._apply_deadline()
        return ResultCollector([self._driver]).build_result()[0]

    def ask(self, count: int | None = None) -> list[Any]:
        """Returns the next points to evaluate. Until they are told, it returns the same ones.

        With `asynchronous=True`, the points are new, and are pending until they are told or
        cancelled. It returns pending points again only if there is no other to evaluate.

        Args:
            count: The number of points. By default it is `batch_size`, or if that is None, the
                rest of the algorithm's current round, or 1 with `asynchronous=True`.

        Returns:
            A list of points, which is empty once `done`. It is shorter than requested if the budget
                or the new points run out, or while a noisy best point is being reevaluated.

        Raises:
            InputError: If `count` is not a positive integer.
        """
        batch_size = self._setup.config.batch_size
        count = batch_size if count is None else check_integer("count", count, 1)
        self._last_told_rows = None
        self._apply_deadline()
        driver = self._driver
        rows = driver.ask(count)
        if not rows and isinstance(driver, AsynchronousDriver):
            rows = driver.list_awaited_rows()[: count or 1]
        return driver.decode_points(rows)

    def add_pending(self, points: Any) -> None:
        """Declares points that are being evaluated elsewhere, so that `ask` avoids them.

        Args:
            points: A list or an array of points, or one point.

        Raises:
            InputError: If a point is outside the space, or the optimizer is not asynchronous.
        """
        self._get_asynchronous_driver("add_pending").add_running(self._encode_points(points))

    def cancel(self, points: Any) -> None:
        """Withdraws pending points, which `ask` may then return again. Others are ignored.

        Args:
            points: A list or an array of points, or one point.

        Raises:
            InputError: If a point is outside the space, or the optimizer is not asynchronous.
        """
        self._get_asynchronous_driver("cancel").remove_running(self._encode_points(points))

    def tell(self, points: Any, values: Any) -> None:
        """Records the values of any number of points, in any order.

        A point that `ask` did not return counts too, and replaces one that is waiting for a value.
        With `asynchronous=True`, a pending point is accepted even beyond the budget.

        Args:
            points: A list or an array of points, or one point.
            values: A value or an `lj.Outcome` for each point, or one `lj.Outcome` of arrays. NaN
                marks a failed evaluation. With `directions`, a value is a row of numbers.

        Raises:
            InputError: If a point is outside the space, the values do not match the points, they
                exceed the budget, or the call repeats the previous `tell` without `noisy`. The
                optimizer is then unchanged.
        """
        driver, spec = self._driver, self._setup.spec
        points, values = (list(x) if isinstance(x, Iterator) else x for x in (points, values))
        points = to_point_list(points, spec.space.layout)
        raw_values = values.value if isinstance(values, Outcome) else values
        is_scalar = not isinstance(raw_values, list | tuple) and np.ndim(raw_values) == 0
        if is_scalar or (len(points) == 1 and len(raw_values) == spec.objective_count):
            values = [values]
        scores = self._setup.parser.parse_scores(values, len(points))
        if not scores:
            return
        rows = self._encode_points(points)
        self._check_told_rows(rows)
        for index, violation in driver.compute_unscreened_violations(rows).items():
            scores[index] = scores[index].add_violation(violation)
        driver.tell(rows, scores)
        self._last_told_rows = rows

    def save(self, path: str | os.PathLike, overwrite: bool = False) -> None:
        """Writes a checkpoint for `load`. Saving again to the same path appends the new values.

        Args:
            path: The checkpoint file, which is created if it does not exist.
            overwrite: Replace whatever run the file holds.

        Raises:
            InputError: If the file is not a checkpoint or is in use. Without `overwrite`, also if
                it holds another run, or evaluations that this optimizer does not have.
        """
        with contextlib.closing(Checkpoint(path)) as checkpoint:
            stored_count, identity = 0, self._identity
            if not overwrite:
                stored_count = self._count_stored_evaluations(checkpoint)
                identity = checkpoint.metadata.get("identity", {}) | identity
            with checkpoint.transaction():
                if overwrite:
                    checkpoint.clear()
                if not stored_count:
                    checkpointing.write_initial_values(checkpoint, 0, self._driver)
                settings = self._setup.build_stored_settings() | self._parallel_settings
                checkpoint.write_metadata(identity=identity, settings=settings)
                checkpointing.rewrite_journal(checkpoint, 0, self._driver, stored_count)

    @classmethod
    def load(cls, path: str | os.PathLike, space: PyTree, **settings: Any) -> "Optimizer":
        """Resumes from a file of `save`, or from the checkpoint of a one-trial external run.

        Args:
            path: The checkpoint file.
            space: The space that the run was created with.
            **settings: Keywords of `Optimizer`. Any stop rule but `max_time` replaces all the
                stored ones. A file holds no code, so pass `constraints` and `equalities` again, and
                an `algorithm` that has user code.

        Returns:
            An optimizer with the stored evaluations, which continues as the saved one would.

        Raises:
            InputError: If the file is missing or damaged, or holds a run with other settings.
        """
        with contextlib.closing(Checkpoint(path, must_exist=True)) as checkpoint:
            checkpoint.check_integrity()
            if not checkpoint.metadata:
                raise InputError(f"There is no saved run at {checkpoint.path}.")
            stored, identity = (
                checkpoint.metadata.get("settings", {}),
                checkpoint.metadata["identity"],
            )
            if (settings.keys() - {"max_time"}) & {*STOP_RULES}:
                stored = {name: value for name, value in stored.items() if name not in STOP_RULES}
            stored |= {"direction": identity["direction"], "seed": np.uint32(identity["seed"])}
            if "algorithm" not in settings:
                stored["algorithm"] = rebuild_algorithm(identity["algorithm"])
            if centres := stored.pop("centres", None):
                space = apply_centres(get_declaration(space), centres)
            optimizer = cls(space, **(stored | settings))
            del optimizer._identity["initial"]  # the stored trial already includes those points
            optimizer._verify_checkpoint(checkpoint, "pass the settings that it was saved with")
            optimizer._driver = optimizer._setup.create_driver(0)
            untold = checkpointing.restore_driver(checkpoint, 0, optimizer._driver)
        if untold:
            optimizer._driver.tell(*zip(*untold.values(), strict=True))
        return optimizer

    def _apply_deadline(self) -> None:
        if time.monotonic() >= self._deadline:
            self._driver.stop_trial(Status.MAX_TIME)

    def _encode_points(self, points: Any) -> list[bytes]:
        layout = self._setup.spec.space.layout
        if not len(points := to_point_list(points, layout)):
            return []
        with use_host_mode():
            return self._driver.stepper.codec.encode_genes(layout.encode(points))

    def _get_asynchronous_driver(self, method_name: str) -> AsynchronousDriver:
        if not isinstance(self._driver, AsynchronousDriver):
            raise InputError(f"{method_name} needs an Optimizer with asynchronous=True.")
        return self._driver

    def _verify_checkpoint(self, checkpoint: Checkpoint, remedy: str) -> None:
        """Raises `InputError` for other settings, or a stored point that is no longer feasible."""
        spec, constraints = self._setup.spec, self._setup.config.a_priori_constraints
        changes = checkpoint.find_changes(self._identity)
        is_function_missing = any(
            self._identity[key] is None for key in ("constraints", "equalities") if key in changes
        )
        if exclude_code_keys(changes) or is_function_missing:
            raise checkpoint.build_mismatch_error(changes, remedy)
        evaluations, codec = read_unverified_entries(checkpoint, 0), self._driver.stepper.codec
        if evidence := describe_violated_constraint(evaluations, codec, spec, constraints):
            raise checkpoint.build_mismatch_error(["constraints"], remedy, evidence)

    def _check_told_rows(self, rows: list[bytes]) -> None:
        spec = self._setup.spec
        if rows == self._last_told_rows and not spec.noisy:
            raise InputError("These points were already told by the last call; ask for new ones.")
        remaining = int(spec.stop.budget) - len(self._driver.log)
        if len(rows) > remaining and not self._driver.running.keys() >= set(rows):
            raise InputError(
                f"The budget has {max(remaining, 0):,} evaluations left, but points has "
                f"{len(rows):,}. Tell fewer, or save and load with a larger budget."
            )

    def _count_stored_evaluations(self, checkpoint: Checkpoint) -> int:
        """Returns how many of this run's evaluations the file's snapshot includes.

        Raises:
            InputError: If saving would discard something that the file holds.
        """
        remedy = "pass overwrite=True to replace it"
        if changes := exclude_code_keys(checkpoint.find_changes(self._identity)):
            raise checkpoint.build_mismatch_error(changes, remedy)
        snapshot = checkpoint.read_snapshot(0)
        stored_count = 0 if snapshot is None else int(snapshot["counts"][0])
        start = max(stored_count - 1, 0)
        own_keys = set(map(_to_comparison_key, self._driver.log[start:]))
        stored_keys = map(_to_comparison_key, checkpoint.read_journal(0, start).values())
        if not own_keys.issuperset(stored_keys):
            raise InputError(
                f"{checkpoint.path} holds evaluations that this optimizer does not have. Use "
                f"lj.Optimizer.load, or another path, or {remedy}."
            )
        return stored_count


def _to_comparison_key(evaluation: ScoredRow) -> str:
    """Returns text, in which NaN equals NaN. Adding 0.0 makes -0.0 equal 0.0."""
    row, score = evaluation
    return repr((row, np.add(score.value, 0.0).tolist()))
