import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hard_data import assert_same, make_dataset, search_brute_force

from knn_native import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, _native, load


@pytest.mark.parametrize("options", [{}, {"weights": "distance", "ties": "all"}, {"metric": "cosine"}])
@pytest.mark.parametrize("case", ["gaussian", "grid", "outlier"])
def test_partial_fit_matches_fresh_fit(isa, eager_threads, case, options):
    X, queries = make_dataset(case, 6000, 70, 12)
    X = X.astype(float)
    X[:4000] = X[:4000].astype(np.float32)
    y = np.arange(6000.0)
    models = [KNeighborsRegressor(algorithm=algorithm, **options) for algorithm in ("auto", "kd_tree", "brute")]
    for model in models:
        model.partial_fit(X[:1].astype(np.float32), y[:1])
    for start, end in (1, 9), (9, 4000), (4000, 4000), (4000, 4600), (4600, 4601), (4601, 4700), (4700, 6000):
        for model in models:
            model.partial_fit(X[start:end].astype(np.float32 if end <= 4000 else float), y[start:end])
        reference_model = KNeighborsRegressor(**options).fit(X[:end], y[:end])
        for batch in queries[:1], queries:
            expected = reference_model.predict(batch), *reference_model.kneighbors(batch)
            for model in models:
                assert_same((model.predict(batch), *model.kneighbors(batch)), expected)


def test_scaling_is_fixed_until_row_count_doubles():
    X, queries = make_dataset("gaussian", 900, 9, 3)
    model = NearestNeighbors(scale="minmax").fit(X[:800]).partial_fit(X[800:] * 9)
    low, high = X[:800].min(axis=0), X[:800].max(axis=0)
    reference_model = NearestNeighbors().fit((np.r_[X[:800], X[800:] * 9] - low) / (high - low))
    assert_same(model.kneighbors(queries), reference_model.kneighbors((queries - low) / (high - low)))
    assert_same(model.kneighbors(), reference_model.kneighbors())


def test_single_row_appends_keep_first_segment_and_bound_segment_count():
    X = make_dataset("gaussian", 22_000, 1, 2)[0]
    model = NearestNeighbors().fit(X[:20_000])
    first_segment = model._get_model().training_set.index.segments[0]
    for row in X[20_000:]:
        segments = model.partial_fit(row[None])._get_model().training_set.index.segments
        assert segments[0] is first_segment
        assert len(segments) <= 4


def test_new_labels_extend_classes():
    model = KNeighborsClassifier(1).partial_fit([[0]], ["m"], classes=["m", "z"])
    model.partial_fit([[1], [2]], ["apple", "m"])
    assert model.classes_.tolist() == ["apple", "m", "z"]
    assert model.predict([[0], [1], [2]]).tolist() == ["m", "apple", "m"]
    assert model.predict_proba([[1]]).tolist() == [[1, 0, 0]]


def test_numeric_label_after_string_labels_raises_type_error():
    model = KNeighborsClassifier(1).partial_fit([[0]], ["m"], classes=["m", "z"])
    model.partial_fit([[1], [2]], ["apple", "m"])
    with pytest.raises(TypeError, match="text"):
        model.partial_fit([[3]], [7])


