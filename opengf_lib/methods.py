"""The registry of ground filters, classic and learned, and `classify`, which runs any of them."""

import inspect
import itertools
import math
import pkgutil
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opengf_lib.errors import InputError, require_between, require_boolean, require_known
from opengf_lib.filters.denoise import detect_low_outliers
from opengf_lib.geometry.partition import partition_cloud
from opengf_lib.paths import WEIGHTS

Filter = Callable[..., np.ndarray]  # (xyz, **parameters) to a mask, True for ground
Predictor = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (xyz, query_mask) to a mask
Settings = dict[str, Any]

DEFAULT_METHOD = "reliefnet"
MIN_POINTS = 3  # an isolated partition with fewer points consists of outliers, which are never ground
MAX_COORDINATE = 1e9  # metres; larger than any coordinate on Earth


@dataclass(frozen=True)
class Method:
    """An entry of the registry."""

    label: str
    source: str  # "module:name" of a filter function or a Network; imported on first use
    learned: bool = False
    ours: bool = False  # from neither paper: it has a separate training procedure and no published scores
    context_radius: float = 100.0  # metres around a tile that influence its labels; a filter's window may increase it
    search_space: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # the candidate values for tuning
    presets: dict[str, Settings] = field(default_factory=dict)
    recipe: Settings = field(default_factory=dict)  # the steps and settings of a point network's shipped weights
    # "module:name" of a function from (checkpoint, device) to a Predictor that needs no torch, or to None.
    exported_source: str = ""
    definition: Any = None  # the function or class of a method from `register_method`, which has no `source`
    checkpoint: Path | None = None  # the weights of such a network

    def load(self) -> Any:
        """Import the filter function or the network class."""
        return self.definition or pkgutil.resolve_name(self.source)


def _build_presets(names: tuple[str, ...], *site_values: tuple[float, ...], **constants: Any) -> dict[str, Settings]:
    """Return the settings of Qin 2023, Table 3, for OpenGF's three test sites."""
    sites = zip(("qin_test_i", "qin_test_ii", "qin_test_iii"), site_values, strict=True)
    return {preset: dict(zip(names, values, strict=True), **constants) for preset, values in sites}


METHODS = {
    "ptd": Method(
        "PTD",
        "opengf_lib.filters.ptd:ptd",
        search_space={
            "building_size": (15, 30, 60, 120, 210),
            "angle": (10, 20, 30, 40, 50),
            "distance": (0.4, 0.7, 1.2, 2),
        },
        presets=_build_presets(("building_size", "angle", "distance"), (30, 40, 1), (210, 50, 1.2), (60, 30, 0.4)),
    ),
    "pmf": Method(
        "PMF",
        "opengf_lib.filters.pmf:pmf",
        search_space={
            "cell": (0.7, 1, 1.5),
            "window": (17, 33, 65, 200),
            "slope": (0.15, 0.3, 1),
            "initial_distance": (0.15, 0.3, 0.5),
        },
        presets=_build_presets(("cell", "window"), (0.7, 20), (0.7, 200), (1, 30)),
    ),
    "mcc": Method(
        "MCC",
        "opengf_lib.filters.mcc:mcc",
        search_space={"spacing": (1, 1.5, 2.5, 4, 8, 14), "threshold": (0.1, 0.2, 0.3, 0.5, 0.8)},
        presets=_build_presets(("spacing", "threshold"), (1, 0.3), (14, 0.3), (1, 0.3)),
    ),
    "csf": Method(
        "CSF",
        "opengf_lib.filters.csf:csf",
        search_space={
            "cell": (0.5, 0.8, 1.2, 2),
            "rigidness": (1, 2, 3),
            "threshold": (0.2, 0.35, 0.5),
            "smooth_slopes": (True, False),
        },
        # The paper ran CloudCompare and gives neither rigidness nor smoothing: these are that program's defaults.
        presets=_build_presets(
            ("cell", "iterations"), (0.5, 800), (1.2, 500), (0.5, 500), rigidness=2, smooth_slopes=False
        ),
    ),
    "smrf": Method(
        "SMRF",
        "opengf_lib.filters.smrf:smrf",
        search_space={
            "window": (10, 18, 40, 100),
            "slope": (0.1, 0.15, 0.25),
            "threshold": (0.1, 0.25, 0.5),
            "slope_scale": (0.25, 0.75, 1.25),
        },
    ),
    "pointnet2": Method(
        "PointNet++",
        "opengf_lib.models.pointnet2:PointNet2",
        learned=True,
        recipe={"steps": 10000, "width": 0.5},
    ),
    "kpconv": Method(
        "KPConv",
        "opengf_lib.models.kpconv:KPConv",
        learned=True,
        recipe={"steps": 4500, "width": 0.25},
    ),
    "randla": Method(
        "RandLA-Net",
        "opengf_lib.models.randla:RandLANet",
        learned=True,
        recipe={"steps": 3500, "width": 0.5, "crop_points": 8192},
    ),
    "scf": Method(
        "SCF-Net",
        "opengf_lib.models.scf:SCFNet",
        learned=True,
        recipe={"steps": 4200, "width": 0.25, "crop_points": 8192},
    ),
    "reliefnet": Method(
        "ReliefNet (ours)",
        "opengf_lib.reliefnet.model:ReliefNet",
        learned=True,
        ours=True,
        context_radius=500.0,
        exported_source="opengf_lib.reliefnet.onnx_backend:load_predictor",
    ),
}

