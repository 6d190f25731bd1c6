from knn_native._native import avx512, common

include "../bindings/scan_engine.pxi"

common.reexport_names(avx512, globals())
