"""Charts of training runs over seeds, and of the contrasts between them."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opengf_lib.metrics import SCORE_LABELS
from opengf_lib.plots.style import PALETTE, add_legend, create_figure

VERDICT_COLOURS = {"significant": PALETTE[0], "equivalent": PALETTE[1], "inconclusive": "white"}


def plot_run_scores(
    axes: Axes, runs: pd.DataFrame, x: str, score: str = "oa", hue: str | None = None, **labels: str
) -> None:
    """Plot a dot for each run and a dash for each group's mean.

    Parameters
    ----------
    axes : Axes
    runs : DataFrame
    x, score, hue : str
        The columns for the horizontal position, the vertical position and, optionally, the colour.
    **labels
        Passed to `axes.set`.
    """
    runs = runs.assign(**{name: runs[name].map(_format_level) for name in (x, hue) if name})
    hue_count = runs[hue].nunique() if hue else 1
    colours = {"palette": PALETTE[:hue_count]} if hue else {"color": PALETTE[0]}
    common = {"data": runs, "x": x, "y": score, "hue": hue, "ax": axes, **colours}
    sns.stripplot(dodge=bool(hue), jitter=False, alpha=0.65, **common)
    dodge = 0.8 - 0.8 / hue_count  # aligns the dashes with the dots
    sns.pointplot(dodge=dodge, errorbar=None, marker="_", markersize=16, linestyle="none", legend=False, **common)
    axes.set(**{"xlabel": x.replace("_", " "), "ylabel": SCORE_LABELS.get(score, score), **labels})
    axes.grid(axis="y", color="0.92")


def plot_effects(contrasts: pd.DataFrame, margin: float = 1.0) -> Figure:
    """Return a forest plot with one panel per score.

    Parameters
    ----------
    contrasts : DataFrame
        Rows of `compute_contrasts`, with a `factor` column that labels them.
    margin : float
        The half-width of the shaded equivalence band, in percentage points.
    """
    groups = contrasts.groupby("score", sort=False)
    panel_count = max(len(groups), 1)
    row_count = max(len(contrasts) // panel_count, 1)
    figure, axes = create_figure(1, panel_count, 1.3 + 0.22 * row_count, sharey=True, squeeze=False)
    for panel, (score, rows) in zip(axes[0], groups, strict=False):
        positions = np.arange(len(rows))
        panel.set_yticks(positions, _format_contrasts(rows))
        panel.hlines(positions, rows["low"], rows["high"], "0.3")
        verdicts = rows["verdict"].replace(["higher", "lower"], "significant")
        for verdict, colour in VERDICT_COLOURS.items():
            differences = np.where(verdicts == verdict, rows["difference"], np.nan)
            panel.scatter(differences, positions, color=colour, edgecolors="0.3", zorder=3, label=verdict)
        panel.axvspan(-margin, margin, color="0.92", zorder=0, label="equivalence margin")
        panel.axvline(0, color="black", linewidth=0.8)
        label = SCORE_LABELS.get(str(score), str(score)).replace("%", "points")
        panel.set(xlabel=f"difference in {label}", ylim=(row_count - 0.5, -0.5))
    figure.suptitle("Paired differences with unadjusted 95% intervals. The verdicts are Holm-adjusted")
    if len(contrasts):
        add_legend(figure)
    return figure


def plot_class_effects(contrasts: pd.DataFrame) -> Figure:
    """Return a heatmap of contrasts (rows) by class (columns).

    Parameters
    ----------
    contrasts : DataFrame
        Rows of `compute_contrasts` on per-class F1 scores, with a `factor` column that labels them.
    """
    marks = contrasts["verdict"].map({"higher": " *", "lower": " *", "equivalent": " =", "inconclusive": ""})
    cells = contrasts.assign(
        name=_format_contrasts(contrasts),
        score=contrasts["score"].str.removeprefix("f1 "),
        text=[f"{difference:+.1f}{mark}" for difference, mark in zip(contrasts["difference"], marks, strict=True)],
    )
    figure, axes = create_figure(height=1.2 + 0.24 * cells["name"].nunique())
    if cells["difference"].notna().any():
        table = cells.pivot_table(["difference", "text"], "name", "score", "first", sort=False, dropna=False)
        style = {"cmap": "RdBu", "center": 0, "cbar_kws": {"label": "difference in F1 (points)"}}
        sns.heatmap(table["difference"], annot=table["text"], fmt="", ax=axes, **style)
    axes.set(title="Paired differences in each class's F1. *: significant; =: equivalent", xlabel="", ylabel="")
    return figure


def _format_contrasts(contrasts: pd.DataFrame) -> list[str]:
    return [
        f"{row.factor}: {_format_level(row.value)} − {_format_level(row.baseline)}" for row in contrasts.itertuples()
    ]


def _format_level(level: object) -> str:
    return f"{level:g}" if isinstance(level, float) else str(level)
