"""Outlier filters. Every classic filter assumes that the lowest points are ground, so one low outlier can ruin it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opengf_lib.filters.noise_sheets import detect_noise_sheets
from opengf_lib.geometry.grid import Grid, build_aligned_grid, get_cell_index
from opengf_lib.geometry.jit import jit, jit_inline
from opengf_lib.runtime import load_open3d

CELL = 1.0  # metres
MAX_RINGS = 15  # the widest neighbourhood, in cells from its centre
# Each criterion: the height tolerance in metres of a supporting cell; the minimum number of such cells; the point
# count at which the neighbourhood stops growing; and the minimum point count. Tuned on training and validation sites.
ISOLATED_POINT = (1.0, 2, 400, 30)
DEEP_CLUSTER = (5.0, 8, 1600, 800)


def detect_low_outliers(xyz: np.ndarray) -> np.ndarray:
    """Return True for the points that `denoise` removes before filtering: noise sheets, then isolated low points."""
    with ThreadPoolExecutor(1) as executor:  # most clouds have no sheet, so both searches start at once
        sheet_task = executor.submit(detect_noise_sheets, xyz)
        isolated = detect_isolated_low_points(xyz)
    noise = sheet_task.result()
    if not noise.any():
        return isolated
    noise[~noise] = detect_isolated_low_points(xyz.compress(~noise, axis=0))
    return noise


def detect_isolated_low_points(xyz: np.ndarray) -> np.ndarray:
    """Return True for the points of `xyz` (metres) that lie isolated and well below their neighbourhood.

    A cell's lowest point is an outlier if fewer than two nearby cells have a point less than 1 m above it, or fewer
    than eight in a wider area less than 5 m above it. Outliers are removed iteratively, lowest first. Neighbourhoods
    are sized by point count: they are wide where lidar is sparse, and contain some ground even under a closed canopy.
    Dense clusters of noise are not detected.

    Parameters
    ----------
    xyz : (n, 3) array, metres
    """
    # NumPy requests huge pages for large arrays, which saves page faults. numba does not.
    return _mark_outliers(xyz, build_aligned_grid(xyz, CELL), np.empty(len(xyz), np.int32))


def detect_statistical_outliers(xyz: np.ndarray, neighbours: int = 20, deviations: float = 2.0) -> np.ndarray:
    """Apply Open3D's statistical outlier removal to `xyz`, as a baseline, and return True for the outliers.

    An outlier's mean distance to its `neighbours` nearest points is `deviations` standard deviations above the mean.

    Parameters
    ----------
    xyz : (n, 3) array, metres
    neighbours : int
    deviations : float
    """
    open3d = load_open3d()
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(xyz - xyz.min(axis=0)))
    noise = np.ones(len(xyz), bool)
    noise[cloud.remove_statistical_outlier(neighbours, deviations)[1]] = False
    return noise


@jit_inline
def _is_outlier(
    lowest: np.ndarray, counts: np.ndarray, row: int, column: int, criterion: tuple[float, int, int, int]
) -> bool:
    tolerance, min_support, target_points, min_points = criterion
    rows, columns = lowest.shape
    max_height = lowest[row, column] + tolerance
    support = point_count = occupied = 0
    for ring in range(1, MAX_RINGS + 1):
        for i in range(max(row - ring, 0), min(row + ring + 1, rows)):
            stride = 1 if abs(i - row) == ring else 2 * ring
            for j in range(column - ring, column + ring + 1, stride):
                if 0 <= j < columns:
                    point_count += counts[i, j]
                    occupied += counts[i, j] > 0
                    support += lowest[i, j] < max_height
            if support >= min_support:
                return False
        if point_count >= target_points and occupied >= 4 * min_support:
            return True
    return point_count >= min_points and occupied >= 4 * min_support


@jit
def _mark_candidates(
    lowest: np.ndarray, criterion: tuple[float, int, int, int], radius: int, candidate_mask: np.ndarray
) -> None:
    """Mark the occupied cells that lack support within `radius` cells. This vectorised test excludes most cells.

    It agrees with `_is_outlier` if the rings inside `radius` have too few cells for that function to return True.
    """
    tolerance, min_support = criterion[:2]
    rows, columns = lowest.shape
    max_heights, support = np.empty(columns), np.empty(columns, np.int64)
    for row in range(rows):
        for column in range(columns):
            max_heights[column], support[column] = lowest[row, column] + tolerance, -1  # a cell counts itself below
        for i in range(max(row - radius, 0), min(row + radius + 1, rows)):
            for shift in range(-radius, radius + 1):
                start = max(-shift, 0)
                neighbours, limits, sums = lowest[i, start + shift :], max_heights[start:], support[start:]
                for k in range(columns - abs(shift)):
                    sums[k] += neighbours[k] < limits[k]
        for column in range(columns):
            candidate_mask[row, column] |= (support[column] < min_support) & (lowest[row, column] < np.inf)


@jit
def _mark_outliers(xyz: np.ndarray, grid: Grid, next_point: np.ndarray) -> np.ndarray:
    rows, columns, z = grid.rows, grid.columns, xyz[:, 2]
    lowest, counts = np.full(rows * columns, np.inf), np.zeros(rows * columns, np.int32)
    heads = np.full(rows * columns, -1, np.int32)  # each cell's points form a linked list through `next_point`
    for i in range(len(xyz)):
        cell = get_cell_index(grid, xyz[i, 0], xyz[i, 1])
        lowest[cell] = min(lowest[cell], z[i])
        counts[cell] += 1
        next_point[i], heads[cell] = heads[cell], i
    noise, dirty = np.zeros(len(z), np.bool_), np.zeros((rows, columns), np.bool_)
    lowest_raster, count_raster = lowest.reshape(rows, columns), counts.reshape(rows, columns)
    _mark_candidates(lowest_raster, ISOLATED_POINT, 1, dirty)
    _mark_candidates(lowest_raster, DEEP_CLUSTER, 2, dirty)
    while dirty.any():
        for row in range(rows):
            for column in range(columns):
                if not dirty[row, column]:
                    continue
                dirty[row, column] = False
                cell = row * columns + column
                if lowest[cell] < np.inf and (
                    _is_outlier(lowest_raster, count_raster, row, column, ISOLATED_POINT)
                    or _is_outlier(lowest_raster, count_raster, row, column, DEEP_CLUSTER)
                ):
                    outlier_height, lowest[cell] = lowest[cell], np.inf
                    point = heads[cell]
                    while point >= 0:
                        noise[point] = z[point] <= outlier_height
                        if not noise[point]:
                            lowest[cell] = min(lowest[cell], z[point])
                        point = next_point[point]
                    south, west = max(row - MAX_RINGS, 0), max(column - MAX_RINGS, 0)
                    dirty[south : row + MAX_RINGS + 1, west : column + MAX_RINGS + 1] = True
    return noise
