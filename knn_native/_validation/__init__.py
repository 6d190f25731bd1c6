"""Converts user input to arrays that the kernels can read, or raises an error that locates the problem.

`arrays` converts and checks values, `rows` reads X, with `sparse` for SciPy's matrices, `targets` and `labels` read y,
and `parameters` checks constructor arguments. May import `_columns` and the layers below it.
"""
