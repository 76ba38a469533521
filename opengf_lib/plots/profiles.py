"""Cross-sections: side views of a narrow strip of a cloud."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from opengf_lib.cloud import PointCloud
from opengf_lib.geometry.grid import Grid, compute_bounds, sample_raster
from opengf_lib.plots.style import COLOURS, group_points
from opengf_lib.terrain import Terrain


@dataclass(frozen=True)
class Transect:
    """A strip from `start` to `end` in map coordinates, `width` metres wide.

    Parameters
    ----------
    start, end : (x, y), metres
    width : float, metres
    """

    start: tuple[float, float]
    end: tuple[float, float]
    width: float = 2.0

    @classmethod
    def span_cloud(cls, cloud: PointCloud, north: float = 0.5, width: float = 2.0) -> Transect:
        """Return a west-east transect through `cloud`, at the fraction `north` of its y extent."""
        low, high = compute_bounds(cloud.xyz)
        y = low[1] + north * (high[1] - low[1])
        return cls((low[0], y), (high[0], y), width)

    @classmethod
    def locate_densest(cls, cloud: PointCloud, mask: np.ndarray, width: float = 2.0) -> Transect:
        """Return the west-east transect that contains the most points of `mask`, such as errors."""
        y = cloud.xyz[:, 1] - cloud.xyz[:, 1].min()
        strip = np.bincount((y / width).astype(np.intp), mask).argmax()
        return cls.span_cloud(cloud, (strip + 0.5) * width / max(y.max(), width), width)

    @property
    def length(self) -> float:
        return float(np.hypot(*np.subtract(self.end, self.start)))

    def project_points(self, xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the points in the strip, and each point's distance along it in metres."""
        east, north = np.subtract(self.end, self.start) / self.length
        x, y = xyz[:, 0] - self.start[0], xyz[:, 1] - self.start[1]
        along = x * east + y * north
        return (abs(y * east - x * north) <= self.width / 2) & (along >= 0) & (along <= self.length), along

    def plot_surfaces(self, axes: Axes, surfaces: Mapping[str, Terrain | tuple[Grid, np.ndarray]]) -> None:
        """Plot named surfaces along the centre line, light to dark. Each is a Terrain, or a grid and its raster."""
        xy = np.linspace(self.start, self.end, 1000)
        along = np.linspace(0, self.length, 1000)
        shades = colormaps["BuPu"](np.linspace(0.45, 1, len(surfaces)))
        for (name, surface), shade in zip(surfaces.items(), shades, strict=True):
            heights = surface.interpolate_heights(xy) if isinstance(surface, Terrain) else sample_raster(*surface, xy)
            axes.plot(along, heights, color=shade, linewidth=1.2, label=name)

    def draw_on_map(self, axes: Axes, cloud: PointCloud) -> None:
        """Draw the centre line on a map of `cloud`."""
        ends = np.array([self.start, self.end]) - compute_bounds(cloud.xyz)[0][:2]
        axes.plot(
            *ends.T, color="black", linewidth=1, linestyle="--", label="cross-section", scalex=False, scaley=False
        )


def plot_cross_section(
    axes: Axes,
    cloud: PointCloud,
    transect: Transect,
    predicted: np.ndarray | None = None,
    title: str = "",
    *,
    faint: bool = False,
) -> None:
    """Plot the points in `transect` by class or, given the mask `predicted`, by error. `faint` adds transparency.

    Parameters
    ----------
    axes : Axes
    cloud : PointCloud, labelled
    transect : Transect
    predicted : (n,) bool ground mask, optional
    title : str
    faint : bool
    """
    inside, along = transect.project_points(cloud.xyz)
    along, height = along[inside], cloud.xyz[inside, 2]
    alpha = 0.35 if faint else 1
    for name, mask in group_points(cloud.classes[inside], None if predicted is None else predicted[inside]).items():
        if mask.any():
            size = 14 if name == "outlier" else 3
            axes.scatter(along[mask], height[mask], size, COLOURS[name], linewidths=0, label=name, alpha=alpha)
    axes.set_ylim(axes.get_ylim())  # disables autoscaling for surfaces drawn later
    axes.set(title=title, xlabel="distance along the cross-section (m)", ylabel="height (m)", xlim=(0, transect.length))
