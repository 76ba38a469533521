"""PLY and PCD headers whose point count differs from the stored points."""

import struct

import numpy as np
import pytest

from opengf_lib.errors import InputError
from opengf_lib.io import open_points

XYZ = np.random.default_rng(0).uniform(0, 100, (200, 3)).round(2)


def read_xyz(path):
    return np.concatenate([np.empty((0, 3)), *(chunk.xyz for chunk in open_points(path).iterate_chunks())])


def build_table(file_format, count, corner_counts=()):
    """Return a PLY or PCD file of XYZ whose header says `count`, with one face for each of `corner_counts`."""
    suffix, encoding = file_format.split()
    header = f"FIELDS x y z\nSIZE 8 8 8\nTYPE F F F\nWIDTH {count}\nHEIGHT 1\nPOINTS {count}\nDATA {encoding}\n"
    if suffix == "ply":
        header = f"ply\nformat {encoding} 1.0\nelement vertex {count}\n"
        header += "".join(f"property double {axis}\n" for axis in "xyz")
        header += f"element face {len(corner_counts)}\nproperty list uchar int vertex_indices\nend_header\n"
    body = XYZ.tobytes() + b"".join(struct.pack(f"<B{n}i", n, *range(n)) for n in corner_counts)
    if encoding == "ascii":
        rows = [*XYZ, *([n, *range(n)] for n in corner_counts)]
        body = "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()
    if encoding == "binary_compressed":
        lzf = b"".join(b"\x07" + value.tobytes() for value in XYZ.T.flat)
        body = struct.pack("<II", len(lzf), XYZ.nbytes) + lzf
    return header.encode() + body


@pytest.mark.parametrize(
    ("file_format", "corner_counts"),
    [
        *((f"pcd {encoding}", []) for encoding in ("ascii", "binary", "binary_compressed")),
        *((f"ply {encoding}", faces) for encoding in ("ascii", "binary_little_endian") for faces in ([], [3] * 9, [4])),
    ],
)
def test_iterate_chunks_rejects_wrong_header_count(file_format, corner_counts, tmp_path):
    (path := tmp_path / f"a.{file_format[:3]}").write_bytes(build_table(file_format, 200, corner_counts))
    np.testing.assert_allclose(read_xyz(path), XYZ)
    for count in (0, 199, 201, 4 * 10**9):
        path.write_bytes(build_table(file_format, count, corner_counts))
        with pytest.raises(InputError, match=f"holds 200 (points, but its header says|of its) {count:,}"):
            read_xyz(path)


@pytest.mark.parametrize(
    ("file_format", "corner_counts", "padding"),
    [("pcd binary", [], bytes(4096)), ("pcd ascii", [], b"\n\n"), ("ply binary_little_endian", [3, 4, 5] * 9, b"\n")],
    ids=["pcl page", "blank lines", "mixed polygons"],
)
def test_iterate_chunks_accepts_padding(file_format, corner_counts, padding, tmp_path):
    (path := tmp_path / f"a.{file_format[:3]}").write_bytes(build_table(file_format, 200, corner_counts) + padding)
    np.testing.assert_allclose(read_xyz(path), XYZ)
