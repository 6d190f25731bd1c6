"""No method densifies more than `MAX_DENSIFIED_VALUES` values of sparse input at once."""

import numpy as np
import pytest
import scipy.sparse
from hard_data import assert_same

from knn_native import KNeighborsRegressor, KNeighborsTransformer, NearestNeighbors
from knn_native._metrics import storage
from knn_native._search import training_set
from knn_native._utils import chunks

ROWS = scipy.sparse.random(60, 40, 0.05, "csr", random_state=0)
DENSE_ONLY_OPTIONS = [{"metric": "correlation"}, {"metric": "nan_euclidean"}, {"scale": "standard"}]


def compute_manhattan(query, row):
    return abs(query - row).sum()


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(storage, "MAX_DENSIFIED_VALUES", 1000)


@pytest.mark.parametrize("options", DENSE_ONLY_OPTIONS)
@pytest.mark.parametrize("estimator_class", [NearestNeighbors, KNeighborsRegressor, KNeighborsTransformer])
def test_partial_fit_raises_same_error_as_fit(small_limit, estimator_class, options):
    with pytest.raises(ValueError, match="needs dense rows") as fit_error:
        estimator_class(**options).fit(ROWS, np.zeros(60))
    model = estimator_class(**options).fit(np.random.default_rng(0).normal(size=(100, 40)), np.zeros(100))
    with pytest.raises(ValueError, match="needs dense rows") as partial_fit_error:
        model.partial_fit(ROWS, np.zeros(60))
    assert str(partial_fit_error.value) == str(fit_error.value)
    assert model.n_samples_fit_ == 100


def test_partial_fit_applies_limit_to_dense_model_with_callable_metric(small_limit):
    model = NearestNeighbors(metric=compute_manhattan).fit(np.ones((5, 40)))
    with pytest.raises(ValueError, match=r"callable metric.*needs dense rows"):
        model.partial_fit(ROWS)


def test_limit_excludes_dense_input_rows(small_limit):
    """The appended row makes a constant column vary, so the scaling is refitted on all rows."""
    rows = np.c_[ROWS.toarray(), np.arange(60) == 59]
    model = NearestNeighbors(scale="minmax").fit(rows[:59]).partial_fit(scipy.sparse.csr_matrix(rows[59:]))
    assert_same(model.kneighbors(rows), NearestNeighbors(scale="minmax").fit(rows).kneighbors(rows))


@pytest.mark.parametrize("method", ["kneighbors", "radius_neighbors"])
@pytest.mark.parametrize("options", [*DENSE_ONLY_OPTIONS, {}, {"metric": compute_manhattan}])
def test_dense_model_converts_sparse_queries_in_chunks(monkeypatch, options, method):
    converted_sizes = []
    as_dense = training_set.as_dense

    def record_conversion(rows):
        converted_sizes.append(len(rows))
        return as_dense(rows)

    monkeypatch.setattr(chunks, "compute_chunk_rows", lambda width, *_: max(1, 200 // max(1, width)))
    model = NearestNeighbors(1, **options).fit(np.random.default_rng(0).normal(size=(2, 40)))
    monkeypatch.setattr(training_set, "as_dense", record_conversion)
    getattr(model, method)(ROWS)
    assert converted_sizes == [10] * 6
