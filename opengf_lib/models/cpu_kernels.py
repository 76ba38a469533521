"""The most expensive operations of `layers`, each fused into a few passes over memory for the CPU.

`layers` defines them in plain PyTorch, which is what a GPU runs. On a CPU those definitions spend their
time writing (points, neighbours, channels) arrays and reading them back. Shapes: N points, K neighbours.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.autograd import Function

from opengf_lib.geometry.jit import jit_fastmath, jit_inline, jit_parallel
from opengf_lib.training.devices import is_gpu

ZERO, ONE = np.float32(0), np.float32(1)  # a plain 0 or 1 would turn the arithmetic into float64
CHUNK_COUNT = 4  # parallel reductions use this many chunks, so results do not depend on the thread count
CACHE_SIZE = 2**18  # float32 values that fit a CPU's cache


def is_supported(tensor: Tensor) -> bool:
    """Return whether the fused kernels support the dtype and device of `tensor`."""
    return tensor.dtype == torch.float32 and not (is_gpu(tensor.device) or torch.is_autocast_enabled("cpu"))


def _to_numpy(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _compile_parallel(function: Callable[..., Any]) -> Any:
    """Compile a parallel kernel that uses at most PyTorch's thread count."""
    kernel = jit_parallel(function, fastmath=True)

    def run_kernel(*arguments: Any) -> Any:
        torch_threads = torch.get_num_threads()
        numba_threads = numba.get_num_threads()
        if torch.get_num_threads() != torch_threads:  # numba has just started, and overwritten OpenMP's count
            torch.set_num_threads(torch_threads)
        numba.set_num_threads(min(torch_threads, numba_threads))
        try:
            return kernel(*arguments)
        finally:
            numba.set_num_threads(numba_threads)

    return run_kernel


