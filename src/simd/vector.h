/* The SIMD abstraction layer: the only CPU-specific code. It contains no algorithms.
 *
 * Each other header in this directory defines one CPU family's registers and tile size:
 *   vd    VD doubles          vf    VF floats
 *   vi    VF 32-bit integers  vdot  VF running sums of byte products
 * This file builds `lanes`, eight doubles on every CPU, out of vd.
 */
#pragma once
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__FAST_MATH__) || FLT_EVAL_METHOD == 2
#error "The exact distances and the bounds need IEEE arithmetic: no fast-math, and no x87."
#endif

#ifdef _MSC_VER
#pragma fp_contract(off)
#include <intrin.h>
#define OP static __forceinline
OP int find_lowest_bit(uint64_t bits) {
    unsigned long index;
    _BitScanForward64(&index, bits);
    return (int)index;
}
OP int count_bits(uint64_t bits) { int count = 0; for (; bits; bits &= bits - 1) count++; return count; }
#define prefetch(address) ((void)(address))
#else
#define OP static inline __attribute__((always_inline))
#define find_lowest_bit __builtin_ctzll
#define count_bits __builtin_popcountll
/* Without the asm, GCC treats a function that only prefetches as having no side effects, and removes its calls. */
OP void prefetch(const void *address) { __builtin_prefetch(address); __asm__ volatile(""); }
#endif

#if defined(KNN_PORTABLE)
#include "portable.h"
#elif defined(__x86_64__) || defined(_M_X64)
#include "x86.h"
#elif defined(__aarch64__) || defined(_M_ARM64)
#include "neon.h"
#else
#include "portable.h"
#endif

enum { LANES = 8, PARTS = LANES / VD, TILE_QUERIES = 6, PANEL_ROWS = TILE_VECTORS * VF };

#ifndef NATIVE_INT8_DOT
/* Scalar fallback for CPUs without an int8 dot product, so that every kernel compiles. The cost model avoids it. */
enum { BYTE_MAX = 127, BYTE_OFFSET = 0, HALF_SUM_FEATURES = 0 };
#define NATIVE_INT8_DOT 0
typedef struct { int32_t lane[VF]; } vi;
typedef vi vdot;
OP vi vi_load(const void *source) { vi result; memcpy(&result, source, sizeof result); return result; }
OP void vi_store(void *output, vi a) { memcpy(output, &a, sizeof a); }
OP vi vi_splat(int32_t x) { vi result; for (int i = 0; i < VF; i++) result.lane[i] = x; return result; }
OP vi vi_add(vi a, vi b) { for (int i = 0; i < VF; i++) a.lane[i] += b.lane[i]; return a; }
OP vf vi_to_vf(vi a) { float result[VF]; for (int i = 0; i < VF; i++) result[i] = (float)a.lane[i]; return vf_load(result); }
OP vdot vdot_add(vdot sum, vi row, vi query) {
    for (int i = 0; i < 4 * VF; i++) sum.lane[i / 4] += ((int8_t *)row.lane)[i] * ((int8_t *)query.lane)[i];
    return sum;
}
#define vdot_splat vi_splat
#define vdot_total(sum) (sum)
#endif

#ifndef BYTES_PER_MASK
/* Without a movemask instruction, a multiplication gathers one bit per byte. Every supported CPU is little-endian. */
#define BYTES_PER_MASK 8
OP uint32_t find_zero_bytes(const uint8_t *source) {
    uint64_t word, low_bits = 0x7F7F7F7F7F7F7F7F;
    memcpy(&word, source, 8);
    return (uint32_t)(~(((word & low_bits) + low_bits) | word | low_bits) * 0x0002040810204081 >> 56);
}
#endif
OP uint64_t find_nonzero_bytes(const uint8_t *source) {
    uint64_t bits = 0;
    for (int i = 0; i < 64; i += BYTES_PER_MASK) bits |= (uint64_t)find_zero_bytes(source + i) << i;
    return ~bits;
}

typedef struct { vd part[PARTS]; } lanes;

