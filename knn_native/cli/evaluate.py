"""The `evaluate` command: fits on training rows and scores on test rows."""

import json
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from knn_native import TabularClassifier
from knn_native._columns.categories import normalize_category
from knn_native._columns.column import Column
from knn_native._columns.objects import encode_values
from knn_native._estimators.base import get_model
from knn_native._search.equal_rows import hash_rows
from knn_native._tabular.encoding import make_plain_encoding
from knn_native._tabular.schema import Schema
from knn_native._tuning.constraints import sample_indices
from knn_native._types import Array, Floats
from knn_native._utils.text import escape_text
from knn_native.cli import scores
from knn_native.cli.batch import take_rows
from knn_native.cli.models import Model, describe_model, get_conventions, get_prediction_rule, get_schema
from knn_native.cli.notices import add_notice, flush_notices, format_list
from knn_native.cli.probability_scores import ProbabilityScores, score_probabilities
from knn_native.cli.reader import Reader
from knn_native.cli.scores import Fold
from knn_native.cli.splits import split_rows
from knn_native.cli.table import Table
from knn_native.cli.terminal import open_progress_bar, print_table
from knn_native.cli.totals import check_total_labels
from knn_native.cli.training import TrainingData

MAX_SHOWN_WEIGHTS = 12
MAX_BASELINE_FEATURES = 500  # with more one-hot features, the linear baseline uses the model's encoding
MAX_PROBABILITY_VALUES = 1 << 26  # test rows times classes; AUC needs them all in memory
Columns = dict[str, Column]


def _predict_linear_baseline(model: Model, y: Floats, test: Columns) -> Floats:
    """Return the least-squares predictions for `test`, from imputed and one-hot columns."""
    table_model = get_model(model)
    cells = table_model.model.cells
    columns = table_model.schema.fields
    encoding = table_model.encoding
    assert cells is not None
    one_hot_count = sum(len(column.categories.names) or 1 for column in columns)
    if table_model.effect_sizes is not None and one_hot_count <= MAX_BASELINE_FEATURES:
        encoding = make_plain_encoding(columns, cells.array, None, None)
    X, queries = encoding.apply(cells.array, None), encoding.apply(table_model.schema.read_queries(test), None)
    return _predict_least_squares(X, y, queries)


def _predict_least_squares(X: Floats, y: Floats, queries: Floats) -> Floats:
    """Fit a linear model with an intercept, and predict `queries`. `X` is standardised in place."""
    means = X.mean(axis=0)
    X -= means
    norms = np.sqrt(np.einsum("ij,ij->j", X, X))
    norms = np.where(norms > 0, norms, np.inf)
    X /= norms
    matrix = X
    right_side = y - y.mean()
    if len(X) > X.shape[1]:  # the normal equations are faster for a tall matrix
        matrix = X.T @ X
        right_side = X.T @ right_side
    coefficients = np.linalg.lstsq(matrix, right_side, rcond=1e-12)[0]
    return np.asarray(y.mean() + (queries - means) / norms @ coefficients)


def _predict_fold(model: Model, y: Array, test: Columns, actual: Array) -> Fold:
    predicted = model.predict(test)
    if not isinstance(model, TabularClassifier):
        return Fold(actual, predicted, _predict_linear_baseline(model, y, test))
    counts = Counter(y.tolist())
    most_frequent_class = max(sorted(counts), key=counts.__getitem__)
    return Fold(actual, predicted, np.full(len(actual), most_frequent_class, y.dtype))


