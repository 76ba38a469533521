"""The input features of each 1 m cell and of each point. They are height differences, never absolute heights."""

from typing import NamedTuple

import numpy as np

from opengf_lib.filters.denoise import detect_isolated_low_points
from opengf_lib.geometry.jit import jit
from opengf_lib.geometry.morphology import build_disk, compute_masked_opening
from opengf_lib.reliefnet.anchors import (
    HEIGHT,
    NEIGHBOUR_OFFSETS,
    RADIUS,
    RESIDUAL,
    SLOPE_X,
    SLOPE_Y,
    SUPPORT,
    find_nearest_occupied,
    fit_planes,
    rasterise_anchors,
)
from opengf_lib.reliefnet.compression import compress_heights_inplace
from opengf_lib.runtime import MapFunction

FILL_DISTANCE = 5  # cells: an empty cell copies the nearest occupied one within this distance
OPENING_RADII, CLOSING_RADII = (1, 2, 4, 8, 16), (2, 6)  # cells
_PLANE_FEATURES = [
    f"{measure} plane {scale} of {anchors}"
    for anchors in ("all anchors", "low anchors")
    for measure in ("above", "scatter around")
    for scale in (1, 2, 3)
]
CELL_FEATURES = (
    *("occupied", "distance to an anchor", "near data", "low noise"),
    *(f"above the opening of radius {radius}" for radius in OPENING_RADII),
    *(f"below the closing of radius {radius}" for radius in CLOSING_RADII),
    *("slope of all anchors", "slope of low anchors"),
    *_PLANE_FEATURES,
    *("spacing of all anchors", "spacing of low anchors"),
    *("points", "top point", "mean point", "fraction of high points", "mean low point"),
)
_SLOPE_CHANNEL = CELL_FEATURES.index("slope of all anchors")
_SPACING_CHANNEL = CELL_FEATURES.index("spacing of all anchors")
POINT_FEATURES = 20
STRIP_ROWS = 64  # raster rows per task


class Cells(NamedTuple):
    """Rasters of 1 m cells, indexed [row, column]."""

    anchors: np.ndarray
    surface: np.ndarray  # anchor heights without low outliers, with small gaps filled; NaN in wide gaps
    features: np.ndarray


def compute_cell_features(xyz: np.ndarray, rows: int, columns: int, map_tasks: MapFunction = map) -> Cells:
    """Return the rasters of points whose coordinates are in metres from the raster's corner."""
    anchors = rasterise_anchors(xyz, rows, columns)
    lowest = anchors[..., 2].copy()
    occupied = ~np.isnan(lowest)
    denoised = lowest.copy()
    if occupied.any():
        i, j = np.nonzero(occupied)
        is_outlier = detect_isolated_low_points(np.column_stack([j + 0.5, i + 0.5, lowest[occupied]]))
        denoised[i[is_outlier], j[is_outlier]] = np.nan
    top_hats = [lowest - compute_masked_opening(denoised, build_disk(radius)) for radius in OPENING_RADII]
    top_hats += [-compute_masked_opening(-denoised, build_disk(radius)) - lowest for radius in CLOSING_RADII]
    # Anchors near the opening are likely ground, even under trees.
    is_inlier = ~np.isnan(denoised)
    weights = np.array([is_inlier, is_inlier & (top_hats[2] < 0.5)], np.float32)
    features = np.zeros((rows, columns, len(CELL_FEATURES)), np.float32)
    channels = np.array(top_hats)
    statistics = _compute_height_statistics(xyz, lowest)

    def fill_strip(start: int) -> None:
        cell_indices = np.flatnonzero(occupied[start : start + STRIP_ROWS]) + start * columns
        all_planes, low_planes = (fit_planes(anchors, subset, cell_indices) for subset in weights)
        _fill_occupied_cells(features, cell_indices, is_inlier, channels, statistics, all_planes, low_planes)
        compress_heights_inplace(features[start : start + STRIP_ROWS], 500.0)

    list(map_tasks(fill_strip, range(0, rows, STRIP_ROWS)))
    _fill_gaps(features, *find_nearest_occupied(lowest, FILL_DISTANCE))
    nearest_inlier, _ = find_nearest_occupied(denoised, FILL_DISTANCE)
    surface = np.append(denoised, np.float32("nan")).take(nearest_inlier)  # index -1 takes the appended NaN
    return Cells(anchors, surface, features)


