"""LEM's phases working together, its pure layer, and its settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import ortho_group

import lemjax as lj

BOX = lj.Real(-5, 5, 3)  # as in the contract tests, whose compiled programs this shares
ROTATION = ortho_group.rvs(3, random_state=0)
SHIFT = np.array([1.3, -2.1, 0.7])


def minimize_external(objective, space=BOX, **options):
    return lj.minimize(lj.external(objective), space, **options)


def ellipsoid(x):
    return np.array([1, 1e2, 1e4]) @ (ROTATION @ (x - SHIFT)) ** 2


def rastrigin(z):
    return np.sum(z**2 + 20 * np.sin(np.pi * z) ** 2)


def test_brent_step_solves_a_separable_objective():
    result = minimize_external(lambda x: rastrigin(1.37 * (x - SHIFT)), target=1e-9, budget=400)
    assert result.status == "target" and result.info["newton"] == 0


@pytest.mark.parametrize(("precision", "target"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_bfgs_solves_a_rotated_ellipsoid(precision, target):
    result = minimize_external(
        lambda x: precision(ellipsoid(x.astype(precision))), target=target, budget=120
    )
    assert result.status == "target" and result.info["newton"] == result.evaluations - 7


def test_bfgs_takes_over_when_the_separability_test_misses_a_coupling():
    result = minimize_external(
        lambda x: 100 * (x[2] - x[0] ** 2) ** 2 + (x[0] - 1) ** 2 + x[1] ** 2, target=1e-8
    )
    assert result.info["axes"] < 20 < result.info["newton"] < result.evaluations < 300


def test_bfgs_restarts_immediately_after_a_long_descent():
    def rosenbrock(x):
        z = ROTATION @ x + np.array([-1.2, 1, 1])
        return np.sum(100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2)

    solved = minimize_external(rosenbrock, target=1e-10)
    assert minimize_external(rosenbrock, budget=solved.evaluations + 100).info["sample"] == 7


def test_cma_restarts_find_the_global_minimum():
    result = minimize_external(
        lambda x: rastrigin(ROTATION @ (x - SHIFT)), target=1e-6, budget=5000, trials=5
    )
    assert np.sum((result.status == "target") & (result.info["restarts"] > 0)) >= 3


def test_surrogate_saves_evaluations():
    def count_evaluations(algorithm):
        options = {"algorithm": algorithm, "target": 1e-6, "trials": 3}
        return minimize_external(lambda x: ellipsoid(x) ** 0.1 - 0.25, **options).evaluations.mean()

    assert (
        count_evaluations(lj.LEM()) < count_evaluations(lj.LEM(actions="sample", learns=False)) / 2
    )


def test_optimum_with_three_active_constraints():
    def objective(x):
        return lj.Outcome(-np.sum(ROTATION @ (x - SHIFT)), ROTATION @ (x - SHIFT))

    result = minimize_external(objective, budget=600)
    assert result.feasible and 0 <= result.value < 1e-6


def test_noisy_result_has_an_error_far_below_the_noise():
    rng = np.random.default_rng(0)
    objective = lj.external(lambda x: np.sum((x - SHIFT) ** 2) + rng.normal(), noisy=True)
    result = lj.minimize(objective, BOX, budget=1500, trials=4)
    assert np.sum((result.x - SHIFT) ** 2, axis=1).mean() < 0.15  # 0.06 ± 0.03 is typical


@pytest.mark.parametrize("batch_size", [2, 8, 60])
def test_padded_batches_are_full_and_converge(batch_size):
    optimizer = lj.Optimizer(BOX, batch_size=batch_size, target=1e-8, budget=batch_size * 100)
    while points := optimizer.ask():
        assert len(points) == batch_size
        optimizer.tell(points, [ellipsoid(x) for x in points])
    assert optimizer.result.status == "target"


def test_converges_when_the_caller_rounds_every_point():
    optimizer = lj.Optimizer(BOX, budget=300)
    while points := optimizer.ask():
        points = np.round(points, 3)
        optimizer.tell(points, [ellipsoid(x) for x in points])
    assert optimizer.result.value < 0.01


def test_high_dimension_uses_lbfgs_when_smooth_and_cma_on_plateaus():
    shift, space = np.random.default_rng(0).uniform(-3, 3, 60), lj.Real(-5, 5, 60)
    smooth = minimize_external(
        lambda x: np.sum(np.diff(x - shift) ** 2 + (x - shift)[1:] ** 2), space, budget=1800
    )
    assert smooth.value < 1e-8 and smooth.info["newton"] > 1000
    plateaus = minimize_external(
        lambda x: np.sum(np.round(10 * (x - shift)) ** 2) ** 0.5, space, budget=9000
    )
    assert plateaus.value < 3 and plateaus.info["sample"] > 8000


def test_implicit_filtering_escapes_local_minima_in_high_dimension():
    shift, space = np.random.default_rng(0).uniform(-5, 5, 60), lj.Real(-5, 5, 60)

    def multimodal(x):
        assert (abs(x) <= 5).all()
        z = 9 * (x - shift)
        return np.log1p(np.mean(z**2)) + np.mean(np.sin(np.pi * z) ** 2) ** 2

    result = minimize_external(multimodal, space, target=1e-4, budget=2400)
    assert result.status == "target" and result.info["axes"] > 600


def test_pure_layer_converges_and_reports_diagnostics():
    space, algorithm = lj.Space(lj.Integer(-50, 50, 2)), lj.LEM(8, learns=False)

    def run_round(state, key):
        batch, state = algorithm.ask(space, state, key)
        values = jnp.abs(batch.genes[0] - 17).sum(axis=1)
        return algorithm.tell(space, state, batch, lj.Fitness.of(values)), batch.mask.sum()

    @jax.jit
    def optimize(key):
        state = algorithm.init(space, space.sample(key, 8))
        return jax.lax.scan(run_round, state, jax.random.split(key, 60))

    state, counts = optimize(jax.random.key(0))
    assert state.population[0][0].tolist() == [17, 17]
    info = algorithm.get_diagnostics(state)
    assert set(info) == {"sample", "newton", "axes", "restarts"}
    assert info["sample"] == counts.sum() and algorithm.learned(state) is None


def test_pure_layer_reports_the_diagnostics_and_rules_of_lem3():
    space, algorithm = lj.Space(lj.Integer(0, 99, 100)), lj.LEM()
    state = jax.eval_shape(
        lambda key: algorithm.init(space, space.sample(key, 49)), jax.random.key(0)
    )
    info = jax.eval_shape(algorithm.get_diagnostics, state)
    assert info == jax.eval_shape(lj.LEM3().get_diagnostics, state) and "probe" in info
    assert isinstance(algorithm.learned(state), lj.RuleLog)


def test_specialize_gives_the_noisy_mode_in_the_pure_layer():
    space = lj.Space(BOX)
    algorithm = lj.LEM(16, learns=False).specialize(space, lj.RunContext(noisy=True))

    def run_round(state, key):
        ask_key, noise_key = jax.random.split(key)
        batch, state = algorithm.ask(space, state, ask_key)
        values = ((batch.genes[0] - SHIFT) ** 2).sum(axis=1) + jax.random.normal(noise_key, (16,))
        return algorithm.tell(space, state, batch, lj.Fitness.of(values)), None

    @jax.jit
    def optimize(key):
        state = algorithm.init(space, space.sample(key, 16))
        state, _ = jax.lax.scan(run_round, state, jax.random.split(key, 300))
        return algorithm.estimate_optimum(space, state), algorithm.get_diagnostics(state)

    ((mean,), is_reliable), info = optimize(jax.random.key(0))
    assert is_reliable and np.sum((mean - SHIFT) ** 2) < 0.3
    assert info["newton"] == info["axes"] == info["restarts"] == 0


@pytest.mark.parametrize(
    "space", [lj.Permutation(10_001), lj.Integer(0, 16, 100), (BOX, lj.Categorical([1, 2], 30))]
)
def test_unsupported_spaces_fall_back_to_lem3(space):
    assert lj.LEM().specialize(lj.Space(space), lj.RunContext()) == lj.LEM3()


@pytest.mark.parametrize(
    "setting", [{"population_size": 1}, {"first": 1}, {"actions": ["axes"]}, {"learns": "no"}]
)
def test_error_names_the_invalid_setting(setting):
    with pytest.raises(lj.InputError, match=next(iter(setting))):
        lj.LEM(**setting)
