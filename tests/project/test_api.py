"""The public API that opengf_lib/__init__.pyi lists."""

import ast
import inspect
import re
import subprocess
import sys
from annotationlib import Format

import nbformat
import pytest

import opengf_lib
from opengf_lib.paths import PROJECT
from opengf_lib.study.provenance import list_code_cells


@pytest.mark.parametrize("path", sorted((PROJECT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name[:2])
def test_notebook_imports_only_the_public_api(path):
    source = "\n".join(cell.source for cell in list_code_cells(nbformat.read(path, 4)))
    imported = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            imported.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
    names = {name.removeprefix("opengf_lib.") for name in imported if name.startswith("opengf_lib")}
    assert "start_run" in names
    assert names <= set(opengf_lib.__all__)


@pytest.mark.parametrize("module", [opengf_lib, opengf_lib.plots], ids=lambda module: module.__name__)
def test_public_callables_have_numpy_docstrings(module):
    undocumented = []
    for name in module.__all__:
        value = getattr(module, name)
        if not callable(value):
            continue
        is_exception = isinstance(value, type) and issubclass(value, Exception)
        has_parameters = not is_exception and inspect.signature(value, annotation_format=Format.STRING).parameters
        pattern = r"(Parameters|Attributes)\n *-+\n" if has_parameters else r"\w"
        if not re.search(pattern, value.__doc__ or ""):
            undocumented.append(name)
    assert not undocumented


def test_importing_the_command_line_loads_no_numerical_library():
    script = "import sys, opengf_lib.cli; print(sorted({'numpy', 'numba', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
