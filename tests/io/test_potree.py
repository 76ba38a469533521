"""Potree node files."""

import pytest

from opengf_lib.errors import InputError
from opengf_lib.io.potree import read_node


def test_read_node_rejects_truncated_node(tmp_path):
    attributes = [{"name": "POSITION_CARTESIAN", "size": 12}, {"name": "classification", "size": 1}]
    box = {"lx": 0, "ly": 0, "lz": 0, "ux": 8, "uy": 8, "uz": 8}
    (path := tmp_path / "r.bin").write_bytes(bytes(20))
    with pytest.raises(InputError, match=r"r\.bin"):
        read_node(path, {"pointAttributes": attributes, "boundingBox": box, "scale": 0.01}, (0, 0, 8, 8))
