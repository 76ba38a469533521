"""The interface of all point file formats: chunked reading, and copying with new classes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from opengf_lib.io.crs import SpatialReference

LAS_SUFFIXES = (".las", ".laz")
TEXT_SUFFIXES = (".xyz", ".csv", ".pts", ".txt", ".tsv", ".asc")
PLY_PCD_SUFFIXES = (".ply", ".pcd")
SUFFIXES = (*LAS_SUFFIXES, *TEXT_SUFFIXES, *PLY_PCD_SUFFIXES)
UNCLASSIFIED, GROUND, NOISE_CLASSES = 1, 2, (7, 18)  # ASPRS classes
CHUNK_POINTS = 500_000
SAMPLE_POINTS = 5000

Relabel = Callable[[int, np.ndarray], np.ndarray]  # (index of a chunk's first point, its classes) to new classes


class Points(NamedTuple):
    """A chunk of points, in the file's units."""

    xyz: np.ndarray
    classes: np.ndarray
    withheld: np.ndarray


class PointFile(Protocol):
    """A file whose header has been read. It holds no points and no open handle, so it can be pickled for a worker."""

    path: Path
    point_count: int  # from the header; 0 if the format stores none
    resolution: np.ndarray  # the quantisation step of x, y and z
    spool_path: Path | None  # if set, a LAZ file's first complete pass saves the decoded records here for later passes

    def read_spatial_reference(self, units: str | None = None) -> SpatialReference: ...

    def read_sample(self) -> np.ndarray:
        """Return the coordinates of the first SAMPLE_POINTS points."""

    def iterate_chunks(self) -> Iterator[Points]: ...

    def write_copy(self, file: BinaryIO, suffix: str, relabel: Relabel, srs: SpatialReference) -> None:
        """Write the points with new classes, in the format of `suffix`: LAS, LAZ or that of the source."""
