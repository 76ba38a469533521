"""SMRF, the simple morphological filter."""

import math
from collections.abc import Iterator

import numpy as np
from numba import prange

from opengf_lib.errors import require_between
from opengf_lib.geometry.grid import Grid, build_aligned_grid, compute_cell_indices, limit_cell_size, rasterise_minimum
from opengf_lib.geometry.inpaint import inpaint_laplace
from opengf_lib.geometry.jit import jit_inline, jit_parallel
from opengf_lib.geometry.morphology import build_disk, compute_opening

# PDAL's defaults.
CELL, WINDOW, SLOPE = 1.0, 18.0, 0.15

PIT_SLOPE = 5.0  # a single cell this steeply below its neighbours is an outlier


def smrf(
    xyz: np.ndarray,
    cell: float = CELL,
    window: float = WINDOW,
    slope: float = SLOPE,
    threshold: float = 0.5,
    slope_scale: float = 1.25,
) -> np.ndarray:
    """Open the minimum surface with growing disks, inpaint the objects, and return True for points near the DTM.

    Pingel, Clarke and McBride 2013, "An improved simple morphological filter for the terrain classification
    of airborne LIDAR data", as in the author's neilpy. Departures: points are compared with a bicubic
    convolution, not a spline; radii past 32 cells grow by a sixteenth at a time, not by one cell. The
    smallest disk is a cross of five cells, where pysmrf takes a square of nine.

    Parameters
    ----------
    cell : side of the raster's cells, in metres.
    window : radius of the largest disk, in metres. It removes roofs up to twice as wide, if they are
        taller than `slope` times their half-width.
    slope : maximum height loss in one opening, per unit of the disk's radius.
    threshold : maximum distance of a ground point from the DTM on flat terrain, in metres.
    slope_scale : metres added to `threshold` per unit of the surface's slope.
    """
    require_between(0, math.inf, threshold=threshold, slope_scale=slope_scale)
    grid, dtm = compute_provisional_dtm(xyz, cell, window, slope)
    slopes = [np.gradient(dtm, grid.cell, axis=axis) if dtm.shape[axis] > 1 else 0 * dtm for axis in (0, 1)]
    tolerance = threshold + slope_scale * np.sqrt(slopes[0] ** 2 + slopes[1] ** 2)
    return _is_near_surface(xyz, grid, np.pad(dtm, 2, "edge"), np.pad(tolerance, 2, "edge"))


def compute_provisional_dtm(
    xyz: np.ndarray, cell: float = CELL, window: float = WINDOW, slope: float = SLOPE
) -> tuple[Grid, np.ndarray]:
    """Return the grid and the minimum surface, with low outliers and objects inpainted.

    Parameters
    ----------
    xyz, cell, window, slope
        As in `opengf_lib.filters.smrf.smrf`.
    """
    require_between(0.01, 1000, cell=cell)
    require_between(0.01, 5000, window=window)
    require_between(0, math.inf, slope=slope)
    cell = limit_cell_size(xyz, cell)
    # Centres lie on multiples of the cell. A point on an edge goes east and south, as in neilpy.
    grid = build_aligned_grid(xyz, cell, (cell / 2 - 1e-6, cell / 2 + 1e-6))
    lowest = rasterise_minimum(grid, compute_cell_indices(grid, xyz), xyz)
    surface = (inpaint_laplace(lowest) - np.nanmin(lowest)).astype(np.float32)
    object_mask = -surface - compute_opening(-surface, build_disk(1)) > PIT_SLOPE * cell
    max_radius = min(math.ceil(window / cell), math.ceil(math.hypot(*grid.shape)))
    for radius in list_radii(max_radius):
        opened = compute_opening(surface, build_disk(radius))
        object_mask |= surface - opened > slope * radius * cell
        surface = opened
    masked = np.where(object_mask, np.nan, lowest)
    return grid, inpaint_laplace(lowest if np.isnan(masked).all() else masked)


def list_radii(max_radius: int) -> Iterator[int]:
    """Yield every radius up to 32 cells, then geometric steps, so that the total cost is linear in `max_radius`."""
    radius = 1
    while radius < max_radius:
        yield radius
        radius += max(radius // 16, 1)
    yield max_radius


@jit_inline
def _compute_cubic_weights(t: float) -> tuple[float, float, float, float]:
    """Return the Catmull-Rom weights of four samples, for a position `t` past the second."""
    s = 1 - t
    return -t * s * s / 2, 1 + t * t * (1.5 * t - 2.5), 1 + s * s * (1.5 * s - 2.5), -t * t * s / 2


@jit_parallel
def _is_near_surface(xyz: np.ndarray, grid: Grid, dtm: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Return whether each point is within `tolerance` of `dtm`. Both rasters are padded by two cells."""
    near = np.empty(len(xyz), np.bool_)
    for i in prange(len(xyz)):
        u, v = (xyz[i, 0] - grid.west) / grid.cell + 0.5, (xyz[i, 1] - grid.south) / grid.cell + 0.5
        column, row = np.uint32(u), np.uint32(v)
        column_weights, row_weights = _compute_cubic_weights(u - column), _compute_cubic_weights(v - row)
        height = threshold = 0.0
        for j in range(4):
            for k in range(4):
                weight = row_weights[j] * column_weights[k]
                height += weight * dtm[row + j, column + k]
                threshold += weight * tolerance[row + j, column + k]
        near[i] = abs(xyz[i, 2] - height) <= threshold
    return near
