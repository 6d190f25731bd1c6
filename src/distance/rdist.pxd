# Exact reduced distances, eight rows at a time.
#
# A reduced distance, or rdist, orders rows as their distance does but is cheaper to compute: for L2 it
# is the squared distance. Lanes run across rows and features are added in order, so each lane holds the
# bits that knn_native.reference computes.
#
# For the metrics in `has_box_bounds`, the same code bounds a box from below, by measuring the box's nearest
# point. In each feature that point's difference from the query is no larger than any row's, and rounding is
# monotonic, so its rdist is no larger than any row's. CANBERRA and BRAY_CURTIS also need `subtract_quotient_error`.
# COSINE bounds a box by its L2 rdist: see `bound_cosine_boxes`.
from libc.math cimport fabs, pow
from libc.stdint cimport uint64_t

from core.block_sizes cimport INTERLEAVED_STRIPS
from core.enums cimport BRAY_CURTIS, CANBERRA, COSINE, HAMMING, L1, L2, LINF, LP, NAN_L2, DistanceKind
from core.metric cimport Metric
from distance.terms cimport (
    BrayCurtisTerm, CanberraTerm, CosineTerm, GeneralTerm, L1Term, L2Term, LinfTerm, NanL2Term, Term, add_term,
    finish_rdist, get_rdist_error,
)
from simd.vector cimport (
    LANES, VD, find_lowest_bit, lanes, lanes_abs, lanes_add, lanes_bits_as_fraction, lanes_fraction_as_bits,
    lanes_gather, lanes_gather_widen, lanes_keep, lanes_le, lanes_load, lanes_load_columns, lanes_max, lanes_min,
    lanes_mul, lanes_read, lanes_splat, lanes_sqrt, lanes_store, lanes_sub, lanes_where_le, lanes_widen_columns, pow2,
    real,
)


# Four layouts of eight rows or boxes, as tags that specialise the functions below.
cdef struct Strip:      # values[feature][lane]
    char unused
cdef struct Boxes:      # values[feature][low, high][lane]
    char unused
cdef struct Scattered:  # `values` holds eight pointers to rows
    char unused
cdef struct StripRows:  # `values` holds eight pointers to the first values of rows stored in strips
    char unused

ctypedef fused Layout:
    Strip
    Boxes
    Scattered
    StripRows


cdef inline bint has_box_bounds(DistanceKind kind) noexcept nogil:
    """Return whether the rdist (for COSINE, its bound) is non-decreasing in each feature's |row - query|."""
    return kind in (L2, L1, LINF, HAMMING, LP, CANBERRA, BRAY_CURTIS, COSINE)


cdef inline lanes subtract_quotient_error(lanes rdists) noexcept nogil:
    """Return lower bounds from the rdists of boxes for CANBERRA and BRAY_CURTIS, whose rounding is not monotonic.

    Both metrics consist of quotients N / D <= 1. Moving a feature a further t from the query adds t to N and at most t
    to D, so in exact arithmetic the nearest point has the minimum rdist. A computed rdist is within a relative
    (2 d + 4) * 2**-53 < 2**-31 of the exact value, and within 2**-1074 where the quotient underflows.
    """
    return lanes_max(lanes_sub(lanes_mul(rdists, lanes_splat(1 - pow2(-29))), lanes_splat(1e-300)), lanes_splat(0))


cdef inline lanes load_feature(Layout* layout, const real* values, lanes query, Py_ssize_t feature) noexcept nogil:
    """Return one feature of eight rows, or of the points of eight boxes that are nearest to the query."""
    if Layout is Strip:
        return lanes_read(values + feature * LANES)
    elif Layout is Boxes:
        values += feature * 2 * LANES
        return lanes_min(lanes_max(query, lanes_read(values)), lanes_read(values + LANES))
    elif real is float:
        return lanes_gather_widen(<const float**>values, feature * (LANES if Layout is StripRows else 1))
    else:
        return lanes_gather(<const double**>values, feature * (LANES if Layout is StripRows else 1))


cdef inline lanes compute_differences(
    Layout* layout, const real* values, const double* query, Py_ssize_t feature
) noexcept nogil:
    cdef lanes value = lanes_splat(query[feature])
    return lanes_sub(load_feature(layout, values, value, feature), value)


