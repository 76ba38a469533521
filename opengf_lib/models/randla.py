"""RandLA-Net (Hu et al. 2020, "Efficient semantic segmentation of large-scale point clouds").

Shapes: N points of all crops, K neighbours, C channels.

Departures from the reference code: crops are centred in height too, which is more robust in mountains; a
cloud smaller than a crop is not padded; absolute coordinates are divided by POSITION_SCALE, which the
first linear layers could learn but short runs do not; the learning rate decays over a run of any length.
"""

import numpy as np
import torch
from torch import Tensor, nn

from opengf_lib.errors import require_between
from opengf_lib.geometry.grid_knn import pad_neighbours, query_knn
from opengf_lib.models.layers import PositionLayer, SharedLayer, apply_attention, gather_features, max_pool_neighbours
from opengf_lib.models.network import PointNetwork
from opengf_lib.models.pyramid import Pyramid, concatenate_pyramids
from opengf_lib.training.devices import Batch

WIDTHS = (16, 64, 128, 256, 512)
SAMPLING_RATIOS = (4, 4, 4, 4, 2)
NEIGHBOUR_COUNT = 16
POSITION_SCALE = 30.0  # metres


def gather_pairs(xyz: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each point's position, each neighbour's, and their distance. The layout is (3, N, K), which is faster."""
    axes = xyz.T.contiguous()
    neighbour_xyz = axes.gather(1, neighbours.view(1, -1).expand(3, -1)).unflatten(1, neighbours.shape)
    centre_xyz = axes[:, :, None].expand_as(neighbour_xyz)
    return centre_xyz, neighbour_xyz, (centre_xyz - neighbour_xyz).square().sum(dim=0, keepdim=True).sqrt()


def encode_positions(xyz: Tensor, neighbours: Tensor) -> Tensor:
    """Return the relative position encoding (N, K, 10): each neighbour's distance, offset, and both positions."""
    centre_xyz, neighbour_xyz, distances = gather_pairs(xyz, neighbours)
    encoding = [distances, centre_xyz - neighbour_xyz, centre_xyz / POSITION_SCALE, neighbour_xyz / POSITION_SCALE]
    return torch.cat(encoding).permute(1, 2, 0)


class AttentivePooling(nn.Module):
    """Attentive pooling of the neighbours' features and position encodings, which have `in_channels` together."""

    def __init__(self, in_channels: int, out_channels: int, edge_channels: int = 0) -> None:
        super().__init__()
        self.score = nn.Linear(edge_channels + in_channels, in_channels, bias=False)
        self.mlp = SharedLayer(in_channels, out_channels)

    def forward(self, features: Tensor, positions: Tensor, neighbours: Tensor, edges: Tensor | None = None) -> Tensor:
        return self.mlp(apply_attention(features, positions, neighbours, self.score.weight, edges))


class ResidualBlock(nn.Module):
    """A dilated residual block, whose receptive field is two hops: (N, in_channels) to (N, 2 width)."""

    expansion = 2  # output channels per unit of width

    def __init__(self, in_channels: int, width: int, encoding_channels: int = 10, edge_channels: int = 0) -> None:
        super().__init__()
        half = width // 2
        self.input_mlp = SharedLayer(in_channels, half)
        self.position_1 = PositionLayer(encoding_channels, half)
        self.pool_1 = AttentivePooling(width, half, edge_channels)
        self.position_2 = SharedLayer(half, half)
        self.pool_2 = AttentivePooling(width, width, edge_channels)
        self.output_mlp = SharedLayer(width, 2 * width, slope=1)
        self.shortcut = SharedLayer(in_channels, 2 * width, slope=1)

    def forward(self, features: Tensor, batch: Batch, level: int) -> Tensor:
        neighbours = batch[f"neighbours_{level}"]
        positions = self.position_1(encode_positions(batch[f"xyz_{level}"], neighbours))
        pooled = self.pool_1(self.input_mlp(features), positions, neighbours)
        pooled = self.pool_2(pooled, self.position_2(positions), neighbours)
        return nn.functional.leaky_relu(self.output_mlp(pooled) + self.shortcut(features), 0.2)


def _build_pyramid(xyz: np.ndarray) -> Pyramid:
    """Return each level's points, their neighbours, the neighbours of the sampled points, and upsampling indices."""
    pyramid = []
    for ratio in SAMPLING_RATIOS:
        count = max(len(xyz) // ratio, 1)  # crops are shuffled, so a prefix is a random sample
        neighbours = pad_neighbours(query_knn(xyz, xyz, NEIGHBOUR_COUNT))
        # Nearly every point has a sampled point among its neighbours; query only the others.
        parent = neighbours[np.arange(len(xyz)), (neighbours < count).argmax(axis=1)]
        parent[parent >= count] = query_knn(xyz[:count], xyz[parent >= count], 1)[:, 0]
        pyramid.append({"xyz": xyz, "neighbours": neighbours, "pooled": neighbours[:count], "parent": parent})
        xyz = xyz[:count]
    return pyramid


class RandLANet(PointNetwork):
    """Five levels of random sampling and attentive pooling, and a decoder with skip connections.

    `width` scales every layer: 1 is the published network, with 4,992,754 parameters.
    """

    block: type[ResidualBlock] = ResidualBlock
    stateless = True

    def __init__(self, width: float = 1.0, grid: float = 1.0, crop_points: int = 65_536) -> None:
        require_between(0.125, 4, width=width)
        super().__init__(grid, crop_points, width=float(width))
        widths = [2 * round(channels * width / 2) for channels in WIDTHS]
        encoded = [self.block.expansion * channels for channels in widths]
        self.stem = PositionLayer(3, 8)
        self.encoder = nn.ModuleList(map(self.block, [8, *encoded], widths))
        self.bottleneck = SharedLayer(encoded[-1], encoded[-1])
        skips = [encoded[0], *encoded[:-1]]
        self.decoder = nn.ModuleList(SharedLayer(skip + encoded[level], skip) for level, skip in enumerate(skips))
        self.head = nn.Sequential(
            SharedLayer(encoded[0], 4 * widths[0]),
            SharedLayer(4 * widths[0], 2 * widths[0]),
            nn.Dropout(0.5),
            nn.Linear(2 * widths[0], 2),
        )

    def collate_crops(self, crops: list[np.ndarray]) -> Batch:
        pyramids = [_build_pyramid(crop) for crop in crops]
        return concatenate_pyramids(pyramids, {"neighbours": ("xyz", 0), "pooled": ("xyz", 0), "parent": ("pooled", 0)})

    def forward(self, batch: Batch) -> Tensor:
        features = self.stem(batch["xyz_0"] / POSITION_SCALE)
        skips = []
        for level, block in enumerate(self.encoder):
            encoded = block(features, batch, level)
            skips.append(features if level else encoded)
            features = max_pool_neighbours(encoded, batch[f"pooled_{level}"])
        features = self.bottleneck(features)
        for level in reversed(range(len(skips))):
            upsampled = gather_features(features, batch[f"parent_{level}"])
            features = self.decoder[level](torch.cat([skips[level], upsampled], dim=-1))
        return self.head(features)

    def compute_loss(self, logits: Tensor, labels: Tensor, class_fractions: Tensor) -> Tensor:
        # The reference divides by the number of points; PyTorch's mean would divide by the weights.
        weights = 1 / (class_fractions + 0.02)
        return nn.functional.cross_entropy(logits, labels, weights, reduction="sum") / len(labels)

    def get_learning_rate(self, progress: float) -> float:
        return 0.01 * 0.95 ** (100 * progress)  # 5% less after each of 100 epochs
