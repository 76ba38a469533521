"""`PointNetRuns`: loads stored or cached PointNet runs, and trains the others locally or on a Dask cluster."""

import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from opengf_lib.cache import Key
from opengf_lib.cloud import PointCloud
from opengf_lib.cluster import connect_cluster, iterate_completed
from opengf_lib.datasets.corpus import load_dataset
from opengf_lib.datasets.semantic import Dataset
from opengf_lib.errors import require_between
from opengf_lib.methods import list_source_modules
from opengf_lib.metrics import compute_class_scores, merge_vegetation_classes
from opengf_lib.runtime import show_progress
from opengf_lib.stored import Result
from opengf_lib.study.notebook import Run
from opengf_lib.study.provenance import describe_torch_device
from opengf_lib.study.sensitivity import SweepConfig, build_pointnet, build_schedule, prepare_area, run_config
from opengf_lib.training.blocks import FEATURE_SETS, BlockSampler, build_feature_table
from opengf_lib.training.costs import measure_step_cost
from opengf_lib.training.devices import choose_device

# Enables transparent huge pages for large tensors on Linux. Page faults take up to a third of a PointNet step.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
_TRAINING_LOCK = threading.Lock()  # all threads of a worker share torch's random generator
INFERENCE_COST = 1 / 3  # of a forward pass, relative to a training step
MIN_REPORTED_POINTS = 1e6  # training on fewer points takes about as long as estimating its cost


def build_parameter_grid(base: SweepConfig, seeds: int, **values: Sequence[Any]) -> list[SweepConfig]:
    """Return the configuration of every distinct combination of `values` and seeds.

    Parameters
    ----------
    base : SweepConfig
        Provides the other fields, and the first seed.
    seeds : int
        The number of consecutive seeds.
    **values
        The levels of each varied field.

    Examples
    --------
    >>> [(config.batch_size, config.seed) for config in build_parameter_grid(SweepConfig(), 2, batch_size=[24, 36])]
    [(24, 0), (24, 1), (36, 0), (36, 1)]
    """
    require_between(1, 1000, integer=True, seeds=seeds)
    values |= {"seed": range(base.seed, base.seed + seeds)}
    changes = (dict(zip(values, combination, strict=True)) for combination in itertools.product(*values.values()))
    return list(dict.fromkeys(replace(base, **change) for change in changes))


