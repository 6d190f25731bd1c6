# The extension knn_native._native.cpu: detects the instruction sets that the CPU and operating system support.
from libc.stdint cimport uint32_t, uint64_t


cdef extern from "bindings/cpu.h":
    void read_cpuid(int leaf, int subleaf, uint32_t* registers)
    uint64_t read_xcr0()
    bint has_dotprod()
    bint request_amx_permission()


cdef enum:
    EAX, EBX, ECX, EDX


cdef bint has_bits(uint64_t register, tuple bits) except -1:
    return all([register >> bit & 1 for bit in bits])


def list_supported_isas():
    """Return the names of the supported instruction sets, slowest first. For AMX, see `enable_amx`."""
    cdef uint32_t leaf_0[4]
    cdef uint32_t leaf_1[4]
    cdef uint32_t leaf_7[4]
    cdef uint32_t leaf_7_1[4]
    names = ["baseline", "dotprod"] if has_dotprod() else ["baseline"]
    read_cpuid(0, 0, leaf_0)
    if leaf_0[EAX] < 7:
        return names
    read_cpuid(1, 0, leaf_1)
    read_cpuid(7, 0, leaf_7)
    read_cpuid(7, 1, leaf_7_1)
    # ECX: FMA, POPCNT, OSXSAVE, AVX. EBX: BMI1, AVX2, BMI2. XCR0: the operating system saves XMM and YMM.
    has_avx2 = has_bits(leaf_1[ECX], (12, 23, 27, 28)) and has_bits(leaf_7[EBX], (3, 5, 8))
    if not (has_avx2 and has_bits(read_xcr0(), (1, 2))):
        return names
    names.append("avx2")
    if leaf_7[EAX] >= 1 and has_bits(leaf_7_1[EAX], (4,)):
        names.append("avxvnni")
    # EBX: AVX-512 F, DQ, CD, BW, VL. XCR0: the operating system saves the mask registers and all of ZMM.
    if has_bits(leaf_7[EBX], (16, 17, 28, 30, 31)) and has_bits(read_xcr0(), (5, 6, 7)):
        names.append("avx512")
        if has_bits(leaf_7[ECX], (11,)):
            names.append("avx512vnni")
    return names


def enable_amx():
    """Request the permission to use AMX if the CPU has it, and return whether the amx module can run.

    The permission applies to every thread, cannot be revoked, and raises the minimum size of a signal stack.
    Linux denies it if a thread already has a smaller one.
    """
    cdef uint32_t leaf_7[4]
    if "avx512vnni" not in list_supported_isas():
        return False
    read_cpuid(7, 0, leaf_7)
    # EDX: AMX-TILE, AMX-INT8. XCR0: the operating system saves the tile configuration and the tile data.
    return has_bits(leaf_7[EDX], (24, 25)) and has_bits(read_xcr0(), (17, 18)) and request_amx_permission()
