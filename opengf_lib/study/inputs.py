"""Which sites each notebook reads, so that the runner can download them first, under one progress bar.

Any other site, such as one that a trial or a filter search needs if it is not stored, is downloaded on first use.
"""

import logging
from pathlib import Path
from typing import Any

from opengf_lib.datasets.catalog import read_catalog
from opengf_lib.datasets.corpus import CORPORA
from opengf_lib.datasets.semantic import list_dataset_sites
from opengf_lib.datasets.site import TEST_SPLITS
from opengf_lib.errors import InputError

TESTS = tuple(TEST_SPLITS)
DEVELOPMENT_SPLITS = ("train", "validation")
STEEP_SITES = ("fr_mountain_forest_2", "ky_robinson_forest", "nz_ripapa_island")
# By notebook: the splits that it reads at each window parameter. `site` and `tile` are parameters that name a site.
INPUTS: dict[str, dict[str, tuple[str, ...]]] = {
    "00": {"site_window": ("tile",)},
    "01": {"training_window": (*DEVELOPMENT_SPLITS, "transfer"), "window": TESTS, "whole": ("site",)},
    "02": {"window": (*TESTS, *STEEP_SITES), "site_window": ("site",)},
    "03": {"training_window": (*DEVELOPMENT_SPLITS, "site"), "window": ("validation",)},
    "05": {"window": TESTS, "outlier_window": ("test_i",)},
    "06": {"window": ("test_ii",)},
    "09": {"window": ("transfer", "isprs"), "density_window": ("test_i",), "trial_window": ("validation", "transfer")},
    "10": {
        "window": (*TESTS, "isprs"),
        "training_window": DEVELOPMENT_SPLITS,
        "trial_window": ("validation",),
        "site_window": ("site",),
    },
    "11": {"site_window": ("tile",)},
}
# The others need OpenGF's three test sites, classes beyond ground, or the tables of those notebooks.
DIRECTORY_NOTEBOOKS = ("00", "01", "02", "03", "04", "09", "11")

log = logging.getLogger(__name__)


def select_notebooks(plan: dict[Path, dict[str, Any]], require_all: bool) -> dict[Path, dict[str, Any]]:
    """Return `plan` without the notebooks that cannot read their corpus. With `require_all`, raise InputError."""
    skipped = [
        path for path in plan if plan[path]["corpus"] not in CORPORA and path.name[:2] not in DIRECTORY_NOTEBOOKS
    ]
    if skipped:
        names = ", ".join(path.stem for path in skipped)
        reason = f"A corpus directory runs only notebooks {', '.join(DIRECTORY_NOTEBOOKS)}."
        if require_all:
            raise InputError(f"Cannot run {names}. {reason}")
        log.warning(f"Skipping {names}. {reason}")
    return {path: parameters for path, parameters in plan.items() if path not in skipped}


def list_benchmark_inputs(parameters: dict[str, Any]) -> list[tuple[str, float]]:
    """Return the (split, window in metres) pairs that notebook 04 scores. Only `reference` reads the unseen split."""
    inputs = [(split, parameters["window"]) for split in TEST_SPLITS]
    return [*inputs, ("unseen", 0)] if parameters["profile"] == "reference" else inputs


def list_inputs(notebook: str, parameters: dict[str, Any]) -> list[tuple[str, float]]:
    """Return the (split or site, window in metres) pairs that the notebook with this number reads."""
    if parameters.get("survey"):
        return []
    inputs = [
        (parameters.get(name, name), parameters.get(window, 0))
        for window, names in INPUTS.get(notebook, {}).items()
        for name in names
    ]
    if notebook == "04":
        inputs += list_benchmark_inputs(parameters)
    datasets = {parameters.get("dataset"), parameters.get("feature_dataset")} & read_catalog()["areas"].keys()
    return inputs + [(site, 0) for site in list_dataset_sites(datasets)]
