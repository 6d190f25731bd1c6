"""The checksum of format 3, which threads can compute in parallel."""

from knn_native._native.checksum import hash_blocks
from knn_native._native.threads import choose_thread_count

BLOCK_BYTES = 1 << 20


class BlockChecksum:
    """The XXH64 of the concatenated XXH64 digests of the input's blocks. It has the interface of a `hashlib` hash."""

    digest_size = 8

    def __init__(self) -> None:
        self._block_digests = bytearray()
        self._partial_block = bytearray()

    def update(self, data: bytes | memoryview) -> None:
        remaining = memoryview(data)
        if self._partial_block:
            missing_count = BLOCK_BYTES - len(self._partial_block)
            self._partial_block += remaining[:missing_count]
            if len(self._partial_block) < BLOCK_BYTES:
                return
            self._block_digests += hash_blocks(self._partial_block, BLOCK_BYTES, 1)
            remaining = remaining[missing_count:]
        size = len(remaining) // BLOCK_BYTES * BLOCK_BYTES
        self._block_digests += hash_blocks(remaining[:size], BLOCK_BYTES, choose_thread_count(None, size / 4))
        self._partial_block = bytearray(remaining[size:])

    def digest(self) -> bytes:
        """The input must not be empty."""
        digests = self._block_digests + hash_blocks(self._partial_block, BLOCK_BYTES, 1)
        return hash_blocks(digests, len(digests), 1)
