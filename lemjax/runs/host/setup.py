"""Builds the trials of a host-driven run from its settings."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lemjax.results.evaluated import Evaluated
from lemjax.runs import machine
from lemjax.runs.config import RunConfig
from lemjax.runs.host.asynchronous import AsynchronousDriver
from lemjax.runs.host.driver import HostDriver
from lemjax.runs.host.outputs import OutputLayout
from lemjax.runs.host.parser import ScoreParser
from lemjax.runs.initial import EncodedPoints, get_initial_points
from lemjax.runs.jax_modes import use_host_mode
from lemjax.runs.objective import check_aux
from lemjax.spaces.centring import get_centres
from lemjax.spaces.space import Space
from lemjax.storage.fingerprint import build_identity, compute_code_digest
from lemjax.trials.trial import TrialSpec
from lemjax.utils.validation import InputError


@dataclass(frozen=True, eq=False)
class HostSetup:
    """What the trials of an `Optimizer` or an external run share.

    Attributes:
        config: The user's settings.
        spec: Those settings in float64 on the CPU, before any result is known.
        build_spec: Returns them for a problem with the given outputs.
        parser: Converts the objective's outputs.
        initial_points: The points for the first population, if any.
        worker_count: The number of evaluations that run concurrently.
        is_asynchronous: Whether results reach the algorithm in the order of their completion.
    """

    config: RunConfig
    spec: TrialSpec
    build_spec: Callable[[OutputLayout], TrialSpec]
    parser: ScoreParser
    initial_points: EncodedPoints | None
    worker_count: int
    is_asynchronous: bool

    @staticmethod
    def of(
        config: RunConfig,
        noisy: bool,
        worker_count: int = 1,
        is_asynchronous: bool = False,
        initial_points: EncodedPoints | None = None,
    ) -> "HostSetup":
        """Validates `config`. If given, `initial_points` replaces `config.initial`."""
        if config.algorithm.needs_gradient:
            raise InputError("Gradients need an objective that JAX traces; use lj.PatternSearch().")
        config.check_memory(machine.get_available_memory(machine.get_cpu_device()))
        with use_host_mode():
            space = Space(config.space, get_initial_points(config.initial))
            if initial_points is None:
                initial_points = EncodedPoints.of(
                    config.initial, space.layout, config.objective_count
                )
        if initial_points is not None and config.a_priori_constraints is not None:
            points = space.layout.decode_points(initial_points.genes)
            violations = config.a_priori_constraints.compute_violations(points)
            initial_points = initial_points.include_violations(violations)

        @functools.cache
        def build_spec(layout: OutputLayout) -> TrialSpec:
            with use_host_mode():
                return config.build_spec(
                    space,
                    initial_points,
                    noisy,
                    constrained=True,  # since any evaluation may turn out to be an `Outcome`
                    worker_count=worker_count,
                    output_sizes=layout.sizes,
                    hides_violation=not layout.is_constrained,
                )

        spec = build_spec(OutputLayout())
        parser = ScoreParser(
            config.objective_count,
            config.equality_tolerance,
            config.is_least_squares,
            keeps_vectors=spec.algorithm.needs_outputs,
        )
        return HostSetup(
            config, spec, build_spec, parser, initial_points, worker_count, is_asynchronous
        )

    def create_driver(self, trial_index: int) -> HostDriver:
        """Returns a driver that has been neither started nor resumed."""
        config = self.config
        driver_class = AsynchronousDriver if self.is_asynchronous else HostDriver
        return driver_class(
            self.build_spec, config.first_trial + trial_index, config.a_priori_constraints
        )

    def start_driver(self, trial_index: int) -> HostDriver:
        """Returns the driver of a new trial."""
        driver, initial = self.create_driver(trial_index), self.config.initial
        aux = initial.aux if isinstance(initial, Evaluated) else None
        if aux is not None and len(aux) != len(initial):
            raise InputError(f"initial has {len(initial):,} points; give one aux for each.")
        driver.start_trial(self.initial_points, check_aux(aux))
        return driver

    def build_identity(self) -> dict[str, Any]:
        """Returns the digests that a stored run must match, except those of the objective."""
        config = self.config
        with use_host_mode():
            identity = build_identity(
                self.spec, config.algorithm, "host", config.trial_count, self.initial_points
            )
        return identity | {
            "constraints": config.constraints and compute_code_digest(config.constraints),
            "equalities": config.equalities and compute_code_digest(config.equalities),
            "equality_tolerance": config.equality_tolerance,
        }

    def build_stored_settings(self) -> dict[str, Any]:
        """Returns the keywords that a checkpoint stores for `Optimizer.load`."""
        settings = self.config.get_stored_settings() | {"noisy": self.spec.noisy}
        settings["equality_tolerance"] = self.config.equality_tolerance
        centres = get_centres(self.spec.space.layout)
        return settings | ({"centres": centres} if centres else {})
