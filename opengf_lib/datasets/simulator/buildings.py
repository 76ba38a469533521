"""Buildings: houses, city blocks and halls, each composed of rectangular wings."""

from itertools import pairwise

import numpy as np

from opengf_lib.datasets.simulator.pulses import Box, Pulses

ROOFS = ("flat", "gable", "hip", "shed", "sawtooth", "barrel")


def add_wing(pulses: Pulses, box: Box, eaves: float, roof: str = "flat", pitch: float = 0.0) -> None:
    """Add one roof over `box`. Off-nadir pulses hit the walls on one side and are occluded on the other."""
    indices, along, across = pulses.query_box(box)
    if not len(indices):
        return
    rise = pitch * _compute_roof_profile(roof, box, along, across)
    pulses.solid[indices] = np.maximum(pulses.solid[indices], eaves + rise)
    pulses.paved[indices] = True
    height = eaves - pulses.terrain[indices[0]]
    if pulses.beam_tilt.any() and height > 2:
        east, north = pulses.beam_tilt * min(height, 25)
        occluded = pulses.query_box(box._replace(x=box.x + east, y=box.y + north))[0]
        occluded = occluded[pulses.solid[occluded] < pulses.terrain[occluded]]
        pulses.dropped[occluded] = True
        _add_facade_returns(pulses, box, eaves, height, len(occluded))


def _compute_roof_profile(roof: str, box: Box, along: np.ndarray, across: np.ndarray) -> np.ndarray:
    inset = box.width / 2 - abs(across)
    match roof:
        case "gable":
            return inset
        case "hip":
            return box.compute_inset(along, across)
        case "shed":
            return (across + box.width / 2) / 2
        case "sawtooth":
            return along % 8
        case "barrel":
            return inset * (1 - inset / box.width)
    return 0 * inset


def _add_facade_returns(pulses: Pulses, box: Box, eaves: float, height: float, count: int) -> None:
    cos, sin = np.cos(box.angle), np.sin(box.angle)
    axes = np.array([[cos, sin], [-sin, cos]])
    offsets = pulses.rng.uniform(-0.5, 0.5, (count, 2))
    wall_axis = (pulses.rng.random(count) < box.length / (box.length + box.width)).astype(int)
    offsets[np.arange(count), wall_axis] = -0.5 * np.sign(axes @ pulses.beam_tilt)[wall_axis]
    xy = offsets * [box.length, box.width] @ axes + [box.x, box.y]
    pulses.extra_returns.append(np.c_[xy, eaves - height * pulses.rng.random(count), np.full(count, eaves - height)])


def prepare_footprint(pulses: Pulses, box: Box, yard: float | None = None) -> float | None:
    """Return the base elevation, or None if `box` is occupied or too steep. Level `yard` metres around it."""
    indices, along, across = pulses.query_box(box.expand_by(0 if yard is None else yard + 6 + 0.15 * box.width))
    distance = -box.compute_inset(along, across)
    footprint = indices[distance <= 0]
    if not len(footprint) or pulses.paved[footprint].mean() > 0.15:
        return None
    elevations = pulses.terrain[footprint]
    if yard is None:
        return float(elevations.mean() + elevations.max()) / 2 if np.ptp(elevations) < 12 else None
    unpaved = ~pulses.paved[indices]
    level = float(elevations.mean())
    steepness = 30 if pulses.sample_bernoulli(0.3) else pulses.sample_log_uniform(0.4, 1.5)
    pulses.flatten_terrain(indices[unpaved], level, distance[unpaved] - yard, steepness)
    return level


def add_house(pulses: Pulses, margin: float = 0, terrace_probability: float = 0.3) -> None:
    """Add a house with up to two annexes, either on a levelled terrace or embedded in the slope."""
    rng = pulses.rng
    width = pulses.sample_log_uniform(5, 14)
    aspect_ratio = pulses.sample_log_uniform(1, 5 if pulses.sample_bernoulli(0.2) else 2)
    box = pulses.sample_box(width * aspect_ratio, width, margin)
    level = prepare_footprint(pulses, box, rng.uniform(0, 6) if pulses.sample_bernoulli(terrace_probability) else None)
    if level is None:
        return
    height = pulses.sample_log_uniform(2.3, 11)
    roof = ROOFS[rng.integers(4)]
    add_wing(pulses, box, level + height, roof, rng.uniform(0.2, 1.1))
    for along, across, size, scale in rng.random((rng.integers(3), 4)):
        annex = box.build_sub_box((along - 0.5) * box.length, (across - 0.5) * 1.6 * width, 3 + 6 * size, 3 + 5 * along)
        add_wing(pulses, annex, level + 2 + scale**2 * (height - 2), roof if scale > 0.5 else "flat", 0.5)


