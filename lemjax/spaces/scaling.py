"""Infers the scale of each unbounded entry from its initial value.

A large value is always evidence of a large scale. A small one is not: it may be a random draw or a
network's weight. It counts only if the point is badly scaled, which means that its magnitudes
differ by more than draws from one distribution would, or if the entry cannot change sign.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from lemjax.spaces.base import concatenate_flat

type _Values = Float[np.ndarray, "..."]

_MAX_UNIT_MAGNITUDE = 10  # up to which an entry of a well scaled point has scale 1
_MAX_WEIGHT_MAGNITUDE = 1000  # a point with a matrix and no larger entry counts as a network
_ROUNDING_ERROR = 1e-15  # relative to the largest entry, as in sin(π)
# The smallest of n normal draws is below 1 / (1000 n) of the largest in about 0.2% of samples.
_MAX_RATIO_PER_ENTRY = 1000
_MAX_DECILE_RATIO = 10_000  # about 13 for normal draws


def infer_scales(
    arrays: Sequence[_Values], has_fixed_sign: Sequence[Bool[np.ndarray, "..."]] | None = None
) -> list[_Values]:
    """Returns a positive standard deviation for each entry of an initial point; 1 for a zero.

    Args:
        arrays: The point's leaves, which are finite.
        has_fixed_sign: For each leaf, the entries whose bounds exclude one sign.
    """
    magnitudes = [np.abs(array, dtype=float) for array in arrays]
    largest = max((leaf.max(initial=0) for leaf in magnitudes), default=0)
    if largest <= _MAX_UNIT_MAGNITUDE:
        magnitudes = [np.where(leaf < _ROUNDING_ERROR * largest, 0, leaf) for leaf in magnitudes]
    is_network = largest <= _MAX_WEIGHT_MAGNITUDE and any(leaf.ndim > 1 for leaf in magnitudes)
    is_badly_scaled = not is_network and _is_badly_scaled(concatenate_flat(magnitudes))
    scales = []
    for index, leaf in enumerate(magnitudes):
        typical = leaf if _is_badly_scaled(leaf) else np.maximum(leaf, _compute_median(leaf))
        is_informative = is_badly_scaled | (has_fixed_sign is not None and has_fixed_sign[index])
        scale = np.where(is_informative, typical, np.maximum(typical / _MAX_UNIT_MAGNITUDE, 1))
        scales.append(np.where(leaf > 0, scale, 1))
    return scales


def _is_badly_scaled(magnitudes: _Values) -> bool:
    nonzero = magnitudes[magnitudes > 0]
    if len(nonzero) < 2:
        return False
    smallest, low_decile, high_decile, largest = np.quantile(
        nonzero, [0, 0.1, 0.9, 1], method="nearest"
    )
    has_outlier = largest / (_MAX_RATIO_PER_ENTRY * len(nonzero)) > smallest
    return bool(has_outlier or high_decile / _MAX_DECILE_RATIO > low_decile)


def _compute_median(magnitudes: _Values) -> float:
    """Returns the lower median of the nonzero entries, or 0 if there are none."""
    nonzero = magnitudes[magnitudes > 0]
    return float(np.quantile(nonzero, 0.5, method="lower")) if len(nonzero) else 0.0
