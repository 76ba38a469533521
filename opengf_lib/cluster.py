"""Task execution: on local threads, or on a Dask cluster."""

import os
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from opengf_lib.errors import InputError
from opengf_lib.runtime import show_progress

MAX_THREADS = 4  # they overlap reading and writing with one filter, which uses every core itself
COMPUTE_THREADS = 2  # for the compute tasks that are submitted as concurrent
CONNECT_TIMEOUT = 10  # seconds


class LocalWorkers:
    """Runs I/O tasks on a thread pool, and compute tasks in order on the calling thread, which receives Ctrl-C."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
        self.compute_pool = ThreadPoolExecutor(COMPUTE_THREADS)
        self.compute_queue: deque[tuple[Future, Callable[[], Any]]] = deque()

    def submit_io(self, call: Callable[..., Any], *dependencies: list[Any]) -> Any:
        """Start `call(*dependencies)` at once. It waits for each task in them with `get_result`, when it needs it."""
        return self.pool.submit(call, *dependencies)

    def submit_compute(self, call: Callable[[], Any], is_concurrent: bool = False) -> Any:
        """Queue `call`. If `is_concurrent`, it starts on the compute pool, and the calling thread only waits for it."""
        self.compute_queue.append((Future(), self.compute_pool.submit(call).result if is_concurrent else call))
        return self.compute_queue[-1][0]

    def gather_results(self, tasks: list[Any], label: str) -> list[Any]:
        for _ in show_progress(range(len(self.compute_queue)), label):
            future, call = self.compute_queue[0]
            future.set_result(call())
            self.compute_queue.popleft()
        return [task.result() for task in show_progress(tasks, label)]

    def cancel_tasks(self) -> None:
        """Cancel the unfinished tasks. An I/O task that waits for a compute task gets a CancelledError."""
        self.pool.shutdown(wait=False, cancel_futures=True)
        self.compute_pool.shutdown(wait=False, cancel_futures=True)
        for future, _ in self.compute_queue:
            future.cancel()


class DaskWorkers:
    """The interface of LocalWorkers on a cluster. A task starts only after all its dependencies have finished."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def submit_io(self, call: partial[Any], *dependencies: list[Any]) -> Any:
        from dask.delayed import delayed

        return delayed(call, name=f"{call.func.__name__.strip('_')}-{uuid.uuid4().hex}")(*dependencies)

    def submit_compute(self, call: partial[Any], is_concurrent: bool = False) -> Any:
        return self.submit_io(call)

    def gather_results(self, tasks: list[Any], label: str) -> list[Any]:
        futures = self.client.compute(tasks)
        list(iterate_completed(self.client, futures, label))
        return self.client.gather(futures)


type Workers = LocalWorkers | DaskWorkers


def get_result(dependency: Any) -> Any:
    """Return the result of a task's dependency, waiting for it if necessary."""
    return dependency.result() if isinstance(dependency, Future) else dependency


@contextmanager
def connect_cluster(scheduler: str) -> Iterator[Any]:
    """Yield a client of the Dask cluster at `scheduler`. Raise InputError if it is unreachable or has no worker."""
    from distributed import Client

    with ExitStack() as stack:
        try:
            client = stack.enter_context(Client(scheduler, timeout=CONNECT_TIMEOUT, set_as_default=False))
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler with a worker answers at {scheduler}: {error}") from error
        yield client


def iterate_completed(client: Any, futures: list[Any], label: str) -> Iterator[Any]:
    """Yield `futures` as they complete, with a progress bar, and re-raise the exception of a failed task."""
    from distributed import KilledWorker, as_completed

    for future in show_progress(as_completed(futures, loop=client.loop), label, total=len(futures)):
        try:
            future.result()
        except KilledWorker as error:
            raise InputError("Dask workers keep dying on one task. Give each at least 2 GB of memory.") from error
        yield future


@contextmanager
def open_workers(scheduler: str | None, scratch: Path) -> Iterator[Workers]:
    """Yield workers that can all access the directory `scratch`, and remove it on exit, which stops running tasks."""
    with ExitStack() as stack:
        workers: Workers
        if scheduler:
            workers = DaskWorkers(stack.enter_context(connect_cluster(scheduler)))
            if not all(workers.client.run(os.path.isdir, str(scratch)).values()):
                raise InputError(f"Some workers cannot see {scratch.parent}. The files must have the same path on all.")
        else:
            workers = LocalWorkers()
            stack.enter_context(workers.pool)
            stack.enter_context(workers.compute_pool)
            stack.callback(workers.cancel_tasks)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield workers
