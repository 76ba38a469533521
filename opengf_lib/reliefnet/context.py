"""Context features: the anchors up to 500 m away, summarised on cells of 4 m.

Locally, a wide roof is indistinguishable from a field. But every ray cast from it descends a wall.
"""

import numpy as np

from opengf_lib.geometry.jit import jit
from opengf_lib.geometry.morphology import build_disk, compute_masked_opening
from opengf_lib.reliefnet.compression import compress_heights_inplace

STRIDE = 4  # fine cells along the side of a coarse cell
OPENING_RADII, CLOSING_RADII = (4, 8, 16, 32, 64), (4, 16)  # coarse cells
CONTEXT_RADIUS = 2 * STRIDE * max(OPENING_RADII)  # metres: the features' receptive field
RAY_LENGTH = 400.0  # metres
MIN_WALL_HEIGHT = 1.5  # metres
RAY_AXES = np.array([[0, 1], [1, 0], [1, 1], [1, -1]])  # (row, column) steps; rays run both ways along each
RAY_FEATURES = ("drop", "first wall", "distance", "end of data", "upright drop")
CONTEXT_FEATURES = (
    *(f"above the opening of radius {radius}" for radius in OPENING_RADII),
    *(f"below the closing of radius {radius}" for radius in CLOSING_RADII),
    "occupied",
    *(f"{measure} of ray {rank}" for rank in range(1, 9) for measure in RAY_FEATURES),
)


