"""Moves a point that violates the a priori constraints to a nearby feasible one.

Each Gauss-Newton step projects onto the linearized constraints within the bounds. Constraints are
divided by the norms of their gradients, so their scales do not matter. The multipliers carry over
between steps, which pulls a point that has overshot back to the boundary. For linear constraints
the result is the nearest feasible point. A constraint whose normal reverses in a step, as that of
`abs(h) - tolerance` does, is from then on bounded on both sides.

The caller owns the loop: it computes the constraints and their Jacobian at `RepairState.point`, and
calls `advance_repair`, until `is_done`. A traced run does so in a `while_loop`, the host in Python.
"""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lemjax.spaces.embedding import Embedding
from lemjax.spaces.layout import Genes
from lemjax.spaces.real import RealBlock
from lemjax.spaces.space import Space
from lemjax.trials.outputs import MAX_CONSTRAINT_COLUMNS, split_groups
from lemjax.trials.projection import Projection, Slabs, project_point
from lemjax.utils.tree import create_unchecked, pytree, static, tree_where

MAX_DIFFERENCE_GENES = 1000  # for a Jacobian by finite differences
_MAX_JACOBIAN_ENTRIES = 2**16
_MIN_COLUMNS = 8
_MAX_ITERATIONS = 30
_MAX_FAILURES = 6  # steps that barely reduce the violation, or that are shortened

# Lengths are in the coordinates of `Embedding`, where a range is about 1.
_DIFFERENCE_STEP = 2.0**-14  # large enough for constraints that compute in float32
_ROUNDING_DISTANCE = 2.0**-14  # below it, a step may fail through rounding alone
_MAX_DISTANCE = 1e6
_MAX_DEPTH_FRACTION = 0.01  # of the distance moved, by which a result may be inside the boundary
_BACKTRACKING_FACTOR = 0.25
_REVERSAL_COSINE = -0.5
_WIDTH_FRACTION = 0.9  # curvature may make a band seem wider than it is

# A step aims inside the boundary by a margin, so that the point is feasible however the constraints
# are rounded. Whenever rounding defeats a step, the next margin is tried. The first three are
# multiples of the point's rounding error, and shrink to fit into a narrow tolerance. The others are
# absolute, for constraints that have large terms or compute in a narrower float.
_RELATIVE_MARGINS = (4, 1, 0.25, 16, 16, 16, 16, 16)
_ABSOLUTE_MARGINS = (0, 0, 0, 2.0**-40, 2.0**-30, 2.0**-24, 2.0**-20, 2.0**-16)

type _Point = Float[Any, "*rows size"]


