"""Summaries of whole sites. They are stored, so that a notebook can show them without downloading the sites."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from opengf_lib.cache import Key
from opengf_lib.cloud import OUTLIER, PointCloud
from opengf_lib.datasets.recipe import statistics
from opengf_lib.geometry.grid import compute_bounds
from opengf_lib.methods import METHODS, list_source_modules
from opengf_lib.stored import Result
from opengf_lib.study.evaluator import unpack_mask
from opengf_lib.study.notebook import Run


def get_statistics(run: Run, clouds: Iterable[PointCloud]) -> pd.DataFrame:
    """Return `statistics(clouds)`, from stored or cached rows where they exist.

    Parameters
    ----------
    run : Run
    clouds : iterable of PointCloud

    Returns
    -------
    DataFrame
        One row per cloud, with its area, density and class counts.
    """

    def compute_statistics(cloud: PointCloud) -> Result:
        return Result(statistics([cloud]).to_dict("records"))

    rows = []
    for cloud in clouds:
        key = Key("statistics", {"cloud": cloud}, [statistics.__module__])
        result = run.cache.get_publishable(key, partial(compute_statistics, cloud))
        rows.append(result.rows[0] | {"site": cloud.name})
    return pd.DataFrame(rows)


def get_crop_extent(run: Run, method: str, settings: dict[str, Any], cloud: PointCloud) -> float:
    """Return the median width in metres of a network's crops of `cloud`, stored or cached if possible.

    Parameters
    ----------
    run : Run
    method : str
        A point network's name in METHODS.
    settings : dict
        The network's constructor arguments.
    cloud : PointCloud
    """
    from opengf_lib.training.crops import measure_crop_extent

    def compute_extent() -> Result:
        return Result([{"extent": measure_crop_extent(METHODS[method].load()(**settings), cloud.xyz)}])

    key = Key("crop_extents", {"method": method, "settings": settings, "cloud": cloud}, list_source_modules(method))
    return run.cache.get_publishable(key, compute_extent).rows[0]["extent"]


def get_window_mask(run: Run, cloud: PointCloud, window: PointCloud) -> np.ndarray:
    """Return the mask of the points of `cloud` that are in `window`, stored or cached if possible.

    Parameters
    ----------
    run : Run
    cloud : PointCloud
    window : PointCloud
        A square of the same site, without outliers.
    """
    if window is cloud:
        return np.ones(len(cloud), bool)

    def compute_mask() -> Result:
        low, high = compute_bounds(window.xyz)
        in_bounds = ((cloud.xyz >= low) & (cloud.xyz <= high))[:, :2].all(axis=1)
        mask = in_bounds & (cloud.classes != OUTLIER)
        return Result([{"points": len(cloud), "window_points": int(mask.sum())}], {"mask": np.packbits(mask)})

    key = Key("window_masks", {"cloud": cloud, "window": window}, [__name__])
    result = run.cache.get_publishable(key, compute_mask)
    return unpack_mask(result.arrays["mask"], result.rows[0]["points"])
