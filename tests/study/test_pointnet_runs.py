"""PointNet's datasets in their file layouts, and its runs: cached, stored and on a cluster."""

import gzip
import itertools
import os
import re
from dataclasses import replace
from unittest.mock import Mock

import laspy
import numpy as np
import pandas as pd
import pytest
from clouds import run_opengf

from opengf_lib import cache as cache_module
from opengf_lib.datasets import semantic
from opengf_lib.datasets.catalog import read_catalog
from opengf_lib.datasets.corpus import load_dataset, load_semantic_corpus
from opengf_lib.datasets.simulator import simulate_village
from opengf_lib.errors import InputError
from opengf_lib.intervals import compute_contrasts
from opengf_lib.study import pointnet_runs, runner
from opengf_lib.study.notebook import start_run
from opengf_lib.study.pointnet_runs import PointNetRuns, assign_gpu_indices, build_parameter_grid
from opengf_lib.study.sensitivity import SweepConfig, prepare_area, run_config

TINY = SweepConfig(batch_size=4, points_per_block=32, budget=80, width=0.0625)
VILLAGE = simulate_village(40, 0)
ORIGIN = np.array([497_074.0, 5_419_772.0, 0])


def write_tile(path, codes, point_format):
    las = laspy.create(point_format=point_format, file_version="1.4")
    las.header.offsets, las.header.scales = ORIGIN, [0.001] * 3
    las.x, las.y, las.z = (VILLAGE.xyz + ORIGIN).T
    las.classification, las.return_number = np.uint8(codes)[VILLAGE.labels], VILLAGE.attributes["return_number"]
    for name in {"intensity", "red", "green", "blue"} & set(las.point_format.dimension_names):
        las[name] = (20 * VILLAGE.attributes[name]).astype(int)
    angle_field, angle = ("scan_angle", -2000) if point_format > 5 else ("scan_angle_rank", -12)
    las[angle_field] = np.full(len(VILLAGE), angle)
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """A mirror with miniature, simulated copies of the three datasets."""
    monkeypatch.setenv("OPENGF_DATA", str(tmp_path))
    directory = tmp_path / "vaihingen" / "Vaihingen" / "3DLabeling"
    directory.mkdir(parents=True)
    laser = [20 * VILLAGE.attributes["intensity"], *[VILLAGE.attributes["return_number"]] * 2]
    table = np.column_stack([VILLAGE.xyz + ORIGIN, *laser, np.array([2, 7, 8, 5])[VILLAGE.labels]])
    np.savetxt(directory / "Vaihingen3D_Traininig.pts", table, "%.2f %.2f %.2f %d %d %d %d")
    (directory / "VAIHINGEN3D_EVAL_WITH_REF.pts.gz").write_bytes(gzip.compress(next(directory.iterdir()).read_bytes()))
    np.savetxt(directory / "Vaihingen3D_EVAL_WITHOUT_REF.pts", table[:9, :6])
    for name in ("train/5080_54435", "train/5085_54320", "test/5080_54400"):
        write_tile(tmp_path / "dales" / "dales_las" / f"{name}.las", [1, 6, 2, 8], 1)
    for east in range(4):
        write_tile(tmp_path / "luxembourg" / "c14" / f"LIDAR2019_NdP_7{east}500_69000_EPSG2169.LAZ", [2, 13, 5, 6], 8)
    return tmp_path


def load_named_dataset(name):
    return load_dataset(name, load_semantic_corpus([name]))


def get_class_names(data, cloud):
    """Return the dataset's name for each of the simulator's four classes."""
    return [data.classes[cloud.classes[VILLAGE.classes.tolist().index(label)]] for label in range(4)]


