"""Tests of the Muon optimizer."""

import pytest
import torch

from opengf_lib.reliefnet import muon


@pytest.mark.parametrize("shape", [(8, 30), (30, 8), (5, 1)])
def test_muon_matches_pytorch(shape):
    gradients = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    actual, expected = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimizers = muon.Muon([actual]), torch.optim.Muon([expected], 0.1, 0.05, 0.9, adjust_lr_fn="match_rms_adamw")
    optimizers[0].param_groups[0]["lr"] = 0.1
    for gradient in gradients:
        for weight, optimizer in zip((actual, expected), optimizers, strict=True):
            weight.grad = gradient.clone()
            optimizer.step()
    assert (actual - expected).norm() < 0.05 * (expected - 1).norm()
