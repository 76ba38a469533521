import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from clouds import FILTERS, run_opengf

from opengf_lib import classify
from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.published import published_table
from opengf_lib.errors import InputError
from opengf_lib.methods import METHODS, configure_method, load_weights, resolve_settings, sample_search_space
from opengf_lib.models.pointnet import PointNet
from opengf_lib.paths import WEIGHTS

# Regression pins. After an intended change to a method, update its pin and republish the results that use it.
PINNED_MASK_CHECKSUMS = {"ptd": 617246703, "pmf": 1527990477, "mcc": 1148240893, "csf": 347561745, "smrf": 1140325758}
# A network's last bits differ between processors, so these pins have tolerances.
PINNED_GROUND_COUNTS = {"pointnet2": 5374, "kpconv": 4848, "randla": 5947, "scf": 6057}
PINNED_RELIEFNET = Path(__file__).parent / "data" / "pinned_reliefnet.npz"  # `python tests/test_methods.py` updates it
LOGIT_TOLERANCE = 0.005  # other CPU kernels differ by 1e-6
RELIEFNET_CLOUDS = ["dense", "sparse"]  # simulated: a wilderness with 10 points/m2, a hill town with 0.7


@pytest.fixture(scope="module")
def pinned_cloud():
    """A simulated rugged town with outliers, stored as a file so that it does not depend on the simulator."""
    return PointCloud(**np.load(Path(__file__).parent / "data" / "pinned_cloud.npz"))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "reliefnet"])
def test_classify_matches_the_pinned_output(method, pinned_cloud):
    ground = classify(pinned_cloud.xyz, method, denoise=not METHODS[method].learned)
    if METHODS[method].learned:
        assert ground.sum() == pytest.approx(PINNED_GROUND_COUNTS[method], abs=2)
    else:
        assert zlib.crc32(np.packbits(ground)) == PINNED_MASK_CHECKSUMS[method]


def predict_mask_and_logits(network, xyz):
    """Return the ground mask, and the percentiles 1 to 99 of the point head's logits.

    Percentiles do not depend on the order in which threads and batches produce the logits.
    """
    logits = []
    with network.point_head.register_forward_hook(lambda _, __, output: logits.extend(output[:, 0].tolist())):
        return classify(xyz, network, denoise=False, device="cpu"), np.percentile(logits, range(1, 100))


def compare_with_pin(network, cloud_name):
    """Return the number of labels that differ from the pin, and the mean absolute error of the logit percentiles."""
    with np.load(PINNED_RELIEFNET) as pinned:
        mask, logits = predict_mask_and_logits(network, pinned[f"{cloud_name}_xyz"])
        return (mask != pinned[f"{cloud_name}_mask"]).sum(), abs(logits - pinned[f"{cloud_name}_logits"]).mean()


def update_reliefnet_pin():
    pinned = dict(np.load(PINNED_RELIEFNET))
    for name in RELIEFNET_CLOUDS:
        outputs = predict_mask_and_logits(load_weights("reliefnet"), pinned[f"{name}_xyz"])
        pinned[f"{name}_mask"], pinned[f"{name}_logits"] = outputs
    np.savez_compressed(PINNED_RELIEFNET, **pinned)


@pytest.mark.parametrize("cloud_name", RELIEFNET_CLOUDS)
def test_classify_matches_the_pinned_reliefnet_logits(cloud_name):
    mismatch_count, logit_error = compare_with_pin(load_weights("reliefnet"), cloud_name)
    assert mismatch_count <= 3
    assert logit_error < LOGIT_TOLERANCE


@pytest.mark.parametrize("cloud_name", RELIEFNET_CLOUDS)
@pytest.mark.parametrize("stage", ["first", "second"])
def test_reliefnet_pin_rejects_earlier_training_stages(stage, cloud_name):
    network = load_weights("reliefnet", WEIGHTS / f"reliefnet_{stage}_stage.safetensors")
    assert compare_with_pin(network, cloud_name)[1] > LOGIT_TOLERANCE


@pytest.mark.parametrize("cloud_name", RELIEFNET_CLOUDS)
def test_reliefnet_pin_rejects_weights_perturbed_by_one_percent(cloud_name):
    network, rng = load_weights("reliefnet"), np.random.default_rng(0)
    for parameter in network.parameters():
        parameter.data *= parameter.new_tensor(rng.normal(1, 0.01, parameter.shape))
    assert compare_with_pin(network, cloud_name)[1] > LOGIT_TOLERANCE


def test_classify_rejects_a_pointnet(house):
    with pytest.raises(InputError, match="PointNet"):
        classify(house.xyz, PointNet())


