import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.impute
import sklearn.neighbors
from hard_data import assert_same, make_dataset

from knn_native import KNNImputer, LocalOutlierFactor, load, reference

X, QUERIES = make_dataset("heavy tails", 150, 20, 4)


def with_missing_values(rows, missing_fractions):
    return np.where(np.random.default_rng(len(rows)).random(rows.shape) < missing_fractions, np.nan, rows)


@pytest.mark.parametrize("options", [{}, {"p": 1}], ids=str)
def test_outlier_factors_match_reference_and_sklearn(options, tmp_path):
    LocalOutlierFactor(7, novelty=True, contamination=0.1, **options).fit(X).save(tmp_path / "model")
    model = load(tmp_path / "model", expected=LocalOutlierFactor)
    assert_same([model.negative_outlier_factor_], [reference.outlier_scores(X, None, 7, **options)])
    assert_same([model.score_samples(QUERIES)], [reference.outlier_scores(X, QUERIES, 7, **options)])
    sklearn_model = sklearn.neighbors.LocalOutlierFactor(7, novelty=True, contamination=0.1, **options).fit(X)
    np.testing.assert_allclose(model.decision_function(QUERIES), sklearn_model.decision_function(QUERIES), atol=1e-9)
    assert_same([model.predict(QUERIES), model.predict()], [sklearn_model.predict(QUERIES), sklearn_model.predict()])


def test_outlier_factor_warns_when_duplicates_exceed_n_neighbors():
    with pytest.warns(UserWarning, match="more equal rows than n_neighbors"):
        LocalOutlierFactor(3).fit([[0]] * 9 + [[1]])


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("missing_fractions", [0.1, 0.6, [0, 0.2, 0.97, 0.5]], ids=str)
def test_imputation_matches_reference(weights, missing_fractions, monkeypatch):
    monkeypatch.setattr("knn_native._aggregate.imputation.MAX_EXTRA_NEIGHBORS", 10)
    rows = with_missing_values(X.round(), missing_fractions)
    queries = with_missing_values(QUERIES.round(), 0.5)
    queries[0] = np.nan
    imputer = pickle.loads(pickle.dumps(KNNImputer(n_neighbors=4, weights=weights).fit(rows)))
    assert_same([imputer.transform(queries)], [reference.impute(rows, queries, 4, weights=weights)])
    assert np.isnan(queries[0]).all()


@pytest.mark.parametrize("options", [{}, {"add_indicator": True}, {"missing_values": -9}])
def test_imputed_frames_match_sklearn(options):
    frame = pd.DataFrame(with_missing_values(X, [0.2, 1, 0, 0.2]), columns=list("abcd"), index=np.arange(150) * 2)
    frame = frame.fillna(options.get("missing_values", np.nan))
    imputers = (
        imputer_class(**options).set_output(transform="pandas")
        for imputer_class in (KNNImputer, sklearn.impute.KNNImputer)
    )
    pd.testing.assert_frame_equal(*(imputer.fit_transform(frame) for imputer in imputers))


def test_keep_empty_features_fills_empty_column_with_zeros():
    imputer = KNNImputer(keep_empty_features=True).set_output(transform="pandas")
    imputed = imputer.fit_transform(pd.DataFrame({"a": [1, np.nan, 3], "b": np.nan}))
    assert imputed.to_dict("list") == {"a": [1, 2, 3], "b": [0, 0, 0]}
