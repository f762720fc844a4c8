"""The entry point of the `lemjax` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

import jax

from lemjax.cli import coil, run, water
from lemjax.runs.programs import store
from lemjax.utils.validation import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command.

    Args:
        arguments: The command-line arguments, without the program name. By default they come from
            `sys.argv`, and only then is JAX's persistent compilation cache enabled.

    Returns:
        The exit status: 0 on success, 2 for invalid input or an `OSError`, and 130 after Ctrl-C.
    """
    parser = argparse.ArgumentParser(
        prog="lemjax", description="The Learnable Evolution Model on JAX."
    )
    parser.add_argument("--version", action="version", version=f"lemjax {version('lemjax')}")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for module in (run, water, coil):
        module.add_command(subparsers)
    options = parser.parse_args(arguments)
    if arguments is None:  # a caller in Python keeps its own JAX settings
        _enable_compilation_cache()
    try:
        options.run_command(options)
    except (InputError, OSError) as error:
        print(f"lemjax: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("lemjax: interrupted.", file=sys.stderr)
        return 130
    return 0


def _enable_compilation_cache() -> None:
    """Covers the programs that lemjax's own cache does not, such as those for a GPU."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    if (directory := store.open_directory("jax")) is not None:
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_compilation_cache_max_size", store.MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