@jit
def _fill_occupied_cells(
    features: np.ndarray,
    cell_indices: np.ndarray,
    is_inlier: np.ndarray,
    top_hats: np.ndarray,
    statistics: np.ndarray,
    all_planes: np.ndarray,
    low_planes: np.ndarray,
) -> None:
    """Fill channels 2 and up of the cells at `cell_indices`, given their planes through all anchors and low ones."""
    for i, cell_index in enumerate(cell_indices):
        row, column = divmod(np.uint32(cell_index), np.uint32(features.shape[1]))
        cell = features[row, column]
        cell[2] = 1
        cell[3] = not is_inlier[row, column]
        for k in range(len(top_hats)):
            cell[4 + k] = top_hats[k, row, column]
        cell[_SLOPE_CHANNEL] = np.sqrt(all_planes[i, 1, SLOPE_X] ** 2 + all_planes[i, 1, SLOPE_Y] ** 2)
        cell[_SLOPE_CHANNEL + 1] = np.sqrt(low_planes[i, 2, SLOPE_X] ** 2 + low_planes[i, 2, SLOPE_Y] ** 2)
        for scale in range(3):
            channel = _SLOPE_CHANNEL + 2 + scale
            cell[channel], cell[channel + 3] = -all_planes[i, scale, HEIGHT], all_planes[i, scale, RESIDUAL]
            cell[channel + 6], cell[channel + 9] = -low_planes[i, scale, HEIGHT], low_planes[i, scale, RESIDUAL]
        cell[_SPACING_CHANNEL] = all_planes[i, 2, RADIUS] / 5 - 1
        cell[_SPACING_CHANNEL + 1] = low_planes[i, 1, RADIUS] / 5 - 1
        for k in range(statistics.shape[2]):
            cell[_SPACING_CHANNEL + 2 + k] = statistics[row, column, k]


@jit
def _fill_gaps(features: np.ndarray, nearest: np.ndarray, distances: np.ndarray) -> None:
    """Copy the features of the `nearest` occupied cell into each empty one, and fill channels 0 and 1."""
    cells = features.reshape(-1, features.shape[2])
    for index, (source, distance) in enumerate(zip(nearest.ravel(), distances.ravel())):  # noqa: B905
        cells[index, 0] = source == index
        cells[index, 1] = distance / 2
        if distance:
            for channel in range(2, cells.shape[1]):
                cells[index, channel] = cells[source, channel]


