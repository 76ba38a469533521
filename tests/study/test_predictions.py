"""`opengf export`, and the predictions of outside programs."""

import json
import shutil
import subprocess
import sys

import laspy
import numpy as np
import pytest
from clouds import MAP_OFFSET, make_house, write_corpus_directory, write_test_las
from typer.testing import CliRunner

from opengf_lib import InputError, PointCloud, add_outliers, export_clouds, find_prediction_file, read_predictions
from opengf_lib.cli import app
from opengf_lib.cloud import OUTLIER, defer_cloud
from opengf_lib.paths import PROJECT
from opengf_lib.study import export
from opengf_lib.study.parameters import parse_parameter

HOUSE = add_outliers(make_house(size=50, roof=24), 0.002)
CLOUD = PointCloud(HOUSE.xyz + MAP_OFFSET, HOUSE.labels, name="Test I")


def test_export_clouds_writes_the_same_bytes_for_any_labels_and_order(tmp_path):
    indices = np.random.default_rng(0).permutation(len(CLOUD))
    (path,) = export_clouds([CLOUD], tmp_path / "first")
    (other_path,) = export_clouds([PointCloud(CLOUD.xyz[indices], name=CLOUD.name)], tmp_path / "second")
    assert path.name == "test_i.laz"
    assert path.read_bytes() == other_path.read_bytes()
    las = laspy.read(path)
    assert not np.any(las.classification)
    np.testing.assert_allclose(np.sort(las.xyz, axis=0), np.sort(CLOUD.xyz, axis=0), rtol=0, atol=0.000501)


def test_export_clouds_writes_nothing_if_a_name_is_in_use(tmp_path):
    directory = tmp_path / "export"
    with pytest.raises(InputError, match=r"'Test I' and 'test_i' are both test_i\.laz"):
        export_clouds([CLOUD, CLOUD.with_name("test_i")], directory)
    directory.mkdir()
    (directory / "test_i.laz").write_text("earlier")
    with pytest.raises(InputError, match=r"test_i\.laz exists"):
        export_clouds([CLOUD.with_name("other"), CLOUD], directory)
    assert [path.read_text() for path in directory.iterdir()] == ["earlier"]


@pytest.mark.parametrize("quantise", [np.rint, np.floor])
def test_read_predictions_matches_reordered_repeated_and_quantised_points(quantise, tmp_path):
    indices = np.random.default_rng(0).permutation(np.r_[: len(CLOUD), :500])
    xyz = quantise(CLOUD.xyz[indices] * 100) / 100
    classes = np.array([7, 6, 2])[CLOUD.labels[indices]]
    write_test_las(tmp_path / "TEST_I.LAS", xyz, None, "1.2", 0, (0.01,) * 3, classification=classes)
    np.testing.assert_array_equal(read_predictions(tmp_path, CLOUD), CLOUD.ground)


@pytest.mark.parametrize("classes", [[1, 2, 1], [2, 1, 1]])
def test_read_predictions_gives_coincident_points_one_class_in_any_order(classes, tmp_path):
    cloud = PointCloud(CLOUD.xyz[[0, 0, 1]], name="pair")
    write_test_las(tmp_path / "pair.laz", cloud.xyz, classification=classes)
    assert read_predictions(tmp_path, cloud).tolist() == [True, True, False]


def test_read_predictions_names_a_missing_file_class_or_point(tmp_path):
    with pytest.raises(InputError, match=r"no test_i\.laz or \.las, the predictions for Test I"):
        read_predictions(tmp_path, CLOUD)
    (path,) = export_clouds([CLOUD], tmp_path)
    with pytest.raises(InputError, match=r"test_i\.laz is not classified"):
        read_predictions(tmp_path, CLOUD)
    write_test_las(path, CLOUD.xyz[1:], classification=np.full(len(CLOUD) - 1, 2))
    with pytest.raises(InputError, match=f"lacks 1 of the {len(CLOUD):,} points .* x={CLOUD.xyz[0, 0]:.3f}"):
        read_predictions(tmp_path, CLOUD)
    shutil.copy(path, tmp_path / "test_i.las")
    with pytest.raises(InputError, match="both match Test I"):
        read_predictions(tmp_path, CLOUD)


