"""The circuitry problem: a coil's model with its search space."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

import lemjax as lj
from lemjax.problems.coil.airside import compute_tube_positions
from lemjax.problems.coil.circuitry import Circuitry
from lemjax.problems.coil.description import DescriptionInput, read_description
from lemjax.problems.coil.layout import Layout, build_baseline_layouts, stack_layouts
from lemjax.problems.coil.model import Model, Rating

ALGORITHM = lj.LEM3(17, learner=(lj.AQ(), lj.KNN(3)), memory=5, high=0.5, low=0.3)
"""The default algorithm for maximising capacity."""

_DEFAULT_BUDGET = 20_000
_MAX_INITIAL_BASELINES = 8  # in the initial population
# Equal coils share one variable, and therefore their compiled programs.
_get_circuitry = functools.lru_cache(Circuitry)
_rate_batch = jax.jit(jax.vmap(Model.rate, (None, 0)))


class Coil:
    """A finned-tube coil at an operating point, whose circuitry can be rated or optimised.

    Use it in place of `design` to run several trials, or to rate layouts of your own.

    Args:
        kind: "evaporator" or "condenser".
        description: The geometry and operating point: a TOML file, or a dict of its tables. By
            default, `example(kind)`.
        airflow: "uniform" or "uneven" replaces the face velocity profile, and keeps its mean. By
            default the description's profile is used.

    Attributes:
        description: The validated description, with a namespace for each table.
        space: The `lj.Variable` whose values are this coil's manufacturable `Layout`s.
        model: The heat exchanger model. `model.rate(layout)` is a pure function, for use in `jit`
            and `vmap`.

    Raises:
        InputError: If the description is invalid or outside the range of the model.
    """

    def __init__(
        self, kind: str, description: DescriptionInput = None, airflow: str | None = None
    ) -> None:
        self.description = read_description(kind, description, airflow)
        tubes = self.description.tubes
        geometry = tubes.rows, tubes.per_row, tubes.pitch, tubes.row_pitch
        model = Model.from_description(self.description, compute_tube_positions(*geometry))
        capacity_rates = model.air.capacity_rate
        air_fractions = tuple((capacity_rates / capacity_rates[0].sum()).ravel().tolist())
        self.space = _get_circuitry(*geometry, tubes.longest_bend, air_fractions)
        self.model = jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, float), model))

    def rate(self, layouts: Layout) -> Rating:
        """Solves for the steady state of the coil with the given circuitry.

        Args:
            layouts: One layout, or several stacked on a leading axis.

        Returns:
            A `Rating` of NumPy arrays, with the same leading axis. Its `capacity` is in watts, and
            NaN if there is no solution; its `pressure_drop` is in pascals.

        Raises:
            InputError: If the layout has another number of tubes than the coil.
        """
        tube_count, expected_count = (
            2 * np.shape(layouts.entries)[-1],
            len(self.space.tube_positions),
        )
        if tube_count != expected_count:
            raise lj.InputError(
                f"The layout has {tube_count} tubes, but this coil has {expected_count}."
            )
        is_single = np.ndim(layouts.entries) == 1
        ratings = _rate_batch(self.model, lj.tree_index(layouts, None) if is_single else layouts)
        ratings = jax.tree.map(np.asarray, ratings)
        return lj.tree_index(ratings, 0) if is_single else ratings

    @functools.cached_property
    def conventional(self) -> dict[str, tuple[Layout, float]]:
        """The baseline layouts with their capacities in watts, by name, best first.

        They are the counter-flow, parallel-flow and interleaved layouts that are manufacturable and
        have a solution.
        """
        baselines = build_baseline_layouts(self.space.rows, self.space.per_row)
        layouts = stack_layouts(baselines.values())
        capacities = np.asarray(self.rate(layouts).capacity)
        is_manufacturable = np.asarray(jax.jit(jax.vmap(self.space.is_manufacturable))(layouts))
        is_valid = np.isfinite(capacities) & is_manufacturable
        if not is_valid.any():
            raise lj.InputError(
                "No baseline layout has a solution: the pressure drop shifts the saturation "
                "temperature beyond air.temperature. Lower refrigerant.mass_flow or tubes.length."
            )
        names, order = list(baselines), np.argsort(-capacities, kind="stable")
        return {names[i]: (baselines[names[i]], float(capacities[i])) for i in order if is_valid[i]}

    def search(
        self, front: bool = False, algorithm: lj.Algorithm | None = None, **options: Any
    ) -> Any:
        """Optimises the circuitry.

        Args:
            front: Whether to find the Pareto front of capacity and refrigerant pressure drop. By
                default only the capacity is maximised.
            algorithm: By default `ALGORITHM`, or with `front`, `lj.LEMMO(surrogate_budget=0)`.
            **options: Passed to `lj.maximize` or `lj.pareto`, such as `trials` and `seed`.
                `budget` defaults to 20,000, and `initial` to the best eight of `conventional`.

        Returns:
            The return value of `lj.maximize`, or with `front`, of `lj.pareto`. Its points are
            `Layout`s.
        """
        if "initial" not in options:
            count = _MAX_INITIAL_BASELINES
            if algorithm is not None:
                count = min(count, algorithm.population_size)
            options["initial"] = [layout for layout, _ in self.conventional.values()][:count]
        if options.get("budget") is None:
            options["budget"] = _DEFAULT_BUDGET
        options["args"] = (self.model,)
        if front:
            algorithm = algorithm or lj.LEMMO(surrogate_budget=0)
            return lj.pareto(
                _compute_objectives, self.space, ["max", "min"], algorithm=algorithm, **options
            )
        return lj.maximize(
            _compute_capacity, self.space, algorithm=algorithm or ALGORITHM, **options
        )


def _compute_capacity(layout: Layout, model: Model) -> Float[Array, ""]:
    return model.rate(layout).capacity


def _compute_objectives(layout: Layout, model: Model) -> tuple[Float[Array, ""], Float[Array, ""]]:
    rating = model.rate(layout)
    return rating.capacity, rating.pressure_drop
