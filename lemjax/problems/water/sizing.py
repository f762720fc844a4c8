"""The pipe-sizing problem: a network with its catalogue and pressure limits."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

import lemjax as lj
from lemjax.problems.aliases import FilePath
from lemjax.problems.water import inputs
from lemjax.problems.water.benchmarks import BENCHMARKS
from lemjax.problems.water.epanet.project import Project
from lemjax.problems.water.inputs import CatalogueInput, LimitsInput, PipeSelection
from lemjax.problems.water.network import HydraulicState
from lemjax.problems.water.scoring import Model, Score, Scoring
from lemjax.problems.water.thrift import Thrift
from lemjax.utils.files import format_choices, read_bytes

FRONTS = {"resilience": ("min", "max"), "deficit": ("min", "min")}
"""The values of `front`, with the directions of cost and of that second objective."""

ENGINES = ("auto", "jax", "epanet")
"""The values of `engine`."""

_BENCHMARK_MIN_PRESSURE = 30
_MAX_AUTO_LOOPS, _MAX_AUTO_LINKS = 30, 2000  # "auto" selects EPANET for larger networks


class Sizing:
    """A pipe-sizing problem. A design is a vector with an index into `sizes` for each of `pipes`.

    Use it in place of `design` to run several trials, or to score designs of your own.

    Args:
        network: An EPANET .inp file, or a key of `BENCHMARKS`.
        pipes: The catalogue: a CSV file, or a dict of cost per unit length by diameter.
        min_pressure: The minimum pressure at every junction and time step.
        limits: Exceptions to `min_pressure`: a CSV file, or a dict of pressure by node ID.
        size: The IDs of the pipes to size, or "all". By default, the pipes with a placeholder
            diameter, or all open pipes if there are none.
        engine: One of `ENGINES`.

    Attributes:
        name: The name of the benchmark or of the network's file.
        network: The network as arrays.
        pipes: The IDs of the pipes to size.
        sizes: The catalogue's diameters, in ascending order.
        space: The search space, an `lj.Integer` with one entry for each of `pipes`.
        largest_design: The design that gives every pipe the largest diameter.
        budget: The default number of hydraulic simulations.
        engine: The solver that `search` uses, "jax" or "epanet".

    Raises:
        InputError: If an input is invalid, or `engine` cannot simulate the network.

    Example:
        ```python
        from lemjax.problems import water

        sizing = water.Sizing("two-loop")
        print(sizing.score(sizing.largest_design))
        ```
    """

    def __init__(
        self,
        network: FilePath,
        pipes: CatalogueInput = None,
        min_pressure: float | None = None,
        *,
        limits: LimitsInput = None,
        size: PipeSelection = None,
        engine: str = "auto",
    ) -> None:
        benchmark = BENCHMARKS.get(network) if isinstance(network, str) else None
        self.name = str(network) if benchmark else Path(network).name
        sources = None if benchmark else network, pipes, limits
        self.input_paths = [source for source in sources if isinstance(source, str | Path)]
        self.inp = benchmark.build_inp() if benchmark else read_bytes(network)
        self.network = Project(self.inp, str(network)).read_network()
        self._check_connectivity(str(network))
        if benchmark:
            pipes = benchmark.build_catalogue() if pipes is None else pipes
            if min_pressure is None:
                min_pressure = _BENCHMARK_MIN_PRESSURE
                if benchmark.min_heads and limits is None:
                    psi_per_foot = self.network.units.pressure_per_foot
                    limits = {n: psi_per_foot * head for n, head in benchmark.min_heads.items()}
        self.sized_links = inputs.select_sized_links(size, self.network)
        self.pipes = [self.network.links[link] for link in self.sized_links]
        catalogue = inputs.read_catalogue(pipes, self.network)
        self.sizes = catalogue.diameters
        min_heads = inputs.compute_min_heads(self.network, min_pressure, limits)
        self.scoring = Scoring.from_network(self.network, self.sized_links, catalogue, min_heads)
        pipe_count = len(self.pipes)
        self.space = lj.Integer(0, len(self.sizes) - 1, pipe_count)
        self.largest_design = np.full(pipe_count, len(self.sizes) - 1)
        self.budget = benchmark.budget if benchmark else min(1000 * max(pipe_count, 10), 200_000)
        self.engine = self._select_engine(engine)

    @functools.cached_property
    def model(self) -> Model:
        """The JAX engine. `model.score(design)` is a pure function, and requires x64."""
        with jax.enable_x64(True):
            return jax.device_put(Model.from_network(self.network, self.scoring))

    def simulate(self, design: Int[np.ndarray, " sized"]) -> list[HydraulicState]:
        """Simulates a design with EPANET, at tight tolerances.

        Args:
            design: An index into `sizes` for each of `pipes`.

        Returns:
            The `heads`, `flows` and `demands` of each time step; empty if there is no solution.
        """
        self._project.set_diameters(self.sized_links, self.sizes[design])
        return self._project.simulate()

    def score(
        self, design: Int[np.ndarray, " sized"], states: list[HydraulicState] | None = None
    ) -> Score:
        """Scores a design with EPANET.

        Args:
            design: An index into `sizes` for each of `pipes`.
            states: The design's hydraulic solution. By default, `simulate(design)`.

        Returns:
            The `cost`, and the `deficit` and `resilience` at their worst time steps. The last two
            are NaN if there is no solution.
        """
        states = self.simulate(design) if states is None else states
        scores = [self.scoring.score(design, state) for state in states]
        deficit = max((score.deficit for score in scores), default=np.nan)
        resilience = min((score.resilience for score in scores), default=np.nan)
        return Score(self.scoring.compute_cost(design), deficit, resilience)

    def compute_margins(
        self,
        states: list[HydraulicState],
        reference_heads: Float[np.ndarray, " junctions"] | None = None,
    ) -> Float[np.ndarray, " junctions"]:
        """Computes each junction's lowest pressure above a reference.

        Args:
            states: A result of `simulate`.
            reference_heads: The heads to subtract. By default, the junctions' minimum heads.

        Returns:
            The minimum over the time steps, in the network's pressure unit.
        """
        if reference_heads is None:
            reference_heads = self.scoring.min_heads
        units = self.network.units
        lowest_heads = np.min([state.heads[: len(reference_heads)] for state in states], axis=0)
        return (lowest_heads - reference_heads) * units.pressure_per_foot / units.length_per_foot

    def search(
        self, front: str | None = None, algorithm: lj.Algorithm | None = None, **options: Any
    ) -> Any:
        """Runs the optimiser, without the final verification by EPANET that `design` adds.

        Args:
            front: "resilience" or "deficit", to find the Pareto front of cost and that objective.
                By default only the cost is minimised.
            algorithm: By default `Thrift`, or with `front`, `lj.LEMMO(surrogate_budget=0)`.
            **options: Passed to `lj.minimize` or `lj.pareto`, such as `trials` and `seed`.
                `budget` defaults to `self.budget`, and `initial` to `largest_design`.

        Returns:
            The return value of `lj.minimize`, or with `front`, of `lj.pareto`.
        """
        if front is not None and front not in FRONTS:
            raise lj.InputError(f"front is {front!r}; use None, {format_choices(FRONTS)}.")
        options.setdefault("initial", self.largest_design)
        if options.get("budget") is None:
            options["budget"] = self.budget
        with jax.enable_x64(True):
            objective: Any = functools.partial(_evaluate_in_jax, front)
            if self.engine == "jax":
                options["args"] = (self.model,)
            else:
                # The objective ignores these. They identify the network in a checkpoint.
                options["args"] = (
                    hashlib.sha256(self.inp).hexdigest(),
                    self.sized_links,
                    self.scoring,
                )
                objective = lj.external(lambda x, *_: _select_objectives(front, self.score(x)))
            if front:
                algorithm = algorithm or lj.LEMMO(surrogate_budget=0)
                return lj.pareto(
                    objective, self.space, FRONTS[front], algorithm=algorithm, **options
                )
            algorithm = Thrift(self.scoring.prices) if algorithm is None else algorithm
            return lj.minimize(objective, self.space, algorithm=algorithm, **options)

    @functools.cached_property
    def _project(self) -> Project:
        return Project(self.inp, self.name)

    def _check_connectivity(self, path: str) -> None:
        forest = self.network.build_spanning_forest(self.network.is_closed)
        for node in range(self.network.junction_count):
            if node not in forest:
                raise lj.InputError(
                    f"{path}: node {self.network.nodes[node]} is not connected to a source."
                )

    def _select_engine(self, engine: str) -> str:
        unsupported, link_count = self.network.epanet_only_features, len(self.network.links)
        if engine not in ENGINES:
            raise lj.InputError(f"engine is {engine!r}; use {format_choices(ENGINES)}.")
        if engine == "jax" and unsupported:
            raise lj.InputError(
                f"{self.name} has {', '.join(unsupported)}, which the JAX engine does not "
                'support; use engine="epanet".'
            )
        if engine != "auto":
            return engine
        loop_count = link_count - self.network.junction_count
        is_small = loop_count <= _MAX_AUTO_LOOPS and link_count <= _MAX_AUTO_LINKS
        return "jax" if is_small and not unsupported else "epanet"


def _evaluate_in_jax(
    front: str | None, design: Int[Array, " sized"], model: Model
) -> tuple | lj.Outcome:
    return _select_objectives(front, model.score(design))


def _select_objectives(front: str | None, score: Score) -> tuple | lj.Outcome:
    """Returns the objectives of `front`. The deficit is a constraint unless it is one of them."""
    if front == "deficit":
        return score.cost, score.deficit
    return lj.Outcome((score.cost, score.resilience) if front else score.cost, score.deficit)
