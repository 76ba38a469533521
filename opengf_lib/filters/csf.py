"""CSF, the cloth simulation filter."""

import math

import numpy as np
from numba import prange

from opengf_lib.errors import require_between, require_boolean
from opengf_lib.geometry.grid import (
    Grid,
    build_grid,
    compute_bounds,
    compute_cell_indices,
    limit_cell_size,
    sample_raster,
)
from opengf_lib.geometry.inpaint import inpaint_nearest
from opengf_lib.geometry.jit import jit, jit_inline, jit_parallel

# The defaults of the authors' program.
CELL, RIGIDNESS, ITERATIONS, TIME_STEP, SMOOTH_SLOPES = 1.0, 3, 500, 0.65, True

GRAVITY, DAMPING = 0.2, 0.01
START_GAP, CONVERGENCE_TOLERANCE = 0.05, 0.005  # metres
SMOOTHING_NODES = 50  # only larger components of free nodes are smoothed
SMOOTHING_STEP = 0.3  # metres
# A node's springs as (columns, rows), in the order in which the reference program relaxes them.
NEAR_SPRINGS = ((-1, -1), (-1, 0), (-1, 1), (0, -1), (1, -1), (1, 0), (0, 1), (1, 1))
SPRINGS = NEAR_SPRINGS + tuple((2 * dx, 2 * dy) for dx, dy in NEAR_SPRINGS)
LAG = 5  # nodes one row and five columns apart share no neighbour
_Stiffness = tuple[float, float]  # the fraction of a height difference removed if both nodes are free, and if one is


def csf(
    xyz: np.ndarray,
    cell: float = CELL,
    rigidness: int = RIGIDNESS,
    iterations: int = ITERATIONS,
    threshold: float = 0.5,
    time_step: float = TIME_STEP,
    smooth_slopes: bool = SMOOTH_SLOPES,
) -> np.ndarray:
    """Invert the cloud, simulate a cloth falling on it, and return True for the points near the cloth.

    Zhang et al. 2016, "An easy-to-use airborne LiDAR data filtering method based on cloth simulation", as in
    the authors' program. Departures: bands of rows are swept in a fixed order, where its threads race; heights
    are float32; a node with no point in its row or column takes the collision height of the nearest valid node.

    Parameters
    ----------
    cell : distance between the cloth's nodes, in metres.
    rigidness : 1 for steep terrain to 3 for flat terrain.
    iterations : maximum number of simulation steps.
    threshold : maximum distance of a ground point from the cloth, in metres.
    time_step : duration of a step; the displacement by gravity grows with its fourth power.
    smooth_slopes : post-process the cloth, pinning free nodes to slopes that adjoin pinned ones.
    """
    require_between(0, math.inf, threshold=threshold)
    grid, cloth = simulate_cloth(xyz, cell, rigidness, iterations, time_step, smooth_slopes)
    return abs(xyz[:, 2] - sample_raster(grid, cloth, xyz)) < threshold


def simulate_cloth(
    xyz: np.ndarray,
    cell: float = CELL,
    rigidness: int = RIGIDNESS,
    iterations: int = ITERATIONS,
    time_step: float = TIME_STEP,
    smooth_slopes: bool = SMOOTH_SLOPES,
) -> tuple[Grid, np.ndarray]:
    """Return the grid whose cell centres are the cloth's nodes, and their heights, not inverted.

    Parameters
    ----------
    xyz, cell, rigidness, iterations, time_step, smooth_slopes
        As in `opengf_lib.filters.csf.csf`.
    """
    require_between(0.01, 1000, cell=cell)
    require_between(1, 15, integer=True, rigidness=rigidness)
    require_between(1, 100_000, integer=True, iterations=iterations)
    require_between(0.01, 10, time_step=time_step)
    require_boolean(smooth_slopes=smooth_slopes)
    low, high = compute_bounds(xyz)
    cell = limit_cell_size(xyz, cell)
    grid = build_grid(low - 2.5 * cell, high + 0.5 * cell, cell)
    start = low[2] - START_GAP
    node_heights = inpaint_nearest(_find_nearest_heights(grid, compute_cell_indices(grid, xyz), xyz))
    collision = (start - node_heights).astype(np.float32)
    stiffness = np.float32((1 - 0.4**rigidness) / 2), np.float32(1 - 0.7**rigidness)
    gravity = np.float32(GRAVITY * time_step**4)
    skewed = _run_simulation(_shift_rows(collision, 1).T.copy(), iterations, gravity, stiffness)
    height, free = (_shift_rows(array.T.copy(), -1) for array in skewed)
    if smooth_slopes:
        from scipy.ndimage import label

        components = label(free)[0]
        is_large = np.bincount(components.ravel()) > SMOOTHING_NODES
        _smooth_slopes(height, collision, free == 0, (components > 0) & is_large[components])
    return grid, start - height.astype(np.float64)


