import numpy as np
import pytest
import sklearn
from hard_data import assert_same
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.model_selection import GroupKFold, cross_val_score

from knn_native import KNeighborsClassifier, KNeighborsRegressor


def make_panel_data(rng, group_count):
    """Return X, y and groups, with 8 near-duplicate rows per group and a per-group random effect in y."""
    groups = np.repeat(np.arange(group_count), 8)
    X = rng.normal(size=(group_count, 3))[groups] + 0.02 * rng.normal(size=(len(groups), 3))
    return X, X[:, 0] + rng.normal(size=group_count)[groups] + 0.1 * rng.normal(size=len(groups)), groups


def make_time_windows(rng, row_count):
    """Return windows of 10 values of a random walk as X, and the change over the next 20 steps as y."""
    levels = sliding_window_view(rng.normal(size=row_count + 29).cumsum(), 30)
    return levels[:, :10], levels[:, -1] - levels[:, 9]


def compute_coverage(model, X, y):
    lower, upper = model.predict_interval(X)
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.parametrize("ties", ["first", "all"])
def test_leave_one_out_uses_other_groups_and_earlier_times(ties):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 2)).round(1), rng.normal(size=300)
    groups, times = rng.choice(list("abcde"), 300), rng.integers(60, size=300) / 7
    model = KNeighborsRegressor(4, ties=ties).fit(X[:200], y[:200], groups=groups[:200], times=times[:200])
    model.partial_fit(X[200:], y[200:], groups=groups[200:], times=times[200:]).remove(0)
    X, y, groups, times = X[1:], y[1:], groups[1:], times[1:]
    with pytest.warns(UserWarning, match="no neighbors"):
        predictions = model.predict(None)
    for row_index, prediction in enumerate(predictions):
        is_eligible = (groups != groups[row_index]) & (times < times[row_index])
        eligible_count = is_eligible.sum()
        if not eligible_count:
            assert np.isnan(prediction)
        elif row_index % 5 == 0:
            reference_model = KNeighborsRegressor(min(4, eligible_count), ties=ties).fit(X[is_eligible], y[is_eligible])
            assert prediction == pytest.approx(reference_model.predict_one(X[row_index]), rel=1e-15)
    assert_same([model.predict(X)], [KNeighborsRegressor(4, ties=ties).fit(X, y).predict(X)])


@pytest.mark.parametrize("options", [{}, {"feature_weights": "auto"}], ids=str)
def test_groups_preserve_interval_coverage_on_unseen_groups(options):
    rng = np.random.default_rng(0)
    X, y, groups = make_panel_data(rng, 250)
    X_test, y_test, _ = make_panel_data(rng, 600)
    assert compute_coverage(KNeighborsRegressor("auto").fit(X, y), X_test, y_test) < 0.5
    model = KNeighborsRegressor("auto", **options).fit(X, y, groups=groups)
    assert 0.86 < compute_coverage(model, X_test, y_test) < 0.94


def test_times_make_validation_error_match_future_error():
    def compute_rmse_ratio(times):
        validation_errors = []
        future_errors = []
        for seed in range(6):
            X, y = make_time_windows(np.random.default_rng(seed), 3000)
            model = KNeighborsRegressor("auto").fit(X[:2400], y[:2400], times=times)
            validation_errors.append(model.loo_errors_[model.n_neighbors_])
            future_errors.append(np.mean((model.predict(X[2400:]) - y[2400:]) ** 2))
        return np.sqrt(np.mean(validation_errors) / np.mean(future_errors))

    assert compute_rmse_ratio(times=None) < 0.75 < compute_rmse_ratio(times=range(2400)) < 1.25


def test_single_group_or_time_disables_validation():
    X = np.arange(50.0)[:, None]
    for metadata in {"groups": [1] * 50}, {"times": [1] * 50}:
        model = KNeighborsClassifier("auto", feature_weights="auto").fit(X, X[:, 0] > 9, **metadata)
        assert (model.loo_errors_, model.n_neighbors_) == ({}, 5)
        with pytest.raises(ValueError, match="there are none"):
            KNeighborsRegressor().fit(X, X[:, 0], **metadata).predict_interval(X)


def test_groups_can_be_routed_to_fit():
    X, y, groups = make_panel_data(np.random.default_rng(0), 100)
    with sklearn.config_context(enable_metadata_routing=True):
        models = KNeighborsRegressor("auto"), KNeighborsRegressor("auto").set_fit_request(groups=True)
        unrouted_scores, routed_scores = (
            cross_val_score(model, X, y, cv=GroupKFold(3), params={"groups": groups}) for model in models
        )
    assert routed_scores.mean() > unrouted_scores.mean() + 0.1
