"""The sensor model: scan patterns, multiple returns, measurement errors and outliers."""

from dataclasses import dataclass, replace

import numpy as np

from opengf_lib.cloud import GROUND, NON_GROUND, OUTLIER, PointCloud, concatenate_clouds
from opengf_lib.datasets.simulator.pulses import Box, Pulses
from opengf_lib.errors import require_between

GROUND_BAND = 0.15  # metres: a return this close to the terrain is ground, whatever it hit


@dataclass(frozen=True)
class Sensor:
    """Measurement noise and return probabilities."""

    vertical_sigma: float = 0.03  # vertical standard deviation, metres
    horizontal_sigma: float = 0.0  # horizontal standard deviation, metres
    penetration: float = 0.3  # fraction of pulses that pass through a canopy
    undergrowth_penetration: float = 0.5
    first_return_probability: float = 1.0  # fraction of those whose first return is recorded
    intermediate_return_probability: float = 0.0  # fraction of canopy pulses with an intermediate return


def sample_scan_lines(box: Box, density: float, rng: np.random.Generator) -> np.ndarray:
    """Sample positions in the axis-aligned square `box`, on parallel or zigzag scan lines at a random angle."""
    anisotropy = 6 ** rng.random() ** 2
    angle = rng.uniform(0, np.pi)
    radius = 0.71 * box.width
    step = 1 / np.sqrt(density * anisotropy)
    spacing = np.sqrt(anisotropy / density)
    along, line = np.meshgrid(np.arange(-radius, radius, step), np.arange(-radius / spacing, radius / spacing))
    along = along + rng.uniform(0, step, (len(line), 1))
    zigzag = rng.integers(2) * (np.floor(line) % 2 - 0.5) * np.sin(along / rng.uniform(40, 200) + rng.uniform(0, 6))
    across = (line + 0.9 * zigzag + rng.normal(0, rng.uniform(0, 0.2), (len(line), 1))) * spacing
    xy = np.c_[along.ravel(), across.ravel()] @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    xy = xy.compress((abs(xy[:, 0]) < box.width / 2) & (abs(xy[:, 1]) < box.width / 2), axis=0)
    return xy + rng.uniform(-0.15, 0.15, xy.shape) * step + [box.x, box.y]


def add_absorbing_patch(pulses: Pulses) -> None:
    """Drop all or 90% of the returns on patches that model water, patch roofs or dark paving."""
    patch = pulses.sample_patches(pulses.rng.uniform(0.03, 0.3), pulses.sample_log_uniform(8, 90)) > 0.5
    pulses.dropped |= patch & (pulses.rng.random(len(patch)) > 0.1 * pulses.sample_bernoulli(0.3))


def add_coverage_gap(pulses: Pulses) -> None:
    """Drop the returns in a strip between flight lines."""
    pulses.dropped |= abs(pulses.sample_line()[1]) < pulses.sample_log_uniform(1.5, 25)


def add_survey_border(pulses: Pulses) -> None:
    """Drop the returns outside an oblique survey boundary."""
    outside = pulses.sample_line()[1] > 15
    if outside.mean() < 0.6:
        pulses.dropped |= outside


def add_vertical_strip_offset(pulses: Pulses) -> None:
    """Offset an overlapping flight line vertically by 4 to 30 cm."""
    in_strip = (pulses.sample_line()[1] > 0) & (pulses.rng.random(len(pulses.xy)) < 0.5)
    offset = pulses.rng.choice([-1, 1]) * pulses.sample_log_uniform(0.04, 0.3) * in_strip
    for surface in (pulses.terrain, pulses.solid, pulses.canopy):
        surface += offset


def add_horizontal_strip_offset(pulses: Pulses) -> None:
    """Offset an overlapping flight line horizontally by decimetres, which causes height errors on slopes."""
    in_strip = (pulses.sample_line()[1] > -30) & (pulses.rng.random(len(pulses.xy)) < 0.5)
    pulses.xy[in_strip] += pulses.rng.normal(0, 0.3, 2)


def add_false_returns(pulses: Pulses) -> None:
    """Add spurious returns far along off-nadir beams, also over water and outside the survey boundary."""
    rng = pulses.rng
    candidates = pulses.query_box(pulses.core)[0]
    count = round(len(candidates) * pulses.sample_log_uniform(0.001, 0.02))
    indices = rng.choice(candidates, count)
    offsets = rng.uniform(2, 80, (count, 1)) * rng.choice([-1, 1], (count, 1)) * [*rng.normal(0, 0.25, 2), 1]
    pulses.extra_returns.append(
        np.c_[np.c_[pulses.xy[indices], pulses.terrain[indices]] + offsets, pulses.terrain[indices]]
    )


def add_noise_sheet(pulses: Pulses) -> None:
    """Add a patch of false returns at one depth below the terrain, as multipath and range ambiguity cause."""
    rng = pulses.rng
    indices = pulses.query_box(pulses.sample_sized_box((4, 80), (3, 30)))[0]
    indices = indices[rng.random(len(indices)) < pulses.sample_log_uniform(0.01, 0.5)]
    depth = pulses.sample_log_uniform(2, 60) + rng.normal(0, pulses.sample_log_uniform(0.03, 0.6), len(indices))
    pulses.extra_returns.append(np.c_[pulses.xy[indices], pulses.terrain[indices] - depth, pulses.terrain[indices]])


