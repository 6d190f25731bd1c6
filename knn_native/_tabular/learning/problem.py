"""The input and the output of learning, which regression and classification share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from knn_native._aggregate.kriging import Kriging
from knn_native._aggregate.pooled_vote import PooledVote
from knn_native._tabular.encoding import Encoding
from knn_native._tabular.field import Field
from knn_native._tabular.learning.sample import TableSample
from knn_native._tabular.learning.terms import Term, list_sources, make_terms
from knn_native._types import Floats, Integers

# Limits on the sample, which bound the time and memory of learning. Rare categories are fitted to more rows.
MAX_ROWS = 50_000
MIN_ROWS = 2000
MAX_CELLS = 5_000_000
MAX_GRAM_PRODUCTS = 10**10
MAX_RARE_LEVEL_VALUES = 2_000_000


class LearningProblem(NamedTuple):
    """A random sample of the rows, sorted by fold."""

    sample: TableSample
    outcomes: Floats  # [row, outcome], standardised targets or class indicators
    folds: Integers
    ranks: Integers  # a random order of the rows
    terms: Sequence[Term]
    field_count: int
    n_jobs: int | None
    on_step: Callable[[], None]

    @classmethod
    def create(
        cls,
        fields: Sequence[Field],
        sample: TableSample,
        encode_outcomes: Callable[[TableSample], Floats],
        n_jobs: int | None,
        on_step: Callable[[], None],
    ) -> Self:
        sample = sample.subsample(min(MAX_ROWS, max(MIN_ROWS, MAX_CELLS // len(fields))))
        terms = make_terms(list_sources(fields, sample.cells), sample.cells, encode_outcomes(sample))
        coefficient_count = sum(len(term.priors) for term in terms)
        row_count = min(len(sample.cells), max(MIN_ROWS, MAX_GRAM_PRODUCTS // coefficient_count**2))
        folds = sample.assign_learning_folds()[:row_count]
        ranks = np.argsort(folds, kind="stable").astype(np.int64)
        sample = sample.take(ranks)
        return cls(sample, encode_outcomes(sample), folds[ranks], ranks, terms, len(fields), n_jobs, on_step)

    def select_held_out(self, estimates: Floats) -> Floats:
        """Return each row's estimates from the fit without its fold. `estimates` is indexed [row, fit, outcome]."""
        return estimates[np.arange(len(estimates)), self.folds]

    def sum_by_field(self, term_values: Floats) -> Floats:
        columns = [term.source.column for term in self.terms]
        return np.asarray(np.bincount(columns, term_values, self.field_count), np.float64)


class LearnedMethod(NamedTuple):
    encoding: Encoding
    predictor: Kriging | PooledVote
    squared_weights: Floats  # of each field, in the distance
    importances: Floats  # of each field, at any scale
    uncertainty: Encoding | None = None  # kriging's extra variance for missing, unseen and out-of-range values
