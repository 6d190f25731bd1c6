"""The brute-force reference implementation in plain Python. The estimators match its results bit for bit.

`metric` is a callable, or any name that the estimators take, with `p` and `metric_params` as they take them.
With "precomputed", a query is its distances to the rows of X. A row with an undefined distance is not a neighbour.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

__all__ = [
    "classify",
    "impute",
    "kneighbors",
    "krige",
    "outlier_scores",
    "predict",
    "predict_proba",
    "radius_neighbors",
]

Rows: TypeAlias = Iterable[Iterable[float]]
Point: TypeAlias = list[float]

_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan", "infinity": "chebyshev", "p": "minkowski"}
_SQUARED = ("euclidean", "sqeuclidean", "cosine", "correlation", "haversine", "seuclidean", "mahalanobis")
_BOOLEAN = ("jaccard", "dice", "matching", "rogerstanimoto", "sokalmichener", "russellrao", "sokalsneath", "yule")
_OTHER_METRICS = (
    "manhattan",
    "chebyshev",
    "hamming",
    "canberra",
    "braycurtis",
    "nan_euclidean",
    "inner_product",
    "precomputed",
)


def _sum_in_order(terms: Iterable[float]) -> float:
    """Sum from first to last. The built-in `sum` uses compensated summation from Python 3.12 on."""
    total = 0.0
    for term in terms:
        total += term
    return total


def _divide_or_zero(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def _compute_boolean_distance(name: str, row: Point, query: Point) -> float:
    pairs = [(a != 0, b != 0) for a, b in zip(row, query, strict=True)]
    both_true_count, only_row, only_query, both_false_count = (
        pairs.count((a, b)) for a in (True, False) for b in (True, False)
    )
    mismatch_count = only_row + only_query
    return {
        "jaccard": _divide_or_zero(mismatch_count, mismatch_count + both_true_count),
        "dice": _divide_or_zero(mismatch_count, mismatch_count + 2 * both_true_count),
        "matching": mismatch_count / len(pairs),
        "rogerstanimoto": 2 * mismatch_count / (len(pairs) + mismatch_count),
        "sokalmichener": 2 * mismatch_count / (len(pairs) + mismatch_count),
        "russellrao": (len(pairs) - both_true_count) / len(pairs),
        "sokalsneath": _divide_or_zero(mismatch_count, mismatch_count + both_true_count / 2),
        "yule": _divide_or_zero(2 * only_row * only_query, both_true_count * both_false_count + only_row * only_query),
    }[name]


def _normalize_row(point: Point, is_centered: bool, is_query: bool) -> Point:
    """Scale to unit length. A zero row maps to one of two extra axes, at distance 1 from every other row."""
    if min(point) == max(point) and (is_centered or point[0] == 0):
        return [0.0] * len(point) + [float(not is_query), float(is_query)]
    max_magnitude = max(map(abs, point))
    if not 1e-100 <= max_magnitude <= 1e100:
        point = [value * (2.0**600 if max_magnitude < 1 else 2.0**-600) for value in point]
    if is_centered:
        mean = _sum_in_order(point) / len(point)
        point = [value - mean for value in point]
    length = math.sqrt(_sum_in_order(value * value for value in point))
    return [value / length for value in point] + [0.0, 0.0]


def _compute_cosine_rdist(row: Point, query: Point) -> float:
    """Return twice the cosine distance of unit rows. For disjoint rows the sums are equal, giving exactly 2."""
    squared_differences = _sum_in_order((a - b) * (a - b) for a, b in zip(row, query, strict=True))
    squared_sums = _sum_in_order((a + b) * (a + b) for a, b in zip(row, query, strict=True))
    return 4 * squared_differences / (squared_differences + squared_sums)


def _invert_covariance(covariance: Sequence[Sequence[float]]) -> list[Point]:
    """Invert by Gauss-Jordan elimination. A positive definite matrix needs no row exchanges."""
    rows = [[float(value) for value in row] for row in covariance]
    for j in range(len(rows)):
        pivot = rows[j][j]
        multiples = [row[j] for row in rows]
        if pivot <= 1e-13 * abs(float(covariance[j][j])):
            raise ValueError("V is singular, or not positive semi-definite")
        multiples[j] = 0.0
        for i, row in enumerate(rows):
            row[j] = float(i == j)
        rows[j] = pivot_row = [value / pivot for value in rows[j]]
        rows = [
            [a - multiplier * b for a, b in zip(row, pivot_row, strict=True)]
            for row, multiplier in zip(rows, multiples, strict=True)
        ]
    return rows


def _compute_cholesky_columns(matrix: Sequence[Sequence[float]]) -> list[Point]:
    size = len(matrix)
    columns = []
    remainder = [[(float(matrix[i][j]) + float(matrix[j][i])) / 2 for j in range(size)] for i in range(size)]
    for j in range(size):
        has_pivot = remainder[j][j] > 1e-13 * matrix[j][j]
        column = [remainder[i][j] / math.sqrt(remainder[j][j]) if has_pivot and i >= j else 0.0 for i in range(size)]
        remainder = [[remainder[a][b] - column[a] * column[b] for b in range(size)] for a in range(size)]
        columns.append(column)
    return columns


class _Metric:
    """A row transform, a reduced distance (rdist) that orders the rows, and its conversion to the distance."""

    def __init__(self, metric: Any = "minkowski", p: float = 2, metric_params: dict[str, Any] | None = None) -> None:
        parameters = metric_params or {}
        self.name = _ALIASES.get(metric, metric)
        self.p = float(parameters.get("p", p))
        self.factors: Point = []
        if callable(metric):
            self.name = "callable"
            self.function = metric
            self.options = parameters
        elif self.name == "minkowski":
            self.name = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}.get(self.p, "minkowski")
            self.factors = [float(weight) ** (1 / self.p) if weight else 0.0 for weight in parameters.get("w", ())]
        elif self.name == "seuclidean":
            self.factors = [1 / math.sqrt(variance) for variance in parameters["V"]]
        elif self.name == "mahalanobis":
            self.columns = _compute_cholesky_columns(
                _invert_covariance(parameters["V"]) if parameters.get("VI") is None else parameters["VI"]
            )
        elif self.name not in (*_SQUARED, *_BOOLEAN, *_OTHER_METRICS):
            raise ValueError(f"unknown metric {metric!r}")

    def transform_row(self, row: Iterable[float], is_query: bool) -> Point:
        point = [float(value) for value in row]
        if self.factors:
            return [value * factor for value, factor in zip(point, self.factors, strict=True)]
        if self.name == "mahalanobis":
            return [_sum_in_order(a * b for a, b in zip(point, column, strict=True)) for column in self.columns]
        if self.name == "haversine":
            latitude, longitude = point
            return [
                math.cos(latitude) * math.cos(longitude),
                math.cos(latitude) * math.sin(longitude),
                math.sin(latitude),
            ]
        if self.name in ("cosine", "correlation"):
            return _normalize_row(point, is_centered=self.name == "correlation", is_query=is_query)
        return point

    def compute_rdist(self, row: Point, query: Point) -> float:
        if self.name in ("cosine", "correlation"):
            return _compute_cosine_rdist(row, query)
        if self.name in _SQUARED:
            total = 0.0
            for a, b in zip(row, query, strict=True):
                total += (a - b) * (a - b)
            return total
        if self.name == "inner_product":
            total = 0.0  # subtracting from it never gives -0.0
            for a, b in zip(row, query, strict=True):
                total -= a * b
            return total
        if self.name == "callable":
            return float(self.function(query, row, **self.options))
        if self.name in _BOOLEAN:
            return _compute_boolean_distance(self.name, row, query)
        differences = [abs(a - b) for a, b in zip(row, query, strict=True)]
        if self.name == "nan_euclidean":
            squares = [difference * difference for difference in differences if not math.isnan(difference)]
            return _sum_in_order(squares) * (len(differences) / len(squares)) if squares else math.inf
        if self.name in ("canberra", "braycurtis"):
            magnitudes = [abs(a) + abs(b) for a, b in zip(row, query, strict=True)]
            if self.name == "canberra":
                return _sum_in_order(map(_divide_or_zero, differences, magnitudes))
            return _divide_or_zero(_sum_in_order(differences), _sum_in_order(magnitudes))
        if self.name == "manhattan":
            return _sum_in_order(differences)
        if self.name == "hamming":
            return _sum_in_order(difference != 0 for difference in differences)
        max_magnitude = max(differences)
        if self.name == "chebyshev" or max_magnitude == 0:
            return max_magnitude
        power_sum = _sum_in_order(math.pow(difference / max_magnitude, self.p) for difference in differences)
        return max_magnitude * math.pow(power_sum, 1 / self.p)

    def to_distance(self, rdist: float, n_features: int) -> float:
        if self.name in ("euclidean", "seuclidean", "mahalanobis", "nan_euclidean"):
            return math.sqrt(rdist)
        if self.name == "haversine":
            return 2 * math.asin(min(1.0, math.sqrt(rdist) / 2))
        if self.name in ("cosine", "correlation"):
            return rdist / 2
        return rdist / n_features if self.name == "hamming" else rdist


def _rank_neighbors(X: Rows, queries: Rows, metric: _Metric) -> Iterator[tuple[Point, Point, list[int]]]:
    """Yield, for each query, the rdists, distances and indices of all its neighbours, nearest first."""
    rows = [metric.transform_row(row, is_query=False) for row in X]
    for query in queries:
        point = metric.transform_row(query, is_query=True)
        if metric.name == "precomputed":
            rdists = [distance + 0.0 for distance in point]  # -0.0 is reported as 0.0
        else:
            rdists = [metric.compute_rdist(row, point) for row in rows]
        order = sorted(range(len(rows)), key=rdists.__getitem__)  # stable, so ties stay in index order
        order = [row for row in order if rdists[row] < math.inf]
        yield [rdists[row] for row in order], [metric.to_distance(rdists[row], len(point)) for row in order], order


def _search(
    X: Rows, queries: Rows, k: int | None, ties: str, metric: _Metric, radius: float | None = None
) -> Iterator[tuple[Point, list[int]]]:
    """Yield the distances and indices of the k nearest rows, or with k=None of the rows within `radius`."""
    X = list(X)
    if k is not None and not 1 <= k <= len(X):
        raise ValueError(f"k must be from 1 to {len(X)}, not {k}")
    is_squared = metric.name in (*_SQUARED, "nan_euclidean")
    for rdists, distances, order in _rank_neighbors(X, queries, metric):
        count = sum(distance <= (radius or 0) for distance in distances) if k is None else k
        if {"all": True, "first": False}[ties] and count < len(order):
            kth_rdist = rdists[count - 1]
            tolerance = 1e-12 if is_squared else 1e-12 / 2  # a relative 1e-12 of the squared distance
            limit = max(kth_rdist, kth_rdist * (1 + tolerance))
            if metric.name == "inner_product" and kth_rdist < 0:
                limit = kth_rdist * (2 - (1 + tolerance))
            count = sum(rdist <= limit for rdist in rdists)
        yield distances[:count], order[:count]


def _compute_power(base: float, exponent: float) -> float:
    """Multiply one repeated square or square root of `base` for each set bit of `exponent`. `pow` is not portable."""
    result = 1.0
    integer_part = int(exponent)
    square = base
    for bit in range(integer_part.bit_length()):
        if integer_part >> bit & 1:
            result *= square
        square *= square
    fraction = exponent - integer_part
    root = base
    while fraction:
        root = math.sqrt(root)
        is_set, fraction = divmod(2 * fraction, 1)
        if is_set:
            result *= root
    return result


def _compute_weights(
    weights: str | Callable[[list[Point]], Any] | None, distances: Point, distance_power: float = 1
) -> Point:
    if callable(weights):
        custom_weights = [float(weight) for weight in weights([distances])[0]]
        return (
            [float(weight == math.inf) for weight in custom_weights] if math.inf in custom_weights else custom_weights
        )
    if weights in ("tricube", "inverse_square"):
        count = len(distances)
        max_distance = max(distances[-1], 5e-324)
        scaled_distances = [max(distance, 0.0) / max_distance * (count / (count + 1)) for distance in distances]
        if weights == "inverse_square":
            return [1 / ((u + 0.05) * (u + 0.05)) for u in scaled_distances]
        return [remainder * remainder * remainder for remainder in (1 - u * u * u for u in scaled_distances)]
    if not {"distance": True, "uniform": False, None: False}[weights]:
        return [1.0] * len(distances)
    if distances[0] <= 0:
        return [float(distance <= 0) for distance in distances]
    if distance_power != 1:
        return [_compute_power(distances[0] / distance, float(distance_power)) for distance in distances]
    return [(2.0**-600 if distances[0] < 1e-100 else 1.0) / distance for distance in distances]


def _normalize_weights(weights: Point) -> Point:
    """Scale by a power of two, so that the maximum magnitude is in [0.5, 1)."""
    _, exponent = math.frexp(max(map(abs, weights)))
    return [math.ldexp(weight, -exponent) for weight in weights]


def _apply_multipliers(weights: Point, nearest: list[int], multipliers: Sequence[float] | None) -> Point:
    """`multipliers` has one entry for each training row."""
    if multipliers is None or not nearest:
        return weights
    pairs = zip(_normalize_weights(weights), nearest, strict=True)
    return _normalize_weights([weight * float(multipliers[row]) for weight, row in pairs])


def _apply_class_weight(
    y: Sequence[Any], row_weight: Sequence[float] | None, class_weight: Any
) -> Sequence[float] | None:
    """Return each row's weight times its class's weight, or None if there are neither."""
    if class_weight is None:
        return row_weight
    row_weights = [1.0] * len(y) if row_weight is None else [float(weight) for weight in row_weight]
    if class_weight == "balanced":
        weights_by_label: dict[Any, list[float]] = {}
        for label, weight in zip(y, row_weights, strict=True):
            weights_by_label.setdefault(label, []).append(weight)
        totals = {label: math.fsum(weights) for label, weights in weights_by_label.items()}
        grand_total = math.fsum(totals.values())
        class_weight = {label: grand_total / (len(totals) * total) for label, total in totals.items()}
    return [weight * float(class_weight.get(label, 1)) for label, weight in zip(y, row_weights, strict=True)]


def kneighbors(X: Rows, queries: Rows, k: int, **metric: Any) -> tuple[list[Point], list[list[int]]]:
    """Return each query's k nearest rows, ordered by (reduced distance, row index).

    Parameters
    ----------
    X, queries : lists of rows
    k : int
    **metric
        `metric`, `p` and `metric_params`, as the estimators take them.

    Returns
    -------
    distances, indices : lists with a list for each query

    Examples
    --------
    >>> from knn_native import reference
    >>> reference.kneighbors([[0], [1], [4]], [[3]], 2)
    ([[1.0, 2.0]], [[2, 1]])
    """
    result = list(_search(X, queries, k, "first", _Metric(**metric)))
    return [distances for distances, _ in result], [nearest for _, nearest in result]


def radius_neighbors(X: Rows, queries: Rows, radius: float, **metric: Any) -> tuple[list[Point], list[list[int]]]:
    """Return the rows whose distance from each query is at most `radius`, in the order of `kneighbors`.

    Parameters
    ----------
    X, queries : lists of rows
    radius : float
    **metric
        `metric`, `p` and `metric_params`, as the estimators take them.

    Returns
    -------
    distances, indices : lists with a list for each query

    Examples
    --------
    >>> from knn_native import reference
    >>> reference.radius_neighbors([[0], [1], [4]], [[3]], 1.5)
    ([[1.0]], [[2]])
    """
    result = list(_search(X, queries, None, "first", _Metric(**metric), radius))
    return [distances for distances, _ in result], [nearest for _, nearest in result]


def _compute_mean(neighbor_weights: Point, values: Point, column: Point) -> float:
    weighted_sum = _sum_in_order(weight * value for weight, value in zip(neighbor_weights, values, strict=True))
    mean = weighted_sum / _sum_in_order(neighbor_weights)
    present_values = [value for value in column if not math.isnan(value)]
    return mean if min(neighbor_weights) < 0 else min(max(mean, min(present_values)), max(present_values))


def _compute_median(neighbor_weights: Point, values: Point) -> float:
    ranked = sorted(zip(values, neighbor_weights, strict=True), key=lambda pair: pair[0])
    cumulative_weights = [_sum_in_order(weight for _, weight in ranked[: index + 1]) for index in range(len(ranked))]
    total = cumulative_weights[-1]
    lower = next(index for index, weight in enumerate(cumulative_weights) if 2 * weight >= total)
    upper = next(index for index, weight in enumerate(cumulative_weights) if 2 * weight > total)
    return (ranked[lower][0] + ranked[upper][0]) / 2


def _eliminate_upper(matrix: list[Point]) -> None:
    """Reduce a positive definite matrix, with right-hand sides appended, to upper triangular form."""
    for j, pivot_row in enumerate(matrix):
        for i in range(j + 1, len(matrix)):
            multiplier = pivot_row[i] / pivot_row[j]
            matrix[i] = [value - multiplier * pivot for value, pivot in zip(matrix[i], pivot_row, strict=True)]


def _substitute_back(matrix: list[Point]) -> Point:
    """Solve a reduced system for its first right-hand side."""
    size = len(matrix)
    solution = [0.0] * size
    for j in reversed(range(size)):
        solved_sum = _sum_in_order(matrix[j][i] * solution[i] for i in range(j + 1, size))
        solution[j] = (matrix[j][size] - solved_sum) / matrix[j][j]
    return solution


def _compute_adjustments(weights: Point, offsets: list[Point], values: Point, alpha: float, prior: Point) -> Point:
    """Return the adjustments that move each value to offset 0, by weighted ridge regression on `offsets`."""
    n_features = len(offsets[0])
    total = _sum_in_order(weights)
    fractions = [weight / total for weight in weights]
    columns = [*zip(*offsets, strict=True), values]
    center = [
        _sum_in_order(fraction * value for fraction, value in zip(fractions, column, strict=True)) for column in columns
    ]
    centered = [[value - mean for value in column] for column, mean in zip(columns, center, strict=True)]
    gram = [
        [
            _sum_in_order(fraction * a * b for fraction, a, b in zip(fractions, first, second, strict=True))
            for second in centered
        ]
        for first in centered[:n_features]
    ]
    squares = [gram[j][j] + center[j] * center[j] for j in range(n_features)]
    concentration = _sum_in_order(fraction * fraction for fraction in fractions)
    varying_count = max(1, sum(square > 0 for square in squares))
    ridge = (alpha / varying_count + concentration * concentration) * _sum_in_order(squares)
    if not 1e-300 < ridge < 1e300:
        return [0.0] * len(values)
    for j in range(n_features):
        gram[j][j] += ridge
        gram[j][n_features] += ridge * prior[j]
    _eliminate_upper(gram)
    slopes = _substitute_back(gram)
    adjustments = [
        0 - _sum_in_order(slope * difference for slope, difference in zip(slopes, offset, strict=True))
        for offset in offsets
    ]
    return adjustments if all(abs(adjustment) <= 1e150 for adjustment in adjustments) else [0.0] * len(values)


def _compute_slope_factors(feature_weights: Point | None, n_features: int) -> Point:
    """Return factors that replace each relative feature weight by its floored square root."""
    if feature_weights is None or len(feature_weights) != n_features:
        return [1.0] * n_features
    relative_weights = [weight / max(feature_weights) for weight in feature_weights]
    return [
        math.sqrt(max(relative_weight, 0.05)) / relative_weight if relative_weight > 1e-100 else 0.0
        for relative_weight in relative_weights
    ]


def predict(
    X: Rows,
    y: Sequence[Any],
    queries: Rows,
    k: int | None = None,
    *,
    radius: float | None = None,
    weights: Any = "uniform",
    ties: str = "first",
    aggregate: str = "mean",
    alpha: float = 0.03,
    prior_slopes: Point | None = None,
    feature_weights: Point | None = None,
    distance_power: float = 1,
    row_weight: Sequence[float] | None = None,
    **metric: Any,
) -> list[Any]:
    """Return the weighted mean of each query's neighbours' targets, clipped to the training targets' range.

    Parameters
    ----------
    X, queries : lists of rows
    y : list with a target, or a list of targets, for each row of X
    k, radius
        Give one. The neighbours are the k nearest rows, or else those within the radius.
    weights, ties, aggregate, alpha, prior_slopes, feature_weights, distance_power, row_weight
        As for `KNeighborsRegressor` and its `fit`.
    **metric
        `metric`, `p` and `metric_params`, as the estimators take them.

    Returns
    -------
    predictions : list
        A query with no neighbours gets NaN.

    Examples
    --------
    >>> from knn_native import reference
    >>> reference.predict([[0], [1], [4]], [10, 20, 30], [[3]], 2)
    [25.0]
    """
    is_multi_output = hasattr(y[0], "__len__")
    space = _Metric(**metric)
    columns = [[float(value) for value in column] for column in (zip(*y, strict=True) if is_multi_output else [y])]
    X, queries = ([list(map(float, row)) for row in rows] for rows in (X, queries))
    if feature_weights is not None:
        X, queries = (
            [[value * weight for value, weight in zip(row, feature_weights, strict=True)] for row in rows]
            for rows in (X, queries)
        )

    def estimate_target(query: Point, nearest: list[int], neighbor_weights: Point, column: Point) -> float:
        values = [column[row] for row in nearest]
        if aggregate == "median":
            return _compute_median(neighbor_weights, values)
        if {"linear": True, "mean": False}[aggregate]:
            point = space.transform_row(query, is_query=True)
            factors = _compute_slope_factors(feature_weights, len(point))
            rows = [space.transform_row(X[row], is_query=False) for row in nearest]
            offsets = [[(a - b) * factor for a, b, factor in zip(row, point, factors, strict=True)] for row in rows]
            prior = [0.0] * len(point)
            for j, slope in enumerate(() if prior_slopes is None else prior_slopes):
                unit = factors[j] * (1.0 if feature_weights is None else feature_weights[j])
                prior[j] = _divide_or_zero(slope, unit)
            adjustments = _compute_adjustments(neighbor_weights, offsets, values, alpha, prior)
            values = [value + adjustment for value, adjustment in zip(values, adjustments, strict=True)]
        return _compute_mean(neighbor_weights, values, column)

    predictions = []
    for query, (distances, nearest) in zip(queries, _search(X, queries, k, ties, space, radius), strict=True):
        neighbor_weights = _compute_weights(weights, distances, distance_power) if nearest else []
        neighbor_weights = _apply_multipliers(neighbor_weights, nearest, row_weight)
        estimates = [
            estimate_target(list(query), nearest, neighbor_weights, column) if nearest else math.nan
            for column in columns
        ]
        predictions.append(estimates if is_multi_output else estimates[0])
    return predictions


def _solve_ordinary_kriging(sites: list[Point], precisions: Point, query: Point) -> Point:
    """Return the weights that sum to 1 and have the least error variance."""
    size = len(sites)
    metric = _Metric("euclidean")
    matrix = []
    for j, site in enumerate(sites):
        decays = [1 / (1 + 0.25 * math.sqrt(metric.compute_rdist(site, other))) for other in (*sites, query)]
        matrix.append([(decay * decay) * (decay * decay) for decay in decays] + [1.0])
        matrix[j][j] = 1 + 1e-7 + 1 / precisions[j]
    _eliminate_upper(matrix)
    deficit = 1 - _sum_in_order(row[size + 1] / row[j] * row[size] for j, row in enumerate(matrix))
    multiplier = deficit / _sum_in_order(row[size + 1] / row[j] * row[size + 1] for j, row in enumerate(matrix))
    for row in matrix:
        row[size] += multiplier * row[size + 1]
    return _substitute_back(matrix)


def _compute_kriging_weights(rows: list[Point], nuggets: Point, query: Point) -> Point:
    """Merge equal rows into at most 96 sites, and drop the sites with negative weights until there are none."""
    sites: list[Point] = []
    precisions: Point = []
    site_indices = []
    for row, nugget in zip(rows, nuggets, strict=True):
        if row not in sites and len(sites) < 96:
            sites.append(row)
            precisions.append(0.0)
        site_indices.append(sites.index(row) if row in sites else len(sites) - 1)
        precisions[site_indices[-1]] += 1 / nugget
    active = list(range(len(sites)))
    while True:
        solution = _solve_ordinary_kriging([sites[j] for j in active], [precisions[j] for j in active], query)
        if min(solution) >= 0:
            break
        active = [j for j, weight in zip(active, solution, strict=True) if weight >= 0]
    site_weights = dict(zip(active, solution, strict=True))
    return [site_weights.get(j, 0.0) / nugget / precisions[j] for j, nugget in zip(site_indices, nuggets, strict=True)]


def krige(
    X: Rows, y: Point, queries: Rows, k: int, *, trends: Point, query_trends: Point, nuggets: Point, ties: str = "all"
) -> Point:
    """Return the regression kriging prediction for each query, as a tuned `TabularRegressor` computes it.

    It is the weighted mean of the neighbours' targets, each plus the query's trend minus its own. The weights minimise
    the error's variance if two residuals at the Euclidean distance d have the covariance 1 / (1 + d / 4) ** 4.

    Parameters
    ----------
    X, queries : lists of rows
    y : list with a target for each row of X
    k : int
    trends, query_trends : lists with a number for each row of X, and for each query
    nuggets : list with the variance of each row's own noise
    ties
        As for `KNeighborsRegressor`.

    Returns
    -------
    predictions : list
        They are not clipped to the targets' range.

    Examples
    --------
    >>> from knn_native import reference
    >>> reference.krige([[0], [2]], [10, 30], [[1]], 2, trends=[0, 4], query_trends=[3], nuggets=[1, 1])
    [21.0]
    """
    rows, points = ([list(map(float, row)) for row in table] for table in (X, queries))
    results = _search(rows, points, k, ties, _Metric("euclidean"))
    predictions = []
    for query, trend, (_, nearest) in zip(points, query_trends, results, strict=True):
        weights = _compute_kriging_weights([rows[row] for row in nearest], [nuggets[row] for row in nearest], query)
        adjusted = [y[row] + (trend - trends[row]) for row in nearest]
        predictions.append(_sum_in_order(weight * value for weight, value in zip(weights, adjusted, strict=True)))
    return predictions


def predict_proba(
    X: Rows,
    y: Sequence[Any],
    queries: Rows,
    k: int | None = None,
    *,
    radius: float | None = None,
    weights: Any = "uniform",
    ties: str = "first",
    distance_power: float = 1,
    class_weight: Any = None,
    row_weight: Sequence[float] | None = None,
    **metric: Any,
) -> list[Point]:
    """Return each class's fraction of each query's vote.

    Parameters
    ----------
    X, queries : lists of rows
    y : list with a label for each row of X
    k, radius
        Give one. The neighbours are the k nearest rows, or else those within the radius.
    weights, ties, distance_power, class_weight, row_weight
        As for `KNeighborsClassifier` and its `fit`.
    **metric
        `metric`, `p` and `metric_params`, as the estimators take them.

    Returns
    -------
    probabilities : list with a list for each query
        The classes are in sorted order.

    Examples
    --------
    >>> from knn_native import reference
    >>> reference.predict_proba([[0], [1], [4]], ["a", "a", "b"], [[3]], 2)
    [[0.5, 0.5]]
    """
    multipliers = _apply_class_weight(y, row_weight, class_weight)
    predictions = []
    for distances, nearest in _search(X, queries, k, ties, _Metric(**metric), radius):
        if not nearest:
            raise ValueError("a query has no neighbours")
        neighbor_weights = _compute_weights(weights, distances, distance_power)
        neighbor_weights = _apply_multipliers(neighbor_weights, nearest, multipliers)
        votes = dict.fromkeys(sorted(set(y)), 0.0)
        for weight, row in zip(neighbor_weights, nearest, strict=True):
            votes[y[row]] += weight
        predictions.append([vote / _sum_in_order(neighbor_weights) for vote in votes.values()])
    return predictions


def classify(X: Rows, y: Sequence[Any], queries: Rows, k: int | None = None, **options: Any) -> list[Any]:
    """Return the class with the largest fraction of each query's vote. A tie goes to the first class.

    Parameters
    ----------
    X, queries : lists of rows
    y : list with a label for each row of X
    k, **options
        As for `predict_proba`.

    Returns
    -------
    labels : list

    Examples
    --------
    >>> from knn_native import reference
    >>> reference.classify([[0], [1], [4]], ["a", "a", "b"], [[3]], 1)
    ['b']
    """
    classes = sorted(set(y))
    return [classes[fractions.index(max(fractions))] for fractions in predict_proba(X, y, queries, k, **options)]


def outlier_scores(X: Rows, queries: Rows | None, k: int, **metric: Any) -> Point:
    """Return the negated local outlier factor of each query.

    Parameters
    ----------
    X, queries : lists of rows
        With queries=None, each row of X is scored among the others.
    k : int
    **metric
        `metric`, `p` and `metric_params`, as the estimators take them.

    Returns
    -------
    scores : list of floats

    Examples
    --------
    >>> from knn_native import reference
    >>> [round(score) for score in reference.outlier_scores([[0], [1], [2], [50]], None, 2)]
    [-1, -1, -1, -28]
    """
    X = list(X)
    training_neighbors = []
    for row, (_, distances, order) in enumerate(_rank_neighbors(X, X, _Metric(**metric))):
        training_neighbors.append(
            [(distance, other) for distance, other in zip(distances, order, strict=True) if other != row][:k]
        )

    def compute_density(neighbors: list[tuple[float, int]]) -> float:
        reachability = _sum_in_order(max(distance, training_neighbors[row][-1][0]) for distance, row in neighbors)
        return 1 / (reachability / k + 1e-10)

    def compute_score(neighbors: list[tuple[float, int]]) -> float:
        ratios = (compute_density(training_neighbors[row]) / compute_density(neighbors) for _, row in neighbors)
        return -(_sum_in_order(ratios) / k)

    if queries is None:
        return [compute_score(neighbors) for neighbors in training_neighbors]
    results = _search(X, queries, k, "first", _Metric(**metric))
    return [compute_score(list(zip(distances, indices, strict=True))) for distances, indices in results]


def impute(X: Rows, queries: Rows, k: int, *, weights: Any = "uniform") -> list[Point]:
    """Return the queries with each NaN replaced by its column's mean over the k nearest rows that have a value there.

    The metric is "nan_euclidean". If no such row has a defined distance, the mean of the entire column is used.

    Parameters
    ----------
    X, queries : lists of rows
    k : int
    weights
        As for `KNNImputer`.

    Returns
    -------
    filled : list of rows

    Examples
    --------
    >>> from knn_native import reference
    >>> reference.impute([[1, 10], [9, 90]], [[8, float("nan")]], 1)
    [[8.0, 90.0]]
    """
    rows = [list(map(float, row)) for row in X]
    imputed_rows = [list(map(float, query)) for query in queries]
    columns = [list(column) for column in zip(*rows, strict=True)]
    rankings = _rank_neighbors(rows, imputed_rows, _Metric("nan_euclidean"))
    for query, (_, distances, order) in zip(imputed_rows, rankings, strict=True):
        for index, column in enumerate(columns):
            present_values = [value for value in column if not math.isnan(value)]
            if math.isnan(query[index]) and present_values:
                donors = [rank for rank, row in enumerate(order) if not math.isnan(column[row])][:k]
                query[index] = _sum_in_order(present_values) / len(present_values)
                if donors:
                    neighbor_weights = _compute_weights(weights, [distances[rank] for rank in donors])
                    query[index] = _compute_mean(neighbor_weights, [column[order[rank]] for rank in donors], column)
    return imputed_rows
