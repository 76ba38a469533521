"""PointNet++ with single-scale grouping (Qi et al. 2017, "Deep hierarchical feature learning on point sets").

Shapes: N points of all crops, M centroids, K points in a ball, C channels.

Departures from the reference code: the ball radii scale with the box, as the originals are too small for a 1 m grid;
offsets are divided by the radius; a crop with too few points is not padded; crops are sampled and vote as in the other
networks, which covers every point; the learning rate decays late in a run of any length, since the reference holds it
constant for longer than a short run lasts.
"""

from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from opengf_lib.errors import require_between
from opengf_lib.geometry.grid_knn import pad_neighbours, query_ball, query_knn, sample_farthest_points
from opengf_lib.geometry.kdtree import BlockKDTree, query_square
from opengf_lib.models.layers import PooledLayer, build_mlp, gather_features, interpolate_features
from opengf_lib.models.network import PointNetwork
from opengf_lib.models.pyramid import Pyramid, concatenate_pyramids
from opengf_lib.training.devices import Batch

CENTROID_COUNTS = (1024, 256, 64, 16)
RADIUS_FRACTIONS = (0.05, 0.1, 0.2, 0.4)  # of the box
BALL_POINTS = 32
ENCODER_CHANNELS = ((32, 32, 64), (64, 64, 128), (128, 128, 256), (256, 256, 512))
DECODER_CHANNELS = ((128, 128, 128), (256, 128), (256, 256), (256, 256))  # finest level first


def _build_pyramid(xyz: np.ndarray, box: float) -> Pyramid:
    """Return each level's ball query around farthest-point centroids, and its inverse-distance interpolation."""
    pyramid: Pyramid = []
    for count, fraction in zip(CENTROID_COUNTS, RADIUS_FRACTIONS, strict=True):
        # A prefix of a farthest-point sample is also one, so only the first level is sampled.
        centroids = xyz[:count] if pyramid else xyz[sample_farthest_points(xyz, count)]
        balls = pad_neighbours(query_ball(xyz, centroids, BALL_POINTS, fraction * box))
        offsets = (xyz.take(balls, axis=0) - centroids[:, None]) / np.float32(fraction * box)
        nearest = query_knn(centroids, xyz, 3)
        differences = centroids.take(nearest, axis=0) - xyz[:, None]
        weights = (nearest >= 0) / np.maximum(np.einsum("nkc,nkc->nk", differences, differences), 1e-10)
        weights /= weights.sum(axis=1, keepdims=True)
        pyramid.append({"balls": balls, "offsets": offsets, "nearest": pad_neighbours(nearest), "weights": weights})
        xyz = centroids
    return pyramid


class PointNet2(PointNetwork):
    """Four set abstraction levels, and a feature propagation decoder.

    `width` scales every layer: 1 is the published network, with 966,562 parameters. A crop is a column
    `box` metres square, randomly subsampled to `crop_points`.
    """

    scale_jitter = 0.0
    random_flip = False
    stateless = True

    def __init__(self, width: float = 1.0, grid: float = 1.0, crop_points: int = 8192, box: float = 50.0) -> None:
        require_between(0.125, 4, width=width)
        require_between(5, 1000, box=box)
        super().__init__(grid, crop_points, width=float(width), box=float(box))
        self.box = box
        down = [[round(channels * width) for channels in level] for level in ENCODER_CHANNELS]
        up = [[round(channels * width) for channels in level] for level in DECODER_CHANNELS]
        skips = [0, *(level[-1] for level in down)]
        coarser = [*(level[-1] for level in up[1:]), skips[-1]]
        self.encoder = nn.ModuleList(
            build_mlp(3 + skips[i], *level[:-1]).append(PooledLayer(*level[-2:])) for i, level in enumerate(down)
        )
        self.decoder = nn.ModuleList(build_mlp(skips[i] + coarser[i], *level) for i, level in enumerate(up))
        self.head = nn.Sequential(build_mlp(up[0][-1], up[0][-1]), nn.Dropout(0.5), nn.Linear(up[0][-1], 2))

    def query_crop(self, tree: BlockKDTree, centre: np.ndarray) -> np.ndarray:
        return query_square(tree, centre, self.box)

    def collate_crops(self, crops: list[np.ndarray]) -> Batch:
        pyramids = [_build_pyramid(crop, self.box) for crop in crops]
        return concatenate_pyramids(pyramids, {"balls": ("nearest", 0), "nearest": ("balls", 0)})

    def forward(self, batch: Batch) -> Tensor:
        skips = [self.encoder[0](batch["offsets_0"])]  # (M, K, 3) to (M, C)
        for level in range(1, len(self.encoder)):
            first, second, pooling = cast(Any, self.encoder[level])
            gather = partial(gather_features, indices=batch[f"balls_{level}"])
            grouped = first.forward_gathered(skips[-1], gather, batch[f"offsets_{level}"], extra_first=True)
            skips.append(pooling(second(grouped)))
        features = skips.pop()
        for level in reversed(range(len(self.decoder))):
            first, *others = cast(Any, self.decoder[level])
            gather = partial(interpolate_features, indices=batch[f"nearest_{level}"], weights=batch[f"weights_{level}"])
            features = first.forward_gathered(features, gather, skips.pop() if skips else None, extra_first=False)
            for layer in others:
                features = layer(features)
        return self.head(features)

    def compute_loss(self, logits: Tensor, labels: Tensor, class_fractions: Tensor) -> Tensor:
        weights = 1 / (1.2 + class_fractions).log()
        return nn.functional.cross_entropy(logits, labels, weights, reduction="sum") / len(labels)

    def get_learning_rate(self, progress: float) -> float:
        return max(0.001 * 0.7 ** int(13 * progress**3), 1e-5)
