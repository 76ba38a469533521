"""Tests of ReliefNet's layers, training and inference, and of its shipped weights on difficult inputs."""

import numpy as np
import pytest
import torch
from clouds import MAP_OFFSET, make_house

from opengf_lib import classify
from opengf_lib.datasets.sampling import thin_cloud
from opengf_lib.datasets.simulator import add_outliers, simulate
from opengf_lib.errors import InputError
from opengf_lib.methods import classify_partitions, configure_method, get_checkpoint_path, load_weights
from opengf_lib.reliefnet import confident_points, inference
from opengf_lib.reliefnet.compression import compress_heights
from opengf_lib.reliefnet.features import compute_cell_features, group_points_by_cell
from opengf_lib.reliefnet.model import ReliefNet
from opengf_lib.reliefnet.windows import RasterisedCloud, Window
from opengf_lib.training import loop


@pytest.fixture(scope="module")
def town():
    return simulate("S4", 150, 2, seed=4)


@pytest.fixture(scope="module")
def batch(town):
    return (
        ReliefNet(simulated=0).build_sampler([town], None).get_validation_batches([[0]], np.random.default_rng(0))[0][0]
    )


def apply_symmetry(raster, symmetry_index):
    raster = raster.flip([axis for axis, bit in ((1, 1), (2, 2)) if symmetry_index & bit])
    return (raster.transpose(1, 2) if symmetry_index & 4 else raster).contiguous()


@pytest.mark.parametrize("symmetry_index", range(8))
def test_predict_cells_with_transformed_kernels_equals_transforming_the_raster(symmetry_index, town):
    window = RasterisedCloud(town.xyz).compute_features(Window(0, 40, 0, 72))
    arrays = window.cells.features, window.cells.surface[..., None], window.context
    rasters = [torch.from_numpy(array)[None] for array in arrays]
    network = load_weights("reliefnet")
    expected, _ = network.predict_cells(*(apply_symmetry(raster, symmetry_index) for raster in rasters))
    embedding, _ = network.predict_cells(*rasters, symmetry_index)
    torch.testing.assert_close(apply_symmetry(embedding, symmetry_index), expected, atol=2e-3, rtol=0)


def test_label_confident_points_applies_ground_band_and_clearance():
    anchors = np.c_[np.arange(9) + 0.5, np.full(9, 0.5), [0, 3, 9, 9, 9, 9, 9, -20, 9]]
    logits = np.array([[6, 0, -6, -6, -6, -6, -6, -6, -6]], np.float32)
    cells = compute_cell_features(anchors, 1, 9)
    cells.surface[0] = np.where(anchors[:, 2] < 0, 9, anchors[:, 2])
    cases = {(0, 0.05): 1, (0, 0.15): 0, (0, 4.9): 0, (0, 5.1): -1, (1, 3): 0, (3, 9): -1, (5, 9): -1, (7, 9): 0}
    xyz = np.array([(column + 0.2, 0.2, z) for column, z in cases])
    assert confident_points.label_confident_points(xyz, cells, logits).tolist() == list(cases.values())


@pytest.mark.parametrize(("kind", "density"), [("S4", 4), ("S8", 4), ("S9", 0.3)])
def test_label_confident_points_agrees_with_the_point_head(kind, density, monkeypatch):
    signs = []

    def disable_early_exit(*arguments):
        signs.append(confident_points.label_confident_points(*arguments))
        return np.zeros_like(signs[-1])

    xyz = simulate(kind, 150, density, seed=5, outliers=0.002).xyz
    labels = classify(xyz)
    monkeypatch.setattr(inference, "label_confident_points", disable_early_exit)
    assert np.mean(classify(xyz) == labels) > 0.9995
    assert np.mean(signs[0] != 0) > 1 / 3


def test_predict_points_matches_the_per_point_computation():
    torch.manual_seed(0)
    embedding, cells = torch.randn(1, 2, 3, 16), torch.randn(1, 2, 3, 32)
    cell_indices = np.array([4, 4, 0, 5, 5, 5, 4])
    point_features = torch.randn(len(cell_indices), 20)
    network = load_weights("reliefnet")
    projected = network.from_cell(torch.cat([embedding, cells], dim=3).flatten(0, 2)[cell_indices])
    expected = network.point_head(projected + network.from_point(2 * compress_heights(point_features, torch.sqrt)))
    run_cells, *inputs = map(torch.from_numpy, group_points_by_cell(cell_indices, point_features.numpy()))
    (outputs,) = network.predict_points(embedding.flatten(0, 2)[run_cells], cells.flatten(0, 2)[run_cells], *inputs)
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=0)