@jit
def _find_nearest_heights(grid: Grid, cells: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Return the height of each node's nearest point. An empty node searches east, west, south and north."""
    known = np.full((grid.rows, grid.columns), np.nan)
    min_distances = np.full(grid.rows * grid.columns, np.inf)
    for i, cell in enumerate(cells):
        row, column = divmod(cell, grid.columns)
        distance = (xyz[i, 0] - grid.west - (column + 0.5) * grid.cell) ** 2
        distance += (xyz[i, 1] - grid.south - (row + 0.5) * grid.cell) ** 2
        if distance < min_distances[cell]:
            min_distances[cell], known[row, column] = distance, xyz[i, 2]
    heights = known.copy()
    _fill_forward(known[:, ::-1], heights[:, ::-1])
    _fill_forward(known[:, ::1], heights[:, ::1])
    _fill_forward(known.T, heights.T)
    _fill_forward(known.T[:, ::-1], heights.T[:, ::-1])
    return heights


@jit_inline
def _fill_forward(known: np.ndarray, heights: np.ndarray) -> None:
    for row in range(known.shape[0]):
        last_valid = np.nan
        for column in range(known.shape[1]):
            if not np.isnan(known[row, column]):
                last_valid = known[row, column]
            elif np.isnan(heights[row, column]):
                heights[row, column] = last_valid


@jit
def _shift_rows(raster: np.ndarray, direction: int) -> np.ndarray:
    """Roll row r by `direction` * `LAG` * r columns."""
    skewed, columns = np.empty_like(raster), raster.shape[1]
    for row in range(len(raster)):
        for column in range(columns):
            skewed[row, (column + direction * LAG * row) % columns] = raster[row, column]
    return skewed


@jit_inline
def _relax_springs(
    height: np.ndarray, free: np.ndarray, start: int, offset: int, count: int, stiffness: _Stiffness
) -> None:
    """Relax the springs between `count` nodes from `start` and the nodes at `offset` from them."""
    both_free, one_free = stiffness
    for i in range(count):
        node, other = np.uint64(start + i), np.uint64(start + i + offset)
        shift = (height[other] - height[node]) * (one_free + (both_free - one_free) * free[node] * free[other])
        height[node], height[other] = height[node] + shift * free[node], height[other] - shift * free[other]


@jit_inline
def _relax_band(
    height: np.ndarray, free: np.ndarray, shape: tuple[int, int], band: tuple[int, int], stiffness: _Stiffness
) -> None:
    """Relax the springs of a band of rows, with the same result as a sequential row-major sweep.

    The nodes with equal column + LAG * row form a wavefront and do not interact. The skewed arrays store each
    wavefront contiguously, so the loop vectorises.
    """
    columns, rows = shape
    for front in range(LAG * band[0], columns + LAG * (band[1] - 1)):
        line = front % columns
        for dx, dy in SPRINGS:
            # The rows in which both ends of the spring are on the cloth.
            first = max(band[0], -dy, (front + max(dx, 0) - columns) // LAG + 1)
            end = min(band[1], rows - dy, (front + min(dx, 0)) // LAG + 1)
            other = line + dx + LAG * dy
            if not 0 <= other < columns:
                other %= columns
            _relax_springs(height, free, line * rows + first, (other - line) * rows + dy, end - first, stiffness)


@jit_parallel
def _run_simulation(
    collision: np.ndarray, iterations: int, gravity: float, stiffness: _Stiffness
) -> tuple[np.ndarray, np.ndarray]:
    """Drop the cloth from height 0 onto the `collision` heights. Return its heights, and 1 for each free node."""
    shape, rows = collision.shape, collision.shape[1]
    min_height = collision.ravel()
    height, previous, free = np.zeros_like(min_height), np.zeros_like(min_height), np.ones_like(min_height)
    band_count = 1 if rows < 200 else 4 * (rows // 1500 + 1)  # independent of the thread count
    for _ in range(iterations):
        for i in prange(len(height)):
            step = (height[i] - previous[i]) * np.float32(1 - DAMPING) - gravity
            previous[i] = height[i]
            height[i] += step * free[i]
        for parity in range(2):  # alternate bands, so that concurrent ones share no node
            for pair in prange((band_count + 1 - parity) // 2):
                band = 2 * np.int64(pair) + parity
                row_range = rows * band // band_count, rows * (band + 1) // band_count
                _relax_band(height, free, shape, row_range, stiffness)
        moving_count = np.int32(0)
        for i in prange(len(height)):
            moving_count += np.int32(abs(height[i] - previous[i]) >= np.float32(CONVERGENCE_TOLERANCE))
            free[i] *= height[i] >= min_height[i]
            height[i] = max(height[i], min_height[i])
        if not moving_count:
            break
    return height.reshape(shape), free.reshape(shape)


@jit
def _smooth_slopes(height: np.ndarray, collision: np.ndarray, pinned: np.ndarray, free: np.ndarray) -> None:
    """Flood-fill from the pinned nodes, pinning free neighbours whose collision height is within `SMOOTHING_STEP`."""
    rows, columns = collision.shape
    stack = list(np.flatnonzero(pinned))
    while stack:
        row, column = divmod(stack.pop(), columns)
        for other in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
            in_bounds = 0 <= other[0] < rows and 0 <= other[1] < columns
            if in_bounds and free[other] and abs(collision[other] - collision[row, column]) < SMOOTHING_STEP:
                height[other], free[other] = collision[other], False
                stack.append(other[0] * columns + other[1])
