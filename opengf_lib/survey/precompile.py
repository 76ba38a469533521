"""`python -m opengf_lib.survey.precompile`: fill numba's cache for `opengf classify` and `opengf dtm`."""

import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from opengf_lib.survey import classify_files, write_terrain


def run_default_commands(directory: Path) -> None:
    """Run both commands in `directory`, on a synthetic survey with a dense and a sparse area in separate tiles."""
    rng = np.random.default_rng(0)
    dense = rng.uniform(0, [60, 60, 0.05], (20_000, 3))
    dense[::3, 2] += rng.exponential(2, len(dense[::3]))  # vegetation
    corridor = rng.uniform(0, [3100, 8, 0.3], (8000, 3))  # longer than one tile
    survey = directory / "survey.xyz"
    np.savetxt(survey, np.concatenate([dense, corridor]), fmt="%.3f")
    classify_files([survey], directory / "classified.laz")
    write_terrain([survey], directory / "dtm.tif")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the synthetic survey has no CRS
    with TemporaryDirectory() as temporary_directory:
        os.environ["OPENGF_CACHE"] = temporary_directory
        run_default_commands(Path(temporary_directory))
