"""The time and memory of a training step on this machine."""

import copy
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from opengf_lib.cloud import PointCloud
from opengf_lib.training.devices import choose_device, handle_out_of_memory
from opengf_lib.training.loop import MEMORY_ADVICE, Schedule, TrainableNetwork, TrainingRun


def measure_step_cost(
    network: TrainableNetwork, clouds: Sequence[PointCloud], batch_size: int = 4, steps: int = 3, device: str = "auto"
) -> dict[str, float]:
    """Train a copy of `network` on `clouds` for `steps`, and return the mean cost of one step.

    Parameters
    ----------
    network : Network
    clouds : sequence of PointCloud, labelled
    batch_size, steps : int
    device : auto, cpu or cuda

    Returns
    -------
    dict
        `points`; `seconds`, sampling included; and `megabytes` of activations saved for the backward pass, which is
        the memory that grows with `batch_size`.
    """
    target = choose_device(device)
    run = TrainingRun(copy.deepcopy(network).to(target), clouds, Schedule(steps + 1, batch_size), target)
    storage_bytes = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storage_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with handle_out_of_memory(MEMORY_ADVICE):
        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
            warm_up = run.run_steps(range(1, 2))  # it also compiles, so it is not timed
        start_time = time.perf_counter()
        point_count = run.run_steps(range(2, steps + 2))["points"] / steps
    seconds = (time.perf_counter() - start_time) / steps
    megabytes = sum(storage_bytes.values()) / 1e6 * point_count / warm_up["points"]
    return {"points": round(point_count), "megabytes": megabytes, "seconds": seconds}
