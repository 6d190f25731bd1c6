"""Ridge regression with a prior variance for each group of coefficients, which empirical Bayes estimates.

The data enter through `gram`: the Gram matrix of the design, followed by one column for each outcome.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from knn_native._native.algebra import invert_cholesky, multiply_matrices
from knn_native._tabular.learning.terms import Prior, Term
from knn_native._types import Floats, Integers

INTERCEPT_VARIANCE = 100.0
POOLING = 0.5  # the degrees of freedom that shrink a group's variance toward that of its kind
MIN_VARIANCE = 1e-9
MIN_NOISE = 1e-7
MIN_RELATIVE_PENALTY = 1e-10  # of the diagonal; it keeps collinear columns positive definite despite rounding


class Ridge(NamedTuple):
    groups: Integers  # of each coefficient after the intercept
    kinds: Integers  # the `Prior` of each group
    variances: Floats  # of each group
    noise: float  # the variance of an outcome

    @classmethod
    def create(cls, terms: Sequence[Term], total_variance: float, noise: float) -> Self:
        keys = np.concatenate([index * len(Prior) + term.priors for index, term in enumerate(terms)])
        distinct_keys, groups = np.unique(keys, return_inverse=True)
        variances = np.full(len(distinct_keys), total_variance / len(distinct_keys))
        return cls(groups, distinct_keys % len(Prior), variances, noise)

    def solve(self, gram: Floats, n_jobs: int | None) -> tuple[Floats, Floats]:
        """Return the coefficients, indexed [coefficient, outcome], and the degrees of freedom that each uses."""
        size = 1 + len(self.groups)
        penalties = self.noise / np.append(INTERCEPT_VARIANCE, self.variances[self.groups])
        penalties = np.maximum(penalties, MIN_RELATIVE_PENALTY * gram.diagonal()[:size])
        factor = invert_cholesky(gram[:size, :size] + np.diag(penalties), n_jobs)
        coefficients = multiply_matrices(factor.T, multiply_matrices(factor, gram[:size, size:]))
        return coefficients, np.maximum(1 - np.square(factor).sum(axis=0) * penalties, 0)

    def compute_penalty(self, coefficients: Floats) -> float:
        """Return the negative log prior, up to a constant."""
        return 0.5 * float((np.square(coefficients[1:]) / self.variances[self.groups, None]).sum())

    def update_variances(self, coefficients: Floats, degrees_of_freedom: Floats) -> Self:
        """Apply MacKay's fixed-point update of the marginal likelihood."""
        counts = np.bincount(self.groups, degrees_of_freedom[1:])
        squares = np.bincount(self.groups, np.square(coefficients[1:]).mean(axis=1))
        pooled = np.bincount(self.kinds, squares) / (np.bincount(self.kinds, counts) + 1e-12)
        return self._replace(variances=(squares + POOLING * pooled[self.kinds]) / (counts + POOLING) + MIN_VARIANCE)

    def estimate_variances(self, gram: Floats, row_count: float, iteration_count: int, n_jobs: int | None) -> Self:
        """Estimate the prior variances and the noise."""
        ridge = self
        for _ in range(iteration_count):
            coefficients, degrees_of_freedom = ridge.solve(gram, n_jobs)
            residual_count = max(1.0, row_count - float(degrees_of_freedom.sum())) * coefficients.shape[1]
            noise = max(MIN_NOISE, compute_squared_error(gram, coefficients) / residual_count)
            ridge = ridge.update_variances(coefficients, degrees_of_freedom)._replace(noise=noise)
        return ridge


def compute_squared_error(gram: Floats, coefficients: Floats) -> float:
    """Return the residual sum of squares over all outcomes."""
    contrast = np.vstack([coefficients, -np.eye(coefficients.shape[1])])
    return float((contrast * multiply_matrices(gram, contrast)).sum())
