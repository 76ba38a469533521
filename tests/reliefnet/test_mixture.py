"""Tests of ReliefNet's training scenes and of the batches sampled from them."""

import numpy as np
import pytest
import torch
from clouds import make_house

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.simulator import simulate
from opengf_lib.errors import InputError
from opengf_lib.reliefnet import mixture
from opengf_lib.reliefnet.model import ReliefNet
from opengf_lib.reliefnet.sampler import CROP_POINTS, RasterSampler
from opengf_lib.training import loop


def sample_crop(cloud):
    sampler = RasterSampler(mixture.Mixture([cloud], 0, augment=False))
    return sampler.get_validation_batches([[0]], np.random.default_rng(0))[0]


def test_raster_sampler_leaks_no_labels_into_the_inputs():
    town = simulate("S4", 150, 2, seed=4)
    flipped = PointCloud(town.xyz, np.where(town.ground, 1, 2).astype(np.uint8))
    (batch, labels), (other, other_labels) = (sample_crop(cloud) for cloud in (town, flipped))
    torch.testing.assert_close(batch, other, equal_nan=True, rtol=0, atol=0)
    assert torch.equal(labels[:CROP_POINTS, 0], 1 - other_labels[:CROP_POINTS, 0])


def test_raster_sampler_aligns_labels_with_points_and_cells():
    batch, labels = sample_crop(make_house(60, slope=0))
    heights = torch.cat([batch["points"][0, :, 2].float(), batch["anchors"][0, ..., 2].flatten()])
    has_weight = labels[:, 1] > 0
    assert torch.equal(has_weight, ~heights.isnan())
    assert torch.equal(labels[has_weight, 0] > 0, heights[has_weight] < heights[has_weight].min() + 3)
    assert labels[has_weight, 2].max().item() == pytest.approx(6, abs=0.3)


def test_sample_scene_keeps_augmented_labels_consistent(house):
    sites = mixture.Mixture([house], 0, hard_scene_fraction=0.5)
    for seed in range(12):
        scene = sites.sample_scene(np.random.default_rng(seed))
        height = scene.attributes["height"]
        assert abs(height[scene.ground]).max() < 1e-3
        assert (abs(height[~scene.ground]) > 0.5).all()


def test_mixture_rejects_clouds_without_ground(house):
    with pytest.raises(InputError, match="with ground"):
        loop.train(ReliefNet(), [house[~house.ground]], [house], loop.Schedule(1))


@pytest.mark.parametrize(("fraction", "expected"), [(0, 0), (0.2, 0.4), (0.6, 1)])
def test_sample_scene_augments_twice_the_hard_scene_fraction(fraction, expected, monkeypatch):
    calls = []
    scenes = mixture.Mixture([], 1, hard_scene_fraction=fraction)
    rng = np.random.default_rng(0)
    monkeypatch.setattr(mixture, "apply_survey_augmentation", lambda cloud, *_: calls.append(cloud) or cloud)
    monkeypatch.setattr(mixture, "add_random_outliers", lambda cloud, _: cloud)
    monkeypatch.setattr(mixture, "random_scene", lambda *_: make_house(10))
    for _ in range(400):
        scenes.sample_scene(rng)
    assert len(calls) / 400 == pytest.approx(expected, abs=0.07)
