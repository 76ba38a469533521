"""Thinning to a density, and cropping to equal areas."""

import pytest
from clouds import make_house

from opengf_lib.datasets.recipe import compute_occupied_area
from opengf_lib.datasets.sampling import crop_equal_areas, thin_cloud


def test_thin_cloud_reaches_the_density_and_adds_no_points(house):
    thinned = thin_cloud(house, 0.5)
    assert len(thinned) == 5000
    assert thinned.ground.mean() == pytest.approx(house.ground.mean(), abs=0.01)
    assert thin_cloud(house, 50).fingerprint == house.fingerprint


def test_crop_equal_areas_compensates_for_a_small_site():
    parts = crop_equal_areas([make_house(100), make_house(20), make_house(80)], [1, 0.04, 0.64], 0.54)
    assert [compute_occupied_area(part) for part in parts] == pytest.approx([2500, 400, 2500], rel=0.15)
    assert [len(part) / 4 for part in parts] == pytest.approx([2500, 400, 2500], rel=0.04)
