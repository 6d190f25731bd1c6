from knn_native._native import avx512, common, cpu

if not cpu.enable_amx():
    raise ImportError("the CPU has no AMX, or the operating system denies its use")

include "../bindings/scan_engine.pxi"

common.reexport_names(avx512, globals())
