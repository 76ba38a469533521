"""Time every documented function and command on a small and a large simulated S5 scene, not used for tuning."""

import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from opengf_lib import classify, survey, terrain
from opengf_lib.cloud import PointCloud
from opengf_lib.datasets import benchmarks, recipe, scenes
from opengf_lib.datasets.simulator import simulate
from opengf_lib.io.crs import build_metric_crs
from opengf_lib.io.las import build_las, read_cloud, write_las
from opengf_lib.methods import METHODS
from opengf_lib.metrics import Reference

OPENGF = Path(sys.executable).with_name("opengf")
THREAD_COUNT = os.process_cpu_count() or 1
# Every timed program may use all cores, whatever limits the calling shell sets.
THREAD_VARIABLES = dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(THREAD_COUNT))
SIDES = (40, 110, 700)  # metres; the first is the JIT warm-up
simulate_town = partial(simulate, "S5", seed=31)


def measure_command(command: list[Any]) -> dict[str, float]:
    """Return the wall time in seconds and the peak RSS in MB of `command`."""
    start_time = time.perf_counter()
    peak = 0
    environment = os.environ | THREAD_VARIABLES
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment) as process:
        while process.poll() is None:  # polled, because the kernel's peak RSS includes this parent process
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"{command} failed.")
    return {"seconds": time.perf_counter() - start_time, "peak_mb": peak / 1e6}


def _iter_towns(sides: tuple[int, ...]) -> Iterator[tuple[int, PointCloud, Path]]:
    """Yield each side, its cloud, and a LAZ copy in a temporary directory."""
    for side in sides:
        with tempfile.TemporaryDirectory() as directory:
            cloud = simulate_town(size=side)
            path = Path(directory, "town.laz")
            write_las(path, build_las(cloud.xyz, cloud.classes, 0.001, build_metric_crs(32632)))
            yield side, cloud, path


def measure_functions(_: object) -> pd.DataFrame:
    """Measure the seconds of each documented function, in one process."""
    logging.disable()
    seconds: dict[str, dict[str, float]] = {}
    for side, cloud, path in _iter_towns(SIDES):
        xyz, ground = cloud.xyz, cloud.ground
        directory = path.parent
        calls: dict[str, Callable[[], object]] = {
            **{f"classify, {name}": partial(classify, xyz, name) for name in METHODS},
            "read_cloud": partial(read_cloud, path),
            "terrain_model": partial(terrain.terrain_model, xyz, ground),
            "height_above_ground": partial(terrain.height_above_ground, xyz, ground),
            "Reference.scores": partial(Reference(xyz, ground).scores, classify(xyz, "pmf")),
            "classify_files": partial(survey.classify_files, [path], directory / "ground.laz"),
            "write_terrain": partial(survey.write_terrain, [path], directory / "terrain.tif"),
            "score_files": partial(survey.score_files, directory / "ground.laz", path),
            "view_files": partial(survey.view_files, [path], directory / "view.png"),
            "inspect_files": partial(survey.inspect_files, [path]),
            "read_square": partial(survey.read_square, [path], 300),
            "merge_classes": partial(recipe.merge_classes, cloud),
            "cut_blocks": partial(recipe.cut_blocks, cloud),
            "statistics": partial(recipe.statistics, [cloud]),
            "describe_scene": partial(scenes.describe_scene, cloud),
            "write_opengf": partial(benchmarks.write_opengf, directory, [(cloud, "train", "S5")]),
            "simulate": partial(simulate_town, size=side),
        }
        for name, call in calls.items():
            start_time = time.perf_counter()
            call()
            seconds.setdefault(f"{len(cloud):,} points", {})[name] = time.perf_counter() - start_time
    logging.disable(logging.NOTSET)
    return pd.DataFrame(seconds).iloc[:, 1:].reset_index(names="function")


def measure_formats(_: object) -> pd.DataFrame:
    """Measure the wall time (s) and peak RSS (MB) of every command and input format."""
    rows = []
    for _, cloud, path in _iter_towns(SIDES[1:]):
        text, ply = path.with_suffix(".csv"), path.with_suffix(".ply")
        np.savetxt(text, cloud.xyz, "%.3f", ",", header="x,y,z", comments="")
        fields = "".join(f"property double {axis}\n" for axis in "xyz")
        header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(cloud)}\n{fields}end_header\n"
        ply.write_bytes(header.encode() + cloud.xyz.tobytes())
        commands: dict[str, list[Any]] = {"--help": ["--help"], "classify": ["classify", path, "-o", path.parent / "0"]}
        for source in (path, text, ply):
            target = path.parent / f"copy{source.suffix}"
            name = f"classify --method smrf, {source.suffix}"
            commands[name] = ["classify", source, "-o", target, "--method", "smrf"]
        commands["dtm"] = ["dtm", path, "-o", path.with_suffix(".tif")]
        commands["score"] = ["score", path.parent / "0" / path.name, path]
        commands["view -o"] = ["view", path, "-o", path.with_suffix(".png")]
        for name, arguments in commands.items():
            rows.append({"points": len(cloud), "command": name, **measure_command([OPENGF, *arguments])})
    return pd.DataFrame(rows)
