"""The estimators that build on scikit-learn's base classes: the graph transformers, outlier detection and imputation.

They need the `sklearn` extra, and are imported on first use. May import `_estimators` and the layers below it.
"""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError("the transformers, LocalOutlierFactor and KNNImputer need scikit-learn: pip install scikit-learn")
