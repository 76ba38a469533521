"""Crop sampling and data augmentation."""

import numpy as np
import pytest
import torch
from clouds import make_house
from small_networks import build_randla

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.simulator import simulate
from opengf_lib.models.network import PointNetwork
from opengf_lib.terrain import height_above_ground
from opengf_lib.training import augment
from opengf_lib.training.crops import CropSampler, compute_voxel_accuracy_bound


def test_sample_batch_does_not_leak_labels_into_the_input():
    cloud = simulate("S3", 60, seed=0)
    inverted_cloud = PointCloud(cloud.xyz, 3 - cloud.labels)
    batch, labels = CropSampler([cloud], build_randla()).draw_batch(2, np.random.default_rng(0))
    inverted_batch, inverted_labels = CropSampler([inverted_cloud], build_randla()).draw_batch(
        2, np.random.default_rng(0)
    )
    assert all(torch.equal(batch[name], inverted_batch[name]) for name in batch)
    assert (labels != inverted_labels).double().mean() > 0.95


def test_sample_batch_thins_and_warps_crops_and_keeps_roofs_above_ground():
    sampler = CropSampler([make_house(60)], PointNetwork(), augmentation_probability=1)
    rng = np.random.default_rng(0)
    point_counts, ground_ranges = [], []
    for _ in range(20):
        batch, labels = sampler.sample_batch(1, rng)()
        xyz = batch["xyz"].numpy().astype(float)
        ground = labels.numpy() == 1
        point_counts.append(len(xyz))
        ground_ranges.append(np.ptp(xyz[ground, 2]))
        assert np.median(height_above_ground(xyz, ground)[~ground]) > 2
    assert 430 < min(point_counts) < max(point_counts) / 3
    assert np.median(ground_ranges) > 5  # 1.2 m without augmentation


@pytest.mark.parametrize("seed", range(20))
def test_add_synthetic_roofs_raises_non_ground_and_preserves_the_terrain(seed):
    rng = np.random.default_rng(seed)
    xy = rng.uniform(-30, 30, (3000, 2))
    input_labels = np.ones(len(xy), np.uint8)
    xyz, labels = augment.add_synthetic_roofs(np.float32(np.c_[xy, 0.05 * xy[:, 0]]), input_labels, rng)
    assert input_labels.all()
    assert 0.1 < labels.mean() < 1
    height = xyz[:, 2] - 0.05 * xyz[:, 0]
    assert abs(height[labels == 1]).max() < 1e-5
    assert height[labels == 0].min() > 2.9


def test_compute_voxel_accuracy_bound_matches_hand_computed_values():
    cloud = PointCloud([[0.2, 0.2, 0], [0.4, 0.4, 0], [0.6, 0.6, 0.3], [5, 5, 5]], np.array([2, 2, 1, 1]))
    assert compute_voxel_accuracy_bound(cloud, 1.0) == 75
    assert compute_voxel_accuracy_bound(cloud, 0.1) == 100
