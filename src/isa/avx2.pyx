include "../bindings/kernels.pyx"
