"""ResultCache, the stored tables and the source checksums."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from opengf_lib import cache as cache_module
from opengf_lib import source
from opengf_lib.cache import Key, ResultCache
from opengf_lib.cloud import PointCloud, concatenate_clouds, defer_cloud
from opengf_lib.methods import list_source_modules
from opengf_lib.paths import PACKAGE
from opengf_lib.stored import Result, StoredTable

RESULT = Result([{"oa": 1 / 3, "site": "a, b", "matrix": [[1, 2], [3, 4]]}], {"values": np.arange(500)})


def assert_same_result(actual, expected):
    assert actual.rows == expected.rows
    np.testing.assert_equal(actual.arrays, expected.arrays)


def test_get_recomputes_a_corrupted_entry():
    key = Key("tests", {"seed": 1})
    rng = np.random.default_rng(0)
    ResultCache().get(key, lambda: RESULT)
    assert_same_result(ResultCache().get(Key("tests", {"seed": np.float64(1)}), pytest.fail), RESULT)
    intact = key.path.read_bytes()
    for position in [0, 1, *rng.integers(len(intact), size=60), *range(len(intact) - 150, len(intact))]:
        flipped = intact[:position] + bytes([intact[position] ^ rng.integers(1, 256)]) + intact[position + 1 :]
        for damaged in (intact[:position], flipped):
            key.path.write_bytes(damaged)
            assert_same_result(ResultCache().get(key, lambda: RESULT), RESULT)


def test_get_computes_once_for_concurrent_requests():
    calls = []

    def compute_result():
        calls.append(1)
        time.sleep(0.2)
        return RESULT

    results = list(ThreadPoolExecutor(3).map(lambda _: ResultCache().get(Key("tests", {}), compute_result), range(3)))
    assert [result.rows for result in results] == [RESULT.rows] * 3
    assert len(calls) == 1


def test_get_finds_a_stored_row_without_loading_points(tmp_path, monkeypatch):
    def build_config(window=0, rate=1):
        cloud = defer_cloud("town", {"window": window}, pytest.fail)
        return {
            "training": [cloud, cloud.crop_window(20)],
            "test": cloud.with_name("Test I"),
            "schedule": {"rate": rate},
        }

    table = StoredTable("tests")
    table.add(build_config(), RESULT, "1234567")
    table.write(tmp_path)
    row = pd.read_csv(tmp_path / "tests.csv").iloc[0]
    assert (row["training"][:17], row["test"][:8], row["oa"]) == ("town and 1 more #", "Test I #", 1 / 3)
    monkeypatch.setattr(cache_module, "STORED", tmp_path)
    actual = ResultCache().get(Key("tests", build_config(rate=1.0)), pytest.fail)
    assert_same_result(actual, RESULT)
    assert (actual.source, actual.commit) == ("stored", "1234567")
    assert not table.find(build_config(window=300))
    assert not table.find(build_config(rate=0.5))


def test_point_cloud_arrays_are_read_only():
    xyz, labels = np.eye(3), np.ones(3, np.uint8)
    cloud = PointCloud(xyz, labels, {"intensity": np.ones(3)})
    xyz *= 10
    assert cloud.xyz.max() == 1
    for derived in (
        cloud,
        cloud[:2],
        cloud[labels > 0],
        concatenate_clouds([cloud]),
        pickle.loads(pickle.dumps(cloud)),
    ):
        for array in (derived.xyz, derived.labels, derived.attributes["intensity"]):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0


def test_identity_ignores_the_recipe_of_a_modified_deferred_cloud(house):
    deferred = defer_cloud("house", "recipe", lambda: house)
    assert deferred.identity == deferred.with_name("other").identity != house.identity
    assert replace(deferred, xyz=house.xyz * 2).identity == replace(house, xyz=house.xyz * 2).identity
    assert pickle.loads(pickle.dumps(deferred.crop_window(20))).fingerprint == house.crop_window(20).fingerprint


@pytest.fixture
def package_copy(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("weights", "__pycache__"))


@pytest.mark.parametrize(
    ("file", "affected"),
    [
        ("filters/smrf.py", {"smrf"}),
        ("geometry/morphology.py", {"smrf", "reliefnet"}),
        ("reliefnet/inference.py", {"reliefnet"}),
        ("reliefnet/mixture.py", {"reliefnet"}),
        ("training/loop.py", {"reliefnet", "kpconv"}),
        ("plots/maps.py", set()),
    ],
)
def test_hash_source_covers_only_transitive_imports(file, affected, package_copy, monkeypatch):
    def hash_all():
        source.find_source.cache_clear()
        return {name: source.hash_source(*list_source_modules(name)) for name in ("smrf", "reliefnet", "kpconv")}

    with monkeypatch.context() as patch:
        patch.setattr(source, "PACKAGE", package_copy)
        before = hash_all()
        with (package_copy / file).open("a") as module:
            module.write("EDITED = True\n")
        after = hash_all()
    source.find_source.cache_clear()
    assert {name for name in before if before[name] != after[name]} == affected


def test_get_recomputes_after_a_filter_is_edited_during_a_run(package_copy, tmp_path):
    """The library call and the command, in new processes. The filter is replaced by one that compiles nothing."""
    module = package_copy / "filters" / "pmf.py"
    template = "def pmf(xyz):\n    return xyz[:, 2] < {}\n"
    (tmp_path / "in.xyz").write_text("".join(f"{500 + z} {600 + z % 3} {z}\n" for z in range(10)))
    program = """
import pathlib, sys
import numpy as np
import opengf_lib.filters.pmf
from opengf_lib.cloud import PointCloud
from opengf_lib.study import evaluator
from opengf_lib.survey import classify_files
if sys.argv[1:]:
    pathlib.Path(opengf_lib.filters.pmf.__file__).write_text(sys.argv[1])
evaluator.simulate = lambda size: PointCloud(np.eye(3))
print(evaluator.Evaluator().label_cloud("pmf", PointCloud(np.loadtxt("in.xyz")), denoise=False).sum())
print((np.loadtxt(classify_files(["in.xyz"], "out.xyz", "pmf", denoise=False)[0])[:, 3] == 2).sum())
"""

    def count_ground(*arguments):
        environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "OPENGF_PROCESSOR": "any"}
        command = [sys.executable, "-B", "-c", program, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    module.write_text(template.format(3))
    assert count_ground() == ["3", "3"]
    assert count_ground(template.format(7)) == ["3", "3"]  # the code in memory is still the old one
    assert count_ground() == ["7", "7"]


def test_list_imports_parses_every_import_syntax():
    text = """import numpy, opengf_lib.cloud
from . import grid  # a comment
from ..errors import (
    InputError,
)
from opengf_lib import metrics, \\
    terrain
def load():
    from opengf_lib.paths import PACKAGE
"""
    expected = {f"opengf_lib.{name}" for name in ("cloud", "geometry", "geometry.grid", "errors", "metrics", "terrain")}
    for nested, extra in {False: set(), True: {"opengf_lib.paths"}}.items():
        names = source._list_imports(text, "opengf_lib.geometry", nested)
        assert set(filter(source.find_source, names)) == {"opengf_lib", *expected, *extra}
