"""An objective and its constraints as a traced program that evaluates a batch."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lemjax.algorithms.base import Outputs, OutputSizes
from lemjax.operators.fitness import Fitness, sum_violations
from lemjax.runs.config import RunConfig
from lemjax.runs.objective import Noisy, Outcome, flatten_outcome, flatten_residuals, parse_value
from lemjax.spaces.layout import Genes
from lemjax.spaces.space import Space
from lemjax.trials.outputs import reduce_constraints, reduce_residuals
from lemjax.utils.program import Program
from lemjax.utils.random import Random
from lemjax.utils.tree import count_rows, pytree, static, tree_index
from lemjax.utils.validation import InputError, PrecisionError
from lemjax.utils.xla import select_by_platform

_EXTERNAL_HINT = "To run plain Python or NumPy, wrap the objective in lj.external."


class BatchValues(NamedTuple):
    """What the user's functions give for a batch.

    Attributes:
        fitness: Each row's fitness.
        a_priori_violation: Its violation of the a priori constraints, or None if there are none.
        outputs: The vectors from which those were computed.
    """

    fitness: Fitness
    a_priori_violation: Float[Array, " rows"] | None
    outputs: Outputs


@pytree
class TracedObjective:
    """The user's functions as data, so that equal traces share compiled code.

    Attributes:
        program: Maps one point's variables, a key and `args` to its value, the constraints of its
            `Outcome`, its a priori constraints and its residuals. The last three may be None.
        args: The leaves of the user's `args`, with None for those that are part of `program`.
        noisy: Whether the objective takes the key.
        has_a_priori_constraints: Whether there is a `constraints=` or `equalities=` function.
        constrained: Whether there are constraints of either kind.
        output_sizes: The sizes of `BatchValues.outputs`.
        batch_size: The number of rows to compute at once, or None for all.
        has_aux: Whether the objective returns an `aux`, which `program` omits.
        returns_float32: Whether the objective returns float32 or a narrower float.
        gradient_revision: A cache key for the gradient, if the algorithm uses it. The text of
            `program` omits custom derivative rules.
    """

    program: Program
    args: list[Array | None]
    noisy: bool = static()
    has_a_priori_constraints: bool = static()
    constrained: bool = static()
    output_sizes: OutputSizes = static()
    batch_size: int | None = static()
    has_aux: bool = static(default=False)
    returns_float32: bool = static(default=False)
    gradient_revision: Hashable = static(default=None)

    @staticmethod
    def of(objective: Callable, args: tuple, space: Space, config: RunConfig) -> "TracedObjective":
        """Traces the objective twice, and raises `InputError` unless the traces are equal."""
        is_noisy, constraints = isinstance(objective, Noisy), config.a_priori_constraints
        call_objective, inputs = bind_objective(objective, args, space)
        value_dtypes: list[np.dtype] = []
        has_aux = False

        def evaluate_point(variables: list, key: PRNGKeyArray, tracers: list) -> tuple:
            nonlocal has_aux
            point = space.layout.structure.unflatten(iter(variables))
            a_priori = None if constraints is None else constraints.compute_values(point)
            outcome = call_objective(point, key, tracers)
            value, residuals, has_aux = outcome.value, None, outcome.aux is not None
            value_dtypes.extend(x.dtype for x in jax.tree.leaves(value) if hasattr(x, "dtype"))
            if config.is_least_squares:
                residuals = flatten_residuals(value)
                value, residuals = jnp.square(residuals).sum(), reduce_residuals(residuals)
            return (
                parse_value(value, config.objective_count),
                flatten_outcome(outcome, config.equality_tolerance),
                a_priori,
                residuals,
            )

        program = trace_objective(evaluate_point, inputs)
        if not program.is_equivalent(trace_objective(evaluate_point, inputs)):
            raise InputError(
                "The objective differs from one call to the next, and compiling it would turn its "
                "random numbers into constants. Draw them with jax.random from the key that "
                "lj.noisy passes, or use lj.external(f, noisy=True)."
            )
        output_variables: Any = program.code.jaxpr.outvars
        _, outcome_size, a_priori_size, residual_count = program.code.outputs.unflatten(
            variable.aval.size for variable in output_variables
        )
        traced = TracedObjective(
            program=program,
            args=inputs[-1],
            has_aux=has_aux,
            noisy=is_noisy,
            has_a_priori_constraints=constraints is not None,
            constrained=constraints is not None or outcome_size is not None,
            output_sizes=OutputSizes(
                _count_columns(outcome_size), residual_count or 0, _count_columns(a_priori_size)
            ),
            batch_size=config.batch_size,
            returns_float32=any(
                jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 8 for dtype in value_dtypes
            ),
        )
        if not config.algorithm.needs_gradient:
            return traced

        def sample_gradient(traced: TracedObjective, space: Space) -> Genes:
            rng = Random.of(0)
            return traced.compute_gradient(space, space.sample(rng.key(), 1), rng, 1.0)

        revision = Program.trace(sample_gradient, traced, space).compute_cache_key()
        return replace(traced, gradient_revision=revision)

    def evaluate_batch(
        self,
        space: Space,
        genes: Genes,
        rng: Random,
        sign: Float[Any, "*objectives"],
        prefix_length: Int[Array, ""] | None = None,
    ) -> BatchValues:
        """Evaluates the objective and the constraints at each row.

        With `prefix_length`, only that many rows are valid, and a CPU does not compute the others.
        """

        def evaluate_row(row: tuple[Genes, PRNGKeyArray]) -> tuple:
            point, key = row
            return self.program(space.layout.decode_variables(point), key, self.args)

        inputs = genes, rng.keys(count_rows(genes))

        def evaluate_all_rows() -> tuple:
            if self.batch_size is None:
                return jax.vmap(evaluate_row)(inputs)
            return jax.lax.map(evaluate_row, inputs, batch_size=self.batch_size)

        if prefix_length is None:
            values, constraints, a_priori, residuals = evaluate_all_rows()
        else:
            values, constraints, a_priori, residuals = select_by_platform(
                lambda: map_prefix(evaluate_row, inputs, prefix_length), evaluate_all_rows
            )
        empty = np.zeros((len(values), 0), values.dtype)
        outputs = Outputs(
            empty if constraints is None else reduce_constraints(constraints),
            empty if residuals is None else residuals,
            empty if a_priori is None else reduce_constraints(a_priori),
        )
        if a_priori is None:
            return BatchValues(Fitness.of(values, constraints, sign), None, outputs)
        both = a_priori if constraints is None else jnp.concatenate([a_priori, constraints], axis=1)
        return BatchValues(Fitness.of(values, both, sign), sum_violations(a_priori), outputs)

    def compute_gradient(
        self, space: Space, genes: Genes, rng: Random, sign: Float[Any, ""]
    ) -> Genes:
        """Differentiates the first row's loss, with the key that `evaluate_batch` gives it.

        The entries for integer genes are zero.
        """

        def compute_loss(point: Genes) -> Float[Array, ""]:
            return (
                sign
                * self.program(space.layout.decode_variables(point), rng.keys(1)[0], self.args)[0]
            )

        point = tree_index(genes, 0)
        try:
            gradient = jax.grad(compute_loss, allow_int=True)(point)
        except (ValueError, NotImplementedError) as error:
            raise InputError(
                f"JAX cannot differentiate the objective; use lj.PatternSearch(). {error}"
            ) from error
        return jax.tree.map(
            lambda block, leaf: block if block.dtype == leaf.dtype else 0 * leaf, gradient, point
        )

    def evaluate_on_host(
        self, space: Space, genes: Genes
    ) -> tuple[Float[np.ndarray, " rows *objectives"], Float[np.ndarray, " rows"]]:
        """Returns each row's value, which is infinite if it failed, and its violation."""
        fitness = jax.device_get(_evaluate_rows(self, space, genes))
        values = fitness.loss if fitness.objectives is None else fitness.objectives
        return values, np.zeros(len(values)) if fitness.violation is None else fitness.violation

    def compute_a_priori_violations(
        self, space: Space, genes: Genes
    ) -> Float[Array, " rows"] | None:
        """Call it under `jit`, which removes the objective itself as dead code."""
        return self.evaluate_batch(space, genes, Random.of(0), 1.0).a_priori_violation


