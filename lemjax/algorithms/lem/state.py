"""The state of LEM's portfolio. Checkpoints store its arrays by position."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lemjax.algorithms.lem.bayesian_phase import BayesianPhaseState
from lemjax.algorithms.lem.cma_phase import CMAPhaseState
from lemjax.algorithms.lem.config import ACTIONS
from lemjax.algorithms.lem.local_phase import LocalPhaseState
from lemjax.algorithms.lem.schedule import Schedule
from lemjax.algorithms.lem.training_buffer import TrainingBuffer
from lemjax.algorithms.lem.trust_region_phase import TrustRegionPhaseState
from lemjax.operators.fitness import Fitness
from lemjax.spaces.layout import Genes
from lemjax.utils.random import Random
from lemjax.utils.tree import pytree


@pytree
class LEMState:
    """Holds the state of every phase, of which one is active.

    Attributes:
        generation: The number of rounds told, minus one.
        population: The best points so far, best first.
        fitness: The fitness of `population`.
        phase: The active phase, as one of `config`'s constants.
        asked_genes: The last batch, to detect rows that the caller has replaced.
        rng: The last `ask`'s generator, whose third stream is reserved for a restart in `tell`.
        training_buffer: The latest evaluated points.
        cma: The state of CMA-ES.
        local: The state of the separability test and of the local searches.
        trust_region: None if that phase cannot run.
        bayesian: Likewise.
        constraint_scales: The typical size of each constraint, or 0 before it is known.
        schedule: What the finished phases have achieved.
        point_counts: The number of points asked for by each of `ACTIONS`.
        restart_count: The number of restarts of CMA-ES, or -1 before its first start.
    """

    generation: Int[Array, ""]
    population: Genes
    fitness: Fitness
    phase: Int[Array, ""]
    asked_genes: Genes
    rng: Random
    training_buffer: TrainingBuffer
    cma: CMAPhaseState
    local: LocalPhaseState
    trust_region: TrustRegionPhaseState | None
    bayesian: BayesianPhaseState | None
    constraint_scales: Float[Array, " constraints"] | None
    schedule: Schedule
    point_counts: Int[Array, " actions"]
    restart_count: Int[Array, ""]

    def get_counters(self) -> dict[str, Int[Array, ""]]:
        """Returns the entries of `result.info`."""
        counters = dict(zip(ACTIONS, self.point_counts, strict=True))
        return counters | {"restarts": jnp.maximum(self.restart_count, 0)}