@jit_inline
def _get_chunk_range(count: int, chunk: int) -> tuple[np.uint64, np.uint64]:
    """Return the start and stop of one of CHUNK_COUNT equal chunks of `count` items."""
    return np.uint64(count * np.int64(chunk) // CHUNK_COUNT), np.uint64(count * (np.int64(chunk) + 1) // CHUNK_COUNT)


class Gather(Function):
    """`features[indices]`, for one-dimensional `indices`."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, indices: Tensor) -> Tensor:
        ctx.indices = indices
        ctx.shape = features.shape
        return features.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = torch.zeros(ctx.shape)
        _scatter_add(*_to_numpy(total, ctx.indices, gradient))
        return total, None


@jit_fastmath
def _scatter_add(total: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    for i, index in enumerate(indices):
        for c in range(total.shape[1]):
            total[np.uint64(index), c] += values[i, c]


class BatchNorm(Function):
    """Batch normalisation followed by a leaky ReLU. It also returns the batch's mean and variance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, eps: float, slope: float) -> tuple[Tensor, ...]:
        # With few channels, several points are packed into one row to fill the SIMD registers.
        pack = ctx.pack = int(np.gcd(len(x), 16)) if x.shape[1] < 64 else 1
        packed = x.reshape(len(x) // pack, -1)
        origin = x[0]  # moments about a sample avoid cancellation
        shift, squares = _average_chunks(_sum_moments(*_to_numpy(packed, origin.repeat(pack))), pack, len(x))
        mean = origin + shift.float()
        variance = (squares - shift**2).clamp(min=0).float()
        ctx.inverse_std = (variance + eps).rsqrt()
        ctx.slope = np.float32(slope)
        ctx.affine = torch.stack([mean, gain * ctx.inverse_std, bias]).repeat(1, pack)
        out = torch.empty(x.shape)
        _apply_affine_relu(*_to_numpy(packed, ctx.affine, out.view_as(packed)), ctx.slope)
        ctx.save_for_backward(packed)
        ctx.mark_non_differentiable(mean, variance)
        return out, mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (packed,) = ctx.saved_tensors
        count = len(gradient)
        arrays = _to_numpy(packed, ctx.affine, gradient.reshape_as(packed))
        grad_mean, grad_covariance = _average_chunks(_sum_gradients(*arrays, ctx.slope), ctx.pack, count).float()
        corrections = torch.stack([grad_mean, grad_covariance * ctx.inverse_std**2]).repeat(1, ctx.pack)
        out = torch.empty(gradient.shape)
        _compute_norm_gradient(*arrays, *_to_numpy(corrections, out.view_as(packed)), ctx.slope)
        return out, grad_covariance * ctx.inverse_std * count, grad_mean * count, None, None


def _average_chunks(sums: np.ndarray, pack: int, count: int) -> Tensor:
    return torch.from_numpy(sums.reshape(CHUNK_COUNT, 2, pack, -1).sum(axis=(0, 2)) / count)


@_compile_parallel
def _sum_moments(x: np.ndarray, origin: np.ndarray) -> np.ndarray:
    chunk_sums = np.empty((CHUNK_COUNT, 2, len(origin)))
    for chunk in prange(CHUNK_COUNT):
        sums, squares = np.zeros(len(origin)), np.zeros(len(origin))
        for i in range(*_get_chunk_range(len(x), chunk)):
            for c in range(len(origin)):
                value = x[i, c] - origin[c]
                sums[c] += value
                squares[c] += value * value
        chunk_sums[chunk, 0], chunk_sums[chunk, 1] = sums, squares
    return chunk_sums


@_compile_parallel
def _apply_affine_relu(x: np.ndarray, affine: np.ndarray, out: np.ndarray, slope: float) -> None:
    for i in prange(len(x)):
        for c in range(x.shape[1]):
            value = (x[i, c] - affine[0, c]) * affine[1, c] + affine[2, c]
            out[i, c] = value if value > 0 else value * slope


@_compile_parallel
def _sum_gradients(x: np.ndarray, affine: np.ndarray, gradient: np.ndarray, slope: float) -> np.ndarray:
    chunk_sums = np.empty((CHUNK_COUNT, 2, x.shape[1]))
    for chunk in prange(CHUNK_COUNT):
        sums, products = np.zeros(x.shape[1]), np.zeros(x.shape[1])
        for i in range(*_get_chunk_range(len(x), chunk)):
            for c in range(x.shape[1]):
                centred = x[i, c] - affine[0, c]
                grad = gradient[i, c] * (ONE if centred * affine[1, c] + affine[2, c] > 0 else slope)
                sums[c] += grad
                products[c] += grad * centred
        chunk_sums[chunk, 0], chunk_sums[chunk, 1] = sums, products
    return chunk_sums


@_compile_parallel
def _compute_norm_gradient(
    x: np.ndarray, affine: np.ndarray, gradient: np.ndarray, corrections: np.ndarray, out: np.ndarray, slope: float
) -> None:
    for i in prange(len(x)):
        for c in range(x.shape[1]):
            centred = x[i, c] - affine[0, c]
            grad = gradient[i, c] * (ONE if centred * affine[1, c] + affine[2, c] > 0 else slope)
            out[i, c] = affine[1, c] * (grad - corrections[0, c] - centred * corrections[1, c])


class Attention(Function):
    """`layers.apply_attention`. It overwrites the first of `edge_scores`, which the caller must not reuse."""

    @staticmethod
    def forward(
        ctx: Any, point_scores: Tensor, features: Tensor, positions: Tensor, neighbours: Tensor, *edge_scores: Tensor
    ) -> Tensor:
        attention = reduce(Tensor.add_, map(Tensor.detach, edge_scores))
        out = torch.empty(point_scores.shape)
        ctx.term_count = len(edge_scores)
        kernel = _apply_attention_parallel if any(ctx.needs_input_grad) else _apply_attention
        kernel(*_to_numpy(point_scores, attention, features, positions, neighbours, out))
        ctx.save_for_backward(attention, features, positions, neighbours, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        attention, features, positions, _, out = ctx.saved_tensors
        grad_point_scores, grad_features = (torch.zeros(CHUNK_COUNT, *tensor.shape) for tensor in (out, features))
        grad_edge_scores, grad_positions = torch.empty(attention.shape), torch.empty(positions.shape)
        results = grad_point_scores, grad_edge_scores, grad_features, grad_positions
        _compute_attention_gradients(*_to_numpy(gradient, *ctx.saved_tensors, *results))
        return (
            grad_point_scores.sum(dim=0),
            grad_features.sum(dim=0),
            grad_positions,
            None,
            *[grad_edge_scores] * ctx.term_count,
        )


@jit_fastmath
def _apply_exp(values: np.ndarray) -> None:
    """Apply exp to `values` <= 0 in place, to five digits, by scaling and squaring. libm's exp is not vectorised."""
    for i in range(len(values)):
        x = max(values[i], np.float32(-20)) * np.float32(1 / 64)
        y = np.float32(1 / 24) + x * (np.float32(1 / 120) + x * np.float32(1 / 720))
        y = ONE + x * (ONE + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * y)))
        for _ in range(6):
            y *= y
        values[i] = y


@jit_fastmath
def _apply_attention(
    point_scores: np.ndarray,
    attention: np.ndarray,
    features: np.ndarray,
    positions: np.ndarray,
    neighbours: np.ndarray,
    out: np.ndarray,
) -> None:
    count, width = attention.shape[1:]
    half = np.uint64(width // 2)
    size = count * width
    flat = attention.reshape(len(attention), -1)
    scratch, values = np.empty((count, width), np.float32), np.empty((count, width), np.float32)
    flat_scratch, flat_values = scratch.reshape(-1), values.reshape(-1)
    for n in range(len(neighbours)):
        for k in range(count):
            neighbour = np.uint64(neighbours[n, k])
            for c in range(width):
                scratch[k, c] = point_scores[neighbour, c]
            for c in range(half):
                values[k, c], values[k, half + c] = features[neighbour, c], positions[n, k, c]
        scores = flat[n]
        for i in range(size):
            scores[i] += flat_scratch[i]
        _reduce_neighbours(scores, flat_scratch, width, True)
        for i in range(size):
            scores[i] -= flat_scratch[i]
        _apply_exp(scores)
        _reduce_neighbours(scores, flat_scratch, width, False)
        for i in range(size):
            scores[i] /= flat_scratch[i]
            flat_values[i] *= scores[i]
        _reduce_neighbours(flat_values, flat_scratch, width, False)
        for c in range(width):
            out[n, c] = flat_scratch[c]


@_compile_parallel
def _apply_attention_parallel(
    point_scores: np.ndarray,
    attention: np.ndarray,
    features: np.ndarray,
    positions: np.ndarray,
    neighbours: np.ndarray,
    out: np.ndarray,
) -> None:
    for chunk in prange(CHUNK_COUNT):
        i, j = _get_chunk_range(len(out), chunk)
        _apply_attention(point_scores, attention[i:j], features, positions[i:j], neighbours[i:j], out[i:j])


@jit_fastmath
def _reduce_neighbours(values: np.ndarray, out: np.ndarray, width: int, use_max: bool) -> None:
    """Reduce a flattened (K, width) array over K, a power of two, and broadcast the maximum or sum into `out`."""
    length = np.uint64(len(values) // 2)
    for i in range(length):
        out[i] = max(values[i], values[length + i]) if use_max else values[i] + values[length + i]
    while length > np.uint64(width):
        length >>= np.uint64(1)
        for i in range(length):
            out[i] = max(out[i], out[length + i]) if use_max else out[i] + out[length + i]
    while length < np.uint64(len(values)):
        for i in range(length):
            out[length + i] = out[i]
        length <<= np.uint64(1)


@_compile_parallel
def _compute_attention_gradients(
    gradient: np.ndarray,
    attention: np.ndarray,
    features: np.ndarray,
    positions: np.ndarray,
    neighbours: np.ndarray,
    out: np.ndarray,
    grad_point_scores: np.ndarray,
    grad_edge_scores: np.ndarray,
    grad_features: np.ndarray,
    grad_positions: np.ndarray,
) -> None:
    half = np.uint64(features.shape[1])
    for chunk in prange(CHUNK_COUNT):
        for n in range(*_get_chunk_range(len(neighbours), chunk)):
            for k in range(neighbours.shape[1]):
                neighbour = np.uint64(neighbours[n, k])
                for c in range(half):
                    grad = attention[n, k, c] * gradient[n, c]
                    grad_features[chunk, neighbour, c] += grad
                    grad_edge_scores[n, k, c] = grad * (features[neighbour, c] - out[n, c])
                for c in range(half):
                    grad = attention[n, k, half + c] * gradient[n, half + c]
                    grad_positions[n, k, c] = grad
                    grad_edge_scores[n, k, half + c] = grad * (positions[n, k, c] - out[n, half + c])
                for c in range(half + half):
                    grad_point_scores[chunk, neighbour, c] += grad_edge_scores[n, k, c]


class MaxPool(Function):
    """`layers.max_pool_neighbours`."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, indices: Tensor) -> Tensor:
        out = torch.empty(len(indices), features.shape[1])
        ctx.shape = features.shape
        ctx.argmax = _pool_max(*_to_numpy(features, indices, out))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = torch.zeros(ctx.shape)
        _scatter_to_argmax(ctx.argmax, *_to_numpy(gradient, total))
        return total, None


@jit_fastmath
def _pool_max(features: np.ndarray, indices: np.ndarray, out: np.ndarray) -> np.ndarray:
    argmax = np.empty(out.shape, np.uint32)
    for n in range(len(indices)):
        for k in range(indices.shape[1]):
            index = np.uint32(indices[n, k])
            for c in range(out.shape[1]):
                value, maximum, max_index = features[index, c], out[n, c], argmax[n, c]
                is_greater = (k == 0) | (value > maximum)
                out[n, c] = value if is_greater else maximum
                argmax[n, c] = index if is_greater else max_index
    return argmax


@jit_fastmath
def _scatter_to_argmax(argmax: np.ndarray, gradient: np.ndarray, total: np.ndarray) -> None:
    for n in range(len(argmax)):
        for c in range(argmax.shape[1]):
            total[argmax[n, c], c] += gradient[n, c]


class FeatureDistances(Function):
    """`layers.compute_feature_distances`."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, neighbours: Tensor) -> Tensor:
        ctx.save_for_backward(features, neighbours)
        return torch.from_numpy(_compute_distances(*_to_numpy(features, neighbours))) / features.shape[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = torch.from_numpy(_compute_distance_gradient(*_to_numpy(*ctx.saved_tensors, gradient)))
        return total / total.shape[1], None


@jit_fastmath
def _compute_distances(features: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    out = np.empty(neighbours.shape, np.float32)
    for n in range(len(neighbours)):
        for k in range(neighbours.shape[1]):
            neighbour = np.uint64(neighbours[n, k])
            total = ZERO
            for c in range(features.shape[1]):
                total += abs(features[n, c] - features[neighbour, c])
            out[n, k] = total
    return out


@jit_fastmath
def _compute_distance_gradient(features: np.ndarray, neighbours: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    grad_centres, grad_neighbours = np.zeros_like(features), np.zeros_like(features)
    for n in range(len(neighbours)):
        for k in range(neighbours.shape[1]):
            neighbour = np.uint64(neighbours[n, k])
            grad = gradient[n, k]
            for c in range(features.shape[1]):
                difference = features[n, c] - features[neighbour, c]
                signed = grad * (np.float32(difference > 0) - np.float32(difference < 0))
                grad_centres[n, c] += signed
                grad_neighbours[neighbour, c] += signed
    return grad_centres - grad_neighbours


class SparseMatmul(Function):
    """The product of a COO matrix (`targets`, `sources`, `weights`) that has `count` rows with `features`."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, count: int, targets: np.ndarray, sources: np.ndarray, weights: np.ndarray
    ) -> Tensor:
        out = torch.zeros(count, features.shape[1])
        ctx.shape = features.shape
        ctx.transposed = sources, targets, weights
        _add_weighted(*_to_numpy(out, features), targets, sources, weights)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = torch.zeros(ctx.shape)
        _add_weighted(*_to_numpy(total, gradient), *ctx.transposed)
        return total, None, None, None, None


def compute_influences(xyz: Tensor, centres: Tensor, neighbours: Tensor, kernel: Tensor) -> tuple[np.ndarray, ...]:
    """Return KPConv's nonzero influences as entries for `SparseMatmul`. A neighbour has only one or two."""
    return _compute_influences(*_to_numpy(xyz, centres, neighbours, kernel.T))


@jit_fastmath
def _compute_influences(
    xyz: np.ndarray, centres: np.ndarray, neighbours: np.ndarray, kernel: np.ndarray
) -> tuple[Any, ...]:
    count, size = neighbours.shape[1], kernel.shape[1]
    nnz = np.uint64(0)
    capacity = neighbours.size * size + 1  # pages that are never written are not allocated
    targets, sources = np.empty(capacity, np.uint32), np.empty(capacity, np.uint32)
    squares = np.empty(capacity, np.float32)
    offsets = np.zeros((3, count), np.float32)
    squared = np.empty((size, count), np.float32)
    for n in range(len(centres)):
        valid_count = 0
        while valid_count < count and neighbours[n, valid_count] >= 0:
            for axis in range(3):
                offsets[axis, valid_count] = xyz[neighbours[n, valid_count], axis] - centres[n, axis]
            valid_count += 1
        for p in range(size):
            x, y, z = kernel[0, p], kernel[1, p], kernel[2, p]
            for k in range(count):
                squared[p, k] = (offsets[0, k] - x) ** 2 + (offsets[1, k] - y) ** 2 + (offsets[2, k] - z) ** 2
        for p in range(size):
            for k in range(valid_count):
                if squared[p, k] < 1:
                    targets[nnz], sources[nnz], squares[nnz] = n * size + p, neighbours[n, k], squared[p, k]
                    nnz += np.uint64(1)
    return targets[:nnz].copy(), sources[:nnz].copy(), ONE - np.sqrt(squares[:nnz])


@jit_fastmath
def _add_weighted(
    total: np.ndarray, values: np.ndarray, targets: np.ndarray, sources: np.ndarray, weights: np.ndarray
) -> None:
    for i in range(len(weights)):
        target, source, weight = targets[i], sources[i], weights[i]
        for c in range(total.shape[1]):
            total[target, c] += weight * values[source, c]


class LinearMaxPool(Function):
    """`layers.linear_max_pool`, in groups of blocks whose projections fit the CPU's cache."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor) -> Tensor:
        blocks, points, _ = features.shape
        out = torch.empty(blocks, len(weight))
        weight_t = weight.T.contiguous()
        group_size = max(CACHE_SIZE // (points * len(weight)), 1)
        point_indices = torch.arange(group_size * points).view(group_size, points)
        ctx.argmax = np.empty(out.shape, np.uint32)
        for start in range(0, blocks, group_size):
            group = slice(start, start + group_size)
            projected = features[group].flatten(0, 1) @ weight_t
            argmax = _pool_max(*_to_numpy(projected, point_indices[: blocks - start], out[group]))
            ctx.argmax[group] = argmax + start * points
        ctx.save_for_backward(features, weight)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        features, weight = ctx.saved_tensors
        grad_features, grad_weight = torch.zeros(features.shape), torch.zeros(CHUNK_COUNT, *weight.shape)
        arrays = _to_numpy(gradient, features.flatten(0, 1), weight, grad_features.flatten(0, 1), grad_weight)
        _compute_linear_max_gradients(ctx.argmax, *arrays)
        return grad_features, grad_weight.sum(dim=0)


@_compile_parallel
def _compute_linear_max_gradients(
    argmax: np.ndarray,
    gradient: np.ndarray,
    features: np.ndarray,
    weight: np.ndarray,
    grad_features: np.ndarray,
    grad_weight: np.ndarray,
) -> None:
    for chunk in prange(CHUNK_COUNT):
        for block in range(*_get_chunk_range(len(argmax), chunk)):
            for output in range(len(weight)):
                index = argmax[block, output]
                grad = gradient[block, output]
                if grad:
                    for c in range(weight.shape[1]):
                        grad_features[index, c] += grad * weight[output, c]
                        grad_weight[chunk, output, c] += grad * features[index, c]
