"""KPConv, the rigid KP-FCNN (Thomas et al. 2019, "Flexible and deformable convolution for point clouds").

Shapes: N points of all crops, K neighbours, P kernel points, C channels.

It follows the TensorFlow reference, with a constant input feature. Departures: neighbours are capped at a
fixed count, not at a percentile of each dataset's; the learning rate decays 100-fold over a run of any length.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from opengf_lib.errors import require_between
from opengf_lib.geometry.grid_knn import query_knn
from opengf_lib.geometry.kdtree import BlockKDTree, query_radius
from opengf_lib.geometry.subsample import compute_voxel_indices, compute_voxel_means
from opengf_lib.models.layers import SharedLayer, aggregate_kernel_features, gather_features, max_pool_neighbours
from opengf_lib.models.network import PointNetwork
from opengf_lib.models.pyramid import Pyramid, concatenate_pyramids
from opengf_lib.training.devices import Batch

LEVEL_COUNT = 5  # each doubles the voxel size
KERNEL_POINTS = 15
KERNEL_RADIUS = 1.5  # in voxels of the level; a kernel point's influence radius is one voxel
NEIGHBOUR_RADIUS = 2.5
MAX_NEIGHBOURS = 32
MAX_GRADIENT_NORM = 100.0


@cache
def compute_kernel_points() -> np.ndarray:
    """Return the origin and the points of minimum repulsive plus attractive potential, scaled to mean radius 1."""

    def compute_energy(flat: np.ndarray) -> tuple[float, np.ndarray]:
        points = np.r_[np.zeros((1, 3)), flat.reshape(-1, 3)]
        offsets = points[:, None] - points
        repulsion = 1 / (np.linalg.norm(offsets, axis=-1) + np.diag(np.full(len(points), np.inf)))
        gradient = 10 * points - (offsets * repulsion[..., None] ** 3).sum(axis=1)
        return repulsion.sum() / 2 + 5 * np.square(points).sum(), gradient[1:].ravel()

    outer = minimize(compute_energy, np.random.default_rng(0).normal(size=3 * KERNEL_POINTS - 3), jac=True).x.reshape(
        -1, 3
    )
    return np.r_[np.zeros((1, 3)), outer / np.linalg.norm(outer, axis=1).mean()]


class Convolution(nn.Module):
    """A convolution with one weight matrix per kernel point: (N, in_channels) to (centres, out_channels)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        rotation = torch.linalg.qr(torch.randn(3, 3)).Q
        kernel = torch.tensor(compute_kernel_points(), dtype=torch.float32) @ rotation + 0.01 * torch.randn(
            KERNEL_POINTS, 3
        )
        self.kernel = nn.Buffer(KERNEL_RADIUS * kernel)  # in voxels; saved with the weights, never trained
        self.mlp = SharedLayer(KERNEL_POINTS * in_channels, out_channels, bias=False)

    def forward(self, features: Tensor, xyz: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        return self.mlp(aggregate_kernel_features(features, xyz, centres, neighbours, self.kernel).flatten(1))


class Bottleneck(nn.Module):
    """A residual bottleneck block: (N, in_channels) to (centres, 2 width)."""

    def __init__(self, in_channels: int, width: int, *, strided: bool = False) -> None:
        super().__init__()
        self.strided = strided
        self.input_mlp = SharedLayer(in_channels, width // 2, bias=False)
        self.convolution = Convolution(width // 2, width // 2)
        self.output_mlp = SharedLayer(width // 2, 2 * width, slope=1, bias=False)
        self.shortcut = (
            nn.Identity() if in_channels == 2 * width else SharedLayer(in_channels, 2 * width, slope=1, bias=False)
        )

    def forward(self, features: Tensor, xyz: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        convolved = self.output_mlp(self.convolution(self.input_mlp(features), xyz, centres, neighbours))
        if self.strided:
            features = max_pool_neighbours(features, neighbours.where(neighbours >= 0, neighbours[:, :1]))
        return nn.functional.leaky_relu(convolved + self.shortcut(features), 0.2)


def _build_pyramid(xyz: np.ndarray) -> Pyramid:
    """Return each level's points in units of its voxel size, their neighbours, and indices to and from the next."""
    pyramid: Pyramid = []
    for level in range(LEVEL_COUNT):
        pyramid.append({"xyz": xyz, "neighbours": query_knn(xyz, xyz, MAX_NEIGHBOURS, NEIGHBOUR_RADIUS)})
        if level < LEVEL_COUNT - 1:
            coarse = compute_voxel_means(xyz, compute_voxel_indices(xyz, 2.0)).astype(np.float32)
            pyramid[level]["pooled"] = query_knn(xyz, coarse, MAX_NEIGHBOURS, NEIGHBOUR_RADIUS)
            pyramid[level]["parent"] = query_knn(coarse, xyz, 1)[:, 0]
            xyz = coarse / 2
    return pyramid


class KPConv(PointNetwork):
    """Five levels of convolutions on successively coarser grids, and a decoder with skip connections.

    `width` scales every layer: 1 is the published network, with 14,078,146 parameters. A crop is a sphere
    of `radius` metres, randomly subsampled only if it holds more than `crop_points`.
    """

    scale_jitter = 0.1
    stateless = True

    def __init__(self, width: float = 1.0, grid: float = 1.0, crop_points: int = 2**20, radius: float = 50.0) -> None:
        require_between(0.125, 4, width=width)
        require_between(5, 1000, radius=radius)
        super().__init__(grid, crop_points, width=float(width), radius=float(radius))
        self.radius = radius
        self.centre_jitter = radius / 10
        widths = [2 * round(32 * width) * 2**level for level in range(LEVEL_COUNT)]
        self.stem = Convolution(1, widths[0])
        self.encoder = nn.ModuleList(Bottleneck(channels, channels) for channels in widths)
        self.strides = nn.ModuleList(Bottleneck(2 * channels, channels, strided=True) for channels in widths[:-1])
        coarser = [*widths[1:-1], 2 * widths[-1]]
        self.decoder = nn.ModuleList(
            SharedLayer(2 * widths[level] + coarser[level], widths[level], bias=False) for level in range(len(coarser))
        )
        self.head = nn.Sequential(SharedLayer(widths[0], widths[0], bias=False), nn.Linear(widths[0], 2))

    def query_crop(self, tree: BlockKDTree, centre: np.ndarray) -> np.ndarray:
        return query_radius(tree, centre, self.radius)

    def collate_crops(self, crops: list[np.ndarray]) -> Batch:
        pyramids = [_build_pyramid(crop / np.float32(self.grid)) for crop in crops]
        return concatenate_pyramids(pyramids, {"neighbours": ("xyz", 0), "pooled": ("xyz", 0), "parent": ("xyz", 1)})

    def forward(self, batch: Batch) -> Tensor:
        xyz = batch["xyz_0"]
        features = self.stem(torch.ones_like(xyz[:, :1]), xyz, xyz, batch["neighbours_0"])
        skips = []
        for level, block in enumerate(self.encoder):
            xyz = batch[f"xyz_{level}"]
            features = block(features, xyz, xyz, batch[f"neighbours_{level}"])
            if level < LEVEL_COUNT - 1:
                skips.append(features)
                features = self.strides[level](features, xyz, 2 * batch[f"xyz_{level + 1}"], batch[f"pooled_{level}"])
        for level in reversed(range(LEVEL_COUNT - 1)):
            upsampled = gather_features(features, batch[f"parent_{level}"])
            features = self.decoder[level](torch.cat([upsampled, skips[level]], dim=1))
        return self.head(features)

    def build_optimizer(self, parameters: Iterator[nn.Parameter]) -> torch.optim.Optimizer:
        weights = list(parameters)

        def clip_gradients(*_: Any) -> None:
            for weight in weights:
                if weight.grad is not None:
                    weight.grad *= (MAX_GRADIENT_NORM / weight.grad.norm()).clamp(max=1)

        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": 0.001},
            {"params": [weight for weight in weights if weight.ndim <= 1]},
        ]
        optimizer = torch.optim.SGD(groups, momentum=0.98)
        optimizer.register_step_pre_hook(clip_gradients)
        return optimizer

    def get_learning_rate(self, progress: float) -> float:
        return 0.01 * 0.01**progress
