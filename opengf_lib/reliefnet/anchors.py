"""Anchors, the lowest point of each 1 m cell, and planes fitted to neighbouring anchors.

An anchor raster has shape (rows, columns, 3): the x and y offsets within the cell, and the height; NaN if empty.
"""

import numpy as np

from opengf_lib.geometry.jit import jit, jit_inline

SEARCH_RADIUS = 10  # cells: the limit of every neighbour search
_OFFSETS = np.mgrid[-SEARCH_RADIUS : SEARCH_RADIUS + 1, -SEARCH_RADIUS : SEARCH_RADIUS + 1].reshape(2, -1).T
_SQUARED_DISTANCES = np.square(_OFFSETS).sum(axis=1)
# The (row, column) offsets of the neighbouring cells, nearest first.
NEIGHBOUR_OFFSETS = _OFFSETS[np.argsort(_SQUARED_DISTANCES, kind="stable")][
    1 : (_SQUARED_DISTANCES <= SEARCH_RADIUS**2).sum()
]
NEIGHBOUR_DISTANCES = np.hypot(*NEIGHBOUR_OFFSETS.T)
PLANE_SUPPORT = (3.0, 7.0, 20.0)  # the total neighbour weight in the plane of each scale
HEIGHT, SLOPE_X, SLOPE_Y, RESIDUAL, RADIUS, SUPPORT = range(6)  # a plane's fields
RIDGE = 0.02  # regularises the slopes, so that collinear anchors do not tilt a plane sideways
LANES = 32  # cells whose planes are fitted together
_ZERO, _ONE = np.uint64(0), np.uint64(1)  # numba emits no wraparound check for an unsigned index


@jit
def rasterise_anchors(
    xyz: np.ndarray, rows: int, columns: int, origin: tuple[float, ...] = (0.0, 0.0, 0.0)
) -> np.ndarray:
    """Return the anchor raster with its corner at `origin`. Ties are broken by position, not by point order."""
    anchors = np.full((rows, columns, 3), np.nan, np.float32)
    for i in range(len(xyz)):
        x, y, z = xyz[i, 0] - origin[0], xyz[i, 1] - origin[1], np.float32(xyz[i, 2] - origin[2])
        row, column = int(y), int(x)
        dx, dy = np.float32(x - column), np.float32(y - row)
        lowest = anchors[row, column, 2]
        if not z >= lowest or (z == lowest and (dx, dy) < (anchors[row, column, 0], anchors[row, column, 1])):
            anchors[row, column, 0], anchors[row, column, 1], anchors[row, column, 2] = dx, dy, z
    return anchors


