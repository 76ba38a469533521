"""The provenance of a result: versions, commit and hardware."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
from importlib.metadata import version
from typing import Any

import psutil

from opengf_lib import __version__
from opengf_lib.paths import PROJECT

LIBRARIES = ("numpy", "scipy", "numba", "torch", "pandas", "laspy", "matplotlib", "seaborn", "papermill")
CPU_NAME_VARIABLE = "OPENGF_PROCESSOR"  # detection takes over a second, so kernels inherit the name


def get_versions() -> dict[str, str]:
    """Return the versions of this project, of Python and of the libraries that can change a result."""
    libraries = {name: version(name) for name in LIBRARIES}
    return {"opengf-study": __version__, "python": platform.python_version(), **libraries}


def list_code_cells(notebook: Any) -> list[Any]:
    """Return a notebook's code cells, without the one that papermill injects."""
    cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    return [cell for cell in cells if "injected-parameters" not in cell.metadata.get("tags", [])]


def hash_notebook_code(notebook: Any) -> str:
    """Return the SHA-256 of a notebook's code, excluding Markdown cells and outputs."""
    return hashlib.sha256(json.dumps([cell.source for cell in list_code_cells(notebook)]).encode()).hexdigest()


def get_commit() -> str | None:
    """Return the checkout's commit, with -dirty if files were modified, or None for an installed package."""
    if not (PROJECT / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=False).stdout.strip() or None


def describe_cpu() -> str:
    """Return the CPU's name and core count."""
    if CPU_NAME_VARIABLE not in os.environ:
        import cpuinfo

        os.environ[CPU_NAME_VARIABLE] = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    return f"{os.environ[CPU_NAME_VARIABLE]}, {psutil.cpu_count()} cores"


def describe_torch_device(device: str = "auto") -> str:
    """Return the name of the GPU or CPU that a network runs on.

    Parameters
    ----------
    device : str
        auto, cpu or cuda.
    """
    import torch

    from opengf_lib.training.devices import choose_device

    if choose_device(device).type == "cuda":
        return torch.cuda.get_device_name()
    thread_count = torch.get_num_threads()
    return describe_cpu() if thread_count == psutil.cpu_count() else f"{describe_cpu()} ({thread_count} used)"
