"""An incremental Delaunay triangulation in flat arrays, for terrain models and the PTD filter.

Triangle t owns the half-edges 3t, 3t + 1 and 3t + 2, anticlockwise. Points are snapped to an integer
lattice (0.06 mm on a 1 km site), on which "left or right of an edge" is exact.
"""

from typing import NamedTuple

import numpy as np

from opengf_lib.geometry.jit import jit, jit_inline
from opengf_lib.geometry.ordering import compute_morton_keys

LATTICE = 2**24
FRAME = 2**29  # a bounding square with this half-side encloses all points, and products still fit in 64 bits


class Mesh(NamedTuple):
    """An incremental triangulation. The last four points are the vertices of the frame, a bounding square."""

    lattice: np.ndarray  # (points + 4, 2)
    origin: np.ndarray  # the start vertex of each half-edge
    twin: np.ndarray  # the opposite half-edge in the neighbouring triangle, or -1
    modified_at: np.ndarray  # for each triangle, the triangle count just after it last changed
    size: np.ndarray  # shape (1,): the number of triangles in use
    flip_stack: np.ndarray  # the triangles whose first edge may need a flip


def to_lattice(xy: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Snap `xy` to the lattice that spans `low` to `high`. Distant positions are clipped to stay inside the frame."""
    step = 2.0 ** np.ceil(np.log2(max(*(high - low)[:2], 1.0))) / LATTICE
    lattice = np.empty((len(xy), 2), np.int32)
    for axis in (0, 1):
        lattice[:, axis] = np.rint((xy[:, axis] - low[axis]) / step).clip(-FRAME // 2, FRAME // 2)
    return lattice


def allocate_mesh(lattice: np.ndarray) -> Mesh:
    """Return a mesh of the frame's two triangles, with capacity for every point of `lattice`."""
    count = len(lattice)
    capacity = 2 * count + 2
    frame = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.int32) * FRAME
    origin, twin = np.empty(3 * capacity, np.int32), np.empty(3 * capacity, np.int32)
    origin[:6] = count + np.array([0, 1, 2, 0, 2, 3])
    twin[:6] = [-1, -1, 3, 2, -1, -1]
    stack = np.empty(count + 4, np.int32)
    return Mesh(np.concatenate([lattice, frame]), origin, twin, np.zeros(capacity, np.int32), np.array([2]), stack)


def triangulate_points(lattice: np.ndarray) -> Mesh:
    """Triangulate all points. Of those with equal positions, the first is used."""
    mesh = allocate_mesh(lattice)
    keys = compute_morton_keys(lattice)
    order = np.argsort(keys, kind="stable")
    order = order[np.r_[True, np.diff(keys[order]) > 0]]
    # Coarse to fine along the Morton curve: walks stay short, and no insertion flips a long fan of slivers.
    for stride in (4096, 256, 16, 1):
        insert_points(mesh, order[::stride].copy())
    return mesh


def list_triangles(mesh: Mesh) -> np.ndarray:
    """Return the (n, 3) vertex indices of the triangles without a frame vertex."""
    vertices = mesh.origin[: 3 * mesh.size[0]].reshape(-1, 3)
    return vertices[(vertices < len(mesh.lattice) - 4).all(axis=1)]


@jit_inline
def _get_next_edge(edge: int) -> int:
    return edge - 2 if edge % 3 == 2 else edge + 1


@jit_inline
def _compute_orientation(lattice: np.ndarray, start: int, end: int, x: int, y: int) -> np.int64:
    """Return twice the signed area of `start`, `end` and (x, y): positive if (x, y) is left of the edge."""
    ax, ay = np.int64(lattice[start, 0]) - x, np.int64(lattice[start, 1]) - y
    return ax * (np.int64(lattice[end, 1]) - y) - ay * (np.int64(lattice[end, 0]) - x)


@jit_inline
def _is_in_circumcircle(lattice: np.ndarray, a: int, b: int, c: int, x: int, y: int) -> bool:
    """Test whether (x, y) is inside circle a, b, c by more than the rounding error, so that flips cannot cycle."""
    ax, ay = float(lattice[a, 0] - x), float(lattice[a, 1] - y)
    bx, by = float(lattice[b, 0] - x), float(lattice[b, 1] - y)
    cx, cy = float(lattice[c, 0] - x), float(lattice[c, 1] - y)
    first = (ax * ax + ay * ay) * _compute_orientation(lattice, b, c, x, y)
    second = (bx * bx + by * by) * _compute_orientation(lattice, c, a, x, y)
    third = (cx * cx + cy * cy) * _compute_orientation(lattice, a, b, x, y)
    return first + second + third > 1e-15 * (abs(first) + abs(second) + abs(third))