LABEL_FACTORIES = {
    "integers": lambda numbers: numbers,
    "variable-length strings": lambda numbers: [str(number) * (1 + number // 20) for number in numbers],
    "objects": lambda numbers: np.array([f"class {number}" for number in numbers], object),
    "dates": lambda numbers: numbers.astype("datetime64[ns]"),
    "two outputs": lambda numbers: np.c_[numbers % 3, numbers],
}
if hasattr(np.dtypes, "StringDType"):
    LABEL_FACTORIES["StringDType"] = lambda numbers: np.array(
        [f"a long name for class {number}" for number in numbers], "T"
    )


@pytest.mark.parametrize("label_type", LABEL_FACTORIES)
def test_incrementally_added_classes_match_fresh_fit(label_type, tmp_path):
    X, queries = make_dataset("grid", 200, 20, 2)
    y = LABEL_FACTORIES[label_type](np.random.default_rng(0).integers(0, 300, 200))
    model = KNeighborsClassifier(3)
    snapshots = {}
    for end in range(1, 201):
        model.partial_fit(X[end - 1 : end], y[end - 1 : end])
        if end % 37 == 0:
            snapshots[end] = copy.copy(model)  # first queried after later appends to `model`
        if end in (90, 91, 150):
            model.predict(queries)
    model.save(tmp_path / "model")
    for end, snapshot in [*snapshots.items(), (200, load(tmp_path / "model"))]:
        reference_model = KNeighborsClassifier(3).fit(X[:end], y[:end])
        np.testing.assert_equal(snapshot.predict_proba(queries), reference_model.predict_proba(queries))
        np.testing.assert_equal(snapshot.classes_, reference_model.classes_)
        np.testing.assert_array_equal(snapshot.predict(queries), reference_model.predict(queries), strict=True)


def test_concurrent_readers_merge_classes_consistently():
    model = KNeighborsClassifier(1, n_jobs=1).fit(np.arange(500)[:, None], np.arange(500))
    with ThreadPoolExecutor(3) as pool:
        futures = []
        for label in range(-1, -60, -1):
            model.partial_fit([[label]], [label])
            futures += [(label, pool.submit(model.predict, [[label], [499]])) for _ in range(3)]
    assert all(future.result().tolist() == [label, 499] for label, future in futures)


def test_unsortable_class_raises_in_partial_fit():
    def make_labels(*values):
        return np.fromiter(values, object)

    model = KNeighborsClassifier(1).fit(np.arange(99)[:, None], make_labels(*((row, 0) for row in range(99))))
    for row in range(100, 111):
        model.partial_fit([[row]], make_labels((row, 0)))
    for unsortable_label in (5, "text"), (100, "text"), "text":
        with pytest.raises(TypeError):
            model.partial_fit([[200]], make_labels(unsortable_label))
    assert (len(model.classes_), model.predict_one([200])) == (110, (110, 0))


def test_renamed_classes_are_sorted_on_new_class():
    model = KNeighborsClassifier(1).fit(np.arange(30)[:, None], np.arange(30) % 3)
    model.classes_ = ["z", "b", "m"]
    assert model.partial_fit([[40]], ["b"]).classes_.tolist() == ["z", "b", "m"]
    assert model.partial_fit([[50]], ["c"]).partial_fit([[60]], ["z"]).classes_.tolist() == ["b", "c", "m", "z"]
    assert model.predict([[0], [1], [2], [40], [50], [60]]).tolist() == list("zbmbcz")


@pytest.mark.parametrize(
    ("X", "y"), [([[np.nan]], [1]), ([[1, 2]], [1]), ([[1]], [np.inf]), ([[1]], [[1, 2]]), ([[1]], [1, 2])]
)
def test_failed_partial_fit_leaves_model_unchanged(X, y):
    model = KNeighborsRegressor(1).fit([[0]], [5]).partial_fit([[9]], [6])
    with pytest.raises(ValueError, match=r"X|y"):
        model.partial_fit(X, y)
    assert model.partial_fit([[4]], [7]).predict([[1], [4], [9]]).tolist() == [5, 7, 6]
    assert model.n_samples_fit_ == 3


def test_shallow_copies_append_independently():
    model = KNeighborsRegressor(1).fit(np.arange(40)[:, None], np.zeros(40)).partial_fit([[50]], [1])
    model_copy = copy.copy(model)
    model.partial_fit([[60]], [2])
    model_copy.partial_fit([[60]], [3])
    assert (model.predict_one([60]), model_copy.predict_one([60])) == (2, 3)


def test_merge_neighbors_orders_by_rdist_then_index_and_skips_padding(isa):
    X, queries = make_dataset("grid", 300, 9, 2)
    rdist = np.zeros((3, 9, 100))
    indices = np.full((3, 9, 100), -1, np.int64)
    for shard_index, (start, end) in enumerate([(290, 300), (0, 150), (150, 290)]):
        shard_rdist, shard_indices = search_brute_force(X[start:end], queries, 100)
        rdist[shard_index, :, : end - start] = shard_rdist
        indices[shard_index, :, : end - start] = shard_indices + start
    assert_same(_native.kernels.merge_neighbors(rdist, indices, 2), search_brute_force(X, queries, 100))


@pytest.mark.parametrize("options", [{"scale": "standard"}, {"n_neighbors": "auto", "feature_weights": "auto"}])
@pytest.mark.parametrize("estimator_class", [KNeighborsRegressor, KNeighborsClassifier])
@pytest.mark.slow
def test_partial_fit_from_one_row_refits_learned_parameters(estimator_class, options, tmp_path):
    X, queries = make_dataset("gaussian", 512, 50, 3)
    y = X[:, 0] + X[:, 1] / 3 if estimator_class is KNeighborsRegressor else X[:, 0] > X[:, 1] / 3
    model = estimator_class(**options)
    for row_index in range(512):
        model.partial_fit(X[row_index : row_index + 1], y[row_index : row_index + 1])
        if row_index == 300:  # files and pickles both store the row count at the last refit
            model.save(tmp_path / "model")
            model = pickle.loads(pickle.dumps(load(tmp_path / "model")))
    reference_model = estimator_class(**options).fit(X, y)
    assert_same(
        (model.predict(queries), model.feature_weights_),
        (reference_model.predict(queries), reference_model.feature_weights_),
    )
    assert model.n_neighbors_ == reference_model.n_neighbors_ > 1


@pytest.mark.parametrize("scale", ["standard", "minmax", "robust"])
def test_constant_column_is_rescaled_when_it_varies(scale):
    X, queries = make_dataset("gaussian", 101, 9, 3)
    X[:100, 2] = 0.1
    model = NearestNeighbors(scale=scale).fit(X[:100]).set_params(scale=None).partial_fit(X[100:])
    assert_same(model.kneighbors(queries), NearestNeighbors(scale=scale).fit(X).kneighbors(queries))


def test_row_limit_is_checked_before_copying():
    model = NearestNeighbors().fit(np.zeros((1, 5000)))
    with pytest.raises(ValueError, match="the limit is 2,147,483,647"):
        model.partial_fit(np.broadcast_to(0.0, (2**31 - 1, 5000)))


@pytest.mark.parametrize("options", [{"metric": "cosine"}, {"feature_weights": [1e-100, 1]}])
def test_fit_and_partial_fit_accept_same_large_values(options):
    X = [[1, 2], [3, 1], [1e200, 1]]
    appended = NearestNeighbors(1, **options).fit(X[:2]).partial_fit(X[2:])
    assert NearestNeighbors(1, **options).fit(X).n_samples_fit_ == appended.n_samples_fit_
