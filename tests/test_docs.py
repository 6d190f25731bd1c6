"""The documentation's examples: each page's Python blocks, run as one program, and its `knn-native` commands."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from knn_native.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page, "python")], ids=lambda page: page.name
)
@pytest.mark.slow
def test_python_examples_print_documented_output(page, tmp_path):
    code = "\n".join(read_code_blocks(page, "python"))
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    output = subprocess.check_output(
        [sys.executable, "example.py"], cwd=tmp_path, env=os.environ | {"MPLBACKEND": "agg", "COLUMNS": "80"}, text=True
    )
    assert output.split() == " ".join(re.findall(r"^\s*#(.*)$", code, re.MULTILINE)).split()


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "docs" / "cli.md"], ids=lambda page: page.name)
@pytest.mark.slow
def test_documented_commands_exit_with_zero(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("customers.csv").write_bytes(subprocess.check_output([sys.executable, ROOT / "examples" / "make_table.py"]))
    commands = re.findall(r"^knn-native (.*)$", "\n".join(read_code_blocks(page, "sh")), re.MULTILINE)
    assert {main(shlex.split(command)) for command in commands} == {0}


def test_quickstart_prints_expected_prediction():
    assert b"8 years old: 275.0" in subprocess.check_output([sys.executable, ROOT / "examples" / "quickstart.py"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
