"""Divides a jaxpr into segments at the conditionals whose branches `mark_phase` has marked.

Every variable becomes a value with an integer identifier. Each equation joins the last segment that
precedes all its uses, so that no code is compiled twice, and none before a branch needs it.
"""

__lazy_modules__ = ["jax.extend.core"]

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from lemjax.utils.phases import EARLY_PHASE_SCOPE, PHASE_SCOPE
from lemjax.utils.program import compute_digest, count_operations


class Segment(NamedTuple):
    """The signature of one compiled function.

    Attributes:
        inputs: The values that it reads.
        outputs: The values that it computes for later steps.
        is_early: Whether every phase that encloses it `is_early`.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    is_early: bool


class Block(NamedTuple):
    """Steps to run in order, each a segment's index or a `Switch`, and the resulting values."""

    steps: tuple[Any, ...]
    outputs: tuple[int, ...]


class Switch(NamedTuple):
    """Runs the block at the index that the value `selector` holds, and renames its outputs."""

    selector: int
    blocks: tuple[Block, ...]
    outputs: tuple[int, ...]


class Plan(NamedTuple):
    """The control flow that the host runs. The function's arguments are the values 0, 1, 2, ...

    Attributes:
        root: The whole function.
        segments: In the order of the source.
        shapes: Those of the segments' inputs and outputs, by value.
        digest: A hash of the segments' dataflow.
    """

    root: Block
    segments: tuple[Segment, ...]
    shapes: dict[int, jax.ShapeDtypeStruct]
    digest: str


class _Operation(NamedTuple):
    equation: Any  # None for the identity, which makes a constant the output of a segment
    inputs: list[int]
    outputs: list[int]


class _Body(NamedTuple):
    nodes: list["_Operation | _Conditional"]
    outputs: list[int]
    is_early: bool


class _Conditional(NamedTuple):
    selector: int
    bodies: list[_Body]
    outputs: list[int]


# The position 2k is the segment before a body's conditional k, and 2k + 1 is that conditional. In
# the latter case, the index of a branch and a location in that branch follow.
type _Location = tuple[int, ...]


