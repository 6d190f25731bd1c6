"""Models of raw tables, with numbers, text, dates and missing values.

A table is read into *cells*, a float for each value (`field`, `schema`). An *encoding* turns cells into features
(`encoding`), and is either fixed or learned from the targets (`tuning`, `learning`). A `TableModel` composes the two
with a `NeighborsModel` of the features (`table_model`, `fitting`). May import `_explain` and the layers below it.
"""
