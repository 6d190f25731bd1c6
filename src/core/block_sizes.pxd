# Block and task sizes. They affect speed and memory use, never results.
# The sizes of the register tile depend on the CPU, and are in simd/.
from simd.vector cimport TILE_QUERIES


cdef enum:
    # Collectors.
    MAX_OFFERS = 64     # maximum number of offers between two calls of `collector_needs_flush`
    RADIUS_BATCH = 256  # replaces k in the queue size of the RADIUS and COUNT collectors
    MERGES_PER_TASK = 256

    # The kd-tree.
    MAX_LEAF_ROWS = 64  # at most MAX_OFFERS, and at most the bit width of uint64
    MIN_LEAF_ROWS = 8
    SCREEN_STRIP_MULTIPLE = 2  # screening reads a multiple of this many strips, so it may read past the end of a leaf
    MIN_SCREENED_FEATURES = 6  # for a single query; with fewer features, exact rdists cost no more than screening
    MIN_PREFETCHED_TREE_BYTES = 1 << 20  # of strips; a smaller tree stays in the L2 cache between single queries
    MAX_PREFETCHED_CHILD_BYTES = 4096    # the hardware prefetcher loads the rest of a larger leaf
    BUCKET_BYTES = 256 << 10  # size of the rows in one presort bucket, which must fit the L2 cache
    MIN_BUCKET_ROWS = 512
    MIN_PRESORTED_BUCKETS = 24
    NODES_PER_TASK = 8
    MIN_SORTED_QUERIES = 64  # without packets, a smaller batch is searched in input order
    MIN_PACKED_QUERIES = 16  # a smaller batch is searched one query at a time
    MAX_PACKET_K = 128
    KEY_SLOT_BITS = 10       # bits of a key that store the hit index; each one halves the precision of the rdist
    MAX_PENDING_VISITS = 512  # the tree depth is under 64, and each level adds at most 7 stack entries
    ROUTED_PER_TASK = 512
    MAX_QUERIES_PER_TASK = 512

    # Both scans.
    MAX_BLOCK_QUERIES = 32 * TILE_QUERIES
    MAX_BLOCK_ENTRIES = 1 << 20  # total over the collectors of one query block
    PACKED_PER_TASK = 500_000  # in matrix elements

    # The scan with a bound. A cache block of panels and a block of queries fit the L2 cache together.
    CACHE_BLOCK_WORDS = 24 << 10
    QUERY_BLOCK_WORDS = 48 << 10
    MIN_FULL_TILE = 3  # a tile with fewer queries is scanned one query at a time
    MIN_CANDIDATE_CAPACITY = 1024
    MIN_PREFETCHED_VALUES = 1 << 19  # a smaller table stays in the cache, where prefetching its rows only costs time
    PROJECTED_PER_TASK = 8 * TILE_QUERIES

    # The exact scan. A cache block of strips fits the L1 cache.
    INTERLEAVED_STRIPS = 4  # enough independent sums to hide the latency of an addition
    EXACT_CACHE_BLOCK_BYTES = 16 << 10
    EXACT_QUERY_BLOCK_BYTES = 256 << 10

    # Precomputed distances.
    SELECTED_PER_TASK = 1 << 17

    # Listed rows.
    LISTING_BLOCK_ROWS = 256
    MIN_LISTED_SCREEN_FEATURES = 24  # with fewer features, an exact rdist costs little more than screening a row

    # The inverted index.
    ACCUMULATED_ROWS = 32768  # rows per block, so that their float32 accumulators fit the L2 cache
    DENSE_FEATURE_RATIO = 8  # a feature that is nonzero in at least 1 / ratio of the rows is stored as a dense column
    SPARSE_CANDIDATES = 1024
    SPARSE_QUERIES_PER_TASK = 16

    # Row transforms.
    TRANSFORMED_PER_TASK = 16384  # in matrix elements
