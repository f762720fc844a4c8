"""Plots learned rules as boxes over the contours of a two-dimensional objective."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from lemjax.analysis.axes import add_legend, create_axes, use_integer_ticks
from lemjax.results.rules import Rules, format_element_name, format_variable_name
from lemjax.spaces.integer import Integer
from lemjax.spaces.layout import Layout
from lemjax.spaces.real import Real
from lemjax.utils.validation import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SAMPLES_PER_AXIS = 60
_MAX_LEGEND_ENTRIES = 8


class _GridAxis(NamedTuple):
    name: str
    coordinates: Shaped[np.ndarray, " samples"]
    is_logarithmic: bool

    @property
    def bounds(self) -> tuple[float, float]:
        return self.coordinates[0], self.coordinates[-1]


def plot_rules(rules: Rules, objective: Callable | None = None, ax: "Axes | None" = None) -> "Axes":
    """Plots each rule as a box in a two-dimensional space. The legend lists the first eight.

    Args:
        rules: One trial's rules, such as `result.rules`. Their space must have exactly two `Real`
            or `Integer` entries.
        objective: If given, its contours are drawn under the boxes. It is called with one point
            at a time, up to 3,600 times.
        ax: The Matplotlib axes to draw on. By default, those of a new `pyplot` figure.

    Returns:
        The axes.

    Raises:
        InputError: If `rules` is not one trial's, or its space is not two numbers.
    """
    from matplotlib.patches import Rectangle  # slow to import

    if not isinstance(rules, Rules):
        raise InputError("plot_rules takes one trial's rules, such as result.rules.")
    x, y = _build_grid_axes(rules.space.layout)
    ax = ax or create_axes()
    if objective is not None:
        values = _evaluate_grid(rules.space.layout, objective, x, y)
        levels = np.unique(np.nanquantile(values, np.linspace(0, 1, 15) ** 2))
        if len(levels) > 1:
            greys = [str(grey) for grey in np.linspace(1, 0.55, len(levels) - 1)]
            ax.contourf(x.coordinates, y.coordinates, values, levels, colors=greys)
    boxes = []
    for index, rule in enumerate(rules):
        ranges = {condition.name: (condition.low, condition.high) for condition in rule.conditions}
        (left, right), (bottom, top) = (ranges.get(axis.name, axis.bounds) for axis in (x, y))
        colour = f"C{index}"
        box = Rectangle((left, bottom), right - left, top - bottom, ec=colour, fc=(colour, 0.2))
        boxes.append(ax.add_patch(box))
    ax.set_xscale("log" if x.is_logarithmic else "linear")
    ax.set_yscale("log" if y.is_logarithmic else "linear")
    ax.set(xlim=x.bounds, ylim=y.bounds)
    for plot_axis, grid_axis in ((ax.xaxis, x), (ax.yaxis, y)):
        plot_axis.set_label_text(grid_axis.name, parse_math=False)
        if np.issubdtype(grid_axis.coordinates.dtype, np.integer):
            use_integer_ticks(plot_axis)
    if boxes:
        add_legend(ax, boxes[:_MAX_LEGEND_ENTRIES], rules)
    return ax


def _build_grid_axes(layout: Layout) -> list[_GridAxis]:
    variables: list[Any] = [slot.variable for slot in layout.slots]
    is_numeric = all(isinstance(variable, Real | Integer) for variable in variables)
    if not is_numeric or sum(math.prod(variable.shape) for variable in variables) != 2:
        raise InputError(
            "plot_rules needs a space of two Real or Integer entries; print the rules instead."
        )
    if not all(np.isfinite([variable.low, variable.high]).all() for variable in variables):
        raise InputError("plot_rules needs finite bounds; print the rules instead.")
    grid_axes = []
    for slot, variable in zip(layout.slots, variables, strict=True):
        is_logarithmic = getattr(variable, "log", False)
        spacing: Any = np.geomspace if is_logarithmic else np.linspace
        for index, bounds in enumerate(zip(variable.low.flat, variable.high.flat, strict=True)):
            coordinates = np.unique(spacing(*bounds, _SAMPLES_PER_AXIS).astype(variable.low.dtype))
            name = format_element_name(format_variable_name(slot), variable.shape, index)
            grid_axes.append(_GridAxis(name, coordinates, is_logarithmic))
    return grid_axes


def _evaluate_grid(
    layout: Layout, objective: Callable, x: _GridAxis, y: _GridAxis
) -> Float[np.ndarray, "y x"]:
    """Returns the objective's values, with NaN for those that are not finite."""

    def evaluate_point(*coordinates: float) -> float:
        entries_by_slot: Sequence = [coordinates] if len(layout.slots) == 1 else coordinates
        leaves = (
            np.reshape(entries, slot.variable.shape)[()]
            for entries, slot in zip(entries_by_slot, layout.slots, strict=True)
        )
        return float(objective(layout.structure.unflatten(leaves)))

    points = itertools.product(y.coordinates, x.coordinates)
    values = np.array([evaluate_point(x_value, y_value) for y_value, x_value in points])
    return np.where(np.isfinite(values), values, np.nan).reshape(len(y.coordinates), -1)
