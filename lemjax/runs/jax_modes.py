"""The thread-local JAX settings under which runs execute. None changes a global setting."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from lemjax.runs.machine import get_cpu_device, get_default_device


@contextlib.contextmanager
def use_standard_promotion() -> Iterator[None]:
    """Allows NumPy's broadcasting and type promotion, which a user may have disabled."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def use_host_mode() -> Iterator[None]:
    """Selects float64 on the CPU, for host-driven runs. Call user functions outside it."""
    with jax.enable_x64(True), jax.default_device(get_cpu_device()), use_standard_promotion():
        yield


def bind_current_mode(function: Callable) -> Callable:
    """Binds `function` to the current x64 setting and device, which threads do not inherit."""
    is_x64, device = jax.config.jax_enable_x64, get_default_device()  # type: ignore[attr-defined]

    def call_in_mode(*inputs: Any) -> Any:
        with jax.enable_x64(is_x64), jax.default_device(device), use_standard_promotion():
            return function(*inputs)

    return call_in_mode
