/* The scalar fallback for other CPUs: one value per register. */
typedef double vd;
typedef float vf;
enum { VD = 1, VF = 1, TILE_VECTORS = 4 };

#define BINARY(name, expression) \
    OP vd vd_##name(vd a, vd b) { return expression; } \
    OP vf vf_##name(vf a, vf b) { return expression; }
BINARY(add, a + b) BINARY(sub, a - b) BINARY(mul, a * b) BINARY(div, a / b)
BINARY(min, a < b ? a : b) BINARY(max, a > b ? a : b)
#define vd_splat(x) ((vd)(x))
#define vf_splat(x) ((vf)(x))
#define vf_load(source) (*(source))
#define vd_widen(source) ((vd)*(source))
#define vf_store(output, a) (*(output) = (a))
#define vd_abs fabs
#define vf_abs fabsf
#define vd_sqrt sqrt
#define vd_gather(rows, index) ((vd)(rows)[0][index])
#define vd_gather_widen vd_gather
#define vd_transpose(v) ((void)0)
#define vd_le(a, b) ((unsigned)((a) <= (b)))
#define vf_le vd_le

OP vd vd_load(const double *source) { vd a; memcpy(&a, source, sizeof a); return a; }
OP void vd_store(double *output, vd a) { memcpy(output, &a, sizeof a); }
OP int64_t vd_bits(vd a) { int64_t bits; memcpy(&bits, &a, sizeof bits); return bits; }
OP vd vd_from_bits(uint64_t bits) { vd a; memcpy(&a, &bits, sizeof a); return a; }
OP vd vd_bits_as_fraction(vd a) { return vd_from_bits((uint64_t)vd_bits(a) >> 12 | (uint64_t)vd_bits(1)); }
OP vd vd_fraction_as_bits(vd a) { return vd_from_bits((uint64_t)vd_bits(a) << 12); }
OP vf vf_fma(vf a, vf b, vf c) { return a * b + c; }
#define vf_sqrt sqrtf
OP vf vf_where_le(vf a, vf b, vf c) { return a <= b ? c : 0; }
OP vd vd_where_le(vd a, vd b, vd c) { return a <= b ? c : 0; }
OP vf vf_with_low_bits(vf a, int32_t mask, int32_t bits) {
    int32_t value_bits;
    memcpy(&value_bits, &a, sizeof value_bits);
    value_bits = (value_bits & ~mask) | bits;
    memcpy(&a, &value_bits, sizeof value_bits);
    return a;
}
OP vf vf_differ(vf a, vf b) { return a != b; }
OP vd vd_keep(vd a, unsigned bits, int first) { return bits >> first & 1 ? a : INFINITY; }
OP vd vd_count_greater(vd counts, vd rdists, vd indices, double rdist, int64_t index) {
    int64_t count = vd_bits(counts) + (rdist < rdists || (rdist == rdists && index < vd_bits(indices)));
    memcpy(&counts, &count, sizeof counts);
    return counts;
}
