"""PointNet's block partition, features, sampler and inference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.simulator import simulate_village
from opengf_lib.errors import InputError
from opengf_lib.models.pointnet import PointNet
from opengf_lib.training.blocks import (
    FEATURE_SETS,
    BlockSampler,
    build_feature_table,
    partition_blocks,
    predict_classes,
)


@pytest.mark.parametrize(("size", "extent"), [(2, 7), (5, 21), (10, 28), (10, 28.5), (15, 4)])
def test_partition_blocks_matches_brute_force(size, extent):
    xyz = np.random.default_rng(0).uniform(0, extent, (3000, 3))
    xyz[:2, :2] = [[0, 0], [extent, extent]]
    starts = [0]
    while starts[-1] + size < extent:
        starts.append(starts[-1] + size - 1)
    along = [
        [(axis >= start) & ((axis < start + size) | (start == starts[-1])) for start in starts] for axis in xyz.T[:2]
    ]
    expected = [np.flatnonzero(x & y).tolist() for x in along[0] for y in along[1] if (x & y).any()]
    assert [sorted(indices) for indices in partition_blocks(xyz + np.array([5e5, 54e5, 0]), size)] == expected


def test_block_sampler_samples_each_block_once_per_epoch_and_pads_only_small_blocks():
    x, y = np.mgrid[:27.9:0.3, :9.9:0.3].reshape(2, -1)
    cloud = PointCloud(np.c_[x, y, 0 * x], (x // 9).clip(max=2).astype(np.uint8))
    for count, distinct in ((500, 500), (2000, len(partition_blocks(cloud.xyz, 10)[0]))):
        sampler = BlockSampler([cloud], PointNet(classes=3, width=0.125, points_per_block=count))
        batch, labels = sampler.sample_batch(3, np.random.default_rng(0))()
        assert sorted(labels.view(3, -1).mode().values.tolist()) == [0, 1, 2]
        assert max(len(block.unique(dim=0)) for block in batch["points"]) == distinct


def test_build_feature_table_is_scale_invariant_and_names_a_missing_attribute():
    cloud = simulate_village(20, 0)
    rescaled = replace(cloud, attributes={name: 257 * cloud.attributes[name] for name in ("red", "green", "blue")})
    np.testing.assert_allclose(*(build_feature_table(item, FEATURE_SETS["B"]) for item in (cloud, rescaled)), rtol=1e-5)
    with pytest.raises(InputError, match="village 0 has no intensity"):
        build_feature_table(rescaled, FEATURE_SETS["A"])


@pytest.mark.parametrize("count", [16, 100, 5000])
def test_predict_classes_maps_logits_to_their_points_for_any_sample_size(count):
    class RedThresholdNetwork(PointNet):
        def forward(self, batch):
            assert batch["points"].shape[1] <= count
            red = batch["points"][..., 3].flatten()
            return torch.stack([-0 * red - 9, 9 - 99 * red, 99 * red - 9], dim=1)

    xyz = np.random.default_rng(0).uniform(0, 25, (4000, 3))
    xyz[0] = 400  # alone in its block
    cloud = PointCloud(xyz, None, {"red": np.arange(4000) % 2})
    labels = predict_classes(RedThresholdNetwork(["red"], 3, 0.125, points_per_block=count), cloud)
    np.testing.assert_array_equal(labels, 1 + np.arange(4000) % 2)
