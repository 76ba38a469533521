"""The project's numba decorators, and their on-disk cache of machine code."""

import hashlib
import pickle
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from opengf_lib.errors import InputError
from opengf_lib.paths import write_atomically
from opengf_lib.source import hash_source

COMPILE_TIMEOUT = 120  # seconds to wait for another process, which may be suspended


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """The fallback if no cache directory is writable: load what the installation compiled, and save nothing."""

    def ensure_cache_path(self) -> None:
        pass


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CacheImpl._locator_classes, _ReadOnlyLocator]  # noqa: RUF012


class _CacheFiles:
    """One checksummed file per signature of a function.

    numba's own files ignore edits to inlined helpers of other modules, and share an index that concurrent
    processes corrupt.
    """

    def __init__(self, module: str, impl: _CacheImpl) -> None:
        self.module = module
        self.prefix = Path(impl.locator.get_cache_path(), impl.filename_base)
        self.stamp = numba.__version__, impl.locator.get_source_stamp()

    def load(self, key: object) -> Any:
        with suppress(OSError):
            checksum, _, payload = self._get_path(key).read_bytes().partition(b"\n")
            if checksum == self._compute_checksum(payload):
                saved_key, data = pickle.loads(payload)
                return data if saved_key == key else None  # distinct types can have the same repr
        return None

    def save(self, key: object, data: object) -> None:
        payload = serialize.dumps((key, data))
        with suppress(OSError, InputError), write_atomically(self._get_path(key)) as temporary_path:
            temporary_path.write_bytes(self._compute_checksum(payload) + b"\n" + payload)

    def _get_path(self, key: object) -> Path:
        return Path(f"{self.prefix}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(f"{self.stamp}{hash_source(self.module)}".encode() + payload).hexdigest().encode()


class _FunctionCache(caching.FunctionCache):
    _impl_class = _CacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(function.__module__, self._impl)
        self.held_locks = ExitStack()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load a signature. On a miss, lock the function and retry, since another process may be compiling it.

        Nested compilations cannot deadlock: they lock in the order of the call graph, which is acyclic.
        """
        rtsys.initialize(target_context)  # a hit needs only the runtime, not the slow `target_context.refresh()`
        if (result := self._load_overload(sig, target_context)) is not None:
            return result
        from filelock import FileLock  # a slow import that cache hits do not need

        with suppress(OSError, NotImplementedError):  # a timeout, a read-only directory or no lock support
            self.held_locks.enter_context(FileLock(f"{self._cache_file.prefix}.lock", timeout=COMPILE_TIMEOUT))
        return super().load_overload(sig, target_context)


def open_compile_cache(function: Callable[..., Any]) -> _CacheFiles:
    """Return a store next to the machine code, which is valid until `function`'s module or its imports change."""
    return _FunctionCache(function)._cache_file


def _jit_cached(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
    # What `cache=True` does. numba's setting for custom locators would apply to every library in the process.
    dispatcher._cache = _FunctionCache(function)

    def compile_signature(signature: Any) -> Any:
        with global_compiler_lock, dispatcher._cache.held_locks:
            return type(dispatcher).compile(dispatcher, signature)

    dispatcher.compile = compile_signature
    return dispatcher


jit: Any = _jit_cached
# For small helpers in hot loops. They allocate and return no array, so numba can skip counting references.
jit_inline: Any = partial(_jit_cached, forceinline=True, _nrt=False)
# For float32 arithmetic that may be reordered into vector instructions. It is deterministic on one machine.
jit_fastmath: Any = partial(_jit_cached, fastmath=True)

_PARALLEL_LOCK = threading.Lock()  # without OpenMP or TBB, numba aborts the process if two threads start a `prange`


def jit_parallel(function: Callable[..., Any], fastmath: bool = False) -> Any:
    """Compile a `prange` loop. Iterations write disjoint outputs, so results do not depend on the thread count."""
    loop = _jit_cached(function, fastmath=fastmath, parallel=True)

    @wraps(function)
    def call_locked(*arguments: Any) -> Any:
        with _PARALLEL_LOCK:
            return loop(*arguments)

    return call_locked
