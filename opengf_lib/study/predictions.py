"""Exchange with outside programs: write clouds without labels, and read their classified copies back."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from opengf_lib.cloud import PointCloud
from opengf_lib.errors import InputError
from opengf_lib.io.las import build_las, get_coordinates, read_las, write_las
from opengf_lib.io.points import GROUND, LAS_SUFFIXES

RESOLUTION = 0.001  # metres
MATCH_DISTANCE = 0.02  # metres: covers rounding or truncation to 1 cm on all three axes


def export_clouds(clouds: Iterable[PointCloud], directory: Path | str) -> list[Path]:
    """Write each cloud as a LAZ file without labels, for an outside program to classify.

    Every point has class 0 and is return 1 of 1. Coordinates are in metres, rounded to 1 mm, without a CRS.
    The points are sorted by position, so their order says nothing about their labels.

    Parameters
    ----------
    clouds : iterable of PointCloud
        A file is named after its cloud, in lower case: "Test I" becomes test_i.laz.
    directory : Path or str
        Created if necessary.

    Returns
    -------
    list of Path

    Raises
    ------
    InputError
        If a file exists, or two clouds get one file name. Nothing is written then.
    """
    targets: dict[Path, PointCloud] = {}
    for cloud in clouds:
        path = Path(directory).expanduser() / f"{_format_stem(cloud)}.laz"
        if path in targets:
            raise InputError(f"The clouds {targets[path].name!r} and {cloud.name!r} are both {path.name}. Rename one.")
        if existing_path := find_prediction_file(directory, cloud):
            raise InputError(f"{existing_path} exists, and is not overwritten. Delete it, or choose another directory.")
        targets[path] = cloud
    for path, cloud in targets.items():
        xyz = np.rint(cloud.xyz / RESOLUTION) * RESOLUTION
        write_las(path, build_las(xyz[np.lexsort(xyz.T[::-1])], np.zeros(len(xyz), np.uint8), RESOLUTION))
    return list(targets)


def find_prediction_file(directory: Path | str, cloud: PointCloud) -> Path | None:
    """Return the LAS or LAZ file with the cloud's exported name in any letter case, or None if there is none.

    Parameters
    ----------
    directory : Path or str
    cloud : PointCloud
        Only its name is used, so a deferred cloud is not loaded.

    Raises
    ------
    InputError
        If several files match.
    """
    names = [_format_stem(cloud) + suffix for suffix in LAS_SUFFIXES]
    paths = sorted(path for path in Path(directory).expanduser().glob("*") if path.name.lower() in names)
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} both match {cloud.name}. Keep one.")
    return paths[0] if paths else None


def read_predictions(directory: Path | str, cloud: PointCloud) -> np.ndarray:
    """Return the ground mask that an outside program gave to a cloud written by `export_clouds`.

    Each point takes the class of the file's nearest point, which must lie within 2 cm. The file may therefore be
    reordered or rounded to 1 cm, and may repeat points or have others. Of coincident points, a ground point wins.

    Parameters
    ----------
    directory : Path or str
        Holds the classified copy, as `find_prediction_file` names it. Class 2 is ground.
    cloud : PointCloud

    Returns
    -------
    (n,) bool array
        In the order of `cloud`.

    Raises
    ------
    InputError
        If the file is missing or damaged, has no point of class 2, or lacks a point of `cloud`.
    """
    path = find_prediction_file(directory, cloud)
    if path is None:
        raise InputError(f"{directory} has no {_format_stem(cloud)}.laz or .las, the predictions for {cloud.name}.")
    las = read_las(path)
    xyz, ground_mask = get_coordinates(las), np.asarray(las.classification) == GROUND
    if not ground_mask.any():
        raise InputError(f"{path} is not classified: expected ground points of class {GROUND}, found none.")
    ground_distance, other_distance = (
        KDTree(xyz[mask], balanced_tree=False).query(cloud.xyz, distance_upper_bound=MATCH_DISTANCE)[0]
        for mask in (ground_mask, ~ground_mask)
    )
    missing_xyz = cloud.xyz[np.isinf(ground_distance) & np.isinf(other_distance)]
    if len(missing_xyz):
        x, y, z = missing_xyz[0]
        raise InputError(
            f"{path} lacks {len(missing_xyz):,} of the {len(cloud):,} points of {cloud.name}, such as "
            f"x={x:.3f}, y={y:.3f}, z={z:.3f}. Keep every point and its coordinates, and export with the profile, "
            "corpus and window of this run."
        )
    return ground_distance <= other_distance


def _format_stem(cloud: PointCloud) -> str:
    return re.sub(r"[^\w.-]+", "_", cloud.name).lower() or "cloud"
