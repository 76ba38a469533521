"""Difficulty measures of a site, computed from its reference labels and never from a prediction."""

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial import KDTree

from opengf_lib.cloud import NON_GROUND, PointCloud
from opengf_lib.errors import require_between
from opengf_lib.geometry.grid import (
    build_aligned_grid,
    build_grid,
    compute_bounds,
    compute_cell_indices,
    rasterise_minimum,
)
from opengf_lib.terrain import Terrain, height_above_ground

LOW_OBJECT_HEIGHTS = (0.2, 1.5)  # metres above the terrain
SMOOTHING_SIGMA = 3.0  # Gaussian sigma in metres; roughness measures features up to a few times this width
ROOF_HEIGHT = 2.0  # metres


def describe_squares(cloud: PointCloud, size: float) -> pd.DataFrame:
    """Compute difficulty measures for each complete square of `size` metres (5 to 5000) that has ground.

    Parameters
    ----------
    cloud : PointCloud, labelled
    size : float, metres

    Returns
    -------
    pandas.DataFrame
        `east`, `north`: the centre. `roughness`: RMS of the high-pass filtered DTM (m). `slope`: mean slope (degrees).
        `no_ground`: percent of points that are not ground. `low_objects`: percent that are objects 0.2 to 1.5 m high.
        A cloud smaller than `size` is one square.
    """
    require_between(5, 5000, integer=True, area_size=size)
    low, high = compute_bounds(cloud.xyz)
    size = int(np.clip((high - low)[:2].min(), 2, size))
    terrain = Terrain(cloud.xyz[cloud.ground])
    dtm = terrain.to_raster(build_grid(low, high, 1.0), extend=True)
    rows, columns = dtm.shape[0] // size, dtm.shape[1] // size
    squares = build_grid(low, high, size)
    cells = compute_cell_indices(squares, cloud.xyz)
    heights = cloud.xyz[:, 2] - terrain.interpolate_heights(cloud.xyz, extend=True)

    def average_pixels(raster: np.ndarray) -> np.ndarray:
        return raster[: rows * size, : columns * size].reshape(rows, size, columns, size).mean(axis=(1, 3)).ravel()

    def count_points(mask: np.ndarray) -> np.ndarray:
        return np.bincount(cells, mask, squares.rows * squares.columns).reshape(squares.shape)[:rows, :columns].ravel()

    point_counts = count_points(np.ones(len(cloud))).clip(1)
    ground_counts = count_points(cloud.ground)
    low_objects = (cloud.classes == NON_GROUND) & (heights > LOW_OBJECT_HEIGHTS[0]) & (heights < LOW_OBJECT_HEIGHTS[1])
    centres = squares.compute_centres(*np.indices((rows, columns)).reshape(2, -1))
    table = pd.DataFrame(centres, columns=["east", "north"]).assign(
        roughness=np.sqrt(average_pixels((dtm - ndimage.gaussian_filter(dtm, SMOOTHING_SIGMA, mode="nearest")) ** 2)),
        slope=average_pixels(np.degrees(np.arctan(np.hypot(*np.gradient(dtm))))),
        no_ground=100 * (1 - ground_counts / point_counts),
        low_objects=100 * count_points(low_objects) / point_counts,
    )
    # Sparser squares are mostly water or outside the survey.
    return table[(ground_counts >= 3) & (point_counts >= np.median(point_counts) / 2)]


def compute_roof_spans(cloud: PointCloud) -> np.ndarray:
    """Return the diameter (m) of the ground-free circle around each point over 2 m high; NaN for other points.

    At the centre of a roof it equals the roof's width. For trees it rarely exceeds 10 m, because pulses penetrate them.

    Parameters
    ----------
    cloud : PointCloud, labelled
    """
    spans = np.full(len(cloud), np.nan)
    if not cloud.ground.any():  # a window inside one roof: height and width are undefined
        return spans
    elevated = (cloud.classes == NON_GROUND) & (height_above_ground(cloud.xyz, cloud.ground) > ROOF_HEIGHT)
    spans[elevated] = 2 * KDTree(cloud.xyz[cloud.ground, :2]).query(cloud.xyz[elevated, :2], workers=-1)[0]
    return spans


def detect_facades(cloud: PointCloud, building: np.ndarray) -> np.ndarray:
    """Return a mask of the `building` points that lie at least 2 m below the highest one in their 1 m cell.

    Parameters
    ----------
    cloud : PointCloud
    building : (n,) bool array
    """
    grid = build_aligned_grid(cloud.xyz, 1.0)
    cells = compute_cell_indices(grid, cloud.xyz)
    top = -rasterise_minimum(grid, cells[building], -cloud.xyz[building]).ravel()
    return building & (cloud.xyz[:, 2] <= top[cells] - 2)
