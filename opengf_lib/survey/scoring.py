"""`opengf score`: the accuracy of a classified survey against a reference."""

import os
from collections import Counter
from pathlib import Path

import numpy as np

from opengf_lib.errors import InputError
from opengf_lib.survey.classes import OVERLAP, TERRAIN
from opengf_lib.survey.files import MAX_POINTS_IN_MEMORY, list_input_files, open_survey


def score_files(
    predicted: Path | str, reference: Path | str, *, units: str | None = None, z_units: str | None = None
) -> dict[str, float]:
    """Return the scores of `Reference.scores` for the terrain classes of `predicted`.

    Parameters
    ----------
    predicted, reference : files with the same points in any order, or directories whose files are paired by name
        and pooled. Points that are withheld or overlap in `reference` are excluded.
    units, z_units : as in `classify_files`.

    Raises
    ------
    InputError
        If a file is damaged or unpaired, the points differ, or `reference` has no ground.
    """
    from opengf_lib.metrics import Reference

    path_lists = [sorted(list_input_files([path]), key=_get_tile_name) for path in (predicted, reference)]
    names, true_names = (Counter(map(_get_tile_name, paths)) for paths in path_lists)
    unpaired_names = (names - true_names) + (true_names - names)
    if unpaired_names and any(map(os.path.isdir, (predicted, reference))):
        raise InputError(f"{predicted} and {reference} do not both have a file named {', '.join(unpaired_names)}.")
    surveys = [open_survey(paths, units, z_units, MAX_POINTS_IN_MEMORY) for paths in path_lists]
    if surveys[0].srs.horizontal == surveys[1].srs.horizontal:
        surveys[0].scale[:2] = surveys[1].scale[:2]  # a scale factor depends on the first points: use one for both
    xyz, roles, _ = surveys[0].read_points()
    true_xyz, true_roles, withheld_mask = surveys[1].read_points()
    if len(xyz) != len(true_xyz):
        raise InputError(f"{predicted} has {len(xyz):,} points, but {reference} has {len(true_xyz):,}.")
    tolerance = np.max([abs(file.resolution * survey.scale) for survey in surveys for file in survey.files], axis=0)
    ground_mask = roles == TERRAIN
    if not (abs(xyz - true_xyz) <= tolerance).all():
        order, true_order = (np.lexsort(points.round(4).T) for points in (xyz, true_xyz))
        if not (abs(xyz[order] - true_xyz[true_order]) <= tolerance).all():
            raise InputError(f"{predicted} and {reference} do not hold the same points.")
        ground_mask[true_order] = ground_mask[order]
    scored_mask = ~withheld_mask & (true_roles != OVERLAP)
    true_ground_mask = true_roles[scored_mask] == TERRAIN
    if not true_ground_mask.any():
        raise InputError(f"{reference} has no ground points (class 2) to score against.")
    return Reference(true_xyz[scored_mask], true_ground_mask).scores(ground_mask[scored_mask])


def _get_tile_name(path: Path) -> str:
    return path.stem.removesuffix(".copc")
