"""Reals with an infinite bound, and the scales that they and `around` infer from a point."""

import dataclasses
import math
import shutil
from pathlib import Path

import interfaces
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import lemjax as lj
from lemjax.spaces.embedding import Embedding
from lemjax.spaces.scaling import infer_scales

INF = math.inf
LOW, HIGH = np.array([0, -INF, -INF, -1, 3]), np.array([INF, 2, INF, 1, 3])
SPACE = {"x": lj.Real(LOW, HIGH), "rate": lj.Real(0.25, INF, log=True)}
INITIAL = {"x": np.array([2, 1, 0.5, 0.5, 3]), "rate": 1.0}
GA = lj.GA(20)


def compute_loss(point, xp=np):
    """Is NaN outside the bounds. The minimum is 0, at x = (0, 2, -12, -1, 3) and rate = 0.25."""
    x, rate = point["x"], point["rate"]
    is_inside = xp.all((x >= LOW) & (x <= HIGH)) & (rate >= 0.25)
    loss = x[0] + (2 - x[1]) + (x[2] + 12) ** 2 / 10 + (x[3] + 1) + xp.log(4 * rate)
    return xp.where(is_inside, loss, np.nan)


def test_samples_follow_the_documented_distributions(x64):
    space = lj.Space(SPACE, INITIAL)
    samples = space.layout.decode_stacked(space.sample(1, 4000))
    np.testing.assert_array_equal(samples["x"][0, :3], INITIAL["x"][:3])
    x, rate = samples["x"][1:], samples["rate"][1:]
    for values, distribution in [
        (x[:, 0], stats.foldnorm(1, scale=2)),
        (2 - x[:, 1], stats.foldnorm(1)),
        (x[:, 2], stats.norm(0.5)),
        (x[:, 3], stats.uniform(-1, 2)),
        (np.log10(4 * rate), stats.foldnorm(np.log10(4))),
    ]:
        assert stats.kstest(values, distribution.cdf).pvalue > 1e-3
    assert (x[:, 4] == 3).all()


def test_embedding_describes_each_side_and_reaches_each_bound():
    space = lj.Space((lj.Real(1e-3, [INF, 7], log=True), SPACE["x"]), ([1, 1], INITIAL["x"]))
    embedding, template = Embedding(space), lj.tree_index(space.sample(0, 1), 0)

    def decode_vector(vector):
        return np.concatenate(embedding.write_genes(vector, template))

    assert not embedding.is_bounded
    assert np.isinf(embedding.low).tolist() == [0, 0, 0, 1, 1, 0, 0]
    assert np.isinf(embedding.high).tolist() == [1, 0, 1, 0, 1, 0, 0]
    assert embedding.has_finite_range.tolist() == [0, 1, 0, 0, 0, 1, 1]
    expected_centre = [1, 0.007**0.5, 2, 1, 0.5, 0, 3]
    np.testing.assert_allclose(decode_vector(embedding.centre), expected_centre, 1e-5)
    shifted = decode_vector(embedding.centre - embedding.width / 4)
    np.testing.assert_allclose(shifted[[0, 2, 3, 4]], [0.1, 0, 0, -0.5], 1e-5)
    np.testing.assert_array_equal(decode_vector(embedding.low)[:2], space.blocks[0].low)
    assert decode_vector(embedding.high)[:2].tolist() == [np.finfo(np.float32).max, 7]


def test_move_off_bounds_moves_only_genes_on_a_finite_bound():
    space = lj.Space(lj.Real([1, -INF, -INF], [INF, -1, INF]), [2, -2, 0])
    ((moved,),) = space.move_off_bounds(space.layout.encode([[1, -1, 5]]))
    assert 1 < moved[0] < 1.00001 and moved[1] == -moved[0] and moved[2] == 5


@pytest.mark.parametrize(
    "interface", [interfaces.solve_traced, interfaces.solve_external, interfaces.solve_ask_tell]
)
def test_optimum_on_the_bounds_is_reached_exactly(interface):
    result = interface(compute_loss, SPACE, algorithm=GA, initial=INITIAL, budget=3000)
    assert result.failures == 0 and result.x["rate"] == 0.25
    assert result.x["x"].tolist() == [0, 2, pytest.approx(-12, abs=0.05), -1, 3]


