"""The commands on single-tile surveys: preserved fields, units, invalid input and failures."""

import json
import resource
import struct
import subprocess

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
from clouds import MAP_OFFSET, read_classes, run_opengf, write_test_las
from laspy.vlrs.vlrlist import VLRList

from opengf_lib import classify
from opengf_lib.errors import InputError
from opengf_lib.io.crs import UNITS, read_header_reference
from opengf_lib.survey import classify_files, score_files, write_terrain

FOOT, US_FOOT = UNITS["ft"], UNITS["us-ft"]
UNREADABLE = {
    "1.2-with-color-clipped.las": "1,064 of its 1,065",
    "simple-laszip-compressor-version-1.2r0.laz": "too old",
}


@pytest.fixture
def tile(tmp_path, house):
    return write_test_las(tmp_path / "house.laz", house.xyz + MAP_OFFSET, "EPSG:25832")


def classify_file(path, **options):
    return read_classes(classify_files([path], path.with_name("out.laz"), **options)[0])


def read_raw_records(path):
    """Return every VLR and EVLR as (user ID, record ID, payload), read without laspy."""
    data, records = path.read_bytes(), []
    start, _, count = struct.unpack_from("<HII", data, 94)
    tables = [(start, count, "<2x16sHH32x")]
    if data[25] >= 4:
        tables.append((*struct.unpack_from("<QI", data, 235), "<2x16sHQ32x"))
    for offset, count, layout in tables:
        for _ in range(count):
            user_id, record_id, length = struct.unpack_from(layout, data, offset)
            offset += struct.calcsize(layout) + length
            records.append((user_id.split(b"\0")[0], record_id, data[offset - length : offset]))
    return [record for record in records if record[0] not in (b"laszip encoded", b"copc")]


def assert_only_classes_differ(source, copy):
    before, after = laspy.read(source), laspy.read(copy)
    old, new = np.array(before.classification), np.array(after.classification)
    assert np.isin(new[old <= 2], [1, 2]).all()
    np.testing.assert_array_equal(new[old > 2], old[old > 2])
    after.classification = old
    assert after.points.array.tobytes() == before.points.array.tobytes()
    assert read_raw_records(copy) == read_raw_records(source)
    assert copy.read_bytes()[:94] == source.read_bytes()[:94]  # version, identifiers and date
    np.testing.assert_array_equal(
        [after.header.scales, after.header.offsets], [before.header.scales, before.header.offsets]
    )


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_classify_files_changes_only_classes(formats, tmp_path, suffix):
    sources = [path for path in formats.glob("*.la[sz]") if path.name not in UNREADABLE]
    assert len(sources) == 21
    for source in sources:
        assert_only_classes_differ(source, classify_files([source], tmp_path / f"{source.stem}{suffix}", "pmf")[0])


def test_classify_files_preserves_internal_waveforms(formats, tmp_path):
    def read_waveforms(path):
        return path.read_bytes()[laspy.read(path).header.start_of_waveform_data_packet_record :]

    source = formats / "simple1_3.las"
    assert read_waveforms(classify_files([source], tmp_path / "out.laz")[0]) == read_waveforms(source) != b""


@pytest.mark.parametrize("name", UNREADABLE)
def test_classify_command_reports_unreadable_file_in_one_line(formats, tmp_path, name):
    result = run_opengf("classify", formats / name, "-o", tmp_path / "out.laz")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert name in result.stderr
    assert UNREADABLE[name] in result.stderr


@pytest.mark.parametrize(
    ("name", "horizontal", "vertical", "warning_count"),
    [
        ("1_4_w_evlr.laz", US_FOOT, US_FOOT, 0),
        ("autzen-bmx-2010.las", 1, US_FOOT, 0),
        ("autzen-dd.las", 0, 1, 0),
        ("autzen_trim.laz", FOOT, FOOT, 0),
        ("certainty3d-color-utm-feet-navd88.las", US_FOOT, US_FOOT, 0),
        ("file_with_both_wkt_and_geotiff_vlrs.las", US_FOOT, US_FOOT, 0),
        ("las14_prf6.laz", 1, 1, 0),
        ("mvk-thin.las", US_FOOT, US_FOOT, 1),
        ("prec3.las", FOOT, FOOT, 0),
        ("simple1_3.las", 1, 1, 1),
        ("warsaw_small.las", 1, 1, 1),
    ],
)
def test_read_header_reference_reads_units(formats, name, horizontal, vertical, warning_count):
    srs = read_header_reference(laspy.read(formats / name).header)
    assert (srs.horizontal or 0, srs.vertical) == pytest.approx((horizontal, vertical), rel=1e-8)
    assert len(srs.warnings) == warning_count
    if srs.crs and horizontal:
        assert srs.crs.axis_info[0].unit_conversion_factor == pytest.approx(horizontal, rel=1e-8)


