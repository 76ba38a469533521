"""Natural landforms and earthworks. All of them are labelled ground."""

import numpy as np

from opengf_lib.datasets.simulator.pulses import Pulses


def add_hills(pulses: Pulses, slope: float, roughness: float = 0.55) -> None:
    """Add five octaves of smooth noise, each with `roughness` times the slope of the previous one."""
    for octave, spacing in enumerate([160, 64, 24, 10, 4]):
        pulses.terrain += 0.37 * slope * spacing * roughness**octave * pulses.sample_noise_field(spacing)


def add_ridges(pulses: Pulses) -> None:
    """Add sharp crests or, with the opposite sign, gullies."""
    spacing = pulses.sample_log_uniform(15, 120)
    slope = pulses.rng.choice([-1, 1]) * pulses.sample_log_uniform(0.08, 0.7)
    pulses.terrain += slope * spacing * abs(pulses.sample_noise_field(spacing)).clip(0, 1.2)


def add_rocks(pulses: Pulses) -> None:
    """Add patches of hummocks, dunes or outcrops."""
    spacing = pulses.sample_log_uniform(2.5, 12)
    noise = pulses.sample_noise_field(spacing).clip(pulses.rng.uniform(-2, 0.8))
    relief = noise * spacing * pulses.sample_log_uniform(0.03, 0.25)
    pulses.terrain += relief * pulses.sample_patches(pulses.rng.uniform(0.1, 0.8), 40, 1)


def add_cliff(pulses: Pulses) -> None:
    """Add an irregular face up to 45 m high, with scree at its base. It may taper along its length."""
    rng = pulses.rng
    along, across = pulses.sample_line(bend=30)
    across = across + rng.uniform(0.5, 9) * pulses.sample_noise_field(25)
    across += rng.uniform(0.2, 1.5) * pulses.sample_noise_field(7)
    height = pulses.sample_log_uniform(1.5, 45) * np.exp(0.3 * pulses.sample_noise_field(50))
    if pulses.sample_bernoulli(0.4):
        height *= (along / pulses.sample_log_uniform(20, 150) + 0.7).clip(0, 1)
    scree = rng.uniform(0, 0.5) * height
    face = np.minimum(across.clip(0) * pulses.sample_log_uniform(1, 15), height - scree)
    pulses.terrain += face + (scree + 0.7 * across).clip(0, scree)


def _sample_outline(pulses: Pulses, radius: float) -> tuple[np.ndarray, float]:
    """Return the signed distance (m) outside a perturbed ellipse, and the elevation at its centre."""
    along, across = pulses.sample_line(through=pulses.sample_box(0, 0, 0.7 * radius))
    distance = np.hypot(along / pulses.sample_log_uniform(1, 2.5), across)
    noise = pulses.rng.uniform(0.05, 0.3) * radius * pulses.sample_noise_field(max(radius, 8))
    noise += 0.7 * pulses.sample_noise_field(8)
    return distance - radius + noise, pulses.terrain[distance.argmin()]


def _sample_benches(pulses: Pulses, distance: np.ndarray) -> np.ndarray:
    """Return the height of a benched slope at `distance` metres from its base."""
    rise = pulses.sample_log_uniform(2.5, 22)
    steepness = pulses.sample_log_uniform(0.8, 8)
    ledge_width = pulses.sample_log_uniform(3, 30)
    bench_index, offset = np.divmod(distance.clip(0), rise / steepness + ledge_width)
    return bench_index * rise + np.minimum(offset * steepness, rise) + 0.002 * distance.clip(40) ** 2 - 3.2


def add_quarry(pulses: Pulses) -> None:
    """Add a level floor with benches up to the surrounding terrain."""
    distance, level = _sample_outline(pulses, pulses.sample_log_uniform(8, 100))
    depth = pulses.sample_log_uniform(2, 45)
    floor = level - depth + pulses.sample_log_uniform(0.03, 0.5) * pulses.sample_noise_field(9)
    pulses.terrain = np.minimum(pulses.terrain, floor + _sample_benches(pulses, distance))


def add_mesa(pulses: Pulses) -> None:
    """Add a flat-topped heap, knoll or rock: the landform that is most similar to a roof."""
    radius = pulses.sample_log_uniform(3, 160)
    distance, level = _sample_outline(pulses, radius)
    height = min(pulses.sample_log_uniform(1, 35), 1.2 * radius)
    top = level + height + pulses.sample_log_uniform(0.02, 0.1) * radius * pulses.sample_noise_field(radius + 5)
    if radius > 15 and pulses.sample_bernoulli(0.5):
        drop = _sample_benches(pulses, distance)
    else:
        drop = distance.clip(0) * pulses.sample_log_uniform(0.5, 1.6)
    pulses.terrain = np.maximum(pulses.terrain, top - drop)


