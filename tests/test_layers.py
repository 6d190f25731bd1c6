"""The layers are declared in pyproject.toml, and described in docs/architecture.md."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_packages_import_only_lower_layers():
    code = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr


def test_reference_imports_only_standard_library():
    source = (ROOT / "knn_native" / "reference.py").read_text()
    assert set(re.findall(r"^(?:from|import) (\S+)", source, re.MULTILINE)) == {"math", "collections.abc", "typing"}
