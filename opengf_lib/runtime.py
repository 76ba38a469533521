"""Process-level helpers: progress bars, heap trimming and the optional Open3D import."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm

from opengf_lib.errors import InputError

MapFunction = Callable[..., Iterator[Any]]  # the built-in `map`, or a thread pool's


def show_progress(items: Iterable[Any] | None, label: str, **options: Any) -> Any:
    """Return a tqdm progress bar over `items`."""
    is_disabled = bool(os.environ.get("TQDM_DISABLE"))  # tqdm's notebook bar does not read its own variable
    return tqdm(items, label, leave=False, disable=is_disabled or None, **options)


def release_free_memory() -> None:
    """Return freed heap memory to the OS. glibc retains it in fragments, so resident memory would keep growing."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def load_open3d() -> Any:
    """Import Open3D, or raise an InputError that names the missing system packages."""
    import numba

    numba.get_num_threads()  # initialises numba's threading layer first: it would find Open3D's old TBB, and warn
    os.environ.setdefault("OPEN3D_DISABLE_WEB_VISUALIZER", "true")  # otherwise the import starts a web server
    try:
        import open3d
    except ImportError as error:
        hint = "On Debian or Ubuntu: apt install libegl1 libgl1 libusb-1.0-0"
        raise InputError(f"Open3D does not load ({error}). {hint}") from error
    return open3d
