"""Text, PLY and PCD files, in the dialects that common programs write."""

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
from clouds import MAP_OFFSET, make_house, run_opengf

from opengf_lib.errors import InputError
from opengf_lib.io import open_points
from opengf_lib.runtime import load_open3d
from opengf_lib.survey import classify_files, score_files, write_terrain

open3d = load_open3d()
XYZ = np.array([[500000.125, 5400000.5, 101.25], [500001.0, 5400002.75, -3.5], [500004.5, 5400001.001, 1234.0]])
ROWS = ["500000.125,5400000.5,101.25", "500001,5400002.75,-3.5", "500004.5,5400001.001,1234"]


def format_text(rows=ROWS, header="", separator=",", decimal=".", end="\n", row="{}"):
    lines = [row.format(line.replace(",", "\0").replace(".", decimal).replace("\0", separator)) for line in rows]
    return header + end.join(lines) + end


def read_points(path):
    return [np.concatenate(part) for part in zip(*open_points(path).iterate_chunks(), strict=True)]


@pytest.fixture(scope="module")
def small_house():
    return make_house(40, 2)


TEXT_SAMPLES = {
    "bare": format_text(separator=" "),
    "aligned": format_text(separator="    ", row="  {} "),
    "comma and blank": format_text(header="x, y, z\n", separator=", "),
    "excel in europe": format_text(header="X;Y;Z\r\n", separator=";", decimal=",", end="\r\n"),
    "blanks and decimal commas": format_text(separator=" ", decimal=","),
    "tabs": format_text(header="Easting (m)\tNorthing (m)\tElevation (m)\n", separator="\t"),
    "units apart": format_text(header="x [m] y [m] z [m]\n", separator=" "),
    "old mac": format_text(header="x,y,z\r", end="\r"),
    "title": format_text(header="Survey of the north field,,\nflown 12 5 2024\n\nx,y,z\nm,m,m\n"),
    "title with three numbers": format_text(header="flown 12 5 2024\nx y z\n", separator=" "),
    "empty rows": format_text(header="x,y,z\n,,\n", end="\n\n,,\n"),
    "spare separators": format_text(header="x,y,z,,\n", row="{},,"),
    "cloudcompare": format_text(header="//X Y Z\n3\n", separator=" "),
    "comments": format_text(header="# made by hand\n", end="\n# next\n"),
    "two pts scans": "2\n"
    + format_text(ROWS[:2], separator=" ", row="{} -1613")
    + "1\n"
    + format_text(ROWS[2:], separator=" ", row="{} 5"),
    "quoted": format_text(header='"X","Y","Z"\n', separator='","', decimal=",", row='"{}"'),
    "notes": format_text(header="name,x,y,z,note\n", row='P1,{},"a, b"'),
    "z before height": format_text(header="height,x,y,z\n", row="7,{}"),
    "other order": "id;Z;N;E\n1;101.25;5400000.5;500000.125\n2;-3.5;5400002.75;500001\n3;1234;5400001.001;500004.5",
    "thousands": "x;y;z\n500.000,125;5.400.000,5;101,25\n500.001;5.400.002,75;-3,5\n500.004,5;5.400.001,001;1.234\n",
    "blank thousands": "x;y;z\n500 000,125;5 400 000,5;101,25\n500 001;5 400 002,75;-3,5\n"
    "500 004,5;5\u202f400\u202f001,001;1\xa0234\n",
    "apostrophes": "500'000.125,5'400'000.5,101.25\n500'001,5'400'002.75,-3.5\n500'004.5,5'400'001.001,1'234\n",
    "exponents": "\n".join(" ".join(f"{value:.12E}" for value in row) for row in XYZ),
}


