"""Readers and writers for the papers' datasets: OpenGF, and the ISPRS filter test."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from opengf_lib.cloud import GROUND, NON_GROUND, PointCloud
from opengf_lib.datasets.scenes import SCENES
from opengf_lib.datasets.site import TEST_SPLITS, Site
from opengf_lib.errors import InputError, require_known
from opengf_lib.io.las import build_las, read_cloud, write_las
from opengf_lib.io.points import LAS_SUFFIXES
from opengf_lib.paths import list_files_recursively

OPENGF_SPLITS = ("train", "validation", *TEST_SPLITS)
OPENGF_LAYOUT = "Training/<terrain>/S1/S1_1.laz, Validation/S1_v.laz, Test/T1.laz"
OPENGF_SOURCE = "https://github.com/Nathan-UW/OpenGF"
# The samples that may be inspected during method development. No sample is used for training or tuning.
ISPRS_DEVELOPMENT = ("samp12", "samp22", "samp41", "samp52", "samp71")


def read_isprs(path: Path | str) -> PointCloud:
    """Read a sample of the ISPRS filter test: x, y, z and a label in which 0 is ground."""
    try:
        table = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    except OSError as error:
        raise InputError(
            f"Cannot read {path}. The ISPRS samples are in sample_data/ of https://github.com/thomaspingel/neilpy; "
            "the study downloads them, or takes them from isprs/ in the directory that OPENGF_DATA names."
        ) from error
    except ValueError as error:
        raise InputError(f"{path} is not an ISPRS sample: {error}") from error
    if table.shape[1] != 4 or not np.isin(table[:, 3], [0, 1]).all():
        raise InputError(f"{path} is not an ISPRS sample: expected four columns, the last 0 or 1.")
    labels = np.where(table[:, 3] == 0, GROUND, NON_GROUND).astype(np.uint8)
    return PointCloud(table[:, :3], labels, name=Path(path).stem)


def list_opengf_sites(directory: Path) -> list[Site]:
    """Return the blocks and test sites below `directory`, matched by file name, case-insensitively."""
    sites: dict[str, Site] = {}
    for path in list_files_recursively(directory):
        name = path.stem.upper()
        if path.suffix.lower() not in LAS_SUFFIXES:
            continue
        if block := re.fullmatch(r"(S[1-9])_(V?)\d*", name):
            scene = block[1]
            split = "validation" if block[2] else "train"
        elif name in ("T1", "T2", "T3"):
            scene = ""
            split = list(TEST_SPLITS)[int(name[1]) - 1]
        else:
            continue
        if name in sites:
            raise InputError(f"{sites[name].path} and {path} are both {name}. Keep one.")
        sites[name] = Site(name, split, scene, "OpenGF layout", partial(_read_opengf, path), path)
    if missing := [split for split in OPENGF_SPLITS if all(site.split != split for site in sites.values())]:
        raise InputError(
            f"{directory} lacks OpenGF's {', '.join(missing)} files. Download the dataset by the links at "
            f"{OPENGF_SOURCE} and put it there, as {OPENGF_LAYOUT}. OPENGF_DATA sets the parent directory."
        )
    return list(sites.values())


def _read_opengf(path: Path, window: float) -> PointCloud:
    cloud = read_cloud(path, attributes=())
    if not len(cloud) or cloud.classes.max() > GROUND:
        raise InputError(f"{path} is not an OpenGF file: expected at least one point, and only classes 0, 1 and 2.")
    return cloud.crop_window(window)


def write_opengf(directory: Path | str, blocks: Iterable[tuple[PointCloud, str, str]]) -> list[Path]:
    """Write (cloud, split, scene) triples as LAZ files in OpenGF's layout, and return their paths.

    Coordinates have millimetre resolution. The files have no CRS, because the sites may have different ones.

    Parameters
    ----------
    directory : Path or str
    blocks : iterable of (PointCloud, str, str)
        The split is train, validation or one of TEST_SPLITS; the scene is S1 to S9.

    Raises
    ------
    InputError
        If a split or scene is unknown, or a test split has more than one cloud.
    """
    block_counts: Counter[tuple[str, str]] = Counter()
    paths = []
    for cloud, split, scene in blocks:
        require_known("split", split, OPENGF_SPLITS)
        if split in TEST_SPLITS:
            name = f"Test/T{list(TEST_SPLITS).index(split) + 1}"
        else:
            require_known("scene", scene, SCENES)
            block_counts[split, scene] += 1
            number = block_counts[split, scene]
            training_name = f"Training/{SCENES[scene].terrain}/{scene}/{scene}_{number}"
            name = training_name if split == "train" else f"Validation/{scene}_v{number if number > 1 else ''}"
        path = Path(directory) / f"{name}.laz"
        if path in paths:
            raise InputError(f"OpenGF's layout has one file for {split}; concatenate its clouds first.")
        write_las(path, build_las(cloud.xyz, cloud.classes, 0.001))
        paths.append(path)
    return paths
