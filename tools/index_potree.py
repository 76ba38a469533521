"""Write the node list of a Potree site in data/catalog.yaml, and print its `offset` and `centre`.

    python tools/index_potree.py SITE DIRECTORY

DIRECTORY is a local copy of the directory that holds the site's cloud.js.
"""

import json
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.catalog import NODE_LISTS, Entry, read_catalog
from opengf_lib.io.potree import Window, compute_node_bounds, read_node
from opengf_lib.paths import hash_file


def index_site(directory: Path, entry: Entry) -> tuple[pd.DataFrame, dict[str, list[float]]]:
    """Return a row for cloud.js and for each node with points in the site, and the catalog's derived fields."""
    metadata = json.loads((directory / "cloud.js").read_bytes())
    window = entry["potree"]["window"]
    bounds = {"cloud.js": window}
    site_points = []
    for name in walk_hierarchy(directory, metadata, window, "r"):
        file = f"{get_node_stem(metadata, name)}.bin"
        xyz, classes = read_node(directory / file, metadata, window)
        if len(xyz):
            bounds[file] = [*np.floor(xyz[:, :2].min(axis=0)), *np.ceil(xyz[:, :2].max(axis=0))]
            site_points.append(xyz[~np.isin(classes, entry["drop"])])
    rows = [
        [file, (directory / file).stat().st_size, *map(int, box), hash_file(directory / file)]
        for file, box in bounds.items()
    ]
    offset = np.floor(compute_node_bounds(metadata, "r")[0]).astype(int).tolist()
    fields = {"offset": offset, "centre": PointCloud(np.concatenate(site_points)).find_centre().tolist()}
    return pd.DataFrame(rows, columns=["file", "bytes", "xmin", "ymin", "xmax", "ymax", "sha256"]), fields


def get_node_stem(metadata: dict[str, Any], name: str) -> str:
    """Return a node's path without suffix: one directory for each complete group of `hierarchyStepSize` digits."""
    step = metadata["hierarchyStepSize"]
    digits = name[1:]
    groups = [digits[start : start + step] for start in range(0, len(digits) - step + 1, step)]
    return "/".join([metadata["octreeDir"], "r", *groups, name])


def walk_hierarchy(directory: Path, metadata: dict[str, Any], window: Window, root: str) -> Iterator[str]:
    """Yield the nodes at and below `root` that overlap `window`. A .hrc file lists child masks breadth first."""
    queue = deque([root])
    for mask in (directory / f"{get_node_stem(metadata, root)}.hrc").read_bytes()[::5]:
        name = queue.popleft()
        low, high = compute_node_bounds(metadata, name)
        overlaps = (low[:2] < window[2:]).all() and (high[:2] >= window[:2]).all()
        if len(name) - len(root) < metadata["hierarchyStepSize"]:
            queue.extend(f"{name}{child}" for child in range(8) if mask >> child & 1)
            if overlaps:
                yield name
        elif overlaps:  # its children are listed in its own .hrc file
            yield from walk_hierarchy(directory, metadata, window, name)


if __name__ == "__main__":
    site, source = sys.argv[1:]
    nodes, derived = index_site(Path(source), read_catalog()["sites"][site])
    nodes.to_csv(NODE_LISTS / f"{site}.csv", index=False)
    for field, value in derived.items():
        print(f"{field}: {value}")
