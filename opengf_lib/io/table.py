"""The base class of text, PLY and PCD files: named columns that are read into memory, and their conversion to LAS."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np

from opengf_lib.errors import InputError
from opengf_lib.io.crs import SpatialReference, build_unit_reference
from opengf_lib.io.las import build_las, write_points
from opengf_lib.io.points import CHUNK_POINTS, LAS_SUFFIXES, SAMPLE_POINTS, Points, Relabel

MAX_BYTES = 2**31
LAS_RESOLUTION = 1e-4  # metres, in a LAS copy
CLASS_COLUMN = "classification"
LAS_FIELDS = ("intensity", "gps_time", "red", "green", "blue")

log = logging.getLogger(__name__)


class Table(ABC):
    """A PointFile. A subclass sets `names`, `roles` (column indices of x, y, z and any class) and `units`."""

    point_count = 0
    spool_path: Path | None = None  # unused
    resolution = np.full(3, 1e-9)
    names: list[str]
    roles: dict[str, int]
    units: tuple[str | None, str | None] = (None, None)  # horizontal and vertical, if the header declares them

    def __init__(self, path: Path) -> None:
        self.path = path
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(f"{path} has {size / 2**30:.1f} GiB, but only LAS and LAZ files may exceed 2. Split it.")

    @abstractmethod
    def read_columns(self, max_rows: int | None = None) -> list[np.ndarray]:
        """Return every column, limited to the first `max_rows` rows if given."""

    @abstractmethod
    def rewrite_classes(self, file: BinaryIO, classes: np.ndarray) -> None:
        """Write a copy in the same format, with `classes` in its class column or in a new last one."""

    def read_classes(self) -> np.ndarray:
        """Return the class of each point, or zeros if there is no class column."""
        return self._build_points(self.read_columns()).classes

    def read_spatial_reference(self, units: str | None = None) -> SpatialReference:
        return build_unit_reference(*((units, units) if units else self.units))

    def read_sample(self) -> np.ndarray:
        points = self._build_points(self.read_columns(SAMPLE_POINTS))
        return points.xyz[~points.withheld]

    def iterate_chunks(self) -> Iterator[Points]:
        points = self._build_points(self.read_columns())
        for start in range(0, len(points.xyz), CHUNK_POINTS):
            yield Points(*(values[start : start + CHUNK_POINTS] for values in points))

    def write_copy(self, file: BinaryIO, suffix: str, relabel: Relabel, srs: SpatialReference) -> None:
        if suffix not in LAS_SUFFIXES:
            self.rewrite_classes(file, relabel(0, self.read_classes()))
            return
        columns = self.read_columns()
        points = self._build_points(columns)
        if points.withheld.any():
            raise InputError(f"{self.path} has points without coordinates, which LAS cannot hold. Keep its format.")
        las = self._convert_to_las(points.xyz, relabel(0, points.classes), columns, srs)
        write_points(file, las.header, [las.points], compress=suffix == ".laz")

    def _build_points(self, columns: list[np.ndarray]) -> Points:
        xyz = np.column_stack([columns[self.roles[axis]] for axis in "xyz"]).astype(np.float64, copy=False)
        classes = np.nan_to_num(columns[self.roles["class"]]) if "class" in self.roles else np.zeros(len(xyz))
        if classes.dtype.kind not in "iuf" or not np.isin(classes, np.arange(256)).all():
            name = self.names[self.roles["class"]]
            raise InputError(f"{self.path}: column '{name}' must hold classes from 0 to 255. Otherwise, rename it.")
        is_missing = np.asarray(~np.isfinite(xyz).all(axis=1))  # a scanner's empty pixels
        xyz[is_missing] = 0
        return Points(xyz, classes.astype(np.uint8), is_missing)

    def _convert_to_las(
        self, xyz: np.ndarray, classes: np.ndarray, columns: list[np.ndarray], srs: SpatialReference
    ) -> laspy.LasData:
        min_resolution = np.array([LAS_RESOLUTION if srs.horizontal else 1e-9] * 2 + [LAS_RESOLUTION])
        extent = np.ptp(xyz, axis=0) + 1 if len(xyz) else np.ones(3)
        resolution = np.maximum(min_resolution, 10 ** np.ceil(np.log10(extent / 2**31)))  # LAS stores int32
        attribute_names = {
            i: name.lower() or f"column_{i + 1}" for i, name in enumerate(self.names) if i not in self.roles.values()
        }
        has_rgb = {"red", "green", "blue"} <= set(attribute_names.values())
        las = build_las(xyz, classes, resolution, srs.crs, has_rgb=has_rgb)
        for i, name in attribute_names.items():
            values = columns[i]
            if values.dtype.kind not in "iuf":
                log.warning(f"{self.path}: LAS cannot hold the text column '{self.names[i] or i + 1}'; it is omitted")
                continue
            dimensions = set(map(str.lower, las.point_format.dimension_names))
            if name not in dimensions.intersection(LAS_FIELDS) or not _is_representable(values, las[name].dtype):
                name = name.encode("ascii", "replace").decode()[:28]  # LAS allows 32 bytes
                name = f"{name}_{i + 1}" if name in dimensions else name
                las.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype))
            las[name] = values
        return las


def _is_representable(values: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype) == values).all())
