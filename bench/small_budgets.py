"""LEM compared with Optuna's GPSampler at 30 to 100 evaluations. The sampler needs torch.

Parts: real and mixed; real_tuning and mixed_tuning, which run LEM alone on other functions. The
peer's runs are cached in results/peers; delete them after changing the peer or a problem.
"""

import warnings
from functools import partial
from pathlib import Path

import ioh
import numpy as np
from common import print_heading, print_machine, print_row, run_parts
from functions import compute_ackley, compute_rosenbrock
from targets import bootstrap_speedup, compute_mean_speedup

CACHE_DIRECTORY = Path("results/peers")
BUDGETS, SEED_COUNT = (30, 50, 100), 3
TARGETS = np.logspace(0, -5, 26)  # gaps, as fractions of a random point's median gap
BOUND, INTEGER_BOUND, CATEGORY_COUNT = 5, 8, 5
# The numbers of real, integer and categorical variables.
SHAPES = {"real": ((4, 0, 0), (8, 0, 0)), "mixed": ((2, 2, 1), (4, 2, 3))}


def compute_wide_ackley(z):
    return compute_ackley(3 * z)


def compute_levy(z):
    w = z / 2
    terms = w[:-1] ** 2 * (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2)
    last_term = w[-1] ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2)
    return np.sin(np.pi * w[0]) ** 2 + terms.sum() + last_term


def compute_styblinski_tang(z):
    x = 0.7 * z - 2.903534028
    return np.sum((x**4 - 16 * x**2 + 5 * x) / 2 + 39.166165704)


def compute_griewank(z):
    x = 20 * z
    return 1 + x @ x / 4000 - np.prod(np.cos(x / np.sqrt(np.arange(1, len(x) + 1))))


def compute_zakharov(z):
    weighted_sum = np.arange(1, len(z) + 1) @ z / 2
    return z @ z + weighted_sum**2 + weighted_sum**4


def compute_log_ellipsoid(z):
    """Saturates far from the optimum and depends mostly on a few variables, as tuning tasks do."""
    return np.log1p(np.logspace(0, -3, len(z)) @ np.roll(z, 1) ** 2)


# An integer is a BBOB function. The others have their minimum of 0 at the origin.
TUNING_FUNCTIONS = 2, 6, 13, 17, 22, compute_levy, compute_griewank, compute_zakharov
PUBLISHED_FUNCTIONS = (
    1, compute_styblinski_tang, compute_wide_ackley, 14, 21, compute_log_ellipsoid,
    compute_rosenbrock, 7,
)  # fmt: skip
MIXED_FUNCTION_COUNT = 6  # one run of the peer on a mixed space takes a minute or two


class Problem:
    """A function in `[-BOUND, BOUND]`, some of whose variables are restricted to grids.

    Each grid includes the optimum. A categorical variable's options are its grid, shuffled.
    """

    def __init__(self, function, shape):
        self.shape, dimension = shape, sum(shape)
        name = getattr(function, "__name__", f"bbob{function}").removeprefix("compute_")
        self.name = "-".join(map(str, (name, *shape)))
        rng = np.random.default_rng(list(self.name.encode()))
        if isinstance(function, int):
            bbob = ioh.get_problem(function, 31, dimension)
            optimum = np.array(bbob.optimum.x)
            self._compute_gap = lambda x: bbob(x) - bbob.optimum.y
        else:
            optimum = rng.uniform(-4, 4, dimension)
            self._compute_gap = lambda x: function(x - optimum)
        sizes = [2 * INTEGER_BOUND + 1] * shape[1] + [CATEGORY_COUNT] * shape[2]
        self._grids = []
        for index, size in enumerate(sizes):
            grid = np.linspace(-BOUND, BOUND, 2 * size + 1)[1::2]
            offsets = optimum[shape[0] + index] - grid
            grid += offsets[np.argmin(np.abs(offsets))]
            self._grids.append(grid if index < shape[1] else rng.permutation(grid))
        samples = rng.uniform(-BOUND, BOUND, (200, dimension))
        self._median_gap = np.median(list(map(self._compute_gap, samples)))

    def __call__(self, reals, integers=(), categories=()):
        indices = [*(integer + INTEGER_BOUND for integer in integers), *categories]
        discrete = [grid[index] for grid, index in zip(self._grids, indices, strict=True)]
        return float(self._compute_gap(np.concatenate([reals, discrete])))

    def compute_hitting_times(self, gaps):
        """Returns the number of evaluations to each of `TARGETS`, which may be infinite."""
        is_reached = np.asarray(gaps)[:, None] <= TARGETS * self._median_gap
        return np.where(is_reached.any(axis=0), is_reached.argmax(axis=0) + 1, np.inf)


