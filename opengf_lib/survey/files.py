"""The input files of a survey, their common spatial reference, their points and their output paths."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opengf_lib.errors import InputError
from opengf_lib.io import open_points
from opengf_lib.io.crs import SpatialReference
from opengf_lib.io.points import LAS_SUFFIXES, PLY_PCD_SUFFIXES, SUFFIXES, TEXT_SUFFIXES, PointFile
from opengf_lib.methods import MAX_COORDINATE
from opengf_lib.survey.classes import NOISE, get_class_roles

MAX_POINTS = 50_000_000_000  # in one call
MAX_POINTS_IN_MEMORY = 200_000_000

log = logging.getLogger(__name__)


@dataclass
class Survey:
    """The files whose headers could be read, and an error message for each of the others."""

    files: list[PointFile]
    failures: list[str]
    srs: SpatialReference
    scale: np.ndarray  # metres per unit along x, y and z

    def raise_failures(self) -> None:
        if self.failures:
            raise InputError("\n".join(self.failures))

    def read_points(self, fraction: float = 1.0) -> tuple[np.ndarray, ...]:
        """Return the coordinates in metres, the roles and the withheld mask of a random `fraction` of the points."""
        parts = [(np.empty((0, 3)), np.empty(0, np.uint8), np.empty(0, bool))]
        rng = np.random.default_rng(0)
        for file in self.files:
            with collect_errors(self.failures):
                roles = get_class_roles(file)
                for xyz, classes, withheld_mask in file.iterate_chunks():
                    selection = rng.random(len(xyz)) < fraction if fraction < 1 else slice(None)
                    parts.append((xyz[selection] * self.scale, roles[classes[selection]], withheld_mask[selection]))
            if sum(len(xyz) for xyz, _, _ in parts) > MAX_POINTS_IN_MEMORY:  # a text file has no count in its header
                raise InputError(f"The files hold more than the {MAX_POINTS_IN_MEMORY:,} points that one call takes.")
        self.raise_failures()
        return tuple(map(np.concatenate, zip(*parts, strict=True)))


@contextmanager
def collect_errors(failures: list[str]) -> Iterator[None]:
    """Suppress an InputError or OSError, and append its message to `failures`."""
    try:
        yield
    except (InputError, OSError) as error:
        failures.append(str(error))


def open_survey(paths: Sequence[Path], units: str | None, z_units: str | None, max_points: int = MAX_POINTS) -> Survey:
    """Read the files' headers. Raise InputError above `max_points`, or if their spatial references differ."""
    files: list[PointFile] = []
    failures: list[str] = []
    sample = np.empty((0, 3))
    for path in paths:
        with collect_errors(failures):
            file = open_points(path)
            if not len(sample) and file.point_count <= max_points:
                sample = file.read_sample()
            files.append(file)
    if not files:
        raise InputError("\n".join(failures) or "No input was given.")
    point_count = sum(file.point_count for file in files)
    if point_count > max_points:
        subject = paths[0] if len(paths) == 1 else f"The {len(paths)} files"
        raise InputError(f"{subject}: {point_count:,} points are more than the {max_points:,} that one call takes.")
    references = {file.path: file.read_spatial_reference(units).override_z_units(z_units) for file in files}
    srs = _select_common_reference(references)
    return Survey(files, failures, srs, srs.compute_scale(sample))


