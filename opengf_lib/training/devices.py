"""Device selection, mixed precision, and the thread pools that keep a device supplied with batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch

from opengf_lib.errors import InputError, require_known
from opengf_lib.runtime import MapFunction

Batch = dict[str, torch.Tensor]
CPU_TYPES = ("cpu",)  # tests empty it, to run the GPU's code path without a GPU


class Model(Protocol):
    """A `torch.nn.Module` from a batch to logits. A protocol cannot inherit from it, hence `__getattr__`."""

    settings: dict[str, Any]

    def __call__(self, batch: Batch, /) -> torch.Tensor: ...
    def __getattr__(self, name: str, /) -> Any: ...


def is_gpu(device: torch.device) -> bool:
    """Return whether `device` takes the GPU's code path. Every branch on the device calls this."""
    return device.type not in CPU_TYPES


def choose_device(name: str = "auto") -> torch.device:
    """Return the device `cpu` or `cuda`. `auto` selects CUDA if it is available."""
    require_known("device", name, ["auto", "cpu", "cuda"])
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but PyTorch finds no CUDA GPU. Use cpu or auto.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def move_to_device(batch: Batch, device: torch.device) -> Batch:
    """Return `batch` on `device`."""
    return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Autocast to bfloat16 on a GPU that supports it. It has float32's range, so no loss scaling is needed."""
    supported = is_gpu(device) and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=supported)


def prefetch_results[Result](jobs: Iterable[Callable[[], Result]], device: torch.device) -> Iterator[Result]:
    """Yield the results of `jobs` in order, prefetched by at most one thread for a CPU and by all for a GPU."""
    thread_count = torch.get_num_threads()
    return _run_ordered(jobs, thread_count if is_gpu(device) else min(thread_count - 1, 1))


def map_parallel[Result](jobs: Iterable[Callable[[], Result]], max_workers: int) -> Iterator[Result]:
    """Yield the results of `jobs` in order. The workers divide PyTorch's threads, since small layers scale poorly."""
    thread_count = torch.get_num_threads()
    worker_count = min(max_workers, thread_count)
    initializer = partial(torch.set_num_threads, thread_count // worker_count)
    try:
        yield from _run_ordered(jobs, worker_count if worker_count > 1 else 0, initializer)
    finally:
        torch.set_num_threads(thread_count)  # threads that start later inherit the count that was set last


@contextmanager
def open_task_map(device: torch.device) -> Iterator[MapFunction]:
    """Yield a `map` for host work: eager on a thread pool for a GPU, lazy and serial for a CPU."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        yield pool.map if is_gpu(device) else map


def _run_ordered[Result](
    jobs: Iterable[Callable[[], Result]], worker_count: int, initializer: Callable[[], None] | None = None
) -> Iterator[Result]:
    if not worker_count:
        yield from (job() for job in jobs)
        return
    with ThreadPoolExecutor(worker_count, initializer=initializer) as pool:
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@contextmanager
def handle_out_of_memory(advice: str) -> Iterator[None]:
    """Convert an allocation failure into an InputError that ends with `advice`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(f"The GPU ran out of memory. {advice}") from error
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no exception class for a failed CPU allocation.
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise InputError(f"The host ran out of memory. {advice}") from error
