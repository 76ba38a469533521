"""The four point networks: published parameter counts, reference implementations and invariances."""

import copy
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from clouds import MAP_OFFSET
from reference import networks as reference_networks
from scipy.spatial.distance import pdist

from opengf_lib import classify
from opengf_lib.datasets.simulator import simulate
from opengf_lib.geometry.kdtree import build_kdtree
from opengf_lib.methods import LEARNED, METHODS, NETWORKS, get_checkpoint_path, load_weights
from opengf_lib.models import cpu_kernels, kpconv, layers, scf
from opengf_lib.training import loop
from opengf_lib.training.checkpoints import read_record
from opengf_lib.training.devices import move_to_device

every_network = pytest.mark.parametrize("name", NETWORKS)
PUBLISHED_PARAMETER_COUNTS = {"pointnet2": 966_562, "kpconv": 14_078_146, "randla": 4_992_754, "scf": 12_146_922}


def build_network(name, **settings):
    torch.manual_seed(0)
    return METHODS[name].load()(**{"width": 0.25, **settings})


def build_crop(size, seed=0):
    xyz = simulate("S5", size, 1.5, seed=seed).xyz + np.random.default_rng(seed).uniform(-1e-3, 1e-3, 3)
    return np.random.default_rng(seed).permutation(xyz - xyz.mean(axis=0)).astype(np.float32)


@pytest.fixture(scope="module")
def crops():
    return [build_crop(30), build_crop(24, 1)]


def run_training_step(network, forward, crops):
    """Return the logits, all gradients, and the running statistics after one training pass."""
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    logits = forward()
    torch.nn.functional.cross_entropy(logits, torch.from_numpy(np.concatenate(crops)[:, 2] > 0).long()).backward()
    gradients = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in network.parameters()]
    statistics = [tensor for name, tensor in network.named_buffers() if "running" in name]
    return [
        torch.cat([tensor.detach().flatten().double() for tensor in part]) for part in ([logits], gradients, statistics)
    ]


def assert_step_close(actual, expected):
    # In float32, a ReLU or an argmax at a near-tie can switch, which changes a few gradients.
    for first, second, tolerance in zip(actual, expected, (1e-3, 3e-2, 1e-4), strict=True):
        assert (first - second).norm() < tolerance * second.norm()


@every_network
def test_init_matches_the_published_parameter_count(name):
    assert sum(tensor.numel() for tensor in METHODS[name].load()().parameters()) == PUBLISHED_PARAMETER_COUNTS[name]


@every_network
def test_forward_and_backward_match_the_reference_implementation(name, crops, monkeypatch):
    network = build_network(name)
    reference = copy.deepcopy(network).double()
    concatenate = reference_networks.concatenate_crops
    monkeypatch.setattr(reference_networks, "concatenate_crops", lambda arrays: to_double(concatenate(arrays)))
    actual = run_training_step(network, lambda: network(network.collate_crops(crops)), crops)
    assert_step_close(
        actual,
        run_training_step(reference, lambda: reference_networks.FORWARD_FUNCTIONS[name](reference, crops), crops),
    )
    with torch.no_grad():
        expected = reference_networks.FORWARD_FUNCTIONS[name](reference.eval(), crops).float()
        torch.testing.assert_close(network.eval()(network.collate_crops(crops)), expected, atol=1e-4, rtol=1e-3)


