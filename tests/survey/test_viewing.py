"""`opengf view`."""

import sys

import numpy as np
import pytest
from clouds import MAP_OFFSET, write_test_las

from opengf_lib.errors import InputError
from opengf_lib.survey import (
    view_files,
)


def test_view_files_saves_image_or_requires_display(house, tmp_path, monkeypatch):
    from matplotlib.image import imread

    path = write_test_las(tmp_path / r"a $\oops$.laz", house.xyz + MAP_OFFSET, classification=house.labels)
    view_files([path], tmp_path / "view.png")
    red, green, blue = imread(tmp_path / "view.png")[..., :3].reshape(-1, 3).T
    assert 10 < np.sum(red > blue + 0.4) / np.sum(green > red + 0.3) < 100  # 97% orange ground, 3% green roof
    monkeypatch.setattr(sys, "platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(InputError, match="no display"):
        view_files([path])