def test_load_dataset_keeps_vaihingens_precision_and_splits_off_a_validation_strip(downloads):
    data = load_named_dataset("vaihingen")
    (training,), (validation,), (test,) = data.areas.values()
    assert get_class_names(data, test) == ["impervious surface", "shrub", "tree", "roof"]
    assert abs(test.xyz - VILLAGE.xyz - ORIGIN).max() < 0.0051
    np.testing.assert_array_equal(test.attributes["return_number"], VILLAGE.attributes["return_number"])
    assert training.xyz[:, 0].min() - validation.xyz[:, 0].max() >= 5
    assert len(validation) / len(test) == pytest.approx(0.2, abs=0.01)


def test_load_dataset_maps_the_codes_and_scan_angles_of_dales_and_luxembourg(downloads):
    dales, luxembourg = load_named_dataset("dales"), load_named_dataset("luxembourg")
    assert [cloud.name for (cloud,) in dales.areas.values()] == ["5080_54435", "5085_54320", "5080_54400"]
    assert [len(clouds) for clouds in luxembourg.areas.values()] == [2, 1, 1]
    assert get_class_names(dales, dales.areas["test"][0]) == ["ground", "fence", "vegetation", "building"]
    assert get_class_names(luxembourg, luxembourg.areas["test"][0]) == [
        "ground",
        "unclassified",
        "vegetation",
        "building",
    ]
    for data in (dales, luxembourg):
        assert data.areas["test"][0].attributes["scan_angle"] == pytest.approx(-12)


