from knn_native._native import baseline, common

include "../bindings/scan_engine.pxi"

common.reexport_names(baseline, globals())
