"""Aggregates neighbours into predictions: their weights, and the mean, median, linear fit, kriging or vote.

Each aggregate uses the reference's order of floating-point operations.

May import `_search` and the layers below it.
"""
