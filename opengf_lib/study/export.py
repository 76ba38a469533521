"""`opengf export`: write the clouds that the benchmark notebook scores."""

import logging
from pathlib import Path

from opengf_lib.datasets.corpus import load_corpus
from opengf_lib.study.inputs import list_benchmark_inputs
from opengf_lib.study.parameters import Parameters
from opengf_lib.study.predictions import export_clouds
from opengf_lib.study.runner import plan_study

log = logging.getLogger(__name__)


def export_benchmark(profile: str, overrides: Parameters, directory: Path) -> list[Path]:
    """Write the clouds that notebook 04 scores with `profile` and `overrides` to `directory`, without labels."""
    (parameters,) = plan_study(profile, ["04"], overrides).values()
    inputs = dict(list_benchmark_inputs(parameters))
    corpus = load_corpus(parameters["corpus"], windows=list(inputs.items()))
    if corpus.name == "simulated":
        log.warning(f"Exporting SIMULATED data, not real lidar. {corpus.fallback_reason}")
    clouds = corpus.load_test_cases(parameters["window"])
    if "unseen" in inputs:
        clouds += corpus.load_split("unseen", inputs["unseen"])
    paths = export_clouds(clouds, directory)
    for path, cloud in zip(paths, clouds, strict=True):
        log.info(f"{path}: {len(cloud):,} points")
    return paths
