"""Cached, resumable and stored trainings."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from clouds import make_house

from opengf_lib import cache as cache_module
from opengf_lib.methods import METHODS, NETWORKS, get_checkpoint_path, get_recipe
from opengf_lib.models.randla import RandLANet
from opengf_lib.reliefnet.recipe import RELIEFNET_STAGES
from opengf_lib.study.notebook import start_run
from opengf_lib.study.runner import plan_study
from opengf_lib.study.trainer import Trainer
from opengf_lib.training import loop
from opengf_lib.training.checkpoints import read_record
from opengf_lib.training.loop import Schedule

SETTINGS = {"width": 0.125, "crop_points": 1024}


def train_small_network(cloud, seed=0, validations=2):
    schedule = Schedule(steps=2, batch_size=1, seed=seed, validations=validations, validation_crops=1)
    return Trainer().train(RandLANet, SETTINGS, [cloud], [cloud], schedule)


@pytest.fixture
def reference_splits(corpus, no_mirror, monkeypatch):
    """The training and validation clouds of the shipped weights. Any training fails the test."""
    monkeypatch.setattr(loop, "train", lambda *_, **__: pytest.fail("the shipped weights were not found"))
    return corpus.load_split("train"), corpus.load_split("validation")


def test_train_runs_once_per_seed(house, monkeypatch):
    monkeypatch.setattr(loop, "train", Mock(wraps=loop.train))
    first, repeated, other_seed = (train_small_network(house, seed, validations=1) for seed in (0, 0, 1))
    assert loop.train.call_count == 2
    assert repeated.history.equals(first.history)
    assert other_seed.history["loss"][0] != first.history["loss"][0]
    assert not repeated.stored


def test_train_gives_concurrent_identical_calls_one_result(house):
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(train_small_network, [house, house])
    assert first.history.equals(second.history)
    assert all(map(torch.equal, first.network.parameters(), second.network.parameters(), strict=True))


def test_train_resumes_unless_the_state_file_is_corrupt(house, cache, monkeypatch):
    save_state = loop.TrainingRun.save_state
    saved_steps = []

    def save_and_interrupt(training_run, *arguments):
        save_state(training_run, *arguments)
        saved_steps.append(training_run.history[-1]["step"])
        raise KeyboardInterrupt

    monkeypatch.setattr(loop.TrainingRun, "save_state", save_and_interrupt)
    for is_corrupt in (False, True, False):
        if is_corrupt:
            (state_file,) = cache.rglob("*.state")
            state_file.write_bytes(state_file.read_bytes()[:1000])
        with pytest.raises(KeyboardInterrupt):
            train_small_network(house)
    assert saved_steps == [1, 1, 2]


def test_train_initialises_from_the_start_network(house):
    start = RandLANet(**SETTINGS)
    schedule = Schedule(steps=1, batch_size=1, validations=1, validation_crops=1, rate_scale=0)
    result = Trainer().train(RandLANet, start.settings | {"grid": 2}, [house], [house], schedule, start=start)
    assert result.network.grid == 2
    assert all(map(torch.equal, result.network.parameters(), start.parameters(), strict=True))


def test_load_split_returns_the_points_that_trained_the_shipped_weights(corpus):
    """Stored results are found by catalog entry. If this fails, the recipe has changed, and they need `retrain`."""
    record = read_record(get_checkpoint_path("reliefnet_third_stage"))
    for split, key in {"train": "training", "validation": "validation"}.items():
        assert [[cloud.name, cloud.fingerprint] for cloud in corpus.load_split(split)] == record[key]


@pytest.mark.parametrize("name", NETWORKS)
def test_train_finds_the_shipped_weights_in_the_reference_profile(name, reference_splits):
    (parameters,) = plan_study("reference", ["03"], {}).values()
    settings, steps = get_recipe(name, **{key: parameters[key] for key in ("steps", "width", "crop_points")})
    fields = {key: value for key, value in parameters.items() if key in Schedule.__dataclass_fields__}
    schedule = Schedule(**fields | {"steps": steps})
    assert Trainer().train(METHODS[name].load(), settings, *reference_splits, schedule).stored


def test_train_finds_each_reliefnet_stage_of_the_recipe(corpus):
    network = None
    for stage in RELIEFNET_STAGES:
        clouds = stage.load_training_clouds(corpus), corpus.load_split("validation")
        result = Trainer().train(METHODS["reliefnet"].load(), stage.settings, *clouds, stage.schedule, start=network)
        assert result.stored
        network = result.network
    assert result.record == read_record(get_checkpoint_path("reliefnet"))


def test_trial_finds_a_stored_result_only_for_the_same_configuration(house, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(cache_module, "STORED", tmp_path / "published")
    train_cloud = make_house(40, seed=1)

    def run_trial(seed=0, tests=(house,), retrain=False, **options):
        run = start_run("04", None, out=str(tmp_path / "run"), retrain=retrain)
        schedule = Schedule(steps=2, batch_size=1, seed=seed)
        trial = run.trainer.run_trial("randla", SETTINGS, [train_cloud], schedule, tests, keep_labels=True, **options)
        run.close()
        assert run.seeds == {0, seed}
        return trial

    first = run_trial()
    assert 100 * np.mean(first.labels[0] == house.ground) == pytest.approx(first.rows["oa"].item())
    shutil.copytree(tmp_path / "run" / "stored" / "04", tmp_path / "published")
    shutil.rmtree(cache)
    stored = run_trial()
    assert stored.rows.equals(first.rows.assign(source="stored"))
    assert np.array_equal(stored.labels, first.labels)
    assert not cache.exists()
    start = RandLANet(**SETTINGS)
    for change in [{"seed": 1}, {"tests": [train_cloud]}, {"start": start}, {"coverage": 0.2}, {"retrain": True}]:
        assert run_trial(**change).rows["source"].item() == "trained here", change
