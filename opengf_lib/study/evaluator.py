"""`Evaluator`: cached labelling, scoring and tuning of methods."""

import hashlib
import inspect
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from opengf_lib.cache import Key
from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.corpus import USER_CORPUS, Corpus
from opengf_lib.datasets.simulator import simulate
from opengf_lib.errors import InputError, require_known
from opengf_lib.methods import (
    METHODS,
    NETWORKS,
    Filter,
    classify,
    get_checkpoint_path,
    is_network,
    list_source_modules,
    load_weights,
    resolve_settings,
    sample_search_space,
)
from opengf_lib.metrics import Reference, compute_point_scores
from opengf_lib.paths import describe_file_state
from opengf_lib.source import find_source
from opengf_lib.stored import Result
from opengf_lib.study.code_hash import hash_definition
from opengf_lib.study.provenance import describe_cpu, describe_torch_device
from opengf_lib.study.run_cache import RunCache

if TYPE_CHECKING:
    from opengf_lib.models.network import Network

SIMULATED_TUNING_WINDOW = 60.0  # metres: no search is stored for the simulated corpus


@dataclass
class Evaluator:
    """Labels, scores and tunes methods through a cache. A method that is not registered runs every time.

    Parameters
    ----------
    cache : RunCache
    corpus : Corpus
        Its training and validation sites tune the filters in `get_method_configs`.
    directory : Path
        The run directory, to which `checkpoints` arguments are relative.
    seed : int
        The seed of the parameter search.
    """

    cache: RunCache = field(default_factory=RunCache)
    corpus: Corpus = field(default_factory=lambda: Corpus(USER_CORPUS, {}, {}))
    directory: Path = Path()
    seed: int = 0
    _compiled_methods: set[str] = field(default_factory=set, init=False, repr=False)
    _references: dict[str, Reference] = field(default_factory=dict, init=False, repr=False)

    def label_cloud(self, method: str | Filter, cloud: PointCloud, **parameters: Any) -> np.ndarray:
        """Return the ground mask of `classify(cloud.xyz, method, **parameters)`."""
        return unpack_mask(self._get_labels(method, cloud, parameters).arrays["bits"], len(cloud))

    def get_reference(self, cloud: PointCloud) -> Reference:
        """Return the `Reference` of a labelled cloud, whose DTM is then built only once."""
        return self._references.setdefault(cloud.fingerprint, Reference(cloud.xyz, cloud.ground))

    def score(self, method: str | Filter, cloud: PointCloud, terrain: bool = True, **parameters: Any) -> dict[str, Any]:
        """Score a method on a labelled cloud.

        Parameters
        ----------
        method, **parameters
            As in `classify`.
        cloud : PointCloud
        terrain : bool
            Also compute the slower scores that need a DTM: clear error, RMSE and 95th percentile.

        Returns
        -------
        dict
            One results row: site, point count, scores, and the seconds and hardware of the labelling.
        """
        labels = self._get_labels(method, cloud, parameters)
        ground = unpack_mask(labels.arrays["bits"], len(cloud))
        return self.score_mask(ground, cloud, terrain) | labels.rows[0]

    def score_mask(self, ground: np.ndarray, cloud: PointCloud, terrain: bool = True) -> dict[str, Any]:
        """Return the row of `score` for a given ground mask, without a time."""
        scores = compute_point_scores(ground, cloud.ground)
        if terrain:
            key = Key("scores", _describe_mask(ground, cloud), [Reference.__module__])
            scores = self.cache.get(key, lambda: Result([self.get_reference(cloud).scores(ground)])).rows[0]
        return {"site": cloud.name, "points": len(cloud), **scores}

    def score_blocks(
        self, method: str | Filter, cloud: PointCloud, block: float = 100, **parameters: Any
    ) -> pd.DataFrame:
        """Return a method's error sums in blocks of about `block` metres, for `bootstrap_scores`."""
        return self.score_mask_blocks(self.label_cloud(method, cloud, **parameters), cloud, block)

    def score_mask_blocks(self, ground: np.ndarray, cloud: PointCloud, block: float = 100) -> pd.DataFrame:
        """Return the rows of `score_blocks` for a given ground mask."""
        key = Key("blocks", _describe_mask(ground, cloud) | {"block": block}, [Reference.__module__])
        sums = self.cache.get(key, lambda: Result([], self.get_reference(cloud).sum_blocks(ground, block))).arrays
        return pd.DataFrame({"site": cloud.name, "block": np.arange(len(sums["points"])), **sums})

    def load_tuning_clouds(self, window: float) -> list[PointCloud]:
        """Return the central `window` metres of the training and validation sites, the networks' data."""
        if self.corpus.name == "simulated" and not self.cache.retrain:
            window = min(window or np.inf, SIMULATED_TUNING_WINDOW)
        return self.corpus.load_split("train", window) + self.corpus.load_split("validation", window)

    def search_filter(self, method: str, clouds: Sequence[PointCloud], budget: int) -> pd.DataFrame:
        """Score `budget` settings of a filter on every cloud. The rows of a built-in filter may be stored.

        Returns
        -------
        DataFrame
            One row per candidate and cloud, with its `settings`, OA, total error, clear error and `source`.
        """

        def compute_errors(cloud: PointCloud, settings: dict[str, Any]) -> Result:
            errors = 100.0 * (self.label_cloud(method, cloud, **settings) != cloud.ground)
            rates = {"total_error": errors.mean(), "clear_error": errors[self.get_reference(cloud).clear_mask].mean()}
            return Result([{"points": len(cloud)} | {name: round(float(rate), 4) for name, rate in rates.items()}])

        rows = []
        modules = [Reference.__module__, *list_source_modules(method)]
        for (candidate, settings), cloud in product(enumerate(sample_search_space(method, budget, self.seed)), clouds):
            compute = partial(compute_errors, cloud, settings)
            key = Key(
                "searches",
                {"method": method, "settings": resolve_settings(method, **settings), "cloud": cloud},
                modules,
            )
            result = self.cache.get_publishable(key, compute) if METHODS[method].source else compute()
            row = {"method": METHODS[method].label, "candidate": candidate, "settings": settings, "site": cloud.name}
            rows.append(row | result.rows[0] | {"source": "stored" if result.commit else "computed here"})
        return pd.DataFrame(rows).assign(oa=lambda table: 100 - table["total_error"])

    def tune_filter(self, method: str, clouds: Sequence[PointCloud], budget: int) -> dict[str, Any]:
        """Return, of `budget` sampled settings of a filter, those with the lowest clear error on `clouds`.

        A cloud weighs by its point count, so that one small, extreme site does not decide the setting.
        """
        candidates = sample_search_space(method, budget, self.seed)
        if len(candidates) == 1:
            return candidates[0]
        search = self.search_filter(method, clouds, budget)
        errors = (search["clear_error"] * search["points"]).groupby(search["candidate"]).sum()
        return candidates[int(errors.argmin())]

    def find_checkpoint(self, method: str, checkpoints: str = "") -> Path:
        """Return a network's checkpoint in the directory `checkpoints`, or the shipped one if that is empty."""
        path = self.directory / Path(checkpoints).expanduser() / f"{method}.safetensors"
        if not checkpoints or (method not in NETWORKS and not path.exists()):  # notebook 03 trains only those
            return get_checkpoint_path(method)
        if not path.exists():
            raise InputError(f"{path} does not exist. Run notebook 03 first: it writes weights/ in the run directory.")
        return path

    def get_method_configs(
        self, window: float, search_budget: int, checkpoints: str = "", **options: Any
    ) -> dict[str, tuple[str, dict[str, Any]]]:
        """Return every method's benchmark configuration: tuned filters, and networks with fixed weights.

        Parameters
        ----------
        window : float
            As in `load_tuning_clouds`; 0 uses whole sites.
        search_budget : int
            The number of settings tried for each filter.
        checkpoints : str
            As in `find_checkpoint`.
        **options
            `coverage` and `device`, for the networks that take them.

        Returns
        -------
        dict
            By display label, the method's name and its parameters for `label_cloud` and `score`.
        """
        clouds = self.load_tuning_clouds(window)
        configs = {}
        for name, method in METHODS.items():
            if not method.learned:
                configs[method.label] = name, self.tune_filter(name, clouds, search_budget)
            elif method.source or method.checkpoint:
                checkpoint = self.find_checkpoint(name, checkpoints)
                configs[method.label] = name, {"checkpoint": checkpoint, **get_prediction_options(name, **options)}
        return configs

    def _get_labels(self, method: Any, cloud: PointCloud, parameters: dict[str, Any]) -> Result:
        config = _describe_method(method, dict(parameters))

        def compute_labels() -> Result:
            # JIT compilation, and the copy that `classify` makes of a read-only array, are excluded from the time.
            if config and not config.get("code") and config["method"] not in self._compiled_methods:
                classify(simulate(size=30).xyz, method, **parameters)
                self._compiled_methods.add(config["method"])
            xyz = cloud.xyz.copy()
            start_time = time.perf_counter()
            ground = classify(xyz, method, **parameters)
            seconds = time.perf_counter() - start_time
            is_learned = is_network(method) or (config and "weights" in config)
            hardware = describe_torch_device(parameters.get("device", "auto")) if is_learned else describe_cpu()
            return Result([{"seconds": seconds, "hardware": hardware}], {"bits": np.packbits(ground)})

        if not config:
            return compute_labels()
        key = Key("labels", config | {"cloud": cloud}, list_source_modules(config["method"]))
        return self.cache.get(key, compute_labels)


