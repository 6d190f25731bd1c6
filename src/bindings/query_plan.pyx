# The compiled part of a query plan. A call for a few rows spends more time in Python frames than in the search, so
# this module chains the kernels with none. It has no vector code, and is compiled once.
from cpython.float cimport PyFloat_FromDouble
from cpython.list cimport PyList_New, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF

cimport cython
cimport numpy as cnp

cnp.import_array()


cdef inline object list_elements(value):
    return value if isinstance(value, (list, dict)) else value.tolist()


cdef object copy_elements(value):
    """Return a copy of a dict, or of a list and its dicts. Any other value is returned as it is."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list):
        return [copy_elements(element) for element in value]
    return value


cdef list list_row(cnp.ndarray table):
    """`table` has one contiguous row of float64."""
    cdef const double* values = <double*>cnp.PyArray_DATA(table)
    cdef list row = PyList_New(cnp.PyArray_DIM(table, 1))
    cdef Py_ssize_t index
    for index in range(len(row)):
        value = PyFloat_FromDouble(values[index])
        Py_INCREF(value)  # the list steals a reference
        PyList_SET_ITEM(row, index, value)
    return row


cdef cnp.ndarray as_vector(double value):
    cdef cnp.npy_intp length = 1
    cdef cnp.ndarray vector = cnp.PyArray_EMPTY(1, &length, cnp.NPY_FLOAT64, 0)
    (<double*>cnp.PyArray_DATA(vector))[0] = value
    return vector


@cython.final
cdef class CachedPlan:
    """A query plan, and a snapshot of the estimator's parameters that it depends on."""

    cdef readonly object plan
    cdef tuple names, values
    cdef list sequences  # each list, dict or array among the values, with a copy of its elements
    cdef dict fused_queries

    def __cinit__(self, estimator, tuple names, make_plan):
        """The snapshot precedes `make_plan`, so a concurrent change to a parameter invalidates the plan."""
        self.names = names
        self.values = tuple([getattr(estimator, name) for name in names])
        self.sequences = [
            (value, copy_elements(list_elements(value)))
            for value in self.values
            if isinstance(value, (list, dict)) or getattr(value, "ndim", 0)
        ]
        self.plan = make_plan()
        # An array passed to a model that has feature names needs a warning.
        self.fused_queries = {} if self.plan.model.training_set.names else self.plan.fused_queries

    cpdef bint matches(self, estimator) except -1:
        """Return whether no parameter has been reassigned, or edited in place if it is a sequence or a dict."""
        cdef dict attributes = estimator.__dict__  # several times faster than getattr
        cdef Py_ssize_t index
        for index in range(len(self.names)):
            name = self.names[index]
            if attributes.get(name, self) is not self.values[index]:
                if getattr(estimator, name) is not self.values[index]:
                    return False
        for value, elements in self.sequences:
            if list_elements(value) != elements:
                return False
        return True

    def run_fused(self, estimator, str method, rows):
        """Return `plan.run(method, rows)` if the plan is current and has a fused query for `rows`, or else None."""
        cdef FusedQuery fused_query = self.fused_queries.get(method)
        return fused_query.run(rows) if fused_query is not None and self.matches(estimator) else None


