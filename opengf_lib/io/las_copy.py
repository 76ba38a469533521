"""Chunked reading of a LAS file, and a copy of it in which only the classes differ.

laspy rewrites the VLRs that it parses, and drops some, so they are copied from the source as bytes.
Byte offsets are those of the public header block (LAS 1.4, table 3).
"""

import logging
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np
from laspy.vlrs.vlrlist import VLRList

from opengf_lib.io.crs import SpatialReference, read_header_reference
from opengf_lib.io.las import (
    EVLR,
    VLR,
    get_coordinates,
    iterate_records,
    open_header,
    open_point_reader,
    unpack_at,
    write_points,
)
from opengf_lib.io.points import CHUNK_POINTS, SAMPLE_POINTS, Points, Relabel
from opengf_lib.paths import write_atomically

HEADER_PREFIX_BYTES = 94  # signature, identifiers, version, software and date
WAVEFORM_POINTER_OFFSET, EVLR_POINTER_OFFSET = 227, 235
LEGACY_COUNTS_OFFSET, COUNTS_OFFSET = 107, 247  # the total, then one count per return number
WAVEFORM_RECORD = (b"LASF_Spec", 65535)
# These describe the source's compressed chunks. Without its two records, a COPC file is plain LAZ.
COMPRESSION_USER_IDS = (b"laszip encoded", b"copc")

log = logging.getLogger(__name__)


class LasFile:
    """A PointFile that is streamed, so memory does not depend on its size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spool_path: Path | None = None
        with open_header(path) as reader:
            self.point_count = reader.header.point_count
            self.resolution = reader.header.scales

    def read_spatial_reference(self, units: str | None = None) -> SpatialReference:
        with open_header(self.path) as reader:
            return read_header_reference(reader.header, units)

    def read_sample(self) -> np.ndarray:
        with open_point_reader(self.path) as reader:
            return get_coordinates(reader.read_points(SAMPLE_POINTS)) if self.point_count else np.empty((0, 3))

    def iterate_chunks(self) -> Iterator[Points]:
        for chunk in self._iterate_point_records():
            classes = np.array(chunk.classification, np.uint8)
            yield Points(get_coordinates(chunk), classes, np.array(chunk.withheld, bool))

    def _iterate_point_records(self) -> Iterator[laspy.ScaleAwarePointRecord]:
        with open_point_reader(self.path) as reader:
            header = reader.header
            if not (self.spool_path and header.are_points_compressed):
                yield from reader.chunk_iterator(CHUNK_POINTS)
            elif self.spool_path.exists():
                with self.spool_path.open("rb") as spool:
                    while len(array := np.fromfile(spool, header.point_format.dtype(), CHUNK_POINTS)):
                        yield laspy.ScaleAwarePointRecord(array, header.point_format, header.scales, header.offsets)
            else:
                with write_atomically(self.spool_path) as temporary_path, temporary_path.open("wb") as spool:
                    for chunk in reader.chunk_iterator(CHUNK_POINTS):
                        spool.write(chunk.memoryview())
                        spool.flush()  # a full disk must raise here, not when an abandoned generator is finalised
                        yield chunk

    def write_copy(self, file: BinaryIO, suffix: str, relabel: Relabel, srs: SpatialReference) -> None:
        def relabel_chunks() -> Iterator[laspy.ScaleAwarePointRecord]:
            start = 0
            for chunk in self._iterate_point_records():
                chunk.classification = relabel(start, np.array(chunk.classification, np.uint8))
                start += len(chunk)
                yield chunk

        with open_header(self.path) as reader:
            header = reader.header
        with self.path.open("rb") as source:
            header_prefix = source.read(HEADER_PREFIX_BYTES)
            header.vlrs[:] = _read_raw_records(source, VLR)
            header.evlrs = _read_raw_records(source, EVLR)
            if header.version.minor == 0:  # laspy cannot write LAS 1.0, whose layout is that of 1.1
                header.version = laspy.header.Version(1, 1)
            write_points(file, header, relabel_chunks(), compress=suffix == ".laz")
            _write_at(file, 0, header_prefix)
            allows_legacy_counts = header.version.minor >= 4 and header.point_format.id < 6
            if allows_legacy_counts and unpack_at(source, LEGACY_COUNTS_OFFSET, "<I")[0]:
                counts = unpack_at(file, COUNTS_OFFSET, "<6Q")
                if counts[0] < 2**32:  # laspy writes zeros, for which older readers see no points
                    _write_at(file, LEGACY_COUNTS_OFFSET, struct.pack("<6I", *counts))
            if header.version.minor >= 3 and header.start_of_waveform_data_packet_record:
                _write_at(file, WAVEFORM_POINTER_OFFSET, struct.pack("<Q", _relocate_waveforms(file, source, header)))
        if header.global_encoding.waveform_data_packets_external:
            waveform_path = self.path.with_suffix(".wdp")
            log.warning(f"{self.path}: its waveforms are in {waveform_path}; copy that file under the output's name")


def _write_at(file: BinaryIO, offset: int, content: bytes) -> None:
    file.seek(offset)
    file.write(content)


def _read_raw_records(file: BinaryIO, layout: struct.Struct) -> VLRList:
    records = VLRList()
    for user_id, record_id, length, description in iterate_records(file, layout):
        user_id = user_id.partition(b"\0")[0]
        if user_id not in COMPRESSION_USER_IDS:
            records.append(laspy.VLR(user_id, record_id, description.partition(b"\0")[0], file.read(length)))
    return records


def _relocate_waveforms(copy: BinaryIO, source: BinaryIO, header: laspy.LasHeader) -> int:
    """Return the waveform record's offset in `copy`. In LAS 1.3 append it to the points; in 1.4 it is an EVLR."""
    if header.version.minor == 3:
        start = copy.seek(0, 2)
        source.seek(header.start_of_waveform_data_packet_record)
        shutil.copyfileobj(source, copy)
        return start
    (start,) = unpack_at(copy, EVLR_POINTER_OFFSET, "<Q")
    for record in header.evlrs:
        if (record.user_id, record.record_id) == WAVEFORM_RECORD:
            return start
        start += EVLR.size + len(record.record_data)
    return 0
