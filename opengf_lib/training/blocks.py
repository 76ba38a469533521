"""Partition of a cloud into the square blocks that are PointNet's input, for training and inference."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from opengf_lib.cloud import PointCloud
from opengf_lib.errors import InputError, require_between
from opengf_lib.geometry.grid import compute_bounds
from opengf_lib.training import devices
from opengf_lib.training.samplers import LabelledBatch, Sampler, compute_class_fractions, require_points

OVERLAP = 1.0  # metres
COORDINATE_SCALE = 10.0  # metres; it brings coordinates to the range of the other features
MIN_BLOCK_POINTS = 100  # in a training block, unless most blocks are nearly as sparse
INFERENCE_BATCH_SIZE = 16
NORMALISED = ("normalised x", "normalised y", "normalised z")
# Each point's features after x, y and z.
FEATURE_SETS = {
    "xyz": (),
    "normalised": NORMALISED,
    "A": ("intensity", "return_number", "height", *NORMALISED),
    "scan angle": ("scan_angle", "return_number", "height", *NORMALISED),
    "B": ("red", "green", "blue", *NORMALISED),
}


def partition_blocks(xyz: np.ndarray, size: float) -> list[np.ndarray]:
    """Return the point indices of each occupied block of `size` metres. Blocks overlap: a point is in one to four.

    Parameters
    ----------
    xyz : (n, 3) array, metres
    size : float, metres
    """
    require_between(2 * OVERLAP, 1000, block_size=size)
    stride = size - OVERLAP
    low, high = compute_bounds(xyz)
    offsets = xyz[:, :2] - low[:2]
    last_cell = np.ceil((high - low - size)[:2] / stride).clip(0).astype(np.int64)
    cells = np.minimum(offsets // stride, last_cell).astype(np.int64)
    in_overlap = (cells > 0) & (offsets - cells * stride < OVERLAP)  # also in the previous block along this axis
    indices, keys = [], []
    for shift in np.ndindex(2, 2):
        indices.append(np.flatnonzero((in_overlap >= shift).all(axis=1)))
        keys.append((cells[indices[-1]] - shift) @ [last_cell[1] + 1, 1])
    block_keys = np.concatenate(keys)
    order = np.argsort(block_keys, kind="stable")
    return np.split(np.concatenate(indices)[order], np.flatnonzero(np.diff(block_keys[order])) + 1)


def build_feature_table(cloud: PointCloud, names: Sequence[str]) -> np.ndarray:
    """Return the features `names` of every point, scaled to a range of about 1 without using the labels."""
    low, high = compute_bounds(cloud.xyz)
    table = np.empty((len(cloud), len(names)), np.float32)
    for column, name in enumerate(names):
        if name in NORMALISED:
            axis = NORMALISED.index(name)
            table[:, column] = (cloud.xyz[:, axis] - low[axis]) / max(high[axis] - low[axis], 1e-9)
        elif name in cloud.attributes:
            table[:, column] = _scale_attribute(name, cloud.attributes[name].astype(np.float32))
        else:
            raise InputError(f"{cloud.name} has no {name.replace('_', ' ')}. Choose features that do not include it.")
    return table


def _scale_attribute(name: str, values: np.ndarray) -> np.ndarray:
    match name:
        case "height":  # one class ends at 0.5 m, and another spans 30 m
            return np.arcsinh(5 * values)
        case "return_number":
            return values - 1
        case "scan_angle":
            return values / 30
    return (values / max(np.percentile(values, 90), 1e-9)).clip(max=3)  # sensors' scales differ a thousandfold


class BlockPartition:
    """A cloud with the blocks and features that a network's settings specify."""

    def __init__(self, cloud: PointCloud, network: devices.Model) -> None:
        self.xyz = cloud.xyz
        self.features = build_feature_table(cloud, network.settings["features"])
        self.indices = partition_blocks(cloud.xyz, network.settings["block_size"])
        bounds = np.array([compute_bounds(cloud.xyz.take(indices, axis=0)) for indices in self.indices])
        self.origins = np.column_stack([bounds[:, :, :2].mean(axis=1), bounds[:, 0, 2]])

    def gather_inputs(self, block: int, indices: np.ndarray) -> np.ndarray:
        """Return x and y relative to the block's centre, z relative to its minimum, and the features of `indices`."""
        offsets = (self.xyz.take(indices, axis=0) - self.origins[block]) / COORDINATE_SCALE
        return np.concatenate([offsets, self.features.take(indices, axis=0)], axis=1, dtype=np.float32)


