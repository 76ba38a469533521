"""Tiled classification and triangulation, on threads or a cluster, with reruns and interrupts."""

import os
import signal
import subprocess
import sys
import threading
import time
from unittest.mock import Mock

import laspy
import numpy as np
import pytest
import rasterio
from clouds import MAP_OFFSET, make_house, read_classes, run_opengf, write_test_las

from opengf_lib import classify, cluster
from opengf_lib.datasets.simulator import simulate
from opengf_lib.errors import InputError
from opengf_lib.io import las_copy
from opengf_lib.survey import (
    classification,
    classify_files,
    tiles,
    write_terrain,
)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_TILE_POINTS", 40_000)
    monkeypatch.setattr(las_copy, "CHUNK_POINTS", 30_000)


@pytest.fixture(scope="module")
def town():
    return simulate("S4", 400, 1.5, hall_widths=[30], outliers=0.001, seed=5)


def write_quadrants(directory, cloud):
    """Save a cloud as four files, and return the order of their points in it."""
    directory.mkdir()
    quadrant = (cloud.xyz[:, :2] > np.median(cloud.xyz[:, :2], axis=0)) @ [1, 2]
    for index in range(4):
        write_test_las(directory / f"{index}.laz", cloud.xyz[quadrant == index] + MAP_OFFSET, "EPSG:25832")
    return np.argsort(quadrant, kind="stable")


@pytest.mark.parametrize("settings", [{}, {"method": "smrf"}, {"method": "smrf", "window": 60}])
def test_classify_files_tiled_agrees_with_untiled(settings, town, tmp_path, small_tiles, monkeypatch):
    order = write_quadrants(tmp_path / "in", town)
    monkeypatch.setattr(classification, "classify_tile", spy := Mock(wraps=classification.classify_tile))
    paths = classify_files([tmp_path / "in"], tmp_path / "out", **settings)
    tiled = np.concatenate([read_classes(path) for path in paths])
    assert spy.call_count > 7
    assert np.mean((tiled == 2) == classify(town.xyz + MAP_OFFSET, **settings)[order]) >= 0.999
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [f"{index}.laz" for index in range(4)]


def test_classify_files_decodes_laz_once(tmp_path, house, small_tiles, monkeypatch):
    read_points, decoded_counts = laspy.LasReader.read_points, []

    def count_decoded_points(reader, point_count):
        points = read_points(reader, point_count)
        decoded_counts.append(len(points))
        return points

    source = write_test_las(tmp_path / "in.laz", house.xyz)
    monkeypatch.setattr(laspy.LasReader, "read_points", count_decoded_points)
    (copy,) = classify_files([source], tmp_path / "out.laz", "smrf")
    assert sum(decoded_counts) == len(house) + las_copy.SAMPLE_POINTS
    np.testing.assert_array_equal(read_classes(copy), house.labels)


def test_classify_files_writes_first_chunk_before_last_tile(tmp_path, small_tiles, monkeypatch):
    cloud = make_house(200)
    cloud = cloud[cloud.xyz[:, 0].argsort()]
    chunk_written, tile_count = threading.Event(), 0
    classify_tile, write_points = classification.classify_tile, laspy.LasWriter.write_points

    def classify_tile_after_write(tile, *arguments):
        nonlocal tile_count
        if tile.low[0] * tiles.BLOCK_SIZE > cloud.xyz[las_copy.CHUNK_POINTS, 0]:  # no point of the first chunk
            assert chunk_written.wait(30)
            tile_count += 1
        return classify_tile(tile, *arguments)

    def record_write(writer, points):
        write_points(writer, points)
        chunk_written.set()

    source = write_test_las(tmp_path / "in.laz", cloud.xyz)
    monkeypatch.setattr(classification, "classify_tile", classify_tile_after_write)
    monkeypatch.setattr(laspy.LasWriter, "write_points", record_write)
    (copy,) = classify_files([source], tmp_path / "out.laz", "smrf")
    assert tile_count > 0
    np.testing.assert_array_equal(read_classes(copy), cloud.labels)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_classify_files_stops_waiting_writers_if_filter_fails(error, tmp_path, house, monkeypatch):
    monkeypatch.setattr(classification, "classify_tile", Mock(side_effect=error))
    threads = set(threading.enumerate())
    with pytest.raises(error):
        classify_files([write_test_las(tmp_path / "in.laz", house.xyz)], tmp_path / "out", "smrf")
    assert not list((tmp_path / "out").iterdir())
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)


