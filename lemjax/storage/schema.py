"""The names under which a checkpoint stores a trial's arrays.

The names are written out here, so that renaming a class or a field changes no file. They cover
what every algorithm has. An algorithm's own state is stored by leaf index, and is restored only if
its layout is unchanged; otherwise it is rebuilt from the stored population.

A `template` is a pytree with the structure, shapes and dtypes of the one to read.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree, Shaped

from lemjax.algorithms.base import Batch
from lemjax.operators.fitness import Fitness
from lemjax.spaces.layout import Genes
from lemjax.storage.database import NamedArrays
from lemjax.storage.typed_keys import is_typed_key
from lemjax.trials.incumbent import Incumbent
from lemjax.trials.outputs import create_unknown_outputs
from lemjax.trials.pareto_archive import ParetoArchive
from lemjax.trials.trial import ASK_STREAM, Trial, TrialSpec
from lemjax.utils.program import to_numpy
from lemjax.utils.tree import count_rows, tree_where
from lemjax.utils.validation import InputError

# Increase it when an algorithm's state changes its meaning but keeps its shapes and dtypes. That
# rebuilds every algorithm's stored state, whereas a changed layout rebuilds only its own.
STATE_VERSION = 1

type _NamedLeaves = dict[str, Any]
type _Population = tuple[Any, Genes, Fitness]  # the generation, the genes and their fitness


def encode_trial(trial: Trial) -> NamedArrays:
    """Returns the arrays to store. Trials on a leading axis keep that axis."""
    leaves = _name_trial(trial) | _name_population(_get_population(trial.state))
    arrays = {name: to_numpy(leaf) for name, leaf in leaves.items()}
    return arrays | {"state_version": np.full_like(arrays["evaluations"], STATE_VERSION)}


def has_current_state(arrays: NamedArrays, template: Trial) -> bool:
    """Returns whether the stored algorithm state has the version and layout of `template`'s."""
    stored = {name: _get_stored_type(a) for name, a in arrays.items() if name.startswith("state.")}
    leaves = _name_by_index("state", template.state)
    expected = {name: _get_stored_type(leaf) for name, leaf in leaves.items()}
    return stored == expected and bool(np.all(arrays.get("state_version") == STATE_VERSION))


def decode_trial(arrays: NamedArrays, template: Trial, spec: TrialSpec) -> Trial:
    """Inverts `encode_trial`. The algorithm state is rebuilt unless `has_current_state`."""
    if has_current_state(arrays, template):
        return _read_tree(arrays, _name_trial, template)
    # The history of a metric that the algorithm did not track before starts at zero.
    metrics = template.history.info
    zeros = {f"history.info.{name}": np.zeros(a.shape, a.dtype) for name, a in metrics.items()}
    trial = _read_tree(zeros | arrays, _name_trial, replace(template, state=None))
    rebuild_state: Callable = _rebuild_state
    if np.ndim(trial.evaluations):
        rebuild_state = jax.vmap(rebuild_state, (None, 0, 0, 0, 0))
    population = read_population(arrays, template.state)
    state = jax.device_get(jax.jit(rebuild_state)(spec, trial, *population))
    # After the first population, a batch that the budget truncated is not proposed again.
    partial_batch_count = trial.partial_batch_count * (state.generation < 0)
    return replace(trial, state=state, partial_batch_count=partial_batch_count)


def read_population(arrays: NamedArrays, state: PyTree) -> _Population:
    """Returns the stored generation, genes and fitness. `state` may have any population size."""
    names = _find_names(_name_population, _get_population(state))
    return jax.tree.map(lambda name: get_array(arrays, name), names)


def read_genes(arrays: NamedArrays, template: Genes) -> Genes:
    """Returns the stored population's genes, which may be another algorithm's, of any size."""
    names = _find_names(lambda genes: _name_by_index("population.genes", genes), template)
    return jax.tree.map(lambda name: get_array(arrays, name), names)


def read_incumbent(arrays: NamedArrays, template: Incumbent) -> Incumbent:
    return _read_tree(arrays, _name_incumbent, template)


def get_array(arrays: NamedArrays, name: str) -> Shaped[np.ndarray, "..."]:
    """Returns `arrays[name]`, or raises `InputError` if the checkpoint lacks it."""
    if name not in arrays:
        raise InputError(
            f"The checkpoint has no array {name!r}, so it is corrupt; restore a copy or use "
            "another path. The file is unchanged."
        )
    return arrays[name]


# Each `_name_*` function returns every leaf of a pytree, keyed by its stored name.


