"""Layers and operations of the point networks. Shapes: N points of all crops, K neighbours, C channels.

Each operation is defined here in plain PyTorch. On a CPU, `cpu_kernels` computes the same result faster.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function

from opengf_lib.models import cpu_kernels


class SharedLayer(nn.Module):
    """A shared MLP layer: a linear map, batch normalisation and leaky ReLU, applied to every point or neighbour.

    `slope` is the negative slope: 0 gives a ReLU, and 1 no activation.
    """

    folded_weights: tuple[Tensor, Tensor] | None = None  # see `cache_folded_weights`

    def __init__(self, in_channels: int, out_channels: int, slope: float = 0.2, *, bias: bool = True) -> None:
        super().__init__()
        self.slope = slope
        self.linear = nn.Linear(in_channels, out_channels, bias)
        # With the reference momentum of 0.01, the running statistics take some 500 steps; short runs have fewer.
        self.norm: Any = nn.BatchNorm1d(out_channels, eps=1e-6, momentum=0.05)

    def forward(self, features: Tensor) -> Tensor:
        flat = features.flatten(0, -2)
        if not self.training or len(flat) < 2:
            flat = nn.functional.leaky_relu_(apply_linear(flat, *self._fold_norm()), self.slope)
        else:
            flat = self._apply_batch_norm(apply_linear(flat, self.linear.weight))
        return flat.unflatten(0, features.shape[:-1])

    def forward_gathered(
        self, features: Tensor, gather: Callable[[Tensor], Tensor], extra: Tensor | None, *, extra_first: bool
    ) -> Tensor:
        """Apply the layer to `gather(features)` concatenated with the channels `extra`.

        Gathering and interpolation commute with the linear map, so it is applied first, to fewer points.
        """
        weight, bias = self._get_linear_weights()
        channels = features.shape[1]
        if extra_first:
            weight = weight.roll(channels, dims=1)
        gathered = gather(apply_linear(features, weight[:, :channels], bias))
        flat = gathered.flatten(0, -2)
        if extra is not None:
            flat = apply_linear(extra.flatten(0, -2), weight[:, channels:]).add_(flat)
        return self._apply_activation(flat).view_as(gathered)

    def forward_with_global(self, features: Tensor, global_features: Tensor) -> Tensor:
        """Apply the layer to (blocks, points, C) concatenated with `global_features`, which are projected once."""
        weight, bias = self._get_linear_weights()
        local_weight, global_weight = weight.split([features.shape[2], global_features.shape[1]], dim=1)
        global_term = nn.functional.linear(global_features, global_weight, bias)[:, None]
        flat = torch.baddbmm(global_term, features, local_weight.T.expand(len(features), -1, -1)).flatten(0, 1)
        return self._apply_activation(flat).unflatten(0, features.shape[:-1])

    def _get_linear_weights(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias to apply before `_apply_activation`."""
        return (self.linear.weight, None) if self.training else self._fold_norm()

    def _apply_activation(self, flat: Tensor) -> Tensor:
        return self._apply_batch_norm(flat) if self.training else nn.functional.leaky_relu_(flat, self.slope)

    @property
    def _bias(self) -> Tensor | int:
        return 0 if self.linear.bias is None else self.linear.bias

    def _fold_norm(self, mean: Tensor | None = None, variance: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the linear weight and bias with batch normalisation folded in; by default the running statistics."""
        if folded_weights := self.folded_weights:
            return folded_weights
        norm = self.norm
        scale = norm.weight * ((norm.running_var if variance is None else variance) + norm.eps).rsqrt()
        shift = self._bias - norm.running_mean if mean is None else -mean
        return self.linear.weight * scale[:, None], shift * scale + norm.bias

    def _apply_batch_norm(self, projected: Tensor) -> Tensor:
        """Normalise with batch statistics and activate. `projected` omits the bias, which normalisation cancels."""
        norm = self.norm
        if not cpu_kernels.is_supported(projected):
            return nn.functional.leaky_relu_(norm(projected + self._bias), self.slope)
        output, mean, variance = cpu_kernels.BatchNorm.apply(projected, norm.weight, norm.bias, norm.eps, self.slope)
        self._update_running_statistics(mean, variance, len(output))
        return output

    @torch.no_grad()
    def _update_running_statistics(self, mean: Tensor, variance: Tensor, count: int) -> None:
        self.norm.running_mean.lerp_(mean + self._bias, self.norm.momentum)
        self.norm.running_var.lerp_(variance * count / (count - 1), self.norm.momentum)


@contextmanager
def cache_folded_weights(network: nn.Module) -> Iterator[None]:
    """Fold each layer's batch normalisation once for the duration of inference, instead of once per crop."""
    layers = [module for module in network.modules() if isinstance(module, SharedLayer)]
    try:
        with torch.no_grad():
            for layer in layers:
                weight, bias = layer._fold_norm()
                layer.folded_weights = weight.T.contiguous().T, bias  # the memory layout that `apply_linear` uses
        yield
    finally:
        for layer in layers:
            layer.folded_weights = None


class PooledLayer(SharedLayer):
    """A shared layer with ReLU, followed by max pooling: (blocks, points, C) to (blocks, out_channels).

    The wide output is never stored. Its mean and variance follow from the covariance of the narrow input, and only
    each channel's argmax has a gradient.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, slope=0)

    def forward(self, features: Tensor) -> Tensor:
        mean = variance = None
        if self.training:
            weight = self.linear.weight
            with disable_autocast(features.flatten(0, 1), weight) as flat:
                input_mean, covariance = Moments.apply(flat)
                mean = weight @ input_mean
                variance = ((weight @ covariance) * weight).sum(dim=1).clamp(min=0)
            self._update_running_statistics(mean, variance, len(flat))
        folded_weight, bias = self._fold_norm(mean, variance)
        return (linear_max_pool(features, folded_weight) + bias).relu()


class Moments(Function):
    """The mean and covariance of (N, C)."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        mean = values.mean(dim=0)
        ctx.save_for_backward(values, mean)
        chunks = values.new_empty(math.ceil(len(values) / 256), 256, len(mean))  # a long float32 sum loses precision
        chunks[-1] = 0
        torch.sub(values, mean, out=chunks.flatten(0, 1)[: len(values)])
        return mean, (chunks.mT @ chunks).sum(dim=0) / len(values)

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_covariance: Tensor) -> Tensor:
        values, mean = ctx.saved_tensors
        symmetrised = (grad_covariance + grad_covariance.T) / len(values)
        return torch.addmm(grad_mean / len(values) - mean @ symmetrised, values, symmetrised)


