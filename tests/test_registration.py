"""Methods that a notebook cell registers: tuned or trained, cached by their code, and coloured."""

import numpy as np
import pytest
import torch
from clouds import make_house

from opengf_lib import METHODS, PointNetwork, Schedule, classify, plots, register_method, save_network
from opengf_lib.datasets.corpus import Corpus
from opengf_lib.datasets.site import Site
from opengf_lib.errors import InputError
from opengf_lib.study import evaluator as evaluator_module
from opengf_lib.study.code_hash import hash_definition
from opengf_lib.study.evaluator import Evaluator
from opengf_lib.study.trainer import Trainer
from opengf_lib.training import loop

pytestmark = pytest.mark.usefixtures("restore_registry")
CELL = """
import numpy as np
OFFSET = 0.0
def get_height(xyz):
    return xyz[:, 2] - np.min(xyz[:, 2])
def keep_low(xyz, height=1.0):
    return get_height(xyz) < height + OFFSET
"""
NETWORK_CELL = """
import torch
from opengf_lib import PointNetwork
class Line(PointNetwork):
    def __init__(self):
        super().__init__(crop_points=1024)
        self.layer = torch.nn.Linear(3, 2)
    def forward(self, batch):
        return self.layer(batch["xyz"])
"""


def run_cell(source, name="keep_low"):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace[name]


def test_register_method_tunes_a_filter_on_training_and_validation_sites():
    level, sloping = make_house(50, slope=0), make_house(50, slope=0.05)  # 2.5 m of relief, under a roof of 6 m
    sites = {
        "a": Site("a", "train", "", "", lambda window: sloping),
        "b": Site("b", "validation", "", "", lambda window: level),
    }
    METHODS.clear()
    register_method("low", run_cell(CELL), search_space={"height": np.array([0.5, 4, 20])}, label="Low")
    assert Evaluator(corpus=Corpus("own", sites, {})).get_method_configs(0, 16) == {"Low": ("low", {"height": 4})}
    np.testing.assert_array_equal(classify(sloping.xyz, "low", height=4), sloping.ground)


def test_register_method_caches_labels_until_the_code_changes(house, monkeypatch):
    calls = []
    monkeypatch.setattr(evaluator_module, "classify", lambda *args: calls.append(1) or classify(*args))
    scores = []
    for source in (CELL, f"# moved\n{CELL}", CELL.replace("OFFSET = 0.0", "OFFSET = 3.0")):
        register_method("low", run_cell(source))
        scores.append(Evaluator().score("low", house, terrain=False)["oa"])
    assert len(calls) == 2
    assert scores[0] == scores[1] < scores[2] == 100


@pytest.mark.parametrize(
    ("old", "new"), [("np.min", "np.mean"), ("height=1.0", "height=2.0"), (" < ", " > "), ("0.0", "np.ones(1)")]
)
def test_hash_definition_changes_with_helpers_defaults_operators_and_globals(old, new):
    assert None is not hash_definition(run_cell(CELL.replace(old, new))) != hash_definition(run_cell(CELL))


def test_hash_definition_is_none_for_a_global_with_hidden_state():
    assert hash_definition(run_cell(CELL.replace("OFFSET = 0.0", "OFFSET = np.random.default_rng()"))) is None


def test_register_method_trains_a_network_once_and_enters_its_checkpoint(tmp_path, monkeypatch):
    house, calls, train = make_house(40), [], loop.train
    monkeypatch.setattr(loop, "train", lambda *args, **options: calls.append(1) or train(*args, **options))
    METHODS.clear()
    for source in (NETWORK_CELL, NETWORK_CELL, NETWORK_CELL.replace("return self", "return 2 * self")):
        register_method("line", line := run_cell(source, "Line"))
        network = Trainer().train(line, {}, [house], [house], Schedule(2, 1, validation_crops=1)).network
    assert len(calls) == 2
    assert Evaluator().get_method_configs(0, 1) == {}
    with pytest.raises(InputError, match="line has no weights"):
        classify(house.xyz, "line")
    save_network(tmp_path / "line.safetensors", network)
    register_method("line", line, checkpoint=tmp_path / "line.safetensors")
    name, parameters = Evaluator().get_method_configs(0, 1)["line"]
    np.testing.assert_array_equal(Evaluator().label_cloud(name, house, **parameters), classify(house.xyz, network))


def test_register_method_gives_a_new_colour():
    register_method("low", run_cell(CELL))
    assert len({plots.get_method_colour(method.label) for method in METHODS.values()}) == len(METHODS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "smrf"}, "smrf .SMRF. exists"),
        ({"label": "PTD"}, "ptd .PTD. exists"),
        ({"name": "../x"}, "name must consist of"),
        ({"function_or_network_class": torch.nn.Linear}, "must be a function or a subclass of PointNetwork"),
        ({"function_or_network_class": PointNetwork, "search_space": {"grid": [1]}}, "is a network"),
        ({"search_space": {"heigth": [1]}}, "Did you mean 'height'"),
        ({"search_space": {"height": 1}}, "must be a sequence"),
        ({"checkpoint": "a"}, "is a filter"),
    ],
)
def test_register_method_names_the_invalid_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        register_method(**{"name": "low", "function_or_network_class": run_cell(CELL)} | arguments)
