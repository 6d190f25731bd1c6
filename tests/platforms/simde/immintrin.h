/* Replaces the compiler's header, so that AVX-512 and VNNI kernels run on a CPU with only AVX2. */
#pragma once
#ifndef KNN_INSIDE_SIMDE
#define KNN_INSIDE_SIMDE
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/fma.h>

/* Intrinsics that SIMDe 0.7 lacks or misnames, following Intel's definitions. */
#define __mmask8 simde__mmask8
#ifndef _mm512_cvtps_pd
static inline simde__m512d convert_floats_to_doubles(simde__m256 a) {
    float input[8];
    double output[8];
    simde_mm256_storeu_ps(input, a);
    for (int i = 0; i < 8; i++) output[i] = input[i];
    return simde_mm512_loadu_pd(output);
}
#define _mm512_cvtps_pd convert_floats_to_doubles
#endif
#ifndef _mm512_cvtepi32_ps
static inline simde__m512 convert_ints_to_floats(simde__m512i a) {
    int32_t input[16];
    float output[16];
    simde_mm512_storeu_si512(input, a);
    for (int i = 0; i < 16; i++) output[i] = (float)input[i];
    return simde_mm512_loadu_ps(output);
}
#define _mm512_cvtepi32_ps convert_ints_to_floats
#endif
#undef _mm512_shuffle_f64x2
#define _mm512_shuffle_f64x2 simde_mm512_shuffle_f64x2
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif
