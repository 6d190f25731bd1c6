"""Validates the fields of a saved model. A checksum shows only that a file is intact, not that its values are valid.

Each check is an invariant of every fitted model, so it holds for pickles too. See docs/format.md for the keys.
"""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from knn_native._metrics.registry import ALIASES, METRICS, NAMED_POWERS, read_metric
from knn_native._metrics.space import Space
from knn_native._model.refit import FEATURE_OUTLIER_BURST
from knn_native._sparse import Rows, SparseRows
from knn_native._types import Scale
from knn_native._validation.labels import find_label_codes, read_labels
from knn_native._validation.limits import MAX_FLOAT, MAX_MAGNITUDE, MAX_ROWS, MAX_SPARSE_FEATURES
from knn_native._validation.parameters import check_choice
from knn_native._validation.rows import as_training_table

_METRICS_WITH_FACTORS = ("minkowski", "seuclidean", *NAMED_POWERS.values())
_TUNABLE_ESTIMATORS = ("KNeighborsRegressor", "KNeighborsClassifier")
_LEARNED_PARAMETER_KEYS = {"rows", "scale", "feature_weights", "n_neighbors"}
_WRITE_KEYS = ("removed_rows", "recent_refits", "erasures", "drift")
_DRIFT_DTYPES = {
    "low": "float64",
    "high": "float64",
    "mean": "float64",
    "deviation": "float64",
    "accepts_missing": "bool",
    "novel_rows": "int64",
    "excess_squares": "float64",
}


def _require(is_valid: object, name: str, requirement: str, value: object) -> None:
    if is_valid:
        return
    actual_description = (
        f"a {value.dtype} array of shape {value.shape}" if isinstance(value, np.ndarray) else reprlib.repr(value)
    )
    raise ValueError(f"{name} must be {requirement}, not {actual_description}")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _is_array(value: object, kinds: str, *dimension_counts: int) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in kinds and value.ndim in dimension_counts


def _check_count(value: Any, name: str, maximum: int = MAX_ROWS, minimum: int = 1) -> None:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    _require(is_integer and minimum <= value <= maximum, name, f"an integer in [{minimum}, {maximum}]", value)


def _check_keys(value: Any, name: str, required: set[str], optional: tuple[str, ...] = ()) -> None:
    is_valid = isinstance(value, dict) and value.keys() - optional == required
    _require(is_valid, name, f"a dict with the keys {sorted(required)}", value)


def check_floats(value: Any, name: str, shape: tuple[int, ...], low: float, high: float) -> None:
    """The bounds are inclusive, and NaN is outside them."""
    is_valid = isinstance(value, np.ndarray) and value.dtype == np.float64 and value.shape == shape
    _require(is_valid, name, f"a float64 array of shape {shape}", value)
    is_outside = ~((low <= value) & (value <= high))
    if is_outside.any():
        raise ValueError(f"{name} must have values in [{low:g}, {high:g}], not {value[is_outside][0]}")


def check_header(contents: Any, estimator_names: tuple[str, ...]) -> None:
    """The fields that select the estimator's class and construct it."""
    _require(isinstance(contents, dict), "the header", "a dict", contents)
    check_choice(contents["estimator"], "estimator", estimator_names)
    _require(isinstance(contents["parameters"], dict), "parameters", "a dict", contents["parameters"])


def check_target_keys(contents: Mapping[str, Any], estimator_type: str | None) -> None:
    expected = {"regressor": ["targets"], "classifier": ["targets", "classes"], None: []}[estimator_type]
    actual = [key for key in ("targets", "classes") if key in contents]
    _require(actual == expected, f"the target keys of a {contents['estimator']}", str(expected), actual)


def check_metric_parameters(metric: object, p: object, metric_params: object, feature_weights: object) -> None:
    """The constructor arguments that only `fit` reads. After `set_params` they need not match the fitted rows."""
    if not (callable(metric) or hasattr(metric, "rdist_to_dist")):
        check_choice(metric, "metric", (*METRICS, *ALIASES))
    _require(p is None or _is_number(p), "p", "a number", p)
    _require(metric_params is None or isinstance(metric_params, Mapping), "metric_params", "a dict", metric_params)
    if isinstance(feature_weights, str):
        check_choice(feature_weights, "feature_weights, if it is a string,", ("auto",))
    elif feature_weights is not None:
        _require(hasattr(feature_weights, "__len__"), "feature_weights", "an array or a dict", feature_weights)


