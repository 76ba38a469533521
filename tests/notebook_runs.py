"""Build notebooks, and execute them under nbval. As a pytest plugin, it saves the outputs that nbval discards."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat

TESTS = Path(__file__).parent


def write_notebook(path, parameters, *sources):
    """Write a notebook with a `parameters` cell and one code cell per source."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in (parameters, *sources)])
    notebook.cells[0].metadata.tags = ["parameters"]
    nbformat.write(notebook, path)
    return path


def list_outputs(path):
    return [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]


def run_nbval(notebooks, cache_directory):
    """Execute notebooks in order, compare the outputs of previously executed cells, and save the new outputs."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", __name__, "--nbval"]
    command += ["--nbval-current-env", "--nbval-sanitize-with", TESTS / "study" / "nbval.cfg", *notebooks]
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
    environment = os.environ | {"TQDM_DISABLE": "1", "OPENGF_CACHE": str(cache_directory), "PYTHONPATH": search_path}
    return subprocess.run(
        command, cwd=notebooks[0].parent, env=environment, capture_output=True, text=True, check=False
    )


def pytest_runtest_teardown(item, nextitem):
    item.cell.outputs = nbformat.from_dict(item.test_outputs or [])
    item.cell.execution_count = item.cell_num + 1
    if nextitem is None or nextitem.parent is not item.parent:
        nbformat.write(item.parent.nb, item.path)
