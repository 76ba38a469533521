"""The ONNX Runtime inference backend, for checkpoints on a CPU. It avoids the 2 s that importing torch takes.

The graphs are derived artefacts: they are exported from the torch model on first use, and cached.
"""

import ctypes
import io
import re
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import onnxruntime

from opengf_lib.errors import InputError
from opengf_lib.geometry.jit import open_compile_cache
from opengf_lib.paths import WEIGHTS, get_cache_directory, hash_file
from opengf_lib.reliefnet.anchor_graph import EDGE_FEATURES, NEIGHBOUR_RANKS, NODE_FEATURES
from opengf_lib.reliefnet.context import CONTEXT_FEATURES
from opengf_lib.reliefnet.features import CELL_FEATURES, POINT_FEATURES
from opengf_lib.reliefnet.inference import CPU_BATCH_SIZE, CPU_WINDOWS, predict_relief
from opengf_lib.runtime import MapFunction

_LOAD_LOCK = threading.Lock()  # torch's exporter has global state


class OnnxBackend:
    """An `inference.Backend` that runs the serialised `graphs` of `export_graphs`."""

    batch_size = CPU_BATCH_SIZE

    def __init__(self, graphs: dict[str, bytes], thread_count: int) -> None:
        self.thread_count = thread_count
        self.has_refinement = "refine_nodes" in graphs
        self.window_slots = threading.Semaphore(CPU_WINDOWS)  # bounds the memory of concurrent calls too
        self.sessions = {}
        for stage, graph in graphs.items():
            options = onnxruntime.SessionOptions()
            options.enable_mem_pattern = False  # it adds to the peak memory, because the input shapes vary
            options.intra_op_num_threads = 1 if stage == "predict_points" else thread_count  # its batches are parallel
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other windows need the cores
            self.sessions[stage] = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def run_stage(self, stage: str, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        session = self.sessions[stage]
        # Inputs are named by position, because the exporter drops those that an ablated network ignores.
        return session.run(None, {node.name: arrays[int(node.name[-1])] for node in session.get_inputs()})

    def run_jobs(self, jobs: Sequence[Callable[[MapFunction], None]]) -> None:
        def run_job(job: Callable[[MapFunction], None]) -> None:
            with self.window_slots:
                job(tasks.map)

        with (
            ThreadPoolExecutor(self.thread_count) as tasks,
            ThreadPoolExecutor(min(self.thread_count, CPU_WINDOWS)) as windows,
        ):
            try:
                list(windows.map(run_job, jobs))
            except Exception as error:
                # ONNX Runtime has no exception class for a failed allocation.
                if isinstance(error, MemoryError) or re.search("bad.alloc|Failed to allocate", str(error)):
                    raise InputError("The host ran out of memory.") from error
                raise


def load_predictor(checkpoint: Path, device: str = "auto") -> Callable[..., np.ndarray] | None:
    """Return `predict_mask` on this backend, or None if `device` is not the CPU or `checkpoint` is not a file."""
    if not (checkpoint.is_file() and is_cpu_device(device)):
        return None
    with _LOAD_LOCK:
        return partial(predict_relief, _load_backend(checkpoint, hash_file(checkpoint), numba.get_num_threads()))


def is_cpu_device(device: str) -> bool:
    """Return whether `device` selects the CPU."""
    return device == "cpu" or (device == "auto" and not _is_cuda_available())


def _is_cuda_available() -> bool:
    """Return `torch.cuda.is_available()`, importing torch only if a CUDA driver is installed."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


@lru_cache(1)  # each tile of a survey configures its method again
def _load_backend(checkpoint: Path, checksum: str, thread_count: int) -> OnnxBackend:
    cache = open_compile_cache(export_graphs)
    if checkpoint.parent.resolve() != WEIGHTS.resolve():  # a user's graphs must not accumulate in the installation
        cache.prefix = get_cache_directory() / "graphs" / "reliefnet"
    graphs = cache.load(checksum)
    if graphs is None:
        graphs = export_graphs(checkpoint)
        cache.save(checksum, graphs)
    return OnnxBackend(graphs, thread_count)


def export_graphs(checkpoint: Path) -> dict[str, bytes]:
    """Return the serialised ONNX graph of each inference stage of a ReliefNet checkpoint."""
    import torch

    from opengf_lib.reliefnet.model import ReliefNet
    from opengf_lib.training.checkpoints import load_network

    network = load_network(checkpoint, ReliefNet)
    # The input shapes for tracing. The last dimension of a feature array is fixed, and the others are dynamic.
    cell_shapes = (3, network.stem.out_channels), (3, len(CELL_FEATURES))
    stages: dict[str, tuple[tuple[int, ...], ...]] = {
        "predict_cells": ((1, 16, 16, len(CELL_FEATURES)), (1, 16, 16, 1), (1, 4, 4, len(CONTEXT_FEATURES))),
        "predict_points": (*cell_shapes, (5,), (5,), (5, POINT_FEATURES)),
    }
    if network.refinement is not None:
        rank_count = len(NEIGHBOUR_RANKS)
        stages["refine_nodes"] = (*cell_shapes, (2 * rank_count,), (3, NODE_FEATURES), (rank_count, 2, EDGE_FEATURES))
    graphs = {}
    for stage, shapes in stages.items():
        inputs = [torch.zeros(shape) for shape in shapes]
        if stage != "predict_cells":
            inputs[2] = inputs[2].long()  # indices
        axes = {f"input{index}": list(range(max(len(shape) - 1, 1))) for index, shape in enumerate(shapes)}
        vars(network)["forward"] = getattr(network, stage)
        buffer: Any = io.BytesIO()
        # The tracing exporter is deprecated, but it takes under a second and does not need onnxscript.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, tuple(inputs), buffer, input_names=list(axes), dynamic_axes=axes, dynamo=False)
        graphs[stage] = buffer.getvalue()
    return graphs