def check_sparse_arrays(values: Any, columns: Any, starts: Any, n_features: Any) -> None:
    """What must hold before a kernel reads the arrays to check their order."""
    _check_count(n_features, "rows['n_features']", MAX_SPARSE_FEATURES)
    _require(_is_array(values, "f", 1), "rows['values']", "a 1-D float array", values)
    is_valid = _is_array(columns, "i", 1) and len(columns) == len(values)
    _require(is_valid, "rows['columns']", f"an array of {len(values)} integers", columns)
    is_valid = _is_array(starts, "i", 1) and len(starts) > 1 and starts[0] == 0 and starts[-1] == len(values)
    _require(is_valid, "rows['starts']", f"an array of offsets from 0 to {len(values)}", starts)


def check_rows(rows: Rows, space: Space) -> None:
    """That the rows are stored as this space requires."""
    if space.is_precomputed:
        space.check_distances(as_training_table(rows, is_graph=True))
    elif isinstance(rows, SparseRows):
        if space.scaling is not None or not space.takes_sparse:
            raise ValueError(f"rows must be dense for {space.describe()}")
        if not rows.values.all():
            raise ValueError("rows['values'] must not contain 0")


def check_fields(contents: Mapping[str, Any], row_count: int, feature_count: int, is_trusted: bool) -> None:
    """Every field of a plain estimator's state, except its rows and its ids, attributes, groups and times.

    With `is_trusted`, no check takes a pass over the rows.
    """
    is_outlier_detector = contents["estimator"] == "LocalOutlierFactor"  # whose queries use k
    _check_count(contents["k"], "k", row_count - 1 if is_outlier_detector else MAX_ROWS)
    _check_names(contents["names"], feature_count)
    _check_metric(contents["metric"], feature_count)
    _check_effective_metric(contents.get("effective_metric"), contents["metric"]["name"])
    _check_scaling(contents["scaling"], feature_count)
    _check_feature_weights(contents["feature_weights"], feature_count)
    _check_targets(contents, row_count, is_trusted)
    _check_declared_classes(contents.get("declared_classes"), contents.get("classes", []))
    _check_row_labels(contents["row_labels"], row_count)
    _check_tuning_results(contents["loo_errors"], contents["chosen_k"])
    if "learning" in contents:
        _check_refit_policy(contents)
    _check_encoding(contents["encoding"], feature_count)


def _check_names(names: Any, feature_count: int) -> None:
    if names is not None:
        is_valid = isinstance(names, tuple) and len(names) == feature_count
        is_valid = is_valid and all(isinstance(name, str) for name in names)
        _require(is_valid, "names", f"a tuple of {feature_count} strings", names)


def _check_metric(metric: Any, feature_count: int) -> None:
    _check_keys(metric, "metric", {"name", "p", "factors", "lower"}, ("function",))
    name, p, function = metric["name"], metric["p"], metric.get("function")
    check_choice(name, "metric['name']", tuple(METRICS))
    _require(_is_number(p) and float(p) > 0, "metric['p']", "a positive number", p)
    if name in ("minkowski", "haversine"):  # which restrict p and the number of features
        canonical_name = read_metric(name, p, None, feature_count).name
        _require(name == canonical_name, "metric['name']", f"{canonical_name!r} for p={p}", name)
    is_valid = callable(function) if name == "pyfunc" else function is None
    _require(is_valid, "metric['function']", "a callable for the pyfunc metric, and otherwise None", function)
    if name == "seuclidean" or (name in _METRICS_WITH_FACTORS and metric["factors"] is not None):
        check_floats(metric["factors"], "metric['factors']", (feature_count,), 0, MAX_FLOAT)
    else:
        _require(metric["factors"] is None, "metric['factors']", f"None for the {name} metric", metric["factors"])
    if name == "mahalanobis":
        check_floats(metric["lower"], "metric['lower']", (feature_count, feature_count), -MAX_FLOAT, MAX_FLOAT)
    else:
        _require(metric["lower"] is None, "metric['lower']", f"None for the {name} metric", metric["lower"])


