"""Checksums of the library's source, which invalidate a cached result when the code that computed it changes."""

import ast
import hashlib
import re
import time
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from opengf_lib.paths import IMPORTED_AT_NS, PACKAGE

# These import every method on first use. Following those imports would make each method depend on all the others.
DISPATCH_MODULES = ("opengf_lib", "opengf_lib.methods")
# Parsing only these statements is several times faster than parsing the module, and every command does it.
IMPORT_STATEMENT = re.compile(
    r"^( *)(from (?:\.|opengf_lib)\S* import (?:\([^)]*\)|(?:\\\s+|.)+)|import .*opengf_lib.*)", re.MULTILINE
)


def hash_source(*modules: str) -> str:
    """Return a SHA-256 of the named library modules and of all library modules that they import, transitively.

    A file that was modified after the package was imported may differ from the code in memory. The checksum is then
    unique to this process, so that no other process finds results of the old code under the new source's key.
    """
    digests: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module not in digests and (path := find_source(module)):
            digests[module], imports = _read_module(module, path, path.stat().st_mtime_ns)
            pending.extend(imports)
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


@cache
def find_source(module: str) -> Path | None:
    """Return the source file of a module of this library, or None for any other name."""
    package, *parts = module.split(".")
    if package != PACKAGE.name:
        return None
    stem = PACKAGE.joinpath(*parts)
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@cache
def _read_module(module: str, path: Path, modified_ns: int) -> tuple[str, list[str]]:
    source = path.read_bytes()
    digest = hashlib.sha256(source).hexdigest()
    if IMPORTED_AT_NS < modified_ns <= time.time_ns():  # a time in the future is clock skew, not an edit
        digest += f" in the process of {IMPORTED_AT_NS}"
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    return digest, list(_list_imports(source.decode(), package, nested=module not in DISPATCH_MODULES))


def _list_imports(source: str, package: str, nested: bool) -> Iterator[str]:
    """Yield each imported name that may be a library module. With `nested`, also those inside functions and blocks."""
    for indent, statement in IMPORT_STATEMENT.findall(source):
        if nested or not indent:
            match ast.parse(statement).body[0]:
                case ast.Import(names):
                    yield from (alias.name for alias in names)
                case ast.ImportFrom(relative_name, names, level):
                    module = resolve_name("." * level + (relative_name or ""), package)
                    yield module
                    yield from (f"{module}.{alias.name}" for alias in names)
