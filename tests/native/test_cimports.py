"""The directories of src/ cimport only from the layers below them."""

import re
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[2] / "src"
BASE_LAYERS = {"simd", "runtime"}
ALLOWED_DEPENDENCIES = {
    "simd": set(),
    "runtime": set(),
    "core": BASE_LAYERS,
    "distance": BASE_LAYERS | {"core"},
    "kdtree": BASE_LAYERS | {"core", "distance"},
    "scan": BASE_LAYERS | {"core", "distance"},
    "sparse": BASE_LAYERS | {"core", "distance"},
    "regression": BASE_LAYERS | {"core"},
    "bindings": BASE_LAYERS | {"core", "distance", "kdtree", "scan", "sparse", "regression", "numpy"},
    "isa": {"bindings"},
}
STANDARD_MODULES = {"libc", "cpython", "cython", "enum", "math"}

pytestmark = pytest.mark.skipif(not SOURCE_DIRECTORY.is_dir(), reason="src/ is not available")


def find_layer(module):
    """Return the top-level package of `module`, or the directory in src/ if it is a shared extension module."""
    if module == "knn_native._native":
        return "bindings"
    if module.startswith("knn_native._native."):
        (source,) = SOURCE_DIRECTORY.glob(f"*/{module.rpartition('.')[2]}.pyx")
        return source.parent.name
    return module.partition(".")[0]


def find_dependencies(path):
    """Return the top-level packages and directories that the file at `path` imports, cimports or includes."""
    text = path.read_text(encoding="utf-8")
    modules = re.findall(r"^\s*from (\S+) c?import ", text, re.M) + re.findall(r"^\s*c?import (\S+)", text, re.M)
    directories = re.findall(r'^\s*(?:#?include|cdef extern from) "(?:\.\./)?(\w+)/', text, re.M)
    return {find_layer(module) for module in modules} | set(directories)


def test_every_source_directory_is_declared_layer():
    assert {path.name for path in SOURCE_DIRECTORY.iterdir() if not path.name.startswith(".")} == set(
        ALLOWED_DEPENDENCIES
    )


@pytest.mark.parametrize("layer", ALLOWED_DEPENDENCIES)
def test_layer_depends_only_on_lower_layers(layer):
    assert (SOURCE_DIRECTORY / layer / "__init__.pxd").is_file()
    for path in (SOURCE_DIRECTORY / layer).rglob("*"):
        if path.suffix in {".pxd", ".pxi", ".pyx", ".h"}:
            assert find_dependencies(path) <= ALLOWED_DEPENDENCIES[layer] | STANDARD_MODULES | {layer}, path.name
