from knn_native._native import avx2, common

include "../bindings/scan_engine.pxi"

common.reexport_names(avx2, globals())
