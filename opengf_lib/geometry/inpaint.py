"""Inpainting of a raster's empty (NaN) cells."""

from typing import NamedTuple

import numpy as np

from opengf_lib.geometry.jit import jit, jit_inline

TOLERANCE = 1e-3  # in the raster's unit
OVERCORRECTION = 1.7  # aggregation multigrid underestimates the coarse-grid correction by about this factor


def inpaint_nearest(raster: np.ndarray) -> np.ndarray:
    """Set each NaN cell to the value of the nearest valid cell."""
    from scipy.ndimage import distance_transform_edt

    empty = np.isnan(raster)
    if not empty.any():
        return raster
    return raster[tuple(distance_transform_edt(empty, return_distances=False, return_indices=True))]


def inpaint_laplace(raster: np.ndarray) -> np.ndarray:
    """Set each NaN cell to the mean of its four neighbours, by solving the Laplace equation.

    The solver is conjugate gradients with a multigrid preconditioner, so a wide hole takes no more iterations.

    >>> inpaint_laplace(np.array([[1.0, np.nan, np.nan, 4.0]])).round(2).tolist()
    [[1.0, 2.0, 3.0, 4.0]]
    """
    empty = np.isnan(raster)
    if not empty.any():
        return raster
    mean_height = raster[~empty].mean()
    rows, columns = np.nonzero(empty)
    *matrix, rhs = _assemble_system(raster - mean_height, rows, columns)
    systems, parents = [_System(*matrix)], []
    while len(rows) > 1:
        parent, rows, columns = _merge_cells(rows // 2, columns // 2)
        systems.append(_System(*_restrict_system(systems[-1], parent, len(rows))))
        parents.append(parent)
    filled = raster.copy()
    filled[empty] = mean_height + _solve_conjugate_gradients(systems, parents, rhs)[:-1]
    return filled


class _System(NamedTuple):
    """diagonal[i] x[i] - sum(weights[i] x[neighbours[i]]) = rhs[i]. Vectors end in a 0 for missing neighbours."""

    neighbours: np.ndarray
    weights: np.ndarray
    diagonal: np.ndarray


@jit
def _assemble_system(raster: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, ...]:
    count = len(rows)
    index_map = np.empty(raster.shape, np.int32)
    for i in range(count):
        index_map[rows[i], columns[i]] = i
    neighbours, weights = np.full((count, 4), count, np.uint32), np.zeros((count, 4), np.float32)
    diagonal, rhs = np.zeros(count), np.zeros(count + 1)
    for i in range(count):
        for side, (row_offset, column_offset) in enumerate(((-1, 0), (1, 0), (0, -1), (0, 1))):
            row, column = rows[i] + row_offset, columns[i] + column_offset
            if 0 <= row < raster.shape[0] and 0 <= column < raster.shape[1]:
                diagonal[i] += 1
                if np.isnan(raster[row, column]):
                    neighbours[i, side], weights[i, side] = index_map[row, column], 1
                else:
                    rhs[i] += raster[row, column]
    return neighbours, weights, diagonal, rhs


@jit
def _merge_cells(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Index the distinct cells. Return each input's index, and each index's row and column."""
    index_map = np.zeros((rows.max() + 1, columns.max() + 1), np.uint32)
    for i in range(len(rows)):
        index_map[rows[i], columns[i]] = 1
    merged_rows, merged_columns = np.nonzero(index_map)
    for i in range(len(merged_rows)):
        index_map[merged_rows[i], merged_columns[i]] = i
    parent = np.full(len(rows) + 1, len(merged_rows), np.uint32)
    for i in range(len(rows)):
        parent[i] = index_map[rows[i], columns[i]]
    return parent, merged_rows, merged_columns


@jit
def _restrict_system(fine: _System, parent: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    neighbours, weights = np.full((count, 4), count, np.uint32), np.zeros((count, 4), np.float32)
    diagonal = np.zeros(count)
    for i in range(len(fine.diagonal)):
        diagonal[parent[i]] += fine.diagonal[i]
        for side in range(4):
            other = parent[fine.neighbours[i, side]]
            if other == parent[i]:
                diagonal[other] -= fine.weights[i, side]
            elif other < count:
                neighbours[parent[i], side] = other
                weights[parent[i], side] += fine.weights[i, side]
    return neighbours, weights, diagonal


@jit_inline
def _sum_neighbours(system: _System, x: np.ndarray, i: int) -> float:
    weights, indices = system.weights, system.neighbours
    vertical = weights[i, 0] * x[indices[i, 0]] + weights[i, 1] * x[indices[i, 1]]
    return vertical + weights[i, 2] * x[indices[i, 2]] + weights[i, 3] * x[indices[i, 3]]


@jit
def _relax_and_restrict(system: _System, rhs: np.ndarray, parent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run one Gauss-Seidel sweep from zero. Return the solution and its residual on the coarse grid."""
    x, coarse = np.zeros(len(rhs)), np.zeros(parent[-1] + 1)
    for i in range(len(system.diagonal)):
        x[i] = (rhs[i] + _sum_neighbours(system, x, i)) * (1 / system.diagonal[i])
    for i in range(len(system.diagonal)):
        coarse[parent[i]] += rhs[i] + _sum_neighbours(system, x, i) - system.diagonal[i] * x[i]
    return x, coarse


@jit
def _prolong_and_relax(system: _System, rhs: np.ndarray, parent: np.ndarray, x: np.ndarray, coarse: np.ndarray) -> None:
    for i in range(len(system.diagonal)):
        x[i] += OVERCORRECTION * coarse[parent[i]]
    for i in range(len(system.diagonal) - 1, -1, -1):  # backwards, which keeps the cycle symmetric
        x[i] = (rhs[i] + _sum_neighbours(system, x, i)) * (1 / system.diagonal[i])


def _run_v_cycle(systems: list[_System], parents: list[np.ndarray], rhs: np.ndarray) -> np.ndarray:
    if not parents:
        return rhs / systems[0].diagonal[0]
    x, coarse = _relax_and_restrict(systems[0], rhs, parents[0])
    _prolong_and_relax(systems[0], rhs, parents[0], x, _run_v_cycle(systems[1:], parents[1:], coarse))
    return x


@jit
def _update_solution(
    system: _System, x: np.ndarray, residual: np.ndarray, direction: np.ndarray, z: np.ndarray, old_norm: float
) -> tuple[float, float]:
    """Take one step in place, given the preconditioned residual `z`. Return residual . z and the largest update."""
    count = len(system.diagonal)
    norm = curvature = max_component = 0.0
    for i in range(count):
        norm += residual[i] * z[i]
    if norm == 0:
        return 0.0, 0.0
    for i in range(count):
        direction[i] = z[i] + norm / old_norm * direction[i]
    product = z  # reuses the buffer
    for i in range(count):
        product[i] = system.diagonal[i] * direction[i] - _sum_neighbours(system, direction, i)
        curvature += direction[i] * product[i]
    for i in range(count):
        x[i] += norm / curvature * direction[i]
        residual[i] -= norm / curvature * product[i]
        max_component = max(max_component, abs(direction[i]))
    return norm, max_component * norm / curvature


def _solve_conjugate_gradients(systems: list[_System], parents: list[np.ndarray], residual: np.ndarray) -> np.ndarray:
    x, direction = np.zeros_like(residual), np.zeros_like(residual)
    norm, max_update = 1.0, np.inf
    while max_update > TOLERANCE:
        z = _run_v_cycle(systems, parents, residual)
        norm, max_update = _update_solution(systems[0], x, residual, direction, z, norm)
    return x