class PositionLayer(SharedLayer):
    """A shared layer on coordinates. It stays in float32 under mixed precision, which would round 30 m to 12 cm."""

    def forward(self, features: Tensor) -> Tensor:
        with disable_autocast(features, self.linear.weight) as features:
            return super().forward(features)


def build_mlp(*channels: int, first_layer: type[SharedLayer] = SharedLayer) -> nn.Sequential:
    """Return shared layers with ReLU that map `channels[0]` to `channels[-1]`."""
    first, *others = pairwise(channels)
    return nn.Sequential(first_layer(*first, slope=0), *(SharedLayer(*pair, slope=0) for pair in others))


@contextmanager
def disable_autocast(tensor: Tensor, reference: Tensor) -> Iterator[Tensor]:
    """Disable autocast and yield `tensor`, which may be in bfloat16, in the dtype of `reference`."""
    with torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False):
        yield tensor.to(reference.dtype)


def apply_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer to (N, C). BLAS is slow for small C, so points are packed with a block-diagonal weight."""
    pack_size = 16 // max(weight.shape) * 2
    if pack_size < 4 or len(values) % pack_size or not values.is_contiguous():
        return values @ weight.T.contiguous() if bias is None else torch.addmm(bias, values, weight.T.contiguous())
    packed = values.view(len(values) // pack_size, -1) @ torch.block_diag(*[weight.T] * pack_size)
    return (packed if bias is None else packed.add_(bias.repeat(pack_size))).view(len(values), -1)


def gather_features(features: Tensor, indices: Tensor) -> Tensor:
    """Return `features[indices]`."""
    if cpu_kernels.is_supported(features):
        return cpu_kernels.Gather.apply(features, indices.flatten()).unflatten(0, indices.shape)
    return features.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def max_pool_neighbours(features: Tensor, neighbours: Tensor) -> Tensor:
    """Return each channel's maximum over the `neighbours` (N, K): (N, C)."""
    if cpu_kernels.is_supported(features):
        return cpu_kernels.MaxPool.apply(features, neighbours)
    return gather_features(features, neighbours).max(dim=1).values


