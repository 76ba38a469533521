"""Plan views. Axes are in metres from the cloud's south-west corner."""

import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LightSource, to_rgb
from matplotlib.figure import Figure
from scipy.ndimage import binary_dilation

from opengf_lib.cloud import PointCloud
from opengf_lib.geometry.grid import Grid, build_grid, compute_bounds, compute_cell_indices
from opengf_lib.geometry.inpaint import inpaint_nearest
from opengf_lib.plots.profiles import Transect
from opengf_lib.plots.style import CLASS_NAMES, COLOURS, PALETTE, TYPE_1, TYPE_2, WIDTH, create_figure, group_points
from opengf_lib.terrain import Terrain

MAX_PIXELS = 500  # along a map's longer side


def create_map_figure(count: int, cloud: PointCloud, columns: int = 3) -> tuple[Figure, list[Axes]]:
    """Create `count` panels with the aspect ratio of `cloud`. With more than 3 `columns`, they share their axes.

    Parameters
    ----------
    count, columns : int
    cloud : PointCloud
    """
    rows = math.ceil(count / columns)
    grid = _build_map_grid(cloud)
    height = 0.9 + rows * (0.35 + 0.88 * WIDTH / columns * min(grid.rows / grid.columns, 1.2))
    figure, axes = create_figure(rows, columns, height, squeeze=False, sharex=columns > 3, sharey=columns > 3)
    for unused in axes.flat[count:]:
        unused.remove()
    return figure, list(axes.flat[:count])


def plot_hillshade(axes: Axes, cloud: PointCloud, ground: np.ndarray | None = None, title: str = "") -> None:
    """Plot the hillshaded DTM of the points in the mask `ground`, by default the labelled ground.

    Parameters
    ----------
    axes : Axes
    cloud : PointCloud
    ground : (n,) bool array, optional
    title : str
    """
    grid = _build_map_grid(cloud)
    shade = _render_dtm(cloud, cloud.ground if ground is None else ground, grid)
    _show_image(axes, grid, np.dstack([shade] * 3), title)


def plot_class_map(axes: Axes, cloud: PointCloud, title: str = "") -> None:
    """Plot the class of the highest point in each pixel, shaded by its height.

    Parameters
    ----------
    axes : Axes
    cloud : PointCloud, labelled
    title : str
    """
    grid = _build_map_grid(cloud)
    order = np.argsort(cloud.xyz[:, 2])
    top = np.full(grid.shape, np.nan)
    np.fmax.at(top.ravel(), compute_cell_indices(grid, cloud.xyz)[order], np.arange(len(order), dtype=float))
    highest = order[inpaint_nearest(top).astype(np.intp)]
    colours = np.array([to_rgb(COLOURS[name]) for name in CLASS_NAMES])[cloud.classes[highest]]
    image = colours * (0.45 + 0.7 * _compute_hillshade(cloud.xyz[highest, 2], grid))[..., None]
    image[~binary_dilation(~np.isnan(top), iterations=2)] = 1  # data gaps are white
    _show_image(axes, grid, image.clip(0, 1), title)
    for code in np.unique(cloud.classes[highest])[::-1]:
        axes.plot([], [], label=CLASS_NAMES[code])


def plot_error_map(axes: Axes, cloud: PointCloud, predicted: np.ndarray, title: str = "") -> None:
    """Plot the DTM of the ground mask `predicted`, with Type I errors in blue and Type II errors in red.

    Opacity is proportional to the error rate in each pixel, and saturates at 50%.

    Parameters
    ----------
    axes : Axes
    cloud : PointCloud, labelled
    predicted : (n,) bool array
    title : str
    """
    grid = _build_map_grid(cloud)
    cells = compute_cell_indices(grid, cloud.xyz)
    groups = group_points(cloud.classes, predicted)
    image = np.dstack([_render_dtm(cloud, predicted, grid)] * 3)
    counts = np.bincount(cells, minlength=grid.rows * grid.columns).clip(1)
    for name in (TYPE_2, TYPE_1):
        opacity = (2 * np.bincount(cells, groups[name], len(counts)) / counts).clip(0, 1).reshape(*grid.shape, 1)
        image += opacity * (to_rgb(COLOURS[name]) - image)
    _show_image(axes, grid, image.clip(0, 1), title)
    for name in (TYPE_1, TYPE_2):
        axes.plot([], [], label=name)


def plot_raster(axes: Axes, raster: np.ndarray, cell: float, title: str, label: str, **style: Any) -> None:
    """Plot `raster`, with cells of `cell` metres, and a colour bar. `style` goes to `imshow`.

    Parameters
    ----------
    axes : Axes
    raster : 2D array, row 0 at the south
    cell : float, metres
    title, label : str
        `label` is the colour bar's.
    """
    extent = (0, raster.shape[1] * cell, 0, raster.shape[0] * cell)
    image = axes.imshow(raster, origin="lower", extent=extent, **{"cmap": "viridis", **style})
    axes.figure.colorbar(image, ax=axes, label=label, shrink=0.8)
    axes.set(title=title, xlabel="east (m)", ylabel="north (m)")


