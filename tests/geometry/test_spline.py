import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator

from opengf_lib.geometry import spline


def compute_spline_heights(xyz, queries):
    fitted = spline.allocate_spline()
    for target, values in zip(fitted[:3], xyz.T, strict=True):
        target[: len(xyz)] = values
    spline.fit_spline(fitted, len(xyz))
    return [spline.evaluate_spline(fitted, len(xyz), x, y) for x, y in queries]


@pytest.mark.parametrize("count", [3, 4, 12, 31, 64])
def test_fit_spline_matches_scipy(count):
    rng = np.random.default_rng(count)
    xyz, queries = rng.uniform(-4, 4, (count, 3)), rng.uniform(-5, 5, (50, 2))
    expected = RBFInterpolator(xyz[:, :2], xyz[:, 2], kernel="thin_plate_spline")(queries)
    np.testing.assert_allclose(compute_spline_heights(xyz, queries), expected, atol=1e-6)


def test_fit_spline_returns_the_mean_for_collinear_points():
    line = np.column_stack([np.arange(5.0), np.arange(5.0), [1, 2, 3, 4, 10]])
    assert compute_spline_heights(line, [(7.0, -3.0)]) == [4.0]
