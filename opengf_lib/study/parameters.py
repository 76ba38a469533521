"""Notebook parameters: their types and ranges, checked by the commands and in a kernel, and their output directory."""

import ast
import hashlib
import json
import re
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

import yaml

from opengf_lib.errors import InputError, parse_scalar, require_between, require_boolean, require_known
from opengf_lib.methods import METHODS, NETWORKS
from opengf_lib.paths import PROJECT

Parameters = dict[str, Any]
NOTEBOOKS = PROJECT / "notebooks"
FEATURE_SETS = ("xyz", "normalised", "A", "scan angle", "B")
# The type and inclusive range of each parameter, or of each element if it is a list.
RANGES = {
    "relief_steps hard_steps last_steps extended_steps": (int, 0, inf),
    "seed": (int, 0, 2**32 - 1),
    "steps epochs budget extra_seeds simulated_scenes": (int, 0, inf),
    "entry_steps seed_steps tuning_steps region_steps ablation_steps alone_steps rival_steps": (int, 1, inf),
    "fine_steps search_budget control_budget longer draws batch_size tiny_steps": (int, 1, inf),
    "validations validation_crops": (int, 1, inf),
    "relief_batch relief_validations relief_validation_crops": (int, 0, inf),
    "seeds control_seeds gallery": (int, 1, 1000),
    "batch_sizes base_batch feature_batch": (int, 2, 4096),
    "point_counts feature_points base_points": (int, 16, 2**20),
    "crop_points": (int, 1024, 2**22),
    "area_size": (int, 5, 5000),
    "window site_window training_window trial_window ablation_window outlier_window isprs_window": (float, 0, inf),
    "tuning_window area_window sweep_windows roof_margin square small_effect densities": (float, 0, inf),
    "block block_size roof_widths": (float, 1, inf),
    "density_window small_height": (float, 0, inf),
    "block_sizes base_block": (float, 2, 1000),
    "hall_width": (float, 10, 2000),
    "north augmentation_probability outlier_share outlier_shares": (float, 0, 1),
    "hard_share last_share": (float, -1, 1),
    "plateau_margin": (float, 0, 100),
    "majority": (float, 0.5, 1),
    "grid grids coverage resolution": (float, 0.01, 100),
    "tuning_rate hard_rate last_rate fine_rate": (float, 0, 100),
    "region_density thin_densities": (float, 0.001, inf),
    "width": (float, 0.125, 4),
    "pointnet_width control_width": (float, 1 / 32, 4),
}
ZERO_SELECTS_DEFAULT = ("crop_points", "width")
CHOICES = {
    "method": tuple(METHODS),
    "seed_network region_network grid_networks": NETWORKS,
    "device": ("auto", "cpu", "cuda"),
    "units z_units": ("", "m", "ft", "us-ft"),
    "feature_sets base_features": FEATURE_SETS,
}
RULES: dict[str, Any] = {name: rule for names, rule in (RANGES | CHOICES).items() for name in names.split()}


def read_declared_parameters(notebook: Path) -> Parameters:
    """Return the names and literal defaults in the notebook's cell that is tagged `parameters`."""
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
        return _parse_assignments("\n".join(sources))
    except (ValueError, KeyError, TypeError, SyntaxError) as error:
        raise InputError(f"Cannot read the parameters cell of {notebook}: {error}") from error


def _parse_assignments(source: str) -> Parameters:
    values = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                with suppress(ValueError):  # a computed value is not a parameter
                    values[name] = ast.literal_eval(value)
    return values


def parse_parameter(name: str, value: Any, default: Any, rules: dict[str, Any] = RULES) -> Any:
    """Return `value`, converted from text to the parameter's type if necessary. Raise InputError if it is invalid.

    A parameter that is not in `rules` has the type of its `default`, and any range.
    """
    if hasattr(value, "tolist"):  # papermill would inject a NumPy value as a string
        value = value.tolist()
    if rules and name == "corpus":
        from opengf_lib.datasets.corpus import resolve_corpus_name

        return resolve_corpus_name(str(value))
    if rules and name == "predictions":
        return _parse_predictions(value)
    if isinstance(default, list | tuple):
        values = _parse_collection(value)
        may_be_empty = name == "densities" or name not in rules
        if not isinstance(values, list | tuple) or not (values or may_be_empty):
            raise InputError(f"{name} must be a list, such as {default!r}, not {value!r}.")
        return [parse_parameter(name, element, next(iter(default), None), rules) for element in values]
    if isinstance(default, str):
        if name in rules:
            require_known(name, str(value), rules[name])
        return str(value)
    value = parse_scalar(value) if isinstance(value, str) else value
    if isinstance(default, bool):
        require_boolean(**{name: value})
    elif isinstance(default, int | float) and not (name in ZERO_SELECTS_DEFAULT and value == 0):
        value_type, low, high = rules.get(name, (type(default), -inf, inf))
        require_between(low, high, integer=value_type is int, **{name: value})
    return value


