"""SCF-Net (Fan et al. 2021, "Learning spatial contextual features for large-scale point cloud segmentation").

It is RandLA-Net with a different block, so read randla.py first: sampling, decoder, loss and departures are the same.
Two further departures. The neighbour's position is encoded as its offset, which spans the same linear functions: from
two nearly equal positions, a short run does not learn a height difference. And the volume ratio's denominator is the
crop's bounding sphere. The reference code uses each point's distance from the origin, which makes the ratio infinite
at the centre of a centred crop.
"""

import numpy as np
import torch
from torch import Tensor, nn

from opengf_lib.models.layers import PositionLayer, compute_feature_distances
from opengf_lib.models.randla import POSITION_SCALE, SAMPLING_RATIOS, RandLANet, ResidualBlock, gather_pairs
from opengf_lib.training.devices import Batch


def compute_angles(offsets: Tensor) -> Tensor:
    """Return the azimuth and elevation (2, ...) of vectors (3, ...). Both are 0 for a zero vector."""
    x, y, z = offsets
    return torch.stack([torch.atan2(y, x), torch.atan2(z, (x * x + y * y).sqrt())])


def encode_polar(xyz: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """Return the polar encoding (N, K, 9) of two angles, distance, position and offset; and the distances (N, K).

    The angles are relative to the direction of the neighbours' centroid, so they are invariant to rotation about z.
    """
    centre_xyz, neighbour_xyz, distances = gather_pairs(xyz, neighbours)
    offsets = centre_xyz - neighbour_xyz
    angles = compute_angles(offsets) - compute_angles(offsets.mean(dim=2, keepdim=True))
    encoding = torch.cat([angles, distances, centre_xyz / POSITION_SCALE, offsets])
    return encoding.permute(1, 2, 0), distances[0]


class ContextBlock(ResidualBlock):
    """The SCF module: dual-distance attentive pooling, concatenated with the global contextual feature."""

    expansion = 4

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__(in_channels, width, encoding_channels=9, edge_channels=2)
        self.context = PositionLayer(4, 2 * width, slope=1)

    def forward(self, features: Tensor, batch: Batch, level: int) -> Tensor:
        xyz, neighbours = batch[f"xyz_{level}"], batch[f"neighbours_{level}"]
        encoding, distances = encode_polar(xyz, neighbours)
        proximity = torch.exp(-distances)

        def compute_dual_distances(features: Tensor) -> Tensor:
            return torch.stack([proximity, 0.1 * torch.exp(-compute_feature_distances(features, neighbours))], dim=-1)

        positions = self.position_1(encoding)
        reduced = self.input_mlp(features)
        pooled = self.pool_1(reduced, positions, neighbours, compute_dual_distances(reduced))
        pooled = self.pool_2(pooled, self.position_2(positions), neighbours, compute_dual_distances(pooled))
        volume_ratio = (distances.amax(dim=1) / batch[f"radius_{level}"]) ** 3
        context = self.context(torch.cat([xyz / POSITION_SCALE, volume_ratio[:, None]], dim=1))
        local = self.output_mlp(pooled) + self.shortcut(features)
        return nn.functional.leaky_relu(torch.cat([local, context], dim=1), 0.2)


class SCFNet(RandLANet):
    """`width` scales every layer: 1 is the published network, with 12,146,922 parameters."""

    block = ContextBlock

    def collate_crops(self, crops: list[np.ndarray]) -> Batch:
        batch = super().collate_crops(crops)
        radii = np.array([max(np.sqrt(np.einsum("ij,ij->i", crop, crop).max()), self.grid) for crop in crops], "f4")
        sizes = np.array([len(crop) for crop in crops])
        for level, ratio in enumerate(SAMPLING_RATIOS):
            batch[f"radius_{level}"] = torch.from_numpy(radii.repeat(sizes))
            sizes = np.maximum(sizes // ratio, 1)
        return batch
