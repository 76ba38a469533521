"""PointNet for segmentation (Qi 2017), as Nurunnabi 2021 uses it. Shapes: B blocks, N points per block, C channels.

It combines per-point features with a global feature, max-pooled over the block, and has no local neighbourhoods.
Departures from the reference code: constant batch-norm momentum, and smaller initial weights for the global feature.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from opengf_lib.cloud import PointCloud
from opengf_lib.errors import require_between, require_boolean
from opengf_lib.models.layers import PooledLayer, PositionLayer, SharedLayer, build_mlp, disable_autocast
from opengf_lib.models.network import Network
from opengf_lib.training.blocks import BlockSampler
from opengf_lib.training.devices import Batch
from opengf_lib.training.loop import Schedule

ORTHOGONALITY_WEIGHT = 0.001  # of the feature transform's regulariser
NORM_MOMENTUM = 0.2  # the reference code decays it from 0.5 to 0.01
HALVING_BLOCKS = 300_000  # the reference code halves the learning rate after this many training blocks


class TNet(nn.Module):
    """Predicts a (`size`, `size`) alignment matrix for each block. It is initialised to the identity."""

    def __init__(self, size: int, channels: Sequence[int]) -> None:
        super().__init__()
        first, second, pooled, *dense = channels
        self.size = size
        self.layers = build_mlp(size, first, second, first_layer=PositionLayer)
        self.layers.append(PooledLayer(second, pooled)).extend(build_mlp(pooled, *dense))
        self.matrix = nn.Linear(dense[-1], size * size)
        nn.init.zeros_(self.matrix.weight)
        self.matrix.bias.data = torch.eye(size).flatten()

    def forward(self, features: Tensor) -> Tensor:
        return self.matrix(self.layers(features)).unflatten(1, (self.size, self.size))


class PointNet(Network):
    """Semantic segmentation of square blocks.

    Parameters
    ----------
    features : the names of each point's inputs after x, y and z; see `training.blocks.FEATURE_SETS`.
    classes : the number of classes.
    width : multiplies the published channel counts.
    block_size, points_per_block : a block's side in metres, and the number of points sampled from it.
    weighted : weight each class's loss by the inverse square root of its frequency.
    halvings : the number of times that the learning rate halves during training.
    """

    def __init__(
        self,
        features: Sequence[str] = (),
        classes: int = 2,
        width: float = 1.0,
        block_size: float = 10.0,
        points_per_block: int = 2048,
        weighted: bool = False,
        halvings: float = 0.0,
    ) -> None:
        require_between(1 / 32, 4, width=width)
        require_between(2, 255, integer=True, classes=classes)
        require_boolean(weighted=weighted)
        super().__init__(
            features=list(features),
            classes=classes,
            width=float(width),
            block_size=float(block_size),
            points_per_block=points_per_block,
            weighted=weighted,
            halvings=float(halvings),
        )
        c64, c128, c256, c512, c1024 = (round(width * channels) for channels in (64, 128, 256, 512, 1024))
        self.input_transform = TNet(3, [c64, c128, c1024, c512, c256])
        self.feature_transform = TNet(c64, [c64, c128, c1024, c512, c256])
        self.local_mlp = build_mlp(3 + len(features), c64, c64, first_layer=PositionLayer)
        self.global_mlp = build_mlp(c64, c64, c128).append(PooledLayer(c128, c1024))
        self.fusion = SharedLayer(c64 + c1024, c512, slope=0)
        # The global feature has 16 times the channels. With equal initial weights it dominates for hundreds of steps.
        self.fusion.linear.weight.data[:, c64:] /= 16
        self.fusion.linear.weight.data[:, :c64] *= 4
        self.head = nn.Sequential(*build_mlp(c512, c256, c128, c128), nn.Dropout(0.3), nn.Linear(c128, classes))
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm1d):
                layer.momentum = NORM_MOMENTUM
        self.alignment = torch.eye(c64)[None]  # the latest feature transform, for the loss

    def forward(self, batch: Batch) -> Tensor:
        """Map `batch["points"]`, (B, N, 3 + features), to logits (B N, classes)."""
        xyz = batch["points"][..., :3].contiguous()
        with disable_autocast(self.input_transform(xyz), xyz) as transform:
            xyz = xyz @ transform
        features = self.local_mlp(torch.cat([xyz, batch["points"][..., 3:]], dim=2))
        self.alignment = self.feature_transform(features)
        features = features @ self.alignment
        return self.head(self.fusion.forward_with_global(features, self.global_mlp(features))).flatten(0, 1)

    def build_sampler(self, clouds: Sequence[PointCloud], schedule: Schedule | None) -> BlockSampler:
        return BlockSampler(clouds, self, schedule.seed if schedule else 0)

    def compute_loss(self, logits: Tensor, labels: Tensor, class_fractions: Tensor) -> Tensor:
        """Return the cross-entropy plus the regulariser that keeps the feature transform nearly orthogonal."""
        matrix = self.alignment.float()
        self.alignment = self.alignment.detach()
        residual = matrix @ matrix.mT - torch.eye(matrix.shape[1], device=matrix.device)
        weights = class_fractions.clamp(min=1e-6).rsqrt() if self.settings["weighted"] else None
        return nn.functional.cross_entropy(logits, labels, weights) + ORTHOGONALITY_WEIGHT * residual.square().sum() / 2

    def build_optimizer(self, parameters: Iterator[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, fused=True)

    def get_learning_rate(self, progress: float) -> float:
        return max(0.001 * 0.5 ** int(progress * self.settings["halvings"]), 1e-5)
