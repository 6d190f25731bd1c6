"""The standard deviation of a kriging prediction's error."""

from typing import NamedTuple, Self, cast

import numpy as np

from knn_native._aggregate.kriging import Kriging
from knn_native._model.plan import QueryPlan
from knn_native._search.request import Results
from knn_native._tabular.encoding import Encoding
from knn_native._types import ArrayLike, Floats

# The covariance is fitted to near neighbours, and understates the error from distant ones. So the variance that a
# filter adds is multiplied by this factor, which was measured on real tables.
FILTER_FACTOR = 1.5
# With times, the calibration sees only a few periods, and the future often drifts further than any of them did.
DRIFT_FACTOR = 2.0
NORMAL_MULTIPLIER = 1.645  # of a 90% interval
MIN_MULTIPLIER = 0.3


class VarianceFactors(NamedTuple):
    """Multipliers of the variances that are added to kriging's own."""

    unknown: float = 1.0  # from missing and unseen values, and from filters
    calibrated: float = 1.0  # from rare categories and drift

    @classmethod
    def from_scores(cls, scores: Floats, has_times: bool) -> Self:
        """Small scores show that kriging's own variance is too large, and must not shrink the other variances too."""
        multiplier = float(np.sort(np.abs(scores))[len(scores) * 9 // 10])
        ratio = NORMAL_MULTIPLIER / min(max(multiplier, MIN_MULTIPLIER), NORMAL_MULTIPLIER)
        return cls(ratio * ratio, DRIFT_FACTOR if has_times else 1.0)


def predict_with_deviations(
    plan: QueryPlan,
    uncertainty: Encoding,
    factors: VarianceFactors,
    cells: Floats,
    queries: Floats | None,
    where: ArrayLike = None,
) -> tuple[Floats, Floats]:
    """Return kriging's predictions and their standard deviations. `queries` are the encoded `cells`, or None."""
    results = plan.predict_variances(queries, where)
    # The local factors of the unfiltered search would reveal excluded targets, so only its variances are used.
    unfiltered_variances = None if where is None else plan.predict_variances(queries)[1]
    return results[0], compute_deviations(plan, uncertainty, factors, cells, results, unfiltered_variances)


def compute_deviations(
    plan: QueryPlan,
    uncertainty: Encoding,
    factors: VarianceFactors,
    cells: Floats,
    results: Results,
    unfiltered_variances: Floats | None = None,
) -> Floats:
    """`results` are those of a "variances" request, and are modified."""
    _, variances, local_factors = results
    extra_variances = np.maximum(uncertainty.apply(cells, plan.config.n_jobs), 0)
    unknown_variances = extra_variances[:, 0]
    if unfiltered_variances is not None:
        filter_variances = np.maximum(variances - unfiltered_variances, 0)
        variances -= filter_variances
        unknown_variances += FILTER_FACTOR * local_factors * filter_variances
    variances *= local_factors
    variances += factors.unknown * unknown_variances + factors.calibrated * extra_variances[:, -1]
    return np.asarray(cast(Kriging, plan.model.predictor).unit * np.sqrt(variances))
