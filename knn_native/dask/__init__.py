"""The three estimators over Dask arrays and data frames, with one index, a shard, for each block of training rows.

`index` makes the shards one `NeighborIndex`, `tasks` is what runs on the workers, `blocks` reads Dask's collections,
`graphs` and `row_order` keep the rows of X and y paired, and `placement` keeps searches beside their shards.
May import `_estimators` and the layers below it.
"""

from importlib.util import find_spec

if find_spec("dask") is None:
    raise ImportError('knn_native.dask needs Dask: in the source folder, pip install ".[dask]"')

from knn_native._migration import ShardedCorpus as _ShardedCorpus  # noqa: F401
from knn_native.dask.estimators import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from knn_native.dask.tasks import Shard as Shard

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"]

KNeighborsClassifier.__module__ = KNeighborsRegressor.__module__ = NearestNeighbors.__module__ = __name__
