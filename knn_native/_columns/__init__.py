"""Reads any source's column into a typed `Column`: a logical type, values, and a missing-value mask.

- `frames`, `tables` and `sources` extract columns from pandas, Polars, Arrow, NumPy and Python objects without loss.
- `number_text`, `date_text` and `duration_text` parse text, and `missing` and `categories` match it.
- `inference` infers a training column's type, `converter` converts later columns to it, and `roles` selects features.

No optional library is imported unless its object was passed. May import `_sparse` and `_utils`.
"""
