"""Sliding-window inference: labelling a whole cloud with one forward pass of ReliefNet. It does not import torch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from opengf_lib.geometry.jit import jit
from opengf_lib.reliefnet.anchor_graph import build_anchor_graph
from opengf_lib.reliefnet.anchors import compute_ground_weights
from opengf_lib.reliefnet.confident_points import label_confident_points
from opengf_lib.reliefnet.features import compute_flat_cells, compute_point_features, group_points_by_cell
from opengf_lib.reliefnet.windows import BLOCK_SIZE, RasterisedCloud, Window, WindowFeatures
from opengf_lib.runtime import MapFunction

MAX_WINDOW_SIZE = 640  # cells along a side, which bounds the memory
MARGIN = 32  # cells of context on each side of a window's core
MIN_ANCHOR_DENSITY = 0.04  # per square metre
CPU_WINDOWS = 2  # processed concurrently, at most; further threads work within them
CPU_BATCH_SIZE = 8192  # points per pass of the point head, so that its activations fit a CPU's cache


class Backend(Protocol):
    """A runtime for ReliefNet's layers."""

    has_refinement: bool
    batch_size: int  # points per pass of the point head

    def run_stage(self, stage: str, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        """Run the method `predict_cells`, `refine_nodes` or `predict_points` of ReliefNet. It is thread-safe."""

    def run_jobs(self, jobs: Sequence[Callable[[MapFunction], None]]) -> None:
        """Run one job per window, passing each a `map` for its subtasks."""


def predict_relief(backend: Backend, xyz: np.ndarray, query_mask: np.ndarray) -> np.ndarray:
    """Return the ground mask. Points outside `query_mask` are context only, and are False."""
    raster = _rasterise_at_min_density(xyz)
    ground = np.zeros(len(xyz), bool)

    def label_window(core: Window, padded: Window, map_tasks: MapFunction) -> None:
        window = raster.compute_features(padded, map_tasks)
        embedding, logits = predict_anchors(backend, window)
        signs = label_confident_points(window.xyz, window.cells, logits)
        offset = np.array([padded.south, padded.south, padded.west, padded.west])
        uncertain = _scatter_labels(ground, query_mask, signs, window.xyz, window.indices, *(core - offset))
        ground_weights = compute_ground_weights(logits, window.cells.anchors)

        def label_batch(start: int) -> None:
            indices = uncertain[start : start + backend.batch_size]
            points = window.xyz.take(indices, axis=0)
            cell_indices = compute_flat_cells(points, logits.shape[1])
            point_features = compute_point_features(points, window.cells.anchors, ground_weights)
            run_cells, *inputs = group_points_by_cell(cell_indices, point_features)
            (outputs,) = backend.run_stage("predict_points", *_gather_cells(embedding, window, run_cells), *inputs)
            ground[window.indices[indices]] = outputs[:, 0] > 0

        list(map_tasks(label_batch, range(0, len(uncertain), backend.batch_size)))

    backend.run_jobs([partial(label_window, *windows) for windows in _plan_windows(raster, query_mask)])
    return ground


def predict_anchors(backend: Backend, window: WindowFeatures) -> tuple[np.ndarray, np.ndarray]:
    """Return the rasters of a window's embeddings and ground logits, after graph refinement."""
    anchors, surface, features = window.cells
    outputs = backend.run_stage("predict_cells", features[None], surface[None, ..., None], window.context[None])
    embedding, logits = (np.ascontiguousarray(output[0]) for output in outputs)
    if backend.has_refinement:
        node_cells, *graph = build_anchor_graph(anchors[None], logits[None])
        if len(node_cells):
            refined, refined_logits = backend.run_stage(
                "refine_nodes", *_gather_cells(embedding, window, node_cells), *graph
            )
            uncertain_cells = node_cells[: len(refined)]
            embedding.reshape(logits.size, -1)[uncertain_cells] = refined
            logits.put(uncertain_cells, refined_logits)
    return embedding, logits


def _gather_cells(embedding: np.ndarray, window: WindowFeatures, cell_indices: np.ndarray) -> list[np.ndarray]:
    """Return the embeddings and the input features at the flat `cell_indices`."""
    rasters = embedding, window.cells.features
    return [raster.reshape(-1, raster.shape[2]).take(cell_indices, axis=0) for raster in rasters]


@jit
def _scatter_labels(
    ground: np.ndarray,
    query_mask: np.ndarray,
    signs: np.ndarray,
    xyz: np.ndarray,
    indices: np.ndarray,
    south: int,
    north: int,
    west: int,
    east: int,
) -> np.ndarray:
    """Write the confident labels of a core's query points to `ground`. Return the uncertain ones' window indices."""
    uncertain = np.empty(len(xyz), np.intp)
    count = 0
    for i, index in enumerate(indices):
        if south <= xyz[i, 1] < north and west <= xyz[i, 0] < east and query_mask[index]:
            ground[index] = signs[i] > 0
            uncertain[count] = i
            count += signs[i] == 0
    return uncertain[:count]


def _rasterise_at_min_density(xyz: np.ndarray) -> RasterisedCloud:
    """Rasterise the cloud, halving its coordinates until it is as dense as the sparsest training scenes."""
    while True:
        raster = RasterisedCloud(xyz)
        rows, columns = (size // BLOCK_SIZE for size in raster.shape)
        counts = (~np.isnan(raster.lowest)).reshape(rows, BLOCK_SIZE, columns, BLOCK_SIZE).sum(axis=(1, 3))
        # Density is measured around each anchor, so that neither outliers nor empty areas affect it.
        is_dense = (counts * (counts - 1)).sum() >= MIN_ANCHOR_DENSITY * BLOCK_SIZE**2 * counts.sum()
        if is_dense or max(rows, columns) <= 2:
            return raster
        xyz = xyz / 2


def _plan_windows(raster: RasterisedCloud, query_mask: np.ndarray) -> Iterator[tuple[Window, Window]]:
    """Yield evenly sized windows: the core, shrunk to its query points, and that core padded by `MARGIN`."""
    query_blocks = np.zeros([size // BLOCK_SIZE for size in raster.shape], bool)
    _mark_blocks(query_blocks, raster.xyz, raster.origin, query_mask)

    def split_axis(axis: int) -> list[np.ndarray]:
        first, last = np.flatnonzero(query_blocks.any(axis=1 - axis))[[0, -1]]
        span = np.arange(first, last + 1)
        fits = raster.shape[axis] <= MAX_WINDOW_SIZE
        return np.array_split(span, 1 if fits else -(-len(span) * BLOCK_SIZE // (MAX_WINDOW_SIZE - 2 * MARGIN)))

    for rows, columns in itertools.product(split_axis(0), split_axis(1)):
        blocks = query_blocks[np.ix_(rows, columns)]
        if blocks.any():
            bounds = np.r_[rows[blocks.any(axis=1)][[0, -1]], columns[blocks.any(axis=0)][[0, -1]]]
            core = (bounds + np.array([0, 1, 0, 1])) * BLOCK_SIZE
            padded = (core + MARGIN * np.array([-1, 1, -1, 1])).clip(0, np.repeat(raster.shape, 2))
            yield Window(*core.tolist()), Window(*padded.tolist())


@jit
def _mark_blocks(blocks: np.ndarray, xyz: np.ndarray, origin: np.ndarray, mask: np.ndarray) -> None:
    for i in range(len(xyz)):
        blocks[int(xyz[i, 1] - origin[1]) // BLOCK_SIZE, int(xyz[i, 0] - origin[0]) // BLOCK_SIZE] |= mask[i]
