"""Learns a tabular model from its cells: an additive model, a distance, and a predictor that combines the two.

`terms` turns columns into the bases of an additive model, which `additive` fits by `ridge` regression. `features` lists
the candidates for the distance, and `metric` learns their weights. `regression` and `classification` run those steps
with their own losses, and `folds` repeats all of it in folds. docs/tabular.md describes the method.
"""
