"""Open3D's statistical outlier filter."""

import sys

import numpy as np
import pytest

from opengf_lib.datasets.simulator import add_outliers, simulate
from opengf_lib.errors import InputError
from opengf_lib.filters.denoise import detect_statistical_outliers


def test_detect_statistical_outliers_works_at_map_coordinates():
    cloud = add_outliers(simulate("S6", 50), 0.005)
    outlier_mask = detect_statistical_outliers(cloud.xyz + np.array([5e5, 54e5, 0]))
    assert outlier_mask[cloud.classes == 0].mean() > 0.8
    assert outlier_mask[cloud.ground].mean() < 0.005


def test_detect_statistical_outliers_names_the_missing_system_package(house, monkeypatch):
    monkeypatch.setitem(sys.modules, "open3d", None)
    with pytest.raises(InputError, match="apt install libegl1"):
        detect_statistical_outliers(house.xyz)