@pytest.mark.parametrize(("max_points", "thread_count"), [(10**6, 2), (1000, 1)])
def test_classify_files_overlaps_only_small_tiles(max_points, thread_count, tmp_path, small_tiles, monkeypatch):
    barrier, threads = threading.Barrier(thread_count, timeout=30), []

    def classify_empty_tile(*_):
        threads.append(threading.current_thread())
        if len(threads) <= thread_count:
            barrier.wait()
        return np.empty((0, 3)), np.empty(0, np.int64), np.empty(0, bool), np.empty(0, bool)

    monkeypatch.setattr(classification, "classify_tile", classify_empty_tile)
    monkeypatch.setattr(classification, "MAX_CONCURRENT_TILE_POINTS", max_points)
    monkeypatch.setattr(classification.numba, "get_num_threads", lambda: 2)
    classify_files([write_test_las(tmp_path / "in.laz", make_house(120).xyz)], tmp_path / "out", device="cpu")
    assert len(threads) > 1
    assert len(set(threads)) == thread_count


@pytest.mark.parametrize("seed", range(4))
def test_gather_tile_matches_brute_force(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_TILE_POINTS", 3000)
    rng = np.random.default_rng(seed)
    xyz = np.r_[rng.normal(0, [150, 60, 5], (12_000, 3)), [[4e5, -5e6, 0]]]
    parts = np.array_split(np.arange(len(xyz)), 3)
    chunks = [tiles.save_chunk(tmp_path / str(indices[0]), xyz[indices], indices) for indices in parts]
    core_ids, blocks = [], np.floor(xyz[:, :2] / tiles.BLOCK_SIZE)
    for tile in tiles.plan_tiles(chunks):
        points, ids, core_mask = tiles.gather_tile(tile, chunks, 1, 3)
        inner, outer = (
            xyz[tile.contains_blocks(blocks, 1)],
            xyz[tile.contains_blocks(blocks, 3) & ~tile.contains_blocks(blocks, 1)],
        )
        outer = outer[outer[:, 2].argsort()]
        lowest = outer[np.unique(np.floor(outer[:, :2]), axis=0, return_index=True)[1]]
        np.testing.assert_array_equal(points[: len(inner)], inner)
        assert set(map(tuple, points[len(inner) :])) == set(map(tuple, lowest))
        np.testing.assert_array_equal(points[core_mask], xyz[ids[core_mask]])
        assert len(points) <= tiles.estimate_point_count(tile, chunks, 1, 3) <= len(inner) + len(outer)
        core_ids.append(ids[core_mask])
    assert sorted(np.concatenate(core_ids)) == list(range(len(xyz)))
    assert max(map(len, core_ids)) < 1.3 * 3000


def test_classify_files_rejects_roof_wider_than_tile(tmp_path, small_tiles):
    hall = make_house(480, 1, roof=400, height=9)
    (copy,) = classify_files([write_test_las(tmp_path / "hall.laz", hall.xyz + MAP_OFFSET)], tmp_path / "out")
    assert np.mean(read_classes(copy) == hall.labels) >= 0.999


def test_write_terrain_tiled_agrees_with_untiled(tmp_path, monkeypatch):
    cloud = simulate("S4", 420, 1.5, hall_widths=[200], seed=5)
    cloud = cloud[(cloud.xyz[:, :2] < 330).any(axis=1)]  # a concave footprint
    path, rasters = write_test_las(tmp_path / "in.laz", cloud.xyz + MAP_OFFSET, classification=cloud.labels), []
    for max_points in (10**7, 15_000):
        monkeypatch.setattr(tiles, "MAX_TILE_POINTS", max_points)
        write_terrain([path], tmp_path / "dtm.tif", 0.7)
        with rasterio.open(tmp_path / "dtm.tif") as image:
            rasters.append(image.read(1, masked=True))
            east, north = np.meshgrid(*(np.arange(side) * 0.7 for side in image.shape[::-1]))
    untiled, tiled = rasters
    roof_mask = (abs(east - 210) < 102) & (abs(north[::-1] - 210) < 102)
    assert np.mean(untiled.mask == tiled.mask) > 0.9999
    assert not tiled.mask[roof_mask].any()
    assert np.mean(abs(untiled - tiled)[~roof_mask] < 1e-3) > 0.999
    assert abs(untiled - tiled)[roof_mask].mean() < 0.3
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["cache", "dtm.tif", "in.laz"]


def test_write_terrain_classifies_only_files_without_ground(tmp_path, house, small_tiles):
    west = house.xyz[:, 0] < 50
    write_test_las(tmp_path / "raw.laz", house.xyz[west])
    write_test_las(tmp_path / "all_ground.laz", house.xyz[~west], classification=np.full((~west).sum(), 2))
    write_terrain([tmp_path], tmp_path / "dtm.tif")
    with rasterio.open(tmp_path / "dtm.tif") as image:
        heights = [value[0] for value in image.sample([(42.5, 50), (54, 50)])]
    assert heights[0] < 102
    assert heights[1] == pytest.approx(107.1, abs=0.15)


def test_classify_files_labels_isolated_point_non_ground(tmp_path, small_tiles):
    house = make_house(120)
    path = write_test_las(tmp_path / "in.laz", np.r_[house.xyz + MAP_OFFSET, [[0, 0, 0]]], scales=(0.01,) * 3)
    assert read_classes(classify_files([path], tmp_path / "out")[0]).tolist() == [*house.labels, 1]


def test_classify_files_reports_damaged_file_and_ignores_its_points(tmp_path, small_tiles, caplog):
    caplog.set_level("INFO")
    house = make_house()
    for index in range(19):
        write_test_las(tmp_path / f"{index:02}.laz", house.xyz[index::19])
    damaged = write_test_las(
        tmp_path / "19.laz", make_house(density=20).xyz - [0, 0, 9]
    )  # its first chunks can be read
    damaged.write_bytes(damaged.read_bytes()[:-40_000])
    with pytest.raises(InputError, match=r"19\.laz"):
        classify_files([tmp_path], tmp_path / "out")
    assert "19 written (40,000 points), 0 already up to date, 1 failed" in caplog.text
    np.testing.assert_array_equal(read_classes(tmp_path / "out" / "07.laz"), house.labels[7::19])
    with pytest.raises(InputError, match=r"19\.laz"):
        classify_files([tmp_path], tmp_path / "out")
    assert caplog.text.count("19 written") == 2  # the failure may be transient


def test_classify_files_rewrites_only_missing_or_outdated_outputs(tmp_path, house):
    write_quadrants(tmp_path / "in", house)

    def list_rewritten(**settings):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/*")}
        copies = classify_files([tmp_path / "in"], tmp_path / "out", **{"method": "smrf", **settings})
        return [path.stem for path in copies if path.stat().st_mtime_ns != before.get(path)]

    assert (list_rewritten(), list_rewritten()) == (list("0123"), [])
    first = (tmp_path / "out" / "1.laz").read_bytes()
    (tmp_path / "out" / "1.laz").unlink()
    (tmp_path / "out" / "2.laz").write_bytes(b"corrupt")
    assert list_rewritten(overwrite=True) == ["1", "2"]
    assert (tmp_path / "out" / "1.laz").read_bytes() == first  # its finished neighbours still gave context
    for settings in ({"window": 20}, {"reset": True}, {"units": "ft"}, {"denoise": False}, {"method": "pmf"}, {}):
        assert len(list_rewritten(**settings)) == 4
    os.utime(tmp_path / "in" / "0.laz")
    assert len(list_rewritten()) == 4


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    return write_test_las(
        tmp_path_factory.mktemp("large") / "large.laz", make_house(600).xyz + MAP_OFFSET, "EPSG:25832"
    )


def test_classify_command_removes_files_on_sigint(large_file, tmp_path):
    command = [sys.executable, "-c", "from opengf_lib.cli import main; main()", "classify", large_file, "-o", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint_handler) as process:
        while not list(tmp_path.glob(".*/points_*")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) != 0
        assert "Traceback" not in process.stderr.read()
    assert not list(tmp_path.iterdir())


def restore_sigint_handler():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"


def test_classify_command_is_independent_of_thread_count(town, tmp_path):
    path = write_test_las(tmp_path / "town.laz", town.xyz)
    for threads in "14":
        environment = os.environ | {"NUMBA_NUM_THREADS": threads, "OMP_NUM_THREADS": threads}
        assert run_opengf("classify", path, "-o", tmp_path / threads, env=environment).returncode == 0
    assert (tmp_path / "1" / "town.laz").read_bytes() == (tmp_path / "4" / "town.laz").read_bytes()


def test_classify_files_rejects_unreachable_scheduler(house, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT", 0.3)
    closed_address = os.environ["HTTP_PROXY"].replace("http", "tcp")  # the loopback port that these tests keep closed
    with pytest.raises(InputError, match="No Dask scheduler with a worker answers"):
        classify_files([write_test_las(tmp_path / "in.laz", house.xyz)], tmp_path / "out", scheduler=closed_address)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_classify_files_recovers_from_killed_worker(town, tmp_path, small_tiles):
    from distributed import LocalCluster

    write_quadrants(tmp_path / "in", town)
    expected = [path.read_bytes() for path in classify_files([tmp_path / "in"], tmp_path / "local")]
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as local:
        worker_pid, output_counts_at_kill = local.workers[0].pid, []

        def kill_worker_after_first_tile():
            while not list(tmp_path.glob("cluster/.*/ground_*")):
                time.sleep(0.005)
            os.kill(worker_pid, signal.SIGKILL)
            output_counts_at_kill.append(len(list(tmp_path.glob("cluster/*.laz"))))

        threading.Thread(target=kill_worker_after_first_tile, daemon=True).start()
        copies = classify_files([tmp_path / "in"], tmp_path / "cluster", scheduler=local.scheduler_address)
    assert output_counts_at_kill[0] < 4
    assert [path.read_bytes() for path in copies] == expected
    assert sorted((tmp_path / "cluster").iterdir()) == copies
