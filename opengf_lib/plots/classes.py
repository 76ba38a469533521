"""Plots of multi-class labels and their confusion matrices."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from opengf_lib.cloud import PointCloud
from opengf_lib.plots.style import PALETTE

MAX_POINTS = 60_000  # per panel
CORRECTNESS_COLOURS = {"right": "#cfcfcf", "wrong": "#d7191c"}
CLASS_COLOURS = {
    "ground": PALETTE[1],
    "low vegetation": "#c2e699",
    "medium vegetation": "#66bd63",
    **dict.fromkeys(["high vegetation", "vegetation", "tree"], "#006d2c"),
    **dict.fromkeys(["building", "roof"], PALETTE[0]),
    **dict.fromkeys(["other", "unclassified"], "#7b3294"),
}
FALLBACK_COLOURS = ("#333333", PALETTE[4], PALETTE[5], PALETTE[3], "#8c510a", "#e7d400", "#999999")


def plot_class_points(
    axes: Axes, cloud: PointCloud, names: Sequence[str], labels: np.ndarray, title: str = "", *, side: bool = False
) -> None:
    """Plot points coloured by `labels`, which index `names`, in plan view or, with `side`, from the south.

    Parameters
    ----------
    axes : Axes
    cloud : PointCloud
    names : sequence of str
    labels : (n,) int array
    title : str
    side : bool
    """
    fallbacks = iter(FALLBACK_COLOURS * len(names))
    colours = {name: CLASS_COLOURS.get(name) or next(fallbacks) for name in names}
    _scatter_points(axes, cloud, labels, colours, title, side)


def plot_misclassified_points(
    axes: Axes, cloud: PointCloud, predicted: np.ndarray, title: str = "", *, side: bool = False
) -> None:
    """Plot points, in red where `predicted` differs from their class, in plan view or, with `side`, from the south.

    Parameters
    ----------
    axes : Axes
    cloud : PointCloud, labelled
    predicted : (n,) int array
    title : str
    side : bool
    """
    _scatter_points(axes, cloud, (predicted != cloud.classes).astype(np.intp), CORRECTNESS_COLOURS, title, side)


def _scatter_points(
    axes: Axes, cloud: PointCloud, labels: np.ndarray, colours: dict[str, str], title: str, side: bool
) -> None:
    indices = np.random.default_rng(0).permutation(len(cloud))[:MAX_POINTS]
    indices = indices[np.argsort(-cloud.xyz[indices, 1] if side else cloud.xyz[indices, 2])]  # back to front
    x, y, z = (cloud.xyz[indices] - cloud.xyz.min(axis=0)).T
    size = np.clip(40_000 / len(indices), 0.7, 6)
    axes.scatter(x, z if side else y, size, np.array(list(colours.values()))[labels[indices]], linewidths=0)
    for index, (name, colour) in enumerate(colours.items()):
        if index in labels:
            axes.plot([], [], "s", color=colour, label=name)
    axes.set(title=title, xlabel="east (m)", ylabel="height (m)" if side else "north (m)", aspect=1)


def plot_confusion_matrix(axes: Axes, matrix: np.ndarray, names: Sequence[str], title: str = "") -> None:
    """Plot the row-normalised confusion `matrix` in percent.

    Parameters
    ----------
    axes : Axes
    matrix : (k, k) point counts, one row per reference class
    names : k class names
    title : str
    """
    percentages = 100 * matrix / np.where(matrix.any(axis=1), matrix.sum(axis=1), np.nan)[:, None]
    style = {"annot": True, "fmt": ".0f", "cmap": "Blues", "vmin": 0, "vmax": 100, "cbar": False}
    sns.heatmap(pd.DataFrame(percentages, names, names), annot_kws={"size": 8}, ax=axes, **style)
    axes.set(title=title, xlabel="predicted class (% of each row)", ylabel="true class")
    axes.set_xticklabels(names, rotation=40, ha="right")
    axes.set_yticklabels(names, rotation=0)
