"""Evaluated points and their values."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from lemjax.results.tables import build_frame, flatten_cells, write_csv

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Evaluated:
    """Points with their objective values, as `initial=` takes and `Result.evaluated` holds.

    A run does not evaluate an initial point again if its value is given.

    Attributes:
        points: The points, each shaped like the space.
        values: An array or a list with each point's value, in the user's sign, or with a row of
            values if there are several objectives. None marks a point that is yet to be evaluated,
            and NaN a failed evaluation.
        violations: An array or a list with each point's total constraint violation. The default,
            None, means zero for every point.
        aux: A list with the `aux` of each point's `Outcome`, or None where it had none. In
            `initial`, it is optional.
        errors: Likewise, the text of each exception or timeout that counted as a failure.

    Example:
        ```python
        initial = lj.Evaluated([np.ones(2), np.zeros(2)], [2.0, None])
        result = lj.minimize(
            lambda x: x @ x, lj.Real(-5, 5, 2), algorithm=lj.GA(), budget=100, initial=initial
        )
        assert result.value == 0
        ```
    """

    points: Sequence[Any]
    values: Float[Any, "points ..."]
    violations: Float[Any, " points"] = None
    aux: Sequence[Any] | None = None
    errors: Sequence[str | None] | None = None

    def __len__(self) -> int:
        """Returns the number of points."""
        return len(self.points)

    def __repr__(self) -> str:
        return f"Evaluated({len(self):,} points)"

    def frame(self) -> "pandas.DataFrame":
        """Converts the evaluations to a pandas table.

        Returns:
            A row for each point. There is a column for each scalar of the points, such as `x[0]` or
                `pipe.width`, then `value` (or `value[i]` for each objective), `violation` and
                `error`, and one for each scalar of `aux`, such as `aux.mass`.

        Raises:
            InputError: If pandas is not installed.
        """
        return build_frame(*self._build_table())

    def to_csv(self, path: str | os.PathLike) -> None:
        """Writes the table of `frame` as CSV in UTF-8. It does not need pandas.

        Floats read back exactly. NaN, infinity and missing entries are left empty. Text that a
        spreadsheet would run as a formula gets a leading apostrophe.

        Args:
            path: The file, which is replaced if it exists.
        """
        write_csv(path, *self._build_table())

    def _build_table(self) -> tuple[list[str], list[list]]:
        missing = [None] * len(self)
        fields = {
            "x": self.points,
            "value": self.values,
            "violation": np.zeros(len(self)) if self.violations is None else self.violations,
            "error": self.errors or missing,
            "aux": self.aux or missing,
        }
        headings: list[str] = []
        rows: list[list] = [[] for _ in missing]
        for name, entries in fields.items():
            records = [
                {} if entry is None and name == "aux" else dict(flatten_cells(name, entry))
                for entry in entries
            ]
            columns = list(dict.fromkeys(column for record in records for column in record))
            headings += columns if columns or name in ("x", "aux") else [name]
            for row, record in zip(rows, records, strict=True):
                row += map(record.get, columns)
        # A variable has its own name, unless another column could have that too.
        is_ambiguous = any(re.match(r"x\.(value|violation|error|aux)\b", h) for h in headings)
        return headings if is_ambiguous else [h.removeprefix("x.") for h in headings], rows
