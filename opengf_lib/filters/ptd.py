"""PTD, progressive densification of a triangulated irregular network."""

import math

import numpy as np
from numba import prange

from opengf_lib.errors import require_between, require_boolean
from opengf_lib.geometry.delaunay import Mesh, allocate_mesh, insert_point, insert_points, locate_triangle, to_lattice
from opengf_lib.geometry.grid import Grid, build_grid, compute_bounds, compute_cell_indices, group_by_cell
from opengf_lib.geometry.jit import jit, jit_inline, jit_parallel
from opengf_lib.geometry.kdtree import build_kdtree, query_nearest

# lasR's defaults, except `building_size`.
BUILDING_SIZE, ANGLE, DISTANCE, CELL, PASSES = 30.0, 30.0, 2.0, 0.25, 50

BLOCK_CELLS = 32  # points are visited in ascending height within blocks this many cells wide
MARGIN = 29.0  # metres from the cloud to the ring of virtual vertices
MIN_GROWTH_FRACTION = 0.0005  # a pass that adds less than this fraction of the vertices is the last
BREAKLINE_SLOPE = 1.0  # a steeper triangle spans a breakline
_Triple = tuple[float, float, float]


def ptd(
    xyz: np.ndarray,
    building_size: float = BUILDING_SIZE,
    angle: float = ANGLE,
    distance: float = DISTANCE,
    cell: float = CELL,
    passes: int = PASSES,
    mirror: bool = True,
) -> np.ndarray:
    """Triangulate seed points, iteratively insert the points near their triangle, and return True for ground.

    Axelsson 2000, "DEM generation from laser scanner data using adaptive TIN models", as in lasR; Qin 2023
    used TerraScan, which is closed. Departures from lasR: it mirrors points at breaklines, as Axelsson does;
    points are sorted by height within blocks, not globally; no seed cell is narrower than
    `building_size`; thinned points are tested against the last triangulation, not dropped; the angle is
    measured at least `cell` from a vertex; noise is left to `denoise`.

    Parameters
    ----------
    building_size : side of the cells whose lowest points are the seeds, in metres. Narrower roofs get none.
    angle : maximum angle between a triangle and the lines from its vertices to a point, in degrees.
    distance : maximum distance of a point from its triangle's plane, in metres.
    cell : only the lowest point in each cell of this size may become a vertex, in metres.
    passes : maximum number of passes over the points; 0 triangulates only the seeds.
    mirror : test a rejected point again, reflected through the nearest vertex of its triangle. At the edge of a cliff
        or terrace, that triangle spans the drop, and the reflection lands on the surface to which the point belongs.
    """
    return densify_tin(xyz, building_size, angle, distance, cell, passes, mirror)[0]