def _parse_collection(value: Any) -> Any:
    """Parse a list or mapping of strings if `value` is text. Return None if the text is malformed."""
    try:
        return yaml.load(value, yaml.BaseLoader) if isinstance(value, str) else value  # BaseLoader keeps text
    except yaml.YAMLError:
        return None


def _parse_predictions(value: Any) -> dict[str, str]:
    """Return the absolute directory of each outside program's classified files, by the program's label."""
    predictions = _parse_collection(value)
    if not isinstance(predictions, dict) or not all(
        label and isinstance(label, str) and directory and isinstance(directory, str | Path)
        for label, directory in predictions.items()
    ):
        raise InputError(f"""predictions must map labels to directories, as in {{"LABEL": "DIR"}}, not {value!r}.""")
    directories = {label: Path(directory).expanduser().absolute() for label, directory in predictions.items()}
    for label, directory in directories.items():
        if label in {method.label for method in METHODS.values()}:
            raise InputError(f"The label {label!r} in predictions belongs to a registered method. Choose another.")
        if not any(directory.glob("*.la[sz]", case_sensitive=False)):
            raise InputError(f"predictions[{label!r}] must be a directory of LAS or LAZ files, but {directory} is not.")
    return {label: str(directory) for label, directory in directories.items()}


def parse_kernel_parameters(number: str) -> Parameters:
    """Check and convert, in place, the parameters of the running notebook with this number, and return them."""
    namespace = _get_kernel_namespace()
    defaults = _read_defaults(number)
    parameters = {
        name: parse_parameter(name, namespace[name], defaults[name]) for name in defaults if name in namespace
    }
    if parameters.get("checkpoints") and not parameters.get("out"):
        # `checkpoints` itself selects another output directory than that of the training run which wrote the weights.
        overrides = _get_papermill_overrides(number, parameters)
        overrides.pop("checkpoints", None)
        checkpoints = Path(parameters["checkpoints"]).expanduser()
        path = _build_output_path(overrides) / checkpoints
        parameters["checkpoints"] = str((path if path.exists() else _build_output_path({}) / checkpoints).absolute())
    namespace.update(parameters)
    return parameters


def get_output_directory(notebook: str, out: str, parameters: Parameters) -> Path:
    """Return `out`, or if it is empty `runs/notebooks`, with one subdirectory per set of papermill overrides."""
    if out:
        return Path(str(out))
    overrides = _get_papermill_overrides(notebook, parameters)
    directory = _build_output_path(overrides)
    if overrides:
        print(f"Output directory: {directory}")
    return directory


def format_directory_name(values: Parameters, key: Any) -> str:
    """Return a file name that shows `values`, as far as is portable, and ends in a checksum of `key`."""
    label = ",".join(f"{name}={value}" for name, value in values.items())
    checksum = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()
    return re.sub(r"[^A-Za-z0-9=,.-]+", "_", label)[:60] + f"-{checksum[:10]}"


def _build_output_path(overrides: Parameters) -> Path:
    root = PROJECT if Path.cwd() == NOTEBOOKS else Path()  # JupyterLab starts kernels in the notebooks' directory
    return root / "runs" / "notebooks" / (format_directory_name(overrides, overrides) if overrides else "")


def _get_papermill_overrides(number: str, parameters: Parameters) -> Parameters:
    """Return the values in papermill's injected cell that differ from the notebook's defaults."""
    cells = [source for source in _get_kernel_namespace().get("In", []) if source.startswith("# Parameters\n")]
    injected = _parse_assignments(cells[-1]) if cells else {}
    defaults = _read_defaults(number) | {"out": ""}
    values = {name: parameters.get(name, injected[name]) for name in sorted(injected)}
    return {name: value for name, value in values.items() if value != defaults.get(name)}


def _read_defaults(number: str) -> Parameters:
    path = next(NOTEBOOKS.glob(f"{number}_*.ipynb"), None)
    return read_declared_parameters(path) if path else {}


def _get_kernel_namespace() -> Parameters:
    from IPython import get_ipython

    return getattr(get_ipython(), "user_ns", {})
