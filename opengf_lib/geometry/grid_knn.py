"""Exact neighbour lists inside a network's crop.

A subsampled crop is a thin sheet of evenly spaced points. Scanning the 2D grid cells around a query is several
times faster there than a k-d tree; for whole clouds of any density, use `kdtree`.
"""

import numpy as np

from opengf_lib.geometry.grid import Grid, compute_bounds, get_cell_index, group_by_cell
from opengf_lib.geometry.jit import jit, jit_fastmath, jit_inline

Point = tuple[float, float, float]
NO_NEIGHBOUR = -1  # pads the lists that have too few neighbours
MAX_RANK_SORT_SIZE = 96  # up to this many candidates, a rank sort is faster than `np.sort`


def query_knn(points: np.ndarray, queries: np.ndarray, count: int, radius: float = np.inf) -> np.ndarray:
    """Return the (queries, count) indices of the nearest points within `radius`, nearest first, padded with -1.

    >>> line = np.array([[0, 0, 0], [1, 0, 0], [5, 0, 0]])
    >>> query_knn(line, line[1:], 3, radius=4.5).tolist()
    [[1, 0, 2], [2, 1, -1]]
    """
    return _search_grid(_to_float32(points), _to_float32(queries), count, float(radius), True)


def query_ball(points: np.ndarray, queries: np.ndarray, count: int, radius: float) -> np.ndarray:
    """Return the lowest `count` indices of the points within `radius` of each query, padded with -1."""
    return _search_grid(_to_float32(points), _to_float32(queries), count, min(float(radius), 1e9), False)


@jit
def pad_neighbours(indices: np.ndarray) -> np.ndarray:
    """Replace each -1 by its row's first entry, in place, and return `indices`."""
    for i in range(len(indices)):
        for k in range(indices.shape[1]):
            indices[i, k] = indices[i, 0] if indices[i, k] == NO_NEIGHBOUR else indices[i, k]
    return indices


def sample_farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Return `count` indices by farthest point sampling, starting at index 0."""
    x, y, z = _to_float32(points.T)
    return _select_farthest(x, y, z, min(count, len(points)))


def _to_float32(points: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(points, dtype=np.float32)


@jit_fastmath
def _select_farthest(x: np.ndarray, y: np.ndarray, z: np.ndarray, count: int) -> np.ndarray:
    indices = np.zeros(count, np.int64)
    squared = np.full(len(x), 1e30, np.float32)
    bits = squared.view(np.int32)  # positive floats order as their bits do, and integer maxima vectorise
    for step in range(1, count):
        last_x, last_y, last_z = x[indices[step - 1]], y[indices[step - 1]], z[indices[step - 1]]
        for i in range(len(x)):
            squared[i] = min(squared[i], (x[i] - last_x) ** 2 + (y[i] - last_y) ** 2 + (z[i] - last_z) ** 2)
        max_bits, argmax = np.int32(0), np.int32(len(x))
        for i in range(len(x)):
            max_bits = max(max_bits, bits[i])
        for i in range(len(x)):
            argmax = min(argmax, np.int32(i if bits[i] == max_bits else len(x)))
        indices[step] = argmax
    return indices


@jit
def _sort_by_cell(grid: Grid, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cells = np.empty(len(points), np.int32)
    for i in range(len(points)):
        cells[i] = get_cell_index(grid, points[i, 0], points[i, 1])
    return group_by_cell(cells, grid.rows * grid.columns)


@jit_inline
def _scan_ball(
    grid: Grid,
    starts: np.ndarray,
    points: np.ndarray,
    query: Point,
    radius: float,
    hits: np.ndarray,
    squared: np.ndarray,
) -> int:
    """Write the indices and squared distances of the points within `radius` to the buffers; return their count."""
    x, y, z = query
    first, last = get_cell_index(grid, x - radius, y - radius), get_cell_index(grid, x + radius, y + radius)
    span = last % grid.columns - first % grid.columns + 1
    limit = np.float32(radius * radius)
    hit_count = np.uint32(0)
    for cell in range(first, last + 1, grid.columns):
        for index in range(np.uint32(starts[cell]), np.uint32(starts[cell + span])):
            squared_distance = (points[index, 0] - x) ** 2 + (points[index, 1] - y) ** 2 + (points[index, 2] - z) ** 2
            hits[hit_count], squared[hit_count] = index, squared_distance  # an unconditional write avoids a branch
            hit_count = np.uint32(hit_count + (squared_distance <= limit))
    return int(hit_count)


@jit_inline
def _sort_by_rank(keys: np.ndarray, hit_count: int, sorted_keys: np.ndarray) -> None:
    padded_count = (hit_count + 15) // 16 * 16  # a multiple of the SIMD width
    for i in range(hit_count, padded_count):
        keys[i] = 2**63 - 1
    for i in range(hit_count):
        rank, key = 0, keys[i]
        for j in range(padded_count):
            rank += keys[j] < key
        sorted_keys[rank] = key


@jit
def _search_grid(points: np.ndarray, queries: np.ndarray, count: int, radius: float, by_distance: bool) -> np.ndarray:
    low, high = compute_bounds(points)
    width, depth = high[0] - low[0], high[1] - low[1]
    cell = max(np.sqrt(2 * width * depth / len(points)), max(width, depth) / len(points), 1e-3)
    grid = Grid(low[0], low[1], cell, int(depth / cell) + 1, int(width / cell) + 1)
    order, starts = _sort_by_cell(grid, points)
    points = points[order]
    capacity = len(points) + 16
    hits, squared = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
    keys, sorted_keys = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    bits = squared.view(np.int32)
    result = np.full((len(queries), count), NO_NEIGHBOUR, np.int32)
    target_count = min(count, len(points))
    start_radius = cell if by_distance else radius
    for i in _sort_by_cell(grid, queries)[0]:  # in cell order, so one query's radius predicts the next
        query = queries[i, 0], queries[i, 1], queries[i, 2]
        scan_radius = min(start_radius, radius)
        hit_count = _scan_ball(grid, starts, points, query, scan_radius, hits, squared)
        while hit_count < target_count and scan_radius < radius:
            scan_radius = min(scan_radius * (1.3 if 2 * hit_count > target_count else 1.6), radius)
            hit_count = _scan_ball(grid, starts, points, query, scan_radius, hits, squared)
        for j in range(hit_count):
            keys[j] = np.int64(bits[j]) * by_distance << 32 | order[hits[j]]
        if hit_count <= MAX_RANK_SORT_SIZE:
            _sort_by_rank(keys, hit_count, sorted_keys)
        else:
            sorted_keys[:hit_count] = np.sort(keys[:hit_count])
        for j in range(min(hit_count, count)):
            result[i, j] = sorted_keys[j] & 0xFFFFFFFF
        if by_distance:  # the cap keeps an outlier's large radius from slowing the next queries
            estimate = scan_radius * np.sqrt((1.3 * count + 2) / (hit_count + 1))
            start_radius = max(min(estimate, 1.5 * start_radius), 0.1 * cell)
    return result