@cython.final
cdef class FusedQuery:
    """Validates, transforms and searches a batch that is too small for threads, and passes it to a reducer.

    If `tie_factor` is not 0, the batch must be one row. Every row within that factor of the k-th rdist is then a
    neighbour. `fetch_count` rows are fetched, and a radius search is needed only if the last of them is tied too.
    """

    cdef object convert_plain_rows, is_bounded, transform, find_nearest, find_within, neighbors_class
    cdef readonly object max_rows
    cdef object feature_count, max_raw_value, max_value
    cdef object fetch_count, with_rdist, payload, kernel_payload, budget_per_query, search_over_budget
    cdef object reducer, row_reducer, to_distances
    cdef Py_ssize_t k
    cdef double tie_factor, cost_per_query, extra_budget

    def __cinit__(
        self, *, kernels, searcher, transform, neighbors_class, max_rows, feature_count, max_raw_value, max_value, spec,
        fetch_count, tie_factor, cost_per_query, budget_per_query, extra_budget, search_over_budget, reducer,
        row_reducer, to_distances,
    ):
        self.convert_plain_rows = kernels.convert_plain_rows
        self.is_bounded = kernels.is_bounded
        self.transform = None if transform is None else transform.apply
        self.find_nearest = searcher.find_nearest
        self.find_within = searcher.find_within
        self.neighbors_class = neighbors_class
        self.max_rows = max_rows
        self.feature_count = feature_count
        self.max_raw_value = max_raw_value
        self.max_value = max_value
        self.k = spec.k
        self.fetch_count = fetch_count
        self.tie_factor = tie_factor
        self.with_rdist = spec.with_rdist or tie_factor != 0
        self.payload = spec.payload
        self.kernel_payload = spec.payload if spec.payload is not None and spec.payload.ndim == 1 else None
        self.cost_per_query = cost_per_query
        self.budget_per_query = budget_per_query
        self.extra_budget = extra_budget
        self.search_over_budget = search_over_budget
        self.reducer = reducer
        self.row_reducer = row_reducer
        self.to_distances = to_distances if spec.with_rdist else None

    cpdef run(self, rows):
        """Return the reducer's results, or None if `rows` is too large, invalid, or not an array or a list."""
        queries = self.convert_plain_rows(rows, self.max_rows, self.feature_count, self.max_raw_value)
        if queries is None:
            return None
        cdef Py_ssize_t query_count = cnp.PyArray_DIM(<cnp.ndarray>queries, 0)
        if query_count == 0:
            return None
        if self.transform is not None:
            queries = self.transform(queries, True, 1)
            if not self.is_bounded(queries, self.max_value):
                return None
        result = self.find_nearest(
            queries, self.fetch_count, 1, self.with_rdist, self.kernel_payload, None, self.budget_per_query,
            self.extra_budget + query_count * self.cost_per_query,
        )
        if result is None:
            return None if self.tie_factor != 0 else self.reducer(queries, self.search_over_budget(queries))
        rdists, values = <tuple>result
        if self.tie_factor != 0:
            rdists, values = self.select_tied(queries, rdists, values)
        if query_count == 1 and self.row_reducer is not None:
            distances = None if self.to_distances is None else list_row(self.to_distances(rdists))
            result = self.row_reducer(distances, list_row(values))
            if result is not None:
                return (as_vector(result),)
        neighbors = self.neighbors_class.__new__(self.neighbors_class)
        if rdists is not None:
            neighbors.rdist = rdists
        if self.payload is None:
            neighbors.indices = values
        else:
            neighbors.values = values if self.kernel_payload is not None else self.payload.take(values, 0)
        return self.reducer(queries, neighbors)

    cdef tuple select_tied(self, queries, cnp.ndarray rdists, cnp.ndarray values):
        cdef const double* sorted_rdists = <double*>cnp.PyArray_DATA(rdists)
        cdef Py_ssize_t fetched_count = cnp.PyArray_DIM(rdists, 1)
        cdef double kth_rdist = sorted_rdists[self.k - 1]
        cdef double limit = kth_rdist * (self.tie_factor if kth_rdist >= 0 else 2 - self.tie_factor)
        cdef Py_ssize_t count = self.k
        if fetched_count == self.k:  # the index has no other rows
            return rdists, values
        while count < fetched_count and sorted_rdists[count] <= limit:
            count += 1
        if count < fetched_count:
            return rdists[:, :count], values[:, :count]
        all_rdists, indices, _ = self.find_within(queries, limit, 1)
        if len(indices) < fetched_count:  # only a saved index with wrong bounds misses rows; reducers need at least one
            return rdists, values
        return all_rdists[None], (indices if self.kernel_payload is None else self.kernel_payload.take(indices))[None]
