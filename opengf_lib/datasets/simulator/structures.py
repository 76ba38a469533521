"""Low, repeated structures, and the earthworks of similar size and spacing that are ground."""

import numpy as np

from opengf_lib.datasets.simulator.pulses import Pulses


def _sample_rows(pulses: Pulses, width: float, gap: float) -> tuple[np.ndarray, np.ndarray]:
    """Lay parallel rows, `width` metres wide and `gap` apart, over a random field.

    Return the indices of the pulses on a row, and their positions across it from 0 to 1.
    """
    field = pulses.sample_sized_box((40, 500), (30, 400))
    indices, along, across = pulses.query_box(field)
    position = (across + field.width / 2) % (width + gap) / width
    segment_length = pulses.sample_log_uniform(8, 300)
    on_row = (position < 1) & (along % (segment_length + pulses.sample_log_uniform(0.3, 6)) < segment_length)
    on_row &= pulses.solid[indices] < pulses.terrain[indices]
    return indices[on_row], position[on_row]


def _add_cover(pulses: Pulses, indices: np.ndarray, heights: np.ndarray, max_transmission: float) -> None:
    """Put a surface `heights` above the terrain. Pulses may pass through or under it, or be reflected away."""
    rng = pulses.rng
    is_hit = rng.random(len(indices)) >= max_transmission * rng.random() * pulses.sample_bernoulli(0.5)
    pulses.solid[indices[is_hit]] = (pulses.terrain[indices] + heights)[is_hit]
    pulses.dropped[indices] |= is_hit & (rng.random(len(indices)) < 0.8 * rng.random() * pulses.sample_bernoulli(0.25))
    pulses.paved[indices] = True


def add_solar_tables(pulses: Pulses) -> None:
    """Add rows of tilted tables, facing one way or in east-west pairs."""
    width = pulses.sample_log_uniform(1.5, 8)
    indices, position = _sample_rows(pulses, width, max(width * pulses.sample_log_uniform(0.2, 2), 0.6))
    if pulses.sample_bernoulli(0.15):
        position = np.minimum(position, 1 - position)
    rise = min(width * pulses.rng.uniform(0.05, 0.7), 3.5)
    _add_cover(pulses, indices, pulses.sample_log_uniform(0.35, 1.6) + rise * position, 0.2)


def add_greenhouses(pulses: Pulses) -> None:
    """Add glasshouses or film tunnels, free-standing or joined at the gutter."""
    width, is_joined = pulses.sample_log_uniform(3, 12), pulses.sample_bernoulli(0.5)
    indices, position = _sample_rows(pulses, width, 0 if is_joined else pulses.sample_log_uniform(0.6, 4))
    offset = abs(2 * position - 1)
    if pulses.sample_bernoulli(0.5):
        heights = pulses.sample_log_uniform(1.8, 6) + (1 - offset) * width * pulses.rng.uniform(0.1, 0.3)
    else:
        heights = 2 * is_joined + np.sqrt(1 - offset**2) * pulses.rng.uniform(2, 4)
    _add_cover(pulses, indices, heights, 0.6)


def add_canopy_rows(pulses: Pulses) -> None:
    """Add car ports, storage racks or containers: rows with vertical sides and nearly flat tops."""
    width = pulses.sample_log_uniform(1.2, 14)
    indices, position = _sample_rows(pulses, width, pulses.sample_log_uniform(1, 10))
    rise = width * pulses.rng.uniform(0, 0.2) * pulses.sample_bernoulli(0.5)
    _add_cover(pulses, indices, pulses.sample_log_uniform(0.9 if width < 4 else 2, 6) + rise * position, 0.1)


def add_ridged_field(pulses: Pulses) -> None:
    """Add crop ridges, planting beds or windrows. They have no overhang or vertical side, and are ground."""
    width = pulses.sample_log_uniform(0.7, 9)
    indices, position = _sample_rows(pulses, width, width * pulses.sample_log_uniform(0.05, 1.5))
    height = width * pulses.sample_log_uniform(0.04, 0.3)
    pulses.terrain[indices] += height * np.sin(np.pi * position) ** pulses.rng.uniform(1, 2)


def add_stockpiles(pulses: Pulses) -> None:
    """Add conical and elongated piles at the angle of repose. They are ground."""
    base, roughness = pulses.terrain.copy(), pulses.sample_log_uniform(0.03, 0.3) * pulses.sample_noise_field(4)
    for _ in range(pulses.rng.integers(2, 14)):
        radius, slope = pulses.sample_log_uniform(2.5, 25), pulses.rng.uniform(0.45, 0.85)
        crest_length = radius * pulses.sample_log_uniform(0.1, 4)
        indices, along, across = pulses.query_box(pulses.sample_box(crest_length + 2 * radius, 2 * radius))
        distance = np.hypot((abs(along) - crest_length / 2).clip(0), across)
        height = (slope * (radius - distance)).clip(0, slope * radius * pulses.rng.uniform(0.5, 1.5))
        surface = base[indices] + height + roughness[indices] * height.clip(max=1)
        pulses.terrain[indices] = np.maximum(pulses.terrain[indices], surface)
