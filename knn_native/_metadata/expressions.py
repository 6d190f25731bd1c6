"""Filter expressions for `where=`. They are immutable, and independent of any model."""

import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from typing import NoReturn

import numpy as np

from knn_native._columns.column import Column
from knn_native._columns.sources import read_distinct_texts
from knn_native._columns.tables import is_scalar
from knn_native._metadata.key_ranges import Operator
from knn_native._metadata.values import KIND_NAMES, read_operands, read_values, to_array
from knn_native._types import ArrayLike, Floats
from knn_native._validation.limits import MAX_COMPARISONS, MAX_EXPRESSION_DEPTH

_PARENTHESES_ADVICE = 'Put each comparison in parentheses, as in (col("a") > 1) & (col("b") == True)'


class Expression:
    """A condition on the training rows, to pass as `where`. `col`, `row_id` and `within_km` create them.

    Combine expressions with `&` (and), `|` (or) and `~` (not). As in SQL, a comparison with a missing value passes
    no row, even when it is negated.

    Examples
    --------
    >>> from knn_native import col
    >>> (col("year") >= 2020) & ~col("seller").is_null()
    (col('year') >= 2020) & ~col('seller').is_null()
    """

    __slots__ = ()
    __array_ufunc__ = None  # NumPy defers to the reflected operator, instead of applying it to each element
    __pandas_priority__ = 10_000
    comparison_count = 1
    depth = 1

    def __and__(self, other: "Expression") -> "Expression":
        return Combination(False, (self, other))

    def __or__(self, other: "Expression") -> "Expression":
        return Combination(True, (self, other))

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Expression":
        return Negation(self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a filter expression has no truth value: use &, | and ~ instead of and, or, not and chained comparisons"
        )

    def _format_operand(self) -> str:
        """Return the `repr` of this expression as an operand of &, | or ~."""
        return repr(self)


class Negation(Expression):
    __slots__ = ("comparison_count", "depth", "operand")

    def __init__(self, operand: Expression) -> None:
        self.operand = operand
        self.comparison_count = operand.comparison_count
        self.depth = operand.depth

    def __invert__(self) -> Expression:
        return self.operand

    def __repr__(self) -> str:
        return f"~{self.operand._format_operand()}"


class Combination(Expression):
    """A chain of one operator is flat, so only alternating operators add depth."""

    __slots__ = ("comparison_count", "depth", "is_any", "operands")

    def __init__(self, is_any: bool, operands: Iterable[object]) -> None:
        self.is_any = is_any
        self.operands: list[Expression] = []
        self.comparison_count = self.depth = 0
        for operand in operands:
            if not isinstance(operand, Expression):
                raise TypeError(
                    f"& and | take two filter expressions, not {reprlib.repr(operand)}. {_PARENTHESES_ADVICE}"
                )
            self.comparison_count += operand.comparison_count
            if isinstance(operand, Combination) and operand.is_any == is_any:
                self.operands += operand.operands
                self.depth = max(self.depth, operand.depth)
            else:
                self.operands.append(operand)
                self.depth = max(self.depth, operand.depth + 1)
        if self.comparison_count > MAX_COMPARISONS:
            raise ValueError(
                f"the filter has {self.comparison_count:,} comparisons, and the limit is {MAX_COMPARISONS:,}. "
                "To test for many values, use is_in"
            )
        if self.depth > MAX_EXPRESSION_DEPTH:
            raise ValueError(
                f"the filter nests & and | {self.depth} levels deep, and the limit is {MAX_EXPRESSION_DEPTH}"
            )

    def __repr__(self) -> str:
        return (" | " if self.is_any else " & ").join(operand._format_operand() for operand in self.operands)

    def _format_operand(self) -> str:
        return f"({self!r})"


def _format_value(value: object) -> str:
    return reprlib.repr(to_array(value.take(slice(10))).tolist() if isinstance(value, Column) else value)


