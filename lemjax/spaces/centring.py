"""Gives each `Real` that has an infinite bound a centre and a scale."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PyTree

from lemjax.spaces.layout import Layout, to_point_list
from lemjax.spaces.real import Real
from lemjax.spaces.scaling import infer_scales
from lemjax.spaces.structure import INACTIVE, DeclaredVariable, Structure, prefix_errors
from lemjax.spaces.unbounded import CentredReal
from lemjax.spaces.validation import encode_numbers
from lemjax.utils.validation import InputError

_LOG_SCALE = math.log(10)  # with `log=True`, the standard deviation is a factor of 10

type Centres = Mapping[str, Sequence[Any]]
"""A pair of centre and scale for each variable's path."""


def centre_layout(layout: Layout, initial: Any) -> Layout:
    """Centres the variables that need it on the first of `initial`, a point or a list of points.

    A variable of a `Conditional` is centred on the first point in which it is active.

    Raises:
        InputError: If a variable needs `initial`, and that is None or invalid.
    """
    variables = {
        slot.name: slot.variable
        for slot in layout.slots
        if isinstance(slot.variable, Real) and slot.variable.needs_centre
    }
    if not variables:
        return layout
    if initial is None or len(points := to_point_list(initial, layout)) == 0:
        raise InputError(
            f"{next(iter(variables))} has an infinite bound, so it needs a starting point for its "
            "centre and scale. Pass initial=, give finite bounds, or use lj.around(x0) for a "
            "variable without bounds."
        )
    values = _read_values(layout, points, variables)
    # Zeros have no effect on the scales of other entries.
    evidence = [np.where(v.is_unbounded & (not v.log), values[n], 0) for n, v in variables.items()]
    scales = infer_scales(evidence, [(v.low >= 0) | (v.high <= 0) for v in variables.values()])
    centres = {
        name: (values[name], _LOG_SCALE if variable.log else scale)
        for (name, variable), scale in zip(variables.items(), scales, strict=True)
    }
    return Layout(apply_centres(layout.declaration, centres))


def get_centres(layout: Layout) -> Centres:
    """Returns the argument of `apply_centres` that reproduces `layout`, as JSON values."""
    return {
        slot.name: [slot.variable.centre.tolist(), slot.variable.scale.tolist()]
        for slot in layout.slots
        if isinstance(slot.variable, CentredReal)
    }


def apply_centres(tree: PyTree, centres: Centres) -> PyTree:
    """Returns a pytree of variables in which each `Real` named in `centres` is a `CentredReal`."""
    variables: list[DeclaredVariable] = []
    structure = Structure.of(tree, "space", variables)
    return structure.unflatten(
        CentredReal(variable.low, variable.high, variable.shape, variable.log, *centres[name])
        if name in centres and isinstance(variable, Real)
        else variable
        for name, variable, _ in variables
    )


def _read_values(
    layout: Layout, points: Sequence[PyTree], variables: Mapping[str, Real]
) -> dict[str, np.ndarray]:
    """Returns the first active value of each of `variables`. Unlike genes, they are float64."""
    values: dict[str, np.ndarray] = {}
    for point in points:
        try:
            pairs = list(zip(layout.slots, layout.structure.flatten(point), strict=True))
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"initial does not have the space's structure: {error}") from None
        for slot, value in pairs:
            variable = variables.get(slot.name)
            if variable and value is not INACTIVE and slot.name not in values:
                with prefix_errors(f"initial has an invalid value for {slot.name}"):
                    entries = encode_numbers([value], variable.shape, *variable.get_outer_bounds())
                values[slot.name] = entries.astype(float).reshape(variable.shape)
        if len(values) == len(variables):
            return values
    name = next(name for name in variables if name not in values)
    raise InputError(
        f"{name} has an infinite bound, so initial needs a point that selects its branch."
    )
