"""Tests of ReliefNet's input features, against brute force and analytic cases."""

import numpy as np
import pytest
from clouds import MAP_OFFSET, make_house
from scipy import ndimage

from opengf_lib.datasets.simulator import simulate
from opengf_lib.geometry.morphology import build_disk, compute_masked_opening
from opengf_lib.reliefnet import anchors, context
from opengf_lib.reliefnet.compression import compress_heights, compress_heights_inplace
from opengf_lib.reliefnet.features import CELL_FEATURES, compute_point_features
from opengf_lib.reliefnet.windows import RasterisedCloud, Window


def get_channels(window, kind):
    names, raster = {
        "cells": (CELL_FEATURES, window.cells.features),
        "context": (context.CONTEXT_FEATURES, window.context),
    }[kind]
    return dict(zip(names, raster.transpose(2, 0, 1), strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_rasterise_anchors_selects_the_lowest_points_in_any_order(seed):
    xyz = np.random.default_rng(seed).uniform(0, [7, 5, 0.4], (90, 3)).round(1).clip(max=[6.9, 4.9, 1])  # with ties
    expected = np.full((5, 7, 3), np.nan)
    for x, y, z in sorted(xyz.tolist(), key=lambda point: (point[2], point[0], point[1]), reverse=True):
        expected[int(y), int(x)] = x % 1, y % 1, z
    for points in (xyz, xyz[::-1].copy()):
        np.testing.assert_allclose(anchors.rasterise_anchors(points, 5, 7), expected, atol=1e-6)


def test_find_nearest_occupied_matches_the_distance_transform():
    values = np.where(np.random.default_rng(0).random((30, 40)) < 0.01, np.float32(1), np.float32("nan"))
    nearest, distance = anchors.find_nearest_occupied(values, 5)
    expected = ndimage.distance_transform_edt(np.isnan(values))
    np.testing.assert_array_equal(nearest >= 0, expected <= 5)
    np.testing.assert_allclose(distance[nearest >= 0], expected[nearest >= 0], atol=1e-6)
    assert (values.flat[nearest[nearest >= 0]] == 1).all()


def test_compute_masked_opening_ignores_nan_cells():
    rng = np.random.default_rng(0)
    raster = np.where(rng.random((12, 15)) < 0.5, rng.normal(size=(12, 15)), np.nan).astype(np.float32)
    cells, heights = np.argwhere(~np.isnan(raster)), raster[~np.isnan(raster)]
    near = np.square(cells[:, None] - cells).sum(axis=2) <= 9
    eroded = np.where(near, heights, np.inf).min(axis=1)
    expected = np.where(near, eroded, -np.inf).max(axis=1)
    np.testing.assert_array_equal(compute_masked_opening(raster, build_disk(3))[tuple(cells.T)], expected)


def test_fit_planes_excludes_the_centre_cell_and_zero_weights():
    xy = np.random.default_rng(0).uniform(0, 15, (2000, 2))
    raster = anchors.rasterise_anchors(np.c_[xy, 0.6 * xy[:, 0] - 0.3 * xy[:, 1]], 15, 15)
    weights = np.ones((15, 15), np.float32)
    raster[7, 7, 2] += 0.4
    raster[7, 8, 2], weights[7, 8] = 30, 0
    (planes,) = anchors.fit_planes(raster, weights, np.array([7 * 15 + 7]))
    np.testing.assert_allclose(
        planes[2, [anchors.HEIGHT, anchors.SLOPE_X, anchors.SLOPE_Y]], [-0.4, 0.6, -0.3], atol=0.01
    )
    assert planes[2, anchors.RESIDUAL] < 0.02


@pytest.mark.parametrize("occupancy", [0.01, 0.3, 1])
def test_fit_planes_matches_ridge_regression_within_each_crop(occupancy):
    rng = np.random.default_rng(0)
    raster = rng.random((2, 24, 27, 3), np.float32)
    weights = rng.uniform(0.04, 1, raster.shape[:3]).astype(np.float32) * (rng.random(raster.shape[:3]) < occupancy)
    cell_indices = np.r_[12 * 27 + 13, rng.choice(weights.size, 70)]  # the first is an interior cell
    for index, planes in zip(cell_indices, anchors.fit_planes(raster, weights, cell_indices), strict=True):
        crop, *cell = np.unravel_index(index, weights.shape)
        neighbours = cell + anchors.NEIGHBOUR_OFFSETS
        rows, columns = neighbours[((neighbours >= 0) & (neighbours < weights.shape[1:])).all(axis=1)].T
        shifts = np.c_[columns - cell[1], rows - cell[0], 0 * rows]
        x, y, z = (raster[crop, rows, columns] + shifts - raster[crop, *cell]).T
        support = weights[crop, rows, columns].astype(float)
        for plane, min_support in zip(planes, anchors.PLANE_SUPPORT, strict=True):
            w = support * (support.cumsum() - support < min_support) / (1 + x * x + y * y)
            w /= w.sum() + 1e-12
            design = np.c_[np.ones_like(x), x, y]
            normal_matrix = design.T * w @ design + np.diag([1e-12, anchors.RIDGE, anchors.RIDGE])
            np.testing.assert_allclose(plane[:3], np.linalg.solve(normal_matrix, design.T * w @ z), atol=1e-4)
            assert plane[anchors.SUPPORT] == pytest.approx(min(support.sum() / min_support, 1), abs=1e-6)


def test_compress_heights_inplace_clips_and_zeroes_nan():
    metres = np.tile(np.array([0, 0.85, -15.85, np.nan, 1e4, -np.inf], np.float32), (9, 1))
    assert compress_heights_inplace(metres, 80.85) is metres
    np.testing.assert_allclose(metres, [[0, 0.85, -15.85 / 8, 0, 80.85 / 27, -80.85 / 27]] * 9, rtol=1e-6)


def test_compute_cell_features_matches_the_channel_names():
    x, y = np.mgrid[0.5:60, 0.5:60].reshape(2, -1)
    xyz = np.c_[x, y, 0.5 * x + 6 * ((x == 30.5) & (y == 30.5))]
    features = get_channels(
        RasterisedCloud(np.r_[xyz, [[30.6, 30.5, 21.45], [30.7, 30.5, 25.25]]]).compute_features(), "cells"
    )
    expected = {"near data": 1, "low noise": 0, "points": 2 / 8, "top point": 4, "mean point": 1.4}
    expected |= {"fraction of high points": 1 / 3, "mean low point": 0.1, "above the opening of radius 1": 5.5}
    expected |= {"spacing of all anchors": 5**0.5 / 5 - 1, "spacing of low anchors": 2**0.5 / 5 - 1}
    for kind in ("all anchors", "low anchors"):
        expected |= {f"slope of {kind}": 0.5, f"above plane 3 of {kind}": 6, f"scatter around plane 3 of {kind}": 0}
    for name, metres in expected.items():
        assert features[name][30, 30] == pytest.approx(compress_heights(metres), abs=0.04), name


def test_compute_point_features_measures_height_above_sloping_ground():
    xy = np.random.default_rng(0).uniform(0, 16, (3000, 2))
    xyz = np.r_[np.c_[xy, 0.8 * xy[:, 0]], [[8.9, 8.5, 0.8 * 8.9 + 0.25]]]
    features = compute_point_features(xyz, anchors.rasterise_anchors(xyz, 16, 16), np.ones((16, 16), np.float32))
    assert features[-1, 0] > 0.75
    assert features[-1, 4] == pytest.approx(0.25, abs=0.02)
    assert abs(features[:-1, 4]).max() < 0.06


@pytest.mark.parametrize("count", range(1, 6))
def test_compute_median_matches_numpy(count):
    for values in np.random.default_rng(count).integers(-3, 4, (40, count)) / 3:
        assert context._compute_median(values) == np.median(values)


def test_compute_context_features_distinguishes_roof_hill_and_terrace():
    def compute_drops(xyz):
        channels = get_channels(RasterisedCloud(xyz).compute_features(Window(144, 152, 144, 152)), "context")
        return [channels[f"drop of ray {rank}"][0, 0] for rank in range(1, 9)]

    hall, field = (make_house(300, 1, roof=200, height=height, slope=0.1).xyz for height in (10, 0))
    expected_drop = compress_heights(10 / 4)
    np.testing.assert_allclose(compute_drops(hall), expected_drop, atol=0.06)
    hill = field + np.outer(40 * np.exp(-np.square(field[:, :2] - 150).sum(axis=1) / 80**2), [0, 0, 1])
    np.testing.assert_array_equal(compute_drops(hill), 0)
    terrace = field + np.outer(field[:, 0] > 50, [0, 0, 10])
    np.testing.assert_allclose(compute_drops(terrace), [0] * 5 + [expected_drop] * 3, atol=0.04)


def test_features_are_invariant_to_translation_point_order_and_window():
    xyz = simulate("S5", 160, 2, outliers=0.002).xyz + 0.0004  # no point on a cell boundary
    full = RasterisedCloud(xyz).compute_features()
    translated = RasterisedCloud(xyz[::-1] + MAP_OFFSET + [0, 0, 3000]).compute_features()
    cropped = RasterisedCloud(xyz).compute_features(Window(0, 96, 0, 160))
    assert np.mean(abs(translated.cells.features - full.cells.features) < 0.02) > 0.9995
    np.testing.assert_allclose(translated.context, full.context, atol=0.01)
    np.testing.assert_array_equal(cropped.cells.features[:48], full.cells.features[:48])
    np.testing.assert_array_equal(cropped.context, full.context[:24])


def test_compute_cell_features_excludes_low_outliers_from_the_openings(house):
    clean, noisy = (
        get_channels(RasterisedCloud(xyz).compute_features(), "cells")
        for xyz in (house.xyz, np.r_[house.xyz, [[20.5, 20.5, 70]]])
    )
    assert np.argwhere(noisy["low noise"] * noisy["occupied"]).tolist() == [[20, 20]]
    changed = abs(noisy["above the opening of radius 16"] - clean["above the opening of radius 16"]) > 0.1
    assert np.argwhere(changed * noisy["occupied"]).tolist() == [[20, 20]]
