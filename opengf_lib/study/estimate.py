"""`--dry-run` on the official dataset: check its files, and estimate what the planned run needs."""

import logging
import time
from collections import ChainMap
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.corpus import Corpus
from opengf_lib.datasets.recipe import BLOCK_SIZE
from opengf_lib.datasets.simulator import simulate
from opengf_lib.datasets.site import TEST_SPLITS
from opengf_lib.io.las import count_points
from opengf_lib.methods import METHODS, NETWORKS, classify, get_recipe
from opengf_lib.study.provenance import describe_torch_device
from opengf_lib.training.costs import measure_step_cost

POINT_BYTES = 25  # coordinates and a label
SCENE_BYTES = 25  # per point: its part of the subsampled cloud, with the k-d tree and the potentials
SCORING_BYTES = 250  # per point of the site being scored: mainly two triangulations
LABELLING_PASSES = 3  # each method labels the test points about this often, over all experiments

log = logging.getLogger(__name__)


def estimate_run(corpus: Corpus, plan: dict[Path, dict[str, Any]]) -> dict[str, float]:
    """Log the corpus's contents, and return the run's hours, memory and disk (both in GB).

    Each method is timed on a simulated town, and scaled by the planned steps and the files' point counts.
    """
    parameters = dict(ChainMap(*plan.values()))  # the earliest notebook wins: `seeds` of 07 and 08 are PointNet's
    rows = [
        (site.split, count_points(site.path), site.path.stat().st_size) for site in corpus.sites.values() if site.path
    ]
    files = pd.DataFrame(rows, columns=["split", "points", "bytes"])
    for split, group in files.groupby("split", sort=False):
        log.info(f"{split}: {len(group)} files, {group['points'].sum():,} points")
    test_points = files[files["split"].isin(TEST_SPLITS)]["points"].sum()
    scored_points = LABELLING_PASSES * test_points
    # Filters are searched on a window of each training and validation block, and on the test sites for the oracle.
    tuning_fraction = min((parameters.get("tuning_window") or BLOCK_SIZE) / BLOCK_SIZE, 1) ** 2
    search_points = test_points + tuning_fraction * (files["points"].sum() - test_points)
    tuning_points = parameters.get("search_budget", 0) * search_points
    town = simulate("S4", 200, 8)
    device = parameters.get("device", "auto")
    batch_size = parameters.get("batch_size", 4)
    recipe_overrides = {key: parameters.get(key, 0) for key in ("steps", "width", "crop_points")}
    seconds = step_bytes = weight_bytes = 0.0
    for name, entry in METHODS.items():
        if name not in NETWORKS:
            seconds += (scored_points + (0 if entry.learned else tuning_points)) * _measure_point_seconds(name, town)
            continue
        settings, steps = get_recipe(name, **recipe_overrides)
        network = entry.load()(**settings)
        cost = measure_step_cost(network, [town], 1, 1, device)
        step_counts = _list_step_counts(name, steps if "steps" in parameters else 0, parameters)
        seconds += sum(step_counts) * batch_size * cost["seconds"]
        step_bytes = max(step_bytes, 2e6 * batch_size * cost["megabytes"])  # doubled for the gradients
        weight_bytes += 4 * (len(step_counts) + 4) * sum(tensor.numel() for tensor in network.parameters())
        coverage_factor = max(parameters.get("coverage", 0.1) / 0.5, 1)  # the default's crops reach about 0.5
        seconds += coverage_factor * scored_points * _measure_point_seconds(network, town, device=device)
    memory_bytes = files["points"].sum() * (POINT_BYTES + SCENE_BYTES) + files["points"].max() * SCORING_BYTES
    label_bytes = (tuning_points + scored_points) * len(METHODS) / 8
    estimate = {"hours": seconds / 3600, "memory": memory_bytes / 1e9, "step_memory": step_bytes / 1e9}
    estimate["disk"] = (files["bytes"].sum() + label_bytes + weight_bytes) / 1e9
    installed_memory = psutil.virtual_memory().total / 1e9
    log.info(
        f"Rough estimate on {describe_torch_device(device)}, from an empty cache: {estimate['hours']:.3g} hours; "
        f"{estimate['memory']:.3g} GB of memory for the points (this computer has {installed_memory:.0f}) "
        f"and {estimate['step_memory']:.3g} GB on the training device; {estimate['disk']:.3g} GB of disk."
    )
    return estimate


def _measure_point_seconds(method: Any, cloud: PointCloud, **options: Any) -> float:
    """Return the seconds per point that `classify` takes on `cloud`, excluding JIT compilation."""
    classify(cloud.crop_window(20).xyz, method, **options)
    start_time = time.perf_counter()
    classify(cloud.xyz, method, **options)
    return (time.perf_counter() - start_time) / len(cloud)


def _list_step_counts(name: str, steps: int, parameters: dict[str, Any]) -> list[int]:
    """Return the step count of each planned training of the network `name`."""
    step_counts = [steps] + [parameters.get("tuning_steps", 0)] * len(parameters.get("grids", []))
    if name == parameters.get("seed_network"):
        step_counts += [parameters["seed_steps"]] * parameters["seeds"]
    if name == parameters.get("region_network"):
        step_counts += [parameters["region_steps"]] * 4  # OpenGF's terrain types
    return step_counts
