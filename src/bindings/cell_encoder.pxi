# The binding that encodes a table's cells as features.
cimport numpy as cnp
from libc.stdint cimport int64_t

from bindings.arrays cimport get_array_data, get_vector_data, new_block, new_table
from core.enums cimport CURVE, LOOKUP
from regression.encode cimport EncodingJob, FeatureRule, encode_rows
from runtime.team cimport Team, create_team


cdef class CellEncoder:
    """Computes `features`, a tuple of `Feature`, from rows of cells. An addend is added to the feature before it."""

    cdef list buffers
    cdef FeatureRule* rules
    cdef Py_ssize_t n_rules, n_features, n_columns, n_folds

    def __cinit__(self, tuple features not None, Py_ssize_t n_folds):
        if not features:
            raise ValueError("features must not be empty")
        self.buffers = []
        self.n_rules = len(features)
        self.n_folds = n_folds
        self.rules = <FeatureRule*>new_block(self.buffers, self.n_rules * sizeof(FeatureRule))
        cdef FeatureRule* rule = self.rules
        cdef bint is_valid
        for feature in features:
            self.n_features += not feature.is_addend
            rule[0] = FeatureRule(
                feature.kind, feature.column, feature.fill_value, feature.level, feature.period, 0, NULL, NULL, 0,
                feature.offset, feature.spread, self.n_features - 1, feature.is_addend,
            )
            knots = feature.knots
            values = feature.values
            self.buffers += [knots, values]
            is_valid = rule.column >= 0 and rule.output >= 0
            if rule.kind == CURVE:
                rule.knots = <double*>get_array_data(knots, cnp.NPY_FLOAT64, 1)
                rule.size = len(knots)
                rule.values = <double*>get_array_data(values, cnp.NPY_FLOAT64, 1)
                is_valid &= 0 < rule.size == len(values)
            elif rule.kind == LOOKUP:
                rule.values = <double*>get_array_data(values, cnp.NPY_FLOAT64, 2)
                rule.size = values.shape[1]
                rule.fold_stride = rule.size if len(values) > 1 else 0
                is_valid &= rule.size > 0 and len(values) in (1, n_folds)
            if not is_valid:
                raise ValueError(f"features[{rule - self.rules}] has an invalid column, knots or values")
            self.n_columns = max(self.n_columns, rule.column + 1)
            rule += 1

    def apply(self, cnp.ndarray cells, folds, int threads):
        """Return the features of `cells`. `folds` is None, or each row's index into the lookup tables."""
        cdef Team team = create_team(threads)
        cdef EncodingJob job
        cdef Py_ssize_t row
        job.rules = self.rules
        job.n_rules = self.n_rules
        job.n_features = self.n_features
        job.cells = <double*>get_array_data(cells, cnp.NPY_FLOAT64, 2)
        job.n_rows = cells.shape[0]
        job.n_columns = cells.shape[1]
        job.folds = <int64_t*>get_vector_data(folds, cnp.NPY_INT64, job.n_rows, "folds")
        if job.n_columns < self.n_columns:
            raise ValueError(f"cells must have at least {self.n_columns} columns, got {job.n_columns}")
        if job.folds != NULL:
            for row in range(job.n_rows):
                if not 0 <= job.folds[row] < self.n_folds:
                    raise ValueError(f"folds[{row}] must be in [0, {self.n_folds}), got {job.folds[row]}")
        cdef cnp.ndarray features = new_table(job.n_rows, self.n_features, cnp.NPY_FLOAT64)
        job.features = <double*>cnp.PyArray_DATA(features)
        encode_rows(&team, &job)
        return features
