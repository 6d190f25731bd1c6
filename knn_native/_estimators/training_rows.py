"""`get_rows`, which returns training rows in the form that `partial_fit` takes."""

from collections.abc import Hashable, Iterator, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from knn_native._columns.frames import Names
from knn_native._columns.objects import make_object_array
from knn_native._columns.sources import list_values, read_column
from knn_native._columns.tables import is_scalar
from knn_native._estimators.base import BaseEstimator
from knn_native._metadata.ids import read_ids
from knn_native._metadata.key_column import KeyColumn
from knn_native._metadata.values import to_array
from knn_native._model.model import NeighborsModel
from knn_native._native import in_default_float_mode
from knn_native._sparse import SparseRows
from knn_native._types import Array, ArrayLike, Floats, Integers

if TYPE_CHECKING:
    from knn_native._tabular.table_model import TableModel


class TrainingRows(NamedTuple):
    """Copies of some training rows, as `get_rows` returns them. The fields are named as in `partial_fit`.

    Parameters
    ----------
    X : ndarray, SciPy CSR matrix, or dict of ndarrays
        The features before any scaling. They are sparse if the model stores them sparse. A tabular model gives a dict
        of its raw columns, without those that it dropped and did not store.
    y : ndarray or None
        The targets or labels as they were given. It is None if the model has none.
    attributes : dict of ndarrays
        It is empty if the model has none. Booleans are returned as 0 and 1, UUIDs as text, and zoned dates in UTC.
    groups, times, row_weight : ndarray or None
        Each is None if the model has none.

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> rows = KNeighborsRegressor(1).fit([[0], [1]], [10, 20], groups=["a", "b"]).get_rows(1)
    >>> rows.y.tolist(), rows.groups.tolist(), rows.times
    ([20.0], ['b'], None)
    """

    X: Any
    y: Any
    attributes: dict[Hashable, Array]
    groups: Array | None = None
    times: Array | None = None
    row_weight: Floats | None = None


TrainingRows.__module__ = "knn_native"  # where pickles find it


class NamedArray(np.ndarray[Any, Any]):
    """Rows with the names of their `columns`, so that a model that was fitted on a data frame accepts them silently."""

    columns: Names | None = None

    def __array_finalize__(self, source: Any) -> None:
        columns = getattr(source, "columns", None)
        self.columns = columns if columns and self.shape[1:] == (len(columns),) else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """A reduction to one value gives a scalar, as for a plain array."""
        return array[()] if not array.ndim else super().__array_wrap__(array, context)


def _list_ids(source: ArrayLike) -> list[Any]:
    if isinstance(source, Set | Iterator):
        source = list(source)
    try:
        return list_values(read_column([source] if is_scalar(source) else source))
    except TypeError as error:
        raise TypeError(f"ids must be an id, or a list or 1-D array of integers or text: {error}") from None


def _find_row_indices(model: NeighborsModel, source: ArrayLike) -> tuple[Array, Integers]:
    """Return the ids in `source`, which may repeat, and the index of each one's active row."""
    id_list = _list_ids(source)
    if not id_list:
        no_indices = np.empty(0, np.int64)
        return no_indices, no_indices
    position_by_id = {row_id: position for position, row_id in enumerate(dict.fromkeys(id_list))}
    distinct_ids = read_ids(list(position_by_id))
    indices = model.metadata.ids.find_indices(distinct_ids, model.training_set.index.removed)
    if unknown_ids := distinct_ids[indices < 0].tolist():
        suffix = f", nor {len(unknown_ids) - 1:,} of the others" if len(unknown_ids) > 1 else ""
        raise ValueError(f"the model has no row with the id {unknown_ids[0]!r}{suffix}")
    positions = [position_by_id[row_id] for row_id in id_list]
    return distinct_ids[positions], indices[positions]


