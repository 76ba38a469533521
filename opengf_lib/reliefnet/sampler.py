"""Sampling batches of raster crops from ReliefNet's training scenes."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import uniform_filter
from torch import Tensor

from opengf_lib.datasets.simulator.random_scenes import CORE_SIZE
from opengf_lib.metrics import CLEAR_DISTANCE
from opengf_lib.reliefnet.context import STRIDE
from opengf_lib.reliefnet.mixture import Mixture, create_scene_rng
from opengf_lib.reliefnet.windows import RasterisedCloud, Window
from opengf_lib.training.devices import Batch
from opengf_lib.training.samplers import Sampler

CROP_SIZE = 80  # cells along a side
CROP_POINTS = 1024
CROPS_PER_SCENE = 8  # generating a scene costs as much as training on a few crops, so scenes are reused
POOL_SIZE = 400  # crops are sampled from this many of the latest scenes
SCENE_POINTS = 12_000
GROUND_WINDOW = 15  # cells along the side of the square in which the fraction of ground anchors is measured
VALIDATION_SCENE_OFFSET = 2**40  # beyond the index of any training scene


class Scene(NamedTuple):
    rasters: dict[str, np.ndarray]
    xyz: np.ndarray
    labels: np.ndarray


class RasterSampler(Sampler):
    """Samples crops from an infinite sequence of scenes. A batch depends only on the seed and the step."""

    class_fractions = torch.full((2,), 0.5)

    def __init__(self, mixture: Mixture, seed: int = 0, max_ground_weight: float = 1.0) -> None:
        self.mixture = mixture
        self.seed = seed
        self.max_ground_weight = max_ground_weight
        self._get_cached_scene = lru_cache(POOL_SIZE + 100)(self._build_scene)
        self._locks = [threading.Lock() for _ in range(POOL_SIZE)]

    def sample_batch(
        self, batch_size: int, rng: np.random.Generator, step: int = 0
    ) -> Callable[[], tuple[Batch, Tensor]]:
        """Return a job that builds a batch and its labels. It may run on any thread."""
        stop = 4 * batch_size + step * batch_size // CROPS_PER_SCENE
        indices = rng.integers(max(stop - POOL_SIZE, 0), stop, batch_size)
        return lambda: _build_batch(map(self._get_scene, indices.tolist()), rng)

    def get_validation_batches(
        self, groups: Iterable[Sequence[int]], rng: np.random.Generator
    ) -> list[tuple[Batch, Tensor]]:
        """Return one batch per crop, since a batch has one symmetry."""
        return [
            _build_batch([self._get_scene(VALIDATION_SCENE_OFFSET + index)], rng) for group in groups for index in group
        ]

    def _get_scene(self, index: int) -> Scene:
        with self._locks[index % len(self._locks)]:  # threads build different scenes in parallel, and each only once
            return self._get_cached_scene(index)

    def _build_scene(self, index: int) -> Scene:
        rng = create_scene_rng(self.seed, index)
        size = int(CORE_SIZE)
        while True:
            cloud = self.mixture.sample_scene(rng)
            raster = RasterisedCloud(cloud.xyz, CORE_SIZE)
            west, south = (-raster.origin[:2]).astype(int)
            xyz, indices, cells, context = raster.compute_features(Window(south, south + size, west, west + size))
            if len(xyz):
                break
        labels = _build_labels(cloud.ground[indices], cloud.attributes["height"][indices])
        rows, columns = xyz[:, 1].astype(int), xyz[:, 0].astype(int)
        above_anchor = xyz[:, 2].astype(np.float32) - cells.anchors[rows, columns, 2]
        is_anchor = above_anchor == 0
        ground_weights = compute_scarcity_weights(rows[is_anchor], columns[is_anchor], labels[is_anchor, 0])
        is_ground = labels[:, 0] > 0
        labels[is_ground, 1] = ground_weights[rows[is_ground], columns[is_ground]].clip(1, self.max_ground_weight)
        cell_labels = np.zeros((size, size, 3), np.float32)
        cell_labels[rows[is_anchor], columns[is_anchor]] = labels[is_anchor]
        # Points high above their anchor are easy examples, so they are undersampled, independently of the labels.
        weights = np.where(above_anchor < 2, 1, 0.2)
        selected = np.flatnonzero(rng.random(len(xyz)) < weights * SCENE_POINTS / weights.sum())
        rasters = {
            "anchors": cells.anchors,
            "surface": cells.surface[..., None],
            "cells": torch.from_numpy(cells.features).half().numpy(),
            "context": torch.from_numpy(context).half().numpy(),
            "cell_labels": cell_labels,
        }
        return Scene(rasters, xyz[selected], labels[selected])


def _build_batch(scenes: Iterable[Scene], rng: np.random.Generator) -> tuple[Batch, Tensor]:
    """Return a batch of one random crop from each scene, and its labels."""
    crops = [_sample_crop(scene, rng) for scene in scenes]
    batch = {name: torch.from_numpy(np.stack([crop[name] for crop in crops])) for name in crops[0]}
    batch |= {name: batch[name].float() for name in ("cells", "context")}
    batch["symmetry_index"] = torch.tensor(rng.integers(8))
    return batch, torch.cat([batch.pop("labels").flatten(0, 1), batch.pop("cell_labels").flatten(0, 2)])


def _build_labels(ground: np.ndarray, height: np.ndarray) -> np.ndarray:
    """Return rows of (ground, loss weight, height above ground).

    An object's weight grows with the terrain error that it would cause. It is 0 within `CLEAR_DISTANCE` of the
    ground, where data producers' labels disagree.
    """
    weight = np.where(ground, 1, (abs(height) > CLEAR_DISTANCE) * (1 + abs(height).clip(max=6) / 24))
    return np.column_stack([ground, weight, np.where(ground, 0, height)]).astype(np.float32)


def compute_scarcity_weights(rows: np.ndarray, columns: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """Return, for each cell of the core, a quarter of the anchors around it over the ground anchors around it.

    Where under a quarter are ground, each one supports a wide area of the terrain, so rejecting it costs more.
    """
    rasters = np.zeros((2, int(CORE_SIZE), int(CORE_SIZE)))
    rasters[0, rows, columns] = 1
    rasters[1, rows, columns] = ground
    anchor_counts, ground_counts = (
        uniform_filter(rasters, GROUND_WINDOW, mode="constant", axes=(1, 2)) * GROUND_WINDOW**2
    )
    return anchor_counts / 4 / ground_counts.clip(1)


def _sample_crop(scene: Scene, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return a square around a random point. Its points and its cells have equal total weight at any density."""
    centre = scene.xyz[rng.integers(len(scene.xyz)), :2] + rng.uniform(-0.25, 0.25, 2) * CROP_SIZE
    context_corner = ((centre - CROP_SIZE / 2) / STRIDE).round().clip(0, (CORE_SIZE - CROP_SIZE) // STRIDE)
    west, south = context_corner.astype(int) * STRIDE
    north, east = south + CROP_SIZE, west + CROP_SIZE
    x, y = scene.xyz[:, 0], scene.xyz[:, 1]
    inside = np.flatnonzero((x >= west) & (x < east) & (y >= south) & (y < north))
    indices = np.resize(rng.permutation(inside), CROP_POINTS)
    crop = {"points": scene.xyz[indices] - [west, south, 0], "labels": scene.labels[indices]}
    for name, raster in scene.rasters.items():
        cell_size = int(CORE_SIZE) // len(raster)
        crop[name] = raster[south // cell_size : north // cell_size, west // cell_size : east // cell_size]
    occupied_count = np.count_nonzero(~np.isnan(crop["anchors"][..., 2]))
    weight = min(len(inside) / 300, 1)  # a crop with few points gives a noisy gradient
    crop["labels"] *= np.array([1, weight, 1], np.float32)
    crop["cell_labels"] = crop["cell_labels"] * np.array([1, weight * CROP_POINTS / occupied_count, 1], np.float32)
    return crop
