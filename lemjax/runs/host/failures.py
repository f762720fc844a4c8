"""Reports the exceptions and timeouts of an external objective."""

import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MAX_POINT_CHARACTERS, _MAX_LISTED_POINTS = 1000, 16
_MAX_MESSAGE_CHARACTERS = 2000


class Failure(NamedTuple):
    """Takes the place of the output of a call that counts as failed."""

    message: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        text = "".join(traceback.format_exception_only(error)).strip()
        return Failure(text[:_MAX_MESSAGE_CHARACTERS])


def format_point(point: Any) -> str:
    """Returns one line, with every digit of each float."""
    with np.printoptions(floatmode="unique"):
        text = " ".join(repr(point).split())
    return text if len(text) <= _MAX_POINT_CHARACTERS else text[:_MAX_POINT_CHARACTERS] + "..."


def annotate_error(error: BaseException, point: Any, can_be_passed: bool = True) -> None:
    """Names the objective's argument in a note, and sets `error.point`."""
    remedy = ' lj.external(..., on_error="fail") counts it as a failed evaluation.'
    error.add_note(f"lemjax: this happened at {format_point(point)}." + remedy * can_be_passed)
    vars(error).setdefault("point", point)


def annotate_crash(error: BaseException, points: Sequence[Any]) -> None:
    """Names the `points` that were running when a pool broke, of which one is the cause."""
    if len(points) == 1:
        annotate_error(error, points[0])
    elif points:
        lines = [f"  {format_point(point)}" for point in points[:_MAX_LISTED_POINTS]]
        heading = (
            f"lemjax: the pool broke while it evaluated {len(points):,} points. With a "
            'ProcessPoolExecutor, lj.external(..., on_error="fail") finds the cause among them:'
        )
        error.add_note("\n".join([heading, *lines]))