@pytest.mark.parametrize("sample_name", TEXT_SAMPLES)
def test_text_file_reads_and_copies_each_dialect(sample_name, tmp_path):
    (path := tmp_path / "points.CSV").write_bytes(TEXT_SAMPLES[sample_name].encode())
    np.testing.assert_allclose(read_points(path)[0], XYZ, rtol=1e-15)
    (copy,) = classify_files([path], tmp_path / "out")
    np.testing.assert_allclose(read_points(copy)[0], XYZ, rtol=1e-15)
    before, after = (file.read_bytes().splitlines() for file in (path, copy))
    assert all(new.startswith(old) for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_file_copy_preserves_encoding(encoding, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(
        format_text(header="Höhenmodell Süd €\nx,y,z,class\n", row="{},6").encode(encoding)
    )
    assert classify_files([path], tmp_path / "b.txt")[0].read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no points"),
        ("x,y\n1,2\n", "holds no points.*line 2"),
        (format_text(header="x,y,z\n") + "1,2,NaN\n", "line 5: a coordinate is missing"),
        (format_text(header="x,y,z\n") + "1,2\n", "line 5: a coordinate is missing"),
        (format_text(header="x,y,z\n1,2,oops\n"), "line 2: column 3 is no number"),
        (format_text(header="x,y,z\n#REF!,2,3\n"), "line 2: column 1 is no number"),
        (format_text(header="x,y,z\n") + "5000", "line 5: a coordinate is missing"),
        (format_text(ROWS * 100) + "1,2,3,5\n", "line 301: 4 values"),
        (format_text(header="x,y,z\n", decimal=","), "3 names for 6 values"),
        ("".join(f"{i + 1} {row.replace(',', ' ')}\n" for i, row in enumerate(ROWS)), "Cannot tell which columns"),
        (format_text(header="time,a,b\n"), "Cannot tell which columns"),
        (format_text(row="P1,{}"), "Cannot tell which columns"),
        (format_text(header="x,y,z,class\n", row="{},tree"), "must hold classes from 0 to 255"),
        (format_text(header="x (mm),y (mm),z (mm)\n"), "is in mm"),
        (format_text(header="x,y,z,note\n", row='{},"open'), "line 2: a quoted field"),
        (
            format_text(header="x,y,z,note\n", row='{},"two\nlines, or, more"'),
            "line 2: a quoted field has a line break",
        ),
        (format_text(ROWS * 100, row="{},a") + '1,2,3,"two\nlines"\n', "line 301: a quoted field has a line break"),
        (format_text(header='"x\n(ft)","y\n(ft)","z\n(ft)"\n'), "line 1: a quoted field has a line break"),
        ("500 000,1 5 400 000,5 101,25\n" * 3, "line 1: blanks separate both thousands"),
        ("x y z\n12,5 13,5 999,5\n12,5 13,5 1 000,5\n", "line 3: blanks separate both thousands"),
        (format_text(header=",2,3\n"), "line 1: a coordinate is missing"),
        (format_text(header="1 2 NaN\n", separator=" "), "line 1: a coordinate is missing"),
        (format_text(header="x,y,z\nm,m,fathom\n"), "line 2: unknown z unit 'fathom'"),
        (format_text(ROWS * 100, separator=";", decimal=",") + "1;2;1 234,5\n", "line 301: column 3 is no number"),
        (format_text(ROWS * 100) + "1,2,3\x004\n", "line 301 has a NUL byte"),
        (format_text(header="x,y,z\ncm,cm,cm\n"), "is in cm"),
        (format_text(header="x,y,z\nm,ft,ft\n"), "x and y different units: ft and m"),
        (format_text(header="x,y,z (m)\nft,ft,ft\n"), "z different units: ft and m"),
        ("".join(f"{9 + i / 1e5},{48 + i / 1e5},{100 + i}\n" for i in range(30)), "look like degrees"),
    ],
)
def test_text_file_rejects_ambiguous_or_invalid_input(content, message, tmp_path):
    (path := tmp_path / "points.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        classify_files([path], tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("header", ["x (ft),y (ft),z (ft)", "E_m,N_m,Z_usft", "longitude,latitude,height"])
def test_text_file_header_units_propagate_to_labels_and_dtm(header, small_house, tmp_path):
    xyz = small_house.xyz / {"x": 0.3048, "E": [1, 1, 1200 / 3937], "l": 1}[header[0]]
    if header[0] == "l":
        xyz[:, 0], xyz[:, 1] = pyproj.Transformer.from_crs(25832, 4326, always_xy=True).transform(
            *(xyz + MAP_OFFSET).T[:2]
        )
    np.savetxt(path := tmp_path / "in.csv", xyz, "%.9f", ",", header=header, comments="")
    np.testing.assert_array_equal(read_points(classify_files([path], tmp_path / "out.csv")[0])[1], small_house.labels)
    write_terrain(classify_files([path], tmp_path / "out.laz"), tmp_path / "dtm.tif")
    with rasterio.open(tmp_path / "dtm.tif") as dataset:
        assert dataset.shape == pytest.approx((40, 40), abs=2)
        assert dataset.units[0] == {"x": "foot", "E": "US survey foot", "l": "metre"}[header[0]]
    assert score_files(tmp_path / "out.laz", tmp_path / "out.csv")["oa"] == 100


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (format_text(header="x,y,z\nft,ft,ft\n"), ("ft", "ft")),
        (format_text(header="x,y,z\nm,m,ft\n"), ("m", "ft")),
        (format_text(header="x,y,z\n,,ft\n"), (None, "ft")),
        (format_text(header="x,y,z\nft,ft,\n"), ("ft", None)),
        (format_text(header="ft,ft,ft\n"), ("ft", "ft")),
        (format_text(header="id;z;x;y\n;[m];[US survey feet];[ftUS]\n", separator=";", row="7;{}"), ("us-ft", "m")),
        (format_text(header="x y z\n# (US ft) (US ft) (m)\n", separator=" "), ("us-ft", "m")),
        (format_text(header="x y z\nFeet Feet Feet\n", separator=" "), ("ft", "ft")),
        (format_text(header="x (m),y (m),Elevation (ft NAVD88)\n"), ("m", "ft")),
        (format_text(header="Tower 50 ft\nx y z\n", separator=" "), (None, None)),
        (format_text(header="Tower of 50 ft,,\nx,y,z\n"), (None, None)),
    ],
)
def test_text_file_reads_units_row(content, expected, tmp_path):
    (path := tmp_path / "points.csv").write_text(content)
    assert open_points(path).units == expected
    assert len(read_points(path)[0]) == 3


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
@pytest.mark.parametrize("fourth_column", [[], [1, 2, 1], [2, 2, 2], [0, 7, 200]])
def test_text_file_without_header_reads_only_appended_class_column(separator, fourth_column, tmp_path):
    # With three columns, consecutive x values must not be taken for point numbers once a class is appended.
    table = np.column_stack([XYZ, fourth_column] if fourth_column else [np.arange(3), XYZ[:, 1:]])
    np.savetxt(path := tmp_path / "0.xyz", table, "%.12g", separator)
    assert read_points(path)[1].tolist() == [0, 0, 0]
    for index, classes in enumerate([[2, 1, 2], [1, 1, 2]], 1):
        source, path = open_points(path), tmp_path / f"{index}.xyz"
        with path.open("wb") as file:
            source.rewrite_classes(file, np.array(classes))
        assert read_points(path)[1].tolist() == classes
        np.testing.assert_array_equal(np.loadtxt(path, delimiter=separator), np.column_stack([table, classes]))