def _name_trial(trial: Trial) -> _NamedLeaves:
    (key,) = jax.tree.leaves(trial.random)
    return {
        "key": key,
        **_name_by_index("state", trial.state),
        "rounds": trial.rounds,
        "evaluations": trial.evaluations,
        "failures": trial.failures,
        "partial_batch_count": trial.partial_batch_count,
        "idle_rounds": trial.idle_rounds,
        **_name_incumbent(trial.best),
        "history.loss": trial.history.loss,
        "history.evaluations": trial.history.evaluations,
        **{f"history.info.{name}": leaf for name, leaf in sorted(trial.history.info.items())},
        **({} if trial.archive is None else _name_archive(trial.archive)),
    }


def _name_incumbent(incumbent: Incumbent) -> _NamedLeaves:
    return {
        **_name_by_index("answer.genes", incumbent.genes),
        **_name_fitness("answer", incumbent.fitness),
        "answer.stderr": incumbent.stderr,
        "answer.generation": incumbent.generation,
        "answer.min_loss_gap": incumbent.min_loss_gap,
    }


def _name_archive(archive: ParetoArchive) -> _NamedLeaves:
    return {
        **_name_by_index("archive.genes", archive.genes),
        **_name_by_index("archive.losses", archive.slots.losses),
        **_name_by_index("archive.guards", archive.slots.guards),
        "archive.violation": archive.violation,
    }


def _name_population(population: _Population) -> _NamedLeaves:
    generation, genes, fitness = population
    return {
        "generation": generation,
        **_name_by_index("population.genes", genes),
        **_name_fitness("population", fitness),
    }


def _name_fitness(prefix: str, fitness: Fitness) -> _NamedLeaves:
    fields = {
        f"{prefix}.loss": fitness.loss,
        f"{prefix}.violation": fitness.violation,
        f"{prefix}.objectives": fitness.objectives,
    }
    return {name: leaf for name, leaf in fields.items() if leaf is not None}


def _name_by_index(prefix: str, tree: PyTree) -> _NamedLeaves:
    return {f"{prefix}.{index}": leaf for index, leaf in enumerate(jax.tree.leaves(tree))}


def _find_names[T](name_leaves: Callable[[T], _NamedLeaves], template: T) -> T:
    """Returns `template` with each leaf replaced by the name that `name_leaves` gives it."""
    structure: Any = jax.tree.structure(template)
    indices = structure.unflatten(range(structure.num_leaves))
    names = {index: name for name, index in name_leaves(indices).items()}
    return jax.tree.map(names.__getitem__, indices)


def _read_tree[T](arrays: NamedArrays, name_leaves: Callable[[T], _NamedLeaves], template: T) -> T:
    def read_leaf(name: str, leaf: Any) -> Any:
        array: Any = get_array(arrays, name)
        shape, dtype = _get_stored_type(leaf)
        if (array.shape, array.dtype) != (shape, dtype):
            raise InputError(
                f"The checkpoint's array {name!r} is {array.dtype}{list(array.shape)}, and this "
                f"run needs {dtype}{list(shape)}; use another path. The file is unchanged."
            )
        return jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_typed_key(leaf) else array

    return jax.tree.map(read_leaf, _find_names(name_leaves, template), template)


def _get_stored_type(leaf: Any) -> tuple[tuple[int, ...], np.dtype]:
    """Returns the shape and dtype of a leaf in the file, where a typed key is its key data."""
    stored = jax.eval_shape(jax.random.key_data, leaf) if is_typed_key(leaf) else leaf
    return stored.shape, stored.dtype


def _get_population(state: PyTree) -> _Population:
    return state.generation, state.population, state.fitness


def _rebuild_state(
    spec: TrialSpec, trial: Trial, generation: Int[Array, ""], genes: Genes, fitness: Fitness
) -> PyTree:
    """Returns the state of the algorithm restarted at `generation` from an evaluated population."""
    algorithm, space = spec.algorithm, spec.space
    initial_state = spec.init_state(genes)
    _, state = algorithm.ask(space, initial_state, trial.get_stream(ASK_STREAM).key())
    gradient = jax.tree.map(lambda leaf: 0 * leaf[0], genes) if algorithm.needs_gradient else None
    outputs = create_unknown_outputs(spec.output_sizes, count_rows(genes))
    batch = Batch(genes, np.ones(count_rows(genes), bool), gradient, outputs)
    state = replace_generation(algorithm.tell(space, state, batch, fitness), generation)
    return tree_where(generation < 0, initial_state, state)


def replace_generation(state: PyTree, generation: Int[Array, ""]) -> PyTree:
    # A state may be any pytree, so the leaf is found by identity.
    return jax.tree.map(lambda leaf: generation if leaf is state.generation else leaf, state)
