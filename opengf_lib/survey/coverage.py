"""Detection of the areas that a survey's existing classes leave without ground, which a filter must classify."""

import numpy as np

from opengf_lib.survey.classes import BATHYMETRIC_BOTTOM, OVERLAP, PRESERVED, TERRAIN, UNLABELLED, WATER
from opengf_lib.survey.tiles import sort_by_cell

MIN_COVER_RADIUS, COVER_NEIGHBOURS = 2.0, 48  # metres; in sparse data, the radius that holds this many points
MIN_TERRAIN_FRACTION = 0.005  # of the unlabelled points; below it a cell or a file counts as unclassified
MIN_CELL_POINTS, MIN_GAP_CELLS = 10, 6  # smaller gaps occur randomly, and are interpolated
MIN_WALL_HEIGHT = 2.0  # metres
NEIGHBOUR_OFFSETS = np.array([(column << 32) + row for column in (-1, 0, 1) for row in (-1, 0, 1)])


def find_uncovered_overlap(xyz: np.ndarray, overlap_mask: np.ndarray) -> np.ndarray:
    """Return a mask, over the overlap points, of those in a disc that holds no other point."""
    from opengf_lib.geometry.kdtree import build_kdtree  # SciPy loads slowly, and most surveys have no overlap

    xy = xyz[overlap_mask, :2]
    distances, _ = build_kdtree(xy).query(xy[:: len(xy) // 1000 + 1], [COVER_NEIGHBOURS])
    radius = max(MIN_COVER_RADIUS, np.median(distances))
    other_tree = build_kdtree(xyz[~overlap_mask, :2])
    centre_tree = build_kdtree(xy[np.isinf(other_tree.query(xy, distance_upper_bound=radius)[0])])
    return np.isfinite(centre_tree.query(xy, distance_upper_bound=radius)[0])


class Coverage:
    """Class counts and heights on square cells of `cell_size` metres, accumulated chunk by chunk."""

    def __init__(self, cell_size: float) -> None:
        self.cell_size = cell_size
        self.parts: list[tuple[np.ndarray, ...]] = []
        self.bottom_keys = np.empty(0, np.int64)  # the cells with a bathymetric bottom

    def compute_keys(self, xyz: np.ndarray) -> np.ndarray:
        """Return the key of each point's cell."""
        return np.floor(xyz[:, :2] / self.cell_size).astype(np.int64) @ [1 << 32, 1]

    def add_points(self, xyz: np.ndarray, classes: np.ndarray, roles: np.ndarray) -> np.ndarray:
        """Add points with their classes and roles, and return one point of each occupied cell."""
        order, starts, _ = sort_by_cell(xyz, self.cell_size)
        terrain = roles == TERRAIN
        unlabelled = (roles == UNLABELLED) | (roles == OVERLAP)
        bottom = terrain & (classes == BATHYMETRIC_BOTTOM)
        if bottom.any():
            self.bottom_keys = np.union1d(self.bottom_keys, self.compute_keys(xyz[bottom]))
        masks = terrain, unlabelled, roles == PRESERVED
        counts = [np.add.reduceat(mask[order], starts, dtype=np.int32) for mask in masks]
        min_z = np.minimum.reduceat(xyz[order, 2], starts)
        max_z = np.maximum.reduceat(np.where(terrain & (classes != WATER), xyz[:, 2], -np.inf)[order], starts)
        samples = xyz[order[starts]]
        self.parts.append((self.compute_keys(samples), *counts, min_z, max_z))
        return samples

    def find_gaps(self) -> np.ndarray:
        """Return the keys of the cells in and next to unclassified areas. An area enclosed by walls is a roof."""
        all_keys, *counts, all_min_z, all_max_z = map(np.concatenate, zip(*self.parts, strict=True))
        keys, inverse = np.unique(all_keys, return_inverse=True)
        terrain, unlabelled, preserved = (np.bincount(inverse, values) for values in counts)
        is_gap = (unlabelled >= np.maximum(MIN_CELL_POINTS, preserved)) & (terrain < MIN_TERRAIN_FRACTION * unlabelled)
        if is_gap.sum() < MIN_GAP_CELLS:
            return keys[:0]
        from scipy.sparse import coo_array, csgraph

        min_z, max_z = np.full(len(keys), np.inf), np.full(len(keys), -np.inf)
        np.minimum.at(min_z, inverse, all_min_z)
        np.maximum.at(max_z, inverse, all_max_z)
        adjacent = keys[is_gap, None] + NEIGHBOUR_OFFSETS
        row, column = np.nonzero(np.isin(adjacent, keys))
        cell = np.flatnonzero(is_gap)[row]
        neighbour = np.searchsorted(keys, adjacent[row, column])
        is_interior = is_gap[neighbour]
        graph = coo_array(
            (np.ones(is_interior.sum()), (cell[is_interior], neighbour[is_interior])), (len(keys), len(keys))
        )
        component = csgraph.connected_components(graph, directed=False)[1]
        is_border = ~is_interior & np.isfinite(max_z[neighbour])
        # A component is a roof if it has over twice as many wall edges as level edges.
        votes = is_border * np.where(min_z[cell] > max_z[neighbour] + MIN_WALL_HEIGHT, 1, -2)
        is_unclassified = (np.bincount(component[cell], votes, len(keys)) <= 0)[component]
        is_unclassified &= np.bincount(component)[component] >= MIN_GAP_CELLS
        return np.unique(keys[neighbour[is_unclassified[cell]]])
