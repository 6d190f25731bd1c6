"""The saved file format, its checksum and readers, and atomic file writes. Independent of the estimators.

May import `_validation` and the layers below it.
"""
