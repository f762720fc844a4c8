"""Objectives that other processes can import, and a script that runs one with a checkpoint.

The script is `python simulators.py INTERFACE PATH GENERATIONS`. Its environment injects faults:

- `KILL_WHILE_SAVING`: the process is killed in the middle of its first transaction.
- `SIGNAL` and `SIGNAL_AT`: it gets that signal during that evaluation, counting from 1.
"""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_LOG_LOCK = threading.Lock()


def mixed(point, shift):
    return (point["x"] - shift) ** 2 + point["n"] + len(point["kind"])


def pure_noise(x):
    return np.random.default_rng().normal()


def crash_or_hang(x, hang_seconds):
    """Kills its process if `x[0] > 4`, and sleeps for `hang_seconds` if `x[0] < -4`."""
    if x[0] > 4:
        os._exit(1)
    time.sleep(hang_seconds if x[0] < -4 else 0.01)
    return float(x @ x)


def evaluate_and_log(x, log_path):
    """Appends `x` to the file at `log_path`, which counts the evaluations of all processes."""
    with _LOG_LOCK, open(log_path, "a+") as log:
        log.seek(0)
        if str(len(log.readlines()) + 1) == os.environ.get("SIGNAL_AT"):
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        log.write(f"{x.tolist()}\n")
    return float(x @ x)


def run_with_checkpoint(interface, path, generations):
    import lemjax as lj  # not at module level, so that worker processes start quickly

    objective, args = (lambda x: x @ x), ()
    if interface == "external":
        objective, args = lj.external(evaluate_and_log), f"{path}.log"
    options = {"algorithm": lj.GA(), "generations": generations, "checkpoint": path}
    if interface == "asynchronous":
        objective, args = lj.external(evaluate_and_log, ThreadPoolExecutor(4)), f"{path}.log"
    return lj.minimize(objective, lj.Real(-5, 5, 3), args=args, **options)


def kill_while_saving(checkpoint, *arguments):
    # Without a page cache, the uncommitted transaction is written to the file itself.
    checkpoint._connection.execute("PRAGMA cache_size = 1")
    checkpoint._connection.execute("UPDATE snapshot SET npz = zeroblob(3000000)")
    os.kill(os.getpid(), signal.SIGKILL)


def main(interface, path, generations):
    # A shell starts background jobs with SIGINT ignored, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.environ.get("KILL_WHILE_SAVING"):
        from lemjax.storage.checkpoint import Checkpoint

        Checkpoint.write_snapshot = kill_while_saving
    run_with_checkpoint(interface, path, int(generations))


if __name__ == "__main__":
    main(*sys.argv[1:])