cdef inline lanes add_terms(
    Term* term, DistanceKind kind, Layout* layout, const real* values, const double* query, Py_ssize_t n_features
) noexcept nogil:
    cdef lanes total = lanes_splat(0)
    cdef lanes auxiliary_sum = total
    cdef lanes query_value, row_values
    cdef lanes columns[VD]
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t offset, feature
    # Skipping the first addition is measurably faster with two or three features.
    if Term is L2Term and Layout is not Scattered:
        total = compute_differences(layout, values, query, 0)
        start = 1
        total = lanes_mul(total, total)
    while Layout is Scattered and start + VD <= n_features:
        if real is float:
            lanes_widen_columns(<const float**>values, start, columns)
        else:
            lanes_load_columns(<const double**>values, start, columns)
        for offset in range(VD):
            query_value = lanes_splat(query[start + offset])
            total = add_term(term, kind, total, &auxiliary_sum, columns[offset], query_value)
        start += VD
    for feature in range(start, n_features):
        query_value = lanes_splat(query[feature])
        row_values = load_feature(layout, values, query_value, feature)
        total = add_term(term, kind, total, &auxiliary_sum, row_values, query_value)
    total = finish_rdist(term, total, auxiliary_sum, n_features)
    if Layout is Boxes and (Term is CanberraTerm or Term is BrayCurtisTerm):
        total = subtract_quotient_error(total)
    return total


cdef inline double bound_row_rdist(
    Term* term, DistanceKind kind, const real* row, const double* query, Py_ssize_t n_features
) noexcept nogil:
    """Return a lower bound on one row's L2 or L1 rdist.

    Lanes run across the features, which is several times as fast as the exact order. The terms are those of the exact
    rdist, except for the last n_features % LANES, and none is negative. A sum of d terms in any order is off by a
    factor of at most (1 + 2**-53)**d, so two orders differ by under 2**-31. Subnormal sums are exact, and multiplying
    by less than 1 never increases a sum.

    The L2 bound holds for COSINE too: the other 2**-31 covers the (2 d + 8) * 2**-53 in step 3 of `get_rdist_error`.
    """
    cdef lanes first_sum = lanes_splat(0)
    cdef lanes second_sum = first_sum
    cdef lanes unused = first_sum
    cdef double sums[LANES]
    cdef Py_ssize_t feature = 0
    cdef Py_ssize_t offset
    while feature + 2 * LANES <= n_features:
        offset = feature + LANES
        first_sum = add_term(term, kind, first_sum, &unused, lanes_read(row + feature), lanes_load(query + feature))
        second_sum = add_term(term, kind, second_sum, &unused, lanes_read(row + offset), lanes_load(query + offset))
        feature += 2 * LANES
    if feature + LANES <= n_features:
        first_sum = add_term(term, kind, first_sum, &unused, lanes_read(row + feature), lanes_load(query + feature))
    lanes_store(sums, lanes_add(first_sum, second_sum))
    return (1 - pow2(-30)) * (
        (sums[0] + sums[4] + (sums[2] + sums[6])) + (sums[1] + sums[5] + (sums[3] + sums[7]))
    )


cdef inline lanes lanes_power(lanes base, int steps, int bits) noexcept nogil:
    """Return base ** (steps / 2 ** bits), by repeated squaring and square roots."""
    cdef lanes result = lanes_splat(1)
    cdef lanes factor = base
    cdef int integer_part = steps >> bits
    cdef int fraction = steps - (integer_part << bits)
    while integer_part:
        if integer_part & 1:
            result = lanes_mul(result, factor)
        factor = lanes_mul(factor, factor)
        integer_part >>= 1
    while fraction:
        base = lanes_sqrt(base)
        fraction = fraction << 1
        if fraction >> bits:
            result = lanes_mul(result, base)
            fraction = fraction - (1 << bits)
    return result


cdef inline lanes approximate_power(lanes base, double p) noexcept nogil:
    """Return Mitchell's approximation of base ** p, for 0 < p < 1000.

    The result is at most 1.0615 * max(base, 2**-1022) ** p, and is close to that for base <= 2. A double's bits, read
    as a number, interpolate log2 linearly, which underestimates it. The inverse conversion interpolates 2**x
    linearly, which overestimates it by at most 6.15%.
    """
    cdef double bits_of_one = 1 + 1023 / 4096.0
    cdef lanes logarithm = lanes_bits_as_fraction(lanes_min(base, lanes_splat(2)))
    logarithm = lanes_add(lanes_mul(logarithm, lanes_splat(p)), lanes_splat(bits_of_one * (1 - p)))
    return lanes_fraction_as_bits(lanes_max(logarithm, lanes_splat(1)))


cdef inline unsigned prefilter_lp_rows(
    Layout* layout, const Metric* metric, const real* values, const double* query, lanes scale
) noexcept nogil:
    """Return a bitmask of the rows whose sum((|diff| * scale) ** p) may be at most 1, without taking square roots."""
    cdef lanes total = lanes_splat(0)
    cdef Py_ssize_t feature
    cdef lanes base
    for feature in range(metric.n_features):
        base = lanes_mul(lanes_abs(compute_differences(layout, values, query, feature)), scale)
        total = lanes_add(total, approximate_power(base, metric.p))
    return lanes_le(total, lanes_splat(metric.max_approximate_sum))


