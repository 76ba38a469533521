"""Dynamic range compression of the height differences that ReliefNet reads and predicts."""

from typing import Any

import numpy as np
from numba import njit

from opengf_lib.geometry.jit import jit

_KNEE = np.float32(0.15)  # in a compiled loop, a Python float would promote the arithmetic to float64


def compress_heights(metres: Any, sqrt: Any = np.sqrt) -> Any:
    """Compress heights: linear within about 0.15 m, for kerbs, and a fourth root beyond. Tensors need `torch.sqrt`."""
    root = sqrt(abs(metres) + _KNEE)
    return metres / (root * sqrt(root))


_compress_scalar: Any = njit(compress_heights, error_model="numpy")


@jit
def compress_heights_inplace(metres: np.ndarray, limit: float = 1e30) -> np.ndarray:
    """Apply `compress_heights` to a contiguous float32 array, after clipping to `limit` and replacing NaN with 0."""
    values = metres.reshape(-1)
    bound = np.float32(limit)
    for i in range(len(values)):
        value = np.float32(0) if np.isnan(values[i]) else min(max(values[i], -bound), bound)
        values[i] = _compress_scalar(value, np.sqrt)
    return metres
