# The engines' base class. An engine copies its rows and is immutable afterwards, so threads may share it.
#
# A constructor's `saved` is None, or has the `blocks` that `serialize` returned, the `slots` and a flag `is_trusted`.
# The engine then references those arrays and its `rows` instead of building. Unless `is_trusted`, it validates every
# count and index in them. knn_native/_search/saved_index.py validates the floats, and has the layout version, which
# must change whenever the meaning of a block does.
cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from libc.stdint cimport INT32_MAX, int64_t, uint32_t
from libc.string cimport memcmp

from bindings.arrays cimport as_matrix, check_row_index, get_array_data, get_vector_data, new_table, new_vector
from core.matrix cimport Matrix, matrix_get_row
from core.metric cimport Metric
from core.request cimport Request
from runtime.arena cimport CACHE_LINE, round_up_to_cache_line
from runtime.system cimport PyEval_RestoreThread, PyEval_SaveThread
from runtime.team cimport Team
from scan.segment_rows cimport SegmentRows
from simd.vector cimport LANES


cdef cnp.ndarray new_aligned_bytes(size_t size):
    cdef cnp.ndarray allocation = new_vector(size + CACHE_LINE, cnp.NPY_UINT8)
    cdef size_t address = <size_t>cnp.PyArray_DATA(allocation)
    cdef size_t start = round_up_to_cache_line(address) - address
    return allocation[start:start + size]