# The built-in methods. `register_method` extends only METHODS.
FILTERS = tuple(name for name, entry in METHODS.items() if not entry.learned)
LEARNED = tuple(name for name, entry in METHODS.items() if entry.learned)
NETWORKS = tuple(name for name in LEARNED if not METHODS[name].ours)  # the point networks


def classify(
    xyz: np.ndarray, method: str | Filter = DEFAULT_METHOD, denoise: bool = True, **parameters: Any
) -> np.ndarray:
    """Classify each point as ground or non-ground.

    Parameters
    ----------
    xyz : (n, 3) array
        Coordinates in metres.
    method : str, function or network
        A name in METHODS, a function from `xyz` to a mask, or a trained network.
    denoise : bool
        Remove low outliers before the method runs. They are never ground.
    **parameters
        The method's parameters, in metres and degrees. A classic filter also takes `preset`, which the others
        override. A network takes `checkpoint` (its shipped weights by default) and `device`;
        all but ReliefNet take `coverage` too.

    Returns
    -------
    (n,) bool array, True for ground.

    Raises
    ------
    InputError
        If `xyz` is not a finite (n, 3) array, or the method or a parameter is unknown or out of range.

    Examples
    --------
    >>> x, y = np.mgrid[:30, :30].reshape(2, -1)
    >>> shed = (abs(x - 15) < 3) & (abs(y - 15) < 3)
    >>> ground = classify(np.column_stack([x, y, 4.0 * shed]), method="pmf")
    >>> bool((ground == ~shed).all())
    True
    """
    predictor = configure_method(method, denoise, **parameters)
    xyz = _validate_xyz(xyz)
    return classify_partitions(predictor, xyz, np.ones(len(xyz), bool), get_context_radii(method, **parameters)[1])


def classify_partitions(
    predictor: Predictor, xyz: np.ndarray, query_mask: np.ndarray, context_radius: float = 500.0
) -> np.ndarray:
    """Return True for the ground points within `query_mask` of a float64 cloud. The other points are only context."""
    ground = np.zeros(len(xyz), bool)
    for indices, core_mask in partition_cloud(xyz, query_mask, context_radius):
        points = xyz[indices]
        if len(points) >= min(MIN_POINTS, len(xyz)):
            ground[indices] |= predictor(points, core_mask) & core_mask
    return ground


