"""The lidar simulator: scene types, random scenes and their features."""

import numpy as np
import pytest

from opengf_lib.datasets.scenes import SCENES
from opengf_lib.datasets.simulator import (
    add_outliers,
    build_evaluation_scenes,
    random_scene,
    random_scenes,
    sensor,
    simulate,
    transport,
    vegetation,
)
from opengf_lib.datasets.simulator.pulses import Box, Pulses
from opengf_lib.reliefnet.mixture import build_training_scenes
from opengf_lib.terrain import height_above_ground


def build_pulses(seed=0, size=100, density=1):
    rng = np.random.default_rng(seed)
    return Pulses(rng.uniform(0, size, (int(density * size**2), 2)), size, rng)


@pytest.mark.parametrize("seed", range(5))
def test_query_box_matches_brute_force(seed):
    pulses = build_pulses(seed)
    box = pulses.sample_box(60, 15, margin=20)
    rotated = ((pulses.xy - [box.x, box.y]) @ [1, 1j]) * np.exp(-1j * box.angle)
    indices, along, across = pulses.query_box(box)
    np.testing.assert_array_equal(indices, np.flatnonzero((abs(rotated.real) <= 30) & (abs(rotated.imag) <= 7.5)))
    np.testing.assert_allclose(along + 1j * across, rotated[indices])


def test_sample_noise_field_has_unit_variance_and_sample_patches_matches_cover():
    pulses = build_pulses(size=400, density=0.2)
    assert pulses.sample_noise_field(8).std() == pytest.approx(1, abs=0.1)
    assert pulses.sample_patches(0.2, 8).mean() == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("seed", range(4))
def test_sample_scan_lines_has_uniform_requested_density(seed):
    xy = sensor.sample_scan_lines(Box(50, 70, 100, 100), 2, np.random.default_rng(seed))
    np.testing.assert_allclose(np.histogram2d(*xy.T, 2, [[0, 100], [20, 120]])[0], 5000, rtol=0.06)


@pytest.mark.parametrize("feature", [entry[0] for entry in random_scenes.LANDFORMS + random_scenes.EARTHWORKS])
def test_landform_modifies_terrain(feature):
    changes = []
    for seed in range(4):
        pulses = build_pulses(seed)
        pulses.terrain += 0.2 * pulses.xy[:, 0]
        before = pulses.terrain.copy()
        feature(pulses)
        changes.append(abs(pulses.terrain - before).max())
    assert 0.2 < max(changes) < 400


def test_add_bridge_puts_deck_above_terrain():
    pulses = build_pulses(1)
    transport.add_bridge(pulses)
    assert np.sum(pulses.solid > pulses.terrain + 2.5) > 20


def test_add_bridged_cut_keeps_decks_flush_with_terrain():
    pulses = build_pulses(2)
    transport.add_bridged_cut(pulses)
    deck = pulses.solid > -np.inf
    assert 0 < deck.sum() < np.sum(pulses.terrain < 200)
    assert (pulses.terrain[deck] < 200).all()
    assert np.median(pulses.solid[deck]) == 200


def test_add_false_returns_labels_low_returns_non_ground():
    pulses = build_pulses()
    sensor.add_false_returns(pulses)
    cloud = sensor.simulate_returns(pulses, sensor.Sensor())
    assert cloud.xyz[:, 2].min() < 190
    np.testing.assert_array_equal(cloud.ground, abs(cloud.xyz[:, 2] - 200) < 1)


def test_simulate_returns_ground_fraction_matches_penetration():
    pulses = build_pulses(density=4)
    vegetation.add_trees(pulses, 1500, (15, 40))
    cloud = sensor.simulate_returns(pulses, sensor.Sensor(penetration=0.01))
    assert cloud.ground.mean() == pytest.approx(0.01, abs=0.004)


def test_random_scene_is_seeded_and_labelled_by_height():
    scenes = [random_scene(np.random.default_rng(seed)) for seed in range(40)]
    assert scenes[3].fingerprint == random_scene(np.random.default_rng(3)).fingerprint
    assert len({scene.name for scene in scenes}) == len(random_scenes.STANDARD_SCENES)
    for scene in scenes:
        assert np.isfinite(scene.xyz).all()
        assert len(scene.crop_window(random_scenes.CORE_SIZE, (random_scenes.CORE_SIZE / 2,) * 2)) > 50
        assert abs(scene.attributes["height"][scene.ground]).max() < sensor.GROUND_BAND
        assert (scene.attributes["height"][~scene.ground] >= sensor.GROUND_BAND).all()


def test_build_training_scenes_has_distinct_keys_without_loading(house):
    first, repeated, other = (build_training_scenes([house], 0.5, 2, seed) for seed in (0, 0, 1))
    assert first[1].identity == repeated[1].identity
    scenes = first + other + build_evaluation_scenes(2, 30) + build_evaluation_scenes(0, 40)
    assert len({scene.identity for scene in scenes}) == 8
    assert first[1]._load.cache_info().currsize == 0
    np.testing.assert_array_equal(first[1].with_name("renamed").xyz, repeated[1].xyz)


@pytest.mark.parametrize("scene", SCENES)
def test_simulate_is_seeded_with_objects_above_ground(scene):
    cloud = simulate(scene, 100, seed=1)
    assert cloud.fingerprint == simulate(scene, 100, seed=1).fingerprint != simulate(scene, 100, seed=2).fingerprint
    assert 0.05 < cloud.ground.mean() < 0.99
    assert np.mean(height_above_ground(cloud.xyz, cloud.ground)[~cloud.ground] > 0) > 0.99


@pytest.mark.parametrize("width", [10, 400])
def test_simulate_hall_has_requested_width(width):
    cloud = simulate("S6", 500, 0.5, hall_widths=[width])
    assert abs(cloud.xyz[cloud.ground, :2] - 250).max(axis=1).min() == pytest.approx(width / 2, abs=0.5)


def test_add_outliers_offsets_are_2_to_60_m(house):
    noisy = add_outliers(house, 0.01)
    heights = height_above_ground(noisy.xyz, noisy.ground)[noisy.labels == 0]
    assert len(heights) == 400
    assert 1.8 < abs(heights).min() < abs(heights).max() < 60.2
    assert 0.4 < np.mean(heights < 0) < 0.6