def add_plateau(pulses: Pulses) -> None:
    """Add a plateau with embayments, spurs and buttes, bounded by one to four near-vertical faces."""
    rng = pulses.rng
    spacing = pulses.sample_log_uniform(50, 350)
    noise = pulses.sample_noise_field(spacing)
    threshold = noise[pulses.query_box(pulses.core)[0]].mean() + rng.uniform(-0.5, 0.3)
    distance = 0.7 * spacing * (threshold - noise)
    distance += pulses.sample_log_uniform(0.5, 6) * pulses.sample_noise_field(22)
    distance += 0.4 * pulses.sample_noise_field(6)
    for _ in range(rng.integers(1, 5)):
        rise = pulses.sample_log_uniform(3, 25) * np.exp(rng.uniform(0, 0.3) * pulses.sample_noise_field(70))
        pulses.terrain -= (distance * pulses.sample_log_uniform(1.5, 20)).clip(0, rise)
        distance -= pulses.sample_log_uniform(8, 45) * np.exp(0.4 * pulses.sample_noise_field(60))


def add_street_levels(pulses: Pulses) -> None:
    """Add streets and squares on several levels, separated by straight walls or banks with right-angled corners."""
    rng = pulses.rng
    for _ in range(rng.integers(2, 6)):
        along, across = pulses.sample_line()
        inset = np.minimum(across, (rng.uniform(0, 120) - along) if pulses.sample_bernoulli(0.6) else np.inf)
        steepness = 50 if pulses.sample_bernoulli(0.65) else pulses.sample_log_uniform(0.5, 2)
        sign = rng.choice([-1, 1], p=[0.6, 0.4])
        pulses.terrain += sign * (inset * steepness).clip(0, pulses.sample_log_uniform(1, 7))


def add_terraces(pulses: Pulses) -> None:
    """Add fields that follow the contours, separated by banks or walls."""
    step = pulses.sample_log_uniform(0.7, 5)
    riser_fraction = pulses.sample_log_uniform(0.02, 0.4)
    step_index, offset = np.divmod(pulses.terrain / step, 1)
    stepped = step * (step_index + ((offset - 0.5) / riser_fraction + 0.5).clip(0, 1))
    pulses.terrain += pulses.rng.uniform(0.7, 1) * (stepped - pulses.terrain) * pulses.sample_patches(0.7, 80)


def add_ditch(pulses: Pulses) -> None:
    """Add a drain, stream bed or canal. Water in it gives no returns."""
    _, across = pulses.sample_line(bend=20 * pulses.sample_bernoulli(0.6))
    depth = pulses.sample_log_uniform(0.3, 6)
    half_width = pulses.sample_log_uniform(0.3, 12)
    pulses.terrain -= (depth - (abs(across) - half_width) * pulses.sample_log_uniform(0.4, 8)).clip(0, depth)
    pulses.dropped |= (abs(across) < half_width) & pulses.sample_bernoulli(0.4)
    pulses.paved |= abs(across) < half_width


def add_walled_cut(pulses: Pulses) -> None:
    """Add a sunken road, lock or quay. Its rim resembles a roof but is ground."""
    _, across = pulses.sample_line(bend=30 * pulses.sample_bernoulli(0.3))
    inside = abs(across) < pulses.sample_log_uniform(2, 25)
    pulses.terrain -= inside * pulses.sample_log_uniform(1.5, 9)
    pulses.paved |= inside


def add_levee(pulses: Pulses) -> None:
    """Add a levee or field bank, which may end inside the scene."""
    along, across = pulses.sample_line(bend=20 * pulses.sample_bernoulli(0.6))
    height = pulses.sample_log_uniform(0.4, 8)
    half_width = pulses.sample_log_uniform(0.4, 5)
    distance = np.hypot(across, (abs(along) - pulses.sample_log_uniform(15, 600)).clip(0))
    pulses.terrain += (height - (distance - half_width) * pulses.sample_log_uniform(0.3, 1)).clip(0, height)


def add_retaining_wall(pulses: Pulses) -> None:
    """Add a straight vertical step, which may turn a corner and usually tapers into the slope."""
    along, across = pulses.sample_line()
    retained = (across > 0) & (along < pulses.rng.uniform(0, 200))
    taper = (1 - across / pulses.sample_log_uniform(15, 300)).clip(0, 1)
    taper *= (1 + along / pulses.sample_log_uniform(40, 600)).clip(0, 1)
    pulses.terrain += pulses.rng.choice([-1, 1]) * pulses.sample_log_uniform(0.5, 6) * retained * taper


