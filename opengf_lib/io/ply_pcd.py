"""PLY and PCD point files: an ASCII header, then an ASCII or binary table.

Open3D's readers drop fields, and round text to the float32 that a header declares. This reader preserves both.
"""

import io
import struct
from itertools import islice, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from opengf_lib.errors import InputError
from opengf_lib.geometry.jit import jit
from opengf_lib.io.las import count_records, require_point_count
from opengf_lib.io.table import CLASS_COLUMN, Table
from opengf_lib.io.text import Dialect, assign_column_roles, parse_rows, set_field

MAX_HEADER_LINES = 1000
ENCODINGS = ("ascii", "binary", "binary_compressed", "binary_little_endian", "binary_big_endian")
MAX_LZF_RATIO = 88  # 264 bytes from 3
PLY_TYPES = {"char": "i1", "short": "i2", "int": "i4", "float": "f4", "double": "f8"}
PLY_TYPES |= {"uchar": "u1", "ushort": "u2", "uint": "u4"}


class PlyPcdFile(Table):
    """A PLY or PCD file. `header` and `new_header` are its lines without and with a class field.

    A PLY file's first element must have one of the names in `elements`.
    """

    def __init__(self, path: Path, elements: tuple[str, ...] = ("vertex",)) -> None:
        super().__init__(path)
        self.elements = elements
        is_ply = path.suffix.lower() == ".ply"
        self.header: list[str] = []
        with path.open("rb") as file:
            while not (self.header and self.header[-1].startswith("end_header" if is_ply else "DATA")):
                self.header.append(file.readline(10_000).decode("latin_1"))
                if len(self.header) > MAX_HEADER_LINES:
                    raise InputError(f"{path} is not a {path.suffix[1:].upper()} file: its header has no end.")
        self.fields: list[tuple[str, str, int]] = []  # name, NumPy dtype, value count
        self.other_elements: list[tuple[int, int, int]] = []  # count, fixed bytes, bytes per list item
        self.new_header = self.header.copy()
        try:
            parse_header = self._parse_ply_header if is_ply else self._parse_pcd_header
            parse_header([line.split() for line in self.header])
            self.dtypes = [np.dtype(code) for _, code, count in self.fields for _ in range(count)]
            is_numeric = all(dtype.kind in "iuf" for dtype in self.dtypes)
            if self.point_count < 0 or self.encoding not in ENCODINGS or not is_numeric:
                raise ValueError(f"invalid point count {self.point_count}, encoding '{self.encoding}' or field type.")
        except (LookupError, ValueError, TypeError, StopIteration, SyntaxError) as error:
            raise InputError(f"Cannot read the header of {path}: {error}") from error
        self.names = [f"{name}_{i}" if count > 1 else name for name, _, count in self.fields for i in range(count)]
        self.roles = assign_column_roles(self.names)
        if not self.roles.keys() >= {"x", "y", "z"}:
            raise InputError(f"{path} has no fields x, y and z, only: {', '.join(self.names)}.")

    def _parse_ply_header(self, tokens: list[list[str]]) -> None:
        self.encoding = next(line[1] for line in tokens if line[:1] == ["format"])
        byte_order = {"ascii": "<", "binary_little_endian": "<", "binary_big_endian": ">"}[self.encoding]
        starts = [i for i, line in enumerate(tokens) if line[:1] in (["element"], ["end_header"])]
        first, second = starts[:2]
        if tokens[first][1] not in self.elements:
            raise ValueError("its first element is not 'vertex'.")
        self.point_count = int(tokens[first][2])
        for line in tokens[first:second]:
            if line[:1] == ["property"]:
                self.fields.append((line[2], byte_order + _get_ply_type(line[1]).str[1:], 1))
        for start, end in pairwise(starts[1:]):
            properties = [line for line in tokens[start:end] if line[:1] == ["property"]]
            fixed_size = sum(_get_ply_type(line[2 if line[1] == "list" else 1]).itemsize for line in properties)
            item_size = sum(_get_ply_type(line[3]).itemsize for line in properties if line[1] == "list")
            if (count := int(tokens[start][2])) > 0 and properties:
                self.other_elements.append((count, fixed_size, item_size))
        self.new_header.insert(second, f"property uchar {CLASS_COLUMN}" + _get_line_ending(self.header[first]))

    def _parse_pcd_header(self, tokens: list[list[str]]) -> None:
        entries = {line[0]: line[1:] for line in tokens if line}
        counts = entries.get("COUNT", ["1"] * len(entries["FIELDS"]))
        for name, kind, size, count in zip(entries["FIELDS"], entries["TYPE"], entries["SIZE"], counts, strict=True):
            if not 0 < int(count) <= 10_000:
                raise ValueError(f"the field {name} has {count} values.")
            self.fields.append((name, f"<{kind.lower()}{size}", int(count)))
        self.point_count = int(entries["POINTS"][0])
        self.encoding = entries["DATA"][0]
        class_entries = {"FIELDS": CLASS_COLUMN, "TYPE": "U", "SIZE": "1", "COUNT": "1"}
        for i, line in enumerate(tokens):
            if line and line[0] in class_entries:
                self.new_header[i] = " ".join([*line, class_entries[line[0]]]) + _get_line_ending(self.header[i])

    def _read_body(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(sum(map(len, self.header)))
            return file.read()

    def _read_text_rows(self) -> tuple[list[str], dict[int, str]]:
        """Return all lines after the header, and the point lines keyed by their line index in the file."""
        lines = [line.decode("latin_1") for line in self._read_body().splitlines(keepends=True)]
        nonblank = ((i, line) for i, line in enumerate(lines, len(self.header)) if line.strip(" \t\r\n\0\x1a"))
        rows = dict(islice(nonblank, min(self.point_count, len(lines))))
        stored_count = len(rows) + sum(1 for _ in nonblank) - sum(count for count, _, _ in self.other_elements)
        is_last_row_truncated = bool(rows) and len(rows[max(rows)].split()) < len(self.names)
        require_point_count(self.path, self.point_count, max(stored_count - is_last_row_truncated, 0))
        return lines, rows

    def _read_binary_rows(self) -> tuple[np.ndarray, bytes]:
        """Return the points as a (point count, record size) byte array, and the bytes after them, such as faces."""
        body = self._read_body()
        record_size = sum(dtype.itemsize for dtype in self.dtypes)
        count, byte_count = self.point_count, self.point_count * record_size
        if self.encoding == "binary_compressed":  # LZF, in field-major order
            packed_size, unpacked_size = struct.unpack("<II", body[:8].ljust(8))
            require_point_count(self.path, count, unpacked_size // record_size if body else 0)
            output = np.empty(min(byte_count, MAX_LZF_RATIO * len(body)), np.uint8)
            if _decompress_lzf(np.frombuffer(body[8 : 8 + packed_size], np.uint8), output) != byte_count:
                raise InputError(f"{self.path} is truncated or damaged: cannot decompress its {count:,} points.")
            sizes = [np.dtype(code).itemsize * value_count for _, code, value_count in self.fields]
            fields = np.split(output, count * np.cumsum(sizes)[:-1])
            return np.hstack([field.reshape(count, size) for field, size in zip(fields, sizes, strict=True)]), b""
        end = self._find_points_end(body, min(byte_count, len(body)))
        require_point_count(self.path, count, count_records(io.BytesIO(body), 0, end, record_size, count))
        return np.frombuffer(body, np.uint8, byte_count).reshape(-1, record_size), body[byte_count:]

    def _find_points_end(self, body: bytes, default: int) -> int:
        """Return the offset in `body` of the other elements, or `default` if their lists vary in length."""
        for list_length in (3, 4):
            sizes = [(count, fixed + list_length * item, item) for count, fixed, item in self.other_elements]
            offset = end = max(len(body) - sum(count * size for count, size, _ in sizes), 0)
            for count, size, item_size in sizes:
                if item_size and body[offset : offset + count * size : size].count(list_length) != count:
                    break
                offset += count * size
            else:
                return end
        return default

    def _view_records(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1).view([(str(i), dtype) for i, dtype in enumerate(self.dtypes)])

    def read_columns(self, max_rows: int | None = None) -> list[np.ndarray]:
        if self.encoding == "ascii":
            rows = dict(list(self._read_text_rows()[1].items())[:max_rows])
            return parse_rows(self.path, rows, Dialect(), len(self.names), list(range(len(self.names))))
        records = self._view_records(self._read_binary_rows()[0][:max_rows])
        return [records[str(i)].astype(dtype.newbyteorder("=")) for i, dtype in enumerate(self.dtypes)]

    def rewrite_classes(self, file: BinaryIO, classes: np.ndarray) -> None:
        column = self.roles.get("class")
        header = "".join(self.new_header if column is None else self.header)
        file.write(header.replace("DATA binary_compressed", "DATA binary").encode("latin_1"))
        if self.encoding == "ascii":
            lines, rows = self._read_text_rows()
            column = len(self.names) if column is None else column
            for (index, line), value in zip(rows.items(), classes.tolist(), strict=True):
                lines[index - len(self.header)] = set_field(line, Dialect(), column, value)
            file.write("".join(lines).encode("latin_1"))
            return
        table, trailer = self._read_binary_rows()
        if column is None:
            table = np.column_stack([table, classes])
        else:
            table = table.copy()
            self._view_records(table)[str(column)] = classes
        file.write(table.tobytes() + trailer)


def _get_ply_type(name: str) -> np.dtype:
    return np.dtype(PLY_TYPES.get(name, name))


def _get_line_ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


@jit
def _decompress_lzf(packed: np.ndarray, output: np.ndarray) -> int:
    """Fill `output`, and return the number of bytes written, or -1 for a corrupt stream."""
    read_offset = write_offset = 0
    while read_offset < len(packed):
        control = int(packed[read_offset])
        read_offset += 1
        is_literal = control < 32
        if is_literal:
            start, length = read_offset, control + 1
            read_offset += length
        elif read_offset + (control >= 224) < len(packed):  # a back reference
            length = (control >> 5) + 2
            if control >= 224:
                length += int(packed[read_offset])
                read_offset += 1
            start = write_offset - ((control & 31) << 8) - int(packed[read_offset]) - 1
            read_offset += 1
        else:
            return -1
        if start < 0 or read_offset > len(packed) or write_offset + length > len(output):
            return -1
        for i in range(length):
            output[write_offset + i] = packed[start + i] if is_literal else output[start + i]
        write_offset += length
    return write_offset
