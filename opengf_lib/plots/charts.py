"""Score charts with a fixed colour per method."""

from itertools import chain, cycle
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opengf_lib.methods import METHODS
from opengf_lib.metrics import SCORE_LABELS
from opengf_lib.plots.style import EXTRA_COLOURS, METHOD_COLOURS, OTHER_COLOURS, add_legend, create_figure


def get_method_colour(label: str) -> str:
    """Return the colour of a method's label, by its index in METHODS. Other labels are black or grey.

    Parameters
    ----------
    label : str, such as "SMRF"
    """
    palette = chain(METHOD_COLOURS, cycle(EXTRA_COLOURS))
    colours = {method.label: next(palette) for method in METHODS.values()}
    return colours.get(label) or OTHER_COLOURS[sum(label.encode()) % len(OTHER_COLOURS)]


def plot_score_bars(table: pd.DataFrame, scores: list[str], x: str = "site", **options: Any) -> Figure:
    """Plot one panel per score, with a bar per `method` and value of `x`. `options` go to `seaborn.barplot`.

    Parameters
    ----------
    table : DataFrame with a `method` column of labels
    scores : list of column names
    x : str, a column name
    """
    figure, axes = create_figure(len(scores), 1, 0.6 + 2.1 * len(scores), sharex=True, squeeze=False)
    palette = {label: get_method_colour(label) for label in table["method"]}
    for panel, score in zip(axes[:, 0], scores, strict=True):
        sns.barplot(
            table, x=x, y=score, hue="method", palette=palette, saturation=1, errorbar=None, ax=panel, **options
        )
        for bars in panel.containers:
            panel.bar_label(bars, fmt="%.1f", fontsize=7, padding=2, rotation=90)
        panel.set(xlabel="", ylabel=SCORE_LABELS.get(score, score))
        panel.margins(y=0.2)
    add_legend(figure)
    return figure


def plot_method_lines(axes: Axes, table: pd.DataFrame, x: str, y: str, **labels: Any) -> None:
    """Plot one line per `method`, dashed for networks. `labels` go to `axes.set`.

    Parameters
    ----------
    axes : Axes
    table : DataFrame with a `method` column of labels
    x, y : str, column names
    """
    learned = {row.label for row in METHODS.values() if row.learned}
    for label, rows in table.groupby("method", sort=False):
        style = "o--" if label in learned else "s-"
        axes.plot(rows[x], rows[y], style, color=get_method_colour(str(label)), markersize=3.5, label=label)
    axes.set(**{"ylabel": SCORE_LABELS.get(y, y), **labels})
    axes.tick_params(which="minor", labelbottom=False, labelleft=False)  # on a log axis they collide


def plot_differences(axes: Axes, table: pd.DataFrame, offset: float = 0, **style: Any) -> None:
    """Plot one row per `method`: its `difference` as a marker, and its confidence interval as a line.

    Parameters
    ----------
    axes : Axes
    table : DataFrame with the columns `method`, `difference`, `low` and `high`
    offset : float
        Shifts the rows down by this fraction of their spacing, so that two tables fit in one panel.
    **style
        Passed to `axes.plot` for the markers.
    """
    for index, row in enumerate(table.itertuples()):
        colour, y = get_method_colour(str(row.method)), index + offset
        axes.plot([row.low, row.high], [y, y], color=colour)
        axes.plot([row.difference], [y], **{"marker": "o", "linestyle": "", "color": colour, **style})
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(table)), table["method"])
    axes.set_ylim(len(table) - 0.5, -0.5)
