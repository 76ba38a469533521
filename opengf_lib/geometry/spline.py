"""Thin-plate splines through a few dozen points, fast enough to fit millions."""

from typing import NamedTuple

import numpy as np

from opengf_lib.geometry.jit import jit, jit_inline

MAX_POINTS = 64
LN_2 = 0.6931471805599453
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


class Spline(NamedTuple):
    """A spline and its work buffers, reused between fits. The first three points anchor its plane."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    weights: np.ndarray
    plane: np.ndarray  # height at the origin, and slopes along x and y
    kernels: np.ndarray  # one value per pair of points, as a packed lower triangle
    terms: np.ndarray  # per point: its barycentric coordinates, and its coupling to the anchors


@jit
def allocate_spline() -> Spline:
    """Allocate a spline for up to `MAX_POINTS` points."""
    size = MAX_POINTS
    x, y, z, weights = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    return Spline(x, y, z, weights, np.empty(3), np.zeros(size * size), np.empty((6, size)))


@jit_inline
def _apply_kernel(squared: np.ndarray) -> None:
    """Replace each r**2 by r**2 ln(r**2), to ten digits. Unlike a call of `log`, this loop vectorises."""
    for i in range(len(squared)):
        bits = np.float64(squared[i]).view(np.int64)
        exponent = (bits - SQRT_HALF_BITS) >> 52
        mantissa = np.int64(bits - (exponent << 52)).view(np.float64)  # between sqrt(1/2) and sqrt(2)
        s = (mantissa - 1) / (mantissa + 1)
        t = s * s
        series = 2 + t * (2 / 3 + t * (2 / 5 + t * (2 / 7 + t * (2 / 9 + t * (2 / 11 + t * (2 / 13))))))
        squared[i] *= np.int32(exponent) * LN_2 + s * series


@jit_inline
def _choose_anchors(spline: Spline, count: int) -> float:
    """Move three well-spread points to the front, and return twice their triangle's signed area."""
    x, y = spline.x, spline.y
    for anchor in range(3):
        argmax, max_spread = anchor, -1.0
        for i in range(anchor, count):
            if anchor < 2:
                spread = (x[i] - x[0]) ** 2 + (y[i] - y[0]) ** 2
            else:
                spread = abs((x[1] - x[0]) * (y[i] - y[0]) - (y[1] - y[0]) * (x[i] - x[0]))
            if spread > max_spread:
                argmax, max_spread = i, spread
        for values in (spline.x, spline.y, spline.z):
            values[anchor], values[argmax] = values[argmax], values[anchor]
    return (x[1] - x[0]) * (y[2] - y[0]) - (y[1] - y[0]) * (x[2] - x[0])


@jit_inline
def _solve_cholesky(matrix: np.ndarray, values: np.ndarray, count: int) -> None:
    """Solve in place by Cholesky factors, over rows and columns 3 to `count`. A repeated point gets weight 0."""
    for i in range(3, count):
        row = matrix[i * (i + 1) // 2 :]
        for j in range(3, i + 1):
            other = matrix[j * (j + 1) // 2 :]
            remainder = row[j]
            for k in range(3, j):
                remainder -= row[k] * other[k]
            # The diagonal holds reciprocals.
            row[j] = remainder * other[j] if j < i else (1 / np.sqrt(remainder) if remainder > 1e-10 else 0.0)
        for k in range(3, i):
            values[i] -= row[k] * values[k]
        values[i] *= row[i]
    for i in range(count - 1, 2, -1):
        row = matrix[i * (i + 1) // 2 :]
        values[i] *= row[i]
        for k in range(3, i):
            values[k] -= row[k] * values[i]


@jit_inline
def fit_spline(spline: Spline, count: int) -> None:
    """Fit the spline through its first `count` points. Collinear points give a horizontal plane at their mean.

    Writing the other points in barycentric coordinates of three anchors removes the side conditions, and
    leaves a positive definite system that needs no pivoting.
    """
    x, y, z, weights, plane, kernels, terms = spline
    area = _choose_anchors(spline, count) if count >= 3 else 0.0
    if abs(area) < 1e-6:
        plane[0], plane[1], plane[2] = z[:count].mean(), 0.0, 0.0
        weights[:count] = 0.0
        return
    for i in range(count):
        row = kernels[i * (i + 1) // 2 :]
        for j in range(i + 1):
            row[j] = (x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2
    _apply_kernel(kernels[: count * (count + 1) // 2])
    ab, ac, bc = kernels[1], kernels[3], kernels[4]
    a, b, c = terms[0], terms[1], terms[2]
    to_a, to_b, to_c = terms[3], terms[4], terms[5]
    for i in range(3, count):
        row = kernels[i * (i + 1) // 2 :]
        b[i] = ((x[i] - x[0]) * (y[2] - y[0]) - (y[i] - y[0]) * (x[2] - x[0])) / area
        c[i] = ((x[1] - x[0]) * (y[i] - y[0]) - (y[1] - y[0]) * (x[i] - x[0])) / area
        a[i] = 1 - b[i] - c[i]
        to_a[i] = row[0] - (ab * b[i] + ac * c[i]) / 2
        to_b[i] = row[1] - (ab * a[i] + bc * c[i]) / 2
        to_c[i] = row[2] - (ac * a[i] + bc * b[i]) / 2
        weights[i] = z[i] - a[i] * z[0] - b[i] * z[1] - c[i] * z[2]
        for j in range(3, i + 1):
            row[j] -= (
                a[i] * to_a[j] + b[i] * to_b[j] + c[i] * to_c[j] + a[j] * to_a[i] + b[j] * to_b[i] + c[j] * to_c[i]
            )
    _solve_cholesky(kernels, weights, count)
    # The anchors' weights satisfy the side conditions, and the plane fits their residual heights.
    weights[:3] = 0.0
    at_a, at_b, at_c = z[0], z[1], z[2]
    for i in range(3, count):
        row, weight = kernels[i * (i + 1) // 2 :], weights[i]
        weights[0] -= weight * a[i]
        weights[1] -= weight * b[i]
        weights[2] -= weight * c[i]
        at_a, at_b, at_c = at_a - weight * row[0], at_b - weight * row[1], at_c - weight * row[2]
    at_a -= ab * weights[1] + ac * weights[2]
    at_b -= ab * weights[0] + bc * weights[2]
    at_c -= ac * weights[0] + bc * weights[1]
    plane[1] = ((at_b - at_a) * (y[2] - y[0]) - (at_c - at_a) * (y[1] - y[0])) / area
    plane[2] = ((at_c - at_a) * (x[1] - x[0]) - (at_b - at_a) * (x[2] - x[0])) / area
    plane[0] = at_a - plane[1] * x[0] - plane[2] * y[0]


@jit_inline
def evaluate_spline(spline: Spline, count: int, x: float, y: float) -> float:
    """Return the fitted spline's height at (x, y)."""
    kernels = spline.kernels
    for i in range(count):
        kernels[i] = (spline.x[i] - x) ** 2 + (spline.y[i] - y) ** 2
    _apply_kernel(kernels[: (count + 3) // 4 * 4])
    height = spline.plane[0] + spline.plane[1] * x + spline.plane[2] * y
    for i in range(count):
        height += spline.weights[i] * kernels[i]
    return height
