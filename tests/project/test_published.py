"""The committed notebooks, figures and tables, and the documents that quote them."""

import ast
import json
import re

import nbformat
import pandas as pd
import pytest
import yaml
from answers import EXERCISES, apply_edits, find_unsupported_numbers, list_answers, list_numbers
from PIL import Image

from opengf_lib import __version__
from opengf_lib.datasets.catalog import read_catalog
from opengf_lib.errors import InputError
from opengf_lib.methods import METHODS, resolve_settings
from opengf_lib.paths import PROJECT, RESULTS
from opengf_lib.study.parameters import NOTEBOOKS, read_declared_parameters
from opengf_lib.study.provenance import hash_notebook_code, list_code_cells
from opengf_lib.study.runner import plan_study

NOTEBOOK_PATHS = sorted(NOTEBOOKS.glob("*.ipynb"))
OUTSIDE_LABELS = {"PDAL SMRF", "PDAL PMF"}
STAMP = r"open corpus, reference profile, seeds? \d+(, \d+)*"
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.name[:2])


def read_table(name):
    return pd.read_csv(RESULTS / f"{name}.csv")


def assert_line_quotes(document, numbers, keyword=""):
    """Assert that one line of `document` contains `keyword`, and the formatted `numbers` consecutively."""
    lines = (PROJECT / document).read_text(encoding="utf-8").splitlines()
    quoted = [f" {' '.join(list_numbers(line))} " for line in lines if keyword.lower() in line.lower()]
    assert any(f" {numbers} " in sequence for sequence in quoted), f"{document} lacks {numbers} for {keyword!r}"


@parametrize_notebooks
def test_notebook_outputs_come_from_the_committed_code(path):
    notebook = nbformat.read(path, 4)
    record = json.loads((RESULTS / "provenance" / f"{path.name[:2]}.json").read_text())
    assert hash_notebook_code(notebook) == record["code"], "Run it in the reference profile, then `make publish`."
    assert '"/' not in json.dumps(record)  # no absolute path
    cells = list_code_cells(notebook)
    assert [cell.execution_count for cell in cells] == [1, *range(3, len(cells) + 2)]  # papermill injected cell 2
    outputs = [output for cell in cells for output in cell.outputs]
    assert re.match(STAMP, outputs[0].text)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert path.stat().st_size < 1_500_000


def test_hash_notebook_code_ignores_markdown_cells():
    notebook = nbformat.read(NOTEBOOK_PATHS[0], 4)
    original_hash = hash_notebook_code(notebook)
    notebook.cells[0].source += "."
    assert hash_notebook_code(notebook) == original_hash
    list_code_cells(notebook)[-1].source += " "
    assert hash_notebook_code(notebook) != original_hash


@parametrize_notebooks
def test_exercises_change_a_parameter_and_the_code(path):
    overrides = EXERCISES[f"{path.name[:2]}.1"]["parameters"]
    assert len(plan_study("laptop", [path.name], overrides)) == 1
    assert any(read_declared_parameters(path)[name] != value for name, value in overrides.items())
    notebook = nbformat.read(path, 4)
    original_hash = hash_notebook_code(notebook)
    apply_edits(notebook, EXERCISES[f"{path.name[:2]}.2"]["edits"])
    assert hash_notebook_code(notebook) != original_hash
    assert len(list_answers(path)) == 2


@pytest.mark.parametrize(("old", "match_count"), [("c", 0), ("a", 2)])
def test_apply_edits_requires_exactly_one_match(old, match_count):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in ("a = 1", "b = a")])
    with pytest.raises(InputError, match=f"{match_count} times, expected once"):
        apply_edits(notebook, [(old, "d")])


def test_find_unsupported_numbers_accepts_rounded_and_approximate_values():
    assert find_unsupported_numbers("S4 has 1,200 points, 3.1% and 7.5 m, or about 9", "1200 3.14 7.56") == ["7.5"]


def test_tables_and_figures_record_their_provenance():
    table_paths = list(RESULTS.glob("*.csv"))
    figure_paths = list((PROJECT / "figures").iterdir())
    assert min(len(table_paths), len(figure_paths)) > 30
    for path in table_paths:
        assert pd.read_csv(path)[["corpus", "profile", "seed", "version"]].notna().all(axis=None), path.name
    for path in figure_paths:
        with Image.open(path) as image:
            assert re.fullmatch(STAMP, image.info["Description"]), path.name


