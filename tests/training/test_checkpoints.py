"""Checkpoint round trips, corruption checks and format migrations."""

import json
import pickle
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from clouds import make_house
from small_networks import HeightNetwork, build_randla, has_equal_weights

from opengf_lib import classify
from opengf_lib.errors import InputError
from opengf_lib.methods import load_weights
from opengf_lib.models import scf
from opengf_lib.models.pointnet import PointNet
from opengf_lib.models.randla import RandLANet
from opengf_lib.paths import WEIGHTS
from opengf_lib.reliefnet.model import ReliefNet
from opengf_lib.training.checkpoints import load_network, read_record, read_tensors, save_network, write_tensors
from opengf_lib.training.loop import Schedule, train

DATA_DIRECTORY = Path(__file__).parents[1] / "data"  # its `_v1` files were written by version 0.7.0
TENSORS = {
    "transposed": torch.arange(600.0).reshape(20, 30).T,
    "bfloat16": torch.ones(3, dtype=torch.bfloat16),
    "scalar": torch.tensor(7),
    "mask": torch.tensor([True, False]),
    "empty": torch.zeros(0, 3),
}


def zero_second_half(source, target):
    content = source.read_bytes()
    target.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_write_tensors_round_trips_tensors_and_record(tmp_path):
    tensors = TENSORS | {"höhe": torch.ones(1)}
    record = {"site": 'Lägern "1"\n'}
    write_tensors(path := tmp_path / "run.state", tensors, record)
    torch.testing.assert_close(read_tensors(path), tensors, rtol=0, atol=0)
    assert read_record(path) == record


def test_write_tensors_is_byte_reproducible(tmp_path):
    for index in range(10):
        write_tensors(tmp_path / str(index), TENSORS, {"step": 1})
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_read_tensors_rejects_a_partly_zeroed_file(tmp_path):
    write_tensors(path := tmp_path / "run.state", TENSORS, {})
    zero_second_half(path, path)
    with pytest.raises(InputError, match=f"{re.escape(str(path))} is corrupt"):
        read_tensors(path)


def test_load_weights_rejects_a_flipped_bit(tmp_path):
    save_network(path := tmp_path / "weights.safetensors", load_weights("reliefnet"))
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="do not match their checksum"):
        load_weights("reliefnet", path)


@pytest.mark.parametrize("shipped", sorted(WEIGHTS.glob("*.safetensors")), ids=lambda path: path.stem)
def test_load_weights_rejects_a_partly_zeroed_copy_of_shipped_weights(shipped, tmp_path):
    method = shipped.stem.partition("_")[0]
    load_weights(method, shipped)
    zero_second_half(shipped, path := tmp_path / "copy.safetensors")
    with pytest.raises(InputError, match=f"{re.escape(str(path))} is corrupt"):
        load_weights(method, path)


