"""`opengf study`: validation, provenance and failures, on simulated data, a user's files and the official layout."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from clouds import MAP_OFFSET, read_classes, run_opengf, write_test_las
from notebook_runs import list_outputs, write_notebook
from typer.testing import CliRunner

from opengf_lib import plots, start_run
from opengf_lib.cli import app
from opengf_lib.datasets.benchmarks import write_opengf
from opengf_lib.datasets.corpus import load_corpus
from opengf_lib.datasets.simulator import simulate
from opengf_lib.datasets.site import TEST_SPLITS
from opengf_lib.errors import InputError
from opengf_lib.paths import PROJECT
from opengf_lib.study import estimate, runner


@pytest.fixture
def miniature(tmp_path, monkeypatch):
    """A mirror that holds only a small simulated copy of the official OpenGF directories."""
    parts = [(split, scene) for split in ("train", "validation") for scene in ("S1", "S9")]
    parts += zip(TEST_SPLITS, ["S5", "S1", "S9"], strict=True)
    blocks = [
        (simulate(scene, 50, outliers=0.002, seed=seed), split, scene) for seed, (split, scene) in enumerate(parts)
    ]
    monkeypatch.setenv("OPENGF_DATA", str(tmp_path))
    return write_opengf(tmp_path / "opengf", blocks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "sead", 1], "Did you mean 'seed'"),
        (["-p", "seed", "one"], "seed must be a whole number"),
        (["-p", "steps", -5], "steps must be a whole number of at least 0"),
        (["--only", "00", "-p", "steps", 5], "Unknown parameter 'steps'"),
        (["--profile", "paper", "--only", "07"], "must hold Vaihingen3D_Traininig.pts"),
        (["--only", "77"], "Unknown notebook '77'"),
        (["-p", "dataset", "frnech"], "Did you mean 'french'"),
        (["--only", "00", "--scheduler", "x"], "--scheduler is for the sweeps"),
        (["--profile", "fast"], "Unknown profile 'fast'"),
        (["-p", "corpus", "open"], "Cannot reach"),
        (["--profile", "paper", "--dry-run"], "lacks OpenGF's train"),
        (["--out", PROJECT], "would replace the study's own notebooks"),
    ],
)
def test_study_rejects_invalid_input_before_any_run(arguments, message, tmp_path, no_mirror, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["study", *map(str, arguments)])
    assert isinstance(result.exception, InputError)
    assert message in str(result.exception)
    assert "\n" not in str(result.exception)
    assert not (tmp_path / "runs").exists()


def test_main_prints_an_input_error_as_one_line(tmp_path):
    result = run_opengf("study", "--only", "77", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)


def test_study_dry_run_prints_the_plan_and_writes_nothing(tmp_path, no_mirror):
    result = run_opengf("study", "--dry-run", "--only", "3", "-p", "seed", 7, "-p", "width", 0.25, cwd=tmp_path)
    assert re.search(r"03_training_networks: .*width=0.25.*seed=7", result.stdout)
    assert not list(tmp_path.iterdir())


def test_run_study_records_provenance(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_execute_notebook", lambda source, target, *_: shutil.copy(source, target))
    record = json.loads((runner.run_study("smoke", ["04"], out=tmp_path) / "provenance" / "04.json").read_text())
    assert (record["parameters"]["seeds"], record["parameters"]["corpus"], record["corpus"]) == (2, "open", "open")
    assert record.keys() >= {"commit", "hardware", "versions", "code", "seconds"}
    assert record["data"]["ky_woodford/ky_woodford.laz"].startswith("135ee41a")


def test_study_names_the_failing_cell_and_injects_text_as_text(tmp_path):
    result = run_opengf("study", "--only", "11", "-p", "survey", 'a" + "b', "--out", tmp_path)
    assert result.returncode == 1
    assert re.search(r'11_your_own_data.ipynb failed in cell In \[\d+\] \(\w+.*a" \+ "b', result.stderr)
    assert (tmp_path / "notebooks" / "11_your_own_data.ipynb").exists()
    assert not (tmp_path / "provenance" / "11.json").exists()


def test_run_notebook_names_the_cell_that_killed_the_kernel(tmp_path):
    notebook = write_notebook(tmp_path / "exits.ipynb", 'out = ""', "import os; os._exit(1)", "1 + 1")
    with pytest.raises(InputError, match=r"exits.ipynb failed in cell \(import os; .*kernel died"):
        runner.run_notebook(notebook, {"out": ""}, tmp_path / "run", {}, {})


def test_find_checkpoint_names_the_notebook_that_writes_a_missing_one(tmp_path):
    with pytest.raises(InputError, match=r"pointnet2\.safetensors does not exist.*otebook 03"):
        start_run("04", "simulated", out=str(tmp_path)).evaluator.get_method_configs(50, 1, "weights")


@pytest.mark.parametrize("only", [["00"], pytest.param([], marks=pytest.mark.slow)], ids=["00", "all"])
def test_study_falls_back_to_simulated_data_and_labels_every_output(only, no_mirror, tmp_path):
    result = run_opengf("study", "--profile", "smoke", "--out", tmp_path, *(f"--only={number}" for number in only))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("SIMULATED") == 2
    for source in runner.find_notebooks(only):
        assert list_outputs(tmp_path / "notebooks" / source.name)[0].text.startswith("SIMULATED DATA")
        assert json.loads(runner.get_record_path(source, tmp_path).read_text())["corpus"] == "simulated"
    assert {name for path in tmp_path.glob("results/*") for name in pd.read_csv(path)["corpus"]} == {"simulated"}


def test_save_figure_labels_simulated_data(tmp_path):
    figure, _ = plots.create_figure()
    start_run("99", "simulated", out=str(tmp_path)).save_figure(figure, "empty")
    assert figure.texts[0].get_text().startswith("SIMULATED DATA")


def test_papermill_runs_notebook_00_into_a_directory_of_its_parameters(tmp_path):
    command = [sys.executable, "-m", "papermill", *runner.find_notebooks(["00"]), "out.ipynb"]
    subprocess.run([*command, "-p", "site_window", "30", "-p", "seed", "1"], cwd=tmp_path, check=True)
    (path,) = tmp_path.glob("runs/notebooks/seed=1,site_window=30-*/results/00_scores.csv")
    assert set(pd.read_csv(path)["seed"]) == {1}


def test_study_passes_a_relative_survey_path_to_notebook_11(house, tmp_path, no_mirror):
    survey = tmp_path / "my $tiles"
    survey.mkdir()
    for name, mask in {"=a.laz": house.xyz[:, 1] < 50, "b.laz": house.xyz[:, 1] >= 50}.items():
        write_test_las(survey / name, (house.xyz[mask] + MAP_OFFSET) / 0.3048, "EPSG:2992")
    result = run_opengf("study", "--only", "11", "-p", "survey", survey.name, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    run = tmp_path / "runs" / "laptop"
    text = (run / "notebooks" / "11_your_own_data.ipynb").read_text()
    assert "SIMULATED" not in result.stdout + text
    assert not list(run.rglob("fine_tuned*"))  # the files have no labels
    (output_directory,) = (run / "survey").iterdir()
    assert str(output_directory.resolve()) in text
    np.testing.assert_array_equal(
        read_classes(output_directory / "classified/b.laz"), house.labels[house.xyz[:, 1] >= 50]
    )
    assert (output_directory / "terrain.tif").exists()


def test_run_study_dry_run_counts_the_official_files_and_names_a_damaged_one(miniature, tmp_path, caplog):
    caplog.set_level("INFO")
    overrides = {"width": 0.125, "crop_points": 1024}
    runner.run_study("paper", overrides=overrides, out=tmp_path / "run", dry_run=True)
    points = sum(len(cloud) for cloud in load_corpus("opengf").load_split("train"))
    assert f"train: 2 files, {points:,} points" in caplog.text
    assert re.search(r"[\d.]+ hours; .* GB of memory .* GB of disk", caplog.text)
    assert not (tmp_path / "run").exists()
    miniature[0].write_bytes(b"<html>Too many downloads</html>")
    with pytest.raises(InputError, match=r"S1_1\.laz: it is damaged"):
        runner.run_study("paper", overrides=overrides, dry_run=True)


def test_estimate_run_counts_every_planned_step(miniature, monkeypatch):
    monkeypatch.setattr(estimate, "measure_step_cost", lambda *_: {"seconds": 3600, "megabytes": 1000})
    monkeypatch.setattr(estimate, "classify", lambda *_, **__: None)
    resources = estimate.estimate_run(load_corpus("opengf"), runner.plan_study("paper", [], {"width": 0.125}))
    steps = 4 * 50_000 + 3 * 50_000 + 12 * 50_000 + 4 * 10_000  # four networks, seeds, grids, terrain types
    assert (resources["hours"], resources["step_memory"]) == pytest.approx((4 * steps, 8))


@pytest.mark.slow
def test_study_runs_the_paper_profile_on_a_miniature_of_the_official_layout(miniature, tmp_path):
    overrides = dict.fromkeys(["steps", "seed_steps", "tuning_steps", "region_steps", "seeds", "validation_crops"], 2)
    overrides |= dict.fromkeys(
        ["relief_steps", "relief_validation_crops", "ablation_steps", "alone_steps", "rival_steps"], 1
    )
    overrides |= {"simulated_scenes": 1, "hall_width": 30, "hard_steps": 1, "last_steps": 1, "fine_steps": 1}
    overrides |= {"search_budget": 2, "batch_size": 1, "coverage": 0.1, "roof_widths": [10], "grids": [1.5]}
    options = [argument for name, value in overrides.items() for argument in ("-p", name, value)]
    result = run_opengf("study", "--profile", "paper", "--out", tmp_path / "run", *options)
    assert result.returncode == 0, result.stderr
    assert "Departure from the paper" in result.stdout
    results = {path.stem: pd.read_csv(path) for path in (tmp_path / "run" / "results").iterdir()}
    assert "Test II with outliers" in set(results["04_benchmark"]["site"])
    assert set(results["04_benchmark"].query("variant.str.contains('shipped')")["method"]) == {"ReliefNet (ours)"}
    assert results["03_costs"]["weights"].max() == 14_078_146
    assert set(results["09_regions"]["tested_in"]) == {"Metropolis", "Mountain"}
