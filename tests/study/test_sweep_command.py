"""`opengf sweep`, `run_sweep` and `load_sweep`."""

from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from clouds import run_opengf
from distributed import LocalCluster
from filelock import FileLock
from notebook_runs import write_notebook
from typer.testing import CliRunner

from opengf_lib import load_sweep, run_sweep
from opengf_lib.cli import app
from opengf_lib.errors import InputError
from opengf_lib.study import runner, sweep

PARAMETERS = 'import math\nwidth: int = 10\nsizes = [1]\nlabel = "a"\nseed = 0\nangle = math.pi\nshape = (1, 2)'
BODY = """
assert shape == (1, 2)
assert width != 13, "unlucky width"
with open("results/areas.csv", "w") as file:
    file.write(f"area,seed,label\\n{width * sum(sizes)},{seed},first\\n-1.5,{seed},NA\\n")
"""


@pytest.fixture
def notebook(tmp_path):
    return write_notebook(tmp_path / "areas.ipynb", PARAMETERS, BODY)


@pytest.fixture
def executions(monkeypatch):
    """Execute notebooks in this process, which saves a kernel start for each run, and list their parameters."""
    calls = []

    def execute_notebook(source, target, parameters, working_directory, environment):
        calls.append(parameters)
        notebook = nbformat.read(source, 4)
        nbformat.write(notebook, target)
        namespace = {}
        with monkeypatch.context() as patch:
            patch.chdir(working_directory)
            exec(notebook.cells[0].source, namespace)
            exec(notebook.cells[1].source, namespace | parameters)

    monkeypatch.setattr(runner, "_execute_notebook", execute_notebook)
    return calls


def call_sweep(*arguments):
    return CliRunner().invoke(app, ["sweep", *map(str, arguments)])


