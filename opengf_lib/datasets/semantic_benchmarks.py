"""Nurunnabi 2021's three datasets, in the layouts in which they are downloaded."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.semantic import SPLITS, Dataset, read_cloud_with_attributes, remap_classes
from opengf_lib.errors import InputError
from opengf_lib.io.ply_pcd import PlyPcdFile
from opengf_lib.paths import get_cache_directory, get_mirror_directory, list_files_recursively

VAIHINGEN = ("power line", "low vegetation", "impervious surface", "car", "fence", "roof", "facade", "shrub", "tree")
DALES = ("unclassified", "ground", "vegetation", "car", "truck", "power line", "fence", "pole", "building")
LUXEMBOURG = {"ground": [2], "vegetation": [3, 4, 5], "building": [6]}
SPLIT_BUFFER = 5.0  # metres between Vaihingen's training and validation areas

Files = dict[str, list[Path]]


def _find_matching_files(directory: Path, pattern: str) -> list[Path]:
    """Return the files whose lower-case path below `directory` ends in the regex `pattern`, sorted by name."""
    paths = (path for path in list_files_recursively(directory) if not path.name.startswith("."))
    matches = (p for p in paths if re.search(f"{pattern}$", "/" + p.relative_to(directory).as_posix().lower()))
    return sorted(matches, key=lambda path: (path.name.lower(), path))


def _find_vaihingen_files(directory: Path) -> Files:
    training = _find_matching_files(directory, r"/vaihingen3d_traini(ni|n)g\.pts(\.gz)?")[:1]
    test = _find_matching_files(directory, r"/vaihingen3d_eval_with_ref\.pts(\.gz)?")[:1]
    return dict(zip(SPLITS, (training, training, test), strict=True))


def _find_dales_files(directory: Path) -> Files:
    """Select 8 training, 1 validation and 1 test tile, like the paper, which does not name its tiles."""
    suffix = (
        "la[sz]" if _find_matching_files(directory, r"/train/[^/]+\.la[sz]") else "ply"
    )  # only LAS has the paper's inputs
    training, test = (_find_matching_files(directory, rf"/{split}/[^/]+\.{suffix}") for split in ("train", "test"))
    training = list({path.name[:10]: path for path in training}.values())[:9]  # one version of each tile
    return dict(zip(SPLITS, (training[:-1], training[-1:], test[:1]), strict=True))


def _find_luxembourg_files(directory: Path) -> Files:
    """Select 2 training, 1 validation and 1 test tile, by name."""
    tiles = list({path.stem.lower(): path for path in _find_matching_files(directory, r"\.la[sz]")}.values())
    return dict(zip(SPLITS, (tiles[:2], tiles[2:3], tiles[3:4]), strict=True))


def _read_vaihingen(path: Path, split: str) -> PointCloud:
    try:
        table = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if table.shape[1] != 7:
        raise InputError(f"{path} is not a labelled Vaihingen file: expected 7 columns, found {table.shape[1]}.")
    attributes = {"intensity": table[:, 3], "return_number": table[:, 4]}
    cloud = PointCloud(
        table[:, :3], _validate_labels(path, table[:, 6], VAIHINGEN), attributes, path.name.partition(".")[0]
    )
    if split == "test":
        return cloud
    # The paper validates on a random 20% of the points, whose neighbours are training points. Use the western 20%.
    x = cloud.xyz[:, 0]
    border = np.percentile(x, 20)
    return cloud[x > border + SPLIT_BUFFER] if split == "train" else cloud[x <= border]


def _read_dales(path: Path, split: str) -> PointCloud:
    if path.suffix.lower() != ".ply":
        cloud = read_cloud_with_attributes(path)
        _validate_labels(path, cloud.classes, DALES)
        return cloud
    file = PlyPcdFile(path, elements=("vertex", "testing"))
    columns = dict(zip(map(str.lower, file.names), file.read_columns(), strict=True))
    if (labels := columns.get("sem_class", columns.get("class"))) is None:
        raise InputError(f"{path} is not a DALES tile: it has neither class nor sem_class.")
    attributes = {name: columns[name] for name in columns.keys() & {"intensity"}}
    xyz = np.column_stack([columns[axis] for axis in "xyz"])
    return PointCloud(xyz, _validate_labels(path, labels, DALES), attributes, path.stem)


def _read_luxembourg(path: Path, split: str) -> PointCloud:
    return remap_classes(read_cloud_with_attributes(path), LUXEMBOURG.values())


def _validate_labels(path: Path, codes: np.ndarray, classes: tuple[str, ...]) -> np.ndarray:
    if not np.isin(codes, range(len(classes))).all():
        raise InputError(f"{path} does not have the dataset's labels: expected 0 to {len(classes) - 1} only.")
    return codes.astype(np.uint8)


class Benchmark(NamedTuple):
    """A dataset's classes, and the functions that find and read its files."""

    classes: tuple[str, ...]
    rare: tuple[str, ...]
    find_files: Callable[[Path], Files]
    read_file: Callable[[Path, str], PointCloud]
    required_files: str  # for the error message


BENCHMARKS = {
    "vaihingen": Benchmark(
        VAIHINGEN,
        ("power line", "car", "fence"),
        _find_vaihingen_files,
        _read_vaihingen,
        "Vaihingen3D_Traininig.pts and Vaihingen3D_EVAL_WITH_REF.pts, from ISPRS's 3D semantic labelling benchmark",
    ),
    "dales": Benchmark(
        DALES,
        ("unclassified", "truck", "fence", "pole"),
        _find_dales_files,
        _read_dales,
        "the unpacked directories train/ (2 or more tiles) and test/ (1 or more), from the University of Dayton",
    ),
    "luxembourg": Benchmark(
        (*LUXEMBOURG, "unclassified"),
        ("unclassified",),
        _find_luxembourg_files,
        _read_luxembourg,
        "four unzipped LAZ tiles of the 2019 survey, from https://data.public.lu",
    ),
}


def list_benchmark_files(name: str) -> Files:
    """Return each split's files, from the dataset's directory in the mirror."""
    directory = (get_mirror_directory() or get_cache_directory()) / name
    benchmark = BENCHMARKS[name]
    files = benchmark.find_files(directory)
    if not all(files.values()):
        raise InputError(f"{directory} must hold {benchmark.required_files}. OPENGF_DATA sets the parent directory.")
    return files


def read_benchmark_dataset(name: str) -> Dataset:
    """Read Vaihingen, DALES or Luxembourg."""
    benchmark = BENCHMARKS[name]
    files = list_benchmark_files(name)
    areas = {split: [benchmark.read_file(path, split) for path in paths] for split, paths in files.items()}
    for split, clouds in areas.items():
        for path, cloud in zip(files[split], clouds, strict=True):
            if not len(cloud):
                raise InputError(f"{path} has no points for {name}'s {split} area.")
    return Dataset(name, benchmark.classes, benchmark.rare, areas)
