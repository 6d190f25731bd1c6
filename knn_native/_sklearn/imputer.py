"""scikit-learn's interface to imputation by nearest neighbours."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.impute import MissingIndicator
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from knn_native._aggregate.imputation import Donors
from knn_native._aggregate.weights import check_weights
from knn_native._columns import frames
from knn_native._columns.objects import is_missing
from knn_native._metrics.registry import read_metric
from knn_native._metrics.space import Space
from knn_native._native import in_default_float_mode
from knn_native._native.threads import check_n_jobs
from knn_native._search.costs import IndexConfig
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import as_dense
from knn_native._types import Array, ArrayLike, Floats, Weights
from knn_native._validation.arrays import as_numbers
from knn_native._validation.feature_names import warn_of_feature_names
from knn_native._validation.limits import MAX_MAGNITUDE
from knn_native._validation.parameters import check_choice, check_integer
from knn_native._validation.rows import check_names, read_rows


def _call_metric(metric: Callable[..., float], marker: ArrayLike, query: Array, row: Array) -> float:
    """The function gets missing values as the user's marker. If it returns NaN, the row is not a neighbour."""
    if not is_missing(marker):
        query, row = np.where(np.isnan(query), marker, query), np.where(np.isnan(row), marker, row)
    distance = metric(query, row, missing_values=marker)
    return math.inf if math.isnan(distance) else distance


def _call_weights(weights: Callable[[Floats], ArrayLike], distances: Floats) -> ArrayLike:
    """scikit-learn's imputer takes None for equal weights."""
    values = weights(distances)
    return np.ones(distances.shape) if values is None else values


class _IndexedDonors(NamedTuple):
    """The donors, and the parameters that their index was built with."""

    donors: Donors
    metric: object
    missing_values: object