@pytest.mark.slow
def test_every_algorithm_reaches_the_optimum_within_the_bounds(algorithm):
    options = {"algorithm": algorithm, "initial": INITIAL, "budget": 4000}
    result = interfaces.solve_traced(compute_loss, SPACE, **options)
    assert result.failures == 0 and result.x["rate"] == 0.25
    assert result.x["x"].tolist() == [0, 2, pytest.approx(-12, abs=0.05), -1, 3]


@pytest.mark.slow
@pytest.mark.parametrize("pareto_algorithm", [lj.NSGA2(20), lj.LEMMO(20)], ids=["NSGA2", "LEMMO"])
def test_front_is_found_within_the_bounds(pareto_algorithm):
    def compute_objectives(x):
        return jnp.sqrt(x[0]), (x[0] - 9) ** 2 + jnp.sqrt(x[1])

    options = {"algorithm": pareto_algorithm, "initial": [1, 1], "budget": 1500}
    front = lj.pareto(compute_objectives, lj.Real(0, INF, 2), ["min", "min"], **options)
    assert front.failures == 0
    np.testing.assert_allclose(front.values.min(axis=0), 0, atol=0.01)


def test_classic_ea_leaves_the_initial_range():
    options = {"algorithm": lj.baselines.ClassicEA(), "initial": [1, 1], "budget": 5000}
    result = lj.minimize(lambda x: abs(x[0] - 20) + x[1], lj.Real(0, INF, 2), **options)
    assert result.x.tolist() == [pytest.approx(20, abs=0.1), 0]


def test_optimizer_loads_without_initial_and_continues_identically(tmp_path):
    def run_rounds(optimizer):
        for _ in range(3):
            points = optimizer.ask()
            optimizer.tell(points, list(map(compute_loss, points)))

    original = lj.Optimizer(SPACE, algorithm=GA, initial=INITIAL)
    run_rounds(original)
    original.save(tmp_path / "run.db")
    loaded = lj.Optimizer.load(tmp_path / "run.db", SPACE)
    loaded.save(tmp_path / "run.db")
    loaded = lj.Optimizer.load(tmp_path / "run.db", SPACE, initial=INITIAL)
    run_rounds(original)
    run_rounds(loaded)
    interfaces.assert_same(loaded.result, original.result)
    with pytest.raises(lj.InputError, match="differs in: space"):
        lj.Optimizer.load(tmp_path / "run.db", SPACE | {"x": lj.Real(LOW - 1, HIGH)})


def test_checkpoint_and_sweep_resume(tmp_path):
    def compute_traced_loss(point):
        return compute_loss(point, jnp)

    problem = lj.Problem(compute_traced_loss, SPACE, initial=INITIAL, budget=200)
    problem.solve(GA, budget=100, checkpoint=tmp_path / "run.db")
    resumed = problem.solve(GA, checkpoint=tmp_path / "run.db")
    interfaces.assert_same(resumed, problem.solve(GA))
    for trial_count in (1, 2):
        sweep = lj.sweep(problem, GA, trials=trial_count, out=tmp_path / "sweep")
    assert len(sweep.records()) == 2 and sweep.records()[0]["value"] == resumed.value


def test_force_resume_keeps_evaluations_when_a_bound_becomes_infinite(tmp_path):
    options = {"algorithm": GA, "initial": INITIAL, "checkpoint": tmp_path / "run.db"}
    bounded_space = SPACE | {"x": lj.Real(np.maximum(LOW, -5), np.minimum(HIGH, 5))}
    first = lj.minimize(lj.external(compute_loss), bounded_space, budget=30, **options)
    second = lj.minimize(lj.external(compute_loss), SPACE, budget=60, force_resume=True, **options)
    np.testing.assert_array_equal(second.evaluated.values[:30], first.evaluated.values)


@pytest.mark.parametrize("initial", [None, []])
@pytest.mark.parametrize(
    "start", [lambda space, initial: lj.minimize(sum, space, initial=initial), lj.Space]
)
def test_missing_initial_names_the_variable_and_both_fixes(start, initial):
    with pytest.raises(lj.InputError, match=r"space\['rate'\].*initial=.*lj\.around"):
        start({"fine": lj.Real(0, 1), "rate": lj.Real(0, INF)}, initial=initial)


