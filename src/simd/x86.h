/* SSE2, AVX2 and AVX-512. The build sets KNN_BITS, and KNN_VNNI if dpbusd is available. */
#include <immintrin.h>

#if KNN_BITS == 512
#define X(name) _mm512_##name
#define XI(name) _mm512_##name##_si512
#define vd_from_bits _mm512_castsi512_pd
#define vf_from_bits _mm512_castsi512_ps
typedef __m512d vd;
typedef __m512 vf;
typedef __m512i vbits;
enum { VD = 8, VF = 16, TILE_VECTORS = 4 };
#elif KNN_BITS == 256
#define X(name) _mm256_##name
#define XI(name) _mm256_##name##_si256
#define vd_from_bits _mm256_castsi256_pd
#define vf_from_bits _mm256_castsi256_ps
typedef __m256d vd;
typedef __m256 vf;
typedef __m256i vbits;
enum { VD = 4, VF = 8, TILE_VECTORS = 2 };
#else
#define X(name) _mm_##name
#define XI(name) _mm_##name##_si128
#define vd_from_bits _mm_castsi128_pd
#define vf_from_bits _mm_castsi128_ps
typedef __m128d vd;
typedef __m128 vf;
typedef __m128i vbits;
enum { VD = 2, VF = 4, TILE_VECTORS = 2 };
#endif

#define BINARY(name) \
    OP vd vd_##name(vd a, vd b) { return X(name##_pd)(a, b); } \
    OP vf vf_##name(vf a, vf b) { return X(name##_ps)(a, b); }
BINARY(add) BINARY(sub) BINARY(mul) BINARY(div) BINARY(min) BINARY(max)
#define vd_splat X(set1_pd)
#define vf_splat X(set1_ps)
#define vd_load X(loadu_pd)
#define vf_load X(loadu_ps)
#define vd_store X(storeu_pd)
#define vf_store X(storeu_ps)
#define vd_sqrt X(sqrt_pd)
#define vd_bits XI(castpd)
OP vd vd_abs(vd a) { return X(andnot_pd)(vd_splat(-0.0), a); }
OP vd vd_bits_as_fraction(vd a) { return X(or_pd)(vd_from_bits(X(srli_epi64)(vd_bits(a), 12)), vd_splat(1)); }
OP vd vd_fraction_as_bits(vd a) { return vd_from_bits(X(slli_epi64)(vd_bits(a), 12)); }
OP vf vf_abs(vf a) { return X(andnot_ps)(vf_splat(-0.0f), a); }
#define vf_sqrt X(sqrt_ps)
#define vf_bits XI(castps)
OP vf vf_with_low_bits(vf a, int32_t mask, int32_t bits) {
    return vf_from_bits(XI(or)(XI(and)(vf_bits(a), X(set1_epi32)(~mask)), X(set1_epi32)(bits)));
}
#if KNN_BITS < 256
#define BYTES_PER_MASK 16
OP uint32_t find_zero_bytes(const uint8_t *source) {
    return _mm_movemask_epi8(_mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)source), _mm_setzero_si128()));
}
#else
#define BYTES_PER_MASK 32
OP uint32_t find_zero_bytes(const uint8_t *source) {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256((const __m256i *)source), _mm256_setzero_si256()));
}
#endif
#define GATHER_FOUR(set, rows, index) set((rows)[0][index], (rows)[1][index], (rows)[2][index], (rows)[3][index])

