"""Runs queries on a model."""

from collections.abc import Mapping

import numpy as np

from knn_native._aggregate.rule import NeighborRule
from knn_native._columns import frames
from knn_native._columns.matrices import read_small_frame
from knn_native._metadata.expressions import ColumnReference, Expression
from knn_native._metadata.values import read_mask
from knn_native._metadata.where import compile_where
from knn_native._model.bounds import BoundPredictor
from knn_native._model.config import ModelConfig
from knn_native._model.learned_requests import make_learned_request
from knn_native._model.model import NeighborsModel
from knn_native._model.requests import Method, make_model_rule, make_radius_spec, make_request
from knn_native._native.query_plan import FusedQuery
from knn_native._search.interface import CountWithinRadius, RowFilter, WithinRadius
from knn_native._search.request import HeldOut, Request, Results
from knn_native._tuning.conformal import Levels
from knn_native._tuning.constraints import make_group_condition, make_time_condition
from knn_native._types import Array, ArrayLike, Floats, Integers

_SCALAR_TYPES = (int, float, np.int64, np.float64)


class QueryPlan:
    """A model, a configuration, and everything that is derived from the two and is cheap to derive again after a write.

    Each part is computed on first use with no lock, since threads that race compute equal values.
    In every method, X=None means the training rows, each excluded from its own neighbours.
    """

    __slots__ = (
        "_bound_predictor",
        "_fused_by_request",
        "_radius_spec",
        "_requests",
        "_variance_request",
        "_variants",
        "config",
        "fused_queries",
        "model",
    )

    def __init__(self, model: NeighborsModel, config: ModelConfig) -> None:
        self.model = model
        self.config = config
        self.fused_queries: dict[Method, FusedQuery | None] = {}
        self._requests: dict[Method, Request] = {}
        self._fused_by_request: dict[Request, FusedQuery | None] = {}
        self._variance_request: Request | None = None
        self._variants: dict[str, tuple[object, QueryPlan]] = {}
        self._radius_spec: WithinRadius | None = None
        self._bound_predictor: BoundPredictor | None = None

    def with_parameter(self, name: str, value: object) -> "QueryPlan":
        """Return the plan for a call that overrides one parameter, unless `value` is None. The latest is cached."""
        if value is None:
            return self
        cached = self._variants.get(name)
        if cached and type(cached[0]) is type(value) and cached[0] == value:
            return cached[1]
        plan = QueryPlan(self.model, self.config._replace(**{name: value}))  # type: ignore[arg-type]
        if type(value) in _SCALAR_TYPES:
            self._variants[name] = value, plan
        return plan

    def run(self, method: Method, X: ArrayLike, where: ArrayLike = None) -> Results:
        if X is None:  # leave-one-out has one row fewer, which may lower an automatic k
            return self.run_request(make_request(self.model, self.config, method, True), X, where)
        request = self._requests.get(method) or self._prepare_request(method)
        fused_query = self.fused_queries[method]
        if fused_query and where is None:
            rows = X
            if type(X) is not np.ndarray and type(X) is not list:
                rows = read_small_frame(X, self.model.training_set.names, fused_query.max_rows)
            if results := fused_query.run(rows):
                return results
        return self.run_request(request, X, where)

    def run_request(self, request: Request, X: ArrayLike, where: ArrayLike = None) -> Results:
        """Indices in the results count removed rows too: see `NeighborsModel.to_public_indices`."""
        row_filter = None if where is None else self._make_row_filter(where)
        return self.model.training_set.query(self._get_held_out_rows() if X is None else X, request, row_filter)

    def make_rule(self, is_leave_one_out: bool) -> NeighborRule:
        return make_model_rule(self.model, self.config, is_leave_one_out)

    def find_nearest(
        self, X: ArrayLike, n_neighbors: int | None, return_distance: bool, where: ArrayLike, return_ids: bool = False
    ) -> tuple[Floats, Array] | Array:
        """Return the result of `kneighbors`."""
        plan = self if n_neighbors is None else self.with_parameter("n_neighbors", n_neighbors)  # saves a frame
        results = plan.run("kneighbors" if return_distance else "indices", X, where)
        indices = results[-1]
        if return_ids or self.model.training_set.index.removed:
            indices = self.model.to_public_indices(indices, return_ids)
        return (results[0], indices) if return_distance else indices

    def find_within_radius(
        self, X: ArrayLike, where: ArrayLike, return_ids: bool = False
    ) -> tuple[Floats, Array, Integers]:
        """Return the concatenated distances and public indices or ids, and each query's number of neighbours."""
        training_set = self.model.training_set
        spec = self._radius_spec or self._prepare_radius_spec()
        row_filter = None if where is None else self._make_row_filter(where)
        queries = self._get_held_out_rows() if X is None else X
        rdist, indices, counts = training_set.query_radius(queries, spec, row_filter)
        if return_ids or training_set.index.removed:
            indices = self.model.to_public_indices(indices, return_ids)
        return training_set.space.distances(rdist, True), indices, counts

    def count_within_radius(self, X: ArrayLike) -> Integers:
        spec = self._radius_spec or self._prepare_radius_spec()
        return self.model.training_set.count_within(X, CountWithinRadius(max_rdist=spec.max_rdist, n_jobs=spec.n_jobs))

    def predict_proba(self, X: ArrayLike, where: ArrayLike) -> Floats | list[Floats]:
        probabilities = self.run("predict_proba", X, where)
        targets = self.model.targets
        return list(probabilities) if targets and targets.row_shape else probabilities[0]

    def predict_bounds(self, X: ArrayLike, levels: Levels, where: ArrayLike) -> Floats:
        """Return an array of shape (n_queries, n_levels), with a last axis for the outputs if y was 2-D."""
        if self._bound_predictor is None:
            self._bound_predictor = BoundPredictor(self.model, self.config)
        if where is not None and type(X) is not np.ndarray:
            X = frames.load_stream(X)  # a filtered call searches twice, and a stream can be read only once
        return self._bound_predictor.predict_bounds(self._run_cached_request, X, where, levels)

    def predict_variances(self, X: ArrayLike, where: ArrayLike = None) -> Results:
        """Return kriging's predictions, their variances and those variances' local factors."""
        if X is None:
            return self.run_request(self._make_variance_request(is_leave_one_out=True), X, where)
        if self._variance_request is None:
            self._variance_request = self._make_variance_request(is_leave_one_out=False)
        return self._run_cached_request(self._variance_request, X, where)

    def _make_variance_request(self, is_leave_one_out: bool) -> Request:
        return make_learned_request(self.model, self.config, self.make_rule(is_leave_one_out), "variances")

    def _run_cached_request(self, request: Request, X: ArrayLike, where: ArrayLike) -> Results:
        """As `run_request`, for a request that is kept as long as the plan, so that fusing it pays off."""
        if where is None and (type(X) is np.ndarray or type(X) is list):
            if request not in self._fused_by_request:
                self._fused_by_request[request] = self.model.training_set.make_fused_query(request)
            fused_query = self._fused_by_request[request]
            if fused_query and (results := fused_query.run(X)):
                return results
        return self.run_request(request, X, where)

    def _prepare_request(self, method: Method) -> Request:
        request = make_request(self.model, self.config, method, False)
        self.fused_queries[method] = self.model.training_set.make_fused_query(request)
        self._requests[method] = request  # last, since other threads take it to mean that both are ready
        return request

    def _prepare_radius_spec(self) -> WithinRadius:
        spec = self._radius_spec = make_radius_spec(self.model, self.config)
        return spec

    def _get_held_out_rows(self) -> HeldOut | None:
        """Return the training rows with their group and time constraints, or None if there are no constraints."""
        training_set, groups, times = self.model.training_set, self.model.metadata.groups, self.model.metadata.times
        if not (groups or times):
            return None
        indices = training_set.get_active_indices()
        conditions = [make_group_condition(groups.keys, indices)] if groups else []
        if times:
            conditions.append(make_time_condition(times.keys, times.keys.array[indices]))
        return HeldOut(indices, training_set.get_rows(), None, tuple(conditions))

    def _make_row_filter(self, where: ArrayLike) -> RowFilter:
        training_set, metadata = self.model.training_set, self.model.metadata
        training_set.check_filter_support()
        if type(where) is dict or (type(where) is not np.ndarray and isinstance(where, (Expression, Mapping))):
            return RowFilter(None, None, None, compile_where(where, metadata))
        if isinstance(where, ColumnReference):
            where.raise_not_compared()
        mask = read_mask(where, training_set.n_samples)
        if metadata.ids.are_explicit and frames.is_reordered(where, self.model.get_active_ids):
            raise ValueError("where is indexed by the model's ids in another order; pass where.loc[model.ids_]")
        index = training_set.index
        return RowFilter(index.removed.expand_mask(mask, index.n_samples) if index.removed else mask)
