"""The outputs of a point as one vector, and the merit function that compares two such vectors."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lemjax.utils.tree import pytree, static


@pytree
class ColumnLayout:
    """The order of the outputs: the loss or the residuals, and then the constraints.

    Attributes:
        constraint_count: The number of constraints that an evaluation measures.
        residual_count: Zero if the first column is the loss.
        a_priori_count: The number of further constraints, which every evaluated point satisfies.
    """

    constraint_count: int = static()
    residual_count: int = static()
    a_priori_count: int = static()

    @property
    def objective_count(self) -> int:
        return max(self.residual_count, 1)

    @property
    def size(self) -> int:
        return self.objective_count + self.constraint_count + self.a_priori_count

    @property
    def has_constraints(self) -> bool:
        return self.size > self.objective_count

    @property
    def measures_vectors(self) -> bool:
        """Whether an evaluation gives constraints or residuals, which only these models can use."""
        return bool(self.constraint_count or self.residual_count)

    @property
    def set_masks(self) -> Bool[np.ndarray, "sets outputs"]:
        """The measured columns, and then the a priori ones if there are any."""
        is_measured = np.arange(self.size) < self.size - self.a_priori_count
        return np.stack([is_measured, ~is_measured])[: 1 + bool(self.a_priori_count)]

    def compute_loss(self, outputs: Float[Array, "*rows outputs"]) -> Float[Array, "*rows"]:
        if self.residual_count:
            return (outputs[..., : self.residual_count] ** 2).sum(axis=-1)
        return outputs[..., 0]

    def get_constraints(self, outputs: Float[Array, "*rows outputs"]) -> Float[Array, "*rows m"]:
        return outputs[..., self.objective_count :]

    def is_feasible(self, outputs: Float[Array, "*rows outputs"]) -> Bool[Array, "*rows"]:
        """Whether the measured constraints hold."""
        return (self.get_constraints(outputs)[..., : self.constraint_count] <= 0).all(axis=-1)

    def get_magnitudes(self, outputs: Float[Array, " outputs"]) -> Float[Array, " outputs"]:
        """Returns each output's magnitude. That of a residual is the norm of all of them."""
        if not self.residual_count:
            return jnp.abs(outputs)
        is_residual = np.arange(self.size) < self.residual_count
        return jnp.where(is_residual, jnp.sqrt(self.compute_loss(outputs)), jnp.abs(outputs))

    def compute_gain(
        self,
        outputs: Float[Array, " outputs"],
        changes: Float[Array, "*rows outputs"],
        weights: Float[Array, " m"],
        margins: Float[Array, " m"],
    ) -> Float[Array, "*rows"]:
        """Returns the decrease of `loss + weights @ max(constraints + margins, 0)`."""
        constraints, count = self.get_constraints(outputs) + margins, self.residual_count
        violations = jnp.maximum(constraints + self.get_constraints(changes), 0)
        gain = ((jnp.maximum(constraints, 0) - violations) * weights).sum(axis=-1)
        if count:
            return gain - (changes * (2 * outputs + changes))[..., :count].sum(axis=-1)
        return gain - changes[..., 0]
