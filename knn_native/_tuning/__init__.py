"""Learns from leave-one-out error: k, feature weights and prediction intervals.

Samples are seeded and budgets depend only on the data's shape, so the results are bit-identical on every CPU.
May import `_aggregate` and the layers below it.
"""
