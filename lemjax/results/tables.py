"""Flat tables of nested values, as CSV files and pandas frames."""

import csv
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from lemjax.utils.validation import InputError

if TYPE_CHECKING:
    import pandas

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def list_children(node: Any) -> list[tuple[Any, Any]] | None:
    """Returns the keys and children of a pytree node in their own order, or None for a leaf."""
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, list | tuple):
        return list(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if node is None or jax.tree_util.all_leaves([node]):
        return None
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(jax.tree_util.keystr(path, simple=True), child) for path, child in children]


def flatten_cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each scalar of a pytree with its column name, such as `name.pipe.widths[1]`."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        for index, cell in zip(np.ndindex(array.shape), array.ravel().tolist(), strict=True):
            yield name + (str(list(index)) if index else ""), cell
    elif (children := list_children(value)) is None:
        yield name, value
    else:
        for key, child in children:
            yield from flatten_cells(
                name + (f".{key}" if isinstance(key, str) else f"[{key}]"), child
            )


def build_frame(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> "pandas.DataFrame":
    """Raises `InputError` if pandas is not installed."""
    try:
        import pandas
    except ImportError:
        raise InputError("frame needs pandas; install it, or use to_csv.") from None
    return pandas.DataFrame(list(rows), columns=list(headings))


def write_csv(
    path: str | os.PathLike,
    headings: Sequence[str],
    rows: Iterable[Sequence[Any]],
    float_format: str = "",
) -> None:
    """Writes UTF-8. The default `float_format` is the shortest text that reads back exactly."""

    def format_cell(value: Any) -> Any:
        if isinstance(value, float):
            return format(float(value), float_format) if math.isfinite(value) else ""
        if value is None or isinstance(value, int | complex | np.number):
            return value
        text = str(value)
        return "'" + text if text.startswith(_FORMULA_PREFIXES) else text

    with Path(path).open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows(map(format_cell, row) for row in (headings, *rows))
