"""The graph that connects the U-Net's uncertain anchors to their nearest neighbours, and its features.

A raster blurs adjacency between anchors. On a graph, the edge of a terrace is level with the terrain behind it.
"""

import numpy as np

from opengf_lib.geometry.jit import jit
from opengf_lib.reliefnet.anchors import (
    HEIGHT,
    NEIGHBOUR_OFFSETS,
    PLANE_SUPPORT,
    RADIUS,
    RESIDUAL,
    SLOPE_X,
    SLOPE_Y,
    compute_ground_weights,
    fit_planes,
)
from opengf_lib.reliefnet.compression import compress_heights, compress_heights_inplace

CONFIDENT_LOGIT = 3.5  # an anchor with a larger absolute logit is not refined
NEIGHBOUR_RANKS = np.array([1, 2, 3, 4, 6, 9, 16, 30])  # by distance; each half is pooled separately
PROPAGATION_NEIGHBOURS = 6  # scores propagate over the edges to this many of the nearest neighbours
PROPAGATION_SCALES = (0.15, 0.45)  # metres of height difference that attenuate an edge: a strict and a lenient scale
PROPAGATION_STEPS = 20
EDGE_FEATURES = 10
NODE_FEATURES = 2 + 3 * len(PLANE_SUPPORT) + 3 * len(PROPAGATION_SCALES)


