"""The role of each class code in the commands."""

import numpy as np
import pytest
import rasterio
from clouds import make_house, read_classes, write_test_las
from typer.testing import CliRunner

from opengf_lib.cli import app
from opengf_lib.errors import InputError
from opengf_lib.survey import classify_files, elevation, inspect_files, read_square, score_files, write_terrain

FIELD = make_house(100, 1, roof=0, slope=0).xyz
X, Y = FIELD[:, :2].T
STRIP = abs(X - 50) < 20
KNOLL = FIELD + np.outer(3 * np.exp(-((X - 50) ** 2 + (Y - 50) ** 2) / 200), [0, 0, 1])
HOUSE = make_house(60, 1, roof=26)
LEGACY = {"version": "1.2", "point_format": 1}


def sample_dtm(path, position=(50, 50), **options):
    write_terrain([path], output := path.with_suffix(".tif"), **options)
    with rasterio.open(output) as dataset:
        return next(dataset.sample([position]))[0]


def make_channel(code, **options):
    """Return `write_test_las`'s arguments for a strip of class `code`, 3 m below banks of class 2."""
    return {"xyz": FIELD - np.outer(STRIP, [0, 0, 3]), "classification": np.where(STRIP, code, 2), **options}


@pytest.mark.parametrize(
    ("code", "options", "expected"),
    [(9, {}, 97), (9, LEGACY, 97), (8, LEGACY, 97), (40, {}, 97), (11, {}, 97), (20, {}, 97)]
    + [(code, {}, 100) for code in (7, 8, 12, 17, 41, 45)]
    + [(11, LEGACY, 100)],
)
def test_terrain_classes_depend_on_point_format(tmp_path, caplog, code, options, expected):
    caplog.set_level("INFO")
    path = write_test_las(tmp_path / "in.las", **make_channel(code, **options))
    assert sample_dtm(path) == pytest.approx(expected, abs=0.1)
    assert (f"{STRIP.sum():,} of class {code}" in caplog.text) == (expected == 97)
    assert inspect_files([path])[0]["ground"] == (len(FIELD) if expected == 97 else (~STRIP).sum())
    assert read_square([path], 200).ground.all() == (expected == 97 or code in (7, 45))


def test_write_terrain_uses_all_terrain_classes_for_text(tmp_path):
    np.savetxt(path := tmp_path / "in.txt", np.c_[*make_channel(40).values()], header="x y z class", comments="")
    assert sample_dtm(path) == pytest.approx(97, abs=0.1)


@pytest.mark.parametrize("surface", [9, 41])
def test_write_terrain_prefers_bathymetric_bottom_to_water(tmp_path, surface):
    bottom = make_channel(40)["xyz"][STRIP & (Y < 50)] + [0.1, 0, 0]
    codes = np.r_[np.where(STRIP, surface, 2), np.full(len(bottom), 40)]
    path = write_test_las(tmp_path / "in.las", np.r_[FIELD, bottom], classification=codes)
    assert sample_dtm(path, (50, 90)) == pytest.approx(100, abs=0.1 if surface == 9 else 3)
    with rasterio.open(path.with_suffix(".tif")) as dataset:
        np.testing.assert_allclose(dataset.read(1)[60:90, 35:65], 97, atol=0.15)


def test_write_terrain_classes_override_table(tmp_path):
    path = write_test_las(tmp_path / "in.las", **make_channel(9))
    assert sample_dtm(path, classes=[2]) == pytest.approx(100, abs=0.1)
    assert sample_dtm(write_test_las(path, **make_channel(64)), classes=[2, 64]) == pytest.approx(97, abs=0.1)
    for text, message in {"2,x": "separated by commas", "256": "from 0 to 255", "9": "No point is in"}.items():
        result = CliRunner().invoke(app, ["dtm", str(path), "-o", str(tmp_path / "dtm.tif"), "--classes", text])
        assert isinstance(result.exception, InputError)
        assert message in str(result.exception)


@pytest.mark.parametrize(
    "codes",
    [
        np.where(np.arange(len(X)) < 5, 2, 1),
        np.where(X < 25, 2, 1),
        np.where(STRIP & (abs(Y - 50) < 20), 0, 2),
        np.where(STRIP, 12, 2),
    ],
    ids=["five ground points", "one side", "enclosed", "overlap"],
)
def test_write_terrain_classifies_areas_without_ground(tmp_path, codes):
    assert sample_dtm(write_test_las(tmp_path / "in.las", KNOLL, classification=codes, **LEGACY)) == pytest.approx(
        103, abs=0.15
    )


def test_write_terrain_does_not_reclassify_wide_roof(tmp_path, monkeypatch):
    monkeypatch.delattr(elevation, "classify_tile")
    hall = make_house(100, 1, roof=65)
    assert sample_dtm(write_test_las(tmp_path / "in.las", hall.xyz, classification=hall.labels)) == pytest.approx(
        101, abs=0.1
    )


def test_classify_files_labels_only_uncovered_overlap(tmp_path):
    is_shed = (abs(X - 50) < 3) & (abs(Y - 20) < 3)
    is_covered = (X < 15) & (np.arange(len(X)) % 2 == 0)
    xyz, codes = KNOLL + np.outer(is_shed, [0, 0, 5]), np.where(STRIP | is_covered, 12, 1)
    path = write_test_las(tmp_path / "in.las", xyz, classification=codes, **LEGACY)
    (copy,) = classify_files([path], tmp_path / "out.las", "smrf", slope=0.3)
    assert (read_classes(copy)[is_covered] == 12).all()
    assert np.mean(read_classes(copy)[STRIP] == np.where(is_shed, 1, 2)[STRIP]) > 0.99
    assert (read_classes(copy)[is_shed] == 1).all()


def test_score_files_pairs_directories_by_name(tmp_path):
    for name in ("predicted", "reference"):
        (tmp_path / name).mkdir()
    truth = np.where(HOUSE.ground, np.where(HOUSE.xyz[:, 0] < 10, 9, 2), 6)
    predicted = np.where(np.arange(len(HOUSE)) < 36, 3 - HOUSE.labels, HOUSE.labels)
    for name, mask in {"a": HOUSE.xyz[:, 1] < 20, "b": HOUSE.xyz[:, 1] >= 20}.items():
        write_test_las(
            tmp_path / "predicted" / f"{name}.laz", HOUSE.xyz[mask][::-1], classification=predicted[mask][::-1]
        )
        write_test_las(tmp_path / "reference" / f"{name}.las", HOUSE.xyz[mask], classification=truth[mask])
    assert score_files(tmp_path / "predicted", tmp_path / "reference")["oa"] == pytest.approx(99)
    (tmp_path / "predicted" / "b.laz").unlink()
    with pytest.raises(InputError, match=r"a file named b\."):
        score_files(tmp_path / "predicted", tmp_path / "reference")