@pytree
class RealGenes:
    """The genes that a repair may change, as one vector.

    Attributes:
        blocks: The space's real blocks.
        block_indices: Their indices in `Genes`.
    """

    blocks: tuple[RealBlock, ...]
    block_indices: tuple[int, ...] = static()

    @staticmethod
    def of(space: Space) -> "RealGenes":
        blocks = {i: block for i, block in enumerate(space.blocks) if isinstance(block, RealBlock)}
        return RealGenes(tuple(blocks.values()), tuple(blocks))

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def read_point(self, genes: Genes, xp: ModuleType = jnp) -> _Point:
        return xp.concatenate([genes[index] for index in self.block_indices], axis=-1)

    def write_point(self, point: _Point, template: Genes) -> Genes:
        parts = dict(zip(self.block_indices, self.split_point(point), strict=True))
        return tuple(parts.get(index, block) for index, block in enumerate(template))

    def split_point(self, point: _Point) -> Genes:
        ends = np.cumsum([block.size for block in self.blocks]).tolist()
        return tuple(point[..., a:b] for a, b in zip([0, *ends], ends, strict=False))

    def create_embedding(self) -> Embedding:
        return Embedding(create_unchecked(Space, [("blocks", self.blocks)]))

    def move_point(self, point: _Point, step: _Point) -> _Point:
        """Adds `step` to the coordinates, within the bounds. A zero step changes no bit."""
        embedding, genes = self.create_embedding(), self.split_point(point)
        moved = embedding.write_genes(embedding.embed(genes) + step, genes)
        return jnp.where(step == 0, point, jnp.concatenate(moved, axis=-1))

    def compute_neighbors(self, point: Float[Array, " size"]) -> Float[Array, "2 size"]:
        """Returns the value below and above each gene at which to take finite differences."""
        coordinates = self.create_embedding().embed(self.split_point(point))
        step = _DIFFERENCE_STEP * jnp.maximum(1, jnp.abs(coordinates) / 16)
        return self.move_point(point, jnp.stack([-step, step]))

    def merge_constraints(
        self, values: Float[Any, "*rows entries"], xp: ModuleType = jnp
    ) -> Float[Any, "*rows columns"]:
        """Bounds the Jacobian's size, by replacing groups of constraints with their violation."""
        max_count = min(
            max(_MAX_JACOBIAN_ENTRIES // self.size, _MIN_COLUMNS), MAX_CONSTRAINT_COLUMNS
        )
        if values.shape[-1] <= max_count:
            return values
        groups = split_groups(values, max_count, -xp.inf, xp)
        largest = groups.max(axis=-1)
        # With the Euclidean norm, one step satisfies a group of constraints on separate variables.
        fractions = xp.maximum(groups, 0) / xp.where(largest > 0, largest, 1)[..., None]
        return largest * xp.sqrt(xp.maximum((fractions**2).sum(axis=-1), 1))


def estimate_jacobian(
    values: Float[Any, " columns"],
    neighbor_values: Float[Any, "2 size columns"],
    offsets: Float[Any, "2 size"],
    xp: ModuleType = jnp,
) -> Float[Any, "columns size"]:
    """Takes central differences, or the steeper one-sided difference where the two disagree.

    That is the right one beside a bound or an undefined region, and at the kink of `abs(h)`.
    """
    slopes = (neighbor_values - values) / offsets[..., None]
    backward, forward = xp.where(xp.isfinite(slopes), slopes, 0)
    steeper = xp.where(xp.abs(forward) > xp.abs(backward), forward, backward)
    is_smooth = xp.abs(forward - backward) <= 0.01 * xp.abs(steeper)
    return xp.where(is_smooth, (forward + backward) / 2, steeper).T


class RepairState(NamedTuple):
    """The progress of one point's repair. Points are the vectors of `RealGenes`.

    Attributes:
        point: Where to compute the constraints next.
        result: The latest feasible point, or the original one if there has been none.
        is_repaired: Whether `result` is feasible.
        is_done: Whether the repair has ended.
        step: The last step, in coordinates.
        displacement: The sum of all steps.
        projection: The last step's projection, with its point relative to `point`.
        normals: Each constraint's unit gradient, where the last step began.
        gradient_norms: The norms of those gradients.
        distances: Each constraint's value there, divided by that norm.
        widths: The estimated width of each constraint's feasible band; infinite if it has none.
        margin_index: The index into the margins.
        failure_count: The number of steps that failed other than by rounding.
        iteration_count: The number of calls of `advance_repair`.
    """

    point: Float[Any, " size"]
    result: Float[Any, " size"]
    is_repaired: Bool[Any, ""]
    is_done: Bool[Any, ""]
    step: Float[Any, " size"]
    displacement: Float[Any, " size"]
    projection: Projection
    normals: Float[Any, "columns size"]
    gradient_norms: Float[Any, " columns"]
    distances: Float[Any, " columns"]
    widths: Float[Any, " columns"]
    margin_index: Int[Any, ""]
    failure_count: Int[Any, ""]
    iteration_count: Int[Any, ""]

    @staticmethod
    def create(point: Float[Any, " size"], column_count: int) -> "RepairState":
        origin: Any = np.zeros(point.shape, point.dtype)
        zeros: Any = np.zeros(column_count, point.dtype)
        return RepairState(
            point=point,
            result=point,
            is_repaired=np.False_,
            is_done=np.False_,
            step=origin,
            displacement=origin,
            projection=Projection(origin, zeros),
            normals=np.outer(zeros, origin),
            gradient_norms=zeros + np.inf,
            distances=zeros + _MAX_DISTANCE,
            widths=zeros + np.inf,
            margin_index=np.int32(0),
            failure_count=np.int32(0),
            iteration_count=np.int32(0),
        )


def advance_repair(
    real_genes: RealGenes,
    state: RepairState,
    values: Float[Array, " columns"],
    jacobian: Float[Array, "columns size"],
) -> RepairState:
    """Takes the merged constraints at `state.point`, and their derivatives by its genes."""
    is_feasible = (values <= 0).all()
    # Measured with the previous gradients, so that it is comparable with the previous value.
    previous_violation = state.distances.max(initial=0)
    violation = jnp.where(values <= 0, 0, values / state.gradient_norms).max()
    step_length = jnp.linalg.norm(state.step)
    has_diverged = ~(violation <= previous_violation + 2 * step_length + _ROUNDING_DISTANCE)
    is_rounding = jnp.maximum(violation, step_length) < _ROUNDING_DISTANCE
    has_stalled = is_rounding & (violation >= previous_violation / 4)
    has_failed = has_diverged | (~is_rounding & (violation > 0.7 * previous_violation))
    state = state._replace(
        result=jnp.where(is_feasible, state.point, state.result),
        is_repaired=state.is_repaired | is_feasible,
        margin_index=state.margin_index + has_stalled,
        failure_count=state.failure_count + has_failed,
        iteration_count=state.iteration_count + 1,
    )
    state, step = tree_where(
        has_diverged, _shorten_step(state), _compute_step(real_genes, state, values, jacobian)
    )
    is_exhausted = (
        (state.iteration_count >= _MAX_ITERATIONS)
        | (state.failure_count >= _MAX_FAILURES)
        | (state.margin_index >= len(_RELATIVE_MARGINS))
    )
    return state._replace(
        point=real_genes.move_point(state.point, step),
        displacement=state.displacement + step,
        is_done=state.is_done | is_exhausted | ~jnp.isfinite(step).all() | (step == 0).all(),
    )


def _shorten_step(state: RepairState) -> tuple[RepairState, Float[Array, " size"]]:
    """Returns the state after a shorter last step, and the move back to that point."""
    step = _BACKTRACKING_FACTOR * state.step
    multipliers = _BACKTRACKING_FACTOR * state.projection.multipliers
    projection = Projection(jnp.zeros_like(step), multipliers)
    return state._replace(step=step, projection=projection), step - state.step


def _compute_step(
    real_genes: RealGenes,
    state: RepairState,
    values: Float[Array, " columns"],
    jacobian: Float[Array, "columns size"],
) -> tuple[RepairState, Float[Array, " size"]]:
    """Projects onto the linearized constraints. Returns the new state, and the move to make."""
    embedding = real_genes.create_embedding()
    coordinates, coordinates_per_gene = jax.jvp(
        lambda point: embedding.embed(real_genes.split_point(point)),
        (state.point,),
        (jnp.ones_like(state.point),),
    )
    normals, gradient_norms = _normalize_rows(jacobian / coordinates_per_gene)
    is_movable = gradient_norms < jnp.inf
    distances = jnp.where(is_movable, values / gradient_norms, -_MAX_DISTANCE)
    distances = jnp.clip(distances, -_MAX_DISTANCE, _MAX_DISTANCE)
    margins = _compute_margins(state, jnp.abs(normals * coordinates).sum(axis=1), distances)
    has_reversed = (normals * state.normals).sum(axis=1) < _REVERSAL_COSINE
    predicted = state.distances + (state.normals * state.step).sum(axis=1)
    widths = jnp.where(has_reversed, -_WIDTH_FRACTION * (predicted + distances), state.widths)
    widths = jnp.where(is_movable, widths, jnp.inf)
    multipliers = state.projection.multipliers * jnp.where(has_reversed, -1, 1) * is_movable

    max_depths = _MAX_DEPTH_FRACTION * jnp.linalg.norm(state.displacement) + 4 * margins
    is_near = (multipliers <= 0) | (distances >= -max_depths)
    has_margin = (distances <= -margins / 4) | (state.margin_index > 0)
    is_done = ((values <= 0) & is_near & has_margin).all() | (~(values <= 0) & ~is_movable).any()

    slabs = Slabs(normals, distances + margins, jnp.maximum(widths - 2 * margins, 0), margins / 4)
    low, high = embedding.low - coordinates, embedding.high - coordinates
    start = Projection(state.projection.point, multipliers)
    projection, error = project_point(slabs, low, high, start, ~is_done)
    step = jnp.clip(projection.point, low, high)
    projection = projection._replace(point=projection.point - step)
    # If the linearized constraints are inconsistent, the multipliers have diverged.
    is_consistent = error <= 0.01 * jnp.linalg.norm(step)
    state = state._replace(
        is_done=is_done,
        step=step,
        projection=tree_where(is_consistent, projection, jax.tree.map(jnp.zeros_like, projection)),
        normals=normals,
        gradient_norms=gradient_norms,
        distances=distances,
        widths=jnp.where(is_consistent, widths, jnp.inf),
    )
    return state, step


def _normalize_rows(
    gradients: Float[Array, "columns size"],
) -> tuple[Float[Array, "columns size"], Float[Array, " columns"]]:
    """Returns unit rows and their norms. A row of zeros stays zero, and has an infinite norm."""
    gradients = jnp.where(jnp.isfinite(gradients), gradients, 0)  # as for a fixed gene
    largest = jnp.abs(gradients).max(axis=1)
    scaled = gradients / jnp.where(largest > 0, largest, 1)[:, None]  # squares may overflow
    norms = jnp.maximum(jnp.linalg.norm(scaled, axis=1), 1)
    return scaled / norms[:, None], jnp.where(largest > 0, largest * norms, jnp.inf)


def _compute_margins(
    state: RepairState, magnitudes: Float[Array, " columns"], distances: Float[Array, " columns"]
) -> Float[Array, " columns"]:
    table = jnp.array([_RELATIVE_MARGINS, _ABSOLUTE_MARGINS], distances.dtype)
    relative, absolute = table[:, jnp.minimum(state.margin_index, table.shape[1] - 1)]
    rounding_errors = jnp.finfo(distances.dtype).eps * (magnitudes + jnp.maximum(distances, 0))
    return relative * rounding_errors + absolute
