"""The base classes of all networks. A network provides its sampler, loss, optimizer and predictor."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opengf_lib.cloud import PointCloud
from opengf_lib.errors import InputError, require_between
from opengf_lib.geometry.kdtree import BlockKDTree, query_large_knn
from opengf_lib.models.layers import cache_folded_weights
from opengf_lib.training.crops import CropSampler
from opengf_lib.training.devices import Batch, choose_device
from opengf_lib.training.inference import predict_by_voting
from opengf_lib.training.loop import Schedule
from opengf_lib.training.samplers import Sampler


class Network(nn.Module):
    """A trainable network. `settings` holds the constructor's arguments, from which a checkpoint rebuilds it."""

    # With data augmentation, later weights are kept unless their validation OA is this many points below the best.
    validation_tolerance = 0.0

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings

    def build_sampler(self, clouds: Sequence[PointCloud], schedule: Schedule | None) -> Sampler:
        """Return the sampler of `clouds`: for training with a `schedule`, for validation with None."""
        raise NotImplementedError

    def compute_loss(self, logits: Tensor, labels: Tensor, class_fractions: Tensor) -> Tensor:
        """Return the training loss. `class_fractions` holds each class's fraction of the training set."""
        return nn.functional.cross_entropy(logits, labels)

    def compute_correct_mask(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return True for each correctly labelled validation point."""
        return logits.argmax(dim=1) == labels

    def build_optimizer(self, parameters: Iterator[nn.Parameter]) -> torch.optim.Optimizer:
        """Return the optimizer. The loop sets its learning rate from `get_learning_rate` at each step."""
        return torch.optim.Adam(parameters)

    def get_learning_rate(self, progress: float) -> float:
        """Return the learning rate after the fraction `progress` of the steps."""
        return 0.001

    def list_averaged_steps(self, step_count: int) -> Sequence[int]:
        """Return the steps whose weights are averaged into the final ones. Unless empty, they end with the last."""
        return ()

    def validate_options(self, **options: Any) -> None:
        """Raise InputError for a value that `predict_mask` would reject, without running the network."""
        choose_device(options.get("device", "auto"))

    def predict_mask(self, xyz: np.ndarray, query_mask: np.ndarray, *, device: str = "auto") -> np.ndarray:
        """Return the ground mask of `xyz`. Points outside `query_mask` are context, and their labels are undefined."""
        raise InputError(f"method must be a network that labels ground, and a {type(self).__name__} does not.")


class PointNetwork(Network):
    """A network that labels the points of a crop. Subclass it and implement `forward`.

    `forward` takes the result of `collate_crops` and returns logits of shape (points, 2), non-ground first.
    The other methods are defaults: override those that the network's paper specifies.

    Parameters
    ----------
    grid : float
        Voxel size for subsampling, in metres.
    crop_points : int
        Maximum number of points in a crop.
    **settings
        The subclass's other constructor arguments, which a checkpoint needs to rebuild it.
    """

    scale_jitter = 0.2  # training scales each axis of a crop by up to this fraction
    centre_jitter = 0.35  # standard deviation of a training crop's centre, in metres
    random_flip = True
    synthetic_roofs = True  # added with the schedule's `augmentation_probability`
    validation_tolerance = 0.3  # validation crops have no synthetic roofs, so they do not measure progress on those
    stateless = False  # True if `forward` mutates nothing in evaluation mode, so that threads may call it concurrently

    def __init__(self, grid: float = 1.0, crop_points: int = 65_536, **settings: Any) -> None:
        require_between(0.01, 100, grid=grid)
        require_between(1024, 2**22, integer=True, crop_points=crop_points)
        super().__init__(grid=float(grid), crop_points=crop_points, **settings)
        self.grid = grid
        self.crop_points = crop_points

    def query_crop(self, tree: BlockKDTree, centre: np.ndarray) -> np.ndarray:
        """Return the indices of the crop around `centre`. The caller keeps a random `crop_points` of them at most."""
        return query_large_knn(tree, centre, self.crop_points)

    def collate_crops(self, crops: list[np.ndarray]) -> Batch:
        """Convert centred, shuffled crops to the input of `forward`. It gets no labels, and runs on worker threads."""
        return {"xyz": torch.from_numpy(np.concatenate(crops))}

    def build_sampler(self, clouds: Sequence[PointCloud], schedule: Schedule | None) -> Sampler:
        if schedule is None:
            return CropSampler(clouds, self)
        return CropSampler(clouds, self, schedule.seed, schedule.augmentation_probability)

    def validate_options(self, **options: Any) -> None:
        super().validate_options(**options)
        if "coverage" in options:
            require_between(0.01, 100, coverage=options["coverage"])

    def predict_mask(
        self, xyz: np.ndarray, query_mask: np.ndarray, *, coverage: float = 0.1, device: str = "auto"
    ) -> np.ndarray:
        """Label all points. `coverage` is the minimum sum of a point's vote weights; RandLA-Net's code uses 3.5."""
        self.validate_options(coverage=coverage)
        target = choose_device(device)
        with cache_folded_weights(self.to(target).eval()):
            return predict_by_voting(self, xyz, coverage, target)
