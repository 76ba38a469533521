"""Data augmentation of a centred training crop. Every transform leaves the labels valid."""

import numpy as np

MIN_DENSITY = 0.12  # points per square metre after thinning


def apply_random_transform(
    offsets: np.ndarray, scale_jitter: float, random_flip: bool, rng: np.random.Generator
) -> np.ndarray:
    """Rotate about the z axis, scale each axis by 1 +- `scale_jitter`, optionally flip x, and add 1 mm of noise."""
    angle = rng.uniform(0, 2 * np.pi)
    cos, sin = np.cos(angle), np.sin(angle)
    rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    scales = 1 + scale_jitter * rng.uniform(-1, 1, 3)
    if random_flip:
        scales[0] *= rng.choice([-1, 1])
    return (offsets @ rotation * scales + rng.normal(0, 0.001, offsets.shape)).astype(np.float32)


def sample_thinned_count(offsets: np.ndarray, rng: np.random.Generator) -> int:
    """Return the point count of a shuffled crop at a lower survey density: log-uniform from 1/8 to all points."""
    area = np.ptp(offsets[:, 0]) * np.ptp(offsets[:, 1])
    return int(np.clip(max(len(offsets) * 8 ** rng.uniform(-1, 0), MIN_DENSITY * area), 1, len(offsets)))


def _rotate_axes(x: np.ndarray, y: np.ndarray, angle: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates along and across the direction `angle`."""
    return x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)


def add_synthetic_roofs(
    offsets: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Raise the ground points of up to three rectangles into roofs without walls, and delete their other points.

    The training sites have few wide roofs, and most of those can be recognised by the returns from their walls.
    """
    offsets, labels = offsets.copy(), labels.copy()
    radius = max(float(abs(offsets[:, :2]).max()), 6)
    for _ in range(rng.integers(1, 4)):
        angle = rng.uniform(0, np.pi)
        width = 5 * (radius / 5) ** rng.random()
        x, y = (offsets[:, :2] - rng.uniform(-0.8, 0.8, 2) * radius).T
        along, across = _rotate_axes(x, y, angle)
        edge_distance = np.minimum(width / 2 - abs(across), width / 2 * 2.5 ** rng.random() - abs(along))
        roof = (edge_distance > 0) & (labels > 0)
        if not 0 < roof.sum() < labels.sum() / 2 or np.ptp(offsets[roof, 2]) > 8:
            continue  # too little ground would remain as a reference, or the terrain is too steep for a building
        eaves_z = offsets[roof, 2].max() + 3 * 5 ** rng.random()
        ridge_height = rng.uniform(0, 4)
        if rng.random() >= 0.4:  # a flat roof
            ridge_height = 0.0
        offsets[roof, 2] = eaves_z + ridge_height * 2 * edge_distance[roof] / width + rng.normal(0, 0.02, roof.sum())
        labels[roof] = 0
        keep_mask = roof | (edge_distance <= 0)
        offsets, labels = offsets[keep_mask], labels[keep_mask]
    return offsets, labels


def warp_terrain(offsets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Tilt a crop and add up to four sinuous embankments. Objects move with the ground below them.

    Embankments slope at 20 to 68 degrees. With vertical steps, a network would learn that a wide roof is ground.
    """
    x, y, z = offsets.T.copy()
    z += rng.normal(0, 0.12) * x
    radius = max(float(abs(offsets[:, :2]).max()), 1)
    for _ in range(rng.integers(5)):
        along, across = _rotate_axes(x, y, rng.uniform(0, 2 * np.pi))
        height = 12 ** rng.uniform(0, 1)
        across += rng.uniform(-0.7, 0.7) * radius + rng.uniform(0, 8) * np.sin(along / rng.uniform(8, 40))
        z += height * (across * rng.uniform(0.36, 2.5) / height).clip(-0.5, 0.5)
    return np.column_stack([x, y, z])