@pytest.mark.parametrize(("element", "label"), [("vertex", "class"), ("testing", "sem_class")])
def test_load_dataset_reads_both_ply_editions_of_dales(element, label, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENGF_DATA", str(tmp_path))
    fields = "".join(f"property float {name}\n" for name in ("x", "y", "z", "intensity", label))
    header = f"ply\nformat binary_little_endian 1.0\nelement {element} 2\n{fields}end_header\n"
    for name in ("train/5080_54435_new", "train/5085_54320_new", "test/5080_54400_new"):
        path = tmp_path / "dales" / "DALESObjects" / f"{name}.ply"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(header.encode() + np.array([[0, 0, 0, 7, 1], [1, 2, 3, 9, 8]], "<f4").tobytes())
    (cloud,) = load_named_dataset("dales").areas["test"]
    assert (cloud.xyz[1].tolist(), cloud.classes.tolist(), cloud.attributes["intensity"][1]) == ([1, 2, 3], [1, 8], 9)


def test_load_dataset_names_an_invalid_or_missing_file(downloads):
    write_tile(downloads / "dales/dales_las/test/5080_54400.las", [2, 3, 5, 17], 6)
    with pytest.raises(InputError, match=r"5080_54400\.las does not have the dataset's labels"):
        load_named_dataset("dales")
    next(downloads.rglob("*Traininig.pts")).write_text("1 2 3 4 1 1\n")
    with pytest.raises(InputError, match="expected 7 columns, found 6"):
        load_named_dataset("vaihingen")
    next(downloads.rglob("*.LAZ")).unlink()
    with pytest.raises(InputError, match="luxembourg must hold four unzipped LAZ tiles"):
        load_named_dataset("luxembourg")


@pytest.mark.parametrize("name", read_catalog()["areas"])
def test_load_dataset_separates_the_splits_and_has_every_class(name, mirror):
    data = load_named_dataset(name)
    assert (data.count_classes() > 100).all(axis=None)
    for first, second in itertools.combinations(data.areas.values(), 2):
        for one, other in itertools.product(first, second):
            gap = np.maximum(one.xyz.min(axis=0) - other.xyz.max(axis=0), other.xyz.min(axis=0) - one.xyz.max(axis=0))
            assert gap[:2].max() >= 5


def test_load_scores_reproduces_the_published_contrasts_without_data(no_mirror, trained_configs, tmp_path):
    run = start_run("07", load_semantic_corpus(["french"], "open"), out=str(tmp_path))
    levels = {"block_size": [5, 10, 15], "batch_size": [24, 32, 36]}
    experiments = {
        "published": build_parameter_grid(SweepConfig(width=1, epochs=50), 5, **levels),
        "quick": build_parameter_grid(SweepConfig(), 3, **levels),
    }
    scores = PointNetRuns(run, "french").load_scores(experiments)
    assert set(scores["source"]) == {"stored"}
    assert not trained_configs
    published = scores[scores["experiment"] == "published"]
    contrasts = pd.concat(compute_contrasts(published, factor) for factor in levels).set_index(["value", "baseline"])
    actual = contrasts.loc[[(10, 5), (15, 10), (32, 24), (36, 32)], ["difference", "low", "high"]]
    expected = [[-2.4, -3.5, -1.2], [-2.5, -4.0, -1.1], [0.4, -0.6, 1.5], [-0.05, -0.9, 0.8]]
    np.testing.assert_allclose(actual, expected, atol=0.06)


def test_prepare_area_derives_heights_from_labels_only_on_request():
    data = semantic.simulate_dataset("french")
    mislabelled = replace(VILLAGE, labels=np.roll(VILLAGE.labels, 500))

    def get_heights(cloud, source):
        return prepare_area(cloud, data, SweepConfig(heights=source)).attributes["height"]

    np.testing.assert_array_equal(get_heights(VILLAGE, "filter"), get_heights(mislabelled, "filter"))
    assert np.median(get_heights(VILLAGE, "filter")[VILLAGE.labels == 3]) > 2
    assert np.median(abs(get_heights(mislabelled, "labels")[mislabelled.labels == 0])) < 1e-6


@pytest.fixture
def create_runs(tmp_path):
    def create_runs(retrain=False, **options):
        run = start_run("07", "simulated", out=str(tmp_path / "run"), retrain=retrain)
        return PointNetRuns(run, "french", 20, **options)

    return create_runs


@pytest.fixture
def trained_configs(monkeypatch):
    configs = []

    def record_config(dataset, config, device):
        configs.append(config)
        return run_config(dataset, config, device)

    monkeypatch.setattr(pointnet_runs, "run_config", record_config)
    return configs


def test_load_scores_trains_only_new_configurations(create_runs, trained_configs):
    first = create_runs().load_scores({"grid": build_parameter_grid(TINY, 2, block_size=[10])})
    second = create_runs().load_scores({"grid": build_parameter_grid(TINY, 3, block_size=[10.0, 5])})
    assert len(trained_configs) == len(set(trained_configs)) == 6
    pd.testing.assert_frame_equal(first, second[:2])
    assert second["oa"].nunique() > 3
    assert {"block_size", "batch_size", "points_per_block", "features", "seed", "budget", "seconds"} < set(second)


def test_load_scores_marks_stored_runs_and_retrains_them_once(create_runs, trained_configs, tmp_path, monkeypatch):
    first = create_runs()
    expected_oa = first.load_scores({"base": [TINY]})["oa"].item()
    first.run.close()
    monkeypatch.setattr(cache_module, "STORED", (tmp_path / "run" / "stored" / "07").rename(tmp_path / "stored"))
    monkeypatch.setenv("OPENGF_CACHE", str(tmp_path / "empty"))
    assert create_runs().load_scores({"base": [TINY]})["source"].item() == "stored"
    assert len(trained_configs) == 1
    retrained = create_runs(retrain=True)
    assert retrained.load_scores({"base": [TINY], "repeated": [TINY]})["oa"].tolist() == [expected_oa] * 2
    ((cloud, labels),) = retrained.load_predictions(TINY)
    assert 100 * np.mean(labels == cloud.classes) == pytest.approx(expected_oa)
    assert retrained.load_learning_curves([TINY])["step"].tolist() == [20]
    assert len(trained_configs) == 2


def test_load_scores_reports_the_cost_before_training(create_runs, monkeypatch, capsys):
    runs = create_runs()
    monkeypatch.setattr(pointnet_runs, "measure_step_cost", lambda *_: {"seconds": 1.0, "points": 1000})
    monkeypatch.setattr(pointnet_runs, "run_config", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        runs.load_scores({"base": build_parameter_grid(replace(TINY, points_per_block=1000, budget=9000), 2)})
    # Each run takes 9,000 s to train, 10 x 180 / 3 s to validate, and a few seconds to label.
    assert re.search(r"french: 2\. .*: 5\.3 h", capsys.readouterr().err)


def test_run_config_is_unchanged_since_the_runs_were_stored(create_runs):
    """If this fails, the stored runs need `retrain`. A few steps differ little between processors."""
    row = create_runs().load_scores({"base": [replace(TINY, budget=16)]}).iloc[0]
    assert [row["oa"], row["validation_oa"]] == pytest.approx([32.37, 27.69], abs=0.5)


def test_run_config_derives_the_steps_from_epochs_and_batch_size(create_runs):
    configs = [TINY, replace(TINY, batch_size=2), replace(TINY, block_size=11, epochs=3)]
    scores = create_runs().load_scores({"steps": configs})
    assert scores[["budget", "steps"]].to_numpy().tolist() == [[80, 20], [80, 40], [12, 3]]


def test_assign_gpu_indices_counts_per_host():
    hosts = {"tcp://a:1": "a", "tcp://b:1": "b", "tcp://a:2": "a"}
    indices = assign_gpu_indices({address: {"host": host} for address, host in hosts.items()})
    assert indices == {"tcp://a:1": 0, "tcp://a:2": 1, "tcp://b:1": 0}


def test_load_scores_is_the_same_on_a_cluster(create_runs, trained_configs, tmp_path, monkeypatch):
    from distributed import LocalCluster

    experiments = {"features": build_parameter_grid(TINY, 3, features=["xyz", "B"])}
    with LocalCluster(n_workers=2, threads_per_worker=2, dashboard_address="127.0.0.1:0", host="127.0.0.1") as cluster:
        distributed = create_runs(scheduler=cluster.scheduler_address).load_scores(experiments)
    assert not trained_configs
    monkeypatch.setenv("OPENGF_CACHE", str(tmp_path / "empty"))
    local = create_runs().load_scores(experiments)
    columns = local.columns.drop(["seconds", "hardware"])
    pd.testing.assert_frame_equal(distributed[columns], local[columns], atol=0.2)


def test_run_study_skips_only_the_notebook_whose_download_is_missing(downloads, caplog):
    (downloads / "dales").rename(downloads / "elsewhere")
    plan = runner.plan_study("paper", ["07", "08"], {})
    assert [corpus.name for corpus in runner._choose_corpora(plan, False, require_all=False).values()] == ["vaihingen"]
    assert "08_features_and_class_balance is left out" in caplog.text
    with pytest.raises(InputError, match="dales must hold"):
        runner.run_study("paper", ["08"])


@pytest.mark.slow
def test_run_study_runs_the_paper_profile_on_a_cluster(downloads, tmp_path):
    from distributed import LocalCluster

    overrides = {
        "epochs": 1,
        "control_budget": 64,
        "seeds": 1,
        "pointnet_width": 0.0625,
        "base_points": 64,
        "point_counts": [32],
    }
    overrides |= {"feature_points": [32, 64], "sweep_windows": [20]}
    options = [argument for name, value in overrides.items() for argument in ("-p", name, value)]
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0", host="127.0.0.1") as cluster:
        options += ["--only=07", "--only=08", "--scheduler", cluster.scheduler_address, "--out", tmp_path / "run"]
        result = run_opengf("study", "--profile", "paper", *options, env=os.environ)
    assert result.returncode == 0, result.stderr
    first, second = (pd.read_csv(tmp_path / "run" / "results" / f"{number}_runs.csv") for number in ("07", "08"))
    assert (set(first["corpus"]), set(second["dataset"])) == ({"vaihingen"}, {"dales", "luxembourg"})
    assert len(first.query("experiment in ['grid', 'points per block']")) == 11
