"""Per-file statistics and square windows."""

import numpy as np
import pytest
from clouds import write_test_las

from opengf_lib.survey import (
    inspect_files,
    read_square,
)


def test_inspect_files_and_read_square_convert_to_metres(tmp_path, house):
    classes = np.where(house.ground, 2, 6)
    classes[:10] = 7
    path = write_test_las(tmp_path / "feet.laz", house.xyz / 0.3048, "EPSG:2992", classification=classes)
    (row,) = inspect_files([path])
    assert (row["points"], row["ground"], row["classes"], row["z"]) == (40_000, (classes == 2).sum(), "2, 6, 7", "foot")
    assert row["east (m)"] == pytest.approx(100, abs=0.1)
    square = read_square([path], 32)
    assert len(square) == pytest.approx(4 * 32**2, rel=0.05)
    np.testing.assert_array_equal(square.ground, square.xyz[:, 2] < 104)
    assert square.ground.mean() == pytest.approx(0.75, abs=0.03)
