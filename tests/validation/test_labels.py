"""Class labels round-trip exactly, or raise an error."""

import enum
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from knn_native import KNeighborsClassifier, load

NANOSECONDS = np.datetime64("2020-01-01T00:00:00.000000001") + np.arange(4).astype("m8[ns]")
TEXT_LABELS = [f"a label of over fifteen bytes, {name}" for name in "dbca"]
LABEL_SETS = {
    **{dtype: np.array([3, 0, 2, 1], dtype) for dtype in ("i1", "u8", ">i4", "f2", "f8", "g", "m8[ns]", "M8[D]")},
    "beyond int64": [2**63, 2**63 + 1, -1, 2**80],
    "beyond float64": [2**53 + 1, 2**53, 1.0, -1],
    "text": ["b", "a", "é", ""],
    "final NUL": ["a", "a\0", "a\0\0", "b"],
    "bytes": [b"a", b"a\0", b"b", b""],
    "long text": ["x" * 3000, "a", "b", "c"],
    "nanoseconds": NANOSECONDS,
    "nanoseconds as objects": np.fromiter(NANOSECONDS, object),
    "dates in two units": [np.datetime64("2020-01-01"), *NANOSECONDS[:3]],
    "pandas text": pd.Series(TEXT_LABELS),
    "pandas UInt64": pd.Series(np.array([2**63, 2**63 + 1, 0, 1], np.uint64), dtype="UInt64"),
    "Polars Int128": pl.Series([2**100, 2**100 + 1, 0, 1], dtype=pl.Int128),
    "Arrow text": pa.array(TEXT_LABELS),
}
if hasattr(np.dtypes, "StringDType"):
    LABEL_SETS["StringDType"] = np.array(TEXT_LABELS, np.dtypes.StringDType())


def take_labels(labels, indices):
    """Return the labels at `indices`, in the same container type as `labels`."""
    if isinstance(labels, list):
        return [labels[index] for index in indices]
    return labels.take(indices) if hasattr(labels, "take") else labels[indices]


def as_exact_values(labels):
    """Return `labels` as a list of values that compare without rounding."""
    values = labels.to_pylist() if hasattr(labels, "to_pylist") else list(labels)
    return [value.item() if isinstance(value, np.number) and value.dtype.kind != "m" else value for value in values]


@pytest.mark.parametrize("name", LABEL_SETS)
def test_labels_round_trip_through_fit_partial_fit_and_save(name, tmp_path):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        label_indices = rng.integers(4, size=40)
        split_index = int(rng.integers(1, 6))
        y = take_labels(LABEL_SETS[name], label_indices)
        X = np.arange(40)[:, None]
        appended_model = (
            KNeighborsClassifier(1).fit(X[:split_index], y[:split_index]).partial_fit(X[split_index:], y[split_index:])
        )
        appended_model.save(tmp_path / "model")
        restored_models = load(tmp_path / "model"), pickle.loads(pickle.dumps(appended_model))
        for model in KNeighborsClassifier(1).fit(X, y), appended_model, *restored_models:
            assert as_exact_values(model.predict(X)) == as_exact_values(y)
            assert model.predict_one([7]) == model.explain([7]).prediction == as_exact_values(y)[7]
            assert (len(model.classes_), model.score(X, y)) == (4, 1)
        assert {model.predict(X).dtype for model in restored_models} == {appended_model.predict(X).dtype}


@pytest.mark.parametrize(
    ("fit_labels", "appended_labels"),
    [
        (np.array([-1]), np.array([2**63 + 1], np.uint64)),
        (np.array([2**53 + 1]), np.array([2.0**53])),
        (np.array([True]), np.array([2])),
        (np.array(["2500-01-01"], "M8[D]"), np.array(["2600-01-01T01"], "M8[h]")),
        (["a"], ["x" * 3000]),
    ],
)
def test_mixed_label_dtypes_are_preserved_across_batches_and_outputs(fit_labels, appended_labels):
    expected = as_exact_values(fit_labels) + as_exact_values(appended_labels)
    model = KNeighborsClassifier(1).fit([[0]], fit_labels).partial_fit([[1]], appended_labels)
    assert as_exact_values(model.predict([[0], [1]])) == expected
    if fit_labels[0] != "a" and fit_labels.dtype.kind != "M":
        multi_output_model = KNeighborsClassifier(1).fit([[0]], pd.DataFrame({"a": fit_labels, "b": appended_labels}))
        assert as_exact_values(multi_output_model.predict([[0]])[0]) == expected


def test_enum_labels_are_returned_by_identity():
    Color = enum.Enum("Color", {"RED": "r", "GREEN": "g"}, type=str)
    predictions = KNeighborsClassifier(1).fit([[0], [1]], list(Color)).predict([[0], [1]])
    assert [label is member for label, member in zip(predictions, Color, strict=True)] == [True, True]


@pytest.mark.parametrize(
    ("fit_labels", "appended_labels"),
    [(["a"], [b"a"]), ([1], np.array([1], "m8[s]")), (NANOSECONDS[:1], [1]), (["1"], [1])],
)
def test_incompatible_label_types_raise(fit_labels, appended_labels):
    with pytest.raises(TypeError, match="mixes"):
        KNeighborsClassifier(1).fit([[0]], fit_labels).partial_fit([[1]], appended_labels)
    with pytest.raises(TypeError, match="mixes"):
        KNeighborsClassifier(1).fit([[0], [1]], [*fit_labels, *appended_labels])


def test_long_label_does_not_inflate_prediction_itemsize():
    model = KNeighborsClassifier(1).fit([[0], [1]], ["a", "x" * 3000])
    assert model.predict(np.zeros((1000, 1))).nbytes == 8000
