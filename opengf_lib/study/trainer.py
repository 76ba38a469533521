"""`Trainer`: cached, resumable training of networks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from opengf_lib.cache import Key
from opengf_lib.cloud import PointCloud
from opengf_lib.errors import InputError, require_known
from opengf_lib.methods import METHODS, list_source_modules
from opengf_lib.metrics import Reference
from opengf_lib.paths import WEIGHTS
from opengf_lib.stored import Result
from opengf_lib.study.evaluator import (
    Evaluator,
    describe_architecture,
    get_prediction_options,
    hash_weights,
    unpack_mask,
)
from opengf_lib.study.provenance import describe_torch_device

if TYPE_CHECKING:
    from opengf_lib.models.network import Network
    from opengf_lib.training.loop import Schedule

SIMULATED_STEPS = 5


@dataclass(frozen=True)
class TrainingResult:
    """A trained network and the record of its training."""

    network: Network
    history: pd.DataFrame
    hardware: str
    record: dict[str, Any]
    config: dict[str, Any]  # of its row in the stored table of trainings
    commit: str | None  # of that row, if it exists

    @property
    def stored(self) -> bool:
        """Whether the shipped weights have this configuration, so that nothing was trained."""
        return self.commit is not None


@dataclass(frozen=True)
class Trial:
    """The scores of a network that was trained only to be evaluated."""

    rows: pd.DataFrame  # one per test cloud; `source` is "stored" or "trained here"
    labels: list[np.ndarray]  # one ground mask per test cloud, with `keep_labels`


@dataclass
class Trainer:
    """Trains networks through a cache. A class that is not registered trains every time.

    Parameters
    ----------
    evaluator : Evaluator
        Scores the trials, and provides the cache and the corpus.
    seeds : set of int
        Receives the seed of each trial.
    """

    evaluator: Evaluator = field(default_factory=Evaluator)
    seeds: set[int] = field(default_factory=set)

    def limit_steps(self, budget: int, per_step: int = 1) -> int:
        """Return `budget`, capped at SIMULATED_STEPS * `per_step` on the simulated corpus, unless retraining.

        No result is stored for that corpus, so the full budgets would take hours.
        """
        if self.evaluator.corpus.name == "simulated" and not self.evaluator.cache.retrain:
            return min(budget, SIMULATED_STEPS * per_step)
        return budget

    def train(
        self,
        architecture: type[Network],
        settings: dict[str, Any],
        training: Sequence[PointCloud],
        validation: Sequence[PointCloud],
        schedule: Schedule,
        device: str = "auto",
        start: Network | None = None,
    ) -> TrainingResult:
        """Train a network, unless the result is stored or cached. An interrupted training resumes.

        Parameters
        ----------
        architecture, settings
            The network is `architecture(**settings)`, initialised from the schedule's seed.
        training, validation, schedule, device
            As in `opengf_lib.train`.
        start : Network, optional
            Its weights replace the initial ones.

        Returns
        -------
        TrainingResult
        """
        import torch

        from opengf_lib.training import checkpoints, loop

        network, config = _build_network(architecture, settings, training, validation, schedule, start)
        code = describe_architecture(architecture)
        if code and "code" in code:
            config["code"] = code["code"]
        key = Key("trainings", config, [loop.__name__, architecture.__module__])

        def run_training(state_file: Path | None = None) -> Result:
            history = loop.train(network, training, validation, schedule, device=device, state_file=state_file)
            weights = {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()}
            return Result([{"history": history, "hardware": describe_torch_device(device)}], weights)

        def resume_training() -> Result:
            state_file = key.path.with_suffix(f".{key.source[:12]}.state")
            try:
                checkpoints.read_tensors(state_file)
            except InputError:  # missing or corrupt
                state_file.unlink(missing_ok=True)
            result = run_training(state_file)
            state_file.unlink(missing_ok=True)
            return result

        result = self.evaluator.cache.get(key, resume_training) if code else run_training()
        if result.commit:
            path = WEIGHTS / result.rows[0]["weights"]
            network = checkpoints.load_network(path, architecture)
            record = checkpoints.read_record(path)
        else:
            network.load_state_dict({name: torch.from_numpy(array) for name, array in result.arrays.items()})
            record = loop.describe_training(network, training, validation, schedule) | result.rows[0]
            record["start"] = config["start"]
        history = pd.DataFrame(record["history"])
        return TrainingResult(network.eval(), history, record["hardware"], record, config, result.commit)

    def run_trial(
        self,
        method: str,
        settings: dict[str, Any],
        training: Sequence[PointCloud],
        schedule: Schedule,
        tests: Sequence[PointCloud],
        *,
        validation: Sequence[PointCloud] = (),
        start: Network | None = None,
        keep_labels: bool = False,
        coverage: float = 0.1,
        device: str = "auto",
    ) -> Trial:
        """Train a registered network and score it without denoising, as the paper does, unless stored or cached.

        Parameters
        ----------
        method : str
            A network's name in METHODS.
        settings, training, schedule, start, device
            As in `train`.
        tests : sequence of PointCloud
            The clouds to score.
        validation : sequence of PointCloud
            Selects the weights. If empty, the last weights are used, so every cloud outside `training` is unseen.
        keep_labels : bool
            Also return the ground masks.
        coverage : float
            As in `classify`.

        Returns
        -------
        Trial
        """
        require_known("network", method, [name for name, entry in METHODS.items() if entry.learned])
        if not validation:
            schedule = replace(schedule, validations=1, validation_crops=1)
            validation = training[:1]
        arguments = (METHODS[method].load(), settings, training, validation, schedule)
        _, config = _build_network(*arguments, start)
        config |= {"tests": list(tests), "coverage": coverage, "labels": keep_labels}

        def compute_trial() -> Result:
            network = self.train(*arguments, device, start).network
            options = get_prediction_options(method, coverage, device) | {"denoise": False}
            rows = [self.evaluator.score(network, cloud, **options) for cloud in tests]
            masks = (self.evaluator.label_cloud(network, cloud, **options) for cloud in tests if keep_labels)
            return Result(rows, {f"labels_{index}": np.packbits(mask) for index, mask in enumerate(masks)})

        modules = ["opengf_lib.training.loop", Reference.__module__, *list_source_modules(method)]
        if METHODS[method].source:
            result = self.evaluator.cache.get_publishable(Key("trials", config, modules), compute_trial)
        else:  # its training and its labels are cached by its code
            result = compute_trial()
        self.seeds.add(schedule.seed)
        rows = pd.DataFrame(result.rows).assign(site=[cloud.name for cloud in tests])
        rows.insert(0, "method", METHODS[method].label)
        labels = [unpack_mask(result.arrays[f"labels_{i}"], rows["points"][i]) for i in range(len(result.arrays))]
        return Trial(rows.assign(steps=schedule.steps, seed=schedule.seed, source=result.source), labels)


def _build_network(
    architecture: type[Network],
    settings: dict[str, Any],
    training: Sequence[PointCloud],
    validation: Sequence[PointCloud],
    schedule: Schedule,
    start: Network | None,
) -> tuple[Network, dict[str, Any]]:
    """Return the initial network of a training, and the training's configuration."""
    import torch

    torch.manual_seed(schedule.seed)
    network = architecture(**settings)
    if start is not None:  # a module that `start` lacks keeps its random initialisation
        network.load_state_dict(network.state_dict() | start.state_dict())
    return network, {
        "network": architecture.__name__,
        "settings": network.settings,
        "schedule": asdict(schedule),
        "training": list(training),
        "validation": list(validation),
        "start": None if start is None else hash_weights(start),
    }
