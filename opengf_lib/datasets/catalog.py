"""The catalog of open lidar: which files hold a site's points, and how to read them."""

import csv
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from opengf_lib.cloud import PointCloud, concatenate_clouds
from opengf_lib.datasets.download import RemoteFile, fetch_files, find_in_mirror
from opengf_lib.errors import InputError
from opengf_lib.io import potree
from opengf_lib.io.crs import build_epsg_reference
from opengf_lib.io.las import get_coordinates, read_cloud, read_las
from opengf_lib.paths import PROJECT, hash_file

Entry = dict[str, Any]
NODE_LISTS = PROJECT / "data" / "potree"
# The generating software of the LAZ files in a mirror that 0.7.0 made. They have the catalog's points but other bytes.
ASSEMBLED_SOFTWARE_ID = "opengf-study Potree window"


@cache
def read_catalog() -> Entry:
    """Return the parsed content of data/catalog.yaml."""
    return yaml.safe_load((PROJECT / "data" / "catalog.yaml").read_bytes())


def describe_points(entry: Entry) -> Entry:
    """Return the fields of a site's entry that determine its points and labels."""
    checksums = {file["name"]: file["sha256"] for file in entry["files"]}
    window = entry.get("potree", entry).get("window")
    return {"files": checksums, "window": window} | {field: entry[field] for field in ("epsg", "drop", "outliers")}


def list_files(directory: str, entry: Entry, window: float = 0) -> list[RemoteFile]:
    """Return the files that reading a site's central square of `window` metres needs; 0 is the whole site.

    For a Potree site these are cloud.js and the overlapping nodes, or none if the mirror has the site as one file.
    """
    if "potree" not in entry:
        directory = entry.get("directory", directory)  # sites that are windows of one file share it
        return [
            RemoteFile(f"{directory}/{file['name']}", file["url"], file["sha256"], file["bytes"])
            for file in entry["files"]
        ]
    if _find_assembled_file(directory, entry):
        return []
    node_list = NODE_LISTS / f"{directory}.csv"
    if not node_list.exists():
        raise InputError(f"{node_list} does not exist. Write it with tools/index_potree.py.")
    base_url = entry["potree"]["url"].removesuffix("cloud.js")
    x, y = entry["potree"]["centre"]
    repository = base_url.split("/")[4]  # sites of one octree share its upper nodes
    radius = window / 2 / _get_scale(entry)[0] + 0.01 if window else np.inf
    return [
        RemoteFile(f"potree/{repository}/{row['file']}", base_url + row["file"], row["sha256"], int(row["bytes"]))
        for row in csv.DictReader(node_list.read_text().splitlines())
        if int(row["xmin"]) - radius <= x <= int(row["xmax"]) + radius
        and int(row["ymin"]) - radius <= y <= int(row["ymax"]) + radius
    ]


def read_site(name: str, entry: Entry, window: float = 0) -> PointCloud:
    """Read a site in metres, with its producer's classes: at least its central square of `window` metres."""
    if "potree" not in entry:
        reference = build_epsg_reference(entry["epsg"])
        tiles = [read_cloud(path, reference, ()) for path in fetch_files(list_files(name, entry))]
        if "window" in entry:
            low, high = np.reshape(entry["window"], (2, 2)) * _get_scale(entry)[:2]
            tiles = [tile[((tile.xyz[:, :2] >= low) & (tile.xyz[:, :2] < high)).all(axis=1)] for tile in tiles]
        return concatenate_clouds(tiles).with_name(name)
    if path := _find_assembled_file(name, entry):
        las = read_las(path)
        expected_sha256 = entry["files"][0]["sha256"]
        if (sha256 := hash_file(path)) != expected_sha256 and las.header.generating_software != ASSEMBLED_SOFTWARE_ID:
            raise InputError(f"{path} is not the catalog's file: expected SHA-256 {expected_sha256}, found {sha256}.")
        xyz, classes = get_coordinates(las), np.array(las.classification)
    else:
        metadata_file, *node_files = fetch_files(list_files(name, entry, window))
        metadata = json.loads(metadata_file.read_bytes())
        nodes = [potree.read_node(node, metadata, entry["potree"]["window"]) for node in node_files]
        xyz, classes = map(np.concatenate, zip(*nodes, strict=True))
    found = (len(classes), int((classes == 2).sum()))
    expected = (entry["points"], entry["ground_points"])
    if (path or not window) and found != expected:
        raise InputError(f"{path or name} should have {expected} points and ground points, but has {found}.")
    return PointCloud(_convert_to_metres(xyz, entry), classes, name=name)


def get_centre(entry: Entry) -> np.ndarray | None:
    """Return the centre of a Potree site's windows, in metres, which is known without its points."""
    return _convert_to_metres(np.array([*entry["potree"]["centre"], 0]), entry)[:2] if "potree" in entry else None


def _find_assembled_file(name: str, entry: Entry) -> Path | None:
    return find_in_mirror(f"{name}/{entry['files'][0]['name']}")


def _get_scale(entry: Entry) -> np.ndarray:
    return build_epsg_reference(entry["epsg"]).compute_scale(np.empty((0, 3)))


def _convert_to_metres(xyz: np.ndarray, entry: Entry) -> np.ndarray:
    """Round to the survey's integer steps first, so that nodes and LAZ files give bit-identical coordinates."""
    offset = entry["potree"]["offset"]
    step = 10.0**-potree.DECIMALS
    return (np.rint((xyz - offset) / step) * step + offset) * _get_scale(entry)
