"""Opens the pickles of version 0.1.0, which name private modules and classes that no longer exist.

Each old name is bound to a placeholder that only stores what was pickled. The estimator's `__setstate__` then calls
`migrate` on the placeholder of its fitted state, which converts that to the contents of a saved file.
"""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, Self


class _Fields(tuple[Any, ...]):
    """A named tuple."""

    def __new__(cls, *fields: object) -> Self:
        return super().__new__(cls, fields)


def _to_dict(keys: str, fields: _Fields | None) -> dict[str, Any] | None:
    return None if fields is None else dict(zip(keys.split(), fields, strict=True))


class _Object:
    """An object that was pickled as its attributes."""

    @staticmethod
    def build(problem: _Fields, rows: object, n_jobs: object) -> SimpleNamespace:  # as `Index` did
        return SimpleNamespace(problem=problem, rows=rows)


class _Fitted(_Fields):
    def migrate(self, model: Any) -> dict[str, Any]:
        corpus, targets, row_labels, chosen_k, loo_errors, encoding = self
        n_features, metric, scaling, weights = corpus.space
        contents = {
            "estimator": type(model).__name__,
            "parameters": vars(model),
            "names": corpus.names,
            "metric": _to_dict("name p factors lower", metric),
            "scaling": _to_dict("offset spread", scaling),
            "feature_weights": weights,
            "row_labels": row_labels,
            "chosen_k": chosen_k,
            "loo_errors": loo_errors,
            "encoding": encoding and [_to_dict("name fill categories", column) for column in encoding.columns],
            **(targets or {}),
        }
        if hasattr(corpus, "shards"):
            contents |= {"shards": corpus.shards, "starts": corpus.starts, "algorithm": corpus.algorithm}
            contents |= {"n_features": n_features, "k": model.n_neighbors}
        else:
            contents |= {"rows": corpus.index.rows if corpus.raw is None else corpus.raw, "k": corpus.index.problem[3]}
        return contents


class _Shard:
    def __setstate__(self, state: dict[str, Any]) -> None:
        shard, index = import_module("knn_native.dask").Shard, state["index"]
        self.__class__ = shard
        vars(self).update(vars(shard.restore(tuple(index.problem), index.rows, state["targets"] or {})))


_PLACEHOLDERS: dict[str, dict[str, object]] = {
    "_fitted": {"Fitted": _Fitted},
    "_corpus": {"Corpus": _Object},
    "_index": {"Index": _Object},
    "_costs": {"Problem": _Fields},
    "_space": {"Space": _Fields},
    "_metrics": {"Metric": _Fields},
    "_scaling": {"Scaling": _Fields},
    "_native": {"Sum": int},
    "_intervals": {"Calibration": _Fields},
    "_encoding": {"Encoding": _Object, "Column": _Fields},
    "_shards": {"Shard": _Shard},
    "_growing": {"Growing": lambda array: array},
    "_average": {"Targets": lambda values: {"targets": values}},
    "_vote": {"Labels": lambda classes, codes: {"classes": classes, "targets": codes}},
}
ShardedCorpus = _Object  # knn_native.dask gives it its old name


def register_old_names(public: ModuleType) -> None:
    """Make the old names importable. The estimators and `Explanation` are looked up in `public`."""
    for name in "_metrics", "_native":  # these are packages today
        import_module(f"knn_native.{name}")
    for name, placeholders in _PLACEHOLDERS.items():
        name = f"knn_native.{name}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(placeholders)
    for name in "_regressor", "_classifier", "_neighbors", "_explanation":
        module = sys.modules.setdefault(f"knn_native.{name}", ModuleType(f"knn_native.{name}"))
        vars(module)["__getattr__"] = lambda name: getattr(public if name[0].isupper() else None, name)