def test_train_reduces_the_loss_and_resumes_to_identical_weights(town, tmp_path, monkeypatch):
    def train_network(**options):
        torch.manual_seed(0)
        network = ReliefNet(0.5, simulated=0.3)
        return network, loop.train(network, [town], [town], loop.Schedule(40, 2, 0, 2, 2, rate_scale=3), **options)

    expected, history = train_network()
    test_cloud = simulate("S3", 80, 2, seed=9)
    assert history[1]["loss"] < 0.9 * history[0]["loss"]
    assert np.mean(classify(test_cloud.xyz, expected) != test_cloud.ground) < 0.5 * np.mean(~test_cloud.ground)
    save = loop.TrainingRun.save_state
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.TrainingRun, "save_state", lambda *arguments: [save(*arguments), 1 / 0])
        train_network(state_file=tmp_path / "state")
    torch.testing.assert_close(
        train_network(state_file=tmp_path / "state")[0].state_dict(), expected.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("module_name", ["wide_context", "point_head"])
def test_forward_skips_an_ablated_module(module_name, batch):
    for enabled in (True, False):
        network = ReliefNet(0.25, **{module_name: enabled})
        network(batch).sum().backward()
        layers = network.context if module_name == "wide_context" else network.point_head
        assert (layers[-1].weight.grad is not None) == enabled


def test_shipped_weights_are_small_and_take_no_filter_parameters():
    assert get_checkpoint_path("reliefnet").stat().st_size < 5e6
    with pytest.raises(InputError, match=r"Unknown ReliefNet parameter 'window'\. Choose from: checkpoint, device\."):
        classify(np.eye(3), window=30)


def test_classify_is_invariant_to_windows_query_mask_and_thread_count(monkeypatch):
    xyz = simulate("S5", 260, 1, hall_widths=[70], outliers=0.002).xyz
    expected = classify(xyz)
    query_mask = xyz[:, 0] < 90
    assert (
        np.mean(classify_partitions(configure_method("reliefnet"), xyz, query_mask) == (expected & query_mask)) > 0.9999
    )
    monkeypatch.setattr(inference, "MAX_WINDOW_SIZE", 250)
    assert np.mean(classify(xyz[::-1] + MAP_OFFSET)[::-1] == expected) > 0.9995
    labels = []
    thread_count = torch.get_num_threads()
    for count in (1, 4, thread_count):  # with 4 thread_count, two windows run concurrently
        torch.set_num_threads(count)
        labels.append(classify(xyz, load_weights("reliefnet")))
        assert torch.get_num_threads() == count
    np.testing.assert_array_equal(*labels[:2])


@pytest.mark.parametrize("width", [10, 50, 150, 400])
def test_classify_removes_roofs_of_any_width(width):
    scene = simulate("S1", width + 120, 0.5, hall_widths=[width], seed=21)
    ground = classify(scene.xyz)
    roof = (abs(scene.xyz[:, :2] - width / 2 - 60) < width / 2).all(axis=1)
    assert ground[roof].mean() < 0.01
    assert ground[scene.ground].mean() > 0.99


@pytest.mark.parametrize("east", [300, 150])
def test_classify_removes_a_wide_roof_at_the_cloud_boundary(east):
    hall = make_house(size=300, roof=150, height=10)
    hall = hall[hall.xyz[:, 0] < east]
    np.testing.assert_array_equal(classify(hall.xyz), hall.ground)


# The last metre of a deck may be labelled ground, or the last two over a sloping bank: the model card lists that.
@pytest.mark.parametrize(("bank", "abutment"), [(0.01, 1), (5, 2)])
def test_classify_removes_a_bridge_deck_and_keeps_the_banks(bank, abutment):
    xyz = make_house(height=0).xyz.copy()
    inward = 10 - abs(xyz[:, 0] - 50)
    deck = (inward > 0) & (abs(xyz[:, 1] - 50) < 4)
    depth = 5 * (inward / bank).clip(0, 1)
    xyz[:, 2] -= depth * ~deck
    ground = classify(xyz)
    assert ground[deck & (depth > 1) & (inward > abutment)].mean() < 0.02
    assert ground[~deck].mean() > 0.995


@pytest.mark.parametrize("step", [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0.7, 0.7, 0)])
def test_classify_handles_tiny_and_collinear_clouds(step):
    line = np.arange(50)[:, None] * np.array(step) + MAP_OFFSET
    assert [classify(line[:count]).shape for count in range(3)] == [(0,), (1,), (2,)]
    assert classify(line).all()


def test_classify_is_robust_to_outliers(town):
    noisy = add_outliers(town)
    assert np.mean(classify(town.xyz) == town.ground) - np.mean(classify(noisy.xyz) == noisy.ground) < 0.002


@pytest.mark.parametrize("density", [0.1, 0.01, 0.002])
def test_classify_filters_very_sparse_clouds(density):
    cloud = thin_cloud(simulate("S4", 900, 0.1), density)
    assert np.mean(classify(cloud.xyz) != cloud.ground) < 0.3 * np.mean(~cloud.ground)


def test_predict_cells_keeps_its_tensors_on_the_device(batch):
    rasters = [batch[name].to("meta") for name in ("cells", "surface", "context")]
    embedding, _ = load_weights("reliefnet").to("meta").predict_cells(*rasters, 5)
    assert (embedding.device.type, embedding.shape) == ("meta", (1, 80, 80, 16))
