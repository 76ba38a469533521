"""3D views of a cloud: an interactive JupyterLab widget, a desktop window and a static figure."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from opengf_lib.cloud import PointCloud
from opengf_lib.errors import InputError
from opengf_lib.geometry.kdtree import build_kdtree, query_nearest
from opengf_lib.plots.style import COLOURS, add_legend, create_figure, group_points
from opengf_lib.runtime import load_open3d


def _subsample_points(
    cloud: PointCloud, predicted: np.ndarray | None, max_points: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return up to `max_points` points, shifted to the origin to fit float32, and their group masks."""
    indices = np.random.default_rng(0).choice(len(cloud), min(max_points, len(cloud)), replace=False)
    xyz = (cloud.xyz[indices] - cloud.xyz[indices].min(axis=0)).astype(np.float32)
    groups = group_points(cloud.classes[indices], None if predicted is None else predicted[indices])
    return xyz, {name: mask for name, mask in groups.items() if mask.any()}


def _compute_colours(xyz: np.ndarray, groups: dict[str, np.ndarray], neighbour_count: int = 40) -> np.ndarray:
    """Shade each point by its height above its neighbours, as a depth cue for roofs and crowns."""
    colours = np.empty((len(xyz), 3))
    for name, mask in groups.items():
        colours[mask] = to_rgb(COLOURS[name])
    rise = xyz[:, 2] - xyz[query_nearest(build_kdtree(xyz[:, :2]), xyz[:, :2], neighbour_count), 2].mean(axis=1)
    return (colours * (0.85 + 0.35 * np.tanh(rise)[:, None])).clip(0, 1)


def show_open3d_view(cloud: PointCloud, max_points: int = 3_000_000) -> None:
    """Show `cloud` in an Open3D window, coloured by class. Block until the window is closed.

    Parameters
    ----------
    cloud : PointCloud, labelled
    max_points : int
        A larger cloud is subsampled.
    """
    open3d = load_open3d()
    xyz, groups = _subsample_points(cloud, None, max_points)
    points = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(xyz.astype(np.float64)))
    points.colors = open3d.utility.Vector3dVector(_compute_colours(xyz, groups, 10))
    window = open3d.visualization.Visualizer()
    if not window.create_window(cloud.name, 1280, 800):
        raise InputError("Open3D cannot open a window here. Save a picture with -o view.png.")
    window.add_geometry(points)
    window.get_render_option().point_size = 2
    window.get_view_control().set_front([0.3, -0.75, 0.6])
    window.get_view_control().set_up([0, 0, 1])
    window.run()
    window.destroy_window()


def create_3d_widget(cloud: PointCloud, predicted: np.ndarray | None = None, max_points: int = 25_000) -> Any:
    """Create an ipyvolume widget, coloured by class or, given `predicted`, by error. Drag to rotate it.

    Parameters
    ----------
    cloud : PointCloud
    predicted : (n,) bool ground mask, optional
    max_points : int
        A larger cloud is subsampled.
    """
    import ipyvolume

    xyz, groups = _subsample_points(cloud, predicted, max_points)
    xyz -= xyz.max(axis=0) / 2
    figure = ipyvolume.figure(width=800, height=450)
    for name, mask in groups.items():
        east, north, up = xyz[mask].T
        # Its y axis points up. Its flat markers draw nothing in JupyterLab 4, so these are boxes, and
        # its default selection colour cannot be sent to the browser under NumPy 2.
        ipyvolume.scatter(east, up, -north, color=COLOURS[name], color_selected=None, marker="box", size=0.6)
    half_extent = float(abs(xyz).max())
    ipyvolume.xyzlim(-half_extent, half_extent)
    ipyvolume.style.use("minimal")
    ipyvolume.view(azimuth=30, elevation=35, distance=1.55)
    return figure


def plot_3d_view(
    cloud: PointCloud, predicted: np.ndarray | None = None, title: str = "", max_points: int = 150_000
) -> Figure:
    """Plot a static 3D view, coloured by class or, given `predicted`, by error, with equal scales on all axes.

    Parameters
    ----------
    cloud : PointCloud
    predicted : (n,) bool ground mask, optional
    title : str
    max_points : int
        A larger cloud is subsampled.
    """
    xyz, groups = _subsample_points(cloud, predicted, max_points)
    figure, axes = create_figure(height=6, subplot_kw={"projection": "3d"})
    figure.set_layout_engine("none")
    axes.set_position((0, -0.1, 1, 1.15))  # 3D axes are square, and a flat cloud fills only their middle
    axes.set_in_layout(False)
    figure.text(0, 1, title, size=11)
    for name in groups:
        axes.plot([], [], label=name)
    size = max(1.5, 5e4 / max(len(xyz), 5000))
    axes.scatter(*xyz.T, c=_compute_colours(xyz, groups), s=size, linewidths=0, depthshade=False, clip_on=False)
    axes.set(xlabel="east (m)", ylabel="north (m)", zlabel="height (m)")
    extent = np.maximum(xyz.max(axis=0), 1)
    axes.set(xlim=(0, extent[0]), ylim=(0, extent[1]), zlim=(0, extent[2]))
    axes.set_box_aspect(extent, zoom=1.1 - 0.45 * extent[2] / extent.max())
    axes.locator_params(axis="z", nbins=3)
    axes.view_init(elev=28, azim=-60)
    add_legend(figure)
    return figure


def plot_crop(plan_axes: Axes, side_axes: Axes, crop: PointCloud, title: str = "") -> None:
    """Plot a centred `crop` by class, in plan view and from the south.

    Parameters
    ----------
    plan_axes, side_axes : Axes
    crop : PointCloud, labelled
    title : str
    """
    for name, mask in reversed(group_points(crop.classes).items()):
        if mask.any():
            for axes, y_axis in ((plan_axes, 1), (side_axes, 2)):
                axes.scatter(crop.xyz[mask, 0], crop.xyz[mask, y_axis], 1, COLOURS[name], linewidths=0, label=name)
    plan_axes.set(title=title, ylabel="north (m)", aspect=1)
    side_axes.set(xlabel="east (m)", ylabel="height (m)")
    plan_axes.label_outer()
    side_axes.label_outer()