def test_find_prediction_file_loads_no_points(tmp_path):
    cloud = defer_cloud("Test II", [], lambda: pytest.fail("the cloud was loaded"))
    assert find_prediction_file(tmp_path / "absent", cloud) is None
    for name in ("test_ii_with_outliers.laz", "Test_II.laz", "test_ii.lax"):
        (tmp_path / name).touch()
    assert find_prediction_file(tmp_path, cloud) == tmp_path / "Test_II.laz"


def test_export_command_writes_the_window_of_each_test_site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["train/a.laz", "validation/b.laz", "test/East side.las", "test/west.laz"]
    write_corpus_directory(tmp_path / "tiles", dict.fromkeys(names, HOUSE))
    result = CliRunner().invoke(app, ["export", "-p", "corpus", "tiles", "-p", "window", "20", "-o", "out"])
    assert result.exit_code == 0, result.exception
    paths = sorted((tmp_path / "out").iterdir())
    assert [path.name for path in paths] == ["east_side.laz", "west.laz"]
    assert 19 < np.ptp(laspy.read(paths[0]).x) <= 20


@pytest.mark.parametrize(("profile", "expected_count"), [("laptop", 4), ("reference", 13)])
def test_export_benchmark_adds_the_unseen_split_only_for_reference(profile, expected_count, mirror, monkeypatch):
    def abort_export(clouds, directory):  # before any point is read
        raise InterruptedError(len(clouds))

    monkeypatch.setattr(export, "export_clouds", abort_export)
    with pytest.raises(InterruptedError, match=f"^{expected_count}$"):
        export.export_benchmark(profile, {}, mirror / "unused")


def test_parse_parameter_resolves_prediction_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2024").mkdir()
    (tmp_path / "2024" / "test_i.LAZ").touch()
    for value in (json.dumps({"no: 1": "2024"}), {"no: 1": "2024"}):
        assert parse_parameter("predictions", value, {}) == {"no: 1": str(tmp_path / "2024")}
    assert parse_parameter("predictions", "{}", {}) == {}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("classified", "must map labels to directories"),
        ('{"A": "x"', "must map labels to directories"),
        ('{"A": ["x"]}', "must map labels to directories"),
        ('{"A": "absent"}', "absent is not"),
        ('{"SMRF": "."}', "belongs to a registered method"),
    ],
)
def test_parse_parameter_rejects_invalid_predictions(value, message):
    with pytest.raises(InputError, match=message):
        parse_parameter("predictions", value, {})


@pytest.mark.parametrize(
    ("name", "window", "is_roof_removed"),
    [("smrf", 4, False), ("smrf", 18, True), ("pmf", 16, False), ("pmf", 33, True)],
)
def test_classify_with_pdal_takes_the_window_in_metres(name, window, is_roof_removed, peers, tmp_path):
    export_clouds([CLOUD], tmp_path / "export")
    command = [sys.executable, PROJECT / "tools" / "classify_with_pdal.py", tmp_path / "export", tmp_path / "pdal"]
    command += ["--filter", name, "--set", "cell=0.5", "--set", f"window={window}", "--pdal", peers / "pdal"]
    command += ["--noise", "both"]  # so that only the window decides the roof
    subprocess.run(command, check=True)
    ground_mask = read_predictions(tmp_path / "pdal", CLOUD)
    assert ground_mask[CLOUD.ground].mean() > 0.9
    assert not ground_mask[CLOUD.labels == OUTLIER].any()
    assert (ground_mask[CLOUD.labels == 1].mean() < 0.01) == is_roof_removed
    assert "is not overwritten" in subprocess.run(command, capture_output=True, text=True, check=False).stderr