def compute_context_features(lowest: np.ndarray, south: int, north: int, west: int, east: int) -> np.ndarray:
    """Return the features of the coarse cells in a window of `lowest`, the full raster of anchor heights."""
    bottom, left = max(south - CONTEXT_RADIUS, 0), max(west - CONTEXT_RADIUS, 0)
    padded = np.ascontiguousarray(lowest[bottom : north + CONTEXT_RADIUS, left : east + CONTEXT_RADIUS])
    coarse = _pool_low_quantile(padded)
    rows = slice((south - bottom) // STRIDE, (north - bottom) // STRIDE)
    columns = slice((west - left) // STRIDE, (east - left) // STRIDE)
    surface = -compute_masked_opening(-coarse, build_disk(1))
    surface[np.isnan(coarse)] = np.nan
    channels = [surface - compute_masked_opening(surface, build_disk(radius)) for radius in OPENING_RADII]
    channels += [-compute_masked_opening(-surface, build_disk(radius)) - surface for radius in CLOSING_RADII]
    channels.append((~np.isnan(surface)).astype(np.float32))
    rays = _compute_ray_features(surface, rows.start, rows.stop, columns.start, columns.stop)
    # Sorting makes the rays invariant to the raster's orientation.
    order = np.argsort(rays[..., 0] + 0.01 * rays[..., 2] + 1e-4 * rays[..., 1], axis=-1, kind="stable")
    rays = np.take_along_axis(rays, order[..., None], axis=2).reshape(*order.shape[:2], -1)
    features = np.dstack([*(channel[rows, columns] for channel in channels), rays])
    return compress_heights_inplace(features / 4, 500 / 4)


@jit
def _pool_low_quantile(lowest: np.ndarray) -> np.ndarray:
    """Return the 1/6 quantile of each coarse cell's anchor heights. The minimum may be a low outlier."""
    coarse = np.full((len(lowest) // STRIDE, lowest.shape[1] // STRIDE), np.nan, np.float32)
    ordered = np.empty(STRIDE**2, np.float32)
    for row, column in np.ndindex(coarse.shape):
        count = 0
        for i, j in np.ndindex(STRIDE, STRIDE):
            height = lowest[STRIDE * row + i, STRIDE * column + j]
            if not np.isnan(height):
                index = count  # insertion sort
                while index and ordered[index - 1] > height:
                    ordered[index] = ordered[index - 1]
                    index -= 1
                ordered[index] = height
                count += 1
        if count:
            coarse[row, column] = ordered[count // 6]
    return coarse


@jit
def _compute_median(values: np.ndarray) -> float:
    """Return the median of a few values by counting ranks. numba takes seconds to compile `np.median`."""
    total = 0.0
    for i in range(len(values)):
        rank = 0
        for j in range(len(values)):
            rank += (values[j], j) < (values[i], i)
        total += values[i] * ((rank == len(values) // 2) + (rank == (len(values) - 1) // 2))
    return total / 2


@jit
def _detect_walls(heights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return each step of a profile minus the local median slope, or 0 if that residual is too small for a wall.

    Column 0 takes the median over two steps each way, and so detects steep banks too; column 1 over one step.
    """
    gaps = positions[1:] - positions[:-1]
    slopes = (heights[1:] - heights[:-1]) / gaps
    walls = np.zeros((len(gaps), 2))
    for i in range(len(gaps)):
        if abs(slopes[i]) * gaps[i] > MIN_WALL_HEIGHT:
            for column, radius in enumerate((2, 1)):
                residual = (slopes[i] - _compute_median(slopes[max(i - radius, 0) : i + radius + 1])) * gaps[i]
                walls[i, column] = residual if abs(residual) > MIN_WALL_HEIGHT + 0.05 * gaps[i] else 0.0
    return walls


@jit
def _compute_ray_features(surface: np.ndarray, south: int, north: int, west: int, east: int) -> np.ndarray:
    """Cast eight rays from each cell of a window, and return their `RAY_FEATURES`.

    These are the maximum cumulative drop over walls, the first wall's height, the distance to it, whether the data
    end before any wall, and the maximum cumulative drop over vertical walls only.
    """
    rows, columns = surface.shape
    rays = np.zeros((north - south, east - west, 8, len(RAY_FEATURES)), np.float32)
    cells = np.empty((max(rows, columns), 2), np.intp)
    positions, heights = np.empty(len(cells)), np.empty(len(cells))
    for axis, (dy, dx) in enumerate(RAY_AXES):
        for row, column in np.ndindex(rows, columns):
            if 0 <= row - dy < rows and 0 <= column - dx < columns:
                continue  # a profile starts at the border
            count = step = 0
            crosses_window = False
            while row < rows and 0 <= column < columns:
                if not np.isnan(surface[row, column]):
                    cells[count, 0], cells[count, 1] = row - south, column - west
                    heights[count] = surface[row, column]
                    positions[count] = step * STRIDE * np.sqrt(dy**2 + dx**2)
                    count += 1
                    crosses_window |= south <= row < north and west <= column < east
                row, column = row + dy, column + dx
                step += 1
            if crosses_window:
                walls = _detect_walls(heights[:count], positions[:count])
                _cast_rays(walls, positions[:count], cells[:count], rays[:, :, axis])
                _cast_rays(-walls[::-1], -positions[:count][::-1], cells[:count][::-1].copy(), rays[:, :, axis + 4])
    return rays


@jit
def _cast_rays(walls: np.ndarray, positions: np.ndarray, cells: np.ndarray, rays: np.ndarray) -> None:
    """Fill `rays` for the cells of one profile, in its forward direction."""
    stop = 0
    for start, (row, column) in enumerate(cells):
        while stop < len(walls) and positions[stop + 1] - positions[start] <= RAY_LENGTH + 0.01:
            stop += 1
        if 0 <= row < rays.shape[0] and 0 <= column < rays.shape[1]:
            level = drop = vertical_level = vertical_drop = first_wall = 0.0
            distance = positions[stop] - positions[start]
            for i in range(start, stop):
                level, vertical_level = level + walls[i, 0], vertical_level + walls[i, 1]
                drop, vertical_drop = max(drop, -level), max(vertical_drop, -vertical_level)
                if walls[i, 0] and not first_wall:
                    first_wall = walls[i, 0]
                    distance = positions[i] - positions[start]
            rays[row, column, 0] = drop
            rays[row, column, 1] = first_wall
            rays[row, column, 2] = distance / 20
            rays[row, column, 3] = 4.0 if not first_wall and distance < RAY_LENGTH - 20 else 0.0
            rays[row, column, 4] = vertical_drop