def linear_max_pool(features: Tensor, weight: Tensor) -> Tensor:
    """Apply a linear map and max pooling over each block: (blocks, points, C) to (blocks, out_channels)."""
    if cpu_kernels.is_supported(features):
        return cpu_kernels.LinearMaxPool.apply(features, weight)
    return (features @ weight.T).max(dim=1).values


def interpolate_features(features: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of `features[indices]` with `weights`, both (N, K): (N, C)."""
    if cpu_kernels.is_supported(features):
        targets = np.arange(len(indices), dtype=np.uint32).repeat(indices.shape[1])
        sources = indices.numpy().astype(np.uint32).ravel()
        return cpu_kernels.SparseMatmul.apply(features, len(indices), targets, sources, weights.numpy().ravel())
    return (gather_features(features, indices) * weights[..., None]).sum(dim=1)


def apply_attention(
    features: Tensor, positions: Tensor, neighbours: Tensor, weight: Tensor, edge_features: Tensor | None
) -> Tensor:
    """Return the attention-weighted mean of the neighbours' features (N, C) and positions (N, K, C): (N, 2 C).

    `weight` maps [edge_features, features, positions] to scores, whose softmax over K is the attention.
    The features' term of the scores is computed before gathering, once per point.
    """
    channels = features.shape[1]
    point_scores = apply_linear(features, weight[:, -2 * channels : -channels])
    edge_scores = [
        apply_linear(values.flatten(0, 1), columns).unflatten(0, neighbours.shape)
        for values, columns in ((positions, weight[:, -channels:]), (edge_features, weight[:, : -2 * channels]))
        if values is not None
    ]
    if cpu_kernels.is_supported(features):
        return cpu_kernels.Attention.apply(point_scores, features, positions, neighbours, *edge_scores)
    attention = sum(edge_scores, gather_features(point_scores, neighbours)).softmax(dim=1)
    return (attention * torch.cat([gather_features(features, neighbours), positions], dim=-1)).sum(dim=1)


def compute_feature_distances(features: Tensor, neighbours: Tensor) -> Tensor:
    """Return the mean absolute difference between each point's features and each neighbour's: (N, K)."""
    if cpu_kernels.is_supported(features):
        return cpu_kernels.FeatureDistances.apply(features, neighbours)
    return (features[:, None] - gather_features(features, neighbours)).abs().mean(dim=-1)


def aggregate_kernel_features(
    features: Tensor, xyz: Tensor, centres: Tensor, neighbours: Tensor, kernel: Tensor
) -> Tensor:
    """Return the neighbours' features summed by their influence on each kernel point: (N, kernel points, C).

    Influence falls linearly from 1 at a kernel point to 0 at unit distance. Index -1 is padding.
    """
    if cpu_kernels.is_supported(features):
        entries = cpu_kernels.compute_influences(xyz, centres, neighbours, kernel)
        sums = cpu_kernels.SparseMatmul.apply(features, len(centres) * len(kernel), *entries)
        return sums.unflatten(0, (-1, len(kernel)))
    indices = neighbours.clamp(min=0)
    offsets = gather_features(xyz, indices) - centres[:, None]
    distances = (offsets[:, None] - kernel[:, None]).norm(dim=-1)  # (N, kernel points, K)
    influence = (1 - distances).clamp(min=0) * (neighbours >= 0)[:, None]
    return influence @ gather_features(features, indices)