def add_platform(pulses: Pulses) -> None:
    """Add a level pad or sports field on straight banks."""
    box = pulses.sample_sized_box((10, 200), (8, 120), 20)
    steepness = pulses.sample_log_uniform(0.4, 1.4)
    indices, along, across = pulses.query_box(box.expand_by(30))
    if len(indices):
        distance = np.hypot((abs(along) - box.length / 2).clip(0), (abs(across) - box.width / 2).clip(0))
        level = pulses.terrain[indices].mean() + pulses.sample_log_uniform(0.6, 12)
        pulses.flatten_terrain(indices, level, distance, steepness)


def add_levelled_plots(pulses: Pulses) -> None:
    """Cut a hillside into level plots, separated by walls or short banks."""
    steepness = pulses.sample_log_uniform(0.8, 20)
    size = pulses.sample_log_uniform(6, 30)
    for _ in range(pulses.sample_count(pulses.rng.uniform(0.1, 0.8) * 1e4 / size**2 / 2)):
        box = pulses.sample_box(size * pulses.sample_log_uniform(1, 2.5), size * pulses.sample_log_uniform(0.4, 1))
        indices, along, across = pulses.query_box(box.expand_by(4))
        if len(indices):
            level = pulses.terrain[indices].mean() + pulses.rng.normal(0, 0.3)
            pulses.flatten_terrain(indices, level, -box.compute_inset(along, across), steepness)


def add_ramp(pulses: Pulses) -> None:
    """Add a walled ramp up to a platform, or down to a garage or an underpass."""
    box = pulses.sample_sized_box((12, 80), (3, 30))
    indices, along, _ = pulses.query_box(box)
    gradient = pulses.sample_log_uniform(0.06, 0.5)
    rise = np.minimum((along + box.length / 2) * gradient, pulses.sample_log_uniform(0.6, 6))
    pulses.terrain[indices] += pulses.rng.choice([-1, 1]) * rise
    pulses.paved[indices] = True


def add_pit(pulses: Pulses) -> None:
    """Add a sunken yard, dock or construction site, with walls or banks."""
    box = pulses.sample_sized_box((5, 90), (5, 50))
    indices, along, across = pulses.query_box(box)
    depth = box.compute_inset(along, across) * pulses.sample_log_uniform(0.6, 20)
    pulses.terrain[indices] -= np.minimum(depth, pulses.sample_log_uniform(0.8, 8))


def add_rough_ground(pulses: Pulses) -> None:
    """Add clods, litter and scree: roughness at and below the pulse spacing."""
    amplitude = pulses.sample_log_uniform(0.02, 0.12)
    pulses.terrain += amplitude * (pulses.sample_noise_field(1.5) + 0.7 * pulses.rng.standard_normal(len(pulses.xy)))


def add_knoll(pulses: Pulses) -> None:
    """Add a rock knoll or an earth rampart. Its sides are as steep as walls, but its top is uneven and rounded."""
    radius = pulses.sample_log_uniform(4, 35)
    inset = -_sample_outline(pulses, radius)[0]
    height = pulses.sample_log_uniform(1.5, 10) * np.exp(0.15 * pulses.sample_noise_field(15))
    crest_height = pulses.sample_log_uniform(0.7, 4) * np.exp(0.5 * pulses.sample_noise_field(7))
    crest = crest_height * -np.expm1(-inset.clip(0) / pulses.sample_log_uniform(1.5, 8))
    pulses.terrain += np.minimum(inset.clip(0) * pulses.sample_log_uniform(2, 30), height) + crest


def add_outcrops(pulses: Pulses) -> None:
    """Add patches of bedded rock: uneven ledges between steep faces."""
    spacing = pulses.sample_log_uniform(4, 20)
    relief = pulses.sample_log_uniform(0.05, 0.3) * spacing * pulses.sample_noise_field(spacing)
    bed_thickness = pulses.sample_log_uniform(0.7, 6)
    bed, position = np.divmod((pulses.terrain + relief) / bed_thickness, 1)
    stepped = bed_thickness * (bed + 0.3 * position + 0.7 * (position * pulses.sample_log_uniform(2, 10)).clip(max=1))
    pulses.terrain += (stepped - pulses.terrain) * pulses.sample_patches(pulses.rng.uniform(0.2, 0.9), 40, 1)