def test_read_tensors_rejects_a_truncated_file(tmp_path):
    write_tensors(path := tmp_path / "run.state", TENSORS, {})
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=re.escape(str(path))):
        read_tensors(path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_load_weights_without_a_checksum_requires_finite_weights(value, tmp_path):
    network, path = load_weights("reliefnet"), tmp_path / "weights.safetensors"
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    metadata = {"format_version": "1", "record": json.dumps({"network": "ReliefNet", "settings": network.settings})}
    safetensors.torch.save_file(tensors, path, metadata)
    torch.testing.assert_close(load_weights("reliefnet", path).state_dict(), tensors, rtol=0, atol=0)
    tensors["stem.bias"][0] = value
    safetensors.torch.save_file(tensors, path, metadata)
    with pytest.raises(InputError, match=rf"{re.escape(str(path))} has NaN or infinite weights in stem\.bias"):
        load_weights("reliefnet", path)


def test_save_network_stores_the_settings(tmp_path, house):
    network = build_randla()
    save_network(path := tmp_path / "weights.safetensors", network)
    assert load_network(path, RandLANet).settings == network.settings
    np.testing.assert_array_equal(classify(house.xyz, "randla", checkpoint=path), classify(house.xyz, network))


def test_load_network_rejects_other_files_and_architectures(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(pickle.dumps({"weights": [1.0]}))
    with pytest.raises(InputError, match="not a safetensors checkpoint"):
        load_network(path, RandLANet)
    save_network(path, HeightNetwork())
    with pytest.raises(InputError, match="holds a HeightNetwork, not a RandLANet"):
        load_network(path, RandLANet)
    safetensors.torch.save_file({}, path, {"format_version": "4", "record": "{}"})
    with pytest.raises(InputError, match="format version 4; upgrade"):
        load_network(path, RandLANet)


@pytest.mark.parametrize(
    ("name", "optional_parts", "augmentation_probability", "hard_scene_fraction"),
    [
        ("pointnet2", set(), 0.5, 0),
        ("kpconv", set(), 0.5, 0),
        ("randla", set(), 0.5, 0),
        ("reliefnet_first_stage", set(), 0, 0),
        ("reliefnet_second_stage", {"refinement"}, 0, 0.6),
        ("reliefnet_third_stage", {"refinement"}, 0, 0.2),
    ],
)
def test_load_weights_migrates_version_1_and_round_trips_as_version_3(
    name, optional_parts, augmentation_probability, hard_scene_fraction, tmp_path
):
    method = name.partition("_")[0]
    source = WEIGHTS / f"{name}.safetensors"
    network = load_weights(method, source)
    record = read_record(source)
    schedule = Schedule(**record["schedule"])
    assert record["schedule"] == asdict(schedule)
    assert schedule.augmentation_probability == augmentation_probability
    assert schedule.hard_scene_fraction == hard_scene_fraction
    assert {part for part in ("refinement", "more_views") if network.settings.get(part)} == optional_parts
    save_network(path := tmp_path / "weights.safetensors", network, record)
    assert safetensors.safe_open(path, "pt").metadata()["format_version"] == "3"
    assert read_record(path) == record
    assert has_equal_weights(load_weights(method, path), network)


def test_load_weights_migrates_the_position_encoding_of_a_version_2_scf_net(tmp_path):
    saved = scf.SCFNet(width=0.125).eval()
    metadata = {"format_version": "2", "record": json.dumps({"network": "SCFNet", "settings": saved.settings})}
    safetensors.torch.save_file(saved.state_dict(), path := tmp_path / "scf", metadata)
    xyz, neighbours = 20 * torch.randn(50, 3), torch.randint(50, (50, 16))
    encoding = scf.encode_polar(xyz, neighbours)[0]
    version_2_encoding = torch.cat([encoding[..., :6], xyz[neighbours] / 30], dim=-1)
    for expected, actual in zip(saved.encoder, load_weights("scf", path).encoder, strict=True):
        torch.testing.assert_close(actual.position_1(encoding), expected.position_1(version_2_encoding))


def test_load_network_migrates_a_version_1_pointnet():
    path = DATA_DIRECTORY / "pointnet_v1.safetensors"
    logits = load_network(path, PointNet)({"points": torch.linspace(-1, 1, 24).view(2, 4, 3)})
    torch.testing.assert_close(logits, torch.tensor(read_record(path)["logits"]))


def test_read_tensors_keeps_version_1_module_names_of_other_architectures(tmp_path):
    tensors = {"steps.0.weight": torch.ones(1), "mix.weight": torch.zeros(1)}
    safetensors.torch.save_file(tensors, path := tmp_path / "custom", {"format_version": "1", "record": "{}"})
    assert read_tensors(path).keys() == tensors.keys()


def test_read_record_adds_the_schedule_fields_that_early_training_states_lack(tmp_path):
    schedule = {"steps": 6, "batch_size": 4, "seed": 0, "validations": 10, "validation_crops": 24}
    metadata = {"format_version": "1", "record": json.dumps({"identity": {"schedule": schedule}})}
    safetensors.torch.save_file({}, path := tmp_path / "run.state", metadata)
    assert read_record(path)["config"]["schedule"] == asdict(Schedule(6))


def test_train_resumes_a_version_1_point_network_state_to_the_same_result(tmp_path):
    state_file = Path(shutil.copy(DATA_DIRECTORY / "point_network_v1.state", tmp_path))
    (saved_row,) = read_record(state_file)["history"]
    clouds = [make_house(40, 1)]
    schedule = Schedule(4, 2, 0, 2, 1, augmentation_probability=0.5)
    torch.manual_seed(0)
    expected = train(HeightNetwork(), clouds, clouds, schedule, device="cpu")
    history = train(HeightNetwork(), clouds, clouds, schedule, device="cpu", state_file=state_file)
    assert history[0] == saved_row
    assert history[1]["loss"] == pytest.approx(expected[1]["loss"], rel=1e-4)


def test_train_resumes_a_version_1_reliefnet_state(tmp_path):
    state_file = Path(shutil.copy(DATA_DIRECTORY / "reliefnet_v1.state", tmp_path))
    (saved_row,) = read_record(state_file)["history"]
    clouds = [make_house(40, 1)]
    network = ReliefNet(0.1, 0, refinement=True)
    schedule = Schedule(4, 2, 0, 2, 1, hard_scene_fraction=0.5)
    with pytest.raises(InputError, match="schedule is"):
        train(network, clouds, clouds, replace(schedule, hard_scene_fraction=0), state_file=state_file)
    history = train(network, clouds, clouds, schedule, device="cpu", state_file=state_file)
    assert history[0] == saved_row
    assert [row["step"] for row in history] == [2, 4]
    tensor_names = read_tensors(DATA_DIRECTORY / "reliefnet_v1.state").keys()
    assert {f"best/{name}" for name in network.state_dict()} <= tensor_names
