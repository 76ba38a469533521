"""Difficulty measures of a site, computed from its reference labels."""

import numpy as np
import pytest

from opengf_lib.cloud import GROUND, NON_GROUND, PointCloud
from opengf_lib.datasets.areas import compute_roof_spans, describe_squares, detect_facades


def test_describe_squares_locates_each_kind_of_difficulty():
    x, y = np.mgrid[:101, :101].reshape(2, -1)
    z = np.where((x > 50) & (y < 50), 0.5 * np.sin(x) * np.sin(y), 0) + 0.4 * (y - 55).clip(0) * (x < 50)
    z *= np.where(y > 50, ((50 - x) / 25).clip(0, 1), 1)  # the slope decreases to 0 eastwards
    xyz = np.column_stack([x, y, z])
    hedge = xyz[(x < 20) & (y < 20)] + [0, 0, 1]
    canopy = xyz[(x > 50) & (y > 50)] + [0, 0, 15]
    labels = np.r_[np.full(len(xyz), GROUND), np.full(len(hedge) + len(canopy), NON_GROUND)]
    squares = describe_squares(PointCloud(np.r_[xyz, hedge, canopy], labels), 50).set_index(["east", "north"])
    expected = {"low_objects": (25, 25), "roughness": (75, 25), "slope": (25, 75), "no_ground": (75, 75)}
    assert squares.idxmax().to_dict() == expected
    assert squares["low_objects"].max() == pytest.approx(100 * 400 / 2900)


def test_compute_roof_spans_peaks_at_the_roof_width(house):
    spans = compute_roof_spans(house)
    np.testing.assert_array_equal(np.isnan(spans), house.ground)
    assert np.nanmax(spans) == pytest.approx(16, abs=0.7)


def test_compute_roof_spans_is_nan_without_ground(house):
    assert np.isnan(compute_roof_spans(house[~house.ground])).all()


def test_detect_facades_marks_building_points_far_below_the_roof():
    cloud = PointCloud([[0.5, 0.5, 9], [0.5, 0.5, 8], [0.6, 0.5, 4], [0.5, 0.5, 0], [3.5, 0.5, 3]])
    assert detect_facades(cloud, np.array([1, 1, 1, 0, 1], bool)).tolist() == [False, False, True, False, False]
