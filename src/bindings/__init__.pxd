# The Python classes and functions. This is the only code that uses NumPy.
# May cimport every other directory except isa. Each .pxi file has its own cimports, so include order does not matter.
