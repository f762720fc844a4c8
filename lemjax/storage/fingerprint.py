"""A run's identity: a JSON object by which another process recognizes the same run."""

import contextlib
import dataclasses
import dis
import functools
import inspect
import json
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from lemjax.spaces.base import VariableSpec
from lemjax.spaces.layout import Layout
from lemjax.spaces.unbounded import UnboundedReal
from lemjax.trials.trial import TrialSpec
from lemjax.utils.program import compute_digest, to_numpy

_MAX_DEPTH = 12
_MAX_LISTED_CHANGES = 5

# A run cannot resume if one of these differs: the stored arrays would mean something else.
IMMUTABLE_KEYS = ("kind of run", "variables", "trials")
FUNCTION_KEYS = ("objective", "constraints", "equalities")
# Prefixes of the keys of the problem's digests. Those may differ for the same problem, or agree for
# another, so stored values are verified by evaluation; a difference only names the likely cause.
_CODE_KEY_PREFIXES = (*FUNCTION_KEYS, "args", "noise_free")


def build_identity(
    spec: TrialSpec, algorithm: Any, kind: str, trials: int, initial: Any
) -> dict[str, Any]:
    """Returns the entries that every run's identity has. The caller adds the problem's digests.

    Args:
        spec: The settings that the run's trials share.
        algorithm: The algorithm as the user passed it, before `specialize`.
        kind: "host", or "traced" followed by the float type.
        trials: The number of trials.
        initial: The dataclass of encoded initial points, or None. Its field order is stored.
    """
    slots = spec.space.layout.slots
    noise_suffix = ", noisy" if spec.noisy else ""
    objectives_suffix = f", {spec.objective_count} objectives" if spec.objective_count else ""
    return {
        "kind of run": kind + noise_suffix + objectives_suffix,
        "variables": compute_fingerprint(
            [(slot.name, slot.variable.describe_encoding()) for slot in slots]
        ),
        "trials": trials,
        "space": compute_fingerprint([_get_domain(slot.variable) for slot in slots]),
        "direction": np.where(spec.sign > 0, "min", "max").tolist(),
        "algorithm": describe_value(algorithm),
        "seed": np.asarray(spec.seed.words).tolist(),
        "initial": compute_fingerprint(initial and dataclasses.astuple(initial)),
    } | _describe_default_scales(spec.space.layout)


def _get_domain(variable: VariableSpec) -> list:
    """Returns a variable's bounds, its center and scale, or the user's `lj.Variable`."""
    attribute_names = ("low", "high", "centre", "scale", "variable")
    return [getattr(variable, name) for name in attribute_names if hasattr(variable, name)]


def _describe_default_scales(layout: Layout) -> dict[str, str]:
    """Distinguishes `around`'s default scale from 1, which it equals in the "space" entry.

    Release 0.1.0's default was 1. Its files lack this entry, and so match either.
    """
    variables = (slot.variable for slot in layout.slots)
    scales = [
        v.deviation for v in variables if isinstance(v, UnboundedReal) and np.all(v.scale == 1)
    ]
    return {"scale": compute_fingerprint(scales)} if scales else {}


def find_changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Returns the keys that both identities have, and whose entries differ."""

    def is_unchanged(key: str) -> bool:
        if key == "algorithm":
            return is_same_algorithm(stored[key], current[key])
        return stored[key] == current[key]

    return [key for key in current if key in stored and not is_unchanged(key)]


def is_same_algorithm(stored: Any, current: Any) -> bool:
    """Compares two results of `describe_value`.

    It ignores a setting that a later release has added or removed, and the bytecode of a function
    such as `distance`, which affects no stored value.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        keys = (stored.keys() & current.keys()) - {"code"}
        is_same_class = stored.get("class") == current.get("class")
        return is_same_class and all(is_same_algorithm(stored[key], current[key]) for key in keys)
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(is_same_algorithm, stored, current))
    return stored == current


def exclude_code_keys(changed_keys: list[str]) -> list[str]:
    """Returns the keys that are not digests of the problem's code or data."""
    return [key for key in changed_keys if not key.startswith(_CODE_KEY_PREFIXES)]


def describe_changes(changed_keys: list[str], evidence: str | None) -> str:
    """Formats the changes for an error message, with any `evidence` in parentheses."""
    names = ", ".join(changed_keys[:_MAX_LISTED_CHANGES]) or "objective or constraints"
    return f"{names} ({evidence})" if evidence else names


def compute_fingerprint(value: Any) -> str:
    """Returns a digest of `describe_value(value)`."""
    return compute_digest([json.dumps(describe_value(value), sort_keys=True)])


