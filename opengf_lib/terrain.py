"""Digital terrain models (DTMs): a TIN of the ground points, and its raster."""

import math

import numpy as np

from opengf_lib.errors import InputError, require_between
from opengf_lib.geometry import delaunay
from opengf_lib.geometry.grid import Grid, build_aligned_grid, compute_bounds
from opengf_lib.geometry.kdtree import build_kdtree, query_nearest
from opengf_lib.geometry.ordering import compute_morton_keys

FOOTPRINT_CELL = 10.0  # metres
NO_GROUND_MESSAGE = "There are no ground points to build a terrain model from."


class Terrain:
    """A triangulated irregular network (TIN) of ground points.

    Parameters
    ----------
    ground_xyz : (n, 3) coordinates in metres. Of points with equal x and y, the first is used.

    Raises
    ------
    InputError : if `ground_xyz` is empty.

    >>> terrain = Terrain(np.array([[0, 0, 0], [4, 0, 4], [0, 4, 0.0]]))
    >>> terrain.interpolate_heights(np.array([[1, 1], [9, 9]])).tolist()
    [1.0, nan]
    """

    def __init__(self, ground_xyz: np.ndarray) -> None:
        if not len(ground_xyz):
            raise InputError(NO_GROUND_MESSAGE)
        self.points = np.ascontiguousarray(ground_xyz, np.float64)
        self._bounds = compute_bounds(self.points)
        self._mesh = delaunay.triangulate_points(delaunay.to_lattice(self.points, *self._bounds))

    def interpolate_heights(self, xy: np.ndarray, *, extend: bool = False) -> np.ndarray:
        """Return the height at each of `xy`. Outside the hull it is NaN or, with `extend`, the nearest point's."""
        lattice = delaunay.to_lattice(xy, *self._bounds)
        order = np.argsort(compute_morton_keys(lattice.clip(0)))
        heights = np.empty(len(xy))
        heights[order] = delaunay.interpolate_heights(self._mesh, self.points[:, 2], lattice[order])
        outside = np.isnan(heights)
        if extend and outside.any():
            # The nearest point to a position outside the hull is near the hull, but need not be on it.
            nearest = query_nearest(build_kdtree(self.points[:, :2]), xy[outside, :2])[:, 0]
            heights[outside] = self.points[nearest, 2]
        return heights

    def to_raster(self, grid: Grid, *, extend: bool = False) -> np.ndarray:
        """Return `interpolate_heights` at the cell centres of `grid`."""
        raster = np.empty(grid.shape)
        for rows in np.array_split(np.arange(grid.rows), grid.rows * grid.columns // 4_000_000 + 1):
            centres = grid.compute_centres(np.repeat(rows, grid.columns), np.tile(np.arange(grid.columns), len(rows)))
            raster[rows] = self.interpolate_heights(centres, extend=extend).reshape(len(rows), grid.columns)
        return raster

    def list_triangles(self) -> np.ndarray:
        """Return the (n, 3) indices into `points` of each triangle's vertices."""
        return delaunay.list_triangles(self._mesh)


def terrain_model(xyz: np.ndarray, ground: np.ndarray, resolution: float = 1.0) -> tuple[Grid, np.ndarray]:
    """Rasterise the ground points into a DTM.

    Parameters
    ----------
    xyz : (n, 3) coordinates in metres.
    ground : (n,) boolean mask of the ground points.
    resolution : pixel size in metres, from 0.01 to 1000. Pixel edges lie on its multiples.

    Returns
    -------
    grid : the raster's origin, pixel size and shape.
    heights : in metres, with row 0 in the south; interpolated under objects, NaN outside the survey.

    Raises
    ------
    InputError : if there is no ground point, or `resolution` is out of range.
    """
    require_between(0.01, 1000, resolution=resolution)
    terrain = Terrain(xyz[ground])
    grid = build_aligned_grid(terrain.points, resolution)
    raster = terrain.to_raster(grid)
    raster[~Footprint(resolution).add_points(xyz).compute_mask(grid)] = np.nan
    return grid, raster


def height_above_ground(xyz: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """Compute each point's height above the TIN of the ground points.

    Parameters
    ----------
    xyz : (n, 3) coordinates in metres.
    ground : (n,) boolean mask of the ground points.

    Returns
    -------
    (n,) heights in metres. Outside the TIN, they are relative to the nearest ground point.

    Raises
    ------
    InputError : if there is no ground point.
    """
    return xyz[:, 2] - Terrain(xyz[ground]).interpolate_heights(xyz, extend=True)


class Footprint:
    """A survey's occupancy grid, accumulated in chunks. The cell size is a multiple of the pixel size."""

    def __init__(self, resolution: float) -> None:
        self.pixels_per_cell = math.ceil(FOOTPRINT_CELL / resolution)
        self.cell = self.pixels_per_cell * resolution
        self.point_count = 0
        self.occupied: list[np.ndarray] = []

    def add_points(self, xyz: np.ndarray) -> "Footprint":
        column, row = np.floor(xyz[:, :2].T / self.cell).astype(np.int64)
        _, first = np.unique((column << 32) + row, return_index=True)
        self.occupied.append(np.column_stack([row[first], column[first]]))
        self.point_count += len(xyz)
        return self

    def compute_mask(self, grid: Grid) -> np.ndarray:
        """Return True for the surveyed pixels. Enclosed gaps such as ponds count; concavities of the outline do not."""
        from scipy import ndimage

        spacing = grid.cell * np.sqrt(grid.rows * grid.columns / self.point_count)
        coarsening = math.ceil(3 * spacing / self.cell)  # a sparse survey needs larger cells
        rows, columns = (
            (round(start / grid.cell) + np.arange(count)) // (self.pixels_per_cell * coarsening)
            for start, count in ((grid.south, grid.rows), (grid.west, grid.columns))
        )
        occupied = np.zeros((rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1), bool)
        cells = np.concatenate(self.occupied) // coarsening - [rows[0], columns[0]]
        occupied[tuple(cells.clip(0, np.array(occupied.shape) - 1).T)] = True
        closed = ndimage.binary_closing(np.pad(occupied, 2), np.ones((5, 5)))[2:-2, 2:-2]
        return ndimage.binary_fill_holes(closed)[np.ix_(rows - rows[0], columns - columns[0])]