#if KNN_BITS == 512
#define vf_fma _mm512_fmadd_ps
#define vf_load_strips(source, pitch) _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu_ps(source)), _mm256_loadu_ps((source) + (pitch)), 1)
OP vf vf_where_le(vf a, vf b, vf c) { return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_LE_OQ), c); }
OP vd vd_where_le(vd a, vd b, vd c) { return _mm512_maskz_mov_pd(_mm512_cmp_pd_mask(a, b, _CMP_LE_OQ), c); }
OP vd vd_widen(const float *source) { return _mm512_cvtps_pd(_mm256_loadu_ps(source)); }
OP vd vd_gather(const double **rows, ptrdiff_t index) {
    __m256d low = GATHER_FOUR(_mm256_setr_pd, rows, index), high = GATHER_FOUR(_mm256_setr_pd, rows + 4, index);
    return _mm512_insertf64x4(_mm512_castpd256_pd512(low), high, 1);
}
OP vd vd_gather_widen(const float **rows, ptrdiff_t index) {
    __m128 low = GATHER_FOUR(_mm_setr_ps, rows, index), high = GATHER_FOUR(_mm_setr_ps, rows + 4, index);
    return _mm512_cvtps_pd(_mm256_insertf128_ps(_mm256_castps128_ps256(low), high, 1));
}
OP void vd_transpose(vd *v) {
    vd a[8], b[8];
    for (int i = 0; i < 8; i += 2) a[i] = _mm512_unpacklo_pd(v[i], v[i + 1]), a[i + 1] = _mm512_unpackhi_pd(v[i], v[i + 1]);
    for (int i = 0; i < 4; i++) {
        int j = i + (i & 2);
        b[j] = _mm512_shuffle_f64x2(a[j], a[j + 2], 0x88), b[j + 2] = _mm512_shuffle_f64x2(a[j], a[j + 2], 0xDD);
    }
    for (int i = 0; i < 4; i++) v[i] = _mm512_shuffle_f64x2(b[i], b[i + 4], 0x88), v[i + 4] = _mm512_shuffle_f64x2(b[i], b[i + 4], 0xDD);
}
OP unsigned vd_le(vd a, vd b) { return _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ); }
OP unsigned vf_le(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
OP vf vf_differ(vf a, vf b) { return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ), vf_splat(1)); }
OP vd vd_keep(vd a, unsigned bits, int first) { return _mm512_mask_mov_pd(vd_splat(INFINITY), (__mmask8)(bits >> first), a); }
OP vd vd_count_greater(vd counts, vd rdists, vd indices, double rdist, int64_t index) {
    vbits one = _mm512_set1_epi64(1), keys = vd_bits(rdists), count = vd_bits(counts);
    keys = _mm512_mask_add_epi64(keys, _mm512_cmpgt_epi64_mask(vd_bits(indices), _mm512_set1_epi64(index)), keys, one);
    return _mm512_castsi512_pd(_mm512_mask_add_epi64(count, _mm512_cmpgt_epi64_mask(keys, vd_bits(vd_splat(rdist))), count, one));
}
#elif KNN_BITS == 256
#define vf_fma _mm256_fmadd_ps
OP vf vf_where_le(vf a, vf b, vf c) { return _mm256_and_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ), c); }
OP vd vd_where_le(vd a, vd b, vd c) { return _mm256_and_pd(_mm256_cmp_pd(a, b, _CMP_LE_OQ), c); }
OP vd vd_widen(const float *source) { return _mm256_cvtps_pd(_mm_loadu_ps(source)); }
OP vd vd_gather(const double **rows, ptrdiff_t index) { return GATHER_FOUR(_mm256_setr_pd, rows, index); }
OP vd vd_gather_widen(const float **rows, ptrdiff_t index) { return _mm256_cvtps_pd(GATHER_FOUR(_mm_setr_ps, rows, index)); }
OP void vd_transpose(vd *v) {
    vd a[4];
    for (int i = 0; i < 4; i += 2) a[i] = _mm256_unpacklo_pd(v[i], v[i + 1]), a[i + 1] = _mm256_unpackhi_pd(v[i], v[i + 1]);
    for (int i = 0; i < 2; i++) v[i] = _mm256_permute2f128_pd(a[i], a[i + 2], 0x20), v[i + 2] = _mm256_permute2f128_pd(a[i], a[i + 2], 0x31);
}
OP unsigned vd_le(vd a, vd b) { return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_LE_OQ)); }
OP unsigned vf_le(vf a, vf b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ)); }
OP vf vf_differ(vf a, vf b) { return _mm256_and_ps(_mm256_cmp_ps(a, b, _CMP_NEQ_UQ), vf_splat(1)); }
OP vd vd_keep(vd a, unsigned bits, int first) {
    vbits sign_shifts = _mm256_setr_epi64x(63 - first, 62 - first, 61 - first, 60 - first);
    return _mm256_blendv_pd(vd_splat(INFINITY), a, _mm256_castsi256_pd(_mm256_sllv_epi64(_mm256_set1_epi64x(bits), sign_shifts)));
}
OP vd vd_count_greater(vd counts, vd rdists, vd indices, double rdist, int64_t index) {
    vbits keys = _mm256_sub_epi64(vd_bits(rdists), _mm256_cmpgt_epi64(vd_bits(indices), _mm256_set1_epi64x(index)));
    return _mm256_castsi256_pd(_mm256_sub_epi64(vd_bits(counts), _mm256_cmpgt_epi64(keys, vd_bits(vd_splat(rdist)))));
}
#else
OP vf vf_where_le(vf a, vf b, vf c) { return _mm_and_ps(_mm_cmple_ps(a, b), c); }
OP vd vd_where_le(vd a, vd b, vd c) { return _mm_and_pd(_mm_cmple_pd(a, b), c); }
OP vf vf_fma(vf a, vf b, vf c) { return vf_add(vf_mul(a, b), c); }
OP vd vd_widen(const float *source) { return _mm_cvtps_pd(_mm_castsi128_ps(_mm_loadl_epi64((const __m128i *)source))); }
#define vd_gather(rows, index) _mm_setr_pd((rows)[0][index], (rows)[1][index])
#define vd_gather_widen vd_gather
OP void vd_transpose(vd *v) { vd first = _mm_unpacklo_pd(v[0], v[1]); v[1] = _mm_unpackhi_pd(v[0], v[1]); v[0] = first; }
OP unsigned vd_le(vd a, vd b) { return _mm_movemask_pd(_mm_cmple_pd(a, b)); }
OP unsigned vf_le(vf a, vf b) { return _mm_movemask_ps(_mm_cmple_ps(a, b)); }
OP vf vf_differ(vf a, vf b) { return _mm_and_ps(_mm_cmpneq_ps(a, b), vf_splat(1)); }
OP vd vd_keep(vd a, unsigned bits, int first) {
    vbits lane_bits = _mm_and_si128(_mm_set1_epi32(bits), _mm_setr_epi32(1 << first, 1 << first, 2 << first, 2 << first));
    return vd_max(a, _mm_and_pd(_mm_castsi128_pd(_mm_cmpeq_epi32(lane_bits, _mm_setzero_si128())), vd_splat(INFINITY)));
}
OP vd vd_count_greater(vd counts, vd rdists, vd indices, double rdist, int64_t index) {
    vbits borrow = _mm_srli_epi64(_mm_sub_epi64(_mm_set1_epi64x(index), vd_bits(indices)), 63);
    vbits difference = _mm_sub_epi64(_mm_sub_epi64(vd_bits(vd_splat(rdist)), vd_bits(rdists)), borrow);
    return _mm_castsi128_pd(_mm_add_epi64(vd_bits(counts), _mm_srli_epi64(difference, 63)));
}
#endif

