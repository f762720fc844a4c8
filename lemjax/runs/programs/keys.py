"""Cache keys, which cover everything that shapes a traced or a compiled program."""

__lazy_modules__ = ["importlib.metadata"]

import functools
import hashlib
import importlib
import importlib.metadata
import json
import os
import platform
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from lemjax.runs import machine
from lemjax.runs.programs.encoding import EncodingError, encode_value, is_own_class
from lemjax.utils.program import compute_digest

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# The modules and packages whose code runs during a trace.
_TRACED_MODULES = re.compile(
    r"lemjax\.(utils|spaces|operators|learners|local_search|algorithms|trials|results\.status"
    r"|runs\.host\.step|runs\.traced\.(chunking|executor|loop|objective|repair))\b"
)
_LIBRARIES = {"jax", "jaxlib", "jaxtyping", "chex", "optax", "numpy", "scipy"}
_IGNORED_SETTINGS = re.compile(r"jax_.*(cache|log_|logging|traceback|default_device).*")
_IGNORED_METHODS = re.compile(
    r"__(annotat|new_|repr_|replace_|hash_|setattr_|delattr_|getnewargs_)"
)
_CPU_INFO_FIELDS = re.compile(r"^(?:model name|flags|Features|CPU part|isa)\s*:.*", re.MULTILINE)
_MAX_DEPTH = 12


def compute_trace_key(function: Any, inputs: Any) -> str | None:
    """Returns a key for the trace of one of lemjax's functions, or None if user code may run in it.

    Args:
        function: A function or a `functools.partial`, defined in one of `_TRACED_MODULES`.
        inputs: Its arguments, with a `jax.ShapeDtypeStruct` for each array.
    """
    try:
        arguments = json.dumps([_describe_object(function), encode_value(inputs)])
        return compute_digest([describe_environment(), _hash_source(), _hash_modules(), arguments])
    except (EncodingError, ValueError):  # the latter for an empty cell of a closure
        return None


def describe_environment() -> str:
    """Returns the library versions, the machine, and this thread's JAX settings."""
    settings = {
        name: str(value)
        for name, value in jax.config.values.items()
        if not _IGNORED_SETTINGS.fullmatch(name)
    }
    versions = jax.__version__, jaxlib.__version__, np.__version__, sys.version
    device = machine.get_cpu_device()
    hardware = _describe_cpu(), machine.count_cores(), device.id, device.client.platform_version
    return json.dumps([versions, hardware, os.environ.get("XLA_FLAGS"), settings], sort_keys=True)


@functools.cache
def _describe_cpu() -> list[str]:
    """Executables use every instruction set extension of the CPU that compiled them."""
    try:
        fields = _CPU_INFO_FIELDS.findall(Path("/proc/cpuinfo").read_text(errors="replace"))
    except OSError:
        fields = []
    # Where the extensions are unknown, machines that share a home directory share no entry.
    return [platform.machine(), *(sorted(set(fields)) or (platform.node(), platform.processor()))]


@functools.cache
def _list_source_files() -> list[Path]:
    return sorted(_PACKAGE_DIRECTORY.rglob("*.py"))


@functools.cache
def _hash_source() -> str:
    """The version number does not suffice, since an editable install changes without it."""
    hasher = hashlib.sha256()
    try:
        hasher.update(importlib.metadata.version("optax").encode())  # an import would be slow
        for path in _list_source_files():
            hasher.update(path.read_bytes() + b"\0")
    except (OSError, ImportError) as error:
        raise EncodingError(f"The source is unreadable: {error}") from error
    return hasher.hexdigest()


@functools.cache
def _import_traced_modules() -> list[types.ModuleType]:
    paths = (path.relative_to(_PACKAGE_DIRECTORY.parent) for path in _list_source_files())
    names = [".".join(path.with_suffix("").parts) for path in paths if path.stem.isidentifier()]
    try:
        modules = [
            importlib.import_module(name)
            for name in names
            if _TRACED_MODULES.match(name) and not name.endswith("__init__")
        ]
    except Exception as error:  # a file may have been added since the others were imported
        raise EncodingError(f"A module cannot be imported: {error}") from error
    if not modules:
        raise EncodingError("lemjax is not installed as source files.")
    return modules