class KNNImputer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Fills each missing value with the mean of its column among the nearest training rows that have a value there.

    Parameters
    ----------
    missing_values : NaN or a number
        The marker of a missing value.
    n_neighbors : int, default=5
        The number of rows to average for each missing value.
    weights : "uniform", "distance" or callable
        How much each of them counts.
    metric : "nan_euclidean" or callable
        A callable takes two rows and the keyword `missing_values`.
    copy : bool
        With False, an array of floats may be filled in place.
    add_indicator : bool
        Whether to append a 0-or-1 column for each column that had missing values in training.
    keep_empty_features : bool
        Whether a column that had no values in training is kept, as zeros, or dropped.
    n_jobs : int or None
        None is every CPU that the process may use.

    Examples
    --------
    >>> import numpy as np
    >>> from knn_native import KNNImputer
    >>> KNNImputer(n_neighbors=2).fit_transform([[1, 10], [2, np.nan], [3, 30], [9, 90]])[1].tolist()
    [2.0, 20.0]
    """

    _indexed_donors: _IndexedDonors
    indicator_: MissingIndicator | None

    def __init__(
        self,
        *,
        missing_values: ArrayLike = np.nan,
        n_neighbors: int = 5,
        weights: Weights = "uniform",
        metric: Literal["nan_euclidean"] | Callable[..., float] = "nan_euclidean",
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.missing_values = missing_values
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.metric = metric
        self.copy = copy
        self.add_indicator = add_indicator
        self.keep_empty_features = keep_empty_features
        self.n_jobs = n_jobs

    def _read_rows(self, X: ArrayLike, is_training: bool) -> Array:
        """Floats that may be written to, with NaN for missing values."""
        marks_with_nan = is_missing(self.missing_values)
        if is_training:
            validate = partial(validate_data, self)
        else:  # `validate_data` would attribute its warning about feature names to scikit-learn's own source
            self._check_feature_names_of(X)
            validate = partial(check_array, estimator=self, input_name="X")
        rows: Array = validate(
            X,
            dtype=(np.float64, np.float32, np.float16),
            ensure_all_finite="allow-nan" if marks_with_nan else True,
            copy=self.copy or is_training,
            force_writeable=True,
            ensure_min_samples=int(is_training),
        )
        read_rows(rows, self.n_features_in_, type(self).__name__, MAX_MAGNITUDE, allows_nan=True)
        if not marks_with_nan:
            rows[rows == self.missing_values] = np.nan
        return rows

    def _check_feature_names_of(self, X: ArrayLike) -> None:
        fitted_names = tuple(getattr(self, "feature_names_in_", ()))
        warn_of_feature_names(X, fitted_names, self.n_features_in_, type(self).__name__)
        check_names(frames.get_column_names(X), fitted_names)

    def _get_donors(self) -> Donors:
        """The index has the metric bound to it, so it is rebuilt if `metric` or `missing_values` has been set since."""
        donors, metric, missing_values = self._indexed_donors
        if metric is not self.metric or missing_values is not self.missing_values:
            self._indexed_donors = self._build_index(as_dense(donors.training_set.get_rows()))
        return self._indexed_donors.donors

    @in_default_float_mode
    def _build_index(self, rows: Array) -> _IndexedDonors:
        if not callable(self.metric):
            check_choice(self.metric, "metric, if it is not a callable,", ("nan_euclidean",))
        metric = partial(_call_metric, self.metric, self.missing_values) if callable(self.metric) else self.metric
        space = Space(rows.shape[1], read_metric(metric, 2, None, rows.shape[1]), allows_nan=True)
        rows = as_numbers(rows, "X", None, MAX_MAGNITUDE, allows_nan=True)
        training_set = TrainingSet.build(space, rows, IndexConfig(space.distance_kind), self.n_jobs, None, "KNNImputer")
        return _IndexedDonors(Donors(training_set), self.metric, self.missing_values)

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Index a copy of the rows that missing values will be filled from.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            It may have missing values itself.
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> import numpy as np
        >>> from knn_native import KNNImputer
        >>> KNNImputer().fit([[1, 10], [2, np.nan]]).n_features_in_
        2
        """
        check_integer(self.n_neighbors, "n_neighbors")
        check_weights(self.weights)
        check_n_jobs(self.n_jobs)
        fitted = type(self).__new__(type(self))  # reading X sets attributes, and a failed fit must change nothing
        fitted.__dict__.update(self.__dict__)
        rows = fitted._read_rows(X, True)
        fitted._indexed_donors = self._build_index(rows)
        fitted.indicator_ = MissingIndicator(error_on_new=False, sparse=False).fit(rows) if self.add_indicator else None
        self.__dict__ = fitted.__dict__
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Fill the missing values in X.

        Parameters
        ----------
        X : array-like or data frame of shape (n_queries, n_features)

        Returns
        -------
        filled : ndarray of shape (n_queries, n_features_out)
            Its columns are those that `get_feature_names_out` lists.

        Examples
        --------
        >>> import numpy as np
        >>> from knn_native import KNNImputer
        >>> KNNImputer(n_neighbors=1).fit([[1, 10], [9, 90]]).transform([[8, np.nan]])
        array([[ 8., 90.]])
        """
        check_is_fitted(self)
        return self._fill_missing(self._read_rows(X, False))

    @in_default_float_mode
    def _fill_missing(self, rows: Array) -> Array:
        indicators = None if self.indicator_ is None else np.isnan(rows[:, self.indicator_.features_])
        weights = partial(_call_weights, self.weights) if callable(self.weights) else self.weights
        donors = self._get_donors()
        donors.impute_rows(rows, check_integer(self.n_neighbors, "n_neighbors"), weights, self.n_jobs)
        if (is_empty := donors.counts == 0).any():
            rows[:, is_empty] = 0
            rows = rows if self.keep_empty_features else rows[:, ~is_empty]
        return rows if indicators is None else np.hstack([rows, indicators])

    def get_feature_names_out(self, input_features: ArrayLike = None) -> Array:
        """The names of the columns that `transform` returns.

        Parameters
        ----------
        input_features : array-like of str, or None
            The names of X's columns. By default, those that `fit` saw, or else x0, x1 and so on.

        Returns
        -------
        names : ndarray of str

        Examples
        --------
        >>> import numpy as np
        >>> from knn_native import KNNImputer
        >>> KNNImputer(add_indicator=True).fit([[1, 10], [2, np.nan]]).get_feature_names_out().tolist()
        ['x0', 'x1', 'missingindicator_x1']
        """
        names: Array = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        output_names = names if self.keep_empty_features else names[self._indexed_donors.donors.counts > 0]
        return (
            output_names
            if self.indicator_ is None
            else np.append(output_names, self.indicator_.get_feature_names_out(names))
        )

    def __getstate__(self) -> dict[str, Any]:
        """An index is laid out for one CPU, so a pickle holds the rows."""
        state = vars(self).copy()
        if indexed_donors := state.pop("_indexed_donors", None):
            state["_donors"] = indexed_donors.donors.training_set.get_rows()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_donors" in state:
            self._indexed_donors = self._build_index(self.__dict__.pop("_donors"))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = is_missing(self.missing_values)
        return tags


KNNImputer.__module__ = "knn_native"  # where pickles find it
