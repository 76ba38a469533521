import numpy as np
import pytest
from scipy import ndimage

from opengf_lib.geometry.morphology import build_diamond, build_disk, compute_opening


@pytest.mark.parametrize("shape", [(40, 53), (1, 30), (25, 1), (3, 3)])
@pytest.mark.parametrize("radius", [1, 2, 5, 13])
def test_compute_opening_matches_scipy(shape, radius):
    raster = np.random.default_rng(radius).normal(size=shape).astype(np.float32)
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    for window, footprint in [(build_disk, x**2 + y**2 <= radius**2), (build_diamond, abs(x) + abs(y) <= radius)]:
        eroded = ndimage.minimum_filter(raster, footprint=footprint, mode="constant", cval=np.inf)
        expected = ndimage.maximum_filter(eroded, footprint=footprint, mode="constant", cval=-np.inf)
        np.testing.assert_array_equal(compute_opening(raster, window(radius)), expected)
