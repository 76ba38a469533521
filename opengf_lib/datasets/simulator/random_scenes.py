"""Procedural training scenes: random terrain, buildings and vegetation, scanned by a random sensor."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.simulator import buildings, landforms, sensor, townscape, transport, vegetation
from opengf_lib.datasets.simulator.pulses import Box, Pulses

CORE_SIZE = 144.0  # metres: the side of the square that is scanned at full density
CONTEXT_DENSITY = 0.12  # pulses per square metre around it
MAX_PULSES = 750_000  # denser scenes are smaller, to bound their cost
HOUSE_MARGIN = 25  # metres around the core in which houses are placed

# Rows of (feature function, probability per scene, maximum count).
FeatureTable = list[tuple[Callable[[Pulses], None], float, int]]
LANDFORMS: FeatureTable = [
    (landforms.add_ridges, 0.15, 1),
    (landforms.add_terraces, 0.15, 1),
    (landforms.add_cliff, 0.2, 3),
    (landforms.add_quarry, 0.12, 2),
    (landforms.add_mesa, 0.15, 3),
    (landforms.add_rocks, 0.2, 2),
    (landforms.add_levee, 0.15, 2),
    (landforms.add_ditch, 0.25, 3),
]
EARTHWORKS: FeatureTable = [
    (landforms.add_platform, 0.2, 2),
    (landforms.add_levelled_plots, 0.2, 1),
    (landforms.add_retaining_wall, 0.3, 4),
    (landforms.add_pit, 0.15, 3),
    (landforms.add_walled_cut, 0.06, 1),
    (transport.add_road, 0.6, 3),
    (transport.add_earthwork, 0.15, 2),
    (landforms.add_ramp, 0.25, 4),
    (transport.add_bridge, 0.25, 1),
]
LAND_COVER: FeatureTable = [
    (vegetation.add_undergrowth, 0.4, 2),
    (vegetation.add_crop_field, 0.08, 2),
    (transport.add_power_line, 0.08, 1),
]
SURVEY_ARTEFACTS: FeatureTable = [
    (sensor.add_absorbing_patch, 0.15, 1),
    (sensor.add_coverage_gap, 0.1, 1),
    (sensor.add_survey_border, 0.15, 2),
    (sensor.add_vertical_strip_offset, 0.2, 1),
]
SMALL_OBJECTS = {  # maximum count per hectare
    buildings.add_shed: 8,
    transport.add_car_park: 1,
    transport.add_fence: 15,
    transport.add_clutter: 25,
    vegetation.add_hedge: 12,
}


@dataclass(frozen=True)
class SceneConfig:
    """The parameters of a scene type. Building counts are maxima per hectare."""

    probability: float  # probability of this scene type
    slopes: tuple[float, float]
    landform_scale: float  # multiplies the probabilities in LANDFORMS
    earthwork_scale: float  # and in EARTHWORKS
    forest_probability: float  # probability of a forest; 0 disables all vegetation
    houses: float = 0
    blocks: float = 0
    halls: float = 0
    large_probability: float = 0.15  # probability of a size above 330 m
    features: FeatureTable = field(default_factory=list)
    densities: tuple[float, float] | None = None  # log-uniform range, pulses per square metre; else `sample_density`
    penetrations: tuple[float, float] | None = None  # log-uniform range of the canopy penetration


def _add_factory(pulses: Pulses) -> None:
    buildings.add_hall(pulses, pulses.rng.uniform(0.15, 0.68) * pulses.size)


CUTS: FeatureTable = [
    (landforms.add_walled_cut, 0.3, 1),
    (transport.add_bridge, 0.5, 1),
    (buildings.add_house, 0.5, 3),
    (_add_factory, 0.15, 1),
]
STANDARD_SCENES = {
    "wild": SceneConfig(0.24, (0.04, 0.9), 1.7, 0.3, 0.7),
    "village": SceneConfig(0.2, (0.02, 0.4), 1, 1, 0.25, houses=22, halls=0.1),
    "hill town": SceneConfig(
        0.11,
        (0.12, 0.55),
        0.7,
        1.2,
        0.25,
        houses=45,
        features=[(landforms.add_levelled_plots, 0.6, 1), (transport.add_road, 0.5, 2)],
    ),
    "town": SceneConfig(0.21, (0.005, 0.2), 0.4, 1.4, 0.2, houses=45, blocks=3, halls=0.5),
    "industry": SceneConfig(
        0.16, (0.005, 0.2), 0.4, 1, 0.2, houses=3, halls=0.8, large_probability=0.75, features=[(_add_factory, 1, 1)]
    ),
    "bare": SceneConfig(0.08, (0.002, 0.15), 0.4, 0.4, 0, features=CUTS),
}
# Hard cases: the largest remaining errors of a network trained on STANDARD_SCENES.
HARD_ARTEFACTS: FeatureTable = [(sensor.add_false_returns, 0.15, 1), (sensor.add_survey_border, 0.2, 2)]
CROSSINGS: FeatureTable = [(transport.add_bridged_cut, 1, 1), (transport.add_flyover, 0.3, 1), *HARD_ARTEFACTS]
YARDS: FeatureTable = [
    (townscape.add_yard_features, 0.7, 1),
    (townscape.add_split_levels, 0.6, 1),
    (transport.add_flyover, 0.15, 1),
    *HARD_ARTEFACTS,
]
LEVELS: FeatureTable = [(landforms.add_street_levels, 1, 1), *YARDS]
LOTS: FeatureTable = [(townscape.add_terraced_lots, 1, 1), (transport.add_road, 0.6, 2), *YARDS]
ESCARPMENTS: FeatureTable = [(landforms.add_plateau, 1, 1), *HARD_ARTEFACTS]
BREAKLINES: FeatureTable = [
    (landforms.add_plateau, 0.35, 1),
    (landforms.add_street_levels, 0.35, 1),
    (townscape.add_terraced_lots, 0.3, 1),
    (townscape.add_yard_features, 0.3, 1),
    (landforms.add_cliff, 0.2, 2),
    (landforms.add_quarry, 0.15, 1),
]
HARD_SCENES = {
    "bare crossing": SceneConfig(0.11, (0.002, 0.08), 0.1, 0.1, 0, features=CROSSINGS),
    "town crossing": SceneConfig(0.12, (0.005, 0.15), 0.3, 0.6, 0.2, houses=25, blocks=1, features=CROSSINGS),
    "clipped city": SceneConfig(
        0.09, (0.01, 0.2), 0.3, 1.2, 0.1, houses=30, blocks=4, halls=0.7, large_probability=0, features=YARDS
    ),
    "stepped city": SceneConfig(0.14, (0.01, 0.2), 0.2, 1, 0.1, houses=20, blocks=2, halls=0.7, features=LEVELS),
    "stepped hill": SceneConfig(
        0.06, (0.25, 0.7), 0.7, 1.2, 0.5, houses=30, features=[(landforms.add_levelled_plots, 0.8, 1), *LEVELS]
    ),
    "terraced town": SceneConfig(
        0.15, (0.01, 0.15), 0.3, 0.7, 0.35, houses=40, blocks=0.5, halls=0.1, large_probability=0, features=LOTS
    ),
    "open mountain": SceneConfig(
        0.08, (0.2, 0.9), 1.7, 0.3, 0.15, features=[(sensor.add_horizontal_strip_offset, 0.6, 1), *HARD_ARTEFACTS]
    ),
    "tableland": SceneConfig(
        0.17, (0.008, 0.2), 0.7, 0.3, 0.12, houses=0.5, large_probability=0.5, features=ESCARPMENTS
    ),
    "industry": replace(
        STANDARD_SCENES["industry"], probability=0.08
    ),  # so that not every high, flat surface is ground
}


def sample_density(rng: np.random.Generator) -> float:
    """Sample 0.1 to 30 pulses per square metre. Dense scenes are expensive, so they have the lowest probability."""
    return float(0.1 * 100 ** rng.random() if rng.random() < 0.93 else rng.uniform(10, 30))


def random_scene(rng: np.random.Generator, configs: dict[str, SceneConfig] = STANDARD_SCENES) -> PointCloud:
    """Simulate a labelled scene up to 800 m wide, of a random type.

    Parameters
    ----------
    rng : numpy.random.Generator
    configs : dict of SceneConfig
        The scene types by name, with their probabilities.

    Returns
    -------
    PointCloud
        At full density only in the square from the origin to (CORE_SIZE, CORE_SIZE). The attribute `height` is the
        true height above the terrain in metres.
    """
    name = str(rng.choice(list(configs), p=[config.probability for config in configs.values()]))
    config = configs[name]
    density = float(np.exp(rng.uniform(*np.log(config.densities)))) if config.densities else sample_density(rng)
    pulses = _sample_pulses(rng, config, density)
    landforms.add_hills(pulses, pulses.sample_log_uniform(*config.slopes), rng.uniform(0.25, 0.7))
    pulses.terrain += pulses.sample_log_uniform(0.003, 0.08) * pulses.sample_noise_field(2.5)
    add_features(pulses, LANDFORMS, config.landform_scale)
    add_features(pulses, EARTHWORKS, config.earthwork_scale)
    add_features(pulses, config.features)
    if config.houses:
        _add_settlement(pulses, config)
    if config.forest_probability:
        _add_vegetation(pulses, has_forest=pulses.sample_bernoulli(config.forest_probability))
        add_features(pulses, LAND_COVER)
    add_features(pulses, SURVEY_ARTEFACTS)
    if pulses.dropped[pulses.query_box(pulses.core)[0]].mean() > 0.9:
        pulses.dropped[:] = False
    simulate_cloud = sensor.simulate_image_matching if pulses.sample_bernoulli(0.03) else sensor.simulate_returns
    cloud = simulate_cloud(pulses, _sample_sensor(pulses, config, density))
    origin = [pulses.core.x - CORE_SIZE / 2, pulses.core.y - CORE_SIZE / 2, 0]
    return replace(cloud, xyz=cloud.xyz - origin, name=f"simulated {name}")


def _sample_pulses(rng: np.random.Generator, config: SceneConfig, density: float) -> Pulses:
    size = rng.uniform(330, 800) if rng.random() < config.large_probability else 70 * 4.7 ** rng.random()
    if density * CORE_SIZE**2 > MAX_PULSES:
        size = min(size, (MAX_PULSES / density) ** 0.5)
    side = min(size, CORE_SIZE)
    x, y = rng.uniform(side / 4, size - side / 4, 2).clip(side / 2, size - side / 2)  # often at the boundary
    core = Box(x, y, side, side)
    strip_count = rng.integers(3)
    core_xy = [sensor.sample_scan_lines(core, density / strip_count, rng) for _ in range(strip_count)]
    core_xy = core_xy or [rng.uniform(-side / 2, side / 2, (round(density * side**2), 2)) + np.array([x, y])]
    context_xy = rng.uniform(0, size, (round(CONTEXT_DENSITY * size**2), 2))
    outside_core = np.maximum(abs(context_xy[:, 0] - x), abs(context_xy[:, 1] - y)) > side / 2
    pulses = Pulses(np.concatenate([*core_xy, context_xy.compress(outside_core, axis=0)]), size, rng, core)
    pulses.beam_tilt = rng.normal(0, 0.13, 2) * pulses.sample_bernoulli(0.6)
    return pulses


def add_features(pulses: Pulses, table: FeatureTable, probability_scale: float = 1.0) -> None:
    """Add each feature of the table with its probability times `probability_scale`."""
    for add_feature, probability, max_count in table:
        count = pulses.rng.integers(1, max_count + 1)
        if pulses.sample_bernoulli(probability * probability_scale):
            for _ in range(count):
                add_feature(pulses)


def _add_settlement(pulses: Pulses, config: SceneConfig) -> None:
    rng = pulses.rng
    for _ in range(pulses.sample_count(config.halls)):
        buildings.add_hall(pulses, pulses.sample_log_uniform(14, 70))
    for _ in range(pulses.sample_count(rng.uniform(0, config.blocks), 40)):
        buildings.add_city_block(pulses)
    houses_per_hectare = pulses.sample_log_uniform(config.houses / 12, config.houses)
    terrace_probability = rng.random() ** 2
    for _ in range(pulses.sample_count(houses_per_hectare, HOUSE_MARGIN)):
        buildings.add_house(pulses, HOUSE_MARGIN, terrace_probability)
    for add_object, max_per_hectare in SMALL_OBJECTS.items():
        for _ in range(pulses.sample_count(max_per_hectare * rng.random() ** 2)):
            add_object(pulses)


def _add_vegetation(pulses: Pulses, has_forest: bool) -> None:
    if has_forest:
        max_height = pulses.sample_log_uniform(6, 45)
        cover = min(pulses.rng.uniform(0.15, 1.5), 1)
        per_hectare = pulses.sample_log_uniform(0.6, 5) * 1e4 / (3 + 0.3 * max_height) ** 2
        vegetation.add_trees(pulses, per_hectare, (max_height / 2.5, max_height), cover)
    vegetation.add_trees(pulses, pulses.sample_log_uniform(1, 50), (3, pulses.sample_log_uniform(8, 28)))
    if pulses.sample_bernoulli(0.7):
        vegetation.add_trees(pulses, pulses.sample_log_uniform(3, 200), (0.5, 3.5), pulses.rng.uniform(0.1, 0.8))


def _sample_sensor(pulses: Pulses, config: SceneConfig, density: float) -> sensor.Sensor:
    rng = pulses.rng
    noise_scale = min(density**-0.3, 1)  # dense surveys come from newer, more precise instruments
    sampled = sensor.Sensor(
        vertical_sigma=pulses.sample_log_uniform(0.015, 0.13) * noise_scale,
        horizontal_sigma=pulses.sample_log_uniform(0.03, 0.3) * noise_scale,
        penetration=pulses.sample_log_uniform(0.01, 0.1) if pulses.sample_bernoulli(0.25) else rng.uniform(0.1, 0.9),
        undergrowth_penetration=rng.uniform(0.08, 0.8),
        first_return_probability=pulses.sample_bernoulli(0.7),
        intermediate_return_probability=rng.random() * pulses.sample_bernoulli(0.8),
    )
    return (
        replace(sampled, penetration=pulses.sample_log_uniform(*config.penetrations))
        if config.penetrations
        else sampled
    )
