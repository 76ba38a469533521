"""Augmentations that exaggerate a scene's relief or imitate an older sensor. Scenes have the attribute `height`."""

from dataclasses import replace

import numpy as np

from opengf_lib.cloud import GROUND, PointCloud, concatenate_clouds
from opengf_lib.datasets.simulator.random_scenes import CORE_SIZE

LEGACY_MAX_DENSITY = 2.0  # points per square metre: older surveys are sparser
DENSITY_CELL_SIZE = 6  # metres: density is measured over the occupied cells of this size


def apply_survey_augmentation(cloud: PointCloud, rng: np.random.Generator, real: bool) -> PointCloud:
    """Apply each augmentation with its probability. Simulated scenes already have strong relief and scan lines."""
    if real and rng.random() < 0.6:
        cloud = exaggerate_relief(cloud, 2.5 ** rng.random())
    if real and rng.random() < 0.5 and compute_core_density(cloud) > 1.5:
        cloud = thin_to_scan_lines(cloud, 0.2 * 8 ** rng.random(), rng)
    if rng.random() < (0.55 if real else 0.75) and compute_core_density(cloud) < LEGACY_MAX_DENSITY:
        if rng.random() < 0.45:
            cloud = duplicate_returns(cloud, rng)
        cloud = add_sensor_noise(cloud, rng.uniform(0.25, 0.6), rng)
    return cloud


def exaggerate_relief(cloud: PointCloud, factor: float) -> PointCloud:
    """Scale the terrain's elevation by `factor`, preserving each object's height above ground."""
    xyz = cloud.xyz.copy()
    xyz[:, 2] += (factor - 1) * (xyz[:, 2] - cloud.attributes["height"])
    return replace(cloud, xyz=xyz)


def thin_to_scan_lines(cloud: PointCloud, density: float, rng: np.random.Generator) -> PointCloud:
    """Thin the core to `density` in parallel scan lines, which leave larger gaps than random thinning does."""
    angle = rng.uniform(0, np.pi)
    line_spacing = np.sqrt(rng.uniform(1.5, 6) / density)
    fraction = density / compute_core_density(cloud)
    line_width = max(fraction, 0.15)  # relative to `line_spacing`
    on_line = cloud.xyz[:, :2] @ [np.cos(angle), np.sin(angle)] / line_spacing % 1 < line_width
    selected = on_line & (rng.random(len(cloud)) < fraction / line_width)
    core_mask = _compute_core_mask(cloud)
    return cloud[selected | ~core_mask] if (selected & core_mask & cloud.ground).any() else cloud


def duplicate_returns(cloud: PointCloud, rng: np.random.Generator) -> PointCloud:
    """Duplicate most core points, as sensors that store a first and a last return even for one hard surface."""
    selected = rng.random(len(cloud)) < rng.uniform(0.6, 1.2)
    return concatenate_clouds([cloud, cloud[_compute_core_mask(cloud) & selected]])


def add_sensor_noise(cloud: PointCloud, resolution: float, rng: np.random.Generator) -> PointCloud:
    """Imitate a wide beam: add Gaussian noise, and relabel objects lower than `resolution` metres as ground."""
    noise = rng.standard_normal(cloud.xyz.shape) * resolution * rng.uniform(0.2, 1, 3)[[0, 0, 1]] * [0.5, 0.5, 0.2]
    labels = np.where(abs(cloud.attributes["height"]) < resolution, np.uint8(GROUND), cloud.classes)
    return replace(cloud, xyz=cloud.xyz + noise, labels=labels)


def compute_core_density(cloud: PointCloud) -> float:
    """Return the points per square metre over the occupied cells of the scene's core."""
    columns, rows = (cloud.xyz[_compute_core_mask(cloud), :2] / DENSITY_CELL_SIZE).astype(np.intp).T
    occupied_count = int(np.count_nonzero(np.bincount(rows * int(CORE_SIZE) + columns)))
    return len(rows) / (DENSITY_CELL_SIZE**2 * max(occupied_count, 1))


def _compute_core_mask(cloud: PointCloud) -> np.ndarray:
    return np.maximum(abs(cloud.xyz[:, 0] - CORE_SIZE / 2), abs(cloud.xyz[:, 1] - CORE_SIZE / 2)) < CORE_SIZE / 2
