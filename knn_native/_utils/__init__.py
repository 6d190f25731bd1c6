"""General utilities: an append buffer, persistent containers, chunk sizes, text escaping and warnings.

Imports only NumPy and `_types`.
"""