def iterate_valid_chunks(file: PointFile, scale: np.ndarray, roles: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the points that are neither noise nor withheld, in metres, with their indices and classes."""
    start = 0
    for points in file.iterate_chunks():
        indices = np.flatnonzero(~points.withheld & (roles != NOISE).take(points.classes))
        if len(indices):
            xyz = points.xyz if len(indices) == len(points.xyz) else points.xyz.take(indices, axis=0)
            if (scale != 1).any():
                xyz = xyz * scale
            magnitude = max(-xyz.min(), xyz.max())
            if not magnitude < MAX_COORDINATE:
                raise InputError(f"{file.path} has a coordinate of {magnitude:g} m; the limit is {MAX_COORDINATE:g}.")
            yield xyz, start + indices, points.classes[indices]
        start += len(points.xyz)


def list_input_files(inputs: Sequence[Path | str]) -> list[Path]:
    """Return the distinct input files. A directory expands to its LAS and LAZ files, or else its other point files."""
    files: dict[Path, Path] = {}
    for input_path in map(Path, inputs):
        if not input_path.exists():
            raise InputError(f"{input_path} does not exist.")
        paths = [input_path]
        if input_path.is_dir():
            paths = sorted(path for path in input_path.iterdir() if path.name[0] != ".")
            paths = [path for path in paths if path.suffix.lower() in SUFFIXES]
            paths = [path for path in paths if path.suffix.lower() in LAS_SUFFIXES] or paths
        if not paths:
            raise InputError(f"{input_path} holds no point file ({', '.join(SUFFIXES)}).")
        files |= {path.resolve(): path for path in paths}
    return list(files.values())


def map_output_paths(sources: list[Path], output: Path) -> dict[Path, Path]:
    """Return the output path of each source. Raise InputError if one is an input, or if two are equal."""
    if output.is_dir() or not (output.is_file() or output.suffix[1:].isalpha()):
        targets = {source: output / source.name.replace(".copc.", ".") for source in sources}
    elif len(sources) > 1:
        raise InputError(f"There are {len(sources)} input files, so the output must be a directory, not {output}.")
    else:
        for source in sources:
            _require_output_format(source, output)
        targets = dict.fromkeys(sources, output)
    require_distinct_outputs(sources, *targets.values())
    source_by_name: dict[str, Path] = {}
    for source, target in targets.items():
        other = source_by_name.setdefault(target.name.lower(), source)
        if other != source:
            raise InputError(f"{other} and {source} would both be written to {target}.")
    return targets


def _require_output_format(source: Path, output: Path) -> None:
    """Raise InputError unless `output` is LAS, LAZ or in the format of `source`."""
    suffix = source.suffix.lower()
    same_format = TEXT_SUFFIXES if suffix in TEXT_SUFFIXES else [suffix] if suffix in PLY_PCD_SUFFIXES else []
    allowed = [*LAS_SUFFIXES, *same_format]
    if output.suffix.lower() not in allowed:
        names = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
        raise InputError(f"The output must be a {names} file or a directory, not {output}.")


def require_distinct_outputs(sources: Sequence[Path], *targets: Path) -> None:
    """Raise InputError if a target is the same file as a source, also through a link."""
    inodes = {(stat.st_dev, stat.st_ino) for stat in map(Path.stat, sources)}
    for target in targets:
        if target.exists() and (target.stat().st_dev, target.stat().st_ino) in inodes:
            raise InputError(f"{target} is an input. Name another output: inputs are never replaced.")


def _select_common_reference(references: dict[Path, SpatialReference]) -> SpatialReference:
    """Return the most complete of `references`, and log their warnings. Raise InputError if they are incompatible."""
    common_path, common = max(references.items(), key=lambda item: (bool(item[1].vertical_crs), bool(item[1].crs)))
    paths_by_warning: dict[str, list[Path]] = {}
    for path, srs in references.items():
        if not srs.is_compatible(common):
            advice = "Transform them to one CRS, or process them separately"
            if not (srs.crs and common.crs) or srs.vertical != common.vertical:
                advice = "If a file omits or misstates its units, give --units or --z-units (m, ft or us-ft)"
            raise InputError(f"{common_path} ({common}) and {path} ({srs}) differ in CRS or units. {advice}.")
        for warning in srs.warnings:
            paths_by_warning.setdefault(warning, []).append(path)
    for warning, (path, *others) in paths_by_warning.items():
        log.warning(f"{path} and {len(others)} more: {warning}" if others else f"{path}: {warning}")
    return common
