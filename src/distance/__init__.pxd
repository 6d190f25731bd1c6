# The arithmetic that must match knn_native.reference bit for bit: reduced distances, row transforms
# and column statistics.
# May cimport simd, runtime and core.
