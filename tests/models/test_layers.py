"""The fused layers and CPU kernels, compared with their definitions."""

import numpy as np
import pytest
import torch
from reference import networks as reference_networks
from scipy.spatial.distance import cdist

from opengf_lib.models import kpconv, layers


def test_aggregate_kernel_features_matches_a_double_loop_after_translation():
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, 4, (30, 3))
    features = rng.normal(size=(30, 2))
    kernel = 1.5 * kpconv.compute_kernel_points()
    neighbours = np.c_[cdist(xyz, xyz).argsort(axis=1)[:, :9], np.full((30, 3), -1)]
    expected = np.zeros((30, 15, 2))
    for centre, point in np.ndindex(30, 15):
        for other in neighbours[centre, :9]:
            influence = max(0, 1 - np.linalg.norm(xyz[other] - xyz[centre] - kernel[point]))
            expected[centre, point] += influence * features[other]
    features, shifted, kernel = (torch.tensor(tensor, dtype=torch.float32) for tensor in (features, xyz + 20, kernel))
    actual = layers.aggregate_kernel_features(features, shifted, shifted, torch.from_numpy(neighbours), kernel)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_apply_attention_does_not_overflow_on_extreme_scores():
    features, neighbours = torch.tensor([[0.0], [1.0]]), torch.tensor([[0, 1] * 8] * 2)
    weight = torch.tensor([[1e4, 0], [-1e4, 0]])  # channel 0 attends to point 1 separate, channel 1 to point 0
    pooled = layers.apply_attention(features, 5 + 2.0 * neighbours[..., None], neighbours, weight, None)
    torch.testing.assert_close(pooled, torch.tensor([[1.0, 5], [1, 5]]))


@pytest.mark.parametrize("shape", [(3, 1001, 5), (700, 32, 5)])
def test_pooled_layer_matches_a_shared_layer_and_max_pooling(shape):
    torch.manual_seed(0)
    pooled, features = layers.PooledLayer(5, 24), torch.randn(shape).add(3).requires_grad_()
    pooled.norm.weight.data.normal_()  # a negative gain swaps the maximum and the minimum
    actual, expected = pooled(features), reference_networks.apply_layer(pooled, features).amax(dim=1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    inputs = features, pooled.linear.weight, pooled.norm.weight
    gradients = [torch.autograd.grad(tensor.square().mean(), inputs) for tensor in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("slope", [0, 0.2, 1])
@pytest.mark.parametrize("shape", [(901, 5), (896, 5), (6, 70)], ids=str)  # only the second is packed
def test_shared_layer_kernels_match_float64_outputs_and_gradients(shape, slope):
    torch.manual_seed(0)
    layer = layers.SharedLayer(4, shape[1], slope, bias=False)
    layer.norm.weight.data.normal_()
    layer.norm.bias.data.normal_()
    reference = layers.SharedLayer(4, shape[1], slope, bias=False).double()
    reference.load_state_dict(layer.state_dict())
    features = torch.randn(shape[0], 4, requires_grad=True)
    actual = layer(features)
    pre_activation = reference.norm(reference.linear(features.double()))
    expected = torch.nn.functional.leaky_relu(pre_activation, slope).float()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    # Rounding can switch a ReLU whose input is almost zero, so those outputs get no gradient.
    upstream = torch.randn(shape) * (pre_activation.abs() > 1e-3)
    gradients = torch.autograd.grad(actual, [features, *layer.parameters()], upstream)
    expected_gradients = torch.autograd.grad(expected, [features, *reference.parameters()], upstream)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-3, rtol=1e-3, check_dtype=False)