def _take_key_values(key_column: KeyColumn, indices: Integers) -> Array:
    """`datetime64` has no time zone, so zoned dates are objects."""
    column = key_column.to_column(indices)
    is_zoned = column.kind == "date" and column.type.is_zoned
    return make_object_array(list_values(column)) if is_zoned else to_array(column)


def _take_rows(model: NeighborsModel, indices: Integers, X: Any) -> TrainingRows:
    targets, metadata = model.targets, model.metadata
    return TrainingRows(
        X=X,
        y=None if targets is None else targets.decode(targets.values[indices]),
        attributes={name: _take_key_values(column, indices) for name, column in metadata.attributes.items()},
        groups=None if metadata.groups is None else _take_key_values(metadata.groups, indices),
        times=None if metadata.times is None else _take_key_values(metadata.times, indices),
        row_weight=None if metadata.weights is None else metadata.weights.array[indices],
    )


def _take_features(model: NeighborsModel, indices: Integers) -> Any:
    rows = model.training_set.take(indices)
    names = None if model.is_encoded else model.training_set.names
    X: Any
    if isinstance(rows, SparseRows):
        try:
            from scipy.sparse import csr_matrix
        except ImportError:
            raise ImportError("sparse rows are returned as a SciPy matrix: pip install scipy") from None
        X = csr_matrix((rows.values, rows.columns, rows.starts), shape=rows.shape)
    else:
        X = rows.view(NamedArray) if names else rows
    if names:
        X.columns = names
    return X


def _take_table_rows(table_model: "TableModel", source: ArrayLike) -> TrainingRows:
    from knn_native._tabular.log_targets import take_originals

    model, schema = table_model.model, table_model.schema
    assert model.targets
    ids, indices = _find_row_indices(model, source)
    rows = _take_rows(model, indices, X=None)
    # `partial_fit` reads the metadata that `fit` got by name from X, even if those columns are not features.
    metadata_columns = dict(table_model.metadata_columns or {})
    columns = {str(name): rows.attributes[name].copy() for name in metadata_columns.pop("attributes", ())}
    for keyword, name in metadata_columns.items():
        columns[str(name)] = ids if keyword == "ids" else getattr(rows, keyword).copy()
    for field, cells in zip(schema.fields, np.asarray(model.take_inputs(indices)).T, strict=True):
        if field.name not in columns:  # a cell may be less exact than the metadata, as for an integer above 2**53
            columns[field.name] = field.decode_column(cells)
    return rows._replace(
        X={name: columns[name] for name in schema.input_names if name in columns},
        y=take_originals(model.targets, indices) if table_model.is_log else rows.y,
    )


@in_default_float_mode
def get_rows(self: BaseEstimator[Any], ids: ArrayLike) -> TrainingRows:
    """Return copies of the training rows with these ids, in that order.

    Passing the fields and the ids to `partial_fit` stores the same values again, so a row can be read, edited and
    replaced. Pass `row_weight` too if the model has row weights, since a row that is written without it gets 1.

    Parameters
    ----------
    ids : an id, or a list or array of them
        One id gives a table of one row, and a repeated id repeats its row. An unknown or removed id is an error.

    Returns
    -------
    rows : TrainingRows
        A named tuple of `X`, `y`, `attributes`, `groups`, `times` and `row_weight`.

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor
    >>> model = KNeighborsRegressor(1).fit([[0], [1]], [10, 20], ids=["a", "b"], attributes={"year": [2021, 2024]})
    >>> rows = model.get_rows(["b"])
    >>> rows.X.tolist(), rows.y.tolist(), rows.attributes["year"].tolist()
    ([[1.0]], [20.0], [2024])
    >>> model.partial_fit(rows.X, rows.y + 5, ids=["b"], attributes=rows.attributes).predict_one([1])
    25.0
    """
    model = self._get_model()
    if not isinstance(model, NeighborsModel):
        return _take_table_rows(model, ids)
    _, indices = _find_row_indices(model, ids)
    return _take_rows(model, indices, _take_features(model, indices))
