"""Limits on input size and magnitude."""

import sys

from knn_native._columns.column import MAX_MAGNITUDE as MAX_MAGNITUDE

MAX_ROWS = 2**31 - 1  # an index numbers its rows with 32 bits
MAX_FEATURES = 1_000_000
MAX_FLOAT = sys.float_info.max  # the limit on values that are transformed before they are searched
# Of a row weight or a class weight. Their products, and their sums over all rows, then stay in float64's normal range.
MIN_WEIGHT = 1e-100
MAX_WEIGHT = 1e100
MAX_SPARSE_FEATURES = 2**31 - 3  # columns have 32 bits, and the cosine metric adds two
MAX_DENSIFIED_VALUES = 2**25  # of sparse rows that are made dense only because their scaling or metric needs it
MAX_COMPARISONS = 1000  # in a filter expression; with their junctions, they are within the kernels' MAX_CONDITION_NODES
MAX_EXPRESSION_DEPTH = 50  # of alternating & and |
MAX_LINEAR_FEATURES = 1000  # a local linear fit costs O(n_features ** 3) per query
MAX_TABLE_COLUMNS = 50_000  # of a raw table, whose columns are parsed and encoded one at a time
MAX_ONE_HOT_CATEGORIES = 1000  # in one column
MAX_ENCODED_VALUES = 10**9  # of a table once it is one-hot encoded