def run_gp_sampler(problem):
    """Returns the gap of each evaluation."""
    path = CACHE_DIRECTORY / f"GPSampler-{problem.name}.npy"
    if path.exists():
        return np.load(path)
    import optuna

    def evaluate_trial(trial):
        reals, integers, categories = map(range, problem.shape)
        return problem(
            [trial.suggest_float(f"x{i}", -BOUND, BOUND) for i in reals],
            [trial.suggest_int(f"z{i}", -INTEGER_BOUND, INTEGER_BOUND) for i in integers],
            [trial.suggest_categorical(f"c{i}", range(CATEGORY_COUNT)) for i in categories],
        )

    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        sampler = optuna.samplers.GPSampler(seed=sum(problem.name.encode()))
        study = optuna.create_study(sampler=sampler)
        study.optimize(evaluate_trial, BUDGETS[-1])
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    np.save(path, [trial.value for trial in study.trials])
    return np.load(path)


def run_lem(problem, seed, **settings):
    """Returns the gap of each evaluation."""
    import lemjax as lj

    real_count, integer_count, categorical_count = problem.shape
    space = [lj.Real(-BOUND, BOUND, real_count)]
    if integer_count:
        space.append(lj.Integer(-INTEGER_BOUND, INTEGER_BOUND, integer_count))
        space.append(lj.Categorical(list(range(CATEGORY_COUNT)), categorical_count))
    objective = lj.external(lambda point: problem(*point))
    options = {"algorithm": lj.LEM(**settings), "budget": BUDGETS[-1], "progress": False}
    return lj.minimize(objective, space, seed=seed, **options).evaluated.values


def collect_runs(solver, problem_lists):
    """Returns, for each shape, hitting times of shape `[seed, function, target]`."""

    def run_seed(problems, seed):
        return [problem.compute_hitting_times(solver(problem, seed)) for problem in problems]

    return [
        np.array([run_seed(problems, seed) for seed in range(SEED_COUNT)])
        for problems in problem_lists
    ]


def list_published_problems(kind):
    """Returns a list of problems for each shape. The peer is slow, so a function has one shape."""
    functions = PUBLISHED_FUNCTIONS[: MIXED_FUNCTION_COUNT if kind == "mixed" else None]
    return [
        [Problem(function, shape) for function in functions[index::2]]
        for index, shape in enumerate(SHAPES[kind])
    ]


def format_reached(runs, budgets):
    return f"{np.mean(np.array(runs)[..., None] <= budgets):.1%}"


def report_tuning(kind):
    print_heading(f"LEM's targets, {kind} tuning problems", "Shape", *BUDGETS)
    for shape in SHAPES[kind]:
        runs = collect_runs(run_lem, [[Problem(function, shape) for function in TUNING_FUNCTIONS]])
        print_row(shape, *(format_reached(runs, budget) for budget in BUDGETS))


def report_speedups(kind):
    problem_lists = list_published_problems(kind)
    # The peer's one run of each problem is compared with each of LEM's seeds.
    peer_runs = collect_runs(lambda problem, _: run_gp_sampler(problem), problem_lists)
    runs = collect_runs(run_lem, problem_lists)
    print_heading(
        f"{kind.capitalize()} variables",
        "Evaluations", "LEM's targets", "GPSampler's targets", "LEM's speed-up", "95% interval",
    )  # fmt: skip
    for budgets in (*zip(BUDGETS), BUDGETS):
        print_row(
            ", ".join(map(str, budgets)),
            *(format_reached(times, budgets) for times in (runs, peer_runs)),
            f"{compute_mean_speedup(runs, peer_runs, budgets):.2f}×",
            "{:.2f} to {:.2f}".format(*bootstrap_speedup(runs, peer_runs, budgets)),
        )


if __name__ == "__main__":
    print_machine("optuna", "ioh")
    run_parts(
        **{kind: partial(report_speedups, kind) for kind in SHAPES},
        **{f"{kind}_tuning": partial(report_tuning, kind) for kind in SHAPES},
    )
