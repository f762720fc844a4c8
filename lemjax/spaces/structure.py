"""The nesting of a space's variables: containers, dataclasses and `Conditional` branches."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from lemjax.spaces.activity import Guard, GuardedVariable
from lemjax.spaces.base import VariableSpec
from lemjax.spaces.categorical import Categorical
from lemjax.spaces.conditional import Branches, Conditional, ParametersByLabel
from lemjax.spaces.custom import CustomVariable, is_custom_variable
from lemjax.spaces.options import Options
from lemjax.utils.tree import create_unchecked
from lemjax.utils.validation import InputError

INACTIVE = object()
"""What `Structure.flatten` yields for a variable in a branch that the point does not select."""


class DeclaredVariable(NamedTuple):
    """An unvalidated variable, with its path and the condition under which it is active."""

    name: str
    variable: VariableSpec
    guard: Guard | None


class Structure(NamedTuple):
    """The structure of a pytree of variables, including nodes that are not JAX pytrees.

    Attributes:
        treedef: The structure down to the variables, conditionals and unregistered dataclasses.
        children: For each leaf of `treedef`, None for a variable, or else that node's structure.
    """

    treedef: Any
    children: tuple["DataclassStructure | ConditionalStructure | None", ...]

    @staticmethod
    def of(
        tree: PyTree, name: str, variables: list[DeclaredVariable], guard: Guard | None = None
    ) -> "Structure":
        """Returns the structure of `tree`, and appends each of its variables to `variables`."""
        leaves, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_variable)
        children: list[DataclassStructure | ConditionalStructure | None] = []
        for key_path, leaf in leaves:
            path = name + jax.tree_util.keystr(key_path)
            if is_variable(leaf):
                variable = leaf if isinstance(leaf, VariableSpec) else CustomVariable(leaf)
                variables.append(DeclaredVariable(path, variable, guard))
                children.append(None)
            elif isinstance(leaf, GuardedVariable):
                variables.append(DeclaredVariable(path, leaf.variable, leaf.guard))
                children.append(None)
            elif isinstance(leaf, Conditional):
                children.append(ConditionalStructure.of(leaf, path, variables, guard))
            elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
                fields = tuple(
                    (field, Structure.of(getattr(leaf, field), f"{path}.{field}", variables, guard))
                    for field in (field.name for field in dataclasses.fields(leaf))
                )
                children.append(DataclassStructure(type(leaf), fields))
            else:
                raise InputError(
                    f"{path} is {leaf!r:.60}, not a variable; use one such as "
                    "lj.Real(low, high), with low = high for a fixed value."
                )
        return Structure(treedef, tuple(children))

    def unflatten(self, values: Iterator[Any], is_host_point: bool = False) -> PyTree:
        """Builds a point, consuming one of `values` for each variable.

        A conditional becomes `(label, parameters)` if `is_host_point`, and otherwise `Branches`.
        """
        return self.treedef.unflatten(
            [
                next(values) if child is None else child.unflatten(values, is_host_point)
                for child in self.children
            ]
        )

    def flatten(self, point: PyTree) -> Iterator[Any]:
        """Yields the value of each variable in `point`, or `INACTIVE`."""
        for child, value in zip(self.children, self.treedef.flatten_up_to(point), strict=True):
            if child is None:
                yield value
            else:
                yield from child.flatten(value)


class DataclassStructure(NamedTuple):
    cls: type
    fields: tuple[tuple[str, Structure], ...]

    def unflatten(self, values: Iterator[Any], is_host_point: bool) -> Any:
        fields = [(name, child.unflatten(values, is_host_point)) for name, child in self.fields]
        return create_unchecked(self.cls, fields)

    def flatten(self, value: Any) -> Iterator[Any]:
        for name, child in self.fields:
            yield from child.flatten(getattr(value, name))


class ConditionalStructure(NamedTuple):
    """A `Conditional`, whose variables are its selector and then those of each branch.

    Attributes:
        labels: The options of the selector, which is a `Categorical`.
        branches: The structure of each branch.
        variable_counts: The number of variables in each branch.
    """

    labels: Options
    branches: tuple[Structure, ...]
    variable_counts: tuple[int, ...]

    @staticmethod
    def of(
        conditional: Conditional, name: str, variables: list[DeclaredVariable], guard: Guard | None
    ) -> "ConditionalStructure":
        trees = conditional.branches
        with prefix_errors(name):
            if not isinstance(trees, Mapping) or not trees:
                raise InputError(f"branches is {trees!r:.60}; use a dict from labels to variables.")
            labels = Options(list(trees))
        selector_index = len(variables)
        variables.append(DeclaredVariable(name, Categorical(labels.values), guard))
        branches, variable_counts = [], []
        texts = _format_labels(labels.values)
        for index, tree in enumerate(trees.values()):
            start, branch_guard = len(variables), Guard(selector_index, (index,))
            branches.append(Structure.of(tree, f"{name}[{texts[index]}]", variables, branch_guard))
            variable_counts.append(len(variables) - start)
        return ConditionalStructure(labels, tuple(branches), tuple(variable_counts))

    def unflatten(self, values: Iterator[Any], is_host_point: bool) -> Any:
        label = next(values)
        branches = [branch.unflatten(values, is_host_point) for branch in self.branches]
        if is_host_point:
            index = self.labels.find_index(label)
            return self.labels.values[index], branches[index]
        parameters = ParametersByLabel(zip(self.labels.values, branches, strict=True))
        is_declaration = isinstance(label, Categorical)
        return Conditional(parameters) if is_declaration else Branches(label, parameters)

    def flatten(self, value: Any) -> Iterator[Any]:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise ValueError(f"{value!r:.60} is not a Conditional's pair (label, parameters).")
        label, parameters = value
        yield label
        if isinstance(value, Branches):
            for key, branch in zip(self.labels.values, self.branches, strict=True):
                yield from branch.flatten(parameters[key])
            return
        if (index := self.labels.find_index(label)) < 0:
            raise ValueError(f"the label {label!r:.60} is not one of {self.labels!r:.200}.")
        yield from itertools.repeat(INACTIVE, sum(self.variable_counts[:index]))
        yield from self.branches[index].flatten(parameters)
        yield from itertools.repeat(INACTIVE, sum(self.variable_counts[index + 1 :]))


def is_variable(node: object) -> bool:
    return isinstance(node, VariableSpec) or is_custom_variable(node)


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepends `prefix`, which names a variable, to the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{prefix}: {error}") from None


def _format_labels(labels: Sequence[Any]) -> list[str]:
    """Returns distinct texts for paths. Checkpoints store paths, so none has a memory address."""
    texts = [str(getattr(label, "__name__", label)) for label in labels]
    is_usable = len(set(texts)) == len(texts) and not any(" at 0x" in text for text in texts)
    return texts if is_usable else [str(index) for index in range(len(labels))]
