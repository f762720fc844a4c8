"""The options and output that several commands share."""

import argparse
import re
from pathlib import Path
from typing import Any

from lemjax.cli.expressions import parse_algorithm


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="output directory (default: results/NAME)")
    add("--seed", type=int, default=0, help="random seed (default: 0)")
    add("--budget", type=int, help="maximum evaluations per trial")
    add("--max-time", type=float, metavar="SECONDS", help="stop each run after this much wall time")
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar (default: only in a terminal)",
    )


def add_design_options(parser: argparse.ArgumentParser) -> None:
    add_common_options(parser)
    add = parser.add_argument
    add("--algorithm", metavar="NAME", help="replace the default algorithm, e.g. LEM3 or NSGA2")
    add("--checkpoint", metavar="FILE", help="checkpoint file to save to and resume from")
    add("--force-resume", action="store_true", help="resume although the problem has changed")


def parse_design_options(options: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords that the `design` functions of both applications take."""
    names = "budget", "max_time", "seed", "progress", "checkpoint", "force_resume"
    algorithm = options.algorithm and parse_algorithm(options.algorithm)
    return {name: getattr(options, name) for name in names} | {"algorithm": algorithm}


def get_output_directory(options: argparse.Namespace, default_name: str) -> Path:
    return options.out or Path("results", re.sub(r"[^\w-]+", "-", default_name))


def print_saved_files(file_names: list[str], output_directory: Path) -> None:
    print(f"Saved {', '.join(file_names[:-1])} and {file_names[-1]} in {output_directory}")
