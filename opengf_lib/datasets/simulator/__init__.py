"""A seeded airborne lidar simulator. Each feature is a function that modifies the surfaces under the pulses.

`simulate` generates one of OpenGF's nine scene types. `random_scene` combines all features, for training.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opengf_lib.cloud import PointCloud, defer_cloud
from opengf_lib.datasets.simulator import buildings, landforms, vegetation
from opengf_lib.datasets.simulator.pulses import Box, Pulses
from opengf_lib.datasets.simulator.random_scenes import random_scene
from opengf_lib.datasets.simulator.sensor import Sensor, add_outliers, simulate_returns
from opengf_lib.errors import require_between, require_known
from opengf_lib.geometry.kdtree import build_kdtree, query_nearest

__all__ = ["LANDSCAPES", "add_outliers", "build_evaluation_scenes", "random_scene", "simulate", "simulate_village"]

VILLAGE_CLASSES = ("ground", "low vegetation", "high vegetation", "building")
MAX_PULSES = 100_000_000


@dataclass(frozen=True)
class Landscape:
    """The parameters of a scene type. Counts are per hectare."""

    slope: float  # typical rise over run
    houses: float
    trees: float
    hall_cover: float = 0.0  # fraction of the area under halls


LANDSCAPES = {
    "S1": Landscape(slope=0.01, houses=1, trees=6, hall_cover=0.3),
    "S2": Landscape(slope=0.01, houses=40, trees=10, hall_cover=0.05),
    "S3": Landscape(slope=0.02, houses=12, trees=25),
    "S4": Landscape(slope=0.10, houses=10, trees=30),
    "S5": Landscape(slope=0.25, houses=8, trees=50),
    "S6": Landscape(slope=0.05, houses=1, trees=10),
    "S7": Landscape(slope=0.15, houses=0, trees=300),
    "S8": Landscape(slope=0.55, houses=0, trees=25),
    "S9": Landscape(slope=0.55, houses=0, trees=300),
}


def simulate(
    scene: str = "S3",
    size: float = 200.0,
    density: float = 4.0,
    *,
    hall_widths: Sequence[float] | None = None,
    outliers: float = 0.0,
    seed: int = 0,
) -> PointCloud:
    """Simulate a labelled square point cloud.

    Parameters
    ----------
    scene
        OpenGF scene type, "S1" to "S9".
    size
        Side length in metres, 10 to 5000.
    density
        Pulses per square metre.
    hall_widths
        Widths in metres of square halls that replace the scene's default halls. The first is centred.
    outliers
        Number of outliers to add, as a fraction of the points.

    Raises
    ------
    ValueError
        If `scene` is unknown or a value is out of range.
    """
    require_known("scene", scene, LANDSCAPES)
    require_between(10, 5000, size=size)
    require_between(1 / size**2, MAX_PULSES / size**2, density=density)
    rng = np.random.default_rng(seed)
    landscape = LANDSCAPES[scene]
    pulses = Pulses(rng.uniform(0, size, (round(density * size**2), 2)), size, rng)
    landforms.add_hills(pulses, 1.4 * landscape.slope)  # the median slope is about 0.7 times the argument
    while hall_widths is None and pulses.paved.mean() < landscape.hall_cover:
        length = size * rng.uniform(0.15, 0.5)
        _add_flat_hall(pulses, pulses.sample_box(length, length * rng.uniform(0.4, 1)))
    for index, width in enumerate(hall_widths or ()):
        require_between(1, np.inf, hall_widths=width)
        _add_flat_hall(pulses, pulses.sample_box(width, width) if index else Box(size / 2, size / 2, width, width))
    for _ in range(round(landscape.houses * size**2 / 1e4)):
        buildings.add_house(pulses, terrace_probability=0)
    vegetation.add_trees(pulses, landscape.trees, (1.5, 26))  # the lowest are shrubs
    cloud = replace(simulate_returns(pulses, Sensor()), attributes={}, name=f"simulated {scene}")
    return add_outliers(cloud, outliers, seed=seed) if outliers else cloud


def build_evaluation_scenes(count: int, hall_width: float) -> list[PointCloud]:
    """Return fixed scenes for comparing models, with seeds disjoint from training. Each is simulated on first use.

    Parameters
    ----------
    count : int
        The number of random scenes.
    hall_width : float
        The width in metres of the hall in one last scene.
    """
    loaders = {f"scene {index}": partial(random_scene, np.random.default_rng([9, index])) for index in range(count)}
    loaders[f"hall of {hall_width:g} m"] = partial(simulate, "S1", 1.6 * hall_width, 1, hall_widths=[hall_width])
    return [defer_cloud(f"simulated {name}", ["fixed", name], load) for name, load in loaders.items()]


def simulate_village(size: float, seed: int) -> PointCloud:
    """Simulate a village labelled with VILLAGE_CLASSES, with intensity, return number, scan angle and colour."""
    rng = np.random.default_rng([8, seed])
    pulses = Pulses(rng.uniform(0, size, (round(8 * size**2), 2)), size, rng)
    landforms.add_hills(pulses, 0.05)
    for _ in range(round(25 * size**2 / 1e4)):
        buildings.add_house(pulses)
    vegetation.add_trees(pulses, 70, (3, 14))
    vegetation.add_trees(pulses, 150, (0.6, 1.4))
    cloud = simulate_returns(pulses, Sensor())
    pulse_index = query_nearest(build_kdtree(pulses.xy), cloud.xyz[:, :2])[:, 0]
    is_roof = abs(cloud.xyz[:, 2] - pulses.solid[pulse_index]) < 0.15
    labels = np.select([cloud.ground, is_roof, cloud.attributes["height"] < 1.5], [0, 3, 1], 2).astype(np.uint8)
    channels = np.array([[9, 5, 5, 4], [7, 3, 6, 2], [3, 2, 4, 2], [6, 7, 4, 3]])[labels]
    channels = (channels + rng.normal(0, 1.5, channels.shape)).clip(0)
    attributes = dict(zip(("intensity", "red", "green", "blue"), channels.T, strict=True))
    attributes["return_number"] = 1 + ((pulses.canopy[pulse_index] > cloud.xyz[:, 2]) & (cloud.ground | is_roof))
    attributes["scan_angle"] = cloud.xyz[:, 0] / 20
    return PointCloud(cloud.xyz, labels, attributes, f"simulated village {seed}")


def _add_flat_hall(pulses: Pulses, box: Box) -> None:
    indices = pulses.query_box(box)[0]
    if len(indices):
        buildings.add_wing(pulses, box, pulses.terrain[indices].max() + pulses.rng.uniform(6, 14))
