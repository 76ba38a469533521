"""The laser pulses of one simulated survey, with spatial queries and random shapes for placing objects."""

import math
from typing import NamedTuple

import numpy as np

from opengf_lib.geometry.grid import Grid, build_grid, get_cell_index, group_by_cell, interpolate_bilinear
from opengf_lib.geometry.jit import jit

BIN_SIZE = 4.0  # metres


class Box(NamedTuple):
    """A rectangle whose length points `angle` radians north of east."""

    x: float
    y: float
    length: float
    width: float
    angle: float = 0.0

    def build_sub_box(self, along: float, across: float, length: float, width: float) -> "Box":
        """Return a parallel rectangle whose centre is offset by (`along`, `across`)."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        return Box(self.x + along * cos - across * sin, self.y + along * sin + across * cos, length, width, self.angle)

    def expand_by(self, margin: float) -> "Box":
        return self.build_sub_box(0, 0, self.length + 2 * margin, self.width + 2 * margin)

    def compute_inset(self, along: np.ndarray, across: np.ndarray) -> np.ndarray:
        """Return the distance to the nearest edge for offsets from the centre: positive inside, negative outside."""
        return np.minimum(self.length / 2 - abs(along), self.width / 2 - abs(across))


class Pulses:
    """Pulse positions on a square of `size` metres, and the surfaces under them, which features modify in place.

    Small objects are placed only in `core`, the whole square by default.
    """

    def __init__(self, xy: np.ndarray, size: float, rng: np.random.Generator, core: Box | None = None) -> None:
        self.size = size
        self.rng = rng
        self.core = core or Box(size / 2, size / 2, size, size)
        self.bins = build_grid(np.zeros(2), np.full(2, size), BIN_SIZE)
        self.order, self.starts = group_by_cell(_compute_bin_indices(self.bins, xy), self.bins.rows * self.bins.columns)
        self.xy = xy.take(self.order, axis=0)
        self.terrain = np.full(len(xy), 200.0)
        self.solid = np.full(len(xy), -np.inf)  # the top of a roof, deck or vehicle
        self.canopy = np.full(len(xy), -np.inf)
        self.undergrowth = np.zeros(len(xy))  # height above the terrain
        self.paved = np.zeros(len(xy), bool)  # roads and buildings, where nothing grows
        self.dropped = np.zeros(len(xy), bool)  # pulses without a return
        self.extra_returns: list[np.ndarray] = []  # returns from walls and wires: x, y, z and the terrain below
        self.heading = rng.uniform(0, np.pi)  # orientation of the street grid, in radians
        self.beam_tilt = np.zeros(2)  # horizontal beam displacement per metre of descent

    def sample_bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Sample log-uniformly from [`low`, `high`)."""
        return low * (high / low) ** self.rng.random()

    def sample_count(self, per_hectare: float, margin: float = 0) -> int:
        """Sample a Poisson object count for `core` expanded by `margin` metres."""
        return int(self.rng.poisson(per_hectare * (self.core.width + 2 * margin) ** 2 / 1e4))

    def sample_box(self, length: float, width: float, margin: float = 0) -> Box:
        """Sample a rectangle within `margin` of `core`, aligned with the street grid with probability 0.75."""
        east, north, rotation, alignment = self.rng.random(4).tolist()
        angle = self.heading + np.pi * (rotation if alignment < 0.25 else round(rotation) / 2)
        side = self.core.width + 2 * margin
        return Box(self.core.x + (east - 0.5) * side, self.core.y + (north - 0.5) * side, length, width, angle)

    def sample_sized_box(self, lengths: tuple[float, float], widths: tuple[float, float], margin: float = 0) -> Box:
        """Sample a rectangle whose sides are log-uniform in the ranges `lengths` and `widths`."""
        return self.sample_box(self.sample_log_uniform(*lengths), self.sample_log_uniform(*widths), margin)

    def query_box(self, box: Box) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices of the pulses in `box`, and their offsets along and across it."""
        return query_box(self.bins, self.starts, self.xy, *map(float, box))

    def sample_line(self, bend: float = 0, through: Box | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return each pulse's offset along and across a random line through `core`, of amplitude up to `bend`."""
        box = through or self.sample_box(0, 0, -0.1 * self.core.width)
        cos, sin = math.cos(box.angle), math.sin(box.angle)
        east, north = (self.xy[:, 0] - box.x).astype(np.float32), (self.xy[:, 1] - box.y).astype(np.float32)
        along, across = east * cos + north * sin, north * cos - east * sin
        if bend:
            across += self.rng.uniform(-bend, bend) * (1 - np.cos(along / (self.sample_log_uniform(1.5, 6) * bend)))
        return along, across

    def sample_noise_field(self, spacing: float) -> np.ndarray:
        """Sample unit-variance cubic B-spline noise at every pulse, with knots `spacing` metres apart."""
        knot_count = int(self.size / spacing) + 5
        cells_per_knot = min(max(round(spacing / 2), 1), 24)
        positions = np.arange((knot_count - 3) * cells_per_knot) / cells_per_knot + 1 + self.rng.random()
        knot_distance = abs(positions[:, None] - np.arange(knot_count))
        spline = ((2 - knot_distance).clip(0) ** 3 - 4 * (1 - knot_distance).clip(0) ** 3) / 6
        raster = spline @ self.rng.normal(0, 2.09, (knot_count, knot_count)) @ spline.T
        cell_size = spacing / cells_per_knot
        return _interpolate_raster(Grid(-cell_size, -cell_size, cell_size, *raster.shape), raster, self.xy)

    def sample_patches(self, cover: float, spacing: float, edge: float = 0.2) -> np.ndarray:
        """Sample a soft mask that is 1 on patches covering about the fraction `cover` of the scene, 0 elsewhere."""
        level = math.log(max(1 - cover, 1e-9) / cover) / 1.7  # logistic approximation of the normal quantile
        return ((self.sample_noise_field(spacing) - level) / edge + 0.5).clip(0, 1)

    def flatten_terrain(
        self, indices: np.ndarray, level: np.ndarray | float, distance: np.ndarray, steepness: float
    ) -> None:
        """Cut and fill to `level`, with banks of `steepness` for pulses `distance` metres outside the flat area."""
        distance = distance.clip(0)
        bank = distance * (steepness + 0.03 * distance)  # steepens with distance, so it intersects any slope
        self.terrain[indices] = self.terrain[indices].clip(level - bank, level + bank)