def build_anchor_graph(anchors: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the nodes' flat cell indices, the edges' sender nodes, the node features and the edge features.

    The arguments are indexed [crop, row, column]. The uncertain nodes come first.
    Edges are ordered by neighbour rank, then by receiving node.
    """
    node_cells, neighbours = _find_neighbours(anchors, logits)
    planes = fit_planes(anchors, compute_ground_weights(logits, anchors), node_cells)
    edges = _compute_edge_features(anchors, planes, node_cells, neighbours)
    scores = np.tanh(logits.ravel()[node_cells] / CONFIDENT_LOGIT)
    nodes = [
        scores,
        np.tanh(4 * scores),
        compress_heights(planes[..., HEIGHT].clip(-50, 50)),
        compress_heights(planes[..., RESIDUAL]),
        planes[..., RADIUS] / 5 - 0.5,
        *(_propagate_scores(scores, neighbours, edges, scale) for scale in PROPAGATION_SCALES),
    ]
    edges = 2 * compress_heights_inplace(edges.transpose(1, 0, 2).copy(), 50.0)
    return node_cells, neighbours.T.ravel(), np.column_stack(nodes), edges


def _find_neighbours(anchors: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat cell indices of the nodes, and the node indices of each uncertain node's neighbours.

    The nodes are the uncertain anchors, then their confident neighbours. A missing neighbour becomes a self-loop.
    """
    occupied = ~np.isnan(anchors[..., 2]).ravel()
    uncertain = np.flatnonzero(occupied & (np.abs(logits.ravel()) < CONFIDENT_LOGIT))
    node_cells = np.empty(logits.size, np.intp)
    node_cells[: len(uncertain)] = uncertain
    cell_nodes = np.full(logits.size, -1, np.intp)
    cell_nodes[uncertain] = np.arange(len(uncertain))
    neighbours = np.arange(len(uncertain)).repeat(len(NEIGHBOUR_RANKS)).reshape(-1, len(NEIGHBOUR_RANKS))
    node_count = _fill_neighbours(occupied, *logits.shape[1:], node_cells, cell_nodes, neighbours)
    return node_cells[:node_count], neighbours


@jit
def _fill_neighbours(
    occupied: np.ndarray,
    rows: int,
    columns: int,
    node_cells: np.ndarray,
    cell_nodes: np.ndarray,
    neighbours: np.ndarray,
) -> int:
    """Fill `neighbours`, appending a node for each confident anchor at its first use. Return the node count."""
    node_count = len(neighbours)
    for node, cell in enumerate(node_cells[:node_count]):
        row, column = cell // columns % rows, cell % columns
        rank = neighbour_count = 0
        for k in range(len(NEIGHBOUR_OFFSETS)):
            dy, dx = NEIGHBOUR_OFFSETS[k, 0], NEIGHBOUR_OFFSETS[k, 1]
            other = cell + dy * columns + dx
            if 0 <= row + dy < rows and 0 <= column + dx < columns and occupied[other]:
                rank += 1
                if rank == NEIGHBOUR_RANKS[neighbour_count]:
                    if cell_nodes[other] < 0:
                        node_cells[node_count], cell_nodes[other] = other, node_count
                        node_count += 1
                    neighbours[node, neighbour_count] = cell_nodes[other]
                    neighbour_count += 1
                    if neighbour_count == len(NEIGHBOUR_RANKS):
                        break
    return node_count


@jit
def _compute_edge_features(
    anchors: np.ndarray, planes: np.ndarray, node_cells: np.ndarray, neighbours: np.ndarray
) -> np.ndarray:
    """Return each edge's geometry relative to the ground `planes` of the nodes at both of its ends."""
    _, rows, columns, _ = anchors.shape
    xyz = np.empty((len(node_cells), 3))
    for node, cell in enumerate(node_cells):
        crop, row, column = cell // (rows * columns), cell // columns % rows, cell % columns
        anchor = anchors[crop, row, column]
        xyz[node, 0], xyz[node, 1], xyz[node, 2] = column + anchor[0], row + anchor[1], anchor[2]
    edges = np.zeros((*neighbours.shape, EDGE_FEATURES), np.float32)
    for (node, k), other in np.ndenumerate(neighbours):
        if other == node:
            continue
        x, y, z = xyz[other, 0] - xyz[node, 0], xyz[other, 1] - xyz[node, 1], xyz[other, 2] - xyz[node, 2]
        length = np.sqrt(x * x + y * y)
        slope_x, slope_y = planes[node, 1, SLOPE_X], planes[node, 1, SLOPE_Y]
        slope = np.sqrt(slope_x**2 + slope_y**2) + 0.02
        other_x, other_y = planes[other, 1, SLOPE_X], planes[other, 1, SLOPE_Y]
        other_slope = np.sqrt(other_x**2 + other_y**2) + 0.05
        edges[node, k, 0] = z
        edges[node, k, 1] = length / 2 - 1
        edges[node, k, 2] = z / (length + 0.3)
        edges[node, k, 3] = z - slope_x * x - slope_y * y
        edges[node, k, 4] = z - other_x * x - other_y * y
        edges[node, k, 5] = z + planes[other, 0, HEIGHT] - planes[other, 0, SLOPE_X] * x - planes[other, 0, SLOPE_Y] * y
        # Directions are relative to the gradient, which makes them invariant to the raster's orientation.
        edges[node, k, 6] = (slope_x * x + slope_y * y) / (slope * (length + 0.1))
        edges[node, k, 7] = abs(slope_y * x - slope_x * y) / (slope * (length + 0.1))
        edges[node, k, 8] = (slope_x * other_x + slope_y * other_y) / (slope * other_slope)
        edges[node, k, 9] = 1
    return edges


@jit
def _propagate_scores(scores: np.ndarray, neighbours: np.ndarray, edges: np.ndarray, scale: float) -> np.ndarray:
    """Propagate `scores` over smooth edges. Return each node's diffused mean, min-plus minimum and max-plus maximum."""
    near_edges = edges[:, :PROPAGATION_NEIGHBOURS]
    weights = np.exp(-np.square(near_edges[:, :, 0] / (scale * (1.4 + 0.8 * near_edges[:, :, 1])))).astype(np.float32)
    costs = (0.02 + 0.5 * np.square(1 - weights)).astype(np.float32)
    current = np.stack((scores, scores, scores), axis=1)
    previous = current.copy()
    for _ in range(PROPAGATION_STEPS):
        current, previous = previous, current
        for node in range(len(neighbours)):
            total_weight = np.float32(0.3)
            total = total_weight * previous[node, 0]
            minimum, maximum = previous[node, 1], previous[node, 2]
            for k in range(PROPAGATION_NEIGHBOURS):
                other = neighbours[node, k]
                total += weights[node, k] * previous[other, 0]
                total_weight += weights[node, k]
                minimum = min(minimum, previous[other, 1] + costs[node, k])
                maximum = max(maximum, previous[other, 2] - costs[node, k])
            current[node, 0], current[node, 1], current[node, 2] = total / total_weight, minimum, maximum
    return current
