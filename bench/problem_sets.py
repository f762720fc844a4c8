"""Continuous, constrained and least-squares problems, each set in a tuning and a published half.

Most problems are listed in pairs of one dimension and kind. The one whose name has the lower CRC-32
belongs to the tuning half, so the split does not depend on any result. There are few distinct
dimensions and output counts, because LEM compiles once for each.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from lem_problems import BOUND
from problem_sources import Outputs, build_definition, hash_name
from targets import TARGETS, RunFinished, TargetRecorder

HALVES = "tuning", "published"
BUDGETS = 20, 50, 100, 200  # evaluations per dimension
# By dimension. COBYQA and lq-CMA-ES would take minutes for each longer run.
REDUCED_BUDGETS = {20: 100, 50: 25}
OPTIMA_PATH = Path(__file__).with_name("problem_optima.json")
# Solvers that converge to a boundary end on either side of it.
INEQUALITY_TOLERANCE = 1e-6
EQUALITY_TOLERANCE = 1e-4  # as in the CEC 2006 competition
JITTER_AMPLITUDE, JITTER_FREQUENCY = 1e-4, 1e6
MAX_OUTPUT = 1e15  # replaces NaN and overflow in constraints and residuals; its square, in values
MAX_CALLS_PER_EVALUATION = 20  # ends a run whose solver only repeats points

PAIRS = {
    "continuous": (
        # 2 variables
        ("cutest BEALE", "cutest HAIRY"),
        ("jitter CUBE", "jitter DENSCHNF"),
        ("l1 GOTTFR", "max HYPCIR"),
        # 5 variables
        ("cutest CHNROSNB", "cutest SENSORS"),
        ("cutest POWER", "cutest QING"),
        ("cec 2013 F2 5", "cec 2013 F4 5"),
        ("cec 2013 F6 5", "cec 2013 F10 5"),
        ("jitter GENROSE 5", "jitter PENALTY2 5"),
        ("penalty HS86", "penalty ROSENMMX"),
        # 10 variables
        ("cutest BDQRTIC", "cutest CRAGGLVY"),
        ("cutest MCCORMCK", "cutest NONDQUAR"),
        ("cutest SCHMVETT", "cutest SPARSINE"),
        ("cec 2017 F1 10", "cec 2017 F4 10"),
        ("jitter ARWHEAD", "jitter EDENSCH"),
        ("l1 BROYDN3D", "max ARGTRIG"),
        # 20 variables
        ("cutest DIXON3DQ 20", "cutest LIARWHD 20"),
        ("cec 2022 F1 20", "cec 2022 F2 20"),
        # 50 variables
        ("cutest ENGVAL1 50", "cutest TRIDIA 50"),
    ),
    "constrained": (  # All but g21 have at most 8 columns: an equality takes two.
        # 2 variables
        ("gsuite g6", "gsuite g24"),
        ("gsuite g8", "gsuite g11"),
        ("cutest HS18", "cutest HS59"),
        # 4 variables
        ("design welded_beam", "design pressure_vessel"),
        ("gsuite g5", "cutest HS71"),
        ("cutest HS40", "cutest HS42"),
        ("cutest HS43", "cutest HS73"),
        # 5 variables
        ("gsuite g4", "gsuite g13"),
        ("cutest HS77", "cutest HS79"),
        ("cutest HS46", "cutest BT11"),
        ("cutest CANTILVR", "cutest CSFI1"),
        ("quadratic 5 4 1e4 0", "quadratic 5 2 1e4 0.1"),
        # 7 variables
        ("gsuite g9", "gsuite g21"),
        ("cutest HS56", "cutest HS101"),
        # 10 variables
        ("gsuite g7", "gsuite g14"),
        ("gsuite g3", "cutest GILBERT"),
        ("cutest LUKVLE3", "cutest LUKVLI1"),
        ("quadratic 10 4 1 0.1", "quadratic 10 4 1e4 0"),
    ),
    "least_squares": (
        # 2 variables, at most 8 residuals
        ("squares RSNBRNE", "squares FREURONE 2"),
        ("squares PRICE3NE", "squares WAYSEA1NE"),
        ("squares BOXBOD", "squares DANIWOOD"),
        # 3 variables, 9 to 16 residuals
        ("squares BARDNE", "squares ARGAUSS"),
        ("squares GROWTH", "squares MEYER3NE"),
        ("squares RAT42", "squares HATFLDDNE"),
        # 4 variables, 17 to 24 residuals
        ("squares BROWNDENE", "squares DEVGLA1NE"),
        ("squares PALMER2BNE", "squares PALMER3BNE"),
        # 6 variables, 17 to 24 residuals
        ("squares LANCZOS2", "squares PALMER4ANE"),
        ("fit two_peaks", "fit damped_oscillation"),
        # 10 variables, 9 to 16 residuals
        ("squares PENLT1NE", "squares VARDIMNE"),
        ("squares EXTROSNBNE", "squares TQUARTICNE"),
        ("squares CHANDHEQ", "squares CHEMRCTA"),
        ("squares OSCIGRNE", "squares POWERSUMNE"),
        # 20 variables, 17 to 24 residuals
        ("squares CYCLIC3 18", "squares QINGNE 20"),
        ("squares ARGLALE 20 24", "squares SSBRYBNDNE 20"),
    ),
}
# Further CUTEst problems. The constrained ones have nonlinear constraints, 3 to 10 variables and
# at most 12 columns. Those of 4, 5, 7 or 10 variables, at most 8 columns and an odd CRC-32 are
# published, except copies of other problems and one whose optimum `problem_optima` cannot find.
UNPAIRED = {
    ("continuous", "tuning"): """
        BOX3 HELIX GULF KOWOSB ALLINITU BROWNDEN HIMMELBF HART6 BROWNAL FREUROTH TOINTGSS
        SINQUAD DENSCHND HS38 FLETCHCR EG2 COSINE""",
    ("constrained", "tuning"): """
        ALJAZZAF BT12 BT13 BT7 CHACONN2 CRESC4 DEMYMALO DIXCHLNV EIGENA2 EIGENACO EIGENB2
        EIGENBCO FLETCHER GIGOMEZ1 HS104 HS106 HS107 HS29 HS32 HS61 HS63 HS66 HS68 HS74 HS87
        HS93 HS95 HS97 JANNSON3 LUKVLE12 LUKVLE2 LUKVLI10 LUKVLI11 LUKVLI12 LUKVLI13
        LUKVLI14 LUKVLI2 LUKVLI3 LUKVLI6 LUKVLI9 MADSSCHJ MAKELA1 MIFFLIN2 MINPERM MWRIGHT
        POLAK4 READING5 READING9 SPIRAL SVANBERG SYNTHES1 ZY2""",
    ("constrained", "published"): """
        BT8 HS39 HS47 HS70 HS72 HS99 LUKVLE4 LUKVLE7 LUKVLI4 LUKVLI7 POLAK6 S365 STREGNE""",
}


def list_problems(set_name, half):
    """Returns the names of the problems in one of `HALVES` of a key of `PAIRS`."""
    paired = (sorted(pair, key=hash_name)[HALVES.index(half)] for pair in PAIRS[set_name])
    return *paired, *(f"cutest {name}" for name in UNPAIRED.get((set_name, half), "").split())


def is_feasible(outputs):
    satisfies_inequalities = (outputs.inequalities <= INEQUALITY_TOLERANCE).all()
    return satisfies_inequalities and (abs(outputs.equalities) <= EQUALITY_TOLERANCE).all()


def _clip_output(output, limit):
    return np.fmax(np.fmin(output, limit), -limit)  # `fmin` replaces NaN with `limit`.


@cache
def _load_optimal_values():
    return json.loads(OPTIMA_PATH.read_text())


class ScaledProblem:
    """A problem whose box is mapped to `[-BOUND, BOUND]` in every variable."""

    def __init__(self, name):
        self.name, self._definition = name, build_definition(name)
        _, low, high, start = self._definition
        self.dimension = len(low)
        if start is None:
            self.start = self.sample_point(0)
        else:
            self.start = BOUND * (2 * (start - low) / (high - low) - 1)

    def sample_point(self, seed):
        rng = np.random.default_rng([hash_name(self.name), seed])
        return rng.uniform(-0.8 * BOUND, 0.8 * BOUND, self.dimension)

    def compute_outputs(self, x):
        """Returns finite `Outputs` at `x` clipped to the box, without jitter. Counts nothing."""
        compute_outputs, low, high, _ = self._definition
        fractions = np.clip((x + BOUND) / (2 * BOUND), 0, 1)
        with np.errstate(all="ignore"):
            value, *vectors = compute_outputs(low + (high - low) * fractions)
        vectors = (_clip_output(v, MAX_OUTPUT) if len(v) else v for v in vectors)
        return Outputs(float(_clip_output(value, MAX_OUTPUT**2)), *vectors)


class SetProblem(ScaledProblem, TargetRecorder):
    """One run on a problem of `list_problems`. `evaluate` raises `RunFinished` at its end.

    Without constraints, a gap is the percentage that remains of the standard first point's
    distance to the optimal value. With constraints it is that distance at a feasible point,
    divided by the optimal value's magnitude if that exceeds 1. Every feasible point reaches the
    first target.

    A "jitter" problem multiplies the distance by a deterministic factor within `JITTER_AMPLITUDE`
    of 1. Its gaps are those of the smooth function.

    Args:
        name: A name from `list_problems`.
        instance: 1 starts at the standard first point, and any other at a random one.
    """

    def __init__(self, name, instance=1):
        ScaledProblem.__init__(self, name)
        budget = self.dimension * REDUCED_BUDGETS.get(self.dimension, BUDGETS[-1])
        TargetRecorder.__init__(self, self.dimension, budget, instance)
        self.optimal_value, self.has_jitter = (
            _load_optimal_values()[name],
            name.startswith("jitter"),
        )
        value, *vectors = self.compute_outputs(self.start)
        self.inequality_count, self.equality_count, self.residual_count = map(len, vectors)
        self.is_constrained = self.inequality_count + self.equality_count > 0
        if self.is_constrained:
            self.gap_scale = max(abs(self.optimal_value), 1)
        else:
            self.gap_scale = (value - self.optimal_value) / 100
        if instance != 1:
            self.start = self.sample_point(instance)
        self.best_gap, self.best_point = np.inf, self.start
        self._cache, self._call_count = {}, 0

    def evaluate(self, x):
        """Returns the `Outputs` at `x`, and counts an evaluation unless `x` is a repeat."""
        x = np.array(x, float)
        self._call_count += 1
        if self._call_count > MAX_CALLS_PER_EVALUATION * self.budget:
            raise RunFinished
        if (key := x.tobytes()) not in self._cache:
            outputs = self.compute_outputs(x)
            self._cache[key] = self._add_jitter(x, outputs) if self.has_jitter else outputs
            gap = self._compute_gap(outputs)
            if gap < self.best_gap:
                self.best_gap, self.best_point = gap, x
            self.record_gap(gap)
        return self._cache[key]

    def __call__(self, x):
        return self.evaluate(x).value

    def _add_jitter(self, x, outputs):
        wave = np.sin(JITTER_FREQUENCY * np.sqrt(1 + np.arange(self.dimension)) @ x)
        return Outputs(
            outputs.value + JITTER_AMPLITUDE * wave * (outputs.value - self.optimal_value)
        )

    def _compute_gap(self, outputs):
        if self.is_constrained and not is_feasible(outputs):
            return np.inf
        return min((outputs.value - self.optimal_value) / self.gap_scale, TARGETS[0])
