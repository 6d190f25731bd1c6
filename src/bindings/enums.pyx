# The extension knn_native._native.enums. It is the same for every instruction set.
from enum import IntEnum

include "../core/enums.pxd"


def _as_int_enum(flag_class):
    """Convert to IntEnum. Cython before 3.3 generates an IntFlag, which iterates over powers of two only."""
    members = {name: int(member) for name, member in flag_class.__members__.items()}
    return IntEnum(flag_class.__name__, members, module=__name__)


for _name in "DistanceKind", "BoundKind", "TransformKind", "Conversion", "FeatureKind", "Event":
    globals()[_name] = _as_int_enum(globals()[_name])
