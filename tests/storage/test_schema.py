"""The names, shapes and dtypes under which a trial is stored."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interfaces import assert_same
from stored_runs import ALGORITHMS, BOX, compute_distance

import lemjax as lj
from lemjax.runs.config import RunConfig
from lemjax.storage import schema
from lemjax.storage.checkpoint import Checkpoint

LAYOUTS_PATH = Path(__file__).parents[1] / "data" / "layouts.json"


def describe_layout(algorithm):
    direction = ["min"] * 2 if isinstance(algorithm, lj.ParetoAlgorithm) else "min"
    spec = RunConfig(BOX, direction, algorithm).build_spec(lj.Space(BOX), None, False, True)
    template = jax.eval_shape(spec.init_trial, np.int32(0))
    arrays = schema.encode_trial(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), template))
    return " ".join(
        f"{name}:{a.dtype.str[1:]}{list(a.shape)}".replace(" ", "") for name, a in arrays.items()
    )


@pytest.mark.parametrize("name", ALGORITHMS)
def test_stored_layout_matches_its_version(name):
    """A changed state is rebuilt on resuming. Any other change needs a migration."""
    layouts = json.loads(LAYOUTS_PATH.read_text(encoding="utf-8"))
    expected = layouts[f"{Checkpoint.version}.{schema.STATE_VERSION}"][name]
    assert describe_layout(ALGORITHMS[name]) == expected


@lj.pytree
class KeyedState:
    generation: Any
    population: Any
    fitness: lj.Fitness
    key: Any


@lj.pytree
class KeyedRandomSearch(lj.Algorithm):
    """Samples with a typed key that it keeps in its state."""

    population_size: int = lj.static(default=4)

    def init(self, space, population, constrained=False):
        fitness = lj.Fitness.create_worst((self.population_size,), constrained)
        return KeyedState(jnp.int32(-1), population, fitness, jax.random.key(1))

    def ask(self, space, state, key):
        genes = space.sample(state.key, self.population_size)
        return lj.Batch(genes, jnp.ones(self.population_size, bool)), state

    def tell(self, space, state, batch, fitness):
        key = jax.random.split(state.key)[0]
        generation = state.generation + 1
        return replace(
            state, generation=generation, population=batch.genes, fitness=fitness, key=key
        )


@pytest.mark.parametrize("wrap", [lambda f: f, lj.external], ids=["traced", "external"])
def test_state_with_a_typed_key_resumes(wrap, tmp_path, capsys):
    def solve(budget, **options):
        options |= {"algorithm": KeyedRandomSearch(), "budget": budget, "trials": 2}
        return lj.minimize(wrap(compute_distance), BOX, **options)

    path = tmp_path / "run.db"
    solve(10, checkpoint=path)
    assert_same(solve(40, checkpoint=path), solve(40))
    assert "from the stored population" not in capsys.readouterr().err
    assert solve(60, checkpoint=path, seed=1, force_resume=True).evaluations.tolist() == [60, 60]
