"""Nearest-neighbour search."""

from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from opengf_lib.geometry.grid import compute_bounds
from opengf_lib.geometry.jit import jit

BLOCK_SIZE = 64  # consecutive points that share a bounding box


class BlockKDTree(KDTree):
    """A k-d tree that also answers vertical column queries, from the bounding boxes of blocks of points."""

    @cached_property
    def block_bounds(self) -> np.ndarray:
        return _compute_block_bounds(self.data)

    def query_column(self, centre: np.ndarray, half_side: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the points in a square column, and their squared distances from `centre`.

        It is fast on points sorted by voxel. Unlike SciPy's range query, it releases the GIL for prefetch threads.
        """
        return _scan_blocks(self.data, self.block_bounds, *map(float, centre), half_side)


def build_kdtree(points: np.ndarray) -> BlockKDTree:
    """Build a k-d tree with midpoint splits, which takes half the time of median splits and is as fast on lidar."""
    return BlockKDTree(points, balanced_tree=False, compact_nodes=False)


def query_nearest(tree: KDTree, queries: np.ndarray, count: int = 1) -> np.ndarray:
    """Return the (queries, count) indices of the nearest points, nearest first, repeated if there are too few."""
    available_count = min(count, tree.n)
    workers = -1 if len(queries) > 50_000 else 1  # threads cost more than they save on a few queries
    indices = tree.query(queries, k=available_count, workers=workers)[1].reshape(len(queries), available_count)
    return indices if available_count == count else indices[:, np.arange(count) % available_count]


def query_radius(tree: KDTree, centre: np.ndarray, radius: float) -> np.ndarray:
    """Return the indices of the points within `radius` of `centre`."""
    return np.array(tree.query_ball_point(centre, radius, return_sorted=False), dtype=np.intp)


def query_large_knn(tree: BlockKDTree, centre: np.ndarray, count: int) -> np.ndarray:
    """Return the sorted indices of the `count` nearest points. For thousands, a column query is faster than a heap."""
    if count >= tree.n:
        return np.arange(tree.n)
    sample_size = min(count, 64)
    radius = tree.query(centre, k=[sample_size])[0][0] * (count / sample_size) ** 0.5 + 1e-6  # exact on a plane
    while True:
        indices, squared = tree.query_column(centre, radius)
        if len(indices) < count:
            radius *= 1.5
            continue
        limit = np.partition(squared, count - 1)[count - 1]
        if limit > radius**2:
            radius = limit**0.5 + 1e-6
        else:
            selected = squared < limit
            selected[np.flatnonzero(squared == limit)[: count - np.count_nonzero(selected)]] = True
            return indices[selected]


def query_square(tree: BlockKDTree, centre: np.ndarray, side: float) -> np.ndarray:
    """Return the sorted indices of the points whose x and y lie in a square of `side` metres around `centre`."""
    return tree.query_column(centre, side / 2)[0]


@jit
def _compute_block_bounds(points: np.ndarray) -> np.ndarray:
    """Return the minimum x and y and the maximum x and y of each block of `points`: (4, blocks)."""
    result = np.empty((4, -(-len(points) // BLOCK_SIZE)))
    for block in range(result.shape[1]):
        low, high = compute_bounds(points[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE])
        result[0, block], result[1, block], result[2, block], result[3, block] = low[0], low[1], high[0], high[1]
    return result


@jit
def _scan_blocks(
    points: np.ndarray, boxes: np.ndarray, x: float, y: float, z: float, half_side: float
) -> tuple[np.ndarray, np.ndarray]:
    west, south, east, north = boxes[0], boxes[1], boxes[2], boxes[3]
    blocks = np.flatnonzero(np.maximum(np.maximum(west - x, x - east), np.maximum(south - y, y - north)) <= half_side)
    indices, squared = np.empty(len(blocks) * BLOCK_SIZE, np.intp), np.empty(len(blocks) * BLOCK_SIZE)
    count = 0
    for block in blocks:
        start = int(block) * BLOCK_SIZE
        for index in range(np.uint64(start), np.uint64(min(start + BLOCK_SIZE, len(points)))):
            dx, dy, dz = points[index, 0] - x, points[index, 1] - y, points[index, 2] - z
            if max(abs(dx), abs(dy)) <= half_side:
                indices[count], squared[count] = index, dx * dx + dy * dy + dz * dz
                count += 1
    return indices[:count], squared[:count]
