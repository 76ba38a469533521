"""Reading, validating and writing LAS and LAZ files. Byte offsets are those of LAS 1.4 R15, table 3."""

import bisect
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np
import pyproj
from laspy.vlrs.known import WktCoordinateSystemVlr

from opengf_lib.cloud import PointCloud
from opengf_lib.errors import InputError
from opengf_lib.io.crs import SpatialReference, read_header_reference
from opengf_lib.paths import write_atomically

VLR, EVLR = struct.Struct("<2x16sHH32s"), struct.Struct("<2x16sHQ32s")
UNCHUNKED, LAYERED = 1, 3  # the compressor field of the LASzip record
MAX_CHUNK_BYTES = 2**30  # lazrs allocates a whole chunk, and aborts the process if that fails
MAX_SCALE_OR_OFFSET = 1e100  # excludes NaN, infinity and overflow
CACHED_POINTS = 16384  # records that stay in a CPU's cache between passes over their fields


@contextmanager
def open_header(path: Path) -> Iterator[laspy.LasReader]:
    """Open a file and validate its header. Convert any error in the block into an InputError that names `path`."""
    try:
        with Path(path).open("rb") as file:
            if file.read(4) == b"LASF":  # laspy trusts the records' counts and lengths, and rejects other signatures
                _ = [*iterate_records(file, VLR), *iterate_records(file, EVLR)]
        with laspy.open(path) as reader:
            scales, offsets = reader.header.scales, reader.header.offsets
            if not (scales.all() and (abs(np.r_[scales, offsets]) < MAX_SCALE_OR_OFFSET).all()):
                raise ValueError(f"invalid scales {scales.tolist()} or offsets {offsets.tolist()}")
            yield reader
    except KeyboardInterrupt, SystemExit, GeneratorExit, MemoryError, InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except BaseException as error:  # lazrs reports some files by a panic, which is not an Exception subclass
        raise InputError(f"Cannot read {path}: it is damaged, or not LAS or LAZ ({error}).") from error


def count_points(path: Path) -> int:
    """Return the point count in a file's header."""
    with open_header(path) as reader:
        return reader.header.point_count


def read_las(path: Path) -> laspy.LasData:
    """Read all points and records of a file."""
    with open_point_reader(path) as reader:
        return reader.read()


@contextmanager
def open_point_reader(path: Path) -> Iterator[laspy.LasReader]:
    """Open a file to read points. Raise InputError unless the stored point count equals the header's."""
    with open_header(path) as reader, Path(path).open("rb") as file:
        header = reader.header
        if not header.are_points_compressed:
            require_point_count(path, header.point_count, count_las_points(file, header))
            yield reader
            return
        record = header.vlrs[header.vlrs.index("LasZipVlr")].record_data
        require_point_count(path, header.point_count, count_laz_points(file, header, record, exact=False))
        yield reader
        if 0 < reader.points_read == header.point_count:
            with suppress(lazrs.LazrsError):  # the usual case: no further point decodes, so no recount is needed
                reader.point_source.read_n_points(1)
                require_point_count(path, header.point_count, count_laz_points(file, header, record, exact=True))


def unpack_at(file: BinaryIO, offset: int, layout: str) -> tuple:
    """Return the fields of the struct format `layout` at `offset`."""
    file.seek(offset)
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def iterate_records(file: BinaryIO, layout: struct.Struct) -> Iterator[tuple[bytes, int, int, bytes]]:
    """Yield each VLR's or EVLR's user ID, record ID, length and description, with `file` at its payload."""
    (minor_version,) = unpack_at(file, 25, "B")
    offset, end, count = unpack_at(file, 94, "<HII")
    file_size = file.seek(0, 2)
    if end > file_size:
        raise ValueError(f"its points start at byte {end:,} of {file_size:,}")
    if layout is EVLR:
        offset, count = unpack_at(file, 235, "<QI") if minor_version >= 4 else (0, 0)
        end = file_size
    for remaining_count in range(count, 0, -1):
        if offset + remaining_count * layout.size <= end:
            record = unpack_at(file, offset, layout.format)
            offset += record[2]
        if offset + remaining_count * layout.size > end:
            raise ValueError(f"its {count:,} {'EVLRs' if layout is EVLR else 'VLRs'} do not end by byte {end:,}")
        offset += layout.size
        yield record


