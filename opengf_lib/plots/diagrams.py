"""Architecture diagrams: boxes on a grid, joined by arrows."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from opengf_lib.errors import InputError

Position = tuple[int, int]  # row and column, from the top left
HALF_SIZE = np.array([0.42, 0.35])  # of a box along x and y, in grid cells


def plot_diagram(
    axes: Axes,
    path: Mapping[Position, str],
    branches: Mapping[Position, str] | None = None,
    links: Iterable[tuple[Position, Position]] = (),
    title: str = "",
) -> None:
    """Draw boxes of text on a grid. The first line of each text is its heading.

    Parameters
    ----------
    axes : Axes
    path : mapping from (row, column) to str
        The boxes of the main path. Solid arrows join them in this order.
    branches : mapping from (row, column) to str, optional
        Further boxes, which only `links` join.
    links : iterable of pairs of (row, column)
        The start and the end of each dashed arrow, such as a skip connection.
    title : str

    Raises
    ------
    InputError
        If a link starts or ends at a position without a box.
    """
    boxes = {**path, **(branches or {})}
    for position, text in boxes.items():
        centre = np.array(position[::-1])
        colour = "#dcebf5" if position in path else "#fcefd4"
        axes.add_patch(Rectangle(tuple(centre - HALF_SIZE), *2 * HALF_SIZE, facecolor=colour, edgecolor="0.35"))
        heading, _, details = text.partition("\n")
        axes.text(centre[0], centre[1] - 0.2, heading, ha="center", va="center", size=8, weight="bold")
        axes.text(centre[0], centre[1] + 0.11, details, ha="center", va="center", size=8)
    for pairs, line_style in [(pairwise(path), "-"), (links, "--")]:
        for start, end in pairs:
            if start not in boxes or end not in boxes or start == end:
                raise InputError(f"links must join two boxes of {list(boxes)}, not {start} and {end}.")
            _draw_arrow(axes, start, end, line_style)
    rows, columns = zip(*boxes, strict=True)
    axes.set(xlim=(min(columns) - 0.5, max(columns) + 0.5), ylim=(max(rows) + 0.45, min(rows) - 0.45), title=title)
    axes.set_axis_off()


def _draw_arrow(axes: Axes, start: Position, end: Position, line_style: str) -> None:
    """Draw the part of the line between two boxes' centres that lies outside both."""
    tail, head = np.array(start[::-1]), np.array(end[::-1])
    inset = (head - tail) / (abs(head - tail) / HALF_SIZE).max()
    style = {"arrowstyle": "-|>", "linestyle": line_style, "color": "0.25", "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", tuple(head - inset), tuple(tail + inset), arrowprops=style)
