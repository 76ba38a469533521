"""The notebooks with the smoke profile. Each executes once, under nbval, and the tests check what that run wrote."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pandas as pd
import papermill
import pytest
from clouds import run_opengf
from notebook_runs import list_outputs, run_nbval
from PIL import Image

from opengf_lib import classify, read_cloud
from opengf_lib.errors import InputError
from opengf_lib.methods import METHODS
from opengf_lib.paths import PROJECT
from opengf_lib.study import runner
from opengf_lib.study.provenance import hash_notebook_code, list_code_cells
from opengf_lib.study.publish import publish_run

LABELS = [method.label for method in METHODS.values()]
NOTEBOOKS = runner.find_notebooks([])


def get_modification_times(*directories):
    return {
        path: path.stat().st_mtime_ns for directory in directories for path in directory.rglob("*") if path.is_file()
    }


def get_project_state():
    return get_modification_times(*(PROJECT / name for name in ("notebooks", "data", "figures")))


def assert_all_cells_passed(results):
    for result in results:
        assert result.returncode == 0, result.stdout[:6000] + result.stdout[-3000:] + result.stderr
    cell_count = sum(len(list_code_cells(nbformat.read(path, 4))) + 1 for path in NOTEBOOKS)  # with the injected cell
    assert sum(int(re.search(r"(\d+) passed", result.stdout)[1]) for result in results) == cell_count


@pytest.fixture(scope="module")
def nbval_run(tmp_path_factory):
    """The run directory, nbval's result, and the project's files before the run."""
    directory = tmp_path_factory.mktemp("smoke") / "run"
    (directory / "notebooks").mkdir(parents=True)
    corpus = "open" if os.environ.get("OPENGF_DATA") else "simulated"
    project_state = get_project_state()
    for source, parameters in runner.plan_study("smoke", [], {"corpus": corpus}).items():
        notebook = papermill.execute_notebook(source, None, parameters | {"out": ".."}, prepare_only=True)
        for cell in list_code_cells(notebook):  # the committed outputs are those of the reference profile
            cell.update(outputs=[], execution_count=None)
        nbformat.write(notebook, directory / "notebooks" / source.name)
    return directory, run_nbval(sorted(directory.glob("notebooks/*")), directory.with_name("cache")), project_state


@pytest.fixture(scope="module")
def smoke(nbval_run):
    return nbval_run[0]


def test_notebooks_execute_and_modify_no_project_file(nbval_run):
    _, result, project_state = nbval_run
    assert_all_cells_passed([result])
    assert get_project_state() == project_state


@pytest.mark.parametrize("name", [path.name for path in NOTEBOOKS])
def test_notebook_shows_its_profile_and_a_finding(name, smoke):
    outputs = list_outputs(smoke / "notebooks" / name)
    assert "smoke profile" in outputs[0].text
    assert any(output.get("data", {}).get("text/markdown", "").startswith("**Finding") for output in outputs)


def test_notebooks_score_every_method(smoke):
    results = pd.read_csv(smoke / "results" / "04_benchmark.csv")
    assert results.groupby("method")["site"].nunique().to_dict() == dict.fromkeys(LABELS, 4)
    for name in ("04_pairs", "05_areas", "05_outliers", "06_roofs", "09_density"):
        assert set(pd.read_csv(smoke / "results" / f"{name}.csv")["method"]) == set(LABELS)


def test_notebooks_use_the_open_corpus_of_a_mirror(smoke, mirror):
    assert set(pd.read_csv(smoke / "results" / "04_benchmark.csv")["corpus"]) == {"open"}


def test_notebooks_02_and_04_tune_filters_identically(smoke):
    tuning = pd.read_csv(smoke / "results" / "02_tuning.csv").query("tuning != 'defaults'")
    benchmark = pd.read_csv(smoke / "results" / "04_benchmark.csv")
    merged = tuning.merge(benchmark, left_on=["method", "site", "tuning"], right_on=["method", "site", "variant"])
    assert len(merged) == 40
    assert merged["settings_x"].equals(merged["settings_y"])


def test_figures_record_their_seeds(smoke):
    # Notebook 07 replicates on the second dataset with new seeds, 3 and 4.
    for name, seeds in {"07_areas": "seed 0", "07_runs": "seeds 0, 1, 3, 4", "04_intervals": "seeds 0, 1"}.items():
        with Image.open(smoke / "figures" / f"{name}.png") as image:
            assert image.info["Description"].endswith(f"smoke profile, {seeds}")


def test_notebook_04_separates_methods_only_if_the_interval_excludes_zero(smoke):
    pairs = pd.read_csv(smoke / "results" / "04_pairs.csv")
    assert (pairs["low"] * pairs["high"] > 0)[pairs["separated"]].all()
    assert pairs["separated"].nunique() == 2


def test_notebook_11_classifies_with_its_fine_tuned_checkpoint(smoke):
    assert pd.read_csv(smoke / "results" / "11_scores.csv")["method"].iloc[-1].endswith("fine-tuned")
    directory = smoke / "survey" / "example"
    xyz = read_cloud(directory / "example.laz").xyz
    ground = classify(xyz, checkpoint=directory / "fine_tuned.safetensors")
    assert (ground == read_cloud(directory / "fine_tuned" / "example.laz").ground).all()
    assert (ground != classify(xyz)).any()


def write_provenance(directory, profile):
    (directory / "provenance").mkdir(exist_ok=True)
    for path in directory.glob("notebooks/*.ipynb"):
        record = {"profile": profile, "corpus": "open", "code": hash_notebook_code(nbformat.read(path, 4))}
        runner.get_record_path(path, directory).write_text(json.dumps(record))


def test_publish_run_accepts_only_a_current_reference_run_and_rewrites_only_changed_files(smoke, tmp_path):
    project = tmp_path / "project"
    run = shutil.copytree(smoke, tmp_path / "run")
    shutil.copytree(runner.NOTEBOOKS, project / "notebooks")
    write_provenance(run, "smoke")
    with pytest.raises(InputError, match="reference run"):
        publish_run(run, project, tmp_path)
    write_provenance(run, "reference")
    source = project / "notebooks" / "04_benchmark.ipynb"
    original_text = source.read_text()
    source.write_text(original_text.replace("seed = 0", "seed  = 0"))
    with pytest.raises(InputError, match="differs from its copy"):
        publish_run(run, project, tmp_path)
    source.write_text(original_text.replace('"# ', '"# Edited title: ', 1))
    publish_run(run, project, tmp_path)
    text = source.read_text()
    assert "# Edited title" in text
    assert "smoke profile" in text
    assert str(smoke) not in text
    assert "injected-parameters" not in text
    assert "vnd.jupyter.widget" in (run / "notebooks" / "00_start_here.ipynb").read_text()
    assert "vnd.jupyter.widget" not in (project / "notebooks" / "00_start_here.ipynb").read_text()
    assert (project / "data" / "results" / "04_benchmark.csv").exists()
    assert (tmp_path / "scf.safetensors").exists()
    assert not (tmp_path / "tinynet.safetensors").exists()
    stored = pd.read_csv(project / "data" / "stored" / "pointnet_runs.csv")  # notebooks 07 and 08 share some runs
    assert sorted(stored["id"]) == sorted({*pd.concat(map(pd.read_csv, run.glob("stored/*/pointnet_runs.csv")))["id"]})
    assert stored[["block_size", "seed", "test_oa", "hardware", "commit"]].notna().all(axis=None)

    modification_times = get_modification_times(project)
    (run / "provenance" / "04.json").unlink()  # a notebook that the run lacks keeps its published outputs
    (run / "results" / "00_scores.csv").write_text("changed")
    publish_run(run, project, tmp_path)
    changed = get_modification_times(project).items() ^ modification_times.items()
    assert {path.name for path, _ in changed} == {"00_scores.csv"}
    source.write_text(text.replace("seed = 0", "seed  = 0"))
    with pytest.raises(InputError, match="--only 04"):
        publish_run(run, project, tmp_path)


@pytest.mark.slow
def test_nbval_reproduces_every_number_of_a_papermill_run(tmp_path):
    first_run = tmp_path / "first"
    result = run_opengf("study", "--profile", "smoke", "--out", first_run)
    assert result.returncode == 0, result.stderr
    *notebooks, findings = sorted(shutil.copytree(first_run / "notebooks", tmp_path / "second" / "notebooks").iterdir())
    # Notebook 12 also compares run times, so it reads the first run's tables.
    findings = shutil.copytree(first_run, tmp_path / "copy") / "notebooks" / findings.name
    groups = notebooks[:6], notebooks[6:], [findings]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run_nbval, groups, [tmp_path / f"empty_cache_{index}" for index in range(3)]))
    assert_all_cells_passed(results)
    for path in first_run.glob("results/*.csv"):  # the saved tables have more rows and digits than those displayed
        second_run = tmp_path / ("copy" if path.name.startswith("12") else "second")
        expected, actual = (
            pd.read_csv(run / "results" / path.name).drop(columns="seconds", errors="ignore")
            for run in (first_run, second_run)
        )
        pd.testing.assert_frame_equal(actual, expected, check_exact=True, obj=path.name)


@pytest.mark.slow
def test_nbval_fails_on_a_changed_digit(tmp_path):
    (path,) = runner.run_study("smoke", ["00"], out=tmp_path / "run").glob("notebooks/*")
    notebook = nbformat.read(path, 4)
    table = next(cell for cell in notebook.cells if "run.save_table" in cell.source).outputs[-1].data
    for mime_type in ("text/plain", "text/html"):  # the last digit of the first score
        table[mime_type] = re.sub(
            r"(\d\d\.\d)(\d)", lambda match: f"{match[1]}{(int(match[2]) + 1) % 10}", table[mime_type], count=1
        )
    nbformat.write(notebook, path)
    assert re.search(r"\b1 failed, \d+ passed", run_nbval([path], tmp_path / "empty_cache").stdout)
