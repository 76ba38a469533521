"""Potential-based sampling of crops from voxel-subsampled clouds, for training and inference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from opengf_lib.cloud import PointCloud
from opengf_lib.geometry.jit import jit
from opengf_lib.geometry.kdtree import BlockKDTree, build_kdtree, query_nearest
from opengf_lib.geometry.subsample import compute_voxel_indices, compute_voxel_majority, compute_voxel_means
from opengf_lib.training import augment
from opengf_lib.training.devices import Batch, Model
from opengf_lib.training.samplers import LabelledBatch, Sampler, compute_class_fractions, require_points


class CropNetwork(Model, Protocol):
    """A network whose inputs are crops. `models.network.PointNetwork` documents these methods and its attributes."""

    def query_crop(self, tree: BlockKDTree, centre: np.ndarray, /) -> np.ndarray: ...
    def collate_crops(self, crops: list[np.ndarray], /) -> Batch: ...


class Crop(NamedTuple):
    """Indices of subsampled points, their offsets from the centre, and weights from 1 there to 0 at the boundary."""

    indices: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray


class SubsampledCloud:
    """The voxel means of a cloud. A point's potential is the sum of its weights in all crops so far."""

    def __init__(self, xyz: np.ndarray, grid: float, rng: np.random.Generator) -> None:
        self.voxel_indices = compute_voxel_indices(xyz, grid)
        self.points = compute_voxel_means(xyz, self.voxel_indices)
        self.tree = build_kdtree(self.points)
        self.potential = rng.uniform(0, 0.001, len(self.points)).astype(np.float32)

    def extract_crop(self, network: CropNetwork, centre: np.ndarray, rng: np.random.Generator) -> Crop:
        """Return the shuffled crop around `centre`, and add its weights to the potentials."""
        indices = rng.permutation(network.query_crop(self.tree, centre))[: network.crop_points]
        offsets, squared_distances = _compute_offsets(self.points, indices, np.asarray(centre, float))
        weights = np.square(1 - squared_distances / (squared_distances.max() + 1e-6))
        self.potential[indices] += weights
        return Crop(indices, offsets, weights)

    def find_nearest(self, xyz: np.ndarray) -> np.ndarray:
        """Return the index of the nearest subsampled point for each of `xyz`."""
        return query_nearest(self.tree, xyz)[:, 0]

    def iterate_centres(self, coverage: float, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield crop centres until every potential is at least `coverage`. The caller must crop at each."""
        # Searching one random chunk at a time disperses the crops, at a constant cost per crop on a cloud of any size.
        for chunk in np.array_split(rng.permutation(len(self.points)), len(self.points) // 16_384 + 1):
            while (potentials := self.potential.take(chunk)).min() < coverage:
                yield self.points[chunk[potentials.argmin()]]
                chunk = chunk.compress(potentials < coverage)  # potentials only increase


@jit
def _compute_offsets(points: np.ndarray, indices: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `points[indices] - centre` and its squared norms. It subtracts in float64, as map coordinates need."""
    offsets = np.empty((len(indices), 3), np.float32)
    for i, index in enumerate(indices):
        for axis in range(3):
            offsets[i, axis] = points[index, axis] - centre[axis]
    return offsets, np.square(offsets[:, 0]) + np.square(offsets[:, 1]) + np.square(offsets[:, 2])


def compute_voxel_accuracy_bound(cloud: PointCloud, grid: float) -> float:
    """Return the OA (%) of a network that labels every voxel of `grid` metres with its majority class.

    Parameters
    ----------
    cloud : PointCloud, labelled
    grid : float, metres
    """
    scene = SubsampledCloud(cloud.xyz, grid, np.random.default_rng(0))
    predicted = compute_voxel_majority(cloud.ground, scene.voxel_indices)[scene.find_nearest(cloud.xyz)]
    return 100 * float(np.mean(predicted == cloud.ground))


def measure_crop_extent(network: CropNetwork, xyz: np.ndarray) -> float:
    """Return the median extent along x, in metres, of 25 random crops of `xyz`.

    Parameters
    ----------
    network : PointNetwork
    xyz : (n, 3) array, metres
    """
    rng = np.random.default_rng(0)
    scene = SubsampledCloud(xyz, network.grid, rng)
    crops = (scene.extract_crop(network, centre, rng) for centre in rng.choice(scene.points, 25))
    return float(np.median([np.ptp(crop.offsets[:, 0]) for crop in crops]))


class CropSampler(Sampler):
    """Samples labelled crops of `clouds` for `network`, each centred on the point of minimum potential.

    Parameters
    ----------
    clouds : sequence of PointCloud
    network : PointNetwork
        Defines the voxel size and the crop shape.
    seed : int
    augmentation_probability : float
        As in `Schedule`.
    """

    def __init__(
        self, clouds: Sequence[PointCloud], network: CropNetwork, seed: int = 0, augmentation_probability: float = 0.0
    ) -> None:
        require_points(clouds)
        rng = np.random.default_rng(seed)
        self.network = network
        self.augmentation_probability = augmentation_probability
        self.scenes, self.labels = [], []
        for cloud in clouds:
            scene = SubsampledCloud(cloud.xyz, network.grid, rng)
            self.labels.append(compute_voxel_majority(cloud.ground, scene.voxel_indices).astype(np.uint8))
            self.scenes.append(scene)
            del scene.voxel_indices  # one index per original point: gigabytes on the official dataset
        self.class_fractions = compute_class_fractions(self.labels, 2)
        self.min_potentials = np.array([scene.potential.min() for scene in self.scenes])

    def state_dict(self) -> dict[str, Tensor]:
        return {f"potential_{index}": torch.from_numpy(scene.potential) for index, scene in enumerate(self.scenes)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for index, scene in enumerate(self.scenes):
            scene.potential[:] = state[f"potential_{index}"].numpy()
            self.min_potentials[index] = scene.potential.min()

    def draw_batch(self, batch_size: int, rng: np.random.Generator) -> LabelledBatch:
        """Return the network's input for `batch_size` augmented crops, and their labels: 1 for ground."""
        return self.sample_batch(batch_size, rng)()

    def sample_batch(self, batch_size: int, rng: np.random.Generator, step: int = 0) -> Callable[[], LabelledBatch]:
        crops = [self._sample_crop(rng) for _ in range(batch_size)]  # this updates the potentials, so it cannot wait
        return lambda: self._collate_batch([self._augment_crop(*crop, rng) for crop in crops])

    def get_validation_batches(self, groups: Iterable[Sequence[int]], rng: np.random.Generator) -> list[LabelledBatch]:
        return [self._collate_batch([self._sample_crop(rng) for _ in group]) for group in groups]

    def _sample_crop(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        index = self.min_potentials.argmin()
        scene = self.scenes[index]
        centre = scene.points[scene.potential.argmin()] + rng.normal(0, self.network.centre_jitter, 3)
        crop = scene.extract_crop(self.network, centre, rng)
        self.min_potentials[index] = scene.potential.min()
        return crop.offsets, self.labels[index][crop.indices]

    def _augment_crop(
        self, offsets: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        network, probability = self.network, self.augmentation_probability
        if rng.random() < probability:
            point_count = augment.sample_thinned_count(offsets, rng)
            offsets, labels = offsets[:point_count], labels[:point_count]
        if network.synthetic_roofs and rng.random() < probability:
            offsets, labels = augment.add_synthetic_roofs(offsets, labels, rng)
        if rng.random() < probability:
            offsets = augment.warp_terrain(offsets, rng)
        return augment.apply_random_transform(offsets, network.scale_jitter, network.random_flip, rng), labels

    def _collate_batch(self, crops: list[tuple[np.ndarray, np.ndarray]]) -> LabelledBatch:
        offsets, labels = zip(*crops, strict=True)
        return self.network.collate_crops(list(offsets)), torch.from_numpy(np.concatenate(labels)).long()
