# Arena allocation: each thread gets one block of scratch memory, and allocates its arrays from it in sequence.
#
# A layout is written once, as a function that calls `arena_alloc`. Called with a NULL arena, that function
# accesses no memory, and leaves the arena pointer equal to the layout's size in bytes.
from runtime.system cimport RED_ZONE, poison_memory


cdef enum:
    CACHE_LINE = 64


cdef inline size_t round_up_to_cache_line(size_t size) noexcept nogil:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


cdef inline void* arena_alloc(char** arena, size_t size) noexcept nogil:
    """Allocate `size` bytes, aligned to a cache line. Under AddressSanitizer a red zone follows them."""
    cdef char* start = arena[0]
    arena[0] = <char*>(<size_t>start + round_up_to_cache_line(size + RED_ZONE))
    poison_memory(<char*>(<size_t>start + size), RED_ZONE)
    return start
