/* 64-bit Arm. The build sets KNN_DOTPROD if sdot is available. */
#include <arm_neon.h>

typedef float64x2_t vd;
typedef float32x4_t vf;
enum { VD = 2, VF = 4, TILE_VECTORS = 3 };

#define BINARY(name) \
    OP vd vd_##name(vd a, vd b) { return v##name##q_f64(a, b); } \
    OP vf vf_##name(vf a, vf b) { return v##name##q_f32(a, b); }
BINARY(add) BINARY(sub) BINARY(mul) BINARY(div) BINARY(min) BINARY(max)
#define vd_splat vdupq_n_f64
#define vf_splat vdupq_n_f32
#define vd_load vld1q_f64
#define vf_load vld1q_f32
#define vd_store vst1q_f64
#define vf_store vst1q_f32
#define vd_abs vabsq_f64
#define vf_abs vabsq_f32
#define vd_sqrt vsqrtq_f64
#define vd_bits vreinterpretq_u64_f64
#define vd_gather(rows, index) vsetq_lane_f64((rows)[1][index], vd_splat((rows)[0][index]), 1)
#define vd_gather_widen vd_gather
static const uint64_t VD_BITS[] = {1, 2};
static const uint32_t VF_BITS[] = {1, 2, 4, 8};

OP vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
#define vf_sqrt vsqrtq_f32
OP vf vf_where_le(vf a, vf b, vf c) { return vbslq_f32(vcleq_f32(a, b), c, vf_splat(0)); }
OP vd vd_bits_as_fraction(vd a) { return vreinterpretq_f64_u64(vsriq_n_u64(vd_bits(vd_splat(1)), vd_bits(a), 12)); }
OP vd vd_fraction_as_bits(vd a) { return vreinterpretq_f64_u64(vshlq_n_u64(vd_bits(a), 12)); }
OP vd vd_where_le(vd a, vd b, vd c) { return vbslq_f64(vcleq_f64(a, b), c, vd_splat(0)); }
OP vf vf_with_low_bits(vf a, int32_t mask, int32_t bits) { return vbslq_f32(vdupq_n_u32(mask), vreinterpretq_f32_u32(vdupq_n_u32(bits)), a); }
OP vd vd_widen(const float *source) { return vcvt_f64_f32(vld1_f32(source)); }
OP void vd_transpose(vd *v) { vd first = vzip1q_f64(v[0], v[1]); v[1] = vzip2q_f64(v[0], v[1]); v[0] = first; }
OP unsigned vd_le(vd a, vd b) { return (unsigned)vaddvq_u64(vandq_u64(vcleq_f64(a, b), vld1q_u64(VD_BITS))); }
OP unsigned vf_le(vf a, vf b) { return vaddvq_u32(vandq_u32(vcleq_f32(a, b), vld1q_u32(VF_BITS))); }
OP vf vf_differ(vf a, vf b) { return vbslq_f32(vceqq_f32(a, b), vf_splat(0), vf_splat(1)); }
OP vd vd_keep(vd a, unsigned bits, int first) {
    return vbslq_f64(vtstq_u64(vdupq_n_u64(bits >> first), vld1q_u64(VD_BITS)), a, vd_splat(INFINITY));
}
OP vd vd_count_greater(vd counts, vd rdists, vd indices, double rdist, int64_t index) {
    uint64x2_t keys = vsubq_u64(vd_bits(rdists), vcgtq_u64(vd_bits(indices), vdupq_n_u64(index)));
    return vreinterpretq_f64_u64(vsubq_u64(vd_bits(counts), vcgtq_u64(keys, vd_bits(vd_splat(rdist)))));
}

#ifdef KNN_DOTPROD
#define NATIVE_INT8_DOT 1
enum { BYTE_MAX = 127, BYTE_OFFSET = 0, HALF_SUM_FEATURES = 0 };
typedef int32x4_t vi;
typedef vi vdot;
#define vi_splat vdupq_n_s32
#define vi_add vaddq_s32
#define vi_to_vf vcvtq_f32_s32
#define vdot_splat vi_splat
#define vdot_total(sum) (sum)
OP void vi_store(void *output, vi a) { vst1q_s32((int32_t *)output, a); }
OP vi vi_load(const void *source) { return vld1q_s32((const int32_t *)source); }
OP vdot vdot_add(vdot sum, vi row, vi query) { return vdotq_s32(sum, vreinterpretq_s8_s32(row), vreinterpretq_s8_s32(query)); }
#endif
