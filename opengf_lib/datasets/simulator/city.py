"""Dense city blocks, in which many roofs are local minima and little ground is visible between the streets."""

from itertools import pairwise, product

import numpy as np

from opengf_lib.datasets.simulator.buildings import ROOFS, add_wing
from opengf_lib.datasets.simulator.pulses import Box, Pulses


def add_city_grid(pulses: Pulses) -> None:
    """Cover the scene with a street grid, and split each block into lots."""
    rng = pulses.rng
    city = Box(pulses.size / 2, pulses.size / 2, 0, 0, pulses.heading)
    lot_size, max_height = pulses.sample_log_uniform(9, 36), pulses.sample_log_uniform(10, 100)
    yard_probability, tower_probability = 0.3 * rng.random() ** 2, rng.uniform(0.1, 0.6)
    for (west, east), (south, north) in product(_sample_block_extents(pulses), _sample_block_extents(pulses)):
        block = city.build_sub_box((west + east) / 2, (south + north) / 2, east - west, north - south)
        if pulses.sample_bernoulli(0.08) or not len(pulses.query_box(block)[0]):
            continue  # a square or a park
        for lot in _split_block(block, lot_size * pulses.sample_log_uniform(0.7, 2), rng):
            indices = pulses.query_box(lot)[0]
            if not len(indices) or pulses.paved[indices].mean() > 0.5:
                continue
            level = float(pulses.terrain[indices].mean())
            if pulses.sample_bernoulli(0.5):
                pulses.terrain[indices] = level + rng.normal(0, 0.25)
            else:
                level = float(pulses.terrain[indices].max())
            if not pulses.sample_bernoulli(yard_probability):
                _add_lot_buildings(pulses, lot, level, max_height, tower_probability)


def _sample_block_extents(pulses: Pulses) -> list[tuple[float, float]]:
    """Return the start and end of each block along one axis, in metres from the scene's centre."""
    extents, start = [], -0.71 * pulses.size - pulses.rng.uniform(0, 100)
    while start < 0.71 * pulses.size:
        end = start + pulses.sample_log_uniform(35, 170)
        extents.append((start, end))
        start = end + pulses.sample_log_uniform(5, 28)
    return extents


def _split_block(block: Box, lot_size: float, rng: np.random.Generator) -> list[Box]:
    def sample_edges(length: float, spacing: float) -> np.ndarray:
        sizes = rng.uniform(0.5, 1.5, max(round(length / spacing), 1))
        return (np.r_[0, sizes.cumsum()] / sizes.sum() - 0.5) * length

    return [
        block.build_sub_box((west + east) / 2, (south + north) / 2, east - west, north - south)
        for south, north in pairwise(sample_edges(block.width, 1.5 * lot_size))
        for west, east in pairwise(sample_edges(block.length, lot_size))
    ]


def _add_lot_buildings(pulses: Pulses, lot: Box, level: float, max_height: float, tower_probability: float) -> None:
    """Add a low podium or a mid-rise building. A podium may carry a tower, or two wings around a roof courtyard."""
    rng = pulses.rng
    setback = pulses.sample_log_uniform(1, 0.4 * lot.width + 1) * pulses.sample_bernoulli(0.35)
    base = lot.build_sub_box(0, rng.choice([-0.5, 0.5]) * setback, lot.length, lot.width - setback)
    height = pulses.sample_log_uniform(2.3, 9 if pulses.sample_bernoulli(0.65) else max_height)
    roof = ROOFS[rng.integers(len(ROOFS))] if pulses.sample_bernoulli(0.35) else "flat"
    pitch = min(pulses.sample_log_uniform(0.08, 0.7), 8 / base.width)
    add_wing(pulses, base, level + height, roof, pitch)
    if pulses.sample_bernoulli(tower_probability):
        eaves = level + height + max_height * rng.uniform(0.2, 1)
        length, width = rng.uniform(0.4, 1, 2) * [base.length, base.width]
        offsets = [rng.uniform(-0.5, 0.5)]
        if pulses.sample_bernoulli(0.4):
            offsets, length, width = [-0.5, 0.5], base.length, 0.4 * width
        for offset in offsets:
            add_wing(pulses, base.build_sub_box(0, offset * (base.width - width), length, width), eaves)
    indices, along, across = pulses.query_box(base)
    if roof == "flat" and pulses.sample_bernoulli(0.5):
        is_parapet = base.compute_inset(along, across) < 0.35
        pulses.solid[indices] += is_parapet * rng.uniform(0.3, 1.8)
    if pulses.sample_bernoulli(0.15):
        pulses.paved[indices] = False  # trees then rise above the roof, as on a roof garden
