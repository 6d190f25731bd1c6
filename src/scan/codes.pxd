# The second screen of the projected scan: the int8 codes of every unprojected row, in row-major order.
#
# Many rows pass the bound on their projections, and refining them is limited by memory bandwidth. The codes take a
# quarter or an eighth of the bytes, and reject most of those rows. The bound is INT8_DOT of bound.pxd, with the score
# computed in float64, so the rounding error is less than its proof allows.
from libc.stdint cimport int32_t, int64_t, int8_t, uint8_t
from libc.string cimport memcpy, memset

from core.matrix cimport Matrix
from scan.bound cimport Bound, Encoded, Encoder, compute_query_step, encode_row
from scan.quantize cimport PADDING
from simd.vector cimport (
    BYTE_OFFSET, VF, count_groups, prefetch, vdot_add, vdot_splat, vdot_total, vi, vi_add, vi_load, vi_splat, vi_store,
)


cdef struct RowCodes:
    Bound bound
    uint8_t* codes  # by slot: the codes plus BYTE_OFFSET, and in the last eight bytes the step and -bias / 2; or NULL


cdef struct QueryCodes:
    int8_t* codes   # zero after the last feature, so that a row's padding and trailer contribute 0
    int64_t offset  # the contribution of the rows' BYTE_OFFSET to a dot product
    double step
    double bias


cdef inline Py_ssize_t codes_get_pitch(Py_ssize_t n_features) noexcept nogil:
    return count_groups(PADDING, n_features + 2 * sizeof(float)) * PADDING


cdef inline void codes_store_row(
    const RowCodes* table, Py_ssize_t slot, const Matrix* rows, Py_ssize_t row, Encoder encoder
) noexcept nogil:
    cdef Py_ssize_t n_features = rows.n_features
    cdef Py_ssize_t pitch = codes_get_pitch(n_features)
    cdef Py_ssize_t index
    cdef Encoded encoded = encode_row(&table.bound, rows, row, encoder)
    cdef const uint8_t* codes = <const uint8_t*>encoded.words
    cdef uint8_t* output = table.codes + slot * pitch
    cdef float[2] trailer = [encoded.step, <float>(-encoded.bias / 2)]
    for index in range(n_features):
        output[index] = <uint8_t>(codes[index] + BYTE_OFFSET)
    memset(output + n_features, 0, pitch - n_features)
    memcpy(output + pitch - sizeof(trailer), trailer, sizeof(trailer))


cdef inline void codes_set_query(
    QueryCodes* query, const RowCodes* table, const Matrix* queries, Py_ssize_t row, Encoder encoder
) noexcept nogil:
    cdef Py_ssize_t n_features = queries.n_features
    cdef Py_ssize_t index
    cdef Encoded encoded = encode_row(&table.bound, queries, row, encoder)
    cdef int32_t code_sum = 0
    memcpy(query.codes, encoded.words, n_features)
    memset(query.codes + n_features, 0, codes_get_pitch(n_features) - n_features)
    for index in range(n_features):
        code_sum += query.codes[index]
    query.offset = <int64_t>code_sum * BYTE_OFFSET
    query.step = compute_query_step(&table.bound, encoded)
    query.bias = encoded.bias


cdef inline void codes_prefetch(const RowCodes* table, Py_ssize_t slot) noexcept nogil:
    cdef Py_ssize_t pitch = codes_get_pitch(table.bound.n_features)
    cdef Py_ssize_t line
    for line in range(min(pitch // 64, 16)):
        prefetch(table.codes + slot * pitch + 64 * line)


cdef inline double codes_score(const RowCodes* table, Py_ssize_t slot, const QueryCodes* query) noexcept nogil:
    """Return the row's score. The row is a candidate if its score is at least `compute_threshold`."""
    cdef Py_ssize_t pitch = codes_get_pitch(table.bound.n_features)
    cdef Py_ssize_t index
    cdef const uint8_t* row = table.codes + slot * pitch
    cdef vi totals = vi_splat(0)
    cdef int32_t parts[VF]
    cdef float trailer[2]
    cdef int64_t product = -query.offset
    for index in range(pitch // (4 * VF)):
        totals = vi_add(totals, vdot_total(
            vdot_add(vdot_splat(0), vi_load(row + 4 * VF * index), vi_load(query.codes + 4 * VF * index))
        ))
    vi_store(parts, totals)
    for index in range(VF):
        product += parts[index]
    memcpy(trailer, row + pitch - sizeof(trailer), sizeof(trailer))
    return <double>product * trailer[0] * query.step + trailer[1]
