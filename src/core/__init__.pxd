# Code common to all engines: the search request, and the selection and sorting of its results.
# May cimport simd and runtime.
