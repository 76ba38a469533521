"""The scene types of ReliefNet's fourth stage."""

from dataclasses import replace

import numpy as np
import pytest

from opengf_lib.datasets.simulator import city, random_scene, sensor, structures, transport, vegetation
from opengf_lib.datasets.simulator.extended_scenes import EXTENDED_SCENES
from opengf_lib.datasets.simulator.pulses import Pulses
from opengf_lib.datasets.simulator.random_scenes import MAX_PULSES


def apply_feature(add_feature, seed, size=100):
    """Return flat terrain at 200 m with one pulse per square metre, after `add_feature`."""
    pulses = Pulses(np.mgrid[0.5:size, 0.5:size].reshape(2, -1).T, size, np.random.default_rng(seed))
    add_feature(pulses)
    return pulses


@pytest.mark.parametrize(
    ("add_feature", "min_height", "max_height"),
    [
        (structures.add_solar_tables, 0.35, 5.1),
        (structures.add_greenhouses, 0, 9.6),
        (structures.add_canopy_rows, 0.9, 8.8),
        (transport.add_viaduct, 1.99, 30),
    ],
)
def test_structures_stand_above_unchanged_terrain(add_feature, min_height, max_height):
    for seed in range(5):
        pulses = apply_feature(add_feature, seed)
        heights = pulses.solid[np.isfinite(pulses.solid)] - 200
        assert (pulses.terrain == 200).all()
        assert min_height <= heights.min() <= heights.max() <= max_height


@pytest.mark.parametrize("add_feature", [structures.add_ridged_field, structures.add_stockpiles])
def test_earthworks_raise_the_terrain_and_add_no_object(add_feature):
    pulses = [apply_feature(add_feature, seed) for seed in range(5)]
    assert max(scene.terrain.max() for scene in pulses) > 200.3
    assert all(np.isinf(scene.solid).all() and scene.terrain.min() >= 200 for scene in pulses)


def test_add_city_grid_covers_most_ground_with_low_and_tall_roofs():
    heights = np.concatenate([apply_feature(city.add_city_grid, seed, 200).solid - 200 for seed in range(5)])
    roof_heights = heights[np.isfinite(heights)]
    assert 0.4 < len(roof_heights) / len(heights) < 0.9
    assert np.quantile(roof_heights, 0.25) < 9
    assert np.quantile(roof_heights, 0.95) > 20


def test_add_closed_canopy_covers_most_of_the_terrain():
    pulses = apply_feature(vegetation.add_closed_canopy, 0)
    heights = pulses.canopy[np.isfinite(pulses.canopy)] - 200
    assert len(heights) > 0.4 * len(pulses.xy)
    assert heights.min() > 0.3


def test_add_noise_sheet_lies_at_one_depth_below_the_terrain():
    (returns,) = apply_feature(sensor.add_noise_sheet, 1).extra_returns
    depths = returns[:, 3] - returns[:, 2]
    assert depths.mean() > 1.5
    assert depths.std() < 1


@pytest.mark.parametrize("name", EXTENDED_SCENES)
def test_random_scene_labels_extended_scenes_by_height(name):
    config = EXTENDED_SCENES[name]
    config = replace(config, probability=1.0, densities=(config.densities[0], 1.01 * config.densities[0]))
    cloud = random_scene(np.random.default_rng(0), {name: config})
    assert np.isfinite(cloud.xyz).all()
    assert 0 < len(cloud) < 4 * MAX_PULSES
    np.testing.assert_array_equal(cloud.ground, abs(cloud.attributes["height"]) < 0.15)
