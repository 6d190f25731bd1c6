# The enums that Python and the kernels share. This is their only definition: the kernels cimport this file,
# and bindings/enums.pyx includes it to make the Python classes.
#
# The kernels accept these enums as arguments but never return them. Returning one would make Cython import
# `core.enums` at run time.


cpdef enum DistanceKind:
    # How the features of two rows combine into their rdist. Pickles of Dask shards hold these numbers.
    L2       # the sum of squared differences
    L1       # the sum of absolute differences
    LINF     # the largest absolute difference
    HAMMING  # the number of features that differ
    LP       # the Minkowski distance itself, for any other p
    CANBERRA     # the sum of |x - q| / (|x| + |q|)
    BRAY_CURTIS  # the sum of |x - q| over the sum of |x| + |q|
    NAN_L2       # L2 on the features present in both rows, scaled to the full feature count
    PRECOMPUTED  # each query row contains its rdists to the training rows
    # The boolean kinds, from JACCARD to YULE, are in `compute_boolean_rdists`.
    JACCARD
    DICE
    MATCHING
    ROGERS_TANIMOTO
    RUSSELL_RAO
    SOKAL_SNEATH
    YULE
    COSINE  # twice the cosine distance, for rows and queries that `normalize` has scaled. See distance/terms.pxd.
    INNER_PRODUCT  # minus the sum of x q. It may be negative, so the tree and `heap_prune` do not support it.


cpdef enum BoundKind:
    # How the scan bounds an rdist from below. See scan/bound.pxd.
    FLOAT32_DOT       # for L2, COSINE and INNER_PRODUCT
    FLOAT32_MIN       # for L1
    FLOAT32_MAX       # for LINF, LP and L1
    FLOAT32_MISMATCH  # for HAMMING
    INT8_DOT          # for L2, COSINE and INNER_PRODUCT


cpdef enum TransformKind:
    # The last step of a row transform.
    IDENTITY
    WHITEN                # multiply by a lower-triangular matrix
    NORMALIZE             # scale to unit length
    CENTER_AND_NORMALIZE  # subtract the row's own mean first
    TO_SPHERE             # from latitude and longitude to a point on the unit sphere


cpdef enum Conversion:
    # How an rdist becomes a distance.
    SQUARE_ROOT
    ARC     # from a squared chord of the unit sphere to its angle
    DIVIDE  # by a constant


cpdef enum FeatureKind:
    # How a table's cell becomes a feature. Saved files hold these numbers.
    PLAIN
    CURVE
    INDICATOR
    LOOKUP


cpdef enum Event:
    # Operations that a search counts. Python assigns a cost to each, and the weighted sum is the search's work.
    QUERY           # a query answered
    NEIGHBOR        # a neighbour returned
    NODE_VISIT      # a tree node entered, by a query or a packet of them
    LEAF_VISIT      # a tree leaf entered
    SCREENED_STRIP  # eight rows of a leaf, or half a node's boxes, screened in float32 for one query
    EXACT_STRIP     # eight rows or half a node's boxes, measured exactly
    KEY_STEP        # a packet's hit compared with one vector of keys
    SCANNED_STRIP   # eight rows measured by the exact scan, or screened by their matches
    OFFER           # a row offered to a collector by the tree, the exact scan or a merge
    PANEL           # one query scored against one panel
    PANEL_HIT       # a (query, panel) pair in which at least one row passed the bound
    CANDIDATE       # a row that passed the bound and the row filter
    RESCREENED      # a candidate of the projected scan tested on its full-width codes
    POSTING         # a sparse row's value added to its match with a query
    MERGED_VALUE    # a stored value in a sparse row's exact rdist
    REFINED_GROUP   # up to eight scattered candidates measured exactly and offered


cdef enum:
    N_EVENTS = REFINED_GROUP + 1
