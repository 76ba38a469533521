"""`make bench`: compare the library's methods with other implementations. Run nothing else on the machine meanwhile.

    python benchmarks/bench.py [PART ...]

Without arguments it runs DEFAULT_PARTS, in under five minutes on two cores; PARTS lists the others.
Each table is printed, saved in runs/bench, and written into docs/performance.md if that page has markers for it.
"""

import argparse
import json
import math
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml
from interfaces import OPENGF, THREAD_COUNT, THREAD_VARIABLES, measure_command, measure_formats, measure_functions
from report import format_table, replace_section

from opengf_lib import __version__, classify
from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.catalog import list_files, read_catalog
from opengf_lib.datasets.corpus import Corpus, load_corpus
from opengf_lib.datasets.download import fetch_files
from opengf_lib.datasets.sampling import thin_cloud
from opengf_lib.datasets.simulator import add_outliers, simulate
from opengf_lib.datasets.site import TEST_SPLITS
from opengf_lib.io.las import build_las, count_points, write_points
from opengf_lib.methods import FILTERS, METHODS, NETWORKS
from opengf_lib.study.provenance import describe_cpu

PROJECT = Path(__file__).resolve().parents[1]
REFERENCE_SCRIPT = PROJECT / "tests" / "time_reference_steps.py"
PAGE = PROJECT / "docs" / "performance.md"
OUTPUT_DIRECTORY = Path("runs/bench")
PEER_PYTHON = PROJECT / ".peers" / "bin" / "python"
LIBRARIES = ("numpy", "numba", "onnxruntime", "laspy", "lazrs")
REFERENCES = {"smrf": "pysmrf", "pmf": "PDAL PMF", "csf": "cloth-simulation-filter"}
# PTD and MCC have no implementation among the peers, so PDAL's SMRF gives their scale.
FASTEST_PEERS = {"smrf": "PDAL SMRF", "pmf": "PDAL PMF", "csf": "sylva-rs CSF", "ptd": "PDAL SMRF", "mcc": "PDAL SMRF"}
COMMAND_REPEATS = {"dk_village": 3, "si_ljubljana_centre": 1}  # by site; its file is only timed, never scored
MEMORY_POINTS = 60_000_000


class ProgramResult(NamedTuple):
    """The concatenated ground masks of some clouds, each cloud's timings, and the process's peak memory."""

    ground: np.ndarray
    seconds: list[float]
    cpu_seconds: list[float]
    peak_mb: float

    def summarise_cost(self, prefix: str = "") -> dict[str, float]:
        seconds = sum(self.seconds)
        costs = {"seconds": seconds, "cores used": sum(self.cpu_seconds) / seconds, "peak MB": self.peak_mb}
        return {prefix + name: value for name, value in costs.items()}


def run_program(name: str, *clouds: np.ndarray, window: float = 0) -> ProgramResult:
    """Run a peer, or a library method at its defaults, on each array of coordinates in one subprocess."""
    python = sys.executable if name in METHODS else PEER_PYTHON
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.npy") for index in range(len(clouds))]
        for path, xyz in zip(paths, clouds, strict=True):
            np.save(path, xyz)
        command = [python, Path(__file__).with_name("programs.py"), name, str(window), *paths]
        result = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | THREAD_VARIABLES)
        if result.returncode:
            raise RuntimeError(f"{name} failed:\n{result.stderr}")
        ground = np.concatenate([np.load(path) for path in paths])
        return ProgramResult(ground, **json.loads(result.stdout.splitlines()[-1]))


def compute_accuracy(ground: np.ndarray, reference: np.ndarray) -> float:
    return 100 * float(np.mean(ground == reference))


def load_test_sites(corpus: Corpus) -> list[PointCloud]:
    return [corpus.load_split(split)[0] for split in TEST_SPLITS]


def list_versions(_: Corpus) -> pd.DataFrame:
    """List the versions of the timed software."""
    *conda_packages, pip_section = yaml.safe_load(Path(__file__).with_name("peers.yml").read_text())["dependencies"]
    peers = [package.replace("=", " ").split() for package in [*conda_packages, *pip_section["pip"]]]
    versions = {
        "this library": [("python", platform.python_version()), *((name, version(name)) for name in LIBRARIES)],
        "peers": [package for package in peers if package != ["pip"]],
    }
    return pd.DataFrame(
        {"environment": name, "versions": ", ".join(map(" ".join, packages))} for name, packages in versions.items()
    )


