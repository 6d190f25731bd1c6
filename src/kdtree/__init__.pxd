# The kd-tree engine: its layout, how it is built, and how it is searched.
# May cimport simd, runtime, core and distance, but never scan.
