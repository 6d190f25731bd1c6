"""A file whose index is mutated, with a valid checksum, raises ValueError or gives an answer. It never crashes.

For more seeds, preferably under the sanitizers: PYTHONPATH=tests python tests/storage/test_index_mutations.py 0 100000
"""

import functools
import io
import sys
import warnings

import numpy as np
import pytest
from indexed_models import ENGINE_CASES, compute_answers, fit_engine_case, save_to_bytes

from knn_native import load
from knn_native._io import archive

CASE_NAMES = list(ENGINE_CASES)
QUICK_CASE_NAMES = "tree", "float32", "sparse"
SEEDS_PER_CASE = 20
INTEGERS = [0, 1, -1, -2, 7, 8, 63, 64, 65, 255, 699, 700, 2**16, 2**31 - 1, -(2**31)]
FLOATS = [0.0, -0.0, 1.0, -1.0, np.nan, -np.nan, np.inf, -np.inf, 1e-45, 1e12, -1e12, 3e38, -3e38, 1e150, -1e150, 1e308]
SCALARS = [None, True, "TREE", "EXACT_SCAN", "FLOAT32_SCAN", "INT8_SCAN", "PROJECTED_SCAN", "INVERTED_INDEX", *FLOATS]


@functools.cache
def save_case(name):
    model, queries = fit_engine_case(name)
    return save_to_bytes(model), queries


def list_leaves(node, path):
    """Yield the key path of each array and scalar in `node`."""
    if isinstance(node, dict | tuple):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from list_leaves(node[key], (*path, key))
    elif node is not None:
        yield path


def replace_leaf(node, path, mutate):
    if not path:
        return mutate(node)
    key = path[0]
    child = replace_leaf(node[key], path[1:], mutate)
    return node | {key: child} if isinstance(node, dict) else (*node[:key], child, *node[key + 1 :])


def mutate_array(array, rng):
    """Overwrite one or many words with special values, their neighbours or random bits; or resize the array."""
    if rng.random() < 0.05:
        return np.resize(array, (max(8, len(array) + rng.choice([-64, -16, -1, 1, 64])), *array.shape[1:]))
    array = array.copy()
    dtype = np.dtype(rng.choice(["u2", "i4", "f4", "f8"])) if array.dtype == np.uint8 else array.dtype
    data = array.reshape(-1).view(np.uint8)
    words = data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)
    start = rng.integers(len(words))
    selection = [[start], [start], slice(start, start + 40), slice(start % 9, None, 9), slice(None)][rng.integers(5)]
    operation = rng.integers(5)
    with np.errstate(all="ignore"):
        if operation < 2:
            words[selection] = np.array(rng.choice(FLOATS if dtype.kind == "f" else INTEGERS)).astype(dtype)
        elif operation == 2:
            words[selection] += np.array(rng.choice([-1, 1])).astype(dtype)
        elif operation == 3:
            words[selection] = rng.permutation(words)[selection]
        else:
            words[selection] = np.frombuffer(rng.bytes(words.nbytes), dtype)[selection]
    return array


def mutate_leaf(rng, value):
    return mutate_array(value, rng) if isinstance(value, np.ndarray) else SCALARS[rng.integers(len(SCALARS))]


def exercise_model(model, queries):
    for _ in range(2):
        indices = compute_answers(model, queries)[1]
        assert ((indices >= 0) & (indices < model.n_samples_fit_)).all()
        assert all(len(set(row)) == len(row) for row in indices.tolist())
        model.partial_fit(queries[:5], np.zeros(5)).remove(model.ids_[3:6])
    save_to_bytes(model)


def run_seed(seed):
    """Return whether the mutated file loaded."""
    name = CASE_NAMES[seed % len(CASE_NAMES)]
    data, queries = save_case(name)
    rng = np.random.default_rng(seed)
    contents = archive.read(io.BytesIO(data))
    paths = [path for key in ("rows", "row_slots", "index") for path in list_leaves(contents.get(key), (key,))]
    paths += 3 * [path for path in paths if "blocks" in path]
    for position in rng.integers(len(paths), size=rng.choice([1, 1, 2])):
        contents = replace_leaf(contents, paths[position], functools.partial(mutate_leaf, rng))
    file = io.BytesIO()
    archive.write(file, contents)
    try:
        model = load(io.BytesIO(file.getvalue()))  # each array has its own allocation, which a sanitizer can guard
    except ValueError:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            exercise_model(model, queries)
    except ValueError as error:
        if "beyond the limit" not in str(error):  # mutated raw rows or queries can overflow when they are scaled
            error.add_note(f"seed {seed}, {name}")
            raise
    return True


@pytest.mark.parametrize(
    "name", [name if name in QUICK_CASE_NAMES else pytest.param(name, marks=pytest.mark.slow) for name in CASE_NAMES]
)
def test_mutated_index_raises_value_error_or_answers(name, short_calibration):
    seeds = range(CASE_NAMES.index(name), SEEDS_PER_CASE * len(CASE_NAMES), len(CASE_NAMES))
    assert sum(map(run_seed, seeds)) < SEEDS_PER_CASE


if __name__ == "__main__":
    loaded_count = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(f"\rseed {seed}, {loaded_count} loaded", end="", flush=True)  # a crash leaves its seed on the screen
        loaded_count += run_seed(seed)
    print()
