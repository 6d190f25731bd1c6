"""The gradient boosting peers, each with its defaults and its own support for categories."""

from collections.abc import Callable
from typing import Any, NamedTuple

import catboost
import lightgbm
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

MAX_CATEGORIES = 255  # of scikit-learn's boosting


class Peer(NamedTuple):
    model: Any
    convert: Callable[[pd.DataFrame], pd.DataFrame]  # a raw table to the peer's input; it is not timed


def _list_text_columns(X: pd.DataFrame) -> list[str]:
    return list(X.select_dtypes(exclude=["number", "bool"]).columns)


def _make_categorical_converter(X: pd.DataFrame, max_categories: int | None) -> Callable[[pd.DataFrame], pd.DataFrame]:
    """Categories beyond the `max_categories` most frequent in X become missing values."""
    dtypes = {
        name: pd.CategoricalDtype(X[name].value_counts().index[:max_categories].astype(object))
        for name in _list_text_columns(X)
    }

    def convert_frame(frame: pd.DataFrame) -> pd.DataFrame:
        columns = {
            name: frame[name].where(frame[name].isin(dtype.categories)).astype(dtype) for name, dtype in dtypes.items()
        }
        return frame.assign(**columns)

    return convert_frame


def make_catboost(X: pd.DataFrame, is_regression: bool) -> Peer:
    names = _list_text_columns(X)
    model_class = catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier

    def convert_frame(frame: pd.DataFrame) -> pd.DataFrame:
        """CatBoost refuses a missing category, so it becomes a category of its own."""
        return frame.assign(**{name: frame[name].astype(object).fillna("nan").astype(str) for name in names})

    return Peer(model_class(verbose=0, allow_writing_files=False, cat_features=names), convert_frame)


def make_lightgbm(X: pd.DataFrame, is_regression: bool) -> Peer:
    model_class = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
    return Peer(model_class(verbose=-1), _make_categorical_converter(X, None))


def make_histogram_boosting(X: pd.DataFrame, is_regression: bool) -> Peer:
    model_class = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    return Peer(model_class(random_state=0), _make_categorical_converter(X, MAX_CATEGORIES))
