"""The GPU's code path, run on the CPU: no CPU kernels, bfloat16 autocast, large batches and worker threads."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from opengf_lib import classify
from opengf_lib.datasets.simulator import simulate, simulate_village
from opengf_lib.methods import LEARNED, load_weights
from opengf_lib.models import cpu_kernels
from opengf_lib.models.pointnet import PointNet
from opengf_lib.reliefnet import muon
from opengf_lib.training import loop
from opengf_lib.training.blocks import FEATURE_SETS, predict_classes


@contextmanager
def emulate_gpu():
    """Treat the CPU as a GPU that supports bfloat16. A call to a CPU kernel raises."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opengf_lib.training.devices.CPU_TYPES", ())
        patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        patch.delattr(cpu_kernels, "_to_numpy")
        patch.setattr(torch, "get_num_threads", lambda: 2)
        patch.setattr(torch, "set_num_threads", lambda _: None)
        yield


def train_and_predict(network, cloud, predict_labels):
    """Return the labels of the initial weights, the history of one step, and the dtypes of the layers' outputs."""
    network, dtypes = copy.deepcopy(network), set()
    labels = predict_labels(network)
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0  # the two paths draw different masks
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _module, _inputs, output: dtypes.add(output.dtype))
    schedule = loop.Schedule(steps=1, batch_size=2, validations=1, validation_crops=3, rate_scale=0.01)
    (history,) = loop.train(network, [cloud], [cloud], schedule, device="cpu")
    assert all(parameter.isfinite().all() for parameter in network.parameters())
    return labels, history, dtypes


def assert_paths_agree(network, cloud, predict_labels):
    expected_labels, expected_history, _ = train_and_predict(network, cloud, predict_labels)
    with emulate_gpu():
        labels, history, dtypes = train_and_predict(network, cloud, predict_labels)
    assert torch.bfloat16 in dtypes
    assert len(np.unique(expected_labels)) > 1
    assert np.mean(labels == expected_labels) > 0.99
    assert history["loss"] == pytest.approx(expected_history["loss"], rel=0.05)
    assert history["validation_oa"] == pytest.approx(expected_history["validation_oa"], abs=1)


@pytest.mark.parametrize("name", LEARNED)
def test_train_and_classify_match_the_cpu_path(name):
    cloud, network = simulate("S4", 40, 1, seed=3), load_weights(name)
    if name == "reliefnet":
        network.settings["simulated"] = 0  # simulated scenes are 40 times as large as this cloud
    else:
        network.crop_points = 1024  # several crops per batch
    assert_paths_agree(network, cloud, lambda network: classify(cloud.xyz, network, device="cpu"))


def test_train_and_predict_classes_match_the_cpu_path():
    cloud = simulate_village(30, 0)
    torch.manual_seed(0)
    network = PointNet(FEATURE_SETS["B"], 4, 0.125, points_per_block=64)
    loop.train(network, [cloud], [cloud], loop.Schedule(30, 8, 0, 1, 1, rate_scale=5), device="cpu")
    assert_paths_agree(network, cloud, lambda network: predict_classes(network, cloud, "cpu"))


def test_orthogonalise_all_batched_matches_sequential():
    torch.manual_seed(0)
    matrices = [torch.randn(shape) for shape in [(8, 30), (40, 6), (5, 1), (7, 7)]] + [torch.zeros(2, 3)]
    expected = muon.orthogonalise_all(matrices)
    with emulate_gpu():
        torch.testing.assert_close(muon.orthogonalise_all(matrices), expected, atol=1e-4, rtol=0)
