"""Reference implementations of the four point networks: vectorised PyTorch and SciPy's k-d tree, with no fused kernels.

They use the weights of the library's networks and none of their code. The tests compare the library with them, and
the benchmark uses them as its timing baseline.
"""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch.nn.functional import dropout, leaky_relu

from opengf_lib.models.network import PointNetwork


def apply_layer(module, features):
    flat = module.norm(module.linear(features.flatten(0, -2)))
    return (flat if module.slope == 1 else leaky_relu(flat, module.slope)).unflatten(0, features.shape[:-1])


def apply_layers(modules, features):
    for module in modules:
        features = apply_layer(module, features)
    return features


def apply_head(head, features):
    return head[-1](dropout(features, head[-2].p, head.training))


def gather_features(features, indices):
    return features.index_select(0, indices.flatten()).unflatten(0, indices.shape)  # faster than indexing


def concatenate_crops(crops):
    return torch.from_numpy(np.concatenate(crops))


def query_knn(crops, queries, count, radius=np.inf):
    """Return value query's neighbours within its crop, as batch indices. The total point count marks padding."""
    results, start = [], 0
    total = sum(map(len, crops))
    for points, query_xyz in zip(crops, queries, strict=True):
        tree = KDTree(points, balanced_tree=False, compact_nodes=False)
        indices = tree.query(
            query_xyz, list(range(1, count + 1)), distance_upper_bound=radius, workers=torch.get_num_threads()
        )[1]
        results.append(np.where(indices < len(points), indices + start, total))
        start += len(points)
    return concatenate_crops(results)


def pool_attentively(pool, features, positions, indices, distances=None):
    gathered = gather_features(features, indices)
    values = score_inputs = torch.cat([gathered, positions], -1)
    if distances is not None:
        feature_distances = (features[:, None] - gathered).abs().mean(-1, keepdim=True)
        score_inputs = torch.cat([torch.exp(-distances), 0.1 * torch.exp(-feature_distances), values], -1)
    return apply_layer(pool.mlp, (pool.score(score_inputs).softmax(1) * values).sum(1))


def compute_angles(vectors):
    return torch.stack(
        [vectors[..., 1].atan2(vectors[..., 0]), vectors[..., 2].atan2(vectors[..., :2].norm(dim=-1))], -1
    )


def apply_randla_block(block, features, xyz, indices, radius):
    gathered = gather_features(xyz, indices)
    centres = xyz[:, None].expand_as(gathered)
    distances = (centres - gathered).norm(dim=-1, keepdim=True)
    polar = hasattr(block, "context")
    if polar:
        relative = [
            compute_angles(centres - gathered) - compute_angles((centres - gathered).mean(1, keepdim=True)),
            distances,
        ]
    else:
        relative = [distances, centres - gathered]
    last = centres - gathered if polar else gathered / 30
    positions = apply_layer(block.position_1, torch.cat([*relative, centres / 30, last], -1))
    edge_distances = distances if polar else None
    pooled = pool_attentively(block.pool_1, apply_layer(block.input_mlp, features), positions, indices, edge_distances)
    pooled = pool_attentively(block.pool_2, pooled, apply_layer(block.position_2, positions), indices, edge_distances)
    result = apply_layer(block.output_mlp, pooled) + apply_layer(block.shortcut, features)
    if polar:
        ratio = distances.amax(1) ** 3 / radius[:, None] ** 3
        result = torch.cat([result, apply_layer(block.context, torch.cat([xyz / 30, ratio], 1))], 1)
    return leaky_relu(result, 0.2)