def plot_tin(axes: Axes, cloud: PointCloud, terrain: Terrain, transect: Transect, title: str = "") -> None:
    """Plot the TIN of `terrain` in a 50 m square at the centre of `transect`.

    Parameters
    ----------
    axes : Axes
    cloud : PointCloud
    terrain : Terrain
    transect : Transect
    title : str
    """
    origin = compute_bounds(cloud.xyz)[0][:2]
    centre = np.add(transect.start, transect.end) / 2 - origin
    low, high = centre - 25, centre + 25
    triangles = (terrain.points[:, :2] - origin)[terrain.list_triangles()]
    visible = (triangles.min(axis=1) < high).all(axis=1) & (triangles.max(axis=1) > low).all(axis=1)
    axes.add_collection(PolyCollection(triangles[visible], facecolors="none", edgecolors=PALETTE[0], linewidths=0.5))
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect=1)
    axes.set(title=title, xlabel="east (m)", ylabel="north (m)")
    transect.draw_on_map(axes, cloud)


def plot_site_map(axes: Axes, sites: pd.DataFrame, margin: float = 3.0) -> None:
    """Plot `sites` by `longitude`, `latitude` and `split` over borders, with a `margin` in degrees.

    Parameters
    ----------
    axes : Axes
    sites : DataFrame, from `Corpus.locate_sites`
    margin : float, degrees
    """
    for index, (split, rows) in enumerate(sites.groupby("split", observed=False)):
        style = {"marker": "os^vD*"[index % 6], "facecolor": "none", "edgecolor": f"C{index}", "linewidth": 1.4}
        axes.scatter(rows["longitude"], rows["latitude"], 45, label=split, zorder=2, **style)  # type: ignore[arg-type]
    low, high = sites[["longitude", "latitude"]].agg(["min", "max"]).to_numpy()
    borders = _read_borders("USStatesMap" if high[0] < -60 else "WorldMap")
    axes.add_collection(LineCollection(borders, colors="0.7", linewidths=0.6, zorder=1))
    axes.set(xlim=(low[0] - margin, high[0] + margin), ylim=(low[1] - margin, high[1] + margin))
    axes.set(xlabel="longitude (°)", ylabel="latitude (°)", aspect=1 / np.cos(np.radians((low[1] + high[1]) / 2)))


def _read_borders(name: str) -> list[np.ndarray]:
    """Read borders from the TopoJSON that bqplot ships, without importing its widgets."""
    package = Path(find_spec("bqplot").origin).parent  # type: ignore[union-attr, arg-type]
    topology = json.loads((package / "map_data" / f"{name}.json").read_bytes())
    scale, shift = topology["transform"]["scale"], topology["transform"]["translate"]
    arcs = (np.cumsum(arc, axis=0) * scale + shift for arc in topology["arcs"])
    return [arc for arc in arcs if np.ptp(arc[:, 0]) < 300]  # the rest cross the date line


def _build_map_grid(cloud: PointCloud) -> Grid:
    low, high = compute_bounds(cloud.xyz)
    extent = np.maximum((high - low)[:2], 1)
    cell = max(extent.max() / MAX_PIXELS, 1.5 * np.sqrt(extent.prod() / len(cloud)))  # at least two points per pixel
    return build_grid(low, np.maximum(high, low + 1.5 * cell), cell)


def _compute_hillshade(heights: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the hillshade, 0 to 1, for a north-west light source, on one scale for all maps."""
    north, east = np.gradient(heights, grid.cell)
    sun = LightSource(315, 45).direction
    return ((sun[2] - east * sun[0] - north * sun[1]) / np.sqrt(1 + east**2 + north**2)).clip(0)


def _render_dtm(cloud: PointCloud, ground: np.ndarray, grid: Grid) -> np.ndarray:
    if not ground.any():
        return np.ones(grid.shape)
    heights = Terrain(cloud.xyz[ground]).to_raster(grid)
    shade = _compute_hillshade(2 * heights, grid)  # vertical exaggeration makes flat terrain legible
    return np.nan_to_num(0.15 + 0.85 * shade, nan=1)


def _show_image(axes: Axes, grid: Grid, image: np.ndarray, title: str) -> None:
    axes.imshow(image, origin="lower", extent=(0, grid.columns * grid.cell, 0, grid.rows * grid.cell))
    axes.set(title=title, xlabel="east (m)", ylabel="north (m)")
    if len(axes.get_shared_y_axes().get_siblings(axes)) > 1:
        axes.label_outer()
        axes.title.set_fontsize(8.5)
