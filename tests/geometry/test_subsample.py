import numpy as np
import pytest

from opengf_lib.geometry.subsample import compute_voxel_indices, compute_voxel_majority


def test_compute_voxel_majority_returns_the_most_frequent_label():
    xyz = np.array([[0.1, 0.1, 0.1], [0.9, 0.9, 0.9], [0.5, 0.5, 0.5], [0.5, 0.5, 1.5], [-0.1, 0.5, 0.5]])
    voxel_indices = compute_voxel_indices(xyz, 1.0)
    assert compute_voxel_majority(np.array([1, 1, 0, 0, 2]), voxel_indices)[voxel_indices].tolist() == [1, 1, 1, 0, 2]


@pytest.mark.parametrize("shape", [(500, 2), (500, 3)])
@pytest.mark.parametrize("outlier", [0, 1e6])  # with the outlier, a key and an index do not fit 63 bits
def test_compute_voxel_indices_matches_numpy_unique(shape, outlier):
    points = np.random.default_rng(0).normal(0, 2, shape)
    points[0] = outlier
    expected = np.unique(np.floor(points / 0.7), axis=0, return_inverse=True)[1]
    np.testing.assert_array_equal(compute_voxel_indices(points, 0.7), expected)
