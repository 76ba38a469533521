"""The role of each class code, after LAS 1.4 R15 and the topo-bathymetric profile."""

from collections.abc import Collection

import numpy as np

from opengf_lib.io.las import open_header
from opengf_lib.io.las_copy import LasFile
from opengf_lib.io.points import GROUND, NOISE_CLASSES, PointFile

# Any other class is PRESERVED: it gives the filters context, but is neither relabelled nor part of the terrain.
PRESERVED, UNLABELLED, OVERLAP, NOISE, TERRAIN = range(5)
WATER, BATHYMETRIC_BOTTOM = 9, 40
LEGACY_FORMATS, EXTENDED_FORMATS = range(6), range(6, 11)
ALL_FORMATS = range(11)
CLASS_TABLE = (
    ((0, 1), UNLABELLED, ALL_FORMATS),
    ((GROUND, WATER), TERRAIN, ALL_FORMATS),
    (NOISE_CLASSES, NOISE, ALL_FORMATS),  # 18 is reserved in formats 0 to 5, but producers use it there too
    ((8,), TERRAIN, LEGACY_FORMATS),  # model key point
    ((12,), OVERLAP, LEGACY_FORMATS),  # classified where no other point covers the ground
    ((11, 20, BATHYMETRIC_BOTTOM), TERRAIN, EXTENDED_FORMATS),  # road surface; ground near a breakline
    ((45,), NOISE, EXTENDED_FORMATS),  # no bottom found
)


def get_class_roles(file: PointFile, terrain_classes: Collection[int] | None = None) -> np.ndarray:
    """Return the role of each class code in `file`. `terrain_classes` overrides the table's TERRAIN rows."""
    roles = np.full(256, PRESERVED, np.uint8)
    point_format = None  # text, PLY and PCD have no format: all rows apply
    if isinstance(file, LasFile):
        with open_header(file.path) as reader:
            point_format = reader.header.point_format.id
    for codes, role, formats in CLASS_TABLE:
        if point_format is None or point_format in formats:
            roles[list(codes)] = role
    if terrain_classes is not None:
        roles[roles == TERRAIN] = PRESERVED
        roles[list(terrain_classes)] = TERRAIN
    return roles
