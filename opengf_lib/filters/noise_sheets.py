"""Sheets of low noise: clusters too dense for `detect_isolated_low_points`, such as multipath returns."""

from functools import cache

import numpy as np

from opengf_lib.geometry.grid import (
    Grid,
    build_aligned_grid,
    build_grid,
    compute_bounds,
    compute_cell_indices,
    get_cell_index,
    group_by_cell,
    rasterise_minimum,
)
from opengf_lib.geometry.jit import jit

VOXEL_WIDTH, VOXEL_HEIGHT = 10.0, 5.0  # metres: so wide that the sparse ground under a forest stays connected
MAX_DEPTH = 1000.0  # metres from the median height; points beyond share the outermost voxels
MIN_COVERED_FRACTION = 0.8
POINTS_PER_CELL = 4  # expected in the cells in which cover is tested


def detect_noise_sheets(xyz: np.ndarray) -> np.ndarray:
    """Return True for the points of each cluster that lies disconnected under the rest of the cloud.

    A cluster is a 26-connected component of occupied voxels. It is noise if it spans under half of the cloud's area,
    and if nearly all its points have a denser layer directly above them. The floor of a courtyard or a pit has none.
    """
    low, high = compute_bounds(xyz)
    median = np.median(xyz[:: len(xyz) // 999 + 1, 2])
    bottom, top = max(low[2], median - MAX_DEPTH), min(high[2], median + MAX_DEPTH)
    grid = build_grid(low, high, VOXEL_WIDTH)
    level_count = int((top - bottom) / VOXEL_HEIGHT) + 1
    counts = np.zeros((*grid.shape, level_count), np.int32)
    voxels = np.empty(len(xyz), np.int32)
    _count_points(xyz, grid, bottom, counts.reshape(-1, level_count), voxels)
    components, boxes = _label_components(counts)
    column_count = np.count_nonzero(counts.any(axis=2))
    noise = np.zeros(len(xyz), bool)
    group_by_column = cache(lambda: group_by_cell(voxels // level_count, grid.rows * grid.columns))
    for component, (south, north, west, east) in enumerate(boxes, 1):
        rows, columns = slice(south, north), slice(west, east)
        member = components[rows, columns] == component
        box_counts = counts[rows, columns]
        area = np.count_nonzero(member.any(axis=2))
        cover_count = box_counts[np.logical_or.accumulate(member, axis=2) & ~member].sum()
        if 2 * area < column_count and cover_count > box_counts[member].sum() > POINTS_PER_CELL:
            order, starts = group_by_column()
            row_starts = np.arange(south, north) * grid.columns
            nearby = np.concatenate([order[starts[i + west] : starts[i + east]] for i in row_starts])
            is_member = components.ravel()[voxels[nearby]] == component
            cell = max(VOXEL_WIDTH * np.sqrt(POINTS_PER_CELL * area / cover_count), 0.5)
            noise[nearby[is_member]] = _is_covered(xyz[nearby[is_member]], xyz[nearby[~is_member]], cell)
    return noise


def _is_covered(members: np.ndarray, others: np.ndarray, cell: float) -> bool:
    """Return whether most of `members` have one of `others` above them, in their own cell of `cell` metres."""
    grid = build_aligned_grid(np.concatenate([members, others]), cell)
    highest = -rasterise_minimum(grid, compute_cell_indices(grid, others), -others).ravel()
    return bool(np.mean(highest[compute_cell_indices(grid, members)] > members[:, 2]) >= MIN_COVERED_FRACTION)


@jit
def _count_points(xyz: np.ndarray, grid: Grid, bottom: float, counts: np.ndarray, voxels: np.ndarray) -> None:
    """Fill `counts`, of shape (columns, levels), and `voxels`, each point's flat voxel index."""
    level_count = counts.shape[1]
    for i in range(len(xyz)):
        column = get_cell_index(grid, xyz[i, 0], xyz[i, 1])
        level = min(max(int((xyz[i, 2] - bottom) / VOXEL_HEIGHT), 0), level_count - 1)
        counts[column, level] += 1
        voxels[i] = column * level_count + level


@jit
def _label_components(counts: np.ndarray) -> tuple[np.ndarray, list[tuple[int, int, int, int]]]:
    """Label the 26-connected occupied voxels from 1 by flood fill. Also return each label's row and column ranges.

    Importing `scipy.ndimage` for this would take longer than filtering a small file.
    """
    rows, columns, levels = counts.shape
    components = np.zeros(counts.shape, np.int32)
    boxes: list[tuple[int, int, int, int]] = [(0, 0, 0, 0)]  # the background's, which fixes the type for numba
    for seed in np.ndindex(rows, columns, levels):
        if not counts[seed] or components[seed]:
            continue
        south, north, west, east = rows, 0, columns, 0
        components[seed] = len(boxes)
        stack = [seed]
        while stack:
            row, column, level = stack.pop()
            south, north, west, east = min(south, row), max(north, row + 1), min(west, column), max(east, column + 1)
            for i in range(max(row - 1, 0), min(row + 2, rows)):
                for j in range(max(column - 1, 0), min(column + 2, columns)):
                    for k in range(max(level - 1, 0), min(level + 2, levels)):
                        if counts[i, j, k] and not components[i, j, k]:
                            components[i, j, k] = len(boxes)
                            stack.append((i, j, k))
        boxes.append((south, north, west, east))
    return components, boxes[1:]
