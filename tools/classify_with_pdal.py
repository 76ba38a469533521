"""Classify the files of `opengf export` with PDAL's SMRF or PMF, for `opengf study -p predictions`.

    python tools/classify_with_pdal.py EXPORT_DIR OUT_DIR --filter smrf --set window=30 --set slope=0.2

Parameters have the names, units and defaults of this project's filters. PDAL's extended local minimum filter
(elm) first marks low noise as class 7, which its ground filter ignores.
The script needs only the standard library and the `pdal` program.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

Stage = dict[str, Any]
# By filter: PDAL's name for each parameter.
OPTION_NAMES = {
    "smrf": {"cell": "cell", "window": "window", "slope": "slope", "threshold": "threshold", "slope_scale": "scalar"},
    "pmf": {
        "cell": "cell_size",
        "window": "max_window_size",
        "slope": "slope",
        "initial_distance": "initial_distance",
        "max_distance": "max_distance",
    },
}
DEFAULT_WINDOWS = {"smrf": 18.0, "pmf": 33.0}  # metres, at any cell size; the other defaults are PDAL's
# The statistical outlier filter also removes sparse ground under trees, so the default is elm alone.
NOISE_FILTERS = {"elm": ["elm"], "outlier": ["outlier"], "both": ["elm", "outlier"], "none": []}


def build_stages(name: str, settings: dict[str, float], noise: str) -> list[Stage]:
    """Return the PDAL stages of the `noise` filters, and of the ground filter `name` with `settings`."""
    settings = {"window": DEFAULT_WINDOWS[name]} | settings
    if name == "pmf":  # PDAL's PMF opens with a window of max_window_size cells, not metres
        settings["window"] /= settings.get("cell", 1.0)
    options = {OPTION_NAMES[name][parameter]: value for parameter, value in settings.items()}
    noise_stages = [{"type": f"filters.{kind}"} for kind in NOISE_FILTERS[noise]]
    return [*noise_stages, {"type": f"filters.{name}", "ignore": "Classification[7:7]", **options}]


def classify_file(pdal: str, source: Path, target: Path, stages: list[Stage]) -> None:
    """Write `target` atomically, with the scale, offset and point format of `source`. Exit if PDAL fails."""
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch_directory:
        temporary_path = Path(scratch_directory, "classified.laz")
        reader = {"type": "readers.las", "filename": str(source), "nosrs": True}
        writer = {"type": "writers.las", "filename": str(temporary_path), "forward": "all"}
        pipeline = json.dumps([reader, *stages, writer])
        if status := subprocess.run([pdal, "pipeline", "--stdin"], input=pipeline, text=True, check=False).returncode:
            sys.exit(f"Error: PDAL exited with status {status} on {source}.")
        temporary_path.replace(target)


def parse_settings(name: str, assignments: list[str]) -> dict[str, float]:
    """Parse NAME=VALUE texts as parameters of the filter `name`. Exit if a name or value is invalid."""
    settings = {}
    for assignment in assignments:
        parameter, _, text = assignment.partition("=")
        if parameter not in OPTION_NAMES[name]:
            sys.exit(f"Error: {name} has no parameter '{parameter}'. Choose from: {', '.join(OPTION_NAMES[name])}.")
        try:
            settings[parameter] = float(text)
        except ValueError:
            sys.exit(f"Error: {parameter} must be a number, not '{text}'.")
    if not settings.get("cell", 1.0) > 0:
        sys.exit(f"Error: cell must be positive, not {settings['cell']}.")
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--filter", choices=OPTION_NAMES, required=True)
    parser.add_argument("--set", action="extend", nargs="+", default=[], metavar="NAME=VALUE", help="repeatable")
    parser.add_argument("--noise", choices=NOISE_FILTERS, default="elm", help="noise filters (default: %(default)s)")
    parser.add_argument("--pdal", default="pdal", metavar="PROGRAM", help="default: pdal on PATH")
    arguments = parser.parse_args()
    stages = build_stages(arguments.filter, parse_settings(arguments.filter, arguments.set), arguments.noise)
    if not (pdal := shutil.which(arguments.pdal)):
        sys.exit(f"Error: cannot find the program {arguments.pdal}. Install PDAL, or give its path with --pdal.")
    sources = sorted(arguments.export_directory.glob("*.laz"))
    if not sources:
        sys.exit(f"Error: {arguments.export_directory} has no LAZ file. Write them with `opengf export`.")
    targets = [arguments.output_directory / source.name for source in sources]
    if existing := [target for target in targets if target.exists()]:
        sys.exit(f"Error: {existing[0]} exists, and is not overwritten. Delete it, or choose another directory.")
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for source, target in zip(sources, targets, strict=True):
        classify_file(pdal, source, target, stages)
        print(target, flush=True)


if __name__ == "__main__":
    main()
