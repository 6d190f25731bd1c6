"""The space that a model searches in: its metric, and the scaling and weights that transform each row first.

The kernels order rows by a *reduced distance* (`rdist`), such as the squared Euclidean distance, which is cheaper than
the distance and has the same order. `Space` converts between them. May import `_validation`, `_native` and `_utils`.
"""