def test_write_copy_converts_attribute_columns_to_las(tmp_path, caplog):
    rows = [f"{row},{extra}" for row, extra in zip(ROWS, ["9,5,-7.5,a", "7,6,0,b", "6,7,1,c"], strict=True)]
    (path := tmp_path / "in.csv").write_text(format_text(rows, "x,y,z,Class,Intensity,user_data,note\n"))
    las = laspy.read(classify_files([path], tmp_path / "out.las")[0])
    np.testing.assert_allclose(las.xyz, XYZ, rtol=0, atol=1e-6)
    assert [list(las[name]) for name in ("classification", "intensity")] == [[9, 7, 6], [5, 6, 7]]
    assert list(las["user_data_6"]) == [-7.5, 0, 1]
    assert "text column 'note'" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".ply", {}),
        (".ply", {"write_ascii": True}),
        (".pcd", {}),
        (".pcd", {"write_ascii": True}),
        (".pcd", {"compressed": True}),
    ],
)
def test_write_copy_round_trips_through_open3d(suffix, options, small_house, tmp_path):
    cloud = open3d.t.geometry.PointCloud(small_house.xyz.astype(np.float32))
    cloud.point["quality"] = (np.arange(len(small_house), dtype=np.int32) % 7)[:, None]
    open3d.t.io.write_point_cloud(str(path := tmp_path / f"in{suffix}"), cloud, **options)
    (copy,) = classify_files([path], tmp_path / "out")
    attributes = open3d.t.io.read_point_cloud(str(copy)).point
    np.testing.assert_allclose(attributes["positions"].numpy(), small_house.xyz, atol=1e-3)
    np.testing.assert_array_equal(attributes["quality"].numpy(), cloud.point["quality"].numpy())
    np.testing.assert_array_equal(attributes["classification"].numpy()[:, 0], small_house.labels)
    assert classify_files([copy], tmp_path / "again")[0].read_bytes() == copy.read_bytes()


