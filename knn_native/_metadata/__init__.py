"""Per-row metadata: each training row's id, attributes, group and time; and the filters on them.

`values` reads user input, `key_column` stores it as integer keys, with text in a `text_dictionary`, `ids` looks up rows
by id, and `row_metadata` holds them all. `where` converts `expressions` to a row filter, through `key_ranges`. All are
immutable. May import `_search` and the layers below it.
"""
