"""One colour-blind-safe palette and one layout for every figure."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

# Tan is moved to the end, because it is hard to distinguish from orange.
PALETTE = [sns.color_palette("colorblind").as_hex()[index] for index in (0, 1, 2, 3, 4, 9, 7, 8, 6, 5)]
METHOD_COLOURS = [*PALETTE[:6], "#5e3c99", "#7f4f14", "#6b6b6b", "#b2182b"]  # pale lines are illegible
EXTRA_COLOURS = ["#e7298a", "#17becf", "#8a8a00", "#003f5c", "#ff7f6e"]  # of registered methods
OTHER_COLOURS = ["#222222", "#a6a6a6"]  # of outside programs
CLASS_NAMES = ("outlier", "non-ground", "ground")  # by OpenGF's class number
TYPE_1, TYPE_2 = "Type I: ground rejected", "Type II: object accepted"
COLOURS = {
    "ground": PALETTE[1],
    "non-ground": PALETTE[2],
    "outlier": "#7b3294",
    "ground, correct": "#3b3b3b",
    "object, correct": "#bdbdbd",
    TYPE_1: PALETTE[0],
    TYPE_2: "#d7191c",
}
WIDTH = 10.0  # inches


def create_figure(rows: int = 1, columns: int = 1, height: float = 3.2, **options: Any) -> tuple[Figure, Any]:
    """Create a figure of WIDTH x `height` inches. `options` go to `plt.subplots`, whose result is returned.

    Parameters
    ----------
    rows, columns : int
    height : float, inches
    """
    sns.set_theme("paper", "ticks", PALETTE, rc={"savefig.dpi": 110, "image.interpolation": "auto"})
    return plt.subplots(rows, columns, figsize=(WIDTH, height), layout="constrained", **options)


def add_legend(figure: Figure) -> None:
    """Replace the legends of all panels by one legend below `figure`.

    Parameters
    ----------
    figure : Figure
    """
    entries = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            entries[label] = Line2D([], [], marker="o", ls="", color=COLOURS[label]) if label in COLOURS else handle
        if axes.get_legend():
            axes.get_legend().remove()  # type: ignore[union-attr]
    column_count = len(entries) if len(entries) <= 7 else (len(entries) + 1) // 2
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=column_count, frameon=False)


def remove_axes(axes: np.ndarray) -> None:
    """Hide the axes of each panel, and reduce the size of its title.

    Parameters
    ----------
    axes : array of Axes
    """
    for panel in axes.flat:
        panel.set_axis_off()
        panel.title.set_fontsize(8)


def group_points(labels: np.ndarray, predicted: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Return masks by their key in COLOURS, in drawing order: per class or, given `predicted`, per outcome."""
    if predicted is None:
        return {CLASS_NAMES[code]: labels == code for code in (1, 2, 0)}
    ground = labels == 2
    return {
        "object, correct": ~ground & ~predicted,
        "ground, correct": ground & predicted,
        TYPE_1: ground & ~predicted,
        TYPE_2: ~ground & predicted,
    }
