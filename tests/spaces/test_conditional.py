"""Conditional spaces, against enumeration and plain Python."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lemjax as lj
from lemjax.experiments.trial_arrays import decode_best_points, encode_trials
from lemjax.learners.gaussian_process import GeneMetric
from lemjax.learners.rule_set import RuleSet
from lemjax.results.rules import _RuleDecoder
from lemjax.spaces.embedding import Embedding
from lemjax.spaces.mutation import Mutation

WEIGHTS = lj.Conditional({"uniform": None, 2: {"power": lj.Real(0, 4)}})
MODEL = lj.Conditional(
    {
        "svm": {"cost": lj.Real(1e-3, 10, log=True), "degree": lj.Integer(2, 6)},
        "knn": {"count": lj.Integer(1, 64, log=True), "weights": WEIGHTS},
        None: {},
    }
)
SPACE = {"model": MODEL, "scale": lj.Real(0, 2)}
FINITE_SPACE = lj.Conditional(
    {
        "a": lj.Integer(0, 2),
        "b": (lj.Conditional({0: None, 1: lj.Permutation(3)}), lj.Categorical(["x", "y"])),
        "c": {},
    }
)


def compute_loss(point):
    match point["model"]:
        case "svm", parameters:
            loss = 0.5 + abs(parameters["degree"] - 3)
        case "knn", {"count": count, "weights": (2, {"power": power})}:
            loss = abs(math.log(count / 5)) + (power - 3) ** 2 / 8
        case _:
            loss = 2
    return loss + (point["scale"] - 1) ** 2


def compute_traced_loss(point):
    def compute_knn_loss(parameters):
        label, branches = parameters["weights"]
        loss = abs(jnp.log(parameters["count"] / 5)) + (branches[2]["power"] - 3) ** 2 / 8
        return jnp.where(label == 2, loss, 2)

    losses = {"svm": lambda p: 0.5 + abs(p["degree"] - 3), "knn": compute_knn_loss}
    return point["model"].switch(losses | {None: lambda _: 2.0}) + (point["scale"] - 1) ** 2


def to_unit_coordinates(point):
    """Returns the active variables by name: labels as text, and numbers in units of the range."""
    label, parameters = point["model"]
    values = {"model": str(label), "scale": point["scale"] / 2}
    if label == "svm":
        values["cost"] = math.log(parameters["cost"], 1e4)
        values["degree"] = parameters["degree"] / 4
    if label == "knn":
        weights, inner = parameters["weights"]
        values |= {"count": math.log(parameters["count"], 64), "weights": str(weights)}
        values |= {"power": inner["power"] / 4} if inner else {}
    return values


def compute_distance(a, b):
    a, b = to_unit_coordinates(a), to_unit_coordinates(b)
    pairs = ((a[name], b[name]) for name in a.keys() & b.keys())
    return sum(x != y if isinstance(x, str) else (x - y) ** 2 for x, y in pairs)


@pytest.fixture(scope="module")
def population():
    space = lj.Space(SPACE)
    return space, jax.device_get(jax.jit(lambda: space.sample(0, 60))())


def test_inactive_genes_affect_no_distance(population):
    space, genes = population
    points = space.layout.decode_points(genes)
    masks = space.layout.activity.mark_active_genes(genes, np)
    scrambled = tuple(np.where(m, g, g[::-1]) for m, g in zip(masks, genes, strict=True))
    assert space.layout.decode_points(scrambled) == points

    @jax.jit
    def measure(genes):
        return space.distances(genes, genes), GeneMetric(space).embed(genes)

    distances, coordinates = measure(scrambled)
    expected = [[compute_distance(a, b) for b in points] for a in points]
    np.testing.assert_allclose(distances, expected, atol=1e-5)
    np.testing.assert_array_equal(coordinates, measure(genes)[1])


def test_operators_return_the_genes_that_encode_gives(population):
    space, genes = population
    others, all_rows = lj.tree_index(genes, np.s_[::-1]), np.ones(60, bool)

    @jax.jit
    def create_offspring(rng):
        embedding = Embedding(space)
        return (
            space.mutate(rng, genes, Mutation(0.0, None, True, True), all_rows),
            space.cross(rng, genes, others, all_rows),
            space.cross_at_one_point(rng, genes, others),
            embedding.write_genes(embedding.embed(others), genes),
        )

    populations = jax.device_get(create_offspring(lj.Random.of(1)))
    decode = space.layout.decode_points
    for offspring in (genes, *populations):
        np.testing.assert_equal(space.layout.encode(decode(offspring)), offspring)
    mutants, children, parents = decode(populations[0]), decode(populations[1]), decode(genes)
    assert all(mutant != parent for mutant, parent in zip(mutants, parents, strict=True))
    for trio in zip(children, parents, parents[::-1], strict=True):
        child, first, second = (to_unit_coordinates(point).items() for point in trio)
        assert child <= first | second


def test_a_finite_space_is_exhausted_without_a_repeated_evaluation():
    orders = [(1, list(order)) for order in itertools.permutations(range(3))]
    expected = [("a", n) for n in range(3)] + [("c", {})]
    expected += [("b", pair) for pair in itertools.product([(0, None), *orders], "xy")]
    optimizer = lj.Optimizer(FINITE_SPACE, algorithm=lj.GA(8), budget=1000)
    while points := optimizer.ask():
        optimizer.tell(points, [0.0] * len(points))
    points = jax.tree.map(lambda x: np.asarray(x).tolist(), optimizer.result.evaluated.points)
    assert optimizer.result.status == "exhausted"
    assert sorted(map(repr, points)) == sorted(map(repr, expected))


def test_traced_trials_rules_and_stored_arrays():
    algorithm = lj.GA(30, learner=lj.Tree())
    result = lj.minimize(compute_traced_loss, SPACE, algorithm=algorithm, budget=1500, trials=4)
    assert isinstance(result.x["model"], lj.Branches) and result.value.min() < 0.01
    points = [trial.x for trial in result]
    np.testing.assert_allclose(list(map(compute_loss, points)), result.value, atol=1e-5)
    names = {c.name for rules in result.rules for rule in rules for c in rule.conditions}
    arrays, layout = encode_trials(result, None), lj.Space(SPACE).layout
    assert "x.model[knn].weights[2].power" in arrays and all(f"x.{n}" in arrays for n in names)
    assert layout.decode_points(layout.encode(decode_best_points(arrays, layout))) == points


def test_a_rule_omits_the_branch_that_it_excludes():
    space = lj.Space(lj.Conditional({"a": lj.Integer(0, 8), "b": lj.Integer(0, 8)}))
    # The attributes are the two integers and then the selector, whose option 0 is excluded.
    attribute, lower, upper = np.array([[[0, 1, 2]], [[3, 5, 0]], [[5, 7, 0]]])
    rules = RuleSet(attribute=attribute, lower=lower, upper=upper, high=np.ones(1), low=np.zeros(1))
    (rule,) = _RuleDecoder(space).decode_rules(rules)
    assert str(rule.conditions) == "([x = b], [x[b] = 5..7])"


def test_initial_points_told_points_and_a_checkpoint(tmp_path):
    start = {"model": ("knn", {"count": 5, "weights": ("uniform", None)}), "scale": 1.0}
    extra = {"model": (None, {}), "scale": 0.5}
    optimizer = lj.Optimizer(SPACE, algorithm=lj.GA(8), initial=start, budget=100)
    assert optimizer.ask()[0] == start
    optimizer.tell([start, extra], [compute_loss(start), 0.0])
    optimizer.save(tmp_path / "run.db")
    loaded = lj.Optimizer.load(tmp_path / "run.db", SPACE)
    assert loaded.ask() == optimizer.ask() and loaded.result.x == extra
    wider_branch = MODEL.branches["svm"] | {"degree": lj.Integer(2, 9)}
    changed = lj.Conditional(MODEL.branches | {"svm": wider_branch})
    with pytest.raises(lj.InputError, match="space"):
        lj.Optimizer.load(tmp_path / "run.db", SPACE | {"model": changed})
    for value, message in [
        (("tree", {}), "label 'tree' is not one of"),
        ("svm", "not a Conditional's pair"),
        (("svm", {"cost": 1.0}), "structure"),
        (("svm", {"cost": 1.0, "degree": 7}), r"space\['model'\]\[svm\]\['degree'\]"),
    ]:
        with pytest.raises(lj.InputError, match=message):
            optimizer.tell([{"model": value, "scale": 1.0}], [0.0])


def test_an_infinite_bound_needs_an_initial_point_in_its_branch():
    space = lj.Conditional({"a": lj.Real(0, math.inf), "b": lj.Real(-math.inf, 0)})
    layout = lj.Space(space, initial=[("a", 30.0), ("a", 1.0), ("b", -2.0)]).layout
    assert layout.placeholders[1].tolist() == [30, -2]
    with pytest.raises(lj.InputError, match=r"space\[b\] has an infinite bound"):
        lj.Space(space, initial=("a", 30.0))


@pytest.mark.parametrize("branches", [{}, [lj.Real(0, 1)], {"a": 1}, {"a": lj.Real(1, 0)}])
def test_invalid_branches_are_named(branches):
    with pytest.raises(lj.InputError, match=r"space\['bad'\]"):
        lj.Space({"bad": lj.Conditional(branches)})


def test_a_traced_objective_in_the_host_form_is_told_the_labels():
    with pytest.raises(KeyError, match="'degree' is not one of the labels"):
        lj.minimize(lambda point: point[1]["degree"], MODEL, algorithm=lj.GA())
