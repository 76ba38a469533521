"""One PointNet run, from its configuration to its confusion matrices. It uses no files, so any worker can run it."""

import math
import time
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.sampling import thin_cloud
from opengf_lib.datasets.semantic import Dataset
from opengf_lib.errors import InputError, require_between, require_known
from opengf_lib.geometry.subsample import compute_voxel_indices
from opengf_lib.methods import classify
from opengf_lib.metrics import compute_confusion_matrix
from opengf_lib.models.pointnet import HALVING_BLOCKS, PointNet
from opengf_lib.terrain import height_above_ground
from opengf_lib.training.blocks import FEATURE_SETS, OVERLAP, BlockSampler, predict_classes
from opengf_lib.training.loop import Schedule, train

GROUND_CLASSES = ("ground", "impervious surface")


@dataclass(frozen=True)
class SweepConfig:
    """The configuration of one PointNet run.

    Attributes
    ----------
    block_size : float
        The side of a block, in metres.
    batch_size, points_per_block, seed : int
    features : str
        xyz, normalised, A, scan angle or B.
    budget : int
        The number of blocks sampled in training, so a larger batch takes fewer steps.
    epochs : int
        If not 0, the budget is this multiple of the number of training blocks instead.
    width : float
        Multiplies the published channel counts.
    density : float
        Points per square metre to which every area is thinned; 0 disables thinning.
    balance : str
        "all" classes unchanged, the "rare removed" from every area, or a "weighted" loss.
    heights : str
        The source of the ground for the height feature: a "filter" or, to demonstrate leakage, the "labels".
    """

    block_size: float = 10.0
    batch_size: int = 32
    points_per_block: int = 2048
    features: str = "A"
    seed: int = 0
    budget: int = 4800
    epochs: int = 0
    width: float = 0.25
    density: float = 0.0
    balance: str = "all"
    heights: str = "filter"

    def __post_init__(self) -> None:
        require_known("feature set", self.features, FEATURE_SETS)
        require_known("balance", self.balance, ["all", "rare removed", "weighted"])
        require_known("source of heights", self.heights, ["filter", "labels"])
        require_between(2 * OVERLAP, 1000, block_size=self.block_size)
        require_between(2, 4096, integer=True, batch_size=self.batch_size)  # one block has no batch statistics
        require_between(16, 2**20, integer=True, points_per_block=self.points_per_block)
        require_between(1, math.inf, integer=True, budget=self.budget)
        require_between(0, 2**32 - 1, integer=True, seed=self.seed, epochs=self.epochs)
        require_between(0, math.inf, density=self.density, width=self.width)
        for name in ("block_size", "width", "density"):  # a table column then has one type
            object.__setattr__(self, name, float(getattr(self, name)))


def run_config(dataset: Dataset, config: SweepConfig, device: str = "auto") -> dict[str, Any]:
    """Train PointNet, restore the weights with the best validation OA, and label the validation and test areas.

    Return both confusion matrices, the concatenated test `labels`, and `budget`, `steps`, `seconds` and `history`.
    """
    areas = {
        split: [prepare_area(cloud, dataset, config) for cloud in clouds] for split, clouds in dataset.areas.items()
    }
    torch.manual_seed(config.seed)
    network = build_pointnet(dataset, config)
    budget = config.epochs * len(BlockSampler(areas["train"], network).blocks) if config.epochs else config.budget
    network.settings["halvings"] = budget / HALVING_BLOCKS
    schedule = build_schedule(config, budget)
    start_time = time.perf_counter()
    history = train(network, areas["train"], areas["validation"], schedule, device=device)
    result: dict[str, Any] = {"budget": budget, "steps": schedule.steps, "history": history}
    result["seconds"] = time.perf_counter() - start_time
    for split in ("validation", "test"):
        result["labels"] = np.concatenate([predict_classes(network, cloud, device) for cloud in areas[split]])
        reference = np.concatenate([cloud.classes for cloud in areas[split]])
        result[split] = compute_confusion_matrix(result["labels"], reference, len(dataset.classes))
    return result


def build_pointnet(dataset: Dataset, config: SweepConfig) -> PointNet:
    """Return an untrained network for `config`."""
    features, is_weighted = FEATURE_SETS[config.features], config.balance == "weighted"
    class_count = len(dataset.classes)
    return PointNet(features, class_count, config.width, config.block_size, config.points_per_block, is_weighted)


def build_schedule(config: SweepConfig, budget: int) -> Schedule:
    """Return the schedule for `budget` blocks, with one validation per epoch if `config` has epochs."""
    steps = max(round(budget / config.batch_size), 1)
    validation_count = config.epochs or min(steps // 30 + 1, 10)
    validation_blocks = min(max(budget // 50, 2), 2000)
    return Schedule(steps, config.batch_size, config.seed, validation_count, validation_blocks)


def prepare_area(cloud: PointCloud, dataset: Dataset, config: SweepConfig) -> PointCloud:
    """Thin `cloud`, add the `height` attribute and remove the rare classes, as far as `config` specifies."""
    if config.density:
        cloud = thin_cloud(cloud, config.density)
    if "height" in FEATURE_SETS[config.features]:
        if config.heights == "labels":
            height = height_above_ground(cloud.xyz, np.isin(dataset.classes, GROUND_CLASSES)[cloud.classes])
        else:
            height = _compute_filtered_height(cloud)
        cloud = replace(cloud, attributes=cloud.attributes | {"height": height})
    if config.balance == "rare removed":
        cloud = cloud[~np.isin(dataset.classes, dataset.rare)[cloud.classes]]
        if not len(cloud):
            raise InputError(f"{cloud.name} has only rare classes, so balance='rare removed' leaves no points.")
    return cloud


@lru_cache(16)
def _compute_filtered_height(cloud: PointCloud) -> np.ndarray:
    """Return heights above SMRF's ground. The shipped networks would leak labels: they were trained on these sites."""
    indices = np.flatnonzero(classify(cloud.xyz, "smrf"))
    indices = indices[np.argsort(cloud.xyz[indices, 2], kind="stable")]
    # SMRF's ground includes low vegetation, so only the lowest point of each square metre defines the terrain.
    cell_indices = compute_voxel_indices(cloud.xyz[indices] * [1, 1, 0], 1.0)
    ground_mask = np.zeros(len(cloud), bool)
    ground_mask[indices[np.unique(cell_indices, return_index=True)[1]]] = True
    return height_above_ground(cloud.xyz, ground_mask).astype(np.float32)