cdef inline lanes compute_lp_rdists(
    Layout* layout, const Metric* metric, const real* values, const double* query, double limit, lanes max_differences
) noexcept nogil:
    """Return Minkowski distances, or infinity where they provably exceed `limit`. For boxes, return `max_differences`.

    A norm shrinks as p grows, so with the metric's P >= p a row within the limit has sum((|diff| / limit) ** P) <= 1.
    The limit's margin of 2**-20 lowers that sum by 2**-20 min(P, 1). Either sum is rounded by a relative
    (features + 32) * 2**-52 at most. That is far smaller, since P >= 2**-10, and P >= log10(features) / 150 in Python.
    """
    cdef unsigned active_mask = lanes_le(max_differences, lanes_splat(limit))
    cdef lanes total = lanes_splat(0)
    cdef lanes scale = lanes_splat((1 - pow2(-20)) / (limit + 1e-300))
    cdef lanes base
    cdef int lane
    cdef Py_ssize_t feature
    cdef double rdists[LANES]
    cdef double differences[LANES]
    cdef double power_sum
    if active_mask and metric.power_bits:
        active_mask &= prefilter_lp_rows(layout, metric, values, query, scale)
    if active_mask and metric.p <= 1024 and not (Layout is Boxes and metric.power_bits):
        for feature in range(metric.n_features):
            base = lanes_mul(lanes_abs(compute_differences(layout, values, query, feature)), scale)
            if metric.p < 1:  # a subnormal product may have been rounded far up, and its power is not negligible
                base = lanes_where_le(lanes_splat(pow2(-1021)), base, base)
            total = lanes_add(total, lanes_power(base, metric.power_steps, metric.power_bits))
        active_mask &= lanes_le(total, lanes_splat(1))
    lanes_store(rdists, lanes_keep(max_differences, active_mask))
    while active_mask and Layout is not Boxes:
        lane = find_lowest_bit(active_mask)
        active_mask &= active_mask - 1
        if rdists[lane] > 0:
            power_sum = 0
            for feature in range(metric.n_features):
                lanes_store(differences, compute_differences(layout, values, query, feature))
                power_sum += pow(fabs(differences[lane]) / rdists[lane], metric.p)
            rdists[lane] *= pow(power_sum, 1 / metric.p)
    return lanes_load(rdists)


cdef inline lanes bound_cosine_rdists(lanes l2_rdists, Py_ssize_t n_features) noexcept nogil:
    """Return lower bounds on the COSINE rdists of rows whose computed L2 rdists are at least `l2_rdists`.

    Such an rdist is S f rounded once, where f = 4 / (S + T) exceeds 1 - `get_rdist_error`. Rounding is monotonic, so
    the bound holds for subnormal values too.
    """
    return lanes_mul(l2_rdists, lanes_splat(1 - get_rdist_error(n_features)))


cdef inline lanes bound_cosine_boxes(
    const real* boxes, const double* query, Py_ssize_t n_features, double limit, lanes l2_rdists
) noexcept nogil:
    """Return lower bounds on the COSINE rdists in eight boxes, given the boxes' `l2_rdists`.

    A box of duplicates that may tie with `limit` gets their exact rdist, so that the tree can skip it by row index.
    """
    cdef lanes bounds = bound_cosine_rdists(l2_rdists, n_features)
    cdef lanes tie_threshold = lanes_splat(limit * (1 - 2 * get_rdist_error(n_features)))
    if lanes_le(bounds, lanes_splat(limit)) == lanes_le(bounds, tie_threshold):
        return bounds
    cdef lanes rdists = add_terms(<CosineTerm*>NULL, COSINE, <Boxes*>NULL, boxes, query, n_features)
    cdef lanes widths = lanes_splat(0)
    cdef const real* lower_bounds
    cdef Py_ssize_t feature
    for feature in range(n_features):
        lower_bounds = boxes + feature * 2 * LANES
        widths = lanes_max(widths, lanes_sub(lanes_read(lower_bounds + LANES), lanes_read(lower_bounds)))
    return lanes_max(bounds, lanes_where_le(widths, lanes_splat(0), rdists))


cdef inline lanes refine_cosine_strip(
    const real* strip, const double* query, Py_ssize_t n_features, double limit, lanes l2_rdists
) noexcept nogil:
    """Return a strip's COSINE rdists from its `l2_rdists`, or their lower bounds if all of those exceed `limit`."""
    cdef lanes bounds = bound_cosine_rdists(l2_rdists, n_features)
    if not lanes_le(bounds, lanes_splat(limit)):
        return bounds
    cdef lanes squared_sums = lanes_splat(0)
    cdef lanes column
    cdef Py_ssize_t feature
    for feature in range(n_features):  # S is `l2_rdists`, so only the sum T is accumulated
        column = lanes_read(strip + feature * LANES)
        add_term(<CosineTerm*>NULL, COSINE, l2_rdists, &squared_sums, column, lanes_splat(query[feature]))
    return finish_rdist(<CosineTerm*>NULL, l2_rdists, squared_sums, n_features)


