# The engine for sparse rows: an inverted index, as in text search.
# May cimport simd, runtime, core and distance.
