"""Tests of the ONNX Runtime backend against the torch model, and of its graph cache."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from opengf_lib import classify
from opengf_lib.datasets.simulator import simulate
from opengf_lib.errors import InputError
from opengf_lib.methods import get_checkpoint_path, load_weights
from opengf_lib.paths import get_cache_directory
from opengf_lib.reliefnet import inference, onnx_backend
from opengf_lib.reliefnet.model import ReliefNet
from opengf_lib.reliefnet.torch_backend import TorchBackend
from opengf_lib.training.checkpoints import save_network


@pytest.fixture(scope="module")
def xyz():
    return simulate("S4", 120, 1.5, seed=4, outliers=0.002).xyz


@pytest.fixture(scope="module")
def graphs():
    return onnx_backend.export_graphs(get_checkpoint_path("reliefnet"))


def assert_backends_agree(network, graphs, xyz, expected_stages):
    """Label `xyz` with torch, and compare the outputs of every call with ONNX Runtime's."""
    exported = onnx_backend.OnnxBackend(graphs, 1)
    stages = set()

    class ComparingBackend(TorchBackend):
        def run_stage(self, stage, *arrays):
            stages.add(stage)
            outputs = super().run_stage(stage, *arrays)
            for actual, expected in zip(exported.run_stage(stage, *arrays), outputs, strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-4)
            return outputs

    inference.predict_relief(ComparingBackend(network, "cpu"), xyz, np.ones(len(xyz), bool))
    assert stages == graphs.keys() == expected_stages


def test_export_graphs_matches_torch_for_the_shipped_weights(graphs, xyz):
    assert_backends_agree(load_weights("reliefnet"), graphs, xyz, {"predict_cells", "refine_nodes", "predict_points"})


@pytest.mark.parametrize("module_name", ["wide_context", "point_head"])
def test_export_graphs_matches_torch_for_an_ablated_network(module_name, xyz, tmp_path):
    torch.manual_seed(0)
    network = ReliefNet(0.3, **{module_name: False})
    save_network(tmp_path / "weights", network)
    graphs = onnx_backend.export_graphs(tmp_path / "weights")
    assert_backends_agree(network, graphs, xyz, {"predict_cells", "predict_points"})


def test_classify_gives_the_same_labels_on_both_backends(xyz):
    assert np.mean(classify(xyz, device="cpu") == classify(xyz, load_weights("reliefnet"), device="cpu")) > 0.9999


def test_predict_relief_does_not_depend_on_the_thread_count(graphs, xyz, monkeypatch):
    monkeypatch.setattr(inference, "MAX_WINDOW_SIZE", 112)
    backends = [onnx_backend.OnnxBackend(graphs, thread_count) for thread_count in (1, 3)]
    masks = [inference.predict_relief(backend, xyz, np.ones(len(xyz), bool)) for backend in backends]
    np.testing.assert_array_equal(*masks)


def test_classify_does_not_import_torch_once_the_graphs_are_cached():
    classify(np.eye(3), device="cpu")
    code = "import sys, opengf_lib; opengf_lib.classify([[0, 0, 0]], device='cpu'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_load_predictor_exports_again_only_for_new_weights_or_a_damaged_cache(cache, tmp_path, xyz, monkeypatch):
    exports = []
    export = torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *args, **kwargs: exports.append(export(*args, **kwargs)))
    checkpoint = tmp_path / "weights"

    def classify_from_disk():
        """Return the ground fraction, and whether a graph was exported."""
        onnx_backend._load_backend.cache_clear()
        exports.clear()
        return classify(xyz, checkpoint=checkpoint, device="cpu").mean(), bool(exports)

    network = ReliefNet(0.1)
    torch.nn.init.constant_(network.anchor_head.bias, 0)
    torch.nn.init.constant_(network.point_head[-1].bias, 100)
    save_network(checkpoint, network)
    fraction, was_exported = classify_from_disk()
    assert fraction > 0.5
    assert was_exported
    assert classify_from_disk() == (fraction, False)
    (cached,) = (get_cache_directory() / "graphs").iterdir()
    cached.write_bytes(cached.read_bytes()[:-100])
    assert classify_from_disk() == (fraction, True)
    torch.nn.init.constant_(network.point_head[-1].bias, -100)
    save_network(checkpoint, network)
    assert classify_from_disk() == (0, True)


@pytest.mark.parametrize("content", [None, b"not a checkpoint"])
def test_classify_rejects_a_missing_or_invalid_checkpoint(content, tmp_path):
    checkpoint = tmp_path / "weights"
    if content:
        checkpoint.write_bytes(content)
    with pytest.raises(InputError, match="checkpoint"):
        classify(np.eye(3), checkpoint=checkpoint, device="cpu")


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(MemoryError(), InputError), (RuntimeError("Failed to allocate memory"), InputError), (KeyError(), KeyError)],
)
def test_run_jobs_converts_only_allocation_failures(error, expected_type):
    def raise_error(_map_tasks):
        raise error

    with pytest.raises(expected_type):
        onnx_backend.OnnxBackend({}, 1).run_jobs([raise_error])