#define EACH_PART for (int i = 0; i < PARTS; i++)
#define LANES_OF(expression) { lanes result; EACH_PART result.part[i] = expression; return result; }
#define LANES_BINARY(name) OP lanes lanes_##name(lanes a, lanes b) LANES_OF(vd_##name(a.part[i], b.part[i]))
LANES_BINARY(add) LANES_BINARY(sub) LANES_BINARY(mul) LANES_BINARY(div) LANES_BINARY(min) LANES_BINARY(max)
OP lanes lanes_abs(lanes a) LANES_OF(vd_abs(a.part[i]))
OP lanes lanes_where_le(lanes a, lanes b, lanes c) LANES_OF(vd_where_le(a.part[i], b.part[i], c.part[i]))
OP lanes lanes_bits_as_fraction(lanes a) LANES_OF(vd_bits_as_fraction(a.part[i]))
OP lanes lanes_fraction_as_bits(lanes a) LANES_OF(vd_fraction_as_bits(a.part[i]))
OP lanes lanes_sqrt(lanes a) LANES_OF(vd_sqrt(a.part[i]))
OP lanes lanes_splat(double x) LANES_OF(vd_splat(x))
OP lanes lanes_load(const void *source) LANES_OF(vd_load((const double *)source + i * VD))
OP lanes lanes_widen(const float *source) LANES_OF(vd_widen(source + i * VD))
OP lanes lanes_gather(const double **rows, ptrdiff_t index) LANES_OF(vd_gather(rows + i * VD, index))
OP lanes lanes_gather_widen(const float **rows, ptrdiff_t index) LANES_OF(vd_gather_widen(rows + i * VD, index))
#define COLUMNS_OF(read) EACH_PART { \
    vd square[VD]; \
    for (int j = 0; j < VD; j++) square[j] = read(rows[i * VD + j] + index); \
    vd_transpose(square); \
    for (int j = 0; j < VD; j++) output[j].part[i] = square[j]; \
}
OP void lanes_load_columns(const double **rows, ptrdiff_t index, lanes *output) { COLUMNS_OF(vd_load) }
OP void lanes_widen_columns(const float **rows, ptrdiff_t index, lanes *output) { COLUMNS_OF(vd_widen) }
OP lanes lanes_keep(lanes a, unsigned bits) LANES_OF(vd_keep(a.part[i], bits, i * VD))
OP lanes lanes_count_greater(lanes counts, lanes rdists, lanes indices, double rdist, int64_t index)
    LANES_OF(vd_count_greater(counts.part[i], rdists.part[i], indices.part[i], rdist, index))
OP void lanes_store(void *output, lanes a) { EACH_PART vd_store((double *)output + i * VD, a.part[i]); }
OP unsigned lanes_le(lanes a, lanes b) {
    unsigned bits = 0;
    EACH_PART bits |= vd_le(a.part[i], b.part[i]) << (i * VD);
    return bits;
}

/* `floats` has a lane for each query of a packet: eight, or VF if that is larger. */
enum { PACKET_SIZE = VF > LANES ? VF : LANES, FLOAT_PARTS = PACKET_SIZE / VF };
typedef struct { vf part[FLOAT_PARTS]; } floats;
#define FLOATS_OF(expression) { floats result; for (int i = 0; i < FLOAT_PARTS; i++) result.part[i] = expression; return result; }
#define FLOATS_BINARY(name, op) OP floats name(floats a, floats b) FLOATS_OF(op(a.part[i], b.part[i]))
FLOATS_BINARY(floats_add, vf_add) FLOATS_BINARY(floats_sub, vf_sub) FLOATS_BINARY(floats_mul, vf_mul)
FLOATS_BINARY(floats_min, vf_min) FLOATS_BINARY(floats_max, vf_max)
OP floats floats_splat(float x) FLOATS_OF(vf_splat(x))
OP floats floats_load(const float *source) FLOATS_OF(vf_load(source + i * VF))
#ifndef vf_load_strips
#define vf_load_strips(source, pitch) vf_load(source)
#endif
OP floats floats_load_strips(const float *source, ptrdiff_t pitch) FLOATS_OF(vf_load_strips(source + i * VF, pitch))
OP floats floats_abs(floats a) FLOATS_OF(vf_abs(a.part[i]))
OP floats floats_sqrt(floats a) FLOATS_OF(vf_sqrt(a.part[i]))
OP floats floats_fma(floats a, floats b, floats c) FLOATS_OF(vf_fma(a.part[i], b.part[i], c.part[i]))
OP floats floats_where_le(floats a, floats b, floats c) FLOATS_OF(vf_where_le(a.part[i], b.part[i], c.part[i]))
OP void floats_store(float *output, floats a) { for (int i = 0; i < FLOAT_PARTS; i++) vf_store(output + i * VF, a.part[i]); }
OP unsigned floats_le(floats a, floats b) {
    unsigned bits = 0;
    for (int i = 0; i < FLOAT_PARTS; i++) bits |= vf_le(a.part[i], b.part[i]) << (i * VF);
    return bits;
}

/* `keys` are positive floats. Where integer comparison is faster, the CPU's header defines vk as an integer vector. */
#ifndef HAS_INTEGER_KEYS
typedef vf vk;
#define vk_min vf_min
#define vk_max vf_max
#define vk_from(a) (a)
#define vk_to_vf(a) (a)
#endif
typedef struct { vk part[FLOAT_PARTS]; } keys;
#define KEYS_OF(expression) { keys result; for (int i = 0; i < FLOAT_PARTS; i++) result.part[i] = expression; return result; }
OP keys keys_min(keys a, keys b) KEYS_OF(vk_min(a.part[i], b.part[i]))
OP keys keys_max(keys a, keys b) KEYS_OF(vk_max(a.part[i], b.part[i]))
OP keys keys_load(const float *source) KEYS_OF(vk_from(vf_load(source + i * VF)))
OP keys keys_with_low_bits(floats a, int32_t mask, int32_t bits) KEYS_OF(vk_from(vf_with_low_bits(a.part[i], mask, bits)))
OP void keys_store(float *output, keys a) { for (int i = 0; i < FLOAT_PARTS; i++) vf_store(output + i * VF, vk_to_vf(a.part[i])); }
