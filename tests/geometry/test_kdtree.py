import numpy as np
import pytest
from clouds import MAP_OFFSET

from opengf_lib.geometry.kdtree import build_kdtree, query_large_knn, query_nearest, query_square


def test_query_nearest_repeats_indices_if_count_exceeds_the_points():
    tree = build_kdtree(np.array([[0.0, 0], [5, 0]]))
    assert query_nearest(tree, np.array([[4.0, 0]]), 5).tolist() == [[1, 0, 1, 0, 1]]


@pytest.mark.parametrize("spread", [(30, 30, 3), (30, 0, 0), (0, 0, 30), (2, 2, 2), (0, 0, 0)], ids=str)
def test_query_large_knn_and_query_square_match_brute_force_with_ties(spread):
    points = np.random.default_rng(0).normal(0, spread, (3000, 3)).round() + MAP_OFFSET
    for centre in (points[0], points[0] + [9, 0, 70]):
        by_distance = np.square(points - centre).sum(axis=1).argsort(kind="stable")
        assert query_large_knn(build_kdtree(points), centre, 500).tolist() == sorted(by_distance[:500])
        inside = (abs(points - centre)[:, :2] <= 5).all(axis=1)
        np.testing.assert_array_equal(query_square(build_kdtree(points), centre, 10), np.flatnonzero(inside))
