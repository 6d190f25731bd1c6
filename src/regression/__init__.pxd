# The loops of a tabular model that NumPy cannot do quickly for one row, or with the same bits on every CPU: encoding
# cells as features, the local linear fit, kriging, and the algebra of learning. May cimport simd, runtime and core.