@pytest.mark.slow
def test_sweep_concatenates_all_combinations_of_notebook_00(tmp_path):
    result = run_opengf("sweep", "00", "-g", "site_window=40,60", "-g", "seed=0,1", "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    scores = load_sweep(tmp_path / "out")["00_scores"]
    assert scores.groupby(["site_window", "seed"]).size().to_dict() == {(40, 0): 2, (40, 1): 2, (60, 0): 2, (60, 1): 2}
    assert scores.groupby("site_window")["oa"].first().nunique() == 2


def test_sweep_reports_a_failed_combination_and_finishes_the_others(notebook, tmp_path):
    result = run_opengf("sweep", notebook.name, "-g", "width=13,20", "-p", "seed", 3, "--out", "{seed}", cwd=tmp_path)
    assert result.returncode == 1
    assert "1 of 2 combinations failed" in result.stderr
    assert "{'width': 13}: areas.ipynb failed in cell In [3]" in result.stderr
    table = load_sweep(tmp_path / "{seed}")["areas"]
    assert table[["width", "area", "seed"]].to_numpy().tolist() == [[20, 20, 3], [20, -1.5, 3]]


def test_run_sweep_works_in_a_kernel_and_leaves_its_state(notebook, tmp_path):
    source = f"""
import os, opengf_lib
state = os.getcwd(), dict(os.environ)
tables = opengf_lib.load_sweep(opengf_lib.run_sweep({str(notebook)!r}, {{"width": [7]}}, "inner"))
assert tables["areas"]["area"][0] == 7
assert os.getcwd() == state[0] and os.environ.keys() - state[1].keys() <= {{"OPENGF_PROCESSOR"}}
"""
    runner.run_notebook(write_notebook(tmp_path / "outer.ipynb", "seed = 0", source), {}, tmp_path / "run", {}, {})
    assert (tmp_path / "run" / "inner" / "results" / "areas.csv").exists()


def test_run_sweep_isolates_concurrent_runs_on_one_dask_worker(notebook, tmp_path):
    options = {"dashboard_address": "127.0.0.1:0", "host": "127.0.0.1", "protocol": "tcp", "processes": False}
    with (
        LocalCluster(n_workers=1, threads_per_worker=3, **options) as cluster,
        pytest.raises(InputError, match="unlucky width"),
    ):
        run_sweep(notebook, {"width": [2, 13, 4]}, tmp_path / "out", scheduler=cluster.scheduler_address)
    assert load_sweep(tmp_path / "out")["areas"].query("area > 0")[["width", "area"]].to_numpy().tolist() == [
        [2, 2],
        [4, 4],
    ]


def test_run_sweep_resumes_and_omits_combinations_outside_the_grid(notebook, executions, tmp_path):
    def run_grid(grid, **overrides):
        executions.clear()
        table = load_sweep(run_sweep(notebook, grid, tmp_path / "out", overrides))["areas"]
        return len(executions), sorted(set(table["width"]))

    assert run_grid({"width": [1, 2, 2]}) == (2, [1, 2])
    assert run_grid({"width": np.array([1, 2])}) == (0, [1, 2])
    assert run_grid({"width": ["2", "3"]}) == (1, [2, 3])
    assert run_grid({"width": [1, 2], "seed": range(2)}) == (2, [1, 2])
    assert run_grid({"width": [1]}, label="b") == (1, [1])
    write_notebook(notebook, PARAMETERS, BODY + "# edited")
    assert run_grid({"width": [1]}) == (1, [1])


def test_run_sweep_reruns_after_a_library_edit(notebook, executions, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "PACKAGE", tmp_path)
    for source in ("a = 1", "a = 1", "a = 2"):
        (tmp_path / "module.py").write_text(source)
        run_sweep(notebook, {"width": [1]}, tmp_path / "out")
    assert len(executions) == 2


def test_run_sweep_removes_a_table_that_the_notebook_no_longer_writes(notebook, executions, tmp_path):
    run_sweep(notebook, {"width": [1]}, tmp_path / "out")
    write_notebook(notebook, PARAMETERS, BODY.replace("areas.csv", "renamed.csv"))
    run_sweep(notebook, {"width": [1]}, tmp_path / "out")
    assert [path.name for path in tmp_path.glob("out/results/*")] == ["renamed.csv"]


def test_sweep_splits_list_values_and_retains_clashing_columns(notebook, executions, tmp_path):
    result = call_sweep(notebook, "-g", "sizes=[1, 2],[4]", "-g", "seed=5", "-g", "label=007", "--out", tmp_path)
    assert result.exit_code == 0, result.exception
    table = load_sweep(tmp_path)["areas"]
    assert list(table) == ["sizes", "seed", "label", "area", "table_label"]
    assert table.iloc[::2].to_numpy().tolist() == [["[1, 2]", 5, "007", 30, "first"], ["[4]", 5, "007", 40, "first"]]


def test_run_sweep_treats_values_as_neither_paths_nor_formulas(notebook, executions, tmp_path):
    labels = ["../../../x", "/x", "=1+1", "'=1", "@a", "-a", "NA", "", "a\r=b", "x" * 300]
    directory = run_sweep(notebook, {"label": labels}, tmp_path / "out")
    assert len(list(directory.glob("runs/*/results/areas.csv"))) == len(labels)
    assert {path.name for path in tmp_path.iterdir()} == {"areas.ipynb", "cache", "out"}
    cells = pd.read_csv(directory / "results" / "areas.csv", dtype=str, na_filter=False)
    assert not cells["label"].str.match(r"[=+\-@]").any()
    assert set(cells["area"]) == {"10", "-1.5"}
    assert list(load_sweep(directory)["areas"]["label"][::2]) == labels


def test_run_sweep_overwrites_no_foreign_or_edited_file(notebook, executions, tmp_path):
    table = tmp_path / "out" / "results" / "areas.csv"
    table.parent.mkdir(parents=True)
    table.write_text("foreign")
    with pytest.raises(InputError, match="no sweep wrote"):
        run_sweep(notebook, {"width": [1]}, tmp_path / "out")
    table.unlink()
    run_sweep(notebook, {"width": [1]}, tmp_path / "out")
    table.with_stem("notes").write_text("foreign")
    assert list(load_sweep(run_sweep(notebook, {"width": [2]}, tmp_path / "out"))) == ["areas"]
    table.write_text("edited")
    with pytest.raises(InputError, match="was edited"):
        run_sweep(notebook, {"width": [3]}, tmp_path / "out")
    assert (table.read_text(), table.with_stem("notes").read_text(), len(executions)) == ("edited", "foreign", 2)


def test_run_sweep_rejects_a_directory_that_another_sweep_has_locked(notebook, executions, tmp_path):
    with FileLock(tmp_path / f".{sweep.MANIFEST}.lock"), pytest.raises(InputError, match="Another sweep"):
        run_sweep(notebook, {"width": [1]}, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["77", "-g", "seed=0"], "Unknown notebook '77'"),
        (["missing/00_start_here.ipynb", "-g", "seed=0"], "Unknown notebook"),
        ([Path(__file__), "-g", "seed=0"], "Cannot read the parameters cell"),
        (["0", "-g", "sead=0"], "Did you mean 'seed'"),
        (["start_here", "-g", "site_window=40,-1"], "site_window must be a number of at least 0"),
        (["00_start_here", "-g", "method=smrf,smurf"], "Unknown method 'smurf'"),
        (["00", "-g", "tile=fr_hillside_village,nowhere"], "Unknown site 'nowhere'"),
        (["00", "-g", "seed"], "Write -g NAME=A,B"),
        (["00", "-g", "seed="], "seed must be a whole number"),
        (["00", "-g", "seed=0", "-g", "seed=1"], "repeated in -g"),
        (["00", "-g", "seed=0", "-p", "seed", "1"], "both swept and set"),
        (["00", "-g", "out=a,b"], "Give out as --out"),
        (["00", "-g", "seed=0", "--profile", "fast"], "Unknown profile"),
        (["06", "-g", "grids=1,2"], "grids must be a list"),
    ],
)
def test_sweep_rejects_invalid_input_before_any_run(arguments, message, executions, tmp_path):
    result = call_sweep(*arguments, "--out", tmp_path / "out")
    assert isinstance(result.exception, InputError)
    assert message in str(result.exception)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("grid", "message"),
    [({"seed": range(10**9), "width": range(10**9)}, "limit is 1,000"), ({"label": "ab"}, "a list of values")],
)
def test_run_sweep_rejects_an_invalid_grid(grid, message, notebook, tmp_path):
    with pytest.raises(InputError, match=message):
        run_sweep(notebook, grid, tmp_path / "out")


def test_load_sweep_rejects_a_directory_without_a_sweep(tmp_path):
    with pytest.raises(InputError, match="holds no sweep"):
        load_sweep(tmp_path)
