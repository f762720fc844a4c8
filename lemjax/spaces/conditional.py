"""A choice among branches that have their own variables, and its value in array form."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from lemjax.utils.validation import InputError


@dataclass(frozen=True, eq=False)
class Conditional:
    """A choice among branches, each with variables that exist only while it is selected.

    The label is searched as a `Categorical`. The variables of the other branches are inactive: they
    affect neither distances, nor the detection of duplicates, nor the number of distinct points.

    A single point on the host holds the tuple `(label, parameters of that branch)`, as do `initial`
    and `tell`. A traced objective receives `Branches` instead, since its shapes are fixed.

    Attributes:
        branches: A dict from each label to a variable or any pytree of variables, which may contain
            another `Conditional`. A branch without variables is `{}` or None.

    Example:
        ```python
        kernel = lj.Conditional({"rbf": {"gamma": lj.Real(1e-4, 1, log=True)}, "linear": {}})
        label, parameters = lj.Optimizer(kernel, algorithm=lj.GA()).ask(1)[0]
        assert ("gamma" in parameters) == (label == "rbf")
        ```
    """

    branches: Mapping[Any, PyTree]


class Branches(NamedTuple):
    """The value of a `Conditional` as arrays of fixed shapes, which cover every branch.

    A traced objective receives it. So does a batched one, with a leading axis of points, and
    `result.x` holds it if there are trials.

    Attributes:
        label: The selected label, in the form that a `Categorical` has there.
        parameters: Each branch's parameters, by label. Those of an inactive branch are constant,
            valid placeholders.

    Example:
        ```python
        space = lj.Space(lj.Conditional({"square": lj.Real(1, 2), "zero": None}))
        shape = space.decode(lj.tree_index(space.sample(0, 1), 0))
        area = shape.switch({"square": lambda side: side**2, "zero": lambda _: 0.0})
        assert area == jnp.where(shape.label == "square", shape.parameters["square"] ** 2, 0)
        ```
    """

    label: Any
    parameters: Mapping[Any, PyTree]

    def switch(self, functions: Mapping[Any, Callable[[PyTree], PyTree]]) -> PyTree:
        """Calls the function of the selected branch through `jax.lax.switch`, for one point.

        Args:
            functions: For each label, a function of that branch's parameters. All must return the
                same shapes and dtypes.

        Returns:
            The result of the selected function.

        Raises:
            InputError: If the keys of `functions` are not the labels.
        """
        labels = list(self.parameters)
        if not isinstance(functions, Mapping) or functions.keys() != set(labels):
            raise InputError(
                f"functions is {functions!r:.100}; use a dict with the keys {labels!r:.200}."
            )
        index = jnp.argmax(jnp.array([self.label == label for label in labels]))
        calls = [functools.partial(functions[label], self.parameters[label]) for label in labels]
        return jax.lax.switch(index, calls)


class ParametersByLabel(OrderedDict):
    """`Branches.parameters`. Unlike those of a dict, its keys need not be sortable for JAX."""

    def __missing__(self, key: Any) -> NoReturn:
        raise KeyError(
            f"{key!r} is not one of the labels {list(self)!r:.200}. A traced or batched objective "
            "receives the parameters of every branch by label; use parameters[label], or switch."
        )

    __repr__ = dict.__repr__


jax.tree_util.register_pytree_with_keys(
    ParametersByLabel,
    lambda node: ([(jax.tree_util.DictKey(k), value) for k, value in node.items()], tuple(node)),
    lambda labels, values: ParametersByLabel(zip(labels, values, strict=True)),
)