@jit
def _compute_height_statistics(xyz: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Summarise each cell's heights above its anchor: count, maximum, mean, fraction over 0.5 m, mean of the rest."""
    statistics = np.zeros((*lowest.shape, 5), np.float32)
    for i in range(len(xyz)):
        row, column = int(xyz[i, 1]), int(xyz[i, 0])
        height = np.float32(xyz[i, 2]) - lowest[row, column]
        statistics[row, column, 0] += 1
        statistics[row, column, 1] = max(statistics[row, column, 1], height)
        statistics[row, column, 2] += height
        statistics[row, column, 3] += height < 0.5
        statistics[row, column, 4] += height * (height < 0.5)
    for cell in statistics.reshape(-1, 5):
        count, low_count = cell[0], cell[3]
        if count:
            cell[0] = (count - 1) / 8
            cell[2] /= count
            cell[3] = 1 - low_count / count
            cell[4] /= low_count
    return statistics


def compute_point_features(xyz: np.ndarray, anchors: np.ndarray, ground_weights: np.ndarray) -> np.ndarray:
    """Return each point's offsets from the terrain that the anchors define, weighted by `ground_weights`.

    Column 0 is the height above the anchor of the point's cell. It is fastest on points sorted by cell.
    """
    cell_indices = compute_flat_cells(xyz, ground_weights.shape[1])
    run_cells = cell_indices[np.diff(cell_indices, prepend=-1) != 0]
    return _compute_point_offsets(xyz, anchors, ground_weights, fit_planes(anchors, ground_weights, run_cells))


def compute_flat_cells(xyz: np.ndarray, columns: int) -> np.ndarray:
    """Return the flat index of each point's cell in a raster with `columns` columns."""
    return xyz[..., 1].astype(np.intp) * columns + xyz[..., 0].astype(np.intp)


@jit
def _compute_point_offsets(
    xyz: np.ndarray, anchors: np.ndarray, ground_weights: np.ndarray, planes: np.ndarray
) -> np.ndarray:
    """Return the point features, given the `planes` of each run of consecutive points in one cell."""
    features = np.empty((len(xyz), POINT_FEATURES), np.float32)
    neighbour_heights = np.empty(8, np.float32)
    rows, columns = ground_weights.shape
    row = column = run = -1
    neighbour_count = 0
    for index in range(len(xyz)):
        if int(xyz[index, 1]) != row or int(xyz[index, 0]) != column:
            row, column = int(xyz[index, 1]), int(xyz[index, 0])
            run += 1
            neighbour_count = 0
            for k in range(len(NEIGHBOUR_OFFSETS) // 3):
                i, j = row + NEIGHBOUR_OFFSETS[k, 0], column + NEIGHBOUR_OFFSETS[k, 1]
                if 0 <= i < rows and 0 <= j < columns and ground_weights[i, j] > 0.5:
                    neighbour_heights[neighbour_count] = anchors[i, j, 2] - anchors[row, column, 2]
                    neighbour_count += 1
                    if neighbour_count == len(neighbour_heights):
                        break
        x, y = xyz[index, 0] - column - anchors[row, column, 0], xyz[index, 1] - row - anchors[row, column, 1]
        z = np.float32(xyz[index, 2]) - anchors[row, column, 2]
        features[index, 0] = z
        features[index, 1] = z - planes[run, 1, SLOPE_X] * x - planes[run, 1, SLOPE_Y] * y
        for scale in range(3):
            rise = planes[run, scale, SLOPE_X] * x + planes[run, scale, SLOPE_Y] * y
            features[index, 2 + scale] = z - rise - planes[run, scale, HEIGHT]
            features[index, 5 + scale] = planes[run, scale, RESIDUAL]
            features[index, 8 + scale] = planes[run, scale, RADIUS] / 5 - 0.5
        # Next to a wall or a cliff no plane fits, but ground is level with the anchors on one side.
        closest = minimum = maximum = z
        for k in range(neighbour_count):
            difference = z - neighbour_heights[k]
            closest = difference if k == 0 or abs(difference) < abs(closest) else closest
            minimum, maximum = min(minimum, difference), max(maximum, difference)
        features[index, 11], features[index, 12], features[index, 13] = closest, minimum, maximum
        features[index, 14] = np.sqrt(planes[run, 1, SLOPE_X] ** 2 + planes[run, 1, SLOPE_Y] ** 2)
        features[index, 15] = np.sqrt(x * x + y * y)
        features[index, 16], features[index, 17] = 1 - planes[run, 0, SUPPORT], 1 - planes[run, 2, SUPPORT]
        features[index, 18] = 1 - ground_weights[row, column]
        features[index, 19] = 1 - neighbour_count / len(neighbour_heights)
    return features


def group_points_by_cell(cell_indices: np.ndarray, point_features: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the point head's inputs. Consecutive points of one cell form a run, which reuses the cell's projection.

    They are each run's flat cell index, and each point's run index, height above its anchor and `point_features`,
    which are compressed in place.
    """
    is_run_start = np.diff(cell_indices, prepend=-1) != 0
    above_anchor = point_features[:, 0].copy()
    return cell_indices[is_run_start], is_run_start.cumsum() - 1, above_anchor, compress_heights_inplace(point_features)