def describe_value(value: Any, depth: int = 0) -> Any:
    """Converts any value to JSON, with digests for arrays and code, and no memory addresses.

    A dataclass is described by its class name and its fields. A class that is not public sets
    `stored_name`, which replaces the class name, so that it can be renamed. A field that is newer
    than stored digests has the metadata `omits_default`, and is left out while at its default.
    """
    describe_child = functools.partial(describe_value, depth=depth + 1)
    class_name = type(value).__qualname__
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float | None):
        return value if value == value else "nan"
    if depth > _MAX_DEPTH or isinstance(value, type | types.ModuleType):
        return getattr(value, "__name__", class_name)
    if isinstance(value, list | tuple):
        return list(map(describe_child, value))
    if isinstance(value, set | frozenset):
        return sorted(map(describe_child, value), key=str)
    if isinstance(value, Mapping):
        items = ([describe_child(key), describe_child(item)] for key, item in value.items())
        return sorted(items, key=lambda pair: str(pair[0]))
    if dataclasses.is_dataclass(value):
        names = (
            field.name
            for field in dataclasses.fields(value)
            if field.init
            and not (
                field.metadata.get("omits_default") and getattr(value, field.name) is field.default
            )
        )
        fields = {name: describe_child(getattr(value, name)) for name in names}
        stored_name = vars(type(value)).get("stored_name")  # a subclass is another class
        return {"class": stored_name if isinstance(stored_name, str) else class_name} | fields
    if hasattr(value, "toarray") and hasattr(value, "tocoo"):  # a sparse matrix
        return describe_child((value.shape, *value.tocoo().coords, value.tocoo().data))
    if isinstance(value, jax.Array) or hasattr(value, "__array__"):
        array = to_numpy(value)
        if array.dtype == object:
            return compute_fingerprint(array.tolist())
        return compute_digest([array])
    if inspect.isroutine(value) or isinstance(value, functools.partial):
        return {"code": compute_code_digest(value)}
    if type(value).__repr__ is object.__repr__:
        return [class_name, describe_child(getattr(value, "__dict__", None))]
    return re.sub(r" at 0x\w+", "", repr(value))


def compute_code_digest(function: Any) -> str:
    """Returns a digest of the bytecode of `function`, and of its callees in the same module."""
    parts: list[Any] = []
    for callee in _walk_callees(function, []):
        if isinstance(callee, functools.partial):
            parts.append((callee.args, callee.keywords))
        elif isinstance(callee, types.FunctionType):
            parts.append([_describe_code(code) for code in _walk_code(callee.__code__)])
        else:
            parts.append(getattr(callee, "__name__", type(callee).__qualname__))
    return compute_fingerprint(parts)


def fingerprint_captured_numbers(function: Any) -> dict[str, str]:
    """Returns identity entries for the numbers and arrays in globals, closures and defaults.

    Names that the function assigns to are its own state, such as a call count, and are omitted.
    """
    callees = [f for f in _walk_callees(function, []) if isinstance(f, types.FunctionType)]
    assigned = {name for f in callees for name in _find_operands(f, "STORE_GLOBAL", "STORE_DEREF")}
    return {
        f"objective's {name}": compute_fingerprint(value)
        for callee in callees
        for name, value in _get_captured_values(callee).items()
        if isinstance(value, int | float | np.number | np.ndarray | jax.Array)
        and not isinstance(value, bool)
        and name not in assigned
    }


def _walk_callees(function: Any, visited: list) -> Iterator[Any]:
    """Yields `function`, what it wraps, and the functions of its module that it refers to."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if any(function is other for other in visited):
        return
    visited.append(function)
    yield function
    if isinstance(function, functools.partial):
        yield from _walk_callees(function.func, visited)
    elif isinstance(function, types.FunctionType):
        for value in _get_captured_values(function).values():
            if inspect.isfunction(value) and value.__module__ == function.__module__:
                yield from _walk_callees(value, visited)
    elif inspect.isfunction(type(function).__call__):
        yield from _walk_callees(type(function).__call__, visited)


def _get_captured_values(function: types.FunctionType) -> dict[str, Any]:
    """Returns the globals that `function` reads, its closure variables and its defaults."""
    scope, code = function.__globals__, function.__code__
    global_names = _find_operands(function, "LOAD_GLOBAL")
    values = {name: scope[name] for name in global_names if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    # Not by `inspect.signature`, which evaluates annotations that may be undefined.
    parameter_names = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(parameter_names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    return values | dict(reversed(defaults.items())) | (function.__kwdefaults__ or {})


def _find_operands(function: types.FunctionType, *opnames: str) -> Iterator[str]:
    """Yields the operand of each bytecode instruction whose name is in `opnames`."""
    for code in _walk_code(function.__code__):
        for instruction in dis.get_instructions(code):
            if instruction.opname in opnames:
                yield instruction.argval


def _walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields `code` and the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _walk_code(constant)


def _describe_code(code: types.CodeType) -> tuple:
    constants = [value for value in code.co_consts if not isinstance(value, types.CodeType)]
    return code.co_code.hex(), constants, code.co_names
