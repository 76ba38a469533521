"""Per-file statistics of a survey of any size, and the points in one square window of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opengf_lib.cloud import GROUND, NON_GROUND, PointCloud
from opengf_lib.errors import InputError, require_between
from opengf_lib.io.crs import get_unit_name
from opengf_lib.survey.classes import NOISE, OVERLAP, TERRAIN, get_class_roles
from opengf_lib.survey.files import iterate_valid_chunks, list_input_files, open_survey


def inspect_files(
    inputs: Sequence[Path | str], *, units: str | None = None, z_units: str | None = None
) -> list[dict[str, Any]]:
    """Return one row per file: its point count, terrain point count, classes, extent in metres, CRS and units.

    Raises InputError if a file is damaged.

    Parameters
    ----------
    inputs, units, z_units
        As in `classify_files`.
    """
    survey = open_survey(list_input_files(inputs), units, z_units)
    survey.raise_failures()
    rows = []
    for file in survey.files:
        roles = get_class_roles(file)
        class_counts = np.zeros(256, np.int64)
        corners = []
        for chunk in file.iterate_chunks():
            class_counts += np.bincount(chunk.classes, minlength=256)
            xyz = chunk.xyz[~chunk.withheld & (roles[chunk.classes] != NOISE)] * survey.scale
            if len(xyz):
                corners += [xyz.min(axis=0), xyz.max(axis=0)]
        srs = file.read_spatial_reference(units).override_z_units(z_units)
        extent = np.ptp(corners or [np.zeros(3)], axis=0)
        rows.append(
            {
                "file": file.path.name,
                "points": int(class_counts.sum()),
                "ground": int(class_counts[roles == TERRAIN].sum()),
                "classes": ", ".join(map(str, np.flatnonzero(class_counts))),
                **dict(zip(("east (m)", "north (m)", "up (m)"), extent, strict=True)),
                "CRS": srs.crs.name if srs.crs else "none",
                "x and y": get_unit_name(srs.horizontal),
                "z": get_unit_name(srs.vertical),
            }
        )
    return rows


def read_square(
    inputs: Sequence[Path | str], size: float, *, units: str | None = None, z_units: str | None = None
) -> PointCloud:
    """Return the square of side `size` metres at the centre of the first file, in metres, labelled ground or not.

    Noise, overlap and withheld points are excluded. Files with the same points give the same square.
    Raises InputError if a file is damaged or the survey is empty.

    Parameters
    ----------
    inputs, units, z_units
        As in `classify_files`.
    size : float, metres
    """
    require_between(1, np.inf, size=size)
    survey = open_survey(list_input_files(inputs), units, z_units)
    survey.raise_failures()
    for file in survey.files:
        chunks = iterate_valid_chunks(file, survey.scale, get_class_roles(file))
        if samples := [xyz[:: len(xyz) // 999 + 1, :2] for xyz, _, _ in chunks]:
            break
    else:
        raise InputError(f"{survey.files[0].path} has no points.")
    xy = np.concatenate(samples)
    centre = xy[abs(xy - np.median(xy, axis=0)).sum(axis=1).argmin()]
    parts = []
    for file in survey.files:
        roles = get_class_roles(file)
        for xyz, _, classes in iterate_valid_chunks(file, survey.scale, roles):
            mask = (abs(xyz[:, :2] - centre) <= size / 2).all(axis=1) & (roles[classes] != OVERLAP)
            parts.append((xyz[mask], np.where(roles[classes[mask]] == TERRAIN, GROUND, NON_GROUND)))
    xyz, labels = map(np.concatenate, zip(*parts, strict=True))
    return PointCloud(xyz, labels.astype(np.uint8), name=survey.files[0].path.name)