def measure_agreement(corpus: Corpus) -> pd.DataFrame:
    """Measure label agreement with the reference programs on every third ISPRS sample, without denoising."""
    samples = corpus.load_split("isprs")[::3]
    labels = np.concatenate([cloud.ground for cloud in samples])
    starts = np.cumsum([len(cloud) for cloud in samples])[:-1]
    rows = []
    for name, peer in REFERENCES.items():
        masks = [classify(cloud.xyz, name, denoise=False) for cloud in samples]
        ground, peer_ground = np.concatenate(masks), run_program(peer, *(cloud.xyz for cloud in samples)).ground
        rows.append(
            {
                "filter": METHODS[name].label,
                "reference": peer,
                "labels equal (%)": compute_accuracy(ground, peer_ground),
                "on the worst sample (%)": min(
                    map(compute_accuracy, masks, np.split(peer_ground, starts), strict=True)
                ),
                "OA (%)": compute_accuracy(ground, labels),
                "reference's OA (%)": compute_accuracy(peer_ground, labels),
            }
        )
    return pd.DataFrame(rows)


def measure_filters(corpus: Corpus) -> pd.DataFrame:
    """Time each classic filter and its fastest peer on the three test sites."""
    clouds = [site.xyz for site in load_test_sites(corpus)]
    results = {name: run_program(name, *clouds) for name in dict.fromkeys([*FASTEST_PEERS, *FASTEST_PEERS.values()])}
    return pd.DataFrame(
        {
            "filter": METHODS[name].label,
            **results[name].summarise_cost(),
            "peer": peer,
            **results[peer].summarise_cost("its "),
            "speedup": sum(results[peer].seconds) / sum(results[name].seconds),
        }
        for name, peer in FASTEST_PEERS.items()
    )


def measure_scaling(corpus: Corpus) -> pd.DataFrame:
    """Measure microseconds per point and peak MB by input size and type, with denoising. Uses no test site."""
    town = simulate("S3", size=490, seed=1).xyz
    mosaic = np.concatenate([_mirror_tile(town, 490, *position) for position in np.ndindex(6, 5)])
    cases = {
        "10 thousand (simulated town)": (simulate("S3", size=49, seed=1).xyz, 0),
        "1 million (simulated town)": (town, 0),
        "30 million (that town, mirrored)": (mosaic, 0),
        "steep (ky_black_mountain_spur)": (corpus.sites["ky_black_mountain_spur"].load().xyz, 0),
        "sparse (fr_sparse_valley_town)": (corpus.sites["fr_sparse_valley_town"].load().xyz, 0),
        "1 million, 200 m window": (town, 200),
    }
    rows = []
    for case, (xyz, window) in cases.items():
        for name in ["ptd", "pmf", "smrf"] if window else FILTERS:
            _, (seconds,), _, peak = run_program(name, xyz, window=window)
            rate = 1e6 * seconds / len(xyz)
            rows.append({"case": case, "filter": name, "points": len(xyz), "us_per_point": rate, "peak_mb": peak})
    return pd.DataFrame(rows)


def _mirror_tile(xyz: np.ndarray, size: float, column: int, row: int) -> np.ndarray:
    """Return the tile at (`column`, `row`) of a mosaic, mirrored so that elevations are continuous."""
    flipped = np.array([column % 2, row % 2, 0])
    return xyz * (1 - 2 * flipped) + size * (flipped + np.array([column, row, 0]))


def measure_denoise(corpus: Corpus) -> pd.DataFrame:
    """Measure the mean and maximum OA loss (points) from denoising clean sites, and from 0.2% low outliers."""
    groups = {"test": load_test_sites(corpus)} | {split: corpus.load_split(split) for split in ("validation", "isprs")}
    rows = []
    for group, clouds in groups.items():
        for name, cloud in product(FILTERS, clouds):
            noisy = add_outliers(cloud, low_fraction=1)
            raw_oa = compute_accuracy(classify(cloud.xyz, name, denoise=False), cloud.ground)
            clean_oa = compute_accuracy(classify(cloud.xyz, name, denoise=True), cloud.ground)
            noisy_oa = compute_accuracy(classify(noisy.xyz, name, denoise=True), noisy.ground)
            rows.append(
                {"sites": group, "filter": name, "denoising": raw_oa - clean_oa, "outliers": clean_oa - noisy_oa}
            )
    table = pd.DataFrame(rows).groupby(["sites", "filter"], sort=False).agg(["mean", "max"])
    return table.set_axis(["_".join(column) for column in table], axis=1).reset_index()


def measure_networks(corpus: Corpus) -> pd.DataFrame:
    """Time the shipped point networks and PDAL's SMRF on the three test sites."""
    return _compare_with_pdal(load_test_sites(corpus), NETWORKS)


def measure_reliefnet(corpus: Corpus) -> pd.DataFrame:
    """Time ReliefNet and PDAL's SMRF on the three test sites, whole and thinned."""
    sites = load_test_sites(corpus)
    cases = {"whole": sites, "1 point/m²": [thin_cloud(site, 1) for site in sites]}
    tables = {case: _compare_with_pdal(clouds, ["reliefnet"]) for case, clouds in cases.items()}
    return pd.concat(tables, names=["sites"]).reset_index("sites")


