"""Collation of per-crop resolution pyramids into one batch."""

from collections.abc import Sequence

import numpy as np
import torch

from opengf_lib.geometry.jit import jit
from opengf_lib.training.devices import Batch

Pyramid = list[dict[str, np.ndarray]]  # the named arrays of each level, finest first


def concatenate_pyramids(pyramids: Sequence[Pyramid], index_targets: dict[str, tuple[str, int]]) -> Batch:
    """Concatenate the crops' arrays into tensors named `{name}_{level}`.

    `index_targets` maps each index array to the name and the relative level of the array that it indexes.
    """
    batch = {}
    for level, arrays in enumerate(pyramids[0]):
        for name in arrays:
            values = np.concatenate([pyramid[level][name] for pyramid in pyramids])
            if name in index_targets:
                target, step = index_targets[name]
                sizes = [(pyramid[level][name].size, len(pyramid[level + step][target])) for pyramid in pyramids]
                _offset_indices(values.ravel(), np.array(sizes))
            batch[f"{name}_{level}"] = torch.from_numpy(values)
    return batch


@jit
def _offset_indices(indices: np.ndarray, sizes: np.ndarray) -> None:
    """Add each crop's start to its indices, except to padding. `sizes` holds each crop's index and point count."""
    start = 0
    for index_count, point_count in sizes:
        for i in range(index_count):
            indices[i] += start * (indices[i] >= 0)
        indices = indices[index_count:]
        start += point_count
