"""Exact k-nearest neighbours: the textbook answer, bit for bit, from vectorised and threaded kernels."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, TypedDict

from knn_native import _migration, _native
from knn_native._native.threads import choose_thread_count as _choose_thread_count
from knn_native._version import __version__

if TYPE_CHECKING:
    from knn_native import reference
    from knn_native._estimators.classifier import KNeighborsClassifier
    from knn_native._estimators.graph_functions import kneighbors_graph, radius_neighbors_graph
    from knn_native._estimators.neighbors import NearestNeighbors
    from knn_native._estimators.radius_predictors import RadiusNeighborsClassifier, RadiusNeighborsRegressor
    from knn_native._estimators.regressor import KNeighborsRegressor
    from knn_native._estimators.tabular import TabularClassifier, TabularRegressor
    from knn_native._estimators.training_rows import TrainingRows
    from knn_native._estimators.trees import BallTree, KDTree
    from knn_native._explain.explanation import Explanation
    from knn_native._load import load
    from knn_native._metadata.expressions import Expression, col, row_id, within_km
    from knn_native._sklearn.imputer import KNNImputer as KNNImputer
    from knn_native._sklearn.outliers import LocalOutlierFactor as LocalOutlierFactor
    from knn_native._sklearn.transformers import KNeighborsTransformer as KNeighborsTransformer
    from knn_native._sklearn.transformers import RadiusNeighborsTransformer as RadiusNeighborsTransformer

# The four that need scikit-learn are left out, so that `import *` works without it.
__all__ = [
    "BallTree",
    "Explanation",
    "Expression",
    "KDTree",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "TabularClassifier",
    "TabularRegressor",
    "TrainingRows",
    "__version__",
    "build_info",
    "col",
    "kneighbors_graph",
    "load",
    "radius_neighbors_graph",
    "reference",
    "row_id",
    "within_km",
]

# Each is imported on first use, so that a service or a command waits only for what it needs.
_MODULES = {
    "_estimators.regressor": ("KNeighborsRegressor",),
    "_estimators.classifier": ("KNeighborsClassifier",),
    "_estimators.neighbors": ("NearestNeighbors",),
    "_estimators.radius_predictors": ("RadiusNeighborsRegressor", "RadiusNeighborsClassifier"),
    "_estimators.training_rows": ("TrainingRows",),
    "_estimators.trees": ("KDTree", "BallTree"),
    "_estimators.graph_functions": ("kneighbors_graph", "radius_neighbors_graph"),
    "_explain.explanation": ("Explanation",),
    "_load": ("load",),
    "_metadata.expressions": ("Expression", "col", "row_id", "within_km"),
    "_sklearn.imputer": ("KNNImputer",),
    "_sklearn.transformers": ("KNeighborsTransformer", "RadiusNeighborsTransformer"),
    "_sklearn.outliers": ("LocalOutlierFactor",),
    "_estimators.tabular": ("TabularRegressor", "TabularClassifier"),
    "reference": ("reference",),
}
# Version 0.2.0 used these names in pickles of the models that the command line of version 0.1.0 had fitted.
_PICKLED_ALIASES = {"_EncodedRegressor": "KNeighborsRegressor", "_EncodedClassifier": "KNeighborsClassifier"}
_MODULE_BY_NAME = {name: module for module, names in _MODULES.items() for name in names}
_migration.register_old_names(sys.modules[__name__])


class _BuildInfo(TypedDict):
    version: str
    isa: str
    available_isas: list[str]
    openmp: bool
    threads: int


def build_info() -> _BuildInfo:
    """Describe the compiled code that is in use.

    Returns
    -------
    info : dict
        The `version`, the instruction set in use (`isa`), those that this CPU can run (`available_isas`), whether
        the build has `openmp`, and the default number of `threads`.

    Examples
    --------
    >>> from knn_native import build_info
    >>> build_info()["isa"] in build_info()["available_isas"]
    True
    """
    return {
        "version": __version__,
        "isa": _native.ISA,
        "available_isas": list(_native.AVAILABLE_ISAS),
        "openmp": _native.kernels.OPENMP,
        "threads": _choose_thread_count(None),
    }


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        name = _PICKLED_ALIASES.get(name, name)
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_MODULE_BY_NAME[name]}")
        globals()[name] = value = module if name == "reference" else getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
