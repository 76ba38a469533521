"""Whole-cloud inference by weighted voting of overlapping crops."""

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from opengf_lib.training import devices
from opengf_lib.training.crops import Crop, CropNetwork, SubsampledCloud

GPU_BATCH_POINTS = 64_000  # per forward pass; a CPU is fastest on one crop, which fits its cache
GPU_WORKERS = 16  # threads that collate batches
CPU_WORKERS = 4  # a single thread extracts all crops, and cannot supply more


def predict_by_voting(network: CropNetwork, xyz: np.ndarray, coverage: float, device: torch.device) -> np.ndarray:
    """Return the ground mask of `xyz`. `network` must be on `device` and in evaluation mode.

    Crops vote on the subsampled cloud until each point's weights sum to `coverage`. Each original point then takes
    the label of the nearest subsampled point.
    """
    rng = np.random.default_rng(0)
    scene = SubsampledCloud(xyz, network.grid, rng)
    vote_sums = np.zeros(len(scene.points), np.float32)
    on_gpu = devices.is_gpu(device)
    lock = threading.Lock() if on_gpu else nullcontext()  # one forward pass at a time bounds the GPU's memory

    def collate_batch(crops: list[Crop]) -> tuple[devices.Batch, np.ndarray, np.ndarray]:
        indices, offsets, weights = zip(*crops, strict=True)
        return network.collate_crops(list(offsets)), np.concatenate(indices), np.concatenate(weights)

    def compute_votes(batch: devices.Batch, indices: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batch = devices.move_to_device(batch, device)
        with lock, torch.inference_mode(), devices.enable_mixed_precision(device):  # the last two are thread-local
            probabilities = network(batch).float().softmax(dim=1)[:, 1]
        return indices, weights * (probabilities.cpu().numpy() - 0.5)

    def process_crops(crops: list[Crop]) -> tuple[np.ndarray, np.ndarray]:
        return compute_votes(*collate_batch(crops))

    groups = _group_crops(network, scene, coverage, GPU_BATCH_POINTS if on_gpu else 1, rng)
    if network.stateless:
        jobs = (partial(process_crops, crops) for crops in groups)
        results = devices.map_parallel(jobs, GPU_WORKERS if on_gpu else CPU_WORKERS)
    else:
        batches = devices.prefetch_results((partial(collate_batch, crops) for crops in groups), device)
        results = (compute_votes(*batch) for batch in batches)
    with devices.handle_out_of_memory("Use a smaller crop, or device=cpu."), devices.open_task_map(device) as map_tasks:
        nearest_indices = map_tasks(scene.find_nearest, [xyz])
        for indices, votes in results:
            np.add.at(vote_sums, indices, votes)
    return (vote_sums > 0)[next(nearest_indices)]


def _group_crops(
    network: CropNetwork, scene: SubsampledCloud, coverage: float, min_points: int, rng: np.random.Generator
) -> Iterator[list[Crop]]:
    """Yield crops that cover `scene`, in groups of at least `min_points` points except for the last."""
    crops: list[Crop] = []
    for centre in scene.iterate_centres(coverage, rng):
        crops.append(scene.extract_crop(network, centre, rng))
        if sum(len(crop.indices) for crop in crops) >= min_points:
            yield crops
            crops = []
    if crops:
        yield crops
