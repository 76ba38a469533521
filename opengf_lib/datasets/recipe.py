"""The OpenGF recipe (Qin 2023, section 3): from a producer's classified tiles to a benchmark."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from opengf_lib.cloud import GROUND, NON_GROUND, OUTLIER, PointCloud
from opengf_lib.errors import require_between
from opengf_lib.geometry.grid import compute_bounds
from opengf_lib.geometry.subsample import compute_voxel_indices
from opengf_lib.io.points import NOISE_CLASSES

BLOCK_SIZE = 500.0  # metres
WATER_CELL = 5.0  # metres: water in a cell with a non-ground point is ambiguous
AREA_CELL = 5.0  # metres


def merge_classes(
    cloud: PointCloud,
    drop: Collection[int] = (12,),
    outliers: Collection[int] = NOISE_CLASSES,
    water: Collection[int] = (9,),
) -> PointCloud:
    """Map a producer's classes to OpenGF's three: outlier (0), non-ground (1) and ground (2, from class 2).

    Parameters
    ----------
    drop
        Classes to remove. Points flagged as overlap or withheld are removed too. All defaults are ASPRS codes.
    outliers
        Classes that become outliers.
    water
        Classes that become ground, but are removed in 5 m cells that contain a non-ground point.

    >>> xyz = [[0, 0, 0], [1, 0, 8], [2, 0, 0], [20, 0, 0], [30, 0, -9], [40, 0, 0]]
    >>> merge_classes(PointCloud(xyz, np.array([2, 5, 9, 9, 7, 12]))).labels.tolist()
    [2, 1, 2, 0]
    """
    class_map = np.full(256, NON_GROUND, np.uint8)
    class_map[[2, *water]] = GROUND
    class_map[list(outliers)] = OUTLIER
    labels = class_map[cloud.classes]
    keep_mask = ~np.isin(cloud.classes, list(drop))
    for flag in cloud.attributes.keys() & {"overlap", "withheld"}:
        keep_mask &= cloud.attributes[flag] == 0
    is_water = np.isin(cloud.classes, list(water))
    if is_water.any():
        cells = compute_voxel_indices(cloud.xyz * [1, 1, 0], WATER_CELL)
        keep_mask &= ~(is_water & np.isin(cells, cells[keep_mask & (labels == NON_GROUND)]))
    merged = replace(cloud, labels=labels)
    return merged if keep_mask.all() else merged[keep_mask]


def cut_blocks(cloud: PointCloud, size: float = BLOCK_SIZE) -> list[PointCloud]:
    """Partition `cloud` into disjoint squares of `size` metres, starting at its south-west corner.

    Parameters
    ----------
    cloud : PointCloud
    size : float, metres
    """
    require_between(1, np.inf, size=size)
    if not len(cloud):
        return []
    cells = assign_cells(cloud, size)
    order = np.argsort(cells, kind="stable")
    groups = np.split(order, np.cumsum(np.bincount(cells))[:-1])
    return [cloud[indices].with_name(f"{cloud.name}_{number}") for number, indices in enumerate(groups, 1)]


def choose_splits(scenes: Sequence[str], seed: int = 0) -> list[str]:
    """Return a split for each block's scene type in `scenes`, with one random validation block per type.

    A type with a single block has no validation block. Test sites must be separate, so none is sampled.

    Parameters
    ----------
    scenes : sequence of str
        S1 to S9.
    seed : int
    """
    rng = np.random.default_rng(seed)
    splits = ["train"] * len(scenes)
    for scene in sorted(set(scenes)):
        if len(blocks := np.flatnonzero(np.array(scenes) == scene)) > 1:
            splits[rng.choice(blocks)] = "validation"
    return splits


def compute_occupied_area(cloud: PointCloud, cell: float = AREA_CELL) -> float:
    """Return the area in square metres of the cells that contain a point."""
    return float(assign_cells(cloud, cell).max() + 1) * cell**2


def statistics(clouds: Iterable[PointCloud]) -> pd.DataFrame:
    """Return one row per cloud with its point count, area (ha), density (points/m²) and class counts.

    Parameters
    ----------
    clouds : iterable of PointCloud, labelled
    """
    rows = []
    for cloud in clouds:
        counts = np.bincount(cloud.classes, minlength=3)
        area = compute_occupied_area(cloud)
        rows.append(
            {
                "site": cloud.name,
                "points": len(cloud),
                "hectares": area / 1e4,
                "points_per_m2": len(cloud) / area,
                "ground": counts[GROUND],
                "non_ground": counts[NON_GROUND],
                "outliers": counts[OUTLIER],
                "ground_percent": 100 * counts[GROUND] / len(cloud),
            }
        )
    return pd.DataFrame(rows)


def assign_cells(cloud: PointCloud, size: float) -> np.ndarray:
    """Return each point's index among the occupied cells. The upper bound belongs to the last cell."""
    low, high = compute_bounds(cloud.xyz)
    return compute_voxel_indices(np.minimum(cloud.xyz - low, (high - low - 1e-6).clip(0)) * [1, 1, 0], size)
