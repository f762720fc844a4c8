"""Every interface for running an algorithm, with one signature.

An objective here is `f(x, xp)`, where `xp` is jax.numpy if it is traced and NumPy if not.
"""

import functools

import jax.numpy as jnp
import numpy as np

import lemjax as lj

VARIANTS = {
    "verified": lj.KNNGA(verify=True, learning_gap=2),
    "LEM3 by progress": lj.LEM3(groups="progress"),
}
ALGORITHMS = {"GA": lj.GA(), "KNNGA": lj.KNNGA(), "LEM3": lj.LEM3(), "LEM": lj.LEM(), **VARIANTS}


# For tests of what all algorithms share: the default takes several times as long to compile.
minimize = functools.partial(lj.minimize, algorithm=lj.KNNGA())
maximize = functools.partial(lj.maximize, algorithm=lj.KNNGA())
Optimizer = functools.partial(lj.Optimizer, algorithm=lj.KNNGA())


def get_initial_count(algorithm):
    """Returns the number of evaluations in the initial population."""
    return getattr(algorithm, "first", algorithm.population_size)


def _get_entry_point(direction):
    return lj.minimize if direction == "min" else lj.maximize


def _bind_namespace(function, xp):
    return function and (lambda x: function(x, xp))


def _bind_options(options, xp):
    names = options.keys() & {"constraints", "equalities"}
    return options | {name: _bind_namespace(options[name], xp) for name in names}


def solve_traced(f, space, direction="min", **options):
    optimize = _get_entry_point(direction)
    return optimize(_bind_namespace(f, jnp), space, **_bind_options(options, jnp))


def solve_external(f, space, direction="min", **options):
    objective, optimize = lj.external(_bind_namespace(f, np)), _get_entry_point(direction)
    return optimize(objective, space, **_bind_options(options, np))


def solve_ask_tell(f, space, direction="min", **options):
    optimizer = lj.Optimizer(space, direction, **_bind_options(options, np))
    while not optimizer.done:
        points = optimizer.ask()
        optimizer.tell(points, [f(point, np) for point in points])
    return optimizer.result


def sphere(x, xp=jnp):
    return xp.sum((x - 1) ** 2)


def assert_same(a, b):
    """Bit for bit."""
    for name in ("x", "value", "stderr", "evaluations", "generations", "status", "info"):
        np.testing.assert_equal(getattr(a, name), getattr(b, name), err_msg=name)
    np.testing.assert_equal(vars(a.history), vars(b.history))
    if isinstance(a.evaluated, lj.Evaluated):
        np.testing.assert_equal(a.evaluated.points, b.evaluated.points)
        np.testing.assert_equal(a.evaluated.values, b.evaluated.values)
