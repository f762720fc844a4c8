"""Converts lemjax's own pytrees, including their static fields, to and from JSON values."""

import dataclasses
import enum
import importlib
from typing import Any

import jax
import numpy as np

from lemjax.utils.program import Code, compute_digest
from lemjax.utils.tree import create_unchecked

_SEQUENCE_TYPES = {"tuple": tuple, "list": list}


class EncodingError(Exception):
    """A value may hold user code, or state that its encoding would omit."""


def encode_value(value: Any, is_label: bool = False) -> Any:
    """Returns a JSON value that is equal only for values which trace to the same program.

    Args:
        value: Scalars, shapes, containers, and instances of lemjax's classes.
        is_label: Whether an unknown object is only a name, which lemjax's code does not inspect.

    Raises:
        EncodingError: If it holds anything else.
    """

    def encode_items(items: Any) -> list:
        return [encode_value(item, is_label) for item in items]

    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if cls in (tuple, list):
        return [cls.__name__, *encode_items(value)]
    if cls is dict:
        return ["dict", *encode_items(value.items())]
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    if isinstance(value, jax.ShapeDtypeStruct):
        return ["shape", *encode_items((value.shape, value.dtype, value.weak_type))]
    if isinstance(value, jax.tree_util.PyTreeDef) and not is_label:
        return ["structure", encode_value(value.unflatten([0] * value.num_leaves))]
    # `decode_value` reads only those above, and lemjax's dataclasses and named tuples.
    if isinstance(value, np.generic | np.ndarray) and value.dtype != object:
        return ["array", compute_digest([value])]
    if isinstance(value, int | float) and is_label:
        return ["number", cls.__name__, value + 0]
    if isinstance(value, type | bytes | slice | range) and is_label:
        return ["text", repr(value)]
    if cls is Code and value.is_portable:
        return ["code", value.digest, encode_value(value.outputs)]
    if is_own_class(cls) and cls is not Code:
        name = f"{cls.__module__}:{cls.__qualname__}"
        if hasattr(value, "_equality_key"):
            return ["key", name, encode_value(value._equality_key, is_label=True)]
        if isinstance(value, enum.Enum):
            return ["member", name, value.name]
        if isinstance(value, tuple):
            return ["instance", name, *encode_items(value)]
        if dataclasses.is_dataclass(value):
            fields = (getattr(value, field.name) for field in dataclasses.fields(value))
            return ["instance", name, *encode_items(fields)]
    elif is_label:
        return ["label", cls.__name__]
    raise EncodingError(f"A {cls.__qualname__} has no encoding.")


def decode_value(encoded: Any) -> Any:
    """Inverts `encode_value`. It creates instances of lemjax's classes only, and runs none."""
    if not isinstance(encoded, list):
        return encoded
    tag, *items = encoded[0], *map(decode_value, encoded[1:])
    match tag:
        case "tuple" | "list":
            return _SEQUENCE_TYPES[tag](items)
        case "dict":
            return dict(items)
        case "dtype":
            return np.dtype(*items)
        case "shape":
            return jax.ShapeDtypeStruct(items[0], items[1], weak_type=items[2])
        case "structure":
            return jax.tree.structure(*items)
        case "instance" if items[0].startswith("lemjax."):
            module_name, class_name = items[0].split(":")
            cls = getattr(importlib.import_module(module_name), class_name)
            if issubclass(cls, tuple):
                return tuple.__new__(cls, items[1:])
            names = (field.name for field in dataclasses.fields(cls))
            return create_unchecked(cls, zip(names, items[1:], strict=True))
    raise EncodingError(f"A value with the tag {tag!r} cannot be decoded.")


def is_own_class(cls: type) -> bool:
    return str(cls.__module__).startswith("lemjax.")
