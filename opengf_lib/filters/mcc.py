"""MCC, multiscale curvature classification."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numba import prange

from opengf_lib.errors import require_between
from opengf_lib.geometry.grid import (
    Grid,
    build_grid,
    compute_bounds,
    compute_cell_indices,
    group_by_cell,
    limit_cell_size,
)
from opengf_lib.geometry.jit import jit, jit_inline, jit_parallel
from opengf_lib.geometry.ordering import order_by_position
from opengf_lib.geometry.spline import MAX_POINTS, Spline, allocate_spline, evaluate_spline, fit_spline

# MCC-LIDAR's defaults.
SPACING, THRESHOLD = 1.5, 0.3

# Per scale domain: the cell size as a multiple of `spacing`, the threshold increment, and the fraction of points
# that a pass must remove for another to follow.
DOMAINS = ((0.5, 0.0, 0.01), (1.0, 0.1, 0.001), (1.5, 0.2, 0.0001))
SPLINE_POINTS = 12
MAX_PASSES = 100
REBUILD_FRACTION = 0.99  # regions and their splines are reused until the point count falls to this fraction


def mcc(xyz: np.ndarray, spacing: float = SPACING, threshold: float = THRESHOLD) -> np.ndarray:
    """Iteratively remove the points above a smoothed spline surface at three scales, and return True for the rest.

    Evans and Hudak 2007, "A multiscale curvature algorithm for classifying discrete return LiDAR in forested
    environments", as in MCC-LIDAR: one exact thin-plate spline per region of about 12 points. Departures:
    a sparse region adds the nearest points of its ring, not the first; a dense one uses the 64 nearest to its
    centre; collinear points give a horizontal surface; regions are rebuilt only after 1% of the points are removed.

    Parameters
    ----------
    spacing : cell size of the middle scale, in metres; the others are half and one and a half times it.
    threshold : maximum height of a ground point above the surface at the finest scale, in metres.
    """
    order, repeated = order_by_position(xyz)
    lowest = order[~repeated]  # a spline has one height at each position
    is_ground = np.zeros(len(lowest), bool)
    _, _, indices, ground_mask = deque(iterate_passes(xyz.take(lowest, axis=0), spacing, threshold), maxlen=1).pop()
    is_ground[indices] = ground_mask
    positions = np.cumsum(~repeated) - 1
    ground = np.empty(len(xyz), bool)
    ground[order] = is_ground[positions] & (xyz[order, 2] == xyz[lowest, 2][positions])
    return ground


def iterate_passes(
    xyz: np.ndarray, spacing: float = SPACING, threshold: float = THRESHOLD
) -> Iterator[tuple[Grid, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each pass's grid, unsmoothed surface, tested point indices, and their ground mask.

    The next pass overwrites the surface: copy it to keep it.

    Parameters
    ----------
    xyz, spacing, threshold
        As in `opengf_lib.filters.mcc.mcc`.
    """
    require_between(0.02, 1000, spacing=spacing)
    require_between(0, math.inf, threshold=threshold)
    low, high = compute_bounds(xyz)
    spacing = limit_cell_size(xyz, spacing)
    extent = (high - low)[:2]
    indices, ground_mask = np.arange(len(xyz), dtype=np.int32), np.ones(len(xyz), bool)
    buffers = itertools.cycle(np.empty((2, len(xyz), 3)))  # allocating in each pass is slow on large clouds
    for scale, increment, min_removed_fraction in DOMAINS:
        cell = scale * spacing
        shape = np.ceil(extent / cell + 1)
        corner = low[:2] - (shape * cell - extent) / 2
        grid = build_grid(corner, corner + (shape - 0.5) * cell, cell)
        surface = np.full(grid.shape, np.nan)
        count_at_rebuild = math.inf
        for _ in range(MAX_PASSES):
            count = int(np.count_nonzero(ground_mask))
            if count <= REBUILD_FRACTION * count_at_rebuild:
                count_at_rebuild = count
                side = math.sqrt(surface.size / max(count // SPLINE_POINTS, 1))
                pool_sizes = np.zeros([min(max(int(cells / side), 1), cells) for cells in grid.shape], np.int32)
            regions = _assign_regions(grid, xyz, ground_mask, *pool_sizes.shape)
            order, starts = group_by_cell(regions, pool_sizes.size + 1)
            xyz = xyz.take(order[:count], axis=0, out=next(buffers)[:count], mode="clip")
            indices = indices[order[:count]]
            cells = compute_cell_indices(grid, xyz)
            _interpolate_surface(grid, xyz, starts, pool_sizes, _mark_active_cells(grid, cells), surface)
            ground_mask = _is_below_surface(surface, cells, xyz, threshold + increment)
            ground_mask |= not ground_mask.any()  # a surface can lie below every point of a tiny cloud
            yield grid, surface, indices, ground_mask
            if count - np.count_nonzero(ground_mask) < min_removed_fraction * count:
                break


class _Regions(NamedTuple):
    grid: Grid
    xyz: np.ndarray  # sorted by region
    starts: np.ndarray
    pool_sizes: np.ndarray  # per region, the number of candidate points at its last fit


@jit_parallel
def _assign_regions(grid: Grid, xyz: np.ndarray, ground_mask: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Return each point's region index, or the region count for points outside `ground_mask`."""
    regions = np.empty(len(xyz), np.int32)
    x_scale, y_scale = columns / (grid.columns * grid.cell), rows / (grid.rows * grid.cell)
    for i in prange(len(xyz)):
        region = int((xyz[i, 1] - grid.south) * y_scale) * columns + int((xyz[i, 0] - grid.west) * x_scale)
        regions[i] = region if ground_mask[i] else rows * columns
    return regions


@jit
def _mark_active_cells(grid: Grid, cells: np.ndarray) -> np.ndarray:
    """Return True for the cells within one cell of a point: the only ones whose height is read."""
    occupied = np.zeros(grid.rows * grid.columns, np.bool_)
    for cell in cells:
        occupied[cell] = True
    near = occupied.copy()
    for step in (1, grid.columns):  # wrap-around at row ends only marks a few extra cells
        near[step:] |= occupied[:-step]
        near[:-step] |= occupied[step:]
        occupied = near.copy()
    return near.reshape(grid.rows, grid.columns)


@jit_inline
def _get_point_range(regions: _Regions, row: int, column: int, ring: int) -> tuple[int, int]:
    """Return the index range of the points in one row of regions, within `ring` columns of `column`."""
    columns = regions.pool_sizes.shape[1]
    first, end = max(column - ring, 0), min(column + ring + 1, columns)
    return regions.starts[row * columns + first], regions.starts[row * columns + end]


@jit_inline
def _find_ring(regions: _Regions, row: int, column: int) -> tuple[int, int]:
    """Return the smallest ring around a region that encloses `SPLINE_POINTS` points, and its point count."""
    ring = 0
    while True:
        pool_size = 0
        for region_row in range(max(row - ring, 0), min(row + ring + 1, len(regions.pool_sizes))):
            start, end = _get_point_range(regions, region_row, column, ring)
            pool_size += end - start
        if pool_size >= min(SPLINE_POINTS, len(regions.xyz)):
            return ring, pool_size
        ring += 1


@jit_inline
def _gather_points(
    regions: _Regions, row: int, column: int, ring: int, centre: tuple[float, float], spline: Spline
) -> int:
    """Fill `spline` with the region's points, then those nearest to `centre`, and return their count."""
    core_start, core_end = _get_point_range(regions, row, column, 0)
    target_count = min(max(core_end - core_start, SPLINE_POINTS), MAX_POINTS)
    keys = spline.weights  # a free buffer until the fit
    count = 0
    for region_row in range(max(row - ring, 0), min(row + ring + 1, len(regions.pool_sizes))):
        start, end = _get_point_range(regions, region_row, column, ring)
        for i in range(start, end):
            x, y = regions.xyz[i, 0] - centre[0], regions.xyz[i, 1] - centre[1]
            key = 0.0 if core_start <= i < core_end <= core_start + target_count else x * x + y * y
            if count < target_count or key < keys[count - 1]:  # a bounded insertion sort
                count = min(count + 1, target_count)
                slot = count - 1
                while slot and keys[slot - 1] > key:
                    for values in (keys, spline.x, spline.y, spline.z):
                        values[slot] = values[slot - 1]
                    slot -= 1
                keys[slot] = key
                spline.x[slot], spline.y[slot], spline.z[slot] = x, y, regions.xyz[i, 2]
    return count


@jit_inline
def _get_cell_range(region: int, region_count: int, cell_count: int) -> tuple[int, int]:
    """Return the index range, along one axis, of the cells whose centres lie in `region`."""
    first, end = 2 * region * cell_count + region_count - 1, 2 * (region + 1) * cell_count + region_count - 1
    return first // (2 * region_count), end // (2 * region_count)


@jit
def _interpolate_row(regions: _Regions, row: int, active: np.ndarray, surface: np.ndarray) -> None:
    grid, pool_sizes = regions.grid, regions.pool_sizes
    spline = allocate_spline()
    height, width = grid.rows / pool_sizes.shape[0], grid.columns / pool_sizes.shape[1]  # of a region, in cells
    for column in range(pool_sizes.shape[1]):
        ring, pool_size = _find_ring(regions, row, column) if pool_sizes[row, column] else (-1, -1)
        if pool_size == pool_sizes[row, column]:
            continue  # points are only removed, so an equal count implies the same spline
        centre = grid.west + (column + 0.5) * width * grid.cell, grid.south + (row + 0.5) * height * grid.cell
        count = pool_sizes[row, column] = 0
        for cell_row in range(*_get_cell_range(row, pool_sizes.shape[0], grid.rows)):
            for cell_column in range(*_get_cell_range(column, pool_sizes.shape[1], grid.columns)):
                if not active[cell_row, cell_column]:
                    continue
                if not count:
                    ring, pool_sizes[row, column] = _find_ring(regions, row, column)
                    count = _gather_points(regions, row, column, ring, centre, spline)
                    fit_spline(spline, count)
                x, y = (cell_column + 0.5 - (column + 0.5) * width), (cell_row + 0.5 - (row + 0.5) * height)
                surface[cell_row, cell_column] = evaluate_spline(spline, count, x * grid.cell, y * grid.cell)


@jit_parallel
def _interpolate_surface(
    grid: Grid, xyz: np.ndarray, starts: np.ndarray, pool_sizes: np.ndarray, active: np.ndarray, surface: np.ndarray
) -> None:
    """Evaluate each region's spline at the centres of its active cells."""
    for row in prange(len(pool_sizes)):
        _interpolate_row(_Regions(grid, xyz, starts, pool_sizes), np.int64(row), active, surface)


@jit_parallel
def _is_below_surface(surface: np.ndarray, cells: np.ndarray, xyz: np.ndarray, threshold: float) -> np.ndarray:
    """Return whether each point is at most `threshold` above the mean of the 3 x 3 cells around it."""
    rows, columns = surface.shape
    below = np.empty(len(cells), np.bool_)
    for i in prange(len(cells)):
        row, column = divmod(cells[i], columns)
        total, count = 0.0, 0
        for cell_row in range(max(row - 1, 0), min(row + 2, rows)):
            for cell_column in range(max(column - 1, 0), min(column + 2, columns)):
                total += surface[cell_row, cell_column]
                count += 1
        below[i] = xyz[i, 2] <= total / count + threshold
    return below
