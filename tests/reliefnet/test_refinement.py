"""Tests of ReliefNet's graph refinement, against brute force and analytic cases."""

import numpy as np
import pytest
import torch

from opengf_lib.datasets.simulator import simulate
from opengf_lib.methods import classify, load_weights
from opengf_lib.paths import WEIGHTS
from opengf_lib.reliefnet import anchor_graph, anchors, model
from opengf_lib.reliefnet.context import CONTEXT_FEATURES
from opengf_lib.reliefnet.features import CELL_FEATURES
from opengf_lib.reliefnet.model import ReliefNet
from opengf_lib.study.trainer import Trainer
from opengf_lib.training import loop


def make_anchors(heights):
    """Return the anchors of one crop, each at the centre of its cell."""
    return np.dstack([0 * heights + 0.5, 0 * heights + 0.5, heights]).astype(np.float32)[None]


@pytest.mark.parametrize("occupancy", [0.02, 0.3, 1])
def test_find_neighbours_selects_by_distance_rank_within_each_crop(occupancy):
    rng = np.random.default_rng(0)
    raster, logits = rng.random((2, 24, 30, 3), np.float32), rng.normal(0, 5, (2, 24, 30)).astype(np.float32)
    raster[rng.random(logits.shape) >= occupancy] = np.nan
    node_cells, neighbours = anchor_graph._find_neighbours(raster, logits)
    cells = np.argwhere(~np.isnan(raster[..., 2]))
    receivers = np.column_stack(np.unravel_index(node_cells[: len(neighbours)], logits.shape))
    np.testing.assert_array_equal(receivers, cells[abs(logits[tuple(cells.T)]) < anchor_graph.CONFIDENT_LOGIT])
    assert len(set(node_cells)) == len(node_cells)
    for cell, senders in zip(receivers, neighbours, strict=True):
        distances = np.sort(np.linalg.norm(cells[cells[:, 0] == cell[0]] - cell, axis=1))
        distances = np.r_[distances[distances <= anchors.SEARCH_RADIUS], np.zeros(max(anchor_graph.NEIGHBOUR_RANKS))]
        sender_cells = np.column_stack(np.unravel_index(node_cells[senders], logits.shape))
        assert (sender_cells[:, 0] == cell[0]).all()
        np.testing.assert_allclose(np.linalg.norm(sender_cells - cell, axis=1), distances[anchor_graph.NEIGHBOUR_RANKS])


def test_compute_edge_features_has_no_residual_on_a_plane():
    raster, logits = make_anchors(0.5 * np.mgrid[:21, :21][1]), np.full((1, 21, 21), 9, np.float32)
    logits[0, 10, 10] = 0
    node_cells, neighbours = anchor_graph._find_neighbours(raster, logits)
    planes = anchors.fit_planes(raster, np.ones_like(logits), node_cells)
    (edges,) = anchor_graph._compute_edge_features(raster, planes, node_cells, neighbours)
    dx = node_cells[neighbours[0]] % 21 - 10
    np.testing.assert_allclose(edges[:, 0], 0.5 * dx)
    np.testing.assert_allclose(edges[:, 3:6], 0, atol=0.08)
    length = np.hypot(dx, node_cells[neighbours[0]] // 21 - 10)
    np.testing.assert_allclose(edges[:, 6], dx / (length + 0.1), atol=0.05)  # the cosine to the gradient


def test_propagate_scores_is_attenuated_by_a_wall():
    column = np.mgrid[:9, :30][1]
    raster = make_anchors(2.0 * (column >= 20))
    logits = np.select([column < 10, column < 20], [9, 0], -9).astype(np.float32)[None]
    node_cells, neighbours = anchor_graph._find_neighbours(raster, logits)
    planes = anchors.fit_planes(raster, np.ones_like(logits), node_cells)
    edges = anchor_graph._compute_edge_features(raster, planes, node_cells, neighbours)
    scores = anchor_graph._propagate_scores(np.sign(logits.ravel()[node_cells]), neighbours, edges, 0.15)[
        : len(neighbours)
    ]
    assert (scores[:, 0] >= 0).all()
    # Five to ten level edges from confident ground cost 0.02 each; the edge over the wall costs 0.52.
    _, minimum, maximum = scores[node_cells[: len(scores)] % 30 == 19].T
    assert minimum == pytest.approx(-0.48, abs=1e-5)
    assert maximum == pytest.approx(0.85, abs=0.051)


@pytest.mark.parametrize("uncertain_count", [0, 1, 40])
def test_forward_refines_only_uncertain_anchors(uncertain_count, monkeypatch):
    torch.manual_seed(0)
    network = ReliefNet(0.25, refinement=True)
    torch.nn.init.normal_(network.refinement.output_projection.weight)
    raster = make_anchors(np.random.default_rng(0).random((8, 8)))
    logits = np.where(np.arange(64) < uncertain_count, 0, 9).astype(np.float32).reshape(1, 8, 8)
    monkeypatch.setattr(model, "build_anchor_graph", lambda *_: anchor_graph.build_anchor_graph(raster, logits))
    batch = {
        "anchors": torch.from_numpy(raster),
        "surface": torch.from_numpy(raster[..., 2:]),
        "cells": torch.rand(1, 8, 8, len(CELL_FEATURES)),
        "context": torch.rand(1, 2, 2, len(CONTEXT_FEATURES)),
        "points": torch.ones(1, 1, 3, dtype=torch.float64),
        "symmetry_index": torch.tensor(0),
    }
    refined, _, unrefined = network(batch)[1:].unbind(dim=1)
    np.testing.assert_array_equal(abs(refined - unrefined) > 1e-6, logits.ravel() == 0)
    refined.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in network.refinement.parameters())


@pytest.mark.parametrize(("rate_scale", "is_unchanged"), [(0, True), (3, False)])
def test_graph_refinement_is_initialised_to_the_identity(rate_scale, is_unchanged, house):
    unrefined = load_weights("reliefnet", WEIGHTS / "reliefnet_first_stage.safetensors")
    schedule = loop.Schedule(3, 1, 0, 1, 1, rate_scale=rate_scale, hard_scene_fraction=1)
    refined = Trainer().train(ReliefNet, {"refinement": True}, [house], [house], schedule, start=unrefined).network
    xyz = simulate("S4", 80, 2, seed=4).xyz
    assert np.array_equal(classify(xyz, refined), classify(xyz, unrefined)) == is_unchanged
    assert bool(refined.refinement.output_projection.weight.any()) != is_unchanged
