"""Notebook parameters, from the command line and in a kernel."""

from pathlib import Path
from types import SimpleNamespace

import IPython
import pytest
from typer.testing import CliRunner

from opengf_lib import start_run
from opengf_lib.cli import app
from opengf_lib.errors import InputError, parse_scalar
from opengf_lib.study import parameters, runner
from opengf_lib.training.blocks import FEATURE_SETS

INVALID = [
    ("12", "majority", "75", "from 0.5 to 1"),
    ("07", "seeds", "0", "from 1 to 1000"),
    ("03", "device", "gpu", "Choose from: auto, cpu, cuda"),
    ("07", "block_sizes", "[-5, a]", "from 2 to 1000, not -5"),
    ("07", "block_sizes", "[5, a]", "not 'a'"),
    ("07", "block_sizes", "5", "must be a list"),
    ("07", "block_sizes", "[5", "must be a list"),
    ("06", "grids", "[]", "must be a list"),
    ("04", "window", "1:30", "not '1:30'"),
    ("04", "window", "nan", "not nan"),
    ("04", "seed", "1.5", "whole number"),
    ("03", "width", "0.01", "from 0.125 to 4"),
    ("04", "retrain", "maybe", "true or false"),
    ("08", "feature_sets", "[xyz, colour]", "Unknown feature_sets 'colour'"),
]


def start_kernel_run(number, namespace, monkeypatch):
    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(user_ns=namespace))
    return start_run(number, None, out=namespace.get("out", ""))


@pytest.mark.parametrize(("number", "name", "text", "message"), INVALID)
def test_parse_parameter_rejects_an_invalid_value_in_the_command_and_a_kernel(number, name, text, message, monkeypatch):
    result = CliRunner().invoke(app, ["study", "--dry-run", "--only", number, "-p", name, text])
    assert isinstance(result.exception, InputError)
    assert name in str(result.exception)
    assert message in str(result.exception)
    with pytest.raises(InputError, match=message):
        start_kernel_run(number, {name: parse_scalar(text)}, monkeypatch)


def test_parse_parameter_converts_text_to_the_declared_type(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    overrides = {"survey": "2024", "seed": "010", "reset": "false", "square": "1e2"}
    (plan,) = runner.plan_study("laptop", ["11"], overrides).values()
    assert [plan[name] for name in overrides] == [str(tmp_path / "2024"), 10, False, 100]
    namespace = {"feature_sets": "[xyz, scan angle]", "retrain": "false", "scheduler": 8786, "grid": "not declared"}
    start_kernel_run("08", namespace, monkeypatch)
    assert list(namespace.values()) == [["xyz", "scan angle"], False, "8786", "not declared"]


def test_rules_cover_every_numeric_parameter_and_admit_each_profile():
    assert tuple(FEATURE_SETS) == parameters.FEATURE_SETS
    for profile in ("smoke", "laptop", "reference", "paper"):
        for path, values in runner.plan_study(profile, [], {}).items():
            for name, default in parameters.read_declared_parameters(path).items():
                assert name in parameters.RULES or isinstance(default, str | bool | dict), name
                assert parameters.parse_parameter(name, values[name], default) == values[name]


def test_profiles_set_only_declared_parameters_and_notebooks_agree_on_defaults():
    defaults = {}
    for notebook in runner.find_notebooks([]):
        for name, value in parameters.read_declared_parameters(notebook).items():
            # 03 scores validation sites, and shares no results. In 10, 0 takes the recipe's value.
            if (notebook.name[:2], name) in {("03", "window"), ("10", "relief_batch")}:
                continue
            assert name in ("site", "training_window", "seeds") or defaults.get(name, value) == value, name
            defaults[name] = value
    for profile in ("smoke", "laptop", "reference", "paper"):
        assert runner.read_profile(profile).keys() - {"departures"} <= defaults.keys()


@pytest.fixture
def start_papermill_run(monkeypatch, tmp_path):
    """Start a run in the kernel state that `papermill -p` creates, and return its directory and namespace."""
    monkeypatch.chdir(tmp_path)

    def start_with_overrides(number, **overrides):
        injected_cell = "# Parameters\n" + "\n".join(f"{name} = {value!r}" for name, value in overrides.items())
        namespace = overrides | {"In": ["", injected_cell]}
        return start_kernel_run(number, namespace, monkeypatch).directory, namespace

    return start_with_overrides


def test_get_output_directory_separates_papermill_runs_by_their_overrides(start_papermill_run, monkeypatch):
    default = Path("runs/notebooks")
    assert start_papermill_run("00", seed=0, site_window=0.0)[0] == default
    assert start_papermill_run("00", seed=1, out="mine")[0] == Path("mine")
    assert start_papermill_run("00", seed=1)[0] == start_papermill_run("12", seed="1")[0]
    variants = [{"seed": 1}, {"seed": 2}, {"added": 1}, {"tile": "../../a"}, {"tile": "../..:a"}]
    directories = {start_papermill_run("00", **overrides)[0] for overrides in variants}
    assert len(directories) == len(variants)
    assert {directory.parent for directory in directories} == {default}
    assert start_kernel_run("00", {"seed": 1}, monkeypatch).directory == default  # edited in JupyterLab


def test_parse_kernel_parameters_finds_the_checkpoints_of_notebook_03(start_papermill_run):
    for training, benchmark in [({}, {}), ({}, {"window": 50}), ({"seed": 1}, {"seed": 1})]:
        weights = start_papermill_run("03", **training)[0].absolute() / "weights"
        weights.mkdir(parents=True, exist_ok=True)
        assert start_papermill_run("04", checkpoints="weights", **benchmark)[1]["checkpoints"] == str(weights)