@jit
def query_box(
    bins: Grid, starts: np.ndarray, xy: np.ndarray, x: float, y: float, length: float, width: float, angle: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Implement `Pulses.query_box`, also for compiled callers."""
    cos, sin = math.cos(angle), math.sin(angle)
    east, north = (abs(cos) * length + abs(sin) * width) / 2, (abs(sin) * length + abs(cos) * width) / 2
    first, last = get_cell_index(bins, x - east, y - north), get_cell_index(bins, x + east, y + north)
    span = last % bins.columns - first % bins.columns + 1
    capacity = count = 0
    for row_start in range(first, last + 1, bins.columns):
        capacity += starts[row_start + span] - starts[row_start]
    indices, along, across = np.empty(capacity, np.intp), np.empty(capacity), np.empty(capacity)
    for row_start in range(first, last + 1, bins.columns):
        for i in range(starts[row_start], starts[row_start + span]):
            indices[count] = i
            along[count] = (xy[i, 0] - x) * cos + (xy[i, 1] - y) * sin
            across[count] = (xy[i, 1] - y) * cos - (xy[i, 0] - x) * sin
            count += abs(along[count]) <= length / 2 and abs(across[count]) <= width / 2
    return indices[:count], along[:count], across[:count]


@jit
def _compute_bin_indices(bins: Grid, xy: np.ndarray) -> np.ndarray:
    return np.array([get_cell_index(bins, xy[i, 0], xy[i, 1]) for i in range(len(xy))], np.int32)


@jit
def _interpolate_raster(grid: Grid, raster: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return np.array([interpolate_bilinear(grid, raster, xy[i, 0], xy[i, 1]) for i in range(len(xy))])
