"""The frozen model that every estimator composes, and the functions that create, change, query and serialize it.

`fitting.fit_model` creates a `NeighborsModel` from a `ModelConfig`. `writes` returns new models with rows appended or
removed. A `QueryPlan` runs queries, and holds everything that is cached except the intervals' `calibration`, which
outlives a write. May import `_tuning` and the layers below it.
"""
