from collections.abc import Callable
from typing import Any, Generic, TypeVar

from knn_native._types import Array, ArrayLike

PlanT = TypeVar("PlanT")

class CachedPlan(Generic[PlanT]):
    @property
    def plan(self) -> PlanT: ...
    def __init__(self, estimator: object, names: tuple[str, ...], make_plan: Callable[[], PlanT]) -> None: ...
    def matches(self, estimator: object) -> bool: ...
    def run_fused(self, estimator: object, method: str, rows: ArrayLike) -> tuple[Array, ...] | None: ...

class FusedQuery:
    @property
    def max_rows(self) -> int: ...
    def __init__(
        self,
        *,
        kernels: object,
        searcher: object,
        transform: object,
        neighbors_class: type,
        max_rows: int,
        feature_count: int,
        max_raw_value: float,
        max_value: float,
        spec: object,
        fetch_count: int,
        tie_factor: float,
        cost_per_query: float,
        budget_per_query: float,
        extra_budget: float,
        search_over_budget: Callable[[Any], object],
        reducer: Callable[[Any, Any], tuple[Array, ...]],
        row_reducer: Callable[[list[float] | None, list[float]], float | None] | None,
        to_distances: Callable[[Array], Array],
    ) -> None: ...
    def run(self, rows: ArrayLike) -> tuple[Array, ...] | None: ...
