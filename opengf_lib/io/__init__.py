"""Readers and writers of point files, Potree octrees and DTMs, and their spatial references."""

from pathlib import Path

from opengf_lib.io.points import PLY_PCD_SUFFIXES, TEXT_SUFFIXES, PointFile


def open_points(path: Path) -> PointFile:
    """Read the header of `path`. The suffix selects the reader, and an unknown suffix is read as LAS."""
    # The readers are imported lazily: text needs pandas, and PCD needs numba.
    if path.suffix.lower() in TEXT_SUFFIXES:
        from opengf_lib.io.text import TextFile

        return TextFile(path)
    if path.suffix.lower() in PLY_PCD_SUFFIXES:
        from opengf_lib.io.ply_pcd import PlyPcdFile

        return PlyPcdFile(path)
    from opengf_lib.io.las_copy import LasFile

    return LasFile(path)
