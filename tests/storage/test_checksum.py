import itertools

import numpy as np
import pytest

from knn_native._io.checksum import BLOCK_BYTES, BlockChecksum
from knn_native._native.checksum import hash_blocks


@pytest.mark.parametrize(
    ("data", "expected"),
    [  # from the reference implementation, libxxhash
        (b"a", 0xD24EC4F1A98C6E5B),
        (b"abc", 0x44BC2CF5AD770999),
        (b"Nobody inspects the spammish repetition", 0xFBCEA83C8A378BF1),
        (bytes(range(4)), 0xFFCED8604453CC1E),
        (bytes(range(8)), 0x884A173614B81B8D),
        (bytes(range(31)), 0xC346D2B59B4D8EE1),
        (bytes(range(32)), 0xCBF59C5116FF32B4),
        (bytes(range(111)), 0x666CC5E38345DE58),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else "",
)
def test_block_digest_is_xxh64(data, expected):
    assert hash_blocks(data, 1000, 1) == expected.to_bytes(8, "little")


def test_threads_hash_each_block_independently():
    data = np.random.default_rng(0).bytes(10_001)
    expected = b"".join(hash_blocks(data[start : start + 100], 100, 1) for start in range(0, len(data), 100))
    assert hash_blocks(data, 100, 3) == expected


@pytest.mark.parametrize("size", [3 * BLOCK_BYTES, 3 * BLOCK_BYTES + 5])
@pytest.mark.parametrize("cuts", [[], [0, 1, 1, 70], [BLOCK_BYTES], [5, BLOCK_BYTES, BLOCK_BYTES + 1]], ids=str)
def test_checksum_is_independent_of_update_boundaries(size, cuts):
    data = np.random.default_rng(0).bytes(size)
    checksum = BlockChecksum()
    for start, stop in itertools.pairwise([0, *cuts, size]):
        checksum.update(data[start:stop])
    assert checksum.digest() == hash_blocks(hash_blocks(data, BLOCK_BYTES, 1), 1000, 1)