class Comparison(Expression):
    __slots__ = ("column", "operator", "value")

    def __init__(self, column: "ColumnReference", operator: Operator, value: ArrayLike) -> None:
        """`self.value` is a scalar, or a `Column` with an entry for each query."""
        self.column = column
        self.operator = operator
        self.value = value
        if type(value) in (int, float, str):
            return
        if isinstance(value, Expression | ColumnReference):
            raise TypeError(f"{column!r} must be compared with values, not with {value!r}. {_PARENTHESES_ADVICE}")
        if isinstance(value, Set | Mapping | Iterator):
            raise TypeError(
                f"{column!r} must be compared with a value, or a sequence with one for each query, not with a "
                f"{type(value).__name__}. To allow any of several values, use is_in"
            )
        if not is_scalar(value):
            self.value = read_operands(value, repr(column))

    def __repr__(self) -> str:
        return f"{self.column!r} {self.operator} {_format_value(self.value)}"

    def _format_operand(self) -> str:
        return f"({self!r})"


def _read_members(source: ArrayLike, name: str) -> Column:
    members = read_operands(source, name)
    return members.drop_unused_entries() if members.has_dictionary else members


class Membership(Expression):
    __slots__ = ("column", "members")

    def __init__(self, column: "ColumnReference", members: ArrayLike) -> None:
        if isinstance(members, Set | Mapping | Iterator) or type(members).__name__ == "dict_values":
            members = list(members)
        elif is_scalar(members):
            raise TypeError(f"{column!r}.is_in takes a collection of values, not {reprlib.repr(members)}")
        self.column = column
        self.members = read_distinct_texts(members) or _read_members(members, f"the values of {column!r}")

    def __repr__(self) -> str:
        return f"{self.column!r}.is_in({_format_value(self.members)})"


class IsNull(Expression):
    __slots__ = ("column",)

    def __init__(self, column: "ColumnReference") -> None:
        self.column = column

    def __repr__(self) -> str:
        return f"{self.column!r}.is_null()"


class WithinDistance(Expression):
    __slots__ = ("center_latitudes", "center_longitudes", "km", "latitude", "longitude")

    def __init__(self, latitude: Hashable, longitude: Hashable, center: ArrayLike, km: ArrayLike) -> None:
        if is_scalar(center) or isinstance(center, Set | Mapping) or len(center) != 2:
            raise TypeError(f"center must be a pair (latitude, longitude), not {reprlib.repr(center)}")
        if getattr(center, "ndim", 1) > 1:  # with two queries, its rows could be either points or coordinates
            raise TypeError("center must be a pair (latitudes, longitudes), not a table; pass its two columns")
        if isinstance(center, list) and all(isinstance(item, list | tuple) and len(item) == 2 for item in center):
            raise TypeError(
                f"center is {center!r}, which could be two points, or their latitudes and their longitudes. Pass the "
                "tuple (latitudes, longitudes)"
            )
        self.latitude = col(latitude)
        self.longitude = col(longitude)
        center_latitude, center_longitude = center
        arrays = (
            _read_numbers(center_latitude, "the latitude of center", -90, 90),
            _read_numbers(center_longitude, "the longitude of center", -360, 360),
            _read_numbers(km, "km", 0, np.inf),
        )
        lengths = set(map(len, arrays))
        if len(lengths - {1}) > 1:
            raise ValueError(
                f"center and km must have equally many values, not {' and '.join(map(str, sorted(lengths - {1})))}"
            )
        if len(lengths) > 1:
            arrays = tuple(map(np.ascontiguousarray, np.broadcast_arrays(*arrays)))  # type: ignore[assignment]
        self.center_latitudes, self.center_longitudes, self.km = arrays

    def __repr__(self) -> str:
        latitudes, longitudes, km = (
            reprlib.repr(array.item() if len(array) == 1 else array[:10].tolist())
            for array in (self.center_latitudes, self.center_longitudes, self.km)
        )
        return (
            f"within_km({self.latitude.name!r}, {self.longitude.name!r}, center=({latitudes}, {longitudes}), km={km})"
        )


def _read_numbers(source: ArrayLike, name: str, low: float, high: float) -> Floats:
    """Return one number or several, with NaN for a missing one."""
    if isinstance(source, int | float) and not isinstance(source, bool) and low <= source <= high:
        return np.array([source], np.float64)
    column = read_values(np.reshape(source, 1) if is_scalar(source) else source, name, allows_missing=True)
    if not column.has_numbers:
        raise TypeError(f"{name} must be numbers, not {KIND_NAMES[column.kind]}")
    numbers = column.to_floats()
    is_outside = (numbers < low) | (numbers > high)
    if is_outside.any():
        raise ValueError(f"{name} must be in [{low}, {high}], got {numbers[is_outside][0]}")
    return numbers


