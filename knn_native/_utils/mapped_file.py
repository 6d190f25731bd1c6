"""Read-only file mappings, and copy-on-write extensions of the arrays in them."""

import math
import mmap
import os
import weakref
from typing import Self

import numpy as np

from knn_native._types import Array

MIN_REMAPPED_BYTES = 1 << 16  # copying a smaller array costs less than a mapping and its file descriptor


class MappedFile(mmap.mmap):
    """A read-only mapping of a whole file. It is unmapped when the last array that views it is freed."""

    descriptor: int
    status: os.stat_result

    def __new__(cls, descriptor: int) -> Self:
        self = super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)
        self.status = os.fstat(descriptor)
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        _MAPPED_FILES[id(self)] = self
        return self


class _PrivateMapping(mmap.mmap):
    source: MappedFile  # keeps the file listed in `_MAPPED_FILES`


_MAPPED_FILES: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()


def is_mapped_by_process(descriptor: int) -> bool:
    """Return whether this process has a `MappedFile` of the file that `descriptor` is open on."""
    status = os.fstat(descriptor)
    mappings = (reference() for reference in _MAPPED_FILES.valuerefs())
    return any(mapping is not None and os.path.samestat(mapping.status, status) for mapping in mappings)


def find_mapped_file(array: Array) -> MappedFile | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


def remap_with_capacity(array: Array, min_rows: int, max_rows: int) -> Array | None:
    """Return a writable array of `min_rows` to `max_rows` rows that starts with `array`, without copying it.

    It is a new copy-on-write mapping, so its unmodified pages stay shared. The spare rows are the bytes that follow
    `array` in the file, which only this mapping sees overwritten. Return None if `array` is small or not mapped, or if
    the file ends too soon.
    """
    if array.nbytes < MIN_REMAPPED_BYTES or not array.flags.c_contiguous:
        return None
    source = find_mapped_file(array)
    if source is None:
        return None
    start = array.ctypes.data - np.frombuffer(source, np.uint8).ctypes.data
    row_bytes = array.itemsize * math.prod(array.shape[1:])
    row_count = min(max_rows, (len(source) - start) // row_bytes)
    if row_count < min_rows:
        return None
    page_offset = start % mmap.ALLOCATIONGRANULARITY
    size = page_offset + row_count * row_bytes
    try:
        mapping = _PrivateMapping(source.descriptor, size, access=mmap.ACCESS_COPY, offset=start - page_offset)
    except OSError:  # the process has too many descriptors or mappings, which a copy does not need
        return None
    mapping.source = source
    values = np.frombuffer(mapping, np.uint8, offset=page_offset).view(array.dtype)
    return values.reshape(row_count, *array.shape[1:])
