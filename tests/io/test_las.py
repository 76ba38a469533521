"""LAS headers that contradict their file, and the header fields of copies."""

import struct

import laspy
import numpy as np
import pyproj
import pytest
from clouds import write_test_las
from laspy.vlrs.vlrlist import VLRList

from opengf_lib.errors import InputError
from opengf_lib.io import open_points
from opengf_lib.io.las import build_las, read_las

XYZ = np.random.default_rng(0).uniform(0, 100, (200, 3)).round(2)
LAYOUTS = [("1.2", 1), ("1.4", 1), ("1.4", 6)]


def write_las_with_evlr(path, version="1.4", point_format=6, xyz=XYZ):
    """Write `xyz`, with an EVLR if `version` allows one."""
    las = laspy.read(
        write_test_las(path, xyz, version=version, point_format=point_format, return_number=np.ones(len(xyz), "u1"))
    )
    if version == "1.4":
        las.evlrs = VLRList([laspy.VLR("test", 1, "", bytes(range(256)))])
    las.write(path)
    return path


def patch_file(path, offset, layout, *values):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, offset, *values)
    path.write_bytes(data)
    return path


def set_header_count(path, count):
    """Set the total and the first-return count, so that the header is self-consistent."""
    return patch_file(path, *((247, "<2Q") if path.read_bytes()[25] == 4 else (107, "<2I")), count, count)


def read_xyz(path):
    return np.concatenate([np.empty((0, 3)), *(chunk.xyz for chunk in open_points(path).iterate_chunks())])


def copy_file(source, target):
    file = open_points(source)
    with target.open("w+b") as stream:
        file.write_copy(stream, target.suffix, lambda _, classes: classes, file.read_spatial_reference())
    return target


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_las_rejects_low_header_count(layout, suffix, tmp_path):
    path = write_las_with_evlr(tmp_path / f"a{suffix}", *layout)
    np.testing.assert_allclose(read_xyz(path), XYZ)
    for count in (0, 1, 100, 199):
        for read in (read_xyz, read_las):
            with pytest.raises(InputError, match=f"holds 200 points, but its header says {count}\\."):
                read(set_header_count(path, count))


@pytest.mark.parametrize("layout", [("1.2", 0), ("1.4", 6)])
def test_read_las_counts_points_across_laz_chunks(layout, tmp_path):
    path = write_las_with_evlr(tmp_path / "a.laz", *layout, np.tile(XYZ, (251, 1)))
    for count in (50_000, 50_100):
        with pytest.raises(InputError, match=f"holds 50,200 points, but its header says {count:,}"):
            read_xyz(set_header_count(path, count))


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_read_las_rejects_high_header_count_before_evlrs(name, tmp_path):
    for count in (201, 10**12):
        with pytest.raises(InputError, match=f"200 of its {count:,} points"):
            read_las(set_header_count(write_las_with_evlr(tmp_path / name), count))


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize("padding", [bytes(512), b"\xff" * 100, b"\r\n"], ids=["zeros", "ones", "newline"])
def test_read_las_accepts_padding(name, padding, tmp_path):
    path = write_las_with_evlr(tmp_path / name, "1.2", 1)
    path.write_bytes(path.read_bytes() + padding)
    np.testing.assert_allclose(read_xyz(path), XYZ)


@pytest.mark.parametrize("point_count", [0, 1, 3000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_las_accepts_laz_of_identical_points(layout, point_count, tmp_path):
    """Such points take under a byte each, so further ones can be decoded from the chunk's last bytes."""
    assert len(read_xyz(write_las_with_evlr(tmp_path / "a.laz", *layout, np.ones((point_count, 3))))) == point_count


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize(
    ("offset", "layout", "value", "message"),
    [
        (100, "<I", 2**32 - 1, "4,294,967,295 VLRs"),
        (243, "<I", 2**32 - 1, "4,294,967,295 EVLRs"),
        (-256 - 40, "<Q", 2**60, "1 EVLRs do not end"),
        (96, "<I", 2**32 - 1, "points start at byte 4,294,967,295"),
        (131, "<d", 0, r"scales \[0\.0,"),
        (139, "<d", np.nan, "scales.*nan"),
        (147, "<d", np.inf, "scales.*inf"),
        (155, "<d", np.nan, r"offsets \[nan"),
    ],
)
def test_open_points_rejects_invalid_header(name, offset, layout, value, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_points(patch_file(write_las_with_evlr(tmp_path / name), offset, layout, value))


@pytest.mark.parametrize("name", ["b.las", "b.laz"])
@pytest.mark.parametrize(("point_format", "source_count", "expected_count"), [(1, 200, 200), (1, 0, 0), (6, 200, 0)])
def test_write_copy_preserves_legacy_counts(point_format, source_count, expected_count, name, tmp_path):
    source = patch_file(
        write_las_with_evlr(tmp_path / "a.las", "1.4", point_format), 107, "<2I", source_count, source_count
    )
    assert struct.unpack_from("<6I", copy_file(source, tmp_path / name).read_bytes(), 107) == (
        expected_count,
        expected_count,
        0,
        0,
        0,
        0,
    )


def test_write_copy_warns_of_external_waveform_file(tmp_path, caplog):
    copy_file(patch_file(write_las_with_evlr(tmp_path / "a.las", "1.3", 4), 6, "<H", 4), tmp_path / "b.laz")
    assert str(tmp_path / "a.wdp") in caplog.text


@pytest.mark.parametrize(
    ("names", "keyword"), [("lon,lat,z", "GEOGCS["), ("x_ft,y_ft,z", "LOCAL_CS["), ("x_m,y_m,z_ft", "COMPD_CS[")]
)
def test_write_copy_converts_text_crs_to_wkt1(names, keyword, tmp_path):
    (source := tmp_path / "a.csv").write_text(f"{names}\n9,48,100\n")
    copy = copy_file(source, tmp_path / "b.las")
    assert laspy.read(copy).header.vlrs[0].string.startswith(keyword)
    assert open_points(copy).read_spatial_reference().is_compatible(open_points(source).read_spatial_reference())


@pytest.mark.parametrize("code", ["EPSG:2229+6360", "EPSG:25832", "EPSG:4979"])
def test_build_las_stores_crs_as_wkt1(code):
    header = build_las(XYZ, np.ones(len(XYZ), "u1"), 0.01, pyproj.CRS(code)).header
    assert header.vlrs[0].string.startswith(("COMPD_CS[", "PROJCS[", "GEOGCS["))
    assert header.parse_crs().to_2d().equals(pyproj.CRS(code).to_2d(), ignore_axis_order=True)
