"""The installation: the wheel, the conda environment and precompilation. Only the conda test uses a package index."""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from clouds import read_classes, write_test_las
from packaging.utils import canonicalize_name

from conftest import skip_or_fail
from opengf_lib.paths import PROJECT, STORED, WEIGHTS

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
ONLINE_ENVIRONMENT = dict(os.environ)  # copied before the `offline` fixture sets its proxies


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", directory, PROJECT], check=True)
    return next(directory.iterdir())


def test_wheel_has_weights_results_and_notebooks_without_outputs(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        notebooks = [json.loads(archive.read(name)) for name in names if name.endswith(".ipynb")]
    assert len(notebooks) == 13
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook["cells"])
    assert names >= {f"opengf_lib/weights/{path.name}" for path in WEIGHTS.iterdir()}
    assert names >= {f"opengf_lib/bundled/data/stored/{path.name}" for path in STORED.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_commands_work_in_a_new_environment(source, wheel, house, tmp_path):
    prefix = tmp_path / "environment"
    venv.create(prefix)
    # A directory in a .pth file is importable, but its .pth files are not processed, so the checkout is not.
    next(prefix.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))
    (prefix / "share").symlink_to(Path(sys.prefix, "share"))  # Jupyter's templates
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OPENGF_SITE")}

    def run_program(program, *arguments):
        command = [prefix / "bin" / program, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    run_program(
        "python",
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--ignore-installed",
        wheel if source == "wheel" else f"git+{PROJECT.as_uri()}",
    )
    assert run_program("python", "-c", "from opengf_lib.paths import PROJECT; print(PROJECT)").startswith(str(prefix))
    run_program("opengf", "classify", write_test_las(tmp_path / "tile.laz", house.xyz), "-o", "ground.laz")
    np.testing.assert_array_equal(read_classes(tmp_path / "ground.laz"), house.labels)
    run_program("opengf", "study", "--profile", "smoke", "--only", "00", "--only", "12", "-p", "corpus", "simulated")
    assert pd.read_csv(tmp_path / "runs/smoke/results/00_scores.csv")["oa"][0] > 95
    assert set(pd.read_csv(tmp_path / "runs/smoke/results/12_verdicts.csv")["profile"]) == {"reference"}
    assert "It has no outputs." in (tmp_path / "runs/smoke/html/notebooks/04_benchmark.html").read_text("utf-8")


def test_make_venv_precompiles():
    commands = subprocess.check_output(["make", "--dry-run", "--always-make", ".venv"], cwd=PROJECT, text=True)
    assert "-m opengf_lib.survey.precompile" in commands


def test_precompilation_covers_classify_and_dtm_on_dense_and_sparse_input(tmp_path):
    # A signature is listed whether it was compiled or loaded, so the state of the cache does not matter.
    program = """
import gc, pathlib, sys
from numba.core.dispatcher import Dispatcher
from opengf_lib.cli import app
from opengf_lib.survey.precompile import run_default_commands

def list_signatures():
    dispatchers = [item for item in gc.get_objects() if issubclass(type(item), Dispatcher)]
    return {(function.__name__, signature) for function in dispatchers for signature in function.signatures}

run_default_commands(pathlib.Path())
precompiled = list_signatures()
for name in sys.argv[1:]:
    app(["classify", name, "-o", f"classified_{name}"], standalone_mode=False)
    app(["dtm", name, "-o", f"{name}.tif"], standalone_mode=False)
assert precompiled
assert not (remaining := list_signatures() - precompiled), remaining
"""
    with np.load(Path(__file__).parents[1] / "data" / "pinned_reliefnet.npz") as pinned:
        names = [write_test_las(tmp_path / f"{name}.laz", pinned[f"{name}_xyz"]).name for name in ("dense", "sparse")]
    subprocess.run([sys.executable, "-c", program, *names], cwd=tmp_path, check=True)


def parse_versions(requirements):
    return {canonicalize_name(name): version for name, version in (line.split("==") for line in requirements.split())}


def check_conda_environment(prefix):
    """Assert that `prefix` has the locked versions, and that Open3D loads its system libraries from there."""
    python = prefix / "bin" / "python"
    listing = subprocess.check_output([python, "-m", "pip", "list", "--format=freeze", "--exclude-editable"], text=True)
    installed = parse_versions(listing)
    locked = parse_versions((PROJECT / "requirements.lock").read_text())
    assert {name: installed.get(name) for name in locked} == locked
    assert installed.keys() - locked.keys() <= {"pip", "wheel"}
    program = "import open3d, psutil; print(*(region.path for region in psutil.Process().memory_maps()), sep='\\n')"
    mapped_files = subprocess.check_output([python, "-c", program], text=True)
    for library in ("libEGL", "libGL", "libX11", "libidn2", "libudev", "libusb-1.0"):
        assert f"{prefix}/lib/{library}.so" in mapped_files


@pytest.mark.slow
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the lock lists these packages")
def test_smoke_study_runs_in_the_locked_conda_environment(tmp_path):
    micromamba = shutil.which("micromamba") or skip_or_fail("install micromamba")
    prefix = tmp_path / "environment"
    try:
        command = [micromamba, "create", "--quiet", "--yes", "--prefix", prefix, "--file", "environment.yml"]
        subprocess.run(command, cwd=PROJECT, env=ONLINE_ENVIRONMENT, check=True)
        check_conda_environment(prefix)
        command = [micromamba, "run", "--prefix", prefix, "opengf", "study", "--profile", "smoke"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"OPENGF_SITE": "1"}, check=True)
    finally:
        shutil.rmtree(prefix, ignore_errors=True)  # 7 GB, which pytest would retain
    assert len(list(tmp_path.glob("runs/smoke/html/notebooks/*.html"))) == len(list(PROJECT.glob("notebooks/*.ipynb")))
