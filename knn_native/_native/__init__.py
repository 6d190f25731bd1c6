"""Selects the compiled kernels for this CPU at import time."""

import os
from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar, cast

if find_spec(f"{__name__}.cpu") is None:
    raise ImportError(
        f"knn_native's compiled modules are not in {os.path.dirname(__file__)}. If that is a source checkout, it "
        "shadows any installed copy: run `pip install -e .` there, or start Python in another directory."
    )

from . import cpu
from .enums import BoundKind, Conversion, DistanceKind, Event, FeatureKind, TransformKind

AVAILABLE_ISAS = tuple(name for name in cpu.list_supported_isas() if find_spec(f"{__name__}.{name}"))
ISA = os.environ.get("KNN_NATIVE_ISA") or AVAILABLE_ISAS[-1]
if ISA == "amx":  # only on request, because enabling AMX changes the signal stack size of the whole process
    if find_spec(f"{__name__}.amx") and cpu.enable_amx():
        AVAILABLE_ISAS += ("amx",)
    ISA = AVAILABLE_ISAS[-1]
if ISA not in AVAILABLE_ISAS:
    raise ImportError(f"KNN_NATIVE_ISA is {ISA!r}; on this machine it can be {', '.join(AVAILABLE_ISAS)}, or unset")

if TYPE_CHECKING:
    from . import baseline as kernels
else:
    kernels = import_module(f"{__name__}.{ISA}")

F = TypeVar("F", bound=Callable[..., object])


def in_default_float_mode(function: F) -> F:
    """Decorate an entry point, so that its result does not depend on the caller's floating-point mode."""
    return cast(F, update_wrapper(kernels.in_default_float_mode(function), function))


__all__ = [
    "AVAILABLE_ISAS",
    "ISA",
    "BoundKind",
    "Conversion",
    "DistanceKind",
    "Event",
    "FeatureKind",
    "TransformKind",
    "in_default_float_mode",
    "kernels",
]