def get_prediction_options(method: str, coverage: float = 0.1, device: str = "auto") -> dict[str, Any]:
    """Return those of the options that the network's `predict_mask` accepts."""
    accepted = inspect.signature(METHODS[method].load().predict_mask).parameters
    return {name: value for name, value in {"coverage": coverage, "device": device}.items() if name in accepted}


def unpack_mask(bits: np.ndarray, point_count: int) -> np.ndarray:
    """Return the boolean mask that `np.packbits` packed into `bits`."""
    return np.unpackbits(bits, count=point_count).astype(bool)


def hash_weights(network: Network) -> str:
    """Return the SHA-256 of a network's settings and tensors."""
    digest = hashlib.sha256(repr(network.settings).encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def describe_architecture(architecture: type) -> dict[str, str] | None:
    """Return `describe_code` of the registered method with this network class, or None if there is none."""
    source = f"{architecture.__module__}:{architecture.__qualname__}"
    names = (name for name, method in METHODS.items() if method.definition is architecture or method.source == source)
    return describe_code(name) if (name := next(names, None)) else None


def describe_code(method: str) -> dict[str, str] | None:
    """Return what identifies a method's code in a cache key beside the library's source, or None if nothing does."""
    entry = METHODS[method]
    if find_source(entry.source.partition(":")[0]):
        return {"method": method}
    checksum = hash_definition(entry.load())
    return {"method": method, "code": checksum} if checksum else None


def _describe_mask(ground: np.ndarray, cloud: PointCloud) -> dict[str, Any]:
    return {"cloud": cloud, "labels": hashlib.sha256(np.packbits(ground)).hexdigest()}


@lru_cache(32)
def _hash_checkpoint(method: str, path: Path, file_state: str) -> str:
    """Return `hash_weights` of a checkpoint, which is reloaded only when `file_state` changes."""
    return hash_weights(load_weights(method, path))


def _describe_method(method: Any, parameters: dict[str, Any]) -> dict[str, Any] | None:
    """Return the cache configuration of a method's labels, or None if its code cannot be identified."""
    if isinstance(method, str):
        require_known("method", method, METHODS)
    code = describe_code(method) if isinstance(method, str) else describe_architecture(type(method))
    if not code or ("code" in code and not (checksum := hash_definition(parameters))):
        return None
    if "code" in code:  # a user's parameter may be any object, whose text would not identify it
        code["arguments"] = str(checksum)
    parameters.setdefault("denoise", True)
    if not isinstance(method, str):
        return code | {"weights": hash_weights(method), "parameters": parameters}
    if not METHODS[method].learned:
        denoise = parameters.pop("denoise")
        return code | {"parameters": {"denoise": denoise, **resolve_settings(method, **parameters)}}
    # Keyed by the tensors, so that a network and its checkpoint share cache entries.
    path = get_checkpoint_path(method, parameters.pop("checkpoint", None))
    weights = _hash_checkpoint(method, path, describe_file_state(path) if path.exists() else "")
    return code | {"weights": weights, "parameters": parameters}