@pytest.mark.parametrize(
    ("variable", "initial", "message"),
    [
        (lj.Real(0, INF), -1.0, "initial has an invalid value for space: .* outside"),
        (lj.Real(0, INF), INF, "outside"),
        (lj.Real(0, INF, 3), [1.0, 2.0], r"must have shape \(3,\)"),
        ({"a": lj.Real(0, INF)}, {"b": 1.0}, "initial does not have the space's structure"),
        (lj.Real(INF, INF), 1.0, "no finite value"),
        (lj.Real(0, INF, log=True), 1.0, "low must be positive"),
        (lj.Integer(0, INF), 1, "bounds must be finite"),
        (lj.Real(0, INF), 1e40, "float32 cannot represent"),
        (lj.Real(0, INF), 1e-40, "float32 cannot represent"),
    ],
)
def test_invalid_input_raises_input_error(variable, initial, message):
    with pytest.raises(lj.InputError, match=message):
        lj.Space(variable, initial)


def test_space_keeps_its_centre_in_another_float_type():
    @dataclasses.dataclass
    class Pipe:
        length: object

    space = lj.Space(Pipe(lj.Real(0, INF)), Pipe(0.1))
    with jax.enable_x64(True):
        assert lj.Space(space, Pipe(5.0)).blocks[0].centre.tolist() == [0.1]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (np.array([1e-6, -1e6, 0, 3]), [1e-6, 1e6, 1, 3]),
        ({"a": 1e-9, "b": np.array([2e3, 4e3]), "c": 0}, [1e-9, 2e3, 4e3, 1]),
        ({"a": np.array([[1e-6], [2e-6]]), "b": 1e6}, [1e-6, 2e-6, 1e6]),
        (np.logspace(-6, 6, 1000), np.logspace(-6, 6, 1000)),
        (np.array([2e6, -3e6, 0]), [2e5, 3e5, 1]),
        (np.array([0.01, -10, 0]), [1, 1, 1]),
        (np.array([1e-8, -3e-8]), [1, 1]),
        (np.sin(np.pi * np.array([0.5, 1])), [1, 1]),
        (np.zeros(2), [1, 1]),
    ],
)
def test_default_scale_of_around(params, expected):
    np.testing.assert_allclose(lj.Space(lj.around(params)).blocks[0].extent / 4, expected, 1e-6)


def test_network_weights_keep_scale_one():
    rng = np.random.default_rng(0)
    params = {
        "kernel": rng.normal(0, 0.02, (30, 30)) * rng.choice([1, 1e-9], 30),  # with dead units
        "bias": rng.normal(0, 1e-6, 30),
        "norm": np.ones(30),
    }
    assert (lj.Space(lj.around(params)).blocks[0].extent == 4).all()


@pytest.mark.parametrize("size", [2, 10, 300])
def test_small_random_starts_rarely_change_the_scale(size):
    starts = np.random.default_rng(size).normal(0, 0.01, (500, size))
    assert np.mean([(infer_scales([start])[0] != 1).any() for start in starts]) < 0.01


def test_small_value_sets_the_scale_only_if_its_sign_is_fixed():
    space = lj.Space((lj.Real(0, INF), lj.Real(-INF, 0), lj.Real(-1, INF)), (1e-6, -2e-6, 1e-6))
    np.testing.assert_allclose(space.blocks[0].extent / 4, [1e-6, 2e-6, 1], 1e-6)


def test_checkpoint_distinguishes_the_default_scale_from_one(tmp_path):
    params = np.array([1e-6, 1e6])
    lj.Optimizer(lj.around(params), algorithm=GA).save(tmp_path / "run.db")
    with pytest.raises(lj.InputError, match="differs in: scale"):
        lj.Optimizer.load(tmp_path / "run.db", lj.around(params, 1.0))


def test_checkpoint_of_release_0_1_0_resumes_with_the_default_scale(tmp_path):
    """That release wrote the file with this call and `budget=30`, when the default scale was 1."""
    path = shutil.copy(Path(__file__).parents[1] / "data" / "around-0.1.0.db", tmp_path)
    objective, space = lj.external(lambda x: float(x @ x)), lj.around(np.array([1e-6, 1e6]))
    stored = lj.Optimizer.load(path, space).result.evaluated.values
    result = lj.minimize(objective, space, algorithm=lj.GA(20), budget=60, checkpoint=path)
    assert (len(stored), result.evaluations) == (30, 60)
    np.testing.assert_array_equal(result.evaluated.values[:30], stored)
