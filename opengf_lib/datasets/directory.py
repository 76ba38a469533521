"""A user's corpus: labelled LAS or LAZ files in the train, validation and test subdirectories of one directory."""

import logging
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.recipe import merge_classes
from opengf_lib.datasets.site import Site
from opengf_lib.errors import InputError
from opengf_lib.io.crs import read_header_reference
from opengf_lib.io.las import open_point_reader, read_cloud
from opengf_lib.io.points import GROUND, LAS_SUFFIXES, SAMPLE_POINTS
from opengf_lib.paths import hash_file, list_files_recursively

DIRECTORY_SPLITS = ("train", "validation", "test")

log = logging.getLogger(__name__)


def list_directory_sites(directory: Path) -> list[Site]:
    """Return one site per file, named by its stem. Outside `test`, a stem of several splits gets its split as a prefix.

    Raises
    ------
    InputError
        If a split has no file, two files get one name, or a file is damaged or has no ground point.
    """
    files = [(split, path) for split in DIRECTORY_SPLITS for path in _list_split_files(directory, split)]
    split_counts = Counter(stem for _, stem in {(split, path.stem.lower()) for split, path in files})
    sites: dict[str, Site] = {}
    for split, path in files:
        name = f"{split}_{path.stem}" if split != "test" and split_counts[path.stem.lower()] > 1 else path.stem
        if other := sites.get(name.lower()):
            raise InputError(f"{other.path} and {path} are both the site {name}. Rename one.")
        description = _inspect_file(path)
        source = {"files": {path.name: hash_file(path)}}
        credit = path.relative_to(directory).as_posix()
        read_window = partial(_read_window, path)
        sites[name.lower()] = Site(name, split, "", credit, read_window, path, source=source, description=description)
    return list(sites.values())


def _list_split_files(directory: Path, split: str) -> list[Path]:
    paths = [
        path
        for subdirectory in sorted(directory.iterdir())
        if subdirectory.name.lower() == split and subdirectory.is_dir()
        for path in list_files_recursively(subdirectory)
        if path.suffix.lower() in LAS_SUFFIXES and not path.name.startswith(".")
    ]
    if not paths:
        raise InputError(
            f"Found no LAS or LAZ file in {directory / split}. A corpus directory needs at least one labelled file "
            f"in each of its subdirectories {', '.join(DIRECTORY_SPLITS)}."
        )
    return paths


def _inspect_file(path: Path) -> str:
    """Return a description of the file's CRS and units. Raise InputError unless the file has a ground point."""
    with open_point_reader(path) as reader:
        reference = read_header_reference(reader.header)
        if not any(GROUND in np.asarray(points.classification) for points in reader.chunk_iterator(SAMPLE_POINTS)):
            raise InputError(f"{path} has no ground labels: expected points of class {GROUND}, found none.")
    if not reference.crs:
        log.info(f"{path}: {reference}.")
    return str(reference)


def _read_window(path: Path, window: float) -> PointCloud:
    cloud = merge_classes(read_cloud(path))
    if not cloud.ground.any():
        raise InputError(f"{path} has no ground labels: every point of class {GROUND} is withheld or overlap.")
    return cloud.crop_window(window)
