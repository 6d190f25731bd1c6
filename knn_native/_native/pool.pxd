# Cython imports a compiled module by the name under which it is cimported, so its declarations need this path.
include "runtime/pool.pxd"
