"""Small formulas that several algorithms share."""

from jaxtyping import Array, ArrayLike, Float, Int


def round_up_to_multiple(count: Int[Array, ""], factor: Int[ArrayLike, ""]) -> Int[Array, ""]:
    return -(-count // factor) * factor


def refine_inverse(
    matrix: Float[Array, "dim dim"], inverse: Float[Array, "dim dim"]
) -> Float[Array, "dim dim"]:
    """Takes one Newton-Schulz step, so that rounding errors do not accumulate in `inverse`."""
    return 2 * inverse - inverse @ matrix @ inverse
