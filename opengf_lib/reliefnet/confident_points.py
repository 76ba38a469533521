"""Early exit: points whose class follows from the anchors' logits skip the point head."""

import numpy as np

from opengf_lib.geometry.jit import jit, jit_inline
from opengf_lib.reliefnet.features import Cells

CONFIDENT_LOGIT = 5.0  # an anchor's class is confident beyond this absolute logit
GROUND_BAND = 0.1  # metres above a confident ground anchor within which a point is ground
CLEARANCE = 2.0  # metres above every nearby ground candidate beyond which a point is not ground
NEIGHBOURHOOD_RADIUS = 2  # cells


@jit
def label_confident_points(xyz: np.ndarray, cells: Cells, logits: np.ndarray) -> np.ndarray:
    """Return 1 for confident ground, -1 for confident non-ground, else 0. It is fastest on points sorted by cell."""
    signs = np.zeros(len(xyz), np.int8)
    anchors = cells.anchors
    threshold_cell, threshold = (-1, -1), 0.0
    for i in range(len(xyz)):
        row, column = int(xyz[i, 1]), int(xyz[i, 0])
        above_anchor = xyz[i, 2] - anchors[row, column, 2]
        if logits[row, column] > -CONFIDENT_LOGIT and above_anchor <= CLEARANCE:
            signs[i] = logits[row, column] > CONFIDENT_LOGIT and above_anchor < GROUND_BAND
        elif cells.surface[row, column] == anchors[row, column, 2]:  # else a low outlier, with possible ground above it
            if (row, column) != threshold_cell:
                threshold_cell = row, column
                threshold = _find_highest_candidate(anchors, logits, row, column) + CLEARANCE
            signs[i] = -1 if xyz[i, 2] > threshold else 0
    return signs


@jit_inline
def _find_highest_candidate(anchors: np.ndarray, logits: np.ndarray, row: int, column: int) -> float:
    """Return the maximum height of the anchors around a cell that are not confident non-ground."""
    highest = -np.inf
    for i in range(max(row - NEIGHBOURHOOD_RADIUS, 0), min(row + NEIGHBOURHOOD_RADIUS + 1, logits.shape[0])):
        for j in range(max(column - NEIGHBOURHOOD_RADIUS, 0), min(column + NEIGHBOURHOOD_RADIUS + 1, logits.shape[1])):
            cell = np.uint64(i), np.uint64(j)
            if (logits[cell] > -CONFIDENT_LOGIT) & (anchors[cell[0], cell[1], 2] > highest):
                highest = anchors[cell[0], cell[1], 2]
    return highest
