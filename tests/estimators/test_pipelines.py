"""Typical scikit-learn pipelines give the same results with knn_native in place of sklearn.neighbors."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.neighbors
from sklearn.cluster import DBSCAN
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_moons, make_swiss_roll
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import knn_native


def run_one_hot_regression(library, rng):
    frame = pd.DataFrame(
        {"town": rng.integers(80, size=500), "kind": rng.integers(9, size=500), "area": rng.random(500)}
    )
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town", "kind"]), (StandardScaler(), ["area"])
    )
    assert scipy.sparse.issparse(encoder.fit_transform(frame))
    model = make_pipeline(encoder, library.KNeighborsRegressor())
    return model.fit(frame[:400], frame.area[:400] * frame.kind[:400]).predict(frame[400:])


def run_text_classification(library, rng):
    topics = rng.integers(3, size=300)
    texts = [" ".join(f"word{word}" for word in rng.integers(100 * topic, 100 * topic + 300, 25)) for topic in topics]
    model = make_pipeline(TfidfVectorizer(), library.KNeighborsClassifier(metric="cosine", weights="distance"))
    return model.fit(texts[:250], topics[:250]).predict_proba(texts[250:])


def run_item_recommendation(library, rng):
    ratings = scipy.sparse.random(200, 400, 0.08, "csr", random_state=rng)
    model = library.NearestNeighbors(metric="cosine", algorithm="brute").fit(ratings)
    return model.kneighbors(ratings[:20], n_neighbors=6)


def run_isomap(library, rng):
    rows = make_swiss_roll(200, random_state=0)[0]
    steps = library.KNeighborsTransformer(n_neighbors=10), Isomap(n_neighbors=10, metric="precomputed")
    return make_pipeline(*steps).fit(rows[:180]).transform(rows[180:])


def run_dbscan(library, rng):
    steps = library.RadiusNeighborsTransformer(radius=0.15), DBSCAN(eps=0.15, metric="precomputed")
    return make_pipeline(*steps).fit_predict(make_moons(300, noise=0.07, random_state=0)[0])


@pytest.mark.parametrize(
    "run_pipeline", [run_one_hot_regression, run_text_classification, run_item_recommendation, run_isomap, run_dbscan]
)
def test_pipeline_results_match_sklearn(run_pipeline):
    actual, expected = (run_pipeline(library, np.random.default_rng(0)) for library in (knn_native, sklearn.neighbors))
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)