class ColumnReference:
    """An attribute, or the ids. Comparing it with `==`, `!=`, `<`, `<=`, `>` or `>=` gives an `Expression`."""

    __slots__ = ("is_id", "label", "name")
    __array_ufunc__ = None
    __pandas_priority__ = 10_000

    def __init__(self, name: Hashable, is_id: bool = False, label: str = "col({!r})") -> None:
        """`label` formats `name` for error messages."""
        self.name = name
        self.is_id = is_id
        self.label = label

    def __repr__(self) -> str:
        return self.label.format(self.name)

    def __eq__(self, value: ArrayLike) -> Expression:  # type: ignore[override]
        return Comparison(self, "==", value)

    def __ne__(self, value: ArrayLike) -> Expression:  # type: ignore[override]
        return Comparison(self, "!=", value)

    def __lt__(self, value: ArrayLike) -> Expression:
        return Comparison(self, "<", value)

    def __le__(self, value: ArrayLike) -> Expression:
        return Comparison(self, "<=", value)

    def __gt__(self, value: ArrayLike) -> Expression:
        return Comparison(self, ">", value)

    def __ge__(self, value: ArrayLike) -> Expression:
        return Comparison(self, ">=", value)

    def is_in(self, values: ArrayLike) -> Expression:
        """Pass the rows that have any of `values`, one collection for all the queries. Missing ones are ignored."""
        return Membership(self, values)

    def is_null(self) -> Expression:
        """Pass the rows whose value is missing."""
        return IsNull(self)

    def raise_not_compared(self, *_: object) -> NoReturn:
        raise TypeError(f"{self!r} is a column, not a condition. {_PARENTHESES_ADVICE}")

    __and__ = __or__ = __rand__ = __ror__ = __invert__ = __bool__ = raise_not_compared


def col(name: Hashable) -> ColumnReference:
    """Refer to an attribute of the training rows, in a filter expression.

    Parameters
    ----------
    name : str
        A key of the `attributes` that were passed to `fit`.

    Returns
    -------
    column : column reference
        `==`, `!=`, `<`, `<=`, `>` and `>=` compare it with one value for all the queries, or with a sequence that has
        one for each. `is_in(values)` takes one collection for all, and ignores missing values in it. `is_null()` passes
        the rows whose value is missing.

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor, col
    >>> model = KNeighborsRegressor(1).fit([[0], [1], [2]], [10, 20, 30], attributes={"year": [2021, 2024, None]})
    >>> model.predict([[2], [2]], where=col("year") < [2022, 2025]).tolist()
    [10.0, 20.0]
    """
    if not isinstance(name, Hashable):
        raise TypeError(f"col takes the name of one attribute, not {reprlib.repr(name)}")
    return ColumnReference(name)


def row_id() -> ColumnReference:
    """Refer to the ids of the training rows, in a filter expression.

    Returns
    -------
    column : column reference
        It has the same operations as the result of `col`.

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor, row_id
    >>> model = KNeighborsRegressor(1).fit([[0], [1], [2]], [10, 20, 30], ids=["a", "b", "c"])
    >>> model.predict([[0]], where=~row_id().is_in(["a", "b"])).tolist()
    [30.0]
    """
    return ColumnReference(None, is_id=True, label="row_id()")


def within_km(latitude: Hashable, longitude: Hashable, *, center: ArrayLike, km: ArrayLike) -> Expression:
    """Pass the training rows that are at most `km` from `center`, on a sphere of radius 6,371.0088 km.

    Parameters
    ----------
    latitude, longitude : str
        The names of two numeric attributes, in degrees. A row whose latitude is outside [-90, 90], or whose longitude
        is outside [-360, 360], has no position, and is treated as a missing value.
    center : tuple of (latitude, longitude)
        Each is one number for all the queries, or a sequence with one for each.
    km : float or array-like of shape (n_queries,)

    Returns
    -------
    expression : Expression

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor, within_km
    >>> positions = {"lat": [51.50, 48.86], "lon": [-0.12, 2.35]}
    >>> model = KNeighborsRegressor(1).fit([[0], [1]], [10, 20], attributes=positions)
    >>> model.predict([[0]], where=within_km("lat", "lon", center=(48.85, 2.34), km=2)).tolist()
    [20.0]
    """
    return WithinDistance(latitude, longitude, center, km)
