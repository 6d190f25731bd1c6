"""Finds neighbours. Everything above this package searches through `interface.NeighborIndex`.

`training_set` reads queries and passes them to an index in chunks, as a `request` specifies. `pairwise` has the indexes
for precomputed distances and callables. `index` is the single-machine index, `planner` selects its engine by the cost
model in `costs`, and `ties` extends a search to the rows tied with the k-th neighbour.
May import `_metrics`, `_validation`, `_native` and `_utils`.
"""
