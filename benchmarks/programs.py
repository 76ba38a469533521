"""Run one ground filter, a peer's or ours, on saved clouds. Peers need the Python of `make .peers`.

    python programs.py NAME WINDOW POINTS.npy ...

Each runs from coordinates alone, at 1 m cells and its reference defaults; WINDOW 0 is the default window.
The last line printed is the result of `run_clouds`, as JSON.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Job = Callable[[], np.ndarray]  # only this call is timed, not the imports and conversions before it


def prepare_pdal(kind: str, size_option: str, xyz: np.ndarray, window: float | None) -> Job:
    import pdal

    fields = [("X", "f8"), ("Y", "f8"), ("Z", "f8"), ("ReturnNumber", "u1"), ("NumberOfReturns", "u1")]
    points = np.ones(len(xyz), [*fields, ("Classification", "u1"), ("Index", "u4")])
    points["X"], points["Y"], points["Z"] = xyz.T
    points["Index"] = np.arange(len(xyz))
    stage = {"type": f"filters.{kind}", **({size_option: window} if window else {})}
    pipeline = pdal.Pipeline(json.dumps([stage]), arrays=[points])

    def run_filter() -> np.ndarray:
        pipeline.execute()
        result = pipeline.arrays[0]
        ground = np.zeros(len(xyz), bool)
        ground[result["Index"]] = result["Classification"] == 2
        return ground

    return run_filter


def prepare_pysmrf(xyz: np.ndarray, window: float | None) -> Job:
    import pysmrf

    return lambda: ~pysmrf.smrf(*xyz.T, cellsize=1.0, windows=int(window or 18), workers=-1)[3]


def prepare_csf(xyz: np.ndarray, window: float | None) -> Job:
    import CSF

    cloth = CSF.CSF()
    cloth.setPointCloud(xyz)

    def run_filter() -> np.ndarray:
        ground_indices = CSF.VecInt()
        cloth.do_filtering(ground_indices, CSF.VecInt(), False)
        ground = np.zeros(len(xyz), bool)
        ground[np.array(ground_indices, dtype=int)] = True
        return ground

    return run_filter


def prepare_sylva(xyz: np.ndarray, window: float | None) -> Job:
    import sylva

    cloud = sylva.PointCloud(xyz)
    settings = {"cloth_resolution": 1.0, "rigidness": 3, "class_threshold": 0.5, "return_mask": True}
    return lambda: sylva.ground.classify_ground_csf(cloud, **settings)


def prepare_library_method(name: str, xyz: np.ndarray, window: float | None) -> Job:
    from opengf_lib import classify

    options: dict[str, Any] = {"building_size" if name == "ptd" else "window": window} if window else {}
    warm_up_xyz = np.random.default_rng(0).uniform(0, 30, (900, 3))
    for points in (warm_up_xyz, xyz[:10_000]):  # loads the compiled code, as an import would
        classify(points, name, **options)
    return partial(classify, xyz, name, **options)


PEERS: dict[str, Callable[[np.ndarray, float | None], Job]] = {
    "PDAL SMRF": partial(prepare_pdal, "smrf", "window"),
    "PDAL PMF": partial(prepare_pdal, "pmf", "max_window_size"),
    "pysmrf": prepare_pysmrf,
    "cloth-simulation-filter": prepare_csf,
    "sylva-rs CSF": prepare_sylva,
}


def get_peak_memory() -> int:
    """Return the peak RSS in bytes. On Linux, `getrusage` would include the parent process."""
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_clouds(name: str, paths: list[Path], window: float | None) -> dict[str, Any]:
    """Replace each saved cloud by its ground mask. Return each one's wall and CPU seconds, and the peak memory."""
    prepare_job = PEERS.get(name, partial(prepare_library_method, name))
    seconds, cpu_seconds = [], []
    for path in paths:
        job = prepare_job(np.load(path), window)
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        ground = job()
        seconds.append(time.perf_counter() - start_time)
        cpu_seconds.append(time.process_time() - start_cpu_time)
        np.save(path, ground)
        del job  # releases the cloud before the next one is loaded
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_mb": get_peak_memory() / 1e6}


if __name__ == "__main__":
    name, window, *paths = sys.argv[1:]
    print(f"\n{json.dumps(run_clouds(name, list(map(Path, paths)), float(window) or None))}", flush=True)
