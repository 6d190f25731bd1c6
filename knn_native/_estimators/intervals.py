"""The plain regressor's methods that describe the uncertainty of a prediction."""

from knn_native._estimators.neighbors_base import NeighborsBase
from knn_native._native import in_default_float_mode
from knn_native._tuning.conformal import Levels
from knn_native._types import ArrayLike, Floats


@in_default_float_mode
def predict_interval(
    self: NeighborsBase, X: ArrayLike, coverage: float = 0.9, *, where: ArrayLike = None
) -> tuple[Floats, Floats]:
    """For each row of X, a range that holds its target about `coverage` of the time.

    The intervals are conformal. They are sized from the model's leave-one-out errors, and widen where the
    neighbours disagree. Coverage is an average over rows like the training rows. The first call calibrates them, and
    from then on `partial_fit` and `remove` do so whenever 1/64 of the rows have changed.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_queries, n_features)
    coverage : float, default=0.9
        The fraction of the targets that should fall inside, between 0 and 1.
    where : Expression, dict, boolean mask or None
        The training rows that may be neighbours, as for `predict`. The interval widens if those are fewer or more
        distant than the unfiltered neighbours.

    Returns
    -------
    lower, upper : ndarrays of shape (n_queries,) or (n_queries, n_outputs)
        They stay within the range of the training targets, unless the model was fitted with `times`.

    Examples
    --------
    >>> import numpy as np
    >>> from knn_native import KNeighborsRegressor
    >>> X = np.arange(200.0)[:, None]
    >>> model = KNeighborsRegressor(10).fit(X, X[:, 0] + X[:, 0] % 7)
    >>> lower, upper = model.predict_interval([[100]])
    >>> lower.round(), upper.round()
    (array([100.]), array([107.]))
    """
    bounds = self._get_plan(X).predict_bounds(X, Levels.from_coverage(coverage), where)
    return bounds[:, 0].copy(), bounds[:, 1].copy()


@in_default_float_mode
def predict_quantiles(self: NeighborsBase, X: ArrayLike, quantiles: ArrayLike, *, where: ArrayLike = None) -> Floats:
    """For each row of X, the value that its target is below with each probability in `quantiles`.

    The quantiles are calibrated as the intervals of `predict_interval` are, and never cross.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_queries, n_features)
    quantiles : sequence of float
        Each is between 0 and 1. They may be in any order.
    where : Expression, dict, boolean mask or None
        The training rows that may be neighbours, as for `predict`.

    Returns
    -------
    values : ndarray of shape (n_queries, n_quantiles) or (n_queries, n_quantiles, n_outputs)
        They stay within the range of the training targets, unless the model was fitted with `times`.

    Examples
    --------
    >>> import numpy as np
    >>> from knn_native import KNeighborsRegressor
    >>> X = np.arange(200.0)[:, None]
    >>> model = KNeighborsRegressor(10).fit(X, X[:, 0] + X[:, 0] % 7)
    >>> model.predict_quantiles([[100]], [0.05, 0.5, 0.95]).round()
    array([[100., 103., 107.]])
    """
    return self._get_plan(X).predict_bounds(X, Levels.from_quantiles(quantiles), where)
