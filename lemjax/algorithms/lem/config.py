"""LEM's phases, which of them apply to a space, and the sizes of its arrays."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from lemjax.local_search.hessian import MAX_DENSE_DIMENSION
from lemjax.local_search.trust_region.columns import ColumnLayout
from lemjax.local_search.trust_region.models import count_model_points
from lemjax.spaces.embedding import Embedding
from lemjax.spaces.real import RealBlock
from lemjax.spaces.space import Space
from lemjax.utils.arithmetic import round_up_to_multiple

if TYPE_CHECKING:
    from lemjax.algorithms.lem.portfolio import Portfolio

# Users select and count actions. An action consists of one or more phases.
ACTIONS = ("sample", "newton", "axes")
SAMPLE_ACTION, NEWTON_ACTION, AXES_ACTION = range(len(ACTIONS))

# Checkpoints store these values, so a new phase takes the next free one.
CMA_PHASE = 0
BFGS_PHASE = 1
BRENT_STEP_PHASE = 2
IMPLICIT_FILTERING_PHASE = 3
SEPARABILITY_TEST_PHASE = 4
INITIAL_PHASE = 5
TRUST_REGION_PHASE = 6
BAYESIAN_PHASE = 7
# For each phase in that order, the action that its points count towards.
PHASE_ACTIONS = (
    SAMPLE_ACTION,
    NEWTON_ACTION,
    AXES_ACTION,
    AXES_ACTION,
    SAMPLE_ACTION,
    SAMPLE_ACTION,
    NEWTON_ACTION,
    SAMPLE_ACTION,
)

DEFAULT_FIRST_COUNT = 4
BAYESIAN_TRAINING_SIZE = 64

_MAX_OFFSPRING = 128  # per CMA-ES iteration
_MAX_OFFSPRING_GENES = 32_000  # summed over those offspring
_MIN_TRAINING_SIZE = 40
_MAX_TRAINING_SIZE = 320
_MAX_LOCAL_MODEL_SIZE = 130
# Beyond the first, BFGS is as good as the trust region, unless there are outputs to model.
_MAX_SCALAR_TRUST_REGION_DIMENSION = 48
_MAX_TRUST_REGION_DIMENSION = 100
_MAX_BAYESIAN_GENES = 24


class LEMConfig:
    """The settings of a `Portfolio`, resolved for one space at trace time.

    Attributes:
        embedding: The ordered genes as a float vector.
        batch_size: The number of rows in a batch and in the population.
        worker_count: Batches hold a multiple of this many points, where possible.
        is_noisy: Whether the objective is noisy.
        is_expensive: Whether an evaluation takes about as long as a model's fit, or longer.
        is_dense: Whether the Hessian and the covariance are full matrices.
        has_surrogate: Whether a surrogate model ranks the offspring.
        output_sizes: The number of constraints and residuals.
        has_outputs: Whether there are any.
        column_layout: Their order in the trust region's models.
        has_trust_region: Whether that phase can run. Phases that cannot are not compiled.
        has_bayesian_phase: Likewise.
        has_bfgs: Likewise.
        has_brent_step: Likewise.
        has_implicit_filtering: Likewise.
        trusts_initial_points: Whether the search starts from the user's points without sampling
            the box first.
        initial_count: How many rows of the initial population are evaluated.
        max_offspring_count: The capacity of the offspring arrays.
        initial_offspring_count: CMA-ES's λ before the first restart.
        prediction_chunk_size: How many offspring the surrogate model predicts at once.
        training_size: The number of points to which the surrogate model is fitted.
        local_model_size: Likewise for the trust region's models.
        buffer_size: The capacity of the training buffer.
    """

    def __init__(self, settings: "Portfolio", space: Space) -> None:
        self.embedding = embedding = Embedding(space)
        dimension = embedding.size
        self.batch_size = settings.population_size
        self.worker_count = settings.worker_count if settings.pads_batches else 1
        self.is_noisy, self.is_expensive = settings.is_noisy, settings.is_expensive
        self.is_dense = dimension <= MAX_DENSE_DIMENSION
        self.has_surrogate = self.is_dense and settings.has_surrogate

        self.output_sizes = sizes = settings.output_sizes
        self.has_outputs = any(sizes)
        self.column_layout = ColumnLayout(*sizes)
        if self.has_outputs:
            has_reals = any(isinstance(block, RealBlock) for block in space.blocks)
            suits_models = has_reals and dimension <= _MAX_TRUST_REGION_DIMENSION
        else:
            suits_models = embedding.is_all_real and settings.is_expensive
            suits_models &= dimension <= _MAX_SCALAR_TRUST_REGION_DIMENSION
        allows_newton = "newton" in settings.actions and not self.is_noisy
        self.has_trust_region = suits_models and allows_newton and settings.has_surrogate
        is_small_and_mixed = not embedding.is_all_real and space.size <= _MAX_BAYESIAN_GENES
        allows_model = self.has_surrogate and settings.is_expensive and not self.is_noisy
        self.has_bayesian_phase = is_small_and_mixed and allows_model and not self.has_trust_region

        # The other local searches see one number for each point, and would waste the outputs.
        allows_local_search = embedding.is_all_real and not self.is_noisy
        allows_local_search &= not (self.has_trust_region and self.has_outputs)
        allows_axes = allows_local_search and embedding.is_bounded and dimension > 1
        self.has_bfgs = allows_local_search and allows_newton
        self.has_brent_step = allows_axes and "axes" in settings.actions
        given_count, first_count = settings.given_count, settings.first_count
        is_default = first_count == DEFAULT_FIRST_COUNT
        self.trusts_initial_points = (given_count > 0) & is_default & self.has_trust_region
        min_count = jnp.where(self.trusts_initial_points, 1 + self.has_brent_step, first_count)
        self.initial_count = jnp.maximum(min_count, given_count)
        # In fewer dimensions, CMA-ES is as fast.
        self.has_implicit_filtering = self.has_brent_step and not self.is_dense

        self.max_offspring_count = max(
            self.batch_size, min(_MAX_OFFSPRING, _MAX_OFFSPRING_GENES // dimension), 16
        )
        default_lambda = 4 + int(3 * np.log(space.size))
        self.initial_offspring_count = default_lambda * (1.5 if self.has_surrogate else 1)
        self.prediction_chunk_size = min(
            int(2 * self.initial_offspring_count), self.max_offspring_count
        )
        # Enough points to fit a full quadratic, and twice as many with noise.
        quadratic_size = int(0.6 * (dimension + 1) * (dimension + 2))
        size = max(12 * dimension, quadratic_size, _MIN_TRAINING_SIZE) * (1 + self.is_noisy)
        self.training_size = (
            min(size, _MAX_TRAINING_SIZE) if self.has_surrogate else _MIN_TRAINING_SIZE
        )
        max_model_size = max(_MAX_LOCAL_MODEL_SIZE, 2 * dimension + 10)
        self.local_model_size = min(count_model_points(dimension), max_model_size)
        self.buffer_size = max(
            self.training_size,
            2 * self.local_model_size * self.has_trust_region,
            BAYESIAN_TRAINING_SIZE * self.has_bayesian_phase,
        )

    def round_up_to_workers(self, count: Int[Array, ""]) -> Int[Array, ""]:
        """Rounds `count` up to a multiple of `worker_count`, so that no worker is idle."""
        return round_up_to_multiple(count, self.worker_count)

    def count_batch_rows(self, pending_count: Int[Array, ""]) -> Int[Array, ""]:
        """Returns how many rows the next batch evaluates, including any padding."""
        size, worker_count = self.batch_size, self.worker_count
        max_count = jnp.where(worker_count > size, size, size - size % worker_count)
        return jnp.minimum(self.round_up_to_workers(pending_count), max_count).astype(jnp.int32)
