import numpy as np
import pytest

from opengf_lib.errors import InputError
from opengf_lib.metrics import (
    Reference,
    compute_class_scores,
    compute_confusion_matrix,
    compute_point_scores,
    merge_vegetation_classes,
)
from opengf_lib.terrain import height_above_ground


def test_compute_point_scores_matches_a_known_confusion_matrix():
    counts = [50, 10, 5, 35]  # true positives, false negatives, false positives, true negatives
    scores = compute_point_scores(
        np.repeat([True, False, True, False], counts), np.repeat([True, True, False, False], counts)
    )
    expected = {"oa": 85, "total_error": 15, "iou1": 70, "iou2": 76.923, "type_1": 16.667, "type_2": 12.5}
    assert scores == pytest.approx(expected | {"f1": 86.957, "kappa": 69.388}, abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_compute_point_scores_satisfies_f1_and_iou_identities(seed):
    rng = np.random.default_rng(seed)
    rates = {name: value / 100 for name, value in compute_point_scores(*(rng.random((2, 500)) < rng.random())).items()}
    assert rates["f1"] == pytest.approx(2 * rates["iou2"] / (1 + rates["iou2"]))
    assert 1 / (1 - rates["oa"]) == pytest.approx(1 / (1 - rates["iou1"]) + 1 / (1 - rates["iou2"]) - 1)


def test_compute_point_scores_returns_nan_for_zero_denominators():
    scores = compute_point_scores(np.ones(4, bool), np.ones(4, bool))
    assert [name for name, value in scores.items() if np.isnan(value)] == ["iou1", "type_2", "kappa"]


def test_compute_point_scores_rejects_integer_labels():
    with pytest.raises(InputError, match="must be boolean masks"):
        compute_point_scores(np.array([1, 2]), np.array([True, False]))


@pytest.fixture
def layers():
    """Three copies of a horizontal lattice: the ground, grass 0.1 m above it, and a deck 3 m above it."""
    xy = np.mgrid[:11, :11].reshape(2, -1).T
    xyz = np.concatenate([np.column_stack([xy, np.full(121, z)]) for z in (0, 0.1, 3)])
    return xyz, Reference(xyz, xyz[:, 2] == 0)


def test_scores_excludes_only_near_ground_points_from_clear_error(layers):
    xyz, reference = layers
    with_grass, with_all = reference.scores(xyz[:, 2] < 1), reference.scores(xyz[:, 2] < 9)
    assert (with_grass["total_error"], with_grass["clear_error"]) == pytest.approx((100 / 3, 0))
    assert with_all["clear_error"] == 50


def test_scores_reports_a_vertical_offset_as_dtm_error(layers):
    xyz, reference = layers
    scores = reference.scores(xyz[:, 2] == 3)
    assert (scores["rmse"], scores["p95"]) == pytest.approx((3, 3))


def test_compute_dtm_errors_covers_the_reference_hull():
    x, y = np.mgrid[:11, :11].reshape(2, -1)
    errors = Reference(np.column_stack([x, y, x]).astype(float), x >= 0).compute_dtm_errors(x <= 5)
    assert len(errors) == 100
    assert errors.min() == pytest.approx(5 - 9.5)


def test_scores_returns_nan_rmse_without_predicted_ground(layers):
    xyz, reference = layers
    assert np.isnan(reference.scores(np.zeros(len(xyz), bool))["rmse"])


def test_height_above_ground_returns_the_roof_height(house):
    heights = height_above_ground(house.xyz, house.ground)
    np.testing.assert_allclose(heights, 6.0 * ~house.ground, atol=0.2)


def test_compute_class_scores_matches_hand_computed_values():
    names = ["ground", "low vegetation", "high vegetation", "car"]
    matrix = compute_confusion_matrix(np.uint8([0, 0, 1, 2, 2, 3]), np.uint8([0, 0, 0, 1, 2, 2]), 4)
    scores = compute_class_scores(matrix, names)
    assert [scores[f"f1 {name}"] for name in names] == pytest.approx([80, 0, 50, np.nan], nan_ok=True)
    assert [scores[f"iou {name}"] for name in names[:3]] == pytest.approx([200 / 3, 0, 100 / 3])
    assert (scores["oa"], scores["mean_f1"], scores["mean_iou"]) == pytest.approx((50, 130 / 3, 100 / 3))
    merged, merged_names = merge_vegetation_classes(matrix, names)
    assert (merged.tolist(), merged_names) == ([[2, 1, 0], [0, 2, 1], [0, 0, 0]], ["ground", "vegetation", "car"])