def _compare_with_pdal(sites: Sequence[PointCloud], methods: Sequence[str]) -> pd.DataFrame:
    results = {name: run_program(name, *(site.xyz for site in sites)) for name in ["PDAL SMRF", *methods]}
    pdal_seconds = np.array(results["PDAL SMRF"].seconds)
    return pd.DataFrame(
        {
            "method": METHODS[name].label if name in METHODS else name,
            "points": len(result.ground),
            **result.summarise_cost(),
            "speedup": pdal_seconds.sum() / sum(result.seconds),
            "on the worst site": min(pdal_seconds / result.seconds),
        }
        for name, result in results.items()
    )


def measure_training(_: Corpus) -> pd.DataFrame:
    """Measure seconds per step of 4 crops at the shipped width, sampling included, against the reference version."""
    return _run_reference_timing("training")


def measure_pointnet(_: Corpus) -> pd.DataFrame:
    """Measure seconds per step of 32 blocks of 2,048 points, sampling included, against the reference version."""
    return _run_reference_timing("pointnet")


def _run_reference_timing(part: str) -> pd.DataFrame:
    """Run REFERENCE_SCRIPT in a subprocess: the tests import this module, so it must not import them."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "timings.csv")
        subprocess.run([sys.executable, REFERENCE_SCRIPT, part, path], check=True)
        return pd.read_csv(path).eval("ratio = plain_seconds / seconds")


def measure_commands(_: Corpus) -> pd.DataFrame:
    """Time `opengf classify` and `pdal translate` from start to exit, on a small and a large file."""
    measure_command([sys.executable, "-m", "opengf_lib.survey.precompile"])
    rows = []
    for site, repeat_count in COMMAND_REPEATS.items():
        (source,) = fetch_files(list_files(site, read_catalog()["sites"][site]))
        runs = pd.DataFrame(compare_commands(source) for _ in range(repeat_count))
        rows.append({"input": source.name, "points": count_points(source), **runs.median()})
    return pd.DataFrame(rows)


def compare_commands(source: Path) -> dict[str, float]:
    """Return the seconds and peak MB of both commands on `source`, writing LAZ."""
    with tempfile.TemporaryDirectory() as directory:
        ours = measure_command([OPENGF, "classify", source, "-o", Path(directory, "opengf.laz")])
        pdal = measure_command(
            [PEER_PYTHON.with_name("pdal"), "translate", source, Path(directory, "pdal.laz"), "smrf"]
        )
    return {
        "seconds": ours["seconds"],
        "peak MB": ours["peak_mb"],
        "PDAL's seconds": pdal["seconds"],
        "PDAL's peak MB": pdal["peak_mb"],
        "speedup": pdal["seconds"] / ours["seconds"],
    }


def measure_memory(_: Corpus, point_count: int = MEMORY_POINTS, side: float = 250) -> pd.DataFrame:
    """Measure `opengf classify` on one large LAZ file: a mosaic of a simulated town of 12 pulses per square metre."""
    town = simulate("S4", side, 12, seed=2).xyz
    tile_count = math.ceil(point_count / len(town))
    tiles = (_mirror_tile(town, side, *divmod(index, math.isqrt(tile_count))) for index in range(tile_count))
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "mosaic.laz")
        with source.open("w+b") as file:
            header = build_las(town[:1], np.zeros(1, np.uint8), 0.001).header
            records = (build_las(xyz, np.zeros(len(xyz), np.uint8), 0.001).points for xyz in tiles)
            write_points(file, header, records, compress=True)
        cost = measure_command([OPENGF, "classify", source, "-o", Path(directory, "out.laz")])
        return pd.DataFrame([{"points": count_points(source), "seconds": cost["seconds"], "peak MB": cost["peak_mb"]}])


DEFAULT_PARTS = {
    "versions": list_versions,
    "agreement": measure_agreement,
    "filters": measure_filters,
    "reliefnet": measure_reliefnet,
    "commands": measure_commands,
}
PARTS: dict[str, Any] = DEFAULT_PARTS | {
    "memory": measure_memory,
    "scaling": measure_scaling,
    "denoise": measure_denoise,
    "networks": measure_networks,
    "training": measure_training,
    "pointnet": measure_pointnet,
    "formats": measure_formats,
    "functions": measure_functions,
}


def run_part(name: str, corpus: Corpus) -> None:
    """Measure one part, and print, save and publish its table."""
    table = PARTS[name](corpus)
    setup = f"opengf-study {__version__} on {describe_cpu()}, with up to {THREAD_COUNT} threads per program."
    content = f"{format_table(table)}\n\n{setup}"
    print(f"\n{PARTS[name].__doc__}\n{content}", flush=True)
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    table.assign(setup=setup).to_csv(OUTPUT_DIRECTORY / f"{name}.csv", index=False, float_format="%.4g")
    replace_section(PAGE, name, content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    part_names = parser.parse_args().parts or list(DEFAULT_PARTS)
    open_corpus = load_corpus("open")
    for part_name in part_names:
        run_part(part_name, open_corpus)
