"""`Outcome(aux=)` through each interface, and tables of evaluations."""

import collections
import csv
import dataclasses
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interfaces import Optimizer, minimize, sphere

import lemjax as lj

BOX = lj.Real(-5, 5, 3)
Pair = collections.namedtuple("Pair", ["low", "high"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Report:
    mass: float


def simulate(x):
    return lj.Outcome(((x - 1) ** 2).sum(), aux={"doubled": 2 * x, "solver": "radau"})


def assert_is_aux_of(aux, x):
    assert aux["solver"] == "radau"
    np.testing.assert_array_equal(aux["doubled"], 2 * x)


@pytest.mark.parametrize("wrap", [lambda function: function, lj.external])
def test_each_trial_has_the_aux_of_its_best_point(wrap):
    result = minimize(wrap(simulate), BOX, budget=100, trials=3)
    for index, trial in enumerate(result):
        assert_is_aux_of(trial.aux, result.x[index])
    assert minimize(wrap(lambda x: x @ x), BOX, budget=1).aux is None


@pytest.mark.parametrize("wrap", [lambda function: function, lj.external])
def test_a_front_has_the_aux_of_each_point(wrap):
    objective = wrap(lambda x: simulate(x)._replace(value=(x @ x, ((x - 1) ** 2).sum())))
    front = lj.pareto(objective, BOX, ["min", "min"], algorithm=lj.NSGA2(20), budget=100)
    for aux, x in zip(front.aux, front.points, strict=True):
        assert_is_aux_of(aux, x)


def test_aux_works_under_jit_and_vmap():
    def solve(scale):
        def objective(x, scale):
            return lj.Outcome(sphere(x), aux={"doubled": scale * x, "solver": "radau"})

        return minimize(objective, BOX, args=scale, budget=100, algorithm=lj.GA())

    result = jax.jit(jax.vmap(solve))(jnp.full(2, 2.0))
    assert_is_aux_of(result.aux, result.x)


def test_a_batch_is_split_and_an_initial_point_keeps_its_aux():
    def simulate_batch(x):
        aux = {"doubled": 2 * x, "solver": ["radau"] * len(x)}
        return lj.Outcome(((x - 1) ** 2).sum(axis=1), aux=aux)

    first = minimize(lj.external(simulate_batch, batched=True), BOX, budget=200)
    for aux, x in zip(first.evaluated.aux, first.evaluated.points, strict=True):
        assert_is_aux_of(aux, x)
    second = minimize(lj.external(lambda x: 1e9), BOX, budget=1, initial=first.evaluated)
    assert_is_aux_of(second.aux, first.x)


def test_a_checkpoint_restores_aux(tmp_path):
    buffer = np.arange(6, dtype=np.int16).reshape(2, 3)
    aux = {
        "array": buffer,
        "tuple": (np.nan, -np.inf, 2**70, None, True, 1j, "é\ud800"),
        "scalars": [np.float32(0.1), jnp.int32(3), np.array(["a", "bc"])],
        "keys": {1: Pair(0, 1), (2, 3): {}},
    }
    optimizer = Optimizer(BOX)
    optimizer.tell(optimizer.ask(2), [lj.Outcome(0, aux=aux), lj.Outcome(1, aux=Report(2.5))])
    expected, buffer[:] = aux | {"array": buffer.copy()}, 0
    optimizer.save(tmp_path / "run.db")
    loaded = lj.Optimizer.load(tmp_path / "run.db", BOX).result
    for restored in (optimizer.result.aux, loaded.aux):
        np.testing.assert_equal(restored, expected)
        assert restored["array"].dtype == np.int16 and restored["keys"][1].high == 1
    assert loaded.evaluated.aux[1] == {"mass": 2.5}
    with pytest.raises(lj.InputError, match="aux holds"):
        optimizer.tell(optimizer.ask(1), [lj.Outcome(0, aux={"log": Path("log.txt")})])


def test_a_dict_is_not_silently_taken_for_constraints():
    with pytest.raises(lj.InputError, match="aux=data"):
        minimize(lj.external(lambda x: (x @ x, {"mass": 1})), BOX)
    with pytest.raises(lj.InputError, match="aux="):
        lj.Outcome(1, {"mass": 1})
    outcome = lj.Outcome(1, constraints={"stress": 1})
    assert pickle.loads(pickle.dumps(jax.tree.map(abs, outcome))) == outcome


def test_tables_have_a_column_for_each_scalar_and_text_stays_text(tmp_path):
    points = [{"metal": "=cmd()", "pipe": {"widths": np.array([0.1 + 0.2, -1])}}] * 2
    aux = [{"note": "@SUM(A1)", "range": Pair(0, 1)}, None]
    evaluated = lj.Evaluated(points, [-2.5, np.nan], aux=aux, errors=[None, "-1 is\ninvalid"])
    evaluated.to_csv(tmp_path / "table.csv")
    with open(tmp_path / "table.csv", newline="", encoding="utf-8") as file:
        headings, first, second = csv.reader(file)
    assert " ".join(headings) == (
        "metal pipe.widths[0] pipe.widths[1] value violation error aux.note aux.range.low "
        "aux.range.high"
    )
    assert first == ["'=cmd()", repr(0.1 + 0.2), "-1.0", "-2.5", "0.0", "", "'@SUM(A1)", "0", "1"]
    assert second[3:] == ["", "0.0", "'-1 is\ninvalid", "", "", ""]
    frame = evaluated.frame()
    assert list(frame.columns) == headings and frame["metal"][0] == "=cmd()"
    frame = lj.Evaluated([{"value": 1}], np.array([[2.0, 3.0]])).frame()
    assert list(frame.columns) == ["x.value", "value[0]", "value[1]", "violation", "error"]
