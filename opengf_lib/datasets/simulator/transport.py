"""Roads, railways, bridges, vehicles and street furniture."""

import numpy as np

from opengf_lib.datasets.simulator.pulses import Box, Pulses


def _fit_road_profile(along: np.ndarray, terrain: np.ndarray, road_mask: np.ndarray) -> np.ndarray:
    """Return, at each chainage `along`, the kernel-smoothed elevation of the terrain in `road_mask`."""
    stations = np.arange(along.min(), along.max() + 8, 8)
    samples = np.flatnonzero(road_mask)[:: road_mask.sum() // 500 + 1]
    weights = np.exp(-abs(stations[:, None].astype(float) - along[samples]) / 12)
    return np.interp(along, stations, weights @ terrain[samples] / weights.sum(axis=1))


def add_road(pulses: Pulses, lift: float = 0.0, bridged: bool = False) -> None:
    """Add a road or railway `lift` metres above the terrain: on an embankment or, if negative, in a cutting."""
    half_width = pulses.sample_log_uniform(1.8, 13)
    centre = pulses.sample_box(0, 0, -0.15 * pulses.core.width)
    along, across = pulses.sample_line(25 * pulses.sample_bernoulli(0.5), centre)
    indices = np.flatnonzero(abs(across) < half_width + 35)
    along, across = along[indices], across[indices]
    road_mask = abs(across) < half_width
    if not road_mask.any():
        return
    taper = np.exp(-np.square(along / pulses.sample_log_uniform(70, 400)))
    level = _fit_road_profile(along, pulses.terrain[indices], road_mask) + lift * taper
    original_terrain = pulses.terrain.copy()
    is_walled = pulses.sample_bernoulli(0.2)
    kerb_height = 0.12 * road_mask * pulses.sample_bernoulli(0.5)
    steepness = 20 if is_walled else pulses.rng.uniform(0.4, 1.1)
    pulses.flatten_terrain(indices, level - kerb_height, abs(across) - half_width, steepness)
    pulses.paved[indices[road_mask]] = True
    if bridged:
        _cut_underpass(pulses, centre, original_terrain, lift)
        deck = road_mask & (pulses.terrain[indices] < level - 0.5)
        pulses.solid[indices[deck]] = (level + (abs(across) > half_width - 0.4) * pulses.rng.uniform(0, 1.2))[deck]
        pulses.dropped[indices[deck]] = False
    _add_vehicles(pulses, indices[road_mask], along[road_mask], across[road_mask])


def _cut_underpass(pulses: Pulses, crossing: Box, original_terrain: np.ndarray, lift: float) -> None:
    """Excavate the river or road that a bridge spans."""
    angle = crossing.angle + pulses.rng.uniform(0.7, np.pi - 0.7)
    _, across = pulses.sample_line(through=crossing._replace(angle=angle))
    distance = abs(across) - pulses.sample_log_uniform(3, 35)
    floor = original_terrain - max(pulses.sample_log_uniform(3, 14) - lift, 0)
    pulses.terrain = np.minimum(pulses.terrain, floor + distance.clip(0) * pulses.sample_log_uniform(0.4, 30))
    pulses.paved |= distance < 0
    pulses.dropped |= (distance < 0) & pulses.sample_bernoulli(0.3)


def _add_vehicles(pulses: Pulses, indices: np.ndarray, along: np.ndarray, across: np.ndarray) -> None:
    """Add trains, lorries or cars in lanes."""
    if pulses.sample_bernoulli(0.12):
        length, height = 25.0, 3.8
    else:
        length, height = (12, 3.3) if pulses.sample_bernoulli(0.15) else (4.4, 1.45)
    lane, lateral = np.divmod(across, 3.2)
    slot, longitudinal = np.divmod(along, length + 1.2)
    occupied = pulses.rng.random(4093) < pulses.sample_log_uniform(0.01, 0.5)
    hit = occupied[(slot + 517 * lane).astype(int) % len(occupied)]
    hit &= (longitudinal < length) & (lateral < 1.3 + height / 2.6)
    bonnet_scale = np.where(longitudinal[hit] < 1.3, 0.62, 1)
    pulses.solid[indices[hit]] = np.maximum(pulses.solid, pulses.terrain)[indices[hit]] + height * bonnet_scale


def add_bridge(pulses: Pulses) -> None:
    """Add a road over a valley or another road. The deck is non-ground; its approaches are ground."""
    add_road(pulses, pulses.rng.uniform(3, 9) * pulses.sample_bernoulli(0.6), bridged=True)


def add_bridged_cut(pulses: Pulses) -> None:
    """Add a trench, stream or sunken road, crossed by decks that are flush with the terrain."""
    rng = pulses.rng
    original_terrain = pulses.terrain.copy()
    along, across = pulses.sample_line(bend=20 * pulses.sample_bernoulli(0.3))
    half_width = pulses.sample_log_uniform(3, 25)
    depth = pulses.sample_log_uniform(1.8, 10)
    steepness = 1000 if pulses.sample_bernoulli(0.45) else pulses.sample_log_uniform(0.5, 4)
    pulses.terrain -= ((half_width - abs(across)) * steepness).clip(0, depth)
    pulses.paved |= abs(across) < half_width
    pulses.dropped |= (pulses.terrain < original_terrain - 0.99 * depth) & pulses.sample_bernoulli(0.2)
    for station in (np.arange(-2, 3) + rng.uniform(-0.2, 0.2, 5)) * pulses.sample_log_uniform(35, 130):
        deck_half_width = pulses.sample_log_uniform(1.2, 9)
        inset = deck_half_width - abs(along - station - across * rng.normal(0, 0.3) * pulses.sample_bernoulli(0.5))
        deck = (inset > 0) & (pulses.terrain < original_terrain)
        railings = (inset < 0.3) * rng.uniform(0, 1.2) * pulses.sample_bernoulli(0.6)
        pulses.solid[deck] = (original_terrain + railings)[deck]
        pulses.dropped[deck] = False


def add_flyover(pulses: Pulses) -> None:
    """Add a footbridge or an elevated road that descends to the terrain at both ends."""
    centre = pulses.sample_box(0, 0, -0.15 * pulses.core.width)
    along, across = pulses.sample_line(25 * pulses.sample_bernoulli(0.5), centre)
    half_width = pulses.sample_log_uniform(1.2, 7)
    half_length = pulses.sample_log_uniform(35, 160)
    deck = (abs(across) < half_width) & (abs(along) < half_length)
    if not deck.any():
        return
    gradient = pulses.sample_log_uniform(0.07, 0.3)
    lift = np.minimum((half_length - abs(along[deck])) * gradient, pulses.sample_log_uniform(3, 9))
    railings = (abs(across[deck]) > half_width - 0.3) * pulses.rng.uniform(0, 1.2)
    elevation = _fit_road_profile(along, pulses.terrain, deck)[deck] + lift + railings
    pulses.solid[deck] = np.maximum(pulses.solid[deck], elevation)
    pulses.paved[deck] = True


def add_viaduct(pulses: Pulses) -> None:
    """Add a wide elevated road that crosses the whole scene. It may pass over another deck, or close to the ground."""
    half_width = pulses.sample_log_uniform(3, 18)
    along, across = pulses.sample_line(40 * pulses.sample_bernoulli(0.6))
    if (deck_mask := abs(across) < half_width).any():
        indices = np.flatnonzero(deck_mask)
        clearance = pulses.sample_log_uniform(3.5, 18) + along[indices] * pulses.rng.normal(0, 0.02)
        deck = _fit_road_profile(along, pulses.terrain, deck_mask)[indices] + clearance.clip(2)
        parapet = (abs(across[indices]) > half_width - 0.4) * pulses.rng.uniform(0, 1.2)
        pulses.solid[indices] = deck + parapet
        pulses.paved[indices] = True
        _add_vehicles(pulses, indices, along[indices], across[indices])


def add_earthwork(pulses: Pulses) -> None:
    """Add a road on an embankment or in a cutting."""
    add_road(pulses, pulses.rng.choice([-1, 1]) * pulses.sample_log_uniform(1, 10))


def add_car_park(pulses: Pulses) -> None:
    """Add rows of vehicles on open paving."""
    indices, along, across = pulses.query_box(pulses.sample_sized_box((15, 120), (8, 70)))
    pulses.paved[indices] = True
    in_bay = (pulses.solid[indices] < pulses.terrain[indices]) & (along % 17 < 11.2)
    _add_vehicles(pulses, indices[in_bay], along[in_bay], across[in_bay])


def _add_prism(pulses: Pulses, box: Box, height: float) -> None:
    indices = pulses.query_box(box)[0]
    pulses.solid[indices] = np.maximum(pulses.solid[indices], pulses.terrain[indices] + height)


def add_fence(pulses: Pulses) -> None:
    """Add a garden wall, fence or fallen trunk."""
    _add_prism(pulses, pulses.sample_sized_box((4, 50), (0.1, 0.7)), pulses.sample_log_uniform(0.4, 2.5))


def add_clutter(pulses: Pulses) -> None:
    """Add a small object, such as a parked car, bin, bench or bale."""
    length = pulses.sample_log_uniform(0.6, 5)
    _add_prism(pulses, pulses.sample_box(length, min(length, 1.9)), pulses.rng.uniform(0.5, 1.9))


def add_power_line(pulses: Pulses) -> None:
    """Add returns from wires, in addition to the ground returns of the same pulses."""
    along, across = pulses.sample_line()
    indices = np.flatnonzero((abs(across) < pulses.sample_log_uniform(2, 9)) & (across % 3 < 0.3))
    height = pulses.sample_log_uniform(6, 35) + 3 * np.cos(along[indices] / 25)
    pulses.extra_returns.append(np.c_[pulses.xy[indices], pulses.terrain[indices] + height, pulses.terrain[indices]])
