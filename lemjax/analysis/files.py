"""Output directories, and JSON, CSV and image files."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from lemjax.results.tables import write_csv
from lemjax.utils.validation import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RASTER_DPI = 150


def writable_folder(folder: str | os.PathLike) -> Path:
    """Creates an output directory, with its parents, and checks that it is writable.

    Call it before a run, so that a bad path fails before any evaluation.

    Args:
        folder: The directory, which may already exist. A leading `~` is expanded.

    Returns:
        The expanded path.

    Raises:
        InputError: If no file can be created in `folder`.
    """
    directory = Path(folder).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"{directory} is not a writable directory: {error.strerror}.") from None
    return directory


def archive_files(directory: str | os.PathLike, names: Iterable[str]) -> None:
    """Moves files into a new subdirectory: `earlier-1`, or the next unused number.

    Args:
        directory: The directory that contains the files.
        names: File names. Missing files are skipped; if all are missing, nothing is created.
    """
    paths = [path for name in names if (path := Path(directory, name)).exists()]
    if paths:
        candidates = (Path(directory, f"earlier-{n}") for n in itertools.count(1))
        archive = next(path for path in candidates if not path.exists())
        archive.mkdir()
        for path in paths:
            path.rename(archive / path.name)


@contextlib.contextmanager
def saved_axes(path: str | os.PathLike, inches: tuple[float, float] = (7, 4.5)) -> Iterator["Axes"]:
    """Provides Matplotlib axes, and saves their figure when the `with` block ends.

    It does not use `pyplot`, so it opens no window and registers no figure.

    Args:
        path: The image file. Its suffix selects the format, such as `.png`, `.pdf` or `.svg`.
        inches: The figure's width and height.

    Yields:
        The axes to draw on.

    Example:
        ```python
        with lj.analysis.saved_axes("front.pdf", inches=(3.5, 3)) as ax:
            lj.analysis.plot_front(np.array([[0, 4], [1, 1], [4, 0]]), ["Cost", "Mass"], ax)
        ```
    """
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    figure = Figure(figsize=inches, layout="constrained")
    yield figure.subplots()
    # Embeds TrueType fonts, since publishers reject the default, Type 3.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(path, dpi=_RASTER_DPI)


def save_json(path: str | os.PathLike, value: Any) -> None:
    """Writes `value` as standard JSON.

    Args:
        path: The file, which is replaced if it exists.
        value: Any nesting of mappings, lists, tuples, dataclasses, arrays and scalars. NaN and
            infinity become null, and any other object becomes its `repr`.
    """
    Path(path).write_text(json.dumps(to_json_value(value)), encoding="utf-8")


def to_json_value(value: Any) -> Any:
    """Converts `value` to the types that JSON has, as `save_json` describes."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else repr(value)


def save_csv(
    path: str | os.PathLike, headings: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Writes a table as CSV in UTF-8.

    Args:
        path: The file, which is replaced if it exists.
        headings: The column names.
        rows: The cells of each row. Floats keep 15 significant digits; NaN, infinity and None
            are left empty. Text that a spreadsheet would run as a formula gets a leading
            apostrophe.
    """
    write_csv(path, headings, rows, ".15g")
