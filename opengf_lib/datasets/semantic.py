"""Semantic segmentation datasets for PointNet: fixed areas of the open corpus, or simulated substitutes."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from opengf_lib.cloud import PointCloud, concatenate_clouds, defer_cloud
from opengf_lib.datasets import simulator
from opengf_lib.datasets.catalog import describe_points, list_files, read_catalog
from opengf_lib.datasets.download import fetch_files
from opengf_lib.io.crs import SpatialReference, build_epsg_reference
from opengf_lib.io.las import read_cloud

SPLITS = ("train", "validation", "test")
COLOUR = ("red", "green", "blue")
SCAN_ANGLE_STEP = 0.006  # degrees, in LAS point formats 6 to 10; the older ones count whole degrees


@dataclass(frozen=True)
class Dataset:
    """Training, validation and test areas, whose labels index `classes`. An ablation removes the `rare` classes."""

    name: str
    classes: tuple[str, ...]
    rare: tuple[str, ...]
    areas: dict[str, list[PointCloud]]

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of the classes, points, labels and attributes."""
        digest = hashlib.sha256(repr((self.classes, self.rare)).encode())
        for split, clouds in self.areas.items():
            for cloud in clouds:
                digest.update(f"{split} {cloud.fingerprint} {list(cloud.attributes)}".encode())
                for values in cloud.attributes.values():
                    digest.update(np.ascontiguousarray(values, np.float32).data)
        return digest.hexdigest()

    @cached_property
    def identity(self) -> str:
        """The key of stored runs, computed without loading any catalog area."""
        areas = {split: [cloud.identity for cloud in clouds] for split, clouds in self.areas.items()}
        return hashlib.sha256(repr((self.classes, self.rare, areas)).encode()).hexdigest()

    def count_classes(self) -> pd.DataFrame:
        """Return the point count of each class (rows) in each split (columns)."""
        counts = {
            split: sum(np.bincount(cloud.classes, minlength=len(self.classes)) for cloud in clouds)
            for split, clouds in self.areas.items()
        }
        return pd.DataFrame(counts, index=self.classes)

    def crop_window(self, size: float) -> "Dataset":
        """Crop each area to its central square of `size` metres; 0 keeps the whole area."""
        areas = {split: [cloud.crop_window(size) for cloud in clouds] for split, clouds in self.areas.items()}
        return replace(self, areas=areas)


def list_dataset_sites(names: Collection[str]) -> set[str]:
    """Return the catalog sites that the datasets `names` are cropped from."""
    return {area["site"] for name in names for split in SPLITS for area in read_catalog()["areas"][name][split]}


def load_open_dataset(name: str) -> Dataset:
    """Return the dataset `name` of the catalog's `areas`, with lazily loaded clouds."""
    spec = read_catalog()["areas"][name]
    codes = list(spec["classes"].values())
    read_site = cache(partial(_read_site, codes=codes))

    def defer_area(site: str, window: list[float] | None = None) -> PointCloud:
        def load_area() -> PointCloud:
            x, y, _ = read_site(site).xyz.T
            west, south, east, north = window or (-np.inf, -np.inf, np.inf, np.inf)
            return read_site(site)[(west <= x) & (x < east) & (south <= y) & (y < north)]

        entry = read_catalog()["sites"][site]
        return defer_cloud(site, [describe_points(entry), entry["attributes"], codes, window], load_area)

    areas = {split: [defer_area(**area) for area in spec[split]] for split in SPLITS}
    return Dataset(name, (*spec["classes"], "other"), tuple(spec["rare"]), areas)


def simulate_dataset(name: str) -> Dataset:
    """Simulate villages as a substitute for one of the catalog's `areas`."""
    first_seed = len(SPLITS) * list(read_catalog()["areas"]).index(name)
    areas = {split: [simulator.simulate_village(100, first_seed + index)] for index, split in enumerate(SPLITS)}
    return Dataset(f"simulated {name}", simulator.VILLAGE_CLASSES, ("low vegetation",), areas)


def read_cloud_with_attributes(path: Path, reference: SpatialReference | None = None) -> PointCloud:
    """Read a LAS file with intensity, return number, scan angle in degrees and, if present, colour."""
    cloud = read_cloud(path, reference, ("intensity", "return_number", "scan_angle", "scan_angle_rank", *COLOUR))
    fields = dict(cloud.attributes)
    angle = fields.pop("scan_angle_rank") if "scan_angle_rank" in fields else fields["scan_angle"] * SCAN_ANGLE_STEP
    return replace(cloud, attributes=fields | {"scan_angle": angle.astype(np.float32)})


def remap_classes(cloud: PointCloud, groups: Collection[int | list[int]]) -> PointCloud:
    """Replace each class code by its index in `groups`, and all other codes by `len(groups)`."""
    class_map = np.full(256, len(groups), np.uint8)
    for index, codes in enumerate(groups):
        class_map[codes] = index
    return replace(cloud, labels=class_map[cloud.classes])


def _read_site(name: str, codes: Collection[int]) -> PointCloud:
    entry = read_catalog()["sites"][name]
    reference = build_epsg_reference(entry["epsg"])
    tiles = [read_cloud_with_attributes(path, reference) for path in fetch_files(list_files(name, entry))]
    cloud = concatenate_clouds(tiles)
    groups = {"returns": ["return_number"], "rgb": COLOUR}
    valid_fields = [field for group in entry["attributes"] for field in groups.get(group, [group])]
    cloud = replace(cloud, attributes={field: cloud.attributes[field] for field in valid_fields}, name=name)
    cloud = cloud[~np.isin(cloud.classes, entry["drop"])]
    return remap_classes(cloud[np.lexsort(cloud.xyz.T[::-1])], codes)