def run_randla(network, crops):
    radii = [np.linalg.norm(crop, axis=1).max() for crop in crops]
    features = apply_layer(network.stem, concatenate_crops(crops) / 30)
    skips, parents = [], []
    for block, ratio in zip(network.encoder, (4, 4, 4, 4, 2), strict=True):
        indices = query_knn(crops, crops, 16)
        indices = indices.where(indices < len(indices), indices[:, :1])
        radius = concatenate_crops([np.full(len(crop), value) for crop, value in zip(crops, radii, strict=True)])
        encoded = apply_randla_block(block, features, concatenate_crops(crops), indices, radius)
        skips.append(features if skips else encoded)
        sample_mask = concatenate_crops([np.arange(len(crop)) < len(crop) // ratio for crop in crops])
        coarse = [crop[: len(crop) // ratio] for crop in crops]
        parents.append(query_knn(coarse, crops, 1)[:, 0])
        features = gather_features(encoded, indices[sample_mask]).max(1).values
        crops = coarse
    features = apply_layer(network.bottleneck, features)
    for module in reversed(network.decoder):
        features = apply_layer(module, torch.cat([skips.pop(), gather_features(features, parents.pop())], 1))
    return apply_head(network.head, apply_layers(network.head[:2], features))


def sample_farthest_points(xyz, count):
    indices = [0]
    min_distances = np.full(len(xyz), np.inf, np.float32)
    axes = xyz.T.copy()
    for _ in range(min(count, len(xyz)) - 1):
        min_distances = np.minimum(min_distances, np.square(axes - axes[:, indices[-1], None]).sum(0))
        indices.append(min_distances.argmax())
    return xyz[indices]


def query_ball(crops, centres, radius):
    results, start = [], 0
    for points, query_xyz in zip(crops, centres, strict=True):
        members = KDTree(points).query_ball_point(query_xyz, radius, return_sorted=True)
        results.append(np.array([(indices[:32] + indices[:1] * 32)[:32] for indices in members]) + start)
        start += len(points)
    return concatenate_crops(results)


def run_pointnet2(network, crops):
    clouds, features = [crops], [concatenate_crops(crops)[:, :0]]
    for modules, count, fraction in zip(network.encoder, (1024, 256, 64, 16), (0.05, 0.1, 0.2, 0.4), strict=True):
        centres = [sample_farthest_points(crop, count) for crop in clouds[-1]]
        indices = query_ball(clouds[-1], centres, fraction * network.box)
        offsets = (gather_features(concatenate_crops(clouds[-1]), indices) - concatenate_crops(centres)[:, None]) / (
            fraction * network.box
        )
        features.append(
            apply_layers(modules, torch.cat([offsets, gather_features(features[-1], indices)], -1)).max(1).values
        )
        clouds.append(centres)
    result = features.pop()
    for modules in reversed(network.decoder):
        coarse = clouds.pop()
        indices = query_knn(coarse, clouds[-1], 3)
        weights = 1 / (
            gather_features(concatenate_crops(coarse), indices) - concatenate_crops(clouds[-1])[:, None]
        ).square().sum(-1).clamp(min=1e-10)
        interpolated = (gather_features(result, indices) * (weights / weights.sum(1, keepdim=True))[..., None]).sum(1)
        result = apply_layers(modules, torch.cat([interpolated, features.pop()], 1))
    return apply_head(network.head, apply_layers(network.head[0], result))


def compute_voxel_means(xyz, cell):
    cells = np.floor(xyz / cell).astype(np.int64) + 2**15
    members = np.unique(cells @ [2**32, 2**16, 1], return_inverse=True)[1]
    sums = np.column_stack([np.bincount(members, axis) for axis in xyz.T])
    return (sums / np.bincount(members)[:, None]).astype(np.float32)


def append_padding(values, fill_value):
    return torch.cat([values, torch.full_like(values[:1], fill_value)])


def apply_convolution(module, features, xyz, centres, indices, cell):
    offsets = gather_features(append_padding(xyz, 1e6), indices) - centres[:, None]
    distances = torch.cdist(offsets / cell, module.kernel[None], compute_mode="use_mm_for_euclid_dist")
    weighted = (1 - distances).clamp(min=0).mT @ gather_features(append_padding(features, 0), indices)
    return apply_layer(module.mlp, weighted.flatten(1))


def apply_bottleneck(block, features, *geometry):
    result = apply_layer(
        block.output_mlp, apply_convolution(block.convolution, apply_layer(block.input_mlp, features), *geometry)
    )
    if block.strided:
        return leaky_relu(result + gather_features(append_padding(features, -np.inf), geometry[2]).max(1).values, 0.2)
    return leaky_relu(result + apply_layer(block.shortcut, features), 0.2)


def run_kpconv(network, crops):
    skips, parents = [], []
    for level, block in enumerate(network.encoder):
        cell, xyz = network.grid * 2**level, concatenate_crops(crops)
        geometry = xyz, xyz, query_knn(crops, crops, 32, 2.5 * cell), cell
        if not level:
            features = apply_convolution(network.stem, torch.ones_like(xyz[:, :1]), *geometry)
        features = apply_bottleneck(block, features, *geometry)
        if level < 4:
            coarse = [compute_voxel_means(crop, 2 * cell) for crop in crops]
            skips.append(features)
            parents.append(query_knn(coarse, crops, 1)[:, 0])
            indices = query_knn(crops, coarse, 32, 2.5 * cell)
            features = apply_bottleneck(network.strides[level], features, xyz, concatenate_crops(coarse), indices, cell)
            crops = coarse
    for module in reversed(network.decoder):
        features = apply_layer(module, torch.cat([gather_features(features, parents.pop()), skips.pop()], 1))
    return network.head[1](apply_layer(network.head[0], features))


FORWARD_FUNCTIONS = {"pointnet2": run_pointnet2, "kpconv": run_kpconv, "randla": run_randla, "scf": run_randla}


class ReferenceNetwork(PointNetwork):
    """One of the library's networks with the reference forward pass, for the training loop."""

    def __init__(self, name, network):
        super().__init__(network.grid, network.crop_points)
        self.name, self.network = name, network
        self.scale_jitter = network.scale_jitter
        self.random_flip = network.random_flip
        self.centre_jitter = network.centre_jitter

    def query_crop(self, tree, centre):
        if self.name in ("randla", "scf"):
            return tree.query(centre, min(self.crop_points, tree.n))[1]
        return self.network.query_crop(tree, centre)

    def collate_crops(self, crops):
        return {str(index): torch.from_numpy(crop) for index, crop in enumerate(crops)}

    def forward(self, batch):
        return FORWARD_FUNCTIONS[self.name](self.network, [crop.numpy() for crop in batch.values()])

    def compute_loss(self, *arguments):
        return self.network.compute_loss(*arguments)

    def build_optimizer(self, parameters):
        return self.network.build_optimizer(parameters)
