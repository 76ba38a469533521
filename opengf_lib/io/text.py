"""Delimited text files (XYZ, CSV, PTS): detection of the dialect, the header, the column roles and the units."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import charset_normalizer
import numpy as np
import pandas as pd

from opengf_lib.errors import InputError
from opengf_lib.io.table import CLASS_COLUMN, Table

ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
SAMPLE_LINES = 200  # the lines from which the dialect and the columns are detected
ROLE_NAMES = {
    "x": ("x", "e", "east", "easting", "eastings", "lon", "long", "longitude"),
    "y": ("y", "n", "north", "northing", "northings", "lat", "latitude"),
    "z": ("z", "elevation", "elev", "height", "h", "altitude", "alt", "level"),
    "class": ("classification", "class"),
}
UNIT_PATTERN = re.compile(
    r"\b(?:(?P<us_ft>(us ?survey|us|survey) ?(ft|feet|foot)|(ft|feet|foot) ?us|sft)|(?P<ft>i?ft|feet|foot)"
    r"|(?P<m>m|met(er|re)s?|m(asl|aod|ahd))|(?P<degrees>deg|degrees?)"
    r"|(?P<unsupported>[mcdk]m|(milli|centi|deci|kilo)met(er|re)s?|in$|inch(es)?|yds?|yards?))\b"
)
DIGIT_GROUP_SEPARATOR = "[ \xa0\u2009\u202f'\u2019]"  # what a `thousands` of " " stands for
# A file without a header cannot name its class column. The leading zero distinguishes it from return numbers.
HEADERLESS_CLASSES = {1: "01", 2: "02"}
# Empty rows and comments. A spreadsheet's error, such as #N/A or #REF!, is an invalid point, not a comment.
NON_POINT_LINE = re.compile(r'[\s,;|"\x1a]*$|\s*(//|#(?!(N/?[AV]|[A-Z/0]+[!?]|#+)[,;\t]))')
# Three decimals, of which at least one has a blank between its thousands.
GROUPED_COORDINATES = re.compile(r"\s*(?=(\S+[.,]\d+\s+){0,2}-?\d{1,3} \d{3}\b)(-?\d+( \d{3})*[.,]\d+(\s+|$)){3}")
BLANK_SEPARATED_NAME = re.compile(r'"[^"]*"|[(\[][^)\]]*[)\]]|[^\s(\[]+(?:\s*[(\[][^)\]]*[)\]])?')  # as in x (US ft)
MISSING_VALUES = {"", "nan", "na", "n/a"}
COUNT_LINE = re.compile(r"\s*\d+\s*$")  # precedes each scan of a PTS file


@dataclass(frozen=True)
class Dialect:
    """The field separator and the number format. A `separator` of None means any run of whitespace."""

    separator: str | None = None
    decimal: str = "."
    thousands: str | None = None

    def split_fields(self, line: str) -> list[str]:
        """Return the fields of `line` verbatim, including quotes."""
        if '"' not in line or line.count('"') % 2:
            return line.rstrip("\r\n").split(self.separator)
        separator = re.escape(self.separator) if self.separator else r"\s+"
        body = line.rstrip("\r\n") if self.separator else line.strip()
        return re.split(separator + r'(?=(?:[^"]*"[^"]*")*[^"]*$)', body)

    def find_numeric_columns(self, line: str) -> list[int]:
        """Return the indices of the fields of `line` that are numbers."""
        group_separator = DIGIT_GROUP_SEPARATOR if self.thousands == " " else f"[{self.thousands}]"
        integer_part = rf"(\d+|\d{{1,3}}({group_separator}\d{{3}})+)" if self.thousands else r"\d+"
        number = re.compile(rf"[+-]?({integer_part}(\{self.decimal}\d+|\.)?|\{self.decimal}\d+)([eE][+-]?\d+)?")
        return [i for i, field in enumerate(self.split_fields(line)) if number.fullmatch(field.strip().strip('"'))]


# Of two dialects with equal scores, the earlier is selected: 512,345 is a decimal unless it cannot be.
DIALECTS = [
    Dialect(separator, decimal, thousands)
    for decimal, thousands in [(".", None), (",", None), (".", ","), (",", "."), (".", " "), (",", " ")]
    for separator in (",", ";", "\t", "|", None)
]


def parse_unit(text: str) -> str | None:
    """Return the first unit that `text` names. Raise InputError for a length unit other than metres or feet."""
    match = UNIT_PATTERN.search(" ".join(re.findall(r"[a-z0-9]+", text.lower().replace("°", " deg "))))
    if match and match["unsupported"]:
        raise InputError(f"A coordinate column is in {match[0]}. Convert it to metres or feet.")
    return match and str(match.lastgroup).replace("_", "-")


def parse_column_name(name: str) -> tuple[str | None, str | None]:
    """Return the role and the unit in a column name.

    >>> [parse_column_name(name) for name in ('"Easting (US ft)"', "//X", "POINT_Z", "lat", "normal_x")]
    [('x', 'us-ft'), ('x', None), ('z', None), ('y', 'degrees'), (None, None)]
    """
    words = [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in ("point", "scalar", "coord")]
    role = next((role for role, names in ROLE_NAMES.items() if words and words[0] in names), None)
    suffix = " ".join(words[1:])
    if role is None or (suffix and not UNIT_PATTERN.match(suffix) and not re.search(r"[(\[]", name)):
        return None, None
    return role, "degrees" if words[0].startswith(("lon", "lat")) else parse_unit(suffix)


def assign_column_roles(names: list[str]) -> dict[str, int]:
    """Return the column index of each role. Of synonyms, such as Z and Height, the first in ROLE_NAMES is used."""
    candidates = []
    for index, name in enumerate(names):
        if role := parse_column_name(name)[0]:
            words = re.findall(r"[a-z0-9]+", name.lower())
            rank = next(rank for rank, word in enumerate(ROLE_NAMES[role]) if word in words)
            candidates.append((rank, index, role))
    return {role: index for _, index, role in sorted(candidates, reverse=True)}


def require_closed_quotes(path: Path, rows: dict[int, str], dialect: Dialect) -> None:
    """Raise InputError for the first of `rows` that ends inside a quoted field."""
    open_field = re.compile(rf'(^|[{dialect.separator or r"\s"}]) *"([^"]|"")*$')
    for index, line in rows.items():
        if line.count('"') % 2 and open_field.search(line):
            raise InputError(f"{path}, line {index + 1}: a quoted field has a line break or no closing quote.")


def parse_rows(
    path: Path, rows: dict[int, str], dialect: Dialect, column_count: int, numeric_columns: list[int]
) -> list[np.ndarray]:
    """Parse `rows`, keyed by line index, into columns. Those in `numeric_columns` must hold numbers or NaN."""
    for index, line in rows.items():
        # `str.split` is fast, and overcounts only quoted fields.
        if len(line.split(dialect.separator)) > column_count and len(dialect.split_fields(line)) > column_count:
            require_closed_quotes(path, {index: line}, dialect)
            value_count = len(dialect.split_fields(line))
            raise InputError(
                f"{path}, line {index + 1}: {value_count} values, where the first lines have {column_count}."
            )
    if not rows:
        return [np.empty(0)] * column_count
    text = "\n".join([line.rstrip("\r\n") for line in rows.values()]).encode(errors="replace")
    options = {"sep": dialect.separator or r"\s+", "decimal": dialect.decimal, "thousands": dialect.thousands}
    if dialect.thousands == " ":  # pandas takes only one ASCII separator
        text = re.sub(rf"(?<=\d){DIGIT_GROUP_SEPARATOR}(?=\d{{3}})", "", text.decode()).encode()
        del options["thousands"]
    try:
        if b"\0" in text:  # pandas would end the field there
            raise ValueError(f"line {next(index for index, line in rows.items() if '\0' in line) + 1} has a NUL byte")
        table = pd.read_csv(
            io.BytesIO(text), names=range(column_count), skipinitialspace=True, low_memory=False, **options
        )
        if len(table) != len(rows) or not isinstance(table.index, pd.RangeIndex):
            raise ValueError(f"its lines do not split into {column_count} columns")
    except (ValueError, OverflowError) as error:
        require_closed_quotes(path, rows, dialect)
        raise InputError(f"Cannot read {path}: {str(error).strip()}.") from error
    columns = [table[i].to_numpy() for i in range(column_count)]
    for i in numeric_columns:
        if columns[i].dtype.kind not in "iuf":
            index = next(
                (index for index, line in rows.items() if i not in dialect.find_numeric_columns(line)), min(rows)
            )
            raise InputError(f"{path}, line {index + 1}: column {i + 1} is no number in '{rows[index].strip()[:80]}'.")
    return columns


def set_field(line: str, dialect: Dialect, column: int, value: object) -> str:
    """Return `line` with the field at `column` replaced or appended."""
    body = line.rstrip("\r\n")
    if dialect.separator and body.count(dialect.separator) == column - 1 and '"' not in body:  # the fast path
        return f"{body}{dialect.separator}{value}{line[len(body) :]}"
    fields = dialect.split_fields(line)
    if dialect.separator is None and column == len(fields):  # preserves the spacing
        return f"{body} {value}{line[len(body) :]}"
    if dialect.separator is None and column == len(fields) - 1:
        return f"{body.rstrip().removesuffix(fields[-1])}{value}{line[len(body.rstrip()) :]}"
    fields += ["" if dialect.separator else "nan"] * (column + 1 - len(fields))
    fields[column] = str(value)
    return (dialect.separator or " ").join(fields) + line[len(body) :]


class TextFile(Table):
    """Title lines, an optional header, and one point per line. Without a header, the first columns are x, y and z."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as file:
            charset = charset_normalizer.from_bytes(file.read(2**16), threshold=1, cp_isolation=ENCODINGS).best()
        if charset is None:
            raise InputError(f"{path} is not text.")
        self.encoding = "utf_8_sig" if charset.bom and charset.encoding == "utf_8" else charset.encoding
        head = list(islice(self._iterate_lines(), 5 * SAMPLE_LINES))
        self.start_index = 0  # of the first point line
        self.has_count_lines = any(map(COUNT_LINE.match, head[:3]))
        candidates = dict(islice(self._iterate_point_lines(head), SAMPLE_LINES))
        dialects = (item for item in DIALECTS if any((item.separator or "") in line for line in head or [""]))
        self.dialect = max(dialects, key=lambda dialect: _score_dialect(dialect, list(candidates.values())))
        point_indices = [i for i, line in candidates.items() if len(self.dialect.find_numeric_columns(line)) >= 3]
        if not point_indices:
            example = (
                f", such as line {max(candidates) + 1}, {head[max(candidates)].strip()[:80]!r}" if candidates else ""
            )
            raise InputError(f"{path} holds no points: none of its first lines has three numbers{example}.")
        self._find_header(head[: point_indices[-1]], point_indices[0])
        rows = {i: candidates[i] for i in point_indices if i > self.header_index}
        self.start_index = next(i for i, line in candidates.items() if i in rows or self._is_incomplete_point(i, line))
        require_closed_quotes(path, {i: line for i, line in candidates.items() if i >= self.header_index}, self.dialect)
        self._read_units(head[: self.start_index])
        self._resolve_columns(rows, head[: self.start_index])

    def _resolve_columns(self, rows: dict[int, str], titles: list[str]) -> None:
        """Validate the sample `rows` against `names`, detect a headerless class column, and pad `names`."""
        fields = [self.dialect.split_fields(line) for line in rows.values()]
        column_count = max(map(len, fields))
        numeric_columns = self.dialect.find_numeric_columns(rows[min(rows)])
        if self.dialect.separator is None and column_count > len(self.names):
            grouped = [i for i, line in rows.items() if GROUPED_COORDINATES.match(line)]
            is_ragged = any(len(line.split()) < column_count for line in rows.values())
            if len(grouped) == len(rows) or (grouped and is_ragged):
                raise InputError(f"{self.path}, line {grouped[0] + 1}: blanks separate both thousands and columns.")
        if self.header_index < 0:
            class_count = sum("".join(row[column_count - 1 :]).strip() in HEADERLESS_CLASSES.values() for row in fields)
            if column_count > 3 and 2 * class_count > len(rows):
                self.roles["class"] = column_count - 1
            if numeric_columns[:3] != [0, 1, 2] or self._is_ambiguous(fields, titles):
                raise InputError(
                    f"Cannot tell which columns of {self.path} are x, y and z. Name them in a header line."
                )
        elif len(numeric_columns) > len(self.names):
            raise InputError(
                f"{self.path}, line {self.start_index + 1}: {len(self.names)} names for {len(numeric_columns)} values. "
                "Do its numbers contain the separator?"
            )
        self.names += [""] * (column_count - len(self.names))

    def _find_header(self, lines: list[str], first_point_index: int) -> None:
        self.header_index = -1
        self.names, self.roles = [], {"x": 0, "y": 1, "z": 2}
        for index, line in enumerate(lines[: first_point_index + 20]):  # a title may hold three numbers, as in a date
            names = self._split_names(line)
            roles = assign_column_roles(names)
            if roles.keys() >= {"x", "y", "z"}:
                self.header_index, self.names, self.roles = index, names, roles
                return

    def _is_incomplete_point(self, index: int, line: str) -> bool:
        """Return whether a line above the first complete point is a point too, rather than a title."""
        number_count = len(self.dialect.find_numeric_columns(line))
        if self.header_index >= 0:
            return index > self.header_index and number_count > 0
        fields = self.dialect.split_fields(line)
        return number_count == 2 and any(field.strip().lower() in MISSING_VALUES for field in fields[:3])

    def _split_names(self, line: str) -> list[str]:
        line = line.lstrip("#/ ")
        names = self.dialect.split_fields(line) if self.dialect.separator else BLANK_SEPARATED_NAME.findall(line)
        return [name.strip().strip('"') for name in names]

    def _read_units(self, lines: list[str]) -> None:
        """Set `units` from the column names and from any units row among `lines`, such as `m,m,ft`."""
        columns = [self.roles[axis] for axis in "xyz"]
        unit_rows = [[parse_column_name(self.names[i])[1] if self.names else None for i in columns]]
        for index, line in enumerate(lines):
            fields = dict(enumerate(self._split_names(line)))
            x, y, z = [fields.get(i, "").strip("-") for i in columns]
            if index != self.header_index and (x == y or (parse_unit(x) and parse_unit(y))):
                units = [parse_unit(text) for text in (x, y, z)]
                unit_rows.append(units)
                if units[0] and z and not units[2]:
                    raise InputError(f"{self.path}, line {index + 1}: unknown z unit '{z}'. Use m, ft or US ft.")
        horizontal = {unit for row in unit_rows for unit in row[:2] if unit}
        vertical = {row[2] for row in unit_rows if row[2]}
        for axes, names in (("x and y", horizontal), ("z", vertical)):
            if len(names) > 1:
                raise InputError(f"{self.path} gives {axes} different units: {' and '.join(sorted(names))}.")
        self.units = (next(iter(horizontal), None), next(iter(vertical), None))

    def _is_ambiguous(self, rows: list[list[str]], titles: list[str]) -> bool:
        """Return whether the file has unknown column names, or starts with point ids as survey instruments write."""
        column_count = len(rows[0][: self.roles.get("class")])
        ids = [int(row[0]) for row in rows if re.fullmatch(r"\s*\d{1,18}\s*", row[0])]
        if column_count > 3 and len(ids) == len(rows) > 2 and np.median(np.diff(ids)) == 1:
            return True
        names = next((self.dialect.split_fields(line) for line in titles[::-1] if not NON_POINT_LINE.match(line)), [])
        if len(names) != column_count or not (self.dialect.separator or any(parse_column_name(n)[0] for n in names)):
            return False
        return all(map(str.strip, names)) and not all(map(parse_unit, names[:3]))

    def _iterate_lines(self) -> Iterator[str]:
        # Bytes that are not valid in the encoding pass through to the copy.
        with self.path.open(encoding=self.encoding, errors="surrogateescape", newline="") as file:
            try:
                yield from file
            except UnicodeError as error:
                raise InputError(f"{self.path} is damaged: {error}.") from error

    def _iterate_point_lines(self, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Yield the index and text of each point line. Most start with a digit, which skips the regex."""
        for index, line in islice(enumerate(lines), self.start_index, None):
            is_point = line[0].isdigit() or not NON_POINT_LINE.match(line)
            if is_point and not (self.has_count_lines and COUNT_LINE.match(line)):
                yield index, line

    def read_classes(self) -> np.ndarray:
        if "class" in self.roles:
            return super().read_classes()
        return np.zeros(sum(1 for _ in self._iterate_point_lines(self._iterate_lines())), np.uint8)

    def read_columns(self, max_rows: int | None = None) -> list[np.ndarray]:
        rows = dict(islice(self._iterate_point_lines(self._iterate_lines()), max_rows))
        axes = [self.roles[axis] for axis in "xyz"]
        columns = parse_rows(self.path, rows, self.dialect, len(self.names), axes)
        is_finite = np.isfinite([columns[i] for i in axes]).all(axis=0)
        if not is_finite.all():
            index = list(rows)[np.argmin(is_finite)]
            raise InputError(f"{self.path}, line {index + 1}: a coordinate is missing in '{rows[index].strip()[:80]}'.")
        return columns

    def rewrite_classes(self, file: BinaryIO, classes: np.ndarray) -> None:
        column = self.roles.get("class", len(self.names))
        lines = list(self._iterate_lines())
        labels = [HEADERLESS_CLASSES.get(value, value) if self.header_index < 0 else value for value in range(256)]
        for (index, line), value in zip(self._iterate_point_lines(lines), classes.tolist(), strict=True):
            lines[index] = set_field(line, self.dialect, column, labels[value])
        if self.header_index >= 0 and "class" not in self.roles:
            column = max(column, len(self.dialect.split_fields(lines[self.header_index])))
            lines[self.header_index] = set_field(lines[self.header_index], self.dialect, column, CLASS_COLUMN)
        text = io.TextIOWrapper(file, self.encoding, "surrogateescape", newline="")
        text.writelines(lines)
        text.detach()


def _score_dialect(dialect: Dialect, lines: list[str]) -> tuple[int, float]:
    """Return the number of `lines` that parse as points, and the fraction of their fields that are numbers."""
    point_count = number_count = field_count = 0
    for line in lines:
        if len(columns := dialect.find_numeric_columns(line)) >= 3:
            point_count += 1
            number_count += len(columns)
            field_count += len(dialect.split_fields(line))
    return point_count, number_count / max(field_count, 1)
