import numpy as np
import pytest
from scipy.spatial.distance import cdist

from opengf_lib.geometry import grid_knn


@pytest.mark.parametrize("seed", range(12))
def test_query_knn_and_query_ball_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    spread = [[20, 20, 3], [30, 0, 0], [0, 0, 30], [3, 3, 3]][
        seed % 4
    ]  # planar, horizontal line, vertical line, many ties
    points = np.round(rng.normal(0, spread, (rng.choice([1, 5, 700]), 3)) * 2) / 2  # exact in float32
    points[0, 2] += 200
    queries = np.r_[points[:150], [[500, 0, 0], [-40, 9, 9]]]
    count = rng.choice([1, 16, 120])
    radius = 4.1 if seed % 3 else np.inf
    distances = np.pad(cdist(queries, points), [(0, 0), (0, 120)], constant_values=np.nan)
    for search, key in [(grid_knn.query_knn, distances), (grid_knn.query_ball, ~(distances <= radius))]:
        indices = key.argsort(axis=1, kind="stable")[:, :count]
        expected = np.where(np.take_along_axis(distances, indices, 1) <= radius, indices, -1)
        np.testing.assert_array_equal(search(points, queries, count, radius), expected)


def test_sample_farthest_points_matches_brute_force():
    points = np.random.default_rng(0).normal(0, 20, (2000, 3))
    indices = grid_knn.sample_farthest_points(points, 100)
    assert indices.tolist() == [0, *(cdist(points, points[indices[:i]]).min(axis=1).argmax() for i in range(1, 100))]
    assert len(grid_knn.sample_farthest_points(points[:7], 100)) == 7
