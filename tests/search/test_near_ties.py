"""Randomized near-tie cases, checked against the pure-Python reference.

For a long run: PYTHONPATH=tests python tests/search/test_near_ties.py FIRST_SEED LAST_SEED
"""

import importlib
import sys

import numpy as np
import pytest
from engines import MIN_PROJECTED_FEATURES, as_valid_rows, find_nearest
from hard_data import CASES, make_dataset

from knn_native import _native, reference
from knn_native._metrics.registry import read_metric
from knn_native._metrics.space import Space
from knn_native._native import threads
from knn_native._search.costs import L2_BOUNDED_DISTANCES, EngineKind, IndexConfig
from knn_native._search.engines import make_engine_factory
from knn_native._search.index import LocalIndex
from knn_native._search.interface import TopK
from knn_native._sparse import as_sparse

METRICS = (
    [("minkowski", 2)] * 8 + [("minkowski", p) for p in (0.4, 1, 1.3, 4, np.inf)] + [("hamming", 2), ("cosine", 2)]
)


def make_near_ties(rng, n_rows, n_features):
    """Return rows and queries. Each row is the center plus one offset vector, permuted, reflected and perturbed."""
    center = rng.normal(size=n_features) * 10 ** rng.uniform(-2, 6) * rng.integers(2)
    offsets = rng.permuted(np.tile(rng.normal(size=n_features), (n_rows, 1)), axis=1) * rng.choice(
        [-1, 1], (n_rows, n_features)
    )
    rows = center + offsets * (1 + rng.normal(size=(n_rows, 1)) * 10 ** rng.uniform(rng.choice([-17, -4]), -1))
    rows[: n_rows // 2] -= 2 * center * rng.integers(2)
    scale = 10 ** rng.uniform(-160, 140) if rng.random() < 0.3 else 1
    rows = rows.astype(np.float32) if scale == 1 and rng.random() < 0.4 else rows * scale
    queries = (center + rng.normal(size=(3, n_features)) * 10 ** rng.uniform(-17, -3)) * scale
    return rows, queries.astype(rows.dtype) if rng.random() < 0.5 else queries


def make_packet_batch(rng, rows, queries):
    """Return a batch large enough for packets: duplicates of `queries`, some of them interpolated towards a row.

    Also return each batch row's index in `queries`, or -1 if the row was perturbed.
    """
    source_indices = rng.permutation(int(rng.integers(16, 36))) % (2 * len(queries))
    batch = queries[source_indices % len(queries)]
    is_perturbed = source_indices >= len(queries)
    target_rows = rows[rng.integers(len(rows), size=is_perturbed.sum())]
    batch[is_perturbed] += (target_rows - batch[is_perturbed]) * 10 ** rng.uniform(-8, 0, (len(target_rows), 1))
    return batch, np.where(is_perturbed, -1, source_indices)


def check_random_case(seed, reference_results):
    """Check every engine on the case for `seed`. `reference_results` caches the reference's result by seed."""
    rng = np.random.default_rng(seed)
    n_features = int(2 ** rng.uniform(0, 7))
    n_rows = int(rng.integers(2, min(400, 4000 // n_features)))
    X, queries = (
        make_near_ties(rng, n_rows, n_features)
        if seed % 4
        else make_dataset(rng.choice(list(CASES)), n_rows, 3, n_features, seed)
    )
    k = int(n_rows ** rng.random())
    n_jobs = int(rng.integers(1, 3))
    name, p = METRICS[rng.integers(len(METRICS))]
    if seed not in reference_results:
        reference_results[seed] = reference.kneighbors(X.tolist(), queries.tolist(), k, metric=name, p=p)
    expected = reference_results[seed]

    space = Space(n_features, read_metric(name, p, None, n_features))
    rows = space.transform(as_valid_rows(X), False, 1)
    queries = space.transform(as_valid_rows(queries), True, 1)
    config = IndexConfig(space.distance_kind, p)
    typical_rdist = 10 ** rng.uniform(-3, 3)
    factories = [
        make_engine_factory(kind, config, rows)
        for kind in (EngineKind.TREE, EngineKind.EXACT_SCAN, EngineKind.FLOAT32_SCAN)
    ]
    if config.distance in L2_BOUNDED_DISTANCES:
        factories.append(make_engine_factory(EngineKind.INT8_SCAN, config, rows, typical_rdist))
        if n_features >= MIN_PROJECTED_FEATURES:
            basis = np.linalg.qr(rng.normal(size=(rows.shape[1], 16)))[0].T.astype(np.float32, order="C")
            factories.append(make_engine_factory(EngineKind.PROJECTED_SCAN, config, rows, typical_rdist, basis))
    sparse_result = LocalIndex.build(config, as_sparse(rows), 1).search(as_sparse(queries), TopK(k=k, n_jobs=n_jobs))
    assert (space.distances(sparse_result.rdist).tolist(), sparse_result.indices.tolist()) == expected, (
        f"seed {seed}, sparse"
    )
    indexes = [LocalIndex(config, factory, [factory.build(rows, 1)], 1000) for factory in factories]
    for index in indexes:
        rdist, indices = find_nearest(index, queries, k, n_jobs)
        assert (space.distances(rdist).tolist(), indices.tolist()) == expected, f"seed {seed}, {index.factory.kind}"

    # The exact scan matched the reference above, so it is the oracle for the perturbed queries.
    tree = indexes[0].searcher
    exact_scan = indexes[1].searcher
    batch, source_indices = make_packet_batch(rng, rows, queries)
    batch_rdist, batch_indices = exact_scan.find_nearest(batch, k, 1)
    is_unperturbed = source_indices >= 0
    batch_rdist[is_unperturbed] = rdist[source_indices[is_unperturbed]]
    batch_indices[is_unperturbed] = indices[source_indices[is_unperturbed]]
    actual = tree.find_nearest(batch, k, n_jobs)
    assert np.array_equal(actual[0], batch_rdist), f"seed {seed}, packets"
    assert np.array_equal(actual[1], batch_indices), f"seed {seed}, packets"
    actual = tree.find_nearest(batch, k, n_jobs, with_rdist=False)  # may order by the float32 bounds only
    assert np.array_equal(actual[1], batch_indices), f"seed {seed}, packets without rdists"


@pytest.fixture(scope="module")
def reference_results():
    """A cache shared by the instruction sets, since the reference's results do not depend on them."""
    return {}


def test_near_tie_order_matches_reference(isa, eager_threads, reference_results):
    for seed in range(400):
        check_random_case(seed, reference_results)


if __name__ == "__main__":
    threads.WORK_PER_THREAD = 1e-9
    seeds = range(*map(int, sys.argv[1:]))
    for seed in seeds:
        name = _native.AVAILABLE_ISAS[seed // 4 % len(_native.AVAILABLE_ISAS)]
        _native.kernels = importlib.import_module(f"knn_native._native.{name}")
        check_random_case(seed, reference_results={})
    print(f"{len(seeds):,} cases agree with the reference")