cdef class Engine:
    """Rows in a layout for searching. Each row is stored in a slot, and the subclass chooses the order."""

    def __cinit__(self):
        self.buffers = []
        self.blocks = {}
        self.cache = {}

    cdef int set_shape(self, Py_ssize_t n_samples, Py_ssize_t n_features) except -1:
        if not 0 < n_samples <= INT32_MAX:
            raise ValueError(f"n_samples must be in [1, {INT32_MAX}], got {n_samples}")
        self.n_samples = n_samples
        self.n_features = n_features
        return 0

    cdef Matrix init_dense(self, cnp.ndarray rows) except *:
        """Set the shape and dtype from `rows`, and return a view of them."""
        cdef Matrix source = as_matrix(rows)
        self.set_shape(source.n_rows, source.n_features)
        if not 0 < source.n_features <= 1 << 20:
            raise ValueError(f"n_features must be in [1, {1 << 20}], got {source.n_features}")
        self.is_float64 = source.is_float64
        return source

    cdef size_t get_row_bytes(self) noexcept nogil:
        return self.n_features * (sizeof(double) if self.is_float64 else sizeof(float))

    cdef void* allocate_block(self, str name, size_t size) except NULL:
        """Allocate `size` bytes, aligned to a cache line. They are saved, so the caller must initialise every one."""
        cdef cnp.ndarray block = new_aligned_bytes(size)
        self.blocks[name] = block
        return cnp.PyArray_DATA(block)

    cdef void* adopt_block(self, saved, str name, size_t size) except NULL:
        """Return the saved block `name`. If this engine has built that block, the two must be equal."""
        block = saved.blocks[name]
        cdef void* data = get_array_data(block, cnp.NPY_UINT8, 1)
        if <size_t>len(block) != size or (size and <size_t>data % CACHE_LINE):
            raise ValueError(f"the index block {name!r} must have {size} aligned bytes, got {len(block)} bytes")
        built = self.blocks.get(name)
        if built is not None and (len(built) != len(block) or memcmp(cnp.PyArray_DATA(built), data, size)):
            raise ValueError(f"the index block {name!r} does not match the rows")
        self.blocks[name] = block
        return data

    cdef void* acquire_block(self, saved, str name, size_t size) except NULL:
        return self.allocate_block(name, size) if saved is None else self.adopt_block(saved, name, size)

    cdef int adopt_slots(self, saved) except -1:
        """Cache `saved.slots`. Unless trusted, check that `indices` has each row once, in the slot that they give."""
        cdef const uint32_t* slots = <uint32_t*>get_vector_data(saved.slots, cnp.NPY_UINT32, self.n_samples, "slots")
        cdef Py_ssize_t slot, index
        cdef Py_ssize_t row_count = 0
        if slots == NULL:
            raise ValueError("slots must be an array, got None")
        self.cache["slots"] = saved.slots
        if saved.is_trusted:
            return 0
        for slot in range(self.n_slots):
            index = self.indices[slot]
            if index == -1:
                continue
            if not 0 <= index < self.n_samples or slots[index] != slot:
                raise ValueError(f"the index has the row {index} in slot {slot}, which does not match its slots")
            row_count += 1
        if row_count != self.n_samples:
            raise ValueError(f"the index must have {self.n_samples} rows, got {row_count}")
        return 0

    cdef void copy_row(self, Py_ssize_t slot, char* output) noexcept nogil:
        """Copy the row in `slot` to `output`. Engines that store dense rows override this."""

    cdef void copy_from_strips(self, const void* strips, Py_ssize_t slot, char* output) noexcept nogil:
        cdef Py_ssize_t start = slot // LANES * self.n_features * LANES + slot % LANES
        cdef Py_ssize_t feature
        for feature in range(self.n_features):
            if self.is_float64:
                (<double*>output)[feature] = (<const double*>strips)[start + feature * LANES]
            else:
                (<float*>output)[feature] = (<const float*>strips)[start + feature * LANES]

    cdef void copy_rows(self, char* output) noexcept nogil:
        """Copy all rows to `output`, in their original order. The caller must hold the GIL."""
        cdef PyThreadState* saved_thread_state = NULL
        cdef Py_ssize_t slot
        if self.n_samples * self.n_features > 50_000:  # reacquiring the GIL can take longer than a small copy
            saved_thread_state = PyEval_SaveThread()
        for slot in range(self.n_slots):
            if self.indices[slot] >= 0:
                self.copy_row(slot, output + self.indices[slot] * self.get_row_bytes())
        if saved_thread_state != NULL:
            PyEval_RestoreThread(saved_thread_state)

    cdef cnp.ndarray allocate_rows(self, Py_ssize_t n_rows):
        return new_table(n_rows, self.n_features, cnp.NPY_FLOAT64 if self.is_float64 else cnp.NPY_FLOAT32)

    cdef cnp.ndarray allocate_aligned_rows(self):
        """Allocate all rows, aligned to a cache line, so that a row spans the fewest lines."""
        values = new_aligned_bytes(self.n_samples * self.get_row_bytes())
        return values.view("float64" if self.is_float64 else "float32").reshape(self.n_samples, self.n_features)

    cdef cnp.ndarray compute_slots(self):
        cdef cnp.ndarray slots = new_vector(self.n_samples, cnp.NPY_UINT32)
        cdef Py_ssize_t slot
        for slot in range(self.n_slots):
            if self.indices[slot] >= 0:
                (<uint32_t*>cnp.PyArray_DATA(slots))[self.indices[slot]] = <uint32_t>slot
        return slots

    cdef cnp.ndarray get_slots(self):
        """Return each row's slot. Few models need the slots, so they are computed on first use."""
        cached = self.cache.get("slots")
        return self.cache.setdefault("slots", self.compute_slots()) if cached is None else cached

    cdef cnp.ndarray get_row_major_copy(self):
        """Return the rows in their original order. They are copied on first use, and cached."""
        cdef cnp.ndarray rows = self.cache.get("rows")
        if rows is not None:
            return rows
        rows = self.allocate_aligned_rows()
        self.copy_rows(<char*>cnp.PyArray_DATA(rows))
        return self.cache.setdefault("rows", rows)

    cdef int locate_rows(self, SegmentRows* segment) except -1:
        """Set the row pointers of `segment`.

        The default caches a row-major copy, because reading one row from strips loads a cache line per feature.
        """
        segment.values = cnp.PyArray_DATA(self.get_row_major_copy())
        segment.slots = NULL
        return 0

    cdef int write_segment(self, void* segment, int64_t first_index, const Metric* metric, Engine first) except -1:
        """Write the struct that `search` reads, with row indices offset by `first_index`.

        Raise ValueError if the engine does not support `metric`, or cannot be searched together with `first`, which
        is the first segment's engine and has the same type.
        """
        raise ValueError(f"{type(self).__name__} is abstract, and cannot be searched")

    cdef int search(self, Team* team, Request* request, queries, const void* segments, Py_ssize_t n_segments) except -1:
        """Run `request` on an array of the structs that `write_segment` wrote."""
        raise ValueError(f"{type(self).__name__} is abstract, and cannot be searched")

    def list_caches(self):
        """Return the names of the arrays that have been computed on first use."""
        return sorted(self.cache.copy())

    def build_caches(self, names):
        """Compute these arrays now. `names` are from `list_caches` of an engine of any type."""
        cdef SegmentRows segment
        if "slots" in names:
            self.get_slots()
        if "rows" in names:
            self.locate_rows(&segment)

    def serialize(self):
        """Return the `rows`, `slots` and `blocks` that restore this engine. The rows are in their original order."""
        rows = self.cache.get("rows")
        return self.get_rows() if rows is None else rows, self.get_slots(), self.blocks.copy()

    def get_rows(self):
        """Return a copy of the rows, in their original order."""
        cdef cnp.ndarray rows = self.allocate_rows(self.n_samples)
        self.copy_rows(<char*>cnp.PyArray_DATA(rows))
        return rows

    def take(self, indices):
        """Return a copy of the rows at `indices`."""
        cdef const int64_t* row_indices = <int64_t*>get_array_data(indices, cnp.NPY_INT64, 1)
        cdef const uint32_t* slots = <uint32_t*>cnp.PyArray_DATA(self.get_slots())
        cdef cnp.ndarray rows = self.allocate_rows(len(indices))
        cdef Matrix output = as_matrix(rows)
        cdef Py_ssize_t index
        for index in range(output.n_rows):
            check_row_index(row_indices[index], self.n_samples)
            self.copy_row(slots[row_indices[index]], <char*>matrix_get_row(&output, index))
        return rows