def test_reference_run_gives_pdal_the_tuned_settings():
    benchmark = read_table("04_benchmark")
    assert set(benchmark.query("variant == 'outside program'")["method"]) == OUTSIDE_LABELS
    commands = dict(re.findall(r"--filter (\w+) --set (.*)", (PROJECT / "Makefile").read_text()))
    assert commands.keys() == {"smrf", "pmf"}
    for name, assignments in commands.items():
        settings = {key: float(value) for key, value in (item.split("=") for item in assignments.split())}
        tuned = benchmark[(benchmark["method"] == METHODS[name].label) & (benchmark["variant"] == "tuned")]
        assert settings == resolve_settings(name, **ast.literal_eval(tuned["settings"].iloc[0]))


def test_unseen_results_cover_every_site_and_method():
    sites = {name for name, entry in read_catalog()["sites"].items() if entry["split"] == "unseen"}
    labels = {method.label for method in METHODS.values()} | OUTSIDE_LABELS
    for name in ("04_unseen", "04_unseen_blocks"):
        assert read_table(name).groupby("site")["method"].agg(set).to_dict() == dict.fromkeys(sites, labels)


def test_comparison_tables_include_every_method():
    names = "04_benchmark 04_pairs 04_scaling 05_areas 05_test_ii 05_outliers 06_roofs 09_isprs 09_transfer 09_density"
    for name in names.split():
        assert set(read_table(name)["method"]) - OUTSIDE_LABELS == {method.label for method in METHODS.values()}, name


def test_readme_tables_match_the_published_results():
    summary = read_table("04_unseen_summary")
    for method, rows in summary.query("site == 'mean'").groupby("method"):
        numbers = [f"{value:.{2 if row.score == 'rmse' else 1}f}" for row in rows.itertuples() for value in row[3:6]]
        assert_line_quotes("README.md", " ".join(numbers), method)
    ranked = summary.query("score == 'rmse' and site != 'mean' and not method.str.endswith('oracle')")
    for method, rows in ranked.groupby("method"):
        assert_line_quotes(
            "README.md", " ".join(f"{value:.2f}" for value in rows.iloc[:, 2:5].to_numpy().ravel()), method
        )


def test_readme_findings_match_the_published_results():
    variance = read_table("07_variance").query("experiment == 'grid'").set_index("term")["oa"]
    assert_line_quotes("README.md", f"{variance['block_size']:.0f} {variance['batch_size']:.0f}", "PointNet")

    counts = read_table("12_verdicts")["verdict"].value_counts()
    assert_line_quotes("README.md", f"{counts.sum()} {counts['seen']} {counts['not seen']}", "claims")


def test_model_card_matches_the_published_scores():
    for score, baseline_score in read_table("10_scorecard").iloc[:, 1:3].itertuples(index=False):
        assert_line_quotes("docs/reliefnet.md", f"{score:.2f} {baseline_score:.2f}")


def test_citation_credits_every_producer():
    citation = yaml.safe_load((PROJECT / "CITATION.cff").read_bytes())
    licences = {entry["title"]: entry["notes"] for entry in citation["references"] if entry["type"] == "data"}
    assert licences == {producer["credit"]: producer["licence"] for producer in read_catalog()["producers"].values()}
    assert citation["version"] == __version__


@pytest.mark.parametrize(
    ("number", "markers", "score"),
    [
        ("01", ["get_statistics(run"], "ground"),
        ("04", ["register_method(...)", "run.trainer.run_trial("], "oa"),
        ("06", ["def get_input_size", "run.trainer.run_trial("], "oa"),
    ],
)
def test_laptop_profile_finds_stored_results_without_data(number, markers, score, no_mirror, tmp_path):
    """Execute the cells that contain a marker. A result that is not stored would need a download, which fails here."""
    (path,) = NOTEBOOKS.glob(f"{number}_*.ipynb")
    _, imports, *sources = (cell.source for cell in list_code_cells(nbformat.read(path, 4)))
    namespace = read_declared_parameters(path) | {"corpus": "open", "out": str(tmp_path)}
    exec(imports, namespace)
    for source in sources:
        if any(marker in source for marker in markers):
            exec(source, namespace)
    (table_path,) = (tmp_path / "results").iterdir()
    columns = ["points", score]
    pd.testing.assert_frame_equal(pd.read_csv(table_path)[columns], read_table(table_path.stem)[columns])
