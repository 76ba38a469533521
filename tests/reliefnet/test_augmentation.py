"""Tests of the survey augmentations, and of the urban earthworks in ReliefNet's hard scenes."""

import numpy as np
import pytest

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.simulator import townscape, transport
from opengf_lib.datasets.simulator.pulses import Pulses
from opengf_lib.reliefnet import augmentation


def make_flat_pulses(seed):
    """Return 100 m of flat terrain, with a pulse spacing of 0.5 m."""
    return Pulses(np.mgrid[0:100:0.5, 0:100:0.5].reshape(2, -1).T, 100, np.random.default_rng(seed))


def make_hillside(density):
    """Return a scene core with an eastward slope of 0.1. Every second point is up to 1 m above ground."""
    xy = np.random.default_rng(0).uniform(0, 144, (144**2 * density, 2))
    height = np.arange(len(xy)) % 2 * np.linspace(0.01, 1, len(xy))
    labels = np.where(height, 1, 2).astype(np.uint8)
    return PointCloud(np.c_[xy, 0.1 * xy[:, 0] + height], labels, {"height": height})


def test_add_terraced_lots_creates_flat_areas_and_steps():
    ratios = []
    for seed in range(9):
        pulses = make_flat_pulses(seed)
        townscape.add_terraced_lots(pulses)
        terrain = pulses.terrain[np.argsort(pulses.order)].reshape(200, 200)
        slope = np.hypot(*np.gradient(terrain, 0.5))
        ratios.append([np.quantile(slope, 0.15) / slope.mean(), slope.max() / slope.mean()])
        assert np.isinf(pulses.solid).all()
    low_ratio, high_ratio = np.median(ratios, axis=0)  # both are 1 on a uniform slope
    assert low_ratio < 0.2
    assert high_ratio > 5


def test_add_yard_features_makes_small_cuts_and_fills():
    changes = []
    for seed in range(5):
        pulses = make_flat_pulses(seed)
        townscape.add_yard_features(pulses)
        changes.append(pulses.terrain[pulses.terrain != 200] - 200)
    changes = np.concatenate(changes)
    assert changes.min() < -0.25 < 0.25 < changes.max()
    assert np.quantile(abs(changes), 0.95) < 2.5


@pytest.mark.parametrize(
    ("add_structure", "raises_terrain"), [(townscape.add_split_levels, True), (transport.add_flyover, False)]
)
def test_add_structure_builds_above_the_terrain(add_structure, raises_terrain):
    solid_count = 0
    is_raised = False
    for seed in range(12):
        pulses = make_flat_pulses(seed)
        add_structure(pulses)
        solid = np.isfinite(pulses.solid)
        assert (pulses.solid[solid] >= pulses.terrain[solid] - 1e-6).all()
        solid_count += solid.sum()
        is_raised |= (pulses.terrain[~solid] > 201).any()
    assert solid_count > 1000
    assert is_raised == raises_terrain


def test_exaggerate_relief_preserves_object_heights():
    cloud = augmentation.exaggerate_relief(make_hillside(1), 2.5)
    np.testing.assert_allclose(cloud.xyz[:, 2] - 0.25 * cloud.xyz[:, 0], cloud.attributes["height"], atol=1e-9)


@pytest.mark.parametrize("density", [0.2, 1.5])
def test_thin_to_scan_lines_gives_the_requested_density(density):
    cloud = augmentation.thin_to_scan_lines(make_hillside(4), density, np.random.default_rng(1))
    assert len(cloud) / 144**2 == pytest.approx(density, rel=0.1)


def test_duplicate_returns_repeats_points_with_their_labels():
    original = make_hillside(1)
    cloud = augmentation.duplicate_returns(original, np.random.default_rng(0))
    records = np.c_[cloud.xyz, cloud.classes, cloud.attributes["height"]]
    assert len(np.unique(records, axis=0)) == len(original) < len(cloud) / 1.5


def test_add_sensor_noise_relabels_only_low_objects():
    cloud = augmentation.add_sensor_noise(make_hillside(1), 0.4, np.random.default_rng(0))
    assert np.array_equal(cloud.ground, cloud.attributes["height"] < 0.4)


@pytest.mark.parametrize(("density", "is_relabelled"), [(1, True), (3, False)])
def test_apply_survey_augmentation_relabels_only_sparse_scenes(density, is_relabelled):
    cloud = make_hillside(density)
    scenes = [augmentation.apply_survey_augmentation(cloud, np.random.default_rng(seed), False) for seed in range(5)]
    assert any(scene.ground.mean() > 0.52 for scene in scenes) == is_relabelled
