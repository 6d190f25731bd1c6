# The operations that vector.h provides, which are the interface that a new CPU's header must implement.
#
# `lanes` is eight doubles and `floats` PACKET_SIZE floats. vf, vi and vdot are one register wide.
from libc.stdint cimport int32_t, int64_t, uint64_t, uint8_t
from libc.string cimport memcpy

ctypedef fused real:
    float
    double


cdef extern from "simd/vector.h" nogil:
    enum:
        LANES              # 8
        VD                 # doubles in a register
        VF                 # floats in a vf
        PACKET_SIZE        # the larger of LANES and VF
        TILE_QUERIES
        TILE_VECTORS
        PANEL_ROWS         # TILE_VECTORS * VF, at most 64
        NATIVE_INT8_DOT    # 1 where the CPU has an instruction for vdot_add, 0 where it is emulated
        BYTE_MAX           # codes lie within +-BYTE_MAX
        BYTE_OFFSET        # added to a row's codes where vdot_add reads them unsigned
        # If not 0, a vdot lane is two wrapping 16-bit sums, of bytes 0-1 and of bytes 2-3,
        # which the tile widens and adds after this many features.
        HALF_SUM_FEATURES

    int find_lowest_bit(uint64_t bits)
    int count_bits(uint64_t bits)
    uint64_t find_nonzero_bytes(const uint8_t* source)  # a bit for each of 64 bytes
    void prefetch(const void* address)

    ctypedef struct lanes:
        pass
    lanes lanes_splat(double x)
    lanes lanes_load(const void* source)
    lanes lanes_widen(const float* source)
    lanes lanes_gather(const double** rows, Py_ssize_t index)
    lanes lanes_gather_widen(const float** rows, Py_ssize_t index)
    void lanes_load_columns(const double** rows, Py_ssize_t index, lanes* output)  # VD gathers, from `index` on
    void lanes_widen_columns(const float** rows, Py_ssize_t index, lanes* output)
    void lanes_store(void* output, lanes a)
    lanes lanes_add(lanes a, lanes b)
    lanes lanes_sub(lanes a, lanes b)
    lanes lanes_mul(lanes a, lanes b)
    lanes lanes_div(lanes a, lanes b)
    lanes lanes_min(lanes a, lanes b)
    lanes lanes_max(lanes a, lanes b)
    lanes lanes_abs(lanes a)
    lanes lanes_sqrt(lanes a)
    lanes lanes_bits_as_fraction(lanes a)  # 1 + a's bits / 2**64, rounded down
    lanes lanes_fraction_as_bits(lanes a)  # the inverse of lanes_bits_as_fraction
    lanes lanes_where_le(lanes a, lanes b, lanes c)  # c where a <= b, else 0
    lanes lanes_keep(lanes a, unsigned bits)  # infinity where the bit is clear
    unsigned lanes_le(lanes a, lanes b)       # a bit for each lane with a <= b
    # Adds 1 to each lane of `counts` whose (rdists, indices) comes after (rdist, index).
    # `counts` and `indices` hold int64 bits. No argument is negative.
    lanes lanes_count_greater(lanes counts, lanes rdists, lanes indices, double rdist, int64_t index)

    ctypedef struct floats:  # PACKET_SIZE floats
        pass
    floats floats_splat(float x)
    floats floats_load(const float* source)
    floats floats_load_strips(const float* source, Py_ssize_t pitch)  # LANES from each of strips `pitch` apart
    void floats_store(float* output, floats a)
    floats floats_add(floats a, floats b)
    floats floats_sub(floats a, floats b)
    floats floats_mul(floats a, floats b)
    floats floats_min(floats a, floats b)
    floats floats_max(floats a, floats b)
    floats floats_abs(floats a)
    floats floats_sqrt(floats a)
    floats floats_fma(floats a, floats b, floats c)
    floats floats_where_le(floats a, floats b, floats c)  # c where a <= b, else 0
    unsigned floats_le(floats a, floats b)

    ctypedef struct keys:  # PACKET_SIZE positive floats, used only for comparison
        pass
    keys keys_with_low_bits(floats a, int32_t mask, int32_t bits)  # (a & ~mask) | bits
    keys keys_load(const float* source)
    void keys_store(float* output, keys a)
    keys keys_min(keys a, keys b)
    keys keys_max(keys a, keys b)

    ctypedef struct vf:
        pass
    vf vf_splat(float x)
    vf vf_load(const float* source)
    void vf_store(float* output, vf a)
    vf vf_add(vf a, vf b)
    vf vf_sub(vf a, vf b)
    vf vf_mul(vf a, vf b)
    vf vf_min(vf a, vf b)
    vf vf_max(vf a, vf b)
    vf vf_abs(vf a)
    vf vf_fma(vf a, vf b, vf c)  # a * b + c, fused or not
    vf vf_differ(vf a, vf b)     # 1 where a != b, else 0
    unsigned vf_le(vf a, vf b)

    ctypedef struct vi:
        pass
    vi vi_splat(int32_t x)
    vi vi_load(const void* source)
    void vi_store(void* output, vi a)
    vi vi_add(vi a, vi b)
    vf vi_to_vf(vi a)

    ctypedef struct vdot:
        pass
    vdot vdot_splat(int32_t start)
    vdot vdot_add(vdot sums, vi row, vi query)  # adds four byte products to each lane
    vi vdot_total(vdot sums)


cdef inline lanes lanes_read(const real* source) noexcept nogil:
    if real is float:
        return lanes_widen(source)
    else:
        return lanes_load(source)


cdef inline Py_ssize_t count_groups(Py_ssize_t size, Py_ssize_t count) noexcept nogil:
    """Return ceil(count / size)."""
    return (count + size - 1) // size


cdef inline double pow2(int exponent) noexcept nogil:
    """Return 2**exponent for exponent in [-1022, 1023]. Compilers constant-fold this, but not always `pow`."""
    cdef uint64_t bits = <uint64_t>(1023 + exponent) << 52
    cdef double power
    memcpy(&power, &bits, sizeof(power))
    return power
