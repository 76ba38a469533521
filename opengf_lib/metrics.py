"""Ground filter and multi-class scores. Rates are in percent, lengths in metres, and 0/0 is NaN."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from opengf_lib.errors import InputError, require_between
from opengf_lib.geometry.grid import Grid, build_aligned_grid, compute_bounds
from opengf_lib.geometry.subsample import compute_voxel_indices
from opengf_lib.terrain import Terrain

CLEAR_DISTANCE = 0.2  # metres: data producers disagree about the class of points this close to the ground
DTM_RESOLUTION = 1.0  # metres
MIN_BLOCKS_PER_SIDE = 4  # a bootstrap of fewer blocks gives no usable interval

# The label of each score in tables and figures.
SCORE_LABELS = {
    "oa": "OA (%)",
    "iou1": "IoU1 (%)",
    "iou2": "IoU2 (%)",
    "type_1": "Type I (%)",
    "type_2": "Type II (%)",
    "total_error": "total error (%)",
    "kappa": "kappa (%)",
    "f1": "F1 (%)",
    "mean_f1": "mean F1 (%)",
    "mean_iou": "mean IoU (%)",
    "merged_oa": "OA, vegetation as one (%)",
    "standardised_oa": "standardised OA (%)",
    "shared_oa": "OA, shared classes (%)",
    "shared_f1": "mean F1, shared classes (%)",
    "clear_error": "clear error (%)",
    "rmse": "terrain RMSE (m)",
    "p95": "terrain 95th percentile (m)",
}


def _to_percent(numerator: float, denominator: float) -> float:
    return 100 * numerator / denominator if denominator else np.nan


def compute_point_scores(predicted: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Score a ground mask against the reference.

    Parameters
    ----------
    predicted, reference : (n,) boolean masks, True for ground.

    Returns
    -------
    Percentages by name. `iou1` is of non-ground; `iou2` and `f1` are of ground. `type_1` is the false negative
    rate (rejected ground) and `type_2` the false positive rate (accepted objects).

    Raises
    ------
    InputError : if the masks are not boolean or differ in shape.

    >>> scores = compute_point_scores(np.array([True, True, False, False]), np.array([True, False, False, False]))
    >>> scores["oa"], scores["iou2"], scores["type_1"]
    (75.0, 50.0, 0.0)
    """
    predicted, reference = np.asarray(predicted), np.asarray(reference)
    if predicted.dtype != bool or reference.dtype != bool or predicted.shape != reference.shape:
        raise InputError(
            f"predicted and reference must be boolean masks of equal shape, not {predicted.dtype} {predicted.shape} "
            f"and {reference.dtype} {reference.shape}."
        )
    total = len(reference)
    reference_count, predicted_count = int(np.count_nonzero(reference)), int(np.count_nonzero(predicted))
    true_positives = int(np.count_nonzero(predicted & reference))
    false_negatives, false_positives = reference_count - true_positives, predicted_count - true_positives
    error_count = false_negatives + false_positives
    true_negatives = total - true_positives - error_count
    expected_agreement = reference_count * predicted_count + (total - reference_count) * (total - predicted_count)
    return {
        "oa": _to_percent(total - error_count, total),
        "iou1": _to_percent(true_negatives, true_negatives + error_count),
        "iou2": _to_percent(true_positives, true_positives + error_count),
        "type_1": _to_percent(false_negatives, reference_count),
        "type_2": _to_percent(false_positives, total - reference_count),
        "total_error": _to_percent(error_count, total),
        "kappa": _to_percent((total - error_count) * total - expected_agreement, total**2 - expected_agreement),
        "f1": _to_percent(2 * true_positives, 2 * true_positives + error_count),
    }


def compute_confusion_matrix(predicted: np.ndarray, reference: np.ndarray, classes: int) -> np.ndarray:
    """Return point counts by reference class (rows) and predicted class (columns)."""
    return np.bincount(reference.astype(np.int64) * classes + predicted, minlength=classes**2).reshape(classes, -1)


