# The operations that amx.h provides. AMX has eight matrix registers, tmm0 to tmm7, whose shapes a thread configures.
#
# A register's number is encoded in the instruction, so it must be an integer literal. A `pitch` is in bytes.
from libc.stdint cimport uint16_t, uint8_t


# The 64-byte operand of ldtilecfg. Unused bytes must be 0.
cdef struct AmxConfig:
    uint8_t palette
    uint8_t reserved[15]
    uint16_t row_bytes[16]
    uint8_t row_counts[16]


cdef extern from "simd/amx.h" nogil:
    enum:
        HAS_AMX           # 1 only in the amx module
        TMM_ROWS          # the maximum number of rows in a register
        TMM_WORDS         # the maximum number of four-byte words in a register's row
        AMX_QUERIES       # in the AMX tile: two registers
        MAX_TILE_QUERIES  # in any tile of this build

    void amx_load_config(const AmxConfig* config)
    void amx_release()
    void amx_zero(int tmm)
    void amx_load(int tmm, const void* source, Py_ssize_t pitch)
    void amx_store(int tmm, void* output, Py_ssize_t pitch)
    # sums[i][j] += queries[i][w] . rows[w][j] for every w, modulo 2**32. A word of `queries` is four signed bytes, and
    # a word of `rows` four unsigned bytes.
    void amx_dot_add(int sums, int queries, int rows)
