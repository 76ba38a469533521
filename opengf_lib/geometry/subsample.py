"""Grid subsampling: one point per occupied voxel."""

import numpy as np

from opengf_lib.geometry.jit import jit


def compute_voxel_indices(xyz: np.ndarray, size: float) -> np.ndarray:
    """Return each point's index among the occupied voxels. Voxel faces lie on multiples of `size`."""
    keys = _compute_voxel_keys(xyz, size)
    index_bits = len(xyz).bit_length()
    if int(abs(keys).max()).bit_length() + index_bits > 63:
        return np.unique(keys, return_inverse=True)[1]
    return _rank_keys(np.sort(keys << index_bits | np.arange(len(keys))), index_bits)  # faster than argsort


@jit
def _compute_voxel_keys(xyz: np.ndarray, size: float) -> np.ndarray:
    keys = np.zeros(len(xyz), np.int64)
    for axis in range(xyz.shape[1]):
        first, last = int(np.floor(xyz[:, axis].min() / size)), int(np.floor(xyz[:, axis].max() / size))
        for i in range(len(xyz)):
            keys[i] = keys[i] * (last - first + 1) + int(np.floor(xyz[i, axis] / size)) - first
    return keys


@jit
def _rank_keys(packed: np.ndarray, index_bits: int) -> np.ndarray:
    """Return each key's dense rank, given sorted keys that carry their index in the lowest `index_bits`."""
    ranks, rank = np.empty(len(packed), np.int64), 0
    for i in range(len(packed)):
        rank += packed[i] >> index_bits != packed[max(i - 1, 0)] >> index_bits
        ranks[packed[i] & (1 << index_bits) - 1] = rank
    return ranks


@jit
def compute_voxel_means(values: np.ndarray, voxel_indices: np.ndarray) -> np.ndarray:
    """Return the mean of each column of `values` in each voxel; for coordinates, the centroids.

    >>> xyz = np.array([[0.2, 0.2, 0.0], [0.4, 0.6, 0.0], [1.5, 0.5, 0.0]])
    >>> compute_voxel_means(xyz, compute_voxel_indices(xyz, 1.0)).round(2).tolist()
    [[0.3, 0.4, 0.0], [1.5, 0.5, 0.0]]
    """
    counts = np.bincount(voxel_indices)
    sums = np.zeros((len(counts), values.shape[1]))
    for i, column in np.ndindex(values.shape):
        sums[voxel_indices[i], column] += values[i, column]
    sums /= counts.reshape(-1, 1)
    return sums


def compute_voxel_majority(labels: np.ndarray, voxel_indices: np.ndarray) -> np.ndarray:
    """Return the most frequent label in each voxel; ties go to the lowest."""
    class_count = int(labels.max()) + 1
    votes = np.bincount(voxel_indices * class_count + labels, minlength=(voxel_indices.max() + 1) * class_count)
    return votes.reshape(-1, class_count).argmax(axis=1)
