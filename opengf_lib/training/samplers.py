"""The protocol of every batch sampler, and the helpers that samplers have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from opengf_lib.cloud import PointCloud
from opengf_lib.errors import InputError
from opengf_lib.training.devices import Batch

LabelledBatch = tuple[Batch, Tensor]


class Sampler(Protocol):
    """A source of labelled batches. `Network.build_sampler` returns one."""

    class_fractions: Tensor

    def sample_batch(self, batch_size: int, rng: np.random.Generator, step: int, /) -> Callable[[], LabelledBatch]:
        """Advance the sampler's state, and return a job that builds the batch. Any thread may run the job."""

    def get_validation_batches(
        self, groups: Iterable[Sequence[int]], rng: np.random.Generator, /
    ) -> list[LabelledBatch]:
        """Return batches without augmentation for `groups` of sample indices."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state that a resumed run needs. It is empty if batches depend only on the seed and the step."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor], /) -> None:
        """Restore the result of `state_dict`."""
        return


def require_points(clouds: Sequence[PointCloud]) -> None:
    """Raise InputError if `clouds` is empty or holds an empty cloud."""
    if not (clouds and all(map(len, clouds))):
        raise InputError("Training and validation each need at least one cloud, and none may be empty.")


def compute_class_fractions(label_arrays: Iterable[np.ndarray], class_count: int) -> Tensor:
    """Return each class's fraction of all labels."""
    counts = sum(np.bincount(labels, minlength=class_count) for labels in label_arrays)
    return torch.tensor(counts / np.sum(counts), dtype=torch.float32)
