"""PointNet: its published size, its reference implementation, its invariances and its training."""

import numpy as np
import pytest
import torch
from reference.pointnet import ReferencePointNet

from opengf_lib.datasets.simulator import simulate_village
from opengf_lib.models.pointnet import PointNet
from opengf_lib.training import checkpoints
from opengf_lib.training.blocks import (
    FEATURE_SETS,
    predict_classes,
)
from opengf_lib.training.loop import Schedule, train


def build_perturbed_network(architecture=PointNet):
    """Return a network whose T-Nets are not the identity, and which has negative batch-norm gains."""
    torch.manual_seed(0)
    network = architecture("ab", 4, 0.125)
    for name, weight in network.named_parameters():
        weight.data += torch.randn_like(weight) * (0.7 if "norm.weight" in name else 0.05)
    return network


def sample_points(block_count=6):
    return torch.randn(block_count, 150, 5, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(("inputs", "classes"), [(9, 9), (3, 2), (6, 4)])
def test_init_matches_the_published_parameter_count(inputs, classes):
    network = PointNet(["x"] * (inputs - 3), classes)
    assert sum(weight.numel() for weight in network.parameters()) == 3_552_265 + 64 * inputs + 129 * classes


def test_t_net_is_initialised_to_the_identity():
    network = PointNet(width=0.125)
    for net in (network.input_transform, network.feature_transform):
        assert torch.equal(net(torch.randn(3, 20, net.size)), torch.eye(net.size).expand(3, -1, -1))


def run_training_step(architecture, dtype):
    """Return the loss, logits and running statistics of one step; and the gradient of every parameter."""
    network = build_perturbed_network(architecture).to(dtype)
    network.head[-2].p = 0
    batch = {"points": sample_points().to(dtype)}
    logits = network(batch)
    loss = network.compute_loss(logits, torch.arange(900) % 4, None)
    loss.backward()
    outputs = {name: tensor for name, tensor in network.named_buffers() if "running" in name}
    outputs |= {"loss": loss, "training logits": logits, "evaluation logits": network.eval()(batch)}
    # Batch normalisation cancels a linear bias, so a fused layer leaves its gradient undefined instead of zero.
    gradients = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in network.named_parameters()
    }
    return outputs, gradients


def test_outputs_and_every_gradient_match_the_reference_in_float64():
    actual = run_training_step(PointNet, torch.float64)
    expected = run_training_step(ReferencePointNet, torch.float64)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)  # the regulariser is computed in float32


def test_cpu_kernel_outputs_match_the_reference():
    """Gradients are discontinuous at ties, so test_layers.py compares those of the float32 kernels layer by layer."""
    actual = run_training_step(PointNet, torch.float32)[0]
    for name, expected in run_training_step(ReferencePointNet, torch.float64)[0].items():
        assert (actual[name] - expected).abs().max() < 2e-3 * (0.005 + expected.abs().max()), name


def test_forward_is_permutation_equivariant_and_ignores_repeated_points():
    network = build_perturbed_network().eval()
    points = sample_points(1)
    order = torch.randperm(150)
    logits = network({"points": points})
    torch.testing.assert_close(network({"points": points[:, order]}), logits[order])
    torch.testing.assert_close(network({"points": torch.cat([points, points[:, :70]], dim=1)})[:150], logits)


def test_compute_loss_weights_classes_by_inverse_square_root_frequency():
    logits = torch.tensor([[0.0, 0.0], [np.log(3), 0.0]])
    labels = torch.tensor([0, 1])
    fractions = torch.tensor([0.9, 0.1])
    loss = PointNet(width=0.125, weighted=True).compute_loss(logits.float(), labels, fractions)
    assert loss.item() == pytest.approx((np.log(2) + 3 * np.log(4)) / 4)


def test_train_beats_the_majority_class_and_the_checkpoint_round_trips(tmp_path):
    train_cloud, test_cloud = simulate_village(50, 0), simulate_village(50, 1)
    torch.manual_seed(0)
    network = PointNet(FEATURE_SETS["B"], 4, 0.25, points_per_block=64)
    train(network, [train_cloud], [train_cloud], Schedule(60, 16, validations=1, validation_crops=4, rate_scale=3))
    labels = predict_classes(network, test_cloud)
    assert np.mean(labels == test_cloud.classes) > np.bincount(test_cloud.classes).max() / len(test_cloud) + 0.15
    checkpoints.save_network(tmp_path / "net.safetensors", network)
    loaded = checkpoints.load_network(tmp_path / "net.safetensors", PointNet)
    np.testing.assert_array_equal(predict_classes(loaded, test_cloud), labels)