def test_write_copy_preserves_big_endian_doubles_nans_and_faces(small_house, tmp_path):
    xyz, faces = np.r_[small_house.xyz + MAP_OFFSET, [[np.nan] * 3]], b"\x03" + np.array([0, 1, 2], ">i4").tobytes()
    header = f"ply\nformat binary_big_endian 1.0\nelement vertex {len(xyz)}\n"
    header += "".join(f"property float64 {axis}\n" for axis in "xyz")
    header += "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    (path := tmp_path / "mesh.ply").write_bytes(header.encode() + xyz.astype(">f8").tobytes() + faces)
    (copy,) = classify_files([path], tmp_path / "out.ply")
    mesh = open3d.io.read_triangle_mesh(str(copy))
    np.testing.assert_array_equal(mesh.vertices, xyz)
    assert np.asarray(mesh.triangles).tolist() == [[0, 1, 2]]
    assert read_points(copy)[1].tolist() == [*small_house.labels, 1]


def test_classify_files_handles_sample_tables(formats, tmp_path):
    point_counts = {"simple_binary.ply": 3, "text_extradim.ply": 1, "autzen-utm.pcd": 1065, "utm17_space.pcd": 10}
    point_counts |= {"autzen.pts": 10, "crlf_test.txt": 10, "data.xyz": 400}
    for name, point_count in point_counts.items():
        xyz, before, _ = read_points(formats / name)
        (same_format,), (las,) = (classify_files([formats / name], tmp_path / out) for out in ("same", f"{name}.laz"))
        assert len(xyz) == point_count
        np.testing.assert_array_equal(read_points(same_format)[0], xyz)
        np.testing.assert_allclose(laspy.read(las).xyz, xyz, rtol=0, atol=5.1e-5)
        assert set(read_points(las)[1][before <= 2]) <= {1, 2}
    assert read_points(formats / "utm17_space.pcd")[0][0].tolist() == [289814.15, 4320978.61, 170.76]  # not its float32


@pytest.mark.parametrize("name", ["simple_binary.ply", "text_extradim.ply", "autzen-utm.pcd", "utm17_space.pcd"])
def test_classify_files_rejects_truncated_table(name, formats, tmp_path):
    content = (formats / name).read_bytes()
    for length in np.linspace(0, len(content) - 12, 12, dtype=int):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(InputError, match=name):
            classify_files([tmp_path / name], tmp_path / "out")


def test_write_terrain_writes_ply_mesh(small_house, tmp_path):
    np.savetxt(path := tmp_path / "in.xyz", small_house.xyz + MAP_OFFSET, "%.3f")
    assert run_opengf("dtm", path, "-o", tmp_path / "terrain.ply", "--resolution", 2).returncode == 0
    mesh = open3d.io.read_triangle_mesh(str(tmp_path / "terrain.ply")).compute_triangle_normals()
    x, _, z = (np.asarray(mesh.vertices) - MAP_OFFSET).T
    np.testing.assert_allclose(z, 100 + 0.02 * x, atol=0.12)
    assert mesh.get_surface_area() == pytest.approx(38**2, rel=0.02)
    assert np.asarray(mesh.triangle_normals)[:, 2].min() > 0.99
    with pytest.raises(InputError, match="never replaced"):
        write_terrain([tmp_path / "terrain.ply"], tmp_path / "terrain.ply")
