"""Checksums of a user's function or class, which invalidate its cached results when a cell is edited."""

import dis
import hashlib
import inspect
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from opengf_lib.paths import PACKAGE
from opengf_lib.source import find_source


class _UnhashableError(Exception):
    """The code uses a value whose content cannot be summarised."""


def hash_definition(definition: Any) -> str | None:
    """Return a checksum of a function or class, and of the globals and closure values that its code names.

    Return None if one of those values cannot be summarised. The method's results must then not be cached.
    """
    digest = hashlib.sha256()
    try:
        for part in _describe_value(definition, set()):
            digest.update(part if isinstance(part, bytes) else repr(part).encode())
    except _UnhashableError:
        return None
    return digest.hexdigest()


def _describe_value(value: Any, visited: set[int]) -> Iterator[Any]:
    match value:
        case None | bool() | int() | float() | str() | bytes() | range() | Path() | np.generic():
            yield value
        case np.ndarray() if value.dtype != object:
            yield from (value.dtype, value.shape, value.tobytes())
        case tuple() | list() | dict():
            yield type(value).__name__, len(value)
            for item in value.items() if isinstance(value, dict) else value:
                yield from _describe_value(item, visited)
        case frozenset() | set():
            yield sorted(map(repr, value))
        case partial():
            yield from _describe_value((value.func, value.args, value.keywords), visited)
        case staticmethod() | classmethod():
            yield from _describe_value(value.__func__, visited)
        case property():
            yield from _describe_value(value.fget, visited)
        case CodeType():
            yield value.co_code, value.co_names
            for constant in value.co_consts:  # literals, whose repr is their content, and nested code
                yield from (
                    _describe_value(constant, visited) if isinstance(constant, CodeType | frozenset) else [constant]
                )
        case ModuleType():
            yield _describe_module(value)
        case _ if id(value) in visited:
            yield "visited"
        case _ if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, np.ufunc):
            visited.add(id(value))
            yield from _describe_definition(value, visited)
        case _:
            raise _UnhashableError


def _describe_module(module: ModuleType) -> tuple[str, str]:
    """Return a module's name and the checksum of its file, which the user may edit."""
    if find_source(module.__name__):
        return module.__name__, _hash_library()
    path = Path(getattr(module, "__file__", None) or "")
    is_installed = "site-packages" in path.parts or not path.is_file()
    return module.__name__, "" if is_installed else hashlib.sha256(path.read_bytes()).hexdigest()


def _describe_definition(value: Any, visited: set[int]) -> Iterator[Any]:
    module = inspect.getmodule(value)
    yield getattr(value, "__qualname__", "") or value.__name__
    if module and module.__name__ != "__main__":
        yield _describe_module(module)
        if find_source(module.__name__) or "site-packages" in Path(getattr(module, "__file__", "")).parts:
            return
    if inspect.isclass(value):
        members = {name: item for name, item in vars(value).items() if inspect.isfunction(item) or name[:1] != "_"}
        yield from _describe_value((value.__bases__, members), visited)
    elif inspect.ismethod(value):
        raise _UnhashableError  # the result depends on the state of its object
    elif inspect.isfunction(value):
        used_globals = {
            name: value.__globals__[name] for name in _list_names(value.__code__) if name in value.__globals__
        }
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        yield from _describe_value(
            (value.__code__, value.__defaults__, value.__kwdefaults__, used_globals, closure), visited
        )


def _list_names(code: CodeType) -> Iterator[str]:
    """Yield the global names that `code` and the functions nested in it load."""
    yield from (item.argval for item in dis.get_instructions(code) if item.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


@cache
def _hash_library() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))).hexdigest()
