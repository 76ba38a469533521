"""Coordinate reference systems and units, as the commands apply them."""

import numpy as np
import pyproj
import pytest
import rasterio
from clouds import MAP_OFFSET, make_house, read_classes, write_test_las
from typer.testing import CliRunner

from opengf_lib.cli import app
from opengf_lib.errors import InputError
from opengf_lib.io.crs import UNITS, build_epsg_reference
from opengf_lib.survey import classify_files, inspect_files, read_square, write_terrain

HOUSE = make_house(60, 1, roof=26)


def sample_dtm(path, position=(50, 50), **options):
    write_terrain([path], output := path.with_suffix(".tif"), **options)
    with rasterio.open(output) as dataset:
        return next(dataset.sample([position]))[0]


def project_house(crs, longitude=10, latitude=60):
    local = f"+proj=aeqd +lon_0={longitude} +lat_0={latitude} +datum=WGS84"
    return np.column_stack(pyproj.Transformer.from_crs(local, crs, always_xy=True).transform(*HOUSE.xyz.T))


@pytest.mark.parametrize("crs", ["EPSG:3857", "EPSG:3395", "EPSG:6933", "EPSG:4087", "EPSG:4807"])
def test_commands_scale_map_units_to_ground_metres(tmp_path, crs):
    scales = (1e-8, 1e-8, 0.001) if pyproj.CRS(crs).is_geographic else (0.001,) * 3
    path = write_test_las(
        tmp_path / "in.las", xyz := project_house(crs), crs, scales=scales, classification=HOUSE.labels
    )
    (row,) = inspect_files([path])
    assert (row["east (m)"], row["north (m)"]) == pytest.approx((60, 60), abs=0.2)
    (copy,) = classify_files([path], tmp_path / "out.las", "smrf")
    assert np.mean(read_classes(copy) == HOUSE.labels) >= 0.999
    assert sample_dtm(path, xyz.mean(axis=0)[:2]) == pytest.approx(100.6, abs=0.1)


@pytest.mark.parametrize(
    ("code", "position"),
    [(2154, (1.2e6, 6.05e6)), (2154, (0, 0)), (28992, (1e5, 4e5)), (3067, (7e4, 6.7e6)), (3089, (1.6e6, 1.1e6))],
)
def test_compute_scale_is_exact_for_national_grids(code, position):
    srs = build_epsg_reference(code)
    assert srs.compute_scale(np.array([[*position, 100.0]])).tolist() == [srs.horizontal] * 3


def test_commands_read_depths_as_negative_heights(tmp_path):
    path = write_test_las(tmp_path / "in.las", HOUSE.xyz * [1, 1, -1] + MAP_OFFSET, "EPSG:25832+5715")
    (copy,) = classify_files([path], tmp_path / "out.las", "smrf")
    np.testing.assert_array_equal(read_classes(copy), HOUSE.labels)
    assert sample_dtm(copy, MAP_OFFSET[:2] + 30) == pytest.approx(-100.6, abs=0.1)


@pytest.mark.parametrize(
    ("crs", "declared", "message"),
    [("EPSG:4978", True, "WGS 84.*geocentric"), ("EPSG:4978", False, "geocentric"), ("ESRI:54008", True, "Sinusoidal")],
)
def test_classify_files_rejects_geocentric_or_sheared_crs(tmp_path, crs, declared, message):
    path = write_test_las(tmp_path / "in.las", project_house(crs, longitude=90), crs if declared else None)
    with pytest.raises(InputError, match=message):
        classify_files([path], tmp_path / "out.las")


@pytest.mark.parametrize(
    ("crs_list", "message"),
    [
        (["EPSG:25831", "EPSG:25831+5709", "EPSG:25831+5710"], "NAP height.*Ostend height"),
        (["EPSG:25831+5709", pyproj.CRS(25831).to_3d()], "NAP height"),
        (["EPSG:2246", None], "--units"),
    ],
)
def test_write_terrain_rejects_incompatible_crs(tmp_path, crs_list, message):
    paths = [write_test_las(tmp_path / f"{index}.las", HOUSE.xyz, crs) for index, crs in enumerate(crs_list)]
    with pytest.raises(InputError, match=message):
        write_terrain(paths, tmp_path / "dtm.tif")


def test_inspect_files_accepts_equivalent_vertical_crs_definitions(tmp_path):
    crs = pyproj.CRS("EPSG:26910+5703")
    spellings = [crs.to_wkt(), crs.to_wkt("WKT1_GDAL"), crs.to_wkt("WKT1_ESRI"), "EPSG:26910"]
    assert (
        len(inspect_files([write_test_las(tmp_path / f"{i}.las", HOUSE.xyz, wkt) for i, wkt in enumerate(spellings)]))
        == 4
    )


@pytest.mark.parametrize("crs", ["EPSG:25832", "EPSG:25832+5783", "EPSG:26910+5703", "EPSG:26910+8228", None])
def test_z_units_apply_only_to_heights(tmp_path, crs):
    path = write_test_las(tmp_path / "in.las", HOUSE.xyz / [1, 1, UNITS["ft"]], crs, classification=HOUSE.labels)
    np.testing.assert_allclose(read_square([path], 200, z_units="ft").xyz, HOUSE.xyz, atol=0.001)
    assert sample_dtm(path, (30, 30), z_units="ft") * UNITS["ft"] == pytest.approx(100.6, abs=0.1)
    with rasterio.open(path.with_suffix(".tif")) as dataset:
        assert (dataset.res, dataset.units) == ((1, 1), ("foot",))


@pytest.mark.parametrize(("crs", "expected"), [("EPSG:2992", 3), ("EPSG:3089", 3), ("EPSG:25832", 0.9144)])
def test_dtm_command_parses_resolution_unit(tmp_path, crs, expected):
    path = write_test_las(tmp_path / "in.las", HOUSE.xyz, crs, classification=HOUSE.labels)
    command = ["dtm", str(path), "-o", str(tmp_path / "dtm.tif"), "--resolution"]
    assert CliRunner().invoke(app, [*command, "3ft"]).exit_code == 0
    with rasterio.open(tmp_path / "dtm.tif") as dataset:
        assert dataset.res == pytest.approx((expected, expected), rel=1e-12)
    assert "resolution must be" in str(CliRunner().invoke(app, [*command, "3yd"]).exception)