@pytest.mark.parametrize(
    ("crs", "metres", "options"),
    [
        ("EPSG:2992", [FOOT] * 3, {}),
        ("EPSG:3089", [US_FOOT] * 3, {}),
        ("EPSG:26910+6360", [1, 1, US_FOOT], {}),
        (None, [FOOT] * 3, {"units": "ft"}),
    ],
)
def test_commands_convert_feet_to_metres(tmp_path, house, crs, metres, options):
    path = write_test_las(tmp_path / "feet.laz", house.xyz / metres, crs)
    assert np.mean(classify_file(path, **options) == house.labels) >= 0.999
    write_terrain([path], tmp_path / "dtm.tif", **options)
    with rasterio.open(tmp_path / "dtm.tif") as dataset:
        assert dataset.res[0] == pytest.approx(1 / metres[0])
        assert next(dataset.sample([(50 / metres[0], 50 / metres[1])]))[0] * metres[2] == pytest.approx(101, abs=0.15)


def test_classify_files_converts_degrees_to_metres(tmp_path, house):
    x, y, z = (house.xyz + MAP_OFFSET).T
    degrees = np.column_stack([*pyproj.Transformer.from_crs(25832, 4326, always_xy=True).transform(x, y), z])
    path = write_test_las(tmp_path / "degrees.las", degrees, "EPSG:4326", scales=(1e-8, 1e-8, 0.001))
    assert np.mean(classify_file(path) == house.labels) >= 0.999
    extent = np.ptp(degrees * read_header_reference(laspy.read(path).header).compute_scale(degrees), axis=0)
    np.testing.assert_allclose(extent[:2], 100, atol=0.1)


def test_classify_files_preserves_other_classes_and_ignores_noise_and_withheld(tmp_path, house):
    rng = np.random.default_rng(0)
    classes = rng.choice([0, 1, 2, 6, 7, 9, 17, 18], len(house), p=[0.3, 0.3, 0.2, 0.04, 0.04, 0.04, 0.04, 0.04])
    withheld = rng.random(len(house)) < 0.05
    xyz = house.xyz + np.outer(-30.0 * ((classes == 7) | withheld) + 90 * (classes == 18), [0, 0, 1])
    fields = {"classification": classes, "withheld": withheld, "synthetic": rng.random(len(house)) < 0.5}
    path = write_test_las(tmp_path / "mixed.las", xyz, version="1.2", point_format=3, **fields)
    no_denoising = {"method": "smrf", "denoise": False}  # so that any low point would change the labels
    expected = np.where(withheld | np.isin(classes, [7, 18]), 1, house.labels)
    np.testing.assert_array_equal(classify_file(path, **no_denoising), np.where(classes > 2, classes, expected))
    assert_only_classes_differ(path, tmp_path / "out.laz")
    np.testing.assert_array_equal(classify_file(path, **no_denoising, reset=True), expected)


def test_classify_files_preserves_custom_vlrs(tmp_path, house):
    path = write_test_las(
        tmp_path / "in.las", house.xyz, "EPSG:25832", records=[laspy.VLR("mine", 1, "", b"\0one\0\0")]
    )
    las = laspy.read(path)
    las.evlrs = VLRList([laspy.VLR("mine", 2, "", b"two" * 30_000)])
    las.write(path)
    assert len(read_raw_records(path)) == 3
    assert_only_classes_differ(path, classify_files([path], tmp_path / "out.laz")[0])


