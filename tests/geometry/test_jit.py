"""numba's on-disk cache, on a temporary copy of the package."""

import os
import shutil
import subprocess
import sys

import pytest
from clouds import read_classes, write_test_las

from opengf_lib.paths import PACKAGE

HELPER = """
from opengf_lib.geometry.jit import jit_inline

@jit_inline
def get_offset():
    return 1
"""
KERNEL = """
from opengf_lib.geometry.jit import jit
from opengf_lib.helper import get_offset

@jit
def add_offset(value):
    return value + get_offset()
"""
# Each child process prints the result and its number of compilations.
CALL_KERNEL = "from opengf_lib.kernel import add_offset as f; print(f({}), len(f.stats.cache_misses))"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package with a kernel that inlines a helper. Child processes import it."""
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__", "weights"))
    (copy / "helper.py").write_text(HELPER)
    (copy / "kernel.py").write_text(KERNEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return copy


def run_python(program, *arguments):
    return subprocess.check_output([sys.executable, "-c", program, *arguments], text=True).strip()


def test_jit_recompiles_only_after_edits_to_imported_modules(package):
    assert run_python(CALL_KERNEL.format(10)) == "11 1"
    (package / "filters" / "csf.py").write_text("")
    assert run_python(CALL_KERNEL.format(10)) == "11 0"
    (package / "helper.py").write_text(HELPER.replace("return 1", "return 2"))
    assert run_python(CALL_KERNEL.format(10)) == "12 1"


def test_jit_recompiles_a_truncated_cache_file(package):
    run_python(CALL_KERNEL.format(10))
    (path,) = package.glob("__pycache__/kernel.*.nbc")
    path.write_bytes(path.read_bytes()[:1000])
    assert run_python(CALL_KERNEL.format(10)) == "11 1"


def test_jit_writes_one_file_per_signature(package, tmp_path):
    """The second process starts from an empty cache, as it would if both ran concurrently."""
    run_python(CALL_KERNEL.format(10))
    first_cache = (package / "__pycache__").rename(tmp_path / "first_cache")
    run_python(CALL_KERNEL.format(0.5))
    shutil.copytree(first_cache, package / "__pycache__", dirs_exist_ok=True)
    assert run_python(f"{CALL_KERNEL.format(10)}; {CALL_KERNEL.format(0.5)}").splitlines() == ["11 0", "1.5 0"]


def test_jit_compiles_once_across_concurrent_processes(package):
    command = [sys.executable, "-c", CALL_KERNEL.format(10)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(process.communicate(timeout=300)[0].strip() for process in processes) == ["11 0", "11 1"]


def test_jit_leaves_the_cache_of_other_libraries_unchanged(package, tmp_path):
    (tmp_path / "other.py").write_text("import numba\n@numba.njit(cache=True)\ndef get_one(): return 1")
    run_python("import opengf_lib.kernel, other; other.get_one()")
    assert list(tmp_path.glob("__pycache__/other.*.nbi"))


def test_classify_runs_without_a_writable_cache_directory(package, house, tmp_path, monkeypatch):
    # Regular files in place of the directories, because permission bits do not restrict root.
    for directory in [package, *package.glob("*/**/")]:
        (directory / "__pycache__").touch()
    home = tmp_path / "home"
    home.touch()
    monkeypatch.setenv("HOME", os.fspath(home))
    for name in ("XDG_CACHE_HOME", "OPENGF_CACHE"):
        monkeypatch.delenv(name, raising=False)
    arguments = "classify", write_test_las(tmp_path / "tile.laz", house.xyz), "-o", "ground.laz", "--method", "pmf"
    run_python("from opengf_lib.cli import main; main()", *arguments, "--set", "denoise=false")
    assert (read_classes(tmp_path / "ground.laz") == house.labels).mean() > 0.99
