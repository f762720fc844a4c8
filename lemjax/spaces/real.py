"""Real variables, on a linear or a logarithmic scale."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float64

from lemjax.spaces.base import Block, BlockGenes, VariableSpec, concatenate_flat
from lemjax.spaces.mutation import BlockMutation
from lemjax.spaces.ordered import Displacement, OrderedBlock, OrderedGenes
from lemjax.spaces.validation import check_bounds, encode_numbers
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree
from lemjax.utils.validation import FLOAT32_MIN_SPREAD, InputError, PrecisionError, check_bool

# The margin of `move_off_bounds` is a few float32 ulps. That holds in float64 too, since an
# external objective may compute in float32.
_BOUND_MARGIN = 2.0**-21  # as a fraction of the bound's magnitude
_MAX_BOUND_MARGIN = 1e-5  # as a fraction of the range

SCALES_PER_EXTENT = 4  # with an infinite bound, this many standard deviations count as the range


@pytree
class RealBlock(OrderedBlock):
    """Real genes. They are not normalised, which keeps a float's full precision near zero."""

    def subtract_coordinates(self, a: OrderedGenes, b: OrderedGenes) -> Displacement:
        return a - b

    def apply_displacement(self, genes: OrderedGenes, displacement: Displacement) -> OrderedGenes:
        return jnp.clip(genes + displacement, self.low, self.high)

    def sample(self, rng: Random, count: int) -> OrderedGenes:
        return self.apply_displacement(self.low, rng.uniform(count, self.size) * self.extent)

    def mutate(self, rng: Random, genes: OrderedGenes, mutation: BlockMutation) -> OrderedGenes:
        return self.apply_displacement(genes, mutation.sample_displacement(rng, self.extent))

    def move_off_bounds(self, genes: OrderedGenes) -> OrderedGenes:
        max_margin = _MAX_BOUND_MARGIN * self._compute_width()
        low_margin, high_margin = (
            jnp.minimum(_BOUND_MARGIN * abs(bound), max_margin) for bound in (self.low, self.high)
        )
        return jnp.clip(genes, self.low + low_margin, self.high - high_margin)

    def _compute_width(self) -> Float[Array, " genes"]:
        """Returns the finite length of each range, in the units of the genes."""
        return self.high - self.low


@pytree
class LogBlock(RealBlock):
    """Positive real genes whose coordinates are their natural logarithms."""

    def to_coordinates(self, genes: OrderedGenes) -> OrderedGenes:
        return jnp.log(genes)

    def apply_displacement(self, genes: OrderedGenes, displacement: Displacement) -> OrderedGenes:
        # The factor is applied as two square roots, since `high / low` may overflow.
        sqrt_factor = jnp.exp(displacement / 2)
        return jnp.clip(genes * sqrt_factor * sqrt_factor, self.low, self.high)


@pytree
class UnboundedBlock(RealBlock):
    """Real genes of which some lack one bound or both.

    Attributes:
        centre: The mean of the normal distribution from which such a gene is sampled.
    """

    centre: Float[Array, " genes"]

    @property
    def is_unbounded(self) -> Bool[Array, " genes"]:
        return jnp.isinf(self.low) | jnp.isinf(self.high)

    def sample(self, rng: Random, count: int) -> OrderedGenes:
        noise = rng.normal(count, self.size)
        # Row 0 is the centre itself, so that a run never ends worse than its starting point.
        step = noise * (jnp.arange(count) > 0)[:, None] * self.extent / SCALES_PER_EXTENT
        # Clipping instead of reflecting would put up to half of the samples on the finite bound.
        min_step, max_step = (
            self.compute_displacement(bound, self.centre) for bound in (self.low, self.high)
        )
        step = 2 * jnp.clip(step, min_step, max_step) - step
        uniform = (1 + jax.lax.erf(noise / 2**0.5)) / 2
        bounded = self.reset_uniformly(self.centre, uniform)
        return jnp.where(self.is_unbounded, self.apply_displacement(self.centre, step), bounded)

    def reset_uniformly(
        self, genes: OrderedGenes, uniform: Float[Array, "*rows #genes"]
    ) -> OrderedGenes:
        """An infinite range is replaced by one of length `extent` around the gene."""
        origin = jnp.where(self.is_unbounded, genes, self.low)
        fraction = jnp.where(self.is_unbounded, uniform - 0.5, uniform)
        return self.apply_displacement(origin, fraction * self.extent)

    def _compute_width(self) -> Float[Array, " genes"]:
        low, high = (self.apply_displacement(self.centre, f * self.extent) for f in (-0.5, 0.5))
        return jnp.where(self.is_unbounded, high - low, self.high - self.low)