def configure_method(method: str | Filter, denoise: bool = True, **parameters: Any) -> Predictor:
    """Bind `parameters` to `method`. Raise InputError if a registered method or a network rejects a name or value."""
    require_boolean(denoise=denoise)
    predictor = _build_predictor(method, parameters)
    return partial(_predict_denoised, predictor) if denoise else predictor


def _build_predictor(method: str | Filter, parameters: Settings) -> Predictor:
    if not isinstance(method, str):
        if is_network(method):
            return _configure_network(method, parameters)
        return partial(_apply_filter, partial(method, **parameters))
    require_known("method", method, METHODS)
    entry = METHODS[method]
    if entry.learned:
        checkpoint = get_checkpoint_path(method, parameters.pop("checkpoint", None))
        predictor = None
        if entry.exported_source and parameters.keys() <= {"device"}:
            predictor = pkgutil.resolve_name(entry.exported_source)(checkpoint, **parameters)
        return predictor or _configure_network(load_weights(method, checkpoint), parameters, "checkpoint")
    function = partial(entry.load(), **resolve_settings(method, **parameters))
    if entry.source:
        function(np.eye(3))  # a built-in filter validates its parameters, so this rejects a bad value before any work
    return partial(_apply_filter, function)


def _configure_network(network: Any, options: Settings, *other_names: str) -> Predictor:
    network_name = type(network).__name__
    if not hasattr(network, "predict_mask"):
        raise InputError(f"method must be a PointNetwork or a ReliefNet, which label ground, not a {network_name}.")
    for name in options:
        require_known(f"{network_name} parameter", name, [*other_names, *get_defaults(network.predict_mask)])
    network.validate_options(**options)
    return partial(network.predict_mask, **options)


def _predict_denoised(predictor: Predictor, xyz: np.ndarray, query_mask: np.ndarray) -> np.ndarray:
    inlier_mask = ~detect_low_outliers(xyz)
    if inlier_mask.all():
        return predictor(xyz, query_mask)
    ground = np.zeros(len(xyz), bool)
    if (inlier_query_mask := query_mask[inlier_mask]).any():
        ground[inlier_mask] = predictor(xyz.compress(inlier_mask, axis=0), inlier_query_mask)
    return ground


def _apply_filter(function: Filter, xyz: np.ndarray, query_mask: np.ndarray) -> np.ndarray:
    mask = np.asarray(function(xyz))
    if mask.dtype != bool or mask.shape != (len(xyz),):
        raise InputError(f"A filter must return one True or False per point, not {mask.dtype} {mask.shape}.")
    return mask


def is_network(method: object) -> bool:
    """Return whether `method` is a network, without importing torch."""
    return hasattr(method, "state_dict")


def list_source_modules(method: str) -> list[str]:
    """Return the modules whose source, with that of their imports, determines a method's labels."""
    sources = METHODS[method].source, METHODS[method].exported_source
    return [__name__, *(source.partition(":")[0] for source in sources if source)]


def get_checkpoint_path(method: str, checkpoint: Path | str | None = None) -> Path:
    """Return `checkpoint` as a path, or the path of the shipped weights of `method` if it is None.

    Parameters
    ----------
    method : str, a network's name in METHODS
    checkpoint : Path or str, optional
    """
    if checkpoint is not None:
        return Path(str(checkpoint))
    entry = METHODS.get(method)
    if entry is None or entry.source:
        return WEIGHTS / f"{method}.safetensors"
    if entry.checkpoint is None:
        raise InputError(f"{method} has no weights. Train it, and pass its file as `checkpoint`.")
    return entry.checkpoint


def get_context_radii(method: str | Filter, **parameters: Any) -> tuple[float, float]:
    """Return the metres of context that a tile needs: at full density, and with at least the lowest points."""
    if not isinstance(method, str) or not METHODS[method].source:
        return 50.0, 500.0  # the maximum of the built-in networks
    entry = METHODS[method]
    if entry.learned:
        return 50.0, entry.context_radius
    parameters.pop("denoise", None)
    settings = resolve_settings(method, **parameters)
    window_size = max(settings.get(name, 0) for name in ("window", "building_size"))
    return 25.0, min(max(entry.context_radius, 2.5 * window_size), 1000.0)


