"""Process isolation, timing and Markdown tables for the benchmark scripts."""

import collections
import multiprocessing
import os
import platform
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version

# Each case runs in a child process, which may share a GPU with this one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def get_core_count():
    return os.process_cpu_count()


def limit_blas_threads():
    """Gives child processes one BLAS thread, for work that is already spread over the cores."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


def create_process_pool():
    """Returns a pool of `BENCH_WORKER_COUNT` processes, by default one per core."""
    limit_blas_threads()
    worker_count = int(os.environ.get("BENCH_WORKER_COUNT", get_core_count()))
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"))


def _disable_cache():
    os.environ.setdefault("LEMJAX_CACHE_DIR", "off")


def run_in_new_process(function, *arguments):
    """Returns `function(*arguments)` from a process in which nothing is compiled yet."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_disable_cache) as pool:
        return pool.submit(function, *arguments).result()


def time_once(call):
    """Returns the seconds that `call()` takes, and its result."""
    start_time = time.perf_counter()
    result = call()
    return time.perf_counter() - start_time, result


def time_call(call, repeat_count=3):
    """Returns the seconds of the first call and of the fastest later one, and the last result."""
    results = collections.deque(maxlen=1)
    ((first, fastest),) = time_interleaved([lambda: results.append(call())], repeat_count)
    return first, fastest, results[0]


def time_interleaved(calls, repeat_count=3):
    """Returns, for each function, the seconds of its first call and of its fastest later one.

    The calls alternate, so that a drift in the machine's speed affects them all alike.
    """
    import jax

    jax.devices()  # Excludes the back end's start-up from the first call.
    seconds = [[time_once(call)[0] for call in calls] for _ in range(1 + repeat_count)]
    return [(first, min(later)) for first, *later in zip(*seconds, strict=True)]


def get_peak_memory_gib():
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**30


def run_parts(names=None, /, **parts):
    """Calls the parts in `names`, by default the command line's, or all if there are none."""
    names = (sys.argv[1:] if names is None else names) or parts
    if unknown := [name for name in names if name not in parts]:
        sys.exit(f"Unknown parts: {', '.join(unknown)}. Choose from: {', '.join(parts)}.")
    for name in names:
        parts[name]()


def format_machine(*packages):
    import jax

    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    device, python = jax.devices()[0].device_kind, platform.python_version()
    return f"Device: {device}; {get_core_count()} cores; Python {python}, {versions}"


def format_table(columns, rows):
    return "".join(map(format_row, [columns, ["---"] * len(columns), *rows]))


def format_row(cells):
    return "| " + " | ".join(map(str, cells)) + " |\n"


def print_machine(*packages):
    print(format_machine(*packages))


def print_heading(title, *columns):
    print(f"\n{title}\n\n{format_table(columns, [])}", end="", flush=True)


def print_row(*cells):
    print(format_row(cells), end="", flush=True)
