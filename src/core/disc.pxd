# The points of a sphere that are within an angle of a centre. All angles are in degrees.
from libc.math cimport asin, fabs, sin
from libc.stdint cimport INT64_MAX, int64_t
from libc.string cimport memcpy


cdef extern from *:
    const double RADIANS_PER_DEGREE "0.017453292519943295"


# It has only doubles, so that an array of discs is a float64 table.
cdef struct Disc:
    double min_latitude
    double max_latitude
    double latitude
    double longitude
    double cos_latitude
    double max_longitude_difference
    double max_haversine  # the haversine of the radius


cdef inline double sin_degrees(double angle) noexcept nogil:
    return sin(angle * RADIANS_PER_DEGREE)


cdef inline double cos_degrees(double latitude) noexcept nogil:
    """The result is exactly 0 at a pole, where the longitude must not matter."""
    return sin_degrees(90 - fabs(latitude))


cdef inline double compute_haversine(double angle) noexcept nogil:
    cdef double half_chord = sin_degrees(angle / 2)
    return half_chord * half_chord


cdef inline Disc make_disc(double latitude, double longitude, double radius) noexcept nogil:
    """The bounding box has margins far above rounding, so only the haversine decides a row."""
    cdef double outer_radius = radius * (1 + 1e-6) + 1e-9
    cdef Disc disc
    disc.min_latitude = max(-90.0, latitude - outer_radius)
    disc.max_latitude = min(90.0, latitude + outer_radius)
    disc.latitude = latitude
    disc.longitude = longitude
    disc.cos_latitude = cos_degrees(latitude)
    disc.max_longitude_difference = 180
    if fabs(latitude) + outer_radius < 90:
        disc.max_longitude_difference = (
            asin(min(1.0, sin_degrees(outer_radius) / disc.cos_latitude)) / RADIANS_PER_DEGREE
        )
    disc.max_haversine = compute_haversine(radius) if radius < 180 else 2
    return disc


cdef inline double compute_longitude_difference(const Disc* disc, double longitude) noexcept nogil:
    """Return the difference in [0, 180]. Both longitudes must be in [-360, 360]."""
    cdef double difference = fabs(longitude - disc.longitude)
    difference = min(difference, fabs(difference - 360))
    return min(difference, 360 - difference)


cdef inline bint disc_may_contain(const Disc* disc, double longitude) noexcept nogil:
    return compute_longitude_difference(disc, longitude) <= disc.max_longitude_difference


cdef inline bint disc_contains(const Disc* disc, double latitude, double longitude) noexcept nogil:
    """Compare the haversine, sin(a)**2 + cos(centre's latitude) cos(latitude) sin(b)**2, with that of the radius.

    a and b are half the differences in latitude and longitude, in radians. Most rows need no sine: sin(x)**2 is in
    [x**2 (1 - x**2 / 3), x**2], and the two cosines differ by at most 2 a. The margins of 1e-9 cover rounding.
    """
    cdef double latitude_difference = fabs(latitude - disc.latitude)
    cdef double longitude_difference = compute_longitude_difference(disc, longitude)
    cdef double a = latitude_difference * (RADIANS_PER_DEGREE / 2)
    cdef double b = longitude_difference * (RADIANS_PER_DEGREE / 2)
    cdef double cosine = disc.cos_latitude
    cdef double upper_bound = (a * a + cosine * (cosine + 2 * a) * b * b) * (1 + 1e-9)
    cdef double lower_bound = (a * a + cosine * max(0.0, cosine - 2 * a) * b * b) * (1 - 1e-9 - max(a * a, b * b) / 3)
    if (upper_bound <= disc.max_haversine) | (lower_bound > disc.max_haversine):
        return upper_bound <= disc.max_haversine
    return disc.max_haversine >= (
        compute_haversine(latitude_difference)
        + cosine * cos_degrees(latitude) * compute_haversine(longitude_difference)
    )


cdef inline double key_to_double(int64_t key, bint is_float) noexcept nogil:
    """Invert `compute_keys` of knn_native/_metadata/key_column.py. A missing value gives NaN or -2**63."""
    cdef int64_t bits = key ^ (key >> 63 & INT64_MAX)
    cdef double value
    memcpy(&value, &bits, sizeof(value))
    return value if is_float else <double>key