def densify_tin(
    xyz: np.ndarray,
    building_size: float = BUILDING_SIZE,
    angle: float = ANGLE,
    distance: float = DISTANCE,
    cell: float = CELL,
    passes: int = PASSES,
    mirror: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of ground points and the mask of TIN vertices.

    Parameters
    ----------
    xyz, building_size, angle, distance, cell, passes, mirror
        As in `opengf_lib.filters.ptd.ptd`.
    """
    require_between(1, 10_000, building_size=building_size)
    require_between(0, 90, angle=angle)
    require_between(0, math.inf, distance=distance)
    require_between(0.01, 100, cell=cell)
    require_between(0, 1000, integer=True, passes=passes)
    require_boolean(mirror=mirror)
    low, high = compute_bounds(xyz)
    blocks = build_grid(low, high, BLOCK_CELLS * cell)
    order, starts = group_by_cell(compute_cell_indices(blocks, xyz), blocks.rows * blocks.columns)
    points, candidates = _sort_blocks(xyz, blocks, order, starts)
    seeds = _select_seeds(points, low, high, float(building_size))
    ring = _build_virtual_ring(points[seeds], low, high, building_size)
    points = np.concatenate([points, ring])
    mesh = allocate_mesh(to_lattice(points, low - MARGIN, high + MARGIN))
    insert_points(mesh, np.r_[len(xyz) : len(points), seeds])
    is_vertex = np.zeros(len(xyz), bool)
    is_vertex[seeds] = True
    limits = math.sin(math.radians(angle)), float(distance), float(cell)
    ground, vertices = np.empty(len(xyz), bool), np.empty(len(xyz), bool)
    ground[order] = _run_passes(mesh, points, is_vertex, candidates, passes, limits, mirror)
    vertices[order] = is_vertex
    return ground, vertices


@jit_parallel
def _sort_blocks(xyz: np.ndarray, blocks: Grid, order: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort each block's part of `order` by height. Return the sorted points, and a mask of each cell's lowest."""
    points, lowest = np.empty((len(xyz), 3)), np.empty(len(xyz), np.bool_)
    for block in prange(len(starts) - 1):
        _sort_block(xyz, order, points, lowest, starts[block], starts[block + 1], blocks)
    return points, lowest


@jit
def _sort_block(
    xyz: np.ndarray, order: np.ndarray, points: np.ndarray, lowest: np.ndarray, start: int, end: int, blocks: Grid
) -> None:
    cell = blocks.cell / BLOCK_CELLS
    indices = order[start:end]
    occupied = np.zeros((BLOCK_CELLS, BLOCK_CELLS), np.bool_)
    for i, index in enumerate(indices[np.argsort(xyz[:, 2][indices], kind="mergesort")], start):
        order[i] = index
        points[i, 0], points[i, 1], points[i, 2] = xyz[index, 0], xyz[index, 1], xyz[index, 2]
        column = int((xyz[index, 0] - blocks.west) / cell) % BLOCK_CELLS
        row = int((xyz[index, 1] - blocks.south) / cell) % BLOCK_CELLS
        lowest[i] = not occupied[column, row]
        occupied[column, row] = True


@jit
def _select_seeds(points: np.ndarray, low: np.ndarray, high: np.ndarray, size: float) -> np.ndarray:
    """Return the lowest point per cell of two grids offset by half a cell. Narrow border cells are merged."""
    is_seed = np.zeros(len(points), np.bool_)
    for shift in (0.0, size / 2):
        columns = max(int((high[0] - low[0] - shift) / size), 1)
        rows = max(int((high[1] - low[1] - shift) / size), 1)
        lowest = np.full((rows, columns), -1)
        for i in range(len(points)):
            column = min(int((points[i, 0] - low[0] - shift) / size), columns - 1)
            row = min(int((points[i, 1] - low[1] - shift) / size), rows - 1)
            if lowest[row, column] < 0 or points[i, 2] < points[lowest[row, column], 2]:
                lowest[row, column] = i
        for seed in lowest.ravel():
            if seed >= 0:
                is_seed[seed] = True
    return np.flatnonzero(is_seed)


def _build_virtual_ring(seeds: np.ndarray, low: np.ndarray, high: np.ndarray, spacing: float) -> np.ndarray:
    """Return vertices around the cloud, at the height of their nearest seed, so that every point has a triangle."""
    low, high = low - MARGIN, high + MARGIN
    x, y = (np.linspace(low[i], high[i], math.ceil((high[i] - low[i]) / spacing) + 1) for i in (0, 1))
    sides = [np.meshgrid(x, y[[0, -1]]), np.meshgrid(x[[0, -1]], y[1:-1])]
    xy = np.concatenate([np.column_stack([east.ravel(), north.ravel()]) for east, north in sides])
    return np.column_stack([xy, seeds[query_nearest(build_kdtree(seeds[:, :2]), xy)[:, 0], 2]])


@jit_inline
def _get_point(points: np.ndarray, index: int) -> _Triple:
    return points[index, 0], points[index, 1], points[index, 2]


@jit_inline
def _subtract(a: _Triple, b: _Triple) -> _Triple:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@jit_inline
def _compute_dot(a: _Triple, b: _Triple) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def _compute_cross(a: _Triple, b: _Triple) -> _Triple:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_inline
def _is_ground(mesh: Mesh, points: np.ndarray, point: _Triple, triangle: int, limits: _Triple) -> bool:
    """Apply Axelsson's distance and angle criteria, and require that the point projects into the triangle."""
    sine, distance, cell = limits
    a = _subtract(_get_point(points, mesh.origin[3 * triangle]), point)
    b = _subtract(_get_point(points, mesh.origin[3 * triangle + 1]), point)
    c = _subtract(_get_point(points, mesh.origin[3 * triangle + 2]), point)
    normal = _compute_cross(_subtract(b, a), _subtract(c, a))
    nearest_squared = min(_compute_dot(a, a), _compute_dot(b, b), _compute_dot(c, c))
    threshold_squared = min(distance**2, sine**2 * max(nearest_squared, cell**2))
    if _compute_dot(a, normal) ** 2 > threshold_squared * _compute_dot(normal, normal):
        return False
    ab, bc, ca = _compute_cross(a, b), _compute_cross(b, c), _compute_cross(c, a)
    is_inside = min(_compute_dot(ab, normal), _compute_dot(bc, normal), _compute_dot(ca, normal)) >= 0
    return is_inside or nearest_squared < cell**2


@jit_inline
def _is_steep(mesh: Mesh, points: np.ndarray, triangle: int) -> bool:
    a = _get_point(points, mesh.origin[3 * triangle])
    b = _get_point(points, mesh.origin[3 * triangle + 1])
    c = _get_point(points, mesh.origin[3 * triangle + 2])
    x, y, z = _compute_cross(_subtract(b, a), _subtract(c, a))
    return x**2 + y**2 > (BREAKLINE_SLOPE * z) ** 2


@jit_inline
def _is_mirror_ground(mesh: Mesh, points: np.ndarray, index: int, triangle: int, limits: _Triple) -> bool:
    """Apply `_is_ground` to the reflection of point `index` through the nearest vertex of its `triangle`."""
    if not _is_steep(mesh, points, triangle):
        return False
    point = _get_point(points, index)
    nearest, nearest_squared = 0, np.inf
    for edge in range(3 * triangle, 3 * triangle + 3):
        offset = _subtract(_get_point(points, mesh.origin[edge]), point)
        if _compute_dot(offset, offset) < nearest_squared:
            nearest, nearest_squared = mesh.origin[edge], _compute_dot(offset, offset)
    vertex = _get_point(points, nearest)
    offset = _subtract(point, vertex)
    x = 2 * np.int64(mesh.lattice[nearest, 0]) - mesh.lattice[index, 0]
    y = 2 * np.int64(mesh.lattice[nearest, 1]) - mesh.lattice[index, 1]
    edge = 3 * locate_triangle(mesh, x, y, triangle)
    if max(mesh.origin[edge], mesh.origin[edge + 1], mesh.origin[edge + 2]) >= len(points):  # outside the ring
        return False
    mirrored = _subtract(vertex, offset)
    return not _is_steep(mesh, points, edge // 3) and _is_ground(mesh, points, mirrored, edge // 3, limits)


@jit
def _run_passes(
    mesh: Mesh,
    points: np.ndarray,
    is_vertex: np.ndarray,
    candidates: np.ndarray,
    passes: int,
    limits: _Triple,
    mirror: bool,
) -> np.ndarray:
    """Insert the candidates that pass `_is_ground`, marking them in `is_vertex`; then classify all other points."""
    containing, tested_at = np.zeros(len(is_vertex), np.int32), np.full(len(is_vertex), -1, np.int32)
    ground = is_vertex.copy()
    triangle = 0
    inserting = passes > 0
    while True:
        initial_size = mesh.size[0]
        for i in range(len(ground)):
            # A point that failed is tested again only once its triangle has changed.
            if ground[i] or (inserting and not candidates[i]) or mesh.modified_at[containing[i]] <= tested_at[i]:
                continue
            start = triangle if tested_at[i] < 0 else containing[i]
            triangle = locate_triangle(mesh, mesh.lattice[i, 0], mesh.lattice[i, 1], start)
            containing[i], tested_at[i] = triangle, mesh.size[0]
            ground[i] = _is_ground(mesh, points, _get_point(points, i), triangle, limits)
            if mirror and not ground[i]:
                ground[i] = _is_mirror_ground(mesh, points, i, triangle, limits)
            if ground[i] and inserting:
                insert_point(mesh, i, triangle)
                is_vertex[i] = True
        if not inserting:
            return ground
        passes -= 1
        inserting = passes > 0 and mesh.size[0] - initial_size >= MIN_GROWTH_FRACTION * mesh.size[0]
