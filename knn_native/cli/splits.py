"""Splits rows into training and test sets without leakage through duplicates, groups or time."""

import math
from argparse import Namespace
from typing import TypeAlias

import numpy as np
import polars as pl

from knn_native._columns.categories import normalize_category
from knn_native._columns.column import Column
from knn_native._columns.objects import encode_values
from knn_native._tabular.field import compute_days
from knn_native._tabular.learning.sample import find_duplicate_cells
from knn_native._types import Array, Floats, Integers
from knn_native.cli.notices import add_notice
from knn_native.cli.training import TrainingData

MIN_FOLD_ROWS = 20
Split: TypeAlias = tuple[Integers, Integers]  # training and test row indices, each ascending


def _to_comparable(column: Column) -> Floats:
    """Return floats that are equal where the values are equal, or are spellings of one category."""
    if column.kind == "category":
        codes, _ = encode_values(list(map(normalize_category, column.dictionary)))
        return np.append(codes, np.nan)[column.values]
    return compute_days(column) if column.values.dtype.kind in "mM" else column.to_floats()


def _rank_values(values: Array) -> Integers:
    """Return the index of each value among the sorted distinct values."""
    if values.dtype.kind == "O":
        return pl.Series(values.tolist()).rank("dense").to_numpy().astype(np.int64) - 1
    return np.unique(values, return_inverse=True)[1].astype(np.int64)


def _assign_groups(training: TrainingData, class_codes: Integers | None) -> Integers:
    """Return a group index for each row: from --group, or else shared by duplicate rows. A group is never split."""
    if training.groups is not None:
        return _rank_values(np.array(training.groups.dictionary, object))[training.groups.values]
    cells = np.column_stack(list(map(_to_comparable, training.features.values())))
    duplicate_keys = find_duplicate_cells(cells, training.y if class_codes is None else class_codes)
    if duplicate_keys is None:
        return np.arange(len(cells), dtype=np.int64)
    _, first_rows, groups = np.unique(duplicate_keys, return_index=True, return_inverse=True)
    add_notice(
        f"{len(groups) - len(first_rows):,} rows are duplicates of others, in features and target. Duplicates stay in "
        "the same split."
    )
    return first_rows.argsort().argsort()[groups].astype(np.int64)  # numbered in order of first occurrence


def _make_split_error(count: int, noun: str, options: Namespace) -> ValueError:
    split_option = f"--cv {options.cv}" if options.cv else f"--test-size {options.test_size}"
    return ValueError(f"{count:,} {noun} are too few to split with {split_option}; see also --test and --task")


def _split_by_time(times: Array, groups: Column | None, options: Namespace) -> list[Split]:
    """Test each period against all earlier rows. Rows with equal times are in the same period."""
    quantiles = np.arange(1, options.cv + 1) / (options.cv + 1) if options.cv else np.array([1 - options.test_size])
    boundaries = np.sort(times)[(quantiles * len(times)).astype(np.int64)]
    periods = boundaries.searchsorted(times, "right")
    splits = []
    for period in range(1, len(boundaries) + 1):
        is_training = periods < period
        is_test = periods == period
        if groups is not None:
            is_test &= ~np.isin(groups.values, groups.values[is_training])
        if not (is_training.any() and is_test.any()):
            noun = "times" if groups is None else "times with new groups"
            raise _make_split_error(len(np.unique(times)), noun, options)
        splits.append((np.flatnonzero(is_training), np.flatnonzero(is_test)))
    add_notice(
        "The test rows are later than their training rows" + ("." if groups is None else ", and of other groups.")
    )
    return splits


def _choose_test_groups(group_count: int, strata: Integers | None, noun: str, options: Namespace) -> Integers:
    """Return the indices of the test groups. A stratum with a single group stays in training."""
    if strata is None:
        candidates = np.arange(group_count)
        min_count = 1
    else:
        candidates = np.flatnonzero(np.bincount(strata)[strata] > 1)
        min_count = max(1, len(np.unique(strata[candidates])))
    test_count = math.ceil(options.test_size * len(candidates))
    if min(test_count, len(candidates) - test_count) < min_count:
        raise _make_split_error(group_count, noun, options)
    seed = options.seed % 2**32
    if strata is None:  # equals train_test_split, without the cost of importing scikit-learn
        return np.random.RandomState(seed).permutation(group_count)[:test_count]
    from sklearn.model_selection import train_test_split

    _, test_groups = train_test_split(candidates, test_size=test_count, random_state=seed, stratify=strata[candidates])
    return np.asarray(test_groups)


def split_rows(training: TrainingData, options: Namespace) -> list[Split]:
    if training.times is not None:
        return _split_by_time(training.times.values, training.groups, options)
    is_regression = training.target.is_regression
    class_codes = None if is_regression or training.groups is not None else _rank_values(training.y)
    groups = _assign_groups(training, class_codes)
    group_count = int(groups.max()) + 1
    noun = "distinct rows" if training.groups is None else "groups"
    strata = None if class_codes is None else class_codes[np.unique(groups, return_index=True)[1]]
    group_folds = np.full(group_count, -1)
    if not options.cv:
        group_folds[_choose_test_groups(group_count, strata, noun, options)] = 0
    elif group_count < options.cv:
        raise _make_split_error(group_count, noun, options)
    else:
        if is_regression and len(groups) < MIN_FOLD_ROWS * options.cv:
            add_notice(
                f"Folds of under {MIN_FOLD_ROWS} rows make the mean RMSE too low and R² unstable. Use fewer folds."
            )
        order = np.random.RandomState(options.seed % 2**32).permutation(group_count)
        if strata is not None:
            order = order[strata[order].argsort(kind="stable")]
        group_folds[order] = np.arange(group_count) % options.cv  # round robin within each stratum
    row_folds = group_folds[groups]
    return [(np.flatnonzero(row_folds != fold), np.flatnonzero(row_folds == fold)) for fold in range(options.cv or 1)]
