"""OpenGF's nine scene types (Qin 2023, section 3.1.1)."""

from typing import NamedTuple

import numpy as np

from opengf_lib.cloud import NON_GROUND, PointCloud
from opengf_lib.geometry.grid import build_aligned_grid, compute_cell_indices, rasterise_minimum
from opengf_lib.terrain import Terrain

CELL_SIZE = 3.0  # metres


class SceneType(NamedTuple):
    terrain: str  # also the directory name in OpenGF's layout
    description: str


SCENES = {
    "S1": SceneType("Metropolis", "large roofs"),
    "S2": SceneType("Metropolis", "dense roofs"),
    "S3": SceneType("SmallCity", "flat town"),
    "S4": SceneType("SmallCity", "undulating town"),
    "S5": SceneType("SmallCity", "rugged town"),
    "S6": SceneType("Village", "scattered roofs"),
    "S7": SceneType("Mountain", "gentle, dense vegetation"),
    "S8": SceneType("Mountain", "steep, sparse vegetation"),
    "S9": SceneType("Mountain", "steep, dense vegetation"),
}


def describe_scene(cloud: PointCloud) -> dict[str, float]:
    """Return a labelled cloud's median slope (degrees), roof and tree cover (%) and largest roof (m²).

    A 3 m cell is covered if it has a point 2 m above the terrain. It is roof if all its points are that high
    and within 4 m of each other.

    Parameters
    ----------
    cloud : PointCloud, labelled
    """
    from scipy import ndimage

    cloud = cloud[cloud.ground | (cloud.classes == NON_GROUND)]
    grid = build_aligned_grid(cloud.xyz, CELL_SIZE)
    cells = compute_cell_indices(grid, cloud.xyz)
    dtm = Terrain(cloud.xyz[cloud.ground]).to_raster(grid, extend=True)
    min_height = rasterise_minimum(grid, cells, cloud.xyz) - dtm
    max_height = -rasterise_minimum(grid, cells, -cloud.xyz) - dtm
    occupied = ~np.isnan(min_height)
    roof = (min_height > 2) & (max_height - min_height < 4)
    roof_areas = np.bincount(ndimage.label(roof)[0].ravel(), minlength=2)[1:] * CELL_SIZE**2
    gradient = np.hypot(*np.gradient(np.pad(dtm, 1, "edge"), CELL_SIZE))[1:-1, 1:-1]
    return {
        "slope": float(np.degrees(np.arctan(np.median(gradient[occupied])))),
        "roof_percent": float(100 * roof.sum() / occupied.sum()),
        "tree_percent": float(100 * ((max_height > 2) & ~roof).sum() / occupied.sum()),
        "largest_roof_m2": float(roof_areas.max()),
    }


def suggest_scene(slope: float, roof_percent: float, tree_percent: float, largest_roof_m2: float) -> str:
    """Map the output of `describe_scene` to a scene type. This is a heuristic; the paper assigned types visually.

    Parameters
    ----------
    slope : float, degrees
    roof_percent, tree_percent, largest_roof_m2 : float

    Examples
    --------
    >>> suggest_scene(slope=28, roof_percent=0, tree_percent=90, largest_roof_m2=0)
    'S9'
    """
    if largest_roof_m2 > 5000:
        return "S1"
    if roof_percent > 15:
        return "S2"
    if roof_percent > 3 and tree_percent < 65:
        return "S3" if slope < 3 else "S4" if slope < 8 else "S5"
    if slope > 15:
        return "S9" if tree_percent > 65 else "S8"
    return "S7" if tree_percent > 65 else "S6"