@jax.jit
def _evaluate_rows(objective: TracedObjective, space: Space, genes: Genes) -> Fitness:
    return objective.evaluate_batch(space, genes, Random.of(0), 1.0).fitness


def _count_columns(constraint_count: int | None) -> int:
    return len(reduce_constraints(np.zeros(constraint_count or 0), np))


def map_prefix(function: Callable, inputs: PyTree, length: Int[Array, ""] | int) -> PyTree:
    """Applies `function` to the first `length` rows in sequence. The other outputs are zero."""

    def write_row(index: Int[Array, ""], outputs: PyTree) -> PyTree:
        output = function(tree_index(inputs, index))
        return jax.tree.map(lambda column, entry: column.at[index].set(entry), outputs, output)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(function), inputs))
    return jax.lax.fori_loop(0, length, write_row, zeros)


def bind_objective(objective: Callable, args: tuple, space: Space) -> tuple[Callable, tuple]:
    """Prepares `objective` for `trace_objective`.

    Returns:
        A function of a point, a key and the traced leaves of `args`, which returns an `Outcome`;
        and the shapes of one point's variables and of a key, followed by those leaves.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(args)

    def call_objective(point: PyTree, key: PRNGKeyArray, tracers: list) -> Outcome:
        merged = [leaf if t is None else t for leaf, t in zip(leaves, tracers, strict=True)]
        keys = [key] * isinstance(objective, Noisy)
        output = objective(point, *keys, *structure.unflatten(merged))
        return output if isinstance(output, Outcome) else Outcome(output)

    arrays = [_to_traced_argument(leaf) for leaf in leaves]
    return call_objective, (*_sample_inputs.eval_shape(space), arrays)


def _to_traced_argument(leaf: Any) -> Array | None:
    """Returns numeric data as an array, and None for anything else, such as a string or a bool."""
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, np.ndarray | np.number | int | float) and not isinstance(leaf, bool):
        array = np.asarray(leaf)
        if array.dtype.kind in "iu":
            converted = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
            if (converted != array).any():
                raise PrecisionError("args holds integers beyond 32 bits.")
        if array.dtype.kind in "biufc":
            with np.errstate(over="ignore"):  # the run then switches to float64
                return jnp.asarray(array)
    return None


@jax.jit
def _sample_inputs(space: Space) -> tuple:
    """Returns one point's variables and a key. Only their shapes are used, which `jit` caches."""
    key = Random.of(0).key()
    return space.layout.decode_variables(tree_index(space.sample(key, 1), 0)), key


def trace_objective(function: Callable, inputs: tuple) -> Program:
    try:
        return Program.trace(function, *inputs)
    except InputError:
        raise
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            f"JAX cannot trace the objective or its constraints ({type(error).__name__}). Use "
            "jax.numpy, with jnp.where in place of `if`; numbers in args are traced too. "
            + _EXTERNAL_HINT
        ) from error
    except Exception as error:
        error.add_note(
            "lemjax was tracing f(x, *args) with JAX, or f(x, key, *args) under lj.noisy. "
            + _EXTERNAL_HINT
        )
        raise
