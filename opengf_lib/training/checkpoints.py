"""Checkpoints as safetensors files with a JSON record, and every format migration. Nothing is pickled."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from opengf_lib.errors import InputError
from opengf_lib.paths import write_atomically
from opengf_lib.training.devices import Model

FORMAT_VERSION = 3
# Version 2 renamed this setting of ReliefNet,
RENAMED_SETTINGS = {"second_look": "refinement"}
# and these submodules. A tensor name identifies each architecture, so that subclasses migrate too.
RENAMED_MODULES = {
    "anchor_head.weight": {  # ReliefNet
        "second_look": "refinement",
        "enter": "input_projection",
        "leave": "output_projection",
        "rounds": "layers",
        "link": "edge",
        "steps": "gradient_projections",
    },
    "middle.linear.weight": {  # RandLA-Net and SCF-Net
        "lift": "stem",
        "middle": "bottleneck",
        "narrow": "input_mlp",
        "widen": "output_mlp",
        "mix": "mlp",
    },
    "first.kernel": {"first": "stem", "narrow": "input_mlp", "widen": "output_mlp", "mix": "mlp"},  # KPConv
    "input_transform.matrix.weight": {"local": "local_mlp", "whole": "global_mlp", "joined": "fusion"},  # PointNet
}
# The shipped weights that have no checksum in their metadata: SHA-256 prefixes of the record and of the tensors.
# Keyed by the record, so that copies under any name are verified too.
LEGACY_CHECKSUMS = {
    "3915099ef3e16b77": "be50a1fc58511193",  # kpconv
    "c29ac0699ae1941c": "684b84b757b7ceb1",  # pointnet2
    "f787c850ddde4b12": "ed4193289d3cd356",  # randla
    "b241beb6277e0bd0": "bb5e30d2369487f2",  # reliefnet
    "13097cf6a4172ab1": "703522d0034512a3",  # reliefnet_first_stage
    "e4990cb8522fe377": "e4364e21b9ec8f2c",  # reliefnet_second_stage
    "522596ab7568dd43": "ed4c0e35e748c7f4",  # scf
}


def hash_tensors(tensors: dict[str, Tensor]) -> str:
    """Return a SHA-256 of the names, dtypes, shapes and bytes of CPU tensors."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: Path, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
    """Save `tensors`, their checksum and `record` atomically. Equal arguments give identical bytes."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "record": json.dumps(record), "checksum": hash_tensors(on_cpu)}
    content = safetensors.torch.save(on_cpu, metadata)
    # safetensors writes the metadata keys in random order. Sorting them leaves the header's length unchanged.
    header_size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + header_size])
    sorted_header = json.dumps(header, sort_keys=True, ensure_ascii=False, separators=(",", ":")).encode()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content[:8] + sorted_header.ljust(header_size) + content[8 + header_size :])


def read_record(path: Path) -> dict[str, Any]:
    """Return a checkpoint's record in the current format: network, settings, training data, hardware and history.

    Parameters
    ----------
    path : Path of a safetensors file
    """
    with _open_checkpoint(path) as (file, version):
        record = json.loads(file.metadata()["record"])
    return record if version > 1 else migrate_record(record)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint or training state. Raise InputError if they do not match its checksum."""
    with _open_checkpoint(path) as (file, version):
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        record_hash = hashlib.sha256(metadata["record"].encode()).hexdigest()[:16]
    if not hash_tensors(tensors).startswith(metadata.get("checksum") or LEGACY_CHECKSUMS.get(record_hash, "")):
        raise InputError(f"{path} is corrupt: its tensors do not match their checksum. Restore or delete the file.")
    if version < 2:
        tensors = _migrate_tensors(tensors)
    return _migrate_polar_weights(tensors) if version < 3 else tensors


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert the record of a checkpoint or training state from format version 1."""
    record = dict(record)
    if "identity" in record:  # a training state
        record["config"] = migrate_record(record.pop("identity"))
    is_reliefnet = {"wide_context", "point_head"} <= record.get("settings", {}).keys()
    if is_reliefnet:
        record["settings"] = {RENAMED_SETTINGS.get(name, name): value for name, value in record["settings"].items()}
        record["settings"].pop("more_views", None)  # test-time augmentation, which did not affect the weights
    if isinstance(record.get("schedule"), dict):
        schedule = record["schedule"] = dict(record["schedule"])
        schedule.setdefault("rate_scale", 1.0)  # the earliest files have neither rate_scale nor variety
        schedule |= {"augmentation_probability": 0.0, "hard_scene_fraction": 0.0}
        schedule["hard_scene_fraction" if is_reliefnet else "augmentation_probability"] = schedule.pop("variety", 0.0)
    return record


def _migrate_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of format version 1. Those of a training state have a prefix such as `current/`."""
    names = {name.removeprefix("current/") for name in tensors}
    renames = next((modules for marker, modules in RENAMED_MODULES.items() if marker in names), {})

    def migrate_name(name: str) -> str:
        name = re.sub(r"\w+(?=\.)", lambda module: renames.get(module[0], module[0]), name)
        return name.replace("potential/", "sampler/potential_")

    return {migrate_name(name): tensor for name, tensor in tensors.items()}


def _migrate_polar_weights(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert SCF-Net from format version 2, whose encoding ended with the neighbour's position and not its offset.

    That position is (centre - offset) / 30, so the network computes the same function. An optimizer's moments are kept.
    """
    for name, weight in tensors.items():
        if re.search(r"encoder\.\d\.position_1\.linear\.weight$", name) and weight.shape[1] == 9:
            polar, centre, neighbour = weight.split(3, dim=1)
            tensors[name] = torch.cat([polar, centre + neighbour, -neighbour / 30], dim=1)
    return tensors


@contextmanager
def _open_checkpoint(path: Path) -> Iterator[tuple[Any, int]]:
    """Yield the open file and its format version."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            version = int((file.metadata() or {})["format_version"])
            if version <= FORMAT_VERSION:
                yield file, version
                return
    except FileNotFoundError:
        raise InputError(f"The checkpoint {path} does not exist.") from None
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is not a safetensors checkpoint of this project.") from error
    raise InputError(f"{path} has format version {version}; upgrade opengf-study to read it.")


def save_network(path: Path, network: Model, record: dict[str, Any] | None = None) -> None:
    """Save the weights and settings of `network`, and the JSON-serialisable `record`, for `checkpoint=path`.

    Parameters
    ----------
    path : Path of a safetensors file
    network : Network
    record : dict, optional
    """
    description = {"network": type(network).__name__, "settings": network.settings}
    write_tensors(Path(path), network.state_dict(), (record or {}) | description)


def load_network[Network: torch.nn.Module](path: Path, architecture: type[Network]) -> Network:
    """Return the network saved in `path`, in evaluation mode. Raise InputError unless it is a valid `architecture`."""
    record = read_record(path)
    if record.get("network") != architecture.__name__:
        raise InputError(f"{path} holds a {record.get('network')}, not a {architecture.__name__}.")
    tensors = read_tensors(path)
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{path} has NaN or infinite weights in {name}: it is corrupt, or its training diverged.")
    try:
        # The base class records these two, which a subclass may fix instead of accepting them.
        parameters = inspect.signature(architecture).parameters
        accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        fixed = set() if accepts_any else {"grid", "crop_points"} - parameters.keys()
        network = architecture(**{name: value for name, value in record["settings"].items() if name not in fixed})
        network.load_state_dict(tensors)
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"The weights in {path} do not fit a {architecture.__name__}.") from error
    return network.eval()
