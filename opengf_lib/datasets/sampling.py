"""Subsampling of clouds to equal density or equal area."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.recipe import AREA_CELL, assign_cells, compute_occupied_area
from opengf_lib.errors import require_between
from opengf_lib.geometry.subsample import compute_voxel_means


def compute_density(cloud: PointCloud) -> float:
    """Return the points per square metre of occupied area.

    Parameters
    ----------
    cloud : PointCloud
    """
    return len(cloud) / compute_occupied_area(cloud)


def thin_cloud(cloud: PointCloud, points_per_m2: float, seed: int = 0) -> PointCloud:
    """Subsample uniformly to `points_per_m2`, independently of the labels. A sparser cloud is unchanged.

    Parameters
    ----------
    cloud : PointCloud
    points_per_m2 : float
    seed : int
    """
    require_between(0.001, np.inf, density=points_per_m2)

    def sample_points(cloud: PointCloud) -> PointCloud:
        count = max(round(points_per_m2 * compute_occupied_area(cloud)), 1)
        return cloud[np.sort(np.random.default_rng(seed).permutation(len(cloud))[:count])]

    return cloud.derive(["thinned", float(points_per_m2), int(seed)], sample_points)


def crop_equal_areas(clouds: Sequence[PointCloud], site_hectares: Sequence[float], hectares: float) -> list[PointCloud]:
    """Crop the centres of `clouds` to `hectares` in total, divided as equally as their `site_hectares` allow.

    Parameters
    ----------
    clouds : sequence of PointCloud
    site_hectares : sequence of float
        The area of each cloud.
    hectares : float
    """
    areas = [round(area * 1e4) for area in site_hectares]
    remaining_area = float(round(hectares * 1e4))
    crops = {}
    for rank, index in enumerate(np.argsort(areas, kind="stable")):  # larger sites cover the deficit of smaller ones
        crop_area = min(areas[index], remaining_area / (len(clouds) - rank))
        cell_count = max(round(crop_area / AREA_CELL**2), 1)
        crops[index] = clouds[index].derive(["middle", cell_count], partial(_crop_centre, cell_count=cell_count))
        remaining_area -= crop_area
    return [crops[index] for index in range(len(clouds))]


def _crop_centre(cloud: PointCloud, cell_count: int) -> PointCloud:
    cells = assign_cells(cloud, AREA_CELL)
    centres = compute_voxel_means(cloud.xyz[:, :2], cells)
    by_distance = abs(centres - np.median(centres, axis=0)).max(axis=1).argsort(kind="stable")
    return cloud[np.isin(cells, by_distance[:cell_count])]
