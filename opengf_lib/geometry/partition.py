"""Spatial partitioning, so that cost scales with the occupied area and not the bounding box."""

from collections.abc import Iterator

import numpy as np

from opengf_lib.geometry.grid import compute_bounds, group_by_cell
from opengf_lib.geometry.jit import jit

MIN_GAP = 250.0  # metres: the minimum gap between partitions, and the minimum overlap at any other split
MAX_AREA = 16e6  # square metres in one partition's bounding box
BAND_COUNT = 4096


def partition_cloud(
    xyz: np.ndarray, query_mask: np.ndarray | None = None, context_radius: float = 0
) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
    """Yield each partition's indices and core mask: the points of `query_mask` that it labels. The rest are context.

    A cloud is split at empty bands, and bisected with an overlap of `context_radius` metres while above `MAX_AREA`.
    """
    query_mask = np.ones(len(xyz), bool) if query_mask is None else query_mask
    overlap = max(context_radius, MIN_GAP)
    stack: list[tuple[np.ndarray | slice, np.ndarray]] = [(slice(None), query_mask)]
    while stack:
        indices, core_mask = stack.pop()
        if not core_mask.any():
            continue
        points = xyz[indices]
        low, high = compute_bounds(points)
        extent = (high - low)[:2]
        parts = _split_at_gaps(points[:, 0], low[0], extent[0]) or _split_at_gaps(points[:, 1], low[1], extent[1])
        if parts:
            children = [(part, core_mask[part]) for part in parts]
        elif extent.prod() > MAX_AREA:
            axis = extent.argmax()
            offsets = points[:, axis] - (low[axis] + extent[axis] / 2)
            sides = [(offsets < overlap, offsets < 0), (offsets >= -overlap, offsets >= 0)]
            children = [(np.flatnonzero(included), (core_mask & in_half)[included]) for included, in_half in sides]
        else:
            yield indices, core_mask
            continue
        stack += [(part if isinstance(indices, slice) else indices[part], mask) for part, mask in children]


def _split_at_gaps(values: np.ndarray, low: float, extent: float) -> list[np.ndarray]:
    """Return the index groups that empty bands separate along one axis, or [] if there is no such band."""
    width = max(MIN_GAP, extent / (BAND_COUNT - 1))
    occupied = _mark_occupied_bands(values, low, width)
    group = np.cumsum(occupied & ~np.r_[True, occupied[:-1]])
    if not group[-1]:
        return []
    bands = ((values - low) / width).astype(np.intp)
    order, starts = group_by_cell(group[bands].astype(np.int32), group[-1] + 1)
    return np.split(order, starts[1:-1])


@jit
def _mark_occupied_bands(values: np.ndarray, low: float, width: float) -> np.ndarray:
    occupied = np.zeros(BAND_COUNT, np.bool_)
    for value in values:
        occupied[int((value - low) / width)] = True
    return occupied
