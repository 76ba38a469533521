"""Notebook 12's verdicts, on tables whose answers are known."""

import nbformat
import numpy as np
import pandas as pd
import pytest

import opengf_lib
from opengf_lib.study.parameters import NOTEBOOKS, read_declared_parameters
from opengf_lib.study.provenance import list_code_cells

NOTEBOOK = NOTEBOOKS / "12_findings.ipynb"
NETWORKS = ["PointNet++", "KPConv", "RandLA-Net", "SCF-Net"]
FILTERS = ["PTD", "PMF", "MCC", "CSF"]
HYBRID_OA = "In hybrid terrain, networks label better than filters"
HYBRID_RMSE = "In hybrid terrain, networks give better terrain"
NOISE = np.tile([-8, 8], 8)  # percentage points by block, with a mean of 0


def build_blocks(filter_error, network_error, site="Test I", **errors_by_method):
    """Return 16 blocks per method. An error is in percent, per block or for all; the terrain RMSE is a tenth of it."""
    errors = dict.fromkeys(FILTERS, filter_error) | dict.fromkeys(NETWORKS, network_error) | errors_by_method
    sums = {"site": site, "block": np.arange(16), "points": 10_000, "clear_points": 10_000, "pixels": 100}
    return pd.concat(
        pd.DataFrame(sums | {"method": method, "errors": 100 * error, "clear_errors": 100 * error}).assign(
            squared_error=error**2
        )
        for method, error in errors.items()
    )


def build_seeds(seed_range):
    scores = dict.fromkeys(["oa", "clear_error", "type_2"], (0, seed_range))
    return pd.DataFrame({"site": "Test I", "seed": [0, 1], "rmse": 0.0} | scores)


def write_tables(directory, tables, profile):
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.assign(corpus="open", profile=profile, version="1.0.0").to_csv(directory / f"{name}.csv", index=False)


@pytest.fixture
def compute_verdicts(tmp_path, monkeypatch):
    """A function that runs the notebook on local and published tables, and returns the saved verdicts by claim."""
    monkeypatch.setattr(opengf_lib, "PROJECT", tmp_path)
    _, *sources = (cell.source for cell in list_code_cells(nbformat.read(NOTEBOOK, 4)))

    def run_notebook(tables, published_tables=None, **parameters):
        write_tables(tmp_path / "results", {"04_seeds": build_seeds(0.2)} | tables, "laptop")
        write_tables(tmp_path / "data" / "results", published_tables or {}, "reference")
        namespace = read_declared_parameters(NOTEBOOK) | {"corpus": "simulated", "out": str(tmp_path), "draws": 200}
        namespace |= parameters
        for source in sources:
            exec(source, namespace)
            if "run.save_table" in source:
                break
        return pd.read_csv(tmp_path / "results" / "12_verdicts.csv", index_col="claim")

    return run_notebook


@pytest.mark.parametrize(
    ("filter_error", "seed_range", "parameters", "expected"),
    [
        pytest.param(13, 0.2, {}, "seen", id="clear lead"),
        pytest.param(7, 0.2, {}, "not seen", id="opposite sign"),
        pytest.param(10.01, 0.2, {}, "not seen", id="lead below the margin"),
        pytest.param(13, 0.2, {"small_effect": 5}, "not seen", id="wider margin"),
        pytest.param(13 + NOISE, 0.2, {}, "inconclusive", id="wide interval"),
        pytest.param(13, 4, {}, "inconclusive", id="lead within the seed range"),
        pytest.param(8, 4, {}, "inconclusive", id="deficit within the seed range"),
    ],
)
def test_verdict_follows_interval_margin_and_seeds(compute_verdicts, filter_error, seed_range, parameters, expected):
    tables = {"04_blocks": build_blocks(filter_error, 10), "04_seeds": build_seeds(seed_range)}
    row = compute_verdicts(tables, **parameters).loc[HYBRID_OA]
    assert row["verdict"] == expected
    assert row["estimate"] == pytest.approx(np.mean(filter_error) - 10)


