"""Grey-scale erosion, dilation and opening. Cells beyond the border are ignored.

A structuring element (`window`) is an array of the half-widths of its rows, from the centre row outwards.
"""

import numpy as np
from numba import prange

from opengf_lib.geometry.jit import jit_inline, jit_parallel

INFINITY = np.float32("inf")


def build_disk(radius: int) -> np.ndarray:
    """Return the window of the cells within Euclidean distance `radius`.

    >>> build_disk(3).tolist()
    [3, 2, 2, 0]
    """
    return np.sqrt(radius**2 - np.arange(radius + 1) ** 2).astype(np.int64)


def build_diamond(radius: int) -> np.ndarray:
    """Return the window of the cells within Manhattan distance `radius`."""
    return np.arange(radius, -1, -1)


def compute_opening(raster: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Erode, then dilate, in float32. This removes every peak narrower than `window`."""
    return _erode_and_negate(_erode_and_negate(raster.astype(np.float32, copy=False), window), window)


def compute_masked_opening(raster: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return the opening of the non-NaN cells, with windows centred only on them, so that nothing is inpainted."""
    missing = np.isnan(raster)
    eroded = _erode_and_negate(np.where(missing, INFINITY, raster), window)
    opened = _erode_and_negate(np.where(missing, INFINITY, eroded), window)
    return np.where(opened == -INFINITY, np.float32("nan"), opened)


@jit_inline
def _write_minimum(out: np.ndarray, first: np.ndarray, second: np.ndarray, third: np.ndarray) -> None:
    for i in range(len(out)):
        pair = first[i] if first[i] < second[i] else second[i]
        out[i] = pair if pair < third[i] else third[i]


@jit_inline
def _erode_row(raster: np.ndarray, row: int, window: np.ndarray, buffers: np.ndarray, out: np.ndarray) -> None:
    """Accumulate the window's rows from the centre outwards, widening the running minimum between rows.

    Earlier rows are widened more, so the cost is two passes per unit of radius, not the window's area.
    """
    minimum, scratch = buffers[0], buffers[1]
    for step in range(len(window)):
        south = raster[max(row - step, 0)]  # a clamped border row was already included, with a greater width
        north = raster[min(row + step, len(raster) - 1)]
        _write_minimum(scratch[1:-1], minimum[1:-1], south, north)
        minimum, scratch = scratch, minimum
        for _ in range(window[step] - (window[step + 1] if step + 1 < len(window) else 0)):
            _write_minimum(scratch[1:-1], minimum[:-2], minimum[1:-1], minimum[2:])
            minimum, scratch = scratch, minimum
    for column in range(len(out)):
        out[column] = -minimum[column + 1]


@jit_parallel
def _erode_and_negate(raster: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return the negated minimum in the window around each cell. Applied twice, it is an opening."""
    rows, columns = raster.shape
    result = np.empty((rows, columns), np.float32)
    for row in prange(rows):
        _erode_row(raster, np.int64(row), window, np.full((2, columns + 2), np.inf, np.float32), result[row])
    return result
