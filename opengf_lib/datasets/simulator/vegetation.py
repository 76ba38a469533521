"""Trees, shrubs, hedges and undergrowth. The sensor model decides how far pulses penetrate them."""

import numpy as np

from opengf_lib.datasets.simulator.pulses import Pulses, query_box
from opengf_lib.geometry.grid import Grid
from opengf_lib.geometry.jit import jit


def add_trees(pulses: Pulses, per_hectare: float, heights: tuple[float, float], cover: float = 1.0) -> None:
    """Add crowns with heights in the range `heights`, on patches that cover the fraction `cover` of the scene."""
    rng = pulses.rng
    count = round(per_hectare * pulses.size**2 / 1e4)
    height = rng.uniform(*heights, count)
    radius = 0.7 + height * rng.uniform(0.12, 0.3, count) + rng.uniform(0, 0.8, count)
    crowns = np.c_[rng.uniform(0, pulses.size, (count, 2)), radius, height, rng.uniform(0.2, 0.7, count)]
    plantable = ~pulses.paved
    if cover != 1:
        plantable &= pulses.sample_patches(cover, pulses.sample_log_uniform(20, 120)) > 0.5
    _rasterize_crowns(pulses.bins, pulses.starts, pulses.xy, pulses.terrain, plantable, crowns, pulses.canopy)


@jit
def _rasterize_crowns(
    bins: Grid,
    starts: np.ndarray,
    xy: np.ndarray,
    terrain: np.ndarray,
    plantable: np.ndarray,
    crowns: np.ndarray,
    canopy: np.ndarray,
) -> None:
    for x, y, radius, height, curvature in crowns:
        indices, east, north = query_box(bins, starts, xy, x, y, 2 * radius, 2 * radius, 0.0)
        if len(indices):
            squared_radius = (east**2 + north**2) / radius**2
            trunk = indices[squared_radius.argmin()]
            for i, index in enumerate(indices):
                if plantable[trunk] and squared_radius[i] < 1:
                    canopy[index] = max(canopy[index], terrain[trunk] + height * (1 - curvature * squared_radius[i]))


def add_hedge(pulses: Pulses) -> None:
    """Add a clipped hedge that no pulse penetrates."""
    indices = pulses.query_box(pulses.sample_sized_box((4, 60), (0.6, 3)))[0]
    top = pulses.terrain[indices] + pulses.sample_log_uniform(0.6, 3.5) * pulses.rng.uniform(0.7, 1, len(indices))
    pulses.solid[indices] = np.maximum(pulses.solid[indices], top)


def add_undergrowth(pulses: Pulses) -> None:
    """Add patches of grass, bracken or scrub."""
    spacing = pulses.sample_log_uniform(3, 50)
    height = pulses.sample_log_uniform(0.35, 3) * np.exp(0.3 * pulses.sample_noise_field(3))
    growth = height * pulses.sample_patches(pulses.rng.uniform(0.05, 0.8), spacing, 0.4) * ~pulses.paved
    pulses.undergrowth = np.maximum(pulses.undergrowth, growth)


def add_crop_field(pulses: Pulses) -> None:
    """Add a rectangular field of maize or cereal with uniform height."""
    indices = pulses.query_box(pulses.sample_sized_box((30, 150), (15, 80)))[0]
    pulses.undergrowth[indices] = pulses.sample_log_uniform(0.4, 2.5) * ~pulses.paved[indices]


def add_understorey(pulses: Pulses) -> None:
    """Add a nearly continuous shrub layer, 0.7 to 4 m high."""
    height = pulses.sample_log_uniform(0.7, 4) * np.exp(0.3 * pulses.sample_noise_field(4))
    cover = pulses.sample_patches(pulses.rng.uniform(0.6, 1), pulses.sample_log_uniform(8, 60), 0.5)
    pulses.undergrowth = np.maximum(pulses.undergrowth, height * cover * ~pulses.paved)


def add_closed_canopy(pulses: Pulses) -> None:
    """Add scrub or low forest whose crowns merge into one surface."""
    rng = pulses.rng
    log_height = rng.uniform(0.1, 0.5) * pulses.sample_noise_field(pulses.sample_log_uniform(12, 50))
    log_height += rng.uniform(0.06, 0.25) * pulses.sample_noise_field(pulses.sample_log_uniform(2, 5))
    cover = pulses.sample_patches(min(rng.uniform(0.5, 1.3), 1), pulses.sample_log_uniform(15, 90), rng.uniform(0.2, 2))
    height = pulses.sample_log_uniform(1.2, 14) * np.exp(log_height) * cover * ~pulses.paved
    indices = np.flatnonzero(height > 0.3)
    pulses.canopy[indices] = np.maximum(pulses.canopy, pulses.terrain + height)[indices]


def add_plantation(pulses: Pulses) -> None:
    """Add trees of one age on a regular grid."""
    height = pulses.sample_log_uniform(1.5, 30)
    spacing = (2 + 0.15 * height) * pulses.sample_log_uniform(0.8, 1.6)
    along, across = pulses.sample_line()
    row_spacing = spacing * pulses.sample_log_uniform(1, 2)
    distance = np.hypot(along % spacing - spacing / 2, across % row_spacing - row_spacing / 2)
    relative_radius = distance / (spacing * pulses.rng.uniform(0.3, 0.8))
    top = height * (1 + 0.1 * pulses.sample_noise_field(5)) * (1 - 0.5 * relative_radius**2)
    pulses.canopy = np.where((relative_radius < 1) & ~pulses.paved, pulses.terrain + top, pulses.canopy)
