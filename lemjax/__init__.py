"""The Learnable Evolution Model on JAX: evolutionary optimisation guided by machine learning."""

__lazy_modules__ = [
    "lemjax.experiments.sweep",
    "lemjax.experiments.sweep_result",
    "lemjax.runs.api",
    "lemjax.runs.host.external",
    "lemjax.runs.host.optimizer",
]

from lemjax import analysis, problems
from lemjax.algorithms import baselines
from lemjax.algorithms.base import (
    Algorithm,
    Batch,
    Outputs,
    OutputSizes,
    ParetoAlgorithm,
    RoundRequirement,
    RunContext,
)
from lemjax.algorithms.ga import GA
from lemjax.algorithms.knnga import KNNGA
from lemjax.algorithms.lem.algorithm import LEM
from lemjax.algorithms.lem3.algorithm import LEM3
from lemjax.algorithms.lemmo import LEMMO
from lemjax.algorithms.nsga2 import NSGA2
from lemjax.analysis import Study
from lemjax.bridges.scipy import scipy_method
from lemjax.experiments.sweep import sweep
from lemjax.experiments.sweep_result import Sweep
from lemjax.learners.aq import AQ
from lemjax.learners.base import Learner
from lemjax.learners.knn import KNN
from lemjax.learners.rule_set import RuleLog
from lemjax.learners.tree import Tree
from lemjax.local_search.base import LocalSearch
from lemjax.local_search.gradient import GradientSearch
from lemjax.local_search.pattern import PatternSearch
from lemjax.operators.fitness import Fitness
from lemjax.problems import Problem
from lemjax.results.evaluated import Evaluated
from lemjax.results.front import Front, Fronts
from lemjax.results.history import History
from lemjax.results.result import Result
from lemjax.results.rules import Rules
from lemjax.results.status import Status
from lemjax.runs.api import least_squares, maximize, minimize, pareto
from lemjax.runs.host.external import external
from lemjax.runs.host.optimizer import Optimizer
from lemjax.runs.objective import Outcome, noisy
from lemjax.spaces.categorical import Categorical, Ordinal
from lemjax.spaces.conditional import Branches, Conditional
from lemjax.spaces.custom import Variable
from lemjax.spaces.integer import Integer
from lemjax.spaces.layout import Genes
from lemjax.spaces.mutation import Mutation
from lemjax.spaces.permutation import Permutation
from lemjax.spaces.real import Real
from lemjax.spaces.space import Space
from lemjax.spaces.unbounded import around
from lemjax.utils.phases import mark_phase
from lemjax.utils.random import Random
from lemjax.utils.tree import (
    pytree,
    static,
    tree_broadcast,
    tree_concatenate,
    tree_index,
    tree_take,
    tree_where,
)
from lemjax.utils.validation import InputError

__all__ = [
    "AQ",
    "GA",
    "KNN",
    "KNNGA",
    "LEM",
    "LEM3",
    "LEMMO",
    "NSGA2",
    "Algorithm",
    "Batch",
    "Branches",
    "Categorical",
    "Conditional",
    "Evaluated",
    "Fitness",
    "Front",
    "Fronts",
    "Genes",
    "GradientSearch",
    "History",
    "InputError",
    "Integer",
    "Learner",
    "LocalSearch",
    "Mutation",
    "Optimizer",
    "Ordinal",
    "Outcome",
    "OutputSizes",
    "Outputs",
    "ParetoAlgorithm",
    "PatternSearch",
    "Permutation",
    "Problem",
    "Random",
    "Real",
    "Result",
    "RuleLog",
    "Rules",
    "RoundRequirement",
    "RunContext",
    "Space",
    "Status",
    "Study",
    "Sweep",
    "Tree",
    "Variable",
    "analysis",
    "around",
    "baselines",
    "external",
    "least_squares",
    "mark_phase",
    "maximize",
    "minimize",
    "noisy",
    "pareto",
    "problems",
    "pytree",
    "scipy_method",
    "static",
    "sweep",
    "tree_broadcast",
    "tree_concatenate",
    "tree_index",
    "tree_take",
    "tree_where",
]