class BlockSampler(Sampler):
    """Samples each block once per epoch, with new points each time. A batch depends only on the seed and the step."""

    def __init__(self, clouds: Sequence[PointCloud], network: devices.Model, seed: int = 0) -> None:
        require_points(clouds)
        self.partitions = [BlockPartition(cloud, network) for cloud in clouds]
        self.labels = [cloud.classes for cloud in clouds]
        self.points_per_block = network.settings["points_per_block"]
        self.seed = seed
        sizes = {
            (cloud_index, block): len(indices)
            for cloud_index, partition in enumerate(self.partitions)
            for block, indices in enumerate(partition.indices)
        }
        min_points = min(MIN_BLOCK_POINTS, float(np.median(list(sizes.values()))) / 4)
        self.blocks = [block for block, size in sizes.items() if size >= min_points]
        self.class_fractions = compute_class_fractions(self.labels, network.settings["classes"])

    def sample_batch(self, batch_size: int, rng: np.random.Generator, step: int = 1) -> Callable[[], LabelledBatch]:
        return partial(self._build_batch, range((step - 1) * batch_size, step * batch_size), rng)

    def get_validation_batches(self, groups: Iterable[Sequence[int]], rng: np.random.Generator) -> list[LabelledBatch]:
        return [self._build_batch(group, rng) for group in groups]

    def _build_batch(self, sample_indices: Sequence[int], rng: np.random.Generator) -> LabelledBatch:
        epochs, positions = np.divmod(sample_indices, len(self.blocks))
        orders = {e: np.random.default_rng([self.seed, e, 3]).permutation(len(self.blocks)) for e in set(epochs)}
        points, labels = [], []
        for epoch, position in zip(epochs, positions, strict=True):
            cloud_index, block = self.blocks[orders[epoch][position]]
            partition = self.partitions[cloud_index]
            indices = np.resize(rng.permutation(partition.indices[block]), self.points_per_block)  # pads by repeating
            points.append(partition.gather_inputs(block, indices))
            labels.append(self.labels[cloud_index][indices])
        return {"points": torch.from_numpy(np.stack(points))}, torch.from_numpy(np.concatenate(labels)).long()


def predict_classes(network: devices.Model, cloud: PointCloud, device: str = "auto") -> np.ndarray:
    """Return each point's class. Blocks are split into samples of `points_per_block`, and overlaps are averaged."""
    target = devices.choose_device(device)
    network.to(target).eval()
    partition = BlockPartition(cloud, network)
    samples = _split_blocks(partition, network.settings["points_per_block"])
    jobs = (partial(_collate_samples, partition, group) for group in batched(samples, INFERENCE_BATCH_SIZE))
    votes = torch.zeros(len(cloud), network.settings["classes"])
    advice = "Lower points_per_block or width."
    with torch.inference_mode(), devices.enable_mixed_precision(target), devices.handle_out_of_memory(advice):
        for batch, indices, valid_mask in devices.prefetch_results(jobs, target):
            probabilities = network(devices.move_to_device(batch, target)).float().softmax(dim=1).cpu()
            votes.index_add_(0, indices[valid_mask], probabilities[valid_mask])
    return votes.argmax(dim=1).numpy().astype(np.uint8)


def _split_blocks(partition: BlockPartition, max_points: int) -> list[tuple[int, np.ndarray]]:
    """Return (block, point indices) samples that cover every block, sorted by size to minimise padding."""
    rng = np.random.default_rng(0)
    samples = []
    for block, indices in enumerate(map(rng.permutation, partition.indices)):
        starts = np.linspace(0, max(len(indices) - max_points, 0), math.ceil(len(indices) / max_points)).astype(int)
        samples += [(block, indices[start : start + max_points]) for start in starts]
    return sorted(samples, key=lambda sample: len(sample[1]))


def _collate_samples(
    partition: BlockPartition, samples: Sequence[tuple[int, np.ndarray]]
) -> tuple[devices.Batch, Tensor, Tensor]:
    """Return a batch, its point indices, and a mask that is False for padding. Max pooling ignores repeated points."""
    length = len(samples[-1][1])
    padded = [(block, np.resize(indices, length)) for block, indices in samples]
    points = np.stack([partition.gather_inputs(*sample) for sample in padded])
    point_indices = np.concatenate([indices for _, indices in padded])
    valid_mask = np.concatenate([np.arange(length) < len(indices) for _, indices in samples])
    return {"points": torch.from_numpy(points)}, torch.from_numpy(point_indices), torch.from_numpy(valid_mask)
