import numpy as np
import pytest
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import Delaunay

from opengf_lib.terrain import Terrain


def to_vertex_sets(triangles):
    return set(map(frozenset, triangles.tolist()))


@pytest.mark.parametrize("seed", range(4))
def test_list_triangles_matches_scipy(seed):
    # Positions on the lattice, so that both implementations get the same points.
    xyz = np.random.default_rng(seed).integers(0, 2**20, (5000, 3)) / 2**13
    actual = to_vertex_sets(Terrain(xyz).list_triangles())
    expected = to_vertex_sets(Delaunay(xyz[:, :2]).simplices)
    assert actual <= expected
    for sliver in expected - actual:  # along the hull, with a circumcircle that reaches the frame
        a, b, c = xyz[list(sliver), :2]
        area = abs(np.linalg.det([b - a, c - a])) / 2
        assert np.linalg.norm([a - b, b - c, c - a], axis=1).prod() / (4 * area) > 16 * 128


def test_list_triangles_tiles_a_lattice_with_duplicates_without_degenerate_triangles():
    xy = np.random.default_rng(0).permutation(np.tile(np.mgrid[:20, :30].reshape(2, -1).T, (2, 1)))
    corners = xy[Terrain(np.column_stack([xy, np.zeros(len(xy))])).list_triangles()]
    np.testing.assert_allclose(np.linalg.det(corners[:, 1:] - corners[:, :1]), np.ones(2 * 19 * 29))


def test_interpolate_heights_matches_scipy_at_map_coordinates():
    rng = np.random.default_rng(1)
    xyz, queries = rng.integers(0, 2**20, (2000, 3)) / 2**13, rng.uniform(10, 118, (3000, 2))
    shift = np.array([500_000, 5_400_000, 0])
    heights = Terrain(xyz + shift).interpolate_heights(queries + shift[:2])
    np.testing.assert_allclose(heights, LinearNDInterpolator(xyz[:, :2], xyz[:, 2])(queries), atol=0.02)
