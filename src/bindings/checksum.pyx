# The extension knn_native._native.checksum: Yann Collet's XXH64 hash with seed 0, over blocks in parallel.
# It is compiled for the baseline ISA only, since a vectorised 64-bit multiplication is slower than the scalar one.
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint64_t, uint8_t

from runtime.team cimport Team, Worker, create_team, team_run, worker_add_work


cdef extern from *:
    const uint64_t PRIME_1 "0x9E3779B185EBCA87ULL"
    const uint64_t PRIME_2 "0xC2B2AE3D27D4EB4FULL"
    const uint64_t PRIME_3 "0x165667B19E3779F9ULL"
    const uint64_t PRIME_4 "0x85EBCA77C2B2AE63ULL"
    const uint64_t PRIME_5 "0x27D4EB2F165667C5ULL"


cdef struct HashJob:
    const uint8_t* data
    Py_ssize_t size
    Py_ssize_t block_size
    uint8_t* digests


cdef inline uint64_t read_uint32(const uint8_t* data) noexcept nogil:
    """Read a little-endian value on any host. Compilers merge the bytes into one load."""
    return <uint64_t>data[0] | <uint64_t>data[1] << 8 | <uint64_t>data[2] << 16 | <uint64_t>data[3] << 24


cdef inline uint64_t read_uint64(const uint8_t* data) noexcept nogil:
    return read_uint32(data) | read_uint32(data + 4) << 32


cdef inline uint64_t rotate_left(uint64_t value, int bit_count) noexcept nogil:
    return value << bit_count | value >> (64 - bit_count)


cdef inline uint64_t mix_word(uint64_t accumulator, uint64_t word) noexcept nogil:
    return rotate_left(accumulator + word * PRIME_2, 31) * PRIME_1


cdef inline uint64_t merge_accumulator(uint64_t digest, uint64_t accumulator) noexcept nogil:
    return (digest ^ mix_word(0, accumulator)) * PRIME_1 + PRIME_4


cdef inline uint64_t hash_stripes(const uint8_t* data, Py_ssize_t stripe_count) noexcept nogil:
    """Return the merged accumulators of `stripe_count` stripes of 32 bytes."""
    cdef uint64_t first = PRIME_1 + PRIME_2
    cdef uint64_t second = PRIME_2
    cdef uint64_t third = 0
    cdef uint64_t fourth = third - PRIME_1
    cdef Py_ssize_t _stripe
    for _stripe in range(stripe_count):
        first = mix_word(first, read_uint64(data))
        second = mix_word(second, read_uint64(data + 8))
        third = mix_word(third, read_uint64(data + 16))
        fourth = mix_word(fourth, read_uint64(data + 24))
        data += 32
    cdef uint64_t digest = rotate_left(first, 1) + rotate_left(second, 7)
    digest += rotate_left(third, 12) + rotate_left(fourth, 18)
    digest = merge_accumulator(digest, first)
    digest = merge_accumulator(digest, second)
    digest = merge_accumulator(digest, third)
    return merge_accumulator(digest, fourth)


cdef uint64_t compute_xxh64(const uint8_t* data, Py_ssize_t size) noexcept nogil:
    cdef uint64_t digest = hash_stripes(data, size // 32) if size >= 32 else PRIME_5
    cdef Py_ssize_t offset = size - size % 32
    digest += <uint64_t>size
    while offset + 8 <= size:
        digest = rotate_left(digest ^ mix_word(0, read_uint64(data + offset)), 27) * PRIME_1 + PRIME_4
        offset += 8
    if offset + 4 <= size:
        digest = rotate_left(digest ^ read_uint32(data + offset) * PRIME_1, 23) * PRIME_2 + PRIME_3
        offset += 4
    while offset < size:
        digest = rotate_left(digest ^ data[offset] * PRIME_5, 11) * PRIME_1
        offset += 1
    digest = (digest ^ digest >> 33) * PRIME_2
    digest = (digest ^ digest >> 29) * PRIME_3
    return digest ^ digest >> 32


cdef void run_hash_task(void* context, Py_ssize_t block, Worker* worker) noexcept nogil:
    cdef const HashJob* job = <HashJob*>context
    cdef Py_ssize_t start = block * job.block_size
    cdef Py_ssize_t size = min(job.block_size, job.size - start)
    cdef int byte
    if worker_add_work(worker, size / 4):
        return
    cdef uint64_t digest = compute_xxh64(job.data + start, size)
    for byte in range(8):
        job.digests[8 * block + byte] = <uint8_t>(digest >> 8 * byte)


def hash_blocks(const uint8_t[::1] data not None, Py_ssize_t block_size, int threads):
    """Return the little-endian XXH64 of each `block_size` bytes of `data`, concatenated. The last may be shorter."""
    if block_size < 1:
        raise ValueError(f"block_size must be at least 1, got {block_size}")
    cdef Py_ssize_t size = data.shape[0]
    if size == 0:
        return b""
    cdef Py_ssize_t block_count = (size - 1) // block_size + 1
    cdef Team team = create_team(threads)
    digests = PyBytes_FromStringAndSize(NULL, 8 * block_count)
    cdef HashJob job = HashJob(&data[0], size, block_size, <uint8_t*>PyBytes_AS_STRING(digests))
    team_run(&team, run_hash_task, &job, block_count, 0)
    return digests
