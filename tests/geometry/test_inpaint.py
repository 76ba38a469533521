import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

from opengf_lib.geometry.inpaint import inpaint_laplace


@pytest.mark.parametrize("empty_fraction", [0.1, 0.7, 0.995])
def test_inpaint_laplace_matches_direct_solve(empty_fraction):
    rng = np.random.default_rng(0)
    raster = 500 + rng.normal(size=(90, 120)).cumsum(axis=1)
    empty = rng.random(raster.shape) < empty_fraction
    empty[20:70, :80] = True
    paths = [sparse.diags_array([np.ones(n - 1)] * 2, offsets=[-1, 1]) for n in raster.shape]
    laplacian = sparse.csgraph.laplacian(sparse.kronsum(paths[1], paths[0])).tocsr()[empty.ravel()]
    expected = spsolve(laplacian[:, empty.ravel()], -laplacian[:, ~empty.ravel()] @ raster[~empty])
    filled = inpaint_laplace(np.where(empty, np.nan, raster))
    np.testing.assert_allclose(filled[empty], expected, atol=0.003)
    np.testing.assert_array_equal(filled[~empty], raster[~empty])
