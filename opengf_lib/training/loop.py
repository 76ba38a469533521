"""The training loop of every network. It is seeded and resumable, and keeps the best-validated weights."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from opengf_lib.cloud import PointCloud
from opengf_lib.errors import InputError, require_between
from opengf_lib.runtime import show_progress
from opengf_lib.training import devices
from opengf_lib.training.checkpoints import read_record, read_tensors, write_tensors
from opengf_lib.training.samplers import LabelledBatch, Sampler

History = list[dict[str, float]]
MEMORY_ADVICE = "Lower batch_size, crop_points or width."


@dataclass(frozen=True)
class Schedule:
    """The length, validation frequency and data augmentation of a training run.

    Parameters
    ----------
    steps, batch_size, seed : int
        Optimizer steps, crops per step, and the seed of sampling and dropout.
    validations, validation_crops : int
        The number of evenly spaced validations, and the crops in each.
    rate_scale : float
        Multiplies the network's learning rate; below 1 for fine-tuning.
    augmentation_probability : float
        For point networks: the probability of each of thinning, synthetic roofs and terrain warping, per crop.
    hard_scene_fraction : float
        For ReliefNet, whose scenes are always augmented: the fraction drawn from the hardest scene types.
    """

    steps: int
    batch_size: int = 4
    seed: int = 0
    validations: int = 10
    validation_crops: int = 24
    rate_scale: float = 1.0
    augmentation_probability: float = 0.0
    hard_scene_fraction: float = 0.0

    def __post_init__(self) -> None:
        require_between(1, math.inf, integer=True, steps=self.steps, batch_size=self.batch_size)
        require_between(1, math.inf, integer=True, validations=self.validations, validation_crops=self.validation_crops)
        require_between(0, 2**32 - 1, integer=True, seed=self.seed)
        require_between(0, 100, rate_scale=self.rate_scale)
        require_between(0, 1, augmentation_probability=self.augmentation_probability)
        require_between(0, 1, hard_scene_fraction=self.hard_scene_fraction)

    @property
    def validation_steps(self) -> set[int]:
        """The steps after which the network is validated and saved. They include the last step."""
        return {math.ceil(self.steps * (index + 1) / self.validations) for index in range(self.validations)}


class TrainableNetwork(devices.Model, Protocol):
    """The methods that the loop calls. `models.network.Network` documents them."""

    def build_sampler(self, clouds: Sequence[PointCloud], schedule: Schedule | None, /) -> Sampler: ...
    def build_optimizer(self, parameters: Iterator[torch.nn.Parameter], /) -> torch.optim.Optimizer: ...
    def get_learning_rate(self, progress: float, /) -> float: ...
    def list_averaged_steps(self, step_count: int, /) -> Sequence[int]: ...
    def compute_loss(self, logits: Tensor, labels: Tensor, class_fractions: Tensor, /) -> Tensor: ...
    def compute_correct_mask(self, logits: Tensor, labels: Tensor, /) -> Tensor: ...


def describe_training(
    network: TrainableNetwork, training: Sequence[PointCloud], validation: Sequence[PointCloud], schedule: Schedule
) -> dict[str, Any]:
    """Return the configuration that determines the result of a training run."""
    return {
        "network": type(network).__name__,
        "settings": network.settings,
        "schedule": asdict(schedule),
        "training": [[cloud.name, cloud.fingerprint] for cloud in training],
        "validation": [[cloud.name, cloud.fingerprint] for cloud in validation],
    }


def train(
    network: TrainableNetwork,
    training: Sequence[PointCloud],
    validation: Sequence[PointCloud],
    schedule: Schedule,
    *,
    device: str = "auto",
    state_file: Path | None = None,
) -> History:
    """Train `network` in place from its current weights, and leave it with the best-validated ones.

    Parameters
    ----------
    training, validation : sequence of PointCloud
        Labelled clouds, in metres. Validation scores fixed crops of the subsampled clouds.
    device : {"auto", "cpu", "cuda"}
    state_file : Path, optional
        The state is saved here at each validation. An interrupted run resumes from it, with the same result.

    Returns
    -------
    list of dict
        Per validation: step, mean loss and points since the previous one, validation_oa (%), and elapsed seconds.

    Raises
    ------
    InputError
        If a cloud is empty, `state_file` belongs to another configuration, or memory runs out.
    """
    target = devices.choose_device(device)
    run = TrainingRun(network.to(target), training, schedule, target)
    validation_batches = _load_validation_batches(network, validation, schedule, target)
    config = describe_training(network, training, validation, schedule)
    if state_file and state_file.exists():
        run.resume_from(state_file, config)
    latest = run.history[-1] if run.history else {"step": 0, "seconds": 0.0}
    step = int(latest["step"])
    start_time = time.perf_counter() - latest["seconds"]
    progress = show_progress(None, "training", total=schedule.steps, initial=step)
    with progress as progress_bar, devices.handle_out_of_memory(MEMORY_ADVICE):
        for stop in sorted(stop for stop in schedule.validation_steps if stop > step):
            row = run.run_steps(range(step + 1, stop + 1), progress_bar)
            row["validation_oa"] = _compute_accuracy(network, validation_batches, target)
            run.record_validation({"step": stop, **row, "seconds": time.perf_counter() - start_time})
            if state_file:
                run.save_state(state_file, config)
            step = stop
    network.load_state_dict(run.best_weights)
    network.eval()
    return run.history


@devices.handle_out_of_memory("Lower validation_crops.")
def _load_validation_batches(
    network: TrainableNetwork, clouds: Sequence[PointCloud], schedule: Schedule, device: torch.device
) -> list[LabelledBatch]:
    """Return the validation crops on `device`, the same for every seed. A CPU is fastest on one crop at a time."""
    groups = batched(range(schedule.validation_crops), schedule.batch_size if devices.is_gpu(device) else 1)
    batches = network.build_sampler(clouds, None).get_validation_batches(groups, np.random.default_rng(0))
    return [(devices.move_to_device(batch, device), labels.to(device)) for batch, labels in batches]


@torch.no_grad()
def _compute_accuracy(network: TrainableNetwork, batches: list[LabelledBatch], device: torch.device) -> float:
    """Return the overall accuracy on `batches`, in percent."""
    network.eval()
    with devices.enable_mixed_precision(device):
        correct_masks = [network.compute_correct_mask(network(batch), labels) for batch, labels in batches]
    return 100 * torch.cat(correct_masks).double().mean().item()


class TrainingRun:
    """The mutable state of a training run, all of which a resumed run restores."""

    def __init__(
        self, network: TrainableNetwork, clouds: Sequence[PointCloud], schedule: Schedule, device: torch.device
    ) -> None:
        self.network = network
        self.schedule = schedule
        self.device = device
        self.sampler = network.build_sampler(clouds, schedule)
        self.optimizer = network.build_optimizer(network.parameters())
        self.best_weights: dict[str, Tensor] = {}
        self.weight_sums: dict[str, Tensor] = {}
        self.history: History = []

    def run_steps(self, steps: range, progress_bar: Any = None) -> dict[str, float]:
        """Return the mean loss and the point count of `steps`. Prefetching stops at the last step."""
        network, schedule, device = self.network, self.schedule, self.device
        # Every generator is seeded from the seed and the step, so there is no generator state to save.
        jobs = (
            self.sampler.sample_batch(schedule.batch_size, np.random.default_rng([schedule.seed, step]), step)
            for step in steps
        )
        class_fractions = self.sampler.class_fractions.to(device)
        total_loss = torch.zeros((), device=device)
        point_count = 0
        for step, (batch, labels) in zip(steps, devices.prefetch_results(jobs, device), strict=True):
            torch.manual_seed(int(np.random.default_rng([schedule.seed, step, 1]).integers(2**62)))  # for dropout
            for group in self.optimizer.param_groups:
                group["lr"] = schedule.rate_scale * network.get_learning_rate((step - 1) / schedule.steps)
            with devices.enable_mixed_precision(device):
                logits = network.train()(devices.move_to_device(batch, device))
            loss = network.compute_loss(logits.float(), labels.to(device, non_blocking=True), class_fractions)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self._accumulate_weights(step)
            total_loss += loss.detach()  # `item()` would synchronise with the GPU
            point_count += len(labels)
            if progress_bar is not None:
                progress_bar.update()
        return {"loss": total_loss.item() / len(steps), "points": point_count}

    def _accumulate_weights(self, step: int) -> None:
        """Add the weights to their sum if `step` is an averaged one. After the last such step, load the mean."""
        steps = self.network.list_averaged_steps(self.schedule.steps)
        if step in steps:
            for name, weight in self.network.state_dict().items():
                self.weight_sums[name] = self.weight_sums.get(name, 0) + weight.cpu()
            if step == steps[-1]:
                self.network.load_state_dict({name: total / len(steps) for name, total in self.weight_sums.items()})

    def record_validation(self, row: dict[str, float]) -> None:
        """Append `row` to the history, and keep the weights if their accuracy is the best within the tolerance."""
        tolerance = self.network.validation_tolerance if self.schedule.augmentation_probability else 0.0
        if all(row["validation_oa"] + tolerance > earlier["validation_oa"] for earlier in self.history):
            self.best_weights = copy.deepcopy(self.network.state_dict())
        self.history.append(row)

    def save_state(self, path: Path, config: dict[str, Any]) -> None:
        """Write the state to `path`."""
        groups: dict[str, Any] = {
            "current": self.network.state_dict(),
            "best": self.best_weights,
            "sum": self.weight_sums,
            "sampler": self.sampler.state_dict(),
            **self.optimizer.state_dict()["state"],  # one group per parameter, named by its index
        }
        tensors = {f"{group}/{name}": value for group, items in groups.items() for name, value in items.items()}
        write_tensors(path, tensors, {"config": config, "history": self.history})

    def resume_from(self, path: Path, config: dict[str, Any]) -> None:
        """Restore the state in `path`. Raise InputError if it was saved with another `config`."""
        record = read_record(path)
        for key, expected in config.items():
            if (saved := record.get("config", {}).get(key)) != expected:
                raise InputError(f"Cannot resume from state_file={path}: {key} is {saved}, expected {expected}.")
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in read_tensors(path).items():
            group, name = key.split("/", 1)
            groups[group][name] = tensor
        self.network.load_state_dict(groups["current"])
        self.sampler.load_state_dict(groups["sampler"])
        self.best_weights = groups["best"]
        self.weight_sums = groups["sum"]
        self.history = record["history"]
        state = {int(group): items for group, items in groups.items() if group.isdigit()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