class Partition:
    """The segments of a closed jaxpr. One with effects stays whole, which preserves their order.

    Attributes:
        plan: Their signatures and control flow.
    """

    def __init__(self, jaxpr: Any) -> None:
        self._may_split = not jaxpr.effects
        self._avals: list[Any] = []
        self._constants: dict[int, Any] = {}
        self._booleans: dict[int, int] = {}  # for an integer that was converted from a bool
        self._first_uses: dict[int, _Location] = {}
        self._operations_at: dict[_Location, list[_Operation]] = collections.defaultdict(list)
        self._segments: list[tuple[list[_Operation], bool]] = []
        self._step_inputs: set[int] = set()

        arguments = [self._create_value(variable.aval) for variable in jaxpr.invars]
        body = self._read_body(jaxpr, arguments, is_early=True)
        self._place_operations(body, (), body.outputs)
        root = self._build_block(body, (), body.outputs)
        self.plan = self._build_plan(root)

    def evaluate_segment(self, index: int, inputs: Sequence[Any]) -> list[Any]:
        """Applies a segment's equations to `inputs`, which may be tracers."""
        segment = self.plan.segments[index]
        values = self._constants | dict(zip(segment.inputs, inputs, strict=True))
        for equation, input_ids, output_ids in self._segments[index][0]:
            operands = [values[value] for value in input_ids]
            if equation is None:
                results = [jnp.asarray(*operands)]
            else:
                primitive = equation.primitive
                with equation.ctx.manager:
                    result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
                results = result if primitive.multiple_results else [result]
            values.update(zip(output_ids, results, strict=True))
        return [values[value] for value in segment.outputs]

    def count_operations(self, index: int) -> float:
        """Returns a rough number of scalar operations in one call of a segment."""
        return count_operations(o.equation for o in self._segments[index][0] if o.equation)

    def _create_value(self, aval: Any) -> int:
        self._avals.append(aval)
        return len(self._avals) - 1

    def _create_constant(self, aval: Any, constant: Any) -> int:
        value = self._create_value(aval)
        self._constants[value] = constant
        return value

    def _read_body(self, jaxpr: Any, arguments: Sequence[int], is_early: bool) -> _Body:
        scopes = _list_scopes(jaxpr)
        is_early &= PHASE_SCOPE not in scopes
        nodes: list[_Operation | _Conditional] = []
        outputs = self._read_equations(jaxpr, arguments, is_early, nodes)
        return _Body(
            nodes, [self._compute_if_constant(value, nodes) for value in outputs], is_early
        )

    def _read_equations(
        self, jaxpr: Any, arguments: Sequence[int], is_early: bool, nodes: list
    ) -> list[int]:
        """Appends the equations to `nodes`, and returns the values of the jaxpr's outputs."""
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            values[variable] = self._create_constant(variable.aval, constant)

        def read_atom(atom: Any) -> int:
            is_literal = isinstance(atom, Literal)
            return self._create_constant(atom.aval, atom.val) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            name, inputs = equation.primitive.name, list(map(read_atom, equation.invars))
            if name == "custom_vmap_call":  # a predicate of `utils.batching`
                outputs = self._read_equations(equation.params["call"], inputs, is_early, nodes)
            else:
                outputs = [self._create_value(variable.aval) for variable in equation.outvars]
                if self._may_split and _has_phase(equation):
                    selector = self._booleans.get(inputs[0], inputs[0])
                    selector = self._compute_if_constant(selector, nodes)
                    branches = equation.params["branches"]
                    bodies = [self._read_body(branch, inputs[1:], is_early) for branch in branches]
                    nodes.append(_Conditional(selector, bodies, outputs))
                else:
                    nodes.append(_Operation(equation, inputs, outputs))
                if name == "convert_element_type" and self._avals[inputs[0]].dtype == bool:
                    self._booleans[outputs[0]] = inputs[0]
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def _compute_if_constant(self, value: int, nodes: list) -> int:
        if value not in self._constants:
            return value
        nodes.append(_Operation(None, [value], [self._create_value(self._avals[value])]))
        return nodes[-1].outputs[0]

    def _record_uses(self, values: Iterable[int], location: _Location) -> None:
        for value in values:
            previous = self._first_uses.get(value, location)
            self._first_uses[value] = _find_dominator(previous, location)

    def _select_live(self, conditional: _Conditional, values: Sequence[int]) -> list[int]:
        """Returns the entries of `values` at the positions of the outputs that have a use."""
        pairs = zip(conditional.outputs, values, strict=True)
        return [value for output, value in pairs if output in self._first_uses]

    def _place_operations(self, body: _Body, path: _Location, outputs: Sequence[int]) -> None:
        """Fills `_operations_at` in reverse order, and omits dead code."""
        position = 2 * sum(isinstance(node, _Conditional) for node in body.nodes)
        self._record_uses(outputs, (*path, position))
        for node in reversed(body.nodes):
            uses = [self._first_uses[value] for value in node.outputs if value in self._first_uses]
            if isinstance(node, _Conditional):
                position -= 2
                if uses:
                    self._record_uses([node.selector], (*path, position))
                    for index, branch in enumerate(node.bodies):
                        live = self._select_live(node, branch.outputs)
                        self._place_operations(branch, (*path, position + 1, index), live)
            elif uses or not self._may_split:
                location = uses[0] if uses else (0,)
                for use in uses[1:]:
                    location = _find_dominator(location, use)
                self._operations_at[location].append(node)
                self._record_uses(node.inputs, location)

    def _build_block(self, body: _Body, path: _Location, outputs: Sequence[int]) -> Block:
        """Each call costs time, so a segment joins the previous one if it needs nothing later."""
        steps: list[int | Switch] = []
        previous: list[_Operation] | None = None
        later_values: set[int] = set()
        conditionals = [node for node in body.nodes if isinstance(node, _Conditional)]
        for index, conditional in enumerate([*conditionals, None]):
            if operations := self._operations_at[*path, 2 * index][::-1]:
                if previous and all(later_values.isdisjoint(o.inputs) for o in operations):
                    previous += operations
                else:
                    previous, later_values = operations, set()
                    steps.append(len(self._segments))
                    self._segments.append((operations, body.is_early))
            if conditional and (live := self._select_live(conditional, conditional.outputs)):
                blocks = [
                    self._build_block(
                        branch,
                        (*path, 2 * index + 1, branch_index),
                        self._select_live(conditional, branch.outputs),
                    )
                    for branch_index, branch in enumerate(conditional.bodies)
                ]
                steps.append(Switch(conditional.selector, tuple(blocks), tuple(live)))
                self._step_inputs.add(conditional.selector)
                later_values.update(live)
        self._step_inputs.update(outputs)
        return Block(tuple(steps), tuple(outputs))

    def _build_plan(self, root: Block) -> Plan:
        signatures, dataflow = [], []
        for operations, _ in self._segments:
            results = dict.fromkeys(value for o in operations for value in o.outputs)
            operands = dict.fromkeys(value for o in operations for value in o.inputs)
            inputs = tuple(v for v in operands if v not in results and v not in self._constants)
            self._step_inputs.update(inputs)
            signatures.append((inputs, results))
            dataflow += [(o.equation and o.equation.primitive.name, o.inputs) for o in operations]
        segments = tuple(
            Segment(inputs, tuple(v for v in results if v in self._step_inputs), is_early)
            for (inputs, results), (_, is_early) in zip(signatures, self._segments, strict=True)
        )
        avals = {v: self._avals[v] for s in segments for v in (*s.inputs, *s.outputs)}
        shapes = {
            value: jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
            for value, aval in avals.items()
        }
        return Plan(root, segments, shapes, compute_digest([repr((root, segments, dataflow))]))


def _list_scopes(jaxpr: Any) -> set[str]:
    stacks = {equation.source_info.name_stack for equation in jaxpr.eqns}
    return {scope for stack in stacks for scope in str(stack).split("/")}


def _has_phase(equation: Any) -> bool:
    """Whether it is a conditional with a marked branch, directly or in a nested conditional."""
    if equation.primitive.name != "cond" or equation.params.get("branches_platforms"):
        return False
    return any(
        {PHASE_SCOPE, EARLY_PHASE_SCOPE} & _list_scopes(branch) or any(map(_has_phase, branch.eqns))
        for branch in equation.params["branches"]
    )


def _find_dominator(a: _Location, b: _Location) -> _Location:
    """Returns the last segment that runs whenever `a` or `b` does, and no later than either."""
    for depth in range(0, len(a), 2):
        if a[depth : depth + 2] != b[depth : depth + 2]:
            return (*a[:depth], min(a[depth], b[depth]) // 2 * 2)
    return a