def _check_effective_metric(effective_metric: Any, metric_name: str) -> None:
    if effective_metric is None:
        return
    _check_keys(effective_metric, "effective_metric", {"metric", "parameters"})
    if not callable(effective_metric["metric"]):
        check_choice(effective_metric["metric"], "effective_metric['metric']", (metric_name, "minkowski"))
    parameters = effective_metric["parameters"]
    _require(isinstance(parameters, dict), "effective_metric['parameters']", "a dict", parameters)


def _check_scaling(scaling: Any, feature_count: int) -> None:
    if scaling is None:
        return
    _check_keys(scaling, "scaling", {"offset", "spread"})
    check_floats(scaling["offset"], "scaling['offset']", (feature_count,), -MAX_FLOAT, MAX_FLOAT)
    # A constant column has an infinite spread.
    check_floats(scaling["spread"], "scaling['spread']", (feature_count,), math.ulp(0), math.inf)


def _check_feature_weights(weights: Any, feature_count: int) -> None:
    if weights is not None:
        check_floats(weights, "feature_weights", (feature_count,), 0, MAX_MAGNITUDE)
        _require(weights.any(), "feature_weights", "positive for at least one feature", weights.tolist())


def _check_targets(contents: Mapping[str, Any], row_count: int, is_trusted: bool) -> None:
    """`deserialize_targets` checks a regressor's values."""
    if "targets" not in contents:
        return
    targets, dtype = contents["targets"], np.dtype(np.int64 if "classes" in contents else np.float64)
    is_valid = _is_array(targets, "if", 1, 2) and targets.dtype == dtype and len(targets) == row_count and targets.size
    _require(is_valid, "targets", f"a 1-D or 2-D {dtype} array with {row_count} rows", targets)
    if "classes" not in contents:
        return
    codes_by_output = targets.reshape(row_count, -1).T
    _check_class_lists(contents["classes"], "classes", len(codes_by_output))
    if is_trusted:
        return
    for classes, codes in zip(contents["classes"], codes_by_output, strict=True):
        for code in int(codes.min()), int(codes.max()):
            _require(0 <= code < len(classes), "a class code in targets", f"in [0, {len(classes) - 1}]", code)


def _check_class_lists(class_lists: Any, name: str, output_count: int) -> None:
    """Classes that were renamed through `classes_` may be unsorted or repeated."""
    is_valid = isinstance(class_lists, list) and len(class_lists) == output_count
    _require(is_valid, name, f"a list of {output_count} arrays, one for each output", class_lists)
    for classes in class_lists:
        _require(isinstance(classes, np.ndarray) and classes.ndim == 1, f"each of {name}", "a 1-D array", classes)
        read_labels(classes, len(classes), name)


def _check_declared_classes(declared_classes: Any, class_lists: list[Any]) -> None:
    if declared_classes is None:
        return
    _check_class_lists(declared_classes, "declared_classes", len(class_lists))
    for declared, classes in zip(declared_classes, class_lists, strict=True):
        is_sorted = (np.argsort(declared, kind="stable") == np.arange(len(declared))).all()
        is_valid = is_sorted and find_label_codes(classes, declared).min() >= 0
        _require(is_valid, "declared_classes", "a sorted subset of classes", declared.tolist())


def _check_row_labels(labels: Any, row_count: int) -> None:
    if labels is not None:
        is_valid = isinstance(labels, np.ndarray) and labels.shape == (row_count,)
        _require(is_valid, "row_labels", f"an array of shape ({row_count},)", labels)


def _check_tuning_results(errors: Any, chosen_k: Any) -> None:
    if errors is None:
        _require(chosen_k is None, "chosen_k", "None if loo_errors is None", chosen_k)
        return
    _check_count(chosen_k, "chosen_k")
    _require(isinstance(errors, dict), "loo_errors", "a dict", errors)
    for k, error in errors.items():
        _check_count(k, "a key of loo_errors")
        _require(_is_number(error) and float(error) >= 0, f"loo_errors[{k}]", "a non-negative number", error)


