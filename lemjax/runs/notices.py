"""The logger "lemjax", and the notices that runs write to it.

Notices are warnings, and go to stderr by default. To silence them, raise this logger's level. To
route them elsewhere, replace its handlers.
"""

import logging
import os
import sys
from typing import TextIO


class _StderrHandler(logging.StreamHandler):
    """Writes to the current `sys.stderr`, which notebooks and `redirect_stderr` replace."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)  # `StreamHandler`'s would assign `stream`
        self.setFormatter(logging.Formatter("%(name)s: %(message)s"))

    @property
    def stream(self) -> TextIO:  # type: ignore[override]
        return sys.stderr


_logger = logging.getLogger("lemjax")
if not _logger.handlers:  # the application may have configured it before importing lemjax
    _logger.addHandler(_StderrHandler())
    _logger.propagate = False  # or a root handler would repeat each notice


def log_resumption(path: str | os.PathLike, evaluations: int, changes: list[str]) -> None:
    suffix = f", although it differs in: {', '.join(changes)}" if changes else ""
    _logger.warning("resuming %s after %s evaluations%s.", path, f"{evaluations:,}", suffix)


def log_first_failure(point: str, message: str) -> None:
    _logger.warning(
        "the evaluation at %s failed: %s. result.evaluated.errors lists this and later failures.",
        point,
        message.rstrip("."),
    )


def log_rebuilt_state(path: str | os.PathLike) -> None:
    _logger.warning(
        "another release stored the algorithm's state in %s. The search resumes from the stored "
        "population, and keeps its best point, counts and history.",
        path,
    )
