"""Regular grids over a point cloud. Rasters are indexed [row, column], with row 0 in the south."""

from typing import NamedTuple

import numpy as np
from numba import prange

from opengf_lib.errors import InputError
from opengf_lib.geometry.jit import jit, jit_inline, jit_parallel

MAX_CELLS = 400_000_000


class Grid(NamedTuple):
    """The south-west corner, the cell size and the shape of a raster."""

    west: float
    south: float
    cell: float
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """West, east, south and north."""
        return self.west, self.west + self.columns * self.cell, self.south, self.south + self.rows * self.cell

    def compute_centres(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the (n, 2) x and y of the given cells' centres."""
        return (np.column_stack([columns, rows]) + 0.5) * self.cell + [self.west, self.south]


def build_grid(low: np.ndarray, high: np.ndarray, cell: float) -> Grid:
    """Return the smallest grid with origin `low` that contains `high`. Raise InputError above `MAX_CELLS`."""
    columns, rows = np.floor((high[:2] - low[:2]) / cell) + 1
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"Cells of {cell:g} m over {columns * cell:,.0f} x {rows * cell:,.0f} m make more than "
            f"{MAX_CELLS:,} cells. Use larger cells, or look for stray points far from the survey."
        )
    return Grid(float(low[0]), float(low[1]), float(cell), int(rows), int(columns))


def build_aligned_grid(xyz: np.ndarray, cell: float, offset: float | tuple[float, float] = 0.0) -> Grid:
    """Return the smallest grid that contains `xyz` and has its edges at `offset` plus multiples of `cell`."""
    low, high = compute_bounds(xyz)
    return build_grid(np.floor((low[:2] - offset) / cell) * cell + offset, high, cell)


def limit_cell_size(xyz: np.ndarray, cell: float) -> float:
    """Return `cell`, or an eighth of the median point spacing if that is larger: finer cells would be empty."""
    low, high = compute_bounds(xyz)
    if (high - low)[:2].prod() < max(64 * len(xyz), 1e6) * cell**2:
        return cell
    from scipy.spatial import KDTree

    xy = np.unique(xyz[:, :2], axis=0)
    return max(cell, float(np.median(KDTree(xy).query(xy, k=2)[0][:, 1])) / 8)


@jit
def compute_bounds(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of x, y and z, in one pass."""
    west = south = bottom = np.inf
    east = north = top = -np.inf
    for i in range(len(xyz)):
        west, south, bottom = min(west, xyz[i, 0]), min(south, xyz[i, 1]), min(bottom, xyz[i, 2])
        east, north, top = max(east, xyz[i, 0]), max(north, xyz[i, 1]), max(top, xyz[i, 2])
    return np.array([west, south, bottom]), np.array([east, north, top])


@jit_inline
def get_cell_index(grid: Grid, x: float, y: float) -> int:
    """Return the flat index of the cell that contains (x, y), clamped to the grid."""
    column = min(max(int((x - grid.west) / grid.cell), 0), grid.columns - 1)
    row = min(max(int((y - grid.south) / grid.cell), 0), grid.rows - 1)
    return row * grid.columns + column


@jit_parallel
def compute_cell_indices(grid: Grid, xyz: np.ndarray) -> np.ndarray:
    """Apply `get_cell_index` to every point."""
    cells = np.empty(len(xyz), np.int32)
    for i in prange(len(xyz)):
        cells[i] = get_cell_index(grid, xyz[i, 0], xyz[i, 1])
    return cells


@jit
def rasterise_minimum(grid: Grid, cells: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Return the raster of each cell's minimum height, NaN for empty cells."""
    lowest = np.full(grid.rows * grid.columns, np.inf)
    for i in range(len(cells)):
        lowest[cells[i]] = min(lowest[cells[i]], xyz[i, 2])
    for cell in range(len(lowest)):
        if lowest[cell] == np.inf:
            lowest[cell] = np.nan
    return lowest.reshape(grid.rows, grid.columns)


@jit
def group_by_cell(cells: np.ndarray, cell_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort points by cell with a stable counting sort. Cell c has the points `order[starts[c] : starts[c + 1]]`."""
    starts = np.zeros(cell_count + 2, np.int32)
    for cell in cells:
        starts[cell + 2] += 1
    for cell in range(cell_count):
        starts[cell + 2] += starts[cell + 1]
    order = np.empty(len(cells), np.int32)
    for i, cell in enumerate(cells):
        order[starts[cell + 1]] = i
        starts[cell + 1] += 1
    return order, starts[:-1]


@jit_inline
def interpolate_bilinear(grid: Grid, raster: np.ndarray, x: float, y: float) -> float:
    """Interpolate between the four nearest cell centres, clamping (x, y) to the outermost ones."""
    u = min(max((x - grid.west) / grid.cell - 0.5, 0.0), grid.columns - 1.0)
    v = min(max((y - grid.south) / grid.cell - 0.5, 0.0), grid.rows - 1.0)
    left, bottom = int(u), int(v)
    right, top = min(left + 1, grid.columns - 1), min(bottom + 1, grid.rows - 1)
    south = raster[bottom, left] + (u - left) * (raster[bottom, right] - raster[bottom, left])
    north = raster[top, left] + (u - left) * (raster[top, right] - raster[top, left])
    return south + (v - bottom) * (north - south)


@jit_parallel
def sample_raster(grid: Grid, raster: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply `interpolate_bilinear` to every point."""
    values = np.empty(len(points))
    for i in prange(len(points)):
        values[i] = interpolate_bilinear(grid, raster, points[i, 0], points[i, 1])
    return values
