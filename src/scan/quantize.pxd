# Scalar quantisation: rounds a float32 row to int8 codes. Each row has its own step, so that no value is
# clamped and an outlier coarsens only its own row.
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int8_t, uint32_t

from simd.vector cimport (
    BYTE_MAX, BYTE_OFFSET, HALF_SUM_FEATURES, VF, count_groups, pow2, vf, vf_abs, vf_add, vf_fma, vf_load, vf_max,
    vf_splat, vf_store,
)


cdef enum:
    PADDING = 64                  # scratch rows are zero-filled to a multiple of this
    FLOAT_RUN = 1024              # longer float32 dot products are summed in runs of this many features
    INT8_FEATURE_LIMIT = 131_072  # 127 * 127 times this fits int32


cdef enum Reduction:
    SUM_SQUARES, SUM_VALUES, SUM_MAGNITUDES, MAX_MAGNITUDE


cdef inline float reduce_lanes(Reduction kind, vf totals) noexcept nogil:
    cdef float parts[VF]
    cdef Py_ssize_t half = VF // 2
    cdef Py_ssize_t index
    vf_store(parts, totals)
    while half:
        for index in range(half):
            if kind == MAX_MAGNITUDE:
                parts[index] = max(parts[index], parts[index + half])
            else:
                parts[index] += parts[index + half]
        half //= 2
    return parts[0]


cdef inline float reduce_floats(Reduction kind, const float* a, Py_ssize_t length) noexcept nogil:
    """Return the reduction `kind` of a padded row. The order of operations is unspecified."""
    cdef vf total = vf_splat(0)
    cdef vf completed_runs = total
    cdef Py_ssize_t index
    for index in range(count_groups(VF, length)):
        if kind == SUM_SQUARES:
            total = vf_fma(vf_load(a + index * VF), vf_load(a + index * VF), total)
            if (index + 1) * VF & FLOAT_RUN - 1 == 0:
                completed_runs = vf_add(completed_runs, total)
                total = vf_splat(0)
        elif kind == SUM_VALUES:
            total = vf_add(total, vf_load(a + index * VF))
        elif kind == SUM_MAGNITUDES:
            total = vf_add(total, vf_abs(vf_load(a + index * VF)))
        else:
            total = vf_max(total, vf_abs(vf_load(a + index * VF)))
    return reduce_lanes(kind, vf_add(completed_runs, total))


cdef inline void compute_dot_products(
    const float* a, const float* b, Py_ssize_t length, float* products
) noexcept nogil:
    """Write a . a, a . b and b . b of two padded rows. Interleaving the three sums hides the addition latency."""
    cdef vf sum_aa = vf_splat(0)
    cdef vf sum_ab = sum_aa
    cdef vf sum_bb = sum_aa
    cdef vf a_values, b_values
    cdef Py_ssize_t index
    for index in range(count_groups(VF, length)):
        a_values = vf_load(a + index * VF)
        b_values = vf_load(b + index * VF)
        sum_aa = vf_fma(a_values, a_values, sum_aa)
        sum_bb = vf_fma(b_values, b_values, sum_bb)
        sum_ab = vf_fma(a_values, b_values, sum_ab)
    products[0] = reduce_lanes(SUM_VALUES, sum_aa)
    products[1] = reduce_lanes(SUM_VALUES, sum_ab)
    products[2] = reduce_lanes(SUM_VALUES, sum_bb)


cdef inline Py_ssize_t get_run_length(Py_ssize_t n_features) noexcept nogil:
    """Return the number of features that the tile accumulates before it widens its running sums."""
    return HALF_SUM_FEATURES if HALF_SUM_FEATURES else 4 * count_groups(4, n_features)


cdef inline float choose_step(const float* row, Py_ssize_t n_features, float max_magnitude) noexcept nogil:
    """Return the smallest step at which no code and no 16-bit half sum overflows.

    A half sum covers 32 features. Their norm is limited to 178 steps, rounding adds at most
    sqrt(32) / 2, and by Cauchy-Schwarz two such halves have a product within 181**2 < 2**15.
    """
    cdef float max_half_square = 0
    cdef float squares[4]
    cdef float parts[VF]
    cdef vf total
    cdef Py_ssize_t _run, index
    if HALF_SUM_FEATURES:
        for _run in range(count_groups(PADDING, n_features)):
            total = vf_splat(0)
            for index in range(PADDING // VF):
                total = vf_fma(vf_load(row + index * VF), vf_load(row + index * VF), total)
            row += PADDING
            vf_store(parts, total)
            for index in range(4):
                squares[index] = 0
            for index in range(VF):
                squares[index % 4] += parts[index]
            max_half_square = max(max_half_square, max(squares[0] + squares[1], squares[2] + squares[3]))
    return max(max_magnitude / BYTE_MAX, sqrt(max_half_square) / 178, pow2(-50))


cdef inline void quantize_row(
    float* row, Py_ssize_t n_features, float step, int8_t* codes, float* decoded
) noexcept nogil:
    """Write `codes` and their `decoded` values, and replace `row` with the rounding errors."""
    cdef float inverse_step = 1 / step
    cdef float rounding_constant = 3 << 22  # adding this rounds a float32 to an integer
    cdef float code
    cdef Py_ssize_t index
    for index in range(count_groups(16, n_features) * 16):
        code = (row[index] * inverse_step + rounding_constant) - rounding_constant
        codes[index] = <int8_t><int32_t>code
        decoded[index] = code * step
        row[index] -= code * step


cdef inline void write_initial_sums(const int8_t* codes, Py_ssize_t n_features, int32_t* initial_sums) noexcept nogil:
    """For each run of a query, write the initial sum that cancels the rows' BYTE_OFFSET."""
    cdef Py_ssize_t run_length = get_run_length(n_features)
    cdef Py_ssize_t run, word
    cdef uint32_t low, high
    for run in range(count_groups(run_length, n_features)):
        low = high = 0
        for word in range(run * run_length // 4, count_groups(4, min((run + 1) * run_length, n_features))):
            low -= BYTE_OFFSET * (codes[4 * word] + codes[4 * word + 1])
            high -= BYTE_OFFSET * (codes[4 * word + 2] + codes[4 * word + 3])
        initial_sums[run] = <int32_t>((low & 0xFFFF) | high << 16 if HALF_SUM_FEATURES else low + high)