def add_shed(pulses: Pulses) -> None:
    """Add a garage, hut or container."""
    box = pulses.sample_sized_box((2.5, 14), (2, 6))
    if (level := prepare_footprint(pulses, box)) is not None:
        add_wing(pulses, box, level + pulses.sample_log_uniform(1.6, 3.5), "shed", pulses.rng.uniform(0, 0.3))


def add_city_block(pulses: Pulses) -> None:
    """Add row houses around a courtyard, which may lie above or below the street and contain low wings."""
    rng = pulses.rng
    depth = rng.uniform(8, 16)
    box = pulses.sample_box(rng.uniform(35, 120), rng.uniform(28, 80), 40)
    level = prepare_footprint(pulses, box, 3 if pulses.sample_bernoulli(0.4) else None)
    if level is None:
        return
    courtyard = pulses.query_box(box.expand_by(-depth / 2))[0]
    pulses.terrain[courtyard] += rng.uniform(-4, 2) * pulses.sample_bernoulli(0.4)
    height = pulses.sample_log_uniform(6, 25)
    roof = ROOFS[rng.integers(2)]
    for street in (box, Box(box.x, box.y, box.width, box.length, box.angle + np.pi / 2)):
        for side in (-1, 1):
            bounds = np.sort(np.r_[-0.5, rng.uniform(-0.5, 0.5, rng.integers(4)), 0.5]) * street.length
            for start, end in pairwise(bounds):
                wing = street.build_sub_box((start + end) / 2, side * (street.width - depth) / 2, end - start, depth)
                if pulses.sample_bernoulli(0.92):
                    add_wing(pulses, wing, level + height * rng.uniform(0.75, 1.2), roof, rng.uniform(0.4, 1))
    for along, across in rng.uniform(-0.35, 0.35, (rng.integers(9), 2)):
        wing = box.build_sub_box(along * box.length, across * box.width, *rng.uniform(4, 30, 2))
        add_wing(pulses, wing, level + pulses.sample_log_uniform(2.5, height))


def add_hall(pulses: Pulses, width: float) -> None:
    """Add a factory, warehouse or tower about `width` metres wide, with annexes and rooftop equipment."""
    rng = pulses.rng
    length = min(width * pulses.sample_log_uniform(1, 2.5), max(0.75 * pulses.size, width))
    box = pulses.sample_box(length, width, 0.35 * width)
    yard = pulses.sample_log_uniform(3, 50) if width > 50 or pulses.sample_bernoulli(0.6) else None
    paved = pulses.paved
    pulses.paved = pulses.solid > pulses.terrain  # a hall may replace a road, but not a building
    level = prepare_footprint(pulses, box, yard)
    pulses.paved = paved
    if level is None:
        return
    is_tower = width < 50 and pulses.sample_bernoulli(0.2)
    eaves = level + (pulses.sample_log_uniform(15, 70) if is_tower else pulses.sample_log_uniform(3.2, 20))
    roof = ROOFS[rng.integers(6)] if pulses.sample_bernoulli(0.5) else "flat"
    pitch = pulses.sample_log_uniform(0.1, 0.4) if roof == "sawtooth" else pulses.sample_log_uniform(0.5, 12) / width
    add_wing(pulses, box, eaves, roof, pitch)
    for fractions in rng.random((rng.integers(6), 4)):
        along, across = (fractions[:2] - 0.5) * [box.length, width]
        annex = box.build_sub_box(along, across, *(6 + fractions[2:] * width / 2))
        add_wing(pulses, annex, level + max((eaves - level) * rng.uniform(0.4, 1.5), 3))
    if pulses.sample_bernoulli(0.7):
        _add_roof_details(pulses, box)
    if pulses.sample_bernoulli(0.2):
        courtyard = box.build_sub_box(*rng.uniform(-0.3, 0.3, 2) * width, *rng.uniform(5, 5 + width / 4, 2))
        pulses.solid[pulses.query_box(courtyard)[0]] = -np.inf


def _add_roof_details(pulses: Pulses, box: Box) -> None:
    """Add a parapet, drainage folds, rows of skylights and equipment."""
    rng = pulses.rng
    indices, along, across = pulses.query_box(box)
    parapet = box.compute_inset(along, across) < 0.6
    bay = rng.uniform(8, 40)
    folds = abs(along % bay - bay / 2) * rng.uniform(0, 0.05)
    skylights = (across % bay < rng.uniform(1, 4)) * pulses.sample_log_uniform(0.3, 3) * pulses.sample_bernoulli(0.3)
    pulses.solid[indices] += parapet * rng.uniform(0, 1.2) + folds + skylights
    for _ in range(pulses.sample_count(pulses.sample_log_uniform(2, 40))):
        unit = pulses.sample_sized_box((1.5, 16), (1.5, 7))._replace(angle=box.angle)
        pulses.solid[pulses.query_box(unit)[0]] += pulses.sample_log_uniform(0.5, 4)  # stays -inf outside a roof
