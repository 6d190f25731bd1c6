"""The base class of regression targets and class labels."""

from abc import ABC, abstractmethod
from typing import Any

from knn_native._search.removed import RemovedRows
from knn_native._types import Array, Floats, Integers
from knn_native._utils.append_buffer import AppendBuffer


class Targets(ABC):
    """Immutable targets. `values` has one number per training row, or one row of numbers for several outputs.

    A `neighbors` parameter holds the values of each query's neighbours, nearest first.
    """

    n_classes: int  # over all the outputs

    def __init__(self, buffer: AppendBuffer) -> None:
        self.buffer = buffer
        self.values = buffer.array
        self.row_shape = self.values.shape[1:]
        self.n_outputs = self.row_shape[0] if self.row_shape else 1

    def check_outputs(self, other: "Targets") -> None:
        if other.row_shape != self.row_shape:
            raise ValueError(
                f"each row of y has the shape {other.row_shape}, expected {self.row_shape} as in the first fit"
            )

    def predict(self, weights: Floats | None, neighbors: Array) -> tuple[Array]:
        return (self.decode(self.estimate(weights, neighbors)),)

    def to_canonical(self) -> "Targets":
        """Return targets whose `values` are those of a fresh fit, whatever writes produced them."""
        return self

    @abstractmethod
    def handle_empty_queries(self, reason: str, positions: Integers, results: tuple[Array, ...]) -> tuple[Array, ...]:
        """Warn or raise because the queries at `positions` have no neighbours. `reason` ends the message."""

    @abstractmethod
    def estimate(self, weights: Floats | None, neighbors: Array) -> Array:
        """Return each query's prediction, encoded like `values`."""

    @abstractmethod
    def decode(self, values: Array) -> Array:
        """Convert encoded `values` to the representation of the y that was fitted."""

    @abstractmethod
    def compute_losses(self, estimates: Array, indices: Integers) -> Floats:
        """Return the loss of each of several `estimates` for the training rows at `indices`."""

    @abstractmethod
    def with_appended(self, other: Any) -> "Targets": ...

    @abstractmethod
    def with_removed(
        self, indices: Integers, removed: RemovedRows, kept_classes: list[Array] | None = None
    ) -> "Targets":
        """Return targets whose range or classes exclude `indices`, which are in `removed`. `values` keeps all rows."""

    @abstractmethod
    def take(self, indices: Integers) -> "Targets": ...

    @abstractmethod
    def summarize(self) -> "Targets":
        """Return a few rows with the same range or classes. Concatenated shard summaries summarise all shards."""

    @abstractmethod
    def recode(self, other: Any, values: Array) -> Array:
        """Convert `values` from the encoding of `other`, such as a shard's targets, to this encoding."""

    @abstractmethod
    def serialize(self) -> dict[str, object]:
        """Return the targets' entries for a saved file."""
