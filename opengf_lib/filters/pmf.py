"""PMF, the progressive morphological filter."""

import math
from collections.abc import Iterator

import numpy as np

from opengf_lib.errors import require_between
from opengf_lib.geometry.grid import (
    Grid,
    build_grid,
    compute_bounds,
    compute_cell_indices,
    limit_cell_size,
    rasterise_minimum,
)
from opengf_lib.geometry.inpaint import inpaint_nearest
from opengf_lib.geometry.morphology import build_diamond, compute_opening

# PDAL's defaults.
CELL, WINDOW, SLOPE, INITIAL_DISTANCE, MAX_DISTANCE = 1.0, 33.0, 1.0, 0.15, 2.5


def pmf(
    xyz: np.ndarray,
    cell: float = CELL,
    window: float = WINDOW,
    slope: float = SLOPE,
    initial_distance: float = INITIAL_DISTANCE,
    max_distance: float = MAX_DISTANCE,
) -> np.ndarray:
    """Open the minimum surface with doubling windows, and return True for the points near every opened surface.

    Zhang et al. 2003, "A progressive morphological filter for removing nonground measurements from airborne
    LIDAR data". As in PDAL, windows are diamonds and each point is tested, not each cell. PDAL mixes metres
    with cells unless `cell` is 1; this follows the paper. Return numbers are not used.

    Parameters
    ----------
    cell : side of the raster's cells, in metres.
    window : the windows grow until one is at least this wide, in metres.
    slope : rise over run by which the height threshold grows with the window.
    initial_distance, max_distance : the initial and the maximum height threshold, in metres.
    """
    max_height = np.inf
    openings = iterate_openings(xyz, cell, window, slope, initial_distance, max_distance)
    for _, threshold, grid, surface in openings:  # noqa: B007
        max_height = np.minimum(max_height, surface + threshold)
    return xyz[:, 2] < np.ravel(max_height)[compute_cell_indices(grid, xyz)]


def iterate_openings(
    xyz: np.ndarray,
    cell: float = CELL,
    window: float = WINDOW,
    slope: float = SLOPE,
    initial_distance: float = INITIAL_DISTANCE,
    max_distance: float = MAX_DISTANCE,
) -> Iterator[tuple[float, float, Grid, np.ndarray]]:
    """Yield each window's width and height threshold in metres, the grid, and the opened surface.

    Parameters
    ----------
    xyz, cell, window, slope, initial_distance, max_distance
        As in `opengf_lib.filters.pmf.pmf`.
    """
    require_between(0.01, 1000, cell=cell)
    require_between(0.01, 5000, window=window)
    require_between(0, math.inf, slope=slope, initial_distance=initial_distance, max_distance=max_distance)
    low, high = compute_bounds(xyz)
    cell = limit_cell_size(xyz, cell)
    grid = build_grid(low, high, cell)
    lowest = rasterise_minimum(grid, compute_cell_indices(grid, xyz), xyz)
    surface = inpaint_nearest((lowest - low[2]).astype(np.float32))
    del lowest  # a generator would hold this float64 raster through every opening
    radius, threshold = 1, initial_distance
    while True:
        surface = compute_opening(surface, build_diamond(min(radius, sum(grid.shape))))
        width = (2 * radius + 1) * cell
        yield width, threshold, grid, surface + low[2]
        if width >= window:
            return
        radius *= 2  # which widens the window by `radius` cells
        threshold = min(slope * radius * cell + initial_distance, max_distance)