@pytree
class UnboundedLogBlock(UnboundedBlock, LogBlock):
    """Genes on a log scale of which some lack an upper bound."""

    def apply_displacement(self, genes: OrderedGenes, displacement: Displacement) -> OrderedGenes:
        # A displacement of only 89 overflows float32.
        moved = super().apply_displacement(genes, displacement)
        return jnp.minimum(moved, jnp.finfo(moved.dtype).max)


@dataclass(frozen=True, eq=False)
class Real(VariableSpec):
    """A real scalar or array in the closed interval `[low, high]`.

    Sampling is uniform, mutation adds a step and clips to the bounds, and distance is the
    difference divided by the range. Each entry is one gene. Invalid fields raise `InputError` when
    the variable is first used.

    An entry with an infinite bound needs the run's `initial`, whose first point gives it a centre
    and a scale. Its samples are then normal, and its range counts as four times the scale.

    Attributes:
        low: The lower bound: a number or `-math.inf`, or an array with one bound per entry.
        high: The upper bound, which may be `math.inf`. An entry with `low == high` is fixed.
        shape: An integer or a tuple to which the bounds broadcast. With None, it is the broadcast
            shape of the bounds.
        log: Whether sampling, mutation and distance use the logarithm of the value, which requires
            `low > 0`. The objective still receives the value itself.

    Example:
        ```python
        space = lj.Space({"x": lj.Real(-5, 5, shape=3), "rate": lj.Real(1e-5, 1, log=True)})
        assert space.size == 4
        non_negative = lj.Space(lj.Real(0, np.inf, shape=2), initial=[0.01, 250.0])
        ```
    """

    low: Any
    high: Any
    shape: Any = None
    log: bool = False
    stored_name = "Real"

    def validate(self) -> "Real":
        bounds = check_bounds(self.low, self.high, self.shape, allow_infinite=True)
        low, high = (bound.astype(float) for bound in bounds)
        if check_bool("log", self.log) and (low <= 0).any():
            raise InputError(f"low={low.min()}: with log=True, low must be positive.")
        variable = Real(low, high, low.shape, bool(self.log))
        _ = variable._rounded_bounds  # raises now, while `Layout` can name the variable
        return variable

    @property
    def block_key(self) -> Hashable:
        return Real, self.log

    @property
    def is_unbounded(self) -> Bool[np.ndarray, "*shape"]:
        """The entries that lack one bound or both."""
        return np.isinf(self.low) | np.isinf(self.high)

    @property
    def needs_centre(self) -> bool:
        """Whether `centre_layout` must replace the variable before its block is built."""
        return bool(self.is_unbounded.any())

    def build_block(self, variables: Sequence["Real"]) -> Block:
        bounds = (variable._rounded_bounds for variable in variables)
        low, high = map(concatenate_flat, zip(*bounds, strict=True))
        extent = np.log(high, dtype=float) - np.log(low, dtype=float) if self.log else high - low
        if np.isfinite(extent).all():
            arrays = jax.device_put((low, high, extent.astype(low.dtype)))
            return LogBlock(*arrays) if self.log else RealBlock(*arrays)
        pairs = (variable._get_centre_and_scale() for variable in variables)
        centre, scale = map(concatenate_flat, zip(*pairs, strict=True))
        extent = np.where(np.isfinite(extent), extent, SCALES_PER_EXTENT * scale).astype(low.dtype)
        arrays = jax.device_put((low, high, extent, np.clip(centre, low, high).astype(low.dtype)))
        return UnboundedLogBlock(*arrays) if self.log else UnboundedBlock(*arrays)

    def describe_encoding(self) -> tuple:
        return super().describe_encoding(), self.log

    def count_values(self) -> float:
        return 1 if (self.low == self.high).all() else np.inf

    def create_placeholder(self) -> Float[np.ndarray, "*shape"]:
        centre = self._get_centre_and_scale()[0]
        low, high = (np.where(self.is_unbounded, centre, bound) for bound in (self.low, self.high))
        midpoint = np.sqrt(low) * np.sqrt(high) if self.log else low / 2 + high / 2
        return np.clip(midpoint, *self._rounded_bounds)

    def check_resolution(self) -> None:
        width, magnitude = self.high - self.low, np.maximum(abs(self.low), abs(self.high))
        if (is_narrow := (width > 0) & (width < FLOAT32_MIN_SPREAD * magnitude)).any():
            raise PrecisionError(
                f"float32 has too few values from low={self.low[is_narrow][0]} to "
                f"high={self.high[is_narrow][0]}."
            )

    def decode_on_host(self, genes: BlockGenes) -> Float64[np.ndarray, " rows *shape"]:
        # In float64, a fixed entry can be exactly the value that the user declared.
        values = np.array(genes, float).reshape(len(genes), *self.shape)
        np.copyto(values, self.low, where=self.low == self.high)
        return values

    def encode(self, values: Sequence[Any]) -> Float[np.ndarray, "rows genes"]:
        low, high = self._rounded_bounds
        numbers = encode_numbers(values, self.shape, *self.get_outer_bounds())
        with np.errstate(over="ignore"):
            genes = np.clip(numbers.astype(low.dtype), low.ravel(), high.ravel())
        if (has_overflowed := np.isinf(genes)).any():
            raise PrecisionError(f"{low.dtype} cannot represent {numbers[has_overflowed][0]}.")
        return genes

    def get_outer_bounds(self) -> tuple[Float[np.ndarray, "*shape"], Float[np.ndarray, "*shape"]]:
        """Returns the bounds of a valid value. A fixed value may have been rounded outwards."""
        low, high = self._rounded_bounds
        return np.minimum(low, self.low), np.maximum(high, self.high)

    def _get_centre_and_scale(
        self,
    ) -> tuple[Float[np.ndarray, "*shape"], Float[np.ndarray, "*shape"]]:
        """Returns placeholders, since only entries with an infinite bound use them."""
        return self.low, np.zeros(self.shape)

    @functools.cached_property
    def _rounded_bounds(self) -> tuple[Float[np.ndarray, "*shape"], Float[np.ndarray, "*shape"]]:
        """The bounds in JAX's default float type, rounded inwards so that no point is outside."""
        dtype = jnp.result_type(float)
        is_free = self.low < self.high
        with np.errstate(over="ignore", invalid="ignore"):
            low, high = self.low.astype(dtype), self.high.astype(dtype)
            low = np.where(is_free & (low < self.low), np.nextafter(low, np.inf), low)
            high = np.where(is_free & (high > self.high), np.nextafter(high, -np.inf), high)
            tiny = np.finfo(dtype).tiny  # XLA flushes subnormal numbers to zero
            width = high - low
            is_too_wide = ~((width <= 1 / tiny) | (self.is_unbounded & (width > 0)))
            is_invalid = is_too_wide | (is_free & (width < tiny)) | (self.log & (low < tiny))
        if is_invalid.any():
            raise PrecisionError(
                f"{dtype} cannot represent the range from low={self.low[is_invalid][0]} to "
                f"high={self.high[is_invalid][0]}; rescale the variable."
            )
        return low, high
