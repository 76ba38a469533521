"""The training loop: determinism, resuming, checkpoint selection and cost."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from clouds import MAP_OFFSET, make_house
from small_networks import HeightNetwork, build_randla, has_equal_weights

from opengf_lib import classify
from opengf_lib.datasets.simulator import simulate
from opengf_lib.errors import InputError
from opengf_lib.models.pointnet import PointNet
from opengf_lib.models.randla import RandLANet
from opengf_lib.models.scf import SCFNet
from opengf_lib.training import loop
from opengf_lib.training.costs import measure_step_cost

SCHEDULE = loop.Schedule(steps=6, batch_size=2, validations=3, validation_crops=2)


@pytest.fixture(scope="module")
def splits():
    """The training and the validation clouds."""
    return [simulate("S3", 60, seed=0), simulate("S7", 40, seed=1)], [simulate("S4", 50, seed=2)]


@pytest.mark.parametrize("name", ["steps", "seed", "rate_scale", "augmentation_probability", "hard_scene_fraction"])
def test_schedule_rejects_a_negative_value(name):
    with pytest.raises(InputError, match=name):
        replace(SCHEDULE, **{name: -1})


def test_train_rejects_an_empty_split(house):
    for network in (HeightNetwork(), PointNet(width=1 / 32)):
        with pytest.raises(InputError, match="at least one cloud"):
            loop.train(network, [], [house], SCHEDULE)


def test_train_is_determined_by_the_seed(splits):
    networks = [build_randla() for _ in range(3)]
    for network, seed in zip(networks, (0, 0, 1), strict=True):
        loop.train(network, *splits, loop.Schedule(3, 2, seed, 1, 1), device="cpu")
    assert has_equal_weights(networks[0], networks[1])
    assert not has_equal_weights(networks[0], networks[2])


def test_train_ends_with_the_mean_of_the_averaged_steps(splits):
    def train_network(steps, averaged_steps=()):
        torch.manual_seed(0)
        network = HeightNetwork()
        network.get_learning_rate = lambda progress: 0.1
        network.list_averaged_steps = lambda step_count: averaged_steps
        loop.train(network, *splits, loop.Schedule(steps, 1, validations=1, validation_crops=1), device="cpu")
        return torch.nn.utils.parameters_to_vector(network.parameters())

    torch.testing.assert_close(train_network(4, [2, 4]), (train_network(2) + train_network(4)) / 2)


def test_train_resumes_to_the_same_result(splits, tmp_path, monkeypatch):
    uninterrupted = build_randla()
    expected = loop.train(uninterrupted, *splits, SCHEDULE, device="cpu")
    get_learning_rate = RandLANet.get_learning_rate
    step_indices = []

    def raise_at_step_4(self, progress):
        step_indices.append(round(SCHEDULE.steps * progress))
        if len(step_indices) == 4:
            raise KeyboardInterrupt
        return get_learning_rate(self, progress)

    monkeypatch.setattr(RandLANet, "get_learning_rate", raise_at_step_4)
    state_file = tmp_path / "run.state"
    with pytest.raises(KeyboardInterrupt):
        loop.train(build_randla(), *splits, SCHEDULE, device="cpu", state_file=state_file)
    resumed = build_randla(seed=5)
    history = loop.train(resumed, *splits, SCHEDULE, device="cpu", state_file=state_file)
    assert step_indices == [0, 1, 2, 3, 2, 3, 4, 5]
    assert [row["loss"] for row in history] == [row["loss"] for row in expected]
    assert has_equal_weights(uninterrupted, resumed)
    with pytest.raises(InputError, match=r"Cannot resume .* schedule is \{'steps': 6.* expected \{'steps': 7"):
        loop.train(build_randla(), *splits, loop.Schedule(7), state_file=state_file)


def test_train_is_independent_of_prefetching(splits, monkeypatch):
    networks = [build_randla(), build_randla()]
    for network, thread_count in zip(networks, (1, 4), strict=True):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=thread_count: count)
        loop.train(network, *splits, loop.Schedule(6, 2, 0, 2, 1, augmentation_probability=0.5), device="cpu")
    assert has_equal_weights(*networks)


@pytest.mark.parametrize("memory", ["GPU", "host"])
def test_train_and_classify_report_out_of_memory(memory, splits, monkeypatch):
    def raise_out_of_memory(self, batch):
        if memory == "host":
            torch.empty(2**60, dtype=torch.uint8)
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(RandLANet, "forward", raise_out_of_memory)
    with pytest.raises(InputError, match=f"The {memory} ran out of memory. Lower batch_size"):
        loop.train(build_randla(), *splits, SCHEDULE)
    with pytest.raises(InputError, match=f"The {memory} ran out of memory"):
        classify(splits[1][0].xyz, build_randla())


def test_train_with_zero_rate_scale_leaves_the_parameters_unchanged(splits):
    network = build_randla()
    loop.train(network, *splits, loop.Schedule(2, 1, 0, 1, 1, rate_scale=0))
    assert all(map(torch.equal, network.parameters(), build_randla().parameters(), strict=True))


@pytest.mark.parametrize(
    ("architecture", "augmentation_probability", "last_accuracy", "expected_index"),
    [
        (RandLANet, 0, 70.0, 1),
        (RandLANet, 0, 89.9, 1),
        (RandLANet, 0.5, 89.9, 2),  # within the validation tolerance
        (RandLANet, 0.5, 89.5, 1),
        (SCFNet, 0.5, 89.9, 2),
    ],
)
def test_train_keeps_the_best_validated_weights(
    architecture, augmentation_probability, last_accuracy, expected_index, splits, monkeypatch
):
    snapshots = []

    def record_snapshot(network, *_):
        snapshots.append(copy.deepcopy(network))
        return [50.0, 90.0, last_accuracy][len(snapshots) - 1]

    monkeypatch.setattr(loop, "_compute_accuracy", record_snapshot)
    network = architecture(width=0.125, crop_points=1024)
    loop.train(network, *splits, loop.Schedule(3, 1, 0, 3, 1, augmentation_probability=augmentation_probability))
    assert [index for index in range(3) if has_equal_weights(network, snapshots[index])] == [expected_index]


def test_train_fits_a_user_defined_network():
    torch.manual_seed(0)
    network = HeightNetwork()
    loop.train(network, [make_house(40)], [make_house(40, seed=1)], loop.Schedule(40, 2))
    house = make_house(seed=2)
    np.testing.assert_array_equal(classify(house.xyz + MAP_OFFSET, network), house.ground)


def test_measure_step_cost_scales_with_batch_size_and_leaves_the_network_unchanged(splits):
    network = build_randla()
    single, double = (measure_step_cost(network, splits[0], batch_size, steps=1) for batch_size in (1, 2))
    assert (single["points"], double["points"]) == (1024, 2048)
    assert 1.7 < double["megabytes"] / single["megabytes"] < 2.1
    assert has_equal_weights(network, build_randla())