cdef inline lanes compute_non_l2_rdists(
    Layout* layout, const Metric* metric, const real* values, const double* query, double limit
) noexcept nogil:
    """Return eight rdists, for a metric kind for which `has_l2_bounds` is false."""
    if metric.kind == L1:
        return add_terms(<L1Term*>NULL, L1, layout, values, query, metric.n_features)
    if metric.kind == CANBERRA:
        return add_terms(<CanberraTerm*>NULL, CANBERRA, layout, values, query, metric.n_features)
    if metric.kind == BRAY_CURTIS:
        return add_terms(<BrayCurtisTerm*>NULL, BRAY_CURTIS, layout, values, query, metric.n_features)
    if metric.kind == NAN_L2:
        return add_terms(<NanL2Term*>NULL, NAN_L2, layout, values, query, metric.n_features)
    if metric.kind != LINF and metric.kind != LP:
        return add_terms(<GeneralTerm*>NULL, metric.kind, layout, values, query, metric.n_features)
    cdef lanes max_differences = add_terms(<LinfTerm*>NULL, LINF, layout, values, query, metric.n_features)
    if metric.kind == LP:
        return compute_lp_rdists(layout, metric, values, query, limit, max_differences)
    return max_differences


cdef inline lanes compute_rdists(
    Layout* layout, const Metric* metric, const real* values, const double* query, double limit
) noexcept nogil:
    """Return eight rdists. An rdist that exceeds `limit` may be returned as infinity."""
    if metric.kind == L2:
        return add_terms(<L2Term*>NULL, L2, layout, values, query, metric.n_features)
    if metric.kind == COSINE:
        return add_terms(<CosineTerm*>NULL, COSINE, layout, values, query, metric.n_features)
    return compute_non_l2_rdists(layout, metric, values, query, limit)


cdef inline uint64_t find_strip_hits(
    Term* term, const Metric* metric, const real* strips, const double* query, double limit, double* rdists
) noexcept nogil:
    """Return a bitmask of the rows within `limit` in INTERLEAVED_STRIPS consecutive strips.

    The strips are interleaved to hide the latency of each addition. `rdists` is written only if the mask is non-zero.
    LP uses LinfTerm. COSINE is bounded by L2 first, and only the strips that pass get exact rdists.
    """
    cdef DistanceKind kind = metric.kind
    cdef Py_ssize_t stride = metric.n_features * LANES
    cdef Py_ssize_t feature, strip
    cdef lanes totals[INTERLEAVED_STRIPS]
    cdef lanes auxiliary_sums[INTERLEAVED_STRIPS]
    cdef lanes value, column
    cdef uint64_t hits = 0
    for strip in range(INTERLEAVED_STRIPS):
        totals[strip] = auxiliary_sums[strip] = lanes_splat(0)
    for feature in range(metric.n_features):
        value = lanes_splat(query[feature])
        for strip in range(INTERLEAVED_STRIPS):
            column = lanes_read(strips + strip * stride + feature * LANES)
            if Term is CosineTerm:
                totals[strip] = add_term(<L2Term*>NULL, L2, totals[strip], &auxiliary_sums[strip], column, value)
            else:
                totals[strip] = add_term(term, kind, totals[strip], &auxiliary_sums[strip], column, value)
    for strip in range(INTERLEAVED_STRIPS):
        if Term is CosineTerm:
            value = bound_cosine_rdists(totals[strip], metric.n_features)
        else:
            value = totals[strip] = finish_rdist(term, totals[strip], auxiliary_sums[strip], metric.n_features)
        hits |= <uint64_t>lanes_le(value, lanes_splat(limit)) << strip * LANES
    if not hits:
        return 0
    for strip in range(INTERLEAVED_STRIPS):
        lanes_store(rdists + strip * LANES, totals[strip])
    if Term is CosineTerm or (Term is LinfTerm and kind == LP):  # so far these are the L2 or LINF rdists
        hits = 0
        for strip in range(INTERLEAVED_STRIPS):
            value = lanes_load(rdists + strip * LANES)
            if Term is LinfTerm:
                value = compute_lp_rdists(<Strip*>NULL, metric, strips + strip * stride, query, limit, value)
            else:
                value = refine_cosine_strip(strips + strip * stride, query, metric.n_features, limit, value)
            lanes_store(rdists + strip * LANES, value)
            hits |= <uint64_t>lanes_le(value, lanes_splat(limit)) << strip * LANES
    return hits