@jit_inline
def locate_triangle(mesh: Mesh, x: int, y: int, triangle: int) -> int:
    """Walk from `triangle` to the triangle that contains (x, y), and return it."""
    while True:
        edge = 3 * triangle
        a, b, c = mesh.origin[edge], mesh.origin[edge + 1], mesh.origin[edge + 2]
        if _compute_orientation(mesh.lattice, a, b, x, y) < 0:
            triangle = mesh.twin[edge] // 3
        elif _compute_orientation(mesh.lattice, b, c, x, y) < 0:
            triangle = mesh.twin[edge + 1] // 3
        elif _compute_orientation(mesh.lattice, c, a, x, y) < 0:
            triangle = mesh.twin[edge + 2] // 3
        else:
            return triangle


@jit_inline
def _set_triangle(mesh: Mesh, triangle: int, a: int, b: int, apex: int, outer: int) -> None:
    """Write (a, b, apex), whose first half-edge is the twin of `outer`."""
    edge = 3 * triangle
    mesh.origin[edge], mesh.origin[edge + 1], mesh.origin[edge + 2] = a, b, apex
    mesh.twin[edge] = outer
    mesh.modified_at[triangle] = mesh.size[0]
    if outer >= 0:
        mesh.twin[outer] = edge


@jit_inline
def _link_triangles(mesh: Mesh, triangle: int, next_triangle: int) -> None:
    """Link two triangles that are consecutive, anticlockwise, around their apex."""
    mesh.twin[3 * triangle + 1], mesh.twin[3 * next_triangle + 2] = 3 * next_triangle + 2, 3 * triangle + 1


@jit_inline
def insert_point(mesh: Mesh, point: int, triangle: int) -> None:
    """Split `triangle` at `point`, then flip edges until every circumcircle is empty again."""
    lattice, origin, twin, flip_stack = mesh.lattice, mesh.origin, mesh.twin, mesh.flip_stack
    x, y = np.int64(lattice[point, 0]), np.int64(lattice[point, 1])
    edge = 3 * triangle
    a, b, c = origin[edge], origin[edge + 1], origin[edge + 2]
    for vertex in (a, b, c):
        if lattice[vertex, 0] == x and lattice[vertex, 1] == y:
            return
    second, third = mesh.size[0], mesh.size[0] + 1
    mesh.size[0] += 2
    _set_triangle(mesh, second, b, c, point, twin[edge + 1])
    _set_triangle(mesh, third, c, a, point, twin[edge + 2])
    _set_triangle(mesh, triangle, a, b, point, twin[edge])
    _link_triangles(mesh, triangle, second)
    _link_triangles(mesh, second, third)
    _link_triangles(mesh, third, triangle)
    flip_stack[0], flip_stack[1], flip_stack[2] = triangle, second, third
    stack_size = 3
    while stack_size:
        current = flip_stack[stack_size - 1]
        a, b, twin_edge = origin[3 * current], origin[3 * current + 1], twin[3 * current]
        if twin_edge < 0:
            stack_size -= 1
            continue
        from_a = _get_next_edge(twin_edge)
        to_b, neighbour = _get_next_edge(from_a), twin_edge // 3
        opposite = origin[to_b]
        if _compute_orientation(lattice, a, b, x, y) == 0 or _is_in_circumcircle(lattice, b, a, opposite, x, y):
            outer_a, outer_b, next_triangle = twin[from_a], twin[to_b], twin[3 * current + 1] // 3
            _set_triangle(mesh, current, a, opposite, point, outer_a)
            _set_triangle(mesh, neighbour, opposite, b, point, outer_b)
            _link_triangles(mesh, current, neighbour)
            _link_triangles(mesh, neighbour, next_triangle)
            flip_stack[stack_size] = neighbour
            stack_size += 1
        else:
            stack_size -= 1


@jit
def insert_points(mesh: Mesh, points: np.ndarray) -> None:
    """Insert points in the given order, each walk starting where the last one ended."""
    triangle = 0
    for point in points:
        triangle = locate_triangle(mesh, mesh.lattice[point, 0], mesh.lattice[point, 1], triangle)
        insert_point(mesh, point, triangle)


@jit
def interpolate_heights(mesh: Mesh, heights: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Interpolate `heights` linearly at `queries`, NaN outside the hull. Spatially sorted queries are fastest."""
    result, triangle = np.full(len(queries), np.nan), 0
    for i in range(len(queries)):
        x, y = np.int64(queries[i, 0]), np.int64(queries[i, 1])
        triangle = locate_triangle(mesh, x, y, triangle)
        weight_sum = weighted_sum = 0.0
        for edge in range(3 * triangle, 3 * triangle + 3):
            # A vertex's barycentric weight is the opposite area. On the hull itself, a frame vertex has weight 0.
            vertex, start = mesh.origin[edge], _get_next_edge(edge)
            weight = _compute_orientation(mesh.lattice, mesh.origin[start], mesh.origin[_get_next_edge(start)], x, y)
            if weight:
                weight_sum += weight
                weighted_sum += weight * (heights[vertex] if vertex < len(heights) else np.nan)
        result[i] = weighted_sum / weight_sum
    return result
