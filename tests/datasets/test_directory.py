"""A directory of labelled tiles as the corpus."""

import json

import numpy as np
import pandas as pd
import pytest
from clouds import make_house, run_opengf, write_corpus_directory, write_test_las

from opengf_lib import InputError, PointCloud, simulate
from opengf_lib.datasets.corpus import load_corpus
from opengf_lib.study import runner

TILE = make_house(size=20, roof=6)
NAMES = ["train/a.laz", "Validation/b.LAS", "test/North.LAZ", "test/a.las"]


@pytest.fixture
def directory(tmp_path, no_mirror, monkeypatch):
    """A corpus whose relative path is `survey/open`."""
    monkeypatch.chdir(tmp_path)
    return write_corpus_directory(tmp_path / "survey" / "open", dict.fromkeys(NAMES, TILE))


def test_load_corpus_names_sites_by_stem_and_marks_the_corpus_as_own(directory):
    (directory / "test" / "._North.LAZ").write_bytes(b"macOS metadata")
    corpus = load_corpus("survey/open")
    assert corpus.name == "open (own)"
    splits = {name: site.split for name, site in corpus.sites.items()}
    assert splits == {"train_a": "train", "b": "validation", "North": "test", "a": "test"}
    for clouds in (corpus.load_test_cases(), corpus.load_test_sites()):
        assert [(cloud.name, len(cloud)) for cloud in clouds] == [("North", len(TILE)), ("a", len(TILE))]
    assert 8 < np.ptp(corpus.load_test_cases(10)[0].xyz[:, 0]) <= 10
    assert corpus.load_split("unseen") == corpus.load_isprs_samples() == []


def test_load_example_replaces_only_a_catalog_site(directory):
    corpus = load_corpus(str(directory))
    assert [corpus.load_example(site).name for site in ("fr_hillside_village", "North")] == ["b", "North"]
    with pytest.raises(InputError, match="Unknown site 'Nort'"):
        corpus.load_example("Nort")


def test_load_corpus_converts_feet_and_asprs_classes_of_a_replaced_file(directory):
    assert len(load_corpus(str(directory)).sites["b"].load()) == len(TILE)  # caches the original file's points
    xyz = np.array([[5_200_000 + 100.0 * index, 3_900_000, 1000] for index in range(6)])
    write_test_las(directory / NAMES[1], xyz, "EPSG:3089", classification=[2, 0, 6, 18, 12, 9])
    cloud = load_corpus(str(directory)).sites["b"].load()
    assert cloud.classes.tolist() == [2, 1, 1, 0, 2]
    np.testing.assert_allclose(cloud.xyz, xyz[[0, 1, 2, 3, 5]] * 1200 / 3937)


@pytest.mark.parametrize(
    ("name", "cloud", "message"),
    [
        ("test/raw.laz", PointCloud(TILE.xyz, np.ones(len(TILE), np.uint8)), r"raw\.laz has no ground labels"),
        ("test/north.las", TILE, r"North\.LAZ and .*north\.las are both the site north"),
    ],
)
def test_load_corpus_names_an_invalid_file(name, cloud, message, directory):
    write_corpus_directory(directory, {name: cloud})
    with pytest.raises(InputError, match=message):
        load_corpus(str(directory))


def test_load_corpus_names_a_missing_or_empty_directory(directory):
    with pytest.raises(InputError, match=r"Unknown corpus 'surveys'.*surveys is not one"):
        load_corpus("surveys")
    with pytest.raises(InputError, match=r"no LAS or LAZ file in .*survey.train"):
        load_corpus("survey")
    (directory / NAMES[1]).unlink()
    with pytest.raises(InputError, match=r"no LAS or LAZ file in .*open.validation"):
        load_corpus(str(directory))


def test_run_study_passes_an_absolute_corpus_path_and_skips_other_notebooks(directory, monkeypatch, caplog):
    calls = {}

    def record_call(notebook, parameters, run_directory, record, *_):
        calls[notebook.name[:2]] = parameters["corpus"], record["corpus"]

    monkeypatch.setattr(runner, "run_notebook", record_call)
    runner.run_study("smoke", overrides={"corpus": "survey/open"})
    assert calls == dict.fromkeys(["00", "01", "02", "03", "04", "09", "11"], (str(directory), "open (own)"))
    assert "Skipping 05_" in caplog.text
    with pytest.raises(InputError, match="Cannot run 06_"):
        runner.run_study("smoke", ["04", "06"], {"corpus": "survey/open"})


@pytest.mark.slow
def test_study_ranks_predictions_on_a_directory_with_two_test_sites(tmp_path, no_mirror):
    scenes = {"train/a.laz": "S3", "train/b.laz": "S9", "validation/c.laz": "S4"}
    scenes |= {"test/Town.LAZ": "S5", "test/forest.las": "S7"}
    clouds = {name: simulate(scene, 60, seed=seed) for seed, (name, scene) in enumerate(scenes.items())}
    write_corpus_directory(tmp_path / "tiles", clouds)
    options = ["--profile", "smoke", "-p", "corpus", "tiles"]
    for arguments in (
        ["export", *options, "-o", "exported"],
        *(
            ["classify", f"exported/{name}", "-o", f"classified/{name}", "--method", "smrf"]
            for name in ("town.laz", "forest.laz")
        ),
        ["study", *options, "-p", "predictions", json.dumps({"Outside": "classified"}), "--out", "run"],
    ):
        result = run_opengf(*arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert {path.stem for path in tmp_path.glob("run/provenance/*")} >= {"01", "02", "03", "04", "09"}
    benchmark = pd.read_csv(tmp_path / "run" / "results" / "04_benchmark.csv")
    assert set(benchmark["corpus"]) == {"tiles (own)"}
    assert set(benchmark["site"]) == set(benchmark.query("method == 'Outside'")["site"]) == {"Town", "forest"}
