"""Validation of the shapes, bounds and values of variables.

`Layout` prefixes each error message with the variable's path, such as `space['rate']: `.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int64, Real

from lemjax.utils.validation import InputError, PrecisionError, check_integer

MAX_GENES = 100_000_000  # per variable


def check_shape(shape: Any, *bounds: np.ndarray) -> tuple[int, ...]:
    """Returns `shape` as a tuple, or the broadcast shape of `bounds` if `shape` is None."""
    shapes = [bound.shape for bound in bounds]
    if shape is not None:
        lengths = shape if isinstance(shape, tuple | list) else (shape,)
        shapes.append(tuple(check_integer("shape", length, 1, MAX_GENES) for length in lengths))
    try:
        broadcast_shape = np.broadcast_shapes(*shapes)
    except ValueError:
        broadcast_shape = None
    if broadcast_shape is None or (shape is not None and broadcast_shape != shapes[-1]):
        target = "one shape" if shape is None else f"shape={shapes[-1]}"
        raise InputError(f"arrays of shapes {shapes[: len(bounds)]} do not broadcast to {target}.")
    check_integer("the number of entries", np.prod(broadcast_shape, dtype=float), 1, MAX_GENES)
    return broadcast_shape


def check_real_array(name: str, values: Any) -> Real[np.ndarray, "..."]:
    """Returns `values` as a NumPy array of integers or floats."""
    try:
        array = np.asarray(values)
    except (ValueError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(f"{name} must be numbers of one shape, known outside jit.") from error
    if not (jnp.issubdtype(array.dtype, jnp.integer) or jnp.issubdtype(array.dtype, jnp.floating)):
        raise InputError(f"{name} must be real numbers of at most 64 bits, not {values!r:.60}.")
    return array


def check_integer_array(
    name: str, array: Real[np.ndarray, "*shape"]
) -> Int64[np.ndarray, "*shape"]:
    """Returns `array` as int64, if its entries are integers that fit JAX's default integer type."""
    if array.dtype.kind not in "iu" and (array != np.floor(array)).any():
        raise InputError(f"{name} must be integers; use lj.Real for fractional values.")
    limits = np.iinfo(jnp.result_type(int))
    if int(array.min()) < limits.min or int(array.max()) > limits.max:
        raise PrecisionError(f"{name} must fit in {limits.bits} bits.")
    return array.astype(np.int64)


def check_bounds(
    low: Any, high: Any, shape: Any, allow_infinite: bool = False
) -> tuple[Real[np.ndarray, "*shape"], Real[np.ndarray, "*shape"]]:
    """Returns bounds with `low <= high`, broadcast to the variable's shape."""
    low, high = check_real_array("low", low), check_real_array("high", high)
    shape = check_shape(shape, low, high)
    low, high = np.broadcast_to(low, shape), np.broadcast_to(high, shape)
    for is_invalid, reason in (
        (np.isnan(low) | np.isnan(high), "bounds must not be NaN"),
        ((np.isinf(low) | np.isinf(high)) & (not allow_infinite), "bounds must be finite"),
        (low > high, "low is above high; swap them"),
        (np.isinf(low) & (low == high), "the interval has no finite value"),
    ):
        if is_invalid.any():
            index = tuple(np.argwhere(is_invalid)[0].tolist())
            location = f" at {list(index)}" if index else ""
            raise InputError(f"low={low[index]}, high={high[index]}{location}: {reason}.")
    return low, high


def encode_numbers(
    values: Sequence[Any], shape: tuple[int, ...], low: np.ndarray | float, high: np.ndarray | float
) -> Real[np.ndarray, "rows genes"]:
    """Returns `values` as flat rows, if each has `shape` and is finite and within the bounds."""
    array = check_real_array("values", values)
    if array.shape[1:] != shape:
        raise InputError(f"a value has shape {array.shape[1:]}; it must have shape {shape}.")
    is_outside = ~((array >= low) & (array <= high) & np.isfinite(array))
    if is_outside.any():
        raise InputError(f"the value {array[is_outside][0]} is outside the variable's bounds.")
    return array.reshape(len(array), -1)
