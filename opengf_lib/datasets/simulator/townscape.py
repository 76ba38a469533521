"""Urban earthworks: small, steep-sided shapes that resemble objects. All of them are labelled ground."""

import numpy as np

from opengf_lib.datasets.simulator import buildings
from opengf_lib.datasets.simulator.pulses import Box, Pulses


def _raise_terrain(pulses: Pulses, box: Box, height: float, tilt: float = 0.0) -> None:
    """Raise the terrain in `box` on walls or banks. With `tilt` 1, the offset tapers to zero at one end."""
    indices, along, across = pulses.query_box(box)
    steepness = 50 if pulses.sample_bernoulli(0.6) else pulses.sample_log_uniform(0.6, 3)
    max_offset = box.compute_inset(along, across) * steepness
    pulses.terrain[indices] += (height * (1 - tilt * (0.5 + along / box.length))).clip(-max_offset, max_offset)


def add_terraced_lots(pulses: Pulses) -> None:
    """Divide a hillside into rows of lots along its contours, and level the majority at individual heights."""
    rng = pulses.rng
    along, across = pulses.sample_line(bend=30 * pulses.sample_bernoulli(0.5))
    depth = pulses.sample_log_uniform(5, 28)
    slope = pulses.sample_log_uniform(0.04, 0.55)
    # (u, v) is the position within a lot, from 0 to 1.
    row, v = np.divmod(across / depth + 0.3 * np.sin(1.7 * across / depth) + 0.1 * pulses.sample_noise_field(30), 1)
    lengths = depth * 5 ** rng.random(64)[row.astype(int) % 64]
    column, u = np.divmod(along / lengths + 0.37 * row, 1)
    lot_index = (column + 61 * row).astype(int) % 1021
    levelling = rng.uniform(0.3, 1.6, 1021).clip(max=1) * (rng.random(1021) < rng.uniform(0.5, 1))
    lift = rng.laplace(0, pulses.sample_log_uniform(0.1, 0.5) + 0.12 * slope * depth, 1021)
    offset = levelling[lot_index] * (slope * depth * (0.5 - v) + lift[lot_index])
    inset = np.minimum(np.minimum(v, 1 - v) * depth, np.minimum(u, 1 - u) * lengths)
    max_offset = inset * np.where(rng.random(1021) < rng.random(), 50, rng.uniform(0.8, 3, 1021))[lot_index]
    pulses.terrain += slope * across + offset.clip(-max_offset, max_offset)


def add_yard_features(pulses: Pulses) -> None:
    """Add raised beds, patios, stairs, mounds and sunken driveways, with the heights of cars and hedges."""
    for _ in range(pulses.sample_count(pulses.sample_log_uniform(2, 30))):
        width = pulses.sample_log_uniform(2, 12)
        height = pulses.rng.choice([-1, 1], p=[0.35, 0.65]) * pulses.sample_log_uniform(0.25, min(0.35 * width, 2.5))
        box = pulses.sample_box(width * pulses.sample_log_uniform(1, 6), width)
        _raise_terrain(pulses, box, height, pulses.sample_bernoulli(0.4))


def add_split_levels(pulses: Pulses) -> None:
    """Add buildings that retain a terrace, forecourt or street, so the terrain is storeys higher on one side."""
    rng = pulses.rng
    for _ in range(pulses.sample_count(pulses.sample_log_uniform(0.5, 4))):
        box = pulses.sample_sized_box((10, 70), (8, 25))
        depth = pulses.sample_log_uniform(6, 60)
        level = buildings.prepare_footprint(pulses, box)
        if level is None:
            continue
        rise = pulses.sample_log_uniform(1, 6)
        length = box.length * pulses.sample_log_uniform(0.7, 2.5)
        terrace = box.build_sub_box(rng.uniform(-0.4, 0.4) * box.length, depth / 2 + 0.4 * box.width, length, depth)
        if pulses.paved[pulses.query_box(terrace)[0]].any():
            continue
        if pulses.sample_bernoulli(0.5):  # the same rectangle, tilted away from the building
            terrace = Box(terrace.x, terrace.y, depth, length, box.angle + np.pi / 2)
        _raise_terrain(pulses, terrace, rise, rise > 3 or pulses.sample_bernoulli(0.4))
        roof = buildings.ROOFS[rng.integers(3)]
        buildings.add_wing(pulses, box, level + rise + pulses.sample_log_uniform(3, 18), roof, rng.uniform(0.2, 0.9))
