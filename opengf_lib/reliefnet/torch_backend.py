"""The PyTorch inference backend, for CUDA and for networks in memory."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from opengf_lib.reliefnet.inference import CPU_BATCH_SIZE, CPU_WINDOWS, predict_anchors
from opengf_lib.reliefnet.windows import WindowFeatures
from opengf_lib.runtime import MapFunction
from opengf_lib.training.devices import Model, choose_device, handle_out_of_memory, is_gpu, map_parallel, open_task_map

GPU_WINDOWS = 16  # whose features are computed concurrently
GPU_BATCH_SIZE = 65_536


class TorchBackend:
    """An `inference.Backend` that runs a ReliefNet, which it moves to `device`."""

    def __init__(self, network: Model, device: str = "auto") -> None:
        self.device = choose_device(device)
        self.network = network.to(self.device).eval()
        self.has_refinement = network.refinement is not None
        self.batch_size = GPU_BATCH_SIZE if is_gpu(self.device) else CPU_BATCH_SIZE

    @torch.inference_mode()
    def run_stage(self, stage: str, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        outputs = getattr(self.network, stage)(*(torch.from_numpy(array).to(self.device) for array in arrays))
        return [output.cpu().numpy() for output in outputs]

    def run_jobs(self, jobs: Sequence[Callable[[MapFunction], None]]) -> None:
        worker_count = min(len(jobs), GPU_WINDOWS if is_gpu(self.device) else CPU_WINDOWS)
        with handle_out_of_memory("Use device=cpu."), open_task_map(self.device) as map_tasks:
            list(map_parallel([partial(job, map_tasks) for job in jobs], worker_count))


def predict_anchor_probabilities(network: Model, window: WindowFeatures) -> np.ndarray:
    """Return the raster of each anchor's probability of being ground, with NaN in empty cells.

    Parameters
    ----------
    network : ReliefNet
    window : WindowFeatures
        From `RasterisedCloud.compute_features`.
    """
    _, logits = predict_anchors(TorchBackend(network), window)
    return np.where(np.isnan(window.cells.anchors[..., 2]), np.nan, torch.from_numpy(logits).sigmoid().numpy())
