"""Fitted attributes that are read from the fitted model, and yet can be set and deleted as scikit-learn's can."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

T = TypeVar("T")
ASSIGNED = "_assigned"  # the estimator's attribute that stores user-assigned values; a deleted name holds ()


class fitted_attribute(Generic[T]):
    """Like `property`. A value that the user sets is reported in place of the fitted one, until the next fit."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter = getter
        self._name = getter.__name__
        self.__doc__ = getter.__doc__

    @overload
    def __get__(self, estimator: None, owner: type) -> Self: ...
    @overload
    def __get__(self, estimator: object, owner: type) -> T: ...
    def __get__(self, estimator: Any, owner: type) -> Any:
        if estimator is None:
            return self
        assigned_value = vars(estimator).get(ASSIGNED, {}).get(self._name)
        if assigned_value == ():
            raise AttributeError(f"{type(estimator).__name__!r} object has no attribute {self._name!r}")
        return self._getter(estimator) if assigned_value is None else assigned_value[0]

    def __set__(self, estimator: Any, value: T | None) -> None:
        estimator._assign_attribute(self._name, (value,))

    def __delete__(self, estimator: Any) -> None:
        self.__get__(estimator, type(estimator))
        estimator._assign_attribute(self._name, ())