def _hash_modules() -> str:
    """Hashes the loaded code and constants, which a monkeypatch or an edit makes unlike the files.

    Raises:
        EncodingError: If a replacement is defined outside lemjax and its libraries.
    """
    hasher = hashlib.sha256()
    for module in _import_traced_modules():
        for name, value in _iterate_attributes(module):
            parts = [name, _describe_object(value)]
            if isinstance(value, type) and value.__module__ == module.__name__:
                parts += [[key, _describe_object(item)] for key, item in _iterate_members(value)]
            hasher.update(ascii(parts).encode())
    return hasher.hexdigest()


def _iterate_attributes(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    """Omits imports from libraries, since a lazy one changes when it is first used."""
    for name, value in list(vars(module).items()):
        is_lazy = type(value).__name__ == "lazy_import"
        if not (name.startswith("__") or is_lazy or isinstance(value, types.ModuleType)):
            owner = _get_owner(value)
            is_definition = (
                isinstance(value, type) or callable(value) and hasattr(value, "__name__")
            )
            if not (is_definition and _is_library(owner)):
                yield name, value


def _iterate_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Omits the special attributes that affect no trace. Python adds some of them lazily."""
    for name, value in list(vars(cls).items()):
        if not name.startswith("__") or (callable(value) and not _IGNORED_METHODS.match(name)):
            yield name, value


def _get_owner(value: Any) -> str:
    """Returns the name of the module that defines a function, a class or an instance's class."""
    if isinstance(value, types.FunctionType) and not _is_library(
        name := value.__globals__.get("__name__", "")
    ):
        return name  # unlike `__module__`, `functools.wraps` does not copy this
    if hasattr(value, "__wrapped__"):
        return _get_owner(value.__wrapped__)
    is_definition = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    return str((value if is_definition else type(value)).__module__)


def _is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and package != "unittest")


def _describe_object(value: Any, depth: int = 0) -> Any:
    """Describes a global or a class attribute, without memory addresses."""

    def describe_items(*items: Any) -> list:
        return [_describe_object(item, depth + 1) for item in items]

    if value is None or type(value) in (bool, int, float, str, bytes):
        return repr(value)
    owner = _get_owner(value)
    if depth > _MAX_DEPTH or not (owner.startswith("lemjax.") or _is_library(owner)):
        raise EncodingError(f"An attribute has been replaced by an object from {owner}.")
    match value:
        case types.FunctionType() if not hasattr(value, "__wrapped__"):
            return _describe_function(value, id(value.__code__), depth)
        case type():
            return [owner, value.__qualname__]
        case tuple() | list():
            return describe_items(*value)
        case dict():
            return describe_items(*value.items())
        case set() | frozenset():
            return sorted(map(repr, describe_items(*value)))
        case np.ndarray() | np.generic():
            return compute_digest([value])
        case functools.partial():
            return describe_items(value.func, value.args, value.keywords)
        case property():
            return describe_items(value.fget)
        case functools.cached_property():
            return describe_items(value.func)
        case _ if hasattr(value, "__wrapped__"):
            return describe_items(value.__wrapped__)
        case _ if is_own_class(type(value)) and depth < 2:
            return describe_items(type(value), getattr(value, "__dict__", None))
    return describe_items(type(value))


@functools.cache
def _describe_function(function: types.FunctionType, code_id: int, depth: int) -> Any:
    """`code_id` is only a part of the cache key, since a reload may replace the code in place."""
    if _is_library(owner := _get_owner(function)):
        return [owner, function.__qualname__]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    captured = filter(None, (function.__defaults__, function.__kwdefaults__, cells))
    return [_hash_code(function.__code__), *(_describe_object(x, depth + 1) for x in captured)]


def _hash_code(code: types.CodeType) -> str:
    def describe_constant(constant: Any) -> Any:
        if isinstance(constant, frozenset):  # its order differs between processes
            return sorted(map(repr, constant))
        return _hash_code(constant) if isinstance(constant, types.CodeType) else constant

    names = code.co_names, code.co_varnames, code.co_freevars
    parts = code.co_code, names, list(map(describe_constant, code.co_consts))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
