"""ReliefNet's training distribution: simulated scenes, and augmented crops of real sites."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from opengf_lib.cloud import PointCloud, defer_cloud
from opengf_lib.datasets.simulator import landforms
from opengf_lib.datasets.simulator.extended_scenes import EXTENDED_SCENES
from opengf_lib.datasets.simulator.pulses import Box, Pulses
from opengf_lib.datasets.simulator.random_scenes import (
    BREAKLINES,
    CORE_SIZE,
    HARD_SCENES,
    STANDARD_SCENES,
    add_features,
    random_scene,
    sample_density,
)
from opengf_lib.datasets.simulator.sensor import add_random_outliers
from opengf_lib.errors import InputError
from opengf_lib.geometry.jit import jit
from opengf_lib.reliefnet.augmentation import apply_survey_augmentation
from opengf_lib.terrain import height_above_ground

MAX_CONTEXT_DENSITY = 0.4  # points per square metre outside the core
AREA_CELL_SIZE = 5.0  # metres


class _Site:
    """A labelled cloud in random order, so that any prefix is a uniform subsample."""

    def __init__(self, cloud: PointCloud) -> None:
        order = np.random.default_rng(0).permutation(len(cloud))
        self.name = cloud.name
        self.xyz = cloud.xyz.take(order, axis=0)
        self.labels = cloud.classes[order]
        self.height = height_above_ground(cloud.xyz, cloud.ground).astype(np.float32)[order]
        if "ambiguous" in cloud.attributes:
            self.height[cloud.attributes["ambiguous"][order]] = 0  # the loss ignores objects at this height
        columns, rows = ((self.xyz[:200_000, :2] - self.xyz[0, :2]) // AREA_CELL_SIZE).T
        self.area = len(np.unique(columns + 1e6 * rows)) * AREA_CELL_SIZE**2

    def count_points(self, density: float) -> int:
        """Return the length of the prefix that has `density` points per square metre."""
        return round(min(density * self.area, len(self.xyz))) + 1


class Mixture:
    """A distribution of scenes. Each is dense only in its core, like `random_scene`'s, and has the attribute `height`.

    The fraction `simulated` comes from the simulator, the rest from `clouds`. `hard_scene_fraction` of the simulated
    scenes are `HARD_SCENES`, and the same fraction of the real ones get synthetic breaklines. Twice that fraction
    passes through `apply_survey_augmentation`. `extended_scene_fraction` of the simulated scenes are `EXTENDED_SCENES`.
    With `augment=False`, real scenes are only cropped.
    """

    def __init__(
        self,
        clouds: Sequence[PointCloud],
        simulated: float,
        augment: bool = True,
        hard_scene_fraction: float = 0,
        extended_scene_fraction: float = 0,
    ) -> None:
        self.simulated = simulated
        self.augment = augment
        self.hard_scene_fraction = hard_scene_fraction
        self.extended_scene_fraction = extended_scene_fraction
        self.sites = [_Site(cloud) for cloud in clouds if simulated < 1 and cloud.ground.any()]
        if simulated < 1 and not self.sites:
            raise InputError("Training and validation each need at least one cloud with ground (class 2) in it.")
        # Sublinear in the area, because each site is a different type of terrain.
        self.weights = np.array([min(site.area, 3e5) ** 0.6 for site in self.sites])

    def sample_scene(self, rng: np.random.Generator) -> PointCloud:
        """Return a random scene."""
        selector = rng.random()
        if (1 - self.extended_scene_fraction) * self.simulated <= selector < self.simulated:
            return add_random_outliers(random_scene(rng, EXTENDED_SCENES), rng)
        if selector < self.simulated:
            scene_types = HARD_SCENES if selector < self.hard_scene_fraction * self.simulated else STANDARD_SCENES
            return self._augment_scene(random_scene(rng, scene_types), rng, real=False)
        site = self.sites[rng.choice(len(self.sites), p=self.weights / self.weights.sum())]
        if not self.augment:
            return _crop_site(site, rng, np.inf, np.eye(2))
        angle = rng.uniform(0, 2 * np.pi)
        scale = np.exp(rng.normal(0, 0.12))
        transform = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        full_density = rng.random() < 0.4
        cloud = _crop_site(site, rng, np.inf if full_density else sample_density(rng), transform)
        xyz = cloud.xyz * [1, 1, np.exp(rng.normal(0, 0.1))]
        if rng.random() < 0.4:
            xyz[:, 2] += _sample_elevation_offsets(xyz[:, :2], _add_random_hills, rng)
        if 1 - selector < self.hard_scene_fraction * (1 - self.simulated):
            xyz[:, 2] += _sample_elevation_offsets(xyz[:, :2], lambda pulses: add_features(pulses, BREAKLINES), rng)
        if rng.random() < (0.1 if full_density else 0.5):
            xyz += rng.standard_normal(xyz.shape, np.float32) * rng.uniform(0, [0.2, 0.2, 0.08])
        return self._augment_scene(replace(cloud, xyz=xyz), rng, real=True)

    def _augment_scene(self, cloud: PointCloud, rng: np.random.Generator, real: bool) -> PointCloud:
        """Apply the augmentations that simulated and real scenes have in common."""
        cloud = _apply_random_clip(cloud, rng)
        probability = 2 * self.hard_scene_fraction
        # `rng` is not advanced if the outcome is certain: that would change the scenes of the stored training runs.
        if probability >= 1 or (probability > 0 and rng.random() < probability):
            cloud = apply_survey_augmentation(cloud, rng, real)
        return add_random_outliers(cloud, rng)


def create_scene_rng(seed: int, index: int) -> np.random.Generator:
    """Return the random generator of scene `index` in the training run with `seed`."""
    return np.random.default_rng([seed, index, 2])


def build_training_scenes(
    clouds: Sequence[PointCloud], simulated: float, count: int, seed: int = 0
) -> list[PointCloud]:
    """Return the cores of ReliefNet's first training scenes, for a network that samples its own crops.

    Parameters
    ----------
    clouds : sequence of PointCloud
        Labelled real sites. It may be empty if `simulated` is 1.
    simulated : float
        Fraction of the scenes that come from the simulator.
    count : int
        Number of scenes.
    seed : int
        Seed of the training run.

    Returns
    -------
    list of PointCloud
        The scenes, each generated on first access.
    """
    get_mixture = cache(lambda: Mixture(clouds, simulated))

    def generate_scene(index: int) -> PointCloud:
        scene = replace(get_mixture().sample_scene(create_scene_rng(seed, index)), attributes={})
        core = scene.crop_window(CORE_SIZE, (CORE_SIZE / 2, CORE_SIZE / 2))
        return core if len(core) else scene

    recipe = ["mixture", list(clouds), float(simulated), seed]
    return [defer_cloud(f"scene {index}", [recipe, index], partial(generate_scene, index)) for index in range(count)]


def _crop_site(site: _Site, rng: np.random.Generator, density: float, transform: np.ndarray) -> PointCloud:
    """Return a scene around a random point, with a random extent on each side."""
    centre = site.xyz[rng.integers(min(len(site.xyz), site.count_points(0.1)))]
    core_count = site.count_points(density)
    context_count = site.count_points(min(density, MAX_CONTEXT_DENSITY))
    extents = CORE_SIZE / 3 * 12 ** rng.random(4)
    indices, xyz = _transform_and_crop(site.xyz[:core_count], context_count, centre, transform, extents)
    return PointCloud(xyz, site.labels[indices], {"height": site.height[indices]}, site.name)


@jit
def _transform_and_crop(
    xyz: np.ndarray, context_count: int, centre: np.ndarray, transform: np.ndarray, extents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and new coordinates within `extents`. Only `context_count` points may lie outside the core."""
    indices = np.empty(len(xyz), np.intp)
    transformed = np.empty((len(xyz), 3))
    count = 0
    for i in range(len(xyz)):
        dx, dy = xyz[i, 0] - centre[0], xyz[i, 1] - centre[1]
        x, y = dx * transform[0, 0] + dy * transform[0, 1], dx * transform[1, 0] + dy * transform[1, 1]
        indices[count] = i
        transformed[count, 0], transformed[count, 1] = x + CORE_SIZE / 2, y + CORE_SIZE / 2
        transformed[count, 2] = xyz[i, 2] - centre[2]
        inside = (-extents[0] < x) & (x < extents[1]) & (-extents[2] < y) & (y < extents[3])
        count += inside & ((i < context_count) | (max(abs(x), abs(y)) < CORE_SIZE / 2))
    return indices[:count].copy(), transformed[:count].copy()