def to_double(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


@every_network
def test_cpu_kernels_match_the_plain_pytorch_path(name, crops):
    network = build_network(name)
    reference = copy.deepcopy(network).double()
    batch = network.collate_crops(crops)
    double_batch = {key: to_double(tensor) for key, tensor in batch.items()}
    assert not cpu_kernels.is_supported(next(reference.parameters()))
    assert_step_close(
        run_training_step(network, lambda: network(batch), crops),
        run_training_step(reference, lambda: reference(double_batch), crops),
    )


@every_network
def test_forward_and_backward_create_no_cpu_tensor_on_another_device(name, crops):
    # PyTorch's meta device refuses to mix with CPU tensors, as CUDA does, and needs no GPU.
    device, network = torch.device("meta"), build_network(name).to("meta")
    logits = network(move_to_device(network.collate_crops(crops), device))
    labels = torch.zeros(len(logits), dtype=torch.long, device=device)
    network.compute_loss(logits, labels, torch.ones(2, device=device)).backward()
    unused = {layer.linear.bias for layer in network.modules() if isinstance(layer, layers.PooledLayer)}
    assert all(tensor.grad.is_meta for tensor in network.parameters() if tensor not in unused)


@every_network
@torch.no_grad()
def test_forward_is_independent_of_the_other_crops_in_the_batch(name, crops):
    network = build_network(name).eval()
    crops = [crops[0], crops[0][:3], crops[1]]
    separate = torch.cat([network(network.collate_crops([crop])) for crop in crops])
    torch.testing.assert_close(network(network.collate_crops(crops)), separate)


@every_network
@pytest.mark.parametrize("count", [1, 2, 17])
def test_forward_is_finite_for_few_or_duplicate_points(name, count, crops):
    network = build_network(name)
    for points in (crops[0][:count], np.zeros((count, 3), np.float32)):
        assert network(network.collate_crops([points])).isfinite().all()
        assert copy.deepcopy(network).predict_mask(points.astype(float), np.ones(count, bool)).shape == (count,)


@every_network
def test_train_lowers_the_loss_and_beats_the_majority_class(name):
    training = [simulate("S3", 50, 2, seed=0), simulate("S7", 30, 2, seed=1)]
    validation = [simulate("S4", 40, 2, seed=2)]
    test_cloud = simulate("S3", 60, 2, seed=9)
    network = build_network(name, crop_points=1024)
    history = loop.train(network, training, validation, loop.Schedule(100, 4, validations=4, validation_crops=4))
    assert history[-1]["loss"] < 0.8 * history[0]["loss"]
    assert np.mean(classify(test_cloud.xyz, network) == test_cloud.ground) > test_cloud.ground.mean() + 0.08


def test_predict_mask_discards_folded_weights_between_calls(house):
    network = load_weights("pointnet2")
    assert classify(house.xyz, network).any()
    network.head[0][0].norm.bias.data -= 1e3  # the last hidden layer outputs zeros
    assert len(set(classify(house.xyz, network))) == 1


def test_query_crop_returns_a_column_a_sphere_or_the_nearest_neighbours():
    points = np.random.default_rng(0).uniform(-80, 80, (20_000, 3))
    tree, centre = build_kdtree(points), np.array([5.0, -3, 20])
    offsets = points - centre
    distances = np.linalg.norm(offsets, axis=1)
    expected = {
        "pointnet2": (abs(offsets[:, :2]) <= 25).all(axis=1),
        "kpconv": distances <= 50,
        "randla": distances <= np.sort(distances)[2047],
    }
    for name, inside in expected.items():
        assert sorted(build_network(name, crop_points=2048).query_crop(tree, centre)) == np.flatnonzero(inside).tolist()
    tree_with_outlier = build_kdtree(np.r_[points, [[5, -3, 1e7]]])
    assert len(build_network("pointnet2").query_crop(tree_with_outlier, centre)) == expected["pointnet2"].sum() + 1


def test_collate_crops_builds_the_published_randla_levels():
    xyz = np.random.default_rng(0).uniform(0, [200, 200, 5], (65_536, 3)).astype(np.float32)
    batch = build_network("randla").collate_crops([xyz])
    sizes = [len(batch[f"xyz_{level}"]) for level in range(5)]
    assert [*sizes, len(batch["pooled_4"])] == [65_536, 16_384, 4096, 1024, 256, 128]


def test_compute_kernel_points_are_centred_and_evenly_spaced():
    points = kpconv.compute_kernel_points()
    assert not points[0].any()
    np.testing.assert_allclose(np.linalg.norm(points[1:], axis=1), 1, atol=0.02)
    assert pdist(points).min() > 0.85  # 14 points on a unit sphere can be 0.93 has_azimuth at best


def test_build_optimizer_clips_each_kpconv_gradient():
    weight = torch.nn.Parameter(torch.zeros(4))
    optimizer = build_network("kpconv").build_optimizer(iter([torch.nn.Parameter(torch.zeros(2, 2)), weight]))
    optimizer.param_groups[1]["lr"] = 1
    weight.grad = torch.full((4,), 1000.0)
    optimizer.step()
    assert weight.norm().item() == pytest.approx(100)


def test_encode_polar_is_invariant_to_rotation_about_z(crops):
    xyz, neighbours = torch.from_numpy(crops[0]), build_network("scf").collate_crops(crops[:1])["neighbours_0"]
    rotated = xyz[:, [1, 0, 2]] * torch.tensor([-1, 1, 1])
    before, after = (scf.encode_polar(tensor, neighbours)[0][:, 1:, :2] for tensor in (xyz, rotated))
    has_azimuth = (xyz[neighbours[:, 1:], :2] != xyz[:, None, :2]).any(
        dim=-1
    )  # two returns of one pulse have no azimuth
    assert (torch.cos(before - after)[has_azimuth] > 0.999).all()


@every_network
def test_classify_rejects_a_roof_and_is_translation_invariant(name, house):
    ground = classify(house.xyz + MAP_OFFSET, name)
    assert not ground[~house.ground].any()
    assert ground[(abs(house.xyz[:, :2] - 50) > 30).any(axis=1)].mean() > 0.99
    assert np.mean(ground == classify(house.xyz, name)) > 0.999


@pytest.mark.parametrize("name", NETWORKS)
def test_classify_keeps_the_ground_around_a_house(name, house):
    assert np.mean(classify(house.xyz + MAP_OFFSET, name) == house.ground) > 0.995


def test_shipped_weights_record_exactly_the_training_and_validation_sites(corpus):
    for part, split in {"training": "train", "validation": "validation"}.items():
        sites = [[cloud.name, cloud.fingerprint] for cloud in corpus.load_split(split)]
        for name in LEARNED:
            supplementary = [["nz_westport_rainforest", ANY]] if (name, split) == ("reliefnet", "train") else []
            assert read_record(get_checkpoint_path(name))[part] == sites + supplementary


def test_shipped_weights_total_under_25_megabytes():
    assert sum(path.stat().st_size for path in get_checkpoint_path("scf").parent.iterdir()) < 25e6
