import numpy as np

from opengf_lib.geometry.grid import Grid, group_by_cell, limit_cell_size, sample_raster


def test_sample_raster_interpolates_and_clamps():
    positions = np.array([[11.0, 21.0], [12.0, 22.0], [13.0, 21.5], [99.0, 99.0]])
    grid = Grid(10.0, 20.0, 2.0, 2, 2)
    assert sample_raster(grid, np.array([[0.0, 4], [8, 12]]), positions).tolist() == [0, 6, 6, 12]


def test_group_by_cell_is_a_stable_sort():
    cells = np.random.default_rng(0).integers(0, 50, 400).astype(np.int32)
    order, starts = group_by_cell(cells, 60)
    np.testing.assert_array_equal(order, np.argsort(cells, kind="stable"))
    np.testing.assert_array_equal(np.diff(starts), np.bincount(cells, minlength=60))


def test_limit_cell_size_enlarges_cells_only_for_very_sparse_clouds(house):
    lattice = np.column_stack([80.0 * np.mgrid[:40, :40].reshape(2, -1).T, np.zeros(1600)])
    assert limit_cell_size(lattice, 1.0) == 10
    assert limit_cell_size(np.concatenate([house.xyz, lattice]), 1.0) == 1