def require_point_count(path: Path, header_count: int, stored_count: int) -> None:
    """Raise InputError unless the two counts are equal."""
    if stored_count < header_count:
        raise InputError(f"{path} is truncated or damaged: it holds {stored_count:,} of its {header_count:,} points.")
    if stored_count > header_count:
        raise InputError(f"{path} holds {stored_count:,} points, but its header says {header_count:,}. Repair it.")


def count_records(file: BinaryIO, start: int, end: int, record_size: int, header_count: int) -> int:
    """Count the records from byte `start` to `end`. After `header_count` records, one repeated byte is padding."""
    capacity = max(end - start, 0) // record_size
    if capacity <= header_count:
        return capacity
    file.seek(start + header_count * record_size)
    surplus = file.read(min((capacity - header_count) * record_size, 2**20))
    return capacity if surplus.strip(surplus[:1]) else header_count


def count_las_points(file: BinaryIO, header: laspy.LasHeader) -> int:
    """Count the uncompressed points, which end at the EVLRs, the waveform record or the end of the file."""
    start, record_size = header.offset_to_point_data, header.point_format.size
    end = header.start_of_first_evlr if header.number_of_evlrs else file.seek(0, 2)
    # Writers that drop the waveforms can leave a stale offset, so an offset among the points needs the flag.
    is_internal = header.global_encoding.waveform_data_packets_internal
    if header.start_of_waveform_data_packet_record >= start + (0 if is_internal else header.point_count * record_size):
        end = min(end, header.start_of_waveform_data_packet_record)
    return count_records(file, start, end, record_size, header.point_count)


def count_laz_points(file: BinaryIO, header: laspy.LasHeader, record: bytes, *, exact: bool) -> int:
    """Count the compressed points. `record` is the LASzip VLR's payload.

    Unless `exact`, a header count that falls in the last pointwise chunk is accepted without decoding the chunk.
    """
    start, record_size = header.offset_to_point_data + 8, header.point_format.size
    file_size = file.seek(0, 2)
    if record[0] == UNCHUNKED:  # lazrs would panic
        raise InputError(f"Cannot read {file.name}: its LASzip 1.x compression is too old. Recompress it with laszip.")
    if file_size <= start:
        return 0
    (table_offset,) = unpack_at(file, start - 8, "<q")
    if table_offset == -1:  # a writer that cannot seek appends the offset
        (table_offset,) = unpack_at(file, file_size - 8, "<q")
    if not start <= table_offset <= file_size - 8 or unpack_at(file, table_offset, "<4xI")[0] * record_size > file_size:
        raise ValueError(f"no chunk table for its {header.point_count:,} points at byte {table_offset:,}")
    file.seek(start - 8)
    vlr = lazrs.LazVlr(record)
    chunks = [chunk for chunk in lazrs.read_chunk_table(file, vlr) if chunk[1] >= record_size]
    if not chunks:
        return 0
    point_counts, byte_counts = zip(*chunks, strict=True)
    if vlr.item_size() != record_size or sum(byte_counts) > table_offset - start:
        raise ValueError("its LASzip record or chunk table contradicts its header")
    if max(point_counts) * record_size > MAX_CHUNK_BYTES:
        raise ValueError(f"a chunk of {max(point_counts):,} points exceeds {MAX_CHUNK_BYTES:,} bytes")
    if vlr.uses_variable_size_chunks():
        return sum(point_counts)
    preceding_count = sum(point_counts[:-1])
    last_offset = start + sum(byte_counts[:-1])
    if record[0] == LAYERED:  # the count follows the chunk's first point
        return preceding_count + unpack_at(file, last_offset + record_size, "<I")[0]

    # A pointwise chunk stores no count, but its last point is decoded only once its last byte is read.
    (truncated,) = unpack_at(file, last_offset, f"{byte_counts[-1] - 1}s")

    def is_last_byte_needed(point_count: int) -> bool:
        try:
            output = bytearray(point_count * record_size)
            lazrs.decompress_points_with_chunk_table(truncated, record, output, [(point_count, len(truncated))])
        except lazrs.LazrsError:
            return True
        return False

    last_count = header.point_count - preceding_count
    if 0 < last_count <= point_counts[-1] and (not exact or is_last_byte_needed(last_count)):
        return header.point_count
    return preceding_count + bisect.bisect_left(range(point_counts[-1]), True, lo=1, key=is_last_byte_needed)