def test_classify_rejects_a_module_that_is_no_network(house):
    with pytest.raises(InputError, match="not a Linear"):
        classify(house.xyz, torch.nn.Linear(3, 2))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("smrf", {"window": -1}, "window"),
        ("randla", {"coverage": 0}, "coverage"),
        ("randla", {"device": "tpu"}, "Unknown device"),
        ("reliefnet", {"device": "tpu"}, "Unknown device"),
        ("reliefnet", {"coverage": 1}, "Unknown ReliefNet parameter"),
    ],
)
def test_configure_method_rejects_invalid_values_before_it_gets_a_cloud(method, options, message):
    with pytest.raises(InputError, match=message):
        configure_method(method, **options)


def test_resolve_settings_presets_match_qin_table_3():
    for row in published_table("qin2023", 3).itertuples():
        preset = "qin_" + row.site.lower().replace(" ", "_")
        assert resolve_settings(row.method.lower(), preset)[row.parameter] == row.value


def test_resolve_settings_prefers_parameters_to_the_preset():
    settings = resolve_settings("ptd", "qin_test_ii", angle=5)
    assert (settings["building_size"], settings["angle"]) == (210, 5)
    assert resolve_settings("ptd")["building_size"] == 30


@pytest.mark.parametrize("method", FILTERS)
def test_sample_search_space_is_distinct_seeded_and_nested(method):
    candidates = sample_search_space(method, 30)
    assert candidates[0] == {}
    assert len({str(resolve_settings(method, **settings)) for settings in candidates}) == 30
    assert candidates[:16] == sample_search_space(method, 16) != sample_search_space(method, 16, seed=1)


@pytest.mark.parametrize("method", ["pointnet2", "reliefnet"])
def test_classify_denoises_before_a_network(method, house):
    xyz = house.crop_window(30).xyz
    noisy = np.concatenate([xyz, xyz[:3] - [0, 0, 30]])
    assert classify(noisy, method).tolist() == [*classify(xyz, method, denoise=False), False, False, False]


def test_sample_search_space_includes_the_presets():
    assert METHODS["ptd"].presets["qin_test_ii"] in sample_search_space("ptd", 4)


def test_classify_denoises_before_a_custom_function(house):
    xyz = np.concatenate([house.xyz, [[20, 20, 50]]])
    ground = classify(xyz, lambda points, above: points[:, 2] < points[:, 2].min() + above, above=4)
    assert ground.tolist() == [*house.ground, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "SMRF2"}, "Unknown method 'SMRF2'. Did you mean 'smrf'"),
        ({"method": "smrf", "windw": 3}, "Did you mean 'window'"),
        ({"method": "pmf", "preset": "qin"}, "Choose from: qin_test_i"),
        ({"method": "randla", "window": 3}, "Unknown RandLANet parameter 'window'"),
        ({"method": "randla", "checkpoint": "absent.safetensors"}, "does not exist"),
        ({"denoise": "no"}, "denoise must be true or false"),
        ({"method": lambda xyz: xyz[:, 2]}, "one True or False per point"),
        ({"xyz": np.zeros((3, 5))}, r"shape \(n, 3\)"),
        ({"xyz": [[0, 0, 0], [1, np.nan, 0]]}, "Point 1 is at"),
        ({"xyz": [["a", "b", "c"]]}, "array of numbers"),
    ],
)
def test_classify_names_the_invalid_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        classify(**{"xyz": np.eye(3), **arguments})


def list_imported_modules(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_import_loads_heavy_libraries_only_on_demand():
    assert not list_imported_modules("import opengf_lib.cli") & {"numpy", "torch"}
    assert "torch" not in list_imported_modules("import opengf_lib.survey; opengf_lib.classify([[0, 0, 0]], 'smrf')")
    training_imports = "import opengf_lib.models.network, opengf_lib.reliefnet.model, opengf_lib.datasets.simulator"
    assert not list_imported_modules(training_imports) & {"pandas", "laspy", "pyproj", "matplotlib", "pooch"}


def test_cli_help_lists_every_method():
    text = run_opengf("classify", "--help").stdout
    assert [name for name in METHODS if name not in text] == []


def test_classify_is_thread_safe_with_the_workqueue_threading_layer():
    program = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from opengf_lib import classify
xyz = np.random.default_rng(0).uniform(0, [400, 400, 0.1], (200_000, 3))
print(*ThreadPoolExecutor(4).map(lambda _: classify(xyz, "pmf").all(), range(8)))
"""
    environment = os.environ | {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [b"True"] * 8


if __name__ == "__main__":
    update_reliefnet_pin()