def _check_refit_policy(contents: Mapping[str, Any]) -> None:
    saved_policy = contents["learning"]
    if saved_policy is None:
        return
    scales = (None,) if contents["scaling"] is None else get_args(Scale)
    check_learned_parameters(saved_policy, scales, contents["estimator"] in _TUNABLE_ESTIMATORS)
    if saved_policy["n_neighbors"]:
        _require(contents["loo_errors"] is not None, "loo_errors", "a dict if learning['n_neighbors'] is True", None)


def check_learned_parameters(saved_policy: Any, scales: tuple[Scale | None, ...], is_tunable: bool) -> None:
    _check_keys(saved_policy, "learning", _LEARNED_PARAMETER_KEYS, _WRITE_KEYS)
    _check_count(saved_policy["rows"], "learning['rows']")
    check_choice(saved_policy["scale"], "learning['scale']", scales)
    allowed_flags = (False, True) if is_tunable else (False,)
    for key in "feature_weights", "n_neighbors":
        flag = saved_policy[key]
        _require(type(flag) is bool and flag in allowed_flags, f"learning[{key!r}]", f"in {allowed_flags}", flag)


def check_write_counts(saved_policy: Any, active_count: int) -> None:
    _check_keys(saved_policy, "learning", {*_LEARNED_PARAMETER_KEYS, *_WRITE_KEYS})
    row_count = saved_policy["rows"]
    min_removed_count = max(0, row_count - active_count)
    _check_count(saved_policy["removed_rows"], "learning['removed_rows']", row_count - 1, min_removed_count)
    _check_count(saved_policy["erasures"], "learning['erasures']", 2**63, minimum=0)
    refit_count = saved_policy["recent_refits"]
    is_valid = type(refit_count) is float and 0 <= refit_count <= FEATURE_OUTLIER_BURST + 1
    _require(is_valid, "learning['recent_refits']", f"a float in [0, {FEATURE_OUTLIER_BURST + 1}]", refit_count)


def check_drift(drift: Any, feature_count: int, target_count: int) -> None:
    """The arrays' values affect only the time of the next refit, so any are accepted that can be computed with."""
    _check_keys(drift, "learning['drift']", {*_DRIFT_DTYPES, "features", "other_novel_rows"})
    is_valid = type(drift["features"]) is int and drift["features"] in (0, feature_count)
    _require(is_valid, "drift['features']", f"0 or {feature_count}", drift["features"])
    _check_count(drift["other_novel_rows"], "drift['other_novel_rows']", minimum=0)
    shape = (drift["features"] + target_count,)
    for key, dtype in _DRIFT_DTYPES.items():
        array = drift[key]
        is_valid = isinstance(array, np.ndarray) and array.dtype == dtype and array.shape == shape
        _require(is_valid, f"drift[{key!r}]", f"a {dtype} array of shape {shape}", array)
    check_floats(drift["deviation"], "drift['deviation']", shape, math.ulp(0), math.inf)


def _check_encoding(columns: Any, feature_count: int) -> None:
    """The raw columns of a model that the command line of version 0.1.0 fitted."""
    if columns is None:
        return
    _require(isinstance(columns, list | tuple), "encoding", "a list", columns)
    encoded_count = 0
    for column in columns:
        _check_keys(column, "each column of encoding", {"name"}, ("fill", "categories"))
        name, fill, categories = column["name"], column.get("fill"), column.get("categories")
        _require(isinstance(name, str), "a column's name in encoding", "a string", name)
        is_valid = fill is None or (_is_number(fill) and math.isfinite(fill))
        _require(is_valid, f"the fill of {name!r}", "a finite number", fill)
        if categories is None:
            encoded_count += 1
            continue
        is_valid = isinstance(categories, list | tuple) and all(isinstance(text, str) for text in categories)
        _require(is_valid, f"the categories of {name!r}", "a list of strings", categories)
        encoded_count += len(categories)
    _require(encoded_count == feature_count, "the number of features in encoding", str(feature_count), encoded_count)
