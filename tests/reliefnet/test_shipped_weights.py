"""The shipped weights on structures and earthworks that are built here, not by the simulator that trained them."""

import numpy as np
import pytest
from clouds import make_house

from opengf_lib import classify, read_cloud


def make_field():
    """Return x, y and z of a 100 m field at 8 points/m², with a 2% slope and 3 cm of noise."""
    return make_house(density=8, height=0).xyz.T


@pytest.mark.parametrize(("width", "pitch", "low_edge", "slope"), [(4, 7, 0.8, 0.45), (2, 5, 0.6, 0.35)])
def test_classify_removes_solar_tables(width, pitch, low_edge, slope):
    x, y, z = make_field()
    is_table = (y % pitch < width) & (abs(x - 50) < 40) & (abs(y - 50) < 40)
    ground = classify(np.c_[x, y, z + is_table * (low_edge + slope * (y % pitch))])
    assert ground[is_table].mean() < 0.01
    assert ground[~is_table].mean() > 0.99


EARTHWORKS = {
    "stockpile": lambda x, y: (8 - 0.65 * np.hypot(x - 50, y - 50)).clip(0),
    "levee": lambda x, y: (5 - 0.5 * abs(x - 50)).clip(0, 4),
    "terraces": lambda x, y: 1.5 * (y // 10 + (y % 10 - 9).clip(0)),
    "crop rows": lambda x, y: 0.15 * np.sin(2 * np.pi * x / 1.5),
}


@pytest.mark.parametrize("name", EARTHWORKS)
def test_classify_keeps_earthworks(name):
    x, y, z = make_field()
    assert classify(np.c_[x, y, z + EARTHWORKS[name](x, y)]).mean() > 0.99


def test_classify_removes_most_podium_roofs_in_sao_paulo(mirror):
    cloud = read_cloud(mirror / "diagnostic" / "br_sao_paulo_viaduct.laz")
    assert classify(cloud.xyz)[cloud.labels == 6].mean() < 0.06  # the third stage: 0.16