#if KNN_BITS >= 256
typedef vbits vi;
#define vi_splat X(set1_epi32)
#define vi_add X(add_epi32)
#define vi_to_vf X(cvtepi32_ps)
OP void vi_store(void *output, vi a) { XI(storeu)((vbits *)output, a); }
OP vi vi_load(const void *source) { return XI(loadu)((const vbits *)source); }

/* GCC spills an accumulator around every instruction whose lane width is not its declared one. */
#ifdef _MSC_VER
#define DECLARE(name, lane) typedef vbits name
#define AS(type, value) (value)
#else
#define DECLARE(name, lane) typedef lane name __attribute__((vector_size(sizeof(vbits))))
#define AS(type, value) ((type)(value))
#endif

#define HAS_INTEGER_KEYS
DECLARE(vk, int32_t);
OP vk vk_min(vk a, vk b) { return AS(vk, X(min_epi32)(AS(vi, a), AS(vi, b))); }
OP vk vk_max(vk a, vk b) { return AS(vk, X(max_epi32)(AS(vi, a), AS(vi, b))); }
#define vk_from(a) AS(vk, vf_bits(a))
#define vk_to_vf(a) vf_from_bits(AS(vi, a))

#ifdef KNN_VNNI
#define NATIVE_INT8_DOT 1
enum { BYTE_MAX = 127, BYTE_OFFSET = 127, HALF_SUM_FEATURES = 0 };
DECLARE(vdot, int32_t);
#if KNN_BITS == 512
#define DPBUSD _mm512_dpbusd_epi32
#else
#define DPBUSD _mm256_dpbusd_avx_epi32
#endif
OP vdot vdot_add(vdot sum, vi row, vi query) { return AS(vdot, DPBUSD(AS(vi, sum), row, query)); }
OP vi vdot_total(vdot sum) { return AS(vi, sum); }
#else
/* maddubs saturates at 32767, and 2 * (90 + 90) * 90 is less than that. */
#define NATIVE_INT8_DOT 1
enum { BYTE_MAX = 90, BYTE_OFFSET = 90, HALF_SUM_FEATURES = 64 };
DECLARE(vdot, uint16_t);
OP vdot vdot_add(vdot sum, vi row, vi query) { return AS(vdot, X(add_epi16)(AS(vi, sum), X(maddubs_epi16)(row, query))); }
/* Volatile, or GCC keeps it in a register throughout the scan's tile, and spills one of the sums. */
#define EIGHT_ONES 1, 1, 1, 1, 1, 1, 1, 1
static const volatile union { int16_t elements[32]; vi vector; } ONES = {{EIGHT_ONES, EIGHT_ONES, EIGHT_ONES, EIGHT_ONES}};
OP vi vdot_total(vdot sum) { return X(madd_epi16)(AS(vi, sum), ONES.vector); }
#endif
OP vdot vdot_splat(int32_t start) { return AS(vdot, vi_splat(start)); }
#endif
