# The extension knn_native._native.common: the bindings that need no vector instructions, and so are compiled once.
cimport numpy as cnp

from core.enums cimport N_EVENTS
from runtime.team cimport MAX_EVENTS

cnp.import_array()
if <int>N_EVENTS > <int>MAX_EVENTS:
    raise ImportError("MAX_EVENTS in runtime/team.pxd must be at least N_EVENTS")

include "cell_encoder.pxi"
include "conversions.pxi"
include "engine.pxi"
include "filter_arrays.pxi"
include "float_mode.pxi"
include "sparse_rows.pxi"
include "statistics.pxi"
include "texts.pxi"


def reexport_names(module, dict namespace):
    """Add the public names of `module` to `namespace`, except those that `namespace` already defines."""
    for name, value in vars(module).items():
        if not name.startswith("_"):
            namespace.setdefault(name, value)
