"""Uses scikit-learn's exception classes if the program has imported them, without importing them itself."""

import sys
from typing import NoReturn

from knn_native._utils.warnings import warn_caller


class NotFittedError(ValueError, AttributeError):
    """Raised in place of scikit-learn's, when that is not loaded."""


def raise_not_fitted(estimator_name: str) -> NoReturn:
    error_class = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", NotFittedError)
    raise error_class(f"This {estimator_name} instance is not fitted yet. Call 'fit' before using it.")


def warn_of_column_vector() -> None:
    category = getattr(sys.modules.get("sklearn.exceptions"), "DataConversionWarning", UserWarning)
    warn_caller("A column-vector y was passed when a 1d array was expected. Use y.ravel().", category)
