"""Issues warnings that are attributed to the user's code."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Their frames lie between the caller and this package: `set_output` wrappers, `fit_transform` and meta-estimators.
_WRAPPER_MODULES = ("sklearn.", "joblib.")


def _is_library_frame(frame: FrameType) -> bool:
    module_name = str(frame.f_globals.get("__name__"))
    return frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY) or module_name.startswith(_WRAPPER_MODULES)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the innermost stack frame outside this package and scikit-learn, however deep the call is."""
    frame: FrameType | None = sys._getframe()
    stack_level = 1
    while frame is not None and _is_library_frame(frame):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, category, stacklevel=stack_level)
