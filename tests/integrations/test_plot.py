import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from knn_native import KNeighborsClassifier, KNeighborsRegressor, plot

X = pd.DataFrame({"$\\bad$": [0, 0, 100, 100], "size": [1000, 2000, 1000, 2000]})
LABELS = ["$\\a$", "$\\a$", "_b", "_b"]


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.savefig(io.BytesIO())  # raises if a label or feature name is parsed as mathtext


def test_confusion_matrix_rows_are_actual_classes(ax):
    assert plot.confusion_matrix(KNeighborsClassifier(1).fit(X, LABELS), X, ["$\\a$", "_b", "_b", "c"], ax=ax) is ax
    assert ax.images[0].get_array().tolist() == [[1, 0, 0], [1, 1, 0], [0, 1, 0]]


def test_decision_boundary_uses_unscaled_units(ax):
    assert plot.decision_boundary(KNeighborsClassifier(1, scale="standard").fit(X, LABELS), X, LABELS, ax=ax) is ax
    regions = ax.collections[0].get_array()
    assert (set(regions[:, :150].flat), set(regions[:, 150:].flat)) == ({0}, {1})
    assert ax.get_ylim() == pytest.approx((960, 2040), abs=5)
    assert ax.get_legend().get_texts()[1].get_text() == "_b"


def test_decision_boundary_plots_two_selected_features(ax):
    three_features = X.assign(other=[1, 1, 1, 1])
    model = KNeighborsRegressor(1, scale="standard").fit(three_features, [1, 2, 3, 4])
    with pytest.raises(ValueError, match="two of"):
        plot.decision_boundary(model, three_features, [1, 2, 3, 4], ax=ax)
    plot.decision_boundary(model, three_features, [1, 2, 3, 4], features=["size", 0], ax=ax)
    assert ax.collections[0].get_array()[::299, ::299].tolist() == [[1, 2], [3, 4]]


def test_k_curve_plots_loo_errors(ax):
    model = KNeighborsRegressor("auto").fit(X, [1, 2, 3, 4])
    assert plot.k_curve(model, ax=ax).lines[0].get_ydata() ** 2 == pytest.approx(list(model.loo_errors_.values()))


def test_k_curve_requires_auto_k(ax):
    with pytest.raises(ValueError, match="auto"):
        plot.k_curve(KNeighborsRegressor().fit(X, [1, 2, 3, 4]), ax=ax)


def test_feature_weight_bars_are_in_descending_order(ax):
    plot.feature_weights(KNeighborsRegressor(feature_weights=[1, 3]).fit(X, [1, 2, 3, 4]), ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [3, 1]
    assert ax.get_yticklabels()[0].get_text() == "size"
    assert ax.yaxis_inverted()


def test_predicted_vs_actual_puts_predictions_on_x_axis(ax):
    plot.predicted_vs_actual(KNeighborsRegressor(1).fit(X, [1, 2, 3, 4]), X, [5, 6, 7, 8], ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), [[1, 5], [2, 6], [3, 7], [4, 8]])
