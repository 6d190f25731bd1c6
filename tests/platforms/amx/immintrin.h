/* Adds a software model of the AMX tile instructions to the next <immintrin.h>: the compiler's, or SIMDe's.
 *
 * It follows the pseudocode of Intel's Software Developer's Manual, accesses exactly the bytes that the instructions
 * do, and aborts where they would fault. It also aborts if a thread loads a configuration without releasing the last.
 */
#pragma once
#include_next <immintrin.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int row_count, row_bytes; uint8_t rows[16][64]; } ModelTile;
static _Thread_local ModelTile model_tiles[8];
static _Thread_local int model_is_configured;

/* tests/native/test_amx.py reads these with ctypes. */
_Atomic long amx_model_configured_threads, amx_model_dot_count;

#define MODEL_REQUIRE(condition) \
    do { if (!(condition)) { fprintf(stderr, "%s requires %s\n", __func__, #condition); abort(); } } while (0)

static void model_load_config(const void *source) {
    const uint8_t *config = source;
    MODEL_REQUIRE(!model_is_configured);
    MODEL_REQUIRE(config[0] == 1);
    for (int i = 1; i < 64; i++) {
        int is_shape = (16 <= i && i < 32) || (48 <= i && i < 56);
        MODEL_REQUIRE(is_shape || config[i] == 0);
    }
    memset(model_tiles, 0, sizeof model_tiles);
    for (int i = 0; i < 8; i++) {
        ModelTile *tile = model_tiles + i;
        tile->row_bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8;
        tile->row_count = config[48 + i];
        MODEL_REQUIRE(tile->row_bytes <= 64 && tile->row_count <= 16);
        MODEL_REQUIRE((tile->row_bytes == 0) == (tile->row_count == 0));
    }
    model_is_configured = 1;
    amx_model_configured_threads++;
}

static void model_release(void) {
    amx_model_configured_threads -= model_is_configured;
    model_is_configured = 0;
}

static ModelTile *model_get_tile(int tmm) {
    MODEL_REQUIRE(model_is_configured);
    MODEL_REQUIRE(0 <= tmm && tmm < 8 && model_tiles[tmm].row_count > 0);
    MODEL_REQUIRE(model_tiles[tmm].row_bytes % 4 == 0);
    return model_tiles + tmm;
}

static void model_zero(int tmm) { memset(model_get_tile(tmm)->rows, 0, sizeof model_tiles->rows); }

static void model_load(int tmm, const void *source, long pitch) {
    ModelTile *tile = model_get_tile(tmm);
    for (int i = 0; i < tile->row_count; i++) memcpy(tile->rows[i], (const char *)source + i * pitch, tile->row_bytes);
}

static void model_store(int tmm, void *output, long pitch) {
    ModelTile *tile = model_get_tile(tmm);
    for (int i = 0; i < tile->row_count; i++) memcpy((char *)output + i * pitch, tile->rows[i], tile->row_bytes);
}

/* tdpbsud: the first source is signed and the second unsigned. The sums wrap. */
static void model_dot_add(int sums_tmm, int left_tmm, int right_tmm) {
    ModelTile *sums = model_get_tile(sums_tmm), *left = model_get_tile(left_tmm), *right = model_get_tile(right_tmm);
    MODEL_REQUIRE(sums != left && sums != right && left != right);
    MODEL_REQUIRE(sums->row_count == left->row_count);
    MODEL_REQUIRE(sums->row_bytes == right->row_bytes);
    MODEL_REQUIRE(left->row_bytes == 4 * right->row_count);
    for (int m = 0; m < sums->row_count; m++) {
        uint32_t totals[16];
        memcpy(totals, sums->rows[m], sizeof totals);
        for (int k = 0; k < right->row_count; k++) {
            uint32_t words[16];
            memcpy(words, right->rows[k], sizeof words);
            for (int i = 0; i < 4; i++) {
                int32_t factor = (int8_t)left->rows[m][4 * k + i];
                for (int n = 0; n < 16; n++) totals[n] += factor * (words[n] >> 8 * i & 255);
            }
        }
        memcpy(sums->rows[m], totals, sums->row_bytes);
    }
    amx_model_dot_count++;
}

#undef _tile_loadconfig
#undef _tile_release
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig model_load_config
#define _tile_release model_release
#define _tile_zero model_zero
#define _tile_loadd model_load
#define _tile_stored model_store
#define _tile_dpbsud model_dot_add

#if defined(__AVX512BW__) && !defined(__AVX512VNNI__)
/* vpdpbusd for a host with AVX-512 but no VNNI: the even and the odd bytes are multiplied as 16-bit integers. */
static inline __m512i model_dpbusd(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
    __m512i even = _mm512_madd_epi16(
        _mm512_and_si512(unsigned_bytes, _mm512_set1_epi16(255)), _mm512_srai_epi16(_mm512_slli_epi16(signed_bytes, 8), 8));
    __m512i odd = _mm512_madd_epi16(_mm512_srli_epi16(unsigned_bytes, 8), _mm512_srai_epi16(signed_bytes, 8));
    return _mm512_add_epi32(sums, _mm512_add_epi32(even, odd));
}
#define _mm512_dpbusd_epi32 model_dpbusd
#endif
