# Brute-force search, which visits every row.
# May cimport simd, runtime, core and distance, but never kdtree.
