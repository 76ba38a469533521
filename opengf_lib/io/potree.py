"""The node files of a Potree 1.8 octree. `metadata` is the content of its cloud.js."""

from pathlib import Path
from typing import Any

import numpy as np

from opengf_lib.errors import InputError

Window = tuple[float, float, float, float]  # xmin, ymin, xmax, ymax
DECIMALS = 2  # of the surveys' coordinates; Potree stores a third, which is rounding error


def read_node(path: Path, metadata: dict[str, Any], window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates, in the source's units, and the classes of a node's points in the half-open window."""
    types = {"POSITION_CARTESIAN": ("<u4", 3), "classification": "u1"}
    try:
        attributes = metadata["pointAttributes"]
        record = np.dtype([(item["name"], types.get(item["name"], f"V{item['size']}")) for item in attributes])
        points = np.frombuffer(path.read_bytes(), record)  # the hierarchy's point counts are often wrong
        origin, _ = compute_node_bounds(metadata, path.stem)
        xyz = (points["POSITION_CARTESIAN"] * float(metadata["scale"]) + origin).round(DECIMALS)
        classes = points["classification"]
        if not (metadata["scale"] > 0 and np.isfinite(xyz).all()):
            raise ValueError(f"invalid scale {metadata['scale']} or boundingBox")
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: the node or its cloud.js is damaged ({error!r}).") from error
    inside = ((xyz[:, :2] >= window[:2]) & (xyz[:, :2] < window[2:])).all(axis=1)
    return xyz[inside], classes[inside]


def compute_node_bounds(metadata: dict[str, Any], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a node's minimum and maximum corners. Its name is `r` and one octant digit per level."""
    box = metadata["boundingBox"]
    low = np.array([box["lx"], box["ly"], box["lz"]], float)
    size = np.array([box["ux"], box["uy"], box["uz"]]) - low
    for digit in map(int, name[1:]):
        size = size / 2
        low = low + size * [digit >> 2 & 1, digit >> 1 & 1, digit & 1]
    return low, low + size