def _apply_random_clip(cloud: PointCloud, rng: np.random.Generator) -> PointCloud:
    """With probability 0.05, clip the scene to a small box or a narrow corridor, if over a quarter of it is ground."""
    if rng.random() > 0.05:
        return cloud
    inside = (abs(cloud.xyz[:, :2] - CORE_SIZE / 2) < 0.5 * 120 ** rng.random(2)).all(axis=1)
    return cloud[inside] if cloud.ground[inside].sum() > 0.25 * inside.sum() else cloud


def _add_random_hills(pulses: Pulses) -> None:
    landforms.add_hills(pulses, pulses.sample_log_uniform(0.03, 0.4), pulses.rng.uniform(0.3, 0.55))


def _sample_elevation_offsets(
    xy: np.ndarray, add_landform: Callable[[Pulses], None], rng: np.random.Generator
) -> np.ndarray:
    """Return a simulated landform's elevation at `xy`. Added to a real scene, it puts a flat town on a hillside."""
    corner = np.array([xy[:, 0].min(), xy[:, 1].min()])
    xy = xy - corner
    centre_x, centre_y = CORE_SIZE / 2 - corner
    pulses = Pulses(xy, xy.max() + 1, rng, Box(centre_x, centre_y, CORE_SIZE, CORE_SIZE))
    add_landform(pulses)
    offsets = np.empty(len(xy))
    offsets[pulses.order] = pulses.terrain
    return offsets
