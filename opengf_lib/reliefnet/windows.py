"""A cloud on ReliefNet's rasters, which are aligned to map coordinates. Features are computed per window."""

from typing import NamedTuple

import numpy as np

from opengf_lib.geometry.grid import build_grid, compute_bounds
from opengf_lib.geometry.jit import jit
from opengf_lib.reliefnet.anchors import rasterise_anchors
from opengf_lib.reliefnet.context import compute_context_features
from opengf_lib.reliefnet.features import Cells, compute_cell_features
from opengf_lib.runtime import MapFunction

BLOCK_SIZE = 8  # metres: the U-Net's coarsest cell. Rasters and windows start and end on multiples of it


class Window(NamedTuple):
    """Half-open ranges of the full raster's rows and columns."""

    south: int
    north: int
    west: int
    east: int


class WindowFeatures(NamedTuple):
    """A window's points and feature rasters."""

    xyz: np.ndarray  # sorted by cell, relative to the window's corner
    indices: np.ndarray  # of those points in the cloud
    cells: Cells
    context: np.ndarray


class RasterisedCloud:
    """A cloud and its raster of anchor heights.

    Parameters
    ----------
    xyz : ndarray of shape (n, 3)
        Coordinates in metres.
    min_extent : float, optional
        If given, the raster also covers the square from (0, 0) to (`min_extent`, `min_extent`).
    """

    def __init__(self, xyz: np.ndarray, min_extent: float | None = None) -> None:
        low, high = compute_bounds(xyz)
        if min_extent is not None:
            low, high = np.minimum(low, 0), np.maximum(high, min_extent - 1)
        corner = np.floor(low[:2] / BLOCK_SIZE) * BLOCK_SIZE
        self.shape = tuple(BLOCK_SIZE * size for size in build_grid(corner, high, BLOCK_SIZE).shape)
        # Heights are converted to float32, whose resolution is finest near zero.
        self.origin = np.r_[corner, np.round(np.median(xyz[:: len(xyz) // 999 + 1, 2]), -2)]
        self.xyz = xyz
        self.lowest = np.ascontiguousarray(rasterise_anchors(xyz, *self.shape, tuple(self.origin))[..., 2])

    def compute_features(self, window: Window | None = None, map_tasks: MapFunction = map) -> WindowFeatures:
        """Return the points and features of `window`, by default the full raster. `map_tasks` may use threads."""
        window = window or Window(0, self.shape[0], 0, self.shape[1])
        contexts = map_tasks(lambda window: compute_context_features(self.lowest, *window), [window])
        starts = _count_by_cell(self.xyz, self.origin, *window).cumsum()
        # NumPy requests huge pages for large arrays, which saves page faults. numba does not.
        xyz, indices = np.empty((starts[-1], 3)), np.empty(starts[-1], np.intp)
        _scatter_by_cell(self.xyz, self.origin, *window, starts, xyz, indices)
        cells = compute_cell_features(xyz, window.north - window.south, window.east - window.west, map_tasks)
        return WindowFeatures(xyz, indices, cells, next(contexts))


@jit
def _count_by_cell(xyz: np.ndarray, origin: np.ndarray, south: int, north: int, west: int, east: int) -> np.ndarray:
    """Return 0, then the point count of each cell of a window."""
    counts = np.zeros((north - south) * (east - west) + 1, np.int32)
    for i in range(len(xyz)):
        x, y = xyz[i, 0] - origin[0], xyz[i, 1] - origin[1]
        if (south <= y) & (y < north) & (west <= x) & (x < east):
            counts[(int(y) - south) * (east - west) + int(x) - west + 1] += 1
    return counts


@jit
def _scatter_by_cell(
    xyz: np.ndarray,
    origin: np.ndarray,
    south: int,
    north: int,
    west: int,
    east: int,
    starts: np.ndarray,
    local_xyz: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Counting-sort a window's points into `local_xyz`, relative to its corner, and their indices into `indices`."""
    for i in range(len(xyz)):
        x, y = xyz[i, 0] - origin[0], xyz[i, 1] - origin[1]
        if (south <= y) & (y < north) & (west <= x) & (x < east):
            cell = (int(y) - south) * (east - west) + int(x) - west
            target = starts[cell]
            starts[cell] += 1
            local_xyz[target, 0], local_xyz[target, 1] = x - west, y - south
            local_xyz[target, 2] = xyz[i, 2] - origin[2]
            indices[target] = i
