"""Opens a saved model."""

from importlib import import_module
from typing import TYPE_CHECKING, Literal, TypeAlias, overload

from knn_native._estimators.base import EstimatorT, restore_estimator
from knn_native._io import archive
from knn_native._model.saved_fields import check_header
from knn_native._native import in_default_float_mode
from knn_native._validation.parameters import check_boolean, check_choice

if TYPE_CHECKING:
    from knn_native._estimators.classifier import KNeighborsClassifier
    from knn_native._estimators.neighbors import NearestNeighbors
    from knn_native._estimators.regressor import KNeighborsRegressor
    from knn_native._estimators.tabular import TabularClassifier, TabularRegressor

Model: TypeAlias = (
    "KNeighborsRegressor | KNeighborsClassifier | NearestNeighbors | TabularRegressor | TabularClassifier"
)
SAVED_NAMES = (
    "KNeighborsRegressor",
    "KNeighborsClassifier",
    "NearestNeighbors",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsClassifier",
    "KNeighborsTransformer",
    "RadiusNeighborsTransformer",
    "LocalOutlierFactor",
    "TabularRegressor",
    "TabularClassifier",
)


@overload
def load(path: archive.PathOrFile, *, mmap_mode: Literal["r"] | None = None, verify: bool = True) -> Model: ...
@overload
def load(
    path: archive.PathOrFile, *, expected: type[EstimatorT], mmap_mode: Literal["r"] | None = None, verify: bool = True
) -> EstimatorT: ...
@in_default_float_mode
def load(
    path: archive.PathOrFile,
    *,
    expected: type[EstimatorT] | None = None,
    mmap_mode: Literal["r"] | None = None,
    verify: bool = True,
) -> "Model | EstimatorT":
    """Open the estimator that `save` wrote. Its index is rebuilt, unless the file has one that suits this CPU.

    Parameters
    ----------
    path : str, path-like or binary file object
        A file object is read from its position to the end of the model, and is left open.
    expected : estimator class or None
        If it is given, a file that holds another class is a `TypeError`, and type checkers know the result's class.
    mmap_mode : "r" or None
        With "r", a file that was saved with `index=True` is mapped read-only, so that all the processes that map it
        share its memory. Writes to the model go to private memory. Any other file is read as usual. It needs a path.
    verify : bool, default=True
        False skips the checksum and, for a file with an index, every check that takes a pass over the rows. Use it
        only for a file that has already been loaded with `verify=True`: a damaged one may then crash the process.

    Returns
    -------
    model : fitted estimator

    Raises
    ------
    ValueError
        If the file is truncated, altered, from a newer version, or not a model, or if any saved value is invalid.

    Examples
    --------
    >>> from knn_native import KNeighborsRegressor, load
    >>> KNeighborsRegressor(1).fit([[0], [1]], [10, 20]).save("model.knn")
    >>> load("model.knn", expected=KNeighborsRegressor)
    KNeighborsRegressor(n_neighbors=1)
    """
    check_choice(mmap_mode, "mmap_mode", (None, "r"))
    check_boolean(verify, "verify")
    contents = archive.read(path, should_map=mmap_mode == "r", verify=verify)
    try:
        check_header(contents, SAVED_NAMES)
        contents["is_trusted"] = not verify and "index" in contents  # this replaces any value in the file
        model: Model = restore_estimator(getattr(import_module("knn_native"), contents["estimator"]), contents)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise ValueError(f"{archive.describe_file(path)} does not hold a whole knn_native model: {problem}") from error
    if expected and not isinstance(model, expected):
        raise TypeError(f"{archive.describe_file(path)} holds a {type(model).__name__}, not a {expected.__name__}")
    return model
