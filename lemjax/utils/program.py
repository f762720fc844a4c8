"""Traced user functions as comparable values, so that only equal code shares an executable."""

__lazy_modules__ = ["jax.extend.core"]

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jaxtyping import Array, PyTree

from lemjax.utils.tree import pytree, static

_ASSUMED_LOOP_LENGTH = 100  # of a `while_loop`, whose length is unknown when it is traced
_MAX_PORTABLE_BYTES = 2**20
# Those of JAX's primitives that `jax.lax` does not export, and that have no user-defined lowering.
_OTHER_BUILTIN_PRIMITIVES = re.compile(
    r"jit|closed_call|remat2?|checkpoint|custom_[jv][jv]p_call|add_any|stop_gradient|random_\w+"
    r"|platform_index|name|stage"
)

type _Jaxpr = Jaxpr  # `dataclass` evaluates annotations, which would import it


@dataclasses.dataclass(frozen=True)
class Code:
    """A jaxpr that is hashed and compared by the computation that it describes.

    Attributes:
        digest: A hash of the jaxpr's text, literals and nested constants.
        callbacks: The host functions that it calls, which are compared by identity.
        outputs: The pytree structure of its result.
        jaxpr: The jaxpr itself, without the constants that the function captured.
    """

    digest: str
    callbacks: tuple[Callable, ...]
    outputs: Any
    jaxpr: _Jaxpr = dataclasses.field(compare=False, repr=False)

    @property
    def is_portable(self) -> bool:
        """Whether `digest` identifies it in other processes too, and its constants are small."""
        if self.callbacks or self.jaxpr.effects or not _has_only_builtin_primitives(self.jaxpr):
            return False
        values = _iterate_embedded_values(self.jaxpr)
        return sum(getattr(value, "nbytes", 0) for value in values) <= _MAX_PORTABLE_BYTES


@pytree
class Program:
    """A traced function. Its captured arrays are leaves, so new values need no compilation."""

    constants: list[Array | np.ndarray]
    code: Code = static()

    @staticmethod
    def trace(function: Callable, *inputs: PyTree) -> "Program":
        # A new lambda bypasses JAX's trace cache, which is stale after a global variable changes.
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*inputs)
        values = list(_iterate_embedded_values(closed.jaxpr))
        text = re.sub(r" at 0x\w+", "", str(closed.jaxpr))
        digest = compute_digest([text, *(value for value in values if not callable(value))])
        callbacks = tuple(value for value in values if callable(value))
        code = Code(digest, callbacks, jax.tree.structure(shapes), closed.jaxpr)
        return Program([_to_array(constant) for constant in closed.consts], code)

    def __call__(self, *inputs: PyTree) -> PyTree:
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *jax.tree.leaves(inputs))
        return self.code.outputs.unflatten(outputs)

    def compute_cache_key(self) -> Hashable:
        """Returns a cache key for an executable that is compiled with `constants` inlined."""
        # A tracer among them means that the run is under a transformation, where nothing is cached.
        concrete = [value for value in self.constants if not isinstance(value, jax.core.Tracer)]
        return self.code, compute_digest(concrete)

    def estimate_operation_count(self) -> float:
        """Returns a rough number of scalar operations in one call; `inf` if it calls the host."""
        return math.inf if self.code.callbacks else count_operations(self.code.jaxpr.eqns)

    def has_numpy_constant(self) -> bool:
        """Returns whether the function captured a NumPy array with at least one axis."""
        values = [*self.constants, *_iterate_embedded_values(self.code.jaxpr)]
        return any(
            getattr(value, "ndim", 0) and not isinstance(value, jax.Array) for value in values
        )

    def is_equivalent(self, other: "Program") -> bool:
        """Returns whether both programs have the same digest and equal constants."""
        return self.code.digest == other.code.digest and all(
            np.array_equal(to_numpy(a), to_numpy(b), equal_nan=True)
            for a, b in zip(self.constants, other.constants, strict=True)
            if a is not b
        )


def iterate_inner_jaxprs(equation: JaxprEqn) -> Iterator[Any]:
    """Yields the open and closed jaxprs in an equation's parameters, such as a loop body."""
    for value in equation.params.values():
        for inner in value if isinstance(value, tuple | list) else (value,):
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                yield inner


def to_numpy(value: Any) -> np.ndarray:
    """Returns `np.asarray(value)`, or the key data of a typed PRNG key."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value)


def compute_digest(parts: list) -> str:
    """Returns a SHA-256 hash of strings and arrays, which is the same in every process."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            hasher.update(part.encode(errors="backslashreplace"))
        else:
            array = to_numpy(part)
            hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        hasher.update(b"\0")
    return hasher.hexdigest()


def contains_user_code(node: object) -> bool:
    """Returns whether an algorithm or block holds a callable or a dataclass from outside lemjax."""
    if isinstance(node, tuple):
        return any(map(contains_user_code, node))
    if not dataclasses.is_dataclass(node):
        return callable(node)
    values = (getattr(node, field.name) for field in dataclasses.fields(node))
    return not type(node).__module__.startswith("lemjax.") or any(map(contains_user_code, values))


def _has_only_builtin_primitives(jaxpr: Jaxpr) -> bool:
    return all(
        _is_builtin_primitive(equation.primitive)
        and all(map(_has_only_builtin_primitives, iterate_inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


@functools.cache
def _is_builtin_primitive(primitive: Any) -> bool:
    exported = (*vars(jax.lax).values(), *vars(jax.lax.linalg).values())
    is_exported = any(primitive is value for value in exported)
    return is_exported or bool(_OTHER_BUILTIN_PRIMITIVES.fullmatch(primitive.name))


def count_operations(equations: Iterable[JaxprEqn]) -> float:
    """Returns a rough number of scalar operations."""
    total = 0.0
    for equation in equations:
        name, parameters = equation.primitive.name, equation.params
        shapes = [getattr(atom.aval, "shape", ()) for atom in (*equation.invars, *equation.outvars)]
        if inner_jaxprs := list(iterate_inner_jaxprs(equation)):
            length = parameters.get("length", _ASSUMED_LOOP_LENGTH if name == "while" else 1)
            total += length * sum(count_operations(j.eqns) for j in inner_jaxprs)
        elif name == "dot_general":
            (contracted_axes, _), _ = parameters["dimension_numbers"]
            total += math.prod(shapes[-1]) * math.prod(shapes[0][i] for i in contracted_axes)
        else:
            # Indexing reads only as much as it returns, and a reduction reads what was counted.
            total += math.prod(shapes[-1]) if shapes else 0
    return total


def _to_array(constant: Any) -> Array | np.ndarray:
    return constant if isinstance(constant, jax.Array) else np.asarray(constant)


def _iterate_embedded_values(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yields what a jaxpr's text omits or rounds: literals, nested constants and callbacks."""
    yield from (atom.val for atom in jaxpr.outvars if isinstance(atom, Literal))
    for equation in jaxpr.eqns:
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        if "callback" in equation.params:
            yield equation.params["callback"]
        for inner in iterate_inner_jaxprs(equation):
            yield from getattr(inner, "consts", ())
            yield from _iterate_embedded_values(getattr(inner, "jaxpr", inner))
