"""Imputes each missing value as the mean of its column over the nearest training rows that have a value in it."""

import math

import numpy as np

from knn_native._aggregate.mean import compute_weighted_mean
from knn_native._aggregate.sums import sum_in_order
from knn_native._aggregate.weights import compute_weights
from knn_native._search.interface import Neighbors, RowFilter, TopK
from knn_native._search.request import Request
from knn_native._search.training_set import TrainingSet
from knn_native._sparse import as_dense
from knn_native._types import Array, Floats, Weights
from knn_native._utils import chunks

MAX_EXTRA_NEIGHBORS = 256


class Donors:
    """The training rows. A column's donors are the rows that have a value in it."""

    def __init__(self, training_set: TrainingSet) -> None:
        self.training_set = training_set
        self.columns = np.array(as_dense(training_set.get_rows()).T, np.float64, order="C")
        self.is_present = ~np.isnan(self.columns)
        self.counts = self.is_present.sum(axis=1)
        self.lows = np.fmin.reduce(self.columns, axis=1)
        self.highs = np.fmax.reduce(self.columns, axis=1)
        self.means = sum_in_order(np.where(self.is_present, self.columns, 0)) / np.maximum(self.counts, 1)

    def impute_rows(self, rows: Array, k: int, weights: Weights, n_jobs: int | None) -> None:
        """Impute `rows` in place. A column with no donors keeps its missing values.

        One search per row returns enough neighbours that, with high probability, k of them are donors for every column.
        Otherwise the row is searched again with a filter on that column's donors.
        """
        is_missing = np.isnan(rows) & (self.counts > 0)
        incomplete_rows = np.flatnonzero(is_missing.any(axis=1))
        n_samples = self.training_set.n_samples
        if not len(incomplete_rows):
            return
        min_donor_fraction = self.counts[is_missing.any(axis=0)].min() / n_samples
        search_k = min(n_samples, k + MAX_EXTRA_NEIGHBORS, math.ceil((k + 4 * math.sqrt(k) + 4) / min_donor_fraction))
        for chunk in chunks.iterate_chunks(len(incomplete_rows), chunks.compute_chunk_rows(search_k + rows.shape[1])):
            row_indices = incomplete_rows[chunk]
            queries = rows[row_indices]
            nearest = self._search(queries, TopK(k=search_k, n_jobs=n_jobs))
            chunk_is_missing = is_missing[row_indices]
            for column in np.flatnonzero(chunk_is_missing.any(axis=0)).tolist():
                selection = np.flatnonzero(chunk_is_missing[:, column])
                neighbors = Neighbors(nearest.rdist[selection], nearest.indices[selection])
                donors = self._find_nearest_donors(
                    column, queries[selection], neighbors, min(k, self.counts[column]), n_jobs
                )
                rows[row_indices[selection], column] = self._compute_means(column, donors, weights)

    def _search(self, queries: Array, spec: TopK) -> Neighbors:
        request = Request(spec, lambda _, neighbors: (neighbors.rdist, neighbors.indices), accepts_padding=True)
        rdist, indices = self.training_set.query(queries, request)
        return Neighbors(rdist, indices)

    def _find_nearest_donors(
        self, column: int, queries: Array, neighbors: Neighbors, k: int, n_jobs: int | None
    ) -> Neighbors:
        """Return the first k donors among `neighbors`, padded like a `TopK` result."""
        is_donor = self.is_present[column][neighbors.indices] & (neighbors.indices >= 0)
        donor_positions = np.arange(len(queries))[:, None], np.argsort(~is_donor, axis=1, kind="stable")[:, :k]
        donors = Neighbors(
            neighbors.rdist[donor_positions],
            np.where(is_donor[donor_positions], neighbors.indices[donor_positions], -1),
        )
        needs_retry = (donors.indices[:, -1] < 0) & (neighbors.indices[:, -1] >= 0)
        if needs_retry.any():
            spec = TopK(k=int(k), n_jobs=n_jobs, row_filter=RowFilter(mask=self.is_present[column]))
            retry_neighbors = self._search(queries[needs_retry], spec)
            donors.rdist[needs_retry] = retry_neighbors.rdist
            donors.indices[needs_retry] = retry_neighbors.indices
        return donors

    def _compute_means(self, column: int, donors: Neighbors, weights: Weights) -> Floats:
        """Return each query's weighted mean of its donors, or the column's mean if it has no donor."""
        means = np.full(len(donors.indices), self.means[column])
        for selection, neighbors in donors.group_by_count():
            if neighbors.indices.size:
                donor_weights = compute_weights(weights, self.training_set.space, neighbors.rdist)
                values = self.columns[column][neighbors.indices]
                means[selection] = compute_weighted_mean(
                    donor_weights, values, float(self.lows[column]), float(self.highs[column])
                )
        return means
