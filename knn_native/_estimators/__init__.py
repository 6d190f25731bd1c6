"""The public estimators. Each method reads its arguments, and calls a function of `_model` or a `QueryPlan`.

An estimator's fitted state is one immutable model, which writers replace and readers use without a lock.
May import `_tabular`, `_io` and the layers below them.
"""
