import collections
import contextlib
import functools
import gc
import os
import tempfile
import weakref

import interfaces
import jax
import pytest

from lemjax.runs import machine
from lemjax.runs.programs import store
from lemjax.runs.programs.cached_function import CachedFunction
from lemjax.runs.programs.host_program import HostProgram

DEFAULT_ALGORITHM = "LEM"


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="skip no case for its duration")
    parser.addoption("--optimized", action="store_true", help="keep LLVM's optimisation passes")


def pytest_configure(config):
    """Shortens compilation. Workers and subprocesses inherit the environment."""
    gc.set_threshold(100_000)  # each full collection visits every cached trace
    if hasattr(config, "workerinput"):
        return
    directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    config.add_cleanup(directory.cleanup)
    settings = {
        "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", directory.name),
        "jax_compilation_cache_max_size": 2**34,  # with a limit, JAX locks the cache for writes
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }
    if not config.getoption("optimized"):
        settings["jax_disable_most_optimizations"] = True
    for name, value in settings.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)
    os.environ.setdefault(store.DIRECTORY_VARIABLE, os.path.join(directory.name, "lemjax"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        name = parameters.get("algorithm")
        name = name if isinstance(name, str) else None
        is_slow, is_x64 = bool(item.get_closest_marker("slow")), parameters.get("x64") is True
        reason = get_skip_reason(name, is_slow, is_x64)
        if reason and not config.getoption("exhaustive"):
            item.add_marker(pytest.mark.skip(reason=f"needs --exhaustive: {reason}"))
        # Tests that share a traced program go to one worker.
        if item.path.stem != "test_docs":
            item.add_marker(pytest.mark.xdist_group(name or item.path.stem))


def get_skip_reason(algorithm_name, is_slow, is_x64):
    """Returns why a default run skips a case, or None. The default algorithm skips nothing."""
    if algorithm_name == DEFAULT_ALGORITHM:
        return None
    if algorithm_name in interfaces.VARIANTS:
        return "a variant of an algorithm"
    if is_slow:
        return "marked slow"
    return "x64 on, for an algorithm other than the default" if algorithm_name and is_x64 else None


def pytest_terminal_summary(terminalreporter):
    reasons = (report.longrepr[-1] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in collections.Counter(reasons).most_common():
        terminalreporter.write_line(f"{count:5,} {reason}")


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one for each program that is compiled or loaded from disk.

    A `HostProgram` counts once, when it first runs, whichever of its phases compile later.
    """
    programs, seen = [], weakref.WeakSet()

    def record_compilation(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            programs.append(event)

    def record_first_call(method):
        def call_method(self, *inputs):
            programs.extend([] if self in seen else [type(self)])
            seen.add(self)
            return method(self, *inputs)

        return call_method

    monkeypatch.setattr(HostProgram, "run", record_first_call(HostProgram.run))
    monkeypatch.setattr(CachedFunction, "compile", record_first_call(CachedFunction.compile))
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    jax.jit(lambda x: x)(0)
    assert programs, "JAX has renamed the event"
    programs.clear()
    return programs


@pytest.fixture
def accelerator_primitives():
    """A context in which newly traced code takes the accelerators' layout and primitives."""

    @contextlib.contextmanager
    def use_accelerator_primitives():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(store.DIRECTORY_VARIABLE, "off")  # no key covers a patch of JAX itself
            patch.setattr(machine, "is_vectorized_device", lambda device: True)
            patch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
            yield

    return use_accelerator_primitives


@pytest.fixture(params=interfaces.ALGORITHMS)
def algorithm(request):
    return interfaces.ALGORITHMS[request.param]


@pytest.fixture(params=["traced", "external", "ask_tell"])
def solve(request, algorithm, x64):
    """Each algorithm through each interface, with x64 on and off."""
    return functools.partial(getattr(interfaces, f"solve_{request.param}"), algorithm=algorithm)


@pytest.fixture(params=["external", "ask_tell"])
def solve_on_host(request, algorithm, x64):
    return functools.partial(getattr(interfaces, f"solve_{request.param}"), algorithm=algorithm)