def simulate_returns(pulses: Pulses, sensor: Sensor) -> PointCloud:
    """Return the labelled lidar returns. The attribute `height` is the true height above the terrain."""
    rng, terrain = pulses.rng, pulses.terrain
    surface = np.maximum(terrain, pulses.solid)
    blocked = np.flatnonzero((pulses.undergrowth > 0) & (surface == terrain))
    blocked = blocked[rng.random(len(blocked)) > sensor.undergrowth_penetration]
    surface[blocked] += pulses.undergrowth[blocked] * (1 - 0.8 * rng.random(len(blocked)) ** 2)

    in_canopy = np.flatnonzero((pulses.canopy > surface + 0.3) & ~pulses.dropped)
    count = len(in_canopy)
    top = pulses.canopy[in_canopy]
    depth = top - surface[in_canopy]
    penetrates = rng.random(count) < sensor.penetration * np.exp(0.6 * pulses.sample_noise_field(10)[in_canopy] - 0.18)
    has_last = ~pulses.dropped
    has_last[in_canopy[~penetrates]] = False
    has_first = (rng.random(count) < sensor.first_return_probability) | ~penetrates
    has_intermediate = rng.random(count) < sensor.intermediate_return_probability
    first_z = top - depth * 0.5 * rng.random(count) ** 3
    intermediate_z = top - depth * rng.random(count)

    indices = np.r_[np.flatnonzero(has_last), in_canopy[has_first], in_canopy[has_intermediate]]
    z = np.r_[surface[has_last], first_z[has_first], intermediate_z[has_intermediate]]
    points = np.concatenate([np.c_[pulses.xy.take(indices, axis=0), z, terrain[indices]], *pulses.extra_returns])
    return _build_noisy_cloud(points[:, :3], points[:, 2] - points[:, 3], sensor, rng)


def simulate_image_matching(pulses: Pulses, sensor: Sensor) -> PointCloud:
    """Return a photogrammetric cloud: the top surface only, smoothed at its edges."""
    from scipy.spatial import KDTree

    top = np.maximum.reduce([pulses.terrain, pulses.solid, pulses.canopy]) - pulses.terrain
    xy, top, terrain = pulses.xy[~pulses.dropped], top[~pulses.dropped], pulses.terrain[~pulses.dropped]
    height = top[KDTree(xy, balanced_tree=False).query(xy, k=4)[1].clip(max=len(xy) - 1)].mean(axis=1)
    return _build_noisy_cloud(np.c_[xy, terrain + height], height, sensor, pulses.rng)


def _build_noisy_cloud(xyz: np.ndarray, height: np.ndarray, sensor: Sensor, rng: np.random.Generator) -> PointCloud:
    xyz = xyz + rng.standard_normal(xyz.shape, np.float32) * [
        sensor.horizontal_sigma,
        sensor.horizontal_sigma,
        sensor.vertical_sigma,
    ]
    labels = np.where(abs(height) < GROUND_BAND, GROUND, NON_GROUND).astype(np.uint8)
    return PointCloud(xyz.round(3), labels, {"height": height})


def add_outliers(cloud: PointCloud, fraction: float = 0.002, *, low_fraction: float = 0.5, seed: int = 0) -> PointCloud:
    """Return `cloud`, without its attributes, plus outliers 2 to 60 m above or below the labelled ground.

    Parameters
    ----------
    fraction
        Number of outliers relative to the number of points, 0 to 1.
    low_fraction
        Probability that an outlier lies below the ground.
    """
    require_between(0, 1, fraction=fraction, low_fraction=low_fraction)
    rng = np.random.default_rng(seed)
    count = round(fraction * len(cloud))
    xyz = _sample_ground_positions(cloud, count, rng)
    xyz[:, 2] += rng.uniform(2, 60, count) * np.where(rng.random(count) < low_fraction, -1, 1)
    return concatenate_clouds([replace(cloud, attributes={}), PointCloud(xyz, np.full(count, OUTLIER, np.uint8))])


def add_random_outliers(cloud: PointCloud, rng: np.random.Generator) -> PointCloud:
    """Add isolated outliers with probability 0.4, and clusters (multipath, birds) with probability 0.25."""
    count = rng.poisson(len(cloud) * 10 ** rng.uniform(-4, -1.6)) if rng.random() < 0.4 else 0
    xyz = [_sample_ground_positions(cloud, count, rng)]
    offsets = [(0.8 * 100 ** rng.random(count)) * rng.choice([-1, 1], count, p=[0.65, 0.35])]
    cluster_count = int(rng.integers(1, 7)) if rng.random() < 0.25 else 0
    for centre in _sample_ground_positions(cloud, cluster_count, rng):
        count = round(80 ** rng.random()) + 1
        offset = 2 * 20 ** rng.random() * rng.choice([-1, 1], p=[0.8, 0.2])
        xyz.append(centre + rng.normal(0, 1, (count, 3)) * [*(0.5 * 10 ** rng.random(2)), 0])
        offsets.append(offset * np.exp(rng.normal(0, 0.3 * rng.random() ** 2, count)))
    height = np.concatenate(offsets)
    noise = np.concatenate(xyz) + height[:, None] * [0, 0, 1]
    return concatenate_clouds([cloud, PointCloud(noise, np.full(len(noise), OUTLIER, np.uint8), {"height": height})])


def _sample_ground_positions(cloud: PointCloud, count: int, rng: np.random.Generator) -> np.ndarray:
    candidates = np.flatnonzero(cloud.ground) if cloud.ground.any() else np.arange(len(cloud))
    xyz = cloud.xyz[rng.choice(candidates, count)]
    xyz[:, :2] += rng.uniform(-0.5, 0.5, (count, 2))
    return xyz
