"""Real variables with a centre and a scale: those of `around`, and those with an infinite bound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from lemjax.spaces.base import Block, VariableSpec, concatenate_flat
from lemjax.spaces.real import SCALES_PER_EXTENT, Real, UnboundedBlock
from lemjax.spaces.scaling import infer_scales
from lemjax.spaces.validation import check_real_array, check_shape, encode_numbers
from lemjax.utils.validation import FLOAT32_MIN_SPREAD, InputError, PrecisionError


@dataclass(frozen=True, eq=False)
class CentredReal(Real):
    """A `Real` with the mean and the standard deviation of its unbounded entries' samples.

    It has the block and the encoding of a `Real`, so stored genes remain valid if a bound changes
    between finite and infinite.
    """

    centre: Any = None
    scale: Any = None

    def validate(self) -> "CentredReal":
        real = super().validate()
        arrays = check_real_array("initial", self.centre), check_real_array("scale", self.scale)
        check_shape(real.shape, *arrays)
        centre, scale = (np.broadcast_to(array, real.shape).astype(float) for array in arrays)
        _check_representable(centre[real.is_unbounded], scale[real.is_unbounded])
        return CentredReal(real.low, real.high, real.shape, real.log, centre, scale)

    @property
    def needs_centre(self) -> bool:
        return False

    def _get_centre_and_scale(
        self,
    ) -> tuple[Float[np.ndarray, "*shape"], Float[np.ndarray, "*shape"]]:
        return self.centre, self.scale


@dataclass(frozen=True, eq=False)
class UnboundedReal(VariableSpec):
    """One leaf of a space from `around`. Error messages use the parameter names of `around`.

    Attributes:
        centre: The leaf of `params`.
        scale: The declared scale, or 1 without one. A run's identity includes it.
        shape: The shape of `centre`.
        deviation: The standard deviation of the samples. With None, it is `scale`.
    """

    centre: Any
    scale: Any
    shape: Any = None
    deviation: Any = None
    stored_name = "Around"  # as in the files of release 0.1.0

    def validate(self) -> "UnboundedReal":
        centre = check_real_array("params", self.centre)
        scale = check_real_array("scale", self.scale)
        shape, dtype = check_shape(centre.shape, scale), jnp.result_type(float)
        if not (np.isfinite(centre) & np.isfinite(scale) & (scale >= 0)).all():
            raise InputError("params must be finite, and scale must be finite and non-negative.")
        deviation = np.broadcast_to(scale if self.deviation is None else self.deviation, shape)
        _check_representable(centre, deviation)
        scale = np.broadcast_to(scale, shape).astype(dtype)
        return UnboundedReal(centre.astype(dtype), scale, shape, deviation.astype(dtype))

    def build_block(self, variables: Sequence["UnboundedReal"]) -> Block:
        centre = concatenate_flat([variable.centre for variable in variables])
        deviation = concatenate_flat([variable.deviation for variable in variables])
        radius = np.where(deviation > 0, np.inf, 0).astype(deviation.dtype)
        arrays = centre - radius, centre + radius, deviation * SCALES_PER_EXTENT, centre
        return UnboundedBlock(*jax.device_put(arrays))

    def create_placeholder(self) -> Float[np.ndarray, "*shape"]:
        return self.centre

    def check_resolution(self) -> None:
        min_deviation = FLOAT32_MIN_SPREAD**2 * abs(self.centre)
        if ((self.deviation > 0) & (self.deviation < min_deviation)).any():
            raise PrecisionError("scale is too small relative to params for float32 to resolve.")

    def encode(self, values: Sequence[Any]) -> Float[np.ndarray, "rows genes"]:
        return encode_numbers(values, self.shape, -np.inf, np.inf).astype(self.centre.dtype)


def around(params: PyTree, scale: PyTree = None) -> PyTree:
    """Declares an unbounded real search space centred on `params`.

    The initial population consists of `params` itself and normal samples around it. For relative
    steps and distances, the range of an entry is taken to be `4 * scale`.

    Args:
        params: A pytree of finite arrays or numbers. A list of numbers is treated as one array.
        scale: The standard deviation of the samples: a number, or a pytree prefix of `params` whose
            leaves broadcast to those of `params`. An entry with zero scale is fixed. With None, it
            is 1, or about a tenth of a magnitude above 10. But if the nonzero entries differ by
            many orders of magnitude and are not a network's weights, it is each one's magnitude.

    Returns:
        A pytree of variables with the structure of `params`.

    Raises:
        InputError: If the structure of `scale` does not match that of `params`.

    Example:
        ```python
        params = {"w": np.zeros((3, 2)), "b": np.ones(2)}
        space = lj.Space(lj.around(params, scale={"w": 0.5, "b": 0.0}))  # "b" is fixed
        assert space.size == 8
        ```
    """
    if isinstance(params, list) and all(isinstance(entry, int | float) for entry in params):
        params = np.array(params)

    def declare_subtree(subtree_scale: Any, subtree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: UnboundedReal(leaf, subtree_scale), subtree)

    if scale is None:
        return _infer_deviations(declare_subtree(1.0, params))
    try:
        return jax.tree.map(declare_subtree, scale, params)
    except ValueError:
        raise InputError("scale must be a number, or a pytree structured like params.") from None


def _infer_deviations(tree: PyTree) -> PyTree:
    variables, structure = jax.tree.flatten(tree)
    try:
        centres = [check_real_array("params", v.centre).astype(float) for v in variables]
    except InputError:
        return tree  # `Layout` raises the error, with the variable's path
    if not centres or not all(np.isfinite(centre).all() for centre in centres):
        return tree
    pairs = zip(variables, infer_scales(centres), strict=True)
    return jax.tree.unflatten(structure, [replace(v, deviation=scale) for v, scale in pairs])


def _check_representable(centre: np.ndarray, scale: np.ndarray) -> None:
    """Raises `PrecisionError` if samples would overflow or underflow JAX's default float type."""
    dtype = jnp.result_type(float)
    tiny = float(np.finfo(dtype).tiny)  # XLA flushes subnormal numbers to zero
    centre, scale = centre.astype(float), scale.astype(float)
    is_invalid = np.maximum(abs(centre), scale) > 1 / tiny / SCALES_PER_EXTENT**2
    is_invalid |= (scale > 0) & (scale < tiny)
    if np.any(is_invalid):
        raise PrecisionError(
            f"{dtype} cannot represent samples around {centre[is_invalid][0]} with "
            f"scale={scale[is_invalid][0]}; rescale the variable."
        )