@pytest.mark.parametrize(("majority", "expected"), [(0.75, "seen"), (1.0, "inconclusive")])
def test_majority_withholds_a_verdict_that_one_filter_contradicts(compute_verdicts, majority, expected):
    verdicts = compute_verdicts({"04_blocks": build_blocks(20, 10, PTD=9)}, majority=majority)
    assert verdicts.loc[HYBRID_OA, "verdict"] == expected


def test_claims_are_signed_in_the_direction_of_the_paper(compute_verdicts):
    isprs = pd.concat([build_blocks(5, 15, "samp31"), build_blocks(5, 25, "samp53")])
    roofs = build_blocks(0, 45).assign(experiment="real roofs", width=100, grid=np.nan, steps=np.nan, full_steps=np.nan)
    verdicts = compute_verdicts(
        {
            "04_blocks": build_blocks(13, 10),
            "04_paper_blocks": pd.concat(
                [build_blocks(5, 5, "Test II"), build_blocks(45, 15, "Test II with outliers")]
            ),
            "05_blocks": build_blocks(20, 18).assign(experiment="areas"),
            "06_blocks": pd.concat([roofs, roofs.assign(width=10, site="narrow", clear_errors=0)]),
            "09_blocks": isprs.assign(experiment="isprs", variant="tuned"),
        }
    )
    expected = {
        HYBRID_OA: 3,
        HYBRID_RMSE: 0.3,
        "Outliers harm networks less than filters": 30,
        "Networks do not cure errors in hard local areas": 0.8,
        "Networks take large roofs for ground": 40,
        "Networks do worse on foreign data": 10,
        "On ISPRS, networks fall behind PTD": 15,
        "A quarry (53) is harder for networks than a town (31)": 10,
    }
    assert verdicts.query("verdict == 'seen'")["estimate"].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize(("steps", "expected"), [(40, "inconclusive"), (5000, "seen")])
def test_rankings_and_short_trainings_are_inconclusive_despite_their_intervals(compute_verdicts, steps, expected):
    grids = pd.concat(build_blocks(0, error).assign(grid=grid) for grid, error in {0.5: 20, 1: 10, 1.5: 30}.items())
    grids = grids[grids["method"].isin(NETWORKS)]
    grids = grids.assign(experiment="grids", steps=steps, full_steps=5000, width=np.nan)
    verdicts = compute_verdicts({"04_blocks": build_blocks(10, 10, KPConv=2), "06_blocks": grids})[["low", "verdict"]]
    assert verdicts.loc["KPConv is the best network in hybrid terrain"].tolist() == [8, "inconclusive"]
    assert verdicts.loc["A 1 m grid beats finer and coarser ones"].tolist() == [15, expected]


@pytest.mark.parametrize(("loss", "expected"), [(5, "seen"), (-5, "not seen"), (0.1, "not seen"), (1, "inconclusive")])
def test_pointnet_claim_follows_the_paired_t_interval(compute_verdicts, loss, expected):
    noise = np.array([-1, 1, -1, 1, 0]) * (2 if expected == "inconclusive" else 0.1)
    runs = pd.DataFrame({"features": np.repeat(["A", "xyz"], 5), "seed": [*range(5)] * 2})
    runs = runs.assign(
        oa=[*[90] * 5, *(90 - loss + noise)], mean_f1=50, experiment="features", steps=500, balance="all"
    )
    row = compute_verdicts({"08_runs": runs}).loc["Coordinates alone lower OA"]
    assert (row["verdict"], row["estimate"]) == (expected, pytest.approx(loss))
    assert row["low"] < loss < row["high"]


def test_each_table_falls_back_to_the_published_one_or_is_not_run(compute_verdicts):
    areas = build_blocks(20, 18).assign(experiment="areas")
    published_tables = {"04_blocks": build_blocks(7, 10), "05_blocks": areas, "09_blocks": areas[["method", "site"]]}
    verdicts = compute_verdicts({"04_blocks": build_blocks(13, 10)}, published_tables)
    assert verdicts.loc[HYBRID_OA, ["verdict", "source", "profile"]].tolist() == ["seen", "this run", "laptop"]
    by_table = verdicts.groupby("table")
    assert by_table.get_group("05_blocks")[["source", "profile"]].iloc[0].tolist() == ["published", "reference"]
    assert set(by_table.get_group("09_blocks")["evidence"]) == {"not run"}