def get_coordinates(las: laspy.LasData | laspy.ScaleAwarePointRecord) -> np.ndarray:
    """Return the (n, 3) coordinates in the file's units."""
    xyz, views = np.empty((len(las), 3)), (las.x, las.y, las.z)
    for start in range(0, len(xyz), CACHED_POINTS):
        batch = slice(start, start + CACHED_POINTS)
        for axis, view in enumerate(views):
            np.add(view.array[batch] * view.scale, view.offset, out=xyz[batch, axis])
    return xyz


def read_cloud(
    path: Path | str, frame: SpatialReference | None = None, attributes: tuple[str, ...] = ("overlap", "withheld")
) -> PointCloud:
    """Read a LAS or LAZ file as a cloud in metres, with its classes as labels.

    Parameters
    ----------
    path : the file.
    frame : a spatial reference that overrides the file's.
    attributes : the laspy dimensions to load. Those that the point format lacks are skipped.

    Raises
    ------
    InputError
        If the file is unreadable or damaged, or its coordinates cannot be scaled to metres.
    """
    las = read_las(Path(path))
    xyz = get_coordinates(las)
    xyz *= (frame or read_header_reference(las.header)).compute_scale(xyz)
    values = {name: np.array(las[name]) for name in attributes if name in las.point_format.dimension_names}
    return PointCloud(xyz, np.array(las.classification, np.uint8), values, Path(path).stem)


def build_las(
    xyz: np.ndarray,
    classes: np.ndarray,
    resolution: float | np.ndarray,
    crs: pyproj.CRS | None = None,
    *,
    has_rgb: bool = False,
) -> laspy.LasData:
    """Return classified points as LAS 1.4 data, for `write_las`.

    Parameters
    ----------
    xyz, classes : (n, 3) coordinates in the units of `crs`, and (n,) ASPRS class codes.
    resolution : the quantisation step of the coordinates, as one value or one per axis.
    crs : the coordinate reference system, stored as WKT1.
    has_rgb : use point format 7 instead of 6.
    """
    header = laspy.LasHeader(version="1.4", point_format=7 if has_rgb else 6)
    header.scales = np.ones(3) * resolution
    header.offsets = np.floor(xyz[0]) if len(xyz) else np.zeros(3)
    header.global_encoding.wkt = True  # required of point formats 6 and 7
    if crs:  # R15 specifies WKT1, which has a height axis only in a compound CRS; laspy would write WKT2
        header.vlrs.append(WktCoordinateSystemVlr((crs if crs.is_compound else crs.to_2d()).to_wkt("WKT1_GDAL")))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    las.x, las.y, las.z = xyz.T
    las.classification = classes
    las.return_number[:] = las.number_of_returns[:] = 1
    return las


def write_points(
    file: BinaryIO, header: laspy.LasHeader, chunks: Iterable[laspy.PackedPointRecord], *, compress: bool
) -> None:
    """Write a header, its records and chunks of points. Raise OSError on any failure, as other writers do."""
    try:
        with laspy.LasWriter(file, header, do_compress=compress, closefd=False) as writer:
            for points in chunks:
                writer.write_points(points)
            if header.version.minor >= 4 and header.evlrs:
                writer.write_evlrs(header.evlrs)
    except lazrs.LazrsError as error:  # lazrs discards the errno
        raise OSError(f"{error}; the disk may be full") from error
    except laspy.LaspyException as error:
        raise OSError(str(error)) from error


def write_las(path: Path, las: laspy.LasData) -> None:
    """Write `las` atomically, compressed if `path` ends in .laz. Raise InputError if it cannot be written.

    Parameters
    ----------
    path : Path
    las : laspy.LasData, such as from `build_las`
    """
    with write_atomically(path) as temporary_path, temporary_path.open("w+b") as file:
        write_points(file, las.header, [las.points], compress=path.suffix.lower() == ".laz")