def _score_fold_probabilities(model: TabularClassifier, y: Array, test: Columns, actual: Array) -> ProbabilityScores:
    counts = Counter(y.tolist())
    class_counts = {label: counts[label] for label in model.classes_.tolist()}
    rows = sample_indices(len(actual), MAX_PROBABILITY_VALUES // len(class_counts))
    if len(rows) < len(actual):
        add_notice(f"With {len(class_counts):,} classes, AUC and log loss use a sample of {len(rows):,} test rows.")
    return score_probabilities(actual[rows], model.predict_proba(take_rows(test, rows)), class_counts)


def _match_test_labels(test_labels: Array, training_labels: Array) -> Array:
    """Replace each unseen test label with the training class that has the same normalised spelling, if unique."""
    classes = set(training_labels.tolist())
    classes_by_key: dict[str, list[Any]] = {}
    for label in classes:
        classes_by_key.setdefault(normalize_category(str(label)), []).append(label)
    replacements = {}
    unseen_labels = []
    for label in sorted(set(test_labels.tolist()) - classes):
        candidates = classes_by_key.get(normalize_category(str(label)), [])
        if len(candidates) == 1:
            replacements[label] = candidates[0]
        else:
            unseen_labels.append(repr(label))
    if replacements:
        descriptions = [f"{label!r} as {replacement!r}" for label, replacement in replacements.items()]
        add_notice(f"Test labels read as in training: {format_list(descriptions)}.")
        test_labels = np.array([replacements.get(label, label) for label in test_labels.tolist()], test_labels.dtype)
    if unseen_labels:
        add_notice(f"Test labels not seen in training, which count as errors: {format_list(unseen_labels)}.")
    return test_labels


def _count_training_rows(training: TrainingData, schema: Schema, test: Columns, actual: Array) -> int:
    """Return how many test rows equal a training row, in features and target."""
    targets = np.concatenate([training.y, actual])
    targets = encode_values(targets.tolist())[0] if targets.dtype.kind == "O" else targets
    hashes = []
    for columns, split_targets in zip((training.features, test), np.split(targets, [len(training.y)]), strict=True):
        cells = schema.read_queries(columns)
        cells[:, -1] = split_targets
        hashes.append(hash_rows(np.where(np.isnan(cells), np.inf, cells)))
    return int(np.count_nonzero(np.isin(hashes[1], hashes[0])))


def _read_test_file(training: TrainingData, model: Model, stack: ExitStack) -> tuple[Columns, Array]:
    options = training.options
    target = training.target
    schema = get_schema(model)
    table = Table(options.test, options, [target.name, *training.features], stack, get_conventions(model).decimal)
    reader = Reader(table, options, schema, is_typed_training=training.table.is_typed)
    batch = table.read_all_rows()
    check_total_labels(table, batch)
    if options.group or options.time:
        add_notice("--group and --time affect only the tuning, because --test selects the scored rows.")
    evidence_indices = () if target.column.kind == "category" else (table.find_column(target.name),)
    columns = reader.convert_features(batch, evidence_indices)
    actual, rows = target.select_present(reader, batch, target.convert(reader, batch))
    if not target.is_regression:
        actual = _match_test_labels(actual, training.y)
    test = take_rows(columns, rows)
    reader.report_columns(schema, test)
    if overlap_count := _count_training_rows(training, schema, test, actual):
        add_notice(
            f"{overlap_count:,} of the {len(actual):,} test rows are also training rows, in features and target. "
            "If they are duplicates, the scores are too optimistic."
        )
    return test, actual


def _print_settings(training: TrainingData, model: Model, fold_count: int, test_count: int) -> None:
    if fold_count > 1:
        split_description = f"{fold_count} folds of {len(training.y):,} rows"
    else:
        split_description = f"{model.n_samples_fit_:,} training rows, {test_count:,} test rows"
    print(escape_text(f"{training.target.name} from {format_list(list(training.features))}"))
    print(f"{describe_model(model)}; {split_description}")


def _print_feature_weights(feature_weights: dict[str, float]) -> None:
    ranked_weights = sorted(feature_weights.items(), key=lambda item: -item[1])
    rows = [[name, f"{weight:.2f}"] for name, weight in ranked_weights[:MAX_SHOWN_WEIGHTS]]
    if omitted_weights := ranked_weights[MAX_SHOWN_WEIGHTS:]:
        rows.append([f"{len(omitted_weights):,} more", f"≤ {omitted_weights[0][1]:.2f}"])
    print_table(["Feature", "Weight in the distance"], rows)


def run_command(options: Namespace, stack: ExitStack) -> None:
    training = TrainingData(options, stack)
    y = training.y
    all_rows = np.arange(len(y))
    splits = [(all_rows, all_rows[:0])] if options.test else split_rows(training, options)
    folds = []
    probability_scores = []
    fit_count = len(splits) + 1 if options.cv else len(splits)
    with open_progress_bar("Fitting", fit_count) as progress_callbacks:
        for (training_rows, test_rows), report_progress in zip(splits, progress_callbacks, strict=False):
            model = training.fit_model(training_rows, report_progress)
            if options.test:
                test, actual = _read_test_file(training, model, stack)
            else:
                test = training.take_features(test_rows)
                actual = y[test_rows]
            folds.append(_predict_fold(model, y[training_rows], test, actual))
            if isinstance(model, TabularClassifier):
                probability_scores.append(_score_fold_probabilities(model, y[training_rows], test, actual))
        if options.cv:  # report the settings that `fit` would choose
            training_rows = all_rows
            model = training.fit_model(all_rows, progress_callbacks[-1])
    training.report_values(get_schema(model))
    if options.weight is not None or options.balanced:
        add_notice("The scores are not weighted: --weight and --balanced affect only the kNN model.")
    flush_notices()

    has_learned_weights = training.is_tuned or options.learn_weights
    feature_weights = dict(zip(training.features, model.feature_weights_.tolist(), strict=True))
    test_count = sum(len(fold.actual) for fold in folds)
    if not options.json:
        _print_settings(training, model, len(folds), test_count)
        if has_learned_weights:
            _print_feature_weights(feature_weights)
    if isinstance(model, TabularClassifier):
        score_entries, summary = scores.report_classification(
            folds, probability_scores, model.classes_, prints_tables=not options.json
        )
    else:
        score_entries, summary = scores.report_regression(folds, prints_tables=not options.json)
    if options.plots:
        from knn_native.cli.plots import write_plots

        datasets = {"train": (training.take_features(training_rows), y[training_rows])}
        if not options.cv:
            datasets["test"] = test, actual
        write_plots(Path(options.plots), model, training.target.name, summary, folds, datasets, has_learned_weights)
    if options.json:
        results = {
            "task": training.target.task,
            "k": model.n_neighbors_,
            "features": list(training.features),
            "n_train": len(training_rows),
            "n_test": test_count,
            **score_entries,
            **get_prediction_rule(model),
            "feature_weights": feature_weights,
        }
        print(json.dumps(results))