def test_commands_have_no_seams_between_files(tmp_path, house, tile):
    (directory := tmp_path / "tiles").mkdir()
    west = house.xyz[:, 0] < 50
    write_test_las(directory / "east.LAZ", house.xyz[~west] + MAP_OFFSET, "EPSG:25832")
    write_test_las(directory / "west.las", house.xyz[west] + MAP_OFFSET, "EPSG:25832")
    (directory / "notes.txt").write_text("not lidar")
    east_copy, west_copy = classify_files([directory], tmp_path / "out")
    np.testing.assert_array_equal(
        np.r_[read_classes(west_copy), read_classes(east_copy)], classify_file(tile)[np.argsort(~west, kind="stable")]
    )
    write_terrain([tmp_path / "out"], tmp_path / "tiled.tif")
    write_terrain([tile], tmp_path / "whole.tif")
    with rasterio.open(tmp_path / "tiled.tif") as tiled, rasterio.open(tmp_path / "whole.tif") as whole:
        np.testing.assert_allclose(tiled.read(), whole.read(), atol=1e-4)


def test_classify_command_continues_after_damaged_file(tmp_path, tile):
    (tmp_path / "half.laz").write_bytes(tile.read_bytes()[: tile.stat().st_size // 2])
    result = run_opengf("classify", tmp_path, "-o", tmp_path / "out")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "half.laz" in result.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["house.laz"]


@pytest.mark.parametrize(("command", "name"), [("classify", "old.laz"), ("classify", "old.las"), ("dtm", "old.tif")])
def test_commands_preserve_old_output_on_full_disk(tmp_path, tile, command, name):
    target = tmp_path / "out" / name
    assert run_opengf(command, tile, "-o", target).returncode == 0
    before = target.read_bytes()
    tile.touch()  # or the output would be up to date
    result = run_opengf(
        command, tile, "-o", target, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert name in result.stderr
    assert (list(target.parent.iterdir()), target.read_bytes()) == ([target], before)


def test_classify_files_rejects_invalid_paths(tmp_path, tile, house):
    (tmp_path / "b").mkdir()
    same_name = write_test_las(tmp_path / "b" / "house.laz", house.xyz, "EPSG:25832")
    feet = write_test_las(tmp_path / "b" / "feet.laz", house.xyz, "EPSG:3089")
    (text := tmp_path / "b" / "text.las").write_text("x,y,z")
    (link := tmp_path / "b" / "link.laz").symlink_to(tile)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.la?")}
    for inputs, output, message in [
        ([tile], tile, "never replaced"),
        ([tile], link, "never replaced"),
        ([tile], tmp_path, "never replaced"),
        ([tile, same_name], tmp_path / "out", "both be written"),
        ([tile, feet], tmp_path / "out", "differ in CRS or units"),
        ([tile, feet], tmp_path / "one.laz", "must be a directory"),
        ([tile], tmp_path / "out.ply", r"must be a \.las or \.laz file"),
        ([tmp_path / "absent.laz"], tmp_path / "out", "does not exist"),
        ([text], tmp_path / "out", "not LAS or LAZ"),
    ]:
        with pytest.raises(InputError, match=message):
            classify_files(inputs, output)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.la?")} == before


def test_commands_reject_excessive_header_count(tile):
    data = bytearray(tile.read_bytes())
    struct.pack_into("<Q", data, 247, 10**12)
    tile.write_bytes(data)
    with pytest.raises(InputError, match="more than the 50,000,000,000"):
        classify_file(tile)
    with pytest.raises(InputError, match="more than the 50,000,000,000"):
        write_terrain([tile], tile.with_suffix(".tif"))
    with pytest.raises(InputError, match="more than the 200,000,000"):
        score_files(tile, tile)


def test_write_terrain_aligns_grid_fills_roofs_and_masks_footprint(tmp_path, house):
    x, y = house.xyz[:, :2].T
    path = write_test_las(tmp_path / "bent.laz", house.xyz[(x < 65) | (y < 65)] + MAP_OFFSET, "EPSG:25832")
    write_terrain([path], tmp_path / "dtm.tif", 0.5)
    with rasterio.open(tmp_path / "dtm.tif") as dataset:
        assert (dataset.crs.to_epsg(), dataset.transform[:6]) == (25832, (0.5, 0, 500_000, 0, -0.5, 5_400_100))
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        roof, east, outside = (
            value[0] for value in dataset.sample(np.array([[50, 50], [90, 10], [78, 78]]) + MAP_OFFSET[:2])
        )
        assert (roof, east, outside) == (pytest.approx(101, abs=0.1), pytest.approx(101.8, abs=0.1), dataset.nodata)


def test_write_terrain_uses_existing_ground(tmp_path, house):
    write_terrain(
        [write_test_las(tmp_path / "all.laz", house.xyz, classification=np.full(len(house), 2))], tmp_path / "dtm.tif"
    )
    with rasterio.open(tmp_path / "dtm.tif") as dataset:
        assert next(dataset.sample([(50, 50)]))[0] == pytest.approx(107, abs=0.15)


def test_score_files_matches_points_in_any_order(tmp_path, house):
    truth = write_test_las(tmp_path / "truth.laz", house.xyz, classification=house.labels)
    predicted = np.where(np.arange(len(house)) < 400, 3 - house.labels, house.labels)
    assert (
        score_files(write_test_las(tmp_path / "a.laz", house.xyz[::-1], classification=predicted[::-1]), truth)["oa"]
        == 99
    )
    with pytest.raises(InputError, match="do not hold the same points"):
        score_files(write_test_las(tmp_path / "b.laz", house.xyz + 1), truth)
    with pytest.raises(InputError, match=r"has 10 points, but .* has 40,000"):
        score_files(write_test_las(tmp_path / "c.laz", house.xyz[:10]), truth)


def test_classify_and_score_commands_agree_with_library(tmp_path, house):
    truth = write_test_las(tmp_path / "truth.laz", house.xyz, classification=house.labels)
    options = ["--method", "smrf", "--set", "window=3", "--set", "denoise=false"]
    result = run_opengf("classify", truth, "-o", out := tmp_path / "out.laz", *options)
    expected = classify(house.xyz, "smrf", window=3)
    assert f"{expected.sum():,} ground" in result.stdout
    assert "assuming metres" in result.stdout
    assert f"OA (%) {100 * np.mean(expected == house.ground):.2f}" in " ".join(
        run_opengf("score", out, truth).stdout.split()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "cell=0"], "cell must be"),
        (["--set", "window=wide"], "window must be"),
        (["--set", "cell"], "NAME=VALUE"),
        (["--set", "xyz=1"], "Unknown smrf parameter"),
        (["--units", "yards"], "Unknown units"),
        (["--method", "svm"], "Unknown method"),
    ],
)
def test_classify_command_reports_invalid_option_in_one_line(tile, tmp_path, options, message):
    result = run_opengf("classify", tile, "-o", tmp_path / "out.laz", "--method", "smrf", *options)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_classify_files_output_is_readable_by_pdal(tile, tmp_path, peers, house):
    classify_file(tile)
    command = [peers / "pdal", "info", "--summary", tmp_path / "out.laz"]
    summary = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["summary"]
    assert (summary["num_points"], pyproj.CRS(summary["srs"]["wkt"]).to_epsg()) == (len(house), 25832)


def test_write_terrain_applies_unit_key_over_compound_crs(tmp_path, house):
    keys = struct.pack("<20H", 1, 1, 0, 4, 1024, 0, 1, 1, 3072, 0, 1, 26910, 4096, 0, 1, 5703, 4099, 0, 1, 9002)
    record = laspy.VLR("LASF_Projection", 34735, "", keys)  # NAVD88 is in metres, and the key says feet
    path = write_test_las(
        tmp_path / "in.las", house.xyz / [1, 1, FOOT], version="1.2", point_format=0, records=[record]
    )
    write_terrain([path], tmp_path / "dtm.tif")
    with rasterio.open(tmp_path / "dtm.tif") as dataset:
        assert next(dataset.sample([(50, 50)]))[0] * FOOT == pytest.approx(101, abs=0.15)


def test_classify_files_rejects_degrees_without_crs(tmp_path, house):
    path = write_test_las(tmp_path / "in.las", house.xyz / [74e3, 111e3, 1] + [9, 48, 0], scales=(1e-8, 1e-8, 0.001))
    with pytest.raises(InputError, match="look like degrees"):
        classify_file(path)
