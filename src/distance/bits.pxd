# Boolean rows as bits, and their rdists by counting bits. Any non-zero value is true.
#
# A packed row is 64-bit words: one for each 64 features, and then its number of true features, as a double.
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy

from core.block_sizes cimport INTERLEAVED_STRIPS
from core.metric cimport Metric
from distance.terms cimport compute_boolean_rdists
from simd.vector cimport (
    LANES, count_bits, count_groups, lanes, lanes_abs, lanes_le, lanes_load, lanes_read, lanes_splat, lanes_store,
    lanes_widen, real,
)


cdef inline Py_ssize_t count_packed_words(Py_ssize_t n_features) noexcept nogil:
    return count_groups(64, n_features) + 1


cdef inline void pack_bits(const real* row, Py_ssize_t n_features, uint64_t* words, Py_ssize_t stride) noexcept nogil:
    """Write the packed row to `words`, with `stride` elements between consecutive words."""
    cdef Py_ssize_t n_words = count_packed_words(n_features) - 1
    cdef Py_ssize_t word, feature, end
    cdef double true_count = 0
    cdef uint64_t bits
    for word in range(n_words):
        bits = 0
        feature = 64 * word
        end = min(64 * word + 64, n_features)
        while feature + LANES <= end:
            bits |= <uint64_t>(0xFF & ~lanes_le(lanes_abs(lanes_read(row + feature)), lanes_splat(0))) << feature % 64
            feature += LANES
        while feature < end:
            bits |= <uint64_t>(row[feature] != 0) << feature % 64
            feature += 1
        words[word * stride] = bits
        true_count += count_bits(bits)
    memcpy(words + n_words * stride, &true_count, sizeof(double))


cdef inline void unpack_bits(
    const uint64_t* words, Py_ssize_t stride, Py_ssize_t n_features, float* row
) noexcept nogil:
    cdef Py_ssize_t feature
    for feature in range(n_features):
        row[feature] = words[feature // 64 * stride] >> feature % 64 & 1


cdef inline uint64_t find_packed_hits(
    const Metric* metric, const uint64_t* strips, const uint64_t* query, double limit, double* rdists
) noexcept nogil:
    """Write the rdists of INTERLEAVED_STRIPS packed strips, [word][lane]. Return a mask of the rows within `limit`."""
    cdef Py_ssize_t n_words = count_packed_words(metric.n_features) - 1
    cdef Py_ssize_t strip, word, lane
    cdef int32_t counts[LANES]
    cdef int32_t all_counts[INTERLEAVED_STRIPS * LANES]
    cdef float intersection_counts[INTERLEAVED_STRIPS * LANES]  # exact, since there are at most 2**20 features
    cdef const uint64_t* words = strips
    cdef uint64_t hits = 0
    cdef double query_true_count
    cdef lanes strip_rdists
    for strip in range(INTERLEAVED_STRIPS):
        for lane in range(LANES):
            counts[lane] = 0
        for word in range(n_words):
            for lane in range(LANES):
                counts[lane] += count_bits(words[lane] & query[word])
            words += LANES
        words += LANES
        for lane in range(LANES):
            all_counts[strip * LANES + lane] = counts[lane]
    for lane in range(INTERLEAVED_STRIPS * LANES):
        intersection_counts[lane] = all_counts[lane]
    memcpy(&query_true_count, query + n_words, sizeof(double))
    for strip in range(INTERLEAVED_STRIPS):
        words = strips + (strip * (n_words + 1) + n_words) * LANES
        strip_rdists = compute_boolean_rdists(
            metric.kind, lanes_widen(intersection_counts + strip * LANES), lanes_load(words), query_true_count,
            metric.n_features,
        )
        lanes_store(rdists + strip * LANES, strip_rdists)
        hits |= <uint64_t>lanes_le(strip_rdists, lanes_splat(limit)) << strip * LANES
    return hits
