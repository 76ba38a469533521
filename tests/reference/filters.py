"""Reference implementations of MCC and CSF in plain NumPy, which share no code with the library."""

import numpy as np
from scipy import ndimage
from scipy.interpolate import RBFInterpolator


def mcc(xyz, spacing=1.5, threshold=0.3):
    """Return the ground mask of points with distinct x and y."""
    low, extent = xyz[:, :2].min(axis=0), np.ptp(xyz[:, :2], axis=0)
    ground = np.ones(len(xyz), bool)
    for scale, increment, min_removed_fraction in [(0.5, 0, 0.01), (1, 0.1, 0.001), (1.5, 0.2, 0.0001)]:
        cell = scale * spacing
        shape = np.ceil(extent / cell + 1).astype(int)
        count_at_rebuild = np.inf
        for _ in range(100):
            indices = np.flatnonzero(ground)
            if len(indices) <= 0.99 * count_at_rebuild:
                count_at_rebuild = len(indices)
            position = (xyz[indices, :2] - low + (shape * cell - extent) / 2) / cell
            surface = _interpolate_surface(position, xyz[indices, 2], shape, count_at_rebuild)
            smooth = ndimage.uniform_filter(surface, 3, mode="constant")
            smooth /= ndimage.uniform_filter(np.ones(shape), 3, mode="constant")
            above = xyz[indices, 2] > smooth[tuple(position.astype(int).T)] + threshold + increment
            ground[indices[above]] = False
            if above.mean() < min_removed_fraction:
                break
    return ground


def _interpolate_surface(position, z, shape, count_at_rebuild):
    counts = np.clip((shape / np.sqrt(shape.prod() / (count_at_rebuild // 12))).astype(int), 1, shape)
    centres = np.indices(shape).reshape(2, -1).T + 0.5
    point_regions, cell_regions = (position * counts / shape).astype(int), centres * counts // shape
    surface = np.empty(len(centres))
    for region in np.ndindex(*counts):
        ring = abs(point_regions - region).max(axis=1)
        distance = np.hypot(*(position - (np.array(region) + 0.5) * shape / counts).T)
        pool = np.flatnonzero(ring <= np.sort(ring)[11])
        used = pool[np.lexsort([distance[pool], ring[pool] > 0])][: np.clip((ring == 0).sum(), 12, 64)]
        cells = (cell_regions == region).all(axis=1)
        surface[cells] = RBFInterpolator(position[used], z[used], kernel="thin_plate_spline")(centres[cells])
    return surface.reshape(shape)


def simulate_cloth(collision, steps, rigidness):
    """Return the inverted cloth's heights, updating one node at a time."""
    near = [(-1, -1), (-1, 0), (-1, 1), (0, -1), (1, -1), (1, 0), (0, 1), (1, 1)]
    height, previous, free = np.zeros(collision.shape), np.zeros(collision.shape), np.ones(collision.shape, bool)
    for _ in range(steps):
        height, previous = height + free * (0.99 * (height - previous) - 0.2 * 0.65**4), height
        for node in np.ndindex(*collision.shape):
            for dx, dy in near + [(2 * dx, 2 * dy) for dx, dy in near]:
                other = node[0] + dy, node[1] + dx
                if 0 <= other[0] < collision.shape[0] and 0 <= other[1] < collision.shape[1]:
                    stiffness = (1 - 0.4**rigidness) / 2 if free[node] and free[other] else 1 - 0.7**rigidness
                    shift = stiffness * (height[other] - height[node])
                    height[node] += shift * free[node]
                    height[other] -= shift * free[other]
        free &= height >= collision
        height = np.maximum(height, collision)
    return height