def compute_class_scores(matrix: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Return OA, per-class F1 and IoU, and their means over the classes in the reference, zeros included.

    Parameters
    ----------
    matrix : (k, k) point counts, one row per reference class
    names : k class names

    Examples
    --------
    >>> compute_class_scores(np.array([[3, 1], [0, 0]]), ["ground", "tree"])["mean_iou"]
    75.0
    """
    true_positives, support = matrix.diagonal(), matrix.sum(axis=1)
    totals = np.where(support > 0, support + matrix.sum(axis=0), np.nan)
    per_class = {"f1": 200 * true_positives / totals, "iou": 100 * true_positives / (totals - true_positives)}
    scores = {"oa": _to_percent(int(true_positives.sum()), int(support.sum()))}
    for metric, values in per_class.items():
        scores[f"mean_{metric}"] = float(values[support > 0].mean()) if support.any() else np.nan
    for metric, values in per_class.items():
        scores |= {f"{metric} {name}": float(values[index]) for index, name in enumerate(names)}
    return scores


def merge_vegetation_classes(matrix: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Return the confusion matrix and class names with low, medium and high vegetation merged."""
    groups = ["vegetation" if name.endswith(" vegetation") else name for name in names]
    merged_names = list(dict.fromkeys(groups))
    membership = np.equal.outer(merged_names, groups).astype(np.int64)
    return membership @ matrix @ membership.T, merged_names


class Reference:
    """The ground truth of a cloud. Its DTM is built once and reused for every prediction.

    Parameters
    ----------
    xyz : (n, 3) coordinates in metres.
    ground : (n,) boolean mask of the true ground points.
    """

    def __init__(self, xyz: np.ndarray, ground: np.ndarray) -> None:
        self.xyz, self.ground = xyz, ground
        self._latest_errors: tuple[bytes, np.ndarray] | None = None  # `scores` and `sum_blocks` share them

    @cached_property
    def _surface(self) -> tuple[np.ndarray, Grid, np.ndarray]:
        terrain = Terrain(self.xyz[self.ground])
        objects = self.xyz[~self.ground]
        clear = self.ground.copy()
        clear[~self.ground] = ~(abs(objects[:, 2] - terrain.interpolate_heights(objects)) <= CLEAR_DISTANCE)
        grid = build_aligned_grid(terrain.points, DTM_RESOLUTION)
        return clear, grid, terrain.to_raster(grid)

    @cached_property
    def _pixels(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres and the heights of the reference DTM's pixels."""
        _, grid, dtm = self._surface
        valid = ~np.isnan(dtm)
        return grid.compute_centres(*np.nonzero(valid)), dtm[valid]

    @property
    def clear_mask(self) -> np.ndarray:
        """The mask for clear error: all points except non-ground ones within `CLEAR_DISTANCE` of the TIN."""
        return self._surface[0] if self.ground.any() else np.ones(len(self.ground), bool)

    def compute_dtm_errors(self, predicted: np.ndarray) -> np.ndarray:
        """Return predicted minus reference DTM height on the 1 m pixels inside the reference ground's hull.

        Outside the predicted ground's hull its nearest point is used, so that false negatives hide no error.
        """
        bits = np.packbits(predicted).tobytes()
        latest = self._latest_errors
        if latest is None or latest[0] != bits:
            centres, heights = self._pixels
            errors = Terrain(self.xyz[predicted]).interpolate_heights(centres, extend=True) - heights
            latest = self._latest_errors = bits, errors
        return latest[1].copy()

    def sum_blocks(self, predicted: np.ndarray, block_size: float) -> dict[str, np.ndarray]:
        """Return, for each occupied block, the sums from which OA, clear error and terrain RMSE follow.

        The cloud is divided evenly into at least 4 x 4 blocks, whose sides are as near `block_size` metres as possible.
        """
        require_between(1, 1e6, block_size=block_size)
        centres = self._pixels[0] if self.ground.any() else np.empty((0, 2))
        squared_errors = np.full(len(centres), np.nan)
        if len(centres) and predicted.any():
            squared_errors = self.compute_dtm_errors(predicted) ** 2
        low, high = (bound[:2] for bound in compute_bounds(self.xyz))
        counts = np.maximum(np.round((high - low) / block_size), MIN_BLOCKS_PER_SIDE)
        positions = (np.concatenate([self.xyz[:, :2], centres[:, :2]]) - low) / (high - low + 1e-6) * counts
        indices = compute_voxel_indices(positions.clip(0, counts - 0.5), 1.0)
        count = partial(np.bincount, minlength=indices.max() + 1)
        point_blocks, pixel_blocks = np.split(indices, [len(self.xyz)])
        error_mask = predicted != self.ground
        return {
            "points": count(point_blocks),
            "errors": count(point_blocks[error_mask]),
            "clear_points": count(point_blocks[self.clear_mask]),
            "clear_errors": count(point_blocks[error_mask & self.clear_mask]),
            "pixels": count(pixel_blocks),
            "squared_error": count(pixel_blocks, squared_errors),
        }

    def scores(self, predicted: np.ndarray) -> dict[str, float]:
        """Score `predicted`, an (n,) boolean ground mask.

        Returns
        -------
        The scores of `compute_point_scores`; `clear_error`, the total error over `clear`, in percent; and `rmse` and
        `p95` of the absolute DTM error in metres, which are NaN without ground points.
        """
        scores = compute_point_scores(predicted, self.ground)
        clear = self.clear_mask
        scores["clear_error"] = compute_point_scores(predicted[clear], self.ground[clear])["total_error"]
        errors = abs(self.compute_dtm_errors(predicted)) if self.ground.any() and predicted.any() else np.empty(0)
        scores["rmse"] = float(np.sqrt(np.mean(errors**2))) if len(errors) else np.nan
        scores["p95"] = float(np.percentile(errors, 95)) if len(errors) else np.nan
        return scores
