# A bounded max-heap for every query of a packet at once, with no branches.
#
# A *key* is a row's screened rdist with the lowest KEY_SLOT_BITS of its mantissa replaced by its hit index. So keys
# have the order of their rdists, up to a relative KEY_ERROR = 2**(KEY_SLOT_BITS - 23), and each key identifies its
# row. Vector j stores each lane's j-th smallest key. Inserting a hit is one pass of insertion sort, with one min and
# one max per vector. The pass processes one block of keys at a time, so that the block stays in registers.
from core.block_sizes cimport KEY_SLOT_BITS, MAX_LEAF_ROWS, MAX_PACKET_K
from simd.vector cimport (
    PACKET_SIZE, floats, floats_load, floats_min, floats_splat, floats_store, keys, keys_load, keys_max, keys_min,
    keys_store, keys_with_low_bits,
)


cdef extern from *:
    const float NO_KEY "0x1p121f"  # greater than MAX_SCREENED, the largest valid screened rdist


cdef enum:
    BLOCK_KEYS = 11  # the largest block that fits in 16 vector registers
    MAX_KEYS = MAX_PACKET_K + BLOCK_KEYS


# Tag types for the number of keys in a block.
cdef struct ThreeKeys:
    char unused
cdef struct SixKeys:
    char unused
cdef struct BlockOfKeys:
    char unused

ctypedef fused BlockTag:
    ThreeKeys
    SixKeys
    BlockOfKeys


cdef inline int compute_key_count(Py_ssize_t k) noexcept nogil:
    """Return the number of keys per lane: at least k + 1, so that a near tie with the k-th key can be detected."""
    cdef int remainder = <int>k % BLOCK_KEYS
    return <int>k - remainder + (3 if remainder < 3 else 6 if remainder < 6 else BLOCK_KEYS)


cdef inline void keys_clear(float* sorted_keys, Py_ssize_t k) noexcept nogil:
    cdef int i
    for i in range(compute_key_count(k)):
        floats_store(sorted_keys + i * PACKET_SIZE, floats_splat(NO_KEY))


cdef inline void insert_into_block(
    BlockTag* size_tag, float* sorted_keys, float* input_keys, Py_ssize_t n_hits
) noexcept nogil:
    """Insert the `input_keys` keys, and replace each with the key that it evicts, which is input to the next block."""
    cdef int last = 2 if BlockTag is ThreeKeys else 5 if BlockTag is SixKeys else BLOCK_KEYS - 1
    cdef keys block[BLOCK_KEYS]
    cdef keys key
    cdef Py_ssize_t hit, i
    for i in range(last + 1):
        block[i] = keys_load(sorted_keys + i * PACKET_SIZE)
    for hit in range(n_hits):
        key = keys_load(input_keys + hit * PACKET_SIZE)
        keys_store(input_keys + hit * PACKET_SIZE, keys_max(block[last], key))
        for i in range(last):
            block[last - i] = keys_min(block[last - i], keys_max(block[last - i - 1], key))
        block[0] = keys_min(block[0], key)
    for i in range(last + 1):
        keys_store(sorted_keys + i * PACKET_SIZE, block[i])


cdef inline void keys_insert(float* sorted_keys, int k, const float* rdists, int first, int end) noexcept nogil:
    """Insert the hits in [first, end), which number at most MAX_LEAF_ROWS. The layout of `rdists` is [hit][lane]."""
    cdef float input_keys[MAX_LEAF_ROWS * PACKET_SIZE]
    cdef floats clamped_rdists
    cdef keys hit_keys
    cdef int remaining_keys = compute_key_count(k)
    cdef int hit
    for hit in range(first, end):
        clamped_rdists = floats_min(floats_load(rdists + hit * PACKET_SIZE), floats_splat(NO_KEY))
        hit_keys = keys_with_low_bits(clamped_rdists, (1 << KEY_SLOT_BITS) - 1, hit)
        keys_store(input_keys + (hit - first) * PACKET_SIZE, hit_keys)
    while remaining_keys >= BLOCK_KEYS:
        insert_into_block(<BlockOfKeys*>NULL, sorted_keys, input_keys, end - first)
        sorted_keys += BLOCK_KEYS * PACKET_SIZE
        remaining_keys -= BLOCK_KEYS
    if remaining_keys == 6:
        insert_into_block(<SixKeys*>NULL, sorted_keys, input_keys, end - first)
    elif remaining_keys == 3:
        insert_into_block(<ThreeKeys*>NULL, sorted_keys, input_keys, end - first)