def load_weights(method: str, checkpoint: Path | str | None = None) -> Any:
    """Load the network of a learned method.

    Parameters
    ----------
    method : str
        A network's name in METHODS.
    checkpoint : path, optional
        A file that `save_network` wrote; the shipped weights by default.

    Raises
    ------
    InputError
        If the checkpoint is missing, corrupt, or of another architecture.
    """
    from opengf_lib.training.checkpoints import load_network

    require_known("network", method, [name for name, entry in METHODS.items() if entry.learned])
    return load_network(get_checkpoint_path(method, checkpoint), METHODS[method].load())


def get_recipe(method: str, **overrides: float) -> tuple[Settings, int]:
    """Return the settings and the step count that trained a point network's shipped weights, with `overrides`.

    An override is ignored if it is 0 or if the recipe has no such setting.

    Parameters
    ----------
    method : str, a name in NETWORKS
    **overrides : `steps`, `width` or `crop_points`

    Examples
    --------
    >>> get_recipe("kpconv", steps=10, width=0, crop_points=2048)
    ({'width': 0.25}, 10)
    """
    require_known("point network", method, NETWORKS)
    settings: Settings = {name: overrides.get(name) or value for name, value in METHODS[method].recipe.items()}
    steps = settings.pop("steps")
    return settings, steps


def resolve_settings(method: str, preset: str | None = None, **parameters: Any) -> Settings:
    """Return all parameters of a classic filter. `parameters` override `preset`, which overrides the defaults."""
    entry = METHODS[method]
    settings = get_defaults(entry.load())
    for name in parameters:
        require_known(f"{method} parameter", name, [*settings, "preset"] if entry.presets else settings)
    if preset is not None:
        if not entry.presets:
            raise InputError(f"{method} has no presets.")
        require_known(f"{method} preset", preset, entry.presets)
        settings |= entry.presets[preset]
    return settings | parameters


def sample_search_space(method: str, budget: int, seed: int = 0) -> list[Settings]:
    """Return `budget` tuning candidates: the defaults, the paper's presets, then a sample of the search space.

    Parameters
    ----------
    method : str, a filter's name in METHODS
    budget, seed : int
    """
    require_between(1, math.inf, integer=True, budget=budget)
    space = METHODS[method].search_space
    defaults = resolve_settings(method)
    candidates = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
    random.Random(seed).shuffle(candidates)
    distinct: list[Settings] = []
    for settings in [{}, *METHODS[method].presets.values(), *candidates]:
        if len(distinct) < budget and all(defaults | settings != defaults | other for other in distinct):
            distinct.append(dict(settings))
    return distinct


def get_defaults(function: Callable[..., Any]) -> Settings:
    """Return the parameters of `function` that have a default, with that default."""
    parameters = inspect.signature(function).parameters.items()
    return {name: parameter.default for name, parameter in parameters if parameter.default is not parameter.empty}


def _validate_xyz(xyz: np.ndarray) -> np.ndarray:
    try:
        xyz = np.require(xyz, np.float64, ["C", "W", "E"])  # one memory layout, so numba compiles one specialisation
    except (TypeError, ValueError) as error:
        raise InputError(f"xyz must be an (n, 3) array of numbers: {error}") from error
    if xyz.ndim != 2 or xyz.shape[1] != 3:
        raise InputError(f"xyz must have shape (n, 3), not {xyz.shape}.")
    if len(xyz) and not -MAX_COORDINATE < xyz.min() <= xyz.max() < MAX_COORDINATE:
        index = np.flatnonzero(~(abs(xyz) < MAX_COORDINATE).all(axis=1))[0]
        raise InputError(f"Point {index} is at {xyz[index].tolist()}: coordinates must be finite metres.")
    return xyz