@jit
def find_nearest_occupied(values: np.ndarray, max_distance: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat index of each cell's nearest non-NaN cell, or -1 beyond `max_distance`, and its distance."""
    rows, columns = values.shape
    nearest = np.full((rows, columns), -1, np.int32)
    distances = np.zeros((rows, columns), np.float32)
    offset_count = (max_distance >= NEIGHBOUR_DISTANCES).sum()
    for row in range(rows):
        for column in range(columns):
            if not np.isnan(values[row, column]):
                nearest[row, column] = row * columns + column
                continue
            for k in range(offset_count):
                i, j = row + NEIGHBOUR_OFFSETS[k, 0], column + NEIGHBOUR_OFFSETS[k, 1]
                if 0 <= i < rows and 0 <= j < columns and not np.isnan(values[i, j]):
                    nearest[row, column] = i * columns + j
                    distances[row, column] = NEIGHBOUR_DISTANCES[k]
                    break
    return nearest, distances


def compute_ground_weights(logits: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return each anchor's weight in the plane fits: its squared ground probability, or 0 below probability 0.2."""
    weights = np.square(1 / (1 + np.exp(-logits.clip(-20, 20))))
    return weights * ((weights >= 0.04) & ~np.isnan(anchors[..., 2]))


def fit_planes(anchors: np.ndarray, weights: np.ndarray, cell_indices: np.ndarray) -> np.ndarray:
    """Return the planes of the occupied cells at the flat `cell_indices`, with shape (cells, scales, fields).

    Each is a weighted least-squares fit to the cell's neighbours, relative to its anchor, which is excluded.
    Neighbours enter at their exact positions, so a uniform slope leaves no residual. The rasters may have a crop axis.
    """
    return _fit_planes(anchors.reshape(-1, 3), weights.ravel(), *weights.shape[-2:], cell_indices)


@jit
def _fit_planes(
    anchors: np.ndarray, weights: np.ndarray, rows: int, columns: int, cell_indices: np.ndarray
) -> np.ndarray:
    """Gather each cell's neighbours into one of `LANES` lanes, so that the arithmetic is vectorised across cells."""
    planes = np.empty((len(cell_indices), len(PLANE_SUPPORT), 6), np.float32)
    flat_offsets = NEIGHBOUR_OFFSETS[:, 0] * columns + NEIGHBOUR_OFFSETS[:, 1]
    selected = np.empty(len(flat_offsets), np.uint64)
    neighbours = np.zeros((len(flat_offsets), 4 * LANES), np.float32)  # x, y, z and weight
    solutions = np.empty(4 * LANES, np.float32)
    for start in range(0, len(cell_indices), LANES):
        cells = cell_indices[start : start + LANES]
        moments = np.zeros(10 * LANES)
        cursors, supports = np.zeros(LANES, np.uint64), np.zeros(LANES)
        for scale, min_support in enumerate(PLANE_SUPPORT):
            max_count = _ZERO
            for lane, cell in enumerate(cells):
                row, column = cell // columns % rows, cell % columns
                is_interior = min(row, column, rows - 1 - row, columns - 1 - column) >= SEARCH_RADIUS
                k, support, count = cursors[lane], supports[lane], _ZERO
                while support < min_support and k < len(flat_offsets):
                    if is_interior or (
                        0 <= row + NEIGHBOUR_OFFSETS[k, 0] < rows and 0 <= column + NEIGHBOUR_OFFSETS[k, 1] < columns
                    ):
                        weight = weights[np.uint64(cell + flat_offsets[k])]
                        selected[count] = k
                        count += np.uint64(weight > 0)  # a branch here would be unpredictable
                        support += weight
                    k += _ONE
                cursors[lane], supports[lane] = k, support
                max_count = max(max_count, count)
                x0, y0, z0 = anchors[cell, 0], anchors[cell, 1], anchors[cell, 2]
                for i in range(count):
                    dy, dx = NEIGHBOUR_OFFSETS[selected[i], 0], NEIGHBOUR_OFFSETS[selected[i], 1]
                    other = np.uint64(cell + flat_offsets[selected[i]])
                    neighbours[i, lane] = np.float32(dx) + anchors[other, 0] - x0
                    neighbours[i, LANES + lane] = np.float32(dy) + anchors[other, 1] - y0
                    neighbours[i, 2 * LANES + lane] = anchors[other, 2] - z0
                    neighbours[i, 3 * LANES + lane] = weights[other]
                planes[start + lane, scale, RADIUS] = NEIGHBOUR_DISTANCES[k - _ONE]
                planes[start + lane, scale, SUPPORT] = min(support / min_support, 1.0)
            for i in range(max_count):
                _accumulate_moments(neighbours[i], moments)
            _solve_planes(moments, solutions)
            for lane, field in np.ndindex(len(cells), 4):
                planes[start + lane, scale, field] = solutions[field * LANES + lane]
    return planes


@jit_inline
def _accumulate_moments(neighbours: np.ndarray, moments: np.ndarray) -> None:
    """Add one neighbour per lane to the weighted moments 1, x, y, z, xx, xy, yy, xz, yz and zz, and zero its weight."""
    for i in range(LANES):
        x, y, z = np.float64(neighbours[i]), np.float64(neighbours[LANES + i]), np.float64(neighbours[2 * LANES + i])
        w = neighbours[3 * LANES + i] / (1 + x * x + y * y)
        neighbours[3 * LANES + i] = 0
        terms = w, w * x, w * y, w * z, w * x * x, w * x * y, w * y * y, w * x * z, w * y * z, w * z * z
        for k in range(len(terms)):
            moments[k * LANES + i] += terms[k]


@jit_inline
def _solve_planes(moments: np.ndarray, solutions: np.ndarray) -> None:
    """Write each lane's fields `HEIGHT` to `RESIDUAL` to `solutions`."""
    for i in range(LANES):
        inverse = 1 / (moments[i] + 1e-12)
        x, y, z = moments[LANES + i] * inverse, moments[2 * LANES + i] * inverse, moments[3 * LANES + i] * inverse
        xx = moments[4 * LANES + i] * inverse - x * x + RIDGE
        xy = moments[5 * LANES + i] * inverse - x * y
        yy = moments[6 * LANES + i] * inverse - y * y + RIDGE
        xz = moments[7 * LANES + i] * inverse - x * z
        yz = moments[8 * LANES + i] * inverse - y * z
        zz = moments[9 * LANES + i] * inverse - z * z
        determinant = xx * yy - xy * xy
        slope_x, slope_y = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
        variance = zz - slope_x * xz - slope_y * yz - RIDGE * (slope_x**2 + slope_y**2)
        solutions[HEIGHT * LANES + i] = z - slope_x * x - slope_y * y
        solutions[SLOPE_X * LANES + i], solutions[SLOPE_Y * LANES + i] = slope_x, slope_y
        solutions[RESIDUAL * LANES + i] = np.sqrt(max(variance, 0.0))
