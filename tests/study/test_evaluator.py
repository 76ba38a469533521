"""Cached labelling, scoring and tuning."""

import time

import numpy as np
import pandas as pd
import pytest
from clouds import make_house

from opengf_lib import cache as cache_module
from opengf_lib.datasets.corpus import load_corpus
from opengf_lib.methods import classify, sample_search_space
from opengf_lib.metrics import Reference
from opengf_lib.paths import PROJECT, STUDY_STARTED
from opengf_lib.registration import register_method
from opengf_lib.study import evaluator as evaluator_module
from opengf_lib.study.evaluator import Evaluator, get_prediction_options
from opengf_lib.study.notebook import start_run
from opengf_lib.study.run_cache import RunCache


@pytest.fixture
def calls(monkeypatch):
    """The point count of each `classify` call, excluding the small warm-up clouds."""
    point_counts = []

    def record_call(xyz, *arguments, **parameters):
        if len(xyz) > 10_000:
            point_counts.append(len(xyz))
        return classify(xyz, *arguments, **parameters)

    monkeypatch.setattr(evaluator_module, "classify", record_call)
    return point_counts


def test_score_recomputes_only_for_changed_parameters_points_or_source(house, calls, monkeypatch):
    first = Evaluator().score("pmf", house)
    assert Evaluator().score("pmf", house, window=33, denoise=True) == first  # the default values
    ground = Evaluator().label_cloud("pmf", house.with_name("renamed"))
    np.testing.assert_array_equal(ground, classify(house.xyz, "pmf"))
    assert len(calls) == 1
    assert Evaluator().score("pmf", house, window=3)["oa"] < first["oa"]
    Evaluator().score("pmf", house, denoise=False)
    Evaluator().score("pmf", make_house(seed=1))
    monkeypatch.setattr(cache_module, "hash_source", lambda *modules: "edited")
    Evaluator().score("pmf", house)
    assert len(calls) == 5


def test_score_with_retrain_recomputes_once(house, calls):
    Evaluator().score("pmf", house)
    evaluator = Evaluator(RunCache(retrain=True))
    evaluator.score("pmf", house)
    evaluator.score("pmf", house)
    assert len(calls) == 2


def test_score_with_retrain_reuses_only_results_of_the_same_study(house, calls, monkeypatch):
    def score_house(retrain):
        start_run("99", None, retrain=retrain).evaluator.score("pmf", house)

    score_house(False)
    score_house("false")  # papermill passes lower-case booleans as text
    monkeypatch.setenv(STUDY_STARTED, str(time.time() - 60))
    score_house("true")
    assert len(calls) == 1
    monkeypatch.setenv(STUDY_STARTED, str(time.time() + 60))
    score_house("true")
    assert len(calls) == 2


def test_score_does_not_cache_a_user_function(house):
    assert Evaluator().score(lambda xyz: xyz[:, 2] < 104, house)["type_2"] == 0
    assert Evaluator().score(lambda xyz: xyz[:, 2] < 200, house)["type_2"] == 100


def test_tune_filter_returns_the_settings_with_the_lowest_error(house):
    candidates = sample_search_space("mcc", 5)
    reference = Reference(house.xyz, house.ground)
    errors = [reference.scores(classify(house.xyz, "mcc", **settings))["clear_error"] for settings in candidates]
    assert len(set(errors)) > 1
    assert Evaluator().tune_filter("mcc", [house], 5) == candidates[np.argmin(errors)]


def test_tune_filter_weighs_each_cloud_by_its_point_count(restore_registry):
    register_method("all", lambda xyz, ground=True: np.full(len(xyz), ground), {"ground": [False]})
    large, small = make_house(60, roof=50), make_house(10, roof=0)  # 69% and 0% roof
    assert Evaluator().tune_filter("all", [large, small], 2) == {"ground": False}


def test_get_method_configs_finds_the_stored_search_without_data(no_mirror):
    evaluator = Evaluator(corpus=load_corpus("open"))
    sites = {cloud.name for cloud in evaluator.load_tuning_clouds(300)}
    assert {"ky_georgetown_factories", "fr_hillside_village"} <= sites
    assert {evaluator.corpus.sites[name].split for name in sites} == {"train", "validation"}
    settings = {label: str(config[1]) for label, config in evaluator.get_method_configs(300, 16).items()}
    published = pd.read_csv(PROJECT / "data/results/04_benchmark.csv").query("variant == 'tuned'")
    assert published["settings"].tolist() == published["method"].map(settings).tolist() != []


def test_get_prediction_options_follows_the_signature_of_predict_mask():
    assert get_prediction_options("kpconv", 0.3, "cpu") == {"coverage": 0.3, "device": "cpu"}
    assert get_prediction_options("reliefnet", 0.3, "cpu") == {"device": "cpu"}
