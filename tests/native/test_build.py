"""The selection of instruction sets in setup.py, and the namespace of each compiled module."""

import ast
import importlib
import runpy
from pathlib import Path

import pytest

from knn_native import _native

SETUP_PATH = Path(__file__).parents[2] / "setup.py"
ALL_X86_ISAS = {"baseline", "avx2", "avxvnni", "avx512", "avx512vnni"}


@pytest.mark.parametrize("isa_name", _native.AVAILABLE_ISAS)
def test_isa_module_exports_every_name_in_type_stub(isa_name):
    stub = ast.parse(Path(_native.__file__).with_name("baseline.pyi").read_text(encoding="utf-8"))
    names = {node.name for node in stub.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.target.id for node in stub.body if isinstance(node, ast.AnnAssign)}
    module = importlib.import_module(f"knn_native._native.{isa_name}")
    assert {name for name in names if not name.startswith("_")} <= set(vars(module))


@pytest.mark.skipif(not SETUP_PATH.is_file(), reason="setup.py is not available")
@pytest.mark.parametrize(
    ("setting", "is_editable", "host_isas", "expected"),
    [
        (None, True, ["baseline"], {"baseline"}),
        (None, True, ["baseline", "avx2", "avx512"], {"baseline", "avx512"}),
        (None, True, ["baseline", "avx2", "avxvnni"], {"baseline", "avx2", "avxvnni"}),
        (None, True, [], ALL_X86_ISAS),
        (None, False, ["baseline"], ALL_X86_ISAS),
        ("all", True, ["baseline"], ALL_X86_ISAS),
        ("avx512vnni", True, ["baseline"], {"baseline", "avx512", "avx512vnni"}),
    ],
)
def test_isa_selection_follows_setting_and_host_cpu(setting, is_editable, host_isas, expected, monkeypatch):
    pytest.importorskip("Cython")
    setuptools = pytest.importorskip("setuptools")
    monkeypatch.setenv("ARCHFLAGS", "-arch x86_64")
    monkeypatch.delenv("KNN_NATIVE_BUILD_ISAS", raising=False)
    if setting is not None:
        monkeypatch.setenv("KNN_NATIVE_BUILD_ISAS", setting)

    class MockBuild(runpy.run_path(str(SETUP_PATH))["BuildKernels"]):
        is_msvc = True  # skips the compiler probes

        def detect_host_isas(self):
            return host_isas

    command = MockBuild(setuptools.Distribution())
    command.editable_mode = is_editable
    assert command.select_isas() == expected


@pytest.mark.skipif(not SETUP_PATH.is_file(), reason="setup.py is not available")
@pytest.mark.parametrize("platform", ["linux-x86_64", "linux-aarch64", "win-amd64", "macosx-11.0-universal2"])
def test_amx_is_built_only_for_x86_linux(platform):
    pytest.importorskip("Cython")
    pytest.importorskip("setuptools")
    isas = runpy.run_path(str(SETUP_PATH))["list_platform_isas"](platform)
    assert ("amx" in isas) == (platform == "linux-x86_64")