class PointNetRuns:
    """The PointNet runs on one dataset. Every `load_` method trains the runs that are neither stored nor cached.

    Parameters
    ----------
    run : Run
    dataset : str
        french, village, dutch, vaihingen, dales or luxembourg.
    window : float
        The side of the central square of each area, in metres; 0 selects the whole area.
    scheduler : str
        The address of a Dask cluster; training is local if it is empty.
    device : str
        auto, cpu or cuda.
    """

    def __init__(self, run: Run, dataset: str, window: float = 0, scheduler: str = "", device: str = "auto") -> None:
        self.run, self.scheduler, self.device = run, scheduler, device
        self.dataset = load_dataset(dataset, run.corpus).crop_window(window)

    def load_scores(self, experiments: Mapping[str, Sequence[SweepConfig]]) -> pd.DataFrame:
        """Return a row of configuration, test scores (%) and provenance for each run of each named experiment."""
        entries = [(name, config) for name, configs in experiments.items() for config in configs]
        results = self._get_results([config for _, config in entries])
        classes, rows = self.dataset.classes, []
        for (name, config), result in zip(entries, results, strict=True):
            record = result.rows[0]
            confusion = np.array(record["test_confusion"])
            row = {"experiment": name, "dataset": self.dataset.name, **asdict(config)}
            row |= {"budget": record["blocks"], "steps": record["steps"]}
            row["validation_oa"] = compute_class_scores(np.array(record["validation_confusion"]), classes)["oa"]
            row["merged_oa"] = compute_class_scores(*merge_vegetation_classes(confusion, classes))["oa"]
            row |= compute_class_scores(confusion, classes)
            row |= {"seconds": record["seconds"], "hardware": record["hardware"], "source": result.source}
            rows.append(row | {"commit": (result.commit or "")[:7]})
        return pd.DataFrame(rows)

    def load_confusion_matrices(self, configs: Sequence[SweepConfig]) -> np.ndarray:
        """Return the point counts on the test areas, with shape (runs, true classes, predicted classes)."""
        return np.array([result.rows[0]["test_confusion"] for result in self._get_results(configs)])

    def load_predictions(self, config: SweepConfig) -> list[tuple[PointCloud, np.ndarray]]:
        """Return each test area, after any thinning or class removal, with its predicted classes."""
        labels = self._get_results([config], "pointnet_labels")[0].arrays["labels"]
        config = replace(config, features="xyz")  # skips the height feature
        clouds = [prepare_area(cloud, self.dataset, config) for cloud in self.dataset.areas["test"]]
        offsets = np.cumsum([len(cloud) for cloud in clouds])[:-1]
        return list(zip(clouds, np.split(labels, offsets), strict=True))

    def load_learning_curves(self, configs: Sequence[SweepConfig]) -> pd.DataFrame:
        """Return a row of configuration, `step`, mean training `loss` and `validation_oa` (%) for each validation."""
        results = self._get_results(configs, "pointnet_curves")
        pairs = zip(configs, results, strict=True)
        return pd.DataFrame(asdict(config) | row for config, result in pairs for row in result.rows)

    def _build_key(self, config: SweepConfig, kind: str) -> Key:
        modules = [SweepConfig.__module__, *list_source_modules("smrf")]  # SMRF provides the height feature
        return Key(kind, {"dataset": self.dataset, **asdict(config)}, modules)

    def _get_results(self, configs: Sequence[SweepConfig], kind: str = "pointnet_runs") -> list[Result]:
        self.run.seeds.update(config.seed for config in configs)
        keys = {config: self._build_key(config, kind) for config in configs}
        results = {config: result for config, key in keys.items() if (result := self.run.cache.find(key))}
        missing = [config for config in keys if config not in results]
        for features in {config.features for config in missing}:  # a missing attribute raises before any training
            for cloud in itertools.chain(*self.dataset.areas.values()):
                build_feature_table(cloud[:1], [name for name in FEATURE_SETS[features] if name != "height"])
        if missing:
            self._report_cost(missing)
            for config, outcome in self._train_configs(missing):
                results_by_kind = build_results(outcome)
                for name, result in results_by_kind.items():
                    self.run.cache.save(self._build_key(config, name), result)
                results[config] = results_by_kind[kind]
        return [self.run.cache.keep_result(keys[config], results[config]) for config in configs]

    def _report_cost(self, configs: list[SweepConfig]) -> None:
        """Print the estimated duration of `configs`, extrapolated from one timed step per width."""
        clouds = self.dataset.areas["train"]
        labelled_points = sum(map(len, self.dataset.areas["validation"] + self.dataset.areas["test"]))
        networks = {
            size: build_pointnet(self.dataset, SweepConfig(size, features="xyz"))
            for size in {config.block_size for config in configs if config.epochs}
        }
        block_counts = {size: len(BlockSampler(clouds, network).blocks) for size, network in networks.items()}
        budgets = [
            config.epochs * block_counts[config.block_size] if config.epochs else config.budget for config in configs
        ]
        if np.dot(budgets, [config.points_per_block for config in configs]) < MIN_REPORTED_POINTS:
            return
        seconds_per_point, seconds = {}, 0.0
        for config, budget in zip(configs, budgets, strict=True):
            if config.width not in seconds_per_point:
                network = build_pointnet(self.dataset, replace(config, features="xyz"))
                cost = measure_step_cost(network, clouds, config.batch_size, 1, self.device)
                seconds_per_point[config.width] = cost["seconds"] / cost["points"]
            schedule = build_schedule(config, budget)
            validation_points = schedule.validations * schedule.validation_crops * config.points_per_block
            points = budget * config.points_per_block + INFERENCE_COST * (validation_points + labelled_points)
            seconds += points * seconds_per_point[config.width]
        duration = f"{seconds / 3600:.1f} h" if seconds > 7200 else f"{np.ceil(seconds / 60):.0f} min"
        message = f"PointNet runs to train on {self.dataset.name}: {len(configs)}. "
        message += f"Estimated time on {describe_torch_device(self.device)}: {duration}."
        if self.scheduler:
            message += " The cluster's workers divide it between them."
        elif any(config.epochs for config in configs):
            message += " For a cheaper variant, interrupt the run and set quick=True."
        print(message, file=sys.stderr, flush=True)

    def _train_configs(self, configs: list[SweepConfig]) -> Iterator[tuple[SweepConfig, dict[str, Any]]]:
        """Yield each outcome on completion, so that an interruption loses no finished run."""
        if not self.scheduler:
            for config in show_progress(configs, "runs"):
                yield config, _run_task(self.dataset, config, self.device)
            return
        import dask.config

        # The task graph is large on purpose: it holds the areas, which are sent once.
        options = {"distributed.admin.large-graph-warning-threshold": "1TB"}
        with connect_cluster(self.scheduler) as client, dask.config.set(options):
            gpu_indices = assign_gpu_indices(client.scheduler_info(n_workers=-1)["workers"])
            # Unlike scattered data, the result of a task survives the loss of a worker.
            dataset = client.submit(_get_dataset, self.dataset, pure=False)
            futures = {
                client.submit(_run_task, dataset, config, self.device, gpu_indices, pure=False): config
                for config in configs
            }
            for future in iterate_completed(client, list(futures), "runs"):
                yield futures[future], future.result()


def build_results(outcome: dict[str, Any]) -> dict[str, Result]:
    """Split the outcome of a run by kind, so that labels and learning curves are stored only where they are used."""
    test_oa = float(100 * np.trace(outcome["test"]) / outcome["test"].sum())
    summary = {"test_oa": test_oa, "hardware": outcome["hardware"]}
    row = {"blocks": outcome["budget"], "steps": outcome["steps"], "seconds": outcome["seconds"], **summary}
    row |= {f"{split}_confusion": outcome[split].tolist() for split in ("validation", "test")}
    curve = [
        {name: entry[name] for name in ("step", "loss", "validation_oa")} | {"hardware": outcome["hardware"]}
        for entry in outcome["history"]
    ]
    return {
        "pointnet_runs": Result([row]),
        "pointnet_labels": Result([summary], {"labels": outcome["labels"]}),
        "pointnet_curves": Result(curve),
    }


def assign_gpu_indices(workers: dict[str, dict[str, Any]]) -> dict[str, int]:
    """Number the workers of each host from 0, so that they use different GPUs."""
    worker_counts: Counter[str] = Counter()
    indices = {}
    for address, worker in sorted(workers.items()):
        indices[address] = worker_counts[worker["host"]]
        worker_counts[worker["host"]] += 1
    return indices


def _get_dataset(dataset: Dataset) -> Dataset:
    return dataset


def _run_task(
    dataset: Dataset, config: SweepConfig, device: str, gpu_indices: dict[str, int] | None = None
) -> dict[str, Any]:
    gpu_context: Any = nullcontext()
    if gpu_indices and choose_device(device).type == "cuda":
        from distributed import get_worker

        gpu_context = torch.cuda.device(gpu_indices.get(get_worker().address, 0) % torch.cuda.device_count())
    with _TRAINING_LOCK, gpu_context:
        return run_config(dataset, config, device) | {"hardware": describe_torch_device(device)}
