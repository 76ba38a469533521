"""Small synthetic clouds with known labels, and LAS and command-line helpers."""

import subprocess
import sys

import laspy
import numpy as np
import pyproj

from opengf_lib.cloud import PointCloud

FILTERS = ["ptd", "pmf", "mcc", "csf", "smrf"]
MAP_OFFSET = np.array([500_000.0, 5_400_000.0, 0.0])


def make_house(size=100, density=4, roof=16, height=6, slope=0.02, seed=0):
    """Return a sloping plane with 3 cm of noise and a square roof at its centre."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, size, (int(size**2 * density), 2))
    roof_mask = (abs(xy - size / 2) < roof / 2).all(axis=1)
    z = 100 + slope * xy[:, 0] + rng.normal(0, 0.03, len(xy)) + height * roof_mask
    return PointCloud(np.column_stack([xy, z]).round(3), np.where(roof_mask, 1, 2).astype(np.uint8), name="house")


def write_test_las(path, xyz, crs=None, version="1.4", point_format=6, scales=(0.001,) * 3, records=(), **fields):
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = np.array(scales), np.floor(np.median(xyz, axis=0)) if len(xyz) else np.zeros(3)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    header.vlrs.extend(records)
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    las.x, las.y, las.z = np.transpose(xyz)
    for name, values in fields.items():
        las[name] = values
    las.write(path)
    return path


def read_classes(path):
    return np.array(laspy.read(path).classification)


def run_opengf(*arguments, **options):
    """Run the `opengf` command in a subprocess."""
    command = [sys.executable, "-c", "from opengf_lib.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def write_corpus_directory(directory, clouds):
    """Write labelled clouds in UTM coordinates, by their paths relative to `directory`."""
    for name, cloud in clouds.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_test_las(directory / name, cloud.xyz + MAP_OFFSET, "EPSG:32632", classification=cloud.labels)
    return directory
