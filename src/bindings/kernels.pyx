# The bindings that use vector instructions. A stub in isa/ includes this file, and is compiled with its ISA's flags.
# The module re-exports the shared modules, so that Python sees one namespace per instruction set.
from knn_native._native import common, pool

include "algebra.pxi"
include "exact_engines.pxi"
include "filters.pxi"
include "kriging.pxi"
include "plain.pxi"
include "regression.pxi"
include "scan_engine.pxi"
include "searcher.pxi"
include "sparse_engine.pxi"
include "transform.pxi"
include "tree_engine.pxi"

common.reexport_names(common, globals())
common.reexport_names(pool, globals())
