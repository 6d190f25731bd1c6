# One stub per instruction set, so that setup.py can compile the same sources with different flags.
# A stub includes bindings/kernels.pyx, or bindings/scan_engine.pxi if only its int8 dot product differs from its base.
