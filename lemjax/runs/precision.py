"""Chooses float32 or float64 for a traced run, without changing JAX's global settings."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from lemjax.results.front import Front, Fronts
from lemjax.runs import compilation, machine
from lemjax.runs.config import MonitorConfig, RunConfig
from lemjax.runs.jax_modes import bind_current_mode
from lemjax.runs.traced.run import TracedRun
from lemjax.runs.traced.transformed import is_transformed, sample_losses
from lemjax.utils.validation import InputError, PrecisionError, needs_float64

_QUANTIZED_BITS = 13  # what float32 keeps of numbers that span FLOAT32_SPREAD of their magnitude


class PreciseRun:
    """A `TracedRun` in float32, or in float64 if its bounds, `args` or values require that.

    Bounds and `args` are checked on construction. Sampling the objective's values takes a
    compilation, so a plain call first runs in float32, samples them only if its result looks
    rounded, and is then repeated. A run with a checkpoint, a callback or `max_time` cannot be
    repeated, and samples them first.

    Attributes:
        is_x64: Whether the run uses float64. It is final after `settle_precision`.
    """

    _run: Any = None  # a `TracedRun`, or None while its traces are released

    def __init__(
        self,
        objective: Callable,
        args: tuple,
        config: RunConfig,
        monitor_config: MonitorConfig,
        stored_kind: str | None = None,
    ) -> None:
        """`stored_kind` is the "kind of run" of a file to resume, whose float type is kept."""
        if (callback := monitor_config.callback) is not None and not is_transformed(args):
            # A callback keeps the user's own float type.
            monitor_config = replace(monitor_config, callback=bind_current_mode(callback))
        self._build_run = functools.partial(TracedRun, objective, args, config, monitor_config)
        self._traceable_inputs = args, config.seed
        self._is_repeatable = (monitor_config.checkpoint, callback, config.max_time) == (None,) * 3
        self._must_clear_caches = False
        self.is_x64 = jnp.result_type(float) == np.float64
        self._is_settled = self.is_x64 or bool(stored_kind)
        if reason := self._build_in_current_precision(args, stored_kind):
            self._switch_to_float64(reason)
        self._is_settled |= is_transformed(self._run.loop)

    def settle_precision(self) -> TracedRun:
        """Samples the values if needed, and returns the run to use under `enable_x64(is_x64)`."""
        if not self._is_settled:
            self._is_settled = True
            # A host callback inside the objective declares its own dtypes.
            has_host_callback = self._run.loop.objective.program.code.callbacks
            if not has_host_callback and self._has_rounded_values():
                self._switch_to_float64("float32 cannot distinguish the objective's values.")
        return self._run

    def run(self) -> Any:
        """Returns the result of `TracedRun.run`. It can be called once."""
        try:
            if self._is_repeatable and not self._is_settled:
                result = self._run.run()
                if _looks_rounded(result):
                    self.settle_precision()
                if not self.is_x64:
                    return result
            self.settle_precision()
            with jax.enable_x64(self.is_x64):
                return self._run.run()
        finally:
            self._release_run()

    def _build_in_current_precision(self, args: tuple, stored_kind: str | None) -> str | None:
        """Returns the reason if the stored run, the bounds or `args` require more precision."""
        if "float64" in (stored_kind or "") and not self.is_x64:
            return "The saved run is in float64."
        try:
            self._run = self._build_run()
            if not self._is_settled:
                self._run.spec.space.layout.check_resolution()
                _check_argument_resolution(args)
        except PrecisionError as error:
            return str(error)
        return None

    def _has_rounded_values(self) -> bool:
        """Compares samples in both precisions. If they are not rounded, the run stays float32."""
        samples32 = self._sample_losses()
        is_suspect = any(map(_may_be_rounded, samples32))
        is_quantized32 = list(map(_is_quantized, samples32))
        may_cancel_digits = not self._run.spec.noisy and any(is_quantized32)
        if not (is_suspect or may_cancel_digits):
            return False
        try:
            # Integer values are quantized too, and so common that they must not clear any cache.
            self._build_in_float64(may_clear_caches=is_suspect)
            with jax.enable_x64(True):
                samples64 = self._sample_losses()
            is_rounded = any(map(needs_float64, samples64)) or (
                may_cancel_digits and list(map(_is_quantized, samples64)) != is_quantized32
            )
        except (TypeError, InputError, jax.errors.JaxRuntimeError):
            # The objective supports only float32, so nothing shows that ties are due to rounding.
            is_rounded = False
        if not is_rounded:
            self._release_run()
            self._run = self._build_run()
        return is_rounded

    def _sample_losses(self) -> Float[np.ndarray, "objectives samples"]:
        return np.asarray(sample_losses(self._run.loop.objective, self._run.spec.space))

    def _switch_to_float64(self, reason: str) -> None:
        def build_error(obstacle: str) -> InputError:
            return InputError(
                f"{reason} The run needs float64, but {obstacle}. Shift or rescale the problem, or "
                "use lj.external, which always has float64."
            )

        if self.is_x64:
            raise InputError(reason)
        if is_transformed(self._traceable_inputs):
            raise build_error("under jit or vmap only jax_enable_x64 can provide it")
        if machine.get_default_device().platform == "tpu":
            raise build_error("a TPU does not support it")
        try:
            self._build_in_float64()
        except TypeError as error:
            raise build_error("the objective raises TypeError on it") from error
        if self._run.loop.objective.returns_float32:
            self._release_run()
            raise build_error("the objective returns float32 for float64 input")
        self.is_x64 = self._is_settled = True

    def _build_in_float64(self, may_clear_caches: bool = True) -> None:
        # JAX reuses its conversion of a NumPy array while any trace holds it, whatever x64 is. So
        # if the objective closes over one, the caches are cleared before and after the run.
        with jax.enable_x64(True):
            if not may_clear_caches:
                self._run = self._build_run()
                return
            with contextlib.suppress(TypeError):  # which a stale float32 conversion may cause
                self._run = self._build_run()
                if not self._run.loop.objective.program.has_numpy_constant():
                    return
            self._run, self._must_clear_caches = None, True
            compilation.release_programs()
            self._run = self._build_run()

    def _release_run(self) -> None:
        self._run = None
        if self._must_clear_caches:
            self._must_clear_caches = False
            compilation.release_programs()


def _may_be_rounded(values: Float[np.ndarray, " samples"]) -> bool:
    return len(set(values[np.isfinite(values)])) < 2 or needs_float64(values)


def _is_quantized(values: Float[np.ndarray, " samples"]) -> bool:
    """Whether the values lie on a coarse grid, as integers do, and sums that cancel digits."""
    finite = np.asarray(values[np.isfinite(values)], float)
    spacing = np.ldexp(1.0, np.frexp(np.ptp(finite) if len(finite) else 0)[1] - _QUANTIZED_BITS)
    return not np.any(finite % spacing)


def _check_argument_resolution(args: tuple) -> None:
    for leaf in jax.tree.leaves(args):
        is_float64 = isinstance(leaf, float) or getattr(leaf, "dtype", None) == np.float64
        if is_float64 and needs_float64(np.asarray(leaf)):
            raise PrecisionError("args holds numbers that float32 cannot represent or distinguish.")


def _looks_rounded(result: Any) -> bool:
    """Whether the first trial's values span so little that rounding may have decided the run."""
    if isinstance(result, Front | Fronts):
        series = (result[0] if isinstance(result, Fronts) else result).values.T
    else:
        series = np.atleast_2d(result.history.best)[:1]
    return any(_may_be_rounded(values) or _is_quantized(values) for values in series)
